"""Writes predictions as CSV, TSV or JSON Lines."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, TextIO

from bert_blocks.checks import announce
from bert_blocks.files.records import listing

Record = dict[str, Any]


def write_json_lines(batches: Iterable[list[Record]], file: TextIO) -> None:
    for records in batches:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        file.flush()


def write_table(batches: Iterable[list[Record]], file: TextIO, delimiter: str = ",") -> None:
    # Quoting all text keeps it whole in spreadsheets that split at semicolons instead.
    writer = csv.writer(
        file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
    )
    header: list[str] = []
    left_out: dict[str, None] = {}
    for records in batches:
        # Objects from JSON may differ in their fields, and only the first batch can add columns.
        names = dict.fromkeys(name for record in records for name in record)
        if not header:
            header = list(names)
            writer.writerow(map(_cell, header))
        left_out |= {name: None for name in names if name not in header}
        writer.writerows([_cell(record.get(name)) for name in header] for record in records)
        file.flush()
    if left_out:
        announce(
            f"The fields {listing(left_out)} first occur far down the input, so the table has no "
            "columns for them. JSON Lines (--json) keeps them."
        )


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    start = unicodedata.normalize("NFKC", value.lstrip()[:1])
    is_risky = start.startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r", "\n"))
    return f"'{value}" if is_risky and not re.fullmatch(r"-[0-9]+(\.[0-9]+)?", value) else value
