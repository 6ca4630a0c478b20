"""What classification, multi-label classification and regression share: one result a text."""

from typing import Any, ClassVar

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.token_rows import SequenceRows, TokenRows
from bert_blocks.tasks.shared.task import (
    ENCODER,
    ENCODER_DECODER,
    TEXTS_AND_PAIRS,
    XLNET,
    Task,
    owners_of,
)
from bert_blocks.text.encoding import Encoding

#: The length that a mean-pooled vector is scaled to. Its entries are then about as large as a
#: token's, and a power of two can be folded into a saved head exactly.
MEAN_LENGTH = 16


class WholeTextTask(Task):
    default_options: ClassVar[dict[str, Any]] = {
        "long_text": "head",
        "window_overlap": None,
        "pooling": "cls",
    }
    shapes = (ENCODER, ENCODER_DECODER, XLNET)
    transformers_head = "ForSequenceClassification"
    per_text = is_labelled = guesses_label_column = True
    text_signatures = TEXTS_AND_PAIRS

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = super().check_options(options)
        checks.check_choice("pooling", options["pooling"], ["cls", "mean"])
        return options

    def target_array(self, targets: list[Any]) -> np.ndarray:
        raise NotImplementedError

    def _class_weights(self, y: np.ndarray, class_weight: Any) -> Any:
        self.refuse_class_weight(class_weight)

    def note_fitted(self, inputs: list[Any]) -> None:
        if inputs and not isinstance(inputs[0], Encoding):
            self.model.fit_record.on_pairs = any(isinstance(x, tuple) for x in inputs)

    def rows(
        self, inputs: list[Any], targets: Any, weights: Any, class_weight: Any, purpose: str
    ) -> TokenRows:
        self._need_targets(targets, purpose)
        if purpose == "fit":
            self.note_fitted(inputs)
        y = self.target_array(targets) if targets else None
        if class_weight is not None and y is not None:
            weights = self._class_weights(y, class_weight) * (1 if weights is None else weights)
        kind = SequenceRows if self.options["pooling"] == "mean" else TokenRows
        if self.options["long_text"] != "windows" or not inputs or isinstance(inputs[0], Encoding):
            return kind(self.encode(inputs), y, weights, truth=y)

        # Every window learns its text's target, and the windows' logits are averaged.
        windows = [self._windows(parts) for parts in self.need_tokenizer().split(inputs)]
        owners = owners_of(windows)
        return kind(
            [window.encoding for group in windows for window in group],
            None if y is None else y[owners],
            None if weights is None else weights[owners],
            owners=owners,
            combine=lambda example, logits: np.mean(logits, axis=0),
            truth=y,
        )
