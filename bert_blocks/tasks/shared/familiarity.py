"""How much a text looks like the training data, at a size that does not depend on that data."""

import dataclasses
from typing import Self

import numpy as np

#: The name of the served output, and of the file in a .keras archive or a checkpoint folder.
OUTPUT, FILE = "familiarity", "familiarity.safetensors"
#: The shares that `Familiarity.distances` belong to. They are dense where thresholds are set.
SHARES = np.array([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.025, 0.01, 0], "float32")
_LEAST_GAP = 0.002  # A steeper step would magnify the rounding errors of an export.


@dataclasses.dataclass(frozen=True, eq=False)
class Familiarity:
    """Measures the angle between a text's summary vector and the nearest class centre.

    Attributes:
        centres: `[classes, H]`, the unit direction of each class.
        distances: For each of `SHARES`, the distance that this share of held-out texts exceeded.
        stamp: A few of the model's weights as they were, to tell when it has changed since.
    """

    centres: np.ndarray
    distances: np.ndarray
    stamp: np.ndarray

    def __call__(self, summaries: np.ndarray) -> np.ndarray:
        return np.interp(distances_to(self.centres, summaries), self.distances, SHARES)

    def to_bytes(self) -> bytes:
        import safetensors.numpy  # TFLite files run without it.

        arrays = {name: np.ascontiguousarray(x, "float32") for name, x in vars(self).items()}
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        import safetensors.numpy

        try:
            return cls(**safetensors.numpy.load(content))
        except (safetensors.SafetensorError, TypeError) as error:
            raise ValueError(f"{FILE} is damaged ({error}). Copy the model again.") from error


def find_centres(summaries: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    """A class without examples gets a row of zeros."""
    sums = np.zeros((count, summaries.shape[1]), "float32")
    np.add.at(sums, classes, unit_length(summaries))
    return unit_length(sums)


def distances_to(centres: np.ndarray, summaries: np.ndarray) -> np.ndarray:
    cosines = (unit_length(summaries) @ centres.T).max(axis=-1)
    return np.sqrt(np.maximum(2 - 2 * cosines, 0))


def distance_quantiles(held_out: np.ndarray) -> np.ndarray:
    """Returns `Familiarity.distances`, given those of texts that the model had not seen."""
    # A new text is equally likely to fall in each gap between these, or beyond either end.
    ends = np.concatenate([[0], np.sort(held_out), [held_out.max() + held_out.std()]])
    return _spaced(np.interp(1 - SHARES, np.linspace(0, 1, len(ends)), ends))


def carried_over(known: Familiarity, theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Returns `Familiarity.distances` for a model that has learnt from the one with `known`.

    Given both models' distances for the same texts, it turns away as many of them at each share.
    """
    theirs, ours = np.sort(theirs), np.sort(ours)
    beyond = ours[-1] + 2 - theirs[-1]  # No distance is above 2.
    return _spaced(np.interp(known.distances, [0, *theirs, 2], [0, *ours, beyond]))


def _spaced(found: np.ndarray) -> np.ndarray:
    gaps = _LEAST_GAP * np.arange(len(found))
    return (np.minimum.accumulate((found - gaps)[::-1])[::-1] + gaps).astype("float32")


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
