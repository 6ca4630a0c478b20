"""The head and the loss of the task `pretraining`."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from keras import ops

from bert_blocks import checks
from bert_blocks.batches.pretraining_rows import LONGEST_SPAN, PretrainingRows
from bert_blocks.batches.rows import Nest
from bert_blocks.batches.sentence_pairs import NO_LABEL
from bert_blocks.tasks.pretraining import PretrainingTask
from bert_blocks.tasks.shared.labels import LabelIndex
from bert_blocks.tasks.shared.types import Purpose
from bert_blocks.text.inputs import as_list
from keras_bert_blocks.layers import NSPHead
from keras_bert_blocks.layers.common import (
    Tensor,
    as_rows,
    in_float32,
    serializable,
)
from keras_bert_blocks.layers.heads import SpanBoundaryHead
from keras_bert_blocks.models.masked_lm import MaskedLanguageModel, MaskedTextSource
from keras_bert_blocks.models.task_model import from_task
from keras_bert_blocks.models.text_source import as_column
from keras_bert_blocks.training.data_source import Columns, as_arrays
from keras_bert_blocks.training.several_losses import SeveralLosses

_TARGET_NAMES = {
    "token_logits": "token_logits",
    "labels": "token_logits",
    "sentence_logits": "sentence_logits",
    "next_sentence_label": "sentence_logits",
    "sentence_order_label": "sentence_logits",
}


class PretrainingSource(MaskedTextSource):
    """Each target is a pair: the masked tokens, if they are given, and the sentence label."""

    def columns(self, x: Nest, y: Nest, sample_weight: Nest, purpose: Purpose = "fit") -> Columns:
        """`y` is sentence labels, token targets, or a dict of both under either library's names."""
        weights = sample_weight if isinstance(sample_weight, Mapping) else {}
        if isinstance(y, Mapping):
            checks.check_keywords(y, _TARGET_NAMES)
            named = {_TARGET_NAMES[name]: values for name, values in y.items()}
        elif y is not None and len(rows := as_list(y, "y")) and isinstance(rows[0], tuple):
            return super().columns(x, y, sample_weight)  # These are already its own columns.
        else:
            named = {} if y is None else {"token_logits" if _are_rows(y) else "sentence_logits": y}
        x, tokens, sample_weight = super().columns(
            x,
            named.get("token_logits"),
            weights.get("token_logits") if weights else sample_weight,
            purpose,
        )
        if not named:
            return Columns(x, None, sample_weight)
        labels = self._sentence_labels(named.get("sentence_logits"), weights, len(x))
        token_targets = [None] * len(labels) if tokens is None else tokens
        if len(token_targets) != len(labels):
            raise ValueError(f"There are {len(x)} inputs. Give each kind of target for each.")
        targets = list(zip(token_targets, labels, strict=True))
        return Columns(x, as_column(targets), sample_weight)

    def _sentence_labels(self, given: Nest, weights: Mapping[str, Any], count: int) -> list[int]:
        if given is None:
            return [NO_LABEL] * count
        if not self.task.options["sentence_task"]:
            raise ValueError("`y` has sentence labels, but the model has `sentence_task=None`.")
        values = np.ravel(as_arrays(given))
        if values.dtype == bool:
            raise ValueError("Sentence labels are 0 if the second text follows and 1 if not.")
        index, used = LabelIndex(["0", "1"]), as_arrays(weights.get("sentence_logits", 1))
        return [
            index(label, "A sentence label") if is_used and label not in (-1, -100) else NO_LABEL
            for label, is_used in zip(
                values.tolist(), np.broadcast_to(used, values.shape), strict=True
            )
        ]


@serializable
class PretrainingModel(SeveralLosses, MaskedLanguageModel):
    """Gives `token_logits` as a masked language model does, and `sentence_logits` `[B, 2]`."""

    task_class = PretrainingTask
    source_class = PretrainingSource
    follows = from_task(PretrainingTask.follows)

    head_names: ClassVar[tuple[str, ...]] = ("head", "sentence_head", "span_head")

    def make_head(self, **settings: Any) -> Any:
        if self.options["replaced_tokens"]:
            raise ValueError("For `replaced_tokens`, make the model with `build_bert`.")
        config, weights = self.config, {"token_logits": 1.0}
        self.sentence_head: Any = None
        self.span_head: Any = None
        if self.options["sentence_task"]:
            dropout = (config.head_dropout or 0) if config.pretraining == "albert" else 0
            self.sentence_head = NSPHead(dropout, **{**settings, "name": "sentence_head"})
            self.sentence_head.build((None, config.hidden_dim))
            weights["sentence_logits"] = float(self.options["sentence_weight"])
        accuracies = list(weights)
        if self.options["span_boundary"]:
            self.span_head = SpanBoundaryHead(
                LONGEST_SPAN, **self._head_arguments(), **{**settings, "name": "span_head"}
            )
            self.span_head.build((None, config.hidden_dim))
            weights["span_logits"] = 1.0
        self._track(weights, accuracies)
        return super().make_head(**settings)

    @property
    def _permutes(self) -> bool:
        return self.config.block == "xlnet"

    def serve(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._permutes:
            raise ValueError(
                "XLNet's permutation objective cannot be exported, since it needs an order of "
                "prediction. Export a model that `build_bert` has made from this one for a task."
            )
        return super().serve(inputs)

    def call(self, inputs: Nest, training: bool | None = None) -> dict[str, Tensor]:
        extra = ("order", "mask_positions", "read_positions", "read_index", *PretrainingRows.INPUTS)
        inputs = self.encoder.named_inputs(inputs, extra, training)
        order, masked, positions, index, firsts, before, after, offsets = (
            inputs.pop(name, None) for name in extra
        )
        if masked is not None:
            positions = ops.pad(ops.cast(masked, "int32"), [(0, 0), (1, 0)])
            if self._permutes:
                order = ops.max(ops.one_hot(masked, ops.shape(inputs["token_ids"])[1]), axis=1)
        if order is not None:
            before_it = ops.expand_dims(order, 1) < ops.maximum(ops.expand_dims(order, 2), 1)
            inputs |= {"permutation_mask": before_it, "target_positions": positions}
        states = self.encoder(inputs, output_positions=positions, training=training)
        states = states["sequence_output"]

        def read(index: Tensor) -> Tensor:
            return ops.take(as_rows(states), index, axis=0)

        tokens = read(index) if index is not None else states if masked is None else states[:, 1:]
        outputs = {"token_logits": self.head(tokens)}
        if self.sentence_head is not None:
            pooled = self.encoder.pool(states if firsts is None else read(firsts)[:, None])
            outputs["sentence_logits"] = self.sentence_head(pooled, training=training)
        if before is not None:
            outputs["span_logits"] = self.span_head(read(before), read(after), offsets)
        return in_float32(outputs)

    def default_metrics(self) -> None:  # type: ignore[override]
        return None

    def fine_tuning_rate(self) -> float:
        """About three times the rate for fine-tuning, which gives BERT-base its own 1e-4."""
        return float(f"{min(3.3 * super().fine_tuning_rate(), 1e-3):.1g}")


def _are_rows(y: Nest) -> bool:
    rows = as_list(y, "y")
    return bool(rows) and np.size(rows[0]) > 1
