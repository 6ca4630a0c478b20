"""The networks that a block applies to each position by itself."""

from typing import Any

from keras import ops

from keras_bert_blocks.layers.activations import get_activation
from keras_bert_blocks.layers.common import Activation, Block, Shape, Tensor, serializable, width_of


@serializable
class FeedForward(Block):
    """Widens `[rows, H]`, applies the activation and narrows again."""

    config_fields = ("intermediate_dim", "activation", "use_bias")

    def __init__(
        self,
        intermediate_dim: int,
        activation: Activation = "gelu",
        *,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.use_bias = use_bias
        self.intermediate_dim = intermediate_dim
        self.activation = activation
        self._activate = get_activation(activation)
        self._check_arguments()

    def build(self, inputs_shape: Shape) -> None:
        width, units, bias = width_of(inputs_shape), self.intermediate_dim, self.use_bias
        # The activation is the dense layer's own, because only then does TensorFlow fuse the tanh
        # form of GELU into the matrix product.
        self.intermediate_dense = self._dense(
            "intermediate_dense", width, units, self._activate, use_bias=bias
        )
        self.output_dense = self._dense("output_dense", units, width, use_bias=bias)

    def call(self, inputs: Tensor) -> Tensor:
        return self.output_dense(self.intermediate_dense(inputs))

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape


@serializable
class GatedFeedForward(FeedForward):
    """A feed-forward network whose units are each multiplied by a gate: `[..., H]` to `[..., H]`.

    With `"gelu"` it is GeGLU, as in ModernBERT, and with `"silu"` SwiGLU (Shazeer, 2020).

    Args:
        intermediate_dim: The number of units, and of gates.
        activation: Applied to the units: `"gelu_approximate"` or any Keras activation.
        use_bias: Whether the two dense layers have biases.

    Example:

    ```python
    outputs = GatedFeedForward(48, "silu")(keras.random.normal((2, 7, 32)))
    ```
    """

    def build(self, inputs_shape: Shape) -> None:
        width, units, bias = width_of(inputs_shape), self.intermediate_dim, self.use_bias
        self.units_and_gates = self._dense("units_and_gates", width, 2 * units, use_bias=bias)
        self.output_dense = self._dense("output_dense", units, width, use_bias=bias)

    def call(self, inputs: Tensor) -> Tensor:
        units, gates = ops.split(self.units_and_gates(inputs), 2, axis=-1)
        return self.output_dense(self._activate(units) * gates)
