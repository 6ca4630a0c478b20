"""`bert-blocks check`."""

import json
import os

import numpy as np
import pytest

from bert_blocks.cli.commands import main
from keras_bert_blocks.hardware import check
from keras_bert_blocks.hardware.trials import Outcome, Trials
from tests.helpers import run_python

WITHOUT_TENSORFLOW = """
import runpy, sys
sys.modules["tensorflow"] = None
runpy.run_module("bert_blocks", run_name="__main__")
"""


def test_faults_are_named_with_their_remedies(monkeypatch, capsys):
    def train(self, setup):
        if setup.jit_compile is True:
            raise RuntimeError("libdevice not found at ./libdevice.10.bc")
        return Outcome(np.ones(4), np.full(4, 2.0 if setup.dtype == "float32" else np.nan))

    monkeypatch.setattr(Trials, "train", train)
    monkeypatch.setattr(Trials, "resume", lambda self, setup: np.full(4, 1.5))
    monkeypatch.setattr(Trials, "time_a_step", lambda self, setup: (0.25, 1024))
    monkeypatch.setattr(check, "attached_accelerator", lambda: "GPU")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["check", "--json"]) == 1
    printed = capsys.readouterr()
    remedies = {row["check"]: row["remedy"] for row in json.loads(printed.out)["checks"]}
    assert "Unset CUDA_VISIBLE_DEVICES=" in remedies["devices"]
    assert "tensorflow[and-cuda]" in remedies["devices"]
    assert remedies["float32, one device"] is None
    assert 'dtype="float32"' in remedies["bfloat16, one device"]
    assert "xla_gpu_cuda_data_dir" in remedies["float32 with XLA, one device"]
    assert "checkpoint_dir" in remedies["save and resume, one device"]
    assert "250 ms" in printed.err
    assert "4 of 6 checks failed" in printed.err


@pytest.mark.slow
def test_two_jax_devices_pass_without_tensorflow_or_a_network(tmp_path):
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count=2"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    result = run_python("-c", WITHOUT_TENSORFLOW, "check", "--json", XLA_FLAGS=flags, **offline)
    found = json.loads(result.stdout)
    assert "jax" in found["versions"]
    assert [row["check"] for row in found["checks"] if row["passed"]] == [
        "devices",
        *(
            f"{dtype}, {n}"
            for n in ("one device", "2 devices")
            for dtype in ("float32", "bfloat16")
        ),
        "save and resume, 2 devices",
        "speed, 2 devices",
    ]
