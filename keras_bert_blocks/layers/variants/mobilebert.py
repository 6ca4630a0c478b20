"""MobileBERT's blocks (Sun et al., 2020): wide between the layers and narrow inside them."""

from collections.abc import Mapping
from typing import Any

from keras import ops

from keras_bert_blocks.layers.attention import MultiHeadSelfAttention
from keras_bert_blocks.layers.common import (
    Block,
    Shape,
    Tensor,
    as_rows,
    serializable,
    shaped_like,
)
from keras_bert_blocks.layers.embeddings import BertEmbeddings, FactorizedEmbedding
from keras_bert_blocks.layers.transformer_block import FeedForward, TransformerBlock


@serializable
class NoNorm(Block):
    """A layer norm's scale and shift, without the statistics that are slow on phones."""

    def build(self, inputs_shape: Shape) -> None:
        self.gamma = self.add_weight(name="gamma", shape=inputs_shape[-1:], initializer="ones")
        self.beta = self.add_weight(name="beta", shape=inputs_shape[-1:], initializer="zeros")

    def call(self, inputs: Tensor) -> Tensor:
        return inputs * self.gamma + self.beta


@serializable
class TrigramEmbeddings(BertEmbeddings):
    """`BertEmbeddings` that project each token together with its two neighbours, and use NoNorm.

    Padding and other packed sequences are not neighbours, so a text's result does not depend on
    its batch.
    """

    def _build_tokens(self) -> int:
        width = self.embedding_dim or self.hidden_dim
        self.token_embedding = self._sublayer(
            FactorizedEmbedding,
            "token_embedding",
            (None, None),
            vocabulary_size=self.vocabulary_size,
            embedding_dim=None,
            hidden_dim=width,
        )
        self.trigram_dense = self._dense("trigram_dense", 3 * width, self.hidden_dim)
        return self.hidden_dim

    def _norm(self, name: str, width: int, epsilon: float, use_bias: bool = True) -> Any:
        return self._sublayer(NoNorm, name, (None, width))

    def _token_vectors(self, inputs: Mapping[str, Tensor]) -> Tensor:
        x = super()._token_vectors(inputs)
        # Only tokens of the same group count as neighbours. Padding is group 0.
        group = ops.ones_like(inputs["token_ids"], dtype="int32")
        for name in ("sequence_ids", "padding_mask"):
            group *= ops.cast(inputs.get(name, 1), "int32")
        if self.mask_zero and "padding_mask" not in inputs:
            group *= ops.cast(ops.not_equal(inputs["token_ids"], 0), "int32")
        group = ops.expand_dims(group, -1)
        wide_x, wide_group = (ops.pad(each, [(0, 0), (1, 1), (0, 0)]) for each in (x, group))
        after, before = (
            wide_x[:, side] * ops.cast(ops.equal(wide_group[:, side], group), x.dtype)
            for side in (slice(2, None), slice(None, -2))
        )
        return shaped_like(self.trigram_dense(as_rows(ops.concatenate([after, x, before], -1))), x)


@serializable
class BottleneckAttention(MultiHeadSelfAttention):
    """Queries and keys come through a shared bottleneck, and values from the wide inputs."""

    config_fields = (*MultiHeadSelfAttention.config_fields, "bottleneck_dim")

    def __init__(self, num_heads: int, bottleneck_dim: int, **kwargs: Any) -> None:
        super().__init__(num_heads, **kwargs)
        self.bottleneck_dim = bottleneck_dim

    def _build_projections(self, wide: int) -> int:
        narrow = self.bottleneck_dim
        self.narrow_dense = self._dense("narrow_dense", wide, narrow)
        self.narrow_norm = self._sublayer(NoNorm, "narrow_norm", (None, narrow))
        self.query_key = self._dense("query_key", narrow, 2 * narrow)
        self.value = self._dense("value", wide, narrow)
        return narrow

    def _project(self, inputs: Tensor) -> list[Tensor]:
        rows = as_rows(inputs)
        query_key = shaped_like(self.query_key(self.narrow_norm(self.narrow_dense(rows))), inputs)
        return [*ops.split(query_key, 2, axis=-1), shaped_like(self.value(rows), inputs)]


@serializable
class BottleneckBlock(TransformerBlock):
    """Narrows its inputs, attends, applies several feed-forward networks, and widens again."""

    config_fields = (*TransformerBlock.config_fields, "bottleneck_dim", "num_feed_forwards")

    def __init__(
        self, *args: Any, bottleneck_dim: int, num_feed_forwards: int, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.bottleneck_dim = bottleneck_dim
        self.num_feed_forwards = num_feed_forwards

    def build(self, inputs_shape: Shape) -> None:
        wide: Any = inputs_shape[-1]
        narrow = self.bottleneck_dim
        self.narrow_dense = self._dense("narrow_dense", wide, narrow)
        self.narrow_norm = self._sublayer(NoNorm, "narrow_norm", (None, narrow))
        self.attention = self._attention(
            BottleneckAttention, "attention", inputs_shape, bottleneck_dim=narrow
        )
        self.attention_norm: Any = self._sublayer(NoNorm, "attention_norm", (None, narrow))
        # The last network is named as in an ordinary block, so one checkpoint table serves both.
        names = [*(f"inner_{n}" for n in range(self.num_feed_forwards - 1)), "feed_forward"]
        sizes = {"intermediate_dim": self.intermediate_dim, "activation": self.activation}
        self.networks = [self._sublayer(FeedForward, n, (None, narrow), **sizes) for n in names]
        self.norms = [self._sublayer(NoNorm, f"{name}_norm", (None, narrow)) for name in names]
        self.widen_dense = self._dense("widen_dense", narrow, wide)
        self.widen_norm = self._sublayer(NoNorm, "widen_norm", (None, wide))
        self.output_dropout = self._dropout("output_dropout", self.dropout)

    def _after_attention(self, inputs: Tensor, attended: Tensor, training: bool | None) -> Tensor:
        x = self.attention_norm(self.narrow_norm(self.narrow_dense(inputs)) + attended)
        for network, norm in zip(self.networks, self.norms, strict=True):
            x = norm(x + network(x))
        return self.widen_norm(inputs + self.output_dropout(self.widen_dense(x), training=training))
