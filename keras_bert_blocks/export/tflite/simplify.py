"""Takes needless operators out of a graph.

For a small network and a short text, LiteRT takes longer to prepare the operators than to compute
the matrix products. And XNNPACK takes no reshape to a computed shape, so each one would cut the
network in two. A graph for one text needs none, and a graph for any batch one in each layer.
"""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_bert_blocks.export.tflite.graph import Graph, Op, Operator, activation_of

_RELU = schema.ActivationFunctionType.RELU


def simplify(graph: Graph) -> None:
    shortcuts = _Shortcuts(graph)
    sources: dict[int, int] = {}  # For a reshape's output, the tensor that first held its values.
    same: dict[int, int] = {}  # For a tensor that need not be computed, its replacement.
    computed: dict[Any, int] = {}
    for operator in graph.operators:
        operator.inputs = [same.get(number, number) for number in operator.inputs]
        if graph.kind(operator) == Op.RESHAPE:
            source, (output,) = operator.inputs[0], operator.outputs
            source = sources[output] = sources.get(source, source)
            operator.inputs[0], (_, shape) = source, graph.describe(output)
            if shape and shape.count(-1) <= 1:
                operator.inputs = [source, graph.add_constant(np.array(shape, "int32"))]
                if shape == graph.describe(source)[1]:
                    same[output] = source
        for output in operator.outputs:
            for rule in (shortcuts.plain_variance, shortcuts.plain_index, shortcuts.known_length):
                if (equal := rule(output)) is not None:
                    same[output] = equal
        if graph.kind(operator) == Op.PACK:  # Every layer puts together the same shapes.
            key = operator.builtinOptions.axis, *operator.inputs
            same[operator.outputs[0]] = computed.setdefault(key, operator.outputs[0])
    graph.operators[:] = _needed(graph)


class _Shortcuts:
    """Recognizes what Keras computes in a roundabout way.

    Each method takes a tensor, and returns an equal one that is cheaper to compute, or `None`.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers = {
            number: operator for operator in graph.operators for number in operator.outputs
        }

    def _inputs(self, number: int, kind: int, activation: int = 0) -> list[int]:
        """The inputs of the operator that gives a tensor, if it is of this kind."""
        operator = self._producers.get(number)
        if operator is None or self._graph.kind(operator) != kind:
            return []
        return operator.inputs if activation_of(operator) == activation else []

    def plain_variance(self, number: int) -> int | None:
        """A norm subtracts from its variance the squared mean of `x - mean(x)`, which is 0."""
        try:
            variance, correction = self._inputs(number, Op.SUB, _RELU)
            squares, _ = self._inputs(variance, Op.MEAN)
            (residue,) = self._inputs(correction, Op.SQUARE)
            centred, axes = self._inputs(residue, Op.MEAN)
            x, mean = self._inputs(centred, Op.SUB)
        except ValueError:
            return None
        is_norm = (
            self._inputs(mean, Op.MEAN) == [x, axes]
            and self._inputs(squares, Op.SQUARED_DIFFERENCE) == [x, mean]
            and self._producers[mean].builtinOptions.keepDims
        )
        return variance if is_norm else None

    def plain_index(self, number: int) -> int | None:
        """A lookup counts negative indices from the end, but ids and positions have none."""
        try:
            choice = self._inputs(number, Op.SELECT_V2) or self._inputs(number, Op.SELECT)
            is_negative, _, index = choice
            compared, zero = self._inputs(is_negative, Op.LESS)
        except ValueError:
            return None
        if compared != index or self._graph.integer(zero) != 0:
            return None
        start, _, step = self._inputs(index, Op.RANGE) or (-1, -1, -1)
        counts_up = start == zero and self._graph.integer(step) == 1
        uncut, _ = self._inputs(index, Op.GATHER) or (index, -1)  # A graph may truncate its ids.
        return index if counts_up or uncut in self._graph.main.inputs else None

    def known_length(self, number: int) -> int | None:
        """One axis of the shape of a reshape's output is what that reshape was given."""
        try:
            shape, start, *_ = self._inputs(number, Op.STRIDED_SLICE)
            (reshaped,) = self._inputs(shape, Op.SHAPE)
            _, lengths = self._inputs(reshaped, Op.RESHAPE)
        except ValueError:
            return None
        axis, parts = self._graph.integer(start), self._inputs(lengths, Op.PACK)
        if not parts or axis is None or self._graph.integer(parts[axis]) == -1:
            return None
        if (
            self._graph.describe(number) != self._graph.describe(parts[axis])
            or self._producers[number].builtinOptions.beginMask
        ):
            return None
        return parts[axis]


def _needed(graph: Graph) -> list[Operator]:
    """The operators that the outputs depend on, and those that give nothing but have effects."""
    wanted, operators = set(graph.main.outputs), []
    for operator in reversed(graph.operators):
        if not operator.outputs or not wanted.isdisjoint(operator.outputs):
            wanted.update(operator.inputs)
            operators.append(operator)
    return operators[::-1]
