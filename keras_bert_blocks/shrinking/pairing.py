"""How a student lines up with a teacher: its task, tokens, labels and hidden states."""

import numpy as np
from keras import ops

from bert_blocks.batches.rows import Nest, leaves
from bert_blocks.tasks import TASKS
from bert_blocks.tasks.shared.labels import LabelIndex, label_lists
from keras_bert_blocks.layers.common import Tensor, as_rows, in_float32, pick
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.comparisons import comparison_for
from keras_bert_blocks.shrinking.probe import teacher_ids
from keras_bert_blocks.shrinking.student import SELECTIONS, check_is_task_model

#: Each head's outputs, and the hidden states to compare, `[tokens, pairs, H]`, or `None`.
Results = tuple[dict[str, Tensor], Tensor]


class Pairing:
    """Refuses two models that do not fit. It is no layer, so Keras does not see the teacher in it.

    Attributes:
        heads: What the names of each head's terms start with: `""`, and then such as `"slot_"`.
        selection: The parts of the teacher that `make_student` chose for the student, if it did.
    """

    def __init__(self, teacher: TaskModel, student: TaskModel) -> None:
        _check_pair(teacher, student)
        self.teacher, self.student, task = teacher, student, student.text_task
        self.comparison, self.is_language = comparison_for(task), task.scores_vocabulary
        self.heads = [name.removesuffix("head") for name in student.head_names[: len(task.parts)]]
        self.selection = SELECTIONS.get(student)
        if self.selection and self.selection.source != teacher.config:
            self.selection = None
        lists = zip(*(label_lists(m.labels or ["0"]) for m in (teacher, student)), strict=True)
        orders = [
            _label_order(theirs, ours, task.output_kind == "values") for theirs, ours in lists
        ]
        self._orders = dict(zip(self.heads, orders, strict=True))
        self._ids: np.ndarray | None = None

    def share_batches(self) -> None:
        """Prepares for a teacher that reads the student's tokens rather than the text."""
        self._ids = teacher_ids(self.teacher, self.student)
        if self.is_language and self._ids is not None:
            self._orders[""] = self._ids
        if self.student.max_length > (limit := self.teacher.config.max_sequence_length):
            raise ValueError(
                f"The teacher reads at most {limit} tokens, so give the student no larger a "
                f"`max_length`. Received: {self.student.max_length}"
            )

    def run_student(self, inputs: Nest, training: bool | None, with_states: bool) -> Results:
        count = len(self.selection.targets) if self.selection else 1
        layers = list(range(-count, 0)) if with_states else []
        return self._run(self.student, inputs, training, layers)

    def run_teacher(self, inputs: Nest, with_states: bool) -> Results:
        """Runs the teacher on the student's inputs."""
        if self._ids is not None:
            ids = [name for name in inputs if name.endswith("token_ids")]
            inputs = {**inputs, **{name: ops.take(self._ids, inputs[name]) for name in ids}}
        layers = (self.selection.targets if self.selection else [-1]) if with_states else []
        outputs, states = self._run(self.teacher, inputs, False, layers)
        if (
            states is not None
            and self.selection
            and len(self.selection.channels) < states.shape[-1]
        ):
            states = ops.take(states, self.selection.channels.astype("int32"), axis=-1)
        outputs = {head: ops.stop_gradient(values) for head, values in outputs.items()}
        return outputs, ops.stop_gradient(states) if layers else None

    def in_student_order(self, head: str, outputs: Tensor) -> Tensor:
        order = self._orders[head]
        return outputs if order is None else ops.take(outputs, order, axis=-1)

    def standardized(self, states: Tensor) -> Tensor:
        """Takes off the large mean that states share, which would put all their cosines near 1."""
        if self.selection is None:
            return states
        return ops.divide(ops.subtract(states, self.selection.means), self.selection.spreads)

    def _run(
        self, model: TaskModel, inputs: Nest, training: bool | None, layers: list[int]
    ) -> Results:
        if not layers:
            return self._by_head(model(inputs, training=training)), None
        inputs = dict(inputs)
        positions, index = inputs.pop("read_positions", None), inputs.pop("read_index")
        found = model.encoder(inputs, return_hidden_states=True, training=training)
        read = ops.take(as_rows(pick(found["sequence_output"], positions)), index, axis=0)
        if self.is_language:  # Any sentence head is left out.
            outputs = model.head(read)
        else:
            outputs = model.apply_head(read, index >= 0, True, training)
        states = ops.stack([as_rows(found["hidden_states"][layer]) for layer in layers], axis=1)
        return self._by_head(in_float32(outputs)), ops.cast(states, "float32")

    def _by_head(self, outputs: Nest) -> dict[str, Tensor]:
        return dict(zip(self.heads, leaves(outputs), strict=True))


def _check_pair(teacher: TaskModel, student: TaskModel) -> None:
    for role, model in {"teacher": teacher, "student": student}.items():
        check_is_task_model(role, model)
        if model.options.get("replaced_tokens"):
            raise ValueError("ELECTRA's objective cannot be distilled. Distil a task model.")
    if teacher.encoder is student.encoder:
        raise ValueError("The teacher and the student are one model. Use `make_student`.")
    theirs, ours = teacher.task_class, student.task_class
    are_language_models = theirs.scores_vocabulary and ours.scores_vocabulary
    if not (theirs.output_kind and ours.output_kind and (theirs is ours or are_language_models)):
        able = ", ".join(name for name, task in TASKS.items() if task.output_kind)
        raise ValueError(
            f"The teacher and the student need the same task, out of {able}. Received: a teacher "
            f"for {teacher.task!r} and a student for {student.task!r}."
        )
    if are_language_models and "xlnet" in (teacher.config.block, student.config.block):
        raise ValueError("XLNet's permutation objective cannot be distilled. Distil a task model.")
    if ours.output_kind == "vector" and teacher.config.hidden_dim != student.config.hidden_dim:
        raise ValueError("To give the teacher's vectors, the student needs the same `hidden_dim`.")


def _label_order(theirs: list[str], ours: list[str], are_values: bool) -> np.ndarray | None:
    """Where each of the student's labels is among the teacher's, if they are in another order."""
    if are_values and len(theirs) == len(ours) == 1:  # A single number may have any name.
        return None
    for spell in (str, str.casefold):
        known, wanted = list(map(spell, theirs)), list(map(spell, ours))
        if sorted(known) == sorted(wanted):
            order = np.array([LabelIndex(known)(name, "A label") for name in wanted], "int32")
            return None if known == wanted else order
    raise ValueError(
        f"The teacher's labels are {theirs} but the student's are {ours}. Build the student with "
        "`labels=teacher.labels`."
    )
