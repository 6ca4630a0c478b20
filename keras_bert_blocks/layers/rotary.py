"""Rotary positions (Su et al., 2021)."""

from typing import Any

import numpy as np
from keras import ops

from bert_blocks.config.layer_rules import check_rotary_width
from keras_bert_blocks.layers.common import Block, Shape, Tensor, serializable


@serializable
class RotaryEmbedding(Block):
    """Turns pairs of channels by angles that grow with the position. It has no weights.

    The product of a query and a key that have both been turned depends on how far apart they are,
    and not on where they are. Channel i is paired with channel i + D / 2.

    Args:
        base: The pairs turn at rates from 1 down to about `1 / base` radians a token.

    Call arguments:
        inputs: `[B, L, D]`, or `[B, L, N, D]` with an axis for the heads. D must be even.
        position_ids: Optional `[B, L]`. The default is 0 to L - 1.

    Example:

    ```python
    queries = RotaryEmbedding(base=10000)(keras.random.normal((2, 7, 4, 8)))
    ```
    """

    config_fields = ("base",)

    def __init__(self, base: float = 10000.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.base = base
        self._check_arguments()

    def build(self, inputs_shape: Shape) -> None:
        if len(inputs_shape) not in (3, 4):
            raise ValueError(f"`inputs` must have 3 or 4 axes. Received the shape {inputs_shape}.")
        check_rotary_width("base", self.base, inputs_shape[-1])

    def call(self, inputs: Tensor, position_ids: Tensor | None = None) -> Tensor:
        if position_ids is None:
            position_ids = ops.arange(ops.shape(inputs)[1], dtype="int32")
        return rotate(inputs, self.base, position_ids, token_axis=1)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape


def rotate(x: Tensor, base: float, position_ids: Tensor, token_axis: int) -> Tensor:
    """Turns the channels of `x`, its last axis, by `position_ids`, which are `[L]` or `[B, L]`."""
    shape = [-1] + [1] * (len(x.shape) - 1)
    shape[token_axis] = ops.shape(x)[token_axis]
    # The angles are in float32 whatever the policy, since half precision cannot tell late positions
    # apart. The powers are rounded to float32 before they are inverted, as in PyTorch: over
    # thousands of tokens, a difference in their last bit shows in the outputs.
    rates = 1 / (base ** (np.arange(0, x.shape[-1], 2) / x.shape[-1])).astype("float32")
    angles = ops.reshape(ops.cast(position_ids, "float32"), shape) * rates
    cosines, sines = (ops.cast(wave(angles), x.dtype) for wave in (ops.cos, ops.sin))
    first, second = ops.split(x, 2, axis=-1)
    return ops.concatenate([first * cosines - second * sines, second * cosines + first * sines], -1)
