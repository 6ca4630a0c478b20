"""One value of a record as a text, a label, a list or a number."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bert_blocks.files.records import Record, show
from bert_blocks.text.inputs import SURROGATES

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: a thousand, or about one?
_WHOLE = re.compile(r"(-?\d+)[.,](0{1,2}|0{4,})")  # pandas writes the label 1 as 1.0.
_ASCII = str.maketrans("０１２３４５６７８９．，＋－−", "0123456789.,+--")


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(_plain_digits(text)))


def _plain_digits(text: str) -> str:
    """Full-width digits and the typeset minus sign as ASCII."""
    return text.translate(_ASCII)


def unpack(value: Any) -> Any:
    """The list or dict that a table cell spells out, as pandas writes them; else the value."""
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}"):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def only_item(value: Any) -> Any:
    """Unwraps a list of one item, as labelling tools write a label even where only one can be."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _python_literal(text: str) -> Any:
    # NumPy prints ['a' 'b'], which Python would read as ['ab'].
    if re.search(r"""\w['"]\s+['"]\w""", text):
        raise ValueError(text)
    return ast.literal_eval(text)


def as_text(record: Record, column: str, value: Any) -> str:
    if isinstance(value, str):
        if SURROGATES.search(value):
            raise record.error(column, "holds half of a surrogate pair. Remove the cut character")
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(int(value) if value == int(value) else value)
    if value is None:
        raise record.error(column, "is empty. Fill it in, or remove the row")
    raise record.error(
        column, f"holds {show(value)}, not a text or a number. Correct it, or check the task"
    )


def as_texts(record: Record, columns: Sequence[str]) -> list[str]:
    """All the texts in columns that may each hold one, a list of them, or nothing."""
    texts = []
    for column in columns:
        cell = None if record.get(column) is None else record[column]
        listed = unpack(cell)
        # A passage such as "[1]" is no list of passages.
        is_list = isinstance(listed, list) and all(isinstance(item, str) for item in listed)
        items = listed if is_list else cell if isinstance(cell, list) else [cell]
        texts += [as_text(record, column, item) for item in items if not is_blank(item)]
    return texts


def as_label(record: Record, column: str, value: Any) -> str:
    name = as_text(record, column, value).strip().strip("\u200b\ufeff")
    if not name:
        raise record.error(column, "is empty. Fill it in, or remove the row")
    name = _plain_digits(name) if is_number(name) else unicodedata.normalize("NFC", name)
    if whole := _WHOLE.fullmatch(name):
        return whole[1]
    # Spreadsheets change the case of true and false.
    return name.lower() if name.lower() in ("true", "false") else name


def as_list(record: Record, column: str, what: str) -> list[Any]:
    value = unpack(record[column])
    if not isinstance(value, list):
        raise record.error(column, f"holds {show(value)}. Write a list of {what}")
    return value


def as_numbers(records: Sequence[Record], column: str) -> list[float]:
    """A column of numbers. It is read whole, as the other values settle what 1,234 means."""
    values = [record[column] for record in records]
    texts = [
        _plain_digits(as_text(record, column, value).strip())
        for record, value in zip(records, values, strict=True)
    ]
    clear = [text for text in texts if not _GROUPED.fullmatch(text)]
    has_commas, has_points = (any(mark in text for text in clear) for mark in ",.")
    numbers = []
    for record, value, text in zip(records, values, texts, strict=True):
        number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
        if not math.isfinite(number):
            raise record.error(
                column,
                f"holds {show(value)}, not a plain number such as 1234.5. Correct it, or set "
                'task to "classification" or "multi_label" if these are names',
            )
        doubtful = (has_points or not has_commas) if "," in text else has_commas
        if doubtful and isinstance(value, str) and _GROUPED.fullmatch(text):
            raise record.error(
                column,
                f"holds {show(value)}, where the mark may separate decimals or thousands. "
                "Write the column with decimal points and no thousands separators",
            )
        numbers.append(number)
    return numbers
