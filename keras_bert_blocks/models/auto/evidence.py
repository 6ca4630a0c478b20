"""Chooses what an automatic fit calibrates on. It must be examples that no fit has taught."""

import dataclasses

import numpy as np

from bert_blocks.batches.rows import take_rows
from bert_blocks.tasks.shared.fit_record import FitRecord
from keras_bert_blocks.models.auto import holding_out
from keras_bert_blocks.models.auto.holding_out import ENOUGH_TO_MEASURE, MANY_EXAMPLES
from keras_bert_blocks.training.data_source import Columns

# Examples can speak for the data only if their classes make up this share of it.
ENOUGH_COVERAGE = 0.9


@dataclasses.dataclass(frozen=True)
class Evidence:
    """With neither `held_out` nor `rehearsals`, only an earlier calibration is left to follow."""

    held_out: Columns | None = None
    #: For each trial run, marks the training examples that it does without.
    rehearsals: list[np.ndarray] = dataclasses.field(default_factory=list)
    #: Whether the model may know these examples by heart, for want of any better ones.
    may_be_seen: bool = False


def choose_evidence(
    record: FitRecord,
    data: Columns,
    classes: np.ndarray,
    held_out: Columns | None,
    held_classes: np.ndarray,
    is_users_own: bool,
) -> Evidence:
    """Prefers held-out examples, then rehearsals, then the model's earlier calibration.

    Args:
        classes: That of each example of `data`, or zeros. `held_classes` are those of `held_out`.
        is_users_own: Whether `held_out` was given as `validation_data`.
    """
    is_new = ~record.has_trained_on(data.x)

    def covers(some_classes: np.ndarray) -> bool:
        return bool(np.isin(classes, some_classes).mean() >= ENOUGH_COVERAGE)

    usable = None
    if held_out is not None and (unseen := ~record.has_trained_on(held_out.x)).any():
        usable = take_rows(held_out, unseen)
        is_enough = unseen.sum() >= ENOUGH_TO_MEASURE or is_new.sum() >= MANY_EXAMPLES
        if is_enough and (is_new.all() or covers(held_classes[unseen])):
            return Evidence(usable, may_be_seen=record.has_unknown_history and not is_users_own)

    fewest = ENOUGH_TO_MEASURE if record.familiarity else min(ENOUGH_TO_MEASURE, len(is_new) / 2)
    has_enough_new = is_new.sum() >= fewest and covers(classes[is_new])
    if record.familiarity and not has_enough_new:
        return Evidence()
    eligible = is_new if has_enough_new else np.ones_like(is_new)
    if rehearsals := holding_out.rehearsals(data.x, classes, eligible):
        may_be_seen = record.has_unknown_history or not has_enough_new
        return Evidence(rehearsals=rehearsals, may_be_seen=may_be_seen)
    return Evidence(usable)  # No class can spare an example.
