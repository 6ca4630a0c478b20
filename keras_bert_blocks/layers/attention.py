"""Multi-head self-attention."""

import functools
from typing import Any

from keras import ops

from bert_blocks.config.layer_rules import attention_width, check_rotary_width
from keras_bert_blocks.layers.cache import KeyValueCache
from keras_bert_blocks.layers.common import (
    Shape,
    Size,
    Tensor,
    TracedBlock,
    arguments_of,
    check_positions,
    first_given,
    pick_positions,
    serializable,
    width_of,
    with_picked_mask,
)
from keras_bert_blocks.layers.fused_attention import FusedScorer, can_fuse
from keras_bert_blocks.layers.masks import Visibility
from keras_bert_blocks.layers.rotary import rotate
from keras_bert_blocks.layers.scoring import Scorer, join_heads
from keras_bert_blocks.layers.variants.distances import RelativeScorer
from keras_bert_blocks.layers.variants.folded import FoldedScorer
from keras_bert_blocks.layers.variants.tiles import TiledScorer, is_short


@serializable
class MultiHeadSelfAttention(TracedBlock):
    """Self-attention with one fused projection for queries, keys and values.

    Args:
        num_heads: Attention heads. Must divide the width of the inputs, unless there is a
            `head_dim`.
        head_dim: Width of each head. By default the heads divide the inputs' width among them.
        dropout: Rate on the attention weights.
        causal: Whether a token reads only itself and those before it.
        attention_window: If given, a token reads only this many tokens to each side. Time and
            memory then grow with L, not its square, unless there is an `attention_mask` or a
            `cache`, or the weights are returned.
        rotary_base: If given, queries and keys are turned by a `RotaryEmbedding` with this base.
        use_bias: Whether the projections have biases.

    Call arguments:
        inputs: `[B, L, H]`.
        padding_mask: Optional `[B, L]`, true at real tokens. The default is the inputs' Keras
            mask, which Keras itself passes as `mask` or `inputs_mask`.
        attention_mask: Optional `[B, L, L]`, true where a query (axis 1) may read a key (axis 2).
        sequence_ids: Optional `[B, L]`. Tokens read only those with the same number, which
            keeps sequences that are packed into one row apart.
        output_positions: Optional `[B, P]`. Only these positions are computed, so L becomes P
            in the output.
        return_attention_scores: Whether to return the weights `[B, N, L, L]` too.
        cache: Optional `KeyValueCache` of the tokens before `inputs`, which are then added to it.
        few_outputs: A hint that P is a small part of L, as when only summary tokens are read.
            Plain attention can then skip computing keys and values. The results are the same.
        position_ids: Optional `[B, L]`, for the `rotary_base`. By default they count from 0, or on
            from the tokens in the `cache`.
        distances: Passed by a stack with `relative_attention`: scores `[N, L, L]` to add, or a
            vector for each distance, `[2 L + 1, H]`. Refused beside a `cache` or a `rotary_base`.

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
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.head_dim = head_dim
        self.dropout = dropout
        self.causal = causal
        self.attention_window = attention_window
        self.rotary_base = rotary_base
        self.use_bias = use_bias
        self._check_arguments()
        check_rotary_width("rotary_base", rotary_base, head_dim)

    config_fields = arguments_of(__init__)

    def build(self, inputs_shape: Shape) -> None:
        width, bias = width_of(inputs_shape), self.use_bias
        all_heads = attention_width(width, self.num_heads, self.head_dim)
        check_rotary_width("rotary_base", self.rotary_base, all_heads // self.num_heads)
        self.query_key_value = self._dense("query_key_value", width, 3 * all_heads, use_bias=bias)
        self.output_dense = self._dense("output_dense", all_heads, width, use_bias=bias)
        self.weights_dropout = self._dropout("dropout", self.dropout)

    def call(
        self,
        inputs: Tensor,
        padding_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        sequence_ids: Tensor | None = None,
        output_positions: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        cache: KeyValueCache | None = None,
        few_outputs: bool = False,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        distances: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        check_positions("output_positions", output_positions, inputs)
        if distances is not None and (cache is not None or self.rotary_base):
            raise ValueError("`distances` go with neither a `cache` nor a `rotary_base`.")
        keras_mask = first_given(mask, inputs_mask)
        batch_size, length, _ = ops.shape(inputs)
        visibility = Visibility(
            batch_size,
            length,
            num_keys=length,
            padding_mask=first_given(padding_mask, keras_mask),
            attention_mask=attention_mask,
            query_sequence_ids=sequence_ids,
            key_sequence_ids=sequence_ids,
            output_positions=output_positions,
            causal=self.causal,
            window=self.attention_window,
        )
        scorer = self._choose_scorer(
            visibility, return_attention_scores, few_outputs, cache, distances, training
        )

        # Project, rotate, extend the cache, score, output.
        query, key, value = scorer.project(inputs, output_positions)
        if self.rotary_base:
            picked = output_positions if scorer.picks_queries else None
            query_ids, key_ids = _rotary_positions(position_ids, length, cache, picked)
            query = rotate(query, self.rotary_base, query_ids, scorer.token_axis)
            key = rotate(key, self.rotary_base, key_ids, scorer.token_axis)
        if cache is not None:
            key = cache.extend("key", key, scorer.token_axis)
            value = cache.extend("value", value, scorer.token_axis)
            visibility = visibility.extend_cache(cache)
        mixed, weights = scorer.attend(query, key, value, visibility)
        outputs = join_heads(mixed, self.num_heads, self.output_dense)

        outputs = with_picked_mask(outputs, keras_mask, output_positions)
        return (outputs, weights) if return_attention_scores else outputs

    def _choose_scorer(
        self,
        visibility: Visibility,
        returns_weights: bool,
        few_outputs: bool,
        cache: KeyValueCache | None,
        distances: Tensor | None,
        training: bool | None,
    ) -> Scorer:
        """The other scorers give the plain one's results for less, where a call allows them."""
        dropout = functools.partial(self.weights_dropout, training=training)
        parts = (self.query_key_value, self.num_heads, dropout)
        if distances is not None:
            return RelativeScorer(*parts, distances)
        if cache is not None:
            return Scorer(*parts)
        # Models with a window or rotary positions are made for long rows, where tiles pay. Others
        # stop at a few hundred tokens, and keep the simpler graph.
        is_made_for_long_rows = self.attention_window or self.rotary_base
        fuses = not returns_weights and can_fuse(self.compute_dtype, self.dropout, training)
        may_tile = not returns_weights and visibility.attention_mask is None
        if is_made_for_long_rows and may_tile and not (fuses and is_short(visibility)):
            return TiledScorer(*parts, training)
        if (
            few_outputs
            and not is_made_for_long_rows
            and FoldedScorer.can_fold(self.query_key_value)
        ):
            return FoldedScorer(*parts)
        return FusedScorer(*parts) if fuses else Scorer(*parts)


def _rotary_positions(
    position_ids: Tensor | None, length: Size, cache: KeyValueCache | None, picked: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The positions of a call's queries, which may be only the `picked` tokens, and of its keys."""
    if position_ids is None:
        position_ids = ops.arange(length, dtype="int32")
        if cache is not None:
            position_ids += cache.length("padding_mask", axis=1)
    if picked is None:
        return position_ids, position_ids
    return pick_positions(ops.reshape(position_ids, (-1, length)), picked), position_ids
