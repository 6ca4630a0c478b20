"""Writes the arrays of `graph_tokenizer` into a TFLite graph, as builtin ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_bert_blocks.export.tflite.graph import Graph, Op
from keras_bert_blocks.graph_tokenizer.arrays import Array, Function, still_to_compute

#: The ops whose result has their input's shape, if any other input is a scalar.
_KEEP_SHAPE = ("CAST", "CUMSUM", "ADD", "SUB", "MUL", "MINIMUM", "MAXIMUM")


class Writer:
    """Appends to one of a graph's subgraphs. Tensors are referred to by their numbers."""

    def __init__(self, graph: Graph, subgraph: schema.SubGraphT) -> None:
        self.graph, self.subgraph = graph, subgraph
        #: The tensor that holds each array, or the tensors of an op that has several results.
        self.tensors: dict[Array, Any] = {}
        self._constants: dict[Any, int] = {}
        self._computed: dict[Any, int] = {}

    def add_input(self, array: Array, shape: Sequence[int]) -> int:
        self.tensors[array] = self._add_tensor(array.dtype, shape)
        return self.tensors[array]

    def write(self, results: Sequence[Array]) -> list[int]:
        """Adds the ops that `results` still need, and returns their tensors.

        LiteRT prepares every op anew for each text, so equal ops are written only once. `results`
        are the exception, because each output needs a tensor of its own.
        """
        outermost = set(results)
        for array in still_to_compute(results, self.tensors):
            inputs = [self.tensors[source] for source in array.inputs]
            if array.op == "SHAPE":
                inputs = [self.tensors[self._first_of_its_shape(array.inputs[0])]]
            if array.op == "CONSTANT":
                self.tensors[array] = self._constant(array.options["value"])
            elif array.op == "RESULT":
                self.tensors[array] = inputs[0][array.options["index"]]
            elif "results" in array.options:
                self.tensors[array] = self._add_operator(array, inputs)
            else:
                key = array.op, array.dtype, *inputs
                if key not in self._computed or array in outermost:
                    (self._computed[key],) = self._add_operator(array, inputs)
                self.tensors[array] = self._computed[key]
        return [self.tensors[array] for array in results]

    def _first_of_its_shape(self, array: Array) -> Array:
        """The earliest array known to have the same shape, so that such arrays share a SHAPE op."""
        alike = [source for source in array.inputs if source.rank and array.op in _KEEP_SHAPE]
        if array.op == "GATHER" and array.inputs[0].rank == 1:
            alike = array.inputs[1:]
        is_known = len(alike) == 1 and alike[0] in self.tensors
        return self._first_of_its_shape(alike[0]) if is_known else array

    def _add_operator(self, array: Array, inputs: list[int]) -> list[int]:
        kinds = array.options.get("results", [(array.dtype, array.rank)])
        shape = array.options.get("shape")
        operator = self.graph.operator(getattr(Op, array.op), inputs, 0, self._options(array))
        operator.outputs = [self._add_tensor(dtype, shape or [-1] * rank) for dtype, rank in kinds]
        self.subgraph.operators.append(operator)
        return operator.outputs

    def _add_tensor(self, dtype: str, shape: Sequence[int], buffer: int = 0) -> int:
        """Adds a tensor. A length of -1 in `shape` is found when the graph runs."""
        tensor = schema.TensorT(type=getattr(schema.TensorType, dtype.upper()), buffer=buffer)
        tensor.shape, tensor.shapeSignature = np.abs(shape), shape if -1 in shape else None
        self.subgraph.tensors.append(tensor)
        return len(self.subgraph.tensors) - 1

    def _constant(self, value: np.ndarray) -> int:
        key = value.dtype.name, value.shape, self.graph.add_buffer(value)
        if key not in self._constants:
            self._constants[key] = self._add_tensor(*key)
        return self._constants[key]

    def _options(self, array: Array) -> Any:
        """The op's options, or `None` where LiteRT's defaults of all zeros are right."""
        match array.op:
            case "ARG_MAX":
                return schema.ArgMaxOptionsT(schema.TensorType.INT32)
            case "SHAPE":
                return schema.ShapeOptionsT(schema.TensorType.INT32)
            case "CONCATENATION":
                return schema.ConcatenationOptionsT(array.rank - 1)
            case "SOFTMAX":
                return schema.SoftmaxOptionsT(1.0)
            case "WHILE":
                parts = (self._body(array.options[name]) for name in ("condition", "step"))
                return schema.WhileOptionsT(*parts)
        return None

    def _body(self, function: Function) -> int:
        """Writes a loop's condition or step as a subgraph, and returns its number."""
        body = schema.SubGraphT(tensors=[], operators=[])
        writer = Writer(self.graph, body)
        body.inputs = [writer.add_input(array, [-1] * array.rank) for array in function.parameters]
        body.outputs = writer.write(function.results)
        self.graph.bodies.append(body)
        return len(self.graph.bodies)  # The main subgraph comes before them.
