"""Runs exported files on the runtimes that phones have, for the tests and by hand.

    .ci/install-runtimes FOLDER
    BERT_BLOCKS_RUNTIMES=FOLDER python -m benchmarks.tflite_runtimes model.tflite texts.txt

For each runtime, this prints how far each output is from the installed LiteRT's, on the CPU. The
file must take single texts, or have a `sequence_length`, in which case it runs on the GPU too.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from bert_blocks import load_tflite
from bert_blocks.runtime.interpreter import as_inputs

VARIABLE = "BERT_BLOCKS_RUNTIMES"
#: TensorFlow Lite 2.12 and 2.17, the first LiteRT, and the current LiteRT on an emulated ARM core.
OTHER_RUNTIMES = ("2.12", "2.17", "1.0.1", "arm")
_APP = Path(__file__).with_name("tflite_app.py")


def run_on(runtime, jobs, processor="cpu"):
    """Runs each job, which is a path and a list of calls. A call is a list of inputs, in order.

    `runtime` is `"current"` or one of `OTHER_RUNTIMES`, and `processor` is one of those in
    `tflite_app.py`. Returns for each job a list of its outputs, in order, stacked over the calls.
    """
    python, environment = sys.executable, dict(os.environ)
    if runtime != "current":
        python = Path(os.environ[VARIABLE], runtime, "bin", "python")
    if processor.startswith("gpu"):
        vulkan = Path(os.environ[VARIABLE], "vulkan")
        (driver,) = vulkan.glob("share/vulkan/icd.d/lvp_*.json")
        environment |= {"VK_ICD_FILENAMES": str(driver), "LD_LIBRARY_PATH": str(vulkan / "lib")}
        environment["MESA_SHADER_CACHE_DIR"] = str(vulkan / "cache")
    with tempfile.TemporaryDirectory() as folder:
        copies = []
        for number, (path, calls) in enumerate(jobs):
            copies.append(shutil.copy(path, Path(folder, f"{number}-{Path(path).name}")))
            np.savez(f"{copies[-1]}.in.npz", *map(np.stack, zip(*calls, strict=True)))
        process = subprocess.run(
            [python, _APP, processor, *copies],
            env=environment,
            capture_output=True,
            text=True,
            timeout=1200,
        )
        # If one of the accelerator's programs does not compile, it only logs that, and gives zeros.
        _, *invalid = process.stderr.split("Validation error")
        if process.returncode or invalid:
            reason = invalid[0][:1000] if invalid else process.stderr[-3000:]
            raise RuntimeError(f"{runtime} failed on the {processor}:\n{reason}")
        return [list(np.load(f"{copy}.out.npz").values()) for copy in copies]


def as_buffer(text, size):
    """What an app gives a file that takes text."""
    return np.frombuffer(text.encode()[:size].ljust(size, b"\0"), "uint8")


def main(path, texts):
    interpreter = Interpreter(model_path=str(path))
    inputs = {x["name"]: x["shape"][-1] for x in interpreter.get_input_details()}
    places = [(runtime, "cpu") for runtime in OTHER_RUNTIMES] + [("current", "cpu without XNNPACK")]
    if "text" in inputs:
        calls = [[as_buffer(text, inputs["text"])] for text in texts]
    else:
        encodings = load_tflite(path).tokenizer.encode(texts)
        calls = [list(as_inputs([each], inputs["token_ids"]).values()) for each in encodings]
        places += [("current", "gpu"), ("current", "gpu in float32")]
    (expected,) = run_on("current", [(path, calls)])
    for runtime, processor in places:
        print(f"{runtime}, {processor}")
        try:
            (found,) = run_on(runtime, [(path, calls)], processor)
        except RuntimeError as error:
            print(f"  refused: {str(error).strip().splitlines()[-1]}")
            continue
        for output, ours, theirs in zip(
            interpreter.get_output_details(), found, expected, strict=True
        ):
            gaps = np.abs(ours - theirs).reshape(len(calls), -1).max(axis=1)
            if ours.dtype == "float32":
                print(f"  {output['name']:<14}median {np.median(gaps):.1e}, most {gaps.max():.1e}")
            else:
                print(f"  {output['name']:<14}differs in {np.count_nonzero(gaps)} of {len(calls)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("texts", type=Path, help="one text a line")
    arguments = parser.parse_args()
    main(arguments.file, arguments.texts.read_text(encoding="utf-8").splitlines())
