"""What the user sets on an optimizer, a model or a dataset is what training uses."""

import keras
import numpy as np
import pytest

from keras_bert_blocks import DistributedModel, build_bert, create_optimizer
from keras_bert_blocks.training import precision
from tests.helpers import assert_close, tiny_model

X, Y = np.arange(16, dtype="float32").reshape(8, 2) / 16, np.ones((8, 1), "float32")


def linear(optimizer, layers=1):
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((2,))
    for _ in range(layers):
        x = keras.layers.Dense(1)(x)
    model = DistributedModel(inputs, x)
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("by_compile", [True, False])
def test_a_new_rate_is_the_peak_of_a_schedule_that_has_a_length(by_compile):
    model = tiny_model(num_layers=1)
    model.compile(create_optimizer(3e-5, total_steps=1000))
    if by_compile:
        model.compile(learning_rate=2e-5)
    else:
        model.optimizer.learning_rate = 2e-5
    model.optimizer.iterations.assign(99)  # The last update of the warm-up.
    assert float(model.optimizer.learning_rate) == pytest.approx(2e-5)


def test_a_scheduler_callback_replaces_a_schedule_that_has_a_length():
    model, rates = linear(create_optimizer(3e-5, total_steps=1000)), []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: rates.append(float(model.optimizer.learning_rate))
    )
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 2e-5)
    model.fit(X, Y, batch_size=2, callbacks=[scheduler, watch], verbose=0)
    assert rates == pytest.approx([2e-5] * 4)


def test_a_fit_without_a_step_keeps_the_weights_under_a_moving_average():
    model = linear(keras.optimizers.Adam(0.1, use_ema=True))
    start = model.get_weights()
    model.fit(X, Y, initial_epoch=2, epochs=2, verbose=0)
    assert_close(model.get_weights(), start, 0)
    model.fit(X, Y, verbose=0)
    model.set_weights(start)  # The average is now of other weights.
    model.fit(X, Y, epochs=0, verbose=0)
    assert_close(model.get_weights(), start, 0)


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_py_dataset_is_shuffled_in_each_epoch(shuffle):
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            read.append(index)
            return X[index : index + 1], Y[:1]

    read = []
    linear("sgd").fit(Batches(), epochs=2, shuffle=shuffle, verbose=0)
    first, second = read[-16:-8], read[-8:]
    assert sorted(first) == sorted(second) == list(range(8))
    assert len({tuple(first), tuple(second), tuple(range(8))}) == (3 if shuffle else 1)


@pytest.mark.parametrize("make", [keras.optimizers.AdamW, create_optimizer])
def test_freezing_keeps_the_exclusions_from_weight_decay(make):
    model = linear(make(0.1, weight_decay=0.5), layers=3)
    frozen, excluded, decayed = (model.get_layer(index=index) for index in (1, 2, 3))
    model.optimizer.exclude_from_weight_decay([excluded.kernel])
    without_gradient = {"x": X, "y": Y, "sample_weight": np.zeros(8), "verbose": 0}
    model.fit(**without_gradient)
    frozen.trainable = False
    before = [layer.kernel.numpy() for layer in (excluded, decayed)]
    model.fit(**without_gradient)
    assert_close([excluded.kernel, decayed.kernel], [before[0], before[1] * 0.95], 1e-6)


def test_the_users_optimizer_keeps_its_accumulation_and_its_schedule():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)
    ours, stock = (keras.optimizers.SGD(schedule, gradient_accumulation_steps=2) for _ in range(2))
    settings = ours.get_config()
    model, reference = linear(ours), linear("sgd").graph
    assert ours.get_config() == settings
    reference.compile(stock, "mse")
    for each in (model, reference, model, reference):
        each.fit(X, Y, batch_size=2, shuffle=False, verbose=0)
    assert model.optimizer is ours
    assert ours.get_config() == settings
    assert int(ours.iterations) == int(stock.iterations) == 4
    assert_close(model.get_weights(), reference.get_weights())


def test_weights_saved_during_a_fit_keep_the_count_of_accumulated_updates(tmp_path):
    model, path = (
        linear(keras.optimizers.SGD(gradient_accumulation_steps=2)),
        tmp_path / "m.weights.h5",
    )
    saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    model.fit(X, Y, batch_size=1, callbacks=[saver], verbose=0)
    model.load_weights(path)
    assert int(model.optimizer.iterations) == 4


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.encoder])
def test_predict_follows_quantization(part):
    model, texts = tiny_model(num_layers=1), ["a good film"]
    before = model.predict(texts, verbose=0)
    part(model).quantize("int8")
    assert_close(after := model.predict(texts, verbose=0), model(model.tokenizer(texts)))
    assert np.abs(after - before).max() > 1e-4


def test_an_automatic_dtype_is_chosen_again_on_loading(monkeypatch, tmp_path):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    monkeypatch.setattr(precision, "_cpu_flags", lambda: {"avx512_bf16"})
    base = tiny_model(hidden_dim=256, num_layers=1)
    for dtype in ("auto", "mixed_bfloat16"):
        model = build_bert(base, task="auto", dtype=dtype)
        assert model.compute_dtype == "bfloat16"
        model.save(tmp_path / f"{dtype}.keras")
    monkeypatch.setattr(precision, "_cpu_flags", lambda: {"avx2"})
    for dtype, expected in {"auto": "float32", "mixed_bfloat16": "bfloat16"}.items():
        loaded = keras.saving.load_model(tmp_path / f"{dtype}.keras")
        assert loaded.compute_dtype == loaded.encoder.compute_dtype == expected
