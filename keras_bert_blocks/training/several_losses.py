"""A model whose loss is a weighted sum of means over different things."""

import math
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops
from keras.src.backend.common.masking import get_keras_mask

from bert_blocks.batches.rows import Nest
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.training.step import current_batch, update_metrics, with_rank
from keras_bert_blocks.training.trainer import Trainer


class SeveralLosses:
    """Logs each term apart, and keeps each an exact mean however the batch is shared out.

    One replica may hold a third of the masked tokens and half of the sentence pairs, so no single
    weight for its loss is right. `step.py` therefore counts each term's entries over all replicas
    first. The model's outputs, and a batch's targets, weights and masks, are dicts by term.
    """

    loss: Any
    losses: list[Tensor]
    main_term: str | None
    trainer: Trainer

    def _track(self, weights: dict[str, float], accuracies: list[str]) -> None:
        """Names the terms and their weights. Call it from the constructor."""
        self._term_weights = weights
        self.main_term = next(iter(weights))
        self._term_losses = {n: keras.metrics.Mean(name=f"{_short(n)}_loss") for n in weights}
        self._accuracies = {n: keras.metrics.Mean(name=f"{_short(n)}_accuracy") for n in accuracies}

    def compile(self, optimizer: Any = None, loss: Any = None, *args: Any, **kwargs: Any) -> None:
        if (args[0] if args else kwargs.get("loss_weights")) is not None:
            raise ValueError(
                "This model's terms are weighted when it is made: by `sentence_weight` in "
                "`build_bert`, or `loss_weights` in `Distiller`."
            )
        super().compile(optimizer, loss, *args, **kwargs)  # type: ignore[misc]

    def _terms(self, x: Nest, y: Nest, y_pred: Nest) -> dict[str, Tensor]:
        """For each term, the loss of each entry. By default, the compiled loss of each target."""
        losses = self.loss if isinstance(self.loss, Mapping) else dict.fromkeys(y, self.loss)
        usual = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return {n: self._entry_losses(losses.get(n, usual), y[n], y_pred[n]) for n in y}

    def compute_loss(
        self, x: Nest, y: Nest, y_pred: Nest, sample_weight: Nest = None, training: bool = True
    ) -> Tensor:
        totals, replicas = current_batch.totals, self.trainer.cluster.replica_count
        loss = sum(ops.cast(each, "float32") for each in self.losses) / replicas
        for name, entries in self._terms(x, y, y_pred).items():
            real = self._real(y_pred[name])
            entries = ops.reshape(ops.cast(entries, "float32"), ops.shape(real))
            if sample_weight is not None and name in sample_weight:
                weights = ops.cast(sample_weight[name], "float32")
                entries = entries * with_rank(weights, len(real.shape))
            self._term_losses[name].update_state(entries, real)
            count = ops.sum(real)
            if totals is not None:  # A row may hold several entries, such as a start and an end.
                count = totals[name] * math.prod(real.shape[1:])
            loss += self._term_weights[name] * ops.sum(entries * real) / ops.maximum(count, 1)
        return loss

    def compute_metrics(self, x: Nest, y: Nest, y_pred: Nest, sample_weight: Nest = None) -> Any:
        for name, accuracy in self._accuracies.items():
            if y and name in y:
                accuracy.update_state(_is_best(y[name], y_pred[name]), self._real(y_pred[name]))
        if arguments := self._for_compiled_metrics(y, y_pred, sample_weight):
            update_metrics(self, *arguments)
        return self.get_metrics_result()

    def _for_compiled_metrics(self, y: Nest, y_pred: Nest, sample_weight: Nest) -> Any:
        return y, y_pred, sample_weight

    @staticmethod
    def _entry_losses(loss: Any, y: Tensor, y_pred: Tensor) -> Tensor:
        """Applies a Keras loss without its reduction."""
        loss = keras.losses.get(loss)
        return (loss.call if isinstance(loss, keras.Loss) else loss)(y, y_pred)

    @staticmethod
    def _real(output: Tensor) -> Tensor:
        """1 for each entry that counts, and 0 for filler."""
        mask = get_keras_mask(output)
        return ops.ones_like(output[..., 0]) if mask is None else ops.cast(mask, "float32")

    def get_metrics_result(self) -> dict[str, Any]:
        """The logged loss is the sum of the logged terms, whatever the batch size."""
        results = super().get_metrics_result()  # type: ignore[misc]
        terms = self._term_losses
        loss = sum(self._term_weights[name] * results[terms[name].name] for name in terms)
        return {**results, "loss": loss}


def _short(name: str) -> str:
    return name.removesuffix("_logits")


def _is_best(targets: Tensor, logits: Tensor) -> Tensor:
    """1 where the target has the top logit. A maximum is several times faster than an argmax."""
    chosen = ops.take_along_axis(logits, ops.expand_dims(targets, -1), axis=-1)[..., 0]
    return ops.cast(chosen >= ops.max(logits, axis=-1), "float32")
