"""The loops behind `fit`, `evaluate` and `predict`. They are the same on every backend."""

import contextlib
import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import callbacks as keras_callbacks

from bert_blocks import checks
from bert_blocks.batches.rows import Batcher, GlobalBatch, MemoryBatcher, MixedBatcher, Rows
from bert_blocks.storage.atomic import PathLike
from keras_bert_blocks.training.any_optimizer import inner_optimizer
from keras_bert_blocks.training.callbacks import may_read_between_steps, sharing_folders
from keras_bert_blocks.training.optimizer import BertAdamW
from keras_bert_blocks.training.overlap import overlapped
from keras_bert_blocks.training.resume import CheckpointFolder, NonFiniteError, Progress
from keras_bert_blocks.training.step import Logs

_FEWEST_DEFERRED = 4


@dataclasses.dataclass
class Fit:
    """One call of `fit`. `validate` takes an epoch and the callbacks, and returns figures."""

    model: Any
    batcher: Batcher
    epochs: range
    validate: Callable[[int, Any], Logs]
    checkpoint_dir: PathLike | None
    checkpoint_every: int | None
    folder: CheckpointFolder | None = None
    _overflowed_epoch: int | None = None

    def run(self, callbacks: Any, verbose: Any) -> keras_callbacks.History:
        model, cluster = self.model, self.model.cluster
        # From Python's generator, which `keras.utils.set_random_seed` seeds.
        seed = cluster.on_chief(lambda: random.getrandbits(31))
        self.progress = start = Progress(seed, self.epochs.start)
        steps = self.batcher.steps(count=True)
        model._runner.build(self.batcher.peek(), training=True)
        model._runner.discard_pending()
        self.callbacks = _callback_list(
            model, callbacks, verbose, add_history=True, epochs=self.epochs.stop, steps=steps
        )
        with contextlib.ExitStack() as stack:
            if cluster.is_multi_worker or self._callbacks(keras_callbacks.BackupAndRestore):
                stack.enter_context(sharing_folders(self.callbacks.callbacks, cluster))
            if self.checkpoint_dir is not None:
                data = {**self.batcher.identity(), "initial_epoch": self.epochs.start}
                self.folder = CheckpointFolder(self.checkpoint_dir, model, self.callbacks, data)
                stack.enter_context(self.folder.locked())
                self.progress = self.folder.resume(start, self.epochs)
            with self._rate_schedule(steps, restart=self.progress is start):
                logs = self._train()
            model.optimizer.finalize_variable_values(model.trainable_weights)
            cluster.gather(None)  # The chief may now delete a backup, so all must be done with it.
            self.callbacks.on_train_end(logs)
            for stopper in self._callbacks(keras_callbacks.EarlyStopping) if logs else ():
                # Running the script again should give these weights, which may be the best ones.
                self.progress.stopped_early |= bool(stopper.stopped_epoch)
                self._save(logs)
        return model.history

    def _train(self) -> Logs:
        model, progress, callbacks = self.model, self.progress, self.callbacks
        model.stop_training, self.batcher.seed = False, progress.seed
        callbacks.on_train_begin()
        if self.folder:
            self.folder.restore_watchers(progress)
        progress.epoch = max(progress.epoch, self._backed_up_epoch())
        model._runner.separate_dropout()
        logs: Logs = {}
        for epoch, logs in enumerate(progress.history, self.epochs.start):
            model.history.on_epoch_end(epoch, logs)
        if progress.stopped_early or progress.epoch >= self.epochs.stop:
            return logs

        for epoch in self.epochs:
            if epoch < progress.epoch:
                self.batcher.skip_epoch()
                continue
            batches = itertools.islice(self.batcher.training_epoch(), progress.step_in_epoch, None)
            model.reset_metrics()
            callbacks.on_epoch_begin(epoch)
            with model._runner.deferring(self._may_defer()):
                logs = self._train_epoch(batches)
            if not progress.step_in_epoch:
                checks.announce(f"The data ran out before epoch {epoch + 1}, so training ends.")
                break
            cut_short = model.stop_training and next(batches, None) is not None
            logs = as_python(logs | model.get_metrics_result())
            self._check_weights()
            logs |= {f"val_{k}": v for k, v in self.validate(epoch, callbacks).items()}
            callbacks.on_epoch_end(epoch, logs)
            if not cut_short:
                progress.epoch, progress.step_in_epoch = epoch + 1, 0
                progress.history.append({k: v for k, v in logs.items() if isinstance(v, float)})
            self._save(logs)
            if model.stop_training:
                break
        return logs

    def _may_defer(self) -> bool:
        """Catching up costs a few steps' worth, and a callback or stream might read the weights."""
        if not isinstance(self.batcher, MemoryBatcher | MixedBatcher):
            return False
        is_long = (self.batcher.steps() or 0) >= _FEWEST_DEFERRED
        return is_long and not any(map(may_read_between_steps, self.callbacks.callbacks))

    def _train_epoch(self, batches: Iterator[GlobalBatch]) -> Logs:
        model, runner, progress = self.model, self.model._runner, self.progress
        logs: Logs = {}
        saved_at = progress.total_steps
        while group := list(itertools.islice(batches, model.steps_per_execution)):
            # Saving before a step, not after it, means that a resumed epoch has a step left.
            due = progress.total_steps - saved_at >= (self.checkpoint_every or math.inf)
            if due and not runner.pending_batches:
                self._save(logs)
                saved_at = progress.total_steps
            self.callbacks.on_train_batch_begin(progress.step_in_epoch)
            for batch in group:
                logs, _ = runner.run("train", batch)
            progress.step_in_epoch += len(group)
            progress.total_steps += len(group)
            self._check_loss(float(logs.get("loss", 0)))
            self.callbacks.on_train_batch_end(progress.step_in_epoch - 1, logs)
            if model.stop_training:
                break
        runner.flush()
        return logs

    @contextlib.contextmanager
    def _rate_schedule(self, steps: int | None, restart: bool) -> Iterator[None]:
        """Spreads our optimizer's warm-up and decay over this run's updates."""
        if not isinstance(optimizer := inner_optimizer(self.model.optimizer), BertAdamW):
            yield
            return
        if not steps and not optimizer.total_steps:
            checks.announce("Without `steps_per_epoch`, a generator trains with no rate schedule.")
        updates = len(self.epochs) * math.ceil((steps or 0) / self.model._batches_per_update)
        is_replaced = self._callbacks(keras_callbacks.LearningRateScheduler)
        optimizer.plan(None if is_replaced else updates, restart)
        try:
            yield
        finally:
            optimizer.plan(None)

    def _callbacks(self, kind: type) -> list[Any]:
        return [callback for callback in self.callbacks.callbacks if isinstance(callback, kind)]

    def _backed_up_epoch(self) -> int:
        """`BackupAndRestore` leaves the epoch that it has restored on the model."""
        epoch, self.model._initial_epoch = self.model._initial_epoch or 0, None
        if len(set(epochs := self.model.cluster.gather(epoch))) > 1:
            raise ValueError(
                f"The workers' backups end at different epochs, {epochs}. `BackupAndRestore` "
                "needs one folder that all workers can read."
            )
        return epoch

    def _save(self, logs: Logs) -> None:
        if self.folder and math.isfinite(logs.get("loss", 0)):
            self.model._runner.settle()
            self.folder.save(self.progress)

    def _check_loss(self, loss: float) -> None:
        if math.isfinite(loss):
            return
        if not isinstance(self.model.optimizer, keras.optimizers.LossScaleOptimizer):
            self._diverged(f"The loss became {loss}")
        elif self._overflowed_epoch != self.progress.epoch:
            self._overflowed_epoch = self.progress.epoch
            checks.announce(
                f"The loss became {loss} in epoch {self.progress.epoch + 1}. Loss scaling skips "
                "such steps, but nothing more is checkpointed in this epoch. If it keeps "
                'happening, use "mixed_bfloat16" or float32.'
            )

    def _check_weights(self) -> None:
        """The last update can ruin the weights although every loss was finite."""
        for weight in self.model.trainable_weights:
            # TensorFlow 2.20 cannot hand NumPy a bfloat16 scalar.
            total = keras.ops.cast(keras.ops.sum(weight), "float32")
            if not np.isfinite(keras.ops.convert_to_numpy(total)):
                self._diverged(f"The weight {weight.path} stopped being finite")

    def _diverged(self, what: str) -> None:
        if self._callbacks(keras_callbacks.TerminateOnNaN):
            self.folder, self.model.stop_training = None, True
            return
        raise NonFiniteError(
            f"{what} by step {self.progress.step_in_epoch} of epoch {self.progress.epoch + 1}, so "
            "training stopped before anything more was saved. Check the targets and weights for "
            "NaN, or lower the learning rate."
        )


def evaluate(model: Any, batcher: Batcher, callbacks: Any, verbose: Any) -> Logs:
    model._runner.build(batcher.peek(), training=False)
    callbacks = _callback_list(model, callbacks, verbose, epochs=1, steps=batcher.steps())
    results, is_scored = _Results(model), model._score is not None
    model.stop_evaluating = False
    model.reset_metrics()
    callbacks.on_test_begin()
    logs: Logs = {}
    for step, batch in enumerate(batcher.fixed_epoch()):
        callbacks.on_test_batch_begin(step)
        logs, shares = model._runner.run("score" if is_scored else "test", batch)
        if is_scored:
            results.add(batch.rows, shares)
        callbacks.on_test_batch_end(step, logs)
        if model.stop_evaluating:
            break
    logs = as_python(logs | model.get_metrics_result())
    if is_scored:
        examples = results.in_order()
        truth = [rows.truth[index] for rows, index, _ in examples]
        # The task's own figures count a long text once, not once for each of its windows.
        has_windows = any(len(rows) > rows.example_count() for rows in results.by_rows)
        for name, value in model._score([result for *_, result in examples], truth).items():
            if isinstance(value, float) and (name not in logs or has_windows):
                logs[name] = value
    callbacks.on_test_end(logs)
    return logs


def predict(model: Any, batcher: Batcher, callbacks: Any = None, verbose: Any = 0) -> list[Any]:
    """Returns one result for each example."""
    # A user's callback or stream may count on each batch ending before the next one begins.
    in_turn = bool(callbacks) or not isinstance(batcher, MemoryBatcher)
    callbacks = _callback_list(model, callbacks, verbose, epochs=1, steps=batcher.steps())
    results, runner = _Results(model), model._runner

    def begin() -> Iterator[GlobalBatch]:
        for step, batch in enumerate(batcher.fixed_epoch()):
            callbacks.on_predict_batch_begin(step)
            yield batch

    model.stop_predicting = False
    callbacks.on_predict_begin()
    run = functools.partial(runner.run, "predict")
    steps = overlapped(run, begin(), lambda batch: not in_turn and runner.may_overlap(batch))
    with contextlib.closing(steps):
        for step, (batch, (_, shares)) in enumerate(steps):
            results.add(batch.rows, shares)
            callbacks.on_predict_batch_end(step, {"outputs": shares[0][1]})
            if model.stop_predicting:
                break
    callbacks.on_predict_end()
    return [result for *_, result in results.in_order()]


class _Results:
    """Collects the outputs of every replica on every worker."""

    def __init__(self, model: Any) -> None:
        self._cluster = model.cluster
        #: Results by row number. A stream has new `Rows` for each of its elements.
        self.by_rows: dict[Rows, dict[int, Any]] = {}

    def add(self, rows: Rows, shares: list[tuple[np.ndarray, Any]]) -> None:
        found = self.by_rows.setdefault(rows, {})
        for indices, outputs in itertools.chain(*self._cluster.gather(shares)):
            found.update(zip(indices.tolist(), rows.unbatch(outputs, indices), strict=True))

    def in_order(self) -> list[tuple[Rows, int, Any]]:
        """For each example: the rows that hold it, its number there, and its result."""
        merged = ((rows, rows.merge(found)) for rows, found in self.by_rows.items())
        return [(rows, index, found[index]) for rows, found in merged for index in sorted(found)]


def _callback_list(model: Any, callbacks: Any, verbose: Any, **settings: Any) -> Any:
    """Sets callbacks up as Keras does, but leaves the log files to the chief."""
    if isinstance(callbacks, keras_callbacks.CallbackList):
        return callbacks
    callbacks = keras.tree.flatten(callbacks or [])
    if not model.cluster.is_chief:
        writers = (keras_callbacks.TensorBoard, keras_callbacks.CSVLogger)
        callbacks = [each for each in callbacks if not isinstance(each, writers)]
    return keras_callbacks.CallbackList(
        callbacks, add_progbar=verbose != 0, model=model, verbose=verbose, **settings
    )


def as_python(logs: Logs) -> Logs:
    arrays = {name: keras.ops.convert_to_numpy(value) for name, value in logs.items()}
    return {name: float(array) if array.size == 1 else array for name, array in arrays.items()}
