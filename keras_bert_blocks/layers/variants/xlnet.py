"""XLNet's blocks (Yang et al., 2019): relative attention, memory and a second stream."""

from typing import Any

import numpy as np
from keras import ops

from keras_bert_blocks.layers.cache import KeyValueCache
from keras_bert_blocks.layers.common import (
    Shape,
    Tensor,
    as_rows,
    first_given,
    pick,
    pick_positions,
    serializable,
    shaped_like,
)
from keras_bert_blocks.layers.cross_attention import CrossAttention
from keras_bert_blocks.layers.scope import all_of, for_keys, same_sequence
from keras_bert_blocks.layers.transformer_block import TransformerBlock
from keras_bert_blocks.layers.transformer_encoder import TransformerEncoder


@serializable
class RelativeAttention(CrossAttention):
    """Scores a key by its content, by its distance, and by whether its segment is the query's.

    Call arguments:
        inputs, context, attention_mask: As for `CrossAttention`.
        places: `[B, L]`. Where each query stands among the context's tokens.
        segment_ids: Optional `[B, S]`, for the context's tokens.
    """

    use_bias = False

    def build(self, inputs_shape: Shape, context_shape: Shape | None = None) -> None:
        super().build(inputs_shape)
        width: Any = inputs_shape[-1]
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
        places: Tensor,
        segment_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        training: bool | None = None,
    ) -> tuple[Tensor, Tensor]:
        query, key, value = self._project(inputs, context, KeyValueCache())
        scores = self._score(query + ops.expand_dims(self.content_bias, 1), key)
        scores += self._distance_scores(query, places, ops.shape(context)[1])
        if segment_ids is not None:
            keys = ops.expand_dims(ops.transpose(self.segment_keys, (1, 0, 2)), 0)
            both = self._score(query + ops.expand_dims(self.segment_bias, 1), keys)
            if_same, if_other = ops.split(both, 2, axis=-1)
            same = ops.cast(same_sequence(segment_ids, segment_ids, places), scores.dtype)
            scores += if_other + (if_same - if_other) * ops.expand_dims(same, 1)
        weights = self._weigh(scores, attention_mask)
        return self._mix(weights, value, training), weights

    def _distance_scores(self, query: Tensor, places: Tensor, length: Any) -> Tensor:
        """Scores every distance that can occur once, and then gives each key its own."""
        width = self.num_heads * query.shape[-1]
        distances = ops.cast(ops.arange(2 * length, dtype="int32") - (length - 1), "float32")
        rates = (10000 ** -(np.arange(0, width, 2) / width)).astype("float32")
        angles = ops.expand_dims(distances, 1) * rates
        keys = self.distance_dense(ops.concatenate([ops.sin(angles), ops.cos(angles)], axis=-1))
        keys = self._split_heads(ops.expand_dims(keys, 0))
        scores = self._score(query + ops.expand_dims(self.distance_bias, 1), keys)
        scores = ops.reshape(ops.transpose(scores, (0, 2, 3, 1)), (-1, 2 * length, self.num_heads))
        wanted = ops.reshape(places, (-1, 1)) - ops.arange(length, dtype="int32") + (length - 1)
        shape = (*ops.shape(places), length, self.num_heads)
        return ops.transpose(ops.reshape(pick_positions(scores, wanted), shape), (0, 3, 1, 2))


@serializable
class RelativeBlock(TransformerBlock):
    """A `TransformerBlock` that takes the call arguments of `RelativeAttention`."""

    def _build_attention(self, inputs_shape: Shape) -> Any:
        return self._attention(RelativeAttention, "attention", inputs_shape)

    def call(  # type: ignore[override]
        self,
        inputs: Tensor,
        context: Tensor,
        places: Tensor,
        segment_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        attended, weights = self.attention(
            inputs, context, places, segment_ids, attention_mask, training=training
        )
        x = shaped_like(self._after_attention(as_rows(inputs), as_rows(attended), training), inputs)
        return (x, weights) if return_attention_scores else x


@serializable
class RelativeEncoder(TransformerEncoder):
    """XLNet's stack, which needs no position or segment embeddings: `[B, L, H]` to `[B, L, H]`.

    Args:
        num_layers: Layers applied, whether or not they share weights.
        num_heads: Attention heads. Must divide the width of the inputs.
        intermediate_dim: Width inside the feed-forward network.
        activation: That network's: `"gelu_approximate"` or any Keras activation.
        dropout: Rate on the output of each sublayer.
        attention_dropout: Rate on the attention weights. `None` means `dropout`.
        layer_norm_epsilon: Added to the variance in each layer norm.
        hidden_dim: Optional width that the inputs must have.
        sharing: What layers share: `"none"`, `"all"`, `"attention"` or `"feed_forward"`.
        num_groups: Runs of consecutive layers that each share one set of weights.
        recompute: Whether training saves memory by computing each layer again in the backward pass.
        head_dim, causal, pre_norm, bottleneck_dim, num_feed_forwards: Refused if changed.
        attention_window, attention_pattern, rotary_base, local_rotary_base: Likewise.
        gated_feed_forward, use_bias, embedding_norm: Likewise.
        relative_attention, relative_buckets, max_relative_distance, conv_kernel_size: Likewise.

    Call arguments:
        inputs: `[B, L, H]`.
        padding_mask: Optional `[B, L]`, true at real tokens. The default is the Keras mask.
        sequence_ids: Optional `[B, L]`. Tokens read only those with the same number.
        output_positions: Optional `[B, P]`. The last layer computes only these positions.
        return_hidden_states: Also return a list of the inputs and each layer's output.
        return_attention_scores: Also return a list of each layer's weights, `[B, N, L, L]`.
        segment_ids: Optional `[B, L]`. Only whether two are equal matters.
        memory: Optional list of each layer's inputs `[B, M, H]` for the text before, that is, all
            but the last of its hidden states. Every token reads it, and it gets no gradient.
        attention_mask: Optional `[B, L, L]`, true where a query may read a key, for instance in a
            permuted order. A token always reads itself.
        target_positions: Optional `[B, P]`. Gives the second stream `[B, P, H]` instead, which
            knows these positions but reads their tokens only where `attention_mask` allows.

    Example:

    ```python
    xlnet = RelativeEncoder(num_layers=2, num_heads=4, intermediate_dim=64)
    _, states = xlnet(keras.random.normal((2, 7, 32)), return_hidden_states=True)
    outputs = xlnet(keras.random.normal((2, 5, 32)), memory=states[:-1])
    ```
    """

    def _block_class(self) -> Any:
        if self.causal or self.pre_norm or self.bottleneck_dim:
            raise ValueError(
                "Relative attention takes no `causal`, `pre_norm` or `bottleneck_dim`."
            )
        self._refuse_options("Relative attention")
        return RelativeBlock

    def build(self, inputs_shape: Shape) -> None:
        super().build(inputs_shape)
        self.target_embedding = self.add_weight(
            name="target_embedding", shape=(1, 1, inputs_shape[-1]), initializer=self._initializer()
        )

    def call(  # type: ignore[override]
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
    ) -> Any:
        if memory is not None and len(memory) != self.num_layers:
            raise ValueError(f"`memory` needs {self.num_layers} tensors, one for each layer.")
        keras_mask = first_given(mask, inputs_mask)
        batch, length = ops.shape(inputs)[:2]
        columns = ops.arange(length, dtype="int32") + ops.zeros((batch, 1), "int32")
        readable = all_of(
            ops.ones((batch, length, length), "int32"),
            for_keys(first_given(padding_mask, keras_mask)),
            same_sequence(sequence_ids, sequence_ids, None),
            attention_mask,
        )
        with_self = ops.logical_or(readable, same_sequence(columns, columns, None))
        earlier = 0 if memory is None else ops.shape(memory[0])[1]
        if memory is not None and segment_ids is not None:
            segment_ids = ops.pad(segment_ids, [(0, 0), (earlier, 0)])

        def attend(layer: int, x: Tensor, context: Tensor, at: Tensor | None, rule: Tensor) -> Any:
            """`x` stands at the positions `at`. It reads the memory, and what `rule` allows."""
            rule = pick(ops.cast(rule, "int32"), at)
            arguments = {
                "context": context,
                "places": (columns if at is None else ops.cast(at, "int32")) + earlier,
                "segment_ids": segment_ids,
                "attention_mask": 1 - ops.pad(1 - rule, [(0, 0), (0, 0), (earlier, 0)]),
                "training": training,
            }
            return self._apply_block(layer, x, arguments, return_attention_scores)

        states, scores, content = [inputs], [], inputs
        if target_positions is not None:
            output_positions = target_positions
            states = [0 * pick_positions(inputs, target_positions) + self.target_embedding]
        for layer in range(self.num_layers):
            context, is_last = content, layer == self.num_layers - 1
            if memory is not None:
                past = ops.stop_gradient(ops.cast(memory[layer], content.dtype))
                context = ops.concatenate([past, content], axis=1)
            if target_positions is None:
                at = output_positions if is_last else None
                content, weights = x, _ = attend(layer, pick(content, at), context, at, with_self)
            else:
                x, weights = attend(layer, states[-1], context, target_positions, readable)
                content = (
                    content if is_last else attend(layer, content, context, None, with_self)[0]
                )
            states.append(x)
            scores += [weights] * return_attention_scores
        return self._results(states, scores, keras_mask, output_positions, return_hidden_states)
