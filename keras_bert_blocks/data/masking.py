"""Hides tokens for a masked language model to predict."""

import dataclasses
from typing import Any

import numpy as np

from keras_bert_blocks.data.rows import Draw
from keras_bert_blocks.data.token_rows import PositionRows
from keras_bert_blocks.text.encoding import Encoding
from keras_bert_blocks.text.tokenizer import Tokenizer


class Masker:
    """BERT's rule: choose a share of the tokens, and hide 80%, garble 10% and leave 10% of them."""

    def __init__(self, tokenizer: Tokenizer, rate: float) -> None:
        if tokenizer.mask_token_id is None:
            raise ValueError("The tokenizer has no mask token, so it cannot mask text.")
        self.rate = rate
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
        positions = np.sort(random.permutation(candidates)[: self.count(len(candidates))])
        fate = random.random(len(positions))
        token_ids = encoding.token_ids.copy()
        token_ids[positions[fate < 0.8]] = self.mask_token_id
        garbled = positions[fate >= 0.9]
        token_ids[garbled] = random.choice(self._ordinary_ids, len(garbled))
        return dataclasses.replace(encoding, token_ids=token_ids), positions


class MaskedRows(PositionRows):
    """Rows that are masked anew in every epoch. `weights` holds one number for each row."""

    def __init__(self, encodings: list[Encoding], masker: Masker, weights: Any = None) -> None:
        super().__init__(encodings, None, None, weights)
        self._masker = masker

    def _example(self, row: int, draw: Draw) -> tuple[Encoding, Any, Any, Any]:
        original = self.encodings[row]
        masked, positions = self._masker(
            original, np.random.default_rng([*draw.seed, draw.offset + row])
        )
        weights = None if self.weights is None else np.full(len(positions), self.weights[row])
        return masked, positions, original.token_ids[positions], weights

    def _static_reads(self) -> int:
        return self._masker.count(self.static_width)
