"""CSV and TSV files to rows of cells."""

import csv
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from bert_blocks.checks import announce
from bert_blocks.files.decoding import TextFile
from bert_blocks.files.tables import Row, filled, find_header

MAX_CELL = 2**25  # In characters. Without a limit, an unclosed quote reads the whole file.

_EXCEL_HINT = re.compile(r"sep=.\s*", re.IGNORECASE)
_LIMIT_LOCK = threading.Lock()


def _parse(
    lines: Iterable[str],
    delimiter: str,
    quoted: bool = True,
    strict: bool = True,
    trim: bool = True,
) -> Iterator[list[str]]:
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=trim and delimiter != "\t",
        strict=strict,
    )
    while True:
        # csv's limit on a cell is global, so it is raised only while one row is parsed.
        with _LIMIT_LOCK:
            previous = csv.field_size_limit(MAX_CELL)
            try:
                cells = next(reader, None)
            finally:
                csv.field_size_limit(previous)
        if cells is None:
            return
        yield cells


def _with_lines(
    file: TextFile, delimiter: str, quoted: bool = True, trim: bool = True
) -> Iterator[tuple[list[str], list[str]]]:
    """Each row's cells, and the lines that they came from."""
    lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in file:
            lines.append(line)
            yield line

    for cells in _parse(remembered(), delimiter, quoted, trim=trim):
        yield cells, lines.copy()
        lines.clear()


def delimited_rows(
    file: TextFile, usual: str, named: Sequence[str], verbatim: bool
) -> Iterator[Row]:
    """The rows, split at whichever separator gives the best header; `usual` wins a tie."""
    head = file.head(100)
    delimiter = max([usual, *",\t;|"], key=lambda each: _header_score(head, each, named))
    rows = _with_lines(
        replace(file, newline="") if verbatim else file,
        delimiter,
        quoted=delimiter != "\t" or _uses_quoting(file),
        trim=not verbatim or _is_padded(head, delimiter, named),
    )
    seen = {value for cells in _sample(head, delimiter) for value in _values(cells)}
    line, joined = 1, []
    try:
        for cells, lines in rows:
            if len(lines) > 1 and _joins_rows(cells, delimiter, seen):
                joined.append(f"{line} to {line + len(lines) - 1}")
            is_hint = line == 1 and _EXCEL_HINT.fullmatch(delimiter.join(cells))
            if lines[0].strip() and not is_hint:
                yield f"{file.path}, line {line}", cells
            line += len(lines)
    except csv.Error as error:
        raise ValueError(
            f"{file.path}, line {line}: a quoted cell does not end properly, or a cell is too "
            f'long ({error}). Close the quote, and write each " inside it as "".'
        ) from error
    if joined:
        announce(
            f"{file.path}, lines {', '.join(joined[:10])}{', ...' if joined[10:] else ''}: these "
            "look like several rows, but quotes join them into one text. If the quotes belong to "
            'the texts, put each text in quotes and write each " inside it as "".'
        )


def _values(cells: Sequence[str], first_column: int = 0) -> set[tuple[int, str]]:
    """Each cell with its column. All numbers count as alike, since ids and scores never recur."""
    cleaned = (re.sub(r"\d+", "0", cell.rstrip()) for cell in cells)
    return {(column, cell) for column, cell in enumerate(cleaned, first_column) if cell}


def _joins_rows(cells: list[str], delimiter: str, seen: set[tuple[int, str]]) -> bool:
    """Whether a cell of several lines looks like several rows that two stray quotes have joined.

    Its lines must have room for the row's other cells, and one of those must hold a value that is
    `seen` in the same column elsewhere.
    """
    for before, cell in enumerate(cells):
        after = len(cells) - before - 1
        lines = [line.split(delimiter) for line in re.split("[\r\n]+", cell)]
        ends, starts = lines[:-1], lines[1:]
        if ends and min(map(len, ends)) > after and min(map(len, starts)) > before:
            found = [_values(line[len(line) - after :], before + 1) for line in ends]
            found += [_values(line[:before]) for line in starts]
            if any(values & seen or values & _values(cells) for values in found):
                return True
    return False


def _sample(head: list[str], delimiter: str, trim: bool = True) -> list[list[str]]:
    starts = [line[:100_000] for line in head]
    return [cells for cells in _parse(starts, delimiter, strict=False, trim=trim) if filled(cells)]


def _header(
    head: list[str], delimiter: str, named: Sequence[str], trim: bool = True
) -> tuple[int, list[str]]:
    rows = _sample(head, delimiter, trim)
    index, known = find_header(rows, named)
    return known, rows[index] if rows else []


def _header_score(head: list[str], delimiter: str, named: Sequence[str]) -> tuple[int, int]:
    known, cells = _header(head, delimiter, named)
    if known or len(cells) < 2:
        return known, len(cells) if known else 0
    # Without a header, the separator is the one that gives most rows the same width.
    return 0, sum(len(row) == len(cells) for row in _sample(head, delimiter))


def _is_padded(head: list[str], delimiter: str, named: Sequence[str]) -> bool:
    """Whether the header shows that spaces follow each separator, as in "id, text"."""
    _, cells = _header(head, delimiter, named, trim=False)
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _uses_quoting(file: TextFile) -> bool:
    """Whether a tab-separated file quotes cells, as Excel does, or has quotes as plain text."""
    has_bare_quote = False
    try:
        for cells, raw in _with_lines(file, "\t"):
            tabs = [line.count("\t") for line in raw if line.strip()]
            if len(tabs) > 1 and min(tabs) == max(tabs) > 0:
                return False  # Two stray quotes would have joined complete rows into one.
            source = "".join(raw)
            for cell in cells:
                if re.search('["\t\n]', cell):
                    if '"' + cell.replace('"', '""') + '"' in source:
                        return True
                    has_bare_quote = True
    except csv.Error:
        return False
    return not has_bare_quote
