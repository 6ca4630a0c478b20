"""Stores a float32 graph's weights in float16 or int8.

This works on the converted graph and not on layers, so it holds for any kind of block.
"""

import collections
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_bert_blocks.export.tflite.calibration import Channels, calibrate
from keras_bert_blocks.export.tflite.graph import Graph, Op
from keras_bert_blocks.text.encoding import Encoding

_SMALLEST_SIDE = 32  # Output layers and segment tables are narrower. They weigh next to nothing.


def to_float16(graph: Graph) -> None:
    """Only matrices change: float16 can hold neither a norm's epsilon nor the masked score."""
    widen = []
    for number, values in _matrices(graph).items():
        if np.abs(values).max() <= np.finfo("float16").max:
            stored, restored = (
                graph.add_constant(values.astype("float16")),
                graph.add_like(number, "float32"),
            )
            widen.append(graph.operator(Op.DEQUANTIZE, [stored], restored, version=3))
            for operator in graph.operators:
                operator.inputs = [restored if n == number else n for n in operator.inputs]
    graph.operators[:0] = widen


def to_int8(graph: Graph, encodings: list[Encoding]) -> None:
    """Weights get a scale for each row. The runtime scales each token's activations as it goes.

    The inputs of each product are first rebalanced, using what `encodings` show of them.
    """
    matrices = _matrices(graph)
    tables = {operator.inputs[0] for operator in graph.operators if _is_lookup(graph, operator)}
    sources = collections.defaultdict(list)
    for operator in graph.operators:
        if _is_product(graph, operator) and operator.inputs[1] in matrices:
            sources[operator.inputs[1]].append(operator.inputs[0])
    statistics = calibrate(graph, sources, encodings)
    weights = {
        # A tied table is left unscaled, so that one copy serves the lookup and the product.
        number: _Weight(graph, values, statistics.get(number), scaled=number not in tables)
        for number, values in matrices.items()
    }
    rewritten = []
    for operator in graph.operators:
        if _is_product(graph, operator) and operator.inputs[1] in weights:
            rewritten += weights[operator.inputs[1]].product(operator)
        elif _is_lookup(graph, operator) and operator.inputs[0] in weights:
            rewritten += weights[operator.inputs[0]].lookup(operator)
        else:
            rewritten.append(operator)
    graph.operators[:] = rewritten


def _matrices(graph: Graph) -> dict[int, np.ndarray]:
    constants = {number: graph.floats(number) for op in graph.operators for number in op.inputs}
    return {
        number: values
        for number, values in constants.items()
        if values is not None and values.ndim == 2 and min(values.shape) >= _SMALLEST_SIDE
    }


def _is_product(graph: Graph, operator: Any) -> bool:
    return graph.kind(operator) == Op.FULLY_CONNECTED


def _is_lookup(graph: Graph, operator: Any) -> bool:
    return graph.kind(operator) == Op.GATHER and operator.builtinOptions.axis == 0


def balance(weight: np.ndarray, inputs: Channels) -> np.ndarray:
    """What to divide each input channel by, and to multiply its column of `weight` by.

    A few channels are many times wider than the rest and would take up all of int8's range. This
    is SmoothQuant (Xiao et al. 2023), which shares the difference between inputs and weights.
    """
    ranges = [inputs.reach, np.abs(weight).max(axis=0)]
    # A channel that was quiet in the sample may not be quiet in use.
    reach, width = (np.maximum(x, max(np.median(x) / 2, 1e-8)) for x in ranges)
    return np.sqrt(reach / width).astype("float32")


class _Weight:
    """A matrix `[rows, channels]` in int8, and the operators that use it in that form."""

    def __init__(
        self, graph: Graph, values: np.ndarray, inputs: Channels | None, scaled: bool
    ) -> None:
        self.graph = graph
        self.steps: list[tuple[int, int, Any]] = []
        if inputs is not None:
            self.offset = values @ inputs.mean
            self.steps.append((Op.SUB, graph.add_constant(inputs.mean), schema.SubOptionsT()))
            if scaled:
                factors = balance(values, inputs)
                values = values * factors
                self.steps.append((Op.MUL, graph.add_constant(1 / factors), schema.MulOptionsT()))
        self.scales = np.maximum(np.abs(values).max(axis=1), 1e-12) / np.float32(127)
        self.integers = np.rint(values / self.scales[:, None]).astype("int8")
        self.per_row = graph.add_constant(self.integers, self.scales)

    def product(self, operator: Any) -> list[Any]:
        """`x W + b` is `((x - mean) / factors) (factors W) + (mean W + b)`."""
        graph, operators = self.graph, []
        source, _, bias = [*operator.inputs, -1][:3]
        for kind, constant, options in self.steps:
            result = graph.add_like(source, "float32")
            operators.append(graph.operator(kind, [source, constant], result, options))
            source = result
        offset = self.offset if bias < 0 else self.offset + graph.floats(bias)
        operator.inputs = [source, self.per_row, graph.add_constant(offset)]
        operator.opcodeIndex = graph.opcode(Op.FULLY_CONNECTED, version=12)
        operator.builtinOptions.asymmetricQuantizeInputs = True
        return [*operators, operator]

    def lookup(self, operator: Any) -> list[Any]:
        """GATHER knows only one scale for a whole table, so it fetches the rows' scales too."""
        graph, one = self.graph, np.ones(1)
        ids, (output,), options = operator.inputs[1], operator.outputs, operator.builtinOptions
        table, row_scales = (
            graph.add_constant(self.integers, one),
            graph.add_constant(self.scales[:, None]),
        )
        integers, floats = graph.add_like(output, "int8", one), graph.add_like(output, "float32")
        scales = graph.add_like(output, "float32", width=1)
        return [
            graph.operator(Op.GATHER, [table, ids], integers, options, version=2),
            graph.operator(Op.DEQUANTIZE, [integers], floats, version=2),
            graph.operator(Op.GATHER, [row_scales, ids], scales, options),
            graph.operator(Op.MUL, [floats, scales], output, schema.MulOptionsT()),
        ]
