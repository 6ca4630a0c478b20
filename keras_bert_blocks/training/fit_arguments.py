"""The arguments of `fit`, as one object that can be passed on and varied."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias

import keras

from bert_blocks.batches.rows import Nest
from bert_blocks.storage.atomic import PathLike
from bert_blocks.tasks.shared.types import ClassWeight
from keras_bert_blocks.training.data_source import Columns

Callbacks: TypeAlias = Sequence[keras.callbacks.Callback] | keras.callbacks.CallbackList | None
Verbosity = int | str


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitArguments:
    """See `DistributedModel.fit`. `data` holds its `x`, `y` and `sample_weight`."""

    data: Columns
    batch_size: int | None
    epochs: int | Literal["auto"]
    verbose: Verbosity
    callbacks: Callbacks
    validation_split: float
    validation_data: Nest
    shuffle: bool
    class_weight: ClassWeight | Literal["balanced"]
    initial_epoch: int
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_batch_size: int | None
    validation_freq: int | list[int]
    checkpoint_dir: PathLike | None
    checkpoint_every: int | None
    unlabelled: Nest = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def schedule(self) -> dict[str, object]:
        """The arguments that decide which steps are run, and when workers wait for each other."""
        names = (
            "epochs",
            "initial_epoch",
            "validation_split",
            "validation_freq",
            "checkpoint_every",
        )
        return {name: vars(self)[name] for name in names} | {
            "having validation_data": self.validation_data is not None,
            "having a checkpoint_dir": self.checkpoint_dir is not None,
        }

    def validates_after(self, epoch: int) -> bool:
        if isinstance(self.validation_freq, int):
            return (epoch + 1) % self.validation_freq == 0
        return epoch + 1 in self.validation_freq
