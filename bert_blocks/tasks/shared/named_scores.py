"""A result's probability for each label."""

import functools
from typing import Any

import numpy as np

_FEW_LABELS = 256


def named_scores(labels: list[str], probabilities: np.ndarray) -> Any:
    """The value for a `Scores` field: a dict, or for many labels, a function that makes it.

    A dict takes 100 bytes a label in every result, and most callers never read it.
    """
    make = functools.partial(_as_dict, _shared(tuple(labels)), probabilities)
    return make() if len(labels) <= _FEW_LABELS else make


@functools.lru_cache(4)
def _shared(labels: tuple[str, ...]) -> tuple[str, ...]:
    """One tuple of the labels for all results: a model's list may change, and does not pickle."""
    return labels


def _as_dict(labels: tuple[str, ...], probabilities: np.ndarray) -> dict[str, float]:
    return dict(zip(labels, probabilities.tolist(), strict=True))


class Scores:
    """The dataclass field `scores`: a dict, which may be made only when it is first read."""

    def __set__(self, result: Any, scores: dict[str, float]) -> None:
        vars(result)["scores"] = scores

    def __get__(self, result: Any, owner: Any = None) -> dict[str, float]:
        if result is None:
            raise AttributeError("scores")  # This tells `dataclass` that there is no default.
        if callable(scores := vars(result)["scores"]):
            vars(result)["scores"] = scores = scores()
        return scores
