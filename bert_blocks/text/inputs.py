"""Turns the containers that users keep text in into checked lists."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Pair = tuple[str, str]
Text = str | Pair

#: The longest text accepted. The tokenizer needs a few hundred bytes for each character.
MAX_CHARACTERS = 2_000_000
#: Halves of characters, which a Python string can hold and UTF-8 cannot.
SURROGATES = re.compile("[\ud800-\udfff]")


def is_one_text(value: Any) -> bool:
    """Whether `value` is a string or a pair of strings, rather than a collection of them."""
    if isinstance(value, tuple):
        return len(value) == 2 and all(isinstance(part, str) for part in value)
    return isinstance(value, str)


def as_list(values: Any, name: str) -> list[Any]:
    """Lists the rows of a list, an array, a tensor or a pandas column or table, by position."""
    if hasattr(values, "to_numpy"):
        values = values.to_numpy()
    elif hasattr(values, "__array__"):
        values = np.asarray(values)
    if isinstance(values, np.ndarray):
        return np.atleast_1d(values).tolist()
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise TypeError(
            f"`{name}` must be a list, an array or a column. Received: {type(values).__name__}"
        )
    return list(values)


def with_blanks_as_text(column: object, name: str) -> list[object]:
    """A log's blank cells come as `None`, NaN or pandas' `NA`. They become "" in their places."""
    return [
        "" if type(row).__name__ in ("NoneType", "NAType") or _is_nan(row) else row
        for row in as_list(column, name)
    ]


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and np.isnan(value)


def as_texts(texts: Any, name: str = "texts") -> list[Text]:
    """Returns a list of strings or a list of pairs."""
    rows = [texts] if is_one_text(texts) else as_list(texts, name)
    checked = [_as_text(row, name, index) for index, row in enumerate(rows)]
    for index, text in enumerate(checked):
        if isinstance(text, tuple) != isinstance(checked[0], tuple):
            raise ValueError(
                f"`{name}` mixes single texts and pairs: compare items 0 and {index}. "
                "Give all of one kind."
            )
    return checked


def as_pairs(firsts: object, seconds: object) -> list[tuple[object, object]]:
    """Joins two strings, or two columns of texts, into pairs."""
    sides = [
        [side] if isinstance(side, str) else as_list(side, name)
        for name, side in {"texts": firsts, "text_pairs": seconds}.items()
    ]
    if len(sides[0]) != len(sides[1]):
        raise ValueError(
            f"There are {len(sides[0])} texts but {len(sides[1])} `text_pairs`. Give one for each."
        )
    return list(zip(*sides, strict=True))


def as_word_lists(rows: list[Any], name: str = "word_lists") -> list[list[str]]:
    checked = []
    for index, row in enumerate(rows):
        checked.append([_as_string(word, name, index) for word in as_list(row, f"{name}[{index}]")])
        _as_string(" ".join(checked[-1]), name, index)
    return checked


def _as_text(row: Any, name: str, index: int) -> Text:
    if not isinstance(row, tuple | list | np.ndarray):
        return _as_string(row, name, index)
    if len(row) == 1:
        return _as_string(row[0], name, index)
    if columns := [column for column, cell in enumerate(row) if _is_number(cell)]:
        raise ValueError(
            f"`{name}[{index}]` has the number {row[columns[0]]!r} in column {columns[0]}, but a "
            "row is a text or a pair of texts. Pass only the columns of text. To learn from "
            "numbers too, build your own model, as examples/own_models/numeric_columns.py does."
        )
    if len(row) != 2:
        raise ValueError(
            f"`{name}[{index}]` has {len(row)} parts. Give a string or a (text, text) pair."
        )
    return _as_string(row[0], name, index), _as_string(row[1], name, index)


def _is_number(value: object) -> bool:
    """NaN does not count, since it is how a table marks a missing text."""
    return isinstance(value, numbers.Real) and not math.isnan(value)


def _as_string(value: Any, name: str, index: int) -> str:
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError as error:
            raise ValueError(f"`{name}[{index}]` is not UTF-8 ({error}). Decode it.") from error
    if not isinstance(value, str):
        remedy = 'Drop the rows with missing text, or fill them with "".'
        if _is_number(value):
            remedy = "Check that this is the column of texts. If so, convert it with `str`."
        raise ValueError(f"`{name}[{index}]` must be a string. Received: {value!r}. {remedy}")
    if len(value) > MAX_CHARACTERS:
        raise ValueError(
            f"`{name}[{index}]` has {len(value):,} characters and the limit is "
            f"{MAX_CHARACTERS:,}. Split it into several texts."
        )
    return value
