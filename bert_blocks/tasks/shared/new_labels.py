"""Teaches an output layer the labels that a trained model has just been given."""

import numpy as np

from bert_blocks.tasks.shared.head_fitting import Weights
from bert_blocks.tasks.shared.task import softmax
from bert_blocks.text.vectors import unit_length

#: In a list of each label's column in the source, this stands for a label that the source lacks.
NEW = -1
_HEAD_START = 2.0  # In logits.
_STAND_INS = 10  # For each class.
_STEPS, _RATE, _PENALTY = 300, 0.05, 0.01


def in_new_order(values: np.ndarray, order: list[int]) -> np.ndarray:
    """Picks a kernel's or a bias's columns. A new label's logit is the old ones' mean, less a bit.

    So it is never the answer until it has been taught, and is near enough to be learnt.
    """
    mean = values.mean(axis=-1, keepdims=True) - (_HEAD_START if values.ndim == 1 else 0)
    return np.concatenate([values, mean], axis=-1)[..., order]


def stand_ins(
    vectors: np.ndarray, classes: np.ndarray, centres: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Made-up vectors, and their classes, for the classes that have a centre.

    They lie around their centre as the real vectors lie around theirs.
    """
    means = {each: vectors[classes == each].mean(axis=0) for each in np.unique(classes)}
    offsets = vectors - np.array([means[each] for each in classes])
    made_up = np.repeat(np.flatnonzero(centres.any(axis=1)), _STAND_INS)
    offsets = offsets[np.arange(len(made_up)) % len(offsets)]
    length = np.linalg.norm(vectors, axis=1).mean()
    # A class's mean is shorter than its vectors, by what their offsets add to it.
    to_mean = np.sqrt(max(length**2 - (offsets**2).sum(axis=1).mean(), 0))
    return unit_length(centres[made_up] * to_mean + offsets) * length, made_up


def fit_columns(
    weights: Weights, vectors: np.ndarray, targets: np.ndarray, new: list[int], old: list[int]
) -> Weights:
    """Logistic regression for some columns. The other labels' logits stay as they are.

    Args:
        new, old: The columns of the labels to teach, and those to correct.
        targets: Class numbers `[n]`, or for yes-or-no labels, `[n, labels]`.
    """
    kernel, bias = (each.astype("float64") for each in weights)
    wanted = np.eye(len(bias))[targets] if targets.ndim == 1 else targets
    # Each class weighs the same, since a new one often comes with fewer examples.
    shares = 1 / np.bincount(targets)[targets] if targets.ndim == 1 else np.ones(len(targets))
    shares = (shares / shares.sum())[:, None]
    origin = (vectors * shares).sum(axis=0)
    radius = np.linalg.norm(vectors - origin, axis=1).mean() or 1
    features = np.c_[(vectors - origin) / radius, np.ones(len(vectors))]
    logits = vectors @ kernel + bias

    # A new column starts as its examples' direction, as steep as the old ones are.
    steepness = np.median(np.linalg.norm(kernel - kernel.mean(axis=1, keepdims=True), axis=0))
    directions = unit_length((wanted[:, new] * shares).T @ features[:, :-1]).T
    start, free = np.zeros((features.shape[1], len(new) + len(old))), new + old
    start[:-1, : len(new)] = directions * steepness * radius
    change, speed = start.copy(), np.zeros_like(start)
    pull = np.r_[np.full(len(origin), _PENALTY), 0][:, None]
    for _ in range(_STEPS):
        moved = logits.copy()
        moved[:, free] += features @ change
        chances = softmax(moved) if targets.ndim == 1 else (1 + np.tanh(moved / 2)) / 2
        errors = (chances - wanted)[:, free] * shares * len(bias)
        speed = 0.9 * speed + features.T @ errors + pull * (change - start)
        change -= _RATE * speed
    kernel[:, free] += change[:-1] / radius
    bias[free] += change[-1] - origin @ change[:-1] / radius
    return kernel, bias
