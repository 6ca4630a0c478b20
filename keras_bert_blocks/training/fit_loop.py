"""The loop behind `fit`: epochs, callbacks, checkpoints and the rate schedule, on any backend."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import keras
import numpy as np
from keras import callbacks as keras_callbacks

from bert_blocks import checks
from bert_blocks.batches.rows import Batcher
from keras_bert_blocks.training.any_optimizer import inner_optimizer, update_count
from keras_bert_blocks.training.callbacks import callback_list, follows_steps, sharing_folders
from keras_bert_blocks.training.feeding import Feeder
from keras_bert_blocks.training.fit_arguments import Callbacks, FitArguments
from keras_bert_blocks.training.loops import as_python
from keras_bert_blocks.training.optimizer import BertAdamW
from keras_bert_blocks.training.resume import CheckpointFolder, NonFiniteError, Progress
from keras_bert_blocks.training.step import Logs, Step

if TYPE_CHECKING:
    from keras_bert_blocks.training.trainer import Trainer

# Reading the loss makes the host wait for the device, which then waits for the host's next step.
# The loss is a running mean, so a NaN is still there at the next look.
_STEPS_BETWEEN_CHECKS = 32


class FitLoop:
    """One call of `fit`. `validate` takes an epoch and the callbacks, and returns figures."""

    def __init__(
        self,
        trainer: Trainer,
        batcher: Batcher,
        epochs: range,
        validate: Callable[[int, Callbacks], Logs],
        arguments: FitArguments,
    ) -> None:
        self.trainer, self.model, self.cluster = trainer, trainer.model, trainer.cluster
        self.batcher = batcher
        self.epochs = epochs
        self.validate = validate
        self.arguments = arguments
        self.folder: CheckpointFolder | None = None
        self._overflowed_epoch: int | None = None

    def run(self) -> keras_callbacks.History:
        model, cluster, arguments = self.model, self.cluster, self.arguments
        # The seed comes from Python's generator, which `keras.utils.set_random_seed` seeds.
        seed = cluster.on_chief(lambda: random.getrandbits(31))
        self.progress = start = Progress(seed, self.epochs.start)
        steps = self.batcher.steps(count=True)
        self.feeder = Feeder.after_building(
            self.trainer.runner,
            "train",
            self.batcher,
            passes=len(self.epochs),
            reuses_shapes=arguments.checkpoint_dir is None,
        )
        self.trainer.runner.discard_pending()
        settings = {"add_history": True, "epochs": self.epochs.stop, "steps": steps}
        self.callbacks = callback_list(
            model, cluster, arguments.callbacks, arguments.verbose, **settings
        )
        # A callback that acts on steps may save the model, and has to wait for the loss anyway.
        is_followed = any(cluster.gather(any(map(follows_steps, self.callbacks.callbacks))))
        self._steps_between_checks = 1 if is_followed else _STEPS_BETWEEN_CHECKS
        with contextlib.ExitStack() as stack:
            if cluster.is_multi_worker or self._callbacks(keras_callbacks.BackupAndRestore):
                stack.enter_context(sharing_folders(self.callbacks.callbacks, cluster))
            if (path := arguments.checkpoint_dir) is not None:
                data = {**self.batcher.identity(), "initial_epoch": self.epochs.start}
                self.folder = CheckpointFolder(path, model, self.callbacks, data)
                stack.enter_context(self.folder.locked())
                self.progress = self.folder.resume(start, self.epochs)
            with self._rate_schedule(steps, restart=self.progress is start):
                logs = self._train()
            # With `use_ema` this puts the average in the weights' place. Without an update in
            # this run, that average is all zeros, or is of weights that may since have changed.
            if self.progress.total_steps and update_count(model.optimizer):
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
        self.trainer.runner.separate_dropout()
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
            with contextlib.closing(self.feeder.ahead(batches)) as steps:
                logs = self._train_epoch(steps)
                cut_short = model.stop_training and next(steps, None) is not None
            if not progress.step_in_epoch:
                checks.announce(f"The data ran out before epoch {epoch + 1}, so training ends.")
                break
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

    def _train_epoch(self, steps: Iterator[Step]) -> Logs:
        model, runner, progress = self.model, self.trainer.runner, self.progress
        logs: Logs = {}
        saved_at = checked_at = progress.total_steps
        for first in steps:
            # Saving before a step, not after it, means that a resumed epoch has a step left.
            due = progress.total_steps - saved_at >= (self.arguments.checkpoint_every or math.inf)
            if due and not runner.pending_batches:
                self._check_loss(logs)
                self._save(logs)
                saved_at = progress.total_steps
            self.callbacks.on_train_batch_begin(progress.step_in_epoch)
            for step in itertools.chain(
                [first], itertools.islice(steps, model.steps_per_execution - 1)
            ):
                logs, _ = runner.run(step)
                progress.step_in_epoch += 1
                progress.total_steps += 1
            if progress.total_steps - checked_at >= self._steps_between_checks:
                self._check_loss(logs)
                checked_at = progress.total_steps
            self.callbacks.on_train_batch_end(progress.step_in_epoch - 1, logs)
            if model.stop_training:
                break
        self._check_loss(logs)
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
        updates = len(self.epochs) * math.ceil((steps or 0) / self.trainer.batches_per_update)
        is_replaced = self._callbacks(keras_callbacks.LearningRateScheduler)
        # A plan of 0 updates is a constant rate, and `None` leaves it to the user's `total_steps`.
        optimizer.plan(0 if is_replaced else updates or None, restart)
        try:
            yield
        finally:
            optimizer.plan(None)

    def _callbacks(self, kind: type) -> list[keras_callbacks.Callback]:
        return [callback for callback in self.callbacks.callbacks if isinstance(callback, kind)]

    def _backed_up_epoch(self) -> int:
        """`BackupAndRestore` leaves the epoch that it has restored on the model."""
        epoch, self.model._initial_epoch = self.model._initial_epoch or 0, None
        if len(set(epochs := self.cluster.gather(epoch))) > 1:
            raise ValueError(
                f"The workers' backups end at different epochs, {epochs}. `BackupAndRestore` "
                "needs one folder that all workers can read."
            )
        return epoch

    def _save(self, logs: Logs) -> None:
        if self.folder and math.isfinite(logs.get("loss", 0)):
            self.folder.save(self.progress)

    def _check_loss(self, logs: Logs) -> None:
        if math.isfinite(loss := float(logs.get("loss", 0))):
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
        weights = self.model.trainable_weights
        # TensorFlow 2.20 cannot hand NumPy a bfloat16 scalar.
        totals = [keras.ops.cast(keras.ops.sum(weight), "float32") for weight in weights]
        for weight, total in zip(weights, totals, strict=True):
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
