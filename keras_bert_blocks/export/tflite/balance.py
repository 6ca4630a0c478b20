"""Evens out the inputs of a matrix product, so that int8 can hold them.

A few channels of a Transformer's activations are many times larger than the rest. They would take
up all of int8's range and leave the others a step or two. Three changes prevent that, and the
weights undo each exactly:

1. Subtract each channel's mean, and add its share to the bias.
2. Share each channel's scale between the inputs and the weights (as in SmoothQuant).
3. Rotate each run of 32 channels (as in QuaRot). That spreads out the spikes of single tokens,
   which no fixed scale can foresee.
"""

import dataclasses
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from bert_blocks.runtime.interpreter import Runtime
from bert_blocks.text.encoding import Encoding
from keras_bert_blocks.export.tflite.graph import Graph, Op, Operator

_RUN = 32  # Longer runs gain little, and the rotation is computed in float.
# A Hadamard matrix, scaled so that it is its own inverse.
_PARITY = np.bitwise_count(np.arange(_RUN)[:, None] & np.arange(_RUN)) % 2
_ROTATION = (np.where(_PARITY, -1, 1) / np.sqrt(_RUN)).astype("float32")


@dataclasses.dataclass
class Channels:
    """Running statistics of each column of `[rows, channels]`."""

    count: int = 0
    total: np.ndarray | float = 0.0
    squares: np.ndarray | float = 0.0

    def add(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        self.total = self.total + rows.sum(axis=0, dtype="float64")
        self.squares = self.squares + np.square(rows).sum(axis=0, dtype="float64")

    @property
    def mean(self) -> np.ndarray:
        return np.asarray(self.total / self.count, "float32")

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(np.maximum(self.squares / self.count - (self.total / self.count) ** 2, 0))


def calibrate(
    graph: Graph, sources: dict[int, list[int]], encodings: list[Encoding]
) -> dict[int, Channels]:
    """Measures what each weight multiplies. `sources` gives those tensors for each weight."""
    runtime = Runtime(graph.serialize(sorted({n for group in sources.values() for n in group})))
    statistics = {weight: Channels() for weight in sources}
    for encoding in encodings:
        outputs = runtime.run([encoding])
        for weight, group in sources.items():
            for values in (outputs[str(number)] for number in group):
                # A static graph's later rows are padding.
                statistics[weight].add(values.reshape(-1, values.shape[-1])[: len(encoding)])
    return statistics


class Balance:
    """The changes for one weight, wherever it is used.

    Args:
        inputs: What the weight multiplies.
        weight: `[rows, channels]`, or `None` if it must not change.
        flat: Whether its inputs are always matrices, as the rotation needs.
    """

    def __init__(self, inputs: Channels, weight: np.ndarray | None, flat: bool) -> None:
        self.mean = inputs.mean
        self.rotates = weight is not None and flat and len(self.mean) % _RUN == 0
        self.factors = None
        if weight is not None:
            # Both have a floor, because a channel that was quiet in the sample may be loud in use.
            spread, strength = (
                np.maximum(x, max(np.median(x) / 2, x.max() / 1000, 1e-8))
                for x in (inputs.deviation, np.linalg.norm(weight, axis=0))
            )
            factors = np.sqrt(spread / strength)
            self.factors = (factors / np.median(factors)).astype("float32")

    def apply_to(self, weight: np.ndarray) -> np.ndarray:
        if self.factors is not None:
            weight = weight * self.factors
        if self.rotates:
            weight = (weight.reshape(-1, _RUN) @ _ROTATION).reshape(weight.shape)
        return weight

    def operators(self, graph: Graph, source: int) -> list[Operator]:
        """The operators that balance the tensor `source`. The last one's output replaces it."""
        operators: list[Operator] = []

        def then(kind: int, constant: np.ndarray, output: int, options: Any = None) -> None:
            inputs = [operators[-1].outputs[0] if operators else source]
            inputs += [graph.add_constant(constant)] + [-1] * (kind == Op.FULLY_CONNECTED)
            version = 6 if kind == Op.FULLY_CONNECTED else 1  # Version 6 made the bias optional.
            operators.append(graph.operator(kind, inputs, output, options, version))

        then(Op.SUB, self.mean, graph.add_like(source), schema.SubOptionsT())
        if self.factors is not None:
            then(Op.MUL, 1 / self.factors, graph.add_like(source), schema.MulOptionsT())
        if self.rotates:
            options = schema.FullyConnectedOptionsT()
            then(Op.RESHAPE, np.array([-1, _RUN], "int32"), graph.add_rows(source, _RUN))
            then(Op.FULLY_CONNECTED, _ROTATION, graph.add_rows(source, _RUN), options)
            then(Op.RESHAPE, np.array([-1, len(self.mean)], "int32"), graph.add_like(source))
        return operators
