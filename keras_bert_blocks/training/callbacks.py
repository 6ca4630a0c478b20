"""Keras's callbacks, made safe for several workers that are all given the same paths."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
from keras import callbacks as keras_callbacks

from keras_bert_blocks.training.cluster import Cluster


def callback_list(model: Any, callbacks: Any, verbose: Any, **settings: Any) -> Any:
    """Sets callbacks up as Keras does, but leaves the log files to the chief."""
    if isinstance(callbacks, keras_callbacks.CallbackList):
        return callbacks
    callbacks = keras.tree.flatten(callbacks or [])
    if not model._cluster.is_chief:
        writers = (keras_callbacks.TensorBoard, keras_callbacks.CSVLogger)
        callbacks = [each for each in callbacks if not isinstance(each, writers)]
    return keras_callbacks.CallbackList(
        callbacks, add_progbar=verbose != 0, model=model, verbose=verbose, **settings
    )


@contextlib.contextmanager
def sharing_folders(callbacks: list[Any], cluster: Cluster) -> Iterator[None]:
    """Keeps workers from making, copying or deleting a checkpoint folder at the same time.

    Keras makes such a folder when it finds none, and fails if another worker was quicker. These
    callbacks still have to run on every worker, because saving is a collective operation.
    """
    with contextlib.ExitStack() as originals:

        def change(callback: Any, **settings: Any) -> None:
            for name, value in settings.items():
                originals.callback(setattr, callback, name, getattr(callback, name))
                setattr(callback, name, value)

        for callback in callbacks if cluster.is_multi_worker else ():
            if isinstance(callback, keras_callbacks.BackupAndRestore):
                if "://" not in str(callback.backup_dir):
                    Path(callback.backup_dir).mkdir(parents=True, exist_ok=True)
                if not cluster.is_chief:
                    change(callback, delete_checkpoint=False, double_checkpoint=False)
            elif isinstance(callback, keras_callbacks.ModelCheckpoint) and not cluster.is_chief:
                # `Cluster.write` discards this worker's file, so it needs no folder.
                change(callback, filepath=Path(callback.filepath).name)
        yield
