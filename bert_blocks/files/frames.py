"""The JSON layouts in which pandas writes a whole table, other than a list of objects."""

from collections.abc import Iterator, Sequence
from typing import Any

from bert_blocks.files.columns import TAGS, WORDS, count_known
from bert_blocks.files.records import Record, key, listing
from bert_blocks.files.tables import table_records

#: The keys of a document whose examples are all under "data", as in the layout "table".
WRAPPER = {"data", "version", "schema"}


def frame_records(document: Any, path: str, named: Sequence[str]) -> Iterator[Record] | None:
    """The rows, or `None` if the document has none of these layouts."""
    if _all(document, list):  # The layout "values".
        rows = (["" if cell is None else cell for cell in row] for row in document)
        return table_records(((f"{path}, item {n}", row) for n, row in enumerate(rows, 1)), named)
    if not isinstance(document, dict):
        return None
    if document.keys() - {"index"} == {"columns", "data"} and _all(document["data"], list):
        return _rows(path, document["columns"], document["data"])  # The layout "split".
    values = list(document.values())
    if _all(values, dict):
        return _nested(document, path, named)
    if _all(values, list) and not _is_sentence(document) and not document.keys() <= WRAPPER:
        if len(set(map(len, values))) > 1:
            raise ValueError(
                f"{path}: the columns {listing(document)} have {listing(map(len, values))} values. "
                "Give each column one value for each example."
            )
        return _rows(path, list(document), list(zip(*values, strict=True)))
    return None


def _all(items: Any, kind: type) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(i, kind) for i in items)


def _is_sentence(document: dict[str, list[Any]]) -> bool:
    """Whether the lists are the words and tags of one example."""
    return any(key(name) in WORDS | TAGS for name in document) and not any(
        _all(values, list) for values in document.values()
    )


def _rows(path: str, names: Any, rows: Sequence[Sequence[Any]]) -> Iterator[Record]:
    if not isinstance(names, list) or not all(isinstance(name, str | int) for name in names):
        raise ValueError(f'{path}: "columns" is not a list of names. Give each column one name.')
    for number, row in enumerate(rows, 1):
        if len(row) != len(names):
            raise ValueError(
                f"{path}, item {number}: there are {len(row)} values for {len(names)} columns. "
                "Give each column one value."
            )
        yield Record(f"{path}, item {number}", map(str, names), row)


def _nested(document: dict[str, Any], path: str, named: Sequence[str]) -> Iterator[Record]:
    """The layouts "index" and "columns", which differ only in which keys come outside."""

    def likeness_to_names(keys: Sequence[str]) -> tuple[bool, int]:
        return not all(map(str.isdigit, keys)), count_known(keys, named)

    inner = list(dict.fromkeys(name for values in document.values() for name in values))
    rows = document
    if likeness_to_names(list(document)) >= likeness_to_names(inner):
        rows = {index: {} for index in inner}
        for name, values in document.items():
            for index, value in values.items():
                rows[index][name] = value
    for index, row in rows.items():
        yield Record(f"{path}, row {listing([index])}", row, row.values())
