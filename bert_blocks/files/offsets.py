"""Targets that point into the text: entity spans and answers."""

import math
import re
from itertools import pairwise
from typing import Any

from bert_blocks.files.records import Record, show
from bert_blocks.files.values import as_label, as_list, as_text, is_blank, only_item, unpack

_SPAN_FIELDS = [
    ("start", "start_offset"),
    ("end", "end_offset"),
    ("label", "type", "entity", "entity_group", "labels"),
]
_COUNT = "Count characters from 0"
_NOT_IN = "Copy the answer exactly from the context"


def _field(item: dict[str, Any], *names: str) -> Any:
    return next((item[name] for name in names if name in item), None)


def _offset(record: Record, column: str, value: Any) -> int:
    text = (value if isinstance(value, str) else show(value)).strip().removesuffix(".0")
    if not re.fullmatch(r"\d{1,18}", text):
        raise record.error(column, f"has the offset {show(value)}. {_COUNT}, in whole numbers")
    return int(text)


def _as_a_browser_counts(text: str, start: int, end: int, quoted: str) -> tuple[int, int, str]:
    """Corrects a span of Label Studio's by the text that it quotes, or returns it unchanged.

    Browsers count an emoji as two characters, and the quote spells a line break as \\n.
    """
    units = text.encode("utf-16-le", "surrogatepass")
    first, stop = (len(units[: 2 * at].decode("utf-16-le", "replace")) for at in (start, end))
    for left, right in ((start, end), (first, stop)):
        found = text[left:right]
        if quoted in (found, found.replace("\n", "\\n")) and 2 * end <= len(units):
            return left, right, found
    return start, end, quoted


def has_no_spans(record: Record, column: str) -> bool:
    """Whether the cell is blank, as it is in a spreadsheet for a text without entities."""
    cell = record.get(column)
    return is_blank(cell) or (isinstance(cell, float) and math.isnan(cell))  # pandas's blank.


def read_spans(record: Record, column: str, text: str) -> list[tuple[int, int, str]]:
    """`(start, end, label)` for each entity, in text order."""
    if has_no_spans(record, column):
        return []
    spans = []
    for item in as_list(record, column, "[start, end, label] spans"):
        quoted = item.get("text") if isinstance(item, dict) else None
        parts = [_field(item, *names) for names in _SPAN_FIELDS] if isinstance(item, dict) else item
        if not isinstance(parts, list | tuple) or len(parts) != 3 or None in parts:
            raise record.error(
                column,
                f"holds {show(item)}. Write each span as [start, end, label], or give the text "
                "as a list of words with a tag for each",
            )
        start, end = (_offset(record, column, part) for part in parts[:2])
        if isinstance(quoted, str) and quoted != text[start:end]:
            start, end, quoted = _as_a_browser_counts(text, start, end, quoted)
        if not start < end <= len(text):
            raise record.error(
                column,
                f"has the span {start} to {end}, which is empty or outside the text's "
                f"{len(text)} characters. {_COUNT}, and leave the end out",
            )
        if quoted is not None and quoted != text[start:end]:
            raise record.error(
                column,
                f"has the span {show(quoted)} at {start} to {end}, but the text there is "
                f"{show(text[start:end])}. {_COUNT}, and leave the end out",
            )
        spans.append((start, end, as_label(record, column, only_item(parts[2]))))
    spans.sort()
    for left, right in pairwise(spans):
        if right[0] < left[1]:
            raise record.error(
                column, f"has the overlapping spans {left} and {right}. Keep one of them"
            )
    return spans


def read_answers(record: Record, column: str, context: str) -> list[dict[str, Any]]:
    """`{"text", "start"}` for each answer, from SQuAD's layout, Hugging Face's, or two columns."""
    value = items = unpack(record[column])
    nested = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    if isinstance(value, dict):
        texts, starts = value.get("text"), _field(value, "answer_start", "start")
        if isinstance(texts, list) and isinstance(starts, list) and len(texts) == len(starts):
            items = [{"text": t, "start": s} for t, s in zip(texts, starts, strict=True)]
        elif isinstance(texts, str):
            items = [value]
    elif not nested and "answer_start" in record:
        cell = record[column]
        items = [] if is_blank(cell) else [{"text": cell, "start": record["answer_start"]}]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise record.error(
            column,
            f'holds {show(value)}. Write answers like [{{"text": "Oslo", "answer_start": 12}}], '
            "or [] if there is none, or give the offsets in a column named answer_start",
        )
    if items and record.get("is_impossible") is True:
        raise record.error(column, "has an answer, but is_impossible is true. Remove one of them")

    answers = []
    for item in items:
        text = as_text(record, column, item.get("text"))
        start = _offset(record, column, _field(item, "answer_start", "start"))
        if not text.strip():
            raise record.error(column, "has an empty answer. Write [] if there is none")
        if not context.startswith(text, start):
            found = context.find(text)
            raise record.error(
                column,
                f"has the answer {show(text)} at {start}, but the context there is "
                f"{show(context[start : start + len(text)])}. "
                + (f"It first occurs at {found}; correct the offset" if found >= 0 else _NOT_IN),
            )
        answers.append({"text": text, "start": start})
    return answers
