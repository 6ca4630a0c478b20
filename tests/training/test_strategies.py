"""The same training on one device and on several."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_bert_blocks import DistributedModel, create_optimizer
from tests.helpers import ALL_TASKS, TRAINABLE_TASKS, assert_close, examples, tiny_model
from tests.training.scenarios import (
    SCENARIOS,
    assert_same_run,
    mirrored,
    train,
    user_model,
)


def replica_cases():
    """Every scenario on 2 replicas, and each way of counting a loss on 4 too."""
    on_four = ("pretraining", "contrastive", "accumulation")
    for scenario in SCENARIOS:
        for replicas in (2, 4) if scenario in on_four else (2,):
            quick = replicas == 2 and scenario in ("accumulation", "own model")
            yield pytest.param(scenario, replicas, marks=[] if quick else pytest.mark.slow)


def test_every_task_has_a_scenario():
    assert set(ALL_TASKS) <= set(SCENARIOS)


@pytest.mark.parametrize(("scenario", "replicas"), list(replica_cases()))
def test_mirrored_replicas_match_one_device(scenario, replicas, on_one_device):
    assert_same_run(
        SCENARIOS[scenario](mirrored(replicas)), on_one_device(scenario), "16" in scenario
    )


@pytest.mark.parametrize(
    "strategy", [lambda: mirrored(1), lambda: tf.distribute.OneDeviceStrategy("CPU:1")]
)
def test_single_device_strategies(strategy, on_one_device):
    assert_same_run(SCENARIOS["accumulation"](strategy()), on_one_device("accumulation"))


def test_accumulation_equals_the_larger_batch(on_one_device):
    larger = train(tf.distribute.get_strategy(), "token_classification", batch_size=8)
    assert_same_run(on_one_device("accumulation"), larger)


def test_the_step_equals_stock_keras_on_one_device():
    models = [user_model(cls) for cls in (DistributedModel, keras.Model)]
    x, y = np.random.default_rng(0).integers(1, 30, (10, 6)), np.arange(10) % 2
    histories = [
        m.fit(x, y, 4, 2, shuffle=False, class_weight={0: 1, 1: 3}, verbose=0).history
        for m in models
    ]
    assert_close(*(model.get_weights() for model in models))
    assert_close(*({name: np.array(values) for name, values in h.items()} for h in histories))


def record_traces(model):
    """Returns a list that gains the batch's shapes whenever the Python of `train_step` runs."""
    traces, train_step = [], model.train_step

    def recording(data):
        traces.append([tensor.shape for tensor in tf.nest.flatten(data) if tensor is not None])
        return train_step(data)

    model.train_step = recording
    return traces


@pytest.mark.parametrize(("jit_compile", "expected"), [(False, 1), (True, 2)])
@pytest.mark.slow
def test_only_static_batches_are_traced_again_for_another_size(jit_compile, expected):
    model = tiny_model(num_layers=1)
    model.compile(jit_compile=jit_compile)
    traces = record_traces(model)
    for batch_size in (4, 4, 5):
        model.fit(*examples("classification", 9), batch_size=batch_size, verbose=0)
    assert len(traces) == expected


@pytest.mark.parametrize(
    "task", [task for task in TRAINABLE_TASKS if task not in ("multi_label", "regression")]
)
@pytest.mark.slow
def test_static_batches_compile_once_and_train_alike(task):
    model = tiny_model(task, dropout=0)
    model.compile(learning_rate=1e-3, jit_compile=True)
    # A span head's bias has no gradient but rounding, which Adam's usual epsilon makes a step of.
    model.optimizer.epsilon = 1e-5
    traces = record_traces(model)
    model.fit(*examples(task, 9), batch_size=4, epochs=2, shuffle=False, verbose=0)
    # XLA compiles once for each set of shapes, and this one trace admits only one.
    assert len(traces) == 1
    assert all(shape.is_fully_defined() for shape in traces[0])
    # A tagger has also been run, to check that it reproduces its examples.
    traced = model.trainer.runner._functions
    ((specs, function, _),) = (traced[key] for key in traced if key[0] == "train")
    graph = function.get_concrete_function().graph
    assert all(tensor.dtype != tf.string for op in graph.get_operations() for tensor in op.outputs)
    hlo = function.experimental_get_compiler_ir(*specs)(stage="hlo")
    assert "dot(" in hlo
    assert "[<=" not in hlo  # How HLO writes a size that depends on the data.

    packed = tiny_model(task, dropout=0)
    packed.compile(learning_rate=1e-3)
    packed.optimizer.epsilon = model.optimizer.epsilon
    packed.fit(*examples(task, 9), batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert_same_run({"weights": model.get_weights()}, {"weights": packed.get_weights()})


def test_the_step_holds_one_all_reduce_of_the_gradients(monkeypatch):
    sizes, all_reduce = [], tf.distribute.ReplicaContext.all_reduce

    def record(context, op, value, options=None):
        sizes.append(len(tf.nest.flatten(value)))
        return all_reduce(context, op, value, options)

    monkeypatch.setattr(tf.distribute.ReplicaContext, "all_reduce", record)
    with mirrored(2).scope():
        model = tiny_model(num_layers=1, dtype="mixed_float16")
    model.fit(*examples("classification"), verbose=0)
    assert sizes == [len(model.trainable_weights) + 1] * 2  # Once on each replica, with the count.


@pytest.mark.parametrize("accumulation", [None, 2])
@pytest.mark.slow
def test_an_overflow_on_one_replica_skips_the_step_on_all(accumulation):
    strategy = mirrored(2)
    with strategy.scope():
        model = tiny_model(num_layers=1, dtype="mixed_float16")
        inner = create_optimizer(1e-3, gradient_accumulation_steps=accumulation)
        model.compile(keras.optimizers.LossScaleOptimizer(inner, 8.0, dynamic_growth_steps=1))
    x, y = examples("classification", 2)
    before = model.get_weights()

    def copies():
        per_weight = [strategy.experimental_local_results(weight.value) for weight in model.weights]
        return [[copy.numpy() for copy in replica] for replica in zip(*per_weight, strict=True)]

    model.fit(x, y, sample_weight=[1, 1e9], verbose=0)
    assert_close(copies(), [before, before], 0)
    assert (model.optimizer.dynamic_scale.numpy(), model.optimizer.iterations.numpy()) == (4, 0)
    model.fit(x, y, verbose=0)
    assert_close(*copies(), 0)
    assert not np.array_equal(model.get_weights()[-1], before[-1])
    assert (model.optimizer.dynamic_scale.numpy(), model.optimizer.iterations.numpy()) == (8, 1)


def test_replicas_drop_different_units():
    strategy = mirrored(2)
    with strategy.scope():
        model = tiny_model(num_layers=1)
    model.fit(*examples("classification"), verbose=0)
    tokens = model.tokenizer(["a good film"])
    logits = tf.function(lambda: strategy.run(lambda: model(tokens, training=True)))()
    assert not np.allclose(*strategy.experimental_local_results(logits))


def test_keras_signature_of_train_step_can_be_overridden():
    class Counting(DistributedModel):
        def train_step(self, data):
            return {**super().train_step(data), "parts": tf.constant(len(data))}

    with mirrored(2).scope():
        model = user_model(Counting)
    x, y = np.arange(1, 16).reshape(5, 3), np.arange(5) % 2
    found, expected = (
        m.fit(x, y, 4, shuffle=False, verbose=0).history
        for m in (model, user_model(DistributedModel))
    )
    assert (found["parts"], found["loss"]) == ([2], pytest.approx(expected["loss"]))


def test_a_subclass_that_builds_lazily_keeps_its_optimizer():
    class Line(DistributedModel):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    model, optimizer = Line(), keras.optimizers.Adam()
    model.compile(optimizer, "mse")
    for _ in range(2):
        model.fit(np.ones((3, 1)), np.ones(3), batch_size=1, verbose=0)
    assert (model.optimizer, int(optimizer.iterations)) == (optimizer, 6)


def test_bad_setups():
    outside, strategy = tiny_model(), mirrored(4)
    x, y = examples("classification")
    with strategy.scope():
        inside = tiny_model()
        with pytest.raises(ValueError, match="model was created outside the scope"):
            outside.fit(x, y)
    with pytest.raises(ValueError, match=r"must be at least 4\. Received: batch_size=3"):
        inside.fit(x, y, batch_size=3)
    with pytest.raises(ValueError, match="must be at least 4"):
        inside.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(2))
    inside.compile(keras.optimizers.Adam())
    with pytest.raises(ValueError, match="optimizer was created outside the scope"):
        inside.fit(x, y)
