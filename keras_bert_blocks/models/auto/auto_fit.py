"""`fit(epochs="auto")`: a plan, ordinary runs of the trainer, and work on the head around them.

Calibration and familiarity need examples that the model has not seen. With many examples, a few
are held out. With few, the run is first rehearsed without some of them and then made on them all.
"""

import contextlib
import dataclasses
import json
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import Nest, checksum, take_rows
from bert_blocks.storage import atomic
from bert_blocks.storage.damage import parse_json
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.text.encoding import Encoding
from keras_bert_blocks.models.auto import diagnosis, holding_out
from keras_bert_blocks.models.auto.calibration import Calibrator, Findings, Trial
from keras_bert_blocks.models.auto.class_balance import ClassBalance
from keras_bert_blocks.models.auto.evidence import ENOUGH_COVERAGE, Evidence, choose_evidence
from keras_bert_blocks.models.auto.freezing import freezing, table_to_freeze
from keras_bert_blocks.models.auto.head_tuner import HeadTuner
from keras_bert_blocks.models.auto.holding_out import ENOUGH_TO_MEASURE, MANY_EXAMPLES
from keras_bert_blocks.models.auto.in_memory import in_memory, joined
from keras_bert_blocks.models.auto.plan import StopWhenDone, make_plan
from keras_bert_blocks.models.auto.tag_tuner import TagTuner
from keras_bert_blocks.models.auto.unlabelled import SelfTraining, check_unlabelled
from keras_bert_blocks.models.recipe import Recipe
from keras_bert_blocks.models.text_source import TextSource
from keras_bert_blocks.training.any_optimizer import peak_rate
from keras_bert_blocks.training.data_source import Columns, DataSource
from keras_bert_blocks.training.distributed_model import DistributedModel
from keras_bert_blocks.training.fit_arguments import FitArguments
from keras_bert_blocks.training.resume import is_from_first_release, saved_identity
from keras_bert_blocks.training.trainer import about_validation_data

_NOTES = "auto.json"


class AutoFit:
    """One automatic fit. Making it checks the data and settles the plan, and changes no weight.

    Args:
        recipe: That of the model to fit.
        source: Reads the data of the real run. Checks and rehearsals use the model's own, so that
            an observer of `source` sees only what is learnt for good.
        head: For a model with one result for each text, the tuner of its head.
        tags: For a model that tags words, the tuner of that head.
    """

    def __init__(
        self,
        recipe: Recipe,
        source: DataSource,
        arguments: FitArguments,
        head: HeadTuner | None = None,
        tags: TagTuner | None = None,
    ) -> None:
        if arguments.steps_per_epoch or arguments.initial_epoch:
            name = "steps_per_epoch" if arguments.steps_per_epoch else "initial_epoch"
            raise ValueError(f'`epochs="auto"` chooses the steps, so it takes no `{name}`.')
        self.recipe, self.source, self.head, self.tags = recipe, source, head, tags
        self.model, self.learner = recipe.model, recipe.learner
        self.cluster = self.model.cluster
        self.remarks: list[str] = []
        self.data = in_memory(self.model.data_source, self.cluster, arguments.data)
        self.unlabelled = (
            None if arguments.unlabelled is None else check_unlabelled(arguments.unlabelled, head)
        )
        self.plan = make_plan(recipe, len(self.data.x))
        # A run that is resumed keeps its batches, which another version may have planned.
        folder = arguments.checkpoint_dir
        begun = (folder and self.cluster.on_chief(lambda: saved_identity(folder))) or {}
        self.arguments = arguments.replace(
            epochs=self.plan.epochs,
            batch_size=arguments.batch_size or begun.get("batch_size") or self.plan.batch_size,
            validation_split=0.0,
            validation_data=None,
            unlabelled=None,
        )
        # This checks every input and target, while they still have the user's numbering.
        weights = None if isinstance(arguments.class_weight, str) else arguments.class_weight
        batcher = self.model.trainer.batcher(
            self.model.data_source, "fit", self.data, None, None, weights
        )
        self.rows_an_example = len(batcher.peek().rows) / len(self.data.x)

        self.token_dropout, self.varies = 0.0, self._plan_variation()
        classes = self._classes_of(self.data)
        only_adds = bool(head and _brings_only_new_labels(head, classes))
        if only_adds:
            self._plan_to_change_only_the_head(arguments)
        balance = None
        if head and head.has_classes and not only_adds:
            balance = self._plan_for_classes(head, classes)
        self.boosts_rare_classes = bool(balance and balance.boost > 1)
        is_old_run = is_from_first_release(begun or None)
        self.frozen = table_to_freeze(recipe, self.data, is_old_run) if head or tags else None
        self.held_out, classes = (
            (None, classes) if only_adds else self._hold_out(arguments, classes)
        )

        self.calibrator: Calibrator | None = None
        self.evidence = Evidence()
        if head and head.gives_probabilities:
            record, held = self.learner.current_record(), self.held_out
            repeated = record.has_trained_on(self.data.x)
            self.calibrator = Calibrator(head, self.data, balance, record.familiarity, repeated)
            held_classes = self._classes_of(held) if held else np.zeros(0)
            is_users_own = arguments.validation_data is not None
            if not only_adds:
                self.evidence = choose_evidence(
                    record, self.data, classes, held, held_classes, is_users_own
                )

        # `run` settles these, from the model or from the notes of an interrupted run.
        self.names: Columns | None = None
        self.starts_head = False
        self.new_tags: TagTuner | None = None
        self.rehearsed: Findings | None = None

    # Planning

    def _classes_of(self, data: Columns) -> np.ndarray:
        """Examples without classes all count as one."""
        if self.head and self.head.has_classes:
            return self.head.classes_of(data)
        return np.zeros(len(data.x), "int64")

    def _plan_variation(self) -> bool:
        """Token ids cannot be retyped, and a distiller has its own ways to go beyond its data."""
        task, is_text = self.learner.text_task, not isinstance(self.data.x[0], Encoding)
        if not (is_text and isinstance(self.source, TextSource) and task.varies(len(self.data.x))):
            return False
        self.remarks.append(str(task.variation))
        return True

    def _plan_to_change_only_the_head(self, given: FitArguments) -> None:
        if self.tags and self.tags.untaught:
            raise ValueError(
                "New slots have to be trained, and with examples of so few of the old intents that "
                "would make the model forget the others. Pass the earlier examples too."
            )
        self.arguments = self.arguments.replace(epochs=0, class_weight=None)
        is_unused = given.validation_data is not None or given.validation_split
        checks.announce(
            "Many of the old labels have no examples here, and training would make the model "
            "forget those. So only the output layer is adjusted"
            f"{', and nothing is validated' if is_unused else ''}. With the earlier examples too, "
            "the whole model is trained, which does better."
        )

    def _plan_for_classes(self, head: HeadTuner, classes: np.ndarray) -> ClassBalance:
        task, inputs = self.learner.text_task, self.data.x
        diagnosis.check_classes(task.labels, inputs, classes, head.is_new)
        balance = ClassBalance(
            task.labels, classes, self.arguments.class_weight, self.data.sample_weight
        )
        self.arguments = self.arguments.replace(class_weight=balance.class_weight)
        if balance.boost > 1:
            self.remarks.append(f"Rare classes count up to {balance.boost:.0f} times in training.")
        # Tags are tied to positions, and the meaning of a pair can hang on any token.
        is_plain = len(task.parts) == 1 and isinstance(inputs[0], str)
        if is_plain and len(inputs) >= MANY_EXAMPLES and self.plan.token_dropout:
            self.token_dropout = self.plan.token_dropout
            self.remarks.append(f"Each pass leaves out {self.token_dropout:.0%} of tokens.")
        return balance

    def _hold_out(
        self, given: FitArguments, classes: np.ndarray
    ) -> tuple[Columns | None, np.ndarray]:
        """Returns the examples to validate on, and the classes of those that are left to learn."""
        source, record = self.model.data_source, self.learner.fit_record
        if given.validation_data is not None:
            with about_validation_data():
                unpacked = source.unpack(given.validation_data, "evaluate")
                held_out = in_memory(source, self.cluster, unpacked, "evaluate")
                self.model.trainer.batcher(source, "evaluate", held_out, None)  # It checks them.
            return held_out, classes
        inputs, share = self.data.x, given.validation_split
        out = holding_out.held_out_rows(inputs, classes, record, share)
        if record.trained and out.sum() < share * len(inputs) / 2:
            out = holding_out.held_out_rows(inputs, classes, FitRecord(), share)
            checks.announce(
                "Too few examples are new to the model, so `validation_split` takes some that it "
                "has been trained on, and the validation figures will be too good."
            )
        if not out.any():
            return None, classes
        self.data, held_out = take_rows(self.data, ~out), take_rows(self.data, out)
        record.note_held_out(held_out.x)
        self.remarks.append(f"{out.sum():,} examples are held out.")
        return held_out, classes[~out]

    # Running

    def run(self) -> tuple[keras.callbacks.History, Findings | None]:
        """Returns the history of the real run, and what calibration found."""
        head, cluster = self.head, self.cluster
        notes = cluster.on_chief(self._read_notes)
        names = head.name_examples(self.data) if head else None
        if "names" not in notes:
            helps = bool(head and names and head.names_help(self.data, names))
            notes["names"] = cluster.on_chief(lambda: helps)
            self._warn_if_seen()
        self.names = names if notes["names"] else None
        self.starts_head = cluster.gather(bool(head and head.needs_start(self.data)))[0]
        if notes.setdefault(
            "new_tags", bool(self.tags and (self.tags.is_new or self.tags.untaught))
        ):
            self.new_tags = self.tags
        with freezing(self.model, self.frozen):
            history, found = self._follow_plan(notes)
            # This is at the usual rate. The plan's would overrule what the examples have taught.
            if head and self.unlabelled is not None:
                self._learn_from_unlabelled(head, self.unlabelled, history)
                self.model.history = history
        return history, found

    def _follow_plan(self, notes: Nest) -> tuple[keras.callbacks.History, Findings | None]:
        with (
            self.recipe.at_rate(self.plan.rate),
            self.new_tags.steering(self.model) if self.new_tags else contextlib.nullcontext(),
        ):
            if self.arguments.verbose and self.arguments.epochs and self.cluster.is_chief:
                print(self._describe(), flush=True)
            if self.calibrator and self.evidence.rehearsals and "scale" not in notes:
                notes |= self._rehearse(self.calibrator)
            self.rehearsed = notes if "scale" in notes else None
            self.cluster.on_chief(lambda: self._write_notes(notes))
            if self.calibrator is None:
                return self._real_run(lambda: None)
            return self._calibrated_run(self.calibrator)

    def _learn_from_unlabelled(
        self, head: HeadTuner, texts: list[Nest], history: keras.callbacks.History
    ) -> None:
        """Adds an epoch to the run, and to its `history`."""
        known = self.learner.current_record().familiarity
        if known is None or not self.arguments.epochs:
            checks.announce("Without examples of most labels to go by, `unlabelled` is not used.")
            return
        folder, logs = self.arguments.checkpoint_dir, {}

        def train(examples: Columns) -> None:
            # Other messages make another run, so each set of them has a folder of its own.
            name = f"unlabelled-{checksum([examples.x, examples.y]):08x}"
            arguments = self.arguments.replace(
                data=examples,
                validation_data=self.held_out,
                epochs=1,
                callbacks=None,
                checkpoint_dir=folder and atomic.join(folder, name),
                # Calibration has undone the weights of rare classes, and is not run again.
                class_weight=None if self.boosts_rare_classes else self.arguments.class_weight,
            )
            # A log brings its own slips, and swapping would spread wrongly guessed slots.
            source = dataclasses.replace(self.learner.data_source, varies=False)
            logs.update(self.model.trainer.fit(source, arguments).history)

        has_learnt, outcome = SelfTraining(head, self.data, self.held_out, known).run(texts, train)
        if has_learnt:
            history.on_epoch_end(len(history.epoch), {name: x[-1] for name, x in logs.items()})
        if self.arguments.verbose and self.cluster.is_chief:
            print(outcome, flush=True)

    def _real_run(
        self, calibrate: Callable[[], Findings | None]
    ) -> tuple[keras.callbacks.History, Findings | None]:
        learner = self.learner

        def finish() -> Findings | None:
            if self.new_tags:
                self.new_tags.favour_whole_entities()
            return calibrate()

        @contextlib.contextmanager
        def as_if_finished() -> Iterator[None]:
            """So that a model which a callback saves during the run has the last touches too."""
            layers = [tuner.layer for tuner in (self.head, self.new_tags) if tuner]
            record, weights = learner.fit_record, [layer.get_weights() for layer in layers]
            try:
                finish()
                yield
            finally:
                learner.fit_record = record
                for layer, values in zip(layers, weights, strict=True):
                    layer.set_weights(values)

        with learner.saving_within(as_if_finished):
            arguments = self.arguments.replace(validation_data=self.held_out)
            history = self._train(self.source, self.data, arguments)
        return history, finish()

    def _train(
        self, source: DataSource, data: Columns, arguments: FitArguments
    ) -> keras.callbacks.History:
        if self.names is not None:
            data = joined([data, self.names])
        if self.head and self.starts_head:
            self.head.start(data)
        elif self.head and self.head.untaught:
            self.head.teach_new_labels(data, corrects=not arguments.epochs)
        if isinstance(source, TextSource):
            source = dataclasses.replace(
                source, token_dropout=self.token_dropout, varies=self.varies
            )
        given = arguments.callbacks or []
        given = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else given
        callbacks = [*keras.tree.flatten(given), StopWhenDone()]
        arguments = arguments.replace(data=data, callbacks=callbacks)
        return self.model.trainer.fit(source, arguments)

    def _rehearse(self, calibrator: Calibrator) -> Findings:
        """Trains without some of the examples, measures on those, and then resets the model.

        It uses no callbacks or checkpoints, and leaves the seeds as they were.
        """
        quiet = self.arguments.replace(
            epochs=self.plan.rehearsal_epochs or self.plan.epochs,
            callbacks=None,
            checkpoint_dir=None,
            checkpoint_every=None,
            verbose=0,
        )
        trials: list[Trial] = []
        for out in self.evidence.rehearsals:
            rest, left_out = take_rows(self.data, ~out), take_rows(self.data, out)
            with _restoring_afterwards(self.model):
                self._train(self.model.data_source, rest, quiet)
                trials.append(calibrator.try_on(left_out, calibrator.centres(rest)))
        return self._conclude(calibrator, trials)

    def _conclude(self, calibrator: Calibrator, trials: list[Trial]) -> Findings:
        found = calibrator.conclude(trials)
        return calibrator.with_caution(found) if self.evidence.may_be_seen else found

    def _calibrated_run(
        self, calibrator: Calibrator
    ) -> tuple[keras.callbacks.History, Findings | None]:
        earlier = calibrator.earlier
        follows_earlier = earlier and not (self.rehearsed or self.evidence.held_out)
        before = calibrator.earlier_answers() if follows_earlier else None

        def calibrate() -> Findings | None:
            centres, found = calibrator.centres(self.data), self.rehearsed
            if found is None and self.evidence.held_out:
                found = self._conclude(
                    calibrator, [calibrator.try_on(self.evidence.held_out, centres)]
                )
            elif found is None and earlier:
                found = calibrator.follow_earlier(earlier, before, centres)
            if found:
                calibrator.scale_head(found)
            if found and centres is not None:
                calibrator.keep_familiarity(found, centres)
            return found

        history, found = self._real_run(calibrate)
        if found is None and self.arguments.epochs:
            checks.announce(
                "No class has a second example to test on, so the probabilities are not "
                "calibrated and `familiarity` is None. Add examples, or `validation_data`."
            )
        return history, found

    def _warn_if_seen(self) -> None:
        if self.evidence.may_be_seen:
            checks.announce(
                "The model has been trained before, and there are no examples that it is known not "
                "to have seen. Its probabilities may be too sure and `familiarity` too strict. "
                f"Build a new model, or pass {ENOUGH_TO_MEASURE} or more new examples as "
                "`validation_data`."
            )

    def _describe(self) -> str:
        epochs, size = self.plan.epochs, self.arguments.batch_size or self.plan.batch_size
        names = 0 if self.names is None else len(self.names.x)
        steps = math.ceil((len(self.data.x) * self.rows_an_example + names) / size)
        rate = peak_rate(self.model.optimizer)
        parts = [
            f"Training for up to {checks.counted(epochs, 'epoch')}",
            f"({checks.counted(epochs * steps, 'step')} of {size})",
            "on the optimizer's schedule." if rate is None else f"at a peak rate of {rate:.2g}.",
        ]
        if self.starts_head:
            parts.append("The head starts from the data.")
        if names:
            parts.append("Label names count as examples.")
        parts += self.remarks
        if count := len(self.evidence.rehearsals):
            runs = "One rehearsal comes" if count == 1 else f"{count} rehearsals come"
            parts.append(f"{runs} first, to calibrate without holding examples out.")
        return " ".join(parts)

    # What was found before training is kept, since a resumed model can no longer find it.

    def _read_notes(self) -> Any:
        """The rehearsals' `Findings`, whether `"names"` help, and whether it has `"new_tags"`."""
        folder = self.arguments.checkpoint_dir
        files = [] if folder is None else atomic.list_folder(folder)
        if not folder or _NOTES not in files or not any(n.startswith("step-") for n in files):
            return {}
        with atomic.local_file(path := atomic.join(folder, _NOTES)) as file:
            return parse_json(file.read_bytes(), str(path))

    def _write_notes(self, notes: dict[str, Any]) -> None:
        if (folder := self.arguments.checkpoint_dir) is not None and not self._read_notes():
            with atomic.atomic_path(atomic.join(folder, _NOTES)) as partial:
                partial.write_text(json.dumps(notes))


def _brings_only_new_labels(head: HeadTuner, classes: np.ndarray) -> bool:
    """Whether a trained model is given examples of its new labels, but of few of the old ones."""
    new = np.setdiff1d(head.untaught, head.none_class)
    if not (head.has_classes and np.isin(new, classes).any()):
        return False
    old = np.setdiff1d(np.arange(head.units), [*head.untaught, head.none_class])
    return bool(np.isin(old, classes).mean() < ENOUGH_COVERAGE)


@contextlib.contextmanager
def _restoring_afterwards(model: DistributedModel) -> Iterator[None]:
    """Puts the values back into the same variables afterwards, so nothing is traced again."""
    model.trainer.build_optimizer()
    frozen, seeds = set(map(id, model.non_trainable_weights)), random.getstate()
    variables = [x for x in (*model.variables, *model.optimizer.variables) if id(x) not in frozen]
    values = [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]
    try:
        yield
    finally:
        random.setstate(seeds)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
