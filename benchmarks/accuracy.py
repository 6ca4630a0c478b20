"""Scores on public data, with default settings: `python benchmarks/accuracy.py DATA [NAME ...]`.

docs/development.md says where each data set is published and how to lay the folder out.
"""

import argparse
import json
import warnings
from pathlib import Path

import keras

from keras_bert_blocks import build_bert, read_examples

FILES = {
    "sst2": ("sst2/train.tsv", "sst2/dev.tsv"),
    "conll": ("conll2003/train.txt", "conll2003/valid.txt"),
    "stsb": ("stsb/train.csv", "stsb/dev.csv"),
    "xquad": (None, "xquad/en.json"),
}
# The checkpoint, the data set, and how many of its examples to score.
PUBLISHED = {
    "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2", None),
    "conll": ("dslim/bert-base-NER", "conll", None),
    "stsb": ("sentence-transformers/all-MiniLM-L6-v2", "stsb", None),
    "xquad": ("distilbert/distilbert-base-cased-distilled-squad", "xquad", 300),
}
# The preset, the data set, how many of its examples to train on, and the epochs.
FINE_TUNED = {
    "tiny-sst2": ("bert-tiny", "sst2", None, 3),
    "tiny-conll": ("bert-tiny", "conll", None, 3),
    "tiny-stsb": ("bert-tiny", "stsb", None, 3),
    "albert-sst2": ("albert-base", "sst2", 1000, 2),
}


def measure(name: str, folder: Path, seed: int = 0) -> dict:
    keras.utils.set_random_seed(seed)
    if name in PUBLISHED:
        checkpoint, data, count = PUBLISHED[name]
        model = build_bert(checkpoint, task="auto")
    else:
        preset, data, count, epochs = FINE_TUNED[name]
        train = read_examples(folder / FILES[data][0])
        model = build_bert(preset, task=train.task, labels=train.labels)
        model.fit(train.inputs[:count], train.targets[:count], epochs=epochs, verbose=0)
        count = None
    dev = read_examples(folder / FILES[data][1])
    report = model.report(dev.inputs[:count], dev.targets[:count])
    return {name: value for name, value in report.items() if isinstance(value, float)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=[*PUBLISHED, *FINE_TUNED])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The .* head on")
    for name in arguments.names:
        for seed in arguments.seeds if name in FINE_TUNED else [0]:
            figures = measure(name, arguments.data, seed)
            print(name, f"seed {seed}", json.dumps(figures), flush=True)
