"""One step, in Keras's own ops. It gives the same update however the batch is shared out.

Stock Keras averages each replica's mean loss, and clips and checks for overflow before the
gradients are added up. Here the order is:

1. Each replica takes the gradient of its mean loss, and multiplies it by the number of terms in
   that mean. Accumulation adds these up locally, without communication.
2. One all-reduce sums the gradients and the counts. Their ratio is the global batch's gradient.
3. Every replica, now holding the same numbers, checks for overflow, clips and updates.

Each backend subclasses `Runner`, to say how gradients are taken and how a step is compiled.
"""

from __future__ import annotations

import collections
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import keras
import numpy as np
from keras import ops
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from bert_blocks.batches.grids import Grid
from bert_blocks.batches.rows import Batch, GlobalBatch, Nest, Rows, map_arrays
from keras_bert_blocks.layers.common import Tensor, sublayers
from keras_bert_blocks.training.cluster import OneProcess

if TYPE_CHECKING:
    from keras_bert_blocks.training.distributed_model import DistributedModel

T = TypeVar("T")
Logs = dict[str, Any]
#: `"score"` both tests and predicts, and `"update"` applies accumulated gradients.
StepKind = Literal["train", "test", "predict", "score", "update"]
#: One for each trainable weight: `None` if the loss does not depend on it.
Gradients = list[Tensor | None]
_SAMPLES_A_WEIGHT = 16


class Step(NamedTuple):
    """What a `Feeder` prepares and a `Runner` runs."""

    kind: StepKind
    global_batch: GlobalBatch
    #: For each local replica: the numbers of its rows, and its tensors.
    shares: list[np.ndarray]
    batches: list[Batch]


class _CurrentBatch(threading.local):
    """What the step knows of the batch on this thread, since each replica has its own.

    It is not passed as arguments so that subclasses can override the steps with Keras's signatures.
    """

    #: False for the rows that only fill out the batch. With several loss terms, a dict by term.
    mask: Nest = None
    #: With several loss terms, each one's count of real rows over all the replicas.
    totals: dict[str, Tensor] | None = None
    #: Whether one of our steps is running, which passes over the weights that the loss ignores.
    is_running = False


current_batch = _CurrentBatch()


class Runner:
    """Runs the steps of one compiled model, and keeps what the backend has traced for them."""

    def __init__(
        self, model: DistributedModel, cluster: OneProcess, batches_per_update: int
    ) -> None:
        self.model = model
        self.cluster = cluster
        self._batches_per_update = batches_per_update
        #: The ids of the weights that the training step updates.
        self.traced_for = list(map(id, model.trainable_weights))
        #: The batches accumulated since the last update.
        self.pending_batches = 0
        #: By the kind of step and a replica's batch size.
        self.compiled_grids: dict[tuple[StepKind, int], set[Grid]] = collections.defaultdict(set)
        #: When accumulating: the sum of the counts, and then of each weight's gradients.
        self._sums: list[keras.Variable] = []
        self._has_gradient: list[bool] = []
        self._has_metrics = False
        self._functions: dict[Any, Any] = {}
        self._layers: list[keras.Layer] = []
        self._policies: list[keras.DTypePolicy] = []

    # What a backend supplies

    def check_scope(self) -> None:
        """Refuses a model that was not made for the devices in use."""

    def to_device(self, batches: list[Batch]) -> list[Batch]:
        """Turns arrays into tensors. It may be called on another thread, during a step."""
        return map_arrays(ops.convert_to_tensor, batches)

    def _execute(self, step: Step) -> tuple[Logs, Nest]:
        """Runs `_on_replica` on each local replica. Returns the logs, and each one's outputs."""
        logs, outputs = self._on_replica(step.kind, step.batches[0])
        return logs, [outputs]

    def _differentiate(self, function: Callable[[], tuple[Tensor, T]]) -> tuple[Gradients, T]:
        """Returns the gradients of the function's first result, and its second result."""
        raise ValueError("Training needs Keras's TensorFlow, JAX or PyTorch backend.")

    def needs_static_shapes(self) -> bool:
        """Whether each shape of a batch is compiled anew."""
        return self.model.jit_compile

    def fills_batches(self, rows: Rows) -> bool:
        """Whether a short batch of such rows is filled out to the size of the others."""
        return self.needs_static_shapes()

    def _compiled(self, function: Callable[[], T]) -> T:
        """Runs the part of a step that needs no other replica."""
        return function()

    def _sum_over_replicas(self, tensors: T) -> T:
        return tensors

    def _apply(self, gradients: list[Tensor], weights: list[keras.Variable]) -> None:
        self.model.optimizer.apply(gradients, weights)

    def may_overlap(self, step: Step) -> bool:
        """Whether to predict this batch on another thread, beside the one before it."""
        return False

    def separate_dropout(self) -> None:
        """Gives each replica its own random stream."""

    def call(self, method: Callable[..., T], *arguments: Any) -> T:
        """Runs one of the model's methods on one device."""
        return method(*arguments)

    def sample_weights(self) -> np.ndarray:
        """A few values from each of the model's weights, to tell cheaply whether any changed."""
        return ops.convert_to_numpy(sample_values(self.model.weights))

    # What the loops call

    def is_outdated(self) -> bool:
        """Whether a layer has changed its dtype since the first use, as `quantize` makes it do."""
        if not self._layers:
            self._layers = [self.model, *sublayers(self.model)]
            self._policies = [layer.dtype_policy for layer in self._layers]
        pairs = zip(self._layers, self._policies, strict=True)
        return any(layer.dtype_policy is not policy for layer, policy in pairs)

    def build(self, global_batch: GlobalBatch, training: bool) -> None:
        """Makes the variables that are still missing, because a traced step cannot."""
        model = self.model
        with self.cluster.scope():
            if not (model.built and self._has_metrics):
                first = global_batch.rows.collate(global_batch.indices[:1], global_batch)
                self._build_metrics(map_arrays(ops.convert_to_tensor, first))
                # A distiller's data may lack the targets that some of its metrics need.
                self._has_metrics = not isinstance(first.y, dict)
            if training and not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            if training and self._batches_per_update > 1 and not self._sums:
                local = {"trainable": False, "synchronization": "on_read", "aggregation": "sum"}
                shapes = [(), *(weight.shape for weight in model.trainable_weights)]
                self._sums = [keras.Variable("zeros", s, "float32", **local) for s in shapes]
        if training:  # A subclassed model may only now have made its weights.
            self.traced_for = list(map(id, model.trainable_weights))

    def _build_metrics(self, batch: Batch) -> None:
        x, y, sample_weight, _ = batch
        y_pred = self.model(x, training=False)
        # In this scope, the metrics' updates are dropped.
        with keras.StatelessScope([(v, v) for v in self.model.trainable_variables]):
            self.model.compute_loss(x, y, y_pred, sample_weight)
            self.model.compute_metrics(x, y, y_pred, sample_weight)

    def run(self, step: Step) -> tuple[Logs, list[tuple[np.ndarray, Nest]]]:
        """Returns the logs and, for each local replica, the numbers of its rows and its outputs.

        The logs are tensors that the device may still be computing. Reading one waits for it.
        """
        logs, outputs = self._execute(step)
        if step.kind == "train" and self._sums:
            self.pending_batches += 1
            if self.pending_batches == self._batches_per_update:
                self.flush()
        return logs, list(zip(step.shares, map_arrays(ops.convert_to_numpy, outputs), strict=True))

    def flush(self) -> None:
        """Makes an update from the batches accumulated so far."""
        if self.pending_batches:
            nothing = GlobalBatch(Rows(None), np.arange(0))
            batches = [Batch(None)] * len(self.cluster.local_replicas)
            self._execute(Step("update", nothing, [], batches))
            self.pending_batches = 0

    def discard_pending(self) -> None:
        if self.pending_batches:
            self._clear_sums()
            self.pending_batches = 0

    # What each replica computes

    def _on_replica(self, kind: StepKind, batch: Batch) -> tuple[Logs, Nest]:
        model = self.model
        if kind == "update":
            self._update_from_sums()
            return {}, ()
        if kind == "predict":
            return {}, self._compiled(lambda: model.predict_step((batch.x,)))
        data = keras.utils.pack_x_y_sample_weight(*batch[:3])
        current_batch.mask, current_batch.is_running = batch.mask, True
        if isinstance(batch.mask, dict):  # `SeveralLosses` needs each term's count of real rows.
            counts = {name: ops.sum(ops.cast(real, "float32")) for name, real in batch.mask.items()}
            current_batch.totals = self._sum_over_replicas(counts)
        try:
            if kind == "score":
                return self.test_step(data)
            return (model.train_step if kind == "train" else model.test_step)(data), ()
        finally:
            current_batch.mask = current_batch.totals = None
            current_batch.is_running = False

    def train_step(self, data: Nest) -> Logs:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

        def scaled_loss() -> tuple[Tensor, Any]:
            results = self._forward(x, y, sample_weight, training=True)
            return self.model.optimizer.scale_loss(results[0]), results

        gradients, results = self._compiled(lambda: self._differentiate(scaled_loss))
        count = results[1]
        if self._sums:
            self._has_gradient = [gradient is not None for gradient in gradients]
            for total, value in zip(self._sums, [1.0, *gradients], strict=True):
                if value is not None:
                    total.assign_add(ops.cast(value, "float32") * count)
        elif self.cluster.replica_count == 1:
            self._update(gradients)
        else:
            self._update(self._global_mean(map_arrays(lambda g: g * count, gradients), count))
        return self._record(x, y, sample_weight, *results)

    def test_step(self, data: Nest) -> tuple[Logs, Nest]:
        """Returns the logs and the predictions."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        results = self._compiled(lambda: self._forward(x, y, sample_weight, training=False))
        return self._record(x, y, sample_weight, *results), results[2]

    def _forward(self, x: Nest, y: Nest, sample_weight: Nest, training: bool) -> tuple[Any, ...]:
        """Returns this replica's mean loss, the terms in it, the predictions and their masks."""
        model, replicas = self.model, self.cluster.replica_count
        y_pred = model(x, training=training)
        outputs = keras.tree.flatten(y_pred)
        rows = current_batch.mask
        by_output = keras.tree.flatten(rows) if isinstance(rows, dict) else [rows] * len(outputs)
        masks = list(map(_output_mask, outputs, by_output))
        loss = model._compute_loss(x, y, _with_masks(y_pred, masks), sample_weight, training)
        # Keras has divided by the replica count, unless the loss is a plain sum.
        loss = ops.cast(loss, "float32") * replicas
        if current_batch.totals and model.main_term:
            # The terms of such a loss are already shares of the global means.
            count = ops.maximum(current_batch.totals[model.main_term], 1) / replicas
            return loss, count, y_pred, masks

        real = ops.ones(_loss_shape(outputs[0])) if masks[0] is None else masks[0]
        real = ops.cast(real, "float32")
        reduction = model.loss.reduction if isinstance(model.loss, keras.Loss) else None
        if reduction == "sum":
            real = ops.ones((), "float32")
        elif reduction == "mean_with_sample_weight" and sample_weight is not None:
            real = real * with_rank(ops.cast(sample_weight, "float32"), len(real.shape))
        return loss, ops.sum(real), y_pred, masks

    def _record(self, x: Nest, y: Nest, sample_weight: Nest, *results: Any) -> Logs:
        loss, count, y_pred, masks = results
        for metric in self.model.metrics:
            if metric.name == "loss":
                metric.update_state(loss, sample_weight=count)
        return self.model.compute_metrics(x, y, _with_masks(y_pred, masks), sample_weight)

    def _global_mean(self, sums: Gradients, count: Tensor) -> Gradients:
        count, *present = self._sum_over_replicas([count, *(s for s in sums if s is not None)])
        scale, totals = ops.divide_no_nan(1.0, count), iter(present)
        return map_arrays(lambda _: next(totals) * scale, sums)

    def _update(self, gradients: Gradients) -> None:
        # A task need not read the whole encoder: a tagger leaves the pooler without a gradient.
        pairs = zip(gradients, self.model.trainable_weights, strict=True)
        if not (used := [(gradient, weight) for gradient, weight in pairs if gradient is not None]):
            raise ValueError("The loss depends on no trainable weight. Unfreeze some of the model.")
        self._apply(*map(list, zip(*used, strict=True)))

    def _update_from_sums(self) -> None:
        if not any(self._has_gradient):
            raise ValueError(
                "Gradient accumulation needs `train_step` to call `super().train_step`."
            )
        # Copied, since TensorFlow cannot sum a variable over several workers.
        count, *sums = (ops.copy(ops.convert_to_tensor(total)) for total in self._sums)
        sums = [s if used else None for s, used in zip(sums, self._has_gradient, strict=True)]
        self._update(self._global_mean(sums, count))
        self._clear_sums()

    def _clear_sums(self) -> None:
        for total in self._sums:
            total.assign(ops.zeros(total.shape, "float32"))


def sample_values(weights: list[Tensor]) -> Tensor:
    """Evenly spaced entries of each weight, in one float32 vector."""
    samples = []
    for weight in weights:
        places = np.linspace(0, math.prod(weight.shape) - 1, _SAMPLES_A_WEIGHT).astype("int32")
        samples.append(ops.cast(ops.take(ops.reshape(weight, (-1,)), places), "float32"))
    return ops.concatenate(samples)


def outside_scope(owner: str) -> ValueError:
    return ValueError(
        f"The {owner} was created outside the scope of the strategy or distribution that would run "
        "it. Build the model, with its encoder, and any optimizer or metric objects inside one "
        "`with strategy.scope():`."
    )


def update_metrics(model: keras.Model, y: Nest, y_pred: Nest, sample_weight: Nest) -> None:
    """Updates the compiled metrics, giving masked entries no weight.

    Keras passes no weights to `metrics=`, and those such as `Precision` ignore masks.
    """
    if (compiled := model._compile_metrics) is None:
        return
    if not compiled.built:
        compiled.build(y, y_pred)
    flatten = compiled._flatten_y
    targets, outputs = flatten(y), flatten(y_pred)
    weights = [None] if sample_weight is None else flatten(sample_weight)
    if len(weights) < len(outputs):
        weights = weights[:1] * len(outputs)
    groups = (compiled._flat_metrics, compiled._flat_weighted_metrics)
    for plain, weighted, target, output, weight in zip(
        *groups, targets, outputs, weights, strict=False
    ):
        if (real := get_keras_mask(output)) is not None:
            real = ops.cast(real, "float32")
            weight = real if weight is None else real * with_rank(weight, len(real.shape))
        if plain:
            plain.update_state(target, output, real)
        if weighted:
            weighted.update_state(target, output, weight)


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Adds or removes trailing axes of size 1."""
    extra = len(x.shape) - rank
    return x[(..., *[0] * extra, *[None] * -extra)] if extra else x


def _loss_shape(output: Tensor) -> tuple[Any, ...]:
    return tuple(ops.shape(output))[: max(len(output.shape) - 1, 1)]


def _output_mask(output: Tensor, real_rows: Tensor | None) -> Tensor | None:
    """Combines an output's own Keras mask with the rows that are not filler."""
    own = get_keras_mask(output)
    if real_rows is None or not len(output.shape):
        return own
    if own is not None:
        return ops.cast(own, "bool") & with_rank(real_rows, len(own.shape))
    shape = _loss_shape(output)
    return ops.broadcast_to(with_rank(real_rows, len(shape)), shape)


def _with_masks(y_pred: Nest, masks: list[Tensor | None]) -> Any:
    for output, mask in zip(keras.tree.flatten(y_pred), masks, strict=True):
        set_keras_mask(output, mask)
    return y_pred
