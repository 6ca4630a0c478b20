"""The file as an app sees it: through LiteRT alone."""

import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from keras_bert_blocks import export_tflite
from keras_bert_blocks.export.tflite.graph import Graph, Op
from tests.export.tflite.common import (
    EVERY_TASK,
    LONG,
    SHORT,
    parsed,
    random_inputs,
    signature,
    stored_bytes,
    wide_model,
)
from tests.helpers import SHAPES, XLNET, assert_close, to_numpy
from tests.sweeps import sweep
from tests.training.scenarios import mirrored

pytestmark = pytest.mark.filterwarnings("ignore:You are using a softmax", "ignore:The int8 file")
OUTPUTS = {
    "classification": lambda logits: {"scores": keras.ops.softmax(logits)},
    "multi_label": lambda logits: {"scores": keras.ops.sigmoid(logits)},
    "regression": lambda values: {"values": values},
    "embedding": lambda vectors: {"embedding": vectors},
    "intent_slots": lambda logits: {
        "scores": keras.ops.softmax(logits["intent_logits"]),
        "logits": logits["slot_logits"],
    },
    **dict.fromkeys(
        ["token_classification", "masked_lm", "causal_lm", "seq2seq"],
        lambda logits: {"logits": logits},
    ),
}


def assert_matches(path, model, shapes, atol=1e-4):
    run = signature(path)
    for shape in shapes:
        inputs = random_inputs(*shape)
        if model.task == "seq2seq":
            inputs["decoder_token_ids"] = inputs["token_ids"][:, : 16 if shape[1] >= 16 else 5]
        expected = to_numpy(OUTPUTS.get(model.task, dict)(model(inputs)))
        found = run(**inputs)
        assert set(found) == set(expected)
        assert_close(found, expected, atol)


@pytest.mark.parametrize("task", EVERY_TASK)
def test_one_float_file_matches_keras_at_three_shapes(exported, task):
    model, report = exported(task)
    assert_matches(report.path, model, [(1, 1), (3, 7), (2, 48)])
    codes = parsed(report.path).operatorCodes
    assert schema.BuiltinOperator.CUSTOM not in {code.builtinCode for code in codes}


@pytest.mark.parametrize("shape", [XLNET, SHAPES["seq2seq"]], ids=["XLNet", "BART"])
@pytest.mark.slow
def test_the_relatives_classify(exported, shape):
    model, report = exported("classification", **shape)
    assert_matches(report.path, model, [(1, 1), (3, 7), (2, 48)])


@pytest.mark.parametrize(
    ("task", "quantization", "tolerance"),
    [("encoder", "int8", 0.1), ("question_answering", "float32", 1e-4)],
)
def test_a_static_file_has_only_fixed_shapes(exported, task, quantization, tolerance):
    model, report = exported(task, quantization, 16)
    assert_matches(report.path, model, [(1, 16)], tolerance)
    for tensor in parsed(report.path).subgraphs[0].tensors:
        assert tensor.shapeSignature is None or -1 not in tensor.shapeSignature


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        {"num_segments": 0, "pooler": False, "position_type": "sinusoidal"},
        {"num_segments": 1, "position_offset": 2, "activation": "gelu_approximate"},
        {"bottleneck_dim": 8, "num_feed_forwards": 2, "embedding_dim": 4, "activation": "relu"},
    ],
    ids=["distilbert", "roberta", "mobilebert"],
)
def test_every_family_has_the_same_three_inputs_in_order(exported, overrides):
    model, report = exported("classification", num_layers=2, **overrides)
    details = Interpreter(model_path=str(report.path)).get_input_details()
    assert [entry["name"] for entry in details] == ["token_ids", "padding_mask", "segment_ids"]
    assert_matches(report.path, model, [(2, 9)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantization", "width"),
    [
        (None, 4),
        ("float16", 2),
        ("int8", 1),
    ],
)
def test_shared_layers_and_a_tied_table_are_stored_once(exported, quantization, width):
    albert = {"sharing": "all", "num_layers": 3, "embedding_dim": 64, "hidden_dim": 128}
    settings = {"vocabulary_size": 2000, "initializer_range": 0.05, **albert}
    model, report = exported("masked_lm", quantization, **settings)
    assert stored_bytes(report.path) == pytest.approx(width * model.count_params(), rel=0.15)
    inputs = random_inputs(2, 9)
    expected = to_numpy(model(inputs))
    error = signature(report.path)(**inputs)["logits"] - expected
    assert error.std() < {4: 1e-4, 2: 0.002, 1: 0.03}[width] * expected.std()


def test_constants_are_aligned_for_memory_mapping(exported):
    content = exported("encoder", "int8", 16)[1].path.read_bytes()
    model, start = schema.Model.GetRootAs(content), np.frombuffer(content, "uint8").ctypes.data
    buffers = [model.Buffers(number) for number in range(1, model.BuffersLength())]
    assert {(buffer.DataAsNumpy().ctypes.data - start) % 16 for buffer in buffers} == {0}


@pytest.mark.parametrize("keep", sweep(["head", "tail", "both"], quick=["both"]))
def test_a_dynamic_graph_cuts_long_text_as_the_model_does(exported, keep):
    model, report = exported("embedding", max_length=14, long_text=keep)
    whole = model.tokenizer.limited(200)([LONG, SHORT])
    assert whole["token_ids"].shape[1] > model.config.max_sequence_length
    cut = model.tokenizer.limited(14, announce=False)([LONG, SHORT])
    assert_close(signature(report.path)(**whole)["embedding"], model(cut))


@pytest.mark.slow
def test_mixed_precision_under_a_strategy_exports_in_float32(tmp_path):
    with mirrored(2).scope():
        model = wide_model("regression", dtype="mixed_float16")
        export_tflite(model, tmp_path / "model.tflite")
    plain = wide_model("regression")
    plain.set_weights(model.get_weights())
    assert_matches(tmp_path / "model.tflite", plain, [(2, 9)])


def test_a_graph_for_any_batch_leaves_xnnpack_once_in_a_layer(exported):
    model, report = exported("embedding")
    graph = Graph(report.path.read_bytes())
    reshapes = [x for x in graph.operators if graph.kind(x) == Op.RESHAPE]
    made = {number for operator in graph.operators for number in operator.outputs}
    computed = [x for x in reshapes if x.inputs[1] in made]
    assert len(computed) <= model.config.num_layers + 1  # And once for the pooling.
    assert len({x.inputs[1] for x in computed}) == 2
