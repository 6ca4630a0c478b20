"""Examples, and how batches are drawn from them."""

import itertools
import math
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.grids import Grid, Load

#: An array or a tensor, or dicts, lists and tuples of them. Only the caller knows the structure.
Nest: TypeAlias = Any
_SAMPLED_ROWS = 16_384


class Batch(NamedTuple):
    """One replica's share of a step. `mask` is false for entries that only fill out its shape."""

    x: Nest
    y: Nest = None
    sample_weight: Nest = None
    mask: Nest = None


class GlobalBatch(NamedTuple):
    """The rows of one step, before they are shared out among the replicas."""

    rows: "Rows"
    indices: np.ndarray
    #: Seeds random choices such as masking, so that they do not depend on the replica count.
    seed: tuple[int, ...] = (0,)
    #: The number of rows that every replica's batch must have, or `None` if shapes may vary.
    size: int | None = None
    replica_count: int = 1
    #: How many rows came before `rows` in a stream.
    offset: int = 0
    #: How many rows a full batch has. The last one may have fewer.
    batch_size: int = 1
    #: Whether this one batch is all of the data.
    is_alone: bool = False
    #: With `size`: the shape that each replica's sequences are packed into.
    grid: Grid | None = None
    #: Each local replica's rows, if every worker has drawn its own.
    shares: list[np.ndarray] | None = None


class Rows:
    """Arrays, or nests of arrays, with one row for each example."""

    #: Whether every axis of `x` varies from batch to batch, not only the first.
    ragged = False
    #: Each row's token count, if that decides its cost.
    lengths: np.ndarray | None = None
    #: Each example's target as the task's metrics want it.
    truth: Nest = None

    def __init__(self, x: Nest, y: Nest = None, sample_weight: Nest = None) -> None:
        self._arrays = (x, y, sample_weight)

    def __len__(self) -> int:
        return count_rows(self._arrays[0])

    def example_count(self) -> int:
        """Fewer than the rows, if long examples were cut into several."""
        return len(self)

    def token_count(self, indices: np.ndarray) -> float:
        """The tokens that the model reads for these rows, or infinity if that is not known."""
        return math.inf if self.lengths is None else int(self.lengths[indices].sum())

    def fetch(self) -> None:
        """Does any work for `collate` that runs a model, and so may not be on another thread."""

    def load(self, shares: list[np.ndarray], global_batch: GlobalBatch) -> Load:
        """For `ragged` rows: what a step needs of a grid. `shares` has every replica's rows."""
        raise NotImplementedError

    def roomy_grid(self, global_batch: GlobalBatch) -> Grid:
        """For `ragged` rows: a grid that holds any step of this size."""
        raise NotImplementedError

    def for_pass(self, seed: tuple[int, ...]) -> "Rows":
        """The rows for one pass over the data. They may differ from these, but not in number."""
        return self

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        """Makes a batch of `indices`, which are a share of `global_batch` and may be empty."""
        padded, mask = fill(indices, global_batch)
        return Batch(*take_rows(self._arrays, padded))._replace(mask=mask)

    def unbatch(self, outputs: Nest, indices: np.ndarray) -> list[Nest]:
        """Splits the model's outputs for `indices` into one result for each row."""
        return [take_rows(outputs, row) for row in range(len(indices))]

    def merge(self, results: dict[int, Nest]) -> dict[int, Nest]:
        """Turns results by row number into results by example number."""
        return results

    def fingerprint(self) -> int:
        """A checksum that tells whether two processes or runs hold the same examples."""
        return checksum(leaves(self._arrays))


class Batcher:
    """Draws global batches, the same on every worker. Subclasses say what one pass holds."""

    #: Whether reading the data uses it up.
    is_one_shot = False
    #: Whether a pass can be skipped without reading it.
    passes_are_independent = True

    def __init__(self, batch_size: int, step_limit: int | None) -> None:
        self.batch_size = batch_size
        self.step_limit = step_limit
        self.seed = 0
        self._passes = itertools.count()
        self._endless = self._repeat()

    def one_pass(self, number: int = 0) -> Iterator[GlobalBatch]:
        raise NotImplementedError

    def _pass_length(self, count: bool) -> int | None:
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a resumed run's place in the data to mean the same thing."""
        return {"steps_per_epoch": self.step_limit, "batch_size": self.batch_size}

    def steps(self, count: bool = False) -> int | None:
        """The steps in an epoch, if known. With `count`, a stream may be read to find out."""
        return self.step_limit or self._pass_length(count)

    def training_epoch(self) -> Iterator[GlobalBatch]:
        """With a step limit, epochs run on through the data, and start it again when it ends."""
        if self.step_limit:
            return itertools.islice(self._endless, self.step_limit)
        return self.one_pass(next(self._passes))

    def skip_epoch(self) -> None:
        """Passes over a finished epoch. A stream is read, so that its shuffling moves on too."""
        batches = self.training_epoch()
        if self.step_limit or not self.passes_are_independent:
            deque(batches, maxlen=0)

    def fixed_epoch(self) -> Iterator[GlobalBatch]:
        """The batches of a validation run, which are the same every time."""
        return itertools.islice(self.one_pass(), self.step_limit)

    def peek(self) -> GlobalBatch:
        """The first batch, without using it up."""
        for batch in self.one_pass():
            return batch
        raise ValueError("There are no examples: `x` is empty.")

    def sample(self, passes: int = 1) -> list[GlobalBatch]:
        """Batches like those of so many passes, without using them up."""
        enough = math.ceil(sample_length(self.batch_size) / 2 / (self._pass_length(False) or 1))
        batches = map(self.one_pass, range(max(min(passes, enough), 1)))
        return thinned(itertools.chain.from_iterable(batches))

    def sampled_epoch(self) -> tuple[list[GlobalBatch], Iterator[GlobalBatch]]:
        """A `sample`, and then `fixed_epoch`. A stream is started only once for the two."""
        return self.sample(), self.fixed_epoch()

    def _repeat(self) -> Iterator[GlobalBatch]:
        for number in self._passes:
            batch = None
            for batch in self.one_pass(number):
                yield batch
            if batch is None:
                return


class MemoryBatcher(Batcher):
    """Batches rows in memory. `order` is `"given"`, `"shuffled"` or `"longest first"`."""

    def __init__(self, rows: Rows, order: str, batch_size: int, step_limit: int | None) -> None:
        super().__init__(batch_size, step_limit)
        self.rows = rows
        self.order = order

    def one_pass(self, number: int = 0) -> Iterator[GlobalBatch]:
        rows, indices = self.rows.for_pass((self.seed, number)), np.arange(len(self.rows))
        if self.order == "shuffled":
            np.random.default_rng([self.seed, number]).shuffle(indices)
        elif self.order == "longest first" and rows.lengths is not None and not self.step_limit:
            indices = np.argsort(-rows.lengths, kind="stable")
        size, is_alone = min(self.batch_size, len(rows)), len(rows) < self.batch_size
        for start in range(0, len(rows), self.batch_size):
            chosen = indices[start : start + size]
            yield GlobalBatch(rows, chosen, (self.seed, number), batch_size=size, is_alone=is_alone)

    def _pass_length(self, count: bool) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "examples": self.rows.fingerprint(), "order": self.order}


class MixedBatcher(Batcher):
    """Interleaves the batches of two batchers at random. A pass starts with one of `main`."""

    def __init__(self, main: Batcher, extra: Batcher, step_limit: int | None) -> None:
        super().__init__(main.batch_size, step_limit)
        self._parts = main, extra

    def one_pass(self, number: int = 0) -> Iterator[GlobalBatch]:
        for part in self._parts:
            part.seed = self.seed
        passes = [part.one_pass(number) for part in self._parts]
        turns = np.repeat([0, 1], [part.steps() or 0 for part in self._parts])
        np.random.default_rng([self.seed, number]).shuffle(turns[1:])
        return (next(passes[turn]) for turn in turns)

    def _pass_length(self, count: bool) -> int:
        return sum(part.steps() or 0 for part in self._parts)

    def identity(self) -> dict[str, Any]:
        main, extra = (part.identity() for part in self._parts)
        return {**main, **super().identity(), "unlabelled examples": extra["examples"]}


def at_least_one(indices: np.ndarray, global_batch: GlobalBatch) -> np.ndarray:
    """An empty share borrows a row as filler, since many kernels fail on an empty batch."""
    return indices if len(indices) else global_batch.indices[:1]


def fill(indices: np.ndarray, global_batch: GlobalBatch) -> tuple[np.ndarray, np.ndarray]:
    """Repeats a share's first row until the batch has its size, and marks the real ones."""
    rows = repeat_first(at_least_one(indices, global_batch), global_batch.size or 1)
    return rows, np.arange(len(rows)) < len(indices)


def repeat_first(array: np.ndarray, size: int) -> np.ndarray:
    """Lengthens `array` to at least `size` with copies of its first entry."""
    return np.concatenate([array, array[:1].repeat(max(size - len(array), 0), axis=0)])


def thinned(batches: Iterable[GlobalBatch]) -> list[GlobalBatch]:
    """An evenly spaced sample of the batches, which starts with the first."""
    sample: list[GlobalBatch] = []
    stride = 1
    for number, batch in enumerate(batches):
        if number % stride == 0:
            sample.append(batch)
        if len(sample) > sample_length(batch.batch_size):
            sample, stride = sample[::2], 2 * stride
    return sample


def sample_length(batch_size: int) -> int:
    """How many batches are enough to plan shapes on, and still take no time."""
    return min(max(_SAMPLED_ROWS // batch_size, 16), 512)


def map_arrays(function: Callable[..., Nest], nest: Nest, *others: Nest) -> Nest:
    """Applies `function` to the leaves of dicts, lists and tuples of one form. `None` stays."""
    if isinstance(nest, Mapping):
        return {k: map_arrays(function, nest[k], *(other[k] for other in others)) for k in nest}
    if not isinstance(nest, list | tuple):
        return None if nest is None else function(nest, *others)
    parts = [map_arrays(function, *each) for each in zip(nest, *others, strict=True)]
    return parts if isinstance(nest, list) else getattr(nest, "_make", tuple)(parts)


def leaves(nest: Nest) -> list[Nest]:
    """Flattens a nest in Keras's order, on which the checksums in training checkpoints depend."""
    if isinstance(nest, Mapping):
        nest = [nest[name] for name in (nest if isinstance(nest, OrderedDict) else sorted(nest))]
    if not isinstance(nest, list | tuple):
        return [nest]
    return [leaf for part in nest for leaf in leaves(part)]


def take_rows(nest: Nest, index: Nest) -> Nest:
    return map_arrays(lambda array: array[index], nest)


def split_rows(columns: Nest, fraction: float) -> tuple[Nest, Nest]:
    """Holds out the last examples, as Keras does."""
    checks.check_fraction("validation_split", fraction)
    check_same_count(*columns)
    count = count_rows(columns)
    if not 0 < (cut := int(count * (1 - fraction))) < count:
        raise ValueError(
            f"`validation_split={fraction}` of {count} examples leaves one part empty."
        )
    return take_rows(columns, slice(cut)), take_rows(columns, slice(cut, None))


def count_rows(nest: Nest) -> int:
    return len(next(leaf for leaf in leaves(nest) if leaf is not None))


def checksum(arrays: Iterable[Nest]) -> int:
    total = 0
    for array in arrays:
        if array is not None:
            array = np.ascontiguousarray(array)
            data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            total = zlib.crc32(data, total)
    return total


def check_same_count(x: Nest, y: Nest, sample_weight: Nest) -> None:
    count = count_rows(x)
    for name, nest in {"x": x, "y": y, "sample_weight": sample_weight}.items():
        for array in leaves(nest):
            if array is not None and len(np.atleast_1d(array)) != count:
                raise ValueError(
                    f"There are {count} inputs but `{name}` has {len(np.atleast_1d(array))} "
                    "entries. Give one for each input."
                )
