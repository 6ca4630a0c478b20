"""Tokenized examples, batched by packing."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from bert_blocks.batches.grids import (
    NARROWEST_FOR_ONE_BATCH,
    WIDTH_STEP,
    Grid,
    Load,
    multiple_of,
    power_of_two,
)
from bert_blocks.batches.packing import Packed, pack
from bert_blocks.batches.rows import (
    Batch,
    GlobalBatch,
    Nest,
    Rows,
    at_least_one,
    checksum,
    fill,
    map_arrays,
    repeat_first,
    take_rows,
)
from bert_blocks.text.encoding import Encoding, pad

#: The input whose presence makes a model return `{"output": ..., "summary": ...}`.
WITH_SUMMARY = "with_summary"
#: For each sequence, the positions whose states the head reads. `None` stands for all of them.
Reads = Sequence[np.ndarray] | None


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
    #: Makes the same examples afresh, with random changes, for each pass of training.
    vary: Callable[[np.random.Generator], "TokenRows"] | None = None

    def __init__(
        self,
        encodings: list[Encoding],
        targets: Nest = None,
        weights: Nest = None,
        *,
        owners: np.ndarray | None = None,
        combine: Callable[[int, list[Nest]], Nest] | None = None,
        truth: Nest = None,
    ) -> None:
        self.given_lengths = [len(encoding) for encoding in encodings]
        self.encodings = [_without_trailing_padding(encoding) for encoding in encodings]
        self.lengths: np.ndarray = np.array([len(e) for e in self.encodings], "int64")
        self.targets = targets
        self.weights = weights
        self.owners = np.arange(len(encodings)) if owners is None else owners
        self.combine = combine or (lambda example, results: results[0])
        self.truth = truth
        #: No sequence is longer, in any pass or any later part of a stream.
        self.static_width = int(self.lengths.max(initial=1))
        self.streamed = False
        self._width_limit = 0

    def fit_static_width(self, limit: int, streamed: bool) -> None:
        """Bounds the width of static batches. A stream's later batches may need all of `limit`."""
        self.streamed, self._width_limit = streamed, limit
        rounded = multiple_of(WIDTH_STEP, self.static_width)
        self.static_width = max(self.static_width, limit if streamed else min(rounded, limit))

    def widest(self, global_batch: GlobalBatch) -> int:
        """The most tokens that a sequence may have, for shapes that must not depend on the batch.

        Calls on a few texts share their shapes, so one such batch's own texts do not decide it.
        """
        if not global_batch.is_alone:
            return self.static_width
        bucket = power_of_two(max(self.static_width, NARROWEST_FOR_ONE_BATCH))
        return min(bucket, max(self.static_width, self._width_limit))

    def sequence_lengths(self, rows: np.ndarray, global_batch: GlobalBatch) -> list[int]:
        """The room that each sequence takes, in the order in which `collate` packs them."""
        return self.lengths[rows].tolist()

    def load(self, shares: list[np.ndarray], global_batch: GlobalBatch) -> Load:
        rows = (at_least_one(share, global_batch) for share in shares)
        lengths = [self.sequence_lengths(each, global_batch) for each in rows]
        return Load(global_batch.size or 1, lengths)

    def roomy_grid(self, global_batch: GlobalBatch) -> Grid:
        size = global_batch.size or 1
        return Grid(size, self.widest(global_batch), size)

    def for_pass(self, seed: tuple[int, ...]) -> "TokenRows":
        if self.vary is None:
            return self
        # The last number keeps this stream apart from the one that shuffles the pass.
        varied = self.vary(np.random.default_rng([*seed, len(self)]))
        varied.static_width = self.static_width  # Another width would be compiled anew.
        return varied

    def misfits(self, varied: "TokenRows") -> np.ndarray:
        """The examples that need more rows, fewer rows or wider ones in `varied` than here."""
        recounted = np.flatnonzero(np.bincount(self.owners) != np.bincount(varied.owners))
        return np.union1d(recounted, varied.owners[varied.lengths > self.static_width])

    def weigh(self, example_weights: np.ndarray | None) -> None:
        """Gives rows that were made without targets their examples' weights."""
        self.weights = None if example_weights is None else example_weights[self.owners]

    def __len__(self) -> int:
        return len(self.encodings)

    def example_count(self) -> int:
        return int(self.owners[-1]) + 1 if len(self) else 0

    def by_example(self, values: Nest) -> list[np.ndarray]:
        """Splits a value for each row into an array for each example."""
        return np.split(np.asarray(values), np.flatnonzero(np.diff(self.owners)) + 1)

    def deal(self, rows: np.ndarray, global_batch: GlobalBatch) -> list[int] | None:
        """The row of the step's grid that each sequence goes in, if the step has a grid."""
        grid = global_batch.grid
        return None if grid is None else grid.deal(self.sequence_lengths(rows, global_batch))

    def pack(
        self,
        rows: np.ndarray,
        encodings: list[Encoding],
        reads: Reads,
        global_batch: GlobalBatch,
        reads_a_row: int = 1,
    ) -> Packed:
        """Packs the `encodings` of these `rows`, which leave out filler: that takes no room."""
        dealt, grid = self.deal(rows, global_batch), global_batch.grid
        return pack(encodings, reads, dealt, grid, reads_a_row, self.few_shapes)

    def _after_token_dropout(self, row: int, global_batch: GlobalBatch) -> Encoding:
        if not self.token_dropout:
            return self.encodings[row]
        chances = np.random.default_rng([*global_batch.seed, row]).random(self.lengths[row])
        chances[[0, -1]] = 1
        return self.encodings[row][chances >= self.token_dropout]

    def _inputs(self, rows: np.ndarray, global_batch: GlobalBatch) -> dict[str, np.ndarray]:
        encodings = [self._after_token_dropout(row, global_batch) for row in rows]
        summaries = np.array([[len(each) - 1] for each in encodings]) * self.summary_is_last
        room = global_batch.grid.room(1) if global_batch.grid else 1
        x, found = self.pack(rows, encodings, list(summaries), global_batch, room)
        return {**x, "read_index": np.concatenate(found, dtype="int32")}

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        rows, real = fill(indices, global_batch)
        y, weights = take_rows((self.targets, self.weights), rows)
        x = self._inputs(at_least_one(indices, global_batch), global_batch)
        x["read_index"] = repeat_first(x["read_index"], len(rows))
        return Batch(x, y, weights, real)

    def from_full_output(self, row: int, output: Nest) -> Nest:
        """Turns the model's output for one unpacked row into what `unbatch` would give."""
        return output

    def merge(self, results: dict[int, Nest]) -> dict[int, Nest]:
        merged = {}
        for example, group in itertools.groupby(range(len(self)), self.owners.tolist().__getitem__):
            rows = list(group)
            if all(row in results for row in rows):  # A step limit may have cut it short.
                merged[example] = self.combine(example, [results[row] for row in rows])
        return merged

    def fingerprint(self) -> int:
        arrays = [self.lengths, *(encoding.token_ids for encoding in self.encodings)]
        for column in (self.targets, self.weights):
            arrays += column if isinstance(column, list) else [column]
        return checksum(arrays)


class SequenceRows(TokenRows):
    """For a head that reads whole sequences, `[B, L, H]`, and has one target for each."""

    def _inputs(self, rows: np.ndarray, global_batch: GlobalBatch) -> dict[str, np.ndarray]:
        encodings = [self._after_token_dropout(row, global_batch) for row in rows]
        return self._sequence_inputs(rows, encodings, global_batch)

    def _sequence_inputs(
        self, rows: np.ndarray, encodings: list[Encoding], global_batch: GlobalBatch
    ) -> dict[str, np.ndarray]:
        x, found = self.pack(rows, encodings, None, global_batch)
        for index, encoding in zip(found, encodings, strict=True):
            if encoding.padding_mask is not None:
                index[encoding.padding_mask == 0] = -1
        index = pad(found, -1, global_batch.grid.width if global_batch.grid else None)
        return {**x, "read_index": index.astype("int32")}


class PositionRows(TokenRows):
    """For a head that reads chosen positions. A batch lists them all along one axis.

    `reads` holds each row's positions, or is `None` for all of them. `targets` and `weights`
    hold an array for each row, with an entry for each position.
    """

    def __init__(
        self, encodings: list[Encoding], reads: Reads, *args: Nest, **kwargs: Nest
    ) -> None:
        super().__init__(encodings, *args, **kwargs)
        self.reads = reads
        self.most_reads = max(map(len, reads or ()), default=1)

    @property
    def has_targets(self) -> bool:
        return self.targets is not None

    def for_pass(self, seed: tuple[int, ...]) -> TokenRows:
        rows = super().for_pass(seed)
        if isinstance(rows, PositionRows) and rows is not self:
            rows.most_reads = rows.static_width  # The one bound that holds for every pass.
        return rows

    def weigh(self, example_weights: np.ndarray | None) -> None:
        if example_weights is not None:
            counts = self.lengths if self.reads is None else map(len, self.reads)
            self.weights = list(map(np.full, counts, example_weights[self.owners]))

    def example(self, row: int, global_batch: GlobalBatch) -> tuple[Encoding, Nest, Nest, Nest]:
        """A row's tokens, positions, targets and weights."""
        columns = (self.reads, self.targets, self.weights)
        reads, targets, weights = (column and column[row] for column in columns)
        return self.encodings[row], reads, targets, weights

    def reads_a_row(self, grid: Grid, global_batch: GlobalBatch) -> int:
        """The most positions that can be read in one row of the grid."""
        if self.streamed or self.reads is None:
            return grid.width
        most = max(self.most_reads, 1)
        return grid.room(power_of_two(most) if global_batch.is_alone else most)

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        rows, grid = at_least_one(indices, global_batch), global_batch.grid
        examples = (self.example(row, global_batch) for row in rows)
        encodings, positions, targets, weights = zip(*examples, strict=True)
        reads = None if positions[0] is None else positions
        room = self.reads_a_row(grid, global_batch) if grid else 1
        x, found = self.pack(rows, list(encodings), reads, global_batch, room)
        count = sum(map(len, found[: len(indices)]))
        total = grid.rows * room if grid else max(count, 1)
        index, y, sample_weight = (
            end_to_end(each, count, total) for each in (found, targets, weights)
        )
        x["read_index"] = index.astype("int32")
        return Batch(x, y, sample_weight, np.arange(total) < count)

    def unbatch(self, outputs: Nest, indices: np.ndarray) -> list[Nest]:
        counts = [self.lengths[i] if self.reads is None else len(self.reads[i]) for i in indices]
        ends = np.cumsum(counts, dtype="int64")
        return [
            self._restore_length(row, take_rows(outputs, slice(end - count, end)))
            for row, count, end in zip(indices, counts, ends, strict=True)
        ]

    def from_full_output(self, row: int, output: Nest) -> Nest:
        wanted = slice(self.lengths[row]) if self.reads is None else self.reads[row]
        return self._restore_length(row, take_rows(output, wanted))

    def _restore_length(self, row: int, result: Nest) -> Nest:
        if self.reads is not None or self.given_lengths[row] == self.lengths[row]:
            return result
        return map_arrays(lambda array: pad([array], 0, self.given_lengths[row])[0], result)


class SourceRows(PositionRows):
    """For a decoder, whose inputs are `encodings`. Each is packed in the row of its source."""

    def __init__(self, sources: list[Encoding], *decoder_columns: Nest) -> None:
        super().__init__(*decoder_columns)
        self.sources = PositionRows(sources, None)

    def token_count(self, indices: np.ndarray) -> float:
        return super().token_count(indices) + self.sources.token_count(indices)

    def fit_static_width(self, limit: int, streamed: bool) -> None:
        super().fit_static_width(limit, streamed)
        self.sources.fit_static_width(limit, streamed)

    def widest(self, global_batch: GlobalBatch) -> int:
        return max(super().widest(global_batch), self.sources.widest(global_batch))

    def sequence_lengths(self, rows: np.ndarray, global_batch: GlobalBatch) -> list[int]:
        """A row that holds the longer of each source and its target holds either side."""
        return np.maximum(self.lengths[rows], self.sources.lengths[rows]).tolist()

    def _decoder_grid(self, grid: Grid, global_batch: GlobalBatch) -> Grid:
        return grid._replace(width=grid.room(super().widest(global_batch)))

    def reads_a_row(self, grid: Grid, global_batch: GlobalBatch) -> int:
        return super().reads_a_row(self._decoder_grid(grid, global_batch), global_batch)

    def pack(
        self,
        rows: np.ndarray,
        encodings: list[Encoding],
        reads: Reads,
        global_batch: GlobalBatch,
        reads_a_row: int = 1,
    ) -> Packed:
        sources, grid = [self.sources.encodings[row] for row in rows], global_batch.grid
        source, places = super().pack(rows, sources, None, global_batch)
        shared_rows = [int(index[0]) // source["token_ids"].shape[1] for index in places]
        grid = self._decoder_grid(grid, global_batch) if grid else None
        x, found = pack(encodings, reads, shared_rows, grid, reads_a_row)
        read = {name: x.pop(name) for name in ("read_positions",) if name in x}
        return source | read | {f"decoder_{name}": values for name, values in x.items()}, found

    def fingerprint(self) -> int:
        return checksum([np.array([super().fingerprint(), self.sources.fingerprint()])])


class WrappedRows(Rows):
    """The base of rows that add something to the batches of other `rows`."""

    ragged = True

    def __init__(self, rows: TokenRows) -> None:
        self.rows, self.lengths = rows, rows.lengths

    def __len__(self) -> int:
        return len(self.rows)

    def example_count(self) -> int:
        return self.rows.example_count()

    def load(self, shares: list[np.ndarray], global_batch: GlobalBatch) -> Load:
        return self.rows.load(shares, global_batch)

    def roomy_grid(self, global_batch: GlobalBatch) -> Grid:
        return self.rows.roomy_grid(global_batch)

    def fingerprint(self) -> int:
        return self.rows.fingerprint()


class SummaryRows(WrappedRows):
    """Pairs each example's result with the vectors that sum up its windows, `[windows, H]`."""

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        batch = self.rows.collate(indices, global_batch)
        return batch._replace(x={**batch.x, WITH_SUMMARY: batch.x["read_index"]})

    def unbatch(self, outputs: Nest, indices: np.ndarray) -> list[Nest]:
        results = self.rows.unbatch(outputs["output"], indices)
        return list(zip(results, outputs["summary"], strict=False))  # Filler rows come last.

    def merge(self, results: dict[int, Nest]) -> dict[int, Nest]:
        merged = self.rows.merge({row: result for row, (result, _) in results.items()})
        summaries = self.rows.by_example([results[row][1] for row in range(len(self))])
        return {example: (result, summaries[example]) for example, result in merged.items()}


def end_to_end(parts: Nest, count: int, total: int) -> Nest:
    """Joins the rows' entries, keeps the first `count`, and pads them with zeros to `total`."""
    return None if parts[0] is None else pad([np.concatenate(parts)[:count]], 0, total)[0]


def _without_trailing_padding(encoding: Encoding) -> Encoding:
    if encoding.padding_mask is None:
        return encoding
    real = np.flatnonzero(encoding.padding_mask)
    if not len(real):  # A sequence that is all padding would attend to the others in its row.
        return dataclasses.replace(encoding[:1], padding_mask=np.ones(1, "int32"))
    return encoding[: real[-1] + 1]
