"""What shrinking cost: the size, latency and scores of a teacher and its student."""

import dataclasses
import math
import tempfile
import warnings
from pathlib import Path

from bert_blocks.batches.rows import take_rows
from bert_blocks.tasks.shared.types import Inputs
from keras_bert_blocks.export.tflite.exporting import TFLiteReport, export_tflite
from keras_bert_blocks.export.tflite.size import FileSize
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.comparisons import comparison_for
from keras_bert_blocks.shrinking.shape import TOKEN_BYTES
from keras_bert_blocks.shrinking.transfer_set import TransferSet
from keras_bert_blocks.shrinking.verdict import LIKENESSES, Figures, compare_answers

# The figures of the tasks' reports that the table shows.
_SCORES = "accuracy intent_accuracy slot_f1 f1 micro_f1 macro_f1 spearman mrr@10"
# A difference from the teacher need not be a mistake, so more of it is allowed.
_MOST_LOSS, _MOST_UNLIKENESS = 0.03, 0.1
_MOST_EXAMPLES, _MOST_PASSAGES, _TIMED_TEXTS = 2000, 1000, 64
# Converting a model takes about 40 bytes of memory for each parameter.
_LARGEST_TO_EXPORT = 35_000_000
_REWORDED = "made-up texts with new words and slips, judged by the teacher"


@dataclasses.dataclass
class Summary:
    """Each figure is there twice: the teacher's, and then the student's."""

    #: What the scores were measured on.
    examples: str
    scores: Figures
    quantizations: tuple[str, str]
    files: Figures = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        rows = [["", "before", "after"], ["quantization", *self.quantizations]]
        rows += [
            [name, *(f"{x:.2f}".replace("nan", "-") for x in pair)]
            for name, pair in self.files.items()
        ]
        rows += [[name, *(f"{x:.3f}" for x in pair)] for name, pair in self.scores.items()]
        lines = [f"  {name:<20}{before:>10}{after:>10}" for name, before, after in rows]
        return "\n".join([*lines, f"Scores are on {self.examples}."])

    def warning(self) -> str | None:
        for name, (before, after) in self.scores.items():
            if before - after > (_MOST_UNLIKENESS if name.endswith(LIKENESSES) else _MOST_LOSS):
                return (
                    f"Shrinking cost {100 * (before - after):.1f} points: {name} fell from "
                    f"{before:.3f} to {after:.3f} on {self.examples}. Raise `megabytes`, give more "
                    "`steps` or `unlabelled` text, or start from a smaller teacher."
                )
        return None


def compare(
    teacher: TaskModel,
    student: TaskModel,
    transfer: TransferSet,
    unseen: Inputs | None,
    quantization: str,
) -> Summary:
    """Scores both on held-out examples, or else on `unseen` made-up texts, if there are any."""
    usual = "int8" if quantization == "int4" else quantization
    quantizations = teacher.fit_record.export_defaults.get("quantization", usual), quantization
    passages = transfer.sample(_MOST_PASSAGES)
    if (data := transfer.held_out) is None:
        texts = unseen or passages
        kind = _REWORDED if unseen else "training examples, which flatter both"
        figures = compare_answers(teacher, student, texts, passages)
        return Summary(f"{len(texts):,} {kind}", figures, quantizations)

    data = take_rows(data, slice(None, None, -(-len(data.x) // _MOST_EXAMPLES)))
    inputs, figures = data.x.tolist(), {}
    is_search = teacher.task_class.output_kind == "vector" and isinstance(inputs[0], tuple)
    if teacher.text_task.score is not None and (data.y is not None or is_search):
        targets = None if data.y is None else data.y.tolist()
        before, after = (model.report(inputs, targets) for model in (teacher, student))
        figures = {name: (before[name], after[name]) for name in _SCORES.split() if name in before}
    # Numbers are also compared directly, as a rank correlation misses those that are all too high.
    if comparison_for(teacher.text_task).agreement is None or not figures:
        figures |= compare_answers(teacher, student, transfer.texts_of(data), passages)
    is_estimate = data.y is None and not is_search
    kind = "held-out texts, judged by the teacher" if is_estimate else "held-out examples"
    return Summary(f"{len(inputs):,} {kind}", figures, quantizations)


def measure_files(
    summary: Summary, teacher: TaskModel, student: TaskModel, transfer: TransferSet
) -> None:
    """Adds the figures of real exports, or where they cannot be made, estimated sizes."""
    texts, (before, after) = transfer.sample(_TIMED_TEXTS), summary.quantizations
    is_small = teacher.count_params() <= _LARGEST_TO_EXPORT
    reports = (
        _exported(teacher, before, texts) if is_small else None,
        _exported(student, after, texts),
    )
    first, second = (
        report.size_bytes if report else _estimated_size(model, student, quantization)
        for model, quantization, report in zip(
            (teacher, student), (before, after), reports, strict=True
        )
    )
    summary.files["size in MB" if reports[1] else "estimated MB"] = first / 1e6, second / 1e6
    if reports[1]:
        latency = reports[0].latency_ms if reports[0] else math.nan
        summary.files["latency in ms"] = latency, reports[1].latency_ms


def _exported(model: TaskModel, quantization: str, texts: Inputs) -> TFLiteReport | None:
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            path = Path(folder, "model.tflite")
            return export_tflite(
                model, path, quantization=quantization, inputs="text", sample_texts=texts
            )
    except (ValueError, OSError):  # As on another backend.
        return None


def _estimated_size(model: TaskModel, student: TaskModel, quantization: str) -> int:
    """Only the student's tokenizer is built, since a multilingual one would take half a minute."""
    whole, kept = (each.text_task.need_tokenizer() for each in (model, student))
    others = TOKEN_BYTES * (whole.vocabulary_size - kept.vocabulary_size)
    return FileSize(student, kept, quantization)(model.config) + others
