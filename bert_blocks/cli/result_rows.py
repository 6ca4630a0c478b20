"""The rows that `predict` writes: an input, its result, and then the input's other columns."""

import dataclasses
import math
from typing import Any

from bert_blocks.batches.rows import map_arrays
from bert_blocks.files.records import Unreadable, spelling
from bert_blocks.files.writers import Record
from bert_blocks.reading import Row
from bert_blocks.tasks import Task
from bert_blocks.text.inputs import SURROGATES


def result_row(row: Row, result: object, task: Task) -> Record:
    """A column of the input that has a result's name, such as `label`, becomes `input_label`."""
    fields = _echo(row.input, task) | _plain(result)
    used = set(map(spelling, row.columns))
    taken = {name.casefold() for name in fields}
    cells = iter(row.record.cells)
    for number, name in enumerate(row.record.names, 1):
        cell = next(cells, None)  # A short row leaves its last columns out.
        if spelling(name) in used:
            continue
        name = _encodable(name) or f"column {number}"
        while name.casefold() in taken:
            name = f"input_{name}"
        taken.add(name.casefold())
        fields[name] = _copy(cell)
    return fields


def _echo(item: str | tuple[str, str] | list[str], task: Task) -> Record:
    if isinstance(item, list):
        return {"words": item}
    return dict(zip(task.input_names, [item] if isinstance(item, str) else item, strict=False))


def _plain(result: Any) -> Any:
    """The result with dicts in place of its dataclasses."""

    def as_dict(part: Any) -> Any:
        return dataclasses.asdict(part) if dataclasses.is_dataclass(type(part)) else part

    return map_arrays(as_dict, result)


def _copy(cell: object) -> object:
    """A cell in a form that JSON and UTF-8 can hold. A date becomes its text."""
    if isinstance(cell, Unreadable):
        return _copy(cell.value)
    if isinstance(cell, dict):
        return {_encodable(name): _copy(value) for name, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_copy, cell))
    if isinstance(cell, float) and not math.isfinite(cell):
        return None
    return cell if isinstance(cell, int | float | None) else _encodable(cell)


def _encodable(value: object) -> str:
    return SURROGATES.sub("\ufffd", str(value))
