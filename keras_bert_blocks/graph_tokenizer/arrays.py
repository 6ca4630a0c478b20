"""Arrays that record what is done to them, with a small part of NumPy's interface.

Each operation is named after the TFLite builtin that computes it. Lengths are known only when the
graph runs, so a short text costs little. In TFLite no array may be empty: some kernels fail.
"""

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

_serials = itertools.count()


def _operator(op: str, dtype: str | None = None, reflected: bool = False) -> Any:
    return lambda a, b: _elementwise(op, *((b, a) if reflected else (a, b)), dtype=dtype)


class Array:
    """The result of `op` on `inputs`. Those inputs that are not arrays become constants."""

    __array_ufunc__ = None  # So that NumPy leaves `ndarray + Array` to this class.

    def __init__(self, op: str, inputs: Iterable[Any], dtype: str, rank: int, **options: Any):
        self.op, self.dtype, self.rank, self.options = op, dtype, rank, options
        self.inputs = [as_array(value) for value in inputs]
        self.serial = next(_serials)

    __add__, __radd__ = _operator("ADD"), _operator("ADD", reflected=True)
    __sub__, __rsub__ = _operator("SUB"), _operator("SUB", reflected=True)
    __mul__, __rmul__ = _operator("MUL"), _operator("MUL", reflected=True)
    __truediv__ = _operator("DIV")
    __floordiv__, __mod__ = _operator("FLOOR_DIV"), _operator("FLOOR_MOD")
    __eq__, __ne__ = _operator("EQUAL", "bool"), _operator("NOT_EQUAL", "bool")
    __lt__, __le__ = _operator("LESS", "bool"), _operator("LESS_EQUAL", "bool")
    __gt__, __ge__ = _operator("GREATER", "bool"), _operator("GREATER_EQUAL", "bool")
    __and__, __or__ = _operator("LOGICAL_AND"), _operator("LOGICAL_OR")
    __hash__ = object.__hash__

    def __invert__(self) -> "Array":
        return _elementwise("LOGICAL_NOT", self)

    def __bool__(self) -> bool:
        raise TypeError("An array has no value until the graph runs. Use `where`.")

    def __getitem__(self, index: Any) -> "Array":
        """Takes indices on the first axis, or else constant slices and new axes."""
        if not isinstance(index, tuple | slice | None):
            index = as_array(index)
            return Array("GATHER", [self, index], self.dtype, self.rank + index.rank - 1)
        parts = index if isinstance(index, tuple) else (index,)
        if None in parts:
            return Array("EXPAND_DIMS", [self, parts.index(None)], self.dtype, self.rank + 1)
        begin = [part.start or 0 for part in parts]
        end = [2**30 if part.stop is None else part.stop for part in parts]
        return Array("STRIDED_SLICE", [self, begin, end, [1] * len(parts)], self.dtype, self.rank)

    @property
    def shape(self) -> "Array":
        return Array("SHAPE", [self], "int32", 1)

    def astype(self, dtype: str) -> "Array":
        return self if dtype == self.dtype else Array("CAST", [self], dtype, self.rank)

    def reshape(self, *shape: Any) -> "Array":
        if any(isinstance(length, Array) for length in shape):
            lengths = concatenate([as_array(length)[None] for length in shape])
            return Array("RESHAPE", [self, lengths], self.dtype, len(shape))
        return Array("RESHAPE", [self, shape], self.dtype, len(shape), shape=shape)

    # The methods below work along the last axis.

    def sum(self) -> "Array":
        return _reduce("SUM", _as_numbers(self))

    def max(self) -> "Array":
        return _reduce("REDUCE_MAX", self)

    def any(self) -> "Array":
        return _reduce("REDUCE_ANY", self)

    def argmax(self) -> "Array":
        """The first of equal values wins."""
        return Array("ARG_MAX", [_as_numbers(self), self.rank - 1], "int32", self.rank - 1)

    def cumsum(self) -> "Array":
        return Array("CUMSUM", [_as_numbers(self), self.rank - 1], "int32", self.rank)

    def softmax(self) -> "Array":
        return _elementwise("SOFTMAX", self)


def _reduce(op: str, values: Array) -> Array:
    return Array(op, [values, values.rank - 1], values.dtype, values.rank - 1)


def _as_numbers(values: Array) -> Array:
    return values.astype("int32") if values.dtype == "bool" else values


def placeholder(dtype: str, rank: int) -> Array:
    return Array("INPUT", [], dtype, rank)


def as_array(value: Any) -> Array:
    if isinstance(value, Array):
        return value
    value = np.asarray(value)
    narrower = {"int64": "int32", "float64": "float32"}
    value = value.astype(narrower.get(value.dtype.name, value.dtype.name))
    return Array("CONSTANT", [], value.dtype.name, value.ndim, value=value)


def _elementwise(op: str, *values: Any, dtype: str | None = None) -> Array:
    inputs = [as_array(value) for value in values]
    return Array(op, inputs, dtype or inputs[-1].dtype, max(array.rank for array in inputs))


def where(condition: Array, chosen: Any, otherwise: Any) -> Array:
    return _elementwise("SELECT_V2", condition, chosen, otherwise)


def minimum(a: Any, b: Any) -> Array:
    return _elementwise("MINIMUM", a, b)


def maximum(a: Any, b: Any) -> Array:
    return _elementwise("MAXIMUM", a, b)


def concatenate(parts: Sequence[Any]) -> Array:
    """Joins along the last axis."""
    return _elementwise("CONCATENATION", *parts)


def arange(stop: Any) -> Array:
    return Array("RANGE", [0, stop, 1], "int32", 1)


def size(values: Array) -> Array:
    return values.shape[0]


def positions(values: Array) -> Array:
    return arange(size(values))


def flatnonzero(mask: Array) -> Array:
    return Array("WHERE", [mask], "int64", 2).astype("int32").reshape(-1)


def argsort(keys: Array) -> Array:
    """The indices that sort the keys, with equal keys in their original order."""
    ranking = Array("TOPK_V2", [0 - keys, size(keys)], "int32", 1, results=[("int32", 1)] * 2)
    return Array("RESULT", [ranking], "int32", 1, index=1)


def add_at(indices: Array, values: Array, shape: Array) -> Array:
    """Zeros of a shape `[n]`, to which each value has been added at its index."""
    values = _as_numbers(values)
    return Array("SCATTER_ND", [indices[:, None], values, shape], values.dtype, 1)


def put(values: Array, index: Array, row: Array) -> Array:
    """A copy of `values` with `row` at that index of its first axis."""
    corner = concatenate([index[None], [0] * row.rank])
    return Array("DYNAMIC_UPDATE_SLICE", [values, row[None], corner], values.dtype, values.rank)


def segment_min(values: Array, segments: Array) -> Array:
    """The least value in each segment. Segments are numbered below the number of values."""
    return Array("UNSORTED_SEGMENT_MIN", [values, segments, size(values)], values.dtype, 1)


def previous(values: Array) -> Array:
    """Each element's left neighbour. The first is its own."""
    return concatenate([values[:1], values[:-1]])


def following(values: Array) -> Array:
    """Each element's right neighbour. The last is its own."""
    return concatenate([values[1:], values[-1:]])


def last_where(mask: Array) -> Array:
    """The nearest position at or before each one where `mask` holds, as it must at the first."""
    return flatnonzero(mask)[mask.cumsum() - 1]


def next_where(mask: Array) -> Array:
    """The nearest position at or after each one where `mask` holds, as it must at the last."""
    return flatnonzero(mask)[mask.cumsum() - mask.astype("int32")]


def runs(begins: Array) -> tuple[Array, Array]:
    """The first and the last position of each run, given where they begin."""
    edges = flatnonzero(concatenate([begins.astype("int32"), [1]]))
    return edges[:-1], edges[1:] - 1


def repeat(counts: Array) -> tuple[Array, Array]:
    """Repeats each position `counts` times. Returns the positions, and which copy each is."""
    ends = counts.cumsum()
    owners = add_at(ends, counts >= 0, ends[-1:] + 1).cumsum()[:-1]
    return owners, positions(owners) - (ends - counts)[owners]


def follow(reached: Array, jumps: Array, end: Any) -> Array:
    """Adds to the mask `reached` all that `jumps` lead to from there. Every path stops at `end`.

    Each round doubles the length of the jumps, so a path of n steps takes log n rounds.
    """

    def double(reached: Array, jumps: Array) -> tuple[Array, Array]:
        return reached | (add_at(jumps, reached, jumps.shape) > 0), jumps[jumps]

    return loop(lambda reached, jumps: (reached & (jumps != end)).any(), double, reached, jumps)[0]


class Function(NamedTuple):
    """The condition or the step of a loop: its placeholders, and what it computes from them."""

    parameters: list[Array]
    results: list[Array]


def loop(condition: Callable[..., Array], step: Callable[..., Any], *state: Any) -> list[Array]:
    """Computes `while condition(*state): state = step(*state)`."""
    first = [as_array(value) for value in state]
    parameters = [placeholder(array.dtype, array.rank) for array in first]
    test, after = condition(*parameters), list(step(*parameters))
    # What the two functions use from outside travels through the loop unchanged.
    outside = range(parameters[0].serial)
    captured = [
        array
        for array in in_order([test, *after], lambda array: array.serial in outside)
        if array.serial in outside and array.op != "CONSTANT"
    ]
    whole = Array(
        "WHILE",
        first + captured,
        "int32",
        0,
        condition=Function(parameters + captured, [test]),
        step=Function(parameters + captured, after + captured),
        results=[(array.dtype, array.rank) for array in first + captured],
    )
    return [Array("RESULT", [whole], a.dtype, a.rank, index=i) for i, a in enumerate(first)]


def replace_if(
    condition: Array, compute: Callable[[], Sequence[Array]], values: Sequence[Array]
) -> list[Array]:
    """Gives `compute() if condition else values`. The ops that it records run only if needed."""
    return loop(lambda due, *_: due, lambda due, *_: [~due, *compute()], condition, *values)[1:]


def in_order(results: Iterable[Array], is_given: Callable[[Array], bool]) -> list[Array]:
    """The arrays that `results` need, each after its inputs, going no further than given ones."""
    found, waiting = set(), list(results)
    while waiting:
        if (array := waiting.pop()) not in found:
            found.add(array)
            waiting += [] if is_given(array) else array.inputs
    return sorted(found, key=lambda array: array.serial)


def still_to_compute(results: Iterable[Array], known: Container[Array]) -> list[Array]:
    return [array for array in in_order(results, known.__contains__) if array not in known]
