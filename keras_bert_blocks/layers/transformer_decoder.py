"""A decoder that reads an encoder's output, as in BART."""

import types
from collections.abc import Mapping
from typing import Any

from keras_bert_blocks.layers.cache import KeyValueCache
from keras_bert_blocks.layers.common import (
    Activation,
    Block,
    Shape,
    Tensor,
    as_rows,
    first_given,
    pick,
    serializable,
    shaped_like,
    width_of,
    with_picked_mask,
)
from keras_bert_blocks.layers.cross_attention import CrossAttention, cached_mask
from keras_bert_blocks.layers.embeddings import BertEmbeddings
from keras_bert_blocks.layers.masks import same_sequence
from keras_bert_blocks.layers.stack import StackOutputs
from keras_bert_blocks.layers.transformer_block import TransformerBlock
from keras_bert_blocks.layers.transformer_encoder import TransformerEncoder


@serializable
class DecoderBlock(TransformerBlock):
    """A `TransformerBlock` with cross-attention before its feed-forward network."""

    def build(self, inputs_shape: Shape) -> None:
        super().build(inputs_shape)
        self.cross_attention = self._sublayer(
            CrossAttention,
            "cross_attention",
            inputs_shape,
            num_heads=self.num_heads,
            dropout=first_given(self.attention_dropout, self.dropout),
        )
        self.cross_attention.caches_mask = False
        self.cross_norm = self._norm("cross_norm", width_of(inputs_shape), self.layer_norm_epsilon)
        self.cross_dropout = self._dropout("cross_dropout", self.dropout)

    def call(  # type: ignore[override]
        self,
        inputs: Tensor,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        context_sequence_ids: Tensor | None = None,
        padding_mask: Tensor | None = None,
        sequence_ids: Tensor | None = None,
        output_positions: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        cache: KeyValueCache | None = None,
        inputs_mask: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        # x = x + attention(x).
        attended = self.attention(
            self._if_pre_norm(self.attention_norm, inputs),
            padding_mask=padding_mask,
            sequence_ids=sequence_ids,
            output_positions=output_positions,
            cache=cache,
            return_attention_scores=return_attention_scores,
            training=training,
        )
        attended, weights = attended if return_attention_scores else (attended, None)
        x = pick(inputs, output_positions) + self.attended_dropout(attended, training=training)
        x = self._if_post_norm(self.attention_norm, x)

        # x = x + cross_attention(x, context).
        from_context = self.cross_attention(
            self._if_pre_norm(self.cross_norm, x),
            context,
            context_mask=context_mask,
            attention_mask=same_sequence(sequence_ids, context_sequence_ids, output_positions),
            cache=cache,
            training=training,
        )
        x = x + self.cross_dropout(from_context, training=training)
        x = self._if_post_norm(self.cross_norm, x)

        # x = x + feed_forward(x).
        rows = as_rows(x)
        change = self.feed_forward(self._if_pre_norm(self.feed_forward_norm, rows))
        rows = rows + self.output_dropout(change, training=training)
        rows = self._if_post_norm(self.feed_forward_norm, rows)

        outputs = with_picked_mask(shaped_like(rows, x), inputs_mask, output_positions)
        return (outputs, weights) if return_attention_scores else outputs


@serializable
class TransformerDecoder(TransformerEncoder):
    """A causal stack whose layers also read a context of the same width.

    For a decoder with no context, as in GPT-2, use `TransformerEncoder` with `causal=True`.

    That class's windows, rotary positions, `embedding_norm`, `gated_feed_forward` and `use_bias`
    apply to self-attention and the feed-forward network only. So cross-attention and its norm have
    biases even with `use_bias=False`.

    Args:
        num_layers: Layers applied, whether or not they share weights.
        num_heads: Attention heads. Must divide the width of the inputs.
        intermediate_dim: Width inside the feed-forward network.
        activation: Used in the feed-forward network: `"gelu_approximate"` or any Keras activation.
        dropout: Rate on the output of each sublayer.
        attention_dropout: Rate on the attention weights. `None` means `dropout`.
        layer_norm_epsilon: Added to the variance in each layer norm.
        hidden_dim: Optional width that the inputs must have.
        sharing: What layers share: `"none"`, `"all"`, `"attention"` or `"feed_forward"`.
        num_groups: Runs of consecutive layers that each share one set of weights.
        recompute: Whether training saves memory by computing each layer again in the backward pass.
        causal: Whether a token reads only itself and those before it.
        pre_norm: Whether norms come before their sublayers, with one more to end the stack.

    Call arguments:
        inputs: `[B, L, H]`.
        context: What the layers read, `[B, S, H]`. It may be left out once `cache` has seen it.
        context_mask: Optional `[B, S]`, true at real tokens. The default is the context's Keras
            mask. A `cache` keeps the mask of its first call.
        context_sequence_ids: `[B, S]`, needed with `sequence_ids`: the context's tokens' numbers.
        padding_mask: Optional `[B, L]`, true at real tokens. The default is the inputs' Keras
            mask, which Keras itself passes as `mask` or `inputs_mask`.
        sequence_ids: Optional `[B, L]`. Tokens read only those with the same number.
        output_positions: Optional `[B, P]`. The last layer computes only these positions.
        return_hidden_states: Also return a list of the inputs and each layer's output.
        return_attention_scores: Also return a list of each layer's weights, `[B, N, L, L]`.
        cache: Optional `KeyValueCache` of the tokens before `inputs`, which are then added to it.

    Example:

    ```python
    target, source = keras.random.normal((2, 3, 32)), keras.random.normal((2, 7, 32))
    outputs = TransformerDecoder(num_layers=2, num_heads=4, intermediate_dim=64)(target, source)
    ```
    """

    def __init__(
        self,
        num_layers: int,
        num_heads: int,
        intermediate_dim: int,
        *,
        hidden_dim: int | None = None,
        sharing: str = "none",
        num_groups: int = 1,
        activation: Activation = "gelu",
        dropout: float = 0.1,
        attention_dropout: float | None = None,
        layer_norm_epsilon: float = 1e-12,
        causal: bool = True,
        pre_norm: bool = False,
        recompute: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            num_layers,
            num_heads,
            intermediate_dim,
            hidden_dim=hidden_dim,
            sharing=sharing,
            num_groups=num_groups,
            activation=activation,
            dropout=dropout,
            attention_dropout=attention_dropout,
            layer_norm_epsilon=layer_norm_epsilon,
            causal=causal,
            pre_norm=pre_norm,
            recompute=recompute,
            **kwargs,
        )
        self._refuse("A decoder", "head_dim bottleneck_dim relative_attention conv_kernel_size")

    def _make_block(self, layer: int, name: str) -> Block:
        return self._block_of(DecoderBlock, name, **self._options_at(layer))

    def call(  # type: ignore[override]
        self,
        inputs: Tensor,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        context_sequence_ids: Tensor | None = None,
        padding_mask: Tensor | None = None,
        sequence_ids: Tensor | None = None,
        output_positions: Tensor | None = None,
        return_hidden_states: bool = False,
        return_attention_scores: bool = False,
        training: bool | None = None,
        cache: KeyValueCache | None = None,
        inputs_mask: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> StackOutputs:
        if sequence_ids is not None and context_sequence_ids is None:
            raise ValueError("With `sequence_ids`, pass the context's as `context_sequence_ids`.")
        if cache is not None:
            context_mask = cached_mask(cache, context, context_mask)
        keras_mask = first_given(mask, inputs_mask)
        x, states, scores = inputs, [inputs], []
        for layer in range(self.num_layers):
            is_last = layer == self.num_layers - 1
            positions = output_positions if is_last else None
            x, weights = self._run_block(
                layer,
                x,
                return_attention_scores,
                context=context,
                context_mask=context_mask,
                context_sequence_ids=context_sequence_ids,
                padding_mask=first_given(padding_mask, keras_mask),
                sequence_ids=sequence_ids,
                output_positions=positions,
                cache=None if cache is None else cache.part(layer),
                training=training,
            )
            states.append(self._finish(x, keras_mask, positions) if is_last else x)
            scores.append(weights)
        return self._outputs(states, scores, return_hidden_states, return_attention_scores)


class DecoderEmbeddings(BertEmbeddings):
    """Positions and a norm of its own, on the token table of the encoder's embeddings."""

    def __init__(self, shared: BertEmbeddings, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # The namespace hides the table from Keras, so that only the encoder's embeddings save it.
        self._shared = types.SimpleNamespace(tokens=shared.token_embedding)

    def _build_tokens(self) -> int:
        return self.embedding_dim or self.hidden_dim

    def _token_vectors(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if inputs["token_embeddings"] is not None:
            return super()._token_vectors(inputs)
        return self._shared.tokens.look_up(inputs["token_ids"])

    def _widen(self, rows: Tensor) -> Tensor:
        return self._shared.tokens.project(rows)
