"""Activations by name."""

from collections.abc import Callable

import keras
from keras import ops

from keras_bert_blocks.layers.common import Activation, Tensor


@keras.saving.register_keras_serializable("keras_bert_blocks")
def gelu(x: Tensor) -> Tensor:
    """The exact GELU, written with `Erf`: TensorFlow's own uses `Erfc`, which ONNX lacks."""
    # Other backends keep Keras's GELU. So does bfloat16, which has too few digits for `1 + erf`:
    # for clearly negative `x` that sum would round to 0.
    if keras.backend.backend() != "tensorflow" or x.dtype == "bfloat16":
        return ops.gelu(x, approximate=False)
    # Keep the factors in this order: it is the pattern that TensorFlow fuses into the matrix
    # product before it, and that TFLite's converter turns into one op.
    return 0.5 * x * (1.0 + ops.erf(x * 0.5**0.5))


@keras.saving.register_keras_serializable("keras_bert_blocks")
def gelu_approximate(x: Tensor) -> Tensor:
    """GELU in its tanh form, as ALBERT and GPT-2 were trained with."""
    return ops.gelu(x, approximate=True)


def get_activation(activation: Activation) -> Callable[[Tensor], Tensor]:
    """As `keras.activations.get`, but with the two GELUs above."""
    if activation == "gelu_approximate":
        return gelu_approximate
    function = keras.activations.get(activation)
    return gelu if function is keras.activations.gelu else function
