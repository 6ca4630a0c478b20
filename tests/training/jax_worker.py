"""What each JAX process runs: `python -m tests.training.jax_worker JOB FOLDER INDEX PORT`."""

import os
import pickle
import signal
import sys
from pathlib import Path

import jax

job, folder, index, port = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address,
    num_processes=2,
    process_id=index,
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
    heartbeat_timeout_seconds=20,
)

import keras  # noqa: E402

from tests.helpers import examples, tiny_model  # noqa: E402
from tests.training.scenarios import ON_JAX_PROCESSES, ONE_DEVICE, SCENARIOS, redrawn  # noqa: E402

X, Y = examples("classification", 14)


def refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)


def resumable():
    """The process named by KILLED dies in the middle of the second epoch."""

    def die(batch, logs):
        if model.optimizer.iterations.numpy() == 7 and os.environ.get("KILLED") == str(index):
            os.kill(os.getpid(), signal.SIGKILL)

    model = tiny_model(num_layers=1, dropout=0, seed=index)  # The chief's seed must win.
    redrawn(model)
    keras.utils.set_random_seed(index)
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=die)]
    model.fit(X, Y, 3, 3, 0, callbacks, checkpoint_dir=folder / "checkpoints", checkpoint_every=1)
    return model


def everything():
    model = resumable()
    model.save(folder / "model.keras")
    loaded = keras.saving.load_model(folder / "model.keras")
    return {
        "resumed": model.get_weights(),
        "scores": [[result.score for result in each.classify(X)] for each in (model, loaded)],
        "refusals": [
            refusal(lambda: model.evaluate(X[index:], Y[index:])),
            refusal(lambda: model.fit(X, Y, batch_size=4 + index)),
            refusal(lambda: model.fit(X, Y, epochs=1 + index)),
            refusal(lambda: tiny_model(num_layers=1 + index)),
        ],
        **{name: SCENARIOS[name](ONE_DEVICE) for name in ON_JAX_PROCESSES},
    }


if __name__ == "__main__":
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    (folder / f"result-{index}.pickle").write_bytes(pickle.dumps(globals()[job]()))
