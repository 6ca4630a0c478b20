"""What the layers have in common."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import keras
import numpy as np
from keras import ops

from bert_blocks.config.layer_rules import check_each

Tensor = Any  # A tensor of whichever backend is active, or a symbolic one.
Size = Any  # The length of an axis: an integer, or a scalar tensor while a graph is traced.
Shape = tuple[int | None, ...]
Activation = str | Callable[[Tensor], Tensor] | None
T = TypeVar("T")
AnyLayer = TypeVar("AnyLayer", bound=keras.Layer)
_about_to_load = contextvars.ContextVar("about_to_load", default=False)
_values_unread = contextvars.ContextVar("values_unread", default=False)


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
    """The base of all our layers. It passes Keras masks on, and has helpers to make sublayers."""

    #: Constructor arguments, kept as attributes of the same name, that `get_config` records.
    config_fields: tuple[str, ...] = ()

    def __init__(self, initializer_range: float = 0.02, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.initializer_range = initializer_range
        self.supports_masking = True

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._arguments()}

    def _arguments(self) -> dict[str, Any]:
        """The values that the layer was made with, by name."""
        return {name: getattr(self, name) for name in (*self.config_fields, "initializer_range")}

    def _check_arguments(self, optional: Collection[str] = ()) -> None:
        """Refuses a bad value when the layer is made, rather than at its first call.

        Each argument is checked alone, by a rule that goes by its name: sizes are positive integers
        (`num_segments` and `position_offset` may be 0), rates are fractions, flags are booleans,
        and a string is one of its documented choices. Arguments such as `head_dim` may be `None`
        in every layer, and `optional` names those that may be `None` in this layer too.
        """
        check_each(self._arguments(), optional)

    def _initializer(self) -> keras.Initializer:
        if _about_to_load.get():
            return keras.initializers.Zeros()
        # A new one for each weight: a Keras initializer repeats its values when it is reused.
        return keras.initializers.TruncatedNormal(stddev=self.initializer_range)

    def _sublayer(self, cls: type[AnyLayer], name: str, shape: Shape, **arguments: Any) -> AnyLayer:
        """Makes a sublayer with this layer's dtype policy, and builds it for inputs of `shape`."""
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
    ) -> keras.layers.Dense:
        return self._sublayer(
            keras.layers.Dense,
            name,
            (None, inputs),
            units=units,
            activation=activation,
            use_bias=use_bias,
            kernel_initializer=self._initializer(),
        )

    def _norm(self, name: str, width: int, epsilon: float, use_bias: bool = True) -> keras.Layer:
        return self._sublayer(
            keras.layers.LayerNormalization, name, (None, width), epsilon=epsilon, center=use_bias
        )

    def _dropout(self, name: str, rate: float) -> keras.layers.Dropout:
        return self._sublayer(keras.layers.Dropout, name, (None,), rate=rate)


class TracedBlock(Block):
    """A layer whose call arguments, such as `output_positions`, change what it returns."""

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        """The shape of a call on `inputs` alone, which wrappers like `TimeDistributed` ask for."""
        return inputs_shape

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # `keras.Layer` would go by the shape above. Its base class traces `call` instead.
        return keras.Operation.compute_output_spec(self, *args, **kwargs)


def width_of(shape: Shape) -> int:
    """The last axis of a layer's inputs, which sets the shapes of its weights."""
    if shape[-1] is None:
        raise ValueError(f"The last axis of the inputs must be known. Received the shape {shape}.")
    return shape[-1]


@contextlib.contextmanager
def values_unread() -> Iterator[None]:
    """Inside it, layers do not check their inputs' values, as when a graph is traced."""
    token = _values_unread.set(True)
    try:
        yield
    finally:
        _values_unread.reset(token)


def known_values(x: Tensor) -> np.ndarray | None:
    """A tensor's values, or `None` if it is being traced and has none yet."""
    if _values_unread.get():
        return None
    try:
        return ops.convert_to_numpy(x)
    except (TypeError, AttributeError, NotImplementedError, RuntimeError):
        return None


def first_given(*values: T | None) -> T | None:
    """The first that is not `None`. Layers use it to pick among their mask arguments.

    Keras delivers a propagated mask as `mask` when the call has one tensor argument and as
    `inputs_mask` when it has several, so the layers accept both beside `padding_mask`.
    """
    return next((value for value in values if value is not None), None)


def as_rows(x: Tensor) -> Tensor:
    """`[..., H]` to `[rows, H]`, since a 2-D matrix product is the fastest kind everywhere."""
    return ops.reshape(x, (-1, ops.shape(x)[-1]))


def shaped_like(rows: Tensor, reference: Tensor) -> Tensor:
    """Undoes `as_rows`: gives `rows` the leading axes of `reference`."""
    return ops.reshape(rows, (*ops.shape(reference)[:-1], rows.shape[-1]))


def normalized(norm: keras.Layer, x: Tensor) -> Tensor:
    """Applies a norm that was built for rows to a tensor of any rank."""
    return norm(x) if len(x.shape) == 2 else shaped_like(norm(as_rows(x)), x)


def check_positions(name: str, positions: Tensor | None, x: Tensor) -> None:
    """Refuses positions outside `x` `[B, L, ...]`, which would pick from a neighbouring row.

    A graph that is being traced has no values to check, and is given no ops to check them later.
    """
    # PyTorch infers shapes on "meta" tensors, with a made-up length in place of an unknown one.
    if positions is None or not isinstance(x.shape[1], int) or getattr(x, "is_meta", False):
        return
    values, length = known_values(positions), x.shape[1]
    if values is not None and values.size and (values.min() < 0 or values.max() >= length):
        raise ValueError(
            f"`{name}` must be from 0 to {length - 1}, since the inputs have {length} positions. "
            f"Received values from {values.min()} to {values.max()}."
        )


def pick_positions(x: Tensor, positions: Tensor) -> Tensor:
    """Picks `positions` `[B, P]` from `x` `[B, L, ...]`, giving `[B, P, ...]`."""
    batch, length = ops.shape(x)[:2]
    row_starts = ops.arange(batch, dtype="int32")[:, None] * length
    rows = ops.reshape(x, (-1, *ops.shape(x)[2:]))
    return ops.take(rows, ops.cast(positions, "int32") + row_starts, axis=0)


def pick(x: Tensor | None, positions: Tensor | None) -> Tensor:
    """As `pick_positions`, but returns `x` as it is if either is `None`."""
    return x if x is None or positions is None else pick_positions(x, positions)


def with_picked_mask(outputs: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor:
    """Returns `outputs`, computed at `positions` only, with that part of a Keras mask attached.

    Without this, Keras would attach the inputs' whole mask to them, which has another length.
    """
    if mask is None or positions is None:
        return outputs
    picked = pick_positions(mask[:, :, None], positions)[:, :, 0]
    return with_mask(outputs, picked)


def with_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """Returns `x` with `mask` as its Keras mask, which ops drop."""
    if mask is None:
        return x
    return _WithMask(name="with_mask", autocast=False)([x, ops.cast(mask, "bool")])


def plus_keeping_mask(x: Tensor, addend: Tensor) -> Tensor:
    """`x + addend`, with the Keras mask of `x`, which a layer passes on and an op drops."""
    return keras.layers.Activation(lambda x: x + addend, autocast=False, name="plus")(x)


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


def sublayers(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    """The layers inside `layer`. Keras lists them in public only for a `keras.Model`."""
    return layer._flatten_layers(include_self=False, recursive=recursive)


def named_weights(layer: keras.Layer) -> dict[str, keras.Variable]:
    """A built layer's weights by their path inside it, such as `pooler/dense/kernel`."""
    return {weight.path.removeprefix(f"{layer.path}/"): weight for weight in layer.weights}
