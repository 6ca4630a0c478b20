"""Stores a float32 graph's weights in float16, int8 or int4.

This works on the converted graph and not on layers, so it holds for any kind of block.
"""

import collections

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from bert_blocks.text.encoding import Encoding
from keras_bert_blocks.export.tflite.balance import Balance, calibrate
from keras_bert_blocks.export.tflite.graph import Graph, Op, Operator

#: A matrix with a shorter side, such as an output layer or a segment table, takes so few bytes
#: that it is not worth rounding to integers.
SMALLEST_SIDE = 32
_FLOAT16_MAX = float(np.finfo("float16").max)
_LARGEST_SCALED_BIAS = _FLOAT16_MAX / 4  # A GPU adds the product to it in float16.
_LEVELS = {"int8": 127, "int4": 7}
#: The shares of a row's largest magnitude that int4 tries as the end of its range.
_CLIPPINGS = np.linspace(1, 0.5, 8, dtype="float32")


def to_float16(graph: Graph) -> None:
    """Only matrices change. The rest takes little room, and may not fit in float16."""
    _store_in_float16(graph, _matrices(graph))


def _store_in_float16(graph: Graph, matrices: dict[int, np.ndarray]) -> None:
    widen = {
        number: _widened(graph, values)
        for number, values in matrices.items()
        if np.abs(values).max() <= _FLOAT16_MAX
    }
    for operator in graph.operators:
        operator.inputs = [widen[n].outputs[0] if n in widen else n for n in operator.inputs]
    graph.operators[:0] = widen.values()


def _widened(graph: Graph, values: np.ndarray) -> Operator:
    """An operator that gives float32 from a float16 copy of `values`."""
    stored = graph.add_constant(values.astype("float16"))
    return graph.operator(Op.DEQUANTIZE, [stored], graph.add_like(stored), version=3)


def to_integers(graph: Graph, dtype: str, encodings: list[Encoding]) -> None:
    """Weights get a scale for each row. The runtime scales each token's activations as it goes.

    The inputs of each product are first rebalanced, using what `encodings` show of them. With
    `"int4"`, a matrix whose rows already have only its 15 values is stored as it is.
    """
    matrices = _matrices(graph)
    tables = {operator.inputs[0] for operator in graph.operators if _is_lookup(graph, operator)}
    sources = collections.defaultdict(list)
    narrow = {}
    for operator in filter(lambda operator: _is_product(graph, operator), graph.operators):
        source, number = operator.inputs[:2]
        if number in matrices:
            sources[number].append(source)
        elif (values := graph.floats(number)) is not None:
            narrow[number] = values
    exact, small = _plan_int4(graph, matrices, tables) if dtype == "int4" else (set(), set())
    channels = calibrate(graph, sources, encodings)

    weights = {}
    for number, values in matrices.items():
        stored, balance = "int4" if number in small else "int8", None
        if number in channels:
            flat = all(len(graph.tensors[source].shape) == 2 for source in sources[number])
            # A tied table keeps its values, so that one copy serves the lookup and the product.
            fixed = number in exact | tables
            balance = Balance(channels[number], None if fixed else values, flat)
        weights[number] = _Weight(graph, values, balance, stored, number in exact)
    rewritten = []
    for operator in graph.operators:
        if _is_product(graph, operator) and operator.inputs[1] in weights:
            rewritten += weights[operator.inputs[1]].product(operator, scales_apart=dtype == "int8")
        elif _is_lookup(graph, operator) and operator.inputs[0] in weights:
            rewritten += weights[operator.inputs[0]].lookup(operator)
        else:
            rewritten.append(operator)
    graph.operators[:] = rewritten
    if dtype == "int4":
        graph.require_runtime("2.17.0")  # The first with version 12 of FULLY_CONNECTED.
        # In a file this small, even the narrow matrices take a noticeable share.
        _store_in_float16(graph, narrow)


def _plan_int4(
    graph: Graph, matrices: dict[int, np.ndarray], tables: set[int]
) -> tuple[set[int], set[int]]:
    """The matrices that int4 holds exactly, and those to store in it. The rest get int8."""
    exact = {number for number, values in matrices.items() if _is_on_grid(values)}
    inner = _inner_weights(graph) & matrices.keys()
    # In a model from `shrink`, a table that is off the grid holds sinusoidal positions, which
    # training could not round. It stays in int8.
    small = inner | (tables & exact if inner and inner <= exact else tables & matrices.keys())
    # Two values share a byte, which neither a slice nor a row of odd length may cut.
    small -= {x.inputs[0] for x in graph.operators if graph.kind(x) == Op.STRIDED_SLICE}
    return exact, {number for number in small if matrices[number].shape[1] % 2 == 0}


def _inner_weights(graph: Graph) -> set[int]:
    """The weights that a norm or another product follows. The others are output layers."""
    followed: set[int] = set()
    weights = set()
    for operator in reversed(graph.operators):
        is_followed = not followed.isdisjoint(operator.outputs)
        if is_followed and _is_product(graph, operator):
            weights.add(operator.inputs[1])
        if is_followed or graph.kind(operator) in (Op.FULLY_CONNECTED, Op.MEAN):
            followed.update(operator.inputs)
    return weights


def _is_on_grid(values: np.ndarray) -> bool:
    """Whether each row is whole numbers from -7 to 7 times a scale, as `shrink` leaves it."""
    steps = values / (_peaks(values)[:, None] / _LEVELS["int4"])
    return bool(np.abs(steps - np.rint(steps)).max() < 1e-3)


def _peaks(values: np.ndarray) -> np.ndarray:
    """Each row's largest magnitude."""
    return np.clip(np.abs(values).max(axis=1), 1e-7, _FLOAT16_MAX)


def _rounded(values: np.ndarray, scales: np.ndarray, levels: int) -> np.ndarray:
    return np.rint(values / scales[:, None]).clip(-levels, levels)


def _clipped_peaks(values: np.ndarray, levels: int) -> np.ndarray:
    """Each row's range with the least squared error, which may clip its largest values."""
    candidates = np.maximum(_CLIPPINGS[:, None] * _peaks(values), 1e-7)
    errors = [
        np.square(_rounded(values, scales, levels) * scales[:, None] - values).sum(axis=1)
        for scales in candidates / levels
    ]
    return candidates[np.argmin(errors, axis=0), np.arange(len(values))]


def _matrices(graph: Graph) -> dict[int, np.ndarray]:
    constants = {number: graph.floats(number) for op in graph.operators for number in op.inputs}
    return {
        number: values
        for number, values in constants.items()
        if values is not None and values.ndim == 2 and min(values.shape) >= SMALLEST_SIDE
    }


def _is_product(graph: Graph, operator: Operator) -> bool:
    return graph.kind(operator) == Op.FULLY_CONNECTED


def _is_lookup(graph: Graph, operator: Operator) -> bool:
    """Whether it picks whole rows of its first input: tokens by id, or a run of positions."""
    if graph.kind(operator) == Op.STRIDED_SLICE:
        before, after = (graph.tensors[n].shape for n in (operator.inputs[0], operator.outputs[0]))
        return len(before) == len(after) == 2 and before[1] == after[1]
    return graph.kind(operator) == Op.GATHER and operator.builtinOptions.axis == 0


class _Weight:
    """A matrix `[rows, channels]` in int8 or int4, and the operators that use it in that form."""

    def __init__(
        self, graph: Graph, values: np.ndarray, balance: Balance | None, dtype: str, is_exact: bool
    ) -> None:
        self.graph, self.balance, self.dtype = graph, balance, dtype
        if balance is not None:
            self.offset = values @ balance.mean
            values = balance.apply_to(values)
        self.levels = _LEVELS["int4" if is_exact else dtype]
        clips = dtype == "int4" and not is_exact
        peaks = _clipped_peaks(values, self.levels) if clips else _peaks(values)
        # A table stores its peaks in float16, so the scales are made from the rounded peaks. An
        # exact matrix keeps its own, since the converter may have folded any factor into them.
        self.peaks = peaks.astype("float16")
        self.scales = (peaks if is_exact else self.peaks.astype("float32")) / self.levels
        self.integers = _rounded(values, self.scales, self.levels).astype("int8")
        #: The one scale that gives each value as a share of its row's peak.
        self.step = np.array([1 / self.levels], "float32")

    def product(self, operator: Operator, scales_apart: bool) -> list[Operator]:
        """The operators that replace a FULLY_CONNECTED with this weight.

        Before TensorFlow Lite 2.17, that op takes only one scale for the whole weight. With
        `scales_apart`, it is given one, and a MUL after it gives each unit its own.
        """
        assert self.balance is not None
        graph, options = self.graph, operator.builtinOptions
        source, _, bias = [*operator.inputs, -1][:3]
        before = self.balance.operators(graph, source)
        offset = self.offset if bias < 0 else self.offset + graph.floats(bias)
        scales, version, after = self.scales, 12, []
        if scales_apart:
            (output,), peaks = operator.outputs, self.scales * self.levels
            operator.outputs = [graph.add_like(output)]
            inputs = [*operator.outputs, graph.add_constant(peaks)]
            activation = options.fusedActivationFunction
            if np.abs(offset / peaks).max() <= _LARGEST_SCALED_BIAS:
                after = [graph.operator(Op.MUL, inputs, output, schema.MulOptionsT(activation))]
            else:  # A dead unit has almost no peak, so the bias is added after the scaling.
                scaled = [graph.add_like(output), graph.add_constant(offset)]
                after = [
                    graph.operator(Op.MUL, inputs, scaled[0], schema.MulOptionsT()),
                    graph.operator(Op.ADD, scaled, output, schema.AddOptionsT(activation)),
                ]
                offset = np.zeros_like(offset)
            options.fusedActivationFunction = schema.ActivationFunctionType.NONE
            scales, version, offset = self.step, 9, offset / peaks
        weight = graph.add_constant(self.integers, scales, self.dtype)
        operator.inputs = [before[-1].outputs[0], weight, graph.add_constant(offset)]
        operator.opcodeIndex = graph.opcode(Op.FULLY_CONNECTED, version)
        options.asymmetricQuantizeInputs = True
        return [*before, operator, *after]

    def lookup(self, operator: Operator) -> list[Operator]:
        """The operators that replace a GATHER or a slice of this table.

        Those ops take only one scale for a whole table, so each row's peak is looked up too.
        """
        graph, step = self.graph, self.step
        kind, options = graph.kind(operator), operator.builtinOptions
        rows, (output,) = operator.inputs[1:], operator.outputs
        table = graph.add_constant(self.integers, step, self.dtype)
        integers, floats = graph.add_like(output, self.dtype, step), graph.add_like(output)
        if self.dtype == "int4":
            # TensorFlow Lite 2.17, the last for iOS, can cast int4 but cannot dequantize it.
            whole = graph.add_like(output)
            shares = [
                graph.operator(kind, [table, *rows], integers, options, version=7),
                graph.operator(Op.CAST, [integers], whole, version=6),
                graph.operator(
                    Op.MUL, [whole, graph.add_constant(step)], floats, schema.MulOptionsT()
                ),
            ]
        else:
            shares = [
                graph.operator(kind, [table, *rows], integers, options, version=2),
                graph.operator(Op.DEQUANTIZE, [integers], floats, version=2),
            ]
        widen, peaks = _widened(graph, self.peaks[:, None]), graph.add_like(output, width=1)
        return [
            widen,
            *shares,
            graph.operator(kind, [widen.outputs[0], *rows], peaks, options),
            graph.operator(Op.MUL, [floats, peaks], output, schema.MulOptionsT()),
        ]
