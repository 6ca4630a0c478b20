"""Where an export is computed, and where it is written."""

import contextlib
import functools

import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from tensorflow.core.protobuf import saved_model_pb2

from keras_bert_blocks import Pooler, export_saved_model, export_tflite, load_tflite
from tests.export.test_own_models import sequential
from tests.helpers import assert_close, tiny_model

TEXTS = ["The film was good.", "dull"]


@pytest.fixture(scope="module")
def model():
    return tiny_model("regression", num_layers=1)


def served(path, model):
    return tf.saved_model.load(path).signatures["tokens"](**model.tokenizer(TEXTS))


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny_model("regression", num_layers=1),
        pytest.param(sequential, marks=pytest.mark.slow),
    ],
)
def test_the_check_does_not_depend_on_the_default_device(make, tmp_path, monkeypatch):
    """CPU:1 stands in for an accelerator, and what is computed there is 1% off."""
    call = Pooler.call

    def rough(self, inputs, **kwargs):
        outputs = call(self, inputs, **kwargs)
        return outputs * 1.01 if outputs.device.endswith("CPU:1") else outputs

    monkeypatch.setattr(Pooler, "call", functools.wraps(call)(rough))
    with tf.device("CPU:1"):
        model = make()
        assert export_tflite(model, tmp_path / "m.tflite").largest_difference < 1e-5
        export_saved_model(model, tmp_path / "m", raw_text=False)
    assert tf.config.experimental.tensor_float_32_execution_enabled()
    content = (tmp_path / "m" / "saved_model.pb").read_bytes()
    functions = saved_model_pb2.SavedModel.FromString(content).meta_graphs[0].graph_def.library
    products = [node for f in functions.function for node in f.node_def if "MatMul" in node.op]
    assert {node.device for node in products} == {""}  # A server may still use its GPU.


@pytest.mark.slow
def test_every_export_takes_a_url(model, tmp_path):
    tokens, folder = model.tokenizer(TEXTS), f"ram://{tmp_path.name}"
    expected = model(tokens)
    with contextlib.chdir(tmp_path):
        assert export_saved_model(model, f"{folder}/m", raw_text=False) == f"{folder}/m"
        assert export_tflite(model, f"{folder}/m.tflite").path == f"{folder}/m.tflite"
        for name, format in [("k", "tf_saved_model"), ("k.tflite", "litert"), ("k.onnx", "onnx")]:
            model.export(f"{folder}/{name}", format=format)
        for export in (export_saved_model, export_tflite, type(model).export):
            with pytest.raises(ValueError, match="no file system for nowhere://"):
                export(model, "nowhere://bucket/m")
    assert not list(tmp_path.iterdir())

    def content(name):
        return tf.io.gfile.GFile(f"{folder}/{name}", "rb").read()

    assert_close(served(f"{folder}/m", model), expected)
    assert_close(load_tflite(f"{folder}/m.tflite").predict(TEXTS), expected)
    loaded = tf.saved_model.load(f"{folder}/k")
    assert_close(loaded.serve(tokens), expected)
    lite = Interpreter(model_content=content("k.tflite"))
    assert_close(lite.get_signature_runner("serving_default")(**tokens), expected)
    assert_close(onnxruntime.InferenceSession(content("k.onnx")).run(None, tokens), expected)


@pytest.mark.slow
def test_a_saved_model_path_may_have_glob_characters(model, tmp_path):
    expected = model(model.tokenizer(TEXTS))
    assert_close(
        served(export_saved_model(model, tmp_path / "a*b?", raw_text=False), model), expected
    )
    with pytest.warns(UserWarning, match="Load it through a link"):
        path = export_saved_model(model, tmp_path / "run [1]" / "m[a-z]", raw_text=False)
    (tmp_path / "link").symlink_to(path)
    assert_close(served(tmp_path / "link", model), expected)
