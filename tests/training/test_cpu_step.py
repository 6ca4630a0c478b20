"""On a CPU: the choice of precision, and two batches at once, which must change no result."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_bert_blocks import DistributedModel, create_optimizer
from keras_bert_blocks.training import precision
from tests.helpers import TINY, assert_close, examples, tiny_model

pytestmark = pytest.mark.skipif(bool(tf.config.get_visible_devices("GPU")), reason="for CPUs")
PLAIN = {"dropout": 0, "attention_dropout": 0, "num_layers": 1}
TEXT = "The film was good."


def test_predicting_from_another_thread_does_not_disturb_training():
    def fitted(*callbacks):
        ids, model = np.random.default_rng(0).integers(5, 60, (80, 6)), tiny_model(**PLAIN)
        model.fit({"token_ids": ids}, ids[:, 0] % 2, 4, 2, 0, list(callbacks))
        return model.get_weights()

    def keep_predicting():
        while not done.is_set():
            callback.model.predict({"token_ids": [[5, 6]]}, verbose=0)

    done, thread = threading.Event(), threading.Thread(target=keep_predicting)
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch or thread.start())
    try:
        disturbed = fitted(callback)
    finally:
        done.set()
        thread.join()
    assert_close(disturbed, fitted())


def test_a_users_model_may_run_the_encoder_in_a_function_of_its_own():
    class Own(DistributedModel):
        def __init__(self):
            super().__init__()
            self.encoder = tiny_model(**PLAIN).encoder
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
    model = tiny_model(dtype="bfloat16", **PLAIN)
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: model.compile())
    data = {"token_ids": [[5, 6]] * 8}, [0, 1] * 4
    expected = model.evaluate(*data, verbose=0)[0]
    history = model.fit(*data, 2, 1, 0, [callback]).history
    assert history["loss"] == pytest.approx([expected], abs=0.05)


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
    threads, run = [], model.trainer.runner.run

    def recording(step):
        threads.append(threading.current_thread())
        return run(step)

    monkeypatch.setattr(model.trainer.runner, "run", recording)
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
