"""Trains a student to give a teacher's outputs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from bert_blocks import checks
from bert_blocks.batches.rows import Nest
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.models.auto.auto_fit import AutoFit
from keras_bert_blocks.models.auto.fitting import check_choices, remembering_examples
from keras_bert_blocks.models.recipe import Recipe
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.comparisons import cosine_distance
from keras_bert_blocks.shrinking.distillation_source import DistillationSource
from keras_bert_blocks.shrinking.pairing import Pairing
from keras_bert_blocks.training.distributed_model import DistributedModel
from keras_bert_blocks.training.fit_arguments import FitArguments
from keras_bert_blocks.training.several_losses import SeveralLosses

_DISTILBERT_WEIGHTS = {"soft": 5.0, "hard": 2.0, "hidden": 1.0}
_TASK_WEIGHTS = {"soft": 1.0, "hard": 0.5}


class Distiller(SeveralLosses, DistributedModel):
    """`fit` trains `student`, in place, on the teacher's outputs and on any targets given.

    The teacher is never changed, and is not among the weights or in any saved file.

    Args:
        teacher: A model from `build_bert`.
        student: A model for the same task, for instance from `make_student`. It may have only some
            of the teacher's tokens. Where there is one output for each text and no `"hidden"`
            term, it may have any tokenizer.
        temperature: Divides both models' logits, so that unlikely classes count for more.
        loss_weights: The weights of the terms `"soft"` (the teacher's outputs), `"hard"` (the
            targets) and `"hidden"` (the cosine of the hidden states). The defaults are DistilBERT's
            5, 2 and 1 for language models. Otherwise they are 1 and 0.5, and hidden states count
            only if `make_student` had `texts`. Slots have `"slot_soft"` and `"slot_hard"`.
        unlabelled: More inputs, without targets, whose batches are mixed into every epoch.

    Example:

    ```python
    teacher = build_bert("bert-tiny", task="masked_lm")
    student = make_student(teacher)
    Distiller(teacher, student).fit(["The tide rose.", "The boats left the harbour."])
    student.save("student.keras")
    ```
    """

    data_source: DistillationSource
    is_ready_made = True

    def __init__(
        self,
        teacher: TaskModel,
        student: TaskModel,
        *,
        temperature: float = 2.0,
        loss_weights: Mapping[str, float] | None = None,
        unlabelled: Nest = None,
        **kwargs: Any,
    ) -> None:
        pair = Pairing(teacher, student)
        weights = _chosen_weights(pair, loss_weights or {})
        checks.check_weight("temperature", temperature)
        if not temperature:
            raise ValueError("`temperature` must be above 0.")
        super().__init__(**{"dtype": student.dtype_policy, **kwargs})
        if any(model.cluster.strategy is not self.cluster.strategy for model in (teacher, student)):
            raise ValueError(
                "Build the teacher, the student and the Distiller inside one `strategy.scope()`."
            )
        self.student = student
        self.temperature = temperature
        self._pair, self._comparison = pair, pair.comparison
        self._has_states = "hidden" in weights
        self.data_source = DistillationSource.of(pair, self._has_states, unlabelled)
        # Each term has a loss of its own, and the student's metrics read only the `"hard"` one.
        metrics = (lambda: None) if pair.is_language else student.default_metrics
        self.recipe = Recipe(self, student, lambda: None, metrics)
        self.projection: keras.Layer | None = None
        width = teacher.config.hidden_dim
        if self._has_states and not pair.selection and student.config.hidden_dim != width:
            self.projection = keras.layers.Dense(width, dtype=self.dtype_policy, name="projection")
            self.projection.build((None, student.config.hidden_dim))
        self._track(weights, [])
        self._agreement = None
        if self._comparison.agreement:
            self._agreement = keras.metrics.Mean(name="agreement")
        self.built = True
        self.compile()

    @property
    def teacher(self) -> TaskModel:
        return self._pair.teacher

    @property
    def metrics(self) -> list[keras.Metric]:
        """Leaves out the compiled metrics until there have been targets to build them with."""
        return [metric for metric in super().metrics if getattr(metric, "built", True)]

    def outline(self) -> keras.Model:
        """The student's blocks."""
        return self.student.outline()

    def summary(self, *args: Any, **kwargs: Any) -> None:
        self.student.summary(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As a task model's `compile`."""
        self.recipe.compile(super().compile, *args, **kwargs)

    def _fit(self, arguments: FitArguments) -> keras.callbacks.History:
        check_choices(self.recipe, arguments)
        with remembering_examples(self.recipe) as remember:
            observer = None if self._pair.is_language else remember
            source = dataclasses.replace(self.data_source, observer=observer)
            if arguments.epochs == "auto":
                return AutoFit(self.recipe, source, arguments).run()[0]
            return self.trainer.fit(source, arguments)

    def on_trainable_changed(self) -> None:
        self.recipe.follow_freezing()

    def outside_variables(self) -> list[keras.Variable]:
        return self.teacher.variables

    def identity(self) -> dict[str, Any]:
        settings = {"temperature": self.temperature, "loss_weights": dict(self._term_weights)}
        return {**self.student.identity(), "teacher": self.teacher.identity(), **settings}

    # The loss

    def call(self, inputs: Nest, training: bool | None = None) -> dict[str, Tensor]:
        by_head, states = self._pair.run_student(inputs, training, self._has_states)
        outputs: dict[str, Tensor] = {}
        for head, values in by_head.items():  # A copy, since each term gets a mask of its own.
            outputs |= {f"{head}soft": values, f"{head}hard": ops.copy(values)}
        if self.projection is not None:
            outputs["hidden"] = ops.cast(self.projection(states[:, 0]), "float32")
        elif self._has_states:
            outputs["hidden"] = ops.reshape(states, (-1, states.shape[1] * states.shape[2]))
        return outputs

    def _terms(self, x: Nest, y: Nest, y_pred: Nest) -> dict[str, Tensor]:
        pair, losses = self._pair, {}
        if "soft" in y:  # The teacher has read the texts beforehand.
            by_head, states = {"": y["soft"]}, None
        else:
            by_head, states = pair.run_teacher(x, self._has_states)
        if states is not None:
            found = ops.reshape(y_pred["hidden"], (-1, *states.shape[1:]))
            distances = cosine_distance(pair.standardized(states), pair.standardized(found))
            losses["hidden"] = ops.mean(distances, axis=1)
        for head, wanted in by_head.items():
            soft, hard = f"{head}soft", f"{head}hard"
            wanted = pair.in_student_order(head, wanted)
            losses[soft] = self._comparison.loss(wanted, y_pred[soft], self.temperature)
            if self._agreement is not None and self._comparison.agreement and not head:
                same = self._comparison.agreement(wanted, y_pred[soft])
                self._agreement.update_state(same, self._real(y_pred[soft]))
            if hard in y:
                loss = self.loss or self.student.default_loss()
                losses[hard] = self._entry_losses(loss, y[hard], y_pred[hard])
                if self._comparison.defers_to_targets and pair.selection:
                    is_right = ops.equal(ops.cast(ops.argmax(wanted, -1), "int32"), y[hard])
                    losses[soft] = ops.where(is_right, losses[soft], losses[hard])
        return losses

    def _for_compiled_metrics(self, y: Nest, y_pred: Nest, sample_weight: Nest) -> Nest:
        if "hard" not in y:
            return None
        return y["hard"], y_pred["hard"], (sample_weight or {}).get("hard")

    # `predict` and `save` act on the student.

    def predict(self, *args: Any, **kwargs: Any) -> Nest:
        """The student's predictions."""
        return self.student.predict(*args, **kwargs)

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Saves the student alone, so that `ModelCheckpoint` does too."""
        self.student.save(*args, **kwargs)


def _chosen_weights(pair: Pairing, given: Mapping[str, float]) -> dict[str, float]:
    weights = {head + term: x for head in pair.heads for term, x in _TASK_WEIGHTS.items()}
    weights["hidden"] = pair.comparison.states_weight if pair.selection else 0.0
    weights = dict(_DISTILBERT_WEIGHTS) if pair.is_language else weights
    checks.check_keywords(given, weights)
    for name, weight in given.items():
        checks.check_weight(name, weight)
    weights |= given
    if not weights["hidden"] and not pair.is_language:
        del weights["hidden"]
    return weights
