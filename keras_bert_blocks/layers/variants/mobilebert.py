"""MobileBERT's blocks (Sun et al., 2020): wide between the layers and narrow inside them."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_bert_blocks.layers.common import (
    Activation,
    Block,
    Shape,
    Tensor,
    arguments_of,
    as_rows,
    check_positions,
    first_given,
    pick,
    serializable,
    shaped_like,
    width_of,
    with_picked_mask,
)
from keras_bert_blocks.layers.embeddings import BertEmbeddings
from keras_bert_blocks.layers.feed_forward import FeedForward
from keras_bert_blocks.layers.masks import all_of, real_keys, same_sequence
from keras_bert_blocks.layers.scoring import (
    dot_products,
    join_heads,
    masked_softmax,
    mix_values,
    split_heads,
)
from keras_bert_blocks.layers.variants.old_configs import DropsUnusedArguments


@serializable
class NoNorm(Block):
    """A layer norm's scale and shift, without the statistics that are slow on phones."""

    def build(self, inputs_shape: Shape) -> None:
        self.gamma = self.add_weight(name="gamma", shape=inputs_shape[-1:], initializer="ones")
        self.beta = self.add_weight(name="beta", shape=inputs_shape[-1:], initializer="zeros")

    def call(self, inputs: Tensor) -> Tensor:
        return inputs * self.gamma + self.beta

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape


@serializable
class TrigramEmbeddings(BertEmbeddings):
    """`BertEmbeddings` that project each token together with its two neighbours, and use NoNorm.

    Padding and other packed sequences are not neighbours, so a text's result does not depend on
    its batch.
    """

    def _build_tokens(self) -> int:
        width = self.embedding_dim or self.hidden_dim
        self.token_embedding = self._token_table(None, width)
        self.trigram_dense = self._dense("trigram_dense", 3 * width, self.hidden_dim)
        return self.hidden_dim

    def _norm(self, name: str, width: int, epsilon: float, use_bias: bool = True) -> keras.Layer:
        return self._sublayer(NoNorm, name, (None, width))

    def _token_vectors(self, inputs: Mapping[str, Tensor]) -> Tensor:
        x = super()._token_vectors(inputs)
        # Only tokens of the same group are neighbours: each sequence is a group, and padding is 0.
        group = ops.ones_like(inputs["token_ids"], dtype="int32")
        group *= ops.cast(inputs.get("sequence_ids", 0) + 1, "int32")
        group *= ops.cast(inputs.get("padding_mask", 1), "int32")
        if self.mask_zero and "padding_mask" not in inputs:
            group *= ops.cast(ops.not_equal(inputs["token_ids"], 0), "int32")
        group = ops.expand_dims(group, -1)
        padded_x, padded_group = (ops.pad(each, [(0, 0), (1, 1), (0, 0)]) for each in (x, group))
        after, before = (
            padded_x[:, side] * ops.cast(ops.equal(padded_group[:, side], group), x.dtype)
            for side in (slice(2, None), slice(None, -2))
        )
        return shaped_like(self.trigram_dense(as_rows(ops.concatenate([after, x, before], -1))), x)


class BottleneckAttention(Block):
    """Queries and keys come through a shared bottleneck, and values from the wide inputs."""

    def __init__(self, num_heads: int, bottleneck_dim: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.bottleneck_dim = bottleneck_dim
        self.dropout = dropout

    def build(self, inputs_shape: Shape) -> None:
        wide, narrow = width_of(inputs_shape), self.bottleneck_dim
        self.narrow_dense = self._dense("narrow_dense", wide, narrow)
        self.narrow_norm = self._sublayer(NoNorm, "narrow_norm", (None, narrow))
        self.query_key = self._dense("query_key", narrow, 2 * narrow)
        self.value = self._dense("value", wide, narrow)
        self.output_dense = self._dense("output_dense", narrow, narrow)
        self.weights_dropout = self._dropout("dropout", self.dropout)

    def call(
        self,
        inputs: Tensor,
        attention_mask: Tensor | None,
        output_positions: Tensor | None,
        training: bool | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the narrow outputs and the weights. The mask has a row for each output."""
        rows = as_rows(inputs)
        query_key = shaped_like(self.query_key(self.narrow_norm(self.narrow_dense(rows))), inputs)
        query, key = ops.split(query_key, 2, axis=-1)
        value = shaped_like(self.value(rows), inputs)
        query, key, value = (
            split_heads(x, self.num_heads) for x in (pick(query, output_positions), key, value)
        )
        weights = masked_softmax(dot_products(query, key), attention_mask)
        mixed = mix_values(self.weights_dropout(weights, training=training), value)
        return join_heads(mixed, self.num_heads, self.output_dense), weights


@serializable
class BottleneckBlock(DropsUnusedArguments):
    """Narrows its inputs, attends, applies several feed-forward networks, and widens again."""

    def __init__(
        self,
        num_heads: int,
        intermediate_dim: int,
        bottleneck_dim: int,
        num_feed_forwards: int,
        activation: Activation,
        dropout: float,
        attention_dropout: float | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.intermediate_dim = intermediate_dim
        self.bottleneck_dim = bottleneck_dim
        self.num_feed_forwards = num_feed_forwards
        self.activation = activation
        self.dropout = dropout
        self.attention_dropout = attention_dropout

    config_fields = arguments_of(__init__)

    def build(self, inputs_shape: Shape) -> None:
        wide, narrow = width_of(inputs_shape), self.bottleneck_dim
        self.narrow_dense = self._dense("narrow_dense", wide, narrow)
        self.narrow_norm = self._sublayer(NoNorm, "narrow_norm", (None, narrow))
        self.attention = self._sublayer(
            BottleneckAttention,
            "attention",
            inputs_shape,
            num_heads=self.num_heads,
            bottleneck_dim=narrow,
            dropout=first_given(self.attention_dropout, self.dropout),
        )
        self.attention_norm = self._sublayer(NoNorm, "attention_norm", (None, narrow))
        # The last network is named as in an ordinary block, so one checkpoint table serves both.
        names = [*(f"inner_{n}" for n in range(self.num_feed_forwards - 1)), "feed_forward"]
        sizes = {"intermediate_dim": self.intermediate_dim, "activation": self.activation}
        self.networks = [self._sublayer(FeedForward, n, (None, narrow), **sizes) for n in names]
        self.norms = [self._sublayer(NoNorm, f"{name}_norm", (None, narrow)) for name in names]
        self.widen_dense = self._dense("widen_dense", narrow, wide)
        self.widen_norm = self._sublayer(NoNorm, "widen_norm", (None, wide))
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
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        # A stack passes these to any block. Here they have no effect.
        position_ids: Tensor | None = None,
        few_outputs: bool = False,
        distances: None = None,
        cache: None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        check_positions("output_positions", output_positions, inputs)
        keras_mask = first_given(mask, inputs_mask)
        readable = all_of(
            real_keys(first_given(padding_mask, keras_mask)),
            pick(attention_mask, output_positions),
            same_sequence(sequence_ids, sequence_ids, output_positions),
        )
        attended, weights = self.attention(inputs, readable, output_positions, training=training)
        inputs = pick(inputs, output_positions)
        wide = as_rows(inputs)
        x = self.attention_norm(self.narrow_norm(self.narrow_dense(wide)) + as_rows(attended))
        for network, norm in zip(self.networks, self.norms, strict=True):
            x = norm(x + network(x))
        x = self.widen_norm(wide + self.output_dropout(self.widen_dense(x), training=training))
        outputs = with_picked_mask(shaped_like(x, inputs), keras_mask, output_positions)
        return (outputs, weights) if return_attention_scores else outputs
