"""Settings and shared fixtures. Keras is imported late, and only where tests are run."""

import gc
import json
import os
import types
from pathlib import Path

import filelock
import hypothesis
import pytest

from bert_blocks.quiet import quiet

TESTS = Path(__file__).parent

# Tiny models spend their time compiling, not running. XLA's older emitters take a quarter as long.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
)
if "PYTEST_XDIST_WORKER" in os.environ:  # PyTorch's idle threads would spin on the other's core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
hypothesis.settings.load_profile("seeded")

#: These trace hundreds of tiny models, and Grappler would take a third of their time. It still
#: runs in the other tests, such as those of docs and exports, and in every started process.
WITHOUT_GRAPPLER = ("layers", "models", "shrinking", "training")


def pytest_sessionstart(session):
    # xdist's controller runs no test, and its workers wait for it to start.
    if session.config.pluginmanager.has_plugin("dsession"):
        return
    with quiet():  # pytest would print TensorFlow's notices last, after the summary.
        from tests import tensorflow_setup

        tensorflow_setup.set_up_for_tests()


def pytest_collection_finish():
    gc.freeze()  # Or each collection would walk through all of TensorFlow's modules.
    gc.set_threshold(10_000)  # Tracing makes millions of objects that live as long as their model.


def pytest_runtest_setup(item):
    from tests import tensorflow_setup

    tensorflow_setup.use_grappler(item.path.parent.name not in WITHOUT_GRAPPLER)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item):
    # The largest real models are loaded at the top level, and only a collection frees them.
    if item.get_closest_marker("slow") and item.path.parent == TESTS:
        gc.collect()


@pytest.fixture(scope="session")
def data_dir():
    if not (folder := os.environ.get("BERT_BLOCKS_DATA")):
        pytest.skip("set BERT_BLOCKS_DATA to the folder of public data sets (docs/development.md)")
    return Path(folder)


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A temporary folder that is the same for all of this run's workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def quickstart(shared_folder):
    """One run of examples/quickstart.py, shared by all workers.

    Several runs of pytest share it too if BERT_BLOCKS_QUICKSTART names a folder for it.
    """
    from tests.helpers import ROOT, run_python

    folder = Path(os.environ.get("BERT_BLOCKS_QUICKSTART", shared_folder / "quickstart"))
    folder.mkdir(parents=True, exist_ok=True)
    printed = folder / "printed.json"
    with filelock.FileLock(folder / "lock"):
        if not printed.exists():
            # With oneDNN, which many processors turn on by themselves, TensorFlow says the most.
            script = ROOT / "examples" / "quickstart.py"
            result = run_python(script, cwd=folder, timeout=1200, TF_ENABLE_ONEDNN_OPTS="1")
            printed.write_text(json.dumps({"stdout": result.stdout, "stderr": result.stderr}))
    path = folder / "saved_models" / "quickstart.tflite"
    return types.SimpleNamespace(folder=folder, path=path, **json.loads(printed.read_text()))
