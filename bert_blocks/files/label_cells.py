"""Cells that hold the names of labels: one, or several with separators."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from bert_blocks.checks import announce
from bert_blocks.files.examples import sort_labels
from bert_blocks.files.records import Record, listing, show
from bert_blocks.files.values import as_label, as_list, is_number

Targets = tuple[list[Any], Any]  # A target for each record, and the names of the labels.

# Commas, semicolons and bars: ASCII, Chinese and Japanese in each width, Arabic, Ethiopic, Burmese.
_SEPARATOR = re.compile("[,;|，、；｜､﹐﹑﹔،؛፣፤၊]")
# doccano joins labels with "#", which is also part of names such as "C#".
_HASH = re.compile(r"(?<=\S)#(?=[^\s#])")
_INDICATOR = {"0": False, "1": True, "false": False, "true": True}


def split(cell: str) -> list[str]:
    return [part.strip() for part in _SEPARATOR.split(cell) if part.strip()]


def split_hashes(names: list[str], alone: set[str]) -> list[str]:
    """Splits "art#war" if one of its parts is a label by itself. "FOOD#PRICE" may be one name."""
    pieces = [(name, _HASH.split(name)) for name in names]
    return [each for name, parts in pieces for each in (parts if alone & {*parts} else [name])]


def label_names(records: Sequence[Record], targets: Sequence[list[str]]) -> list[str]:
    """The sorted names in `targets`. Warns of any that look like slips."""
    first: dict[str, Record] = {}
    for record, names in zip(records, targets, strict=True):
        for name in names:
            first.setdefault(name, record)
    mostly_numbers = (
        sum(all(map(is_number, names)) for names in targets if names) > len(targets) / 2
    )
    words = [name for name in first if not is_number(name)]
    if mostly_numbers and words:
        announce(
            f"{first[words[0]].where}: most labels are numbers, yet {listing(words)} is read as a "
            "label too. Correct or remove such rows if it is not one."
        )
    spellings: dict[str, str] = {}
    for name, record in first.items():
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := spellings.setdefault(plain, name)) != name:
            announce(
                f"{record.where}: {show(name)} and {show(other)} are read as two labels. "
                "Spell them alike if they are one."
            )
    return sort_labels(first)


def read_indicators(records: Sequence[Record], columns: Sequence[str]) -> Targets:
    """Reads labels that each have a column of their own, which holds 0 or 1."""

    def is_set(record: Record, column: str) -> bool:
        value = as_label(record, column, record[column])
        if value not in _INDICATOR:
            raise record.error(
                column, f"holds {show(value)}. With several label columns, write 0 or 1 in each"
            )
        return _INDICATOR[value]

    names = sort_labels(columns)
    return [[name for name in names if is_set(record, name)] for record in records], names


def read_tags(record: Record, column: str, words: list[str]) -> list[str]:
    tags = [as_label(record, column, tag) for tag in as_list(record, column, "tags")]
    if len(tags) != len(words):
        raise record.error(
            column, f"has {len(tags)} tags for {len(words)} words. Give each word one tag"
        )
    return tags
