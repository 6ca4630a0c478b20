"""Training runs that must come out the same under every strategy and on every backend.

Nine examples in batches of four give unequal token counts, an uneven last batch and, there, an
empty replica.
"""

import contextlib
import functools
import tempfile
import types
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from bert_blocks.batches.grids import Grid, multiple_of
from keras_bert_blocks import (
    Distiller,
    DistributedModel,
    create_optimizer,
    make_student,
    pretraining_dataset,
)
from tests.helpers import ALL_TASKS, SHAPES, XLNET, assert_close, examples, tiny_model, write_corpus

ONE_DEVICE = types.SimpleNamespace(scope=contextlib.nullcontext)


@functools.cache
def mirrored(replicas):
    # Only one strategy in a process can use collectives, or their keys would clash.
    reduction = None if replicas == 2 else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(replicas)], reduction)


def two_texts_a_row():
    """So few examples would not repay a packed shape, and so would each get a row."""

    def choose(loads, roomy, known, devices):
        return [
            Grid(multiple_of(devices, max(roomy.rows // 2, 1)), 2 * roomy.width, roomy.sequences)
        ]

    return mock.patch("keras_bert_blocks.training.feeding.choose_grids", choose)


def redrawn(model):
    """Draws the random weights again with NumPy, because each backend has its own generator."""
    random = np.random.default_rng(0)
    model.set_weights(
        [w if np.ptp(w) == 0 else random.normal(0, 0.15, w.shape) for w in model.get_weights()]
    )
    return model


def train(strategy, task, batch_size=4, optimizer=None, compiling=None, form=None, **overrides):
    x, y = examples(task, 9)
    with strategy.scope():
        model = redrawn(tiny_model(task, **{"dropout": 0, "num_layers": 1, **overrides}))
        # Small enough a norm that every step is clipped.
        recipe = {"learning_rate": 1e-3, "clip_norm": 0.1, **(optimizer or {})}
        model.compile(create_optimizer(**recipe), **(compiling or {}))
    data = form(x, y) if form else (x, y)
    run = {}
    if task != "encoder":
        keras.utils.set_random_seed(1)
        run["loss"] = model.fit(*data, batch_size=batch_size, epochs=2, verbose=0).history["loss"]
        run["figures"] = model.evaluate(*data, batch_size=4, verbose=0, return_dict=True)
    texts = [pair[0] for pair in x] if task == "embedding" else x
    run["predictions"] = model.predict(texts, batch_size=4, verbose=0)
    return {**run, "weights": model.get_weights()}


def distil(strategy, task, labelled=True, compiling=None):
    x, y = examples(task, 9)
    with strategy.scope():
        teacher = redrawn(tiny_model(task, dropout=0))
        student = make_student(teacher, hidden_dim=8)
        distiller = redrawn(Distiller(teacher, student))
        distiller.compile(create_optimizer(1e-3, clip_norm=0.1), **(compiling or {}))
    data = (x, y) if labelled else (x,)
    keras.utils.set_random_seed(1)
    return {
        "loss": distiller.fit(*data, batch_size=4, epochs=2, verbose=0).history["loss"],
        "figures": distiller.evaluate(*data, batch_size=4, verbose=0, return_dict=True),
        "weights": student.get_weights(),
    }


def user_model(cls):
    """A tagger-like mask, a regularizer, and a metric that ignores masks."""
    encoder = tiny_model("encoder", dropout=0, num_layers=1).encoder
    token_ids = keras.Input((None,), dtype="int32")
    dense = keras.layers.Dense(1, "sigmoid", kernel_regularizer="l2")
    model = redrawn(cls(token_ids, dense(encoder(token_ids)["pooled_output"])))
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5, global_clipnorm=0.2)
    model.compile(
        optimizer, "binary_crossentropy", metrics=[keras.metrics.FalsePositives(0.01, "wrong")]
    )
    return model


def train_user_model(strategy):
    with strategy.scope():
        model = user_model(DistributedModel)
    x, y = np.random.default_rng(0).integers(1, 30, (9, 6)), np.arange(9) % 2
    keras.utils.set_random_seed(1)
    return {
        "loss": model.fit(x, y, 4, 2, sample_weight=np.arange(9.0), verbose=0).history["loss"],
        "figures": model.evaluate(x, y, 4, verbose=0, return_dict=True),
        "predictions": model.predict(tf.data.Dataset.from_tensor_slices(x).batch(4), verbose=0),
        "weights": model.get_weights(),
    }


def pretrain_on_files(strategy):
    with strategy.scope():
        model = redrawn(tiny_model("pretraining", dropout=0, num_layers=1))
    with tempfile.TemporaryDirectory() as folder:
        path = write_corpus(Path(folder, "corpus.txt"), documents=5)
        data = pretraining_dataset(path, model, batch_size=4, sequence_length=24)
        keras.utils.set_random_seed(1)
        loss = model.fit(data, verbose=0).history["loss"]
        figures = model.evaluate(data, verbose=0, return_dict=True)
    return {"loss": loss, "figures": figures, "weights": model.get_weights()}


def scenario(task, **settings):
    return functools.partial(train, task=task, **settings)


ACCUMULATE = {"gradient_accumulation_steps": 2}
TOGETHER = {
    "optimizer": {**ACCUMULATE, "layer_decay": 0.5},
    "compiling": {"steps_per_execution": 2, "jit_compile": True},
    "recompute": True,
}
SCENARIOS = {
    **{task: scenario(task) for task in ALL_TASKS},
    "contrastive": scenario("embedding", form=lambda x, y: (x,)),
    "windows": scenario("question_answering", max_length=12),
    "dataset": scenario(
        "classification", form=lambda *data: (tf.data.Dataset.from_tensor_slices(data),)
    ),
    "accumulation": scenario("token_classification", optimizer=ACCUMULATE),
    "own model": train_user_model,
    "corpus": pretrain_on_files,
    "spans with LAMB": scenario(
        "pretraining", span_boundary=True, sentence_task="order", optimizer={"algorithm": "lamb"}
    ),
    "replaced tokens": scenario("pretraining", replaced_tokens=True),
    "adapters": scenario("classification", lora_rank=2),
    "permutations": scenario("pretraining", **XLNET),
    "BART classifier": scenario("classification", **SHAPES["seq2seq"]),
    "distilled classifier": functools.partial(distil, task="classification"),
    "distilled language model": functools.partial(distil, task="masked_lm"),
    "together": scenario("masked_lm", **TOGETHER),
    "together in float16": scenario("classification", dtype="mixed_float16", **TOGETHER),
    "together in bfloat16": scenario("classification", dtype="mixed_bfloat16", **TOGETHER),
}

#: Worker processes are slow to trace, so they run one scenario for each way of sharing a batch.
ON_WORKERS = [
    *("token_classification", "pretraining", "seq2seq", "contrastive", "windows", "dataset"),
    *("accumulation", "own model", "distilled classifier", "together in float16"),
    *("replaced tokens", "adapters"),
]
ON_JAX_PROCESSES = ["token_classification", "dataset", "own model"]


def assert_same_run(actual, expected, half_precision=False, atol=1e-5):
    """Rounding to half precision depends on how sums are split, so those runs only stay near."""
    assert actual.keys() == expected.keys()
    tolerance = 2e-2 if half_precision else atol
    assert_close(actual["weights"], expected["weights"], 2e-3 if half_precision else atol)
    if "predictions" in expected:
        assert_close(actual["predictions"], expected["predictions"], tolerance)
    if "loss" in expected:
        assert actual["loss"] == pytest.approx(expected["loss"], abs=tolerance)
        assert actual["figures"] == pytest.approx(expected["figures"], abs=tolerance)
