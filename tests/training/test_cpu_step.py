"""TensorFlow's CPU step takes short cuts. Each must give what the long way gives."""

import concurrent.futures
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_bert_blocks.layers.kernels import using
from keras_bert_blocks.training.cpu_kernels import BulkKernels, SmallCallKernels, TrainingKernels

from keras_bert_blocks import DistributedModel, build_bert, create_optimizer
from keras_bert_blocks.layers import TransformerBlock
from keras_bert_blocks.training import precision
from keras_bert_blocks.training.backends.cpu_step import CALLS_BEFORE_PREPARING
from tests.helpers import TINY, assert_close, examples, tiny_model

pytestmark = pytest.mark.skipif(bool(tf.config.get_visible_devices("GPU")), reason="for CPUs")
LARGE_TABLE = {"vocabulary_size": 4096, "dropout": 0, "attention_dropout": 0, "num_layers": 1}
TEXT = "The film was good."


@pytest.mark.parametrize("kernels", [SmallCallKernels, BulkKernels, TrainingKernels])
def test_kernels_give_the_values_and_gradients_of_keras_ops(kernels):
    keras.utils.set_random_seed(0)
    block = TransformerBlock(2, 24, initializer_range=0.3)
    x, upstream = np.random.default_rng(0).normal(size=(2, 3, 5, 8)).astype("float32")
    block.build(x.shape)
    for weight in block.weights:
        weight.assign_add(keras.random.normal(weight.shape, stddev=0.3))

    def results(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = block(x)
        if kernels is BulkKernels:
            return y
        return y, tape.gradient(y, [x, *block.weights], tf.constant(upstream))

    with using(kernels()):
        traced = tf.function(results, autograph=False)
        found = traced.get_concrete_function(tf.TensorSpec([None, None, 8]))(x)
    assert_close(found, results(tf.constant(x)), atol=3e-5)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_its_share_afresh_and_independently(rate):
    seeds, ones = keras.random.SeedGenerator(0), tf.ones((2000, 67))
    first, second = (TrainingKernels().drop(ones, rate, seeds).numpy() for _ in range(2))
    np.testing.assert_allclose(np.unique(first), [0, 1 / (1 - rate)], rtol=1e-3)
    assert (first == 0).mean() == pytest.approx(rate, abs=0.005)
    assert np.abs((first == 0).mean(0) - rate).max() < 0.05
    correlations = np.corrcoef(np.hstack([first, second]).T) - np.eye(134)
    assert np.abs(correlations).max() < 0.12  # Five times what chance gives, 1 / sqrt(2000).


def fitted(task, *callbacks, **settings):
    """Most tokens come seldom, so their rows stand idle for tens of steps."""
    random = np.random.default_rng(0)
    ids = np.minimum(random.zipf(1.3, (160, 6)) + 4, 4095)
    model = tiny_model(task, **LARGE_TABLE)
    model.compile(create_optimizer(1e-2, weight_decay=0.1, layer_decay=0.8))
    y = ids[:, 0] % len(model.labels) if model.labels else None
    model.fit({"token_ids": ids}, y, 4, 2, 0, list(callbacks), **settings)
    return model


def every_step():
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)


def state(model):
    return [weight.numpy() for weight in (*model.weights, *model.optimizer.variables)]


@pytest.fixture(scope="module")
def updated_whole():
    model = fitted("classification", every_step())
    assert not model._runner._deferring_graphs  # The callback might have read the table.
    return model


def test_updating_only_the_rows_that_are_read_gives_the_same_model(updated_whole, monkeypatch):
    monkeypatch.setattr("keras_bert_blocks.training.lazy_table.MOST_STEPS", 30)  # Of 40 an epoch.
    model = fitted("classification")
    assert model._runner._deferring_graphs
    assert_close(state(model), state(updated_whole), atol=1e-5)


def test_a_checkpoint_within_an_epoch_holds_the_whole_table(updated_whole, tmp_path, monkeypatch):
    def interrupt(self, loss):
        if self.progress.total_steps == 70:
            raise KeyboardInterrupt

    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 25}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("keras_bert_blocks.training.loops.Fit._check_loss", interrupt)
        fitted("classification", **saving)
    assert_close(state(fitted("classification", **saving)), state(updated_whole), atol=1e-5)


def test_a_table_that_the_head_shares_is_updated_whole():
    model = fitted("causal_lm")
    assert not model._runner._deferring_graphs
    assert_close(state(model), state(fitted("causal_lm", every_step())), atol=1e-4)


def test_predicting_from_another_thread_does_not_disturb_training(updated_whole):
    def keep_predicting():
        while not done.is_set():
            callback.model.predict({"token_ids": [[5, 6]]}, verbose=0)

    done, thread = threading.Event(), threading.Thread(target=keep_predicting)
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch or thread.start())
    try:
        model = fitted("classification", callback)
    finally:
        done.set()
        thread.join()
    assert_close(state(model), state(updated_whole), atol=1e-5)


def test_a_users_model_may_run_the_encoder_in_a_function_of_its_own():
    class Own(DistributedModel):
        def __init__(self):
            super().__init__()
            self.encoder = tiny_model(**LARGE_TABLE).encoder
            self.pooled = tf.function(lambda x: self.encoder(x)["pooled_output"], autograph=False)

        def call(self, x):
            return self.pooled(x)

    model, ids = Own(), np.arange(48).reshape(16, 3)
    table = model.encoder.embeddings.token_embedding.embeddings
    before = table.numpy()
    model.compile(create_optimizer(1e-2, weight_decay=0), "mse")
    model.fit(ids, np.ones((16, TINY.hidden_dim)), batch_size=2, verbose=0)
    assert np.flatnonzero((table.numpy() != before).any(1)).tolist() == list(range(48))


def test_compiling_as_an_epoch_begins_and_training_in_pure_half_precision():
    model = tiny_model(dtype="bfloat16", **LARGE_TABLE)
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: model.compile())
    data = {"token_ids": [[5, 6]] * 8}, [0, 1] * 4
    expected = model.evaluate(*data, verbose=0)[0]
    history = model.fit(*data, 2, 1, 0, [callback]).history
    assert history["loss"] == pytest.approx([expected], abs=0.05)


def warmed(**settings):
    model = tiny_model(num_layers=2, initializer_range=0.1, **settings)
    for _ in range(CALLS_BEFORE_PREPARING):
        model.predict([TEXT], verbose=0)
    assert model._runner._prepared
    return model


def test_prepared_weights_follow_every_kind_of_change():
    model = warmed(intermediate_dim=2**20 // TINY.hidden_dim)
    kernel = model.encoder.transformer.blocks[0].feed_forward.output_dense.kernel
    changes = [
        lambda: kernel.assign(kernel * 0.5),
        lambda: kernel.value.assign_sub(keras.random.normal(kernel.shape, stddev=0.1)),
        lambda: kernel.value.scatter_nd_add([[3, 1]], [30.0]),
    ]
    for change in changes:
        model._runner._patience = 1
        before = model.predict([TEXT], verbose=0)
        assert model._runner._prepared
        assert_close(before, model(model.tokenizer([TEXT])))
        change()
        after = model.predict([TEXT], verbose=0)
        assert_close(after, model(model.tokenizer([TEXT])))
        assert np.abs(after - before).max() > 3e-5


def test_half_precision_casts_its_kernels_once_and_threads_share_them():
    model = warmed(intermediate_dim=2**16 // TINY.hidden_dim, dtype="mixed_bfloat16")
    (prepared,) = model._runner._prepared.values()
    held = [x for x in prepared._run.captured_inputs if x.dtype == tf.bfloat16]
    assert len(held) == 4
    texts = [TEXT, "dull", "a very bad plot"] * 2
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda text: model.predict([text], verbose=0)[0], texts))
    assert_close(np.array(found), build_bert(model, task="auto")(model.tokenizer(texts)), 0.02)


@pytest.mark.parametrize(
    ("flags", "width", "onednn", "policy"),
    [
        ({"avx512_bf16"}, 384, "1", "mixed_bfloat16"),
        ({"amx_bf16"}, 256, "1", "mixed_bfloat16"),
        ({"avx512_bf16"}, 384, "0", "float32"),
        ({"avx512_bf16"}, 128, "1", "float32"),
        ({"avx512f", "avx512_vnni"}, 384, "1", "float32"),
    ],
)
def test_auto_takes_bfloat16_only_where_it_pays(flags, width, onednn, policy, monkeypatch):
    monkeypatch.setattr(precision, "_cpu_flags", lambda: flags)
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", onednn)
    model = tiny_model(dtype="auto", hidden_dim=width, num_layers=1, num_heads=2)
    assert model.dtype_policy.name == model.encoder.dtype_policy.name == policy


@pytest.mark.parametrize(
    ("capabilities", "policy"), [([(8, 0)], "mixed_bfloat16"), ([(9, 0), (7, 5)], "float32")]
)
def test_auto_needs_every_gpu_to_have_bfloat16(capabilities, policy, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: capabilities)
    details = lambda gpu: {"compute_capability": gpu}  # noqa: E731
    monkeypatch.setattr(tf.config.experimental, "get_device_details", details)
    assert precision.fastest_policy(128) == policy


def test_emulated_bfloat16_is_announced(monkeypatch):
    monkeypatch.setattr(precision, "_cpu_flags", lambda: {"avx2"})
    model = tiny_model(dtype="mixed_bfloat16", hidden_dim=256, num_layers=1, num_heads=2)
    with pytest.warns(UserWarning, match="no bfloat16 instructions"):
        model.predict(["good"], verbose=0)


def record_threads(model, monkeypatch):
    threads, run = [], model._runner.run

    def recording(kind, whole):
        threads.append(threading.current_thread())
        return run(kind, whole)

    monkeypatch.setattr(model._runner, "run", recording)
    return threads


def test_overlapping_batches_give_exactly_the_results_of_batches_in_turn(monkeypatch):
    model, texts = tiny_model(num_layers=1), examples("classification", 23)[0]
    threads = record_threads(model, monkeypatch)
    overlapped = model.predict(texts, batch_size=4, verbose=0)
    assert [thread is threading.current_thread() for thread in threads] == [True] + [False] * 5
    events = []
    watcher = keras.callbacks.LambdaCallback(
        on_predict_batch_begin=lambda step, logs: events.append(step),
        on_predict_batch_end=lambda step, logs: events.append(step),
    )
    in_turn = model.predict(texts, batch_size=4, verbose=0, callbacks=[watcher])
    assert events == sorted([*range(6)] * 2)
    assert np.array_equal(overlapped, in_turn)
    assert_close(overlapped, model(model.tokenizer(texts)))


def test_large_batches_and_streams_do_not_overlap(monkeypatch):
    model = tiny_model(num_layers=1)
    threads = record_threads(model, monkeypatch)
    model.predict([TEXT] * 900, batch_size=450, verbose=0)
    model.predict(([TEXT] for _ in range(3)), verbose=0)
    assert threads == [threading.current_thread()] * 5


def test_a_long_source_counts_towards_a_batchs_size(monkeypatch):
    model = tiny_model("seq2seq", num_layers=1)
    threads = record_threads(model, monkeypatch)
    model.predict([(" ".join([TEXT] * 4), "good")] * 400, batch_size=200, verbose=0)
    assert threads == [threading.current_thread()] * 2


def test_a_patched_layer_is_run_in_turn(monkeypatch):
    model = tiny_model(num_layers=1)
    layer = model.encoder.transformer.blocks[0].attention.weights_dropout
    drop = layer.call
    layer.call = lambda inputs, training=None: drop(inputs, training=True)  # Monte Carlo dropout.
    threads = record_threads(model, monkeypatch)
    model.predict([TEXT] * 6, batch_size=2, verbose=0)
    assert threads == [threading.current_thread()] * 3
