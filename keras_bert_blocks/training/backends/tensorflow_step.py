"""The step on TensorFlow: traced once, for batches of any shape."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from bert_blocks.batches.rows import Batch, GlobalBatch, Nest, map_arrays
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.training.optimizer import densify
from keras_bert_blocks.training.step import (
    Gradients,
    Logs,
    Runner,
    Step,
    StepKind,
    T,
    outside_scope,
    sample_values,
)


class TensorFlowRunner(Runner):
    """On one device. `CpuRunner` adds what suits a CPU, and `StrategyRunner` runs on several."""

    _checked: object = None

    def check_scope(self) -> None:
        model, current = self.model, tf.distribute.get_strategy()
        # Listing the variables would add a tenth to the time of a small call.
        optimizer = model.optimizer if model.compiled else None
        if self._checked == (situation := (current, optimizer)):
            return
        strategy = self.cluster.strategy or current
        if tf.distribute.has_strategy() and current is not self.cluster.strategy:
            raise outside_scope("model")
        owners = {
            "model": model.variables,
            "optimizer": optimizer.variables if optimizer else (),
            "metrics": model.metrics_variables,
        }
        for owner, variables in owners.items():
            if not all(strategy.extended.variable_created_in_scope(v.value) for v in variables):
                raise outside_scope(owner)
        self._checked = situation if model.built else None

    def _differentiate(self, function: Callable[[], tuple[Tensor, T]]) -> tuple[Gradients, T]:
        with tf.GradientTape() as tape:
            loss, results = function()
        gradients = tape.gradient(loss, [weight.value for weight in self.model.trainable_weights])
        return list(map(densify, gradients)), results

    def _on_replicas(self, kind: StepKind, batches: list[Batch]) -> tuple[Logs, Nest]:
        logs, outputs = self._on_replica(kind, batches[0])
        return logs, [outputs]

    def to_device(self, batches: list[Batch]) -> list[Batch]:
        return map_arrays(tf.constant, batches)

    def _execute(self, step: Step) -> tuple[Logs, Nest]:
        if self.model.run_eagerly:
            return self._on_replicas(step.kind, step.batches)
        tensors = [tensor for tensor in tf.nest.flatten(step.batches) if tensor is not None]
        return self._function(step.kind, step.global_batch, step.batches[0])(*tensors)

    def _function(self, kind: StepKind, global_batch: GlobalBatch, batch: Batch) -> Any:
        """Finds the traced function for batches like this one.

        Signatures leave out whatever may differ between workers: if one traced again by itself,
        its collectives would get new keys and every worker would wait for ever.
        """
        specs = _specs(batch, global_batch)
        # The batch's nesting, with a string in the place of each array.
        layout = map_arrays(lambda array: f"{array.dtype} of rank {array.ndim}", batch)
        key = (
            kind,
            repr(layout),
            tuple(specs) if global_batch.size else None,
        )
        known, _, function = self._functions.get(key, (specs, None, None))
        if function is not None and all(map(tf.TensorSpec.is_subtype_of, specs, known)):
            return function
        specs = [a.most_specific_common_supertype([b]) for a, b in zip(specs, known, strict=True)]
        layouts = [layout] * len(self.cluster.local_replicas)

        def run(*tensors: Any) -> Any:
            values = iter(tensors)
            leaves = [leaf and next(values) for leaf in tf.nest.flatten(layouts)]
            return self._on_replicas(kind, tf.nest.pack_sequence_as(layouts, leaves))

        # Under a strategy, `_compiled` takes the part of the step that has no collectives.
        xla = self.model.jit_compile and self.cluster.strategy is None
        function = tf.function(run, specs * len(layouts), autograph=False, jit_compile=xla or None)
        # Called as a concrete function, it is faster and cannot be traced again.
        self._functions[key] = specs, function, function.get_concrete_function()
        return self._functions[key][2]

    def sample_weights(self) -> np.ndarray:
        """Traced, since a few eager ops for each weight would double the time of a small call."""
        if "sample" not in self._functions:
            weights = self.model.weights
            traced = tf.function(lambda: sample_values(weights), autograph=False)
            self._functions["sample"] = traced.get_concrete_function()
        return self._functions["sample"]().numpy()

    def call(self, method: Callable[..., T], *arguments: Any) -> T:
        """Traces `method` once for any batch and length.

        The arguments are dicts of tensors. Those of rank 4 are `[B, N, L, H / N]`.
        """

        def spec(x: Nest) -> tf.TensorSpec:
            shape = [None, x.shape[1], None, x.shape[3]] if x.ndim == 4 else [None] * x.ndim
            return tf.TensorSpec(shape, x.dtype)

        key = method.__name__, *(tuple(argument) for argument in arguments)
        if key not in self._functions:
            traced = tf.function(method, autograph=False)
            specs = tf.nest.map_structure(spec, arguments)
            self._functions[key] = specs, traced, traced.get_concrete_function(*specs)
        return self._functions[key][2](*tf.nest.map_structure(tf.convert_to_tensor, arguments))


def _specs(batch: Batch, global_batch: GlobalBatch) -> list[tf.TensorSpec]:
    """Leaves open the axes whose sizes vary from batch to batch."""
    specs = []
    for field, nest in zip(Batch._fields, batch, strict=True):
        for array in tf.nest.flatten(nest):
            if array is not None:
                free = (
                    0
                    if global_batch.size
                    else array.ndim
                    if field == "x" and global_batch.rows.ragged
                    else 1
                )
                specs.append(tf.TensorSpec([None] * free + [*array.shape[free:]], array.dtype))
    return specs
