"""How a student's answers compare with its teacher's, on texts that need no labels."""

from collections.abc import Hashable, Sequence

import numpy as np

from bert_blocks.tasks.question_answering import AnsweringTask
from bert_blocks.tasks.shared.task import softmax
from bert_blocks.tasks.shared.types import Inputs
from bert_blocks.tasks.token_classification import TaggingTask
from bert_blocks.text.vectors import unit_length
from keras_bert_blocks.models.task_model import TaskModel

#: By name, the teacher's figure and then the student's.
Figures = dict[str, tuple[float, float]]
#: The endings of the names of the figures that take the teacher's answers for the truth.
LIKENESSES = ("agreement", "_to_teacher", "cosine")
_FindsSpans = TaggingTask | AnsweringTask


def compare_answers(
    teacher: TaskModel, student: TaskModel, texts: Inputs, passages: Inputs
) -> Figures:
    """Gives a figure or two for each of the models' heads.

    Args:
        passages: What an embedder searches, with `texts` as its queries.
    """
    figures: Figures = {}
    parts = teacher.text_task.parts
    prefixes = ["intent_", "slot_"] if len(parts) > 1 else [""]  # As in the task's report.
    for number, (prefix, part) in enumerate(zip(prefixes, parts, strict=True)):
        ours = student.text_task.parts[number]
        if isinstance(part, _FindsSpans) and isinstance(ours, _FindsSpans):
            spans = (task.find_spans(texts) for task in (part, ours))
            found = _f1(*([[span[:3] for span in row] for row in rows] for rows in spans))
            figures[f"{prefix}f1_to_teacher"] = 1.0, found
        elif part.output_kind == "vector":
            figures |= _search(teacher, student, texts, passages)
        else:
            kind = str(part.output_kind)
            is_calibrated = teacher.current_record().familiarity is not None
            figure = _expected_accuracy if kind == "classes" and is_calibrated else _BY_OUTPUT[kind]
            name, pair = figure(*(_logits(model, texts) for model in (teacher, student)))
            figures[prefix + name] = pair
    return figures


def _logits(model: TaskModel, texts: Inputs) -> np.ndarray:
    tuner = model.head_tuner()
    assert tuner is not None  # Every head that gives one result for a text has one.
    return tuner.read(texts)[0]


def _expected_accuracy(theirs: np.ndarray, ours: np.ndarray) -> tuple[str, tuple[float, float]]:
    """Takes a calibrated teacher's probabilities for the chances that each answer is right.

    So a student loses little by differing where its teacher could only guess.
    """
    chances = softmax(theirs)
    before, after = (chances[np.arange(len(x)), x.argmax(axis=1)].mean() for x in (theirs, ours))
    return "accuracy", (float(before), float(after))


def _same_classes(theirs: np.ndarray, ours: np.ndarray) -> tuple[str, tuple[float, float]]:
    return "agreement", (1.0, float(np.mean(theirs.argmax(axis=1) == ours.argmax(axis=1))))


def _same_labels(theirs: np.ndarray, ours: np.ndarray) -> tuple[str, tuple[float, float]]:
    chosen = ([np.flatnonzero(row > 0).tolist() for row in logits] for logits in (theirs, ours))
    return "f1_to_teacher", (1.0, _f1(*chosen))


def _same_values(theirs: np.ndarray, ours: np.ndarray) -> tuple[str, tuple[float, float]]:
    """Unlike a rank correlation, this notices values that are all too high."""
    errors = np.mean((theirs - ours) ** 2, axis=0) / np.maximum(theirs.var(axis=0), 1e-12)
    return "r2_to_teacher", (1.0, max(1 - float(errors.mean()), 0))


_BY_OUTPUT = {"classes": _same_classes, "labels": _same_labels, "values": _same_values}


def _f1(wanted: Sequence[Sequence[Hashable]], found: Sequence[Sequence[Hashable]]) -> float:
    """Over the items of all the texts. It is 1 if neither model finds any."""
    both = sum(len(set(a) & set(b)) for a, b in zip(wanted, found, strict=True))
    total = sum(map(len, [*wanted, *found]))
    return 2 * both / total if total else 1.0


def _search(teacher: TaskModel, student: TaskModel, queries: Inputs, passages: Inputs) -> Figures:
    """How often both find the same passage first, and how alike their vectors are."""
    vectors, firsts = [], []
    for model in (teacher, student):
        asked, stored = (unit_length(model.predict(x, verbose=0)) for x in (queries, passages))
        vectors.append(asked)
        firsts.append((asked @ stored.T).argmax(axis=1))
    return {
        "search_agreement": (1.0, float(np.mean(firsts[0] == firsts[1]))),
        "cosine": (1.0, float(np.mean(np.sum(vectors[0] * vectors[1], axis=1)))),
    }
