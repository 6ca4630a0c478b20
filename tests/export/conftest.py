import functools
import os

import pytest

from benchmarks import tflite_runtimes
from benchmarks.tflite_mediapipe import VARIABLE, run_in_mediapipe
from keras_bert_blocks import export_tflite
from keras_bert_blocks.export.tflite import text_file
from tests.export.tflite.common import wide_model

EVERY_CHARACTER = text_file._assigned_characters


@pytest.fixture(autouse=True)
def few_characters(monkeypatch):
    """An export that takes text tries every character, which takes a third of its time.

    Most tests have the same tiny tokenizer, so only those that ask for `every_character` do that.
    """
    monkeypatch.setattr(text_file, "_assigned_characters", lambda: EVERY_CHARACTER()[::200])


@pytest.fixture
def every_character(few_characters, monkeypatch):
    monkeypatch.setattr(text_file, "_assigned_characters", EVERY_CHARACTER)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Gives a model and its report. Converting is slow, so tests share them."""

    @functools.cache
    def export_once(task, quantization, sequence_length, inputs, overrides):
        model = wide_model(task, **dict(overrides))
        path = tmp_path_factory.mktemp(task) / "model.tflite"
        return model, export_tflite(
            model, path, quantization=quantization, inputs=inputs, sequence_length=sequence_length
        )

    def export(task, quantization=None, sequence_length=None, inputs="ids", **overrides):
        return export_once(
            task, quantization, sequence_length, inputs, frozenset(overrides.items())
        )

    return export


@pytest.fixture
def run_on():
    if not os.environ.get(tflite_runtimes.VARIABLE):
        pytest.skip(f"set {tflite_runtimes.VARIABLE} to a folder that .ci/install-runtimes filled")
    return tflite_runtimes.run_on


@pytest.fixture
def mediapipe():
    if not os.environ.get(VARIABLE):
        pytest.skip(f"set {VARIABLE} to the Python of an environment that has mediapipe")
    return run_in_mediapipe
