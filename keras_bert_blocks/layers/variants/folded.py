"""Attention that never computes keys or values, which is cheaper when there are few queries."""

import functools

import keras
from keras import ops

from keras_bert_blocks.layers.common import Size, Tensor, as_rows, pick
from keras_bert_blocks.layers.masks import Visibility
from keras_bert_blocks.layers.scoring import Scorer, masked_softmax


class FoldedScorer(Scorer):
    """Multiplies each of the P queries by the kernels K and V, instead of each of the L tokens.

    A score `q · (x K)` equals `(q Kᵀ) · x`, and a weighted sum of values `x V` equals the weighted
    sum of `x`, times `V`. So the tokens `x` themselves serve as keys and as values. The keys' bias
    adds the same to all of a query's scores, so the softmax cancels it.
    """

    @staticmethod
    def can_fold(projection: keras.layers.Dense) -> bool:
        """Folding multiplies by the kernel itself and adds the bias: it needs both, as floats."""
        return projection.use_bias and projection.quantization_mode is None

    @functools.cached_property
    def _kernels(self) -> list[Tensor]:
        """For queries, keys and values, each `[H, N * D]`."""
        return ops.split(ops.cast(self.projection.kernel, self.projection.compute_dtype), 3, axis=1)

    @functools.cached_property
    def _biases(self) -> list[Tensor]:
        return ops.split(ops.cast(self.projection.bias, self.projection.compute_dtype), 3)

    def project(self, inputs: Tensor, output_positions: Tensor | None) -> list[Tensor]:
        """The queries `[B * P, N * D]`, and the inputs `[B, L, H]` as both keys and values."""
        rows = as_rows(pick(inputs, output_positions))
        return [ops.matmul(rows, self._kernels[0]) + self._biases[0], inputs, inputs]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility
    ) -> tuple[Tensor, Tensor]:
        batch, length, width = ops.shape(key)
        heads, size = self.num_heads, self.projection.units // (3 * self.num_heads)
        _, key_kernel, value_kernel = self._kernels

        def by_head(x: Tensor) -> Tensor:
            """`[rows, N * D]` to `[N, rows, D]`."""
            return ops.transpose(ops.reshape(x, (-1, heads, size)), (1, 0, 2))

        # (q Kᵀ) · x
        key_kernel = ops.transpose(by_head(key_kernel), (0, 2, 1))
        folded = ops.matmul(by_head(query * size**-0.5), key_kernel)  # [N, B * P, H]
        folded = ops.reshape(_swap(folded, heads, batch, width), (batch, -1, width))
        scores = ops.matmul(folded, ops.transpose(key, (0, 2, 1)))  # [B, N * P, L]
        weights = masked_softmax(ops.reshape(scores, (batch, heads, -1, length)), visibility.mask())
        dropped = self.dropout(weights)

        # (Σ w x) V, plus the values' bias times Σ w, which after dropout is not 1.
        sums = ops.matmul(ops.reshape(dropped, (batch, -1, length)), value)  # [B, N * P, H]
        sums = ops.reshape(_swap(sums, batch, heads, width), (heads, -1, width))
        mixed = _swap(ops.matmul(sums, by_head(value_kernel)), heads, batch, size)  # [B, N, P, D]
        value_bias = ops.reshape(self._biases[2], (heads, 1, size))
        mixed += ops.sum(dropped, -1, keepdims=True) * value_bias
        return ops.transpose(mixed, (0, 2, 1, 3)), weights


def _swap(x: Tensor, first: Size, second: Size, last: Size) -> Tensor:
    """Reads `x` as `[first, second, P, last]`, and gives `[second, first, P, last]`."""
    return ops.transpose(ops.reshape(x, (first, second, -1, last)), (1, 0, 2, 3))
