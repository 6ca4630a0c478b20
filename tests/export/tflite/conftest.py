import functools
import os

import pytest

from benchmarks.tflite_mediapipe import VARIABLE, run_in_mediapipe
from keras_bert_blocks.export.tflite import export_tflite
from tests.export.tflite.common import wide_model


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
def mediapipe():
    if not os.environ.get(VARIABLE):
        pytest.skip(f"set {VARIABLE} to the Python of an environment that has mediapipe")
    return run_in_mediapipe
