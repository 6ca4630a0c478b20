"""Static files on LiteRT's real GPU accelerator, with no CPU to fall back on.

Mesa's software driver stands for the GPU. Like a phone's, it computes in float16 by default.
"""

import keras
import numpy as np
import pytest

from keras_bert_blocks import export_tflite
from tests.export.tflite.common import (
    CODED,
    claimed_runtime,
    put_on_grid,
    random_inputs,
    signature,
    wide_model,
    with_familiarity,
)
from tests.helpers import ALL_TASKS, SHAPES, XLNET, assert_close, like_preset, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore:You are using a softmax")
LENGTH = 32  # From here on, constants with a row for each position are stored as the weights are.
MOBILEBERT = {"bottleneck_dim": 8, "num_feed_forwards": 2, "embedding_dim": 4, "activation": "relu"}
#: Every task and every kind of layer, paired up because each export takes seconds.
CASES = {
    "encoder": ("float32", {"num_segments": 0, "position_type": "sinusoidal"}),
    "classification": ("float16", CODED),
    "multi_label": ("float16", {**XLNET, "num_layers": 2}),
    "regression": ("float32", SHAPES["seq2seq"]),
    "embedding": ("float16", like_preset("mpnet-base")),
    "token_classification": ("float32", like_preset("deberta-v2-xlarge")),
    "intent_slots": ("float16", MOBILEBERT),
    "question_answering": ("float32", {**like_preset("modernbert-base"), "num_layers": 2}),
    "masked_lm": ("float16", {"sharing": "all", "embedding_dim": 32, "hidden_dim": 64}),
    "pretraining": ("float32", {}),
    "causal_lm": ("float16", {"activation": "gelu_approximate"}),
    "seq2seq": ("float32", {}),
}


def calls_for(model):
    """A full row and two padded ones, as a list of calls and as one batch."""
    batch = {name: rows[::3] for name, rows in random_inputs(7, LENGTH).items()}
    batch["token_ids"][1, 2] = 1  # MPNet's padding id, which changes the later positions.
    if model.task == "seq2seq":
        batch["decoder_token_ids"] = batch["token_ids"][::-1]
    return [[rows[None, number] for rows in batch.values()] for number in range(3)], batch


def assert_matches(outputs, model, batch, share):
    """At the real tokens, within a share of each output's largest value."""
    for found, expected in zip(outputs, map(to_numpy, model.serve(batch).values()), strict=True):
        found = found.reshape(expected.shape)
        if expected.shape[:2] == (3, LENGTH) and model.task != "seq2seq":
            found, expected = (x[batch["padding_mask"] > 0] for x in (found, expected))
        assert_close(found, expected, share * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("task", ALL_TASKS)
def test_a_static_file_runs_wholly_on_the_gpu_and_on_its_oldest_runtime(run_on, tmp_path, task):
    quantization, overrides = CASES[task]
    model = wide_model(task, **overrides)
    if task == "classification":
        with_familiarity(model)
    path = tmp_path / "m.tflite"
    export_tflite(model, path, quantization=quantization, sequence_length=LENGTH)
    calls, batch = calls_for(model)
    assert_matches(*run_on("current", [(path, calls)], "gpu"), model, batch, 0.01)
    exactness = 2e-5 if quantization == "float32" else 3e-3
    assert_matches(*run_on(claimed_runtime(path), [(path, calls)]), model, batch, exactness)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_file_of_integers_is_right_when_the_cpu_takes_some_ops(run_on, tmp_path, quantization):
    model = wide_model("classification", **CODED)
    put_on_grid(model)
    kernel = model.encoder.transformer.blocks[0].feed_forward.output_dense.kernel
    kernel.assign(kernel.numpy() * (np.arange(32) != 3))  # A dead unit, which has only its bias.
    with_familiarity(model)
    path = tmp_path / "m.tflite"
    export_tflite(model, path, quantization=quantization, sequence_length=LENGTH)
    calls, batch = calls_for(model)
    assert_matches(*run_on("current", [(path, calls)], "gpu and cpu"), model, batch, 0.02)


@pytest.mark.slow
def test_values_that_float16_could_not_square(run_on, tmp_path):
    model = wide_model("embedding")
    widest = model.encoder.transformer.blocks[0].feed_forward.output_dense
    widest.kernel.assign(widest.kernel * 1000)
    for weight in model.encoder.embeddings.weights:
        if len(weight.shape) == 2:  # Their variance becomes 1e-6, which is 0 in float16.
            weight.assign(weight * 3e-3)
    report = export_tflite(model, tmp_path / "m.tflite", sequence_length=LENGTH)
    calls, batch = calls_for(model)
    (halves,), (singles,) = (
        run_on("current", [(report.path, calls)], each) for each in ("gpu", "gpu in float32")
    )
    assert_matches(halves, model, batch, 0.01)
    assert_matches(singles, model, batch, 2e-5)
    assert np.abs(halves[0] - singles[0]).max() > 1e-5  # The default really is float16.


def test_a_float16_table_is_as_small_and_as_exact_in_a_static_file(tmp_path):
    model = wide_model("embedding", vocabulary_size=5000, hidden_dim=64)
    report = export_tflite(model, tmp_path / "m.tflite", quantization="float16", sequence_length=4)
    assert report.size_bytes < 2.15 * model.count_params()
    inputs = random_inputs(1, 4) | {"token_ids": np.array([[0, 2049, 4097, 4999]], "int32")}
    assert_close(signature(report.path)(**inputs)["embedding"], model(inputs), 3e-4)


def test_what_a_model_of_your_own_computes_is_kept(tmp_path):
    """Its outputs show the huge constants, the rows that are all hidden, and awkward slices."""
    ids = keras.Input((6,), dtype="int32", name="token_ids")
    x = keras.layers.Embedding(100, 4, embeddings_initializer="normal")(ids) * 20
    hidden = keras.ops.cast(ids > 50, "float32")
    outputs = {
        "hidden": x[:, :, 1] - hidden * 1e9,
        "weights": keras.ops.softmax(x[:, :, 0] + hidden * -3e9),
        "slices": x[:, -1, 1:3] + x[:, 2:5, 0][:, 1:] + x[:, ::3, 2],
        "unit": x * keras.ops.rsqrt(keras.ops.mean(x * x, -1, keepdims=True) + 0.1),
    }
    model = keras.Model(ids, outputs)
    report = export_tflite(model, tmp_path / "m.tflite")
    for tokens in np.array([[[3, 70, 12, 99, 0, 51]], [[60, 70, 52, 99, 80, 51]]], "int32"):
        assert_close(signature(report.path)(token_ids=tokens), model(tokens))
