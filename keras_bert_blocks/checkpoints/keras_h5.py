"""Opens transformers' tf_model.h5 under the names that its PyTorch files have."""

import re
from pathlib import Path

import h5py
import numpy as np

from bert_blocks.storage.damage import reading

_WEIGHT_LEAVES = re.compile(r"\.(kernel|embeddings)$")


def open_datasets(path: Path) -> dict[str, "Dataset"]:
    with reading(path, anything=True):
        file = h5py.File(path, "r")
        items: list[tuple[str, h5py.HLObject]] = []
        file.visititems(lambda name, item: items.append((name, item)))  # It follows no links.
        # A whole file has a group for each top layer, and names that start with the model's own.
        # A shard has neither.
        is_whole = any(key.startswith("weight_names") for x in file.values() for key in x.attrs)
        return {
            _pytorch_name(name, is_whole): Dataset(item)
            for name, item in items
            if isinstance(item, h5py.Dataset)
        }


class Dataset:
    """A weight, laid out as PyTorch has it."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        if dataset.external or dataset.is_virtual:
            raise ValueError(f"`{dataset.name}` refers to other files")
        self._dataset = dataset
        self._is_kernel = dataset.name.endswith("/kernel:0")
        self.shape: tuple[int, ...] = dataset.shape[::-1] if self._is_kernel else dataset.shape
        if dataset.name.endswith("/bias:0"):  # GPT-2's have an axis of 1 before them.
            self.shape = (dataset.size,)

    def read(self) -> np.ndarray:
        values = self._dataset[()]
        return values.T if self._is_kernel else values.reshape(self.shape)


def _pytorch_name(stored: str, is_whole: bool) -> str:
    """`a___b` is a layer that PyTorch calls `b`, or that it lacks if `b` is empty."""
    parts = stored.removesuffix(":0").split("/")
    parts = parts[2:] or parts[-1:] if is_whole else parts
    name = ".".join(filter(None, (part.rpartition("___")[2] for part in parts)))
    return _WEIGHT_LEAVES.sub(".weight", name.replace("_._", "."))
