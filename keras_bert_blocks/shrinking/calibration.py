"""Gives a trained student probabilities that mean what they say, and familiarity."""

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import Nest
from bert_blocks.tasks.shared import familiarity
from bert_blocks.tasks.shared.task import softmax
from bert_blocks.tasks.shared.types import Inputs
from keras_bert_blocks.models.auto.calibration import Calibrator, Findings, Trial
from keras_bert_blocks.models.auto.head_tuner import HeadTuner
from keras_bert_blocks.models.auto.holding_out import ENOUGH_TO_MEASURE
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.transfer_set import TransferSet

_MOST_TEXTS = 4000  # Enough to place the classes where there are no labels.


def calibrate(
    teacher: TaskModel, student: TaskModel, transfer: TransferSet, unseen: Inputs
) -> None:
    """Uses held-out examples if there are enough. Otherwise it follows the teacher on `unseen`."""
    ours, theirs = student.head_tuner(), teacher.head_tuner()
    if ours is None or theirs is None or not ours.gives_probabilities:
        return
    calibrator, held = Calibrator(ours, transfer.data), transfer.held_out
    if held is not None and len(held.x) < ENOUGH_TO_MEASURE:
        held = None
    centres = _centres(calibrator, theirs, transfer)
    if held is not None and held.y is not None:
        found = calibrator.conclude([calibrator.try_on(held, centres)])
        if teacher.current_record().familiarity:  # The student keeps the threshold that it had.
            found.pop("threshold", None)
    elif held is not None:
        found = _follow_teacher(calibrator, theirs, transfer.texts_of(held), centres, are_real=True)
    else:
        found = _follow_teacher(calibrator, theirs, unseen, centres, are_real=False)
    calibrator.scale_head(found)
    if centres is not None and "distances" in found:
        calibrator.keep_familiarity(found, centres)


def _centres(calibrator: Calibrator, theirs: HeadTuner, transfer: TransferSet) -> np.ndarray | None:
    """The student's class centres. For a class without examples, the teacher's answers serve."""
    ours = calibrator.head
    if not ours.has_classes:
        return None
    centres = None if transfer.data.y is None else calibrator.centres(transfer.data)
    if centres is None or _lacking(centres, ours):
        texts = transfer.sample(_MOST_TEXTS)
        guessed = calibrator.centres_of(ours.read(texts)[1], theirs.read(texts)[0].argmax(axis=1))
        if centres is None:
            centres = guessed
        else:
            centres = np.where(centres.any(axis=1, keepdims=True), centres, guessed)
    if theirs.model.current_record().familiarity and (lacking := _lacking(centres, ours)):
        checks.announce(
            f"No text is of the label {lacking[0]!r}, so the small model has not learnt it. Shrink "
            "on texts of every label."
        )
    return centres


def _lacking(centres: np.ndarray, head: HeadTuner) -> list[str]:
    absent = np.setdiff1d(np.flatnonzero(~centres.any(axis=1)), head.none_class)
    return [head.model.text_task.labels[number] for number in absent]


def _follow_teacher(
    calibrator: Calibrator, theirs: HeadTuner, texts: Inputs, centres: Nest, are_real: bool
) -> Findings:
    """Takes the teacher's probabilities for `texts` as the truth."""
    (logits, vectors), (wanted, their_vectors) = calibrator.head.read(texts), theirs.read(texts)
    if centres is None:  # Each label is a decision of its own.
        chances = softmax(np.stack([wanted, 0 * wanted], axis=-1))[..., 0]
        return calibrator.conclude([Trial(logits, chances, np.zeros(0))])
    distances = familiarity.distances_to(centres, vectors)
    is_none = wanted.argmax(axis=1) == calibrator.head.none_class
    found = calibrator.conclude([Trial(logits, softmax(wanted), distances, is_none)])
    found.pop("threshold", None)  # The teacher's was learnt from real examples, and carries over.
    if not are_real:  # Made-up texts lie further from the centres than real ones would.
        del found["distances"]
        if known := theirs.model.current_record().familiarity:
            far = familiarity.distances_to(known.centres, their_vectors)
            found["distances"] = familiarity.carried_over(known, far, distances).tolist()
    return found
