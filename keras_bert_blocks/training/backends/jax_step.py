"""The step on JAX: a pure function of the variables, compiled for each of a few shapes.

Under `keras.distribution` it still sees the whole global batch, and XLA divides the work.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np

from bert_blocks.batches.rows import Batch, GlobalBatch, Nest, Rows, map_arrays
from keras_bert_blocks.layers.common import Tensor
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

_compiled_sample = jax.jit(sample_values)


class JaxRunner(Runner):
    def check_scope(self) -> None:
        if keras.distribution.distribution() not in (None, self.cluster.distribution):
            raise outside_scope("model")

    def needs_static_shapes(self) -> bool:
        return bool(self.cluster.distribution) or self.model.jit_compile

    def fills_batches(self, rows: Rows) -> bool:
        """Plain arrays on one device keep their short last batch, as in Keras."""
        return self.needs_static_shapes() and (rows.ragged or bool(self.cluster.distribution))

    def build(self, global_batch: GlobalBatch, training: bool) -> None:
        super().build(global_batch, training)
        # A step reuses these variables' memory, so nothing else may share it.
        for variable in self._updated() if training else ():
            place = variable.value.sharding if self.cluster.distribution else None
            variable.assign(jax.device_put(variable.value, place, may_alias=False))

    def _build_metrics(self, batch: Batch) -> None:
        if not self.model.built:
            self.model(batch.x, training=False)
        with keras.StatelessScope():  # Variables get their values at its end, outside the trace.
            jax.eval_shape(super()._build_metrics, batch)

    def sample_weights(self) -> np.ndarray:
        return np.asarray(_compiled_sample(_values(self.model.weights)))

    def _updated(self) -> list[keras.Variable]:
        return [*self.model.trainable_variables, *self.model.optimizer.variables, *self._sums]

    def _others(self) -> list[keras.Variable]:
        model = self.model
        return [
            *model.non_trainable_variables,
            *model.metrics_variables,
            *model.outside_variables(),
        ]

    def _execute(self, step: Step) -> tuple[Logs, Nest]:
        kind, (batch,) = step.kind, step.batches
        if not self.model.built:
            self.model(batch.x, training=False)
        # A distiller gains metrics when it is first given targets.
        if (key := (kind, len(self.model.metrics_variables))) not in self._functions:
            self._functions[key] = self._pure_step(kind)
        function, given_up, kept = self._functions[key]
        (logs, outputs), changes = function(_values(given_up), _values(kept), batch)
        _assign([*given_up, *kept], changes)
        return logs, [outputs]

    def _pure_step(self, kind: StepKind) -> tuple[Any, list[keras.Variable], list[keras.Variable]]:
        """Returns the function, the variables whose memory it reuses, and its other variables."""
        given_up, kept = [], [*self.model.trainable_variables, *self._others()]
        if kind in ("train", "update"):
            given_up, kept = self._updated(), self._others()

        def step(old: list[Tensor], others: list[Tensor], batch: Batch) -> Any:
            run = functools.partial(self._on_replica, kind, batch)
            results, changes = _stateless([*given_up, *kept], [*old, *others], run)
            return self._on_every_device(results), dict(enumerate(old)) | changes

        return jax.jit(step, donate_argnums=0) if self.model.jit_compile else step, given_up, kept

    def to_device(self, batches: list[Batch]) -> list[Batch]:
        if (distribution := self.cluster.distribution) is None:
            return jax.device_put(batches)

        def shared_out(array: np.ndarray) -> Tensor:
            layout = distribution.get_data_layout(array.shape).backend_layout
            return jax.make_array_from_callback(array.shape, layout, array.__getitem__)

        return map_arrays(shared_out, batches)

    def _on_every_device(self, results: T) -> T:
        """A process can read only its own devices, and each one needs all of the results."""
        if not self.cluster.is_multi_worker:
            return results
        mesh = self.cluster.distribution.device_mesh.backend_mesh
        whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        return jax.lax.with_sharding_constraint(results, whole)

    def _differentiate(self, function: Callable[[], tuple[Tensor, T]]) -> tuple[Gradients, T]:
        weights = self.model.trainable_weights
        others = [*self.model.optimizer.variables, *self._others()]
        other_values, used = _values(others), [False] * len(weights)

        # JAX gives zeros for a weight that the loss ignores, and weight decay would shrink it.
        # This identity function's backward pass tells those from real zeros.
        def note_used(_: None, gradients: list[Any]) -> tuple[Gradients]:
            used[:] = [not isinstance(g, jax.custom_derivatives.SymbolicZero) for g in gradients]
            return (only_used(gradients),)

        def only_used(gradients: list[Any]) -> Gradients:
            return [g if is_used else None for g, is_used in zip(gradients, used, strict=True)]

        watched = jax.custom_vjp(lambda values: values)
        watched.defvjp(lambda xs: ([x.value for x in xs], None), note_used, symbolic_zeros=True)

        def loss_of(values: list[Tensor]) -> tuple[Tensor, Any]:
            values = [*other_values, *watched(values)]
            (loss, results), changes = _stateless([*others, *weights], values, function)
            return loss, (results, changes)

        gradients, (results, changes) = jax.grad(loss_of, has_aux=True)(_values(weights))
        _assign([*others, *weights], changes)
        return only_used(gradients), results

    def _apply(self, gradients: list[Tensor], weights: list[keras.Variable]) -> None:
        """Only in its stateless form can Keras's loss scaling be traced by JAX."""
        optimizer, trainable = self.model.optimizer, self.model.trainable_variables
        by_id = dict(zip(map(id, weights), gradients, strict=True))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Gradients do not exist")
            new_weights, new_state = optimizer.stateless_apply(
                _values(optimizer.variables),
                [by_id.get(id(v)) for v in trainable],
                _values(trainable),
            )
        _assign([*trainable, *optimizer.variables], dict(enumerate([*new_weights, *new_state])))


def _stateless(variables: list[Any], values: list[Any], run: Callable[[], T]) -> tuple[T, Any]:
    """Calls `run` as if `variables` held `values`. Also returns what it assigned, by index."""
    with keras.StatelessScope(zip(variables, values, strict=True), collect_losses=True) as scope:
        before = list(map(scope.get_current_value, variables))
        results = run()
    after = enumerate(map(scope.get_current_value, variables))
    return results, {index: value for index, value in after if value is not before[index]}


def _values(variables: list[keras.Variable]) -> list[Tensor]:
    return [variable.value for variable in variables]


def _assign(variables: list[keras.Variable], changes: dict[int, Tensor]) -> None:
    for index, value in changes.items():
        variables[index].assign(value)
