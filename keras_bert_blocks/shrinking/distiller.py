"""Trains a student to give a teacher's outputs."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from bert_blocks import checks
from bert_blocks.batches.rows import Batcher, MemoryBatcher, MixedBatcher
from bert_blocks.batches.teacher_rows import TeacherRows
from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.text.encoding import Encoding
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.models.outline import Outlined
from keras_bert_blocks.models.recipe import RecipeModel
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.pairing import Pairing
from keras_bert_blocks.shrinking.probe import teacher_ids
from keras_bert_blocks.shrinking.terms import COMPARISONS, cosine_distance
from keras_bert_blocks.training.several_losses import SeveralLosses
from keras_bert_blocks.training.trainer import Columns

_DISTILBERT_WEIGHTS = {"soft": 5.0, "hard": 2.0, "hidden": 1.0}
_TASK_WEIGHTS = {"soft": 1.0, "hard": 0.5}


class Distiller(Outlined, SeveralLosses, RecipeModel):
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

    def __init__(
        self,
        teacher: TaskModel,
        student: TaskModel,
        *,
        temperature: float = 2.0,
        loss_weights: Mapping[str, float] | None = None,
        unlabelled: Any = None,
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
        self._pair, self._comparison = pair, COMPARISONS[pair.task]
        self._has_states = "hidden" in weights
        # If only its one output for each text is needed, the teacher reads the text, and once.
        self._asks_once = student.text_task.per_text and not self._has_states
        if not self._asks_once:
            pair.share_batches()
        self._unlabelled = None
        if unlabelled is not None:
            inputs = student.text_task.inputs_only(unlabelled)
            self._unlabelled = student._as_columns(inputs, None, None)[0]
        self.projection: Any = None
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
    def teacher(self) -> Any:
        return self._pair.teacher

    @property
    def encoder(self) -> Any:  # type: ignore[override]
        return self.student.encoder

    @property
    def metrics(self) -> list[Any]:
        """The compiled ones are left out until there have been targets to build them with."""
        return [metric for metric in super().metrics if getattr(metric, "built", True)]

    def outline(self) -> keras.Model:
        """The student's blocks."""
        return self.student.outline()

    def default_metrics(self) -> list[Any] | None:
        return None if self._pair.is_language else self.student.default_metrics()

    def _fine_tuning_rate(self) -> float:
        return self.student._fine_tuning_rate()

    def _also_reads(self) -> list[keras.Variable]:
        return self.teacher.variables

    def _describe(self) -> dict[str, Any]:
        settings = {"temperature": self.temperature, "loss_weights": dict(self._term_weights)}
        return {**self.student._describe(), "teacher": self.teacher._describe(), **settings}

    # The loss

    def call(self, inputs: Any, training: bool | None = None) -> dict[str, Tensor]:
        by_head, states = self._pair.run_student(inputs, training, self._has_states)
        outputs: dict[str, Tensor] = {}
        for head, values in by_head.items():  # Each term gets a mask of its own.
            outputs |= {f"{head}soft": values, f"{head}hard": ops.copy(values)}
        if self.projection is not None:
            outputs["hidden"] = ops.cast(self.projection(states[:, 0]), "float32")
        elif self._has_states:
            outputs["hidden"] = ops.reshape(states, (-1, states.shape[1] * states.shape[2]))
        return outputs

    def _terms(self, x: Any, y: Any, y_pred: Any) -> dict[str, Tensor]:
        pair, losses = self._pair, {}
        if "soft" in y:
            by_head = {"": y["soft"]}
        else:
            by_head, states = pair.run_teacher(x, self._has_states)
        if self._has_states:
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

    def _for_compiled_metrics(self, y: Any, y_pred: Any, sample_weight: Any) -> Any:
        return (
            (y["hard"], y_pred["hard"], (sample_weight or {}).get("hard")) if "hard" in y else None
        )

    # Data

    def _as_columns(self, x: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        return self.student._as_columns(x, y, sample_weight)

    def _batched(self, stream: Any, batch_size: int | None) -> Any:
        return self.student._batched(stream, batch_size)

    def _unpack(self, element: Any, purpose: str) -> tuple[Any, Any, Any]:
        # Unlike the student, a distiller may be given pairs without targets.
        return self.student._unpack(element, "predict")

    def _batcher(
        self,
        purpose: str,
        data: Columns,
        batch_size: int | None,
        steps: int | None = None,
        class_weight: Any = None,
        shuffle: bool = False,
    ) -> Batcher:
        if purpose != "fit" or self._unlabelled is None or not len(self._unlabelled):
            return super()._batcher(purpose, data, batch_size, steps, class_weight, shuffle)
        main = super()._batcher(purpose, data, batch_size, None, class_weight, shuffle)
        if not isinstance(main, MemoryBatcher):
            raise ValueError("`unlabelled` is mixed into lists. With a dataset, leave it out.")
        more = self._unlabelled, None, None
        extra = super()._batcher(purpose, more, batch_size, None, None, shuffle)
        return MixedBatcher(main, extra, steps)

    def _make_rows(
        self, x: Any, y: Any, sample_weight: Any, class_weight: Any, purpose: str, streamed: bool
    ) -> TeacherRows:
        student: Any = self.student
        inputs, targets = x.tolist(), None if y is None else y.tolist()
        if student.task == "embedding" and targets is not None:
            raise ValueError("An embedder is distilled from single texts. Omit `y`.")
        if student.task == "pretraining" and targets:  # Its sentence head is not trained here.
            targets = None if targets[0][0] is None else [tokens for tokens, _ in targets]
        if student.task == "pretraining" and inputs and isinstance(inputs[0], str):
            rows = student.text_task.document_rows(inputs, sample_weight, None)[0]
        elif self._pair.is_language:
            rows = student.text_task.token_rows(
                inputs, targets, sample_weight, class_weight, purpose
            )
        elif targets is not None:
            rows = student.text_task.rows(inputs, targets, sample_weight, class_weight, purpose)
        else:
            student.text_task.refuse_class_weight(class_weight)
            rows = student.text_task.unlabelled_rows(inputs)
            rows.weigh(sample_weight)
            if purpose == "fit":
                student.text_task.note_fitted(inputs)
        rows.few_shapes = purpose == "fit"
        rows = student._prepared(rows, streamed)
        ask = functools.partial(self._answers, inputs) if self._asks_once else None
        return TeacherRows(rows, ask, self._has_states, self._pair.outputs)

    def _answers(self, inputs: list[Any]) -> np.ndarray:
        if (
            isinstance(inputs[0], Encoding)
            and (ids := teacher_ids(self.teacher, self.student)) is not None
        ):
            inputs = [dataclasses.replace(x, token_ids=ids[x.token_ids]) for x in inputs]
        return np.stack(
            self.teacher.infer(self.teacher.text_task.rows(inputs, None, None, None, "predict"))
        )

    def _check_corpus(self, stream: Any) -> None:
        if not self._pair.is_language:
            raise ValueError("Only language models are distilled from `pretraining_dataset`.")
        self.student._check_corpus(stream)

    def _corpus_rows(self, stream: Any, examples: list[Any]) -> TeacherRows:
        rows: TokenRows = self.student._corpus_tokens(stream, examples)
        return TeacherRows(rows, None, hidden=True)

    # The student is the product

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """The student's predictions."""
        return self.student.predict(*args, **kwargs)

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Saves the student alone, so that `ModelCheckpoint` does too."""
        self.student.save(*args, **kwargs)


def _chosen_weights(pair: Pairing, given: Mapping[str, float]) -> dict[str, float]:
    weights = {head + term: x for head in pair.heads for term, x in _TASK_WEIGHTS.items()}
    weights["hidden"] = COMPARISONS[pair.task].states_weight if pair.selection else 0.0
    weights = dict(_DISTILBERT_WEIGHTS) if pair.is_language else weights
    checks.check_keywords(given, weights)
    for name, weight in given.items():
        checks.check_weight(name, weight)
    weights |= given
    if not weights["hidden"] and not pair.is_language:
        del weights["hidden"]
    return weights
