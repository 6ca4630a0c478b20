"""Gives a trained student probabilities that mean what they say, and familiarity."""

from typing import Any

import numpy as np

from bert_blocks.tasks.shared import familiarity
from bert_blocks.tasks.shared.task import softmax
from keras_bert_blocks.models.auto.auto_fit import ENOUGH_TO_MEASURE
from keras_bert_blocks.models.auto.head_tuner import HeadTuner, Trial
from keras_bert_blocks.shrinking.lessons import Lessons

_MOST_TEXTS = 4000  # To place the classes without labels.


def calibrate(teacher: Any, student: Any, lessons: Lessons) -> None:
    """Uses held-out examples if there are enough. Otherwise it follows the teacher on new texts."""
    ours, theirs = (model._head_tuner(None) for model in (student, teacher))
    if ours is None or not ours.gives_probabilities:
        return
    held = lessons.held_out
    is_real = held is not None and len(held[0]) >= ENOUGH_TO_MEASURE
    texts = lessons.texts_of(held) if held and is_real else lessons.probes(student.tokenizer)
    centres = _centres(ours, theirs, lessons)
    if held and is_real and held[1] is not None:
        ours.finish(ours.conclude([ours.try_on(held, centres)]), centres)
        return
    (logits, vectors), (wanted, their_vectors) = (tuner.read(texts) for tuner in (ours, theirs))
    if centres is None:
        chances = softmax(np.stack([wanted, 0 * wanted], axis=-1))[..., 0]
        ours.finish(ours.conclude([Trial(logits, chances, np.zeros(0))]), None)
        return
    distances = familiarity.distances_to(centres, vectors)
    found = ours.conclude([Trial(logits, softmax(wanted), distances)])
    if not is_real:
        if (known := teacher._current_familiarity()) is None:
            centres = None
        else:
            their_distances = familiarity.distances_to(known.centres, their_vectors)
            found["distances"] = familiarity.carried_over(known, their_distances, distances)
    ours.finish(found, centres)


def _centres(ours: HeadTuner, theirs: HeadTuner, lessons: Lessons) -> np.ndarray | None:
    if lessons.data[1] is not None or not ours.has_classes:
        return ours.centres(lessons.data)
    texts = lessons.sample(_MOST_TEXTS)
    classes = theirs.read(texts)[0].argmax(axis=1)
    return familiarity.find_centres(ours.read(texts)[1], classes, ours.layer.units)
