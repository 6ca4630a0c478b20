"""The model under every task that gives one result for a whole text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from bert_blocks.batches.rows import Nest
from bert_blocks.batches.token_rows import WITH_SUMMARY, SummaryRows, TokenRows
from bert_blocks.tasks.shared import familiarity
from bert_blocks.tasks.shared.whole_text import MEAN_LENGTH, WholeTextTask
from keras_bert_blocks.layers.common import Tensor, in_float32
from keras_bert_blocks.models.auto.head_tuner import HeadTuner
from keras_bert_blocks.models.dense_head import DenseHead, head_dropout, hidden_layer
from keras_bert_blocks.models.task_model import TaskModel, from_task


class WholeTextModel(TaskModel):
    """The pooled summary token or the mean of all the tokens, and then an output layer."""

    label_use = "required"
    explain = from_task(WholeTextTask.explain)

    @property
    def reads_summary(self) -> bool:  # type: ignore[override]
        return not self.pools_mean

    @property
    def pools_mean(self) -> bool:
        return self.options.get("pooling") == "mean"

    def make_head(self, **settings: Any) -> DenseHead:
        units = len(self.text_task.labels) if self.labels else 1
        hidden = hidden_layer(self.config, reads_summary=not self.pools_mean)
        return DenseHead(units, head_dropout(self.config), **hidden, **settings)

    def call(self, inputs: Nest, training: bool | None = None) -> Nest:
        """Takes what `model.tokenizer(texts)` returns, and gives float32 outputs."""
        if not isinstance(inputs, Mapping) or WITH_SUMMARY not in inputs:
            return super().call(inputs, training=training)
        tokens = {name: value for name, value in inputs.items() if name != WITH_SUMMARY}
        states, mask, packed = self._read(tokens, training)
        output = self.apply_head(states, mask, packed, training)
        summary = self.head.features(self._pool(states, mask))
        return in_float32({"output": output, "summary": summary})

    def apply_head(
        self, states: Tensor, mask: Tensor | None, packed: bool, training: bool | None
    ) -> Nest:
        return self.head(self._pool(states, mask), training=training)

    def _pool(self, states: Tensor, mask: Tensor | None) -> Tensor:
        if self.reads_summary:
            return self.encoder.pool(states[:, None])
        if not self.pools_mean:
            return self.encoder.pool(states, mask)
        states = ops.cast(states, "float32")
        if mask is not None:  # Not `[..., None]`, for which TFLite would need a Flex op.
            mask = ops.cast(ops.expand_dims(mask, -1), "float32")
            states = states * mask
        if self.config.head_norm:  # That head sets the scale itself, and takes the plain mean.
            if mask is None:
                return ops.mean(states, axis=1)
            return ops.sum(states, axis=1) / ops.maximum(ops.sum(mask, axis=1), 1)
        return unit_length(ops.sum(states, axis=1)) * MEAN_LENGTH

    def head_tuner(self, batch_size: int | None = None) -> HeadTuner:
        return HeadTuner(self, batch_size)

    def infer_summaries(
        self, rows: TokenRows, batch_size: int | None
    ) -> list[tuple[Nest, np.ndarray]]:
        """Each example's result, and what the output layer read for each of its windows."""
        asking = SummaryRows(self.data_source.shaped(rows, "predict"))
        return self.trainer.infer(asking, batch_size)

    def infer_vectors(self, rows: TokenRows) -> np.ndarray:
        return np.stack([windows.mean(axis=0) for _, windows in self.infer_summaries(rows, None)])

    def infer_familiar(
        self, rows: TokenRows, batch_size: int | None
    ) -> list[tuple[Nest, float | None]]:
        if (learnt := self.current_record().familiarity) is None or not len(rows):
            return super().infer_familiar(rows, batch_size)
        results, summaries = zip(*self.infer_summaries(rows, batch_size), strict=True)
        shares = learnt(np.concatenate(summaries), [each.token_ids for each in rows.encodings])
        means = [float(windows.mean()) for windows in rows.by_example(shares)]
        return list(zip(results, means, strict=True))

    def serve(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Familiarity is not among the weights, so an export holds it as constants."""
        if (learnt := self.fit_record.familiarity) is None:
            return super().serve(inputs)
        found = self({**inputs, WITH_SUMMARY: inputs["token_ids"]}, training=False)
        share = _served_familiarity(learnt, found["summary"], inputs)
        return {**self._named_outputs(found["output"]), familiarity.OUTPUT: share}


def _served_familiarity(
    learnt: familiarity.Familiarity, summaries: Tensor, inputs: dict[str, Tensor]
) -> Tensor:
    """What `learnt` computes in NumPy, in ops that TFLite has."""
    cosines = ops.matmul(unit_length(summaries), learnt.centres.T)
    distance = ops.sqrt(ops.maximum(2 - 2 * ops.max(cosines, axis=1, keepdims=True), 0))
    # There is no op for interpolation, so it is a sum of one ramp for each interval.
    ramps = ops.clip((learnt.distances[1:] - distance) / np.diff(learnt.distances), 0, 1)
    share = ops.minimum(ops.sum(ramps * -np.diff(familiarity.SHARES), axis=1), 1)
    if learnt.readable is None:
        return share
    readable = ops.cast(ops.take(learnt.readable, inputs["token_ids"], axis=0), "float32")
    if (mask := inputs.get("padding_mask")) is not None:  # A file that takes text has no padding.
        readable *= ops.cast(mask, "float32")
    return share * ops.max(readable, axis=1)


def unit_length(vectors: Tensor) -> Tensor:
    return vectors * ops.rsqrt(ops.maximum(ops.sum(vectors * vectors, -1, keepdims=True), 1e-24))
