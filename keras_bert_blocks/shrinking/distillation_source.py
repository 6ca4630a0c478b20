"""How a distiller reads data: as its student does, with the teacher's part added to each batch."""

import dataclasses
import functools
from typing import Any, Self

import numpy as np

from bert_blocks.batches.pretraining import ExampleStream
from bert_blocks.batches.rows import Nest
from bert_blocks.batches.teacher_rows import TeacherRows
from bert_blocks.text.encoding import Encoding
from keras_bert_blocks.models.masked_lm import MaskedTextSource
from keras_bert_blocks.models.text_source import Observer, TextSource
from keras_bert_blocks.shrinking.pairing import Pairing
from keras_bert_blocks.shrinking.probe import teacher_ids
from keras_bert_blocks.training.data_source import (
    ClassWeight,
    Columns,
    CorpusReader,
    DataSource,
    Purpose,
)


@dataclasses.dataclass(frozen=True)
class DistillationSource(DataSource):
    """Wraps the student's source."""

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

    def batched(self, stream: Any, batch_size: int | None) -> Any:
        return self.student_source.batched(stream, batch_size)

    def unpack(self, element: Nest, purpose: Purpose) -> Columns:
        """As for predicting, since a distiller may be given pairs of texts without targets."""
        return self.student_source.unpack(element, "predict")

    def unlabelled(self) -> Columns | None:
        return self.extra_inputs

    def rows(
        self, data: Columns, purpose: Purpose, class_weight: ClassWeight, streamed: bool
    ) -> TeacherRows:
        source, inputs = self.student_source, data.x.tolist()
        targets = None if data.y is None else data.y.tolist()
        rows = source.task.student_rows(inputs, targets, data.sample_weight, class_weight, purpose)
        if self.observer and targets is not None:
            self.observer(purpose, data.x, rows)
        ask = functools.partial(self._teacher_answers, inputs) if self.asks_once else None
        rows = source.shaped(rows, purpose, streamed)
        return TeacherRows(rows, ask, self.has_states, self.pair.outputs)

    def _teacher_answers(self, inputs: list[Nest]) -> np.ndarray:
        teacher, student = self.pair.teacher, self.pair.student
        if isinstance(inputs[0], Encoding) and (ids := teacher_ids(teacher, student)) is not None:
            inputs = [dataclasses.replace(x, token_ids=ids[x.token_ids]) for x in inputs]
        return np.stack(teacher.infer(teacher.text_task.rows(inputs, None, None, None, "predict")))

    def corpus_reader(self, corpus: ExampleStream) -> CorpusReader:
        if not isinstance(self.student_source, MaskedTextSource):
            raise ValueError("Only language models are distilled from `pretraining_dataset`.")
        read_tokens = self.student_source.token_reader(corpus)
        return lambda examples: TeacherRows(read_tokens(examples), None, hidden=True)
