"""Finds where a file has its slots: in a column of offsets, marked in its texts, or both."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property

from bert_blocks.files.columns import SLOT_COLUMNS, SPANS, Columns, holds_words
from bert_blocks.files.label_cells import label_names
from bert_blocks.files.marked_texts import MarkedTexts
from bert_blocks.files.markup import find_marks
from bert_blocks.files.offsets import has_no_spans, read_spans
from bert_blocks.files.projects.project import Project
from bert_blocks.files.records import Record, key, show
from bert_blocks.files.values import unpack

#: The column that marked slots are put in. No text file can have one of this name.
MARKED = "\0marked slots"
_MAY_HOLD_SPANS = SLOT_COLUMNS | {"label", "labels"}


class SlotCells:
    """The slots of one file. `text` are its text columns, and `label` those that were named."""

    def __init__(
        self, records: Sequence[Record], columns: Columns, text: list[str], label: list[str]
    ) -> None:
        self._records, self._text = records, text[0]
        self._has_plain_texts = len(text) == 1 and not holds_words(records[0], text)
        self._beside_intents = "intent" in (map(key, label) if label else columns.names)
        self._label_columns = label or _named(columns, _MAY_HOLD_SPANS)
        self._span_columns = _named(columns, SPANS) if self._has_plain_texts else []

    def idle_columns(self, is_marked: bool) -> list[str]:
        """The columns named for spans that give none: those left blank, or replaced by markup."""
        return [
            name
            for name in self._span_columns
            if (is_marked and not self.offsets) or all(has_no_spans(r, name) for r in self._records)
        ]

    @cached_property
    def offsets(self) -> str | None:
        """The column in which some record gives spans by their offsets."""
        filled = (c for c in self._label_columns if any(_has_offsets(r, c) for r in self._records))
        return next(filled, None)

    def has_markup(self, markup: bool | None, takes_slots: bool | None) -> bool:
        """Whether to read markup. Either argument is `None` if the caller has left it open."""
        if not self._has_plain_texts or markup is not None:
            return self._has_plain_texts and bool(markup)
        texts = (record.get(self._text) for record in self._records)
        if not any(isinstance(text, str) and any(find_marks(text)) for text in texts):
            return False
        marks = self._survey(self._records)
        if self.offsets:
            given = self._check_given_offsets(self.offsets)
            return bool(given & marks.names.keys()) or marks.show_slots(beside_intents=False)
        if takes_slots:
            return marks.has_marks
        if marks.show_slots(self._beside_intents):
            return True
        if takes_slots is None:
            marks.warn_of_doubt(self._beside_intents)
        return False

    def move_markup(self, records: Sequence[Record], project: Project, trusted: bool) -> None:
        """Takes the markup out of the texts. The spans go to the offsets' column, or `MARKED`."""
        marks, marked = self._survey(records), list(self._without_offsets(records))
        column = self.offsets or MARKED
        for record in marked:
            try:
                record[self._text], slots = marks.read(record.where, record[self._text], trusted)
            except ValueError as error:
                way_out = "If no text marks slots, set markup=False (--no-markup)."
                raise ValueError(f"{error} {way_out}") from None
            record[column] = project.note_slots(record.where, record[self._text], slots)
        # This warns of slips such as "City" beside "city".
        label_names(marked, [[name for _, _, name in record[column]] for record in marked])
        if not trusted:
            marks.warn_of_code()

    def _without_offsets(self, records: Iterable[Record]) -> Iterator[Record]:
        """The records whose text may have markup. Offsets count every character of theirs."""
        for record in records:
            is_free = not self.offsets or has_no_spans(record, self.offsets)
            if is_free and isinstance(record.get(self._text), str):
                yield record

    def _survey(self, records: Iterable[Record]) -> MarkedTexts:
        return MarkedTexts((r.where, r[self._text]) for r in self._without_offsets(records))

    def _check_given_offsets(self, column: str) -> set[str]:
        """The slots that are given by offsets. No record may give one both ways."""
        names: set[str] = set()
        for record in self._records:
            with suppress(ValueError):  # Bad offsets are reported when the targets are read.
                text = str(record.get(self._text))
                names |= {name for _, _, name in read_spans(record, column, text)}
        for record in self._records:
            marks = MarkedTexts([(record.where, str(record.get(self._text)))])
            if (both := names & marks.names.keys()) and _has_offsets(record, column):
                raise record.error(
                    column,
                    f"gives offsets, but the text marks {show(min(both))} too. Keep one of them, "
                    "or set markup=False (--no-markup on the command line)",
                )
        return names


def without_markup(
    records: Iterable[Record],
    reopen: Callable[[], Iterable[Record]],
    columns: Columns,
    text: str,
    trusted: bool,
) -> Iterator[Record]:
    """A stream of records, with the markup taken out of their texts if it clearly is markup.

    The first mark has the file read once more, since only all its texts can tell.
    """
    span_columns = _named(columns, _MAY_HOLD_SPANS)

    def may_be_marked(record: Record) -> bool:
        has_offsets = (_has_offsets(record, column) for column in span_columns)
        return isinstance(record.get(text), str) and not any(has_offsets)

    @cache
    def file_marks() -> MarkedTexts | None:
        if trusted:
            return MarkedTexts([])
        marks = MarkedTexts((r.where, r[text]) for r in reopen() if may_be_marked(r))
        return marks if marks.show_slots("intent" in columns.names) else None

    for record in records:
        has_marks = isinstance(cell := record.get(text), str) and any(find_marks(cell))
        if has_marks and may_be_marked(record) and (marks := file_marks()):
            with suppress(ValueError):  # What users typed is never refused for its brackets.
                record[text], _ = marks.read(record.where, record[text], trusted)
        yield record


def _named(columns: Columns, meanings: set[str]) -> list[str]:
    return [name for meaning, name in columns.names.items() if meaning in meanings]


def _has_offsets(record: Record, column: str) -> bool:
    cell = unpack(record.get(column))
    return isinstance(cell, list) and any(isinstance(item, list | tuple | dict) for item in cell)
