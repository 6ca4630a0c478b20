"""The head and the loss of the task `token_classification`."""

from typing import Any

import keras

from bert_blocks.tasks.token_classification import TaggingTask
from keras_bert_blocks.layers.common import serializable
from keras_bert_blocks.models.auto.tag_tuner import TagTuner
from keras_bert_blocks.models.dense_head import DenseHead, head_dropout, hidden_layer
from keras_bert_blocks.models.task_model import TaskModel, from_task


@serializable
class TokenClassifier(TaskModel):
    """Gives logits `[B, L, labels]`."""

    task_class = TaggingTask
    text_task: TaggingTask
    tag = from_task(TaggingTask.tag)
    tag_words = from_task(TaggingTask.tag_words)

    label_use = "required"

    def make_head(self, **settings: Any) -> DenseHead:
        settings |= hidden_layer(self.config)
        return DenseHead(len(self.text_task.labels), head_dropout(self.config), **settings)

    def tag_tuner(self) -> TagTuner:
        return TagTuner(self.text_task, self.head.output_dense, "head")

    def default_loss(self) -> keras.Loss:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def default_metrics(self) -> list[keras.Metric | str]:
        return ["accuracy"]
