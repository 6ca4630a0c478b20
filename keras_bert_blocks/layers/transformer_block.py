"""One Transformer layer."""

from typing import Any

import keras

from bert_blocks.config.layer_rules import check_embedding_norm, check_rotary_width
from keras_bert_blocks.layers.activations import get_activation
from keras_bert_blocks.layers.attention import MultiHeadSelfAttention
from keras_bert_blocks.layers.cache import KeyValueCache
from keras_bert_blocks.layers.common import (
    Activation,
    Shape,
    Tensor,
    TracedBlock,
    arguments_of,
    as_rows,
    first_given,
    normalized,
    pick,
    serializable,
    shaped_like,
    width_of,
    with_picked_mask,
)
from keras_bert_blocks.layers.feed_forward import FeedForward, GatedFeedForward


@serializable
class TransformerBlock(TracedBlock):
    """Self-attention, then a feed-forward network, each with a residual and a layer norm.

    Args:
        num_heads: Attention heads. Must divide the width of the inputs, unless there is a
            `head_dim`.
        intermediate_dim: Width inside the feed-forward network.
        head_dim: Width of each head. By default the heads divide the inputs' width among them.
        activation: Used in the feed-forward network: `"gelu_approximate"` or any Keras activation.
        dropout: Rate on the output of each sublayer.
        attention_dropout: Rate on the attention weights. `None` means `dropout`.
        layer_norm_epsilon: Added to the variance in each layer norm.
        causal: Whether a token reads only itself and those before it.
        pre_norm: Whether each norm comes before its sublayer rather than after it.
        embedding_norm: With `pre_norm`, leaves out the norm before attention. It is for a first
            block whose inputs the embeddings have already normalized (ModernBERT).
        attention_window: If given, a token reads only this many tokens to each side.
        rotary_base: If given, queries and keys are turned by a `RotaryEmbedding` with this base.
        gated_feed_forward: Whether the feed-forward network is a `GatedFeedForward`.
        use_bias: Whether dense layers and norms have biases.

    Call arguments:
        inputs: `[B, L, H]`.
        padding_mask: Optional `[B, L]`, true at real tokens. The default is the inputs' Keras
            mask, which Keras itself passes as `mask` or `inputs_mask`.
        attention_mask: Optional `[B, L, L]`, true where a query (axis 1) may read a key (axis 2).
        sequence_ids: Optional `[B, L]`. Tokens read only those with the same number.
        output_positions: Optional `[B, P]`. Only these are computed, giving `[B, P, H]`.
        return_attention_scores: Whether to return the weights `[B, N, L, L]` too.
        cache: Optional `KeyValueCache` of the tokens before `inputs`, which are then added to it.
        few_outputs: A hint that P is a small part of L, which saves work and changes no result.
        position_ids: Optional `[B, L]`, for the `rotary_base`. By default they count from 0, or on
            from the tokens in the `cache`.
        distances: Passed by a stack with `relative_attention`: scores `[N, L, L]` to add, or a
            vector for each distance, `[2 L + 1, H]`. Refused beside a `cache` or a `rotary_base`.

    Example:

    ```python
    block = TransformerBlock(num_heads=4, intermediate_dim=128)
    outputs = block(keras.random.normal((2, 7, 32)))
    ```
    """

    def __init__(
        self,
        num_heads: int,
        intermediate_dim: int,
        *,
        head_dim: int | None = None,
        activation: Activation = "gelu",
        dropout: float = 0.1,
        attention_dropout: float | None = None,
        layer_norm_epsilon: float = 1e-12,
        causal: bool = False,
        pre_norm: bool = False,
        embedding_norm: bool = False,
        attention_window: int | None = None,
        rotary_base: float | None = None,
        gated_feed_forward: bool = False,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.head_dim = head_dim
        self.intermediate_dim = intermediate_dim
        self.activation = activation
        self.dropout = dropout
        self.attention_dropout = attention_dropout
        self.layer_norm_epsilon = layer_norm_epsilon
        self.causal = causal
        self.pre_norm = pre_norm
        self.embedding_norm = embedding_norm
        self.attention_window = attention_window
        self.rotary_base = rotary_base
        self.gated_feed_forward = gated_feed_forward
        self.use_bias = use_bias
        self._check_arguments()
        get_activation(activation)  # Refuses an unknown name.
        check_embedding_norm(embedding_norm, pre_norm)
        check_rotary_width("rotary_base", rotary_base, head_dim)
        # A stack that shares one of these between its blocks sets it before the block is built.
        self.attention: keras.Layer = None
        self.feed_forward: keras.Layer = None

    config_fields = arguments_of(__init__)

    def build(self, inputs_shape: Shape) -> None:
        width = width_of(inputs_shape)
        norm = (width, self.layer_norm_epsilon, self.use_bias)
        if self.attention is None:
            self.attention = self._sublayer(
                MultiHeadSelfAttention,
                "attention",
                inputs_shape,
                num_heads=self.num_heads,
                head_dim=self.head_dim,
                dropout=first_given(self.attention_dropout, self.dropout),
                causal=self.causal,
                attention_window=self.attention_window,
                rotary_base=self.rotary_base,
                use_bias=self.use_bias,
            )
        self.attention_norm = None if self.embedding_norm else self._norm("attention_norm", *norm)
        if self.feed_forward is None:
            self.feed_forward = self._sublayer(
                GatedFeedForward if self.gated_feed_forward else FeedForward,
                "feed_forward",
                (None, width),
                intermediate_dim=self.intermediate_dim,
                activation=self.activation,
                use_bias=self.use_bias,
            )
        self.feed_forward_norm = self._norm("feed_forward_norm", *norm)
        self.attended_dropout = self._dropout("attended_dropout", self.dropout)
        self.output_dropout = self._dropout("output_dropout", self.dropout)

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
        keras_mask = first_given(mask, inputs_mask)

        # x = x + attention(x). Only the tokens at the `output_positions` go on from here.
        attended = self.attention(
            self._if_pre_norm(self.attention_norm, inputs),
            padding_mask=first_given(padding_mask, keras_mask),
            attention_mask=attention_mask,
            sequence_ids=sequence_ids,
            position_ids=position_ids,
            distances=distances,
            output_positions=output_positions,
            few_outputs=few_outputs,
            cache=cache,
            return_attention_scores=return_attention_scores,
            training=training,
        )
        attended, weights = attended if return_attention_scores else (attended, None)
        inputs = pick(inputs, output_positions)
        x = as_rows(inputs) + self.attended_dropout(as_rows(attended), training=training)
        x = self._if_post_norm(self.attention_norm, x)

        # x = x + feed_forward(x).
        change = self.feed_forward(self._if_pre_norm(self.feed_forward_norm, x))
        x = x + self.output_dropout(change, training=training)
        x = self._if_post_norm(self.feed_forward_norm, x)

        outputs = with_picked_mask(shaped_like(x, inputs), keras_mask, output_positions)
        return (outputs, weights) if return_attention_scores else outputs

    def _if_pre_norm(self, norm: keras.Layer | None, x: Tensor) -> Tensor:
        """Normalizes what a sublayer reads, as GPT-2 does."""
        return normalized(norm, x) if self.pre_norm and norm is not None else x

    def _if_post_norm(self, norm: keras.Layer, x: Tensor) -> Tensor:
        """Normalizes the sum after a sublayer, as BERT does."""
        return x if self.pre_norm else normalized(norm, x)
