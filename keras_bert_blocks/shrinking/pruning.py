"""Chooses the parts of a teacher that a student keeps, and refits them to stand in for the rest."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from bert_blocks.batches.rows import Nest
from bert_blocks.config.bert_config import BertConfig
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.probe import Probe, spread, standardized

_ROUNDS = 32  # Of dropping features, after each of which the others are scored again.
# Ridge penalties draw a fit towards the teacher's own weights, wherever the sample says little.
_RIDGE, _REFIT_RIDGE = 0.01, 0.03


class DenseSample(NamedTuple):
    """What a dense layer reads, `[rows, F]`, what it should give, `[rows, T]`, and its kernel."""

    features: np.ndarray
    targets: np.ndarray
    kernel: np.ndarray
    #: For each target, the error that counts as 1.
    scales: np.ndarray | float = 1


@dataclasses.dataclass(frozen=True)
class Selection:
    """The parts of its teacher that a student has, and which states should be alike.

    Attributes:
        source: The teacher's config.
        layers: The teacher's layer that each of the student's is cut from.
        targets: For each of the student's layers, the teacher's hidden state that it should give.
        channels: The columns of the teacher's states that the student has.
        means: `[layers, channels]`, the usual values of those states.
        spreads: Their standardized deviations.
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


def select(
    probe: Probe, source: BertConfig, student: TaskModel, layers: Sequence[int] | None
) -> Selection:
    """Chooses as many parts as `student` has. Of MobileBERT and XLNet, only whole layers."""
    config, stack = student.config, student.encoder.transformer
    layers = list(layers or _most_active_layers(probe.states, config.num_layers))
    # A layer also does the work of those that were dropped after it.
    ends = [*layers[1:], source.num_layers]
    targets = [max(end, layer + 1) for layer, end in zip(layers, ends, strict=True)]
    channels, heads, units = np.arange(config.hidden_dim), [], []
    if config.block == "transformer":
        blocks = [stack.block_at(number) for number in range(config.num_layers)]
        states = (standardized(probe.states[number]) for number in (0, *targets))
        identity = np.eye(source.hidden_dim, dtype="float32")
        channels = most_predictive((DenseSample(x, x, identity) for x in states), config.hidden_dim)
        runs = _sharing_runs([block.attention for block in blocks])
        if config.relative_attention == "bias":  # A head's bias serves it in every layer.
            runs = [list(range(config.num_layers))]
        for run in runs:
            samples = (_heads_sample(probe, layers[number], channels) for number in run)
            heads += [most_predictive(samples, config.num_heads, head_size(config))] * len(run)
        for run in _sharing_runs([block.feed_forward for block in blocks]):
            samples = (_units_sample(probe, layers[n], targets[n] - 1, channels) for n in run)
            units += [most_predictive(samples, config.intermediate_dim)] * len(run)
    wanted = [probe.states[target][:, channels] for target in targets]
    means, spreads = np.mean(wanted, axis=1), np.array(list(map(spread, wanted)))
    return Selection(source, layers, targets, channels, means, spreads, heads, units)


def head_size(config: BertConfig) -> int:
    return config.head_dim or config.hidden_dim // config.num_heads


def _most_active_layers(states: list[np.ndarray], count: int) -> list[int]:
    """From each of `count` equal runs, the layer that changes its input most."""
    pairs = itertools.pairwise(map(standardized, states))
    similarity = np.array([np.mean(before * after) for before, after in pairs])
    runs = np.array_split(np.arange(len(similarity)), count)
    return [int(run[similarity[run].argmin()]) for run in runs]


def most_predictive(samples: Iterable[DenseSample], count: int, size: int = 1) -> np.ndarray:
    """The columns of the `count` groups of `size` features that best predict the targets.

    The groups that the others can best make up for are dropped a few at a time, as in Optimal Brain
    Surgeon (Hassibi and Stork, 1992). So of two units that say the same, one goes early.
    """
    sums: list[Nest] = [0] * 5
    for features, targets, kernel, scales in samples:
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


def _heads_sample(probe: Probe, layer: int, channels: np.ndarray) -> DenseSample:
    steps, dense = probe.teacher_steps(layer), probe.teacher_block(layer).attention.output_dense
    change = steps.attended - probe.states[layer]
    return _sample(steps.gathered, channels, change, dense.kernel, spread(steps.attended))


def _units_sample(probe: Probe, layer: int, last: int, channels: np.ndarray) -> DenseSample:
    steps, dense = probe.teacher_steps(layer), probe.teacher_block(layer).feed_forward.output_dense
    summed = probe.target_sum(layer, last)
    return _sample(steps.units, channels, summed - steps.middle, dense.kernel, spread(summed))


def _sample(features: np.ndarray, channels: np.ndarray, *by_channel: Nest) -> DenseSample:
    return DenseSample(features, *(ops.convert_to_numpy(x)[..., channels] for x in by_channel))


def _sharing_runs(sublayers: list[keras.Layer]) -> list[list[int]]:
    """Groups the numbers of the layers that share one sublayer, given each layer's."""
    runs = itertools.groupby(range(len(sublayers)), lambda layer: id(sublayers[layer]))
    return [list(run) for _, run in runs]


def refit(probe: Probe, student: TaskModel, kept: Selection) -> None:
    """Fits each sublayer in turn to give the teacher's values from the student's own inputs."""
    regressions: dict[int, _Regression] = {}

    def fit(number: int, step: str, layer: keras.Layer, inputs: np.ndarray, residual: Nest) -> None:
        # A layer that is shared is fitted to all of its uses so far.
        regression = regressions.setdefault(id(layer), _Regression(layer))
        regression.add(inputs, _wanted(probe, kept, number, step) - residual)

    x, stack = probe.embed(student), student.encoder.transformer
    for number in range(stack.num_layers):
        output = probe.steps(stack, number, x, functools.partial(fit, number)).output
        is_convolved = stack.conv_kernel_size and number == 0
        x = probe.convolve(stack.convolution, x, output) if is_convolved else output


def _wanted(probe: Probe, kept: Selection, number: int, step: str) -> np.ndarray:
    """The teacher's values for one of the `Steps` of a student's layer."""
    layer, target = kept.layers[number], kept.targets[number]
    if step == "summed":
        return probe.target_sum(layer, target - 1)[:, kept.channels]
    if step == "output":
        values = probe.states[target]
        if kept.source.conv_kernel_size and layer == 0:  # Leave out what the convolution will add.
            values = values - probe.states[1] + probe.teacher_steps(0).output
        return values[:, kept.channels]
    values = probe.teacher_steps(layer)._asdict()[step]
    if step == "projected":
        return np.hstack([part[:, kept.heads[number]] for part in np.split(values, 3, axis=1)])
    if step == "widened":
        parts = np.split(values, 1 + kept.source.gated_feed_forward, axis=1)
        return np.hstack([part[:, kept.units[number]] for part in parts])
    return values[:, kept.channels]


class _Regression:
    """Ridge regression towards the weights that a dense layer or a norm has at first."""

    def __init__(self, layer: keras.Layer) -> None:
        self._layer, self._is_norm = layer, isinstance(layer, keras.layers.LayerNormalization)
        self._start = layer.get_weights()
        self._sums: list[Nest] = [0] * 5

    def add(self, inputs: np.ndarray, wanted: np.ndarray) -> None:
        """Counts more rows, and gives the layer the weights that suit all of them."""
        if self._is_norm:
            deviations = np.sqrt(inputs.var(axis=1, keepdims=True) + self._layer.epsilon)
            inputs = (inputs - inputs.mean(axis=1, keepdims=True)) / deviations
        has_bias = len(self._start) > 1
        slopes, bias = self._start[0], self._start[1] if has_bias else 0
        apply: np.ufunc = np.multiply if self._is_norm else np.matmul
        errors = wanted - apply(inputs, slopes) - bias
        products = [
            np.sum(inputs * other, axis=0) if self._is_norm else inputs.T @ other
            for other in (inputs, errors)
        ]
        new = len(inputs), inputs.sum(axis=0), errors.sum(axis=0), *products
        self._sums = [old + np.float64(1) * x for old, x in zip(self._sums, new, strict=True)]
        mean, error, gram, cross = (total / self._sums[0] for total in self._sums[1:])
        mean *= has_bias  # Without a bias, the slopes must make up the means too.
        if self._is_norm:
            change = (cross - mean * error) / ((gram - mean**2) * (1 + _REFIT_RIDGE) + 1e-6)
        else:
            gram -= np.outer(mean, mean)
            gram += (_REFIT_RIDGE * gram.diagonal().mean() + 1e-6) * np.eye(len(gram))
            change = np.linalg.solve(gram, cross - np.outer(mean, error))
        weights = [slopes + change, bias + error - apply(mean, change)]
        self._layer.set_weights(weights[: len(self._start)])
