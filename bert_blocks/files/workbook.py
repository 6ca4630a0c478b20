"""Excel workbooks to rows of cells."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from bert_blocks.checks import announce
from bert_blocks.files.decoding import check_size
from bert_blocks.files.records import Unreadable, listing, show
from bert_blocks.files.tables import HEADER_ROWS, Row, filled, find_header
from bert_blocks.storage.damage import blaming

_NO_RESULT = Unreadable("is a formula with no saved result. Open and save the file in Excel")
# How a workbook spells a character that XML cannot hold, such as a pasted line break.
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")

MAX_CELLS = 50_000_000

Sheet = dict[int, dict[int, Any]]  # The cells that hold something, by row and column.


def workbook_rows(path: Path, named: Sequence[str], verbatim: bool) -> list[Row]:
    """The rows of the one visible sheet that holds examples."""
    way_out = "Save the sheet as CSV, which has no limit."
    damaged = (
        f"{path}: this is not a readable xlsx workbook",
        "Save it again as .xlsx without a password, or as CSV.",
    )
    with path.open("rb") as stream:
        with blaming(*damaged), zipfile.ZipFile(stream) as archive:
            size = sum(member.file_size for member in archive.infolist())
        check_size(path, size, "the unzipped workbook", way_out)
        with blaming(*damaged):
            stored = _read_sheets(stream)
    sheets = {title: _as_table(path, title, rows) for title, rows in stored.items() if rows}

    tables = [
        title
        for title, rows in sheets.items()
        if find_header([cells for _, cells in rows[:HEADER_ROWS]], named)[1]
    ] or list(sheets)
    if len(tables) > 1:
        raise ValueError(
            f"{path}: the sheets {listing(tables)} could each hold the examples. "
            "Hide the other sheets, or save the right one as a file of its own."
        )
    if not tables:
        return []
    if others := [title for title in sheets if title != tables[0]]:
        announce(f"{path}: read the sheet {show(tables[0])} and skipped {listing(others)}.")
    return [(at, [_line_ends(cell, verbatim) for cell in row]) for at, row in sheets[tables[0]]]


def _line_ends(value: Any, verbatim: bool) -> Any:
    return value if verbatim or not isinstance(value, str) else re.sub(r"\r\n?", "\n", value)


def _as_table(path: Path, title: str, sheet: Sheet) -> list[Row]:
    """The sheet's rows, without empty rows and columns, so that a far-off cell costs nothing."""
    columns = sorted({column for cells in sheet.values() for column in cells})
    where = f"{path}, sheet {show(title)}"
    if len(sheet) * len(columns) > MAX_CELLS:
        raise ValueError(
            f"{where}: {len(sheet):,} rows and {len(columns):,} columns are in use, and the limit "
            f"is {MAX_CELLS:,} cells. Delete the columns that are not needed."
        )
    return [
        (f"{where}, row {number}", [cells.get(column, "") for column in columns])
        for number, cells in sorted(sheet.items())
    ]


def _read_sheets(stream: IO[bytes]) -> dict[str, Sheet]:
    # openpyxl is imported late: it is slow to load, and most programs never need it.
    from openpyxl.reader.excel import ExcelReader

    reader = ExcelReader(stream, read_only=True, keep_links=False)
    reader.read()
    strings = _shared_strings(reader)
    sheets: dict[str, Sheet] = {}
    for sheet in reader.wb.worksheets:
        if sheet.sheet_state != "visible":
            continue
        rows = sheets[sheet.title] = {}
        formulas = set()
        for cell in _cells(sheet, strings, results=False):
            if cell["data_type"] == "f":
                formulas.add((cell["row"], cell["column"]))
            elif (value := _value(cell)) != "":
                rows.setdefault(cell["row"], {})[cell["column"]] = value
        for cell in _cells(sheet, strings, results=True) if formulas else ():
            if (cell["row"], cell["column"]) in formulas:
                is_missing = cell["value"] is None and cell["data_type"] == "n"
                value = _NO_RESULT if is_missing else _value(cell)
                rows.setdefault(cell["row"], {})[cell["column"]] = value
        sheets[sheet.title] = {at: cells for at, cells in rows.items() if filled(cells.values())}
    return sheets


def _shared_strings(reader: Any) -> list[str]:
    """The workbook's texts. openpyxl drops the escape that keeps a typed "_x000B_" as it is."""
    from openpyxl.cell.text import Text
    from openpyxl.xml.constants import SHARED_STRINGS
    from openpyxl.xml.functions import iterparse

    strings = []
    if part := reader.package.find(SHARED_STRINGS):
        with reader.archive.open(part.PartName[1:]) as source:
            for _, node in iterparse(source):
                if node.tag.endswith("}si"):
                    strings.append(Text.from_tree(node).content)
                    node.clear()
    return strings


def _cells(sheet: Any, strings: list[str], results: bool) -> Iterator[dict[str, Any]]:
    """The stored cells. `iter_rows` would also make every empty cell that lies between them."""
    from openpyxl.worksheet._reader import WorkSheetParser

    with sheet._get_source() as source:
        dates = sheet.parent._date_formats
        for _, row in WorkSheetParser(source, strings, results, sheet.parent.epoch, dates).parse():
            yield from row


def _value(cell: dict[str, Any]) -> Any:
    value = cell["value"]
    if value is None:
        return ""
    if cell["data_type"] == "e":
        return Unreadable(f"holds the spreadsheet error {value}. Correct the cell", value)
    if cell["data_type"] == "d":
        cause = f"holds a date or time, {value}. Format the cell as text and retype it"
        return Unreadable(cause, value)
    if isinstance(value, str) and "_x" in value:
        units = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), value)
        return units.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return value
