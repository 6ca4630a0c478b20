"""How a task model reads data: texts and labels in, packed rows of tokens out."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from bert_blocks.batches.rows import Nest, map_arrays
from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.tasks.shared.labels import LabelIndex
from bert_blocks.tasks.shared.task import Task, example_weights
from bert_blocks.tasks.shared.types import ClassWeight, Purpose
from keras_bert_blocks.training.data_source import Columns, DataSource, Scorer, stack_results
from keras_bert_blocks.training.streams import batch_dataset, is_tf_dataset, unpack_element

if TYPE_CHECKING:
    from keras_bert_blocks.models.task_model import TaskModel

#: Is shown the inputs and the rows of each part of the data, as a fit reads it.
Observer = Callable[[Purpose, np.ndarray, TokenRows], None]


@dataclasses.dataclass(frozen=True)
class TextSource(DataSource):
    """A task model's `DataSource`. Its columns hold one Python object for each example.

    One call of `fit` gets a copy with its own `observer`, `token_dropout` and `varies`.
    """

    model: TaskModel
    observer: Observer | None = None
    #: The share of the tokens to leave out of each training text, afresh in each pass.
    token_dropout: float = 0.0
    #: Whether each pass trains on what the task's `varied` makes of the examples.
    varies: bool = False

    @property
    def task(self) -> Task:
        return self.model.text_task

    def columns(self, x: Nest, y: Nest, sample_weight: Nest, purpose: Purpose = "fit") -> Columns:
        if purpose == "predict":
            x = self.task.inputs_only(x)
        read = self.task.examples_to_learn if purpose == "fit" else self.task.inputs_and_targets
        x, y = read(x, y)
        targets = None if y is None else as_column(self.task.as_targets(y))
        return Columns(as_column(self.task.as_inputs(x)), targets, example_weights(sample_weight))

    def rows(
        self, data: Columns, purpose: Purpose, class_weight: ClassWeight, streamed: bool
    ) -> TokenRows:
        targets = None if data.y is None else data.y.tolist()
        rows = self.task.rows(data.x.tolist(), targets, data.sample_weight, class_weight, purpose)
        if self.observer:
            self.observer(purpose, data.x, rows)
        if self.varies and purpose == "fit":
            rows.vary = functools.partial(self._varied_rows, rows, data, class_weight)
        return self.shaped(rows, purpose, streamed)

    def _varied_rows(
        self, rows: TokenRows, data: Columns, class_weight: ClassWeight, rng: np.random.Generator
    ) -> TokenRows:
        """An example stays as it is if its variant would change the pass's steps or shapes."""
        x, y = self.task.varied(data.x.tolist(), data.y.tolist(), rng)
        with self.task.need_tokenizer().silenced():
            varied = self.task.rows(x, y, data.sample_weight, class_weight, "vary")
            if misfits := rows.misfits(varied).tolist():
                for example in misfits:
                    x[example], y[example] = data.x[example], data.y[example]
                varied = self.task.rows(x, y, data.sample_weight, class_weight, "vary")
        return self.shaped(varied, "fit")

    def shaped(self, rows: TokenRows, purpose: Purpose, streamed: bool = False) -> TokenRows:
        """Tells a task's rows what they need to know of the network in order to make batches."""
        if purpose == "fit":
            rows.few_shapes, rows.token_dropout = True, self.token_dropout
        rows.summary_is_last = self.model.config.summary_is_last
        rows.fit_static_width(self.model.max_length, streamed)
        return rows

    def unpack(self, element: Nest, purpose: Purpose) -> Columns:
        def is_label(text: bytes) -> bool:
            if not self.model.labels:
                return False
            return purpose != "predict" or text in LabelIndex(self.task.labels)

        return unpack_element(element, is_label)

    def batched(self, stream: Any, batch_size: int | None) -> Any:
        if not is_tf_dataset(stream):
            return stream
        default = self.model.cluster.default_batch_size
        return batch_dataset(stream, batch_size, default, self.task.takes_words)

    def scorer(self) -> Scorer | None:
        return self.task.score

    def stack(self, results: list[Nest]) -> Nest:
        if not results:  # One made-up input shows what shape the empty outputs have.
            one = self.model.predict({"token_ids": [[0]], "padding_mask": [[1]]}, verbose=0)
            return map_arrays(lambda array: array[:0], one)
        tokenizer = self.model.tokenizer
        pads_left = tokenizer is not None and tokenizer.pads_left
        return stack_results(results, self.task.padding_value, pads_left)


def as_column(items: list[Any]) -> np.ndarray:
    """An array of objects, which can be sliced like any other but is one leaf in a nest."""
    return np.fromiter(items, object, len(items))
