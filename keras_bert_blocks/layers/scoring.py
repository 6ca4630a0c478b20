"""The arithmetic that every kind of attention shares, and the plain scorer of self-attention."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import keras
from keras import ops

from keras_bert_blocks.layers.common import Tensor, as_rows, pick, shaped_like
from keras_bert_blocks.layers.masks import Visibility

#: A dropout layer that has been told whether it is training.
Dropout = Callable[[Tensor], Tensor]

#: Added to the score of a hidden key. It is finite, so that a query with nothing to read, as in a
#: row that is all padding, attends evenly instead of giving NaN.
MASKED_SCORE = -1e9


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    """`[B, L, N * D]` to `[B, N, L, D]`."""
    batch, length, width = ops.shape(x)
    x = ops.reshape(x, (batch, length, num_heads, width // num_heads))
    return ops.transpose(x, (0, 2, 1, 3))


def dot_products(query: Tensor, key: Tensor) -> Tensor:
    """`q · k / √D` for each query and key, both `[B, N, tokens, D]`: `[B, N, queries, keys]`."""
    return ops.matmul(query * query.shape[-1] ** -0.5, ops.transpose(key, (0, 1, 3, 2)))


def masked_softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Turns scores `[B, N, queries, keys]` into weights, which are 0 where `mask` is false."""
    # Half precision can hold neither the masked score nor an accurate softmax.
    exact = ops.cast(scores, "float32")
    if mask is not None:
        exact += (1 - ops.expand_dims(ops.cast(mask, "float32"), 1)) * MASKED_SCORE
    return ops.cast(ops.softmax(exact), scores.dtype)


def mix_values(weights: Tensor, value: Tensor) -> Tensor:
    """Each query's weighted sum of the values `[B, N, keys, D]`, as `[B, queries, N, D]`."""
    return ops.transpose(ops.matmul(weights, value), (0, 2, 1, 3))


def join_heads(mixed: Tensor, num_heads: int, output_dense: keras.layers.Dense) -> Tensor:
    """Lays the heads of `[B, L, N, D]` side by side, and projects them to `[B, L, H]`."""
    batch, length, _, head_size = ops.shape(mixed)
    rows = ops.reshape(mixed, (-1, num_heads * head_size))
    return ops.reshape(output_dense(rows), (batch, length, output_dense.units))


@dataclasses.dataclass
class Scorer:
    """Computes `softmax(Q Kᵀ / √D) V` for one call of self-attention, with all scores at once.

    The scorers in `variants/` subclass it, and `MultiHeadSelfAttention` chooses among them. Each
    lays out its own queries, keys and values, since the best layout depends on its products.

    Attributes:
        projection: The dense layer that gives queries, keys and values side by side.
        num_heads: N.
        dropout: Applied to the attention weights.
    """

    projection: keras.layers.Dense
    num_heads: int
    dropout: Dropout

    #: The axis along which the tokens lie in what `project` returns.
    token_axis: ClassVar[int] = 2
    #: Whether `project` returns only the queries at the `output_positions`.
    picks_queries: ClassVar[bool] = True

    def project(self, inputs: Tensor, output_positions: Tensor | None) -> list[Tensor]:
        """`[B, L, H]` to the queries, keys and values, each `[B, N, tokens, D]`."""
        if output_positions is not None:
            query, key, value = self._project_whole(inputs)
            picked = pick(query, output_positions)
            return [split_heads(x, self.num_heads) for x in (picked, key, value)]
        # All three have the same shape, so one transpose serves them all, with fewer copies.
        heads = 3 * self.num_heads
        shape = (*ops.shape(inputs)[:2], heads, self.projection.units // heads)
        stacked = ops.reshape(self.projection(as_rows(inputs)), shape)
        return ops.split(ops.transpose(stacked, (0, 2, 1, 3)), 3, axis=1)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the mixed values `[B, queries, N, D]`, and the weights if it has them whole."""
        weights = masked_softmax(dot_products(query, key), visibility.mask())
        return mix_values(self.dropout(weights), value), weights

    def _project_whole(self, inputs: Tensor) -> list[Tensor]:
        """The queries, keys and values before they are split into heads, each `[B, L, N * D]`."""
        return ops.split(shaped_like(self.projection(as_rows(inputs)), inputs), 3, axis=-1)
