"""Rewrites a graph of fixed shapes, an operator at a time."""

from collections.abc import Callable

import numpy as np

from keras_bert_blocks.export.tflite.graph import Graph, Op, Operator, activation_of


class Editor:
    """Lets a rule see where an operator's inputs come from, and write others in its place.

    Tensors are referred to by their numbers. Operators that nothing needs any more are left in the
    graph, for `simplify` to drop.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._producers: dict[int, Operator] = {}

    def apply(self, rule: Callable[["Editor", Operator], int | None]) -> None:
        """Calls `rule` on each operator in turn.

        It returns a tensor that holds the values of the operator's output, in any shape, or else
        `None` to keep the operator, whose inputs it may have changed.
        """
        operators, self.graph.operators[:] = list(self.graph.operators), []
        for operator in operators:
            ends = [number for number in operator.inputs + operator.outputs if number >= 0]
            # In a user's own model, a shape may depend on the values, as that of `where` does.
            is_fixed = not any(-1 in self.shape(number) for number in ends)
            if is_fixed and (result := rule(self, operator)) is not None:
                (output,) = operator.outputs
                shape = self.graph.add_constant(np.array(self.shape(output), "int32"))
                operator = self.graph.operator(Op.RESHAPE, [result, shape], output)
            self._append(operator)

    def _append(self, operator: Operator) -> None:
        self.graph.operators.append(operator)
        self._producers |= dict.fromkeys(operator.outputs, operator)

    def shape(self, number: int) -> list[int]:
        return self.graph.describe(number)[1]

    def dtype(self, number: int) -> str:
        return self.graph.describe(number)[0]

    def producer(self, number: int, *kinds: int) -> Operator | None:
        """The operator that gives a tensor, if it is of one of `kinds` and has no activation."""
        operator = self._producers.get(number)
        if operator is None or self.graph.kind(operator) not in kinds:
            return None
        return None if activation_of(operator) else operator

    def add(
        self,
        kind: int,
        inputs: list[int],
        shape: list[int],
        options: object = None,
        dtype: str = "float32",
    ) -> int:
        """Adds an operator, and returns its output."""
        output = self.graph.add_computed(dtype, shape)
        self._append(self.graph.operator(kind, inputs, output, options))
        return output

    def scalar(self, value: float) -> int:
        return self.graph.add_constant(np.array(value, "float32"))

    def reshaped(self, number: int, shape: list[int]) -> int:
        if (values := self.graph.constant(number)) is not None:
            return self.graph.add_constant(values.reshape(shape))
        lengths = self.graph.add_constant(np.array(shape, "int32"))
        return self.add(Op.RESHAPE, [number, lengths], shape, dtype=self.dtype(number))
