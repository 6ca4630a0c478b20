"""The task of a user's own model: text in, and outputs whose meaning only the user knows."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bert_blocks.tasks.shared.task import TEXTS_AND_PAIRS, Task
from bert_blocks.tasks.shared.types import UserData
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.inputs import as_list
from bert_blocks.text.tokenizer import Tokenizer

TOKEN_INPUTS = ("token_ids", "padding_mask", "segment_ids")
TEXT_INPUTS = ("text", "text_pair")
#: For each further input, an array with a row for each text.
Columns = dict[str, np.ndarray]


class FurtherInput(NamedTuple):
    """An input of a user's model that no tokenizer makes, such as a price. Exports pass it on."""

    dtype: str
    #: For one text.
    shape: tuple[int, ...]


class CustomTask(Task):
    """The option `outputs` is the model's nest of outputs, with a name in place of each."""

    name = "custom"
    text_signatures = TEXTS_AND_PAIRS
    default_options = {"long_text": "head", "outputs": "output"}  # noqa: RUF012


def split_further(x: UserData, further: Mapping[str, FurtherInput]) -> tuple[UserData, Columns]:
    """Parts a dict of inputs into the texts or token ids, and the checked further inputs."""
    if not isinstance(x, Mapping) and not further:
        return x, {}
    if not isinstance(x, Mapping) or not further.keys() < x.keys():
        names = ", ".join(f'"{name}": ...' for name in further)
        raise ValueError(f'The model takes more than text. Pass a dict: {{"text": ..., {names}}}.')
    columns = {name: _column(name, x[name], each) for name, each in further.items()}
    rest = {name: values for name, values in x.items() if name not in further}
    if rest.keys() == set(TEXT_INPUTS):
        halves = (as_list(rest[name], name) for name in TEXT_INPUTS)
        return list(zip(*halves, strict=True)), columns
    return (next(iter(rest.values())) if len(rest) == 1 else rest), columns


def _column(name: str, values: UserData, wanted: FurtherInput) -> np.ndarray:
    column = np.asarray(values)
    shape = (-1, *wanted.shape)
    if column.ndim == 1 and np.prod(wanted.shape) == 1:
        column = column.reshape(shape)
    is_whole = column.dtype.kind in "iub" or wanted.dtype == "float32" or not column.size
    if column.dtype.kind not in "iubf" or not is_whole or column.shape[1:] != wanted.shape:
        raise ValueError(
            f"`{name}` must be {wanted.dtype}, of shape {('texts', *wanted.shape)}. Received: "
            f"{column.dtype}, of shape {column.shape}."
        )
    return column.astype(wanted.dtype)


def with_further(encodings: list[Encoding], columns: Columns) -> list[Encoding]:
    """Gives each text its row of each column."""
    for name, column in columns.items():
        if column.shape[:1] != (len(encodings),):
            raise ValueError(f"There are {len(encodings)} texts, but `{name}` has {column.shape}.")
    return [
        dataclasses.replace(each, further={name: x[row] for name, x in columns.items()})
        for row, each in enumerate(encodings)
    ]


def padded(encoding: Encoding, tokenizer: Tokenizer | None, length: int | None) -> Encoding:
    """Pads to `length` as the tokenizer does, since a user's model may read the padding."""
    if length is None or length == len(encoding):
        return encoding
    room = length - len(encoding)
    sides = (room, 0) if tokenizer and tokenizer.pads_left else (0, room)
    mask, segments = encoding.padding_mask, encoding.segment_ids
    return dataclasses.replace(
        encoding,
        token_ids=np.pad(
            encoding.token_ids, sides, constant_values=tokenizer.pad_token_id if tokenizer else 0
        ),
        padding_mask=np.pad(np.ones(len(encoding), "int32") if mask is None else mask, sides),
        segment_ids=None if segments is None else np.pad(segments, sides),
    )
