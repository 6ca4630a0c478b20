"""The work that every library is given, and how a library's process reports on it."""

import csv
import json
import random
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

THREADS = 2
BATCH = 32
RATE = 3e-5
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ALBERT = "albert/albert-base-v2"
TINY = "google/bert_uncased_L-2_H-128_A-2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"
NEW_TOKENS = 48


class Job(NamedTuple):
    #: The function of that name in each library's module does the work.
    work: str
    checkpoint: str
    texts: str
    count: int
    #: Modules. After a colon comes a setting for that one, in place of the job's `precision`.
    peers: tuple[str, ...]
    unit: str = "texts"
    precision: str = "float32"
    one_a_call: bool = False


_FLOAT = ("onnx_runtime", "open_vino")
_BACKENDS = ("ours:xla", "ours:jax", "ours:torch")
_STREAMS = tuple(f"{peer}:int8-streams" for peer in _FLOAT)  # One for each core, as ours has.
_AUTOCAST = ("pytorch:float32", "pytorch:bfloat16")
JOBS = {
    "predict-distilbert": Job("predict", DISTILBERT, "dev", 872, ("pytorch", *_FLOAT)),
    "predict-minilm": Job("predict", MINILM, "dev", 872, ("pytorch", *_FLOAT)),
    "predict-albert": Job("predict", ALBERT, "dev", 872, ("pytorch", "onnx_runtime")),
    "predict-long": Job("predict", DISTILBERT, "paragraphs", 120, ("pytorch", "onnx_runtime")),
    "fit-distilbert": Job("fit", DISTILBERT, "train", 192, ("pytorch",)),
    "fit-tiny": Job("fit", TINY, "train", 6920, ("pytorch",)),
    "fit-minilm": Job("fit", MINILM, "train", 640, _AUTOCAST, precision="auto"),
    "backends-fit-tiny": Job("fit", TINY, "train", 1600, _BACKENDS),
    "backends-predict": Job("predict", MINILM, "dev", 872, _BACKENDS),
    "pretrain-tiny": Job("pretrain", TINY, "wikitext", 128, ("pytorch",), "rows"),
    "predict-kerashub": Job("predict", DISTILBERT, "dev", 320, ("kerashub",)),
    "fit-kerashub": Job("fit", DISTILBERT, "train", 128, ("kerashub",)),
    "start": Job("predict", DISTILBERT, "dev", 1, ("kerashub", "pytorch")),
    "generate": Job("generate", GPT2, "prompts", 1, ("pytorch",), "tokens"),
    "generate-batch": Job("generate", GPT2, "prompts", 8, ("pytorch",), "tokens"),
}
for _name, _checkpoint in {"distilbert": DISTILBERT, "minilm": MINILM}.items():
    _bulk = Job("predict", _checkpoint, "dev", 872, _FLOAT)
    _one = _bulk._replace(count=300, one_a_call=True)
    JOBS |= {
        f"one-{_name}": _one._replace(peers=(*_FLOAT, "ours:saved_model", "ours:tflite")),
        f"auto-{_name}": _bulk._replace(peers=("open_vino",), precision="auto"),
        f"bfloat16-{_name}": _bulk._replace(peers=("open_vino",), precision="bfloat16"),
        f"int8-{_name}": _bulk._replace(precision="int8", peers=_FLOAT + _STREAMS),
        f"int8-one-{_name}": _one._replace(precision="int8"),
    }


def instructions() -> list[str]:
    """The processor's instructions that matter to matrix products."""
    wanted = (
        r"\b(?:avx2|avx512f|avx(?:512)?_vnni|avx512_bf16|amx_(?:bf16|int8)|asimddp|i8mm|bf16)\b"
    )
    return sorted(set(re.findall(wanted, Path("/proc/cpuinfo").read_text())))


def has_bfloat16() -> bool:
    return any(name.endswith("bf16") for name in instructions())


def is_embedder(folder: Path) -> bool:
    """MiniLM's outputs are the unit mean of its tokens, as sentence-transformers gives them."""
    return "MiniLM" in folder.name


def unit_mean(states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    sums = (mask[:, None].astype(states.dtype) @ states)[:, 0]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def in_sorted_batches(folder: Path, *forwards: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """Gives a runtime that takes ids and a mask the best batches that its user could make.

    With several `forwards`, each works in a thread of its own.
    """
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(512)
    tokenizer.no_padding()
    pools, pool = is_embedder(folder), ThreadPoolExecutor(len(forwards))

    def predict(texts: list[str]) -> np.ndarray:
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        results, batches = {}, iter(sorted_batches(list(map(len, ids)), batch_size(texts)))
        each = pool.map if len(forwards) > 1 else map
        list(each(lambda forward: work_through(batches, forward, ids, results), forwards))
        return np.array([results[row] for row in range(len(texts))])

    def work_through(batches: Any, forward: Any, ids: list[Any], results: dict[int, Any]) -> None:
        for rows in batches:
            batch = np.zeros((len(rows), len(ids[rows[-1]])), "int64")
            for line, row in zip(batch, rows, strict=True):
                line[: len(ids[row])] = ids[row]
            outputs = forward({"input_ids": batch, "attention_mask": (batch > 0).astype("int64")})
            results.update(
                zip(rows, unit_mean(outputs, batch > 0) if pools else outputs, strict=True)
            )

    return predict


def batch_size(texts: list[str]) -> int:
    """Long texts differ more in length, and run fastest in smaller batches."""
    return BATCH if len(texts[0]) < 300 else 8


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

    A work takes the checkpoint's folder and the precision. It returns a function from texts to
    outputs. One that trains returns two: one that fits texts and labels, and one from texts to
    outputs that can be compared. Tokenizing is part of every job.
    """
    name, data, folder, precision = sys.argv[1:]
    job = JOBS[name]
    results, sys.stdout = sys.stdout, sys.stderr

    def report(**figures: Any) -> None:
        # Not `getrusage`, whose peak starts from the parent's size.
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
        print(json.dumps({**figures, "peak": peak}), file=results, flush=True)

    texts, labels = read_texts(job, Path(data))
    work, found = works[job.work](Path(folder), precision), []
    report()
    for line in sys.stdin:
        if line.strip() == "outputs":
            outputs = work[1](texts) if isinstance(work, tuple) else np.concatenate(found)
            report(outputs=np.asarray(outputs).tolist())
            continue
        found, times = [], [time.perf_counter()]
        for part in [[text] for text in texts] if job.one_a_call else [texts]:
            found.append(work[0](part, labels) if isinstance(work, tuple) else work(part))
            times.append(time.perf_counter())
        report(seconds=times[-1] - times[0], calls=np.diff(times).tolist())
