"""Rows of cells to records: finds or infers the header, and checks each row against it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice
from typing import Any

from bert_blocks.checks import announce
from bert_blocks.files.columns import NAME_TEXT, count_known
from bert_blocks.files.records import Record, Unreadable, key, listing, show
from bert_blocks.files.values import is_number

Row = tuple[str, list[Any]]  # Where it is, and its cells.

HEADER_ROWS = 20
_SAMPLE_ROWS = 1000  # Enough for the first row's label to recur, in a table without a header.

_NAME = re.compile(r"[\w.:-]+", re.ASCII)
_TOTAL = re.compile(
    r"\s*((grand )?totals?|sum|average|mean|合计|总计|合計|總計|합계|итого|summe|toplam)[:：]?\s*",
    re.IGNORECASE,
)


def filled(cells: Iterable[Any]) -> list[Any]:
    return [cell for cell in cells if not isinstance(cell, str) or cell.strip()]


def find_header(rows: Sequence[list[Any]], named: Sequence[str]) -> tuple[int, int]:
    """The header's index among non-blank rows, and how many known names it has (0: no header)."""
    index = best = widest = 0
    for i, cells in enumerate(rows[:HEADER_ROWS]):
        known, width = count_known(cells, named), len(filled(cells))
        if known == 1 and _is_example(cells, rows, named):
            known = 0
        # An example can hold a word such as "question". So a later row is the header only if
        # the rows above it are narrower, as a title is, or it is the first with two usual names.
        if known > best and (width > widest or (known > 1 and not best)):
            index, best = i, known
        widest = max(widest, width)
    return index, best


def _is_example(cells: list[Any], rows: Sequence[list[Any]], named: Sequence[str]) -> bool:
    """Whether a row has a phrase, and its usual name, such as "positive", recurs as a label."""
    names = _names(cells)
    column = next(i for i, cell in enumerate(cells) if count_known([cell], named))
    return any(map(_is_phrase, names[:column] + names[column + 1 :])) and any(
        row != names and row[column : column + 1] == names[column : column + 1]
        for row in map(_names, rows[:HEADER_ROWS])
    )


def table_records(rows: Iterable[Row], named: Sequence[str]) -> Iterator[Record]:
    # A row of one empty cell is how a table of one column spells an empty text.
    rows = dropwhile(lambda row: not filled(row[1]), rows)
    rows = (row for row in rows if filled(row[1]) or row[1] == [""])
    top = list(islice(rows, HEADER_ROWS))
    if not top:
        return
    index, known = find_header([cells for _, cells in top], named)
    if by_position(named) and not any(
        key(name) in map(key, _names(top[index][1])) for name in named
    ):
        index = known = 0  # There is no header, even if a cell says "question".
    where, cells = top[index]
    if known:
        header, start = _names(cells), index + 1
    else:
        top += islice(rows, _SAMPLE_ROWS)
        header, start = _unnamed_header(top, named)
    if index:
        title = listing(cell for _, cells in top[:index] for cell in filled(cells))
        announce(f"{where} is the header. Skipped the title above it: {title}.")

    for where, cells in chain(top[start:], rows):
        if cells == [""] and len(header) > 1:
            continue
        if extra := filled(cells[len(header) :]):
            raise ValueError(
                f"{where}: the row has more cells than the header's {len(header)}, with "
                f"{listing(extra)} left over. Put double quotes around text that holds the "
                "separator, or give every column a name."
            )
        if _names(cells) == header:
            raise ValueError(f"{where}: the header is repeated. Remove this row.")
        yield Record(where, header, cells)
    if any(map(_TOTAL.fullmatch, _names(filled(cells)[:1]))):
        announce(f"{where} is read as an example. Remove it if it is a row of totals.")


def _unnamed_header(top: Sequence[Row], named: Sequence[str]) -> tuple[tuple[str, ...], int]:
    """The names for a table without a known header, and the index of its first example."""
    if by_position(named):
        return tuple(_positions(len(top[0][1]))), 0
    if not named and (found := _infer_header(top[0][0], [row for _, row in top if filled(row)])):
        names, is_example = found
        return tuple(names[: len(_names(top[0][1]))]), 0 if is_example else 1
    # Taking the first row on trust would drop an example from a file without a header.
    where, cells = max(top, key=lambda row: min(len(filled(row[1])), 2))
    sought = f"named {listing(named)}" if named else 'with a usual name such as "text"'
    raise ValueError(
        f"{where}: found no column {sought}. The columns are {listing(filled(cells))}. "
        f"{NAME_TEXT}, or add a header row. If there is none, name the columns by position, as in "
        'text="column 2".'
    )


def _names(cells: list[Any]) -> tuple[str, ...]:
    names = list(map(_spelt, cells))
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def by_position(named: Sequence[str]) -> bool:
    """Whether the caller names columns as "column 1", which says that there is no header."""
    return bool(named) and all(re.fullmatch(r"column\d+", key(name)) for name in named)


def _positions(width: int) -> list[str]:
    return [f"column {number}" for number in range(1, width + 1)]


def _infer_header(where: str, rows: Sequence[list[Any]]) -> tuple[list[str], bool] | None:
    """Column names, and whether the first row is an example. `None` if the cells leave doubt."""
    table = [[_spelt(cell) for cell in row] for row in rows]
    first = table[0]
    if len(table) < 3 or any(len(row) != len(first) for row in table):
        return None
    columns = {i: [row[i] for row in table] for i, cell in enumerate(first) if cell}
    labels = [i for i, cells in columns.items() if _holds_labels(cells)]
    texts = [i for i, cells in columns.items() if i not in labels and not _holds_ids(cells)]
    if (
        len(texts) != 1
        or len(labels) > 1
        or sum(map(_is_phrase, columns[texts[0]])) <= len(table) / 2
    ):
        return None

    text = first[texts[0]]
    if labels:
        label, *below = columns[labels[0]]
        # A number above the texts is a header: pandas writes 0, 1, ... for unnamed columns.
        is_example = not text.isdigit() and (label in below or is_number(label))
    else:
        is_example = len(text.split()) > 2 and not text.endswith(("?", ":"))
    if not is_example and not all(_NAME.fullmatch(first[i]) for i in columns):
        return None

    names = _positions(len(first)) if is_example else first
    roles = dict(zip(texts + labels, ("text", "label"), strict=False))
    taken = " and ".join(f"the {role} from {show(names[i])}" for i, role in roles.items())
    announce(
        f"{where} is read as {'an example, not a header' if is_example else 'the header'}, and "
        f"no column has a usual name. Took {taken}. To confirm or change that, name them with "
        "text= and label= (--text and --label on the command line)."
    )
    return [roles.get(i, "") for i in range(len(first))], is_example


def _spelt(cell: object) -> str:
    if isinstance(cell, Unreadable):  # Such as a date that heads a column.
        return str(cell.value or "unreadable")
    return cell.strip() if isinstance(cell, str) else show(cell)


def _holds_ids(cells: list[str]) -> bool:
    return len(set(cells[1:])) == len(cells) - 1 and all(map(str.isdigit, cells[1:]))


def _holds_labels(cells: list[str]) -> bool:
    """Whether a column holds scores, or short names that recur."""
    if all(map(is_number, cells[1:])):
        return not _holds_ids(cells)
    is_short = all(len(cell.split()) <= 5 for cell in cells[1:])
    return is_short and len(set(cells)) <= 0.75 * len(cells)


def _is_phrase(cell: str) -> bool:
    return " " in cell or not cell.isascii()  # Chinese, Japanese and Thai have no spaces.
