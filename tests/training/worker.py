"""What each process of a test cluster runs: `python -m tests.training.worker JOB FOLDER INDEX`."""

import contextlib
import os
import pickle
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from keras_bert_blocks import (
    DistributedModel,
    export_saved_model,
    export_tflite,
    get_strategy,
    load_tflite,
    pretraining_dataset,
)
from tests.helpers import Crash, examples, tiny_model, write_corpus
from tests.training.scenarios import ON_WORKERS, SCENARIOS

X, Y = examples("classification", 14)


def scenarios(strategy, folder, index):
    return {name: SCENARIOS[name](strategy) for name in ON_WORKERS}


def slow_makedirs(*arguments, makedirs=os.makedirs, **options):
    """As on a network drive: workers that each find a folder missing all try to make it."""
    time.sleep(0.3)
    makedirs(*arguments, **options)


def shared_paths(strategy, folder, index):
    with strategy.scope():
        model = tiny_model(num_layers=1, seed=index)  # The chief's weights and seed must win.
    callbacks = [
        keras.callbacks.ModelCheckpoint(folder / "best.keras", save_best_only=True),
        keras.callbacks.ModelCheckpoint(folder / "{epoch}/m.weights.h5", save_weights_only=True),
        keras.callbacks.BackupAndRestore(str(folder / "backup"), double_checkpoint=True),
        keras.callbacks.EarlyStopping(patience=2, min_delta=9, restore_best_weights=True),
        keras.callbacks.CSVLogger(folder / "log.csv"),
        keras.callbacks.TensorBoard(folder / "board"),
        keras.callbacks.LambdaCallback(on_train_end=lambda _: Path(callbacks[0].filepath).stat()),
    ]
    with mock.patch("os.makedirs", slow_makedirs):
        history = model.fit(X, Y, 4, 9, 0, callbacks, validation_split=0.3).history
    assert callbacks[0].best == min(history["val_loss"])
    model.save(folder / "model.keras")
    export_saved_model(model, folder / "served")
    export_tflite(model, folder / "model.tflite")
    served = tf.saved_model.load(folder / "served").signatures["serving_default"]
    scores = [
        model.classify(X[0]).score,
        keras.saving.load_model(folder / "model.keras").classify(X[0]).score,
        load_tflite(folder / "model.tflite").classify(X[0]).score,
        float(np.max(served(text=tf.constant(X[:1]))["scores"])),
    ]

    # Each example's weight is a power of two, so their sum tells which were seen how often.
    with strategy.scope():
        counter = count_model()
    stream = tf.data.Dataset.from_tensor_slices(
        (np.ones((14, 1)), np.zeros(14), 2.0 ** np.arange(14))
    )
    seen = counter.fit(stream.shuffle(20, seed=index).batch(4), epochs=2, verbose=0).history["seen"]
    try:
        model.evaluate(X[index:], Y[index:])
    except ValueError as error:
        return {"epochs": len(history["loss"]), "scores": scores, "seen": seen, "error": str(error)}


def damaged_backup(strategy, folder, index):
    def fit(name, epochs):
        with strategy.scope():
            model = count_model()
        backup = keras.callbacks.BackupAndRestore(
            str(folder / name), double_checkpoint=True, delete_checkpoint=False
        )
        return model, model.fit(np.ones((4, 1)), np.zeros(4), 2, epochs, 0, [backup])

    fit("backup-0", 2)
    if index == 0:
        (folder / "backup-0" / "latest.weights.h5").write_bytes(b"damaged")
    copy = AssertionError("Only the chief may repair the backup.") if index else shutil.copy
    with mock.patch("shutil.copy", side_effect=copy):
        model, history = fit("backup-0", 4)
    try:
        fit(f"backup-{index}", 5)
    except ValueError as error:
        return {"epochs": history.epoch, "weights": model.get_weights(), "error": str(error)}


def corpus(strategy, folder, index):
    """Stops in the second epoch and starts again, then returns what an unbroken run gives too."""
    path = write_corpus(folder / f"corpus-{index}.txt", documents=7)

    def fit(*callbacks, **options):
        with strategy.scope():
            model = tiny_model("pretraining", num_layers=1, dropout=0)
        data = pretraining_dataset(path, model, batch_size=5, sequence_length=24)
        model.fit(data, epochs=2, verbose=0, callbacks=callbacks, **options)
        return model, data

    unbroken, data = fit()
    steps = int(unbroken.optimizer.iterations.numpy())
    saving = {"checkpoint_dir": folder / "checkpoints", "checkpoint_every": 1}
    with contextlib.suppress(KeyboardInterrupt):
        fit(Crash(steps - 1), **saving)
    resumed, _ = fit(**saving)
    unbroken.evaluate(data, verbose=0)
    counted = unbroken._term_losses["token_logits"].count.numpy()
    own = sum(len(example.positions) for example in data.example_stream.examples(0, index, 2))
    return {"weights": [unbroken.get_weights(), resumed.get_weights()], "tokens": (own, counted)}


def count_model():
    x = keras.Input((1,))
    model = DistributedModel(x, keras.layers.Dense(1, "sigmoid")(x))
    model.compile(
        keras.optimizers.SGD(0.0),
        "mse",
        weighted_metrics=[keras.metrics.FalsePositives(0.0, "seen")],
    )
    return model


def resumable(strategy, folder, index):
    """The process named by KILLED dies in the middle of the second epoch."""

    def die(batch, logs):
        if model.optimizer.iterations.numpy() == 7 and os.environ.get("KILLED") == str(index):
            os.kill(os.getpid(), signal.SIGKILL)

    with strategy.scope():
        model = tiny_model(num_layers=1, dropout=0)
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=die)]
    model.fit(X, Y, 3, 3, 0, callbacks, checkpoint_dir=folder / "checkpoints", checkpoint_every=1)
    return model.get_weights()


if __name__ == "__main__":
    job, folder, index = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    result = globals()[job](get_strategy(), folder, index)
    (folder / f"result-{index}.pickle").write_bytes(pickle.dumps(result))
