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
)
from keras_bert_blocks.layers.scope import AttentionScope


class Convolution(Block):
    """Adds what each token's neighbours say to the first layer's output.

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
        width: Any = inputs_shape[-1]
        self.dense = self._dense("dense", self.size * width, width, use_bias=self.use_bias)
        self.dense_dropout = self._dropout("dropout", self.dropout)
        self.norm = self._norm("norm", width, self.epsilon, self.use_bias)

    def call(
        self, inputs: Tensor, outputs: Tensor, scope: AttentionScope, training: bool | None = None
    ) -> Tensor:
        length, reach = ops.shape(inputs)[1], self.size // 2
        groups = ops.ones(ops.shape(inputs)[:2], "int32")  # Padding is group 0.
        if scope.sequence_ids is not None:
            groups += ops.cast(scope.sequence_ids, "int32")
        if scope.padding_mask is not None:
            groups *= ops.cast(scope.padding_mask, "int32")
        groups = ops.expand_dims(groups, -1)
        wide, wide_groups = (ops.pad(x, [(0, 0), (reach, reach), (0, 0)]) for x in (inputs, groups))
        taps = [
            wide[:, i : i + length]
            * ops.cast(ops.equal(wide_groups[:, i : i + length], groups), wide.dtype)
            for i in range(self.size)
        ]
        taps = pick(ops.stack(taps, axis=-1), scope.output_positions)
        x = self.dense(ops.reshape(taps, (-1, self.size * inputs.shape[-1])))
        x = get_activation(self.activation)(self.dense_dropout(x, training=training))
        return shaped_like(self.norm(as_rows(outputs) + x), outputs)
