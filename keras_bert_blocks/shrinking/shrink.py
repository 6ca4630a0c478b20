"""One call from a trained model to a small one: plan, prune, distil through rounding, calibrate."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from bert_blocks import checks
from bert_blocks.storage.atomic import PathLike, check_destination, join
from bert_blocks.text.readability import check_readable, strings_of
from keras_bert_blocks.export.tflite.exporting import QUANTIZATIONS
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.calibration import calibrate
from keras_bert_blocks.shrinking.distiller import Distiller
from keras_bert_blocks.shrinking.lessons import Lessons
from keras_bert_blocks.shrinking.rounding import RoundingAdamW, int4_weights, round_weights
from keras_bert_blocks.shrinking.shape import Planner, Shape, precision_that_fits
from keras_bert_blocks.shrinking.student import make_student
from keras_bert_blocks.shrinking.summary import Summary, compare, measure_files
from keras_bert_blocks.shrinking.terms import COMPARISONS

_TASKS = [task for task in COMPARISONS if task != "masked_lm"]
_EPOCHS = 10  # Only for progress and checkpoints: together they make one pass over the course.
# A pruned network has much to learn again, so this is ten times the rate for fine-tuning.
_RATE_TIMES_WIDTH, _FASTEST = 0.3, 1e-3


def shrink(
    model: TaskModel,
    x: Any,
    y: Any = None,
    *,
    megabytes: float,
    quantization: str | None = "int4",
    unlabelled: Any = None,
    validation_data: Any = None,
    steps: int | None = None,
    checkpoint_dir: PathLike | None = None,
    verbose: int | str = "auto",
) -> Any:
    """Returns a trained model whose `inputs="text"` TFLite file is at most `megabytes` large.

    Args:
        model: A trained model from `build_bert`, which is the teacher. It is not changed.
        x: Texts like those that the small model will see, or the result of `read_examples`.
        y: Their targets, if there are any.
        megabytes: The budget for the whole file, in millions of bytes.
        quantization: The one that you will pass to `export_tflite`.
        unlabelled: More texts, which the teacher labels.
        validation_data: Examples that neither model has seen, to score and calibrate on.
        steps: The length of the training. By default it grows slowly with the data's size.
        checkpoint_dir: A folder to save to as training goes, and to resume from.
        verbose: As in `fit`. Unless it is 0, a table of size, latency and score comes last.

    Example:

    ```python
    texts, labels = ["A wonderful film.", "A dull film."], ["good", "bad"]
    model = build_bert("bert-tiny", task="classification", labels=labels)
    model.fit(texts, labels, epochs=20, verbose=0)
    small = shrink(model, texts, labels, megabytes=0.5, steps=20, verbose=0)
    ```
    """
    if steps is not None:
        checks.check_integer("steps", steps)
    if checkpoint_dir is not None:
        check_destination(join(checkpoint_dir, "step"))
    job = Shrinking(model, (x, y, unlabelled, validation_data), megabytes, quantization)
    if job.quantization != job.asked == "int4":
        checks.announce(
            f"The model already fits in {megabytes:g} MB, so the copy that is returned is exact. "
            f"It will be exported in {job.quantization}, which costs no accuracy."
        )
    return job.run(steps, checkpoint_dir, verbose)[0]


class Shrinking:
    """Making one checks the data and the budget, which needs no trained weights.

    Args:
        data: The inputs, the targets, the unlabelled inputs and the validation data.

    Attributes:
        quantization: What to export the result in. It is finer than asked if the whole model fits.
        shape: The student's, or `None` if the whole model fits.
    """

    def __init__(self, model: Any, data: Any, megabytes: float, quantization: str | None) -> None:
        _check_model(model)
        checks.check_weight("megabytes", megabytes)
        self.model, self.asked = model, "float32" if quantization is None else quantization
        checks.check_choice("quantization", self.asked, QUANTIZATIONS)
        with model.cluster.scope():
            like = make_student(model, [0])  # Reading examples can change a model's options.
        self.lessons = Lessons(like, *data)
        check_readable(model.tokenizer, list(strings_of(self.lessons.texts)))
        finer = precision_that_fits(like, model.config, megabytes * 1e6, self.asked)
        self.quantization = finer or self.asked
        self.shape: Shape | None = None
        if finer is None:
            planner = Planner(like, model.config, self.lessons.texts, self.asked)
            self.shape = planner.plan(megabytes * 1e6)

    def run(self, steps: int | None, folder: PathLike | None, verbose: Any) -> tuple[Any, Summary]:
        teacher, lessons = self.model, self.lessons
        if self.shape is None:
            student = self._whole_copy(teacher)
            student.adopt_record(teacher.current_record())
            student.text_task.note_fitted(lessons.texts)
        else:
            student = self._train(self.shape, steps or lessons.steps, folder, verbose)
            student = self._whole_copy(student)
        student.fit_record.export_defaults = {"quantization": self.quantization, "inputs": "text"}
        with _truncating_quietly(teacher), _truncating_quietly(student):
            if self.shape is not None:
                calibrate(teacher, student, lessons)
            summary = compare(teacher, student, lessons, self.quantization)
        if verbose:
            measure_files(summary, teacher, student, lessons)
            self._say(str(summary))
        if warning := summary.warning():
            checks.announce(warning)
        return student, summary

    def _train(self, shape: Shape, steps: int, folder: PathLike | None, verbose: Any) -> Any:
        teacher, lessons = self.model, self.lessons
        if verbose:
            self._say(
                f"Keeping {shape}, for {shape.size / 1e6:.2f} MB in {self.quantization}. Training "
                f"for {checks.counted(steps, 'step')} of {lessons.batch_size}."
            )
        course = lessons.course(steps, shape.tokenizer)
        with teacher.cluster.scope():
            # The teacher's outputs are too rich to be learnt by heart, so dropout only slows it.
            student = make_student(
                teacher,
                texts=lessons.texts,
                tokenizer=shape.tokenizer,
                dropout=0,
                **shape.overrides,
            )
            # Training would move only the tokens that the data has, away from all the others.
            student.encoder.embeddings.token_embedding.embeddings.trainable = False
            rounded = int4_weights(student) if self.quantization == "int4" else []
            round_weights([weight for weight in rounded if not weight.trainable], may_clip=True)
            rate = min(_RATE_TIMES_WIDTH / student.config.hidden_dim, _FASTEST)
            # A teacher's answers to made-up text mean little, but its inner states still teach.
            weights = {"hidden": COMPARISONS[teacher.task].states_weight * max(course.dilution, 1)}
            distiller = Distiller(
                teacher, student, loss_weights=weights, unlabelled=course.unlabelled
            )
            optimizer = RoundingAdamW(rounded, learning_rate=rate, global_clipnorm=1.0)
            # An epoch may hold only made-up texts, where a score against targets would read 0.
            distiller.compile(optimizer, metrics=[])
        epochs = math.gcd(steps, _EPOCHS) if steps < 100 else _EPOCHS
        with _truncating_quietly(teacher), _truncating_quietly(student):
            distiller.fit(
                course.inputs,
                course.targets,
                lessons.batch_size,
                epochs,
                verbose,
                steps_per_epoch=steps // epochs,
                checkpoint_dir=folder,
            )
        round_weights(rounded)  # The rare row whose largest weight has moved inwards.
        return student

    def _whole_copy(self, model: Any) -> Any:
        """With the teacher's dropout, nothing frozen, and the usual optimizer."""
        names = ("dropout", "attention_dropout", "head_dropout")
        rates = {name: getattr(self.model.config, name) for name in names}
        with model.cluster.scope():
            return make_student(model, range(model.config.num_layers), **rates)

    def _say(self, message: str) -> None:
        if self.model.cluster.is_chief:
            print(message, flush=True)


@contextlib.contextmanager
def _truncating_quietly(model: Any) -> Iterator[None]:
    """`Lessons` has announced the user's long texts. Long made-up ones are no news."""
    tokenizer = model.tokenizer
    model.tokenizer = tokenizer.limited(model.max_length, announce=False)
    try:
        yield
    finally:
        model.tokenizer = tokenizer


def _check_model(model: Any) -> None:
    if not isinstance(model, TaskModel):
        raise TypeError(f"`model` must come from `build_bert`. Received: {type(model).__name__}")
    if model.task not in _TASKS:
        raise ValueError(
            f"`shrink` serves {', '.join(_TASKS)}. Received: a model for {model.task!r}. For a "
            "language model, use `make_student` and `Distiller`."
        )
    if model.config.num_decoder_layers:
        raise ValueError(
            "An encoder-decoder cannot be cut to a budget. Teach a small encoder with `Distiller`, "
            "and shrink that."
        )
    model.text_task.need_tokenizer()
