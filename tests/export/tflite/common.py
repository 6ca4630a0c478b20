"""Models and file readers that the TFLite tests share."""

import dataclasses

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from bert_blocks.tasks.shared.familiarity import SHARES, Familiarity, unit_length
from bert_blocks.tasks.shared.fit_record import FitRecord
from tests.helpers import ALL_TASKS, VOCABULARY, XLNET, tiny_model
from tests.sweeps import sweep

SHORT = "the film was good"
LONG = "bob lives in rome and " + "the plot was not very good , " * 9 + "ann lives in paris"


EVERY_TASK = sweep(ALL_TASKS, quick=["classification", "token_classification", "embedding"])

#: The options of the files that take text, which the tests of short and of long texts share.
TAGGERS = {
    "head": {},
    "both": {"tag_unit": "token", "labels": ("O", "S-A", "B-A", "E-A", "B")},
    "tail": XLNET,
    "windows": {},
}
READERS = {
    "head": {"allow_no_answer": False, "max_answer_length": 4},
    "tail": {"allow_no_answer": True, "max_answer_length": 4},
    "windows": {},
}
#: A token table of codes, as `shrink` makes for small files.
CODED = {"token_codes": 8, "refined_tokens": 30}


def wide_model(task, **overrides):
    """Wide enough to be quantized, with biases and norms that are not the identity."""
    model = tiny_model(
        task, **{"num_layers": 1, "hidden_dim": 32, "intermediate_dim": 64, **overrides}
    )
    random = np.random.default_rng(0)
    for weight in model.weights:
        if len(weight.shape) == 1 and weight.trainable:
            weight.assign(weight + random.normal(0, 0.1, weight.shape).astype("float32"))
    return model


def random_inputs(batch, length):
    """Later rows are padded."""
    random = np.random.default_rng(length)
    mask = np.arange(length) < np.maximum(length - 2 * np.arange(batch), 1)[:, None]
    inputs = {
        "token_ids": random.integers(5, len(VOCABULARY), (batch, length)),
        "padding_mask": mask,
        "segment_ids": random.integers(2, size=(batch, length)),
    }
    return {name: (values * mask).astype("int32") for name, values in inputs.items()}


def assert_same(found, expected, tolerance=1e-4):
    """For results that mix numbers with names."""
    if dataclasses.is_dataclass(expected):
        assert type(found) is type(expected)
        found, expected = vars(found), vars(expected)
    if isinstance(expected, dict):
        found, expected = (
            [*each.items(), *getattr(each, "tables", {}).items()] for each in (found, expected)
        )
    if isinstance(expected, list | tuple):
        for a, b in zip(found, expected, strict=True):
            assert_same(a, b, tolerance)
    else:
        assert found == pytest.approx(expected, abs=tolerance)


def signature(path):
    """LiteRT's own runner, with none of this package in between."""
    return Interpreter(model_path=str(path)).get_signature_runner("serving_default")


def parsed(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)


def stored_bytes(path):
    """The size of the graph's constants."""
    return sum(len(buffer.data) for buffer in parsed(path).buffers if buffer.data is not None)


def claimed_runtime(path):
    """The file's `min_runtime_version`, such as "2.17"."""
    file = parsed(path)
    (entry,) = (x for x in file.metadata if x.name == b"min_runtime_version")
    return bytes(file.buffers[entry.buffer].data).decode().removesuffix(".0")


def with_familiarity(model):
    """Gives a classifier a familiarity that varies from text to text, without training it."""
    random, width = np.random.default_rng(0), model.config.hidden_dim
    centres = unit_length(random.normal(size=(2, width)).astype("float32"))
    distances = np.linspace(0.8, 1.8, len(SHARES), dtype="float32")
    readable = (np.arange(model.config.vocabulary_size) >= 5).astype("uint8")
    model.adopt_record(FitRecord(familiarity=Familiarity(centres, distances, readable=readable)))
    return model


def put_on_grid(model):
    """Rounds the encoder's matrices as training through int4 does. Returns them, as rows."""
    matrices = []
    for weight in model.weights:
        is_output = "head/output_dense" in weight.path
        if len(weight.shape) == 2 and min(weight.shape) >= 32 and not is_output:
            axis = 0 if weight.name == "kernel" else 1
            values = weight.numpy()
            step = np.abs(values).max(axis, keepdims=True).astype("float16").astype("float32") / 7
            weight.assign(np.rint(values / step) * step)
            matrices.append(weight.numpy() if axis else weight.numpy().T)
    return matrices
