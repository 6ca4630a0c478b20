"""HTML for notebooks. Every value is escaped here, so that a user's text stays text."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

Result = TypeVar("Result")
Row = Mapping[str, object]
_MOST_ROWS = 50


def escaped(value: object) -> str:
    """`bdi` keeps right-to-left text from reordering its neighbours."""
    if isinstance(value, list | tuple):
        return ", ".join(map(escaped, value))
    return f"<bdi>{html.escape(f'{value:.3f}' if isinstance(value, float) else str(value))}</bdi>"


def block(*parts: str) -> str:
    """The classes stop Jupyter from setting the text between two dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def table(rows: Sequence[Row], caption: str = "") -> str:
    names = list(dict.fromkeys(name for row in rows[:_MOST_ROWS] for name in row))
    lines = [_line("th", names)]
    lines += [_line("td", (row.get(name, "") for name in names)) for row in rows[:_MOST_ROWS]]
    if len(rows) > _MOST_ROWS:
        caption = f"{caption} (the first {_MOST_ROWS} of {len(rows):,})"
    title = f"<caption>{escaped(caption)}</caption>" if caption else ""
    return f"<table>{title}{''.join(lines)}</table>"


def _line(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escaped(cell)}</{tag}>' for cell in cells)}</tr>"


class Shown:
    """A result that a notebook shows as a row of a table."""

    def as_row(self) -> Row:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return block(table([self.as_row()]))


class Results(list[Result]):
    """A plain list of results, which a notebook shows as one table."""

    def _repr_html_(self) -> str | None:
        """With `None`, the notebook shows the list as text."""
        rows = [each.as_row() for each in self if isinstance(each, Shown)]
        return block(table(rows)) if rows and len(rows) == len(self) else None


class Figures(dict[str, object]):
    """A plain dict of figures and tables, which a notebook shows as such."""

    def _repr_html_(self) -> str:
        scores = [{"figure": name, "value": x} for name, x in self.items() if isinstance(x, float)]
        tables = (table(x, name) for name, x in self.items() if isinstance(x, list) and x)
        return block(table(scores), *tables)
