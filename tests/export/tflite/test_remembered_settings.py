"""What an export takes from a shrunk model, what it leaves beside the file, and what it records."""

import json
import shutil

import pytest

from bert_blocks.cli.commands import main
from keras_bert_blocks import build_bert, export_tflite, load_tflite, shrink
from tests.export.tflite.common import signature, wide_model
from tests.helpers import FIXTURES, examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MEGABYTES = 0.16


@pytest.fixture(scope="module")
def small():
    model = wide_model("classification", num_layers=2, hidden_dim=128, intermediate_dim=256)
    return shrink(model, *examples("classification"), megabytes=MEGABYTES, steps=1, verbose=0)


def takes_text(path):
    return set(signature(path).get_input_details()) == {"text"}


@pytest.mark.slow
def test_a_shrunk_model_exports_as_it_was_made_to_unless_told_otherwise(small, tmp_path):
    path = tmp_path / "m.tflite"
    names = shutil.copy(FIXTURES / "format_2/tagger.labels.json", tmp_path / "m.labels.json")
    report = export_tflite(small, path)
    assert json.loads(names.read_bytes())["labels"] == small.labels
    assert report.quantization == "int4" and takes_text(path)
    assert path.stat().st_size <= MEGABYTES * 1e6

    report = export_tflite(small, path, quantization=None, inputs="ids")
    assert report.quantization == "float32" and not takes_text(path)
    assert list(tmp_path.iterdir()) == [path]  # The first export's label names have gone.


@pytest.mark.slow
def test_a_saved_shrunk_model_remembers_too(small, tmp_path):
    small.save(tmp_path / "small.keras")
    assert main(["export", str(tmp_path / "small.keras"), str(tmp_path / "a.tflite")]) == 0
    assert takes_text(tmp_path / "a.tflite")
    assert (tmp_path / "a.tflite").stat().st_size <= MEGABYTES * 1e6

    loaded = build_bert(tmp_path / "small.keras", task="auto")
    report = export_tflite(loaded, tmp_path / "b.tflite", quantization="int8")
    assert report.quantization == "int8" and takes_text(report.path)


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\xfe[", b'["a"]', b'{"labels": ["a"]}', b'{"task": "a", "max_bytes": 9, "b": 1}'],
)
@pytest.mark.slow
def test_label_names_of_ones_own_are_not_replaced(small, tmp_path, content):
    (names := tmp_path / "m.labels.json").write_bytes(content)
    with pytest.raises(FileExistsError, match="no export wrote it"):
        export_tflite(small, tmp_path / "m.tflite", inputs="text")
    assert names.read_bytes() == content


def test_any_other_model_exports_in_float32_for_ids_and_leaves_ones_own_names(tmp_path):
    (names := tmp_path / "m.labels.json").write_text(mine := json.dumps({"labels": ["mal", "bon"]}))
    report = export_tflite(wide_model("regression"), tmp_path / "m.tflite")
    assert report.quantization == "float32" and not takes_text(report.path)
    assert names.read_text() == mine


def test_a_loaded_file_claims_no_architecture(exported):
    model, report = exported("token_classification")
    config = load_tflite(report.path).config
    for name in ("vocabulary_size", "num_segments", "max_sequence_length"):
        assert getattr(config, name) == getattr(model.config, name)
    for name in ("num_layers", "hidden_dim", "family"):
        assert not hasattr(config, name)
