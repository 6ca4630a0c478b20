"""A stack of Transformer layers, which may share weights."""

from typing import Any

from bert_blocks.config.bert_config import LAYER_OPTIONS, BertConfig
from bert_blocks.config.layer_rules import check_stack_options
from keras_bert_blocks.layers.cache import KeyValueCache
from keras_bert_blocks.layers.common import (
    Activation,
    Block,
    Shape,
    Tensor,
    arguments_of,
    first_given,
    serializable,
    width_of,
)
from keras_bert_blocks.layers.depths import set_depth
from keras_bert_blocks.layers.stack import Stack, StackOutputs
from keras_bert_blocks.layers.transformer_block import TransformerBlock
from keras_bert_blocks.layers.variants.convolution import Convolution
from keras_bert_blocks.layers.variants.distances import DistanceBias, DistanceVectors
from keras_bert_blocks.layers.variants.mobilebert import BottleneckBlock

#: The options with which a sequence cannot be computed a few tokens at a time.
_NEED_THE_WHOLE_SEQUENCE = "bottleneck_dim relative_attention conv_kernel_size"


@serializable
class TransformerEncoder(Stack):
    """`num_layers` Transformer blocks in a row: `[B, L, H]` to `[B, L, H]`.

    `blocks` holds the distinct blocks: one per group with `sharing="all"`, otherwise one per layer.
    Layers that share only a part keep their own norms.

    The options combine freely, except as follows. Anything else is refused with a `ValueError`.

    - `num_groups` must divide `num_layers`, and above 1 needs some `sharing`.
    - Shared layers must be alike: `sharing="all"` and `"attention"` take no `attention_pattern`
      with both letters, and `"all"` takes no `embedding_norm`.
    - `embedding_norm` needs `pre_norm`, and either rotary base needs heads of even width.
    - `relative_attention` takes no `causal`, `attention_window` or rotary base. Its
      `relative_buckets` are even and at least 4, and `max_relative_distance` is at least
      `relative_buckets // 4 + 2`.
    - `conv_kernel_size` must be odd, and takes no `causal`.
    - `num_feed_forwards` above 1 needs a `bottleneck_dim`, which `num_heads` must divide. That
      shares `"all"` or `"none"`, and takes no `causal`, `pre_norm`, `head_dim`, `embedding_norm`,
      `attention_window`, rotary base, `relative_attention`, `conv_kernel_size`,
      `gated_feed_forward` or `use_bias=False`.
    - A call with a `cache` takes no `bottleneck_dim`, `relative_attention` or `conv_kernel_size`.

    Args:
        num_layers: Layers applied, whether or not they share weights.
        num_heads: Attention heads. Must divide the width of the inputs, unless there is a
            `head_dim`.
        intermediate_dim: Width inside the feed-forward network.
        head_dim: Width of each head. By default the heads divide the inputs' width among them.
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
        embedding_norm: With `pre_norm`, leaves out the norm before the first layer's attention,
            because the embeddings have already normalized the inputs (ModernBERT).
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
        padding_mask: Optional `[B, L]`, true at real tokens. The default is the inputs' Keras
            mask, which Keras itself passes as `mask` or `inputs_mask`.
        attention_mask: Optional `[B, L, L]`, true where a query (axis 1) may read a key (axis 2).
        sequence_ids: Optional `[B, L]`. Tokens read only those with the same number.
        output_positions: Optional `[B, P]`. The last layer computes only these positions.
        return_hidden_states: Also return a list of the inputs and each layer's output.
        return_attention_scores: Also return a list of each layer's weights, `[B, N, L, L]`.
        cache: Optional `KeyValueCache` of the tokens before `inputs`, which are then added to it.
        few_outputs: A hint that P is a small part of L, which saves work and changes no result.
        position_ids: Optional `[B, L]`, for the `rotary_base`. By default they count from 0, or on
            from the tokens in the `cache`.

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
            recompute=recompute,
            **kwargs,
        )
        self.head_dim = head_dim
        self.causal = causal
        self.pre_norm = pre_norm
        self.bottleneck_dim = bottleneck_dim
        self.num_feed_forwards = num_feed_forwards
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
        self._check_arguments(optional=["hidden_dim"])
        check_stack_options(self._arguments())  # The combinations in the class's docstring.
        if bottleneck_dim:  # `LAYER_OPTIONS` are the rest of what that says a bottleneck lacks.
            self._refuse("A bottleneck layer", "causal pre_norm head_dim " + LAYER_OPTIONS)

    config_fields = arguments_of(__init__)

    def _refuse(self, kind_of_layer: str, names: str) -> None:
        """Refuses any of the options in `names`, separated by spaces, that is not at its default.

        `BertConfig` has the same defaults as `__init__`, and as a dataclass holds them by name.
        """
        given, defaults = self._arguments(), vars(BertConfig)
        for name in names.split():
            if given[name] != defaults[name]:
                raise ValueError(f"{kind_of_layer} takes no `{name}`. Leave it out.")

    def build(self, inputs_shape: Shape) -> None:
        super().build(inputs_shape)
        epsilon, use_bias = self.layer_norm_epsilon, self.use_bias
        if self.pre_norm:
            self.final_norm = self._norm("final_norm", width_of(inputs_shape), epsilon, use_bias)
        settings = {"dropout": self.dropout, "epsilon": epsilon, "use_bias": use_bias}
        buckets = {"buckets": self.relative_buckets, "max_distance": self.max_relative_distance}
        if self.relative_attention == "bias":
            self.distances = self._sublayer(
                DistanceBias, "distances", inputs_shape, num_heads=self.num_heads, **buckets
            )
        elif self.relative_attention == "disentangled":
            self.distances = self._sublayer(
                DistanceVectors, "distances", inputs_shape, **buckets, **settings
            )
        if self.conv_kernel_size:
            kernel = {"size": self.conv_kernel_size, "activation": self.activation}
            self.convolution = self._sublayer(
                Convolution, "convolution", inputs_shape, **kernel, **settings
            )
        for part in (self.distances, self.convolution):
            if part is not None:
                set_depth(part, self.num_layers)  # The first layer already uses them.

    def _make_block(self, layer: int, name: str) -> Block:
        if self.bottleneck_dim:
            return self._block_of(BottleneckBlock, name)
        return self._block_of(TransformerBlock, name, **self._options_at(layer))

    def _options_at(self, layer: int) -> dict[str, Any]:
        """The options of a block that depend on its place in the stack."""
        is_local = self.attention_pattern[layer % len(self.attention_pattern)] == "L"
        local_base = self.local_rotary_base or self.rotary_base
        return {
            "embedding_norm": self.embedding_norm and layer == 0,
            "attention_window": self.attention_window if is_local else None,
            "rotary_base": local_base if is_local else self.rotary_base,
        }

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
    ) -> StackOutputs:
        if cache is not None:
            self._refuse("With a `cache`, a stack", _NEED_THE_WHOLE_SEQUENCE)
        keras_mask = first_given(mask, inputs_mask)
        padding_mask = first_given(padding_mask, keras_mask)
        distances = None if self.distances is None else self.distances(inputs, training=training)
        x, states, scores = inputs, [inputs], []
        for layer in range(self.num_layers):
            # A layer reads all the tokens of the one below, so only the last may leave some out.
            is_last = layer == self.num_layers - 1
            positions = output_positions if is_last else None
            x, weights = self._run_block(
                layer,
                x,
                return_attention_scores,
                padding_mask=padding_mask,
                attention_mask=attention_mask,
                sequence_ids=sequence_ids,
                position_ids=position_ids,
                distances=distances,
                output_positions=positions,
                few_outputs=few_outputs and is_last,
                cache=None if cache is None else cache.part(layer),
                training=training,
            )
            if self.convolution is not None and layer == 0:
                x = self.convolution(
                    inputs, x, padding_mask, sequence_ids, positions, training=training
                )
            states.append(self._finish(x, keras_mask, positions) if is_last else x)
            scores.append(weights)
        return self._outputs(states, scores, return_hidden_states, return_attention_scores)
