"""A stack of Transformer layers, which may share weights."""

import dataclasses
from typing import Any

import keras

from bert_blocks import checks
from bert_blocks.config.bert_config import LAYER_OPTIONS, BertConfig
from bert_blocks.config.layer_rules import (
    attention_width,
    check_bottleneck,
    check_layer_options,
    check_sharing,
)
from keras_bert_blocks.layers.cache import KeyValueCache
from keras_bert_blocks.layers.common import (
    Activation,
    Block,
    Shape,
    Tensor,
    arguments_of,
    first_given,
    normalized,
    pick_mask,
    serializable,
)
from keras_bert_blocks.layers.recompute import call_recomputed
from keras_bert_blocks.layers.scope import AttentionScope
from keras_bert_blocks.layers.transformer_block import TransformerBlock
from keras_bert_blocks.layers.variants.convolution import Convolution
from keras_bert_blocks.layers.variants.distances import DistanceBias, DistanceVectors
from keras_bert_blocks.layers.variants.mobilebert import BottleneckBlock


@serializable
class TransformerEncoder(Block):
    """`num_layers` Transformer blocks in a row: `[B, L, H]` to `[B, L, H]`.

    `blocks` holds the distinct blocks: one per group with `sharing="all"`, otherwise one per layer.
    Layers that share only a part keep their own norms.

    Args:
        num_layers: Layers applied, whether or not they share weights.
        num_heads: Attention heads. Must divide the width of the inputs, unless there is a
            `head_dim`.
        intermediate_dim: Width inside the feed-forward network.
        head_dim: Width of each head. By default the heads divide the inputs' width among them.
        activation: That network's: `"gelu_approximate"` or any Keras activation.
        dropout: Rate on the output of each sublayer.
        attention_dropout: Rate on the attention weights. `None` means `dropout`.
        layer_norm_epsilon: Added to the variance in each layer norm.
        hidden_dim: Optional width that the inputs must have.
        sharing: What layers share: `"none"`, `"all"`, `"attention"` or `"feed_forward"`.
        num_groups: Runs of consecutive layers that each share one set of weights.
        recompute: Whether training saves memory by computing each layer again in the backward pass.
        causal: Whether a token reads only itself and those before it.
        pre_norm: Whether norms come before their sublayers, with one more to end the stack.
        embedding_norm: With `pre_norm`, whether the inputs come straight from the embeddings'
            norm, so that the first layer's attention needs none of its own.
        attention_window: If given, a local layer reads only this many tokens to each side.
        attention_pattern: Which layers are local (`L`) and which global (`G`), repeated as needed.
        rotary_base: If given, queries and keys are turned by a `RotaryEmbedding` with this base.
        local_rotary_base: The base in local layers. `None` means `rotary_base`.
        relative_attention: `"bias"` adds a learned score for each head and distance (MPNet), and
            `"disentangled"` a vector for each distance, which queries and keys score (DeBERTa).
        relative_buckets: How many groups the distances fall into. Far ones share a group.
        max_relative_distance: The distance beyond which all are alike.
        conv_kernel_size: If given, a convolution this wide over the inputs is added to the first
            layer's output (DeBERTa-v2).
        gated_feed_forward: Whether the feed-forward network is a `GatedFeedForward`.
        use_bias: Whether dense layers and norms have biases.
        bottleneck_dim: Optional narrower width inside each layer, as in MobileBERT.
        num_feed_forwards: Feed-forward networks in each such layer.

    Call arguments:
        inputs: `[B, L, H]`.
        padding_mask: Optional `[B, L]`, true at real tokens. The default is the Keras mask.
        attention_mask: Optional `[B, L, L]`, true where a query (axis 1) may read a key (axis 2).
        sequence_ids: Optional `[B, L]`. Tokens read only those with the same number.
        output_positions: Optional `[B, P]`. The last layer computes only these positions.
        return_hidden_states: Also return a list of the inputs and each layer's output.
        return_attention_scores: Also return a list of each layer's weights, `[B, N, L, L]`.
        cache: Optional `KeyValueCache` of the tokens before `inputs`, which are then added to it.
        few_outputs: A hint that P is a small part of L, which saves work and changes no result.
        position_ids: Optional `[B, L]`, for the `rotary_base`. The default is 0 to L - 1.

    Returns:
        The last layer's output, or a tuple of it and the lists asked for, in the order above.

    Example:

    ```python
    albert = TransformerEncoder(num_layers=6, num_heads=4, intermediate_dim=128, sharing="all")
    outputs, states = albert(keras.random.normal((2, 7, 32)), return_hidden_states=True)
    ```
    """

    def __init__(
        self,
        num_layers: int,
        num_heads: int,
        intermediate_dim: int,
        *,
        head_dim: int | None = None,
        hidden_dim: int | None = None,
        sharing: str = "none",
        num_groups: int = 1,
        activation: Activation = "gelu",
        dropout: float = 0.1,
        attention_dropout: float | None = None,
        layer_norm_epsilon: float = 1e-12,
        causal: bool = False,
        pre_norm: bool = False,
        bottleneck_dim: int | None = None,
        num_feed_forwards: int = 1,
        recompute: bool = False,
        embedding_norm: bool = False,
        attention_window: int | None = None,
        attention_pattern: str = "L",
        rotary_base: float | None = None,
        local_rotary_base: float | None = None,
        gated_feed_forward: bool = False,
        use_bias: bool = True,
        relative_attention: str | None = None,
        relative_buckets: int = 32,
        max_relative_distance: int = 128,
        conv_kernel_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        checks.check_integer("num_layers", num_layers)
        checks.check_integer("num_heads", num_heads)
        check_sharing(sharing, num_groups, num_layers)
        check_bottleneck(bottleneck_dim, num_feed_forwards, num_heads, sharing)
        if bottleneck_dim and (causal or pre_norm):
            raise ValueError("Bottleneck layers can be neither `causal` nor `pre_norm`.")
        if hidden_dim is not None:
            attention_width(hidden_dim, num_heads, head_dim)
        self.num_layers = num_layers
        self.num_heads = num_heads
        self.head_dim = head_dim
        self.intermediate_dim = intermediate_dim
        self.hidden_dim = hidden_dim
        self.sharing = sharing
        self.num_groups = num_groups
        self.activation = activation
        self.dropout = dropout
        self.attention_dropout = attention_dropout
        self.layer_norm_epsilon = layer_norm_epsilon
        self.causal = causal
        self.pre_norm = pre_norm
        self.bottleneck_dim = bottleneck_dim
        self.num_feed_forwards = num_feed_forwards
        self.recompute = recompute
        self.embedding_norm = embedding_norm
        self.attention_window = attention_window
        self.attention_pattern = attention_pattern
        self.rotary_base = rotary_base
        self.local_rotary_base = local_rotary_base
        self.gated_feed_forward = gated_feed_forward
        self.use_bias = use_bias
        self.relative_attention = relative_attention
        self.relative_buckets = relative_buckets
        self.max_relative_distance = max_relative_distance
        self.conv_kernel_size = conv_kernel_size
        check_layer_options(self, head_dim)
        if bottleneck_dim:
            self._refuse_options("A bottleneck layer")

    config_fields = arguments_of(__init__)

    @property
    def layers_per_group(self) -> int:
        """How many consecutive layers share weights."""
        return 1 if self.sharing == "none" else self.num_layers // self.num_groups

    def block_at(self, layer: int) -> Any:
        """Returns the block that layer number `layer` applies."""
        return self.blocks[layer // self.layers_per_group if self.sharing == "all" else layer]

    def _refuse_options(self, kind: str) -> None:
        for name in LAYER_OPTIONS.split():
            if getattr(self, name) != getattr(BertConfig, name):
                raise ValueError(f"{kind} takes no `{name}`. Leave it out.")

    def _own_arguments(self, layer: int) -> dict[str, Any]:
        """Those in which one layer differs from the others."""
        is_local = self.attention_pattern[layer % len(self.attention_pattern)] == "L"
        return {
            "embedding_norm": self.embedding_norm and layer == 0,
            "attention_window": self.attention_window if is_local else None,
            "rotary_base": (is_local and self.local_rotary_base) or self.rotary_base,
        }

    def _block_class(self) -> Any:
        return BottleneckBlock if self.bottleneck_dim else TransformerBlock

    def build(self, inputs_shape: Shape) -> None:
        if self.hidden_dim not in (None, inputs_shape[-1]):
            raise ValueError(
                f"`hidden_dim` is {self.hidden_dim} but the inputs are {inputs_shape[-1]} wide. "
                "Project them first, or leave `hidden_dim` out."
            )
        block_class = self._block_class()
        names = (*block_class.config_fields, "initializer_range", "trainable")
        arguments = {name: getattr(self, name) for name in names}
        blocks: list[TransformerBlock] = []
        for layer in range(self.num_layers):
            shares = layer % self.layers_per_group > 0
            if shares and self.sharing == "all":
                continue
            name = f"block_{len(blocks)}"
            block = block_class(
                name=name, dtype=self.dtype_policy, **arguments | self._own_arguments(layer)
            )
            if shares:
                setattr(block, self.sharing, getattr(blocks[-1], self.sharing))
            block.build(inputs_shape)
            blocks.append(block)
        self.blocks = blocks
        self.output_shape = tuple(inputs_shape)  # For `summary(expand_nested=True)`.
        if self.pre_norm:
            width: Any = inputs_shape[-1]
            self.final_norm = self._norm(
                "final_norm", width, self.layer_norm_epsilon, self.use_bias
            )
        for layer in range(self.num_layers):
            set_depth(self.block_at(layer), self.num_layers - layer)
        self._build_shared_parts(inputs_shape)

    def _build_shared_parts(self, shape: Shape) -> None:
        sizes = {"buckets": self.relative_buckets, "max_distance": self.max_relative_distance}
        common: dict[str, Any] = {
            "dropout": self.dropout,
            "epsilon": self.layer_norm_epsilon,
            "use_bias": self.use_bias,
        }
        own: dict[str, Any]
        if self.relative_attention:
            is_bias = self.relative_attention == "bias"
            cls, own = (
                (DistanceBias, {"num_heads": self.num_heads})
                if is_bias
                else (DistanceVectors, common)
            )
            self.distances = self._sublayer(cls, "distances", shape, **sizes, **own)
            set_depth(self.distances, self.num_layers)
        if size := self.conv_kernel_size:
            own = {"size": size, "activation": self.activation}
            self.convolution = self._sublayer(Convolution, "convolution", shape, **own, **common)
            set_depth(self.convolution, self.num_layers)

    def call(
        self,
        inputs: Tensor,
        padding_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        sequence_ids: Tensor | None = None,
        output_positions: Tensor | None = None,
        return_hidden_states: bool = False,
        return_attention_scores: bool = False,
        training: bool | None = None,
        cache: KeyValueCache | None = None,
        few_outputs: bool = False,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Any:
        keras_mask = first_given(mask, inputs_mask)
        padding_mask = first_given(padding_mask, keras_mask)
        scope = AttentionScope(
            padding_mask, attention_mask, sequence_ids, output_positions, cache, few_outputs
        )
        scope = dataclasses.replace(scope, position_ids=position_ids)
        states, scores = self._apply_blocks(
            inputs, scope, return_attention_scores, training=training
        )
        return self._results(states, scores, keras_mask, output_positions, return_hidden_states)

    def with_distances(
        self, scope: AttentionScope, inputs: Tensor, training: bool | None = False
    ) -> AttentionScope:
        """Adds what every layer's `relative_attention` reads."""
        if not (kind := self.relative_attention):
            return scope
        distances = self.distances(inputs, training=training)
        return dataclasses.replace(scope, relative_attention=kind, distances=distances)

    def _apply_blocks(
        self, inputs: Tensor, scope: AttentionScope, with_scores: bool, **arguments: Any
    ) -> tuple[list[Tensor], list[Tensor]]:
        states, scores, scope = (
            [inputs],
            [],
            self.with_distances(scope, inputs, arguments["training"]),
        )
        for layer in range(self.num_layers):
            arguments["scope"] = scope.for_layer(layer, is_last=layer == self.num_layers - 1)
            x, weights = self._apply_block(layer, states[-1], arguments, with_scores)
            if self.conv_kernel_size and layer == 0:
                x = self.convolution(inputs, x, **arguments)
            states.append(x)
            scores += [weights] * with_scores
        return states, scores

    def _apply_block(
        self, layer: int, x: Tensor, arguments: dict[str, Any], with_scores: bool
    ) -> tuple[Tensor, Tensor | None]:
        block = self.block_at(layer)
        if with_scores:
            return block(x, return_attention_scores=True, **arguments)
        if self.recompute and arguments["training"]:
            return call_recomputed(block, x, arguments), None
        return block(x, **arguments), None

    def _results(
        self,
        states: list[Tensor],
        scores: list[Tensor],
        mask: Tensor | None,
        output_positions: Tensor | None,
        with_states: bool,
    ) -> Any:
        if self.pre_norm:
            states[-1] = normalized(self.final_norm, states[-1])
        outputs = pick_mask(states[-1], mask, output_positions)
        extras = [states] * with_states + [scores] * bool(scores)
        return (outputs, *extras) if extras else outputs


def set_depth(layer: keras.Layer, layers_below_head: int) -> None:
    """Marks a layer's weights for the optimizer's layer-wise rate decay."""
    for weight in layer.weights:
        weight.layers_below_head = layers_below_head
