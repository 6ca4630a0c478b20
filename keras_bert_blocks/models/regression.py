"""The head and the loss of the task `regression`."""

import keras

from bert_blocks.tasks.regression import RegressionTask
from keras_bert_blocks.layers.common import serializable
from keras_bert_blocks.models.whole_text import WholeTextModel


@serializable
class TextRegressor(WholeTextModel):
    """Gives values `[B, 1]`, or one for each of `labels`."""

    task_class = RegressionTask

    label_use = "optional"

    def default_loss(self) -> keras.Loss:
        return keras.losses.MeanSquaredError()
