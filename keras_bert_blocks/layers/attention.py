"""Multi-head attention."""

from typing import Any

from keras import ops

from bert_blocks import checks
from bert_blocks.config.layer_rules import attention_width, check_rotary
from keras_bert_blocks.layers.common import (
    Block,
    Shape,
    Tensor,
    arguments_of,
    as_rows,
    pick,
    serializable,
    shaped_like,
)
from keras_bert_blocks.layers.rotary import rotate
from keras_bert_blocks.layers.scope import (
    AttentionScope,
    SelfAttending,
    all_of,
    for_keys,
    not_later,
    same_sequence,
)
from keras_bert_blocks.layers.variants.distances import by_key, pick_bias
from keras_bert_blocks.layers.variants.tiles import Tiles

# Finite, so that a fully padded row attends evenly instead of giving NaN.
_MASKED_SCORE = -1e9


class Attention(Block):
    """What every kind of attention does once it has its queries, keys and values."""

    config_fields: tuple[str, ...] = ("num_heads", "dropout")
    head_dim: int | None = None
    use_bias = True

    def __init__(self, num_heads: int, *, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        checks.check_integer("num_heads", num_heads)
        self.num_heads = num_heads
        self.dropout = dropout

    def _build_output(self, width: int) -> None:
        heads = attention_width(width, self.num_heads, self.head_dim)
        self.output_dense = self._dense("output_dense", heads, width, use_bias=self.use_bias)
        self.weights_dropout = self._dropout("dropout", self.dropout)

    def _split_heads(self, x: Tensor) -> Tensor:
        """`[B, L, H]` to `[B, N, L, H / N]`."""
        batch, length, width = ops.shape(x)
        x = ops.reshape(x, (batch, length, self.num_heads, width // self.num_heads))
        return ops.transpose(x, (0, 2, 1, 3))

    def _score(self, query: Tensor, key: Tensor) -> Tensor:
        """Takes split heads, and gives `[B, N, queries, keys]`."""
        return ops.matmul(query * query.shape[-1] ** -0.5, ops.transpose(key, (0, 1, 3, 2)))

    def _weigh(self, scores: Tensor, readable: Tensor | None) -> Tensor:
        # Half precision can hold neither the masked score nor an accurate softmax.
        scores = ops.cast(scores, "float32")
        if readable is not None:
            scores += (1 - ops.expand_dims(ops.cast(readable, scores.dtype), 1)) * _MASKED_SCORE
        return ops.cast(ops.softmax(scores), self.compute_dtype)

    def _mix(self, weights: Tensor, value: Tensor, training: bool | None) -> Tensor:
        """Gives `[B, queries, H]`."""
        return self._join_heads(ops.matmul(self.weights_dropout(weights, training=training), value))

    def _join_heads(self, x: Tensor) -> Tensor:
        return self._output(ops.transpose(x, (0, 2, 1, 3)))

    def _output(self, x: Tensor) -> Tensor:
        """`[B, L, N, H / N]` to `[B, L, H]`."""
        batch, length, _, size = ops.shape(x)
        rows = ops.reshape(x, (-1, self.num_heads * size))
        return ops.reshape(self.output_dense(rows), (batch, length, self.output_dense.units))


@serializable
class MultiHeadSelfAttention(Attention, SelfAttending):
    """Self-attention with one fused projection for queries, keys and values.

    Args:
        num_heads: Attention heads. Must divide the width of the inputs, unless there is a
            `head_dim`.
        head_dim: Width of each head. By default the heads divide the inputs' width among them.
        dropout: Rate on the attention weights.
        causal: Whether a token reads only itself and those before it.
        attention_window: If given, a token reads only this many tokens to each side. Time and
            memory then grow with L, not its square, unless there is an `attention_mask` or the
            weights are returned.
        rotary_base: If given, queries and keys are turned by a `RotaryEmbedding` with this base.
        use_bias: Whether the projections have biases.

    Call arguments:
        inputs: `[B, L, H]`.
        padding_mask: Optional `[B, L]`, true at real tokens. The default is the Keras mask.
        attention_mask: Optional `[B, L, L]`, true where a query (axis 1) may read a key (axis 2).
        sequence_ids: Optional `[B, L]`. Tokens read only those with the same number, which
            keeps sequences that are packed into one row apart.
        output_positions: Optional `[B, P]`. Only these positions are computed, so L becomes P
            in the output.
        return_attention_scores: Whether to return the weights `[B, N, L, L]` too.
        cache: Optional `KeyValueCache` of the tokens before `inputs`, which are then added to it.
        few_outputs: A hint that P is a small part of L, as when only summary tokens are read.
            Keys and values are then never computed. The results are the same.
        position_ids: Optional `[B, L]`, for the `rotary_base`. The default is 0 to L - 1.

    Example:

    ```python
    attention = MultiHeadSelfAttention(num_heads=4)
    outputs, weights = attention(keras.random.normal((2, 7, 32)), return_attention_scores=True)

    local = MultiHeadSelfAttention(num_heads=4, attention_window=64, rotary_base=10000)
    outputs = local(keras.random.normal((1, 1000, 32)))
    ```
    """

    def __init__(
        self,
        num_heads: int,
        *,
        head_dim: int | None = None,
        dropout: float = 0.0,
        causal: bool = False,
        attention_window: int | None = None,
        rotary_base: float | None = None,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_heads, dropout=dropout, **kwargs)
        if attention_window is not None:
            checks.check_integer("attention_window", attention_window)
        self.head_dim = head_dim
        self.causal = causal
        self.attention_window = attention_window
        self.rotary_base = rotary_base
        self.use_bias = use_bias

    config_fields: tuple[str, ...] = arguments_of(__init__)

    def build(self, inputs_shape: Shape) -> None:
        self._build_output(self._build_projections(inputs_shape[-1]))

    def _build_projections(self, width: Any) -> int:
        """Returns the width of the layer's output."""
        heads = attention_width(width, self.num_heads, self.head_dim)
        check_rotary("rotary_base", self.rotary_base, heads // self.num_heads)
        self.query_key_value = self._dense("query_key_value", width, 3 * heads, None, self.use_bias)
        return width

    def _project(self, inputs: Tensor) -> list[Tensor]:
        return ops.split(shaped_like(self.query_key_value(as_rows(inputs)), inputs), 3, axis=-1)

    def _project_heads(self, inputs: Tensor) -> list[Tensor]:
        """`_project` and then `_split_heads`, in fewer copies."""
        if (dense := getattr(self, "query_key_value", None)) is None:
            return list(map(self._split_heads, self._project(inputs)))
        heads = 3 * self.num_heads
        shape = *ops.shape(inputs)[:2], heads, dense.units // heads
        x = ops.transpose(ops.reshape(dense(as_rows(inputs)), shape), (0, 2, 1, 3))
        return ops.split(x, 3, axis=1)

    def _attend(self, inputs: Tensor, scope: AttentionScope, training: bool | None) -> Any:
        padding_mask, positions, cache = scope.padding_mask, scope.output_positions, scope.cache
        if self.attention_window or self.rotary_base:
            return self._attend_far(inputs, scope, training)
        folded = scope.few_outputs and cache is None and self._can_fold()
        folded = folded and scope.relative_attention is None
        if positions is None and not (folded or scope.relative_attention):
            query, key, value = self._project_heads(inputs)
        elif not folded:
            query, key, value = self._project(inputs)
            every_query = query
            query, key, value = map(self._split_heads, (pick(query, positions), key, value))
        if cache is not None:
            key, value = cache.extend("key", key, axis=2), cache.extend("value", value, axis=2)
            real = ops.ones_like(inputs[:, :, 0]) if padding_mask is None else padding_mask
            padding_mask = cache.extend("padding_mask", ops.cast(real, "int32"), axis=1)
        readable = all_of(
            for_keys(padding_mask),
            pick(scope.attention_mask, positions),
            same_sequence(scope.sequence_ids, scope.sequence_ids, positions),
            not_later(inputs, padding_mask if cache else inputs, positions)
            if self.causal
            else None,
        )
        if folded:
            return self._attend_folded(inputs, positions, readable, training)
        scores = self._score(query, key)
        if scope.relative_attention == "bias":
            scores += pick_bias(scope.distances, positions)
        elif scope.relative_attention:
            scores = (scores + self._disentangled(every_query, key, scope)) * 3**-0.5
        weights = self._weigh(scores, readable)
        return self._mix(weights, value, training), weights

    def _disentangled(self, query: Tensor, key: Tensor, scope: AttentionScope) -> Any:
        """Each query also scores the distance to the key, and each key that to the query."""
        vectors = ops.expand_dims(scope.distances, 0)
        as_query, as_key, _ = map(self._split_heads, self._project(vectors))
        scores = by_key(self._score(self._split_heads(query), ops.flip(as_key, axis=2)))
        scores += ops.transpose(by_key(self._score(key, as_query)), (0, 1, 3, 2))
        if (positions := scope.output_positions) is None:
            return scores
        return ops.transpose(pick(ops.transpose(scores, (0, 2, 1, 3)), positions), (0, 2, 1, 3))

    def _attend_far(self, inputs: Tensor, scope: AttentionScope, training: bool | None) -> Any:
        """Windows and rotary positions are for long sequences, so these layers work in tiles."""
        if scope.cache is not None:
            raise ValueError(
                "Attention with an `attention_window` or `rotary_base` has no `cache`."
            )
        batch, length, _ = ops.shape(inputs)
        query, key, value = (
            ops.reshape(x, (batch, length, self.num_heads, x.shape[-1] // self.num_heads))
            for x in self._project(inputs)
        )
        if self.rotary_base:
            query, key = (rotate(x, self.rotary_base, scope.position_ids) for x in (query, key))
        ones, positions = ops.ones((batch, length), "int32"), scope.output_positions
        is_square = scope.needs_weights or scope.attention_mask is not None
        # A window's tile is a run of neighbours, so there the positions are picked afterwards.
        is_picked_last = self.attention_window and not is_square
        first, last = (None, positions) if is_picked_last else (positions, None)
        tiles = Tiles(
            lambda *arguments: self.weights_dropout(self._weigh(*arguments), training=training),
            pick(query, first),
            key,
            value,
            places=pick(ones * ops.arange(length, dtype="int32"), first),
            real=ones if scope.padding_mask is None else ops.cast(scope.padding_mask, "int32"),
            query_ids=pick(scope.sequence_ids, first),
            key_ids=scope.sequence_ids,
            window=self.attention_window,
            causal=self.causal,
        )
        if not is_square:
            return self._output(pick(tiles.attend(training), last)), ()
        query, key, value = (ops.transpose(x, (0, 2, 1, 3)) for x in (tiles.query, key, value))
        readable = all_of(tiles.square_mask(), pick(scope.attention_mask, positions))
        weights = self._weigh(self._score(query, key), readable)
        return self._mix(weights, value, training), weights

    def _can_fold(self) -> bool:
        fused = getattr(self, "query_key_value", None)
        return fused is not None and self.use_bias and fused.quantization_mode is None

    def _attend_folded(
        self, inputs: Tensor, positions: Tensor | None, readable: Tensor | None, training: Any
    ) -> tuple[Tensor, Tensor]:
        """Attends without computing keys or values, which is cheaper when there are few queries.

        A score `q · (x K)` equals `(q Kᵀ) · x`, and a weighted sum of values `x V` equals the
        weighted sum of `x`, times `V`. So the kernels multiply each query instead of each token.
        The keys' bias adds the same to all of a query's scores, so the softmax cancels it.
        """
        heads, (batch, length, width) = self.num_heads, ops.shape(inputs)
        dense, size = self.query_key_value, self.head_dim or width // self.num_heads
        to_query, to_key, to_value = ops.split(ops.cast(dense.kernel, inputs.dtype), 3, axis=1)
        query_bias, _, value_bias = ops.split(ops.cast(dense.bias, inputs.dtype), 3)

        def by_head(x: Tensor) -> Tensor:
            return ops.transpose(ops.reshape(x, (-1, heads, size)), (1, 0, 2))

        def swap(x: Tensor, first: Any, second: Any, last: Any) -> Tensor:
            """`[first, second, P, last]` to `[second, first, P, last]`."""
            return ops.transpose(ops.reshape(x, (first, second, -1, last)), (1, 0, 2, 3))

        query = ops.matmul(as_rows(pick(inputs, positions)), to_query) + query_bias
        probes = ops.matmul(by_head(query * size**-0.5), ops.transpose(by_head(to_key), (0, 2, 1)))
        probes = ops.reshape(swap(probes, heads, batch, width), (batch, -1, width))
        scores = ops.matmul(probes, ops.transpose(inputs, (0, 2, 1)))
        weights = self._weigh(ops.reshape(scores, (batch, heads, -1, length)), readable)
        dropped = self.weights_dropout(weights, training=training)
        mixes = ops.matmul(ops.reshape(dropped, (batch, -1, length)), inputs)
        mixes = ops.reshape(swap(mixes, batch, heads, width), (heads, -1, width))
        values = swap(ops.matmul(mixes, by_head(to_value)), heads, batch, size)
        values += ops.sum(dropped, -1, keepdims=True) * ops.reshape(value_bias, (heads, 1, size))
        return self._join_heads(values), weights
