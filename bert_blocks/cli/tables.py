"""A report as lines for a terminal."""

import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np

_MOST_CLASSES = 10  # A confusion matrix with more classes is too wide to draw as a grid.
_MOST_ROWS = 100
_WIDEST_CELL = 70


def report_lines(figures: dict[str, Any]) -> Iterator[str]:
    """A line for each figure, and then the tables. `labels` names a matrix's rows and columns."""
    tables = {name: x for name, x in figures.items() if isinstance(x, list | np.ndarray)}
    labels = tables.pop("labels", [])
    for name, value in figures.items():
        if isinstance(value, np.ndarray):  # A matrix of any size gets a line, for scripts to read.
            yield f"{name}: [{', '.join(str(row.tolist()) for row in value)}]"
        elif name not in tables:
            yield f"{name}: {value:.4f}" if isinstance(value, float) else f"{name}: {value}"
    for name, table in tables.items():
        if isinstance(table, np.ndarray):
            if len(labels) <= _MOST_CLASSES:
                yield "\nA row for each given label, and a column for each predicted one:"
                rows = zip(labels, table.tolist(), strict=True)
                yield from _aligned(["", *labels], [[label, *counts] for label, counts in rows])
        elif table:
            if len(table) > _MOST_ROWS and "f1" not in table[0]:
                name += f" (the first {_MOST_ROWS} of {len(table):,}; --json has all)"
                table = table[:_MOST_ROWS]
            elif len(table) > _MOST_ROWS:
                name += f" (the {_MOST_ROWS} of {len(table):,} with the lowest F1; --json has all)"
                table = sorted(table, key=lambda row: (row["f1"], -row["support"]))[:_MOST_ROWS]
            yield f"\n{name}:"
            yield from _aligned(list(table[0]), [list(row.values()) for row in table])


def _aligned(header: list[str], rows: list[list[Any]]) -> Iterator[str]:
    cells = [list(map(_cell, row)) for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = []
        for cell, width, sample in zip(row, widths, rows[0], strict=True):
            space = " " * (width - _width(cell))
            padded.append(space + cell if isinstance(sample, int | float) else cell + space)
        yield f"  {'  '.join(padded)}".rstrip()


def _cell(value: Any) -> str:
    """A value as one short line, without control characters that could steer the terminal."""
    if isinstance(value, float):
        return f"{value:.3f}"
    if isinstance(value, list | tuple):
        is_words = all(" " not in part for part in value) and isinstance(value, list)
        value = (" " if is_words else " | ").join(value) or "-"
    text = "".join(c if c.isprintable() else " " for c in str(value)[: _WIDEST_CELL + 1])
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."


def _width(text: str) -> int:
    """A text's width in a terminal: two columns for a Chinese character, none for an accent."""
    spacing = [c for c in text if unicodedata.category(c) != "Mn"]
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in spacing)
