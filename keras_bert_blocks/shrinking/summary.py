"""What shrinking cost: the size, latency and scores of a teacher and its student."""

import dataclasses
import functools
import tempfile
import warnings
from pathlib import Path

import numpy as np

from bert_blocks.batches.rows import take_rows
from bert_blocks.tasks.shared.familiarity import unit_length
from bert_blocks.tasks.shared.types import Inputs
from keras_bert_blocks.export.tflite.exporting import export_tflite
from keras_bert_blocks.export.tflite.size import FileSize
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.comparisons import comparison_for
from keras_bert_blocks.shrinking.distiller import Distiller
from keras_bert_blocks.shrinking.transfer_set import TransferSet

# The figures of the tasks' reports that the table shows.
_SCORES = "accuracy intent_accuracy slot_f1 f1 micro_f1 macro_f1 spearman mrr@10"
# Measures of how alike two models are. A difference need not be a mistake, so more is allowed.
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


def compare(
    teacher: TaskModel, student: TaskModel, transfer: TransferSet, quantization: str
) -> Summary:
    data = transfer.held_out or transfer.data
    data = take_rows(data, slice(None, None, -(-len(data.x) // _MOST_EXAMPLES)))
    kind = "held-out examples" if transfer.held_out else "training examples, which flatter both"
    inputs, scores = data.x.tolist(), {}
    is_search = teacher.task_class.output_kind == "vector" and isinstance(inputs[0], tuple)
    if teacher.text_task.score is not None and (data.y is not None or is_search):
        targets = None if data.y is None else data.y.tolist()
        before, after = (model.report(inputs, targets) for model in (teacher, student))
        scores = {name: (before[name], after[name]) for name in _SCORES.split() if name in before}
    # Numbers are also compared directly, as a rank correlation misses those that are all too high.
    if comparison_for(teacher.text_task).agreement is None or not scores:
        name, likeness = _likeness(teacher, student, transfer.texts_of(data))
        scores[name] = 1.0, likeness
    usual = "int8" if quantization == "int4" else quantization
    return Summary(f"{len(inputs):,} {kind}", scores, (usual, quantization))


def _likeness(teacher: TaskModel, student: TaskModel, texts: Inputs) -> tuple[str, float]:
    if comparison_for(teacher.text_task).agreement is not None:
        with student.cluster.scope():
            distiller = Distiller(teacher, student)
        return "agreement", distiller.evaluate(texts, verbose=0, return_dict=True)["agreement"]
    theirs, ours = (model.predict(texts, verbose=0) for model in (teacher, student))
    if student.task_class.output_kind == "vector":
        return "cosine", float(np.mean(np.sum(unit_length(theirs) * unit_length(ours), axis=1)))
    errors = np.mean((theirs - ours) ** 2, axis=0) / np.maximum(theirs.var(axis=0), 1e-12)
    return "r2_to_teacher", max(1 - float(errors.mean()), 0)


def measure_files(
    summary: Summary, teacher: TaskModel, student: TaskModel, transfer: TransferSet
) -> None:
    """Adds the figures of real exports, or where they cannot be made, estimated sizes."""
    pairs = list(zip((teacher, student), summary.quantizations, strict=True))
    texts = transfer.sample(_TIMED_TEXTS)
    export = functools.partial(export_tflite, inputs="text", sample_texts=texts)
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            first, second = (export(m, Path(folder, "m.tflite"), quantization=q) for m, q in pairs)
    except (ValueError, OSError):  # On another backend, or for a teacher too large for any file.
        sizes = (FileSize(student, m.text_task.need_tokenizer(), q)(m.config) for m, q in pairs)
        summary.files["estimated MB"] = next(sizes) / 1e6, next(sizes) / 1e6
        return
    summary.files["size in MB"] = first.size_bytes / 1e6, second.size_bytes / 1e6
    summary.files["latency in ms"] = first.latency_ms, second.latency_ms
