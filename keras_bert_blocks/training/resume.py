"""Training checkpoints: what `fit(checkpoint_dir=...)` writes and resumes from.

A checkpoint is one safetensors file, `step-<number>.safetensors`. It holds the model's and the
optimizer's variables in order, and as JSON in its header the run's identity, its progress and a
checksum.
"""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy

from keras_bert_blocks import checks
from keras_bert_blocks.atomic import PathLike, atomic_path
from keras_bert_blocks.data.rows import checksum
from keras_bert_blocks.training.cluster import Cluster
from keras_bert_blocks.training.optimizer import inner_optimizer

FORMAT_VERSION = 1
_WATCHER_STATE = ("best", "wait", "best_epoch", "cooldown_counter")
_KEPT = 2  # The older one is the fallback if the disk damages the newer.


@dataclasses.dataclass
class Progress:
    """Where a run stands."""

    seed: int
    epoch: int
    step_in_epoch: int = 0
    total_steps: int = 0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    #: The rate that the script asked for, before any callback changed it.
    learning_rate: float | None = None
    #: The best value so far, and the patience used up, of the callbacks that watch a metric.
    watchers: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    stopped_early: bool = False

    def note_watchers(self, callbacks: list[Any]) -> None:
        for name, callback in _watchers(callbacks).items():
            values = {key: getattr(callback, key, None) for key in _WATCHER_STATE}
            self.watchers[name] = {
                k: np.asarray(v).item() for k, v in values.items() if v is not None
            }

    def restore_watchers(self, callbacks: list[Any]) -> None:
        for name, callback in _watchers(callbacks).items():
            vars(callback).update(
                {k: v for k, v in self.watchers.get(name, {}).items() if k in _WATCHER_STATE}
            )


def _watchers(callbacks: list[Any]) -> dict[str, Any]:
    return {f"{type(c).__name__} {c.monitor}": c for c in callbacks if hasattr(c, "monitor")}


class NonFiniteError(ValueError, FloatingPointError):
    """Training produced NaN or infinity."""


class CheckpointFolder:
    """Only the chief touches the folder, so the workers need no shared file system."""

    def __init__(self, path: PathLike, model: Any, cluster: Cluster, data: dict[str, Any]) -> None:
        if "://" in str(path):
            raise ValueError(
                f"`checkpoint_dir` must be a local or mounted folder. Received: {path}"
            )
        self.path = Path(path).expanduser()
        self.cluster = cluster
        self.variables = [*model.variables, *model.optimizer.variables]
        identity = {
            **model._describe(),
            "weight shapes": [list(variable.shape) for variable in model.variables],
            "trainable weights": [weight.trainable for weight in model.weights],
            "optimizer": type(inner_optimizer(model.optimizer)).__name__,
            "optimizer variables": len(model.optimizer.variables),
            "gradient_accumulation_steps": model._batches_per_update,
            **data,
        }
        self.identity = json.loads(json.dumps(identity))

    def _files(self) -> list[Path]:
        """Newest first."""
        return sorted(self.path.glob(f"step-{'[0-9]' * 10}.safetensors"), reverse=True)

    def save(self, progress: Progress) -> None:
        self.cluster.on_chief(lambda: self._write(progress))

    def _write(self, progress: Progress) -> None:
        arrays = [np.asarray(keras.ops.convert_to_numpy(variable)) for variable in self.variables]
        if not all(np.isfinite(array).all() for array in arrays):
            raise NonFiniteError(
                f"The weights are no longer finite at step {progress.total_steps}, so they were "
                f"not saved and {self.path} keeps the last good ones. Lower the learning rate."
            )
        record = {
            "format_version": FORMAT_VERSION,
            "identity": self.identity,
            "progress": dataclasses.asdict(progress),
        }
        record["checksum"] = _checksum(arrays, record)
        path = self.path / f"step-{progress.total_steps:010}.safetensors"
        with atomic_path(path) as partial:
            tensors = {str(index): array for index, array in enumerate(arrays)}
            safetensors.numpy.save_file(tensors, partial, {"training": json.dumps(record)})
        for old in [file for file in self._files() if file <= path][_KEPT:]:
            old.unlink()

    def restore(self) -> Progress | None:
        """Loads the newest whole checkpoint, if there is one."""
        arrays: list[np.ndarray] = []
        progress = self.cluster.on_chief(lambda: self._read_newest(arrays))
        if progress is not None:
            for index, variable in enumerate(self.variables):
                variable.assign(self.cluster.on_chief(lambda: arrays[index]))  # noqa: B023
        return progress

    def _read_newest(self, arrays: list[np.ndarray]) -> Progress | None:
        self.path.mkdir(parents=True, exist_ok=True)
        for leftover in self.path.glob(".partial-*"):
            shutil.rmtree(leftover)
        files = self._files()
        for path in files:
            try:
                record, arrays[:] = _read(path)
            except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
                checks.announce(f"Skipping the damaged checkpoint {path}: {error}")
                continue
            self._check_same_run(record, path)
            return Progress(**record["progress"])
        if files:
            raise OSError(
                f"Every checkpoint in {self.path} is damaged. Delete them to start again."
            )
        return None

    def _check_same_run(self, record: dict[str, Any], path: Path) -> None:
        if record["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} was written by a newer keras_bert_blocks. Upgrade it.")
        saved = record["identity"]
        if different := [name for name in saved if saved[name] != self.identity.get(name)]:
            raise ValueError(
                f"`checkpoint_dir` {self.path} belongs to another model or run. These differ: "
                f"{', '.join(different)}. Use a new folder, or run the original script again."
            )


def _checksum(arrays: list[np.ndarray], record: dict[str, Any]) -> int:
    return checksum([*arrays, np.frombuffer(json.dumps(record).encode(), "uint8")])


def _read(path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    with safetensors.safe_open(path, "numpy") as file:
        record = json.loads(file.metadata()["training"])
        if record["format_version"] > FORMAT_VERSION:
            return record, []
        arrays = [file.get_tensor(str(index)) for index in range(len(file.keys()))]
    if record.pop("checksum") != _checksum(arrays, record):
        raise ValueError("its checksum is wrong")
    return record, arrays
