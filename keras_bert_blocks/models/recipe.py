"""How a task model is compiled when the user says little or nothing, and how it is fitted."""

import contextlib
import inspect
from typing import Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import Batcher, map_arrays
from keras_bert_blocks.models.auto import diagnosis
from keras_bert_blocks.models.auto.auto_fit import AutoFit
from keras_bert_blocks.models.encoder import BertEncoder
from keras_bert_blocks.training.any_optimizer import inner_optimizer
from keras_bert_blocks.training.distributed_model import DistributedModel
from keras_bert_blocks.training.objectives import Outputs, outputs_of
from keras_bert_blocks.training.optimizer import create_optimizer
from keras_bert_blocks.training.trainer import Columns, is_stream

_HEAD_ALONE_RATE = 2e-3
_ADAPTER_SPEED = 10  # Times the rate of full fine-tuning (Schulman et al., 2025).
_FIT = inspect.signature(DistributedModel.fit)


class RecipeModel(DistributedModel):
    """Fills in whatever `compile` is not given. Tasks define their loss and metrics."""

    encoder: BertEncoder
    _is_ready_made = True
    _rate_is_default = False
    #: Only while `fit` runs.
    _seen_targets: diagnosis.SeenTargets | None = None
    _token_dropout = 0.0

    def default_loss(self) -> Any:
        return None

    def default_metrics(self) -> list[Any] | None:
        return None

    def _default_learning_rate(self) -> float:
        if not self.encoder.trainable_weights:
            return _HEAD_ALONE_RATE
        return self._for_adapters(self._fine_tuning_rate())

    def _for_adapters(self, rate: float) -> float:
        """Speeds up a rate that suits all the weights, but to no more than the head can take."""
        if not self.encoder.lora_rank:
            return rate
        return float(f"{min(_ADAPTER_SPEED * rate, _HEAD_ALONE_RATE):.1g}")

    def _fine_tuning_rate(self) -> float:
        """A curve through the usual rates of BERT-tiny (3e-4), -base (3e-5) and -large (2e-5)."""
        return float(f"{min(3e-4 * (128 / self.encoder.config.hidden_dim) ** 1.3, 1e-3):.1g}")

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        *args: Any,
        learning_rate: Any = None,
        **kwargs: Any,
    ) -> None:
        """As in Keras, except that whatever is left out keeps the task's default.

        `compile(learning_rate=...)` by itself changes the peak rate and nothing else.
        """
        given = (optimizer, loss, loss_weights, metrics, weighted_metrics)
        if learning_rate is not None and optimizer is not None:
            raise ValueError("Pass `learning_rate` or `optimizer`, not both.")
        self._rate_is_default = optimizer is None and learning_rate is None
        alone = not args and not kwargs and all(argument is None for argument in given)
        if learning_rate is not None and alone and self.compiled:
            self._change_rate(learning_rate)
            return
        with self.cluster.scope():
            if optimizer is None:
                rate = self._default_learning_rate() if learning_rate is None else learning_rate
                optimizer = create_optimizer(rate)
            loss = self.default_loss() if loss is None else loss
            metrics = self.default_metrics() if metrics is None else metrics
            loss, metrics, weighted_metrics = self._adapted(loss, metrics, weighted_metrics)
            super().compile(
                optimizer, loss, loss_weights, metrics, weighted_metrics, *args, **kwargs
            )

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As `DistributedModel.fit`, and it warns if the model has learnt too little.

        With `epochs="auto"` it chooses the steps and the rate, starts a new head from the data,
        stops when training no longer helps, and calibrates a classifier.
        """
        bound = _FIT.bind(self, *args, **kwargs)
        bound.apply_defaults()
        arguments = dict(list(bound.arguments.items())[1:])
        self._seen_targets = seen = diagnosis.SeenTargets()
        try:
            if isinstance(arguments["epochs"], str):
                checks.check_choice("epochs", arguments["epochs"], ["auto"])
                history, findings = AutoFit(self, super().fit, dict(arguments)).run()
            else:
                history, findings = super().fit(**self._before_fit(arguments)), None
        finally:
            self._seen_targets, self._token_dropout = None, 0.0
        arguments["shuffle"] = arguments["shuffle"] and not is_stream(arguments["x"])
        diagnosis.judge(self, seen, history, arguments, findings)
        self._current_familiarity()  # It says so now if training has made it stale.
        return history

    fit.__signature__ = _FIT  # type: ignore[attr-defined]

    def _before_fit(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """For a run of so many epochs. Returns the arguments to go on with."""
        return arguments

    def _head_tuner(self, batch_size: int | None) -> Any:
        return None

    def _current_familiarity(self) -> Any:
        return None

    def _batcher(self, purpose: str, data: Columns, *args: Any) -> Batcher:
        try:
            return super()._batcher(purpose, data, *args)
        except ValueError as error:
            if purpose == "evaluate" and self._seen_targets is not None:
                raise ValueError(f"In the validation data: {error}") from error
            raise

    def _change_rate(self, rate: Any) -> None:
        if not callable(rate):
            checks.check_fraction("learning_rate", rate)
        if callable(rate) or self._peak_rate() is None:
            self._renew_optimizer(learning_rate=rate if callable(rate) else float(rate))
            self._start_afresh()
        else:
            self.optimizer.learning_rate = rate

    def _peak_rate(self) -> float | None:
        """`None` if the optimizer has a Keras schedule."""
        rate = inner_optimizer(self.optimizer).get_config()["learning_rate"]
        return rate if isinstance(rate, float) else None

    def _outputs_meaning(self) -> Outputs | None:
        """`None` if losses and metrics are to be given the outputs as they are."""
        owner: Any = getattr(self, "student", self)
        found = outputs_of(owner.default_loss(), len(owner.labels or ()) or None)
        if found is None or found.kind != "numbers":
            return found
        has_values = owner.text_task.per_text and owner.head is not None
        return Outputs("numbers", found.width or 1) if has_values else None

    def _adapted(self, loss: Any, *metrics: Any) -> tuple[Any, ...]:
        if (outputs := self._outputs_meaning()) is None:
            return loss, *metrics
        loss = map_arrays(outputs.adapt_loss, loss)
        if outputs.kind == "numbers":  # A reranker's values may be trained as logits.
            outputs = outputs_of(loss, outputs.width) or outputs
        return loss, *map_arrays(outputs.adapt_metric, metrics)

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        return config and {**config, "rate_is_default": self._rate_is_default}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        config = dict(config)
        self._rate_is_default = config.pop("rate_is_default")
        names = ("loss", "metrics", "weighted_metrics")
        with contextlib.suppress(ValueError):  # A file opens even if `compile` would now refuse.
            saved = keras.saving.deserialize_keras_object([config.get(name) for name in names])
            adapted = map(keras.saving.serialize_keras_object, self._adapted(*saved))
            config |= zip(names, adapted, strict=True)
        super().compile_from_config(config)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        if self.compiled and self._rate_is_default:  # Freezing changes the rate that suits.
            defaults = [_HEAD_ALONE_RATE, self._for_adapters(self._fine_tuning_rate())]
            if np.isclose(self._peak_rate() or 0, defaults, atol=0).any():
                self.optimizer.learning_rate = self._default_learning_rate()
