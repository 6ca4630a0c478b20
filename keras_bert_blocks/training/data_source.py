"""What the loops need in order to turn a user's data into batches, and results into arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from bert_blocks.batches.pretraining import Example, ExampleStream
from bert_blocks.batches.rows import Nest, Rows
from bert_blocks.files.hugging_face import is_dataset
from bert_blocks.tasks.shared.types import ClassWeight, Purpose
from bert_blocks.text.encoding import pad

#: Computes figures that need every result and every target at once, such as F1.
Scorer = Callable[[list[Nest], list[Nest]], dict[str, Any]]
CorpusReader = Callable[[list[Example]], Rows]


class Columns(NamedTuple):
    """Examples in memory. Each field is an array, or a nest of arrays, with a row for each."""

    x: Nest
    y: Nest = None
    sample_weight: Nest = None


class DataSource(Protocol):
    """A model's way of reading data. Only `columns` and `rows` have no default."""

    def columns(self, x: Nest, y: Nest, sample_weight: Nest, purpose: Purpose = "fit") -> Columns:
        """Checks the arguments of `fit`, `evaluate` or `predict`, and puts them in one form."""

    def rows(
        self, data: Columns, purpose: Purpose, class_weight: ClassWeight, streamed: bool
    ) -> Rows:
        """Makes what batches are cut from. `streamed` means that `data` is one of many parts."""

    def unpack(self, element: Nest, purpose: Purpose) -> Columns:
        """Splits an element of a stream, or `validation_data`, into inputs, targets and weights."""
        return Columns(*keras.utils.unpack_x_y_sample_weight(element))

    def batched(self, stream: Any, batch_size: int | None) -> Any:
        """Returns a stream whose elements are global batches."""
        return stream

    def corpus_reader(self, corpus: ExampleStream) -> CorpusReader | None:
        """For a language model: makes rows of `pretraining_dataset`'s examples, without padding."""
        return None

    def unlabelled(self) -> Columns | None:
        """Further inputs, whose batches are mixed into every epoch of `fit`."""
        return None

    def scorer(self) -> Scorer | None:
        return None

    def stack(self, results: list[Nest]) -> Nest:
        """Joins one result for each example into what `predict` returns."""
        if not results:
            raise ValueError("There are no examples: `x` is empty.")
        return stack_results(results)


class ArraySource(DataSource):
    """Takes arrays, as a stock Keras model does."""

    def columns(self, x: Nest, y: Nest, sample_weight: Nest, purpose: Purpose = "fit") -> Columns:
        return Columns(as_arrays(x), as_arrays(y), as_arrays(sample_weight))

    def rows(
        self, data: Columns, purpose: Purpose, class_weight: ClassWeight, streamed: bool
    ) -> Rows:
        x, y, sample_weight = data
        if class_weight is not None:
            classes = y.argmax(-1) if y.ndim > 1 and y.shape[-1] > 1 else y.reshape(len(y))
            weights = np.array([class_weight.get(int(c), 1) for c in classes], "float32")
            sample_weight = weights if sample_weight is None else weights * sample_weight
        return Rows(x, y, sample_weight)


def stack_results(results: list[Nest], filler: float = 0, left: bool = False) -> Nest:
    """Results for each token differ in length, so they are padded with `filler`."""

    def stack(*rows: np.ndarray) -> np.ndarray:
        return pad(list(rows), filler, left=left) if rows[0].ndim else np.stack(rows)

    return keras.tree.map_structure(stack, *results)


def as_arrays(nest: Nest) -> Nest:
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
