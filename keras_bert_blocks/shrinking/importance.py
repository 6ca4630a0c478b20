"""Chooses the layers, channels, heads and feed-forward units that a student keeps."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from bert_blocks.config.bert_config import BertConfig
from keras_bert_blocks.shrinking.probe import Probe, spread, standard

_ROUNDS = 32
_RIDGE = 0.01


class Use(NamedTuple):
    """One use of a dense layer: `[rows, F]`, what it should give `[rows, T]`, and its kernel."""

    features: np.ndarray
    targets: np.ndarray
    kernel: np.ndarray
    #: For each target, the error that counts as 1.
    scales: Any = 1


@dataclasses.dataclass(frozen=True)
class Selection:
    """The parts of its teacher that a student has, and which states should be alike.

    Attributes:
        source: The teacher's config.
        layers: The teacher's layer that each of the student's is cut from.
        targets: For each of the student's layers, the teacher's hidden state that it should give.
        channels: The columns of the teacher's states that the student has.
        means: `[layers, channels]`, the usual values of those states.
        spreads: Their standard deviations.
        heads: For each layer, the columns that its heads have in the teacher's queries.
        units: For each layer, its feed-forward units.
    """

    source: BertConfig
    layers: list[int]
    targets: list[int]
    channels: np.ndarray
    means: np.ndarray
    spreads: np.ndarray
    heads: list[np.ndarray]
    units: list[np.ndarray]


def select(probe: Probe, teacher: Any, student: Any, layers: Sequence[int] | None) -> Selection:
    """Fills the shape of `student`. Only plain Transformer layers are looked into."""
    config = student.config
    layers = list(layers or busiest_layers(probe.states, config.num_layers))
    # A layer also does the work of those that were dropped after it.
    ends = [*layers[1:], teacher.config.num_layers]
    targets = [max(end, layer + 1) for layer, end in zip(layers, ends, strict=True)]
    channels, heads, units = np.arange(config.hidden_dim), [], []
    if config.block == "transformer":
        states = (standard(probe.states[number]) for number in (0, *targets))
        same = np.eye(teacher.config.hidden_dim, dtype="float32")
        channels = most_telling((Use(x, x, same) for x in states), config.hidden_dim)
        runs = _sharing_runs(student, "attention")
        if config.relative_attention == "bias":  # A head's bias serves it in every layer.
            runs = [list(range(config.num_layers))]
        for run in runs:
            uses = (_heads_use(probe, layers[number], channels) for number in run)
            size = config.head_dim or config.hidden_dim // config.num_heads
            heads += [most_telling(uses, config.num_heads, size)] * len(run)
        for run in _sharing_runs(student, "feed_forward"):
            uses = (_units_use(probe, layers[n], targets[n] - 1, channels) for n in run)
            units += [most_telling(uses, config.intermediate_dim)] * len(run)
    wanted = [probe.states[target][:, channels] for target in targets]
    means, spreads = np.mean(wanted, axis=1), np.array(list(map(spread, wanted)))
    return Selection(teacher.config, layers, targets, channels, means, spreads, heads, units)


def busiest_layers(states: list[np.ndarray], count: int) -> list[int]:
    """From each of `count` equal runs, the layer that changes its input most."""
    pairs = itertools.pairwise(map(standard, states))
    likeness = np.array([np.mean(before * after) for before, after in pairs])
    runs = np.array_split(np.arange(len(likeness)), count)
    return [int(run[likeness[run].argmin()]) for run in runs]


def most_telling(uses: Iterable[Use], count: int, size: int = 1) -> np.ndarray:
    """The columns of the `count` groups of `size` features that best predict the targets.

    The groups that the others can best make up for are dropped a few at a time, as in Optimal Brain
    Surgeon (Hassibi and Stork, 1992). So of two units that say the same, one goes early.
    """
    sums: list[Any] = [0] * 5
    for features, targets, kernel, scales in uses:
        if features.shape[1] == count * size:
            return np.arange(count * size)
        features = features - features.mean(axis=0)
        parts = features.T @ features, features.T @ targets, kernel, scales, 1
        sums = [total + part for total, part in zip(sums, parts, strict=True)]
    gram, cross, kernel, scales = (total / sums[-1] for total in sums[:-1])
    ridge = _RIDGE * gram.diagonal().mean() + 1e-6
    inverse = np.linalg.inv(gram + ridge * np.eye(len(gram), dtype=gram.dtype))
    weights, left = inverse @ (cross + ridge * kernel) / scales, np.arange(len(gram))
    excess = len(left) // size - count
    for dropped in np.array_split(np.arange(excess), min(excess, _ROUNDS)):
        groups = np.arange(len(left)).reshape(-1, size)
        own = np.linalg.inv(inverse[groups[:, :, None], groups[:, None, :]])
        harms = np.sum(weights[groups] * (own @ weights[groups]), axis=(1, 2))
        gone, rest = (x.ravel() for x in np.split(groups[np.argsort(harms)], [len(dropped)]))
        shared = inverse[np.ix_(gone, rest)]
        through = (np.linalg.inv(inverse[np.ix_(gone, gone)]) @ shared).T
        inverse = inverse[np.ix_(rest, rest)] - through @ shared
        weights, left = weights[rest] - through @ weights[gone], left[rest]
    return np.sort(left)


def _heads_use(probe: Probe, layer: int, channels: np.ndarray) -> Use:
    steps, dense = probe.teacher_steps(layer), probe.teacher_block(layer).attention.output_dense
    change = steps.attended - probe.states[layer]
    return _use(steps.gathered, change, dense, spread(steps.attended), channels)


def _units_use(probe: Probe, layer: int, last: int, channels: np.ndarray) -> Use:
    steps, dense = probe.teacher_steps(layer), probe.teacher_block(layer).feed_forward.output_dense
    summed = probe.sum_for(layer, last)
    return _use(steps.units, summed - steps.middle, dense, spread(summed), channels)


def _use(features: Any, change: Any, dense: Any, spreads: Any, channels: np.ndarray) -> Use:
    kernel = ops.convert_to_numpy(dense.kernel)
    return Use(features, *(x[..., channels] for x in (change, kernel, spreads)))


def _sharing_runs(model: Any, part: str) -> list[list[int]]:
    """The numbers of the layers that have each copy of a sublayer."""
    stack = model.encoder.transformer
    runs = itertools.groupby(
        range(stack.num_layers), lambda layer: id(getattr(stack.block_at(layer), part))
    )
    return [list(run) for _, run in runs]
