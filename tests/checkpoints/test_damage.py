"""Damaged checkpoints, tokenizers and .keras files get a quick error that names them."""

import contextlib
import json
import shutil
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from keras_bert_blocks import Tokenizer, build_bert, builder
from tests.helpers import run_python, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WRONG = [None, True, -1, 1.5, 10**30, "x", [], [[1]], {}, {"a": [1]}]
DEEP = ["[" * 200_000, '{"a":' * 400 + "1" + "}" * 400]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for task in ("classification", "embedding"):
        tiny_model(task).save_pretrained(folder / task)
    tiny_model().save(folder / "model.keras")
    return folder


def rezip(source, target, **changes):
    """Copies a .keras file. Each change maps a member's bytes to new ones, or to `None`."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            if (content := changes.get(name, bytes)(old.read(name))) is not None:
                new.writestr(name, content)
    return target


def with_sizes(**sizes):
    def change(text):
        saved = json.loads(text)
        saved["config"] |= {"labels": sizes.pop("labels")} if "labels" in sizes else {}
        saved["config"]["encoder"]["config"]["config"] |= sizes
        return json.dumps(saved)

    return {"config.json": change}


def mutations(content):
    """Every way to give the whole, or one of its members, a value of another type."""
    yield from WRONG
    members = content[0] if isinstance(content, list) else content
    for key in members:
        for value in WRONG:
            changed = members | {key: value}
            yield [changed, *content[1:]] if isinstance(content, list) else changed


class AcceptedError(Exception):
    pass


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("classification", "config.json"),
        ("classification", "tokenizer.json"),
        ("classification", "tokenizer_config.json"),
        ("embedding", "modules.json"),
        ("embedding", "1_Pooling/config.json"),
        ("embedding", "sentence_bert_config.json"),
    ],
)
def test_wrongly_typed_json(tmp_path, originals, monkeypatch, task, name):
    class Stop:
        def __init__(self, *arguments, **options):
            raise AcceptedError

    monkeypatch.setattr(builder, "BertEncoder", Stop)  # Building hundreds of models is too slow.
    path = shutil.copytree(originals / task, tmp_path / "model") / name
    for content in list(mutations(json.loads(path.read_text()))):
        path.write_text(json.dumps(content))
        try:
            build_bert(tmp_path / "model", task="auto")
        except (AcceptedError, ValueError, OSError):
            continue
        except TypeError as error:
            assert "`" in str(error), content  # It is one of ours, naming the setting.
    for text in DEEP:
        path.write_text(text)
        with pytest.raises(ValueError, match=name):
            build_bert(tmp_path / "model", task="auto")


@pytest.mark.parametrize("index", [{}, {"weight_map": []}, {"weight_map": {"a": [1]}}, []])
def test_a_damaged_index_of_shards(tmp_path, originals, index):
    folder = shutil.copytree(originals / "classification", tmp_path / "model")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises((ValueError, OSError), match=str(folder)):
        build_bert(folder)


@pytest.mark.parametrize("values", [np.zeros((), "float32"), np.zeros((0, 16), "float32")])
def test_a_tensor_with_no_rows(tmp_path, originals, values):
    path = shutil.copytree(originals / "classification", tmp_path / "model") / "model.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes()) | {"bert.pooler.dense.weight": values}
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(ValueError, match="pooler"):
        build_bert(path.parent)


def test_a_tokenizer_whose_ids_reach_billions(tmp_path, originals):
    whole = json.loads((originals / "embedding" / "tokenizer.json").read_text())
    whole["model"]["vocab"]["film"] = 4_000_000_000
    (tmp_path / "tokenizer.json").write_text(json.dumps(whole))
    with pytest.raises(ValueError, match="ids up to 4000000000"):
        Tokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize("member", ["config.json", "model.weights.h5", "assets/tokenizer.json"])
def test_a_damaged_member_of_a_keras_file(tmp_path, originals, member):
    damages = [lambda old: old[: len(old) // 2], lambda old: "{}", lambda old: DEEP[0]]
    damages += [lambda old: None] * (not member.startswith("assets"))
    for damage in damages:
        path = rezip(originals / "model.keras", tmp_path / "bad.keras", **{member: damage})
        with pytest.raises(ValueError, match=r"bad\.keras"):
            build_bert(path)


def test_flipped_bytes_in_a_keras_file(tmp_path, originals):
    whole = (originals / "model.keras").read_bytes()
    for place in (200, len(whole) - 30, len(whole) - 150, len(whole) - 1000):
        (tmp_path / "bad.keras").write_bytes(whole[:place] + b"\xff" * 8 + whole[place + 8 :])
        with contextlib.suppress(ValueError, OSError):
            assert build_bert(tmp_path / "bad.keras", task="auto").labels[0] == "negative"


CAPPED = """
import pathlib, resource, signal, sys
from keras_bert_blocks import build_bert
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 300_000_000,) * 2)
for path in sys.argv[1:]:
    signal.alarm(10)
    try:
        build_bert(path, task="auto")
    except ValueError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_huge_sizes_are_refused_under_a_cap_on_memory_and_time(tmp_path, originals):
    paths = []
    for number, sizes in enumerate(
        [
            {"vocab_size": 30_000_000},
            {"max_position_embeddings": 30_000_000},
            {"intermediate_size": 10**400},
            {"num_hidden_layers": 400},
            {"num_hidden_layers": 10**9, "model_type": "albert"},
            {"num_labels": 10**9, "id2label": None},
            {"num_labels": 900_000, "id2label": None},
        ]
    ):
        paths.append(shutil.copytree(originals / "classification", tmp_path / str(number)))
        config = json.loads((paths[-1] / "config.json").read_text())
        (paths[-1] / "config.json").write_text(json.dumps(config | sizes))
    for number, sizes in enumerate(
        [
            {"vocabulary_size": 30_000_000},
            {"num_layers": 400},
            {"num_layers": 10**9, "sharing": "all"},
            {"labels": 10**9},
        ]
    ):
        target = tmp_path / f"{number}.keras"
        paths.append(rezip(originals / "model.keras", target, **with_sizes(**sizes)))
    errors = run_python("-c", CAPPED, *paths).stdout.splitlines()
    assert len(errors) == len(paths)
    assert all(str(tmp_path) in error or "the limit is" in error for error in errors)
