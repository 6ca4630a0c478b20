"""What the layers have in common."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
from keras import ops

from bert_blocks.config.input_names import standard_inputs as standard_inputs

Tensor = Any  # A tensor of whichever backend is active, or a symbolic one.
Shape = tuple[int | None, ...]
Activation = str | Callable[[Tensor], Tensor] | None
T = TypeVar("T")
_about_to_load = contextvars.ContextVar("about_to_load", default=False)


def serializable(cls: type[T]) -> type[T]:
    """Lets `keras.saving.load_model` find the class without custom objects."""
    return keras.saving.register_keras_serializable("keras_bert_blocks")(cls)


@contextlib.contextmanager
def about_to_load() -> Iterator[None]:
    """Blocks built inside it skip drawing random weights, which takes longer than loading."""
    token = _about_to_load.set(True)
    try:
        yield
    finally:
        _about_to_load.reset(token)


def arguments_of(constructor: Callable[..., None]) -> tuple[str, ...]:
    """The names in a signature, between `self` and `**kwargs`."""
    return tuple(inspect.signature(constructor).parameters)[1:-1]


class Block(keras.layers.Layer):
    """A layer that passes masks on and gives its sublayers its own dtype policy."""

    #: Constructor arguments, kept as attributes of the same name, that `get_config` records.
    config_fields: tuple[str, ...] = ()

    def __init__(self, initializer_range: float = 0.02, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.initializer_range = initializer_range
        self.supports_masking = True

    def get_config(self) -> dict[str, Any]:
        names = (*self.config_fields, "initializer_range")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _initializer(self) -> keras.Initializer:
        if _about_to_load.get():
            return keras.initializers.Zeros()
        # A new one for each weight: a Keras initializer repeats its values when it is reused.
        return keras.initializers.TruncatedNormal(stddev=self.initializer_range)

    def _sublayer(self, cls: Any, name: str, shape: Shape, **arguments: Any) -> Any:
        """Makes and builds a sublayer."""
        if issubclass(cls, Block):
            arguments["initializer_range"] = self.initializer_range
        layer = cls(name=name, dtype=self.dtype_policy, **arguments)
        layer.build(shape)
        layer.trainable = self.trainable
        return layer

    def _dense(
        self,
        name: str,
        inputs: int,
        units: int,
        activation: Activation = None,
        use_bias: bool = True,
    ) -> Any:
        return self._sublayer(
            keras.layers.Dense,
            name,
            (None, inputs),
            units=units,
            activation=activation,
            use_bias=use_bias,
            kernel_initializer=self._initializer(),
        )

    def _norm(self, name: str, width: int, epsilon: float, use_bias: bool = True) -> Any:
        return self._sublayer(
            keras.layers.LayerNormalization, name, (None, width), epsilon=epsilon, center=use_bias
        )

    def _dropout(self, name: str, rate: float) -> Any:
        return self._sublayer(keras.layers.Dropout, name, (None,), rate=rate)


def first_given(*masks: Tensor | None) -> Tensor | None:
    """Picks among a layer's mask arguments.

    Keras delivers a propagated mask as `mask` when the call has one tensor argument and as
    `inputs_mask` when it has several, so the layers accept both beside `padding_mask`.
    """
    return next((mask for mask in masks if mask is not None), None)


def as_rows(x: Tensor) -> Tensor:
    """`[..., H]` to `[rows, H]`, since a 2-D matrix product is the fastest kind everywhere."""
    return ops.reshape(x, (-1, ops.shape(x)[-1]))


def shaped_like(rows: Tensor, reference: Tensor) -> Tensor:
    """Undoes `as_rows`."""
    return ops.reshape(rows, (*ops.shape(reference)[:-1], rows.shape[-1]))


def normalized(norm: Any, x: Tensor) -> Tensor:
    """Applies a norm that was built for rows to a tensor of any rank."""
    return norm(x) if len(x.shape) == 2 else shaped_like(norm(as_rows(x)), x)


def pick_positions(x: Tensor, positions: Tensor) -> Tensor:
    """Picks `positions` `[B, P]` from `x` `[B, L, ...]`, giving `[B, P, ...]`."""
    batch, length = ops.shape(x)[:2]
    row_starts = ops.arange(batch, dtype="int32")[:, None] * length
    rows = ops.reshape(x, (-1, *ops.shape(x)[2:]))
    return ops.take(rows, ops.cast(positions, "int32") + row_starts, axis=0)


def pick(x: Tensor | None, positions: Tensor | None) -> Any:
    return x if x is None or positions is None else pick_positions(x, positions)


def pick_mask(outputs: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor:
    """Gives `outputs`, computed at `positions` only, the matching part of a Keras mask."""
    if mask is None or positions is None:
        return outputs
    picked = pick_positions(mask[:, :, None], positions)[:, :, 0]
    return _WithMask(autocast=False)([outputs, picked])


def in_float32(outputs: Any) -> Any:
    """Casts every tensor in a structure, and keeps their masks, which `ops.cast` would drop."""

    def cast(x: Tensor) -> Tensor:
        if keras.backend.standardize_dtype(x.dtype) == "float32":
            return x
        return keras.layers.Activation("linear", dtype="float32")(x)

    return keras.tree.map_structure(cast, outputs)


class _WithMask(keras.layers.Layer):
    """`compute_mask` is Keras's only public way to attach a mask to a tensor."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        return inputs[0]

    def compute_mask(self, inputs: list[Tensor], previous_mask: Any = None) -> Tensor:
        return inputs[1]


def named_weights(layer: keras.Layer) -> dict[str, keras.Variable]:
    """A built layer's weights by their path inside it, such as `pooler/dense/kernel`."""
    return {weight.path.removeprefix(f"{layer.path}/"): weight for weight in layer.weights}
