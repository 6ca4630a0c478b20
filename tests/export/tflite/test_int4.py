import functools

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from bert_blocks.tasks.shared.familiarity import Familiarity, distance_quantiles, unit_length
from bert_blocks.tasks.shared.fit_record import FitRecord
from keras_bert_blocks import export_tflite, load_tflite
from keras_bert_blocks.export.tflite.size import FileSize
from tests.export.tflite.common import (
    LONG,
    SHORT,
    claimed_runtime,
    parsed,
    put_on_grid,
    random_inputs,
    wide_model,
)
from tests.helpers import XLNET, assert_close

CASES = {
    "pruned": (
        "classification",
        "text",
        {"labels": 40, "head_dim": 16, "hidden_dim": 48, "pooling": "mean"},
    ),
    "shared": ("embedding", "ids", {"sharing": "all", "num_layers": 3, "embedding_dim": 32}),
}


@pytest.fixture(scope="module")
def on_grid(tmp_path_factory):
    """Gives a model, its rounded matrices and its report."""

    @functools.cache
    def export(case):
        task, inputs, overrides = CASES[case]
        model = wide_model(task, **overrides)
        matrices = put_on_grid(model)
        path = tmp_path_factory.mktemp(case) / "model.tflite"
        return model, matrices, export_tflite(model, path, quantization="int4", inputs=inputs)

    return export


def int4_matrices(path):
    """The integers of each stored matrix, and the scales that it is used with."""
    file, found = parsed(path), {}
    for tensor in file.subgraphs[0].tensors:
        data = file.buffers[tensor.buffer].data
        if tensor.type == schema.TensorType.INT4 and data is not None:
            halves = np.stack([data % 16, data // 16], axis=1).astype(int).reshape(tensor.shape)
            found[tensor.buffer] = (halves + 8) % 16 - 8, tensor.quantization.scale
    return list(found.values())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_model_on_the_grid_is_stored_exactly_and_once(on_grid, case):
    model, matrices, report = on_grid(case)
    stored = int4_matrices(report.path)
    assert len(stored) == len(matrices) - 1  # Neither uses its pooler.
    for integers, scales in stored:
        (values,) = [
            x
            for x in matrices
            if x.shape == integers.shape and np.array_equal(np.sign(x), np.sign(integers))
        ]
        steps = np.abs(values).max(axis=1) / 7
        assert_close(integers * steps[:, None], values, 1e-6)
        if len(scales) > 1:  # A table's steps are looked up with its rows.
            assert_close(scales, steps, 1e-7)
    assert report.largest_difference < 0.01
    found, expected = (
        x.predict([SHORT, LONG[:90]], verbose=0) for x in (load_tflite(report.path), model)
    )
    assert_close(*(x - x.mean(axis=1, keepdims=True) for x in (found, expected)), 0.05)
    assert claimed_runtime(report.path) == "2.17"


def test_xnnpack_runs_the_network_in_one_piece(on_grid):
    interpreter = Interpreter(model_path=str(on_grid("pruned")[2].path))
    interpreter.allocate_tensors()
    names = [operator["op_name"] for operator in interpreter._get_ops_details()]
    assert names.count("DELEGATE") == 1
    assert "SQUARE" not in names  # The norms have lost their needless terms.


def test_int4_also_runs_on_the_plain_kernels(on_grid):
    model, _, report = on_grid("shared")
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_path=str(report.path), experimental_op_resolver_type=plain)
    inputs = random_inputs(3, 7)
    assert_close(interpreter.get_signature_runner()(**inputs)["embedding"], model(inputs), 0.02)


@pytest.mark.slow
def test_a_model_off_the_grid_is_rounded_with_a_warning(tmp_path):
    model = wide_model("embedding", num_layers=2, intermediate_dim=65, initializer_range=0.5)
    with pytest.warns(UserWarning, match=r'mean cosine.*`shrink`.*quantization="int8"'):
        report = export_tflite(model, tmp_path / "m.tflite", quantization="int4", inputs="text")
    assert report.cosine > 0.9
    assert len(int4_matrices(report.path)) == 8  # Two tables, and the kernels of even length.
    assert report.size_bytes <= FileSize(model, model.tokenizer, "int4")(model.config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "quantization", "overrides"),
    [
        ("classification", "int4", {"labels": 77, "pooling": "mean", "head_dim": 32}),
        ("intent_slots", "int8", {"pre_norm": True}),
        ("question_answering", "float16", {"embedding_dim": 64}),
        ("regression", "float32", {"sharing": "all"}),
        ("multi_label", "int8", XLNET),
    ],
)
def test_the_size_is_known_beforehand(tmp_path, task, quantization, overrides):
    shape = {"num_layers": 2, "hidden_dim": 256, "intermediate_dim": 384, "vocabulary_size": 5000}
    model = wide_model(task, **shape, initializer_range=0.02, **overrides)
    put_on_grid(model)
    if task in ("classification", "intent_slots"):
        random = np.random.default_rng(0)
        centres = unit_length(random.normal(size=(model.head.units, 256)).astype("float32"))
        distances = distance_quantiles(random.random(50))
        readable = random.integers(2, size=5000, dtype="uint8")
        familiarity = Familiarity(centres, distances, readable=readable)
        model.adopt_record(FitRecord(familiarity=familiarity))
    report = export_tflite(model, tmp_path / "m.tflite", quantization=quantization, inputs="text")

    other = wide_model(task, **overrides)  # Of another shape.
    bound = FileSize(other, model.tokenizer, quantization)(model.config)
    assert report.size_bytes <= bound
    assert overrides == XLNET or bound < 1.02 * report.size_bytes
