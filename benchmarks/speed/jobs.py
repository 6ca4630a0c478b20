"""The work that every library is given, and how a library's process reports on it."""

import csv
import json
import random
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

THREADS = 2
BATCH = 32
RATE = 3e-5
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ALBERT = "albert/albert-base-v2"
TINY = "google/bert_uncased_L-2_H-128_A-2"
GPT2 = "distilbert/distilgpt2"
NEW_TOKENS = 48


class Job(NamedTuple):
    #: The function of that name in each library's module does the work.
    work: str
    checkpoint: str
    texts: str
    count: int
    peers: tuple[str, ...]
    unit: str = "texts"


JOBS = {
    "predict-distilbert": Job("predict", DISTILBERT, "dev", 872, ("pytorch", "onnx_runtime")),
    "predict-albert": Job("predict", ALBERT, "dev", 872, ("pytorch", "onnx_runtime")),
    "predict-long": Job("predict", DISTILBERT, "paragraphs", 120, ("pytorch", "onnx_runtime")),
    "fit-distilbert": Job("fit", DISTILBERT, "train", 192, ("pytorch",)),
    "fit-tiny": Job("fit", TINY, "train", 6920, ("pytorch",)),
    "pretrain-tiny": Job("pretrain", TINY, "wikitext", 128, ("pytorch",), "rows"),
    "predict-kerashub": Job("predict", DISTILBERT, "dev", 320, ("kerashub",)),
    "fit-kerashub": Job("fit", DISTILBERT, "train", 128, ("kerashub",)),
    "int8": Job("int8", DISTILBERT, "dev", 436, ("onnx_runtime",)),
    "start": Job("predict", DISTILBERT, "dev", 1, ("kerashub", "pytorch")),
    "generate": Job("generate", GPT2, "prompts", 1, ("pytorch",), "tokens"),
    "generate-batch": Job("generate", GPT2, "prompts", 8, ("pytorch",), "tokens"),
}


def read_texts(job: Job, data: Path) -> tuple[list[str], list[int]]:
    labels: list[int] = []
    if job.texts == "paragraphs":
        articles = json.loads((data / "xquad/en.json").read_text())["data"]
        texts = [part["context"] for article in articles for part in article["paragraphs"]]
    elif job.texts == "wikitext":  # Each is long enough to fill a row of 128 tokens.
        words = (data / "wikitext2/valid.txt").read_text().split()
        texts = [" ".join(words[start : start + 128]) for start in range(0, len(words), 128)]
    else:
        with (data / f"sst2/{'train' if job.texts == 'train' else 'dev'}.tsv").open() as file:
            rows = list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]
        if job.work == "fit" and job.count < len(rows):
            # Evenly spaced batches of the sorted set, so sorting gains what it would in an epoch.
            batches = sorted_batches(token_counts([row[0] for row in rows]))
            places = (np.arange(job.count // BATCH) + 0.5) * len(batches) / (job.count // BATCH)
            rows = [rows[number] for place in places for number in batches[int(place)]]
        random.Random(0).shuffle(rows)
        texts, labels = [row[0] for row in rows], [int(row[1]) for row in rows]
    return texts[: job.count], labels[: job.count]


def token_counts(texts: list[str]) -> list[int]:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_pretrained("google-bert/bert-base-uncased")
    return [len(encoding) for encoding in tokenizer.encode_batch(texts)]


def sorted_batches(lengths: list[int], size: int = BATCH) -> list[list[int]]:
    order = np.argsort(lengths, kind="stable").tolist()
    return [order[start : start + size] for start in range(0, len(order), size)]


def serve(works: dict[str, Callable[..., Any]]) -> None:
    """Sets a job up, and then does it once for each line of input, so that libraries take turns.

    A work takes the checkpoint's folder, the texts and the labels. It returns a function that does
    all of the job, tokenizing included, and a function that gives outputs to compare.
    """
    name, data, folder = sys.argv[1:]
    job = JOBS[name]
    results, sys.stdout = sys.stdout, sys.stderr

    def report(**figures: Any) -> None:
        # Not `getrusage`, whose peak starts from the parent's size.
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
        print(json.dumps({**figures, "peak": peak}), file=results, flush=True)

    run, outputs = works[job.work](Path(folder), *read_texts(job, Path(data)))
    report()
    for line in sys.stdin:
        if line.strip() == "outputs":
            report(outputs=np.asarray(outputs()).tolist())
        else:
            start = time.perf_counter()
            run()
            report(seconds=time.perf_counter() - start)
