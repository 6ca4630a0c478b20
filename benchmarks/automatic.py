"""Scores of `fit(epochs="auto")`: `python benchmarks/automatic.py DATA [NAME ...] [--seeds N ...]`.

docs/development.md says where each data set is published and how to lay the folder out.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import keras
import numpy as np

from keras_bert_blocks import build_bert, read_examples

FILES = {
    "banking-10": ("banking77/train_10.csv", "banking77/dev.csv"),
    "banking-5": ("banking77/train_5.csv", "banking77/dev.csv"),
    "banking": ("banking77/train.csv", "banking77/dev.csv"),
    "hint3": ("hint3/train.csv", "hint3/dev.csv"),
    "snips": ("snips/train.jsonl", "snips/dev.jsonl"),
    "sst2": ("sst2/train.tsv", "sst2/dev.tsv"),
    "conll": ("conll2003/train.txt", "conll2003/valid.txt"),
    "stsb": ("stsb/train.csv", "stsb/dev.csv"),
}
RUNS = [
    *(f"minilm:{data}" for data in ("banking-10", "banking-5", "banking", "hint3", "snips")),
    *(f"bert-tiny:{data}" for data in ("banking", "snips", "sst2", "conll", "stsb")),
]


def calibration_error(confidence: np.ndarray, right: np.ndarray, bins: int = 15) -> float:
    """The mean gap between confidence and accuracy, in bins of equal width."""
    places = np.minimum(confidence * bins, bins - 1).astype(int)
    return float(np.abs(np.bincount(places, confidence - right)).sum() / len(right))


def measure(name: str, folder: Path, seed: int) -> dict:
    preset, data = name.split(":")
    train, dev = (read_examples(folder / file) for file in FILES[data])
    keras.utils.set_random_seed(seed)
    start, cpu_start = time.perf_counter(), time.process_time()
    model = build_bert(preset, task=train.task, labels=train.labels)
    history = model.fit(train, epochs="auto", verbose=0)
    figures = {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "epochs": len(history.epoch),
    }
    if train.task != "classification":
        return figures | {k: v for k, v in model.report(dev).items() if isinstance(v, float)}
    in_scope = [
        pair for pair in zip(dev.inputs, dev.targets, strict=True) if pair[1] in train.labels
    ]
    results = model.classify([text for text, _ in in_scope])
    right = np.equal([result.label for result in results], [label for _, label in in_scope])
    figures["accuracy"] = right.mean()
    figures["calibration_error"] = calibration_error(np.array([r.score for r in results]), right)
    figures["kept"] = np.mean([result.familiarity >= 0.05 for result in results])
    strange = model.classify((folder / "banking77/out_of_scope.txt").read_text().splitlines())
    return figures | {"rejected": np.mean([result.familiarity < 0.05 for result in strange])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=RUNS, help="each is MODEL:DATA")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The .* head on")
    for name in arguments.names:
        for seed in arguments.seeds:
            figures = {k: round(v, 4) for k, v in measure(name, arguments.data, seed).items()}
            print(name, f"seed {seed}", json.dumps(figures), flush=True)
