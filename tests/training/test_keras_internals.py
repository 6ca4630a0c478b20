"""Each test fails if Keras changes a private part that `training/` uses."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_bert_blocks.training.callbacks import sharing_folders
from keras_bert_blocks.training.step import get_keras_mask, set_keras_mask, update_metrics

CHANGED = "Keras has changed a private hook: update its use in training/."


def compiled_model(**arguments):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("adam", "mse", **arguments)
    return model


def test_masks_are_an_attribute_that_losses_read():
    masked = keras.layers.Masking()(tf.constant([[[1.0], [0.0]]]))
    assert np.array_equal(get_keras_mask(masked), [[True, False]]), CHANGED
    y_pred = tf.constant([[1.0], [9.0]])
    set_keras_mask(y_pred, tf.constant([True, False]))
    assert float(keras.losses.MeanSquaredError()(tf.zeros((2, 1)), y_pred)) == 1, CHANGED


def test_compiled_metrics_can_be_given_weights():
    positives = [keras.metrics.TruePositives(name=name) for name in ("plain", "weighted")]
    model = compiled_model(metrics=positives[:1], weighted_metrics=positives[1:])
    y_pred = tf.ones((2, 1))
    set_keras_mask(y_pred, tf.constant([True, False]))
    try:
        update_metrics(model, tf.ones((2, 1)), y_pred, tf.constant([3.0, 5.0]))
    except AttributeError as error:
        pytest.fail(f"{CHANGED} {error}")
    assert [float(metric.result()) for metric in positives] == [1, 3], CHANGED


def test_backup_and_restore_leaves_its_epoch_on_the_model(tmp_path):
    model, backup = compiled_model(), keras.callbacks.BackupAndRestore(str(tmp_path))
    backup.set_model(model)
    model.optimizer.build(model.trainable_variables)
    backup.on_epoch_end(2)
    backup.on_train_begin()
    assert model._initial_epoch == 3, CHANGED


def test_saving_callbacks_can_be_kept_out_of_their_folders(tmp_path):
    model = mock.MagicMock(metrics=[])
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "new" / "{epoch}.keras")
    with sharing_folders([backup, checkpoint], mock.MagicMock(is_chief=False)):
        for callback in (backup, checkpoint):
            callback.set_model(model)
            callback.on_epoch_end(2, {})
    assert model.save_weights.call_count == 1, CHANGED
    assert model.save.call_args.args == ("3.keras",), CHANGED
    assert not any(tmp_path.iterdir()), CHANGED
    assert backup.delete_checkpoint
    assert "_get_file_path" not in vars(checkpoint)


def test_adams_moments_can_be_found():
    variables, optimizer = [keras.Variable([0.0]), keras.Variable([0.0])], keras.optimizers.Adam()
    optimizer.apply([tf.constant([1.0]), tf.constant([2.0])], variables)
    index = optimizer._get_variable_index(variables[1].value)
    moments = optimizer._momentums[index], optimizer._velocities[index]
    assert np.ravel([m.numpy() for m in moments]) == pytest.approx([0.2, 0.004]), CHANGED


def test_exclusions_from_weight_decay_can_be_read():
    variables, optimizer = [keras.Variable([0.0]), keras.Variable([0.0])], keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(variables[:1])
    optimizer.build(variables)
    assert [optimizer._use_weight_decay(v.value) for v in variables] == [False, True], CHANGED


@pytest.mark.parametrize(
    "hook", ["_clip_gradients", "_apply_weight_decay", "_all_reduce_sum_gradients"]
)
def test_the_optimizer_calls_the_hooks_that_are_overridden(hook):
    variable, optimizer = keras.Variable([1.0]), keras.optimizers.AdamW(global_clipnorm=1.0)
    with mock.patch.object(optimizer, hook, side_effect=lambda x: x, create=True) as spy:
        optimizer.apply([tf.constant([1.0])], [variable])
    assert spy.call_count == 1, CHANGED
