"""The task `multi_label`: any number of labels for each text or pair."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np

from bert_blocks import checks, display
from bert_blocks.batches.rows import Nest
from bert_blocks.files import label_cells
from bert_blocks.files.columns import Columns
from bert_blocks.files.records import Record, show
from bert_blocks.files.values import as_label, unpack
from bert_blocks.tasks.shared import reports, scores
from bert_blocks.tasks.shared.labels import LabelIndex, finite_numbers
from bert_blocks.tasks.shared.reports import Report
from bert_blocks.tasks.shared.types import Inputs, UserData
from bert_blocks.tasks.shared.whole_text import Scores, WholeTextTask, named_scores
from bert_blocks.text.inputs import Text


@dataclasses.dataclass(frozen=True)
class MultiLabelClassification(display.Shown):
    """The labels that apply, likeliest first, and the probability of every label."""

    labels: list[str]
    scores: Scores = Scores()  # noqa: RUF009

    def as_row(self) -> display.Row:
        return {"labels": self.labels, "scores": [self.scores[label] for label in self.labels]}


class MultiLabelTask(WholeTextTask):
    name = "multi_label"
    export_output, export_activation = "scores", "sigmoid"
    output_kind, problem_type = "labels", "multi_label_classification"
    mediapipe = "TextClassifier"
    has_list_targets = takes_label_columns = True

    @overload
    def classify(
        self: Any, texts: Text, *, threshold: float = 0.5, batch_size: int | None = None
    ) -> MultiLabelClassification: ...
    @overload
    def classify(
        self: Any, texts: Iterable[Text], *, threshold: float = 0.5, batch_size: int | None = None
    ) -> list[MultiLabelClassification]: ...
    def classify(
        self, texts: UserData, *, threshold: float = 0.5, batch_size: int | None = None
    ) -> Any:
        """Returns a `MultiLabelClassification` for a text or pair, or a list for a list."""
        checks.check_fraction("threshold", threshold)
        labels = list(self.labels)

        def decode(logits: np.ndarray) -> MultiLabelClassification:
            probabilities = np.exp(-np.logaddexp(0, -logits.astype("float64")))
            applying = np.flatnonzero(probabilities > threshold)
            ranked = applying[np.argsort(-probabilities[applying], kind="stable")]
            return MultiLabelClassification(
                [labels[index] for index in ranked], named_scores(labels, probabilities)
            )

        return self.for_each(texts, batch_size, decode)

    def records(self, inputs: Inputs, batch_size: int | None, **flags: Any) -> Sequence[Any]:
        return self.classify(inputs, batch_size=batch_size)

    def name_example(self, label: str, words: str, sample: tuple[Nest, Nest]) -> Nest:
        is_row = not isinstance(sample[1], str) and np.size(sample[1]) == len(self.labels)
        return (words, [label]) if isinstance(sample[0], str) and not is_row else None

    def target_array(self, targets: list[Any]) -> np.ndarray:
        """Takes each example's labels, or a row of zeros and ones."""
        rows = [list(t) if isinstance(t, list | tuple | set | np.ndarray) else [t] for t in targets]
        if all(len(row) == len(self.labels) and all(map(_is_probability, row)) for row in rows):
            return finite_numbers(rows, "y")
        index = LabelIndex(self.labels)
        y = np.zeros((len(rows), len(self.labels)), "float32")
        for number, row in enumerate(rows):
            columns = [index(label, f"A label in `y[{number}]`") for label in row]
            if len(set(columns)) < len(columns) and all(map(_is_probability, row)):
                raise ValueError(
                    f"`y[{number}]` is {row}. Give the labels that apply, or a 0 or 1 for each of "
                    f"the {len(self.labels)} labels in every row."
                )
            y[number, columns] = 1
        return y

    def score(self, logits: list[np.ndarray], truth: list[Nest]) -> Report:
        predicted, actual, counts = _decisions(logits, truth)
        return {
            "accuracy": float((predicted == actual).mean()),
            "micro_f1": float(scores.f1(*(count.sum() for count in counts))),
            "macro_f1": scores.macro_f1(*counts),
        }

    def details(self, logits: list[np.ndarray], truth: list[Nest], inputs: Inputs) -> Report:
        names = np.array(self.labels, object)
        predicted, actual, counts = _decisions(logits, truth)
        mistakes = []
        for index in np.flatnonzero((predicted != actual).any(axis=1)):
            wanted, got = actual[index], predicted[index]
            # The probability of the surest wrong decision, less that of its opposite.
            doubt = np.tanh(np.abs(logits[index][wanted != got]).max() / 2)
            mistakes.append((index, doubt, list(names[wanted & ~got]), list(names[got & ~wanted])))
        swaps = [(a[0], b[0]) for _, _, a, b in mistakes if len(a) == len(b) == 1]
        return {
            "per_class": reports.per_class(self.labels, *counts),
            "confused_pairs": reports.confused_pairs(swaps),
            "likely_mislabelled": reports.likely_mislabelled(mistakes, inputs),
        }

    def from_served(self, outputs: dict[str, np.ndarray]) -> np.ndarray:
        probabilities = np.clip(outputs["scores"].astype("float64"), 1e-30, 1 - 2**-24)
        return (np.log(probabilities) - np.log1p(-probabilities)).astype("float32")

    @classmethod
    def suits_labels(cls, records: Sequence[Record], column: str) -> bool:
        values = [unpack(record[column]) for record in records]
        if all(isinstance(value, list) and len(value) == 1 for value in values):
            checks.announce(
                f"{records[0].where}: column {show(column)} holds lists, so the task is "
                '"multi_label", but every row has one label. Set task to "classification" if a '
                "text can have only one."
            )
        return any(isinstance(value, list) for value in values)

    @classmethod
    def suits_inputs(
        cls, first: Record, columns: Columns, text: Sequence[str], label: Sequence[str]
    ) -> bool:
        return len(label) > 1

    @classmethod
    def read_columns(
        cls, records: Sequence[Record], columns: list[str], inputs: Inputs
    ) -> label_cells.Targets:
        if len(columns) > 1:
            return label_cells.read_indicators(records, columns)
        return super().read_columns(records, columns, inputs)

    @classmethod
    def read_targets(
        cls, records: Sequence[Record], column: str, inputs: Inputs
    ) -> label_cells.Targets:
        sets = _label_sets(records, column)
        return sets, label_cells.label_names(records, sets)


def _decisions(logits: list[np.ndarray], truth: list[Nest]) -> tuple[Nest, Nest, list[np.ndarray]]:
    """The predicted labels, the given ones, and each label's hits, predictions and examples."""
    predicted, actual = np.array([row > 0 for row in logits]), np.array([y > 0.5 for y in truth])
    return predicted, actual, [x.sum(axis=0) for x in (predicted & actual, predicted, actual)]


def _label_list(record: Record, column: str) -> list[str]:
    value = unpack(record[column])
    if isinstance(value, str):
        value = label_cells.split(value)
    items = value if isinstance(value, list) else [value]
    return [as_label(record, column, item) for item in items]


def _label_sets(records: Sequence[Record], column: str) -> list[list[str]]:
    lists = [_label_list(record, column) for record in records]
    alone = {name for names in lists for name in names}
    for number, record in enumerate(records):
        if not isinstance(unpack(record[column]), list):
            lists[number] = label_cells.split_hashes(lists[number], alone)
    # Beside lists such as [1] or [2, 5], the list [0, 1] names two labels.
    all_vectors = all(len(names) == 2 and set(names) <= {"0", "1"} for names in lists if names)
    for record, names in zip(records, lists, strict=True):
        if names and set(names) <= {"0", "1"} and (all_vectors or len(set(names)) < len(names)):
            raise record.error(
                column,
                f"holds the 0/1 vector {show(record[column])}. List the labels that apply, by name",
            )
    return [list(dict.fromkeys(names)) for names in lists]


def _is_probability(value: object) -> bool:
    return isinstance(value, int | float | np.number | np.bool_) and 0 <= float(value) <= 1
