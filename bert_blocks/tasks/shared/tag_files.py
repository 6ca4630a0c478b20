"""How data files are read for a tagger."""

from collections.abc import Sequence
from typing import Any, ClassVar

from bert_blocks.files import label_cells
from bert_blocks.files.columns import SPANS, Columns, holds_words
from bert_blocks.files.examples import sort_tags
from bert_blocks.files.label_cells import Targets
from bert_blocks.files.offsets import read_spans
from bert_blocks.files.records import Record, key
from bert_blocks.files.values import unpack
from bert_blocks.tasks.shared.file_rules import FileRules


class TagFileRules(FileRules):
    """Lists of words with a tag for each, or texts with spans."""

    name: ClassVar[str]
    is_labelled = has_list_targets = has_offsets = takes_words = True

    @classmethod
    def text_columns(
        cls, columns: Columns, text: Sequence[str], label: Sequence[str], to_learn: bool
    ) -> list[str]:
        return columns.one_text(text, label, cls.name)

    @classmethod
    def suits_inputs(
        cls, first: Record, columns: Columns, text: Sequence[str], label: Sequence[str]
    ) -> bool:
        return holds_words(first, text)

    @classmethod
    def suits_labels(cls, records: Sequence[Record], column: str) -> bool:
        values = (unpack(record[column]) for record in records)
        items = (item for value in values if isinstance(value, list) for item in value)
        return key(column) in SPANS or any(isinstance(x, list | tuple | dict) for x in items)

    @classmethod
    def read_targets(cls, records: Sequence[Record], column: str, inputs: list[Any]) -> Targets:
        rows = zip(records, inputs, strict=True)
        if isinstance(inputs[0], list):
            tags = [label_cells.read_tags(record, column, words) for record, words in rows]
            return tags, sort_tags(tag for row in tags for tag in row)
        spans = [read_spans(record, column, text) for record, text in rows]
        types = {label for row in spans for _, _, label in row}
        return spans, sort_tags(["O", *(f"{edge}-{name}" for name in types for edge in "BI")])
