"""XLNet's blocks (Yang et al., 2019): relative attention, memory and a second stream."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bert_blocks.layers.cache import KeyValueCache
from keras_bert_blocks.layers.common import (
    Activation,
    Block,
    Shape,
    Size,
    Tensor,
    arguments_of,
    as_rows,
    check_positions,
    first_given,
    known_values,
    pick,
    pick_positions,
    serializable,
    shaped_like,
    width_of,
)
from keras_bert_blocks.layers.cross_attention import CrossAttention
from keras_bert_blocks.layers.feed_forward import FeedForward
from keras_bert_blocks.layers.masks import all_of, real_keys, same_sequence
from keras_bert_blocks.layers.scoring import (
    dot_products,
    join_heads,
    masked_softmax,
    mix_values,
    split_heads,
)
from keras_bert_blocks.layers.stack import Stack, StackOutputs
from keras_bert_blocks.layers.variants.old_configs import DropsUnusedArguments


@serializable
class RelativeAttention(CrossAttention):
    """Scores a key by its content, by its distance, and by whether its segment is the query's.

    Call arguments:
        inputs, context, attention_mask: As for `CrossAttention`.
        query_columns: `[B, L]`. Where each query stands among the context's tokens.
        segment_ids: Optional `[B, S]`, for the context's tokens.
    """

    use_bias = False

    def build(self, inputs_shape: Shape, context_shape: Shape | None = None) -> None:
        super().build(inputs_shape)
        width = width_of(inputs_shape)
        self.distance_dense = self._dense("distance_dense", width, width, use_bias=False)
        heads = (self.num_heads, width // self.num_heads)
        self.content_bias, self.distance_bias, self.segment_bias = (
            self.add_weight(name=f"{name}_bias", shape=heads, initializer=self._initializer())
            for name in ("content", "distance", "segment")
        )
        self.segment_keys = self.add_weight(
            name="segment_keys", shape=(2, *heads), initializer=self._initializer()
        )

    def call(  # type: ignore[override]
        self,
        inputs: Tensor,
        context: Tensor,
        query_columns: Tensor,
        segment_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        training: bool | None = None,
    ) -> tuple[Tensor, Tensor]:
        query, key, value = self._project(inputs, context, KeyValueCache())
        scores = dot_products(query + ops.expand_dims(self.content_bias, 1), key)
        scores += self._distance_scores(query, query_columns, ops.shape(context)[1])
        if segment_ids is not None:
            scores += self._segment_scores(query, query_columns, segment_ids)
        weights = masked_softmax(scores, attention_mask)
        mixed = mix_values(self.weights_dropout(weights, training=training), value)
        return join_heads(mixed, self.num_heads, self.output_dense), weights

    def _segment_scores(self, query: Tensor, query_columns: Tensor, segment_ids: Tensor) -> Tensor:
        """A query has one score for the keys of its own segment, and one for all the others."""
        keys = ops.expand_dims(ops.transpose(self.segment_keys, (1, 0, 2)), 0)
        both = dot_products(query + ops.expand_dims(self.segment_bias, 1), keys)
        if_same, if_other = ops.split(both, 2, axis=-1)
        same = ops.cast(same_sequence(segment_ids, segment_ids, query_columns), both.dtype)
        return if_other + (if_same - if_other) * ops.expand_dims(same, 1)

    def _distance_scores(self, query: Tensor, query_columns: Tensor, length: Size) -> Tensor:
        """Scores every distance that can occur once, and then gives each key its own."""
        width = self.num_heads * query.shape[-1]
        distances = ops.cast(ops.arange(2 * length, dtype="int32") - (length - 1), "float32")
        rates = (10000 ** -(np.arange(0, width, 2) / width)).astype("float32")
        angles = ops.expand_dims(distances, 1) * rates
        keys = self.distance_dense(ops.concatenate([ops.sin(angles), ops.cos(angles)], axis=-1))
        keys = split_heads(ops.expand_dims(keys, 0), self.num_heads)
        scores = dot_products(query + ops.expand_dims(self.distance_bias, 1), keys)
        scores = ops.reshape(ops.transpose(scores, (0, 2, 3, 1)), (-1, 2 * length, self.num_heads))
        key_columns = ops.arange(length, dtype="int32")
        wanted = ops.reshape(query_columns, (-1, 1)) - key_columns + (length - 1)
        shape = (*ops.shape(query_columns), length, self.num_heads)
        return ops.transpose(ops.reshape(pick_positions(scores, wanted), shape), (0, 3, 1, 2))


@serializable
class RelativeBlock(DropsUnusedArguments):
    """As a `TransformerBlock`, with a `RelativeAttention`, whose call arguments it takes."""

    def __init__(
        self,
        num_heads: int,
        intermediate_dim: int,
        activation: Activation,
        dropout: float,
        attention_dropout: float | None,
        layer_norm_epsilon: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.intermediate_dim = intermediate_dim
        self.activation = activation
        self.dropout = dropout
        self.attention_dropout = attention_dropout
        self.layer_norm_epsilon = layer_norm_epsilon
        # A stack that shares one of these between its blocks sets it before the block is built.
        self.attention: keras.Layer = None
        self.feed_forward: keras.Layer = None

    config_fields = arguments_of(__init__)

    def build(self, inputs_shape: Shape) -> None:
        width = width_of(inputs_shape)
        if self.attention is None:
            rate = first_given(self.attention_dropout, self.dropout)
            self.attention = self._sublayer(
                RelativeAttention, "attention", inputs_shape, num_heads=self.num_heads, dropout=rate
            )
        self.attention_norm = self._norm("attention_norm", width, self.layer_norm_epsilon)
        if self.feed_forward is None:
            sizes = {"intermediate_dim": self.intermediate_dim, "activation": self.activation}
            self.feed_forward = self._sublayer(FeedForward, "feed_forward", (None, width), **sizes)
        self.feed_forward_norm = self._norm("feed_forward_norm", width, self.layer_norm_epsilon)
        self.attended_dropout = self._dropout("attended_dropout", self.dropout)
        self.output_dropout = self._dropout("output_dropout", self.dropout)

    def call(
        self,
        inputs: Tensor,
        context: Tensor,
        query_columns: Tensor,
        segment_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        attended, weights = self.attention(
            inputs, context, query_columns, segment_ids, attention_mask, training=training
        )
        x = as_rows(inputs) + self.attended_dropout(as_rows(attended), training=training)
        x = self.attention_norm(x)
        x = self.feed_forward_norm(x + self.output_dropout(self.feed_forward(x), training=training))
        outputs = shaped_like(x, inputs)
        return (outputs, weights) if return_attention_scores else outputs


@serializable
class RelativeEncoder(DropsUnusedArguments, Stack):
    """XLNet's stack, which needs no position or segment embeddings: `[B, L, H]` to `[B, L, H]`.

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

    Call arguments:
        inputs: `[B, L, H]`.
        padding_mask: Optional `[B, L]`, true at real tokens. The default is the inputs' Keras
            mask, which Keras itself passes as `mask` or `inputs_mask`.
        sequence_ids: Optional `[B, L]`. Tokens read only those with the same number.
        output_positions: Optional `[B, P]`. The last layer computes only these positions.
        return_hidden_states: Also return a list of the inputs and each layer's output.
        return_attention_scores: Also return a list of each layer's weights, `[B, N, L, L]`.
        segment_ids: Optional `[B, L]`. Only whether two are equal matters.
        memory: Optional list of each layer's inputs `[B, M, H]` for the text before, that is, all
            but the last of its hidden states, from a call without `target_positions`. Every token
            reads all of it, it counts as segment 0, and it gets no gradient.
        attention_mask: Optional `[B, L, L]`, true where a query may read a key, for instance in a
            permuted order. A token always reads itself.
        target_positions: Optional `[B, P]`. Gives the second stream `[B, P, H]` instead, which
            knows these positions but reads their tokens only where `attention_mask` allows. The
            hidden states are then that stream's too. Any `output_positions` must be the same.

    Example:

    ```python
    xlnet = RelativeEncoder(num_layers=2, num_heads=4, intermediate_dim=64)
    _, states = xlnet(keras.random.normal((2, 7, 32)), return_hidden_states=True)
    outputs = xlnet(keras.random.normal((2, 5, 32)), memory=states[:-1])
    ```
    """

    def _make_block(self, layer: int, name: str) -> Block:
        return self._block_of(RelativeBlock, name)

    def build(self, inputs_shape: Shape) -> None:
        super().build(inputs_shape)
        self.target_embedding = self.add_weight(
            name="target_embedding", shape=(1, 1, inputs_shape[-1]), initializer=self._initializer()
        )

    def call(
        self,
        inputs: Tensor,
        padding_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        sequence_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
        memory: list[Tensor] | None = None,
        target_positions: Tensor | None = None,
        output_positions: Tensor | None = None,
        return_hidden_states: bool = False,
        return_attention_scores: bool = False,
        training: bool | None = None,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
    ) -> StackOutputs:
        if memory is not None and len(memory) != self.num_layers:
            raise ValueError(f"`memory` needs {self.num_layers} tensors, one for each layer.")
        check_positions("output_positions", output_positions, inputs)
        check_positions("target_positions", target_positions, inputs)
        if output_positions is not None and target_positions is not None:
            outputs, targets = known_values(output_positions), known_values(target_positions)
            if outputs is not None and targets is not None and not np.array_equal(outputs, targets):
                raise ValueError("`target_positions` choose the outputs. Drop `output_positions`.")
        keras_mask = first_given(mask, inputs_mask)
        batch, length = ops.shape(inputs)[:2]
        columns = ops.arange(length, dtype="int32") + ops.zeros((batch, 1), "int32")
        readable = all_of(
            ops.ones((batch, length, length), "int32"),
            real_keys(first_given(padding_mask, keras_mask)),
            same_sequence(sequence_ids, sequence_ids),
            attention_mask,
        )
        readable_or_self = ops.logical_or(readable, same_sequence(columns, columns))
        memory_length = 0 if memory is None else ops.shape(memory[0])[1]
        if memory is not None and segment_ids is not None:
            segment_ids = ops.pad(segment_ids, [(0, 0), (memory_length, 0)])

        def run(
            layer: int, x: Tensor, context: Tensor, positions: Tensor | None, allowed: Tensor
        ) -> tuple[Tensor, Tensor | None]:
            """Runs a block on `x`, which stands at `positions` or else at all of them."""
            forbidden = 1 - pick(ops.cast(allowed, "int32"), positions)
            own_columns = columns if positions is None else ops.cast(positions, "int32")
            return self._run_block(
                layer,
                x,
                return_attention_scores,
                context=context,
                query_columns=own_columns + memory_length,
                segment_ids=segment_ids,
                # `pad` adds zeros for the memory's columns, so none of those is forbidden.
                attention_mask=1 - ops.pad(forbidden, [(0, 0), (0, 0), (memory_length, 0)]),
                training=training,
            )

        # The content stream has a state for each token. The second stream has one for each target,
        # which starts without its token. Both read the content stream of the layer below.
        content, states, scores = inputs, [inputs], []
        if target_positions is not None:
            output_positions = target_positions
            states = [0 * pick_positions(inputs, target_positions) + self.target_embedding]
        for layer in range(self.num_layers):
            context, is_last = content, layer == self.num_layers - 1
            if memory is not None:
                past = ops.stop_gradient(ops.cast(memory[layer], content.dtype))
                context = ops.concatenate([past, content], axis=1)
            if target_positions is None:
                positions = output_positions if is_last else None
                x, weights = run(
                    layer, pick(content, positions), context, positions, readable_or_self
                )
                content = x
            else:
                x, weights = run(layer, states[-1], context, target_positions, readable)
                if not is_last:
                    content, _ = run(layer, content, context, None, readable_or_self)
            states.append(self._finish(x, keras_mask, output_positions) if is_last else x)
            scores.append(weights)
        return self._outputs(states, scores, return_hidden_states, return_attention_scores)
