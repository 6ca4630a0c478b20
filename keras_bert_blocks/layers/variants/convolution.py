"""The convolution beside DeBERTa-v2's first layer."""

from typing import Any

from keras import ops

from keras_bert_blocks.layers.activations import get_activation
from keras_bert_blocks.layers.common import (
    Activation,
    Block,
    Shape,
    Tensor,
    as_rows,
    pick,
    shaped_like,
    width_of,
    with_picked_mask,
)


class Convolution(Block):
    """Convolves a stack's `inputs`, adds that to its first layer's `outputs`, and normalizes.

    Padding and other packed sequences are not neighbours.
    """

    def __init__(
        self,
        size: int,
        activation: Activation,
        dropout: float,
        epsilon: float,
        use_bias: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size, self.activation, self.dropout = size, activation, dropout
        self.epsilon, self.use_bias = epsilon, use_bias

    def build(self, inputs_shape: Shape) -> None:
        width = width_of(inputs_shape)
        self.dense = self._dense("dense", self.size * width, width, use_bias=self.use_bias)
        self.dense_dropout = self._dropout("dropout", self.dropout)
        self.norm = self._norm("norm", width, self.epsilon, self.use_bias)

    def call(
        self,
        inputs: Tensor,
        outputs: Tensor,
        padding_mask: Tensor | None = None,
        sequence_ids: Tensor | None = None,
        output_positions: Tensor | None = None,
        training: bool | None = None,
        inputs_mask: Tensor | None = None,
    ) -> Tensor:
        length, reach = ops.shape(inputs)[1], self.size // 2
        # Only tokens of the same group are neighbours: each sequence is a group, and padding is 0.
        groups = ops.ones(ops.shape(inputs)[:2], "int32")
        if sequence_ids is not None:
            groups += ops.cast(sequence_ids, "int32")
        if padding_mask is not None:
            groups *= ops.cast(padding_mask, "int32")
        groups = ops.expand_dims(groups, -1)
        margins = [(0, 0), (reach, reach), (0, 0)]
        padded, padded_groups = ops.pad(inputs, margins), ops.pad(groups, margins)
        # Each tap is the row shifted by one more place, and a dense layer weighs them all.
        taps = [
            padded[:, i : i + length]
            * ops.cast(ops.equal(padded_groups[:, i : i + length], groups), padded.dtype)
            for i in range(self.size)
        ]
        taps = pick(ops.stack(taps, axis=-1), output_positions)
        x = self.dense(ops.reshape(taps, (-1, self.size * inputs.shape[-1])))
        x = get_activation(self.activation)(self.dense_dropout(x, training=training))
        x = shaped_like(self.norm(as_rows(outputs) + x), outputs)
        return with_picked_mask(x, inputs_mask, output_positions)
