"""The peak memory of the whole job with `minilm-multilingual`, from 170 Chinese rows to a file.

    python benchmarks/multilingual_memory.py DATA

The rows are XQuAD's questions, labelled with the article that they are about.
"""

import json
import resource
import sys
import tempfile
import warnings
from pathlib import Path

from keras_bert_blocks import build_bert, export_tflite, load_tflite, shrink

ARTICLES, ROWS_AN_ARTICLE = 10, 17


def report(stage: str) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB.
    print(f"{stage}: {peak / 1e9:.2f} GB so far", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The .* head on")
    train, dev = [], []
    for article in json.loads(Path(sys.argv[1], "xquad/zh.json").read_bytes())["data"][:ARTICLES]:
        questions = [qa["question"] for part in article["paragraphs"] for qa in part["qas"]]
        train += [(question, article["title"]) for question in questions[:ROWS_AN_ARTICLE]]
        dev += [(question, article["title"]) for question in questions[ROWS_AN_ARTICLE:]]
    texts, labels = map(list, zip(*train, strict=True))
    texts[0] += "🫠"  # The vocabulary lacks it, and learning a character takes more memory.

    model = build_bert("minilm-multilingual", task="classification", labels=sorted(set(labels)))
    report("built")
    model.fit(texts, labels, epochs="auto", verbose=0)
    report("fitted")
    small = shrink(model, texts, labels, megabytes=3, verbose=2)
    report("shrunk")
    with tempfile.TemporaryDirectory() as folder:
        file = load_tflite(export_tflite(small, Path(folder, "small.tflite")).path)
        report("exported")
        for name, each in {"teacher": model, "file": file}.items():
            accuracy = each.report(*map(list, zip(*dev, strict=True)))["accuracy"]
            print(f"{name}: {accuracy:.3f} on {len(dev)} other questions")
