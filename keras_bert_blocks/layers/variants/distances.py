"""Weights for how far a key is from its query, which all the layers of a stack share."""

import dataclasses
from typing import Any

import numpy as np
from keras import ops

from keras_bert_blocks.layers.common import Block, Shape, Tensor, pick, width_of
from keras_bert_blocks.layers.masks import Visibility
from keras_bert_blocks.layers.scoring import (
    Scorer,
    dot_products,
    masked_softmax,
    mix_values,
    split_heads,
)


class DistanceBias(Block):
    """A score for each head and each bucket of distances (MPNet, after T5).

    Half of the buckets are for keys that come later. In each half, the first half hold one distance
    each, and the rest grow geometrically until `max_distance`.
    """

    def __init__(self, num_heads: int, buckets: int, max_distance: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_heads, self.buckets, self.max_distance = num_heads, buckets, max_distance

    def build(self, inputs_shape: Shape) -> None:
        shape = (self.buckets, self.num_heads)
        self.embeddings = self.add_weight(shape, self._initializer(), name="embeddings")

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """Gives `[N, L, L]`."""
        columns, limit = ops.arange(ops.shape(inputs)[1], dtype="int32"), self.max_distance
        key_minus_query = ops.expand_dims(columns, 0) - ops.expand_dims(columns, 1)
        by_distance = ops.take(ops.transpose(self.embeddings), self._buckets(), axis=1)
        return ops.take(by_distance, _clip(key_minus_query, limit) + limit, axis=1)

    def _buckets(self) -> np.ndarray:
        """The bucket of each distance from `-max_distance` to `max_distance`."""
        key_minus_query = np.arange(-self.max_distance, self.max_distance + 1)
        half, exact, distance = self.buckets // 2, self.buckets // 4, np.abs(key_minus_query)
        growth = _log(np.maximum(distance, exact) / exact) / _log(self.max_distance / exact)
        wide = np.minimum(exact + (growth * (half - exact)).astype(int), half - 1)
        within_half = np.where(distance < exact, distance, wide)
        return (within_half + half * (key_minus_query > 0)).astype("int32")


class DistanceVectors(Block):
    """A normalized vector for each bucket of distances (DeBERTa).

    A distance d is the query's column minus the key's, and d = 0 has the table's middle row. Up to
    `|d| = buckets // 4`, d has its own row, d rows from the middle. Beyond that, the rows go on
    outwards with the logarithm of |d|, and reach the table's ends at about `max_distance`.
    """

    def __init__(
        self,
        buckets: int,
        max_distance: int,
        dropout: float,
        epsilon: float,
        use_bias: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.buckets, self.max_distance = buckets, max_distance
        self.dropout, self.epsilon, self.use_bias = dropout, epsilon, use_bias

    def build(self, inputs_shape: Shape) -> None:
        width = width_of(inputs_shape)
        shape = (self.buckets, width)
        self.embeddings = self.add_weight(shape, self._initializer(), name="embeddings")
        self.norm = self._norm("norm", width, self.epsilon, self.use_bias)
        self.output_dropout = self._dropout("dropout", self.dropout)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """Gives `[2 L + 1, H]`, for a query from L before its key to L after it."""
        length, limit = ops.shape(inputs)[1], self.max_distance
        query_minus_key = ops.arange(2 * length + 1, dtype="int32") - length
        rows = ops.take(self._buckets(), _clip(query_minus_key, limit) + limit)
        # The reshape makes TensorFlow's gradient dense, as for the token table.
        table = ops.reshape(self.embeddings, self.embeddings.shape)
        return self.output_dropout(self.norm(ops.take(table, rows, axis=0)), training=training)

    def _buckets(self) -> np.ndarray:
        """The bucket of each distance from `-max_distance` to `max_distance`."""
        query_minus_key = np.arange(-self.max_distance, self.max_distance + 1)
        half, exact, distance = self.buckets // 2, self.buckets // 4, np.abs(query_minus_key)
        # `growth` goes from 0 at the distance `exact` to 1 at `max_distance - 1`, and spreads those
        # distances over the next `exact - 1` rows. `wide` is the signed offset from the middle row.
        growth = _log(np.maximum(distance, exact) / exact) / _log((self.max_distance - 1) / exact)
        wide = np.sign(query_minus_key) * (exact + np.ceil(growth * (exact - 1)))
        rows = np.where(distance <= exact, query_minus_key, wide) + half
        return np.clip(rows, 0, self.buckets - 1).astype("int32")


@dataclasses.dataclass
class RelativeScorer(Scorer):
    """Adds to each score a term for the distance from the query to the key.

    Attributes:
        distances: The scores `[N, L, L]` of a `DistanceBias`, or the vectors `[2 L + 1, H]` of
            `DistanceVectors`.
    """

    distances: Tensor

    picks_queries = False

    def project(self, inputs: Tensor, output_positions: Tensor | None) -> list[Tensor]:
        """The queries, keys and values of every token, each `[B, L, N * D]`."""
        return self._project_whole(inputs)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility
    ) -> tuple[Tensor, Tensor]:
        positions = visibility.output_positions
        picked, key, value = (
            split_heads(x, self.num_heads) for x in (pick(query, positions), key, value)
        )
        scores = dot_products(picked, key)
        if len(self.distances.shape) == 3:
            scores += self._bias(positions)
        else:  # The sum has three terms, so DeBERTa divides it by √3.
            query = split_heads(query, self.num_heads)
            scores = (scores + self._disentangled(query, key, positions)) * 3**-0.5
        weights = masked_softmax(scores, visibility.mask())
        return mix_values(self.dropout(weights), value), weights

    def _bias(self, positions: Tensor | None) -> Tensor:
        """MPNet's term, for the queries at `positions`."""
        if positions is None:
            return self.distances
        picked = ops.take(self.distances, ops.cast(positions, "int32"), axis=1)
        return ops.transpose(picked, (1, 0, 2, 3))

    def _disentangled(self, query: Tensor, key: Tensor, positions: Tensor | None) -> Tensor:
        """DeBERTa's two terms: `score[i, j] = (query[i] · as_key[r] + key[j] · as_query[r]) / √D`.

        Here `r = L + i - j` is the row of `distances` for query i and key j. `_by_token` reads row
        `L + j - i`, so the first term flips the rows, and the second swaps i and j.
        """
        projected = self._project_whole(ops.expand_dims(self.distances, 0))
        as_query, as_key, _ = (split_heads(x, self.num_heads) for x in projected)
        scores = _by_token(dot_products(query, ops.flip(as_key, axis=2)))
        scores += ops.transpose(_by_token(dot_products(key, as_query)), (0, 1, 3, 2))
        if positions is None:
            return scores
        return ops.transpose(pick(ops.transpose(scores, (0, 2, 1, 3)), positions), (0, 2, 1, 3))


def _by_token(scores: Tensor) -> Tensor:
    """Turns each token's scores for the distances -L to L into its scores for the L tokens.

    `[B, N, L, 2 L + 1]` becomes `[B, N, L, L]`, with `result[i, j] = scores[i, L + j - i]`. Reading
    the same numbers in rows that are one shorter moves each row one place further than the last,
    which is far cheaper than a lookup.
    """
    batch, heads, length, _ = ops.shape(scores)
    flat = ops.reshape(scores, (batch, heads, -1))[:, :, length:]
    rows = ops.reshape(flat, (batch, heads, length, 2 * length))
    return ops.reshape(rows[:, :, :, :length], (batch, heads, length, length))


def _clip(x: Tensor, limit: int) -> Tensor:
    return ops.minimum(ops.maximum(x, -limit), limit)


def _log(x: float | np.ndarray) -> np.ndarray:
    """The logarithm in float32, whose rounding set the buckets' edges in the published models."""
    return np.log(np.float32(x))
