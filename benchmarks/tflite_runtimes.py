"""Runs exported files on the runtimes that phones have, for the tests and by hand.

    .ci/install-runtimes FOLDER
    BERT_BLOCKS_RUNTIMES=FOLDER python -m benchmarks.tflite_runtimes model.tflite texts.txt

For each runtime, this prints how far the file's outputs are from those in the installed LiteRT.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

VARIABLE = "BERT_BLOCKS_RUNTIMES"
#: TensorFlow Lite 2.12 and 2.17, the first LiteRT, and the current LiteRT on an emulated ARM core.
OTHER_RUNTIMES = ("2.12", "2.17", "1.0.1", "arm")
#: Chromium's Vulkan driver computes on the CPU, so LiteRT's real accelerator runs without a GPU.
SOFTWARE_GPU = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
_APP = Path(__file__).with_name("tflite_app.py")


def what_is_missing(runtime, processor="cpu"):
    """Why the runtime cannot be used on this machine, or `None` if it can."""
    if runtime in OTHER_RUNTIMES and not os.environ.get(VARIABLE):
        return f"set {VARIABLE} to a folder that .ci/install-runtimes has filled"
    if processor.startswith("gpu") and not SOFTWARE_GPU.exists():
        return f"install Debian's chromium, for its {SOFTWARE_GPU.name}"
    return None


def run_on(runtime, jobs, processor="cpu"):
    """Runs each job, which is a path and a list of calls. A call is a list of inputs, in order.

    `runtime` is `"current"` or one of `OTHER_RUNTIMES`, and `processor` is one of those in
    `tflite_app.py`. Returns for each job a list of its outputs, in order, stacked over the calls.
    """
    python = sys.executable
    if runtime != "current":
        python = Path(os.environ[VARIABLE], runtime, "bin", "python")
    with tempfile.TemporaryDirectory() as folder:
        copies = []
        for number, (path, calls) in enumerate(jobs):
            copies.append(shutil.copy(path, Path(folder, f"{number}-{Path(path).name}")))
            np.savez(f"{copies[-1]}.in.npz", *map(np.stack, zip(*calls, strict=True)))
        process = subprocess.run(
            [python, _APP, processor, *copies],
            env={**os.environ, "VK_ICD_FILENAMES": str(SOFTWARE_GPU)},
            capture_output=True,
            text=True,
            timeout=1200,
        )
        if process.returncode:
            raise RuntimeError(f"{runtime} failed on the {processor}:\n{process.stderr[-3000:]}")
        return [list(np.load(f"{copy}.out.npz").values()) for copy in copies]


def as_buffer(text, size):
    """What an app gives a file that takes text."""
    return np.frombuffer(text.encode()[:size].ljust(size, b"\0"), "uint8")
