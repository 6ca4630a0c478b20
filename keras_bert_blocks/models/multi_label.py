"""The head and the loss of the task `multi_label`."""

import keras

from bert_blocks.batches.rows import Nest
from bert_blocks.tasks.multi_label import MultiLabelTask
from keras_bert_blocks.layers.common import Tensor, serializable
from keras_bert_blocks.models.task_model import from_task
from keras_bert_blocks.models.whole_text import WholeTextModel


@serializable
class MultiLabelClassifier(WholeTextModel):
    """Gives logits `[B, labels]`, each to be read by itself."""

    task_class = MultiLabelTask
    classify = from_task(MultiLabelTask.classify)

    def default_loss(self) -> keras.Loss:
        return keras.losses.BinaryCrossentropy(from_logits=True)

    def default_metrics(self) -> list[keras.Metric | str]:
        return [LogitAccuracy(name="accuracy")]


@serializable
class LogitAccuracy(keras.metrics.Mean):
    """The share of yes-or-no decisions that are right. Keras's own needs probabilities."""

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Nest = None) -> None:
        right = keras.ops.cast(keras.ops.equal(y_true > 0.5, y_pred > 0), self.dtype)
        super().update_state(keras.ops.mean(right, axis=-1), sample_weight)
