"""Training checkpoints: what `fit(checkpoint_dir=...)` writes and resumes from.

A checkpoint is one safetensors file, `step-<number>.safetensors`. It holds the model's and the
optimizer's variables in order, and as JSON in its header the run's identity, its settings, its
progress and a checksum. Another identity is refused. Other settings are announced.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import keras
import numpy as np
import safetensors.numpy

from bert_blocks import checks
from bert_blocks.batches.rows import checksum
from bert_blocks.storage import atomic
from bert_blocks.storage.atomic import PathLike
from keras_bert_blocks.training import run_settings
from keras_bert_blocks.training.any_optimizer import inner_optimizer, peak_rate, set_peak_rate

if TYPE_CHECKING:
    from keras_bert_blocks.training.distributed_model import DistributedModel

FORMAT_VERSION = 1
_WATCHER_STATE = ("best", "wait", "best_epoch", "cooldown_counter")
_FILE_NAME = re.compile(r"step-[0-9]{10}\.safetensors")
_DAMAGE = (safetensors.SafetensorError, ValueError, KeyError, TypeError)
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

    def is_finished(self, epochs: range) -> bool:
        return self.stopped_early or self.epoch >= epochs.stop


class NonFiniteError(ValueError, FloatingPointError):
    """Training produced NaN or infinity."""


class CheckpointFolder:
    """One run's hold on a folder: `resume` and `save` go inside `with folder.locked():`.

    Every worker makes every call, but only the chief touches the folder, so they need no shared
    file system.

    Args:
        path: A local folder, or a URL that `tf.io.gfile` takes.
        model: A compiled model, with its optimizer built.
        callbacks: The run's `CallbackList`.
        data: What must stay the same for a place in the data to mean the same thing.
    """

    def __init__(
        self,
        path: PathLike,
        model: DistributedModel,
        callbacks: keras.callbacks.CallbackList,
        data: dict[str, Any],
    ) -> None:
        self.path = atomic.locate(path)
        self.model = model
        self.cluster = model.cluster
        self._verbose = callbacks.params.get("verbose")
        watchers = (each for each in callbacks.callbacks if hasattr(each, "monitor"))
        self._watchers = {f"{type(each).__name__} {each.monitor}": each for each in watchers}
        self.variables = [*model.variables, *model.optimizer.variables]
        self._settings: dict[str, Any] = {}
        self._known_files: list[str] = []
        self._only_loaded = False
        identity = {
            **model.identity(),
            "weight shapes": [list(variable.shape) for variable in model.variables],
            "trainable weights": [weight.trainable for weight in model.weights],
            "optimizer": type(inner_optimizer(model.optimizer)).__name__,
            "optimizer variables": len(model.optimizer.variables),
            "gradient_accumulation_steps": model.trainer.batches_per_update,
            **data,
        }
        self.identity = json.loads(json.dumps(identity))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Refuses a folder that another live run holds. The lock dies with its process."""
        with contextlib.ExitStack() as stack:
            self.cluster.on_chief(lambda: self._lock(stack))
            yield

    def _lock(self, stack: contextlib.ExitStack) -> None:
        if isinstance(self.path, Path):
            self.path.mkdir(parents=True, exist_ok=True)
            path = self.path / ".lock"
        else:  # Buckets have no locks. `_write` notices the runs of other machines.
            name = hashlib.sha256(self.path.encode()).hexdigest()
            path = Path(tempfile.gettempdir(), f"bert-blocks-{name}.lock")
        try:
            stack.enter_context(filelock.FileLock(path, timeout=0))
        except filelock.Timeout:
            raise self._in_use() from None
        except OSError:
            return  # A finished run still loads from a read-only folder.
        if isinstance(self.path, Path):
            atomic.clear_abandoned(self.path, patience=0)

        @stack.callback
        def tidy() -> None:
            with contextlib.suppress(OSError):
                path.unlink()

    def _in_use(self) -> OSError:
        return OSError(
            f"`checkpoint_dir` {self.path} is in use by another run that is still going. "
            "Give each run its own folder, or stop the other one."
        )

    def _files(self) -> list[str]:
        """Newest first."""
        return list(filter(_FILE_NAME.fullmatch, reversed(atomic.list_folder(self.path))))

    def resume(self, fresh: Progress, epochs: range) -> Progress:
        """Loads the newest whole checkpoint and returns its progress, or `fresh` if there is none.

        The optimizer gets back its place in the rate schedule, so do not restart that afterwards.
        """
        rate = fresh.learning_rate = peak_rate(self.model.optimizer)
        arrays: list[np.ndarray] = []
        saved, notice = self.cluster.on_chief(lambda: self._open(fresh, epochs, arrays))
        if saved is None:
            return fresh
        self._only_loaded = saved.is_finished(epochs)
        steps, whole = saved.total_steps, saved.epoch
        done = f"{checks.counted(steps, 'step')} ({checks.counted(whole, 'whole epoch')})"
        if notice:
            checks.announce(f"`checkpoint_dir` {self.path} holds a run of {done}. {notice}")
        elif self._verbose and self._only_loaded:
            print(f"Loaded the finished run in {self.path}, of {done}. Nothing is left to train.")
        elif self._verbose:
            print(f"Resuming from {self.path} after {done}.")
        for index, variable in enumerate(self.variables):
            variable.assign(self.cluster.on_chief(lambda: arrays[index]))  # noqa: B023
        if rate is not None and saved.learning_rate not in (rate, None):
            set_peak_rate(self.model.optimizer, rate)
        return dataclasses.replace(saved, learning_rate=rate)

    def _open(
        self, fresh: Progress, epochs: range, arrays: list[np.ndarray]
    ) -> tuple[Progress | None, str | None]:
        """Returns the saved progress, and what to tell the user about it."""
        record = self._read_newest(arrays)
        saved = Progress(**record["progress"]) if record else None
        finished = saved is not None and saved.is_finished(epochs)
        if not finished:
            atomic.check_destination(atomic.join(self.path, "step"))
        self._settings = now = run_settings.describe(self.model, fresh.seed)
        if saved is None:
            return None, None
        # Files from version 0.1.0 record no settings but the seed and the rate.
        before = record.get("settings", {"seed": saved.seed, "learning rate": saved.learning_rate})
        self._settings = run_settings.carry_over(before, now)
        by_id = dict(zip(map(id, self.variables), arrays, strict=True))
        reached = [checksum([by_id[id(weight)]]) for weight in self.model.weights]
        names = [weight.path for weight in self.model.weights]
        return saved, run_settings.explain(before, now, reached, names, finished)

    def restore_watchers(self, progress: Progress) -> None:
        """Call it after `on_train_begin`, in which callbacks forget their best value."""
        for name, callback in self._watchers.items():
            saved = progress.watchers.get(name, {})
            vars(callback).update({key: saved[key] for key in _WATCHER_STATE if key in saved})

    def save(self, progress: Progress) -> None:
        if self._only_loaded:  # Nothing was trained, so the old record of settings is still true.
            return
        for name, callback in self._watchers.items():
            state = ((key, getattr(callback, key, None)) for key in _WATCHER_STATE)
            progress.watchers[name] = {k: np.asarray(v).item() for k, v in state if v is not None}
        self.cluster.on_chief(lambda: self._write(progress))

    def _write(self, progress: Progress) -> None:
        if not set(self._files()) <= set(self._known_files):
            raise self._in_use()
        arrays = [np.asarray(keras.ops.convert_to_numpy(variable)) for variable in self.variables]
        if not all(np.isfinite(array).all() for array in arrays):
            raise NonFiniteError(
                f"The weights are no longer finite at step {progress.total_steps}, so they were "
                f"not saved and {self.path} keeps the last good ones. Lower the learning rate."
            )
        record = {
            "format_version": FORMAT_VERSION,
            "identity": self.identity,
            "settings": self._settings,
            "progress": dataclasses.asdict(progress),
        }
        record["checksum"] = _checksum(arrays, record)
        name = f"step-{progress.total_steps:010}.safetensors"
        with atomic.atomic_path(atomic.join(self.path, name)) as partial:
            tensors = {str(index): array for index, array in enumerate(arrays)}
            safetensors.numpy.save_file(tensors, partial, {"training": json.dumps(record)})
        self._known_files = self._files()
        for old in [file for file in self._known_files if file <= name][_KEPT:]:
            atomic.remove_file(atomic.join(self.path, old))

    def _read_newest(self, arrays: list[np.ndarray]) -> dict[str, Any]:
        self._known_files = self._files()
        for path in (atomic.join(self.path, name) for name in self._known_files):
            try:
                with atomic.local_file(path) as file:
                    record, arrays[:] = _read(file)
            except _DAMAGE as error:
                checks.announce(f"Skipping the damaged checkpoint {path}: {error}")
                continue
            self._check_same_run(record, path)
            return record
        if self._known_files:
            raise OSError(
                f"Every checkpoint in {self.path} is damaged. Delete them to start again."
            )
        return {}

    def _check_same_run(self, record: dict[str, Any], path: PathLike) -> None:
        if record["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} was written by a newer keras_bert_blocks. Upgrade it.")
        saved = record["identity"]
        if different := [name for name in saved if _differs(saved[name], self.identity.get(name))]:
            raise ValueError(
                f"`checkpoint_dir` {self.path} belongs to another model or run. These differ: "
                f"{', '.join(different)}. Use a new folder, or run the original script again."
            )


def saved_identity(folder: PathLike) -> dict[str, Any] | None:
    """The identity of the run in a folder, or `None` if no checkpoint there can be read."""
    for name in filter(_FILE_NAME.fullmatch, reversed(atomic.list_folder(folder))):
        with (
            contextlib.suppress(*_DAMAGE),
            atomic.local_file(atomic.join(folder, name)) as path,
            safetensors.safe_open(path, "numpy") as file,
        ):
            return json.loads(file.metadata()["training"])["identity"]
    return None


def is_from_first_release(identity: dict[str, Any] | None) -> bool:
    """Whether version 0.1.0 began the run. Later ones record the config's `token_codes`."""
    return identity is not None and "token_codes" not in identity


def _differs(saved: object, now: object) -> bool:
    """Only what was recorded counts, since a later release may record more, as of a teacher."""
    if isinstance(saved, dict) and isinstance(now, dict) and "task" in saved:
        return any(_differs(value, now.get(name)) for name, value in saved.items())
    return saved != now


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
