"""The half of a task that says how data files are read for it. It needs no model."""

from collections.abc import Sequence
from typing import Any, ClassVar

from bert_blocks.files.columns import Columns
from bert_blocks.files.label_cells import Targets
from bert_blocks.files.records import Record


class FileRules:
    """The defaults suit a task that reads texts or pairs, and no labels."""

    #: Whether the task reads a label column.
    is_labelled: ClassVar[bool] = False
    #: Whether a column of any name is taken for the labels, if it is the only one left.
    guesses_label_column: ClassVar[bool] = False
    #: Whether a target is a list, even if it holds one item or none.
    has_list_targets: ClassVar[bool] = False
    #: Whether several columns can hold the labels.
    takes_label_columns: ClassVar[bool] = False
    #: Whether targets point into the text, which must then be read exactly as it is.
    has_offsets: ClassVar[bool] = False
    #: Whether an input may be a list of words.
    takes_words: ClassVar[bool] = False
    #: Whether a column named "answer" is the second text of a pair, rather than the label.
    answer_is_text: ClassVar[bool] = False
    #: Whether a pair without a label may be followed by texts that do not match its first.
    takes_negatives: ClassVar[bool] = False
    #: What the command calls the texts of an input.
    input_names: ClassVar[tuple[str, str]] = ("text", "text_pair")

    @classmethod
    def text_columns(
        cls, columns: Columns, text: Sequence[str], label: Sequence[str], to_learn: bool
    ) -> list[str]:
        """One column or two. `text` and `label` are those that the caller named."""
        return columns.text(text, label, cls.answer_is_text)

    @classmethod
    def label_columns(cls, columns: Columns, text: list[str], named: list[str]) -> list[str]:
        """The columns that hold the targets. `named` are those that the caller named."""
        if not cls.is_labelled:
            return []
        unused = [] if named else columns.other_half(for_slots=cls.has_offsets)
        return columns.label([*text, *unused], named, cls.guesses_label_column)

    @classmethod
    def suits_inputs(
        cls, first: Record, columns: Columns, text: Sequence[str], label: Sequence[str]
    ) -> bool:
        """Whether the text columns, and the names of the others, show that this is the task."""
        return False

    @classmethod
    def suits_labels(cls, records: Sequence[Record], column: str) -> bool:
        """Whether the label column's values suit the task. Of several, the last in `TASKS` wins."""
        return False

    @classmethod
    def read_columns(
        cls, records: Sequence[Record], columns: list[str], inputs: list[Any]
    ) -> Targets:
        """As `read_targets`. A task that takes several label columns overrides this."""
        return cls.read_targets(records, columns[0], inputs)

    @classmethod
    def read_targets(cls, records: Sequence[Record], column: str, inputs: list[Any]) -> Targets:
        """Returns a target for each record, and the label names if the task has any."""
        raise NotImplementedError
