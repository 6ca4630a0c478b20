"""The task `regression`: a number for each text or pair, as a reranker gives."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from bert_blocks.files import label_cells
from bert_blocks.files.records import Record, key, show
from bert_blocks.files.values import as_label, as_numbers, unpack
from bert_blocks.tasks.shared import scores
from bert_blocks.tasks.shared.labels import finite_numbers
from bert_blocks.tasks.shared.types import Inputs
from bert_blocks.tasks.shared.whole_text import WholeTextTask

_SCORES = {"score", "rating", "stars", "similarity"}
_FRACTION = re.compile(r"\W*\d*([.,]\d+)+([eE][+-]?\d+)?\W*|[+-]?\d+[eE]-\d+")


class RegressionTask(WholeTextTask):
    name = "regression"
    default_options: ClassVar[dict[str, Any]] = {
        **WholeTextTask.default_options,
        # What sentence-transformers is told to apply to a saved folder's values. Never run here.
        "cross_encoder_activation": None,
    }
    export_output = "values"

    def target_array(self, targets: list[Any]) -> np.ndarray:
        y = finite_numbers(targets, "y").reshape(len(targets), -1)
        if y.shape[1] != (width := len(self.labels or [None])):
            raise ValueError(
                f"`y` has {y.shape[1]} values for each example but the model gives {width}. "
                "Pass `build_bert` their names or count as `labels`."
            )
        return y

    def score(self, values: list[np.ndarray], truth: list[np.ndarray]) -> dict[str, float]:
        return scores.correlations(truth, values)

    def records(self, inputs: Inputs, batch_size: int | None, **flags: Any) -> Sequence[Any]:
        rows = self.for_each(inputs, batch_size, np.ndarray.tolist)
        return [{"value": row[0] if len(row) == 1 else row} for row in rows]

    @classmethod
    def suits_labels(cls, records: Sequence[Record], column: str) -> bool:
        if any(isinstance(unpack(record[column]), list) for record in records):
            return False
        names = [as_label(record, column, record[column]) for record in records]
        # Most values being numbers is enough, or one stray "n/a" would turn scores into classes.
        worded = sum(bool(re.search(r"[^\W\deE]", name)) for name in names)
        if worded > len(names) / 2 or not any(map(_FRACTION.fullmatch, set(names))):
            return False
        if key(column) not in _SCORES:
            _refuse_codes(records, column, names)
        return True

    @classmethod
    def read_targets(
        cls, records: Sequence[Record], column: str, inputs: Inputs
    ) -> label_cells.Targets:
        return as_numbers(records, column), None


def _refuse_codes(records: Sequence[Record], column: str, names: Sequence[str]) -> None:
    """Refuses a column with both 1.1 and 1.10: one number, but two sections of a catalogue."""
    spellings: dict[str, str] = {}
    for record, name in zip(records, names, strict=True):
        if not re.fullmatch(r"\d+[.,]\d*[1-9]0*", name):
            continue
        if (other := spellings.setdefault(name.rstrip("0"), name)) != name:
            raise record.error(
                column,
                f"holds both {show(other)} and {show(name)}, which may be two classes or one "
                'number. Set task to "classification" or "regression"',
            )
