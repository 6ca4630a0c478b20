"""`fit(epochs="auto")`: a plan, ordinary runs of the trainer, and work on the head around them.

Calibration and familiarity need examples that the model has not seen. With many examples, a few
are held out. With few, the run is first rehearsed without some of them and then made on them all.
"""

import contextlib
import dataclasses
import json
import math
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import take_rows
from bert_blocks.storage import atomic
from bert_blocks.storage.damage import parse_json
from bert_blocks.tasks.shared.fit_record import fingerprints
from keras_bert_blocks.models.auto import diagnosis, holding_out
from keras_bert_blocks.models.auto.calibration import Calibrator, Findings, Trial
from keras_bert_blocks.models.auto.class_balance import ClassBalance
from keras_bert_blocks.models.auto.head_tuner import HeadTuner
from keras_bert_blocks.models.auto.holding_out import ENOUGH_TO_MEASURE, MANY, among
from keras_bert_blocks.models.auto.in_memory import in_memory, joined
from keras_bert_blocks.models.auto.plan import StopWhenDone, make_plan
from keras_bert_blocks.models.recipe import Recipe
from keras_bert_blocks.models.text_source import TextSource
from keras_bert_blocks.training.any_optimizer import peak_rate, update_count
from keras_bert_blocks.training.data_source import Columns, DataSource
from keras_bert_blocks.training.distributed_model import DistributedModel
from keras_bert_blocks.training.fit_arguments import FitArguments
from keras_bert_blocks.training.step import HeldTable
from keras_bert_blocks.training.trainer import about_validation_data

_NOTES = "auto.json"


class AutoFit:
    """One call. Making it checks the data and settles the plan, and changes no weight.

    Args:
        recipe: That of the model to fit.
        source: Reads the data of the real run. Checks and rehearsals use the model's own, so that
            an observer of `source` sees only what is learnt for good.
        head: For a model with one result for each text, the tuner of its head.
    """

    def __init__(
        self,
        recipe: Recipe,
        source: DataSource,
        arguments: FitArguments,
        head: HeadTuner | None = None,
    ) -> None:
        if arguments.steps_per_epoch or arguments.initial_epoch:
            name = "steps_per_epoch" if arguments.steps_per_epoch else "initial_epoch"
            raise ValueError(f'`epochs="auto"` chooses the steps, so it takes no `{name}`.')
        self.recipe, self.source, self.head = recipe, source, head
        self.model, self.learner = recipe.model, recipe.learner
        self.cluster = self.model.cluster
        self.remarks: list[str] = []
        self.data = in_memory(self.model.data_source, self.cluster, arguments.data)
        self.plan = make_plan(recipe, len(self.data.x))
        self.arguments = arguments.replace(
            epochs=self.plan.epochs,
            batch_size=arguments.batch_size or self.plan.batch_size,
            validation_split=0.0,
            validation_data=None,
        )
        # This checks every input and target, while they still have the user's numbering.
        weights = None if isinstance(arguments.class_weight, str) else arguments.class_weight
        batcher = self.model.trainer.batcher(
            self.model.data_source, "fit", self.data, None, None, weights
        )
        self.rows_an_example = len(batcher.peek().rows) / len(self.data.x)

        classes, balance = np.zeros(len(self.data.x), "int64"), None
        self.token_dropout = 0.0
        if head and head.has_classes:
            classes = head.classes_of(self.data)
            balance = self._plan_for_classes(head, classes)
        self.held_table = self._table_to_hold(head) if head else None
        self.held_out, classes = self._hold_out(arguments, classes)

        self.calibrator: Calibrator | None = None
        #: The held-out examples that calibration may use, and what each rehearsal does without.
        self.measured: Columns | None = None
        self.rehearsals: list[np.ndarray] = []
        #: Whether the rehearsals may be of examples that an earlier fit has taught.
        self.may_be_seen = False
        if head and head.gives_probabilities:
            self._plan_calibration(head, classes, balance)

    # Planning

    def _plan_for_classes(self, head: HeadTuner, classes: np.ndarray) -> ClassBalance:
        task, inputs = self.learner.text_task, self.data.x
        diagnosis.check_classes(task.labels, inputs, classes, head.is_new)
        has_weights = self.data.sample_weight is not None
        balance = ClassBalance(task.labels, classes, self.arguments.class_weight, has_weights)
        self.arguments = self.arguments.replace(class_weight=balance.class_weight)
        if balance.boost > 1:
            self.remarks.append(f"Rare classes count up to {balance.boost:.0f} times in training.")
        # Tags are tied to positions, and the meaning of a pair can hang on any token.
        is_plain = len(task.parts) == 1 and isinstance(inputs[0], str)
        if is_plain and len(inputs) >= MANY and self.plan.token_dropout:
            self.token_dropout = self.plan.token_dropout
            self.remarks.append(f"Each pass leaves out {self.token_dropout:.0%} of tokens.")
        return balance

    def _table_to_hold(self, head: HeadTuner) -> HeldTable | None:
        """Few examples would move only their own tokens' rows, away from those of their synonyms.

        Leaving the table alone is also quicker, since it is half of a small model's weights.
        """
        learner = self.learner
        table = learner.encoder.embeddings.token_embedding.embeddings
        if len(self.data.x) >= MANY or learner.fit_record.from_scratch or not table.trainable:
            return None
        added = learner.tokenizer.added_token_ids if learner.tokenizer else []
        used = np.concatenate([each.token_ids for each in head.rows(self.data).encodings])
        index = list(map(id, self.model.trainable_weights)).index(id(table))
        return HeldTable(index, tuple(np.intersect1d(added, used).astype(int).tolist()))

    def _hold_out(
        self, given: FitArguments, classes: np.ndarray
    ) -> tuple[Columns | None, np.ndarray]:
        """Returns the examples to validate on, and the classes of those that are left to learn."""
        source, record = self.model.data_source, self.learner.fit_record
        if given.validation_data is not None:
            with about_validation_data():
                unpacked = source.unpack(given.validation_data, "evaluate")
                held_out = in_memory(source, self.cluster, unpacked)
                self.model.trainer.batcher(source, "evaluate", held_out, None)  # It checks them.
            return held_out, classes
        out = holding_out.held_out_rows(self.data.x, classes, record, given.validation_split)
        if not out.any():
            return None, classes
        self.data, held_out = take_rows(self.data, ~out), take_rows(self.data, out)
        record.held_out.update(fingerprints(held_out.x).tolist())
        self.remarks.append(f"{out.sum():,} examples are held out.")
        return held_out, classes[~out]

    def _plan_calibration(
        self, head: HeadTuner, classes: np.ndarray, balance: ClassBalance | None
    ) -> None:
        """Finds examples that no fit has taught: held-out ones, or some to rehearse without."""
        record, inputs = self.learner.current_record(), self.data.x
        repeated = among(inputs, record.trained)
        self.calibrator = Calibrator(head, self.data, balance, record.familiarity, repeated)
        if self.held_out is not None and not (seen := among(self.held_out.x, record.trained)).all():
            self.measured = take_rows(self.held_out, ~seen)
        held = len(self.measured.x) if self.measured else 0
        if held >= ENOUGH_TO_MEASURE or (held and np.sum(~repeated) >= MANY):
            return
        self.measured = None if record.familiarity else self.measured
        if record.familiarity and np.sum(~repeated) < ENOUGH_TO_MEASURE:
            return  # The earlier calibration is followed.
        self.rehearsals = holding_out.rehearsals(inputs, classes, ~repeated)
        # Weights from elsewhere come with no fingerprints of what they have learnt.
        was_trained = record.familiarity or update_count(self.model.optimizer)
        self.may_be_seen = bool(was_trained and not record.trained)
        if repeated.any() and not (self.rehearsals or self.measured):
            self.rehearsals = holding_out.rehearsals(inputs, classes, repeated)
            self.may_be_seen = True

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
        self.model.trainer.follow_freezing()
        with self.recipe.at_rate(self.plan.rate):
            if self.arguments.verbose and cluster.is_chief:
                print(self._describe(), flush=True)
            if self.calibrator and self.rehearsals and "scale" not in notes:
                notes |= self._rehearse(self.calibrator)
            self.rehearsed: Findings | None = notes if "scale" in notes else None
            cluster.on_chief(lambda: self._write_notes(notes))
            if self.calibrator is None:
                return self._real_run(), None
            return self._calibrated_run(self.calibrator)

    def _real_run(self) -> keras.callbacks.History:
        arguments = self.arguments.replace(validation_data=self.held_out)
        return self._train(self.source, self.data, arguments)

    def _train(
        self, source: DataSource, data: Columns, arguments: FitArguments
    ) -> keras.callbacks.History:
        if self.names is not None:
            data = joined([data, self.names])
        if self.head and self.starts_head:
            self.head.start(data)
        if isinstance(source, TextSource):
            source = dataclasses.replace(source, token_dropout=self.token_dropout)
        given = arguments.callbacks or []
        given = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else given
        callbacks = [*keras.tree.flatten(given), StopWhenDone()]
        arguments = arguments.replace(data=data, callbacks=callbacks)
        return self.model.trainer.fit(source, arguments, self.held_table)

    def _rehearse(self, calibrator: Calibrator) -> Findings:
        """It leaves no trace: the user's callbacks, the checkpoints and the seeds know nothing."""
        quiet = self.arguments.replace(
            callbacks=None, checkpoint_dir=None, checkpoint_every=None, verbose=0
        )
        trials: list[Trial] = []
        for out in self.rehearsals:
            rest, left_out = take_rows(self.data, ~out), take_rows(self.data, out)
            with _undone(self.model):
                self._train(self.model.data_source, rest, quiet)
                trials.append(calibrator.try_on(left_out, calibrator.centres(rest)))
        found = calibrator.conclude(trials)
        if self.may_be_seen:  # Examples known by heart are no reason to be surer.
            found["scale"] = min(found["scale"], 1.0)
        return found

    def _calibrated_run(
        self, calibrator: Calibrator
    ) -> tuple[keras.callbacks.History, Findings | None]:
        learner, head, earlier = self.learner, calibrator.head, calibrator.earlier
        follows_earlier = earlier and not (self.rehearsed or self.measured)
        confidence = calibrator.confidence_before() if follows_earlier else None

        def calibrate(scales_head: bool) -> Findings | None:
            centres, found = calibrator.centres(self.data), self.rehearsed
            if found is None and self.measured:
                found = calibrator.conclude([calibrator.try_on(self.measured, centres)])
            elif found is None and earlier:
                found = calibrator.follow_earlier(earlier, confidence)
            if found and scales_head:
                calibrator.scale_head(found)
            if found and centres is not None:
                calibrator.keep_familiarity(found, centres)
            return found

        @contextlib.contextmanager
        def as_if_finished(scales_head: bool) -> Iterator[None]:
            record, weights = learner.fit_record, head.weights()
            try:
                calibrate(scales_head)
                yield
            finally:
                learner.fit_record = record
                head.assign(*weights)

        with learner.saving_within(as_if_finished):
            history = self._real_run()
        if (found := calibrate(scales_head=True)) is None:
            checks.announce(
                "No class has a second example to test on, so the probabilities are not "
                "calibrated and `familiarity` is None. Add examples, or `validation_data`."
            )
        return history, found

    def _warn_if_seen(self) -> None:
        if self.may_be_seen and self.rehearsals:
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
        if count := len(self.rehearsals):
            runs = "One rehearsal comes" if count == 1 else f"{count} rehearsals come"
            parts.append(f"{runs} first, to calibrate without holding examples out.")
        return " ".join(parts)

    # What was found before training is kept, since a resumed model can no longer find it.

    def _read_notes(self) -> Any:
        """The rehearsals' `Findings`, and under `"names"` whether the labels' names help."""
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


@contextlib.contextmanager
def _undone(model: DistributedModel) -> Iterator[None]:
    """Puts the values back into the same variables afterwards, so nothing is traced again."""
    model.trainer.build_optimizer()
    variables, seeds = [*model.variables, *model.optimizer.variables], random.getstate()
    values = [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]
    try:
        yield
    finally:
        random.setstate(seeds)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
