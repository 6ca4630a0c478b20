"""Excel workbooks to rows of cells."""

import re
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_bert_blocks.data.readers.decoding import check_size
from keras_bert_blocks.data.readers.records import Unreadable, listing, show
from keras_bert_blocks.data.readers.tables import HEADER_ROWS, Row, filled, find_header

_NO_RESULT = Unreadable("is a formula with no saved result. Open and save the file in Excel")


def workbook_rows(path: Path, named: Sequence[str], verbatim: bool) -> list[Row]:
    """The rows of the one visible sheet that holds examples."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except zipfile.BadZipFile as error:
        raise _damaged(path, error) from error
    check_size(path, size, "the unzipped workbook", "Save the sheet as CSV, which has no limit.")
    try:
        sheets = _read_sheets(path)
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise _damaged(path, error) from error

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
        warnings.warn(
            f"{path}: read the sheet {show(tables[0])} and skipped {listing(others)}.", stacklevel=2
        )
    return [(at, [_line_ends(cell, verbatim) for cell in row]) for at, row in sheets[tables[0]]]


def _line_ends(value: Any, verbatim: bool) -> Any:
    return value if verbatim or not isinstance(value, str) else re.sub(r"\r\n?", "\n", value)


def _damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"{path}: this is not a readable xlsx workbook ({show(str(error))}). "
        "Save it again as .xlsx without a password, or as CSV."
    )


def _read_sheets(path: Path) -> dict[str, list[Row]]:
    # Among the saved results, a formula that was never computed looks like an empty cell.
    formulas: set[tuple[str, int, int]] = set()
    sheets = _load(path, formulas, results=False)
    return _load(path, formulas, results=True) if formulas else sheets


def _load(path: Path, formulas: set[tuple[str, int, int]], results: bool) -> dict[str, list[Row]]:
    import openpyxl  # Slow to import, and most programs never need it.

    sheets = {}
    with path.open("rb") as stream:
        book = openpyxl.load_workbook(stream, read_only=True, data_only=results, keep_links=False)
        for sheet in book.worksheets:
            if sheet.sheet_state != "visible":
                continue
            sheet.reset_dimensions()  # Some writers state too small a range, which cuts rows off.
            rows: list[Row] = []
            for number, row in enumerate(sheet.iter_rows(), 1):
                cells = [_value(cell) for cell in row]
                for column, cell in enumerate(row):
                    place = (sheet.title, number, column)
                    if cell.data_type == "f":
                        formulas.add(place)
                    elif place in formulas and cell.value is None and cell.data_type == "n":
                        cells[column] = _NO_RESULT
                if filled(cells):
                    rows.append((f"{path}, sheet {show(sheet.title)}, row {number}", cells))
            if rows:
                # Empty cells at the end of a row are not stored.
                width = max(len(cells) for _, cells in rows[:HEADER_ROWS])
                sheets[sheet.title] = [(at, row + [""] * (width - len(row))) for at, row in rows]
    return sheets


def _value(cell: Any) -> Any:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"holds the spreadsheet error {value}. Correct the cell")
    if cell.is_date:
        return Unreadable(f"holds a date or time, {value}. Format the cell as text and retype it")
    if isinstance(value, str):
        # Excel stores the carriage return of a pasted line break as an escape.
        return value.replace("_x000D_", "\r")
    return value
