"""A TFLite file's graph, as the model that a task asks to run its rows."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.pair_rows import PairRows
from bert_blocks.batches.rows import take_rows
from bert_blocks.batches.token_rows import SequenceRows, SourceRows, TokenRows
from bert_blocks.runtime.bundle import Settings
from bert_blocks.runtime.interpreter import Arrays, Runtime
from bert_blocks.tasks.shared import familiarity
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.tasks.shared.rejection import USUAL_THRESHOLD
from bert_blocks.tasks.shared.task import Task
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.tokenizer import Tokenizer

T = TypeVar("T")
_TOKENS_PER_CALL = 256  # More is no faster, and a masked language model's outputs are large.


@dataclasses.dataclass(frozen=True)
class Limits:
    """The inputs that a network takes, where its architecture is not known.

    The fields are those of `BertConfig`. `block` is `None`, for a kind of layer that is not known.
    """

    vocabulary_size: int
    num_segments: int
    max_sequence_length: int
    decoder_start_token_id: int
    block: None = None


class Network:
    """Runs a task's rows in LiteRT, as a `TaskModel` runs them in Keras."""

    def __init__(
        self, task: type[Task], runtime: Runtime, settings: Settings, tokenizer: Tokenizer | None
    ) -> None:
        self.runtime = runtime
        self.tokenizer = tokenizer
        self.labels = settings.labels
        self.max_length = settings.max_length
        self.options = task.check_options(settings.options)
        self.fit_record = FitRecord(synonyms=settings.synonyms, intent_slots=settings.intent_slots)
        self.threshold, self.rejects_by_class = settings.threshold, settings.rejects_by_class
        if self.threshold is None and task.has_classes:  # Formats 1 and 2 do not record one.
            self.threshold = USUAL_THRESHOLD
        self.config = Limits(
            settings.vocabulary_size,
            settings.num_segments,
            settings.longest_input,
            settings.decoder_start_token_id,
        )
        self.text_task = task(self)

    def infer(self, rows: TokenRows, batch_size: int | None = None) -> list[Any]:
        if isinstance(rows, PairRows):
            first, second = (
                np.array(self.infer(SequenceRows(side), batch_size))
                for side in (rows.encodings, rows.seconds)
            )
            lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
            return list(((first * second).sum(axis=1) / np.maximum(lengths, 1e-24))[:, None])
        if isinstance(rows, SourceRows):
            _refuse_positions(rows.sources.encodings)
            results = {}
            pairs = zip(rows.sources.encodings, rows.encodings, strict=True)
            for row, (source, target) in enumerate(pairs):
                logits = self.runtime.run([source], [target])["logits"][0]
                results[row] = rows.from_full_output(row, logits)
            return list(rows.merge(results).values())
        return [result for result, _ in self.infer_familiar(rows, batch_size)]

    def infer_familiar(self, rows: TokenRows, batch_size: int | None) -> list[tuple[Any, Any]]:
        shares = np.full(len(rows), np.nan)

        def finish(row: int, outputs: Arrays) -> Any:
            shares[row] = np.squeeze(outputs.pop(familiarity.OUTPUT, np.nan))
            return rows.from_full_output(row, self.text_task.from_served(outputs))

        results = list(rows.merge(self.run(rows.encodings, batch_size, finish)).values())
        if np.isnan(shares).all():
            return [(result, None) for result in results]
        means = [float(of_windows.mean()) for of_windows in rows.by_example(shares)]
        return list(zip(results, means, strict=True))

    def infer_vectors(self, rows: TokenRows) -> None:
        return None

    def run(
        self, encodings: list[Encoding], batch_size: int | None, finish: Callable[[int, Arrays], T]
    ) -> dict[int, T]:
        """What `finish` makes of each row's number and outputs, which need not all be kept."""
        _refuse_positions(encodings)
        results = {}

        def compute(batch: list[int]) -> None:
            outputs = self.runtime.run([encodings[row] for row in batch])
            for place, row in enumerate(batch):
                results[row] = finish(row, take_rows(outputs, place))

        self.runtime.map(compute, self._batches(list(map(len, encodings)), batch_size))
        return results

    def _batches(self, lengths: list[int], batch_size: int | None) -> list[list[int]]:
        """Puts rows of one length together, so that no padding is computed."""
        if batch_size is not None:
            checks.check_integer("batch_size", batch_size)
        if self.runtime.sequence_length or not self.runtime.takes_batches:
            batch_size = 1
        batches = []
        by_length = sorted(range(len(lengths)), key=lengths.__getitem__)
        for length, group in itertools.groupby(by_length, lengths.__getitem__):
            size, members = batch_size or max(_TOKENS_PER_CALL // length, 1), list(group)
            batches += [members[start : start + size] for start in range(0, len(members), size)]
        return batches


def _refuse_positions(encodings: list[Encoding]) -> None:
    if encodings and encodings[0].position_ids is not None:
        raise ValueError("A TFLite file takes no `position_ids`. Use the Keras model.")
