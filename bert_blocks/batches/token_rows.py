"""Tokenized examples, batched by packing."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from bert_blocks.batches.packing import pack
from bert_blocks.batches.rows import (
    Batch,
    GlobalBatch,
    Rows,
    checksum,
    fill,
    map_arrays,
    power_of_two,
    take_rows,
)
from bert_blocks.text.encoding import Encoding, pad

_WIDTH_STEP = 8  # Accelerators like multiples of 8.
_NARROWEST_BUCKET = 16


class TokenRows(Rows):
    """Sequences, each with one target and one result, for a head that reads a summary token.

    Args:
        encodings: One for each row.
        targets: One for each row, or `None`.
        weights: One for each row, or `None`.
        owners: For each row, the number of the example that it is a window of.
        combine: Given an example's number and its rows' results, returns its result.
        truth: Each example's target as the task's metrics want it.
    """

    ragged = True
    #: Whether the summary token is a sequence's last rather than its first.
    summary_is_last = False
    #: Whether to pad a little more, so that shuffled batches come in few shapes.
    few_shapes = False
    #: The share of the inner tokens to leave out, afresh in each pass. Not for per-token targets.
    token_dropout = 0.0

    def __init__(
        self,
        encodings: list[Encoding],
        targets: Any = None,
        weights: Any = None,
        *,
        owners: np.ndarray | None = None,
        combine: Callable[[int, list[Any]], Any] | None = None,
        truth: Any = None,
    ) -> None:
        self.given_lengths = [len(encoding) for encoding in encodings]
        self.encodings = [_without_trailing_padding(encoding) for encoding in encodings]
        self.lengths: np.ndarray = np.array([len(e) for e in self.encodings], "int64")
        self.targets = targets
        self.weights = weights
        self.owners = np.arange(len(encodings)) if owners is None else owners
        self.combine = combine or (lambda example, results: results[0])
        self.truth = truth
        self.static_width = int(self.lengths.max(initial=1))
        self.streamed = False
        self._widest_bucket = 0

    def fit_static_width(self, limit: int, streamed: bool) -> None:
        """Sets the width of static batches. A stream's later batches may need all of `limit`."""
        self.streamed, self._widest_bucket = streamed, limit
        if streamed and self.encodings and self.encodings[0].padding_mask is not None:
            self.static_width = max(self.given_lengths)  # The user has chosen a padded length.
        else:
            rounded = -(-self.static_width // _WIDTH_STEP) * _WIDTH_STEP
            self.static_width = max(self.static_width, limit if streamed else min(rounded, limit))

    def padded_width(self, global_batch: GlobalBatch) -> int | None:
        """The width of every row in a static batch, or `None` if sequences are packed."""
        if not (global_batch.size and global_batch.bucketed):
            return global_batch.size and self.static_width
        bucket = power_of_two(max(self._longest(global_batch.indices), _NARROWEST_BUCKET))
        return min(bucket, max(self.static_width, self._widest_bucket))

    def _longest(self, rows: np.ndarray) -> int:
        return int(self.lengths[rows].max())

    def weigh(self, example_weights: np.ndarray | None) -> None:
        """Gives rows that were made without targets their examples' weights."""
        self.weights = None if example_weights is None else example_weights[self.owners]

    def __len__(self) -> int:
        return len(self.encodings)

    def example_count(self) -> int:
        return int(self.owners[-1]) + 1 if len(self) else 0

    def by_example(self, values: Any) -> list[np.ndarray]:
        """Splits a value for each row into an array for each example."""
        return np.split(np.asarray(values), np.flatnonzero(np.diff(self.owners)) + 1)

    def _pack(
        self, encodings: list[Encoding], reads: Any, global_batch: GlobalBatch
    ) -> tuple[Any, Any]:
        return pack(encodings, reads, self.padded_width(global_batch), few_shapes=self.few_shapes)

    def _thinned(self, row: int, global_batch: GlobalBatch) -> Encoding:
        if not self.token_dropout:
            return self.encodings[row]
        chances = np.random.default_rng([*global_batch.seed, row]).random(self.lengths[row])
        chances[[0, -1]] = 1
        return self.encodings[row][chances >= self.token_dropout]

    def _inputs(self, rows: np.ndarray, global_batch: GlobalBatch) -> dict[str, np.ndarray]:
        encodings = [self._thinned(row, global_batch) for row in rows]
        summaries = np.array([[len(each) - 1] for each in encodings]) * self.summary_is_last
        x, found = self._pack(encodings, list(summaries), global_batch)
        return {**x, "read_index": np.concatenate(found, dtype="int32")}

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        rows, real = fill(indices, global_batch)
        y, weights = take_rows((self.targets, self.weights), rows)
        return Batch(self._inputs(rows, global_batch), y, weights, real)

    def from_full_output(self, row: int, output: Any) -> Any:
        """Turns the model's output for one unpacked row into what `unbatch` would give."""
        return output

    def merge(self, results: dict[int, Any]) -> dict[int, Any]:
        merged = {}
        for example, group in itertools.groupby(range(len(self)), self.owners.tolist().__getitem__):
            rows = list(group)
            if all(row in results for row in rows):  # A step limit may have cut it short.
                merged[example] = self.combine(example, [results[row] for row in rows])
        return merged

    def fingerprint(self) -> int:
        extras = [
            part if isinstance(part, list) else [part] for part in (self.targets, self.weights)
        ]
        ids = [encoding.token_ids for encoding in self.encodings]
        return checksum([self.lengths, *ids, *itertools.chain(*extras)])


class SequenceRows(TokenRows):
    """For a head that reads whole sequences, `[B, L, H]`, and has one target for each."""

    def _inputs(self, rows: np.ndarray, global_batch: GlobalBatch) -> dict[str, np.ndarray]:
        return self._sequence_inputs(
            [self._thinned(row, global_batch) for row in rows], global_batch
        )

    def _sequence_inputs(
        self, encodings: list[Encoding], global_batch: GlobalBatch
    ) -> dict[str, np.ndarray]:
        x, found = self._pack(encodings, None, global_batch)
        for index, encoding in zip(found, encodings, strict=True):
            if encoding.padding_mask is not None:
                index[encoding.padding_mask == 0] = -1
        index = pad(found, -1, self.padded_width(global_batch))
        return {**x, "read_index": index.astype("int32")}


class PositionRows(TokenRows):
    """For a head that reads chosen positions. A batch lists them all along one axis.

    `reads` holds each row's positions, or is `None` for all of them. `targets` and `weights`
    hold an array for each row, with an entry for each position.
    """

    def __init__(
        self, encodings: list[Encoding], reads: list[np.ndarray] | None, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(encodings, *args, **kwargs)
        self.reads = reads
        self.most_reads = max(map(len, reads or ()), default=1)

    @property
    def has_targets(self) -> bool:
        return self.targets is not None

    def weigh(self, example_weights: np.ndarray | None) -> None:
        if example_weights is not None:
            counts = self.lengths if self.reads is None else map(len, self.reads)
            self.weights = list(map(np.full, counts, example_weights[self.owners]))

    def example(self, row: int, global_batch: GlobalBatch) -> tuple[Encoding, Any, Any, Any]:
        """A row's tokens, positions, targets and weights."""
        columns = (self.reads, self.targets, self.weights)
        reads, targets, weights = (column and column[row] for column in columns)
        return self.encodings[row], reads, targets, weights

    def static_reads(self, global_batch: GlobalBatch) -> int:
        """The reads that every row of a static batch has room for."""
        width = self.padded_width(global_batch) or self.static_width
        if self.streamed or self.reads is None:
            return width
        if global_batch.bucketed and global_batch.is_alone:
            return power_of_two(self.most_reads)
        return min(self.most_reads, width) if global_batch.bucketed else self.most_reads

    def _pack_rows(
        self, rows: np.ndarray, encodings: list[Encoding], reads: Any, global_batch: GlobalBatch
    ) -> Any:
        return self._pack(encodings, reads, global_batch)

    def pack_reads(
        self,
        rows: np.ndarray,
        encodings: list[Encoding],
        reads: Any,
        global_batch: GlobalBatch,
        most: int,
    ) -> tuple[Any, Any]:
        """As `pack`. In a static batch, every row has room for `most` reads."""
        x, found = self._pack_rows(rows, encodings, reads, global_batch)
        if global_batch.size and reads is not None:
            x["read_positions"] = pad(list(x["read_positions"]), 0, most)
            found = [row * most + np.arange(len(index)) for row, index in enumerate(found)]
        return x, found

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        rows, _ = fill(indices, global_batch)
        encodings, reads, targets, weights = zip(
            *(self.example(r, global_batch) for r in rows), strict=True
        )
        most = max(self.static_reads(global_batch), 1)
        x, found = self.pack_reads(
            rows, list(encodings), None if reads[0] is None else reads, global_batch, most
        )
        count = sum(map(len, found[: len(indices)]))
        total = global_batch.size * most if global_batch.size else max(count, 1)
        index, y, sample_weight = (listed(each, count, total) for each in (found, targets, weights))
        x["read_index"] = index.astype("int32")
        return Batch(x, y, sample_weight, np.arange(total) < count)

    def unbatch(self, outputs: Any, indices: np.ndarray) -> list[Any]:
        counts = (
            self.lengths[indices] if self.reads is None else [len(self.reads[i]) for i in indices]
        )
        ends = np.cumsum(counts, dtype="int64")
        return [
            self._restore_length(row, take_rows(outputs, slice(end - count, end)))
            for row, count, end in zip(indices, counts, ends, strict=True)
        ]

    def from_full_output(self, row: int, output: Any) -> Any:
        wanted = slice(self.lengths[row]) if self.reads is None else self.reads[row]
        return self._restore_length(row, take_rows(output, wanted))

    def _restore_length(self, row: int, result: Any) -> Any:
        if self.reads is not None or self.given_lengths[row] == self.lengths[row]:
            return result
        return map_arrays(lambda array: pad([array], 0, self.given_lengths[row])[0], result)


def listed(parts: Any, count: int, total: int) -> Any:
    """The first `count` entries of all the rows, end to end and filled out to `total`."""
    return None if parts[0] is None else pad([np.concatenate(parts)[:count]], 0, total)[0]


def _without_trailing_padding(encoding: Encoding) -> Encoding:
    if encoding.padding_mask is None:
        return encoding
    real = np.flatnonzero(encoding.padding_mask)
    if not len(real):  # With nothing to attend to, it would attend to its neighbours in the row.
        return dataclasses.replace(encoding[:1], padding_mask=np.ones(1, "int32"))
    return encoding[: real[-1] + 1]
