"""What a 3 MB file loses on other people's wording, and whether `shrink` foretells it.

    python benchmarks/new_words.py DATA [NAME ...] [--seeds N ...] [--teachers FOLDER]

Each set has a dozen or so examples a class, and messages that were written apart from them. The
file is scored in LiteRT. Teachers are kept in FOLDER for the next run.
"""

import argparse
import csv
import json
import string
import tempfile
import time
import warnings
from pathlib import Path

import keras
import numpy as np

from keras_bert_blocks import build_bert, export_tflite, load_tflite
from keras_bert_blocks.shrinking.shrink import Shrinking

FILES = {
    "crossed": ("crossed/train.csv", "crossed/dev.csv"),
    "assistant": ("assistant/train_spans.csv", "assistant/dev.csv"),
    "hint3": ("hint3/train.csv", "hint3/dev.csv"),
    "faq": ("assistant/faq.csv", "assistant/faq_queries.csv"),
}
LEFT_OUT = {"negation", "two", "foreign"}  # Kinds of the assistant's messages.


def read_rows(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return [row for row in list(csv.reader(file))[1:] if LEFT_OUT.isdisjoint(row[3:])]


def with_typos(texts: list[str]) -> list[str]:
    """One slip in a quarter of the words of four letters or more. Not those that `fit` makes."""
    rng = np.random.default_rng(0)

    def typed(word: str) -> str:
        if len(word) < 4 or not word.isalpha() or rng.random() >= 0.25:
            return word
        place, kind = rng.integers(len(word) - 1), rng.integers(4)
        letter, old, after = (
            rng.choice(list(string.ascii_lowercase)),
            word[place],
            word[place + 1 :],
        )
        ends = [after, letter + old + after, letter + after, after[0] + old + after[1:]]
        return word[:place] + ends[kind]

    return [" ".join(map(typed, text.split())) for text in texts]


def score_classifier(model, dev: list[list[str]]) -> dict:
    texts, labels = zip(*(row[:2] for row in dev if row[1] in model.labels), strict=True)
    results, mistyped = model.classify(list(texts)), model.classify(with_typos(texts))
    others = model.classify([row[0] for row in dev if row[1] not in model.labels])
    inside, outside = (np.array([x.familiarity for x in each]) for each in (results, others))
    return {
        "accuracy": np.equal([result.label for result in results], labels).mean(),
        "with_typos": np.equal([result.label for result in mistyped], labels).mean(),
        # The area under the rejection curve. A tie counts half.
        "area": (np.sign(inside[:, None] - outside).mean() + 1) / 2,
    }


def score_embedder(model, questions: list[str], dev: list[list[str]]) -> dict:
    firsts = (model.embed([query for query, _ in dev]) @ model.embed(questions).T).argmax(axis=1)
    return {"right": sum(questions[n] == row[1] for n, row in zip(firsts, dev, strict=True))}


def teacher_for(texts: list[str], labels: list[str] | None, path: Path):
    if labels is None:
        return build_bert("minilm", task="embedding")
    if not path.exists():
        model = build_bert("minilm", task="classification", labels=sorted(set(labels)))
        model.fit(texts, labels, epochs="auto", verbose=0)
        model.save(path)
    return build_bert(path, task="auto")


def measure(name: str, seed: int, arguments: argparse.Namespace, path: Path) -> dict:
    train, dev = (read_rows(arguments.data / file) for file in FILES[name])
    texts, labels = [row[0] for row in train], None if name == "faq" else [row[1] for row in train]
    keras.utils.set_random_seed(seed)
    teacher = teacher_for(texts, labels, arguments.teachers / f"{name}-{seed}.keras")
    keras.utils.set_random_seed(seed)
    start = time.process_time()
    small, summary = Shrinking(teacher, (texts, labels, None, None), 3, "int4").run(None, None, 0)
    figures = {"cpu_seconds": time.process_time() - start, "warned": bool(summary.warning())}
    figures |= {f"foretold_{key}": old - new for key, (old, new) in summary.scores.items()}
    figures["megabytes"] = export_tflite(small, path).size_bytes / 1e6
    for prefix, model in {"teacher_": teacher, "": load_tflite(path)}.items():
        found = score_classifier(model, dev) if labels else score_embedder(model, texts, dev)
        figures |= {prefix + key: value for key, value in found.items()}
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(FILES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--teachers", type=Path, default=Path("saved_models"))
    parser.add_argument("--keep", type=Path, help="a folder to keep the files in")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The .* head on|Shrinking cost")
    for name in arguments.names:
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(arguments.keep or folder, f"{name}-{seed}.tflite")
                figures = measure(name, seed, arguments, path)
            rounded = {key: round(float(value), 4) for key, value in figures.items()}
            print(name, f"seed {seed}", json.dumps(rounded), flush=True)
