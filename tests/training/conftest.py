import pickle

import filelock
import pytest


@pytest.fixture(scope="session")
def on_one_device(shared_folder):
    """Gives a scenario's reference run, which only the first worker to need it computes."""
    from tests.training.scenarios import ONE_DEVICE, SCENARIOS

    def reference(scenario):
        path = shared_folder / f"{scenario}.pickle"
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists():
                path.write_bytes(pickle.dumps(SCENARIOS[scenario](ONE_DEVICE)))
        return pickle.loads(path.read_bytes())

    return reference
