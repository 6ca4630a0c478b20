"""An output layer's weights, worked out from the vectors that it reads rather than trained.

`targets` are class numbers `[n]`, or else `[n, outputs]`.
"""

import re

import numpy as np

from bert_blocks.tasks.shared.familiarity import unit_length

Weights = tuple[np.ndarray, np.ndarray]

# Logits start as this times a cosine. A larger scale leaves the encoder little to learn from.
_COSINE_SCALE = 10
_SCALES = np.geomspace(1 / 8, 8, 85)
# One free number raises a log-likelihood by more than this only one time in twenty.
_GAIN_BY_CHANCE = 1.92
_RIVALS = 100  # Unlikelier classes than these do not move the temperature.


def class_directions(vectors: np.ndarray, targets: np.ndarray, count: int) -> Weights:
    """A kernel and a bias that score each class by how far a vector points towards its examples."""
    if targets.ndim == 1:  # Every class weighs the same, so a common one is not the origin.
        origin = np.average(vectors, axis=0, weights=1 / np.bincount(targets)[targets])
        sums = np.zeros((count, vectors.shape[1]))
        np.add.at(sums, targets, vectors - origin)
    else:
        origin = vectors.mean(axis=0)
        sums = targets.T @ (vectors - origin)
    # Some encoders give all texts nearly one vector. Weights large enough to tell those apart
    # would turn dropout, and the encoder's first updates, into wild logits.
    radius = max(np.linalg.norm(vectors - origin, axis=1).mean(), np.linalg.norm(origin) / 3, 1e-3)
    kernel = unit_length(sums).T * _COSINE_SCALE / radius
    return kernel, -origin @ kernel


def label_directions(vectors: np.ndarray, targets: np.ndarray, count: int) -> Weights:
    """The same for yes-or-no labels. Each logit is 0 between its two sides, nearer the rarer."""
    kernel, _ = class_directions(vectors, targets, count)
    logits, bias = vectors @ kernel, np.zeros(count)
    for side, sign in ((targets, 1), (1 - targets, -1)):
        total = side.sum(axis=0)
        bias += sign * np.log(total + 0.5) - (logits * side).sum(axis=0) / np.maximum(total, 1e-6)
    return kernel, bias / 2


def ridge(vectors: np.ndarray, targets: np.ndarray, dropout: float) -> Weights:
    """Least squares, with the penalty that best predicts each example from the others.

    The penalty is at least the one that the head's `dropout` amounts to.
    """
    origin, mean = vectors.mean(axis=0), targets.mean(axis=0)
    left, sizes, right = np.linalg.svd((vectors - origin).astype("float64"), full_matrices=False)
    projected = left.T @ (targets - mean)

    def left_out_error(penalty: float) -> float:
        kept = left * (sizes**2 / (sizes**2 + penalty))
        own_share = (kept * left).sum(axis=1, keepdims=True) + 1 / len(vectors)
        errors = (targets - mean - kept @ projected) / np.maximum(1 - own_share, 1e-9)
        return float(np.mean(errors**2))

    penalties = max(np.mean(sizes**2), 1e-6) * np.geomspace(0.01, 100, 9)
    least = dropout / (1 - dropout) * len(vectors) * np.mean(vectors**2)
    penalty = min(np.maximum(penalties, least), key=left_out_error)
    kernel = right.T @ (projected * (sizes / (sizes**2 + penalty))[:, None])
    return kernel, mean - origin @ kernel


def best_scale(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray | float = 1) -> float:
    """The factor that makes held-out softmax `logits` likeliest: one over the temperature."""
    return float(_SCALES[np.argmin(_costs(logits, targets, weights))])


def best_shift(
    logits: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray | float,
    direction: np.ndarray,
    expected: float,
) -> np.ndarray:
    """The multiple of `direction` `[classes]` that is best added to the logits before scaling.

    How far a model leans to common or rare classes depends on how its head started and on how
    soon it knew its examples by heart. Only held-out examples show it. They may be few, so the
    `expected` multiple stands unless they favour another by more than chance would.
    """
    if not np.ptp(direction) > 1e-6:
        return np.zeros_like(direction)

    def cost(amount: float) -> float:
        fit = min(_costs(logits + amount * direction, targets, weights))
        return fit + (amount - expected) ** 2 / 8

    rough = min(np.linspace(-4, 4, 17), key=cost)
    best = min(rough + np.linspace(-0.25, 0.25, 11), key=cost)
    return (best if cost(expected) - cost(best) > _GAIN_BY_CHANCE else expected) * direction


def _costs(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray | float) -> list[float]:
    """For each of `_SCALES`."""
    rows = np.arange(len(logits))
    right = logits[rows, targets] if targets.ndim == 1 else (logits * targets).sum(axis=1)
    gaps = np.sort(logits - right[:, None], axis=1)[:, -_RIVALS:]
    costs = []
    for scale in _SCALES:
        loss = scale * gaps[:, -1] + np.log(np.exp(scale * (gaps - gaps[:, -1:])).sum(axis=1))
        # A few texts that are all right prove no certainty. So one more is counted, whose answer is
        # the second choice, and the factor is drawn towards 1.
        doubt = np.mean(loss - scale * gaps[:, -2]) + np.log(scale) ** 2
        costs.append(np.sum(loss * weights) + doubt)
    return costs


def names_in_words(labels: list[str]) -> dict[int, str]:
    """Spells out `card_arrival` or `PlayMusic`, by class number. `LABEL_7` and `B` say nothing."""
    spelt = [re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", label).strip().lower() for label in labels]
    letters = [re.sub(r"[\d ]", "", words) for words in spelt]
    if len(set(letters)) <= len(labels) / 2:
        return {}
    return {n: words for n, words in enumerate(spelt) if len(letters[n].encode()) > 1}


def names_mean_classes(logits: np.ndarray, classes: list[int]) -> bool:
    """Whether the names, scored by a head that knows only the examples, lean to their classes."""
    own = logits[np.arange(len(classes)), classes]
    # For arbitrary names, half of the other classes would score higher.
    return bool((logits > own[:, None]).sum(axis=1).mean() < (logits.shape[1] - 1) / 4)
