"""Batches from a `tf.data.Dataset`, a `keras.utils.PyDataset` or a generator."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import Batcher, GlobalBatch, Rows, map_arrays
from bert_blocks.files.hugging_face import is_dataset
from bert_blocks.text.inputs import is_one_text
from keras_bert_blocks.training.pretraining_dataset import CorpusBatcher
from keras_bert_blocks.training.step import OneProcess


def batcher(
    model: Any,
    purpose: str,
    stream: Any,
    make_rows: Callable[..., Rows],
    batch_size: int | None,
    steps: int | None,
    shuffle: bool,
) -> Batcher:
    corpus = getattr(stream, "example_stream", None)
    # Language models take the examples of `pretraining_dataset`, rather than its padded batches.
    if corpus is not None and purpose != "predict" and hasattr(model, "_corpus_rows"):
        return CorpusBatcher(corpus, model, shuffle, batch_size, steps)

    def rows_of(element: Any) -> Rows:
        return make_rows(*model._unpack(element, purpose))

    return StreamBatcher(model._batched(stream, batch_size), rows_of, model.cluster, steps)


class StreamBatcher(Batcher):
    """The chief reads the stream, and sends each element to the other workers.

    That costs little beside the gradients, and keeps the shares disjoint even if the stream
    shuffles without a seed. `batch_size` is that of the largest element so far.
    """

    passes_are_independent = False

    def __init__(
        self, stream: Any, make_rows: Callable[[Any], Rows], cluster: OneProcess, steps: int | None
    ) -> None:
        super().__init__(1, steps)
        self._stream, self._make_rows, self._cluster = stream, make_rows, cluster
        self.is_one_shot = isinstance(stream, Iterator)
        self._length = getattr(stream, "num_batches", None)
        is_endless = isinstance(stream, keras.utils.PyDataset) and self._length is None
        if is_tf_dataset(stream):
            cardinality = int(stream.cardinality())
            self._length, is_endless = max(cardinality, 0) or None, cardinality == -1
        elif hasattr(stream, "element_spec"):
            raise TypeError(
                f"Pass a plain `tf.data.Dataset`, not a {type(stream).__name__}. "
                "It is shared among the replicas for you."
            )
        if is_endless and not steps:
            raise ValueError(
                "The dataset repeats for ever. Pass `steps_per_epoch`, `validation_steps` or "
                "`steps` to say how much of it to read."
            )

    def peek(self) -> GlobalBatch:
        if not self.is_one_shot:
            return super().peek()
        self._stream, rest = itertools.tee(self._stream)
        try:
            return super().peek()
        finally:
            self._stream = rest

    def _elements(self) -> Iterator[Any]:
        if isinstance(self._stream, keras.utils.PyDataset):
            self._stream.on_epoch_begin()
            length = self._stream.num_batches
            yield from map(self._stream.__getitem__, range(length) if length else itertools.count())
            self._stream.on_epoch_end()
        elif is_tf_dataset(self._stream):
            yield from (map_arrays(lambda t: t.numpy(), element) for element in self._stream)
        else:
            yield from (element for element in self._stream)  # So a generator is not closed.

    def one_pass(self, number: int = 0) -> Iterator[GlobalBatch]:
        elements, offset = self._elements(), 0
        while (element := self._cluster.on_chief(lambda: next(elements, None))) is not None:
            rows = self._make_rows(element)
            size = self.batch_size = max(self.batch_size, rows.example_count())
            if offset:  # The first batch may be short because it is all of the data.
                self._cluster.check_data(size)
            for start in range(0, len(rows), size):
                chosen = np.arange(start, min(start + size, len(rows)))
                yield GlobalBatch(rows, chosen, (self.seed, number), offset=offset, batch_size=size)
            offset += len(rows)

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "batches": self._length}

    def _pass_length(self, count: bool) -> int | None:
        # Long texts may become several batches. Reading them all also finds a bad one now,
        # rather than hours into training.
        if count and not self.is_one_shot and (self._length is None or self.peek().rows.ragged):
            return sum(1 for _ in self.one_pass())
        return self._length


def is_tf_dataset(x: Any) -> bool:
    return hasattr(x, "element_spec") and hasattr(x, "cardinality")


def list_if_examples(x: Iterator[Any]) -> Any:
    """Lists an iterator of texts or pairs, such as `zip(a, b)`. One of batches stays a stream."""
    first = list(itertools.islice(x, 1))
    whole = itertools.chain(first, x)
    starts = (item[:2] if isinstance(item, tuple) else item for item in first)  # Negatives aside.
    return list(whole) if all(map(is_one_text, starts)) else whole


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


def unpack_element(element: Any, is_label: Callable[[bytes], bool]) -> tuple[Any, Any, Any]:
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
        return element, None, None
    if _are_string_columns(element) and not any(map(is_label, element[1])):
        element = (element,)
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(element)
    if _are_string_columns(x):
        x = list(zip(*x, strict=True))
    return x, y, sample_weight


def _are_string_columns(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) > 1 and all(map(_is_string_column, value))


def _is_string_column(value: Any) -> bool:
    is_column = isinstance(value, np.ndarray) and value.ndim == 1
    return is_column and all(isinstance(item, bytes) for item in value)


def as_arrays(nest: Any) -> Any:
    """Converts tensors, columns and lists of numbers to arrays, keeping the nesting above them."""
    if is_dataset(nest):
        raise TypeError(
            "Only a model from `build_bert` takes a Hugging Face dataset. Pass its columns as "
            'arrays, as in `fit(tokenizer(dataset["text"]), dataset["label"])`.'
        )
    if isinstance(nest, dict):
        return {name: as_arrays(value) for name, value in nest.items()}
    if isinstance(nest, list | tuple) and any(getattr(part, "ndim", 0) for part in nest):
        return type(nest)(as_arrays(part) for part in nest)
    if nest is None:
        return None
    array = keras.ops.convert_to_numpy(nest) if keras.ops.is_tensor(nest) else np.asarray(nest)
    if array.dtype.kind == "f":
        return array.astype(keras.config.floatx(), copy=False)
    return array.astype(object) if array.dtype.kind in "US" else array
