"""Weights for how far a key is from its query, which all the layers of a stack share."""

from typing import Any

import numpy as np
from keras import ops

from keras_bert_blocks.layers.common import (
    Block,
    Shape,
    Tensor,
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
        at, limit = ops.arange(ops.shape(inputs)[1], dtype="int32"), self.max_distance
        later = ops.expand_dims(at, 0) - ops.expand_dims(at, 1)
        by_distance = ops.take(ops.transpose(self.embeddings), self._buckets(), axis=1)
        return ops.take(by_distance, _within(later, limit) + limit, axis=1)

    def _buckets(self) -> np.ndarray:
        later = np.arange(-self.max_distance, self.max_distance + 1)
        half, exact, distance = self.buckets // 2, self.buckets // 4, np.abs(later)
        growth = _log(np.maximum(distance, exact) / exact) / _log(self.max_distance / exact)
        wide = np.minimum(exact + (growth * (half - exact)).astype(int), half - 1)
        return (np.where(distance < exact, distance, wide) + half * (later > 0)).astype("int32")


class DistanceVectors(Block):
    """A normalized vector for each bucket of distances (DeBERTa).

    Half of the buckets are for keys that come later. In each half, the first half hold one distance
    each, and the rest grow geometrically until `max_distance`.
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
        width: Any = inputs_shape[-1]
        shape = (self.buckets, width)
        self.embeddings = self.add_weight(shape, self._initializer(), name="embeddings")
        self.norm = self._norm("norm", width, self.epsilon, self.use_bias)
        self.output_dropout = self._dropout("dropout", self.dropout)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """Gives `[2 L + 1, H]`, for a query from L before its key to L after it."""
        length, limit = ops.shape(inputs)[1], self.max_distance
        after = ops.arange(2 * length + 1, dtype="int32") - length
        rows = ops.take(self._buckets(), _within(after, limit) + limit)
        # The reshape makes TensorFlow's gradient dense, as for the token table.
        table = ops.reshape(self.embeddings, self.embeddings.shape)
        return self.output_dropout(self.norm(ops.take(table, rows, axis=0)), training=training)

    def _buckets(self) -> np.ndarray:
        after = np.arange(-self.max_distance, self.max_distance + 1)
        half, exact, distance = self.buckets // 2, self.buckets // 4, np.abs(after)
        growth = _log(np.maximum(distance, exact) / exact) / _log((self.max_distance - 1) / exact)
        wide = np.sign(after) * (exact + np.ceil(growth * (exact - 1)))
        rows = np.where(distance <= exact, after, wide) + half
        return np.clip(rows, 0, self.buckets - 1).astype("int32")


def by_key(scores: Tensor) -> Tensor:
    """Turns each token's scores for the distances -L to L into its scores for the L tokens.

    `[B, N, L, 2 L + 1]` becomes `[B, N, L, L]`. Reading the same numbers in rows that are one
    shorter moves each row one place further than the last, which is far cheaper than a lookup.
    """
    batch, heads, length, _ = ops.shape(scores)
    flat = ops.reshape(scores, (batch, heads, -1))[:, :, length:]
    rows = ops.reshape(flat, (batch, heads, length, 2 * length))
    return ops.reshape(rows[:, :, :, :length], (batch, heads, length, length))


def pick_bias(bias: Tensor, positions: Tensor | None) -> Tensor:
    """The part of a `DistanceBias`'s output for the queries at `positions`."""
    if positions is None:
        return bias
    return ops.transpose(ops.take(bias, ops.cast(positions, "int32"), axis=1), (1, 0, 2, 3))


def _within(x: Tensor, limit: int) -> Tensor:
    return ops.minimum(ops.maximum(x, -limit), limit)


def _log(x: Any) -> Any:
    """In float32, which settled the buckets' edges when the models were trained."""
    return np.log(np.float32(x))
