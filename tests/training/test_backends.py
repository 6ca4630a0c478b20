"""JAX, on one device and on two, and PyTorch train as TensorFlow does."""

import os
import pickle

import keras
import pytest

from keras_bert_blocks import export_tflite, load_tflite
from tests.helpers import ALL_TASKS, assert_close, examples, run_python, tiny_model
from tests.training.scenarios import assert_same_run

pytestmark = pytest.mark.slow
NAMES = [
    *ALL_TASKS,
    *("contrastive", "dataset", "own model", "corpus", "distilled classifier"),
    *("distilled language model", "together", "together in float16", "together in bfloat16"),
    *("replaced tokens", "adapters"),
]
#: One JAX device runs the same program as two, but for how it fills out and places a batch.
ON_ONE_JAX_DEVICE = ["classification", "dataset", "own model", "together"]


@pytest.fixture(scope="module", params=["torch 1", "jax 1", "jax 2"])
def trained(request, tmp_path_factory):
    folder, (backend, count) = tmp_path_factory.mktemp("backend"), request.param.split()
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={count}"
    names = ON_ONE_JAX_DEVICE if request.param == "jax 1" else NAMES
    arguments = "-m", "tests.training.other_backend", folder, count, *names
    run_python(*arguments, KERAS_BACKEND=backend, XLA_FLAGS=flags, timeout=1200)
    return folder, names, pickle.loads((folder / "results.pickle").read_bytes())


# One test for each process, so that parallel test workers do not each start their own.
def test_another_backend_trains_alike_and_tensorflow_takes_over(trained, on_one_device):
    folder, names, results = trained
    for name in names:
        print(name)
        assert_same_run(results[name], on_one_device(name), "16" in name, atol=1e-4)

    x, y = examples("classification", 4)
    model = keras.saving.load_model(folder / "model.keras")
    assert not model.jit_compile  # JAX's own default does not come along.
    export_tflite(model, folder / "model.tflite")
    scores = [result.score for result in load_tflite(folder / "model.tflite").classify(x)]
    assert scores == pytest.approx(results["scores"], abs=1e-4)

    resumed = tiny_model(num_layers=1)
    with pytest.warns(UserWarning, match="starting weights"):
        resumed.fit(x, y, checkpoint_dir=folder / "checkpoints", verbose=0)
    assert_close(resumed.get_weights(), model.get_weights(), 0)
