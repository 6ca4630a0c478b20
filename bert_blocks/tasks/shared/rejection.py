"""Turning away texts that fit no label: the decision, its threshold, and how well it does."""

from typing import NamedTuple

import numpy as np

from bert_blocks.batches.rows import Nest
from bert_blocks.tasks.shared.familiarity import SHARES
from bert_blocks.tasks.shared.reports import Report, Table

#: The familiarity below which a text is turned away, unless examples have taught another.
USUAL_THRESHOLD = 0.05
#: The output of a file that takes text which gives the label's index, or -1.
LABEL_OUTPUT = "label"
_LEAST_THRESHOLD = 0.01
_EXAMPLES_FOR_USUAL = 10  # The usual threshold counts for as much as this many examples.
_TABLE_THRESHOLDS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5)


class Judged(NamedTuple):
    """Results in which a rejection has become the none label, and what a report gains by that."""

    results: list[Nest]
    figures: Report
    tables: Report


def accepts(familiarity: Nest, threshold: float) -> Nest:
    """Compares in float32, as exports do. A text whose familiarity is not known is accepted."""
    return ~(np.array(familiarity, "float32") < np.float32(threshold))


class Outcomes(NamedTuple):
    """For each example: its familiarity, whether it fits no label, and whether its label won."""

    familiarity: np.ndarray
    is_none: np.ndarray
    is_right: np.ndarray

    def at(self, threshold: float) -> dict[str, float]:
        """The shares that a threshold keeps of the texts in scope, and rejects of the others."""
        is_kept = accepts(self.familiarity, threshold)
        return _shares(
            kept=is_kept[~self.is_none],
            rejected=~is_kept[self.is_none],
            accuracy=np.where(self.is_none, ~is_kept, is_kept & self.is_right),
        )

    def figures(self, threshold: float) -> dict[str, float]:
        return _shares(in_scope_accuracy=self.is_right[~self.is_none]) | self.at(threshold)

    def table(self, own_threshold: float) -> Table:
        thresholds = sorted({*_TABLE_THRESHOLDS, own_threshold})
        return [{"threshold": threshold, **self.at(threshold)} for threshold in thresholds]


def _shares(**marks: np.ndarray) -> dict[str, float]:
    """Leaves out a share of no examples, since 0 would read as a failure."""
    return {name: float(each.mean()) for name, each in marks.items() if len(each)}


def learn_threshold(
    in_scope: np.ndarray,
    others: np.ndarray,
    quantiles: np.ndarray,
    earlier: float | None = None,
    earlier_examples: int = 0,
) -> float:
    """Takes held-out texts' distances, and the `Familiarity.distances` that go with them.

    A handful of others places the line only roughly, so the `earlier` threshold, or else the usual
    one, also has a say. The result is never 0, so that texts with nothing readable stay below it.
    """
    found = np.interp(dividing_distance(in_scope, others), quantiles, SHARES)
    logarithms = np.log([max(found, _LEAST_THRESHOLD), earlier or USUAL_THRESHOLD])
    weights = len(others), _EXAMPLES_FOR_USUAL + earlier_examples
    return round(float(np.exp(np.average(logarithms, weights=weights))), 3)


def dividing_distance(in_scope: np.ndarray, others: np.ndarray) -> float:
    """The distance from the classes that best parts held-out texts in scope from the others.

    Both kinds weigh the same, since the numbers of examples say little about an app's traffic.
    There may be only a handful of the others, so each distance is blurred into a smooth step.
    """
    blur = max(in_scope.std() / 3, 1e-3)
    lines = np.linspace(np.median(in_scope), max(in_scope.max(), others.max()), 200)

    def share_beyond(distances: np.ndarray) -> np.ndarray:
        return (1 + np.tanh((distances - lines[:, None]) / blur)).mean(axis=1) / 2

    return float(lines[np.argmax(share_beyond(others) - share_beyond(in_scope))])
