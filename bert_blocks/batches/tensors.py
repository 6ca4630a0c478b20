"""Inputs that the user has tokenized."""

from collections.abc import Iterable, Mapping, Sized
from typing import Protocol

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import Nest
from bert_blocks.config.input_names import (
    check_list_order,
    holds_text,
    is_list_of_inputs,
    standard_inputs,
)
from bert_blocks.text.encoding import Encoding


class InputLimits(Protocol):
    """What a network accepts. A `BertConfig` says it, and so does a TFLite file."""

    @property
    def vocabulary_size(self) -> int: ...
    @property
    def num_segments(self) -> int: ...
    @property
    def max_sequence_length(self) -> int: ...
    @property
    def decoder_start_token_id(self) -> int: ...
    @property
    def block(self) -> str | None: ...


def is_encoded(example: object) -> bool:
    """Whether an example is an `Encoding`, or a pair of them."""
    return isinstance(example[0] if isinstance(example, tuple) and example else example, Encoding)


def is_tokenized(x: Nest) -> bool:
    """Whether `x` is a dict or list of tensors, or rows of token ids, rather than text."""
    if holds_text(x):
        return False
    if isinstance(x, Mapping) or is_list_of_inputs(x):
        return True
    is_pandas, is_scalar = hasattr(x, "iloc"), getattr(x, "ndim", 1) == 0
    if is_pandas or is_scalar or isinstance(x, str | bytes) or not isinstance(x, Sized):
        return False
    first = x[0] if len(x) and hasattr(x, "__getitem__") else None
    if isinstance(first, str | bytes) or is_encoded(first) or first is None:
        return False
    if isinstance(first, list | tuple) and first and isinstance(first[0], str):
        return False  # Texts may be ragged, as a query with its negatives is, and make no array.
    array = _as_array(first)
    is_row_of_floats = array.size > 0 and array.ndim > 0 and array.dtype.kind == "f"
    return array.dtype.kind in "iu" or is_row_of_floats


def as_encodings(x: Nest, config: InputLimits, pad_token_id: int | None) -> list[Encoding]:
    """Checks tensors, padded or not, against the model, and splits them into rows."""
    named = standard_inputs(x, extra=("offsets",))
    named.pop("offsets", None)
    if "sequence_ids" in named:
        raise ValueError(
            "`fit`, `evaluate` and `predict` pack sequences themselves, so pass one sequence a "
            "row. Rows that are already packed can be passed to `model.encoder`."
        )
    limits = {
        "token_ids": config.vocabulary_size,
        "segment_ids": config.num_segments if config.num_segments > 1 else 2,
        "position_ids": config.max_sequence_length,
        "padding_mask": 2,
    }
    columns = {name: _integer_rows(name, values, limits[name]) for name, values in named.items()}
    ids = columns["token_ids"]
    for name, rows in columns.items():
        if list(map(len, rows)) != list(map(len, ids)):
            raise ValueError(f"`{name}` must have the same shape as `token_ids`.")
    checks.check_length(max(map(len, ids), default=0), config.max_sequence_length)
    if not all(map(len, ids)):
        raise ValueError("A row of `token_ids` is empty. Each needs at least one token.")
    if is_list_of_inputs(x) and "padding_mask" in columns:
        check_list_order(ids, columns["padding_mask"])
    if "padding_mask" not in columns and any(row[-1] == pad_token_id for row in ids):
        checks.announce(
            "Some rows of `token_ids` end in the padding token, but there is no `padding_mask`, "
            "so the model reads the padding as text."
        )
    examples = zip(*columns.values(), strict=True)
    return [Encoding(**dict(zip(columns, example, strict=True))) for example in examples]


def _as_array(values: Nest) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def _integer_rows(name: str, values: Nest, limit: int) -> list[np.ndarray]:
    if hasattr(values, "to_list") and not hasattr(values, "iloc"):
        values = values.to_list()  # A ragged tensor.
    is_whole = hasattr(values, "__array__") or not isinstance(values, Iterable)
    rows = [_as_array(row) for row in (np.atleast_1d(_as_array(values)) if is_whole else values)]
    for row in rows:
        if row.ndim != 1 or row.dtype.kind not in "iubf" or (row != np.round(row + 0)).any():
            raise ValueError(
                f"`{name}` must hold whole numbers in the shape [examples, length]. "
                f"Received a row of shape {row.shape} and type {row.dtype}."
            )
        checks.check_ids(name, row, limit)
    return [row.astype("int32") for row in rows]
