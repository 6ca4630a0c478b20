"""Times TFLite files on one sequence, taking the best of many runs.

python benchmarks/tflite_latency.py saved_models/benchmarks/*.tflite
"""

import argparse
import timeit
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def best_milliseconds(path, tokens, threads, runs):
    run = Interpreter(model_path=str(path), num_threads=threads).get_signature_runner()
    fixed = run.get_input_details()["token_ids"]["shape_signature"][1]
    ones = np.ones((1, fixed if fixed > 0 else tokens), "int32")
    inputs = {
        "token_ids": ones.cumsum(axis=1, dtype="int32"),
        "padding_mask": ones,
        "segment_ids": 0 * ones,
    }
    return 1000 * min(timeit.repeat(lambda: run(**inputs), number=1, repeat=runs))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--tokens", type=int, default=24, help="the default is SST-2's mean")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--runs", type=int, default=50)
    arguments = parser.parse_args()
    for path in arguments.paths:
        best = best_milliseconds(path, arguments.tokens, arguments.threads, arguments.runs)
        print(f"{path.name:<36}{path.stat().st_size / 1e6:8.2f} MB{best:9.2f} ms", flush=True)


if __name__ == "__main__":
    main()
