"""How much each word counts for an answer, found by leaving it out."""

import html
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from bert_blocks import checks, display
from bert_blocks.text.spelling import word_spans

#: The model reads the text once for each word, so the time grows with the square of its length.
MOST_WORDS = 1000
_LEAST_CHANCE = 1e-30


class WordWeight(NamedTuple):
    """`text` is `your_string[start:end]`. `weight` is how far the answer falls without it.

    For a label that is in log-odds, so 0.7 doubles the odds. Below 0, the word speaks against it.
    """

    text: str
    start: int
    end: int
    weight: float


class Explanation(list[WordWeight]):
    """A list of the words in order, which also has the `text` and the `label` that it is about."""

    def __init__(self, words: Iterable[WordWeight] = (), text: str = "", label: str = "") -> None:
        super().__init__(words)
        self.text, self.label = text, label

    def _repr_html_(self) -> str:
        """Blue speaks for the answer, and orange against it."""
        largest, parts, done = max((abs(word.weight) for word in self), default=0) or 1, [], 0
        for word in self:
            colour = "64, 140, 255" if word.weight > 0 else "255, 140, 0"
            style = f"background: rgba({colour}, {0.6 * abs(word.weight) / largest:.2f})"
            parts.append(html.escape(self.text[done : word.start]))
            parts.append(f'<span title="{word.weight:+.2f}" style="{style}">')
            parts.append(f"{html.escape(word.text)}</span>")
            done = word.end
        title = f"<b>{display.escaped(self.label)}</b>"
        return display.block(title, f'<p dir="auto">{"".join(parts)}</p>')


def explain(
    text: str, label: str | None, measure: Callable[[list[str]], list[Mapping[str, float]]]
) -> Explanation:
    """`measure` gives each text's strength for every label. By default, the strongest is meant."""
    if not isinstance(text, str):
        raise TypeError(f"`explain` takes one string. Received: {type(text).__name__}")
    if len(spans := word_spans(text)) > MOST_WORDS:
        raise ValueError(
            f"`explain` takes at most {MOST_WORDS:,} words, and this text has {len(spans):,}. "
            "Explain a part of it."
        )
    whole, *without = measure([text, *(_without(text, *span) for span in spans)])
    label = max(whole, key=whole.__getitem__) if label is None else label
    checks.check_choice("label", label, whole)
    words = (
        WordWeight(text[start:end], start, end, whole[label] - rest[label])
        for (start, end), rest in zip(spans, without, strict=True)
    )
    return Explanation(words, text, label)


def _without(text: str, start: int, end: int) -> str:
    """Leaves one space where the word had any, since some tokenizers read a second."""
    before, after = text[:start], text[end:]
    if before[-1:].isalnum() and after[:1].isalnum() and not text[start].isalnum():
        return f"{before} {after}"  # A hyphen's neighbours stay two words.
    return before + after.lstrip(" ") if before[-1:] in ("", " ") else before + after


def class_log_odds(chances: Mapping[str, float]) -> dict[str, float]:
    """From probabilities that sum to 1. Near 1, the others' own sum is more exact than 1 - p."""
    values = np.array(list(chances.values()), "float64")
    others = values.sum() - values
    others[values.argmax()] = np.delete(values, values.argmax()).sum()
    return dict(zip(chances, _log_ratio(values, others).tolist(), strict=True))


def _log_ratio(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(first, _LEAST_CHANCE) / np.maximum(second, _LEAST_CHANCE))
