"""Hides tokens for a masked language model to predict."""

import dataclasses

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.grids import Grid
from bert_blocks.batches.rows import GlobalBatch, Nest
from bert_blocks.batches.token_rows import PositionRows
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.tokenizer import Tokenizer

#: For each kind of masking, the relative chances that a span has 1, 2, ... words.
_SPAN_WEIGHTS = {
    "word": np.ones(1),
    "ngram": 1 / np.arange(1, 4),  # ALBERT.
    "span": 0.8 ** np.arange(10),  # SpanBERT: geometric with p = 0.2, up to ten.
}
MASKINGS = ("token", *_SPAN_WEIGHTS)


class Masker:
    """BERT's rule: choose a share of the tokens, then mask 80%, randomize 10% and keep 10%.

    Except with `masking="token"`, it chooses whole words, which are runs of equal `word_ids`.
    """

    def __init__(self, tokenizer: Tokenizer, rate: float, masking: str = "token") -> None:
        if tokenizer.mask_token_id is None:
            raise ValueError("The tokenizer has no mask token, so it cannot mask text.")
        checks.check_choice("masking", masking, MASKINGS)
        checks.check_fraction("mask_rate", rate)
        self.rate = rate
        self.masking = masking
        self.mask_token_id = tokenizer.mask_token_id
        self._is_ordinary = np.ones(tokenizer.vocabulary_size, bool)
        self._is_ordinary[tokenizer.special_token_ids] = False
        self._ordinary_ids = np.flatnonzero(self._is_ordinary)

    def count(self, candidates: int) -> int:
        return min(candidates, max(1, round(candidates * self.rate)))

    def __call__(
        self, encoding: Encoding, random: np.random.Generator
    ) -> tuple[Encoding, np.ndarray]:
        """Returns the altered tokens and the sorted positions to predict."""
        eligible = self._is_ordinary.take(encoding.token_ids, mode="clip")
        if encoding.padding_mask is not None:
            eligible &= encoding.padding_mask > 0
        candidates = np.flatnonzero(eligible)
        count = self.count(len(candidates))
        if self.masking == "token" or encoding.word_ids is None:
            positions = np.sort(random.permutation(candidates)[:count])
        else:
            positions = self._choose_spans(encoding.word_ids, eligible, count, random)
        draws = random.random(len(positions))
        if self.masking == "span":  # SpanBERT treats all of a span alike.
            draws = draws[np.cumsum(np.diff(positions, prepend=-2) > 1) - 1]
        token_ids = encoding.token_ids.copy()
        token_ids[positions[draws < 0.8]] = self.mask_token_id
        randomized = positions[draws >= 0.9]
        token_ids[randomized] = random.choice(self._ordinary_ids, len(randomized))
        return dataclasses.replace(encoding, token_ids=token_ids), positions

    def _choose_spans(
        self, word_ids: np.ndarray, eligible: np.ndarray, budget: int, random: np.random.Generator
    ) -> np.ndarray:
        """Draws each span's length before its place, or long spans would rarely find room."""
        starts = np.flatnonzero(np.diff(word_ids, prepend=word_ids[0] - 1))
        free = np.logical_and.reduceat(eligible, starts).tolist()
        edges = [*starts.tolist(), len(word_ids)]
        weights = _SPAN_WEIGHTS[self.masking]
        drawn = np.searchsorted(weights.cumsum(), random.random(budget + 1) * weights.sum()) + 1
        lengths = drawn.tolist()
        positions: list[int] = []
        gap = int(len(weights) > 1)  # Two spans that touched would be one longer span.
        for first in random.permutation(np.flatnonzero(free)).tolist():
            stop = min(first + lengths[-1], len(free))
            while edges[stop] - edges[first] > budget:
                stop -= 1
            if stop > first and all(free[first:stop]):
                positions += range(edges[first], edges[stop])
                for word in range(max(first - gap, 0), min(stop + gap, len(free))):
                    free[word] = False
                lengths.pop()
                if not (budget := budget - edges[stop] + edges[first]):
                    break
        return np.sort(np.array(positions, "int64"))


class MaskedRows(PositionRows):
    """Rows that are masked anew in every epoch. `weights` holds one number for each row."""

    def __init__(self, encodings: list[Encoding], masker: Masker, weights: Nest = None) -> None:
        super().__init__(encodings, None, None, weights)
        self._masker = masker

    @property
    def has_targets(self) -> bool:
        return True

    def example(self, row: int, global_batch: GlobalBatch) -> tuple[Encoding, Nest, Nest, Nest]:
        original = self.encodings[row]
        random = np.random.default_rng([*global_batch.seed, global_batch.offset + row])
        masked, positions = self._masker(original, random)
        weights = None if self.weights is None else np.full(len(positions), self.weights[row])
        return masked, positions, original.token_ids[positions], weights

    def reads_a_row(self, grid: Grid, global_batch: GlobalBatch) -> int:
        """Rounding can add one masked token for each further sequence in the row."""
        return min(self._masker.count(grid.width) + grid.sequences_a_row - 1, grid.width)
