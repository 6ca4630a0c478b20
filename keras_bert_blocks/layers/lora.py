"""Low-rank adapters (LoRA; Hu et al., 2021) on the dense layers of any block."""

import contextlib
from collections.abc import Mapping
from typing import TypeVar

import keras
import numpy as np
from keras import ops

from keras_bert_blocks.layers.common import Shape, Tensor, sublayers

# The adapters' product is scaled by this number over the rank, so that one rate suits every rank.
_ALPHA = 32
Key = TypeVar("Key")


class AdaptedDense(keras.Layer):
    """Stands in for a built `dense` layer, and adds `x A B` to its `x W`.

    Keras's `enable_lora` computes `x (W + A B)` instead. That needs a gradient as large as `W`,
    which is a third of the work of training.
    """

    def __init__(self, dense: keras.layers.Dense, rank: int) -> None:
        super().__init__(name=dense.name, dtype=dense.dtype_policy)
        self.dense, self.units, self.scale = dense, dense.units, _ALPHA / rank
        # The activation applies to the sum, so it moves from the dense layer to this one.
        self.activation, dense.activation = dense.activation, keras.activations.linear
        #: `export/own_model.py` sets this while it has put `merged_kernel` in the place of the
        #: dense layer's own kernel, so that the adapters are not added twice.
        self.is_merged = False
        self.supports_masking = True
        width = dense.kernel.shape[0]
        first = keras.initializers.RandomUniform(-(width**-0.5), width**-0.5)
        self.lora_a = self.add_weight((width, rank), first, name="lora_a")
        self.lora_b = self.add_weight((rank, self.units), "zeros", name="lora_b")
        self.built = True

    @property
    def adapters(self) -> list[keras.Variable]:
        return [self.lora_a, self.lora_b]

    def call(self, inputs: Tensor) -> Tensor:
        x = self.dense(inputs)
        if not self.is_merged:
            x += ops.matmul(ops.matmul(inputs, self.lora_a) * self.scale, self.lora_b)
        return self.activation(x)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return self.dense.compute_output_shape(inputs_shape)

    def merged_kernel(self) -> np.ndarray:
        """`W + A B`, computed in NumPy because an accelerator multiplies with less precision."""
        weights = self.dense.kernel, *self.adapters
        kernel, a, b = (ops.convert_to_numpy(weight).astype("float32") for weight in weights)
        return (kernel + (a * self.scale) @ b).astype(self.dense.kernel.dtype)

    # For code that computes with a dense layer's weights instead of calling it.

    @property
    def kernel(self) -> Tensor:
        if self.is_merged:
            return self.dense.kernel
        return ops.add(self.dense.kernel, ops.matmul(self.lora_a * self.scale, self.lora_b))

    @property
    def bias(self) -> keras.Variable | None:
        return self.dense.bias

    @property
    def use_bias(self) -> bool:
        return self.dense.use_bias

    @property
    def quantization_mode(self) -> str | None:
        return self.dense.quantization_mode


def add_adapters(root: keras.Layer, rank: int) -> None:
    """Adapts every dense layer under `root`.

    Call it from `root.build`, where Keras has `root`'s name scope open. The adapters' paths then
    start with `root`'s, as `named_weights` needs.
    """
    adapted: dict[int, AdaptedDense] = {}
    for owner in [root, *sublayers(root)]:
        # PyTorch keeps a module's sublayers apart from its other attributes.
        for attribute, dense in {**vars(owner), **vars(owner).get("_modules", {})}.items():
            if type(dense) is not keras.layers.Dense:
                continue
            if id(dense) not in adapted:
                # These name scopes put the adapters' paths beside that of the dense layer's kernel.
                with contextlib.ExitStack() as stack:
                    for name in dense.path.removeprefix(f"{root.path}/").split("/")[:-1]:
                        stack.enter_context(keras.name_scope(name))
                    adapted[id(dense)] = AdaptedDense(dense, rank)
            # A built layer refuses new sublayers, so the adapter takes the dense layer's entry in
            # Keras's list of them. That also keeps the order of the weights.
            owner._tracker.replace_tracked_value("layers", dense, adapted[id(dense)])
            setattr(owner, attribute, adapted[id(dense)])


def adapted_layers(root: keras.Layer) -> list[AdaptedDense]:
    return [layer for layer in sublayers(root) if isinstance(layer, AdaptedDense)]


def freeze_all_but_adapters(root: keras.Layer) -> None:
    adapters = {id(weight) for layer in adapted_layers(root) for weight in layer.adapters}
    for weight in root.weights:
        if id(weight) not in adapters:
            weight.trainable = False


def merged(root: keras.Layer, weights: Mapping[Key, keras.Variable]) -> dict[Key, Tensor]:
    """The given `weights` of `root` without its adapters, which are added to their kernels."""
    layers = adapted_layers(root)
    adapters = {id(weight) for layer in layers for weight in layer.adapters}
    owners = {id(layer.dense.kernel): layer for layer in layers}
    return {
        name: owners[id(weight)].merged_kernel() if id(weight) in owners else weight
        for name, weight in weights.items()
        if id(weight) not in adapters
    }
