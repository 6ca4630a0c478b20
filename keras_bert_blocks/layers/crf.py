"""A linear-chain conditional random field (Lafferty et al., 2001), for tagging."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from bert_blocks import checks
from bert_blocks.batches.rows import Nest
from bert_blocks.text.tag_grammar import TagGrammar
from bert_blocks.text.viterbi import Operations, Transitions, best_paths
from keras_bert_blocks.layers.common import Block, Shape, Tensor, serializable, width_of
from keras_bert_blocks.layers.masks import all_of


@serializable
class CRF(Block):
    """Scores whole sequences of tags: their logits, plus a learnt score for each pair of tags.

    It returns the best sequence, as int32 `[B, L]` with -1 at masked positions. Those are passed
    over wherever they lie, so a mask may keep only each word's first token. It computes in float32.

    Args:
        labels: The number of tags, or their names. With names such as `B-PER` and `I-PER`, only
            valid sequences are possible, so those that it is trained on must be valid too.

    Call arguments:
        inputs: Each position's logits, `[B, L, tags]`.
        tags: The true tags `[B, L]`. If they are given, the mean of `loss` is added to the model's.
        padding_mask: `[B, L]`, true or 1 at the positions to tag.

    Example:

    ```python
    crf = CRF(["O", "B-PER", "I-PER"])
    logits = np.array([[[0.0, 1.0, 2.0], [0.0, 0.0, 3.0]]])
    assert keras.ops.convert_to_numpy(crf(logits)).tolist() == [[1, 2]]
    loss = crf.loss(logits, [[1, 2]])
    ```
    """

    config_fields = ("labels",)

    def __init__(self, labels: int | Sequence[str], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        checks.check_weight("initializer_range", self.initializer_range)
        self.labels: int | list[str]
        self._grammar: TagGrammar | None = None
        if isinstance(labels, list | tuple) and all(isinstance(name, str) for name in labels):
            self.labels, self.count = list(labels), len(labels)
            self._grammar = TagGrammar(labels)
        else:
            checks.check_integer("labels", labels)
            self.labels = self.count = int(labels)  # type: ignore[arg-type]
        self.build((None, None, self.count))

    def build(self, inputs_shape: Shape) -> None:
        def scores(name: str, *shape: int) -> keras.Variable:
            return self.add_weight(shape, "zeros", name=name, autocast=False)

        if not self.built:
            #: `transitions[a, b]` scores tag `b` right after tag `a`.
            self.transitions = scores("transitions", self.count, self.count)
            self.start_scores = scores("start_scores", self.count)
            self.end_scores = scores("end_scores", self.count)

    def call(
        self,
        inputs: Tensor,
        tags: Tensor | None = None,
        padding_mask: Tensor | None = None,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
    ) -> Tensor:
        # Keras fills in `mask` if `inputs` is the only tensor, and otherwise `inputs_mask`.
        mask = next((x for x in (padding_mask, inputs_mask, mask) if x is not None), None)
        if tags is not None:
            self.add_loss(ops.mean(self.loss(inputs, tags, mask)))
        return self.decode(inputs, mask)

    def decode(self, logits: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """The tags `[B, L]` of the sequences with the highest scores."""
        scores, is_real = self._by_position(logits, padding_mask)
        transitions = Transitions(*map(ops.stop_gradient, self._transitions()))
        length = ops.shape(scores)[0]
        paths = best_paths(_OPERATIONS, ops.stop_gradient(scores), is_real, length, transitions)
        return ops.transpose(ops.where(is_real, paths, -1))

    def loss(self, logits: Tensor, tags: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """Each sequence's negative log-likelihood, `[B]`. Negative `tags` count as masked."""
        tags = ops.cast(tags, "int32")
        scores, is_real = self._by_position(logits, all_of(padding_mask, tags >= 0))
        is_true = ops.one_hot(ops.transpose(ops.maximum(tags, 0)), self.count, dtype="float32")
        start, into, end = self._transitions()

        def advance(position: Tensor, state: Nest) -> Nest:
            """`totals[b, t]` is the log of the summed odds of all paths so far that end in tag `t`,
            against the true path's. Taking that off at each step keeps the numbers small."""
            totals, true_before, has_begun = state
            counts, true_here = ops.expand_dims(is_real[position], 1), is_true[position]
            entering = ops.logsumexp(ops.expand_dims(totals, 1) + into, axis=-1)
            true_entering = ops.sum(ops.expand_dims(true_before, 1) * into, axis=-1)
            true_scores = ops.where(has_begun, true_entering, start) + scores[position]
            longer = ops.where(has_begun, entering, start) + scores[position]
            longer -= ops.sum(true_scores * true_here, axis=-1, keepdims=True)
            return (
                ops.where(counts, longer, totals),
                ops.where(counts, true_here, true_before),
                ops.logical_or(has_begun, counts),
            )

        nothing = ops.zeros_like(scores[0])
        state = nothing, nothing, ops.expand_dims(ops.zeros_like(is_real[0]), 1)
        totals, true_last, has_begun = _repeat(ops.shape(scores)[0], advance, state)
        losses = ops.logsumexp(totals + end, axis=-1) - ops.sum(true_last * end, axis=-1)
        return ops.where(has_begun[:, 0], losses, 0.0)

    def _by_position(self, logits: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The logits as `[L, B, tags]`, and the mask as `[L, B]`."""
        logits = ops.cast(logits, "float32")
        self._check_shape(tuple(logits.shape))
        mask = ops.ones_like(ops.max(logits, axis=-1)) if mask is None else mask
        return ops.transpose(logits, (1, 0, 2)), ops.cast(ops.transpose(mask), "bool")

    def _check_shape(self, shape: Shape) -> None:
        if len(shape) != 3 or width_of(shape) != self.count:
            raise ValueError(
                f"A CRF of {self.count} tags takes logits of the shape [batch, length, "
                f"{self.count}]. Received: {shape}. Put a `Dense({self.count})` before it."
            )

    def _transitions(self) -> Transitions:
        learnt = self.start_scores, ops.transpose(self.transitions), self.end_scores
        scores = [ops.cast(each, "float32") for each in learnt]
        if self._grammar is None:
            return Transitions(*scores)
        return Transitions(*map(ops.add, scores, self._grammar.transitions))

    def compute_output_spec(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._check_shape(tuple(inputs.shape))
        return keras.KerasTensor(inputs.shape[:-1], "int32")

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape[:-1]


def _repeat(count: Tensor, step: Callable[[Tensor, Nest], Nest], state: Nest) -> Nest:
    """JAX has gradients only for a counted loop, and XLA on TensorFlow only for a bounded one."""
    if keras.backend.backend() != "tensorflow":
        return ops.fori_loop(0, count, step, state)

    def advance(number: Tensor, *values: Tensor) -> Nest:
        return number + 1, *step(number, values)

    return ops.while_loop(lambda number, *_: number < count, advance, (0, *state), count)[1:]


def _argmax(values: Tensor) -> Tensor:
    """Of integers, because Keras's argmax of floats has an op that TFLite lacks."""
    is_best = ops.equal(values, ops.max(values, axis=-1, keepdims=True))
    return ops.cast(ops.argmax(ops.cast(is_best, "int32"), axis=-1), "int32")


def _pick(table: Tensor, columns: Tensor) -> Tensor:
    is_chosen = ops.equal(ops.expand_dims(columns, 1), ops.arange(table.shape[1], dtype="int32"))
    return ops.max(ops.where(is_chosen, table, 0), axis=-1)


def _put(array: Tensor, index: Tensor, row: Tensor) -> Tensor:
    """A choice, since TensorFlow's own update of a slice needs XLA."""
    is_here = ops.equal(ops.arange(ops.shape(array)[0], dtype="int32"), index)
    return ops.where(ops.reshape(is_here, (-1, *[1] * len(row.shape))), row, array)


_OPERATIONS = Operations(
    max=lambda values: ops.max(values, axis=-1),
    argmax=_argmax,
    where=ops.where,
    expand_dims=ops.expand_dims,
    zeros_like=lambda values: ops.zeros_like(values, dtype="int32"),
    pick=_pick,
    put=_put,
    repeat=_repeat,
)
