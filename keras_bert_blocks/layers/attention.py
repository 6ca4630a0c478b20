"""Multi-head self-attention."""

from typing import Any

from keras import ops

from keras_bert_blocks import checks
from keras_bert_blocks.layers.common import (
    Block,
    Shape,
    Tensor,
    as_rows,
    first_given,
    pick_mask,
    pick_positions,
    serializable,
    shaped_like,
)

# Finite, so that a fully padded row attends evenly instead of giving NaN.
_MASKED_SCORE = -1e9


@serializable
class MultiHeadSelfAttention(Block):
    """Self-attention with one fused projection for queries, keys and values.

    Args:
        num_heads: Attention heads. Must divide the width of the inputs.
        dropout: Rate on the attention weights.

    Call arguments:
        inputs: `[B, L, H]`.
        padding_mask: Optional `[B, L]`, true at real tokens. The default is the Keras mask.
        attention_mask: Optional `[B, L, L]`, true where a query (axis 1) may read a key (axis 2).
        sequence_ids: Optional `[B, L]`. Tokens read only those with the same number, which
            keeps sequences that are packed into one row apart.
        output_positions: Optional `[B, P]`. Only these positions are computed, so L becomes P
            in the output.
        return_attention_scores: Whether to return the weights `[B, N, L, L]` too.

    Example:

    ```python
    attention = MultiHeadSelfAttention(num_heads=4)
    outputs, weights = attention(keras.random.normal((2, 7, 32)), return_attention_scores=True)
    ```
    """

    config_fields: tuple[str, ...] = ("num_heads", "dropout")

    def __init__(self, num_heads: int, *, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        checks.check_integer("num_heads", num_heads)
        self.num_heads = num_heads
        self.dropout = dropout

    def build(self, inputs_shape: Shape) -> None:
        width = self._build_projections(inputs_shape[-1])
        checks.check_divides("num_heads", self.num_heads, "hidden_dim", width)
        self.output_dense = self._dense("output_dense", width, width)
        self.weights_dropout = self._dropout("dropout", self.dropout)

    def _build_projections(self, width: Any) -> int:
        """Returns the width of the queries, keys and values."""
        self.query_key_value = self._dense("query_key_value", width, 3 * width)
        return width

    def _project(self, inputs: Tensor) -> list[Tensor]:
        return ops.split(shaped_like(self.query_key_value(as_rows(inputs)), inputs), 3, axis=-1)

    def call(
        self,
        inputs: Tensor,
        padding_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        sequence_ids: Tensor | None = None,
        output_positions: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        query, key, value = self._project(inputs)
        batch, _, width = ops.shape(value)
        if output_positions is not None:
            query = pick_positions(query, output_positions)
        query = self._split_heads(query * (width // self.num_heads) ** -0.5)
        scores = ops.matmul(query, ops.transpose(self._split_heads(key), (0, 1, 3, 2)))

        # Half precision can hold neither the masked score nor an accurate softmax.
        scores = ops.cast(scores, "float32")
        padding_mask = first_given(padding_mask, mask, inputs_mask)
        readable = _readable(padding_mask, attention_mask, sequence_ids, output_positions)
        if readable is not None:
            scores += (1 - ops.expand_dims(ops.cast(readable, scores.dtype), 1)) * _MASKED_SCORE
        weights = ops.cast(ops.softmax(scores), self.compute_dtype)

        dropped = self.weights_dropout(weights, training=training)
        context = ops.transpose(ops.matmul(dropped, self._split_heads(value)), (0, 2, 1, 3))
        outputs = self.output_dense(ops.reshape(context, (-1, width)))
        outputs = ops.reshape(outputs, (batch, ops.shape(context)[1], width))
        outputs = pick_mask(outputs, first_given(mask, inputs_mask), output_positions)
        return (outputs, weights) if return_attention_scores else outputs

    def _split_heads(self, x: Tensor) -> Tensor:
        """`[B, L, H]` to `[B, N, L, H / N]`."""
        batch, length, width = ops.shape(x)
        x = ops.reshape(x, (batch, length, self.num_heads, width // self.num_heads))
        return ops.transpose(x, (0, 2, 1, 3))


def _readable(
    padding_mask: Tensor | None,
    attention_mask: Tensor | None,
    sequence_ids: Tensor | None,
    output_positions: Tensor | None,
) -> Tensor | None:
    """Combines the masks into one that broadcasts to `[B, queries, keys]`."""

    def for_queries(x: Tensor) -> Tensor:
        return x if output_positions is None else pick_positions(x, output_positions)

    masks = []
    if padding_mask is not None:
        # Not `[:, None]`: with two dynamic axes, TFLite would need a Flex op for that.
        masks.append(ops.expand_dims(padding_mask, 1))
    if attention_mask is not None:
        masks.append(for_queries(attention_mask))
    if sequence_ids is not None:
        masks.append(ops.equal(for_queries(sequence_ids[:, :, None]), sequence_ids[:, None, :]))
    combined = None
    for mask in masks:
        mask = ops.cast(mask, "bool")
        combined = mask if combined is None else ops.logical_and(combined, mask)
    return combined
