"""What each input of a user's own model is: a text, a tokenizer's output, or a further input."""

import contextlib
import re
from collections.abc import Mapping
from typing import NamedTuple

import keras

from bert_blocks.batches.rows import Nest
from bert_blocks.config.input_names import GOOGLE_NAMES, HUGGING_FACE_NAMES
from bert_blocks.tasks.custom import TEXT_INPUTS, TOKEN_INPUTS, FurtherInput
from keras_bert_blocks.models.encoder import BertEncoder
from keras_bert_blocks.training.distributed_model import DistributedModel

# The first pattern that matches an input's name gives its role.
_ROLES = {
    "mask": "padding_mask",
    "segment|type": "segment_ids",
    r"token|word|(\b|_)ids?\b": "token_ids",
}
_NOT_FROM_A_TOKENIZER = re.compile("position|decoder|sequence_ids")
_UNNAMED = re.compile(r"((input_layer|keras_tensor)(_\d+)?)?")


class OwnInputs(NamedTuple):
    #: The nest that the model takes.
    structure: Nest
    #: For each of its leaves, a name from `TOKEN_INPUTS` or `TEXT_INPUTS`, or one of `further`.
    roles: list[str]
    further: dict[str, FurtherInput]
    #: Of the token ids, or of the first string input.
    shape: tuple[int | None, ...]

    @property
    def takes_strings(self) -> bool:
        return TEXT_INPUTS[0] in self.roles

    def with_texts_swapped(self) -> "OwnInputs":
        others = dict(zip(TEXT_INPUTS, TEXT_INPUTS[::-1], strict=True))
        is_pair = TEXT_INPUTS[1] in self.roles
        return self._replace(roles=[others.get(x, x) for x in self.roles]) if is_pair else self


def read_inputs(model: keras.Model, has_tokenizer_layer: bool) -> OwnInputs:
    structure = _declared_inputs(model, has_tokenizer_layer)
    paths, tensors = zip(*keras.tree.flatten_with_path(structure), strict=True)
    names = [
        path[-1] if path and isinstance(path[-1], str) else tensor.name
        for path, tensor in zip(paths, tensors, strict=True)
    ]
    if strings := [place for place, tensor in enumerate(tensors) if tensor.dtype == "string"]:
        if not has_tokenizer_layer or len(strings) > len(TEXT_INPUTS):
            raise ValueError(
                f"The model takes {len(strings)} string inputs, and an export can feed only a text "
                "or a pair that goes into one `TokenizerLayer`. Use Keras's `model.export`."
            )
        roles, first = dict(zip(strings, TEXT_INPUTS, strict=False)), strings[0]
    else:
        roles = _token_roles(names, list(tensors))
        first = next(place for place, role in roles.items() if role == "token_ids")
    further: dict[str, FurtherInput] = {}
    for place, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
        if place not in roles:
            name = f"input_{place}" if _UNNAMED.fullmatch(name) else re.sub(r"\W", "_", name)
            if name in (*TOKEN_INPUTS, *TEXT_INPUTS, *further) or None in tensor.shape[1:]:
                raise _cannot_feed(names[place], tensor)
            roles[place], further[name] = (
                name,
                FurtherInput(_served_dtype(tensor), tensor.shape[1:]),
            )
    return OwnInputs(structure, [roles[n] for n in sorted(roles)], further, tensors[first].shape)


def _token_roles(names: list[str], tensors: list[keras.KerasTensor]) -> dict[int, str]:
    """Only inputs of the ids' shape can be a tokenizer's, so a `user_id` is not taken for one."""
    named = [
        "token_ids"
        if len(names) == 1
        else next((role for key, role in _ROLES.items() if re.search(key, name.lower())), None)
        for name in names
    ]
    exact = [(GOOGLE_NAMES | HUGGING_FACE_NAMES).get(name, name) for name in names]
    if "token_ids" in exact:  # Then `keyword_counts` is no rival, though it has "word" in it.
        named = [
            name if name in TOKEN_INPUTS else None if role == "token_ids" else role
            for name, role in zip(exact, named, strict=True)
        ]
    unnamed = [bool(_UNNAMED.fullmatch(name)) for name in names]
    candidates = [
        tensor.shape
        for place, tensor in enumerate(tensors)
        if len(tensor.shape) == 2
        and (named[place] == "token_ids" or (unnamed[place] and place == 0))
    ]
    if not candidates:
        shapes = {name: tensor.shape for name, tensor in zip(names, tensors, strict=True)}
        raise ValueError(
            f"The model takes {shapes}, but no token ids `[batch, length]`. Name that input "
            "token_ids, or put it first."
        )
    length = max((shape[1] for shape in candidates), key=lambda size: size or float("inf"))
    roles: dict[int, str] = {}
    for place, tensor in enumerate(tensors):
        if tensor.shape[1:] == (length,):
            by_place = TOKEN_INPUTS[place] if unnamed[place] and place < len(TOKEN_INPUTS) else None
            role = by_place or named[place]
            if role in roles.values() or (
                len(names) > 1 and _NOT_FROM_A_TOKENIZER.search(names[place].lower())
            ):
                raise _cannot_feed(names[place], tensor)
            if role:
                roles[place] = role
    return roles


def _cannot_feed(name: str, tensor: keras.KerasTensor) -> ValueError:
    return ValueError(
        f"Cannot tell how to make the model's input {name!r} ({tensor.dtype}, shape "
        f"{tensor.shape}). A tokenizer's outputs must be named {', '.join(TOKEN_INPUTS)}, or be "
        "unnamed and in that order. Any further input needs a fixed shape and a name of its own. "
        "For other inputs, use Keras's `model.export`."
    )


def _served_dtype(tensor: keras.KerasTensor) -> str:
    if tensor.dtype in ("bool", "int64"):
        return tensor.dtype
    return "int32" if "int" in tensor.dtype else "float32"


def _declared_inputs(model: keras.Model, has_tokenizer_layer: bool) -> Nest:
    if isinstance(model, BertEncoder):  # It is built for the ids alone, and reads all three.
        return {name: keras.KerasTensor((None, None)) for name in TOKEN_INPUTS}
    graph = (model.graph or model) if isinstance(model, DistributedModel) else model
    with contextlib.suppress(AttributeError, ValueError):  # A subclassed model has none.
        inputs = graph.inputs
        return inputs[0] if isinstance(graph, keras.Sequential) else graph.input
    if not model.built or not (shapes := (model.get_build_config() or {}).get("input_shape")):
        raise ValueError(
            "The model has not been called yet, so its inputs are unknown. Call it once, with "
            "the inputs as its one argument, and export it again."
        )
    structure = _as_tensors(shapes)
    if not has_tokenizer_layer:
        return structure
    if not isinstance(structure, keras.KerasTensor):
        raise ValueError(
            "A subclassed model does not say which of its inputs are strings. Call it on "
            "`keras.Input`s, and export `keras.Model(inputs, model(inputs))`."
        )
    return keras.KerasTensor(structure.shape, "string")


def _as_tensors(shapes: Nest) -> Nest:
    """A subclassed model records no dtypes. Floats hold both numbers and small integers."""
    if isinstance(shapes, Mapping):
        return {name: _as_tensors(shape) for name, shape in shapes.items()}
    if all(size is None or isinstance(size, int) for size in shapes):
        return keras.KerasTensor(tuple(shapes), "float32")
    return [_as_tensors(shape) for shape in shapes]
