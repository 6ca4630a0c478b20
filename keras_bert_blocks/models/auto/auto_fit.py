"""`fit(epochs="auto")`: a plan, ordinary calls of `fit`, and work on the head around them.

Calibration and familiarity need examples that the model has not seen. With many examples, a few
are held out. With few, the run is first rehearsed without some of them and then made on them all.
"""

import collections
import contextlib
import json
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import Rows, check_same_count, take_rows
from bert_blocks.storage import atomic
from bert_blocks.storage.damage import parse_json
from bert_blocks.tasks.shared.labels import LabelIndex
from keras_bert_blocks.models.auto import diagnosis
from keras_bert_blocks.models.auto.head_tuner import HeadTuner
from keras_bert_blocks.models.auto.plan import (
    MANY,
    deal_folds,
    first_copies,
    first_targets,
    held_out_rows,
    make_plan,
)
from keras_bert_blocks.training import streams
from keras_bert_blocks.training.trainer import Columns, is_stream

ENOUGH_TO_MEASURE = 100
_FOLDS, _MOST_REHEARSALS = 5, 3
_SKEW = 4  # The ratio of two classes' sizes above which the rarer is given more weight.
_BALANCE = 0.75  # At 1 all classes would weigh the same, and most alarms would be false.
_NOTES = "auto.json"


class AutoFit:
    """One call. `fit` is the ordinary method, and `arguments` are all that the user gave."""

    def __init__(self, model: Any, fit: Callable[..., Any], arguments: dict[str, Any]) -> None:
        for name in ("steps_per_epoch", "initial_epoch"):
            if arguments.pop(name):
                raise ValueError(f'`epochs="auto"` chooses the steps, so it takes no `{name}`.')
        self.model, self.fit, self.arguments = model, fit, arguments
        self.data = in_memory(model, [arguments.pop(name) for name in ("x", "y", "sample_weight")])
        # This checks every input and target, while they still have the user's numbering.
        rows = model._batcher("fit", self.data, None, None, arguments["class_weight"]).peek().rows
        self.rows_an_example = len(rows) / len(self.data[0])
        self.plan = make_plan(model, len(self.data[0]))
        self.head: HeadTuner | None = model._head_tuner(arguments["batch_size"])
        self.remarks: list[str] = []
        classes = np.zeros(len(self.data[0]), "int64")
        if self.head and self.head.has_classes:
            classes = diagnosis.as_classes(first_targets(rows))
            diagnosis.check_classes(model.text_task.labels, self.data[0], classes, self.head.is_new)
            self._weigh_classes(self.head, classes)
            # Tags are tied to positions, and the meaning of a pair can hang on any token.
            is_plain = len(model.text_task.parts) == 1 and isinstance(self.data[0][0], str)
            if is_plain and len(classes) >= MANY and self.plan.token_dropout:
                model._token_dropout = self.plan.token_dropout
                self.remarks.append(f"Each pass leaves out {model._token_dropout:.0%} of tokens.")
        self._hold_out(classes)

    def _weigh_classes(self, head: HeadTuner, classes: np.ndarray) -> None:
        labels, given = self.model.text_task.labels, self.arguments["class_weight"]
        head.class_sizes = sizes = np.bincount(classes, minlength=len(labels))
        skew = sizes.max() / sizes[classes].min()
        if given:
            head.class_weights = LabelIndex(labels).weights(given)
        elif given is None and self.data[2] is None and skew > _SKEW:
            weights = np.maximum(sizes, sizes[classes].min()) ** -_BALANCE
            head.class_weights = weights = weights / weights[classes].mean()
            self.arguments["class_weight"] = dict(zip(labels, weights.tolist(), strict=True))
            self.remarks.append(f"Rare classes count up to {skew**_BALANCE:.0f} times.")

    def _hold_out(self, classes: np.ndarray) -> None:
        """Sets `held_out`, and the `rehearsals`: for each, which examples it does without."""
        given, share = map(self.arguments.pop, ("validation_data", "validation_split"))
        inputs, self.held_out = self.data[0], None
        if given is not None:
            self.held_out = in_memory(self.model, self.model._unpack(given, "evaluate"))
            self.model._batcher("evaluate", self.held_out, None)  # Bad data fails now.
        elif (out := held_out_rows(inputs, classes, share)).any():
            self.data, self.held_out = (take_rows(self.data, part) for part in (~out, out))
            inputs, classes = inputs[~out], classes[~out]
            self.remarks.append(f"{out.sum():,} examples are held out.")
        self.rehearsals: list[np.ndarray] = []
        held = 0 if self.held_out is None else len(self.held_out[0])
        is_enough = held >= ENOUGH_TO_MEASURE or (held and len(inputs) >= MANY)
        if self.head and self.head.gives_probabilities and not is_enough:
            folds = deal_folds(inputs, classes, _FOLDS)
            for fold in range(min(folds.max() + 1, _MOST_REHEARSALS)):
                if np.sum((folds >= 0) & (folds < fold)) < ENOUGH_TO_MEASURE:
                    self.rehearsals.append(folds == fold)

    def run(self) -> tuple[keras.callbacks.History, dict[str, Any]]:
        """Returns the history of the real run, and what was measured on held-out examples."""
        model, head, arguments = self.model, self.head, self.arguments
        arguments["epochs"] = self.plan.epochs
        arguments["batch_size"] = arguments["batch_size"] or self.plan.batch_size
        notes = model.cluster.on_chief(self._read_notes)
        names = head.name_examples(self.data) if head else None
        if "names" not in notes:
            helps = bool(head and names and head.names_help(self.data, names))
            notes["names"] = model.cluster.on_chief(lambda: helps)
            self._warn_if_seen()
        self.starts = model.cluster.gather(bool(head and head.needs_start(self.data)))[0]
        self.names = names if notes["names"] else None
        model._prepare_to_train()
        with self._at_planned_rate():
            if arguments["verbose"] and model.cluster.is_chief:
                print(self._describe(), flush=True)
            if head and self.rehearsals and "scale" not in notes:
                notes |= head.conclude([self._rehearse(head, out) for out in self.rehearsals])
            model.cluster.on_chief(lambda: self._write_notes(notes))
            history = self._train(self.data, {**arguments, "validation_data": self.held_out})
        if head and head.gives_probabilities:
            centres = head.centres(self.data)
            if self.held_out and not self.rehearsals:
                notes |= head.conclude([head.try_on(self.held_out, centres)])
            if "scale" in notes:
                head.finish(notes, centres)
            else:
                checks.announce(
                    "No class has a second example to test on, so the probabilities are not "
                    "calibrated and `familiarity` is None. Add examples, or `validation_data`."
                )
        return history, notes

    def _warn_if_seen(self) -> None:
        updates = int(keras.ops.convert_to_numpy(self.model.optimizer.iterations))
        was_trained = updates or self.model._current_familiarity()
        if was_trained and self.rehearsals:
            checks.announce(
                "The model has been trained before. If it has seen these examples, they will make "
                "its probabilities too sure and `familiarity` too strict. Then build a new model, "
                f"or pass {ENOUGH_TO_MEASURE} or more new examples as `validation_data`."
            )

    def _train(self, data: Columns, arguments: dict[str, Any]) -> keras.callbacks.History:
        if self.names is not None:
            data = joined([data, self.names])
        if self.head and self.starts:
            self.head.start(data)
        given = arguments["callbacks"] or []
        callbacks = [*keras.tree.flatten(getattr(given, "callbacks", given)), StopWhenDone()]
        return self.fit(*data[:2], sample_weight=data[2], **arguments | {"callbacks": callbacks})

    def _rehearse(self, head: HeadTuner, out: np.ndarray) -> Any:
        """It leaves no trace: the user's callbacks, the checkpoints and the seeds know nothing."""
        quiet = dict.fromkeys(["callbacks", "checkpoint_dir", "checkpoint_every"])
        rest = take_rows(self.data, ~out)
        with _undone(self.model):
            self._train(rest, self.arguments | quiet | {"verbose": 0})
            return head.try_on(take_rows(self.data, out), head.centres(rest))

    @contextlib.contextmanager
    def _at_planned_rate(self) -> Iterator[None]:
        """A rate or an optimizer that the user has chosen is kept."""
        model, before = self.model, self.model._peak_rate()
        if (
            not np.isclose(before or 0, model._default_learning_rate())
            or not model._rate_is_default
        ):
            yield
            return
        model._change_rate(self.plan.rate)
        try:
            yield
        finally:
            model._change_rate(before)

    def _describe(self) -> str:
        epochs, size = self.arguments["epochs"], self.arguments["batch_size"]
        names = 0 if self.names is None else len(self.names[0])
        steps = math.ceil((len(self.data[0]) * self.rows_an_example + names) / size)
        rate = self.model._peak_rate()
        parts = [
            f"Training for up to {checks.counted(epochs, 'epoch')}",
            f"({checks.counted(epochs * steps, 'step')} of {size})",
            "on the optimizer's schedule." if rate is None else f"at a peak rate of {rate:.2g}.",
            *["The head starts from the data."] * self.starts,
            *["Label names count as examples."] * bool(names),
            *self.remarks,
        ]
        if count := len(self.rehearsals):
            runs = "One rehearsal comes" if count == 1 else f"{count} rehearsals come"
            parts.append(f"{runs} first, to calibrate without holding examples out.")
        return " ".join(parts)

    # What was found before training is kept, since a resumed model can no longer find it.

    def _read_notes(self) -> dict[str, Any]:
        folder = self.arguments["checkpoint_dir"]
        files = [] if folder is None else atomic.list_folder(folder)
        if _NOTES not in files or not any(name.startswith("step-") for name in files):
            return {}
        with atomic.local_file(path := atomic.join(folder, _NOTES)) as file:
            return parse_json(file.read_bytes(), str(path))

    def _write_notes(self, notes: dict[str, Any]) -> None:
        if (folder := self.arguments["checkpoint_dir"]) is not None and not self._read_notes():
            with atomic.atomic_path(atomic.join(folder, _NOTES)) as partial:
                partial.write_text(json.dumps(notes))


class StopWhenDone(keras.callbacks.EarlyStopping):
    """Stops once neither the loss nor an accuracy has improved for a while, if half is done.

    It reads held-out figures if there are any. It keeps no state but the history, so it resumes.
    """

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        past, planned = self.model.history.history, self.params["epochs"]
        prefix = "val_" if "val_loss" in past | logs else ""
        patience = max(planned // 3, 2)
        least = 0.002 if prefix else 0.01  # As a share of the first epoch's figure.
        gains = []
        for name, value in logs.items():
            is_loss = name == f"{prefix}loss"
            if is_loss or (prefix and name.startswith(prefix) and name.endswith(diagnosis.SCORES)):
                values = np.array([*past.get(name, ()), value]) * (-1 if is_loss else 1)
                best_before = values[:-patience].max(initial=-np.inf)
                gains.append(values[-patience:].max() - best_before > least * abs(values[0]))
        if gains and not any(gains) and planned / 2 <= epoch + 1 < planned:
            self.stopped_epoch, self.model.stop_training = epoch, True


def in_memory(model: Any, data: Any) -> Columns:
    """Reads a dataset to its end."""
    x, y, weights = data
    x = streams.list_if_examples(x) if isinstance(x, Iterator) else x
    if not is_stream(x):
        check_same_count(*(columns := model._as_columns(x, y, weights)))
        return columns
    if isinstance(x, Iterator) or hasattr(x, "example_stream") or y is not None:
        raise ValueError(
            '`epochs="auto"` needs all the examples, as lists or as one dataset that ends. For a '
            "generator or a corpus, give a number of epochs."
        )
    parts = []

    def keep(element: Any) -> Rows:
        parts.append(model._as_columns(*model._unpack(element, "fit")))
        return Rows(np.empty(0))

    reader = streams.StreamBatcher(model._batched(x, None), keep, model.cluster, None)
    collections.deque(reader.one_pass(), maxlen=0)
    if not parts:
        raise ValueError("There are no examples: `x` is empty.")
    columns = joined(parts)  # It may shuffle itself, and a resumed run needs the same order.
    return take_rows(columns, np.argsort(first_copies(columns[0])[1], kind="stable"))


def joined(parts: list[Columns]) -> Any:
    return tuple(
        None if each[0] is None else np.concatenate(each) for each in zip(*parts, strict=True)
    )


@contextlib.contextmanager
def _undone(model: Any) -> Iterator[None]:
    """Puts values back into the same variables, so that nothing is traced again."""
    if not model.optimizer.built:
        with model.cluster.scope():
            model.optimizer.build(model.trainable_variables)
    variables, seeds = [*model.variables, *model.optimizer.variables], random.getstate()
    values = [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]
    try:
        yield
    finally:
        random.setstate(seeds)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
