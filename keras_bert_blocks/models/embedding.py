"""The head and the loss of the task `embedding`."""

from collections.abc import Mapping

import keras
from keras import ops

from bert_blocks.batches.pair_rows import PairRows
from bert_blocks.batches.rows import Nest
from bert_blocks.tasks.embedding import EmbeddingTask
from keras_bert_blocks.layers.common import Tensor, serializable
from keras_bert_blocks.models.task_model import TaskModel, from_task
from keras_bert_blocks.models.whole_text import unit_length
from keras_bert_blocks.training.fit_arguments import FitArguments

# Cosines span too little to be logits. This is sentence-transformers' value.
_CONTRASTIVE_SCALE = 20


@serializable
class TextEmbedder(TaskModel):
    """Gives vectors `[B, H]`.

    Scored pairs train by the compiled loss between their cosine and their score. Pairs without
    scores train by picking out each text's partner among the partners and negatives of the whole
    global batch.
    """

    task_class = EmbeddingTask
    text_task: EmbeddingTask
    embed = from_task(EmbeddingTask.embed)
    report = from_task(EmbeddingTask.report)

    def call(self, inputs: Nest, training: bool | None = None) -> Tensor:
        if not isinstance(inputs, Mapping) or "first" not in inputs:
            return super().call(inputs, training=training)
        inputs = dict(inputs)
        first, second, candidates, competes = (inputs.pop(name, None) for name in PairRows.INPUTS)
        vectors = unit_length(super().call(inputs, training=training))
        anchors = ops.take(vectors, first, axis=0)
        if candidates is None:
            return ops.sum(anchors * ops.take(vectors, second, axis=0), axis=-1, keepdims=True)
        cosines = ops.matmul(anchors, ops.transpose(ops.take(vectors, candidates, axis=0)))
        return ops.where(competes > 0, cosines * _CONTRASTIVE_SCALE, -1e4)

    def apply_head(
        self, states: Tensor, mask: Tensor | None, packed: bool, training: bool | None
    ) -> Nest:
        states = ops.cast(states, "float32")
        # Not `[..., None]`, for which TFLite would need a Flex op.
        real = ops.ones_like(states[..., :1]) if mask is None else ops.expand_dims(mask, -1)
        real = ops.cast(real, "float32")
        pooling = self.options["pooling"]
        if pooling == "cls":
            vectors = states[:, 0]
        elif pooling == "max":
            vectors = ops.max(states - (1 - real) * 1e4, axis=1)
        else:
            count = ops.maximum(ops.sum(real, axis=1), 1)
            vectors = ops.sum(states * real, axis=1) / (
                count if pooling == "mean" else ops.sqrt(count)
            )
        vectors = unit_length(vectors) if self.options["normalize"] else vectors
        # As in sentence-transformers, the cut comes last, so cut vectors are shorter than 1.
        width = self.options["truncate_dim"]
        return vectors[:, :width] if width and width < self.config.hidden_dim else vectors

    def _fit(self, arguments: FitArguments) -> keras.callbacks.History:
        self.text_task.fitted_scale = None  # Each fit finds the range of its own scores.
        return super()._fit(arguments)

    def compute_loss(
        self, x: Nest, y: Nest, y_pred: Tensor, sample_weight: Nest = None, training: bool = True
    ) -> Tensor:
        if "candidates" in x:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            return loss(y, y_pred, sample_weight)
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def default_loss(self) -> keras.Loss:
        return keras.losses.MeanSquaredError()
