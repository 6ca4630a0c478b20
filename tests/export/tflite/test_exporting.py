import json

import keras
import numpy as np
import pytest

from keras_bert_blocks import export_tflite
from keras_bert_blocks.export.tflite import exporting, samples
from tests.export.tflite.common import SHORT, wide_model
from tests.helpers import ROOT, run_python, tiny_model


def test_the_report_describes_the_file(exported):
    _, report = exported("classification")
    assert report.size_bytes == report.path.stat().st_size
    assert report.largest_difference < 1e-5
    assert (report.label_agreement, report.cosine, report.mediapipe) == (1, None, "TextClassifier")
    for part in (str(report.path), "float32", " MB", " ms", "largest difference", "100.0%"):
        assert part in str(report)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"quantization": "uint8"}, ValueError, "Did you mean 'int8'"),
        ({"sequence_length": 49}, ValueError, "at most 48, the size of the position table"),
        ({"sequence_length": 2}, ValueError, "at least 3"),
        ({"sequence_length": 16.0}, TypeError, "must be an integer"),
        ({"sample_texts": [SHORT, None]}, (TypeError, ValueError), "sample_texts"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        export_tflite(tiny_model(), tmp_path / "new" / "model.tflite", **arguments)
    assert not list(tmp_path.iterdir())


def test_a_folder_and_a_foreign_model_are_refused(tmp_path):
    with pytest.raises(IsADirectoryError, match="Name a file"):
        export_tflite(tiny_model(), tmp_path)
    with pytest.raises(TypeError, match="build_bert"):
        export_tflite(keras.layers.Dense(2), tmp_path / "model.tflite")


def test_a_model_too_big_for_the_format_is_refused(tmp_path, monkeypatch):
    model = tiny_model()
    monkeypatch.setattr(type(model), "count_params", lambda self: 560_000_000)  # XLM-R large.
    with pytest.raises(ValueError, match="holds 2 GB"):
        export_tflite(model, tmp_path / "model.tflite", quantization="int8")


@pytest.fixture
def earlier(tmp_path):
    """A file that the test must leave as it was, with nothing beside it."""
    path = tmp_path / "model.tflite"
    path.write_bytes(b"earlier")
    yield path
    assert path.read_bytes() == b"earlier"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("quantization", [pytest.param(None, marks=pytest.mark.slow), "int8"])
def test_a_faulty_conversion_is_an_error(earlier, monkeypatch, quantization):
    convert, other = exporting.convert, wide_model("regression", seed=1)
    monkeypatch.setattr(exporting, "convert", lambda model, *a, **k: convert(other, *a, **k))
    with pytest.raises(ValueError, match="`values` differs from the model's"):
        export_tflite(wide_model("regression"), earlier, quantization=quantization)


def test_a_diverged_model_is_an_error(earlier):
    model = tiny_model()
    model.head.output_dense.bias.assign([np.nan, 0])
    with pytest.raises(ValueError, match="NaN"):
        export_tflite(model, earlier)


@pytest.mark.slow
def test_an_interrupted_export_leaves_the_earlier_file(earlier, monkeypatch):
    def interrupt(path):
        assert path.stat().st_size > 1000
        raise KeyboardInterrupt

    monkeypatch.setattr(exporting.bundle, "read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export_tflite(tiny_model(num_layers=1), earlier)


@pytest.mark.parametrize("count", [0, 1, 40, 5000])
def test_no_text_both_calibrates_and_checks(count):
    model = tiny_model()
    texts = [" ".join("abcdefghij"[int(digit)] for digit in str(n)) for n in range(count)]
    silent = model.tokenizer.limited(model.max_length, announce=False)
    chosen = samples.choose(model, silent, texts, model.max_length)
    calibration, check = ({tuple(e.token_ids) for e in part} for part in chosen[:2])
    assert len(calibration) >= 16 and 16 <= len(check) <= 128
    assert not calibration & check


@pytest.mark.slow
def test_exporting_and_loading_print_nothing(tmp_path):
    script = f"""
import logging, sys
from keras_bert_blocks import Tokenizer
from keras_bert_blocks import export_tflite
from keras_bert_blocks import load_tflite
from tests.helpers import tiny_model
model = tiny_model(tokenizer=Tokenizer.from_pretrained("albert-base"), vocabulary_size=30000)
print("start", file=sys.stderr, flush=True)
report = export_tflite(model, {str(tmp_path / "model.tflite")!r}, quantization="int8")
load_tflite(report.path).classify("good")
assert not logging.root.handlers
print("end", file=sys.stderr)
"""
    process = run_python("-c", script, TF_CPP_MIN_LOG_LEVEL="0")
    assert process.stdout == ""
    assert process.stderr.endswith("start\nend\n")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*truncated")
def test_the_example_needs_only_litert(exported):
    model, report = exported("classification", inputs="text", long_text="head")
    texts = [SHORT, "a very bad film " * 300]
    absent = ["tensorflow", "keras", "keras_bert_blocks", "bert_blocks", "tokenizers"]
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent})); "
        f"runpy.run_path({str(ROOT / 'examples' / 'run_tflite.py')!r}, run_name='__main__')"
    )
    lines = run_python("-c", script, report.path, *texts).stdout.splitlines()
    for line, result in zip(lines, model.classify(texts), strict=True):
        label, score, _ = line.split("\t")
        assert (label, float(score)) == (result.label, pytest.approx(result.score, abs=1e-4))
    fixture = ROOT / "tests/fixtures/format_2"
    known = json.loads((fixture / "outputs.json").read_bytes())
    lines = run_python("-c", script, fixture / "tagger.tflite", known["text"]).stdout.splitlines()
    found = [line.split("\t")[::2] for line in lines]
    assert found == [[label, known["text"][start:end]] for start, end, label in known["entities"]]
