"""Attention from one sequence to another."""

import functools
from typing import Any

from keras import ops

from bert_blocks import checks
from keras_bert_blocks.layers.cache import KeyValueCache
from keras_bert_blocks.layers.common import (
    Shape,
    Tensor,
    TracedBlock,
    as_rows,
    first_given,
    serializable,
    shaped_like,
    width_of,
)
from keras_bert_blocks.layers.fused_attention import attend_fused, can_fuse
from keras_bert_blocks.layers.masks import all_of, real_keys
from keras_bert_blocks.layers.scoring import (
    dot_products,
    join_heads,
    masked_softmax,
    mix_values,
    split_heads,
)


@serializable
class CrossAttention(TracedBlock):
    """Attention from one sequence to another, as from a decoder to its encoder.

    Args:
        num_heads: Attention heads. Must divide the width of the inputs.
        dropout: Rate on the attention weights.

    Call arguments:
        inputs: The queries' `[B, L, H]`.
        context: What they read, `[B, S, width]`. It may be left out once `cache` has seen it.
        context_mask: Optional `[B, S]`, true at real tokens. The default is the context's Keras
            mask. A `cache` keeps the mask of its first call.
        attention_mask: Optional `[B, L, S]`, true where a query may read a token.
        return_attention_scores: Whether to return the weights `[B, N, L, S]` too.
        cache: Optional `KeyValueCache`, so that the context is projected only once. Consecutive
            rows of `inputs`, such as the beams of a search, may then share a row of the context.

    Example:

    ```python
    target, source = keras.random.normal((2, 3, 32)), keras.random.normal((2, 7, 32))
    outputs = CrossAttention(num_heads=4)(target, source)
    ```
    """

    config_fields = ("num_heads", "dropout")
    use_bias = True

    def __init__(self, num_heads: int, *, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.dropout = dropout
        #: A decoder turns this off, because it caches one mask for all its layers.
        self.caches_mask = True
        self._check_arguments()

    def build(self, inputs_shape: Shape, context_shape: Shape | None = None) -> None:
        width, context_width = width_of(inputs_shape), width_of(context_shape or inputs_shape)
        checks.check_divides("num_heads", self.num_heads, "hidden_dim", width)
        self.query = self._dense("query", width, width, use_bias=self.use_bias)
        self.key_value = self._dense("key_value", context_width, 2 * width, use_bias=self.use_bias)
        self.output_dense = self._dense("output_dense", width, width, use_bias=self.use_bias)
        self.weights_dropout = self._dropout("dropout", self.dropout)

    def call(
        self,
        inputs: Tensor,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if context is None and cache is None:
            raise ValueError("Pass `context`, the sequence to attend to.")
        sizes = {x.shape[0] for x in (inputs, context) if x is not None}
        if cache is None and len(sizes) > 1 and all(isinstance(size, int) for size in sizes):
            raise ValueError(f"`inputs` and `context` need the same batch size. Received: {sizes}")
        if cache is not None and self.caches_mask:
            context_mask = first_given(context_mask, cached_mask(cache, context, context_mask))
        query, key, value = self._project(inputs, context, cache or KeyValueCache())
        mask = all_of(real_keys(context_mask), attention_mask)
        if (
            cache is None
            and not return_attention_scores
            and can_fuse(self.compute_dtype, self.dropout, training)
        ):
            mixed, weights = attend_fused(query, key, value, mask), None
        else:
            weights = masked_softmax(dot_products(query, key), mask)
            mixed = mix_values(self.weights_dropout(weights, training=training), value)
        outputs = join_heads(mixed, self.num_heads, self.output_dense)
        outputs = shaped_like(as_rows(outputs), inputs)  # Each beam gets its own row back.
        return (outputs, weights) if return_attention_scores else outputs

    def _project(self, inputs: Tensor, context: Tensor, cache: KeyValueCache) -> list[Tensor]:
        """The queries from `inputs`, and the keys and values from `context`, split into heads."""

        @functools.cache  # One product gives both, and neither is computed if `cache` has them.
        def key_and_value() -> list[Tensor]:
            both = shaped_like(self.key_value(as_rows(context)), context)
            return [split_heads(x, self.num_heads) for x in ops.split(both, 2, axis=-1)]

        key = cache.computed_once("key", lambda: key_and_value()[0])
        value = cache.computed_once("value", lambda: key_and_value()[1])
        # Beams that share a row of the context become one longer row of queries.
        query = ops.reshape(self.query(as_rows(inputs)), (ops.shape(key)[0], -1, inputs.shape[-1]))
        return [split_heads(query, self.num_heads), key, value]


def cached_mask(cache: KeyValueCache, context: Tensor | None, mask: Tensor | None) -> Tensor:
    """The context's mask from the first call with `cache`, since later ones may leave both out."""

    def first_mask() -> Tensor:
        if context is None:
            raise ValueError("Pass `context`, the sequence to attend to: `cache` has not seen it.")
        return ops.cast(ops.ones_like(context[:, :, 0]) if mask is None else mask, "int32")

    return cache.computed_once("context_mask", first_mask)
