"""What classification, multi-label classification and regression share: one result a text."""

import functools
from typing import Any, ClassVar

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import Nest, take_rows
from bert_blocks.batches.token_rows import SequenceRows, TokenRows
from bert_blocks.tasks.shared import explaining
from bert_blocks.tasks.shared.task import ALL_SHAPES, CAUSAL, TEXTS_AND_PAIRS, Task, owners_of
from bert_blocks.tasks.shared.types import ClassWeight, Inputs, Purpose, Targets, Weights
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.inputs import Text
from bert_blocks.text.slips import with_slips

#: The length that a mean-pooled vector is scaled to. Its entries are then about as large as a
#: token's, and a power of two can be folded into a saved head exactly.
MEAN_LENGTH = 16
_FEW_LABELS = 256
_CARELESS_TEXTS = 0.75  # The share of the texts that may get slips of typing in a pass.


class WholeTextTask(Task):
    """By default the result is numbers. A subclass defines `target_array`."""

    default_options: ClassVar[dict[str, Any]] = {
        "long_text": "head",
        "window_overlap": None,
        "pooling": "cls",
    }
    shapes = tuple(shape for shape in ALL_SHAPES if shape != CAUSAL)
    output_kind = "values"
    transformers_head, problem_type = "ForSequenceClassification", "regression"
    per_text = is_labelled = guesses_label_column = True
    text_signatures = TEXTS_AND_PAIRS
    variation = "Each pass mistypes some words."

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = super().check_options(options)
        checks.check_choice("pooling", options["pooling"], ["cls", "mean"])
        return options

    def target_array(self, targets: list[Any]) -> np.ndarray:
        raise NotImplementedError

    def _class_weights(self, y: np.ndarray, class_weight: ClassWeight) -> Nest:
        self.refuse_class_weight(class_weight)

    def varied(self, x: Inputs, y: Inputs, rng: np.random.Generator) -> tuple[Inputs, Inputs]:
        def retyped(text: Text) -> Text:
            if isinstance(text, str):
                return with_slips(text, rng)
            return with_slips(text[0], rng), with_slips(text[1], rng)

        return [retyped(text) if rng.random() < _CARELESS_TEXTS else text for text in x], y

    def explain(self, text: str, label: str | None = None) -> explaining.Explanation:
        """How much each word counts for a label's logit, or for a number.

        Returns:
            A list with each word's `text`, `start`, `end` and `weight`: how far the output falls
            when the word is left out. By default that is the largest output.
        """
        names = list(self.labels or ["value"])

        def by_name(outputs: np.ndarray) -> dict[str, float]:
            return dict(zip(names, outputs.tolist(), strict=True))

        return explaining.explain(text, label, lambda texts: self.for_each(texts, None, by_name))

    def note_fitted(self, inputs: Inputs) -> None:
        if inputs and not isinstance(inputs[0], Encoding):
            self.model.fit_record.on_pairs = any(isinstance(x, tuple) for x in inputs)

    def rows(
        self, x: Inputs, y: Targets, weights: Weights, class_weight: ClassWeight, purpose: Purpose
    ) -> TokenRows:
        self._need_targets(y, purpose)
        if purpose == "fit":
            self.note_fitted(x)
        targets = self.target_array(y) if y else None
        if class_weight is not None and targets is not None:
            by_class = self._class_weights(targets, class_weight)
            weights = by_class * (1 if weights is None else weights)
        kind = SequenceRows if self.options["pooling"] == "mean" else TokenRows
        if self.options["long_text"] != "windows" or not x or isinstance(x[0], Encoding):
            return kind(self.encode(x), targets, weights, truth=targets)

        # Every window learns its text's target, and the windows' logits are averaged.
        windows = [self._windows(parts) for parts in self.need_tokenizer().split(x)]
        owners = owners_of(windows)
        return kind(
            [window.encoding for group in windows for window in group],
            *take_rows((targets, weights), owners),
            owners=owners,
            combine=lambda example, logits: np.mean(logits, axis=0),
            truth=targets,
        )


def named_scores(labels: list[str], probabilities: np.ndarray) -> Any:
    """The value for a `Scores` field: a dict, or for many labels, a function that makes it.

    A dict takes 100 bytes a label in every result, and most callers never read it.
    """
    make = functools.partial(_as_dict, _shared(tuple(labels)), probabilities)
    return make() if len(labels) <= _FEW_LABELS else make


@functools.lru_cache(4)
def _shared(labels: tuple[str, ...]) -> tuple[str, ...]:
    """Lets all results share one tuple. The model's own list may change, and does not pickle."""
    return labels


def _as_dict(labels: tuple[str, ...], probabilities: np.ndarray) -> dict[str, float]:
    return dict(zip(labels, probabilities.tolist(), strict=True))


class Scores:
    """The dataclass field `scores`: a dict, which may be made only when it is first read."""

    def __set__(self, result: object, scores: dict[str, float]) -> None:
        vars(result)["scores"] = scores

    def __get__(self, result: object, owner: type | None = None) -> dict[str, float]:
        if result is None:
            raise AttributeError("scores")  # This tells `dataclass` that there is no default.
        if callable(scores := vars(result)["scores"]):
            vars(result)["scores"] = scores = scores()
        return scores
