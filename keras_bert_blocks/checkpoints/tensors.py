"""Opens a checkpoint's weight files without running anything from them."""

import dataclasses
import functools
import hashlib
import importlib.util
import math
import re
from collections.abc import Callable
from pathlib import Path

import ml_dtypes  # noqa: F401  Importing it teaches NumPy bfloat16.
import numpy as np
import safetensors

from bert_blocks.storage.damage import reading
from bert_blocks.storage.hub import Repository
from keras_bert_blocks.checkpoints.keras_h5 import open_datasets

WEIGHTS_FILE = "model.safetensors"
#: In order of preference.
WEIGHT_FILES = (WEIGHTS_FILE, "pytorch_model.bin", "tf_model.h5")


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file. Calling it reads it, so that only one need be in memory at a time."""

    path: Path
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __call__(self) -> np.ndarray:
        with reading(self.path, anything=True):
            return self.read()


Tensors = dict[str, StoredTensor]


def open_tensors(repository: Repository, prefix: str) -> Tensors:
    """Returns the tensors by name, without the family's prefix and with today's names for norms."""

    def has(name: str) -> bool:
        return repository.has(name) or repository.has(f"{name}.index.json")

    for name, open_file in zip(WEIGHT_FILES, (_safetensors, _pytorch, _keras_h5), strict=True):
        if not has(name):
            continue
        if open_file is _pytorch and importlib.util.find_spec("torch") is None:
            if has(WEIGHT_FILES[-1]):
                continue
            raise OSError(
                f"{repository.name} only has {name}, which needs PyTorch to be read safely. "
                "Run `pip install torch`, or use a copy with model.safetensors."
            )
        tensors: Tensors = {}
        for path in _shards(repository, name):
            tensors |= open_file(path)
        return {_modern(name.removeprefix(prefix)): tensor for name, tensor in tensors.items()}
    raise FileNotFoundError(
        f"{repository.name} has no model.safetensors or pytorch_model.bin, nor a tf_model.h5, "
        "whole or sharded. If you are offline, its weights have not been downloaded yet."
    )


def _modern(name: str) -> str:
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


def _shards(repository: Repository, name: str) -> list[Path]:
    names = [name]
    if not repository.has(name):
        with reading(f"{name}.index.json of {repository.name}"):
            shards = repository.read_json(f"{name}.index.json")["weight_map"].values()
            names = sorted(set(map(str, shards)))
    paths = {name: repository.find(name) for name in names}
    if missing := [name for name, path in paths.items() if path is None]:
        raise FileNotFoundError(f"{repository.name} lacks {', '.join(missing)}. Copy it again.")
    return [path for path in paths.values() if path is not None]


def _safetensors(path: Path) -> Tensors:
    try:
        # Mapping the file would hold a second copy of the weights in memory.
        file = safetensors.safe_open(path, "numpy", backend="pread")
    except safetensors.SafetensorError as error:
        raise OSError(
            f"{path} is truncated or is not a safetensors file ({error}). Download it again."
        ) from error
    return {
        name: StoredTensor(
            path, tuple(file.get_slice(name).get_shape()), functools.partial(file.get_tensor, name)
        )
        for name in file.keys()  # noqa: SIM118
    }


def _pytorch(path: Path) -> Tensors:
    import torch

    def to_numpy(tensor: torch.Tensor) -> np.ndarray:
        return tensor.detach().float().numpy()

    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {
            str(name): StoredTensor(path, tuple(tensor.shape), functools.partial(to_numpy, tensor))
            for name, tensor in state.items()
        }
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise OSError(
            f"{path} is truncated or holds more than tensors ({type(error).__name__}), so it was "
            "not loaded. Download it again, or use a copy with model.safetensors."
        ) from error


def _keras_h5(path: Path) -> Tensors:
    return {name: StoredTensor(path, x.shape, x.read) for name, x in open_datasets(path).items()}


def file_stamp(path: Path) -> np.ndarray:
    """Ties a `FitRecord` in a checkpoint folder to the weights that were written with it."""
    with path.open("rb") as file:
        return np.frombuffer(hashlib.file_digest(file, "sha256").digest()[:8], "int64")
