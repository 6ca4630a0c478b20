"""Which examples to measure a model on, since it must not have been trained on them.

No seed is used, so all workers and a resumed run agree.
"""

import zlib

import numpy as np

from bert_blocks import checks
from bert_blocks.tasks.shared.fit_record import FitRecord

MANY_EXAMPLES = 4000  # From this many examples, enough to measure on are hardly missed in training.
ENOUGH_TO_MEASURE = 100
_HELD_OUT_SHARE, _HELD_OUT_RANGE = 0.02, (200, 2000)
_FOLDS, _MOST_REHEARSALS = 5, 3


def sort_keys(inputs: np.ndarray) -> np.ndarray:
    """A number for each input. Sorting by it gives an order that the file's has no part in."""
    return np.array([zlib.crc32(repr(item).encode()) for item in inputs], "int64")


def first_copies(inputs: np.ndarray) -> np.ndarray:
    """For each input, the number of the first that equals it."""
    first: dict[str, int] = {}
    return np.array([first.setdefault(repr(x), number) for number, x in enumerate(inputs)], int)


def places_in_class(inputs: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Numbers the examples of each class from 0, in the order of their `sort_keys`."""
    order = np.lexsort([sort_keys(inputs), classes])
    places = np.empty(len(order), "int64")
    places[order] = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    return places


def held_out_rows(
    inputs: np.ndarray, classes: np.ndarray, record: FitRecord, share: float = 0
) -> np.ndarray:
    """Marks the examples to measure on: that share of them, or by default a few out of many.

    Those that an earlier fit held out stay out, and the share is taken from the new ones.
    """
    if not share and len(inputs) < MANY_EXAMPLES:
        return np.zeros(len(inputs), bool)
    checks.check_fraction("validation_split", share)
    share = share or np.clip(_HELD_OUT_SHARE * len(inputs), *_HELD_OUT_RANGE) / len(inputs)
    is_unseen = ~record.has_trained_on(inputs)
    stays_out = is_unseen & record.has_held_out(inputs)
    folds = deal_folds(inputs, classes, len(inputs), is_unseen & ~stays_out)
    return stays_out | ((np.floor((folds + 1) * share) > np.floor(folds * share)) & (folds >= 0))


def rehearsals(inputs: np.ndarray, classes: np.ndarray, eligible: np.ndarray) -> list[np.ndarray]:
    """For each trial run, marks the examples that it does without. They end once there are
    enough to measure on."""
    folds, marks = deal_folds(inputs, classes, _FOLDS, eligible), []
    for fold in range(min(folds.max() + 1, _MOST_REHEARSALS)):
        if np.sum((folds >= 0) & (folds < fold)) < ENOUGH_TO_MEASURE:
            marks.append(folds == fold)
    return marks


def deal_folds(
    inputs: np.ndarray, classes: np.ndarray, count: int, eligible: np.ndarray | None = None
) -> np.ndarray:
    """Gives each example a fold, or -1 if it is not `eligible` or its class could not spare it.

    Each class is spread evenly, and copies of a text stay together, or they would give it away.
    """
    copies, hashes = first_copies(inputs), sort_keys(inputs)
    distinct = np.unique(copies)
    spare = distinct[np.bincount(classes[distinct])[classes[distinct]] > 1]
    if eligible is not None:
        spare = spare[eligible[spare]]
    folds = np.full(len(inputs), -1)
    folds[spare[np.lexsort([hashes[spare], classes[spare]])]] = np.arange(len(spare)) % count
    return folds[copies]
