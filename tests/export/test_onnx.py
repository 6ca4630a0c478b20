"""Keras's ONNX export, run in ONNX Runtime, and the form of GELU that it rests on."""

import math

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from keras_bert_blocks import TransformerBlock
from tests.export.test_own_models import sequential
from tests.export.tflite.common import parsed, random_inputs, wide_model
from tests.helpers import assert_close, run_python
from tests.sweeps import sweep

FAMILIES = {
    "bert": {},
    "albert": {"sharing": "all", "embedding_dim": 8, "activation": "gelu_approximate"},
    "roberta": {"position_offset": 2, "num_segments": 1, "hidden_head": True, "pooler": False},
}


def assert_runs_alike(model, path, pick):
    model.export(str(path), format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(path)
    for shape in [(3, 7), (2, 40)]:
        inputs = random_inputs(*shape)
        feed = {x.name: inputs.get(x.name, inputs["token_ids"]) for x in session.get_inputs()}
        assert_close(session.run(None, feed), model(pick(inputs)), 1e-4)


@pytest.mark.parametrize("family", sweep(FAMILIES, quick=["bert"]))
def test_a_classifier_matches_keras(family, tmp_path):
    model = wide_model("classification", num_layers=2, family=family, **FAMILIES[family])
    assert_runs_alike(model, tmp_path / "m.onnx", dict)


@pytest.mark.slow
def test_a_model_made_of_the_layers_matches_keras(tmp_path):
    model = sequential()
    model(np.ones((1, 3), "int32"))  # Keras exports only a model that has been called.
    assert_runs_alike(model, tmp_path / "m.onnx", lambda inputs: inputs["token_ids"])


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_gelu_is_exact_in_its_negative_tail_too(dtype, rtol):
    block = TransformerBlock(num_heads=1, intermediate_dim=2)
    block.build((None, None, 2))
    gelu = block.feed_forward.intermediate_dense.activation
    x = np.arange(-3, 6, 0.25)
    expected = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x]
    np.testing.assert_allclose(tf.cast(gelu(tf.cast(x, dtype)), "float32"), expected, rtol)
    assert keras.activations.get(keras.activations.serialize(gelu)) is gelu


def test_tflite_has_gelu_as_one_op(exported):
    graph = parsed(exported("masked_lm")[1].path)
    kinds = [graph.operatorCodes[op.opcodeIndex].builtinCode for op in graph.subgraphs[0].operators]
    assert kinds.count(schema.BuiltinOperator.GELU) == 2  # The block's and the head's.


FUSED = """
from tensorflow.python.eager import context
from tests.helpers import tiny_model
for activation in ("gelu", "gelu_approximate"):
    model = tiny_model(activation=activation, num_layers=12)
    context.enable_run_metadata()
    model.predict(["a good film", "dull"], verbose=0)
    graphs = [f.post_optimization_graph for f in context.export_run_metadata().function_graphs]
    context.disable_run_metadata()
    nodes = [node for graph in graphs for node in graph.node if "fused_ops" in node.attr]
    print(sum(b"Gelu" in name for node in nodes for name in node.attr["fused_ops"].list.s))
"""


@pytest.mark.slow
def test_onednn_fuses_gelu_into_every_layers_product():
    assert run_python("-c", FUSED, TF_ENABLE_ONEDNN_OPTS="1").stdout.split() == ["12", "12"]
