"""What a ready-made model is compiled with, wherever its user says nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import Nest
from keras_bert_blocks.training.any_optimizer import peak_rate, set_peak_rate
from keras_bert_blocks.training.distributed_model import DistributedModel
from keras_bert_blocks.training.optimizer import Rate, create_optimizer

if TYPE_CHECKING:
    from keras_bert_blocks.models.task_model import TaskModel

_HEAD_ALONE_RATE = 2e-3
_ADAPTER_SPEED = 10  # Times the rate of full fine-tuning (Schulman et al., 2025).


class Recipe:
    """Chooses the optimizer, the rate, the loss and the metrics.

    Args:
        model: The model that is compiled and fitted.
        learner: The model whose weights learn: `model` itself, or a distiller's student.
        default_loss: Makes the loss for a `compile` that is given none.
        default_metrics: Likewise, the metrics.
    """

    def __init__(
        self,
        model: DistributedModel,
        learner: TaskModel,
        default_loss: Callable[[], Nest],
        default_metrics: Callable[[], Nest],
    ) -> None:
        self.model, self.learner = model, learner
        self._default_loss, self._default_metrics = default_loss, default_metrics
        self._rate_is_default = False

    def compile(
        self,
        keras_compile: Callable[..., None],
        optimizer: keras.Optimizer | str | None = None,
        loss: Nest = None,
        loss_weights: Nest = None,
        metrics: Nest = None,
        weighted_metrics: Nest = None,
        *args: Any,
        learning_rate: Rate | None = None,
        **kwargs: Any,
    ) -> None:
        """Calls `keras_compile` with the defaults filled in, unless only the rate is to change."""
        if learning_rate is not None and optimizer is not None:
            raise ValueError("Pass `learning_rate` or `optimizer`, not both.")
        self._rate_is_default = optimizer is None and learning_rate is None
        others = (loss, loss_weights, metrics, weighted_metrics)
        has_others = args or kwargs or any(argument is not None for argument in others)
        if learning_rate is not None and not has_others and self.model.compiled:
            self._change_rate(learning_rate)
            return
        with self.model.cluster.scope():
            if optimizer is None:
                rate = self.default_rate() if learning_rate is None else learning_rate
                optimizer = create_optimizer(rate)
            loss, metrics, weighted_metrics = self.learner.adapt_objectives(
                self._default_loss() if loss is None else loss,
                self._default_metrics() if metrics is None else metrics,
                weighted_metrics,
            )
            keras_compile(optimizer, loss, loss_weights, metrics, weighted_metrics, *args, **kwargs)

    # The rate

    def default_rate(self) -> float:
        if not self.learner.encoder.trainable_weights:
            return _HEAD_ALONE_RATE
        return self.for_adapters(self.learner.fine_tuning_rate())

    def for_adapters(self, rate: float) -> float:
        """Speeds up a rate that suits all the weights, but to no more than the head can take."""
        if not self.learner.encoder.lora_rank:
            return rate
        return float(f"{min(_ADAPTER_SPEED * rate, _HEAD_ALONE_RATE):.1g}")

    def follow_freezing(self) -> None:
        """A head that trains alone takes a higher rate, unless the user has chosen one."""
        if self._is_at(_HEAD_ALONE_RATE, self.for_adapters(self.learner.fine_tuning_rate())):
            self._change_rate(self.default_rate())

    @contextlib.contextmanager
    def at_rate(self, rate: float) -> Iterator[None]:
        """Inside it, `rate` stands in for the default. A rate that the user has chosen is kept."""
        if not self._is_at(usual := self.default_rate()):
            yield
            return
        self._change_rate(rate)
        try:
            yield
        finally:
            self._change_rate(usual)

    def _is_at(self, *defaults: float) -> bool:
        """The user may have set another rate on the optimizer itself, without `compile`."""
        rate = peak_rate(self.model.optimizer) or 0
        return self._rate_is_default and bool(np.isclose(rate, defaults, atol=0).any())

    def _change_rate(self, rate: Rate) -> None:
        if callable(rate):
            self.model.trainer.renew_optimizer(learning_rate=rate)
            return
        checks.check_fraction("learning_rate", rate)
        if peak_rate(self.model.optimizer) is None:  # An optimizer cannot give up its schedule.
            self.model.trainer.renew_optimizer(learning_rate=float(rate))
        else:
            set_peak_rate(self.model.optimizer, rate)

    # Saving

    def add_to_config(self, compile_config: dict[str, Any]) -> dict[str, Any]:
        return compile_config and {**compile_config, "rate_is_default": self._rate_is_default}

    def take_from_config(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Returns the config for Keras. Format 1 holds losses and metrics that were not adapted."""
        config, names = dict(saved), ("loss", "metrics", "weighted_metrics")
        self._rate_is_default = config.pop("rate_is_default")
        with contextlib.suppress(ValueError):  # A file opens even if `compile` would now refuse.
            objects = keras.saving.deserialize_keras_object([config.get(name) for name in names])
            adapted = self.learner.adapt_objectives(*objects)
            config |= zip(names, map(keras.saving.serialize_keras_object, adapted), strict=True)
        return config
