"""Trains weights that are always what an int4 file can hold."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bert_blocks.checkpoints.source import model_weights
from keras_bert_blocks.export.tflite.quantize import SMALLEST_SIDE
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.training.optimizer import BertAdamW

_LEVELS = 7  # int4 holds the multiples of a step from -7 to 7.
_CLIPPINGS = np.linspace(1, 0.4, 13)  # Limits to try, as shares of a row's largest magnitude.


def int4_weights(model: TaskModel) -> list[keras.Variable]:
    """The matrices that an export stores in int4. Output layers keep more bits."""
    return [
        weight
        for name, weight in model_weights(model).items()
        if len(weight.shape) == 2
        and "float" in weight.dtype
        and not name.endswith("/codebook")
        and min(weight.shape) >= SMALLEST_SIDE
        and not name.endswith("head/output_dense/kernel")
    ]


def round_weights(weights: Iterable[keras.Variable], may_clip: bool = False) -> None:
    """Rounds weights in place. Without clipping, they become what an export would store."""
    for weight in weights:
        steps = _steps(weight, _CLIPPINGS if may_clip else [1])
        weight.assign(_rounded(weight.numpy(), steps))


def _rounded(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values / steps), -_LEVELS, _LEVELS) * steps


def _steps(weight: keras.Variable, clippings: Iterable[float]) -> np.ndarray:
    """For each unit of a dense layer or row of a table, the step that loses least."""
    values, axis = weight.numpy().astype("float32"), 0 if weight.name == "kernel" else 1
    peaks = np.maximum(np.abs(values).max(axis, keepdims=True), 1e-4)
    choices = np.array([(peaks * share).astype("float16") for share in clippings], "float32")
    choices /= _LEVELS
    errors = [np.square(_rounded(values, x) - values).sum(axis, keepdims=True) for x in choices]
    return np.take_along_axis(choices, np.argmin(errors, axis=0)[None], axis=0)[0]


class RoundingAdamW(BertAdamW):
    """Rounds the `rounded` weights when it is built, and again after each update.

    What rounding takes off is kept and given back at the next update, so small steps add up. That
    is the straight-through estimator, with no change to any layer.
    """

    def __init__(self, rounded: Iterable[keras.Variable] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._rounded_ids = frozenset(map(id, rounded))

    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._grids = {}
        for index, weight in enumerate(variables):
            if id(weight) in self._rounded_ids:
                exact, steps = weight.numpy(), _steps(weight, _CLIPPINGS)
                exact = np.clip(exact, -_LEVELS * steps, _LEVELS * steps)
                weight.assign(_rounded(exact, steps))
                self._grids[index] = (
                    self._new_variable(steps),
                    self._new_variable(exact - weight.numpy()),
                )

    def _new_variable(self, values: np.ndarray) -> keras.Variable:
        variable = self.add_variable(values.shape, dtype="float32")
        variable.assign(values)
        return variable

    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        super().update_step(gradient, variable, learning_rate)
        if (index := self._get_variable_index(variable)) not in self._grids:
            return
        steps, remainder = self._grids[index]
        exact = ops.clip(ops.add(variable, remainder) / steps, -_LEVELS - 0.4, _LEVELS + 0.4)
        level = ops.round(exact)
        self.assign(remainder, (exact - level) * steps)
        self.assign(variable, level * steps)
