"""What has changed between two models' answers to the same messages."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from bert_blocks.batches.rows import Nest
from bert_blocks.files.examples import Examples
from bert_blocks.tasks import Task
from bert_blocks.tasks.shared.joining import spans_of_tags
from bert_blocks.tasks.shared.reports import Report
from bert_blocks.tasks.shared.scores import answer_scores
from bert_blocks.tasks.shared.types import Inputs
from bert_blocks.text.tags import Chunk

#: A difference is beyond chance if two equally good models would differ so less often than this.
BY_CHANCE = 0.05
TURNED_AWAY = "(turned away)"
_SMALLEST_CHANGE = 0.05  # Of a number, as a share of the spread of the old model's.


class Answer(NamedTuple):
    """What a model says of one message, or what it should say. A part that it lacks is `None`."""

    label: str | None = None
    labels: frozenset[str] | None = None
    spans: frozenset[Chunk] | None = None
    #: For a question: a model's answer, or all the right ones.
    texts: tuple[str, ...] | None = None
    numbers: tuple[float, ...] | None = None

    def only(self, parts: Collection[str]) -> "Answer":
        return Answer(**{name: value for name, value in self._asdict().items() if name in parts})

    def error(self, truth: "Answer") -> float:
        """0 if it is right and 1 if not, or for numbers, how far off it is."""
        if self.numbers is not None and truth.numbers is not None:
            return float(np.abs(np.subtract(self.numbers, truth.numbers)).mean())
        if self.texts is not None and truth.texts is not None:
            return 1 - answer_scores([list(truth.texts)], self.texts)["exact_match"]
        # Nobody marks the slots of a message to turn away.
        return float(self.label != truth.label if truth.label == TURNED_AWAY else self != truth)

    def describe(self, text: str) -> str:
        words = [self.label or "", *sorted(self.labels or ()), *(self.texts or ())[:1]]
        words += [f"{kind}={text[start:end]}" for start, end, kind in sorted(self.spans or ())]
        words += [f"{number:.3g}" for number in self.numbers or ()]
        return ", ".join(filter(None, words)) or "-"


def parts_of(task: Task) -> set[str]:
    """The parts of an `Answer` that the task's models give."""
    if task.has_classes or task.has_tags:
        return {
            name for name, has in (("label", task.has_classes), ("spans", task.has_tags)) if has
        }
    if task.name == "question_answering":
        return {"texts"}
    if not (task.per_text and task.output_kind in ("labels", "values")):
        raise ValueError(
            f"`compare` is for models whose answers are right or wrong, and the task {task.name!r} "
            "gives none. Run `evaluate` on each."
        )
    return {"labels" if task.output_kind == "labels" else "numbers"}


def answers_of(task: Task, inputs: Inputs, none_label: str | None) -> list[Answer]:
    """What an app would get, so a message that is not accepted has no label."""
    if not task.has_tags:
        inputs = [" ".join(each) if isinstance(each, list) else each for each in inputs]
    parts = parts_of(task)
    if "numbers" in parts:
        return task.for_each(inputs, None, lambda values: Answer(numbers=tuple(values.tolist())))

    def as_answer(result: Nest) -> Answer:
        if "texts" in parts:
            return Answer(texts=(result["answer"],))
        if "labels" in parts:
            return Answer(labels=frozenset(result.labels))
        label, spans = None, None
        if "label" in parts:
            is_away = not result.accepted or result.label == none_label
            label = TURNED_AWAY if is_away else result.label
        if "spans" in parts:
            entities = result.entities if "label" in parts else result
            spans = frozenset((x.start, x.end, x.label) for x in entities if label != TURNED_AWAY)
        return Answer(label, spans=spans)

    return list(map(as_answer, _results(task, inputs, parts)))


def _results(task: Nest, inputs: Inputs, parts: set[str]) -> Sequence[Nest]:
    if parts == {"spans"}:
        return task.tag([" ".join(each) if isinstance(each, list) else each for each in inputs])
    return task.records(inputs, None)


def truths_of(examples: Examples, parts: set[str], none_label: str | None) -> list[Answer]:
    def as_answer(item: Nest, target: Nest) -> Answer:
        if "numbers" in parts:
            return Answer(numbers=tuple(np.ravel(target).tolist()))
        if "texts" in parts:
            found = target if isinstance(target, list) else [target] if target else []
            return Answer(texts=tuple(x if isinstance(x, str) else x["text"] for x in found))
        if "labels" in parts:
            return Answer(labels=frozenset(target))
        label, slots = (None, target) if parts == {"spans"} else (target, None)
        if examples.task == "intent_slots":
            label, slots = target
        if slots is not None:
            spans = spans_of_tags(item, slots) if isinstance(item, list) else map(tuple, slots)
            slots = frozenset(spans)
        return Answer(TURNED_AWAY if label and label == none_label else label, spans=slots)

    return list(
        itertools.starmap(as_answer, zip(examples.inputs, examples.targets or (), strict=True))
    )


def compare(old: Task, new: Task, examples: Examples, none_label: str | None = None) -> Report:
    """Both scores, and the messages that the new model fixes and breaks, or else that change.

    The models are judged on what both give, so a classifier and a model with slots on intents.
    """
    if not (parts := parts_of(old) & parts_of(new)):
        raise ValueError(f"A model for {old.name!r} cannot be compared with one for {new.name!r}.")
    if examples.task == "classification":
        parts -= {"spans"}
    texts = [x if isinstance(x, str) else " ".join(x) for x in examples.inputs]
    truths = (
        [x.only(parts) for x in truths_of(examples, parts, none_label)]
        if examples.targets
        else None
    )
    before, after = (
        [answer.only(parts) for answer in answers_of(task, examples.inputs, none_label)]
        for task in (old, new)
    )

    def rows(marks: np.ndarray) -> list[dict[str, object]]:
        columns = {"old": before, "new": after} | ({"right": truths} if truths else {})
        return [
            {"index": n, "text": texts[n]}
            | {k: v[n].describe(texts[n]) for k, v in columns.items()}
            for n in np.flatnonzero(marks).tolist()
        ]

    changed = _changes(before, after)
    if truths is None:
        return {
            "examples": len(texts),
            "changed_count": int(changed.sum()),
            "changed": rows(changed),
        }
    old_errors, new_errors = (np.array(list(map(Answer.error, x, truths))) for x in (before, after))
    fixed, broken = changed & (new_errors < old_errors), changed & (new_errors > old_errors)
    chance = sign_test(int(fixed.sum()), int(broken.sum()))
    is_number = "numbers" in parts
    return {
        "examples": len(texts),
        "score": "mean absolute error" if is_number else "share wholly right",
        "old_score": float(old_errors.mean() if is_number else 1 - old_errors.mean()),
        "new_score": float(new_errors.mean() if is_number else 1 - new_errors.mean()),
        "fixed_count": int(fixed.sum()),
        "broken_count": int(broken.sum()),
        "p_value": chance,
        "beyond_chance": chance < BY_CHANCE,
        "fixed": rows(fixed),
        "broken": rows(broken),
    }


def _changes(before: list[Answer], after: list[Answer]) -> np.ndarray:
    if before[0].numbers is None:
        return np.array([first != second for first, second in zip(before, after, strict=True)])
    old, new = (np.array([answer.numbers for answer in each]) for each in (before, after))
    return (np.abs(new - old) > _SMALLEST_CHANGE * old.std(axis=0) + 1e-4).any(axis=1)


def sign_test(fixed: int, broken: int) -> float:
    """McNemar's exact test: how often fair coins would fall at least this unevenly."""
    total = fixed + broken

    def log_chance(heads: int) -> float:
        ways = math.lgamma(total + 1) - math.lgamma(heads + 1) - math.lgamma(total - heads + 1)
        return ways - total * math.log(2)

    return min(2 * sum(math.exp(log_chance(n)) for n in range(min(fixed, broken) + 1)), 1.0)
