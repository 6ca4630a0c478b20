"""What shrinking cost: the size, latency and scores of a teacher and its student."""

import dataclasses
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from bert_blocks.batches.rows import take_rows
from bert_blocks.tasks.shared.familiarity import unit_length
from keras_bert_blocks.export.tflite import export_tflite
from keras_bert_blocks.export.tflite.size import FileSize
from keras_bert_blocks.shrinking.distiller import Distiller
from keras_bert_blocks.shrinking.lessons import Lessons
from keras_bert_blocks.shrinking.terms import COMPARISONS

#: The figures of the tasks' reports that the table shows.
_SCORES = (
    "accuracy",
    "intent_accuracy",
    "slot_f1",
    "f1",
    "micro_f1",
    "macro_f1",
    "spearman",
    "mrr@10",
)
#: How alike the two models are. Many of their differences are no mistakes, so more is allowed.
_LIKENESSES = ("agreement", "r2_to_teacher", "cosine")
_MOST_LOSS, _MOST_UNLIKENESS = 0.03, 0.1
_MOST_EXAMPLES, _TIMED_TEXTS = 2000, 64


@dataclasses.dataclass
class Summary:
    """Each figure is there twice: the teacher's, and then the student's."""

    #: What the scores were measured on.
    examples: str
    scores: dict[str, tuple[float, float]]
    quantizations: tuple[str, str]
    files: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        rows = [["", "before", "after"], ["quantization", *self.quantizations]]
        rows += [[name, *(f"{x:.2f}" for x in pair)] for name, pair in self.files.items()]
        rows += [[name, *(f"{x:.3f}" for x in pair)] for name, pair in self.scores.items()]
        lines = [f"  {name:<16}{before:>10}{after:>10}" for name, before, after in rows]
        return "\n".join([*lines, f"Scores are on {self.examples}."])

    def warning(self) -> str | None:
        for name, (before, after) in self.scores.items():
            if before - after > (_MOST_UNLIKENESS if name in _LIKENESSES else _MOST_LOSS):
                return (
                    f"Shrinking cost {100 * (before - after):.1f} points: {name} fell from "
                    f"{before:.3f} to {after:.3f} on {self.examples}. Raise `megabytes`, give more "
                    "`steps` or `unlabelled` text, or start from a smaller teacher. If the teacher "
                    "was trained on those examples, pass `validation_data` for a fair figure."
                )
        return None


def compare(teacher: Any, student: Any, lessons: Lessons, quantization: str) -> Summary:
    data = lessons.held_out or lessons.data
    data = take_rows(data, slice(None, None, -(-len(data[0]) // _MOST_EXAMPLES)))
    kind = "held-out examples" if lessons.held_out else "training examples, which flatter both"
    inputs, scores = data[0].tolist(), {}
    is_embedder = teacher.text_task.takes_negatives
    if data[1] is not None or (is_embedder and isinstance(inputs[0], tuple)):
        targets = None if data[1] is None else data[1].tolist()
        before, after = (model.report(inputs, targets) for model in (teacher, student))
        scores = {name: (before[name], after[name]) for name in _SCORES if name in before}
    # A rank correlation would miss values that are all too high.
    if COMPARISONS[teacher.task].agreement is None or not scores:
        name, likeness = _likeness(teacher, student, lessons.texts_of(data))
        scores[name] = 1.0, likeness
    usual = "int8" if quantization == "int4" else quantization
    return Summary(f"{len(inputs):,} {kind}", scores, (usual, quantization))


def _likeness(teacher: Any, student: Any, texts: list[Any]) -> tuple[str, float]:
    if COMPARISONS[teacher.task].agreement is not None:
        with student.cluster.scope():
            distiller = Distiller(teacher, student)
        return "agreement", distiller.evaluate(texts, verbose=0, return_dict=True)["agreement"]
    theirs, ours = (model.predict(texts, verbose=0) for model in (teacher, student))
    if student.head is None:
        return "cosine", float(np.mean(np.sum(unit_length(theirs) * unit_length(ours), axis=1)))
    errors = np.mean((theirs - ours) ** 2, axis=0) / np.maximum(theirs.var(axis=0), 1e-12)
    return "r2_to_teacher", max(1 - float(errors.mean()), 0)


def measure_files(summary: Summary, teacher: Any, student: Any, lessons: Lessons) -> None:
    """Adds the figures of real exports, or where they cannot be made, estimated sizes."""
    pairs = list(zip((teacher, student), summary.quantizations, strict=True))
    settings: Any = {"inputs": "text", "sample_texts": lessons.sample(_TIMED_TEXTS)}
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            path = Path(folder, "model.tflite")
            first, second = (export_tflite(m, path, quantization=q, **settings) for m, q in pairs)
    except (ValueError, OSError):  # On another backend, or for a teacher too large for any file.
        before, after = (FileSize(student, m.tokenizer, q)(m.config) / 1e6 for m, q in pairs)
        summary.files["estimated MB"] = before, after
        return
    summary.files["size in MB"] = first.size_bytes / 1e6, second.size_bytes / 1e6
    summary.files["latency in ms"] = first.latency_ms, second.latency_ms
