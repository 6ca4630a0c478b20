"""Two real JAX processes on loopback."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys

import keras
import pytest

from tests.helpers import ROOT, assert_close, examples, tiny_model
from tests.training.scenarios import ON_JAX_PROCESSES, assert_same_run, redrawn

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def two_processes(job, folder, **environment):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(2):
            log = stack.enter_context((folder / f"log-{index}.txt").open("w"))
            arguments = "-m", "tests.training.jax_worker", job, folder, index, port
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env={**os.environ, **environment, "KERAS_BACKEND": "jax"},
                stdout=log,
                stderr=log,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def logs(folder):
    return "\n".join(log.read_text()[-4000:] for log in sorted(folder.glob("log-*.txt")))


def test_they_resume_after_a_kill_and_train_as_one_device_does(tmp_path, on_one_device):
    with two_processes("resumable", tmp_path, KILLED="1") as (chief, other):
        assert other.wait(300) == -signal.SIGKILL, logs(tmp_path)
        assert chief.wait(120) != 0
    assert "Another worker has stopped" in (tmp_path / "log-0.txt").read_text(), logs(tmp_path)
    newest = max((tmp_path / "checkpoints").glob("step*"))
    assert newest.stem in (f"step-{6:010}", f"step-{7:010}")

    with two_processes("everything", tmp_path) as processes:
        assert [process.wait(900) for process in processes] == [0, 0], logs(tmp_path)
    x, y = examples("classification", 14)
    unbroken = redrawn(tiny_model(num_layers=1, dropout=0))
    keras.utils.set_random_seed(0)
    unbroken.fit(x, y, 3, 3, verbose=0)
    scores = [
        result.score for result in keras.saving.load_model(tmp_path / "model.keras").classify(x)
    ]
    for index in range(2):
        result = pickle.loads((tmp_path / f"result-{index}.pickle").read_bytes())
        assert_close(result["resumed"], unbroken.get_weights(), 1e-4)
        assert result["scores"] == [pytest.approx(scores, abs=1e-4)] * 2
        causes = ["different examples", "on batch_size", "on epochs", "on num_layers"]
        for cause, refusal in zip(causes, result["refusals"], strict=True):
            assert cause in refusal
        for name in ON_JAX_PROCESSES:
            assert_same_run(result[name], on_one_device(name), atol=1e-4)
