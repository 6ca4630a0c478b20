"""One call from a trained model to a small one: plan, prune, distil through rounding, calibrate."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

from bert_blocks import checks
from bert_blocks.memory import give_back_freed_memory
from bert_blocks.storage.atomic import PathLike, check_destination, join
from bert_blocks.tasks import TASKS
from bert_blocks.tasks.shared.task import Task
from bert_blocks.tasks.shared.types import Inputs, UserData
from bert_blocks.text.pruning import VocabularyRanking
from bert_blocks.text.readability import check_readable, strings_of
from keras_bert_blocks.export.tflite.exporting import QUANTIZATIONS
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking import made_up
from keras_bert_blocks.shrinking.calibration import calibrate
from keras_bert_blocks.shrinking.comparisons import comparison_for
from keras_bert_blocks.shrinking.distiller import Distiller
from keras_bert_blocks.shrinking.rounding import RoundingAdamW, int4_weights, round_weights
from keras_bert_blocks.shrinking.shape import Planner, Shape, precision_that_fits
from keras_bert_blocks.shrinking.student import Model, blank_like, check_is_task_model, make_student
from keras_bert_blocks.shrinking.summary import Summary, compare, measure_files
from keras_bert_blocks.shrinking.transfer_set import AugmentedData, TransferSet
from keras_bert_blocks.training.fit_arguments import Verbosity
from keras_bert_blocks.training.resume import is_from_first_release, saved_identity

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


class _Schedule(NamedTuple):
    """What one run trains, for how long and on what."""

    shape: Shape
    steps: int
    data: AugmentedData
    texts_to_prune_on: Inputs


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
            # Reading examples can change a model's options, so a stand-in does it. It is never
            # run, and one code a token keeps its table from taking any memory.
            config = model.config.replace(num_layers=1, num_groups=1, token_codes=1)
            stand_in = blank_like(model, config)
        self.transfer_set = TransferSet(stand_in, *data)
        texts, budget = self.transfer_set.texts, megabytes * 1e6
        check_readable(model.text_task.need_tokenizer(), list(strings_of(texts)))
        finer = precision_that_fits(stand_in, model.config, budget, self.asked)
        self.quantization = finer or self.asked
        self.shape: Shape | None = None
        if finer is None:
            self._stand_in, self._budget = stand_in, budget
            tokenizer = stand_in.text_task.need_tokenizer()
            self._ranking = VocabularyRanking(tokenizer, self.transfer_set.texts_by_row())
            self.shape = self._planner(self._ranking).plan(budget)

    def _planner(self, ranking: VocabularyRanking) -> Planner:
        return Planner(self._stand_in, self.model.config, ranking, self.asked)

    def run(
        self, steps: int | None, folder: PathLike | None, verbose: Verbosity
    ) -> tuple[Model, Summary]:
        teacher, transfer, unseen = self.model, self.transfer_set, None
        if self.shape is None:
            student = self._fresh_copy(teacher)
            student.adopt_record(teacher.current_record())
            student.text_task.note_fitted(transfer.texts)
        else:
            schedule = self._schedule(self.shape, steps, folder)
            unseen = transfer.unseen_texts(made_up.for_testing(teacher, self._ranking))
            del self._ranking  # That of a multilingual vocabulary takes hundreds of megabytes.
            give_back_freed_memory()
            student = self._fresh_copy(self._train(schedule, folder, verbose))
        student.fit_record.export_defaults = {"quantization": self.quantization, "inputs": "text"}
        with _without_text_warnings(teacher, student):
            if unseen is not None:
                calibrate(teacher, student, transfer, unseen)
            summary = compare(teacher, student, transfer, unseen, self.quantization)
        if verbose:
            measure_files(summary, teacher, student, transfer)
            self._say(str(summary))
        if warning := summary.warning():
            checks.announce(warning)
        return student, summary

    def _schedule(self, planned: Shape, steps: int | None, folder: PathLike | None) -> _Schedule:
        """Follows the plan, unless `folder` holds a run that began with another."""
        transfer, ranking = self.transfer_set, self._ranking
        begun = folder and self.model.cluster.on_chief(lambda: saved_identity(folder))
        is_first_release = is_from_first_release(begun or None)
        if is_first_release:
            tokenizer = self.model.text_task.need_tokenizer()
            ranking = VocabularyRanking(tokenizer, transfer.texts_by_row(), fewest_texts=1)
            planned = self._planner(ranking).plan(self._budget, may_use_codes=False)
            checks.announce(
                f"The run in {folder} was begun by an earlier version, whose small files know "
                "fewer words and show which rare ones the data has. A new folder is better."
            )
        shape = (begun and self._planner(ranking).as_begun(self._budget, begun)) or planned
        if shape.size > self._budget:
            checks.announce(
                f"The run in {folder} was begun with a student whose file may now take "
                f"{shape.size / 1e6:.3f} MB. To keep to the budget, use a new folder."
            )
        steps, count = steps or transfer.steps, shape.tokenizer.vocabulary_size
        if is_first_release:
            data = transfer.augmented(steps, made_up.as_in_first_release(shape.tokenizer))
            return _Schedule(shape, steps, data, transfer.texts)
        data = transfer.augmented(steps, made_up.for_training(self.model, ranking, count))
        return _Schedule(shape, steps, data, transfer.texts_to_prune_on(data))

    def _train(self, schedule: _Schedule, folder: PathLike | None, verbose: Verbosity) -> Model:
        teacher, batch_size = self.model, self.transfer_set.batch_size
        shape, steps, data, texts_to_prune_on = schedule
        if verbose:
            self._say(
                f"Keeping {shape}, for {shape.size / 1e6:.2f} MB in {self.quantization}. Training "
                f"for {checks.counted(steps, 'step')} of {batch_size}."
            )
        with teacher.cluster.scope():
            # The teacher's outputs are too rich to be learnt by heart, so dropout only slows it.
            fields: dict[str, Any] = {**shape.overrides, "dropout": 0}
            student = make_student(
                teacher,
                texts=texts_to_prune_on,
                tokenizer=shape.tokenizer,
                token_order=shape.token_order,
                **fields,
            )
            give_back_freed_memory()
            # Training would move only the tokens that the data has, away from all the others.
            for weight in student.encoder.embeddings.token_embedding.table_weights:
                weight.trainable = False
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
                batch_size,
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
def _without_text_warnings(teacher: TaskModel, student: TaskModel) -> Iterator[None]:
    """The user's own long or unreadable texts have been announced. Made-up ones need not be."""
    with (
        teacher.text_task.need_tokenizer().silenced(),
        student.text_task.need_tokenizer().silenced(),
    ):
        yield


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
