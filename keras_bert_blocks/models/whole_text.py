"""The model under every task that gives one result for a whole text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras import ops

from bert_blocks.batches.rows import split_rows
from bert_blocks.batches.summary_rows import WITH_SUMMARY, SummaryRows
from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.tasks.shared.whole_text import MEAN_LENGTH
from keras_bert_blocks.layers.common import Tensor, in_float32
from keras_bert_blocks.models.auto.auto_fit import in_memory
from keras_bert_blocks.models.auto.head_tuner import HeadTuner
from keras_bert_blocks.models.dense_head import DenseHead, head_dropout, hidden_layer
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.training import loops
from keras_bert_blocks.training.trainer import is_stream

_PAIRS_FILE = "fitted_on_pairs"  # An empty asset, which is there or is not.


class WholeTextModel(TaskModel):
    """The pooled summary token or the mean of all the tokens, and then an output layer."""

    label_use = "required"
    #: What turns the head's outputs into probabilities, if anything does.
    _activation: str | None = None

    @property
    def reads_summary(self) -> bool:  # type: ignore[override]
        return not self._pools_mean

    @property
    def _pools_mean(self) -> bool:
        return self.options.get("pooling") == "mean"

    def make_head(self, **settings: Any) -> DenseHead:
        units = len(self.text_task.labels) if self.labels else 1
        hidden = hidden_layer(self.config, reads_summary=not self._pools_mean)
        return DenseHead(units, head_dropout(self.config), **hidden, **settings)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        """Takes what `model.tokenizer(texts)` returns, and gives float32 outputs."""
        if not isinstance(inputs, Mapping) or WITH_SUMMARY not in inputs:
            return super().call(inputs, training=training)
        tokens = {name: value for name, value in inputs.items() if name != WITH_SUMMARY}
        states, mask, packed = self._read(tokens, training)
        output = self.apply_head(states, mask, packed, training)
        summary = self.head.features(self._pool(states, mask))
        return in_float32({"output": output, "summary": summary})

    def apply_head(self, states: Tensor, mask: Tensor | None, packed: bool, training: Any) -> Any:
        return self.head(self._pool(states, mask), training=training)

    def _pool(self, states: Tensor, mask: Tensor | None) -> Tensor:
        if self.reads_summary:
            return self.encoder.pool(states[:, None])
        if not self._pools_mean:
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

    def _head_tuner(self, batch_size: int | None) -> HeadTuner:
        return HeadTuner(self, batch_size)

    def _before_fit(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Starts a new mean-pooled head from the data. Others keep their released results."""
        tuner = self._head_tuner(arguments["batch_size"])
        if not self._pools_mean or not tuner.is_new or is_stream(arguments["x"]):
            return arguments
        names, share = ("x", "y", "sample_weight"), arguments["validation_split"]
        data = in_memory(self, [arguments[name] for name in names])
        is_split = share and arguments["validation_data"] is None
        if len(data[0]):
            tuner.start(split_rows(data, share)[0] if is_split else data)
        return arguments | dict(zip(names, data, strict=True))

    def _infer_summaries(self, rows: TokenRows, batch_size: int | None) -> list[tuple[Any, Any]]:
        """Each example's result, and what the output layer read for each of its windows."""
        asking = SummaryRows(self._prepared(rows, streamed=False))
        return loops.predict(self, self._from_memory(asking, "longest first", batch_size))

    def save_assets(self, folder: str) -> None:
        super().save_assets(folder)
        if self.fit_record.on_pairs:
            Path(folder, _PAIRS_FILE).touch()

    def load_assets(self, folder: str | None) -> None:
        super().load_assets(folder)
        self.fit_record.on_pairs = folder is not None and Path(folder, _PAIRS_FILE).exists()


def unit_length(vectors: Tensor) -> Tensor:
    return vectors * ops.rsqrt(ops.maximum(ops.sum(vectors * vectors, -1, keepdims=True), 1e-24))
