"""Pairs whose two texts are encoded apart and then compared."""

import functools
from collections.abc import Collection

import numpy as np

from bert_blocks.batches.rows import Batch, GlobalBatch, Nest, checksum, fill, power_of_two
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

    def _longest(self, rows: np.ndarray) -> int:
        return max(super()._longest(rows), *map(len, self._passages(rows)))

    @functools.cached_property
    def _matches(self) -> dict[bytes, set[bytes]]:
        """For each first text: itself, and every text that it is paired with in any row."""
        matches: dict[bytes, set[bytes]] = {}
        for first, second in zip(map(_key, self.encodings), map(_key, self.seconds), strict=True):
            matches.setdefault(first, {first}).add(second)
        return matches

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        rows, real = fill(indices, global_batch)
        if self.targets is None:
            others, y, competes = self._candidates(rows, global_batch)
        else:
            others, y = [self.seconds[row] for row in rows], self.targets[rows]
        encodings = [self.encodings[row] for row in rows] + others
        x = self._sequence_inputs(encodings, global_batch)
        x["first"], second = np.split(np.arange(len(encodings), dtype="int32"), [len(rows)])
        if self.targets is None:
            x |= {"candidates": second, "competes": competes}
        else:
            x["second"] = second
        return Batch(x, y, None if self.weights is None else self.weights[rows], real)

    def _candidates(
        self, rows: np.ndarray, global_batch: GlobalBatch
    ) -> tuple[list[Encoding], np.ndarray, np.ndarray]:
        """The candidates, each row's partner among them, and which of them compete with it."""
        passages = {_key(passage): passage for passage in self._passages(global_batch.indices)}
        places = {key: place for place, key in enumerate(passages)}
        partners = np.array([places[_key(self.seconds[row])] for row in rows], "int32")
        per_row = 1 + self._most_negatives
        if global_batch.bucketed:  # One row with many negatives need not enlarge every batch.
            most = max(len(self.negatives[row]) for row in global_batch.indices)
            per_row = min(per_row, power_of_two(1 + most))
        size = (global_batch.size or 0) * global_batch.replica_count * per_row
        filler = [self.seconds[global_batch.indices[0]]] * (size - len(passages))
        competes = np.zeros((len(rows), len(passages) + len(filler)), "int32")
        for place, row in enumerate(rows):
            matches = self._matches[_key(self.encodings[row])]
            competes[place, : len(passages)] = [key not in matches for key in passages]
            competes[place, partners[place]] = 1
        return [*passages.values(), *filler], partners, competes

    def fingerprint(self) -> int:
        passages = (passage.token_ids for passage in self._passages(range(len(self))))
        return checksum([np.array(super().fingerprint()), *passages])


def _key(encoding: Encoding) -> bytes:
    """Two texts count as the same if they have the same tokens."""
    return encoding.token_ids.tobytes()
