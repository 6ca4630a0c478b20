"""How much of a fixed-shape batch is real tokens, and how many shapes a fit compiles.

    python benchmarks/fixed_shapes.py DATA [--replicas N] [--batch-size N]

The model has minilm's tokenizer and tiny layers, since only the batches are measured. It pools the
first token: a new head on the mean starts with a prediction, which has shapes of its own.
"""

import argparse
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from automatic import FILES

from keras_bert_blocks import build_bert, read_examples

TINY = {"num_layers": 1, "hidden_dim": 8, "num_heads": 1, "intermediate_dim": 8}


def measure(model, run):
    """Looks at each step's tensors on their way to the compiled program."""
    runner, shapes, counts = model.trainer.runner, set(), np.zeros(2)
    to_device = runner.to_device

    def recording(batches):
        shapes.add(tuple(np.shape(array) for array in keras.tree.flatten(batches)))
        for batch in batches:
            counts[:] += batch.x["padding_mask"].sum(), batch.x["padding_mask"].size
        return to_device(batches)

    runner.to_device = recording
    run()
    del runner.to_device
    return f"{counts[0] / counts[1]:.0%} real, in {len(shapes)} shapes"


def report(name, data, strategy, size):
    columns = data.inputs, data.targets
    dataset = tf.data.Dataset.from_tensor_slices(columns)
    runs = {
        "fit on lists": lambda: model.fit(*columns, size, epochs=2, verbose=0),
        "fit on a shuffled dataset": lambda: model.fit(
            dataset.shuffle(9999).batch(size), verbose=0
        ),
        "fit on a dataset in the file's order": lambda: model.fit(dataset.batch(size), verbose=0),
        "predict on a list": lambda: model.predict(data.inputs, size, verbose=0),
    }
    for job, run in runs.items():
        keras.utils.set_random_seed(0)
        with strategy.scope():
            settings = {"labels": data.labels, "tokenizer": "minilm", "pretrained": False, **TINY}
            model = build_bert("minilm", task="classification", pooling="cls", **settings)
            model.compile(jit_compile=True)
        print(f"{name}, {job}: {measure(model, run)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    strategy = tf.distribute.get_strategy()
    if arguments.replicas > 1:
        devices = [tf.config.LogicalDeviceConfiguration()] * arguments.replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices()[0], devices)
        names = [f"CPU:{index}" for index in range(arguments.replicas)]
        strategy = tf.distribute.MirroredStrategy(names, tf.distribute.ReductionToOneDevice())
    for name in ("banking", "sst2"):
        report(name, read_examples(arguments.data / FILES[name][0]), strategy, arguments.batch_size)
