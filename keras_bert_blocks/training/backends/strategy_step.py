"""The step under a `tf.distribute` strategy: on several devices, machines or TPU cores."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bert_blocks.batches.rows import Batch, Nest
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.training.backends.tensorflow_step import TensorFlowRunner
from keras_bert_blocks.training.cluster import StrategyCluster
from keras_bert_blocks.training.step import Logs, StepKind, T

_TPU = tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy


class StrategyRunner(TensorFlowRunner):
    cluster: StrategyCluster

    def needs_static_shapes(self) -> bool:
        return self.model.jit_compile or isinstance(self.cluster.strategy, _TPU)

    def check_scope(self) -> None:
        if isinstance(self.cluster.strategy, tf.distribute.experimental.ParameterServerStrategy):
            raise ValueError("ParameterServerStrategy is not supported. Use a mirrored strategy.")
        super().check_scope()

    def separate_dropout(self) -> None:
        weights = {id(weight) for weight in self.model.weights}
        seeds = [seed.value for seed in self.model.variables if id(seed) not in weights]
        if self.cluster.replica_count == 1 or not seeds:
            return
        starts = self.cluster.on_chief(lambda: [seed.numpy() for seed in seeds])

        def shift() -> None:  # Mirrored seeds would all drop the same units.
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            for seed, start in zip(seeds, starts, strict=True):
                seed.assign(start + tf.cast([replica, 0], seed.dtype))

        @tf.function(autograph=False)
        def shift_all() -> None:  # A TPU's program is named after it, so it cannot be a lambda.
            self.cluster.strategy.run(shift)

        shift_all()

    def _on_replicas(self, kind: StepKind, batches: list[Batch]) -> tuple[Logs, Nest]:
        strategy = self.cluster.strategy
        logs, outputs = strategy.run(
            lambda batch: self._on_replica(kind, batch), args=(self.cluster.per_replica(batches),)
        )
        if logs and self.cluster.replica_count > 1:
            # Read here, outside the replicas, a metric covers all of them.
            logs = strategy.experimental_local_results(logs)[0] | self.model.get_metrics_result()
        return logs, strategy.experimental_local_results(outputs)

    def _compiled(self, function: Callable[[], T]) -> T:
        """XLA cannot compile collectives on every device, so it gets only this part of a step."""
        if self.model.jit_compile:
            function = tf.function(function, jit_compile=True, autograph=False)
        return function()

    def _sum_over_replicas(self, tensors: T) -> T:
        if self.cluster.replica_count == 1:
            return tensors
        return tf.distribute.get_replica_context().all_reduce("SUM", tensors)

    def _apply(self, gradients: list[Tensor], weights: list[keras.Variable]) -> None:
        """As Keras would, but without summing the gradients over the replicas a second time."""
        optimizer = self.model.optimizer

        def update(optimizer: Any, gradients: list[Tensor]) -> None:
            with _AlreadyReduced(tf.distribute.get_replica_context()):
                optimizer.apply(gradients, weights)

        # An update synchronizes the replicas, which TensorFlow forbids inside a replica's `cond`.
        def update_if(strategy: Any, finite: Any, gradients: Any) -> None:
            def update_all() -> None:
                arguments = optimizer.inner_optimizer, gradients
                strategy.extended.call_for_each_replica(update, arguments)

            tf.cond(strategy.experimental_local_results(finite)[0], update_all, lambda: None)

        if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            update(optimizer, gradients)
            return
        scale = tf.identity(optimizer.dynamic_scale.value)
        finite = optimizer.check_finite(gradients)
        unscaled = [gradient / scale for gradient in gradients]
        tf.distribute.get_replica_context().merge_call(update_if, args=(finite, unscaled))

        good_steps = (optimizer.step_counter + 1) * tf.cast(finite, optimizer.step_counter.dtype)
        grow = good_steps >= optimizer.dynamic_growth_steps
        optimizer.dynamic_scale.assign(scale * tf.where(finite, tf.where(grow, 2.0, 1.0), 0.5))
        optimizer.step_counter.assign(tf.where(grow, 0 * good_steps, good_steps))


class _AlreadyReduced(tf.distribute.ReplicaContext):
    """The same replica, except that its all-reduce does nothing."""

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
