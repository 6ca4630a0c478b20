"""What to do about each way in which a check of the hardware fails."""

import os

import keras

#: By the kind of device and the backend.
_TO_FIND_IT = {
    ("GPU", "tensorflow"): 'Install CUDA\'s libraries with `pip install "tensorflow[and-cuda]"`.',
    ("GPU", "jax"): 'Install JAX\'s build for it with `pip install "jax[cuda12]"`.',
    ("GPU", "torch"): "Replace PyTorch's CPU build with the one for your driver's CUDA.",
    ("TPU", "tensorflow"): "Pass `--tpu local`, with tensorflow-tpu installed, or use JAX.",
    ("TPU", "jax"): 'Install JAX\'s build for it with `pip install "jax[tpu]"`.',
    ("TPU", "torch"): "PyTorch does not train on a TPU here. Set KERAS_BACKEND=jax.",
}
_HIDING_VARIABLES = ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS")
#: By words in an error, the first that match.
_AFTER_AN_ERROR = {
    ("out of memory", "resource_exhausted", "resourceexhausted", "failed to allocate"): (
        "The device's memory is taken. End the other processes that `nvidia-smi` lists."
    ),
    ("already in use", "device or resource busy"): (
        "Another process holds the device. End it, or restart the notebook's kernel."
    ),
    ("libdevice", "ptxas"): (
        "XLA cannot find CUDA's compiler. Install the backend's own CUDA extra, or add "
        "--xla_gpu_cuda_data_dir=FOLDER to XLA_FLAGS."
    ),
    ("nccl",): (
        "The GPUs cannot reach each other. Run it again with NCCL_DEBUG=INFO for the cause. In a "
        "container, give it more shared memory."
    ),
    ("cudnn", "cublas", "cuda"): (
        "CUDA's libraries do not suit the backend or the driver. Unset LD_LIBRARY_PATH, so that "
        "those from pip are used, and update the driver."
    ),
    ("no space", "permission denied"): "Set TMPDIR to a folder with room, which you may write to.",
}
_REPORT = "Please report it, with this table."


def for_unseen(kind: str) -> str:
    """The machine has a device of this kind, and the backend does not list it."""
    hiding = [f"{name}={os.environ[name]}" for name in _HIDING_VARIABLES if name in os.environ]
    first = f"Unset {' and '.join(hiding)}, which may hide it. Otherwise: " if hiding else ""
    driver = " `nvidia-smi` must list it too." if kind == "GPU" else ""
    return first + _TO_FIND_IT[kind, keras.backend.backend()] + driver


def for_error(error: Exception) -> str:
    text = f"{type(error).__name__} {error}".lower()
    for words, remedy in _AFTER_AN_ERROR.items():
        if any(word in text for word in words):
            return remedy
    return f"Upgrade the backend, or try another with KERAS_BACKEND. {_REPORT}"


def for_wrong_numbers(dtype: str, uses_all: bool, uses_xla: bool) -> str:
    if dtype != "float32":
        return f'Train with `dtype="float32"`, if that passes. {_REPORT}'
    if uses_all:
        return f"Train on one device, if that passes. {_REPORT}"
    if uses_xla:
        return f"Leave `jit_compile` off. {_REPORT}"
    return f"Do not train on this device. Update its driver and the backend. {_REPORT}"


def for_inexact_resume() -> str:
    return f"Do not rely on `checkpoint_dir` on these devices. {_REPORT}"
