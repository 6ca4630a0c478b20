"""What `read_examples` returns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Examples:
    """The contents of a data file, in the shapes that `fit` and `evaluate` take.

    Attributes:
        inputs: Texts, `(text, text)` pairs or lists of words, in file order. If the file has
            negatives for an embedder, each pair has its own as `pair.negatives`.
        targets: One target for each input, or `None` if the file has no labels.
        labels: The sorted label names, or `None` if the task has none. For `intent_slots`, a dict
            of the intents and the slots' tags.
        task: The task that the data suits.
        values: For each slot that has a list, the listed values.
        synonyms: The canonical value of each spelling that has one.
        none_label: The label that the file itself marks as "none of these", as Dialogflow marks its
            fallback intent. It is for `build_bert`'s argument of that name.

    Example:
        >>> len(Examples(["Fine."], ["good"], ["good"], "classification"))
        1
    """

    inputs: list[Any] = field(repr=False)
    targets: list[Any] | None = field(repr=False)
    labels: Any
    task: str
    values: dict[str, list[str]] = field(default_factory=dict, repr=False)
    synonyms: dict[str, str] = field(default_factory=dict, repr=False)
    none_label: str | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.inputs)


class PairWithNegatives(tuple[str, str]):
    """A query and its passage. An embedder also reads `negatives`, passages that do not answer."""

    negatives: tuple[str, ...] = ()


def with_negatives(pair: tuple[str, str], negatives: Iterable[str]) -> PairWithNegatives:
    found = PairWithNegatives(pair)
    found.negatives = tuple(negatives)
    return found


def sort_labels(names: Iterable[str]) -> list[str]:
    """The distinct names, with numbers by value: -1, 2, 10, "2 stars", "10 stars"."""

    def order(name: str) -> tuple[list[str | float], str]:
        parts = re.split(r"((?:^-)?\d+(?:\.\d+)?)", name)
        return [float(part) if i % 2 else part for i, part in enumerate(parts)], name

    return sorted(set(names), key=order)


def sort_tags(tags: Iterable[str]) -> list[str]:
    """Like `sort_labels`, with "O" first."""
    return sorted(sort_labels(tags), key=lambda tag: tag != "O")
