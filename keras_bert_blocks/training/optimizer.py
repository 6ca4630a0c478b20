"""BERT's optimizer recipe."""

from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from bert_blocks import checks
from keras_bert_blocks.layers.common import Tensor, serializable
from keras_bert_blocks.layers.depths import depths_of

#: A number, or a schedule that gives one for each update.
Rate: TypeAlias = float | keras.optimizers.schedules.LearningRateSchedule

# The token table uses this share of Adam's epsilon. A rare token's gradient is about as small as
# the full epsilon, which would slow its learning and cost a point of F1 on CoNLL. Other weights
# need the full epsilon, so that rounding noise does not move them.
_TABLE_EPSILON = 0.01


class Steering(NamedTuple):
    """How one weight learns unlike the rest."""

    #: Its rate, as a multiple of theirs.
    speed: float
    #: `[columns, columns]`. Its gradient is multiplied by this, so that columns learn together.
    sharing: np.ndarray


def create_optimizer(
    learning_rate: Rate = 5e-5,
    *,
    total_steps: int | None = None,
    warmup: float = 0.1,
    weight_decay: float = 0.01,
    clip_norm: float | None = 1.0,
    layer_decay: float | None = None,
    gradient_accumulation_steps: int | None = None,
    algorithm: str = "adamw",
    use_ema: bool = False,
    ema_momentum: float = 0.99,
) -> keras.optimizers.Optimizer:
    """AdamW with warm-up, linear decay and clipping, and no weight decay on biases and norms.

    Args:
        learning_rate: The peak rate. A Keras schedule is used as it is.
        total_steps: The updates over which the rate rises and falls to zero. Left out, a task
            model or a `DistributedModel` counts them in `fit`; other models keep the peak rate.
        warmup: The share of the updates over which the rate rises.
        weight_decay: Decoupled decay on matrices.
        clip_norm: The largest global gradient norm, or `None`.
        layer_decay: Each encoder layer's rate is this times the rate of the layer above it.
        gradient_accumulation_steps: Batches that make one update.
        algorithm: `"adamw"`, or `"lamb"` for pretraining on large batches, as ALBERT was. LAMB
            scales each matrix's step to the matrix, and wants a rate some ten times higher.
        use_ema: Whether `fit` ends by giving each weight its moving average, as in Keras.
        ema_momentum: The share of that average that each update keeps.

    Example:

    ```python
    optimizer = create_optimizer(3e-5, total_steps=1000, layer_decay=0.9)
    ```
    """
    checks.check_choice("algorithm", algorithm, ["adamw", "lamb"])
    return (BertLamb if algorithm == "lamb" else BertAdamW)(
        learning_rate=learning_rate,
        total_steps=total_steps,
        warmup=warmup,
        layer_decay=layer_decay,
        weight_decay=weight_decay,
        global_clipnorm=clip_norm,
        gradient_accumulation_steps=gradient_accumulation_steps,
        use_ema=use_ema,
        ema_momentum=ema_momentum,
    )


@serializable
class BertAdamW(keras.optimizers.AdamW):
    """See `create_optimizer`.

    The schedule multiplies a rate variable instead of replacing it, so callbacks can still set
    `learning_rate`, and a second `fit` can start a new schedule without tracing again.
    """

    def __init__(
        self,
        learning_rate: Rate = 5e-5,
        total_steps: int | None = None,
        warmup: float = 0.1,
        layer_decay: float | None = None,
        **kwargs: Any,
    ) -> None:
        if not callable(learning_rate):
            learning_rate = float(learning_rate)
            checks.check_fraction("learning_rate", learning_rate)
        checks.check_fraction("warmup", warmup)
        if total_steps is not None:
            checks.check_integer("total_steps", total_steps)
        if layer_decay is not None and not 0 < layer_decay <= 1:
            raise ValueError(
                f"`layer_decay` must be above 0 and at most 1. Received: {layer_decay}"
            )
        super().__init__(learning_rate=learning_rate, **kwargs)
        self._has_own_schedule = callable(learning_rate)
        self.total_steps = total_steps
        self.warmup = warmup
        self.layer_decay = layer_decay
        #: By the index of a weight. It is not saved, and is read when a step is traced.
        self.steering: dict[int, Steering] = {}
        # The first update of the schedule, and its length. A length of 0 means a constant rate.
        # "int" is int64 on TensorFlow, which keeps int32 variables on the host, out of XLA's reach
        # on a GPU. It is int32 on JAX, which has no int64 by default.
        self._span = self.add_variable((2,), dtype="int", name="schedule_span")
        if total_steps:
            self.plan(total_steps)

    def plan(self, steps: int | None, restart: bool = True) -> None:
        """Spreads the schedule over `steps` updates, unless the user has fixed one.

        Args:
            steps: 0 gives a constant rate, even with `total_steps`. `None` leaves the schedule to
                `total_steps`, and without those the rate is constant too.
            restart: Whether the schedule starts at the next update, or where it started before.
        """
        if self._has_own_schedule:
            self._span.assign([0, 0])
        elif self.total_steps:
            self._span.assign([0, 0 if steps == 0 else self.total_steps])
        else:
            start = ops.convert_to_numpy(self.iterations) if restart else self._span.numpy()[0]
            self._span.assign([int(start), steps or 0])

    def _share_of_peak(self) -> Tensor:
        """The schedule's factor for the next update, which rises to 1 and falls to 0."""
        span = ops.convert_to_tensor(self._span)
        done, total = ops.cast(self.iterations - span[0], "float32"), ops.cast(span[1], "float32")
        warmup = ops.floor(total * self.warmup + 0.5)
        rising = (done + 1) / ops.maximum(warmup, 1)
        falling = (total - done) / ops.maximum(total - warmup, 1)
        return ops.where(total > 0, ops.clip(ops.minimum(rising, falling), 0, 1), 1.0)

    @property
    def learning_rate(self) -> Tensor:
        """The rate of the next update."""
        return ops.cast(super().learning_rate, "float32") * self._share_of_peak()

    @learning_rate.setter
    def learning_rate(self, value: Rate) -> None:
        if callable(value):
            self._has_own_schedule = True
            self.plan(None)
        else:
            value = self._peak_for(float(value))
        keras.optimizers.AdamW.learning_rate.fset(self, value)

    def _peak_for(self, rate: float) -> float:
        """The peak at which the next update has this rate, so that callbacks can scale the rate.

        Before the first update the warm-up is at a hundredth or so, and a rate above the present
        one is meant as the new peak.
        """
        has_begun = int(ops.convert_to_numpy(self.iterations)) > self._span.numpy()[0]
        if not has_begun and rate > float(self.learning_rate) * 1.001:
            return rate
        return rate / (float(self._share_of_peak()) or 1)

    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._is_matrix = [len(v.shape) >= 2 and not v.name.endswith("_bias") for v in variables]
        self._is_table = list(map(is_token_table, variables))
        self._depths = depths_of(variables)

    def _use_weight_decay(self, variable: keras.Variable) -> bool:
        """Biases and norms never decay, whatever else the user has excluded."""
        is_matrix = self._is_matrix[self._get_variable_index(variable)]
        return is_matrix and super()._use_weight_decay(variable)

    def apply(
        self, grads: list[Tensor], trainable_variables: list[keras.Variable] | None = None
    ) -> None:
        super().apply([densify(gradient) for gradient in grads], trainable_variables)

    def _clip_gradients(self, grads: list[Tensor]) -> list[Tensor]:
        if keras.backend.backend() == "torch" and self.global_clipnorm:
            from keras_bert_blocks.training import torch_update

            return torch_update.clipped(grads, self.global_clipnorm)
        if keras.backend.backend() != "tensorflow" or not self.global_clipnorm:
            return super()._clip_gradients(grads)
        import tensorflow as tf

        # TensorFlow's clipping reads the gradients once for the norm, and Keras's three times.
        return tf.clip_by_global_norm(grads, self.global_clipnorm)[0]

    def _all_reduce_sum_gradients(
        self, pairs: list[tuple[Tensor, Tensor]]
    ) -> list[tuple[Tensor, Tensor]]:
        """Skipped on one device, since TensorFlow 2.20's all-reduce never frees the weights."""
        import tensorflow as tf

        return super()._all_reduce_sum_gradients(pairs) if tf.distribute.has_strategy() else pairs

    def _apply_weight_decay(self, variables: list[keras.Variable]) -> None:
        """Does nothing: `update_step` decays a weight in one pass, where Keras takes three."""

    def _speed(self, index: int) -> float:
        """The rate of a weight, as a multiple of the optimizer's."""
        steering = self.steering.get(index)
        return (self.layer_decay or 1.0) ** self._depths[index] * (
            steering.speed if steering else 1
        )

    def _steered(self, gradient: Tensor, index: int) -> Tensor:
        if steering := self.steering.get(index):
            return ops.matmul(gradient, ops.cast(steering.sharing, gradient.dtype))
        return gradient

    def _epsilon(self, index: int) -> float:
        return self.epsilon * (_TABLE_EPSILON if self._is_table[index] else 1)

    def _backend_update_step(
        self, grads: list[Tensor], trainable_variables: list[keras.Variable], learning_rate: Tensor
    ) -> None:
        """On PyTorch, does what `update_step` does for all the weights together."""
        is_plain = type(self).update_step is BertAdamW.update_step and not self.amsgrad
        is_float32 = all(variable.dtype == "float32" for variable in trainable_variables)
        if not (keras.backend.backend() == "torch" and is_plain and is_float32):
            super()._backend_update_step(grads, trainable_variables, learning_rate)
            return
        from keras_bert_blocks.training import torch_update

        if self.weight_decay:
            matrices = [each.value for each in trainable_variables if self._use_weight_decay(each)]
            torch_update.decay(matrices, 1 - learning_rate * self.weight_decay)
        indices = list(map(self._get_variable_index, trainable_variables))
        torch_update.adam(
            [variable.value for variable in trainable_variables],
            list(map(self._steered, grads, indices)),
            [self._momentums[index].value for index in indices],
            [self._velocities[index].value for index in indices],
            rate=self._corrected(learning_rate),
            speeds=list(map(self._speed, indices)),
            epsilons=list(map(self._epsilon, indices)),
            betas=(self.beta_1, self.beta_2),
        )

    def _advance_moments(
        self, gradient: Tensor, variable: keras.Variable
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the update's number, and the new running means of the gradient and its square."""
        index = self._get_variable_index(variable)
        momentum, velocity = self._momentums[index], self._velocities[index]
        dtype = "float64" if momentum.dtype == "float64" else "float32"
        gradient, mean, square = (ops.cast(x, dtype) for x in (gradient, momentum, velocity))
        mean = mean + (gradient - mean) * (1 - self.beta_1)
        square = square + (ops.square(gradient) - square) * (1 - self.beta_2)
        self.assign(momentum, mean)
        self.assign(velocity, square)
        return ops.cast(self.iterations + 1, dtype), mean, square

    def _corrected(self, rate: Tensor) -> Tensor:
        """Scales the rate by Adam's bias correction, for the moments' start at zero."""
        step = ops.cast(self.iterations + 1, rate.dtype)
        return rate * ops.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step)

    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        decay = self.weight_decay if self.weight_decay and self._use_weight_decay(variable) else 0
        kept = ops.cast(1 - learning_rate * decay, variable.dtype) if decay else 1.0
        index = self._get_variable_index(variable)
        gradient, epsilon = self._steered(gradient, index), self._epsilon(index)
        if (speed := self._speed(index)) != 1:
            learning_rate = learning_rate * speed
        if decay:
            self.assign(variable, variable * kept)
        if keras.backend.backend() != "tensorflow" or self.amsgrad or variable.dtype != "float32":
            _, mean, square = self._advance_moments(gradient, variable)
            if self.amsgrad:
                square = ops.maximum(square, self._velocity_hats[index])
                self.assign(self._velocity_hats[index], square)
            rate = self._corrected(ops.cast(learning_rate, mean.dtype))
            self.assign_sub(variable, rate * mean / (ops.sqrt(square) + epsilon))
            return
        import tensorflow as tf

        # The same arithmetic as above, in one kernel instead of a dozen passes over memory.
        step = tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=learning_rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=epsilon,
            grad=gradient,
        )

    def get_config(self) -> dict[str, Any]:
        names = ("total_steps", "warmup", "layer_decay")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


@serializable
class BertLamb(BertAdamW):
    """LAMB (You et al., 2020), with the same schedule.

    Unlike `keras.optimizers.Lamb`, and like the paper and ALBERT's code, it counts weight decay as
    part of the step that is scaled, and does not scale the steps of biases and norms.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"epsilon": 1e-6, **kwargs})

    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        step, mean, square = self._advance_moments(gradient, variable)
        weights = ops.cast(variable, mean.dtype)
        mean, square = mean / (1 - self.beta_1**step), square / (1 - self.beta_2**step)
        update = mean / (ops.sqrt(square) + self.epsilon)
        if self._use_weight_decay(variable):
            update += (self.weight_decay or 0) * weights
            size, length = (ops.sqrt(ops.sum(ops.square(x))) for x in (weights, update))
            update *= ops.where(size * length > 0, size / length, 1.0)
        rate = ops.cast(learning_rate * self._speed(self._get_variable_index(variable)), mean.dtype)
        self.assign_sub(variable, update * rate)


def is_token_table(weight: keras.Variable) -> bool:
    return weight.path.endswith("token_embedding/embeddings")


def densify(gradient: Tensor | None) -> Tensor | None:
    """Merges the repeated rows of a sparse gradient, which Keras would square one by one."""
    if keras.backend.backend() != "tensorflow" or gradient is None:
        return gradient
    import tensorflow as tf

    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])


@serializable
class PerUpdateSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """Keeps a schedule counting batches, as in Keras, for an optimizer that sees only updates."""

    def __init__(
        self,
        schedule: keras.optimizers.schedules.LearningRateSchedule | dict[str, Any],
        batches: int,
    ) -> None:
        self.schedule = keras.saving.deserialize_keras_object(schedule)
        self.batches = batches

    def __call__(self, step: Tensor) -> Tensor:
        return self.schedule((step + 1) * self.batches - 1)

    def get_config(self) -> dict[str, Any]:
        schedule = keras.saving.serialize_keras_object(self.schedule)
        return {"schedule": schedule, "batches": self.batches}
