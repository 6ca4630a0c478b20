"""The spreadsheet that `bert-blocks suggest` writes for someone to fill in, and reading it back."""

import re
from collections.abc import Iterable

from bert_blocks.checks import announce, counted
from bert_blocks.files.records import Record
from bert_blocks.files.values import is_blank
from bert_blocks.text.tags import Chunk

TEXT, LABEL, GUESS, WHY = COLUMNS = "text", "label", "guess", "why"
#: The apostrophe that `write_table` puts before text that a spreadsheet would run as a formula.
_GUARD = re.compile(r"^'(?=\s*[-=+@－＝＋＠]|[\t\r\n])")


def is_sheet(first: Record) -> bool:
    return all(column in first for column in COLUMNS)


def filled_rows(records: list[Record], source: str) -> list[Record]:
    """The rows that have been given a label, with their texts as they were written."""
    filled = [record for record in records if not is_blank(record.get(LABEL))]
    if not filled:
        raise ValueError(
            f"{source}: no row has a label yet. Fill in the column {LABEL!r}, copying {GUESS!r} "
            "where that is right."
        )
    if blank := len(records) - len(filled):
        announce(f"{source}: left out {counted(blank, 'row')} without a label.")
    for record in filled:
        if isinstance(text := record.get(TEXT), str):
            record[TEXT] = _GUARD.sub("", text)
    return filled


def with_markup(text: str, spans: Iterable[Chunk]) -> str:
    """Marks slots as in `[New York](city)`, so that they can be corrected by typing."""
    parts, done = [], 0
    for start, end, name in sorted(spans):
        if _escaped(words := text[start:end]) == words:  # Markup cannot hold a bracket.
            parts += [_escaped(text[done:start]), f"[{words}]({name})"]
            done = end
    return "".join([*parts, _escaped(text[done:])])


def _escaped(text: str) -> str:
    return re.sub(r"[\[\]]", r"\\\g<0>", text)
