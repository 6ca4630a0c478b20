"""Each test fails if Keras changes a private part that `training/keras_internals.py` uses."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_bert_blocks.training import keras_internals

CHANGED = "Keras has changed a private hook: update training/keras_internals.py."


def compiled_model(**arguments):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("adam", "mse", **arguments)
    return model


def test_masks_are_an_attribute_that_losses_read():
    masked = keras.layers.Masking()(tf.constant([[[1.0], [0.0]]]))
    assert np.array_equal(keras_internals.get_mask(masked), [[True, False]]), CHANGED
    y_pred = tf.constant([[1.0], [9.0]])
    keras_internals.set_mask(y_pred, tf.constant([True, False]))
    assert float(keras.losses.MeanSquaredError()(tf.zeros((2, 1)), y_pred)) == 1, CHANGED


def test_compiled_metrics_can_be_given_weights():
    positives = [keras.metrics.TruePositives(name=name) for name in ("plain", "weighted")]
    model = compiled_model(metrics=positives[:1], weighted_metrics=positives[1:])
    y_pred = tf.ones((2, 1))
    keras_internals.set_mask(y_pred, tf.constant([True, False]))
    try:
        keras_internals.update_metrics(model, tf.ones((2, 1)), y_pred, tf.constant([3.0, 5.0]))
    except AttributeError as error:
        pytest.fail(f"{CHANGED} {error}")
    assert [float(metric.result()) for metric in positives] == [1, 3], CHANGED


def test_backup_and_restore_leaves_its_epoch_on_the_model(tmp_path):
    model, backup = compiled_model(), keras.callbacks.BackupAndRestore(str(tmp_path))
    backup.set_model(model)
    model.optimizer.build(model.trainable_variables)
    backup.on_epoch_end(2)
    backup.on_train_begin()
    assert [keras_internals.take_restored_epoch(model) for _ in range(2)] == [3, None], CHANGED


def test_saving_callbacks_can_be_kept_out_of_their_folders(tmp_path):
    model = mock.Mock(metrics=[])
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "new" / "{epoch}.keras")
    vars(backup).update(keras_internals.backup_without_folder(backup))
    vars(checkpoint).update(keras_internals.checkpoint_without_folder(checkpoint))
    for callback in (backup, checkpoint):
        callback.set_model(model)
        callback.on_epoch_end(2, {})
    assert model.save_weights.call_count == 1, CHANGED
    assert model.save.call_args.args == ("3.keras",), CHANGED
    assert not any(tmp_path.iterdir()), CHANGED


def test_adams_moments_can_be_found():
    variables, optimizer = [keras.Variable([0.0]), keras.Variable([0.0])], keras.optimizers.Adam()
    optimizer.apply([tf.constant([1.0]), tf.constant([2.0])], variables)
    try:
        moments = keras_internals.adam_moments(optimizer, variables[1].value)
    except AttributeError as error:
        pytest.fail(f"{CHANGED} {error}")
    assert np.ravel([m.numpy() for m in moments]) == pytest.approx([0.2, 0.004]), CHANGED


def test_exclusions_from_weight_decay_can_be_read():
    variables, optimizer = [keras.Variable([0.0]), keras.Variable([0.0])], keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(variables[:1])
    optimizer.build(variables)
    try:
        found = [keras_internals.is_decayed(optimizer, each.value) for each in variables]
    except AttributeError as error:
        pytest.fail(f"{CHANGED} {error}")
    assert found == [False, True], CHANGED


@pytest.mark.parametrize("hook", ["_clip_gradients", "_apply_weight_decay"])
def test_the_optimizer_calls_the_hooks_that_are_overridden(hook):
    variable, optimizer = keras.Variable([1.0]), keras.optimizers.AdamW(global_clipnorm=1.0)
    with mock.patch.object(optimizer, hook, side_effect=lambda x: x, create=True) as spy:
        optimizer.apply([tf.constant([1.0])], [variable])
    assert spy.call_count == 1, CHANGED
