"""Names for the columns of a table whose first row has no name that we know."""

import re
from collections.abc import Sequence
from typing import Any

from bert_blocks.checks import announce
from bert_blocks.files.records import key, show
from bert_blocks.files.values import is_number

BY_POSITION = 'If there is none, name the columns by position, as in text="column 2"'

_NAME = re.compile(r"[\w.:-]+", re.ASCII)


def by_position(named: Sequence[str]) -> bool:
    """Whether the caller names columns as "column 1", which says that there is no header."""
    return bool(named) and all(re.fullmatch(r"column\d+", key(name)) for name in named)


def positions(width: int) -> list[str]:
    return [f"column {number}" for number in range(1, width + 1)]


def infer_header(where: str, rows: Sequence[list[Any]]) -> tuple[list[str], bool] | None:
    """Column names, and whether the first row is an example. `None` if the cells leave doubt."""
    table = [[_spelt(cell) for cell in row] for row in rows]
    first = table[0]
    if len(table) < 3 or any(len(row) != len(first) for row in table):
        return None
    columns = {i: [row[i] for row in table] for i, cell in enumerate(first) if cell}
    labels = [i for i, cells in columns.items() if _holds_labels(cells)]
    texts = [i for i, cells in columns.items() if i not in labels and not _holds_ids(cells)]
    if len(texts) != 1 or len(labels) > 1 or not _mostly_phrases(columns[texts[0]]):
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

    names = positions(len(first)) if is_example else first
    roles = dict(zip(texts + labels, ("text", "label"), strict=False))
    taken = " and ".join(f"the {role} from {show(names[i])}" for i, role in roles.items())
    announce(
        f"{where} is read as {'an example, not a header' if is_example else 'the header'}, and "
        f"no column has a usual name. Took {taken}. To confirm or change that, name them with "
        "text= and label= (--text and --label on the command line)."
    )
    return [roles.get(i, "") for i in range(len(first))], is_example


def _spelt(cell: Any) -> str:
    return cell.strip() if isinstance(cell, str) else show(cell)


def _holds_ids(cells: list[str]) -> bool:
    return len(set(cells[1:])) == len(cells) - 1 and all(map(str.isdigit, cells[1:]))


def _holds_labels(cells: list[str]) -> bool:
    """Whether a column holds scores, or short names that recur."""
    if all(map(is_number, cells[1:])):
        return not _holds_ids(cells)
    is_short = all(len(cell.split()) <= 5 for cell in cells[1:])
    return is_short and len(set(cells)) <= 0.75 * len(cells)


def _mostly_phrases(cells: list[str]) -> bool:
    return sum(map(is_phrase, cells)) > len(cells) / 2


def is_phrase(cell: str) -> bool:
    return " " in cell or not cell.isascii()  # Chinese, Japanese and Thai have no spaces.
