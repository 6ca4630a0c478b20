"""Times MiniLM here and in another checkout: `python benchmarks/against_checkout.py DATA OTHER`.

Each checkout has its own process, and they take turns, so that both meet the same machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

JOBS = ("bulk", "one_text", "fit")
PASSES = 3


def serve(data: Path) -> None:
    """Runs each job that is named on standard input, and prints its seconds."""
    from keras_bert_blocks import build_bert, read_examples

    warnings.simplefilter("ignore")
    train, dev = (read_examples(data / "banking77" / name) for name in ("train_10.csv", "dev.csv"))
    # Training gets a model of its own, so that the other one's weights never change.
    reader, learner = (
        build_bert("minilm", task="classification", labels=train.labels) for _ in range(2)
    )
    jobs = {
        "bulk": lambda: reader.predict(dev.inputs, verbose=0),
        "one_text": lambda: [reader.predict([text], verbose=0) for text in dev.inputs[:150]],
        "fit": lambda: learner.fit(train, epochs=1, verbose=0),
    }
    for name in sys.stdin:
        start = time.perf_counter()
        jobs[name.strip()]()
        print(time.perf_counter() - start, flush=True)


def compare(data: Path, other: Path) -> None:
    def start(checkout: Path) -> subprocess.Popen:
        command = [sys.executable, __file__, str(data), "--serve"]
        environment = {**os.environ, "PYTHONPATH": str(checkout)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, env=environment, text=True, **pipes)

    def seconds(process: subprocess.Popen, job: str) -> float:
        print(job, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with start(Path(__file__).parents[1]) as ours, start(other) as theirs:
        for job in JOBS:
            turns = [(seconds(ours, job), seconds(theirs, job)) for _ in range(1 + PASSES)][1:]
            here, there = map(statistics.median, zip(*turns, strict=True))
            print(f"{job}: {here:.2f} s here, {there:.2f} s there, {here / there:.2f} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("other", type=Path, nargs="?")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    serve(arguments.data) if arguments.serve else compare(arguments.data, arguments.other)
