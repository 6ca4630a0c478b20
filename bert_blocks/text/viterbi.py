"""The best sequence of tags (Viterbi, 1967), written once for NumPy, Keras and exported graphs."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

#: An array of whichever library is in use, or in a loop's state, a tuple of them.
Array: TypeAlias = Any
#: The score of what must not be chosen. It is finite, so that sums and differences stay numbers.
FORBIDDEN = -1e9


class Transitions(NamedTuple):
    """What a sequence scores for its first tag `[T]`, each step `[T, T]` and its last tag `[T]`.

    `into[b, a]` is the score of tag `b` right after tag `a`.
    """

    start: Array
    into: Array
    end: Array


class Operations(NamedTuple):
    """What `best_paths` needs of an array library, beside arithmetic and indexing."""

    #: These two work along the last axis. Of equal values, the first wins.
    max: Callable[[Array], Array]
    argmax: Callable[[Array], Array]
    where: Callable[[Array, Array, Array], Array]
    expand_dims: Callable[[Array, int], Array]
    #: Integer zeros in the shape of an array.
    zeros_like: Callable[[Array], Array]
    #: `pick(table, columns)` gives one entry of each row.
    pick: Callable[[Array, Array], Array]
    #: `put(array, index, row)` gives the array with `row` at that index of its first axis.
    put: Callable[[Array, Array, Array], Array]
    #: `repeat(count, step, state)` computes `state = step(number, state)` for each number in turn.
    repeat: Callable[[Array, Callable[[Array, Array], Array], Array], Array]


def best_paths(
    ops: Operations, scores: Array, is_real: Array, length: Array, transitions: Transitions
) -> Array:
    """For each of B sequences, the tags `[L, B]` whose scores and transitions sum highest.

    Args:
        scores: `[L, B, T]`, each tag's score at each position.
        is_real: `[L, B]`. The other positions are passed over, and their tags mean nothing.
        length: L, which a graph knows only when it runs.
    """

    def forwards(position: Array, state: Array) -> Array:
        """`best[b, t]` is the score of the best path so far that ends in tag `t`."""
        best, has_begun, earlier_tags = state
        counts = ops.expand_dims(is_real[position], 1)
        totals = ops.expand_dims(best, 1) + transitions.into
        longer = ops.where(has_begun, ops.max(totals), transitions.start) + scores[position]
        # Only differences matter, and float32 would lose them in the sums of a long text.
        longer = longer - ops.expand_dims(ops.max(longer), 1)
        earlier_tags = ops.put(earlier_tags, position, ops.argmax(totals))
        return ops.where(counts, longer, best), has_begun | counts, earlier_tags

    nowhere = ops.expand_dims(is_real[0] & ~is_real[0], 1)
    best, _, earlier_tags = ops.repeat(
        length, forwards, (scores[0], nowhere, ops.zeros_like(scores))
    )

    def backwards(done: Array, state: Array) -> Array:
        (tags, paths), position = state, length - 1 - done
        before = ops.where(is_real[position], ops.pick(earlier_tags[position], tags), tags)
        return before, ops.put(paths, position, tags)

    last_tags = ops.argmax(best + transitions.end)
    return ops.repeat(length, backwards, (last_tags, ops.zeros_like(is_real)))[1]


def _put(array: np.ndarray, index: int, row: np.ndarray) -> np.ndarray:
    array[index] = row
    return array


def _repeat(count: int, step: Callable[[int, Array], Array], state: Array) -> Array:
    for number in range(count):
        state = step(number, state)
    return state


NUMPY = Operations(
    max=lambda values: values.max(axis=-1),
    argmax=lambda values: values.argmax(axis=-1),
    where=np.where,
    expand_dims=np.expand_dims,
    zeros_like=lambda values: np.zeros(values.shape, "int32"),
    pick=lambda table, columns: table[np.arange(len(table)), columns],
    put=_put,
    repeat=_repeat,
)
