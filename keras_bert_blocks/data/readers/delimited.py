"""CSV and TSV files to rows of cells."""

import csv
import importlib.util
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from keras_bert_blocks.data.readers.decoding import TextFile
from keras_bert_blocks.data.readers.tables import Row, filled, find_header

MAX_CELL = 2**25  # Characters. It stops an unclosed quote from taking the file into memory.

_EXCEL_HINT = re.compile(r"sep=.\s*", re.IGNORECASE)


def _private_parser() -> Any:
    """A second instance of the module behind `csv`, whose cell size limit is ours alone."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_CELL)
    return module


_PARSER = _private_parser()


def _parse(
    lines: Iterable[str],
    delimiter: str,
    quoted: bool = True,
    strict: bool = True,
    trim: bool = True,
) -> Any:
    return _PARSER.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=trim and delimiter != "\t",
        strict=strict,
    )


def delimited_rows(
    file: TextFile, usual: str, named: Sequence[str], verbatim: bool
) -> Iterator[Row]:
    """The rows, split at whichever separator gives the best header; `usual` wins a tie."""
    head = file.head(100)
    delimiter = max([usual, *",\t;|"], key=lambda each: _header_score(head, each, named))
    reader = _parse(
        replace(file, newline="") if verbatim else file,
        delimiter,
        quoted=delimiter != "\t" or _uses_quoting(file),
        trim=not verbatim or _is_padded(head, delimiter, named),
    )
    line = 1
    try:
        for cells in reader:
            if line > 1 or not _EXCEL_HINT.fullmatch(delimiter.join(cells)):
                yield f"{file.path}, line {line}", cells
            line = reader.line_num + 1
    except _PARSER.Error as error:
        raise ValueError(
            f"{file.path}, line {line}: a quoted cell does not end properly, or a cell is too "
            f'long ({error}). Close the quote, and write each " inside it as "".'
        ) from error


def _header(
    head: list[str], delimiter: str, named: Sequence[str], trim: bool = True
) -> tuple[int, list[str]]:
    starts = [line[:100_000] for line in head]
    rows = [cells for cells in _parse(starts, delimiter, strict=False, trim=trim) if filled(cells)]
    index, known = find_header(rows, named)
    return known, rows[index] if rows else []


def _header_score(head: list[str], delimiter: str, named: Sequence[str]) -> tuple[int, int]:
    known, cells = _header(head, delimiter, named)
    return known, len(cells)


def _is_padded(head: list[str], delimiter: str, named: Sequence[str]) -> bool:
    """Whether the header shows that spaces follow each separator, as in "id, text"."""
    _, cells = _header(head, delimiter, named, trim=False)
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _uses_quoting(file: TextFile) -> bool:
    """Whether a tab-separated file quotes cells, as Excel does, or has quotes as plain text."""
    raw: list[str] = []

    def remembered() -> Iterator[str]:
        for line in file:
            raw.append(line)
            yield line

    has_bare_quote = False
    try:
        for cells in _parse(remembered(), "\t"):
            tabs = [line.count("\t") for line in raw if line.strip()]
            if len(tabs) > 1 and min(tabs) == max(tabs) > 0:
                return False  # Two stray quotes would have joined complete rows into one.
            source = "".join(raw)
            raw.clear()
            for cell in cells:
                if re.search('["\t\n]', cell):
                    if '"' + cell.replace('"', '""') + '"' in source:
                        return True
                    has_bare_quote = True
    except _PARSER.Error:
        return False
    return not has_bare_quote
