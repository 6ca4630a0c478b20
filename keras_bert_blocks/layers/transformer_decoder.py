"""A decoder that reads an encoder's output, as in BART."""

import functools
import types
from collections.abc import Mapping
from typing import Any

from keras import ops

from keras_bert_blocks.layers.attention import CrossAttention, pick, same_sequence
from keras_bert_blocks.layers.cache import KeyValueCache
from keras_bert_blocks.layers.common import (
    Shape,
    Tensor,
    as_rows,
    first_given,
    serializable,
    shaped_like,
)
from keras_bert_blocks.layers.embeddings import BertEmbeddings
from keras_bert_blocks.layers.transformer_block import TransformerBlock
from keras_bert_blocks.layers.transformer_encoder import TransformerEncoder


@serializable
class DecoderBlock(TransformerBlock):
    """A `TransformerBlock` with cross-attention before its feed-forward network."""

    def build(self, inputs_shape: Shape) -> None:
        super().build(inputs_shape)
        width: Any = inputs_shape[-1]
        self.cross_attention = self._attention(CrossAttention, "cross_attention", inputs_shape)
        self.cross_norm = self._norm("cross_norm", width, self.layer_norm_epsilon)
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
    ) -> Tensor | tuple[Tensor, Tensor]:
        attended, weights = self.attention(
            self._before(self.attention_norm, inputs),
            padding_mask=padding_mask,
            sequence_ids=sequence_ids,
            output_positions=output_positions,
            return_attention_scores=True,
            training=training,
            cache=cache,
        )
        x = pick(inputs, output_positions) + self.attended_dropout(attended, training=training)
        x = self._after(self.attention_norm, x)
        read = self.cross_attention(
            self._before(self.cross_norm, x),
            context,
            context_mask=context_mask,
            attention_mask=same_sequence(sequence_ids, context_sequence_ids, output_positions),
            training=training,
            cache=cache,
        )
        x = self._after(self.cross_norm, x + self.cross_dropout(read, training=training))
        outputs = shaped_like(self._feed_forward(as_rows(x), training), x)
        return (outputs, weights) if return_attention_scores else outputs


@serializable
class TransformerDecoder(TransformerEncoder):
    """A causal stack whose layers also read a context of the same width.

    It takes `TransformerEncoder`'s arguments. For a decoder with no context, as in GPT-2, use that
    with `causal=True`.

    Call arguments:
        inputs, padding_mask, sequence_ids, output_positions, return_hidden_states,
            return_attention_scores, cache: As for `TransformerEncoder`.
        context, context_mask: As for `CrossAttention`.
        context_sequence_ids: With `sequence_ids`, the same numbers for the context's tokens.

    Example:

    ```python
    target, source = keras.random.normal((2, 3, 32)), keras.random.normal((2, 7, 32))
    outputs = TransformerDecoder(num_layers=2, num_heads=4, intermediate_dim=64)(target, source)
    ```
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"causal": True, **kwargs})

    def _block_class(self) -> Any:
        return DecoderBlock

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
    ) -> Any:
        if cache is not None:
            if context_mask is None and context is not None:
                context_mask = ops.ones_like(context[:, :, 0])
            context_mask = cache.fixed(
                "context_mask", functools.partial(ops.cast, context_mask, "int32")
            )
        keras_mask = first_given(mask, inputs_mask)
        arguments = {
            "context": context,
            "context_mask": context_mask,
            "context_sequence_ids": context_sequence_ids,
            "padding_mask": first_given(padding_mask, keras_mask),
            "sequence_ids": sequence_ids,
            "training": training,
        }
        states, scores = self._apply_blocks(
            inputs,
            arguments,
            {"output_positions": output_positions},
            cache,
            return_attention_scores,
        )
        return self._results(states, scores, keras_mask, output_positions, return_hidden_states)


class DecoderEmbeddings(BertEmbeddings):
    """Positions and a norm of its own, on the token table of the encoder's embeddings."""

    def __init__(self, shared: BertEmbeddings, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._shared = types.SimpleNamespace(tokens=shared.token_embedding)  # Saved by its owner.

    def _build_tokens(self) -> int:
        return self.embedding_dim or self.hidden_dim

    def _token_vectors(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self._shared.tokens.look_up(inputs["token_ids"])

    def _project(self, rows: Tensor) -> Tensor:
        return self._shared.tokens.project(rows)
