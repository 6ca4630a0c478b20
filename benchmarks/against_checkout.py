"""Times MiniLM on Banking77, here and in another checkout.

    python benchmarks/against_checkout.py DATA OTHER [JOB ...] [--steps N]

Each checkout has its own process, and they take turns, so that both meet the same machine. A first
pass, which traces and compiles, is not counted. KERAS_BACKEND chooses the backend for both.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

JOBS = ("bulk", "one_text", "fit", "fit_xla")
PASSES = 3


def serve(arguments: argparse.Namespace) -> None:
    """Runs each job that is named on standard input, and prints its seconds."""
    import keras

    from keras_bert_blocks import build_bert, read_examples

    warnings.simplefilter("ignore")
    train, dev = (read_examples(arguments.data / f"banking77/{x}.csv") for x in ("train", "dev"))
    models = {}

    def run(job: str) -> None:
        if job not in models:
            models[job] = build_bert("minilm", task="classification", labels=train.labels)
            if job == "fit_xla":
                models[job].compile(jit_compile=True)
        if job == "bulk":
            models[job].predict(dev.inputs, verbose=0)
        elif job == "one_text":
            for text in dev.inputs[:150]:
                models[job].predict([text], verbose=0)
        else:
            keras.utils.set_random_seed(0)  # The same batches, and so no new shapes.
            models[job].fit(train, steps_per_epoch=arguments.steps, verbose=0)

    for job in sys.stdin:
        start = time.perf_counter()
        run(job.strip())
        print(time.perf_counter() - start, flush=True)


def compare(arguments: argparse.Namespace) -> None:
    def start(checkout: Path) -> subprocess.Popen:
        command = [sys.executable, __file__, *sys.argv[1:], "--serve"]
        environment = {**os.environ, "PYTHONPATH": str(checkout)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, env=environment, text=True, **pipes)

    def seconds(job: str, *processes: subprocess.Popen) -> list[float]:
        for process in processes:
            print(job, file=process.stdin, flush=True)
        return [float(process.stdout.readline()) for process in processes]

    with start(Path(__file__).parents[1]) as ours, start(arguments.other) as theirs:
        for job in arguments.jobs:
            seconds(job, ours, theirs)
            turns = [seconds(job, ours) + seconds(job, theirs) for _ in range(PASSES)]
            here, there = map(statistics.median, zip(*turns, strict=True))
            print(
                f"{job}: {here:.2f} s here, {there:.2f} s there, {there / here:.2f} times as fast"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--steps", type=int, help="of a fit (default: a whole epoch, 270)")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    serve(arguments) if arguments.serve else compare(arguments)
