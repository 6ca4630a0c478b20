"""One step on one replica, made to give the same update however the batch is shared out.

Stock Keras averages each replica's mean loss, and clips and checks for overflow before the
gradients are added up. Here the order is:

1. Each replica takes the gradient of its mean loss, and multiplies it by the number of terms in
   that mean. Accumulation adds these up locally, without communication.
2. One all-reduce sums the gradients and the counts. Their ratio is the global batch's gradient.
3. Every replica, now holding the same numbers, checks for overflow, clips and updates.
"""

import inspect
import threading
from typing import Any

import keras
import tensorflow as tf

from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.training import keras_internals
from keras_bert_blocks.training.optimizer import densify

#: `.mask` is false for the rows that only fill out this replica's batch. Each replica has its own
#: thread, and passing it here lets subclasses override the steps with Keras's signatures.
current_batch = threading.local()


def train_step(model: Any, data: Any, accumulator: Any = None) -> Any:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    variables = model.trainable_weights
    _count_terms()

    def forward_and_backward() -> Any:
        with tf.GradientTape() as tape:
            y_pred, masks, loss, count = _forward(model, x, y, sample_weight, training=True)
            scaled_loss = model.optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled_loss, [variable.value for variable in variables])
        return y_pred, masks, loss, count, [densify(gradient) for gradient in gradients]

    # XLA cannot compile the collectives below on every device, so only this part is compiled.
    y_pred, masks, loss, count, gradients = compiled(model, forward_and_backward)()
    if accumulator is not None:
        accumulator.add(gradients, count)
    elif replica_count() == 1:
        apply_reduced(model.optimizer, gradients, variables)
    else:
        totals = [g if g is None else g * count for g in gradients]
        apply_reduced(model.optimizer, _global_mean(totals, count), variables)
    return _record(model, x, y, _with_masks(y_pred, masks), sample_weight, loss, count)


def test_step(model: Any, data: Any) -> tuple[Any, Any]:
    """Returns the logs and the predictions."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    _count_terms()
    y_pred, masks, loss, count = compiled(
        model, lambda: _forward(model, x, y, sample_weight, training=False)
    )()
    return _record(model, x, y, _with_masks(y_pred, masks), sample_weight, loss, count), y_pred


def replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def _count_terms() -> None:
    """For `SeveralLosses`: sets `.totals` to each term's real rows in the whole global batch."""
    masks = getattr(current_batch, "mask", None)
    if isinstance(masks, dict):
        counts = {name: tf.reduce_sum(tf.cast(mask, tf.float32)) for name, mask in masks.items()}
        if replica_count() > 1:
            counts = tf.distribute.get_replica_context().all_reduce("SUM", counts)
        current_batch.totals = counts


def compiled(model: Any, function: Any) -> Any:
    if model.jit_compile and tf.distribute.has_strategy():
        return tf.function(function, jit_compile=True, autograph=False)
    return function  # Without a strategy, the whole step is compiled around it.


def _forward(
    model: Any, x: Any, y: Any, sample_weight: Any, training: bool
) -> tuple[Any, list[Tensor | None], Tensor, Tensor]:
    """Returns the predictions, their masks, this replica's mean loss, and that mean's weight."""
    y_pred = model(x, training=training)
    outputs = tf.nest.flatten(y_pred)
    rows = getattr(current_batch, "mask", None)
    by_output = tf.nest.flatten(rows) if isinstance(rows, dict) else [rows] * len(outputs)
    masks = list(map(_output_mask, outputs, by_output))
    takes_training = "training" in inspect.signature(model.compute_loss).parameters
    extra = {"training": training} if takes_training else {}
    loss = model.compute_loss(x, y, _with_masks(y_pred, masks), sample_weight, **extra)
    # Keras has divided by the replica count, unless the loss is a plain sum.
    loss = tf.cast(loss, tf.float32) * replica_count()
    if isinstance(rows, dict):  # Its terms are already shares of the global means.
        weight = current_batch.totals[model._main_term]
        return y_pred, masks, loss, tf.maximum(weight, 1) / replica_count()

    real = tf.ones(_loss_shape(outputs[0])) if masks[0] is None else tf.cast(masks[0], tf.float32)
    reduction = getattr(model.loss, "reduction", None)
    if reduction == "sum":
        real = tf.ones(())
    elif reduction == "mean_with_sample_weight" and sample_weight is not None:
        real *= _align(tf.cast(sample_weight, tf.float32), real.shape.rank)
    return y_pred, masks, loss, tf.reduce_sum(real)


def _loss_shape(output: Tensor) -> Tensor:
    return tf.shape(output)[: max(output.shape.rank - 1, 1)]


def _align(x: Tensor, rank: int) -> Tensor:
    """Adds or removes trailing axes of size 1."""
    if x.shape.rank > rank:
        return tf.squeeze(x, list(range(rank, x.shape.rank)))
    return x[(..., *[None] * (rank - x.shape.rank))]


def _output_mask(output: Tensor, real_rows: Tensor | None) -> Tensor | None:
    """Combines an output's own Keras mask with the rows that are not filler."""
    own = keras_internals.get_mask(output)
    if real_rows is None or not output.shape.rank:
        return own
    if own is not None:
        return tf.cast(own, tf.bool) & _align(real_rows, own.shape.rank)
    return tf.broadcast_to(_align(real_rows, max(output.shape.rank - 1, 1)), _loss_shape(output))


def _with_masks(y_pred: Any, masks: list[Tensor | None]) -> Any:
    for output, mask in zip(tf.nest.flatten(y_pred), masks, strict=True):
        keras_internals.set_mask(output, mask)
    return y_pred


def _record(
    model: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any, loss: Tensor, count: Tensor
) -> dict[str, Tensor]:
    for metric in model.metrics:
        if metric.name == "loss":
            metric.update_state(loss, sample_weight=count)
    return model.compute_metrics(x, y, y_pred, sample_weight)


def _global_mean(totals: list[Tensor | None], count: Tensor) -> list[Tensor | None]:
    present = [total for total in totals if total is not None]
    count, *sums = tf.distribute.get_replica_context().all_reduce("SUM", [count, *present])
    scale = tf.math.divide_no_nan(1.0, count)
    means = (total * scale for total in sums)
    return [total if total is None else next(means) for total in totals]


class Accumulator:
    """Each replica's running gradient total. Create it inside the strategy's scope."""

    def __init__(self, variables: list[keras.Variable]) -> None:
        self._variables = variables
        self._totals = [self._local_variable(variable.shape) for variable in variables]
        self._count = self._local_variable(())
        self._has_gradient = [False] * len(variables)

    @staticmethod
    def _local_variable(shape: Any) -> tf.Variable:
        return tf.Variable(
            lambda: tf.zeros(shape),
            trainable=False,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )

    def add(self, gradients: list[Tensor | None], count: Tensor) -> None:
        self._has_gradient = [gradient is not None for gradient in gradients]
        self._count.assign_add(count)
        for total, gradient in zip(self._totals, gradients, strict=True):
            if gradient is not None:
                total.assign_add(tf.cast(gradient, tf.float32) * count)

    def apply(self, optimizer: Any) -> None:
        if not any(self._has_gradient):
            raise ValueError(
                "Gradient accumulation needs `train_step` to call `super().train_step`."
            )
        used = zip(self._totals, self._has_gradient, strict=True)
        totals = [total.read_value() if has_gradient else None for total, has_gradient in used]
        apply_reduced(optimizer, _global_mean(totals, self._count.read_value()), self._variables)
        self.clear()

    def clear(self) -> None:
        for total in (self._count, *self._totals):
            total.assign(tf.zeros(total.shape))


def apply_reduced(optimizer: Any, gradients: list[Tensor | None], variables: list[Any]) -> None:
    """Applies gradients that are already the same on every replica."""
    # A task need not read the whole encoder: a tagger leaves the pooler without a gradient.
    used = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
    if not used:
        raise ValueError("The loss depends on no trainable weight. Unfreeze some of the model.")
    gradients, variables = map(list, zip(*used, strict=True))
    if not tf.distribute.has_strategy():
        optimizer.apply(gradients, variables)
    elif isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        _apply_if_finite(optimizer, gradients, variables)
    else:
        with _AlreadyReduced(tf.distribute.get_replica_context()):
            optimizer.apply(gradients, variables)


def _apply_if_finite(optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
    """`LossScaleOptimizer.apply`, without the second all-reduce that it would lead to."""

    def update(gradients: list[Tensor]) -> None:
        apply_reduced(optimizer.inner_optimizer, gradients, variables)

    # An update synchronizes the replicas, which TensorFlow forbids inside a replica's `cond`.
    def across_replicas(strategy: Any, gradients: Any, finite: Any) -> None:
        def update_all() -> None:
            strategy.extended.call_for_each_replica(update, args=(gradients,))

        tf.cond(strategy.experimental_local_results(finite)[0], update_all, lambda: None)

    scale = tf.identity(optimizer.dynamic_scale.value)
    finite = optimizer.check_finite(gradients)
    unscaled = [gradient / scale for gradient in gradients]
    tf.distribute.get_replica_context().merge_call(across_replicas, args=(unscaled, finite))

    good_steps = (optimizer.step_counter + 1) * tf.cast(finite, optimizer.step_counter.dtype)
    grow = good_steps >= optimizer.dynamic_growth_steps
    optimizer.dynamic_scale.assign(scale * tf.where(finite, tf.where(grow, 2.0, 1.0), 0.5))
    optimizer.step_counter.assign(tf.where(grow, 0 * good_steps, good_steps))


class _AlreadyReduced(tf.distribute.ReplicaContext):
    """The same replica, for an optimizer that would otherwise all-reduce the gradients again."""

    def __init__(self, outer: tf.distribute.ReplicaContext) -> None:
        replica = outer.replica_id_in_sync_group
        number = tf.get_static_value(replica)
        super().__init__(outer.strategy, replica if number is None else int(number))
        self._outer = outer

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return value

    def merge_call(self, merge_fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._outer:
            return self._outer.merge_call(merge_fn, args, kwargs)
