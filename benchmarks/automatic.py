"""Scores of `fit(epochs="auto")`: `python benchmarks/automatic.py DATA [NAME ...] [--seeds N ...]`.

docs/development.md says where each data set is published and how to lay the folder out.
`read` and `score` also serve other benchmarks, for a model or a loaded file.
"""

import argparse
import dataclasses
import json
import time
import warnings
from pathlib import Path

import keras
import numpy as np

from bert_blocks.files.examples import Examples
from bert_blocks.tasks.shared.scores import chunks, entity_scores
from keras_bert_blocks import build_bert, read_examples

FILES = {
    "banking-10": ("banking77/train_10.csv", "banking77/dev.csv"),
    "banking-5": ("banking77/train_5.csv", "banking77/dev.csv"),
    "banking": ("banking77/train.csv", "banking77/dev.csv"),
    "hint3": ("hint3/train.csv", "hint3/dev.csv"),
    "hint3-none": ("hint3/train.csv", "hint3/dev.csv"),
    "assistant": ("assistant/train.csv", "assistant/dev.csv"),
    "snips-10": ("snips/train_10.jsonl", "snips/dev.jsonl"),
    "snips-70": ("snips/train_70.jsonl", "snips/dev.jsonl"),
    "snips": ("snips/train.jsonl", "snips/dev.jsonl"),
    "sst2": ("sst2/train.tsv", "sst2/dev.tsv"),
    "conll": ("conll2003/train.txt", "conll2003/valid.txt"),
    "stsb": ("stsb/train.csv", "stsb/dev.csv"),
}
#: For the sets in which every tenth dev message is added to the training data.
NONE_LABELS = {"hint3-none": "NO_NODES_DETECTED"}
RUNS = [
    *(f"minilm:{data}" for data in ("hint3-none", "assistant", "snips-10", "snips-70")),
    *(f"minilm:{data}" for data in ("banking-10", "banking-5", "banking", "hint3", "snips")),
    *(f"bert-tiny:{data}" for data in ("banking", "snips", "sst2", "conll", "stsb")),
]


def calibration_error(confidence: np.ndarray, right: np.ndarray, bins: int = 15) -> float:
    """The mean gap between confidence and accuracy, in bins of equal width."""
    places = np.minimum(confidence * bins, bins - 1).astype(int)
    return float(np.abs(np.bincount(places, confidence - right)).sum() / len(right))


def read(data: str, folder: Path) -> tuple[Examples, Examples]:
    """The examples to train on, and those to score on."""
    train, dev = (read_examples(folder / file) for file in FILES[data])
    if data not in NONE_LABELS:
        return train, dev
    inputs, targets = train.inputs + dev.inputs[::10], train.targets + dev.targets[::10]
    train = dataclasses.replace(train, inputs=inputs, targets=targets, labels=sorted(set(targets)))
    rest = [row for n, row in enumerate(zip(dev.inputs, dev.targets, strict=True)) if n % 10]
    inputs, targets = map(list, zip(*rest, strict=True))
    return train, dataclasses.replace(dev, inputs=inputs, targets=targets)


def measure(name: str, folder: Path, seed: int, keep: Path | None = None) -> dict:
    preset, data = name.split(":")
    train = read(data, folder)[0]
    options = {"none_label": NONE_LABELS[data]} if data in NONE_LABELS else {}
    keras.utils.set_random_seed(seed)
    start, cpu_start = time.perf_counter(), time.process_time()
    model = build_bert(preset, task=train.task, labels=train.labels, **options)
    history = model.fit(train, epochs="auto", verbose=0)
    figures = {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "epochs": len(history.epoch),
    }
    if keep:
        build_bert(model, task="auto").save(keep / f"{preset}-{data}-{seed}.keras")
    return figures | score(model, data, folder)


def floats(report: dict) -> dict:
    return {name: value for name, value in report.items() if isinstance(value, float)}


def score_assistant(model, train: Examples, dev: Examples) -> dict:
    """Some dev messages fit no intent, or two. `slot_f1` counts those too."""
    given = [set(map(tuple, spans)) for _, spans in dev.targets]
    found = [{(x.start, x.end, x.label) for x in entities} for entities in model.tag(dev.inputs)]
    rows = zip(dev.inputs, dev.targets, strict=True)
    in_scope = [(x, y) for x, y in rows if y[0] in train.labels["intents"]]
    report = model.report(*map(list, zip(*in_scope, strict=True)))
    return {
        "slot_f1": entity_scores(given, found)["f1"],
        "in_scope_slot_f1": report["slot_f1"],
        "intent_accuracy": report["intent_accuracy"],
        "training_slot_f1": model.report(train)["slot_f1"],
    }


def score_words(model, dev: Examples) -> dict:
    """Not by `report`, which refuses the tags that a few training examples happen to lack."""
    intents, tags = zip(*dev.targets, strict=True)
    results = model.classify(dev.inputs)
    given, found = (
        [set(chunks(row)) for row in rows] for rows in (tags, model.tag_words(dev.inputs))
    )
    return {
        "intent_accuracy": np.equal([result.label for result in results], intents).mean(),
        "slot_f1": entity_scores(given, found)["f1"],
        "kept": np.mean([result.accepted for result in results]),
    }


def score(model, data: str, folder: Path) -> dict:
    """The figures of a model, or of a file from `load_tflite`, that has learnt `data`."""
    train, dev = read(data, folder)
    if data == "assistant":
        return score_assistant(model, train, dev)
    if data in NONE_LABELS:
        return floats(model.report(dev)) | {"threshold": model.threshold}
    if data == "hint3":  # Its authors give each system's score at that system's best threshold.
        report = model.report(dev, none_label=NONE_LABELS["hint3-none"])
        best = max(row["accuracy"] for row in report["thresholds"])
        return floats(report) | {"accuracy_at_best_threshold": best}
    if train.task == "intent_slots":
        return score_words(model, dev)
    if train.task != "classification":
        return floats(model.report(dev))
    figures = {}
    in_scope = [
        pair for pair in zip(dev.inputs, dev.targets, strict=True) if pair[1] in train.labels
    ]
    results = model.classify([text for text, _ in in_scope])
    right = np.equal([result.label for result in results], [label for _, label in in_scope])
    figures["accuracy"] = right.mean()
    figures["calibration_error"] = calibration_error(np.array([r.score for r in results]), right)
    figures["kept"] = np.mean([result.accepted for result in results])
    strange = model.classify((folder / "banking77/out_of_scope.txt").read_text().splitlines())
    return figures | {"rejected": np.mean([not result.accepted for result in strange])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=RUNS, help="each is MODEL:DATA")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder to save the trained models in")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The .* head on")
    for name in arguments.names:
        for seed in arguments.seeds:
            figures = measure(name, arguments.data, seed, arguments.keep)
            figures = {k: round(v, 4) for k, v in figures.items()}
            print(name, f"seed {seed}", json.dumps(figures), flush=True)
