"""Trains on the backend that KERAS_BACKEND names: `python -m tests.training.other_backend`.

Its arguments are a folder for the results, a number of devices, and the names of scenarios.
"""

import pickle
import sys
from pathlib import Path

import keras

from tests.helpers import examples, tiny_model
from tests.training.scenarios import ONE_DEVICE, SCENARIOS, two_texts_a_row

if __name__ == "__main__":
    folder, count, names = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    devices = keras.distribution.DataParallel() if count > 1 else ONE_DEVICE
    with two_texts_a_row():
        results = {name: SCENARIOS[name](devices) for name in names}

    x, y = examples("classification", 4)
    with devices.scope():
        model = tiny_model(num_layers=1)
        model.fit(x, y, checkpoint_dir=folder / "checkpoints", verbose=0)
        results["scores"] = [result.score for result in model.classify(x)]
    if count > 1:
        assert {len(weight.value.devices()) for weight in model.weights} == {count}
    model.save(folder / "model.keras")
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
