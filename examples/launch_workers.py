"""Runs a script as several workers on this machine, over loopback, to try multi-worker training.

    python examples/launch_workers.py [--workers N] SCRIPT [ARGUMENT ...]

Only the first worker's standard output is shown. If a worker fails, the rest are stopped.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("script")
parser.add_argument("rest", nargs=argparse.REMAINDER)
arguments = parser.parse_args()

with contextlib.ExitStack() as stack:  # Held open together, so that the free ports differ.
    servers = [
        stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for _ in range(arguments.workers)
    ]
    cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]}

workers = [
    subprocess.Popen(
        [sys.executable, arguments.script, *arguments.rest],
        env={
            "TF_CPP_MIN_LOG_LEVEL": "3",
            **os.environ,
            "TF_CONFIG": json.dumps(
                {"cluster": cluster, "task": {"type": "worker", "index": index}}
            ),
            "CUDA_VISIBLE_DEVICES": "",  # The workers would fight over this machine's GPUs.
        },
        stdout=subprocess.DEVNULL if index else None,
    )
    for index in range(arguments.workers)
]
try:
    while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
        time.sleep(0.2)
finally:
    for worker in workers:
        worker.kill()
sys.exit(1 if any(codes) else 0)
