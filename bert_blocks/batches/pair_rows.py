"""Pairs whose two texts are encoded apart and then compared."""

import functools
from collections.abc import Collection

import numpy as np

from bert_blocks.batches.grids import Grid, Load, power_of_two
from bert_blocks.batches.rows import (
    Batch,
    GlobalBatch,
    Nest,
    at_least_one,
    checksum,
    fill,
    repeat_first,
)
from bert_blocks.batches.token_rows import SequenceRows
from bert_blocks.text.encoding import Encoding


class PairRows(SequenceRows):
    """A batch holds both sides' sequences, and indices that say which are which.

    With `targets`, `first` is compared with `second`. Without, it is compared with `candidates`:
    the distinct second texts and negatives of the whole global batch, which every replica encodes
    for itself. That repeats some work, but the loss is then the same on any number of replicas.
    `competes` `[B, candidates]` is 0 for those that a first text is not to be pushed away from.
    """

    INPUTS = ("first", "second", "candidates", "competes")

    def __init__(
        self,
        firsts: list[Encoding],
        seconds: list[Encoding],
        targets: Nest,
        weights: Nest,
        negatives: list[list[Encoding]] | None = None,
    ) -> None:
        truth = [None] * len(firsts) if targets is None else targets
        super().__init__(firsts, targets, weights, truth=truth)
        self.seconds = seconds
        self.negatives = negatives or [[] for _ in firsts]
        self._most_negatives = max(map(len, self.negatives), default=0)
        self.static_width = max([self.static_width, *map(len, self._passages(range(len(self))))])

    def _passages(self, rows: Collection[int]) -> list[Encoding]:
        negatives = [negative for row in rows for negative in self.negatives[row]]
        return [self.seconds[row] for row in rows] + negatives

    def _others(self, rows: np.ndarray, global_batch: GlobalBatch) -> list[Encoding]:
        """The texts that those of `rows` are compared with."""
        if self.targets is not None:
            return [self.seconds[row] for row in rows]
        return list({_key(each): each for each in self._passages(global_batch.indices)}.values())

    def _sequence_count(self, global_batch: GlobalBatch, negatives: int) -> int:
        """The sequences of one replica's static batch, if each row has that many negatives."""
        size = global_batch.size or 1
        if self.targets is not None:
            return 2 * size
        return size + size * global_batch.replica_count * (1 + negatives)

    def sequence_lengths(self, rows: np.ndarray, global_batch: GlobalBatch) -> list[int]:
        return [*self.lengths[rows].tolist(), *map(len, self._others(rows, global_batch))]

    def load(self, shares: list[np.ndarray], global_batch: GlobalBatch) -> Load:
        """One row with many negatives does not enlarge the batches that it is not in."""
        most = max(len(self.negatives[row]) for row in global_batch.indices)
        negatives = min(power_of_two(1 + most) - 1, self._most_negatives)
        sequences = self._sequence_count(global_batch, negatives)
        return super().load(shares, global_batch)._replace(sequences=sequences)

    def roomy_grid(self, global_batch: GlobalBatch) -> Grid:
        sequences = self._sequence_count(global_batch, self._most_negatives)
        return Grid(sequences, self.widest(global_batch), sequences)

    @functools.cached_property
    def _matches(self) -> dict[bytes, set[bytes]]:
        """For each first text: itself, and every text that it is paired with in any row."""
        matches: dict[bytes, set[bytes]] = {}
        for first, second in zip(map(_key, self.encodings), map(_key, self.seconds), strict=True):
            matches.setdefault(first, {first}).add(second)
        return matches

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        rows, real = fill(indices, global_batch)
        own, grid = at_least_one(indices, global_batch), global_batch.grid
        others = self._others(own, global_batch)
        encodings = [self.encodings[row] for row in own] + others
        x = self._sequence_inputs(own, encodings, global_batch)
        x["read_index"] = repeat_first(x["read_index"], grid.sequences if grid else 0)
        first, second = np.split(np.arange(len(encodings), dtype="int32"), [len(own)])
        x["first"] = repeat_first(first, len(rows))
        if self.targets is None:
            x["candidates"] = repeat_first(second, grid.sequences - len(rows) if grid else 0)
            y, x["competes"] = self._contest(rows, others, len(x["candidates"]))
        else:
            y, x["second"] = self.targets[rows], repeat_first(second, len(rows))
        return Batch(x, y, None if self.weights is None else self.weights[rows], real)

    def _contest(
        self, rows: np.ndarray, candidates: list[Encoding], room: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's partner among the candidates, and which of them compete with it."""
        places = {_key(candidate): place for place, candidate in enumerate(candidates)}
        partners = np.array([places[_key(self.seconds[row])] for row in rows], "int32")
        competes = np.zeros((len(rows), room), "int32")
        for place, row in enumerate(rows):
            matches = self._matches[_key(self.encodings[row])]
            competes[place, : len(places)] = [key not in matches for key in places]
            competes[place, partners[place]] = 1
        return partners, competes

    def fingerprint(self) -> int:
        passages = (passage.token_ids for passage in self._passages(range(len(self))))
        return checksum([np.array(super().fingerprint()), *passages])


def _key(encoding: Encoding) -> bytes:
    """Two texts count as the same if they have the same tokens."""
    return encoding.token_ids.tobytes()
