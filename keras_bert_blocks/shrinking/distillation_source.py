"""How a distiller reads data: as its student does, with the teacher's part added to each batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import numpy as np

from bert_blocks.batches.pretraining import ExampleStream
from bert_blocks.batches.rows import Batch, GlobalBatch, Nest, fill, leaves
from bert_blocks.batches.token_rows import TokenRows, WrappedRows
from bert_blocks.tasks.shared.types import ClassWeight, Inputs, Purpose
from bert_blocks.text.encoding import Encoding
from keras_bert_blocks.models.masked_lm import MaskedTextSource
from keras_bert_blocks.models.text_source import Observer, TextSource
from keras_bert_blocks.shrinking.pairing import Pairing
from keras_bert_blocks.shrinking.probe import teacher_ids
from keras_bert_blocks.training.data_source import Columns, CorpusReader, DataSource


@dataclasses.dataclass(frozen=True)
class DistillationSource(DataSource):
    pair: Pairing
    student_source: TextSource
    #: Whether the hidden states are compared too.
    has_states: bool
    #: Whether the teacher reads each text once, before training, and not each of the batches.
    asks_once: bool
    extra_inputs: Columns | None
    observer: Observer | None = None

    @classmethod
    def of(cls, pair: Pairing, has_states: bool, unlabelled: Nest) -> Self:
        source = pair.student.data_source
        asks_once = source.task.per_text and not has_states
        if not asks_once:
            pair.share_batches()
        extra = None if unlabelled is None else source.columns(unlabelled, None, None, "predict")
        return cls(pair, source, has_states, asks_once, extra if extra and len(extra.x) else None)

    def columns(self, x: Nest, y: Nest, sample_weight: Nest, purpose: Purpose = "fit") -> Columns:
        return self.student_source.columns(x, y, sample_weight, purpose)

    def batched(self, stream: Nest, batch_size: int | None) -> Nest:
        return self.student_source.batched(stream, batch_size)

    def unpack(self, element: Nest, purpose: Purpose) -> Columns:
        """As for predicting, since a distiller may be given pairs of texts without targets."""
        return self.student_source.unpack(element, "predict")

    def unlabelled(self) -> Columns | None:
        return self.extra_inputs

    def rows(
        self, data: Columns, purpose: Purpose, class_weight: ClassWeight, streamed: bool
    ) -> "TeacherRows":
        source, inputs = self.student_source, data.x.tolist()
        targets = None if data.y is None else data.y.tolist()
        rows = source.task.student_rows(inputs, targets, data.sample_weight, class_weight, purpose)
        if self.observer and targets is not None:
            self.observer(purpose, data.x, rows)
        ask = functools.cache(lambda: self._teacher_outputs(inputs)) if self.asks_once else None
        return TeacherRows(source.shaped(rows, purpose, streamed), self, ask)

    def _teacher_outputs(self, inputs: Inputs) -> np.ndarray:
        teacher, student = self.pair.teacher, self.pair.student
        if isinstance(inputs[0], Encoding) and (ids := teacher_ids(teacher, student)) is not None:
            inputs = [dataclasses.replace(x, token_ids=ids[x.token_ids]) for x in inputs]
        return np.stack(teacher.infer(teacher.text_task.prediction_rows(inputs)))

    def corpus_reader(self, corpus: ExampleStream) -> CorpusReader:
        if not isinstance(self.student_source, MaskedTextSource):
            raise ValueError("Only language models are distilled from `pretraining_dataset`.")
        read_tokens = self.student_source.token_reader(corpus)
        return lambda examples: TeacherRows(read_tokens(examples), self, None)


class TeacherRows(WrappedRows):
    """The student's batches, with their targets, weights and masks by the term of the loss.

    `ask` returns the teacher's output for each example, unless the teacher reads each batch.
    """

    def __init__(
        self, rows: TokenRows, source: DistillationSource, ask: Callable[[], np.ndarray] | None
    ) -> None:
        super().__init__(rows)
        self._heads, self._has_states, self._ask = source.pair.heads, source.has_states, ask

    def fetch(self) -> None:
        if self._ask is not None:
            self._ask()

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        x, *columns = self.rows.collate(indices, global_batch)
        targets, weights, real = map(self._by_head, columns)
        y = {f"{head}hard": values for head, values in targets.items()}
        mask = {"soft": real[""]}
        for head in self._heads[1:]:  # Later heads tag tokens, and the teacher tags every one.
            mask[f"{head}soft"] = ((x["read_index"] >= 0) & real[""][:, None]).ravel()
        for head in self._heads:
            mask[f"{head}hard"] = real[head] if targets else np.zeros_like(mask[f"{head}soft"])
        if self._ask is not None:
            y["soft"] = self._ask()[self.rows.owners[fill(indices, global_batch)[0]]]
        if self._has_states:
            mask["hidden"] = ((x["sequence_ids"] <= len(indices)) & (x["padding_mask"] > 0)).ravel()
        by_term = {f"{head}hard": values for head, values in weights.items()}
        return Batch(x, y, {**by_term, "soft": weights[""]} if weights else None, mask)

    def _by_head(self, column: Nest) -> dict[str, np.ndarray]:
        """Rows without targets have weights and a mask for the first head alone."""
        return {} if column is None else dict(zip(self._heads, leaves(column), strict=False))
