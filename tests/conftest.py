import os
from pathlib import Path

import hypothesis
import keras
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
hypothesis.settings.load_profile("seeded")

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    # For the mirrored strategies. It has to be set before TensorFlow first runs anything.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
    )


@pytest.fixture(scope="session")
def data_dir():
    if not (folder := os.environ.get("BERT_BLOCKS_DATA")):
        pytest.skip("set BERT_BLOCKS_DATA to the folder of public data sets (docs/development.md)")
    return Path(folder)
