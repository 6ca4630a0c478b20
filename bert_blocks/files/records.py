"""The form that every format is brought to: named values that know where they came from."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from bert_blocks.files.translations import TRANSLATIONS

_REPR = reprlib.Repr()
_REPR.maxstring = 60


def show(value: object) -> str:
    """A value as it is quoted in a message: short and on one line."""
    return _REPR.repr(value)


def listing(names: Iterable[object]) -> str:
    shown = [show(name) for name in names]
    return ", ".join(shown[:30]) + (", ..." if len(shown) > 30 else "")


@lru_cache(maxsize=1024)
def spelling(name: str) -> str:
    """A column's name without case and spacing, so that "Sentence 1" finds "sentence1"."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def _without_accents(name: str) -> str:
    """Also folds full-width digits, and the Turkish dotless i, whose capital is a plain I."""
    letters = unicodedata.normalize("NFKD", name).casefold().replace("ı", "i")
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


_ENGLISH = {
    _without_accents(spelling(word)) + ending: english + ending
    for english, words in TRANSLATIONS.items()
    for word in words.split()
    for ending in (["", *"12ab"] if english in ("text", "sentence", "question") else [""])
}


@lru_cache(maxsize=1024)
def key(name: str) -> str:
    """What a column's name means: its `spelling`, or for a usual name, the English one."""
    return _ENGLISH.get(_without_accents(spelling(name)), spelling(name))


@dataclass(frozen=True)
class Unreadable:
    """Stands for a bad value, which is an error only if its column is used."""

    cause: str
    value: object = None  # What the cell holds, for copying it to a file of results.


class Record:
    """One row, JSON object or sentence. `where` is its file and line.

    `annotated` names the fields that a labelling tool added, where the format tells them apart.
    """

    __slots__ = ("annotated", "cells", "names", "values", "where")

    def __init__(self, where: str, names: Iterable[str], values: Iterable[Any]) -> None:
        self.where = where
        self.names = tuple(names)
        self.cells = tuple(values)  # As the file has them, whatever is later put in `values`.
        self.annotated: tuple[str, ...] = ()
        self.values: dict[str, Any] = {}
        # A short row leaves its last columns out.
        for name, value in zip(self.names, self.cells, strict=False):
            repeated = spelling(name) in self.values
            self[name] = Unreadable("occurs twice. Rename one") if repeated else value

    def get(self, column: str) -> Any:
        return self.values.get(spelling(column))

    def __contains__(self, column: str) -> bool:
        return spelling(column) in self.values

    def __setitem__(self, column: str, value: object) -> None:
        self.values[spelling(column)] = value

    def __getitem__(self, column: str) -> Any:
        if column not in self:
            raise self.error(column, "is missing. Add it, or remove the row")
        value = self.get(column)
        if isinstance(value, Unreadable):
            raise self.error(column, value.cause)
        return value

    def error(self, column: str, cause: str) -> ValueError:
        return ValueError(f"{self.where}: column {show(column)} {cause}.")
