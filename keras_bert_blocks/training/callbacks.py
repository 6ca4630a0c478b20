"""What the loop has to know about Keras's callbacks, and change in them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
from keras.callbacks import (
    BackupAndRestore,
    Callback,
    CallbackList,
    CSVLogger,
    ModelCheckpoint,
    ProgbarLogger,
    TensorBoard,
)

from keras_bert_blocks.training.cluster import OneProcess
from keras_bert_blocks.training.fit_arguments import Callbacks, Verbosity

_STEP_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def callback_list(
    model: keras.Model,
    cluster: OneProcess,
    callbacks: Callbacks,
    verbose: Verbosity,
    **settings: Any,
) -> CallbackList:
    """Sets callbacks up as Keras does, but leaves the log files to the chief."""
    if isinstance(callbacks, CallbackList):
        return callbacks
    listed = keras.tree.flatten(callbacks or [])
    if not cluster.is_chief:
        listed = [each for each in listed if not isinstance(each, TensorBoard | CSVLogger)]
    for each in filter(_saves_only_after_epochs, listed):
        each.async_safe = True  # Or Keras would wait for each step's figures, to show them to it.
    return CallbackList(listed, add_progbar=verbose != 0, model=model, verbose=verbose, **settings)


def _saves_only_after_epochs(callback: Callback) -> bool:
    return type(callback) in (ModelCheckpoint, BackupAndRestore) and callback.save_freq == "epoch"


def follows_steps(callback: Callback) -> bool:
    """Whether it does something between training steps, other than showing progress."""
    if type(callback) is ProgbarLogger or _saves_only_after_epochs(callback):
        return False
    own = (callback, *type(callback).__mro__)
    return any(hook in vars(each) for each in own if each is not Callback for hook in _STEP_HOOKS)


@contextlib.contextmanager
def sharing_folders(callbacks: list[Callback], cluster: OneProcess) -> Iterator[None]:
    """Leaves making, repairing and deleting a checkpoint folder to the chief.

    Keras does these as if it were alone, and fails if another worker was quicker. The callbacks
    still have to run on every worker, because saving is a collective operation.
    """
    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            attributes = vars(callback)
            for name, value in _replacements(callback, cluster).items():
                if name in attributes:
                    stack.callback(attributes.update, {name: attributes[name]})
                else:
                    stack.callback(attributes.pop, name)
                attributes[name] = value
        yield


def _replacements(callback: Callback, cluster: OneProcess) -> dict[str, Any]:
    """The other workers save to a bare name, for which Keras makes no folder."""
    if isinstance(callback, ModelCheckpoint) and not cluster.is_chief:
        full_path = callback._get_file_path
        return {"_get_file_path": lambda *arguments: Path(full_path(*arguments)).name}
    if not isinstance(callback, BackupAndRestore):
        return {}
    # `save_weights` expands it and Keras does not, so the epoch would come back without weights.
    if (folder := str(callback.backup_dir)).startswith("~"):
        raise ValueError(
            f"`BackupAndRestore` does not expand the '~' in {folder!r}. Give the full path."
        )
    restore = callback.on_train_begin

    def restore_in_turn(logs: Any = None) -> None:
        cluster.decided_by_chief(lambda: restore(logs))
        if not (cluster.is_chief or cluster.computes_together):
            restore(logs)

    save = callback._save_model

    def back_up() -> None:
        """Training goes on from a backup, so an automatic fit must not calibrate it."""
        with callback.model.saving_within(contextlib.nullcontext):
            if cluster.is_chief:
                save()
            else:
                callback.model.save_weights("backup.weights.h5")

    changes = {"on_train_begin": restore_in_turn, "_save_model": back_up}
    return changes if cluster.is_chief else {**changes, "delete_checkpoint": False}
