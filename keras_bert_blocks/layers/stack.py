"""What the encoder, the decoder and XLNet's stack have in common."""

from typing import Any

import keras

from bert_blocks.config.layer_rules import check_each, check_sharing
from keras_bert_blocks.layers.activations import get_activation
from keras_bert_blocks.layers.common import (
    Activation,
    Block,
    Shape,
    Tensor,
    TracedBlock,
    arguments_of,
    normalized,
    with_picked_mask,
)
from keras_bert_blocks.layers.depths import set_depth
from keras_bert_blocks.layers.recompute import call_recomputed

#: The last layer's output, or a tuple of it and the lists of hidden states and attention weights.
StackOutputs = Tensor | tuple[Tensor, ...]


class Stack(TracedBlock):
    """Makes blocks, shares weights among them and runs one. A subclass's `call` loops over them.

    `TransformerEncoder` describes the arguments.
    """

    pre_norm = False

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
        recompute: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_layers = num_layers
        self.num_heads = num_heads
        self.intermediate_dim = intermediate_dim
        self.hidden_dim = hidden_dim
        self.sharing = sharing
        self.num_groups = num_groups
        self.activation = activation
        self.dropout = dropout
        self.attention_dropout = attention_dropout
        self.layer_norm_epsilon = layer_norm_epsilon
        self.recompute = recompute
        # The parts beside the blocks, which `build` makes if the options call for them.
        self.final_norm: keras.Layer | None = None
        self.distances: keras.Layer | None = None
        self.convolution: keras.Layer | None = None
        own = (*Stack.config_fields, "initializer_range")  # A subclass checks what it adds.
        check_each({name: vars(self)[name] for name in own}, optional=["hidden_dim"])
        check_sharing(sharing, num_groups, num_layers)
        get_activation(activation)  # Refuses an unknown name.

    config_fields = arguments_of(__init__)

    @property
    def layers_per_group(self) -> int:
        """How many consecutive layers share weights."""
        return 1 if self.sharing == "none" else self.num_layers // self.num_groups

    def block_at(self, layer: int) -> keras.Layer:
        """Returns the block that layer number `layer` applies."""
        return self.blocks[layer // self.layers_per_group if self.sharing == "all" else layer]

    def build(self, inputs_shape: Shape) -> None:
        if self.hidden_dim not in (None, inputs_shape[-1]):
            raise ValueError(
                f"`hidden_dim` is {self.hidden_dim} but the inputs are {inputs_shape[-1]} wide. "
                "Project them first, or leave `hidden_dim` out."
            )
        blocks: list[Block] = []
        for layer in range(self.num_layers):
            shares_with_previous = layer % self.layers_per_group > 0
            if shares_with_previous and self.sharing == "all":
                continue
            block = self._make_block(layer, name=f"block_{len(blocks)}")
            if shares_with_previous and self.sharing == "attention":
                block.attention = blocks[-1].attention
            if shares_with_previous and self.sharing == "feed_forward":
                block.feed_forward = blocks[-1].feed_forward
            block.build(inputs_shape)
            blocks.append(block)
        self.blocks = blocks
        self.output_shape = tuple(inputs_shape)  # For `summary(expand_nested=True)`.
        for layer in range(self.num_layers):
            set_depth(self.block_at(layer), self.num_layers - layer)

    def _make_block(self, layer: int, name: str) -> Block:
        """The block for layer number `layer`, not yet built."""
        raise NotImplementedError

    def _block_of(self, cls: type[Block], name: str, **changes: Any) -> Block:
        """A block that takes the stack's own value for each of its arguments but the `changes`."""
        own = self._arguments()
        arguments = {field: own[field] for field in (*cls.config_fields, "initializer_range")}
        return cls(
            name=name, dtype=self.dtype_policy, trainable=self.trainable, **arguments | changes
        )

    def _run_block(
        self, layer: int, x: Tensor, return_attention_scores: bool, **arguments: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Returns one layer's output, and its attention weights if they are asked for."""
        block = self.block_at(layer)
        if return_attention_scores:
            return block(x, return_attention_scores=True, **arguments)
        if self.recompute and arguments["training"]:
            return call_recomputed(block, x, arguments), None
        return block(x, **arguments), None

    def _outputs(
        self,
        states: list[Tensor],
        scores: list[Tensor | None],
        return_hidden_states: bool,
        return_attention_scores: bool,
    ) -> StackOutputs:
        """The last of the `states`, followed by each list that the caller asked for."""
        lists = [states] * return_hidden_states + [scores] * return_attention_scores
        return (states[-1], *lists) if lists else states[-1]

    def _finish(self, x: Tensor, keras_mask: Tensor | None, positions: Tensor | None) -> Tensor:
        """Gives the last block's output any final norm, and the Keras mask of its `positions`."""
        if self.final_norm is not None:
            x = normalized(self.final_norm, x)
        return with_picked_mask(x, keras_mask, positions)
