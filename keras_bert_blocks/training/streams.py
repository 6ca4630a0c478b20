"""Batches from a `tf.data.Dataset`, a `keras.utils.PyDataset` or a generator."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.pretraining import ExampleStream
from bert_blocks.batches.rows import (
    Batcher,
    GlobalBatch,
    Nest,
    Rows,
    map_arrays,
    sample_length,
    thinned,
)
from bert_blocks.text.inputs import is_one_text
from keras_bert_blocks.training.cluster import OneProcess
from keras_bert_blocks.training.data_source import Columns

#: In a training checkpoint's identity: whether the batches of a `PyDataset` are shuffled.
SHUFFLED = "shuffle"


class CorpusDataset:
    """A dataset that also offers the examples behind its padded batches.

    `fit` and `evaluate` read those instead, so that each worker makes only its own share.
    """

    example_stream: ExampleStream


class StreamBatcher(Batcher):
    """The chief reads the stream, and sends each element to the other workers.

    That costs little beside the gradients, and keeps the shares disjoint even if the stream
    shuffles without a seed. `batch_size` is that of the largest element so far.

    As in Keras, `shuffle` applies only to a `PyDataset`, whose batches get a new order each pass.
    """

    passes_are_independent = False

    def __init__(
        self,
        stream: Any,
        make_rows: Callable[[Nest], Rows],
        cluster: OneProcess,
        steps: int | None,
        shuffle: bool = False,
    ) -> None:
        super().__init__(1, steps)
        self._stream, self._make_rows, self._cluster = stream, make_rows, cluster
        self._shuffle = shuffle and isinstance(stream, keras.utils.PyDataset)
        self.is_one_shot = isinstance(stream, Iterator)
        self._length = known_length(stream)
        #: Batches from all through the stream, if it has been read to count them.
        self._survey: list[GlobalBatch] = []
        if hasattr(stream, "element_spec") and not is_tf_dataset(stream):
            raise TypeError(
                f"Pass a plain `tf.data.Dataset`, not a {type(stream).__name__}. "
                "It is shared among the replicas for you."
            )
        if is_endless(stream) and not steps:
            raise ValueError(
                "The dataset repeats for ever. Pass `steps_per_epoch`, `validation_steps` or "
                "`steps` to say how much of it to read."
            )

    def peek(self) -> GlobalBatch:
        with self._rewinding():
            return super().peek()

    def sample(self, passes: int = 1) -> list[GlobalBatch]:
        """Starts the stream once, as `peek` does, since each start moves its shuffling on."""
        # What is read from a generator beyond the run's own steps would be lost to its owner.
        most = self.step_limit * passes if self.step_limit and self.is_one_shot else None
        with self._rewinding():
            first = _first_batches(itertools.islice(self.one_pass(), 1 if self._survey else most))
        return self._survey or first

    def sampled_epoch(self) -> tuple[list[GlobalBatch], Iterator[GlobalBatch]]:
        sample = _first_batches(rest := self.fixed_epoch())
        return sample, itertools.chain(sample, rest)

    @contextlib.contextmanager
    def _rewinding(self) -> Iterator[None]:
        """What is read from a generator inside it is read again afterwards."""
        if not self.is_one_shot:
            yield
            return
        rest, read = self._stream, []

        def remember(element: Nest) -> Nest:
            read.append(copy.deepcopy(element))  # A generator may reuse its arrays.
            return read[-1]

        self._stream = map(remember, rest)
        try:
            yield
        finally:
            self._stream = itertools.chain(read, rest)

    def one_pass(self, number: int = 0) -> Iterator[GlobalBatch]:
        order = np.random.default_rng([self.seed, number]) if self._shuffle else None
        offset = 0
        for element in shared_elements(self._stream, self._cluster, order):
            rows = self._make_rows(element)
            size = self.batch_size = max(self.batch_size, rows.example_count())
            if offset:  # The first batch may be short because it is all of the data.
                self._cluster.check_data(size)
            for start in range(0, len(rows), size):
                chosen = np.arange(start, min(start + size, len(rows)))
                yield GlobalBatch(rows, chosen, (self.seed, number), offset=offset, batch_size=size)
            offset += len(rows)

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "batches": self._length, SHUFFLED: self._shuffle}

    def _pass_length(self, count: bool) -> int | None:
        # Long texts may become several batches. Reading them all also finds a bad one now,
        # rather than hours into training.
        if count and not self.is_one_shot and (self._length is None or self.peek().rows.ragged):
            total = 0

            def counted() -> Iterator[GlobalBatch]:
                nonlocal total
                for batch in self.one_pass():
                    total += 1
                    if batch.rows.ragged:
                        yield batch

            self._survey = thinned(counted())
            return total
        return self._length


def _first_batches(batches: Iterator[GlobalBatch]) -> list[GlobalBatch]:
    """Enough to plan shapes on. Plain arrays, which may be large, need no plan."""
    first = list(itertools.islice(batches, 1))
    more = sample_length(first[0].batch_size) - 1 if first and first[0].rows.ragged else 0
    return [*first, *itertools.islice(batches, more)]


def shared_elements(
    stream: Any, cluster: OneProcess, order: np.random.Generator | None = None
) -> Iterator[Nest]:
    """One pass over a stream, which the chief reads. `order` shuffles a `PyDataset`."""
    elements = _elements(stream, order)
    while (element := cluster.on_chief(lambda: next(elements, None))) is not None:
        yield element


def _elements(stream: Any, order: np.random.Generator | None) -> Iterator[Nest]:
    if isinstance(stream, keras.utils.PyDataset):
        stream.on_epoch_begin()
        length = stream.num_batches
        indices: Iterable[int] = range(length) if length else itertools.count()
        if length and order:
            indices = order.permutation(length).tolist()
        yield from (stream[index] for index in indices)
        stream.on_epoch_end()
    elif is_tf_dataset(stream):
        yield from (map_arrays(lambda tensor: tensor.numpy(), element) for element in stream)
    else:
        # A plain `yield from` would close the user's generator whenever a pass is cut short.
        yield from (element for element in stream)


def is_stream(x: object) -> bool:
    # By name, since importing PyTorch or TensorFlow only to ask would take seconds.
    is_loader = any(cls.__name__ == "DataLoader" for cls in type(x).__mro__)
    is_dataset = hasattr(x, "element_spec") or isinstance(x, keras.utils.PyDataset)
    return is_loader or is_dataset or isinstance(x, Iterator)


def is_endless(stream: Any) -> bool:
    if is_tf_dataset(stream):
        return int(stream.cardinality()) == -1  # TensorFlow's `INFINITE_CARDINALITY`.
    return isinstance(stream, keras.utils.PyDataset) and stream.num_batches is None


def known_length(stream: Any) -> int | None:
    if is_tf_dataset(stream):
        return max(int(stream.cardinality()), 0) or None
    return stream.num_batches if isinstance(stream, keras.utils.PyDataset) else None


def is_tf_dataset(x: object) -> bool:
    return hasattr(x, "element_spec") and hasattr(x, "cardinality")


def list_if_examples(x: Nest) -> Nest:
    """Lists an iterator of texts or pairs, such as `zip(a, b)`. One of batches stays a stream."""
    if not isinstance(x, Iterator):
        return x
    first = list(itertools.islice(x, 1))
    again = itertools.chain(first, x)
    # An embedder's example may have negatives after its pair.
    starts = (item[:2] if isinstance(item, tuple) else item for item in first)
    return list(again) if all(map(is_one_text, starts)) else again


def batch_dataset(dataset: Any, batch_size: int | None, default: int, word_lists: bool) -> Any:
    """Batches a `tf.data.Dataset` of single examples, and leaves one of batches as it is."""
    if _holds_single_examples(dataset.element_spec, word_lists):
        return dataset.ragged_batch(batch_size or default)
    if batch_size is not None:
        checks.announce(f"The dataset is already batched, so batch_size={batch_size} is not used.")
    return dataset


def _holds_single_examples(spec: Any, word_lists: bool) -> bool:
    inputs, *others = spec if isinstance(spec, tuple) else (spec,)
    x, rest = keras.tree.flatten(inputs)[0], keras.tree.flatten(others)
    if x.shape.rank is None:
        raise ValueError("The dataset's elements have no known rank. Use `tf.ensure_shape`.")
    if x.shape.rank != 1:
        return x.shape.rank == 0
    if x.dtype != "string":
        return True  # One row of token ids.
    if any(part.shape.rank == 0 for part in rest):
        return True  # A pair, with one target.
    if word_lists and rest:
        return rest[0].shape.rank == 1  # Words, with a tag for each.
    # `batch` leaves the size unknown, so exactly two strings are a pair.
    if x.shape[0] == 2 and rest and rest[0].shape[0] == 2:
        raise ValueError(
            "Each element of the dataset could be one pair or a batch of two texts. Batch it "
            "yourself, without `drop_remainder`."
        )
    return x.shape[0] == 2


def unpack_element(element: Nest, is_label: Callable[[bytes], bool]) -> Columns:
    """Splits a batch of a stream, or `validation_data`, into inputs, targets and weights.

    Two columns of strings are inputs and targets if the second holds labels, and otherwise pairs.
    """
    if (
        isinstance(element, list)
        and len(element) in (2, 3)
        and not isinstance(element[0], str | tuple)
    ):
        element = tuple(element)
    if not isinstance(element, tuple):
        return Columns(element)
    if _are_string_columns(element) and not any(map(is_label, element[1])):
        element = (element,)
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(element)
    if _are_string_columns(x):
        x = list(zip(*x, strict=True))
    return Columns(x, y, sample_weight)


def _are_string_columns(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) > 1 and all(map(_is_string_column, value))


def _is_string_column(value: Any) -> bool:
    is_column = isinstance(value, np.ndarray) and value.ndim == 1
    return is_column and all(isinstance(item, bytes) for item in value)
