"""Which devices the backend has found, and which it should have found."""

import contextlib
import importlib
import platform
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras

from bert_blocks.version import __version__
from keras_bert_blocks.training.strategy import get_strategy

Scope = Callable[[], contextlib.AbstractContextManager[object]]

#: NVIDIA's driver makes these, on Linux, in containers and under WSL.
_NVIDIA_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE, _TPUS = "0x1ae0", ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


class Devices(NamedTuple):
    """What the backend trains on."""

    #: `"CPU"`, `"GPU"` or `"TPU"`.
    kind: str
    name: str
    how_many: int
    #: Where a model has to be built to train on all of them, or `None` if it cannot.
    on_all: Scope | None


def find_devices(tpu: str | None = None) -> Devices:
    """On TensorFlow, call it before any other work. `tpu` is as for `get_strategy`."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        return _tensorflow_devices(tpu)
    if tpu is not None:
        raise ValueError(f"--tpu is for TensorFlow. The backend {backend!r} finds its own devices.")
    return _jax_devices() if backend == "jax" else _torch_devices()


def _tensorflow_devices(tpu: str | None) -> Devices:
    import tensorflow as tf

    strategy = get_strategy(tpu)
    count = strategy.num_replicas_in_sync
    on_all = strategy.scope if tpu or count > 1 else None
    if tpu:
        return Devices("TPU", "TPU", count, on_all)
    if not (gpus := tf.config.get_visible_devices("GPU")):
        return Devices("CPU", "CPU", count, on_all)
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU")
    return Devices("GPU", name, count, on_all)


def _jax_devices() -> Devices:
    import jax

    first, count = jax.devices()[0], jax.device_count()
    kind = first.platform.upper()
    name = "CPU" if kind == "CPU" else first.device_kind
    return Devices(
        kind, name, count, keras.distribution.DataParallel().scope if count > 1 else None
    )


def _torch_devices() -> Devices:
    import torch

    if torch.cuda.is_available():
        return Devices("GPU", torch.cuda.get_device_name(), torch.cuda.device_count(), None)
    if torch.backends.mps.is_available():
        return Devices("GPU", "Apple GPU", 1, None)
    return Devices("CPU", "CPU", 1, None)


def attached_accelerator() -> str | None:
    """`"GPU"` or `"TPU"` if the operating system shows one. It asks no server."""
    if any(Path(name).exists() for name in _NVIDIA_FILES):
        return "GPU"
    for device in _PCI_DEVICES.glob("*"):
        vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
        if vendor == _GOOGLE and model in _TPUS:
            return "TPU"
    return None


def versions() -> dict[str, str]:
    backend = keras.backend.backend()
    return {
        "keras-bert-blocks": __version__,
        "python": platform.python_version(),
        "keras": keras.__version__,
        backend: importlib.import_module(backend).__version__,
    }
