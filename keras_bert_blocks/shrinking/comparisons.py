"""How far a student's outputs are from its teacher's, for each kind of output."""

from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import ops

from bert_blocks.tasks.shared.task import Task
from keras_bert_blocks.layers.common import Tensor


class Comparison(NamedTuple):
    """Both functions take the teacher's and the student's outputs, and give a value a row."""

    #: The loss also takes the temperature.
    loss: Callable[[Tensor, Tensor, float], Tensor]
    #: 1 where both models choose the same. `None` if the outputs are no choice.
    agreement: Callable[[Tensor, Tensor], Tensor] | None = None
    #: The default weight of a pruned student's hidden states, beside this loss.
    states_weight: float = 10.0
    #: Whether a pruned student learns a target in place of a teacher's answer that differs from it.
    defers_to_targets: bool = False


def cosine_distance(wanted: Tensor, found: Tensor, temperature: float = 1) -> Tensor:
    return 1 + keras.losses.cosine_similarity(wanted, found)


def _squared_error(wanted: Tensor, found: Tensor, temperature: float) -> Tensor:
    return ops.mean(ops.square(wanted - found), axis=-1)


def _divergence(wanted: Tensor, found: Tensor, temperature: float) -> Tensor:
    """KL divergence, times the temperature squared so that its gradient keeps its size."""
    wanted, found = (ops.log_softmax(x / temperature) for x in (wanted, found))
    return ops.sum(ops.exp(wanted) * (wanted - found), axis=-1) * temperature**2


def _binary_divergence(wanted: Tensor, found: Tensor, temperature: float) -> Tensor:
    wanted, found = (ops.stack([x, ops.zeros_like(x)], axis=-1) for x in (wanted, found))
    return ops.mean(_divergence(wanted, found, temperature), axis=-1)


def _same_choice(wanted: Tensor, found: Tensor) -> Tensor:
    return ops.cast(ops.equal(ops.argmax(wanted, -1), ops.argmax(found, -1)), "float32")


def _same_signs(wanted: Tensor, found: Tensor) -> Tensor:
    return ops.mean(ops.cast(ops.equal(wanted > 0, found > 0), "float32"), axis=-1)


_COMPARISONS: dict[str | None, Comparison] = {
    "classes": Comparison(_divergence, _same_choice),
    "labels": Comparison(_binary_divergence, _same_signs),
    "values": Comparison(_squared_error),
    "vector": Comparison(cosine_distance, states_weight=0.5),
}


def comparison_for(task: Task) -> Comparison:
    comparison = _COMPARISONS[task.output_kind]
    if not task.takes_words:
        return comparison
    # Most words are easy to tag, so their mean loss is small. And a plain tagger may be a
    # published one, which was never taught the later parts of "U.S." or "Jean-Paul".
    return comparison._replace(states_weight=2.0, defers_to_targets=len(task.parts) == 1)
