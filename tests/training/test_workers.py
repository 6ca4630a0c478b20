"""Real worker processes on loopback."""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys

import pytest
import tensorflow as tf

from tests.helpers import ROOT, assert_close
from tests.training import worker
from tests.training.scenarios import ON_WORKERS, assert_same_run

pytestmark = pytest.mark.slow
#: The time within which docs/distributed.md says that the others notice a dead worker.
SECONDS_TO_NOTICE = 90


@contextlib.contextmanager
def cluster(job, folder, count, **environment):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
    processes = []
    try:
        for index in range(count):
            config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
            with (folder / f"log-{index}.txt").open("w") as log:
                processes.append(
                    subprocess.Popen(
                        [sys.executable, "-m", worker.__name__, job, folder, str(index)],
                        cwd=ROOT,
                        env={
                            **os.environ,
                            **environment,
                            "TF_CONFIG": json.dumps(config) * (count > 1),
                        },
                        stdout=log,
                        stderr=log,
                    )
                )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run(job, folder, count=2):
    with cluster(job, folder, count) as processes, contextlib.suppress(subprocess.TimeoutExpired):
        for process in processes:
            process.wait(900)
    # One worker's error stops the others, so only all the logs together show the cause.
    logs = "\n".join(log.read_text()[-3000:] for log in folder.glob("log-*.txt"))
    assert not any(process.returncode for process in processes), logs
    return [
        pickle.loads((folder / f"result-{index}.pickle").read_bytes()) for index in range(count)
    ]


def test_two_workers_match_one_device(tmp_path, on_one_device):
    results = run("scenarios", tmp_path)
    for name in ON_WORKERS:
        for result in results:
            assert_same_run(result[name], on_one_device(name), "16" in name)


def test_workers_share_paths_and_data(tmp_path):
    for result in run("shared_paths", tmp_path):
        assert result["epochs"] == 3
        assert result["scores"] == pytest.approx(result["scores"][:1] * 4, abs=1e-5)
        assert result["seen"] == [2**14 - 1] * 2
        assert "different examples" in result["error"]
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 4
    assert len(list((tmp_path / "board" / "train").iterdir())) == 1
    assert (tmp_path / "best.keras").exists()
    assert sorted(path.parent.name for path in tmp_path.glob("*/m.weights.h5")) == ["1", "2", "3"]
    assert not (tmp_path / "backup").exists()


def test_workers_resume_together_from_a_damaged_backup(tmp_path):
    first, second = run("damaged_backup", tmp_path)
    assert first["epochs"] == second["epochs"] == [1, 2, 3]
    assert_close(first["weights"], second["weights"])
    for result in (first, second):
        assert "backups end at different epochs, [4, 0]" in result["error"]


def test_workers_split_a_corpus_and_resume_in_it(tmp_path):
    first, second = run("corpus", tmp_path)
    for weights in (*first["weights"], second["weights"][1]):
        assert_close(weights, second["weights"][0])
    (own, counted), (others, _) = first["tokens"], second["tokens"]
    assert min(own, others) > 0
    assert counted == own + others


@pytest.mark.parametrize(("count", "killed"), [(1, 0), (2, 1)])
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, count, killed):
    with cluster("resumable", tmp_path, count, KILLED=str(killed)) as processes:
        assert processes[killed].wait(300) == -signal.SIGKILL
        if count == 2:
            assert processes[1 - killed].wait(SECONDS_TO_NOTICE) > 0
            assert "Another worker has stopped" in (tmp_path / f"log-{1 - killed}.txt").read_text()
    # A surviving chief saves the seventh step too, if the dying worker's gradients reached it.
    newest = max((tmp_path / "checkpoints").glob("step*")).stem
    assert newest in (f"step-{6:010}", f"step-{6 + killed:010}")
    unbroken = worker.resumable(tf.distribute.get_strategy(), tmp_path / "unbroken", 0)
    for weights in run("resumable", tmp_path, count):
        assert_close(weights, unbroken)
