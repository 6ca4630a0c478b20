"""What a teacher computes on a sample of the user's texts, step by step."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from bert_blocks.batches.packing import pack
from bert_blocks.batches.rows import Nest
from bert_blocks.tasks.shared.types import UserData
from keras_bert_blocks.layers.activations import get_activation
from keras_bert_blocks.layers.common import Tensor, as_rows
from keras_bert_blocks.layers.stack import Stack
from keras_bert_blocks.models.task_model import TaskModel

_TOKENS = 8192  # Several for each unit that is refitted, yet only seconds of a teacher's work.
_MOST_TEXTS = 2048
_PARTS = 8


class Steps(NamedTuple):
    """The values inside one Transformer layer, each with a row for each real token."""

    #: The queries, keys and values, side by side.
    projected: np.ndarray
    #: What the heads have gathered, side by side.
    gathered: np.ndarray
    #: The stream with attention's output added, and then after any norm.
    attended: np.ndarray
    middle: np.ndarray
    #: The feed-forward units and any gates before their activation, and the units after it.
    widened: np.ndarray
    units: np.ndarray
    #: The stream with the feed-forward output added, and then after any norm.
    summed: np.ndarray
    output: np.ndarray


#: A function of a step's name, the layer that is about to compute it, its inputs and any residual.
Watcher = Callable[[str, keras.Layer, np.ndarray, Nest], None]


class Probe:
    """One packed batch of `texts`, in the student's tokens.

    Attributes:
        states: The teacher's embeddings and each layer's output, with a row for each real token.
    """

    def __init__(self, teacher: TaskModel, student: TaskModel, texts: UserData) -> None:
        task = student.text_task
        samples = task.as_samples(task.inputs_only(texts))
        if not samples:
            raise ValueError("`texts` is empty. Give some texts like those the model will see.")
        chosen = np.random.default_rng(0).permutation(len(samples))[:_MOST_TEXTS]
        tokenizer = task.need_tokenizer().limited(student.max_length, announce=False)
        encodings = tokenizer.encode([samples[number] for number in chosen])
        count = np.searchsorted(np.cumsum(list(map(len, encodings))), _TOKENS) + 1
        self._inputs = pack(encodings[:count], None)[0]
        self._is_real = self._inputs["padding_mask"] > 0
        self._sequence_ids = ops.convert_to_tensor(self._inputs["sequence_ids"])
        self._teacher_stack = teacher.encoder.transformer
        self.teacher_block = self._teacher_stack.block_at
        ids, theirs = teacher_ids(teacher, student), dict(self._inputs)
        if ids is not None:
            theirs["token_ids"] = ids[theirs["token_ids"]]
        found = teacher.encoder(theirs, return_hidden_states=True, training=False)
        self.states = list(map(self._real_rows, found["hidden_states"]))
        self._recent_steps: dict[int, Steps] = {}

    def _real_rows(self, x: Tensor) -> np.ndarray:
        return _as_array(as_rows(x))[self._is_real.ravel()]

    def teacher_steps(self, layer: int) -> Steps:
        """Pruning needs two layers' steps at a time. Those of all of them could take gigabytes."""
        found = self._recent_steps.pop(layer, None)
        # The older one goes before the next is computed, so that there are never three.
        self._recent_steps = dict(list(self._recent_steps.items())[-1:])
        found = found or self.steps(self._teacher_stack, layer, self.states[layer])
        self._recent_steps[layer] = found
        return found

    def target_sum(self, layer: int, last: int) -> np.ndarray:
        """The `summed` with which a teacher's layer would also do the work of those to `last`."""
        if self.teacher_block(layer).pre_norm:  # The stream is not normalized between layers.
            return self.teacher_steps(last).summed
        own = self.teacher_steps(layer).summed
        change = standardized(self.states[last + 1]) - standardized(self.states[layer + 1])
        return own + change * spread(own)

    def embed(self, model: TaskModel) -> np.ndarray:
        return self._real_rows(model.encoder.embeddings(self._inputs, training=False))

    def steps(
        self, stack: Stack, number: int, x: np.ndarray, watch: Watcher | None = None
    ) -> Steps:
        """Runs one layer of a stack. `watch` may change each sublayer just before it is used."""
        block, packed = stack.block_at(number), ops.convert_to_tensor(self._packed(x))
        distances = None if stack.distances is None else stack.distances(packed, training=False)

        def apply(
            step: str, layer: keras.Layer, inputs: np.ndarray, residual: Nest = 0
        ) -> np.ndarray:
            if watch:
                watch(step, layer, inputs, residual)
            bias = _as_array(layer.bias) if layer.use_bias else 0
            return inputs @ _as_array(layer.kernel) + bias + residual

        def before(norm: keras.Layer, stream: np.ndarray) -> np.ndarray:
            return _as_array(norm(stream)) if block.pre_norm and norm is not None else stream

        def after(step: str, norm: keras.Layer, stream: np.ndarray) -> np.ndarray:
            if watch and not block.pre_norm:
                watch(step, norm, stream, 0)
            return stream if block.pre_norm else _as_array(norm(stream))

        attention, network = block.attention, block.feed_forward
        inputs = before(block.attention_norm, x)
        projected = apply("projected", attention.query_key_value, inputs)
        gathered = self._gather(attention, inputs, np.split(projected, 3, axis=1)[2], distances)
        attended = apply("attended", attention.output_dense, gathered, x)
        middle = after("middle", block.attention_norm, attended)
        is_gated = block.gated_feed_forward
        widening = network.units_and_gates if is_gated else network.intermediate_dense
        widened = apply("widened", widening, before(block.feed_forward_norm, middle))
        units, *gates = np.split(widened, 1 + is_gated, axis=1)
        activation = get_activation(network.activation)
        # In parts, since an activation such as GELU makes several copies of what it is given.
        units = np.concatenate([_as_array(activation(x)) for x in np.array_split(units, _PARTS)])
        if gates:
            units *= gates[0]
        summed = apply("summed", network.output_dense, units, middle)
        output = after("output", block.feed_forward_norm, summed)
        return Steps(projected, gathered, attended, middle, widened, units, summed, output)

    def convolve(
        self, convolution: keras.Layer, embedded: np.ndarray, output: np.ndarray
    ) -> np.ndarray:
        """Applies the convolution that follows a stack's first layer."""
        both = self._packed(embedded), self._packed(output)
        return self._real_rows(convolution(*both, sequence_ids=self._sequence_ids, training=False))

    def _gather(
        self, attention: keras.Layer, inputs: np.ndarray, values: np.ndarray, distances: Tensor
    ) -> np.ndarray:
        inputs, values = self._packed(inputs), self._packed(values)
        context = {"sequence_ids": self._sequence_ids, "distances": distances}
        weights = attention(inputs, **context, return_attention_scores=True, training=False)[1]
        by_head = values.reshape(*values.shape[:2], attention.num_heads, -1).swapaxes(1, 2)
        return (_as_array(weights) @ by_head).swapaxes(1, 2).reshape(values.shape)[self._is_real]

    def _packed(self, rows: np.ndarray) -> np.ndarray:
        packed = np.zeros((*self._is_real.shape, rows.shape[1]), "float32")
        packed[self._is_real] = rows
        return packed


def teacher_ids(teacher: TaskModel, student: TaskModel) -> np.ndarray | None:
    """The teacher's id for each of the student's, or `None` if they are the same."""
    theirs, ours = (m.tokenizer and m.tokenizer.backend.get_vocab() for m in (teacher, student))
    sizes = [model.config.vocabulary_size for model in (teacher, student)]
    if sizes[0] == sizes[1] and (not theirs or not ours or theirs == ours):
        return None
    if not theirs or not ours or len(ours) != sizes[1] or not ours.keys() <= theirs.keys():
        raise ValueError(
            f"The teacher and the student have different vocabularies, of {sizes[0]} and "
            f"{sizes[1]} tokens. That only works from text, for tasks with one output for each "
            "text, and without hidden states. Use `make_student`, or give the student the "
            "teacher's tokenizer."
        )
    return np.array([theirs[piece] for piece in sorted(ours, key=ours.__getitem__)], "int32")


def spread(x: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, kept clear of 0 so that it can divide."""
    deviations = x.std(axis=0)
    return np.maximum(deviations, 0.1 * np.median(deviations) + 1e-6)


def standardized(x: np.ndarray) -> np.ndarray:
    """Gives each column mean 0 and spread 1, so that a few huge channels do not decide all."""
    return (x - x.mean(axis=0)) / spread(x)


def _as_array(x: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(ops.cast(x, "float32"))
