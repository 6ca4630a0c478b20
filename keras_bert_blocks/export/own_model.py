"""A user's own Keras model on token inputs, presented to the exports as a task's model is."""

import contextlib
import copy
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from bert_blocks.runtime.network import Limits
from bert_blocks.tasks.custom import CustomTask
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.layers import PositionEmbedding
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.layers.lora import adapted_layers, merged
from keras_bert_blocks.models.encoder import BertEncoder
from keras_bert_blocks.training.distributed_model import DistributedModel

_INPUTS = ("token_ids", "padding_mask", "segment_ids")
# The first pattern that matches an input's name gives its role. `None` is for inputs that no
# tokenizer can supply, which are refused.
_ROLES = {
    "position|decoder|sequence_ids": None,
    "mask": "padding_mask",
    "segment|type": "segment_ids",
    r"token|word|(\b|_)ids?\b": "token_ids",
}
_UNNAMED = re.compile(r"((input_layer|keras_tensor)(_\d+)?)?")
_USUAL_LENGTH = 512


class OwnModel:
    """Works out what `model` takes and gives. It runs the model, so make it inside `on_cpu`.

    Attributes:
        text_task: Its `export_inputs` are those of `token_ids`, `padding_mask` and
            `segment_ids` that the model takes.
        fixed_length: The only length that it takes, or `None`.
    """

    task = CustomTask.name

    def __init__(self, model: keras.Model, tokenizer: Tokenizer | None) -> None:
        self.model = model
        task: Any = CustomTask(self)  # type: ignore[arg-type]
        self.text_task = task
        self._layers = model._flatten_layers()  # Keras has no public way to list nested layers.
        if any(layer.quantization_mode for layer in self._layers):
            raise ValueError(
                "Keras has quantized this model. Export the original: `export_tflite` takes "
                "`quantization`."
            )
        self._structure, self._roles, (batch, length) = _read_inputs(model)
        task.export_inputs = tuple(name for name in _INPUTS if name in self._roles)
        #: In a `float32_copy`, the TensorFlow variables that it computes with.
        self.values: list[Any] = []
        #: The model's own variables that those stand for.
        self.variables: list[keras.Variable] = []
        self.labels = None
        self.fit_record = FitRecord()
        #: Once it has been run, the model's nest of outputs with a name in place of each.
        self.output_names: Any = None

        self.config = Limits(
            vocabulary_size=self._vocabulary_size(tokenizer),
            max_sequence_length=self._position_limit(),
            num_segments=max(self._sizes("num_segments"), default=2),
            decoder_start_token_id=0,
        )
        probe = self.float32_copy()
        # A model that was built by calling it remembers that batch's length, though it may take
        # others, so another length is tried. A Sequential model would run it even if it was
        # declared with `Input((length,))`, which shows in its lack of a batch size.
        is_declared = isinstance(model, keras.Sequential) and batch is None
        is_fixed = length and (is_declared or probe.error_at(length - 1 or 2))
        self.fixed_length = length if is_fixed else None
        if self.fixed_length:
            self.config = dataclasses.replace(self.config, max_sequence_length=self.fixed_length)
        limit = self.config.max_sequence_length
        self.max_length = min(limit, tokenizer.max_length) if tokenizer else limit
        self.tokenizer = tokenizer and tokenizer.limited(self.max_length)

        length = self.fixed_length or min(self.max_length, _USUAL_LENGTH)
        if error := probe.error_at(length):
            names = ", ".join(self.text_task.export_inputs)
            raise ValueError(
                f"The model cannot be run on {names} of {length} tokens; "
                "its own error is above. If it takes fewer, pass `tokenizer=tokenizer.limited(n)`."
            ) from error
        self.options = {"long_text": tokenizer.keep if tokenizer else "head"}
        self.options["outputs"] = probe.output_names

    def _sizes(self, attribute: str, kind: type = keras.Layer) -> list[int]:
        """The values of an integer attribute, in all the layers that have it."""
        sizes = (getattr(x, attribute, None) for x in self._layers if isinstance(x, kind))
        return [size for size in sizes if isinstance(size, int)]

    def _position_limit(self) -> int:
        limits = self._sizes("max_sequence_length")
        limits += self._sizes("sequence_length", PositionEmbedding)
        return min(limits, default=_USUAL_LENGTH)

    def _vocabulary_size(self, tokenizer: Tokenizer | None) -> int:
        sizes = self._sizes("vocabulary_size") + self._sizes("input_dim", keras.layers.Embedding)
        if not sizes and tokenizer is None:
            raise ValueError("The model has no token table that gives its size. Pass `tokenizer=`.")
        needed = tokenizer.vocabulary_size if tokenizer else 0
        if needed > (size := max(sizes, default=needed)):
            raise ValueError(
                f"The tokenizer has {needed} tokens but the model's table has {size} rows. Use the "
                "tokenizer that the model was made for."
            )
        return size

    def error_at(self, length: int) -> Exception | None:
        """What the model raises for inputs of this length, if anything."""
        try:
            outputs = self.serve({name: np.ones((2, length), "int32") for name in _INPUTS})
        except Exception as error:  # The user's own code may raise anything.
            return error
        for name, values in outputs.items():
            if values.shape[:1] != (2,) or values.dtype.name == "string":
                raise ValueError(
                    f"An export's outputs must be numbers, with a row for each text. `{name}` is "
                    f"{values.dtype.name} of shape {values.shape} for two. Leave it out."
                )
        return None

    def count_params(self) -> int:
        return self.model.count_params()

    def float32_copy(self) -> "OwnModel":
        """Only the weights are copied: a subclassed model cannot always be made again."""
        import tensorflow as tf

        other = copy.copy(self)
        variables = self.model.variables
        kept = merged(self.model, dict(enumerate(variables)))
        other.variables = [variables[number] for number in kept]
        arrays = map(keras.ops.convert_to_numpy, kept.values())
        other.values = [tf.Variable(_as_float32(tf.constant(x)), trainable=False) for x in arrays]
        return other

    @contextlib.contextmanager
    def _in_float32(self) -> Iterator[None]:
        """Has the model compute in float32 on the copied weights, and then leaves it as it was."""
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                if layer.compute_dtype in ("float16", "bfloat16"):
                    stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                    layer.dtype_policy = "float32"
            for layer in adapted_layers(self.model):
                stack.callback(setattr, layer, "is_merged", False)
                layer.is_merged = True
            scope = stack.enter_context(keras.StatelessScope())
            for update in zip(self.variables, self.values, strict=True):
                scope.add_update(update)
            yield

    def serve(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        tensors = [keras.ops.convert_to_tensor(inputs[role]) for role in self._roles]
        with self._in_float32():
            outputs = self.model(
                keras.tree.pack_sequence_as(self._structure, tensors), training=False
            )
        named = {_name(path): _as_float32(x) for path, x in keras.tree.flatten_with_path(outputs)}
        self.output_names = keras.tree.pack_sequence_as(outputs, list(named))
        return named


def _as_float32(x: Tensor) -> Tensor:
    return keras.ops.cast(x, "float32") if x.dtype.is_floating else x


def _name(path: tuple[Any, ...]) -> str:
    """A dict's outputs keep their keys. The others are `output`, or `output_0` and so on."""
    parts = path if path and isinstance(path[0], str) else ("output", *path)
    return "_".join(map(str, parts))


def _read_inputs(model: keras.Model) -> tuple[Any, list[str], Any]:
    """The nest that the model takes, what each of its leaves is, and their shape."""
    structure = _declared_inputs(model)
    leaves = keras.tree.flatten_with_path(structure)
    roles = []
    for place, (path, tensor) in enumerate(leaves):
        name = path[-1] if path and isinstance(path[-1], str) else tensor.name
        role = next((role for key, role in _ROLES.items() if re.search(key, name.lower())), None)
        if len(leaves) == 1 or (_UNNAMED.fullmatch(name) and place < len(_INPUTS)):
            role = _INPUTS[place]
        if role is None or role in roles or len(tensor.shape) != 2 or tensor.dtype == "string":
            raise ValueError(
                f"Cannot tell how to make the model's input {name!r} ({tensor.dtype}, shape "
                f"{tensor.shape}) from a tokenizer's. The inputs must be `[batch, length]` and "
                f"named {', '.join(_INPUTS)}, or unnamed and in that order. For other inputs, "
                "use Keras's `model.export`."
            )
        roles.append(role)
    if "token_ids" not in roles:
        raise ValueError(f"The model takes {' and '.join(roles)}, but no input named token_ids.")
    return structure, roles, leaves[0][1].shape


def _declared_inputs(model: keras.Model) -> Any:
    if isinstance(model, BertEncoder):  # It is built for the ids alone, and reads all three.
        return {name: keras.KerasTensor((None, None)) for name in _INPUTS}
    graph = (model.graph or model) if isinstance(model, DistributedModel) else model
    with contextlib.suppress(AttributeError, ValueError):  # A subclassed model has none.
        inputs = graph.inputs
        return inputs[0] if isinstance(graph, keras.Sequential) else graph.input
    if not model.built or not (shapes := (model.get_build_config() or {}).get("input_shape")):
        raise ValueError(
            "The model has not been called yet, so its inputs are unknown. Call it once, with "
            "the inputs as its one argument, and export it again."
        )
    return _as_tensors(shapes)


def _as_tensors(shapes: Any) -> Any:
    if isinstance(shapes, Mapping):
        return {name: _as_tensors(shape) for name, shape in shapes.items()}
    if all(size is None or isinstance(size, int) for size in shapes):
        return keras.KerasTensor(tuple(shapes), "int32")
    return [_as_tensors(shape) for shape in shapes]
