"""What every backend's step must do. It runs on any backend: set KERAS_BACKEND."""

import threading

import keras
import numpy as np
import pytest

from bert_blocks.batches.rows import Rows
from keras_bert_blocks import Distiller, DistributedModel, create_optimizer, make_student
from tests.helpers import Crash, assert_close, examples, tiny_model

BACKEND = keras.backend.backend()
X = np.random.default_rng(0).normal(size=(7, 3)).astype("float32")
Y = X[:, :1] - 2 * X[:, 1:2]


class Line(DistributedModel):
    """Built lazily. It has a penalty on its outputs, and a weight that nothing reads."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.unread = self.add_weight((2, 2), "ones")
        self.dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", **kwargs)

    def call(self, x):
        y = keras.ops.cast(self.dense(x), "float32")
        self.add_loss(0.5 * keras.ops.mean(y))
        return y


def descend(groups):
    """`Line` under SGD with weight decay, in NumPy."""
    kernel = np.ones((3, 1))
    for rows in groups:
        x, y = X[rows], Y[rows]
        gradient = x.T @ (2 * (x @ kernel - y) + 0.5) / len(x)
        kernel = kernel * (1 - 0.1 * 0.2) - 0.1 * gradient
    return kernel


@pytest.mark.parametrize("compiling", [{}, {"run_eagerly": True}])
@pytest.mark.parametrize(("accumulation", "cuts"), [(None, [2, 4, 6]), (3, [6])])
def test_updates_match_numpy(accumulation, cuts, compiling):
    model = Line()
    optimizer = keras.optimizers.SGD(
        0.1, weight_decay=0.2, gradient_accumulation_steps=accumulation
    )
    model.compile(optimizer, "mse", metrics=["mae"], **compiling)
    model.fit(X, Y, batch_size=2, shuffle=False, verbose=0)
    kernel = descend(np.split(np.arange(7), cuts))
    assert_close([model.dense.kernel, model.unread], [kernel, np.ones((2, 2))])
    errors = X @ kernel - Y
    expected = [np.mean(errors**2) + 0.5 * np.mean(X @ kernel), np.mean(abs(errors))]
    assert model.evaluate(X, Y, batch_size=3, verbose=0) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("accumulation", [None, 2])
def test_loss_scaling_skips_an_overflow_and_grows_again(accumulation):
    model = Line(dtype="mixed_float16")
    inner = keras.optimizers.SGD(0.1, weight_decay=0.2, gradient_accumulation_steps=accumulation)
    model.compile(keras.optimizers.LossScaleOptimizer(inner, 8.0, dynamic_growth_steps=1), "mse")

    def state():
        values = model.optimizer.dynamic_scale, inner.iterations
        return [float(keras.ops.convert_to_numpy(value)) for value in values]

    model.fit(X, Y, sample_weight=np.full(7, 1e9), verbose=0)
    assert state() == [4, 0]
    assert_close(model.dense.kernel, np.ones((3, 1)), 0)
    model.fit(X, Y, sample_weight=np.ones(7), verbose=0)
    assert state() == [8, 1]
    assert_close(model.dense.kernel, descend([np.arange(7)]), 2e-3)


def test_a_step_of_ones_own_has_one_signature_on_every_backend():
    class Counting(Line):
        def train_step(self, data):
            return {**super().train_step(data), "rows": keras.ops.sum(data[0][:, 0] * 0 + 1)}

    model = Counting()
    model.compile(keras.optimizers.SGD(0.1, weight_decay=0.2), "mse")
    assert model.train_on_batch(X, Y, return_dict=True)["rows"] == 7
    assert_close(model.dense.kernel, descend([np.arange(7)]))


def test_statistics_and_random_streams_move_on_between_steps():
    x = keras.Input((3,))
    norm, dropout = keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.5)
    model = DistributedModel(x, keras.ops.sum(dropout(norm(x)), axis=1, keepdims=True))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    losses = model.fit(X, Y, epochs=3, shuffle=False, verbose=0).history["loss"]
    assert len(set(losses)) == 3
    assert_close(norm.moving_mean, X.mean(axis=0) * (1 - 0.5**3))


def test_training_leaves_alone_the_memory_that_a_weight_shares():
    model, twin = Line(), keras.Variable(np.zeros((2, 2), "float32"))
    model.compile(keras.optimizers.SGD(0.1, use_ema=True), "mse")
    twin.assign(model.unread.value)
    for _ in range(2):  # The first ends by giving each weight its moving average.
        model.fit(X, Y, verbose=0)
    assert_close(twin, np.ones((2, 2)), 0)


@pytest.mark.parametrize("accumulation", [None, 2])
def test_a_run_stopped_within_an_epoch_resumes_exactly(accumulation, tmp_path):
    def fit(steps, **saving):
        keras.utils.set_random_seed(0)
        x = keras.Input((3,))
        hidden = keras.layers.Dropout(0.5)(keras.layers.BatchNormalization()(x))
        model = DistributedModel(x, keras.layers.Dense(1)(hidden))
        model.compile(create_optimizer(0.1, gradient_accumulation_steps=accumulation), "mse")
        crash = Crash(steps)
        model.fit(X, Y, batch_size=2, epochs=3, verbose=0, callbacks=[crash], **saving)
        return [*model.get_weights(), *model.optimizer.variables], steps - crash.left

    whole, _ = fit(-1)
    with pytest.raises(KeyboardInterrupt):
        fit(7, checkpoint_dir=tmp_path, checkpoint_every=1)
    resumed, steps = fit(-1, checkpoint_dir=tmp_path)
    assert steps == 6  # Of 12. The seventh was not saved.
    assert_close(resumed, whole, 0)


def test_a_distiller_reads_the_teacher_as_it_is_now():
    teacher = tiny_model("token_classification", num_layers=1, dropout=0)
    distiller = Distiller(teacher, student := make_student(teacher, num_layers=1))
    distiller.compile(create_optimizer(0.0))
    x, _ = examples("token_classification", 3)
    teacher.set_weights([weight * 2 for weight in student.get_weights()])
    assert distiller.evaluate(x, verbose=0, return_dict=True)["soft_loss"] > 1e-2
    teacher.set_weights(student.get_weights())
    assert distiller.evaluate(x, verbose=0, return_dict=True)["soft_loss"] < 1e-5


@pytest.mark.skipif(BACKEND != "jax", reason="only JAX compiles each shape")
def test_texts_of_every_length_and_number_come_in_a_few_shapes():
    model, shapes = tiny_model(num_layers=1), []
    predict_step = model.predict_step
    model.predict_step = lambda data: (
        shapes.append(data[0]["token_ids"].shape) or predict_step(data)
    )
    for words in range(1, 47):
        model.classify(["film " * words] * (3 + words % 2))
    assert shapes == [(4, 16), (4, 32), (4, 48)]


@pytest.mark.skipif(BACKEND != "jax", reason="`keras.distribution` is for JAX")
def test_a_model_made_outside_the_distribution_is_refused():
    model = Line()
    with keras.distribution.DataParallel().scope(), pytest.raises(ValueError, match="outside the"):
        model.predict(X)


def test_the_next_batch_is_collated_while_a_step_runs(monkeypatch):
    collated, collate = threading.Semaphore(0), Rows.collate

    def announcing(*arguments):
        collated.release()
        return collate(*arguments)

    def wait_for_the_next(batch, logs):
        """The first batch is also collated to build the model, and the fourth is the last."""
        assert all(collated.acquire(timeout=60) for _ in range([3, 1, 1, 0][batch]))

    monkeypatch.setattr(Rows, "collate", announcing)
    model = Line()
    model.compile("sgd", "mse")
    waiting = keras.callbacks.LambdaCallback(on_train_batch_end=wait_for_the_next)
    model.fit(X, Y, batch_size=2, verbose=0, callbacks=[waiting])


@pytest.mark.parametrize("saves_after", ["epoch", 1])
def test_the_loss_is_read_seldom_yet_nothing_is_saved_after_a_nan(saves_after, tmp_path):
    model, y = Line(), np.tile(Y, (20, 1))
    y[40] = np.nan
    model.compile(keras.optimizers.SGD(0.01), "mse")
    path = tmp_path / "model.weights.h5"
    saving = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=saves_after)
    with pytest.raises(FloatingPointError, match=f"by step {41 if saves_after == 1 else 64} "):
        model.fit(np.tile(X, (20, 1)), y, 1, shuffle=False, verbose=0, callbacks=[saving])
    assert path.exists() == (saves_after == 1)
    if path.exists():
        model.load_weights(path)
        assert np.isfinite(model.get_weights()[-1]).all()


@pytest.mark.skipif(BACKEND != "torch", reason="only PyTorch dispatches each op from Python")
def test_a_step_of_six_layers_dispatches_few_ops_and_never_waits_for_the_device():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            names.extend([] if function.is_view else [function.__name__])  # Views launch nothing.
            return function(*arguments, **options or {})

    model, names = tiny_model(num_layers=6, pooling="mean"), []
    run = model.trainer.runner.run

    def counted(step):
        names.clear()
        with Counting():
            return run(step)

    model.trainer.runner.run = counted
    model.fit(*examples("classification", 8), batch_size=4, verbose=0)
    assert 100 < len(names) < 1000
    assert "_local_scalar_dense.default" not in names  # This op reads a value.
