"""Writes that the system refuses partway. A limit on a file's size stands in for a full disk."""

import contextlib
import errno
import os

import pytest

from bert_blocks.cli.commands import main
from keras_bert_blocks import export_saved_model
from tests.helpers import examples, tiny_model

resource = pytest.importorskip("resource")

CAUSE = os.strerror(errno.EFBIG)


@contextlib.contextmanager
def little_room():
    """Room for a tiny model's settings and tokenizer, but not for its weights."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(scope="module")
def model():
    return tiny_model(num_layers=1)


def fit(model, folder):
    model.fit(*examples("classification", 4), epochs=1, verbose=0, checkpoint_dir=folder)


WRITERS = {
    "model.keras": lambda model, path: model.save(path),
    "pretrained": lambda model, path: model.save_pretrained(path),
    "saved_model": lambda model, path: export_saved_model(model, path, raw_text=False),
    "checkpoints": fit,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.slow
def test_the_error_names_the_path_and_the_cause(model, tmp_path, name):
    with pytest.raises(OSError, match=CAUSE) as raised, little_room():
        WRITERS[name](model, tmp_path / name)
    assert raised.value.errno == errno.EFBIG
    assert str(tmp_path / name) in str(raised.value)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_the_command_prints_one_line_and_keeps_the_old_model(model, tmp_path, capsys):
    folder, data = tmp_path / "model", tmp_path / "data.csv"
    model.save_pretrained(folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    data.write_text("text,label\ngood,positive\nbad,negative\n")
    with little_room():
        assert main(["train", str(folder), str(data), str(folder), "--epochs", "1"]) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith(f"bert-blocks: error: Cannot write {folder}/model.safetensors: {CAUSE}")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
