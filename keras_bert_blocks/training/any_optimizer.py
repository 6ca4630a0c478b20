"""What the loop does to whichever Keras optimizer it is given."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras.optimizers import Optimizer

from keras_bert_blocks.training.optimizer import PerUpdateSchedule

# Where Keras keeps the arguments of `exclude_from_weight_decay`, which its configs leave out.
_EXCLUSIONS = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """Looks through a `LossScaleOptimizer`."""
    is_wrapper = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_wrapper else optimizer


def update_count(optimizer: Optimizer) -> int:
    return int(keras.ops.convert_to_numpy(optimizer.iterations))


def optimized_weights(optimizer: Optimizer) -> list[keras.Variable]:
    """The weights that the optimizer has state for. Keras has no public way to ask."""
    return list(vars(inner_optimizer(optimizer))["_trainable_variables"])


def peak_rate(optimizer: Optimizer) -> float | None:
    """The rate before any warm-up or decay, or `None` if the optimizer has a Keras schedule."""
    rate = inner_optimizer(optimizer).get_config()["learning_rate"]
    return rate if isinstance(rate, float) else None


def set_peak_rate(optimizer: Optimizer, rate: float) -> None:
    """Uses Keras's own setter, since `BertAdamW`'s sets the rate of the next update."""
    Optimizer.learning_rate.fset(inner_optimizer(optimizer), rate)


def renewed(optimizer: Optimizer, **changes: Any) -> Optimizer:
    """An optimizer with the same settings but for `changes`, and no state."""
    saved = keras.optimizers.serialize(optimizer)
    saved["config"].get("inner_optimizer", saved)["config"].update(changes)
    fresh = keras.optimizers.deserialize(saved)
    old, new = vars(inner_optimizer(optimizer)), vars(inner_optimizer(fresh))
    new.update({name: old[name] for name in _EXCLUSIONS if name in old})
    return fresh


@contextlib.contextmanager
def accumulating_elsewhere(optimizer: Optimizer) -> Iterator[None]:
    """Inside it, the optimizer's own gradient accumulation is off, and each `apply` is an update.

    The step accumulates instead, because Keras's way fails under a strategy and weighs unequal
    batches equally. Afterwards the optimizer has its user's settings again.
    """
    optimizer = inner_optimizer(optimizer)
    if not (batches := optimizer.gradient_accumulation_steps):
        yield
        return
    schedule, updates = optimizer.get_config()["learning_rate"], update_count(optimizer)
    wrapped = PerUpdateSchedule(schedule, batches) if isinstance(schedule, dict) else None
    optimizer.gradient_accumulation_steps = None
    counter = optimizer.iterations  # Keras counts batches in it when it accumulates.
    counter.assign(updates)
    if wrapped:
        optimizer.learning_rate = wrapped
    try:
        yield
    finally:
        if wrapped:
            optimizer.learning_rate = wrapped.schedule
        counter.assign(update_count(optimizer) * batches)
        optimizer.gradient_accumulation_steps = batches
