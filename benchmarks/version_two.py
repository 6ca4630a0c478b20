"""What a model gains from its app's messages: unlabelled, or a few of them labelled.

    python benchmarks/version_two.py DATA [JOB ...] [--seeds N ...] [--keep FOLDER]

Every fit starts from minilm, with `epochs="auto"`. The fits with and without unlabelled messages
share a `checkpoint_dir`, so the part that is the same in both is run only once.
"""

import argparse
import json
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
from automatic import read

from keras_bert_blocks import build_bert

HINT3_NONE = "NO_NODES_DETECTED"
LABELLED = 300


def fitted(inputs, targets, seed, **arguments):
    keras.utils.set_random_seed(seed)
    model = build_bert("minilm", task="classification", labels=sorted(set(targets)))
    model.fit(inputs, targets, epochs="auto", verbose=0, **arguments)
    return model


def banking_pool(data):
    """Ten examples a class, the dev set, and the other training examples."""
    (train, dev), whole = read("banking-10", data), read("banking", data)[0]
    known = set(train.inputs)
    pool = [row for row in zip(whole.inputs, whole.targets, strict=True) if row[0] not in known]
    return train, dev, pool


def banking(data, seed, keep):
    train, dev, pool = banking_pool(data)
    runs = {"without": None, "with": [text for text, _ in pool]}
    settings = train.inputs, train.targets, seed
    folder = keep / f"banking-{seed}"
    return {
        name: fitted(*settings, checkpoint_dir=folder, unlabelled=texts).report(dev)["accuracy"]
        for name, texts in runs.items()
    }


def hint3(data, seed, keep):
    """Half of the real messages are unlabelled, and the others are scored, rejection included."""
    train, dev = read("hint3", data)
    runs = {
        "without": None,
        "with": dev.inputs[::2],
        "with others' requests": read("snips-70", data)[1].inputs,
    }
    runs["with others' requests"] = [" ".join(words) for words in runs["with others' requests"]]
    settings, folder, figures = (train.inputs, train.targets, seed), keep / f"hint3-{seed}", {}
    for name, texts in runs.items():
        model = fitted(*settings, checkpoint_dir=folder, unlabelled=texts)
        report = model.report(dev.inputs[1::2], dev.targets[1::2], none_label=HINT3_NONE)
        figures[name] = {key: report[key] for key in ("accuracy", "in_scope_accuracy", "rejected")}
    return figures


def suggested(data, seed, keep):
    train, dev, pool = banking_pool(data)
    first = fitted(train.inputs, train.targets, seed, checkpoint_dir=keep / f"banking-{seed}")
    choices = {
        "suggested": first.texts_to_label([text for text, _ in pool], LABELLED),
        "random": np.random.default_rng(seed).choice(len(pool), LABELLED, replace=False),
    }
    figures = {"without": first.report(dev)["accuracy"]}
    for name, chosen in choices.items():
        texts, labels = zip(*(pool[index] for index in chosen), strict=True)
        model = fitted([*train.inputs, *texts], [*train.targets, *labels], seed)
        figures[name] = model.report(dev)["accuracy"]
    return figures


JOBS = {job.__name__: job for job in (banking, hint3, suggested)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder for the first fits, to use them again")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        for job in arguments.jobs:
            for seed in arguments.seeds:
                figures = JOBS[job](arguments.data, seed, arguments.keep or Path(scratch))
                print(job, f"seed {seed}", json.dumps(figures), flush=True)
