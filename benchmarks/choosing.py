"""The table of docs/choosing.md: `python benchmarks/choosing.py DATA [PRESET ...]`.

Nothing is trained, so the score shows how well a model's vectors sort texts as published, and not
what fine-tuning would reach. docs/development.md says how to lay out the data folder.
"""

import argparse
import time
import warnings
from pathlib import Path

import keras
import numpy as np

from bert_blocks.tasks.shared.head_fitting import class_directions
from keras_bert_blocks import build_bert, read_examples

#: The text that each was trained on, according to its publisher.
LANGUAGES = {
    "bert-tiny": "English",
    "minilm": "English",
    "minilm-multilingual": "about 50",
    "distilbert-base": "English",
    "albert-base": "English",
    "all-mpnet-base": "English",
    "modernbert-base": "English, code",
}
COLUMNS = ["preset", "languages", "parameters, millions", "texts a second", "accuracy, untrained"]
LEAST_SECONDS = 3  # A small model reads the texts several times, or its time would be noise.


def measure(preset: str, folder: Path) -> list[str]:
    train, dev = (read_examples(folder / "banking77" / f"{x}.csv") for x in ("train_10", "dev"))
    model = build_bert(preset, task="embedding", pooling="mean", dtype="float32")
    examples = model.embed(train.inputs)  # This also traces the model, before the clock starts.

    start, passes = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < LEAST_SECONDS:
        vectors, passes = model.embed(dev.inputs), passes + 1

    classes = np.array([train.labels.index(label) for label in train.targets])
    kernel, bias = class_directions(examples, classes, len(train.labels))
    answers = np.take(train.labels, (vectors @ kernel + bias).argmax(axis=1))
    return [
        f"`{preset}`",
        LANGUAGES.get(preset, ""),
        f"{model.config.count_params() / 1e6:.1f}",
        f"{float(f'{passes * len(dev) / seconds:.2g}'):,g}",
        f"{np.mean(answers == dev.targets):.3f}",
    ]


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("presets", nargs="*", default=list(LANGUAGES))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".* has no pooler")  # The mean of the tokens needs none.
    print_row(COLUMNS)
    print_row(["---", "---", "---:", "---:", "---:"])
    for preset in arguments.presets:
        print_row(measure(preset, arguments.data))
        keras.backend.clear_session()
