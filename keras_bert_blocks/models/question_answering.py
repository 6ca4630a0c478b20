"""The head and the loss of the task `question_answering`."""

from typing import Any

import keras
from keras import ops

from bert_blocks.batches.rows import Nest
from bert_blocks.tasks.question_answering import OUTPUTS, PADDING_LOGIT, AnsweringTask
from keras_bert_blocks.layers.common import Tensor, serializable
from keras_bert_blocks.models.dense_head import DenseHead, hidden_layer
from keras_bert_blocks.models.task_model import TaskModel, from_task


@serializable
class QuestionAnswerer(TaskModel):
    """Gives `start_logits` and `end_logits`, each `[B, L]`.

    A loss or metric sees them stacked as `[B, 2, L]`, with token positions `[B, 2]` as targets.
    """

    task_class = AnsweringTask
    answer = from_task(AnsweringTask.answer)

    preferred_length = 384  # What the published SQuAD models were trained with.

    def make_head(self, **settings: Any) -> DenseHead:
        return DenseHead(2, 0.0, **hidden_layer(self.config), **settings)

    def apply_head(
        self, states: Tensor, mask: Tensor | None, packed: bool, training: bool | None
    ) -> Nest:
        logits = ops.transpose(ops.cast(self.head(states, training=training), "float32"), (0, 2, 1))
        if mask is not None:
            real = ops.cast(mask, "float32")[:, None]
            logits = logits * real + (1 - real) * PADDING_LOGIT
        return logits if packed else {name: logits[:, i] for i, name in enumerate(OUTPUTS)}

    def default_loss(self) -> keras.Loss:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
