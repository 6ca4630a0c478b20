"""What the loop does to an optimizer."""

from typing import Any

import keras

from keras_bert_blocks.layers.common import Tensor, serializable


def inner_optimizer(optimizer: Any) -> Any:
    """Looks through a `LossScaleOptimizer`."""
    return getattr(optimizer, "inner_optimizer", optimizer)


@serializable
class PerUpdateSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """Keeps a schedule counting batches, as in Keras, for an optimizer that sees only updates."""

    def __init__(self, schedule: Any, batches: int) -> None:
        self.schedule = keras.saving.deserialize_keras_object(schedule)
        self.batches = batches

    def __call__(self, step: Tensor) -> Tensor:
        return self.schedule((step + 1) * self.batches - 1)

    def get_config(self) -> dict[str, Any]:
        schedule = keras.saving.serialize_keras_object(self.schedule)
        return {"schedule": schedule, "batches": self.batches}


def take_over_accumulation(optimizer: Any) -> int:
    """Moves gradient accumulation from `optimizer` to the caller, and returns its step count.

    Keras's own accumulation fails under a strategy, and weighs unequal batches equally.
    """
    optimizer = inner_optimizer(optimizer)
    if steps := getattr(optimizer, "gradient_accumulation_steps", None):
        if isinstance(schedule := optimizer.get_config()["learning_rate"], dict):
            optimizer.learning_rate = PerUpdateSchedule(schedule, steps)
        optimizer.gradient_accumulation_steps = None
        optimizer.batches_per_update = steps  # A later `compile` will look for it here.
    return getattr(optimizer, "batches_per_update", 1)
