"""One call from a trained model to a small one: plan, prune, distil through rounding, calibrate."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Generic

from bert_blocks import checks
from bert_blocks.storage.atomic import PathLike, check_destination, join
from bert_blocks.tasks import TASKS
from bert_blocks.tasks.shared.task import Task
from bert_blocks.tasks.shared.types import UserData
from bert_blocks.text.readability import check_readable, strings_of
from keras_bert_blocks.export.tflite.exporting import QUANTIZATIONS
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.calibration import calibrate
from keras_bert_blocks.shrinking.comparisons import comparison_for
from keras_bert_blocks.shrinking.distiller import Distiller
from keras_bert_blocks.shrinking.rounding import RoundingAdamW, int4_weights, round_weights
from keras_bert_blocks.shrinking.shape import Planner, Shape, precision_that_fits
from keras_bert_blocks.shrinking.student import Model, check_is_task_model, make_student
from keras_bert_blocks.shrinking.summary import Summary, compare, measure_files
from keras_bert_blocks.shrinking.transfer_set import TransferSet
from keras_bert_blocks.training.fit_arguments import Verbosity
from keras_bert_blocks.training.resume import saved_identity

_EPOCHS = 10  # Only for progress and checkpoints: together they make one pass over the data.
# A pruned network has much to learn again, so this is ten times the rate for fine-tuning.
_RATE_TIMES_WIDTH, _FASTEST = 0.3, 1e-3


def shrink(
    model: Model,
    x: UserData,
    y: UserData = None,
    *,
    megabytes: float,
    quantization: str | None = "int4",
    unlabelled: UserData = None,
    validation_data: UserData = None,
    steps: int | None = None,
    checkpoint_dir: PathLike | None = None,
    verbose: Verbosity = "auto",
) -> Model:
    """Returns a trained model whose `inputs="text"` TFLite file is at most `megabytes` large.

    Args:
        model: A trained model from `build_bert`, which is the teacher. It is not changed.
        x: Texts like those that the small model will see, or the result of `read_examples`.
        y: Their targets, if there are any.
        megabytes: The budget for the whole file, in millions of bytes.
        quantization: How the file stores its weights. `export_tflite` then uses it by default.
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


class Shrinking(Generic[Model]):
    """One run of `shrink`. Making it checks the data and the budget, so it may precede training.

    Args:
        data: The inputs, the targets, the unlabelled inputs and the validation data.

    Attributes:
        quantization: What to export the result in. It is finer than asked if the whole model fits.
        shape: The student's, or `None` if the whole model fits.
    """

    def __init__(
        self, model: Model, data: tuple[UserData, ...], megabytes: float, quantization: str | None
    ) -> None:
        _check_model(model)
        checks.check_weight("megabytes", megabytes)
        self.model, self.asked = model, "float32" if quantization is None else quantization
        checks.check_choice("quantization", self.asked, QUANTIZATIONS)
        with model.cluster.scope():
            stand_in = make_student(model, [0])  # Reading examples can change a model's options.
        self.transfer_set = TransferSet(stand_in, *data)
        texts, budget = self.transfer_set.texts, megabytes * 1e6
        check_readable(model.text_task.need_tokenizer(), list(strings_of(texts)))
        finer = precision_that_fits(stand_in, model.config, budget, self.asked)
        self.quantization = finer or self.asked
        self.shape: Shape | None = None
        if finer is None:
            self._planner, self._budget = Planner(stand_in, model.config, texts, self.asked), budget
            self.shape = self._planner.plan(budget)

    def run(
        self, steps: int | None, folder: PathLike | None, verbose: Verbosity
    ) -> tuple[Model, Summary]:
        teacher, transfer = self.model, self.transfer_set
        if self.shape is None:
            student = self._fresh_copy(teacher)
            student.adopt_record(teacher.current_record())
            student.text_task.note_fitted(transfer.texts)
        else:
            trained = self._train(
                self._shape_to_train(self.shape, folder), steps or transfer.steps, folder, verbose
            )
            student = self._fresh_copy(trained)
        student.fit_record.export_defaults = {"quantization": self.quantization, "inputs": "text"}
        with _without_text_warnings(teacher, student):
            if self.shape is not None:
                calibrate(teacher, student, transfer)
            summary = compare(teacher, student, transfer, self.quantization)
        if verbose:
            measure_files(summary, teacher, student, transfer)
            self._say(str(summary))
        if warning := summary.warning():
            checks.announce(warning)
        return student, summary

    def _shape_to_train(self, planned: Shape, folder: PathLike | None) -> Shape:
        begun = folder and self.model.cluster.on_chief(lambda: saved_identity(folder))
        shape = self._planner.as_begun(planned, begun) if begun else planned
        if shape.size > self._budget:
            checks.announce(
                f"The run in {folder} was begun with a student whose file may now take "
                f"{shape.size / 1e6:.3f} MB. To keep to the budget, use a new folder."
            )
        return shape

    def _train(
        self, shape: Shape, steps: int, folder: PathLike | None, verbose: Verbosity
    ) -> Model:
        teacher, transfer = self.model, self.transfer_set
        if verbose:
            self._say(
                f"Keeping {shape}, for {shape.size / 1e6:.2f} MB in {self.quantization}. Training "
                f"for {checks.counted(steps, 'step')} of {transfer.batch_size}."
            )
        data = transfer.augmented(steps, shape.tokenizer)
        with teacher.cluster.scope():
            # The teacher's outputs are too rich to be learnt by heart, so dropout only slows it.
            fields: dict[str, Any] = {**shape.overrides, "dropout": 0}
            student = make_student(
                teacher, texts=transfer.texts, tokenizer=shape.tokenizer, **fields
            )
            # Training would move only the tokens that the data has, away from all the others.
            student.encoder.embeddings.token_embedding.embeddings.trainable = False
            rounded = int4_weights(student) if self.quantization == "int4" else []
            round_weights([weight for weight in rounded if not weight.trainable], may_clip=True)
            rate = min(_RATE_TIMES_WIDTH / student.config.hidden_dim, _FASTEST)
            # A teacher's answers to made-up text mean little, but its inner states still teach.
            hidden = comparison_for(teacher.text_task).states_weight * max(data.made_up_per_real, 1)
            distiller = Distiller(
                teacher, student, loss_weights={"hidden": hidden}, unlabelled=data.unlabelled
            )
            optimizer = RoundingAdamW(rounded, learning_rate=rate, global_clipnorm=1.0)
            # An epoch may hold only made-up texts, where a score against targets would read 0.
            distiller.compile(optimizer, metrics=[])
        epochs = math.gcd(steps, _EPOCHS) if steps < 100 else _EPOCHS
        with _without_text_warnings(teacher, student):
            distiller.fit(
                data.inputs,
                data.targets,
                transfer.batch_size,
                epochs,
                verbose,
                steps_per_epoch=steps // epochs,
                checkpoint_dir=folder,
            )
        # Training can lower a row's largest weight, which changes its int4 scale, so round again.
        round_weights(rounded)
        return student

    def _fresh_copy(self, model: Model) -> Model:
        """A whole copy with the teacher's dropout, nothing frozen, and the usual optimizer."""
        names = ("dropout", "attention_dropout", "head_dropout")
        rates = {name: getattr(self.model.config, name) for name in names}
        with model.cluster.scope():
            return make_student(model, range(model.config.num_layers), **rates)

    def _say(self, message: str) -> None:
        if self.model.cluster.is_chief:
            print(message, flush=True)


@contextlib.contextmanager
def _without_text_warnings(*models: TaskModel) -> Iterator[None]:
    """The user's own long or unreadable texts have been announced. Made-up ones need not be."""
    tokenizers = [model.text_task.need_tokenizer() for model in models]
    for model, tokenizer in zip(models, tokenizers, strict=True):
        model.tokenizer = tokenizer.limited(model.max_length, announce=False)
    try:
        yield
    finally:
        for model, tokenizer in zip(models, tokenizers, strict=True):
            model.tokenizer = tokenizer


def _can_shrink(task: type[Task]) -> bool:
    return task.output_kind is not None and not task.scores_vocabulary


def _check_model(model: TaskModel) -> None:
    check_is_task_model("model", model)
    if not _can_shrink(model.task_class):
        able = ", ".join(name for name, task in TASKS.items() if _can_shrink(task))
        raise ValueError(
            f"`shrink` serves {able}. Received: a model for {model.task!r}. For a language model, "
            "use `make_student` and `Distiller`."
        )
    if model.config.num_decoder_layers:
        raise ValueError(
            "An encoder-decoder cannot be cut to a budget. Teach a small encoder with `Distiller`, "
            "and shrink that."
        )
    model.text_task.need_tokenizer()
