"""A program that makes many models, as cross-validation does, must not keep them all."""

import gc
import weakref

import pytest
import tensorflow as tf

from keras_bert_blocks import export_saved_model, export_tflite
from tests.helpers import examples, tiny_model

X, Y = examples("classification", 9)


def fit(model, folder):
    model.fit(X, Y, batch_size=2, verbose=0)


def predict(model, folder):
    model.predict(X * 9, verbose=0)


def to_saved_model(model, folder):
    export_saved_model(model, folder / "model")


def to_tflite(model, folder):
    export_tflite(model, folder / "model.tflite")


SLOW = [pytest.param(use, marks=pytest.mark.slow) for use in (to_saved_model, to_tflite)]


@pytest.mark.skipif(bool(tf.config.get_visible_devices("GPU")), reason="for CPUs")
@pytest.mark.parametrize("use", [fit, predict, *SLOW])
def test_a_dropped_model_frees_its_weights(use, tmp_path):
    model = tiny_model(num_layers=1)
    use(model, tmp_path)
    # A graph holds a variable's memory by its handle, even after the variable has gone.
    handles = [weakref.ref(weight.value.handle) for weight in model.weights]
    del model
    while gc.collect():
        pass
    assert sum(handle() is not None for handle in handles) == 0
