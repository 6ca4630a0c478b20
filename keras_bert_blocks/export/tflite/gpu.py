"""Rewrites a static graph in the forms that LiteRT's GPU accelerator takes.

A file compiles for the GPU alone only if the accelerator takes every op. It takes fewer forms than
TensorFlow's analyzer says, and gets some wrong without an error. So each rule here names what
LiteRT 2.4.1 did when it was run. CPUs run the new forms too, back to TensorFlow Lite 2.12.
"""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from bert_blocks.runtime.interpreter import Runtime
from keras_bert_blocks.export.tflite.editor import Editor
from keras_bert_blocks.export.tflite.graph import Graph, Op, Operator, activation_of
from keras_bert_blocks.export.tflite.half_precision import fit_in_float16
from keras_bert_blocks.export.tflite.simplify import simplify

_BROADCASTING = {
    *(Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MAXIMUM, Op.MINIMUM, Op.SQUARED_DIFFERENCE),
    *(Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL, Op.GREATER, Op.GREATER_EQUAL),
    *(Op.LOGICAL_AND, Op.LOGICAL_OR),
}
#: A packed table's values are whole numbers up to this, times a scale for each row.
_LEVELS = 2**13
#: What the first of the two values in an int32 is multiplied by.
_BASE = 2**15


def suit_gpu(graph: Graph, has_integer_weights: bool) -> None:
    """Changes a graph whose inputs have fixed shapes, once its weights are quantized.

    With integer weights, the tables stay as small as they are, and so are looked up on the CPU.
    """
    if not has_integer_weights:
        _fold_constants(graph)
    fit_in_float16(graph)
    table_rules = (
        [_narrow_table_left_to_cpu] if has_integer_weights else [_packed_table, _widened_table]
    )
    editor = Editor(graph)
    for rule in (
        *table_rules,
        _operands_in_float32,
        _gather_by_a_list,
        _plain_slice,
        _slices_for_split,
        _padded_integers,
        _counted_flags,
        _subtraction_from_a_constant,
        _equal_ranks,
    ):
        editor.apply(rule)
        simplify(graph)


def _fold_constants(graph: Graph) -> None:
    """An op on constants alone is refused. The converter leaves those with large results.

    DeBERTa's projected distance vectors are such. They are found by running the graph once.
    """
    known: set[int] = set()
    widened: set[int] = set()
    wanted: set[int] = set()
    for operator in graph.operators:
        inputs = {number for number in operator.inputs if number >= 0}
        if inputs and all(number in known or graph.is_constant(number) for number in inputs):
            known.update(operator.outputs)
            widened.update(operator.outputs if graph.kind(operator) == Op.DEQUANTIZE else ())
        else:
            wanted |= (inputs & known) - widened
    if not (wanted := wanted - set(graph.main.outputs)):
        return
    ends = zip(graph.names(graph.main.inputs), map(graph.describe, graph.main.inputs), strict=True)
    blank = {name: np.zeros(shape, dtype) for name, (dtype, shape) in ends}
    values = Runtime(graph.serialize(sorted(wanted)))(blank)
    folded = {number: graph.add_constant(values[str(number)]) for number in sorted(wanted)}
    for operator in graph.operators:
        operator.inputs = [folded.get(number, number) for number in operator.inputs]


def _packed_table(editor: Editor, operator: Operator) -> int | None:
    """Stores a float16 table as int32, with two values in each, which is as small and as exact.

    The accelerator gathers from no DEQUANTIZE's output, and TensorFlow Lite 2.17 from no float16.
    EMBEDDING_LOOKUP on int8 will not do either: it silently gives zeros on the accelerator with one
    scale for the table, and on 2.17 with one for each row.
    """
    graph, options = editor.graph, operator.builtinOptions
    if graph.kind(operator) != Op.GATHER:
        return None
    if (table := _stored_in_float16(editor, operator.inputs[0])) is None:
        return None
    if options.axis or options.batchDims or table.shape[1] % 2:
        operator.inputs[0] = graph.add_constant(table)
        return None
    peaks = np.maximum(np.abs(table).max(axis=1, keepdims=True), np.finfo("float32").tiny)
    first, second = np.split(np.rint(table / peaks * _LEVELS).astype("int32") + _LEVELS, 2, axis=1)

    count, width = math.prod(editor.shape(operator.inputs[1])), table.shape[1]
    ids, half, whole = editor.reshaped(operator.inputs[1], [count]), width // 2, [count, width]
    base, middle = (graph.add_constant(np.array(x, "int32")) for x in (_BASE, _LEVELS))
    packed = graph.add_constant(first * _BASE + second)
    words = editor.add(Op.GATHER, [packed, ids], [count, half], options, "int32")
    halves = [
        editor.add(kind, [words, base], [count, half], dtype="int32")
        for kind in (Op.FLOOR_DIV, Op.FLOOR_MOD)
    ]
    rows = editor.add(Op.CONCATENATION, halves, whole, schema.ConcatenationOptionsT(1), "int32")
    rows = editor.add(Op.SUB, [rows, middle], whole, schema.SubOptionsT(), "int32")
    rows = editor.add(Op.CAST, [rows], whole)
    # In two products, because a peak over `_LEVELS` is too small a number for float16.
    rows = editor.add(Op.MUL, [rows, editor.scalar(1 / _LEVELS)], whole, schema.MulOptionsT())
    scales = editor.add(Op.GATHER, [graph.add_constant(peaks), ids], [count, 1], options)
    return editor.add(Op.MUL, [rows, scales], whole, schema.MulOptionsT())


def _operands_in_float32(editor: Editor, operator: Operator) -> None:
    """Later rules may reshape a constant, such as the position vectors, but not a widened one."""
    if editor.graph.kind(operator) in _BROADCASTING:
        for place, number in enumerate(operator.inputs):
            if (values := _stored_in_float16(editor, number)) is not None:
                operator.inputs[place] = editor.graph.add_constant(values)


def _stored_in_float16(editor: Editor, number: int) -> np.ndarray | None:
    """The values of a tensor that DEQUANTIZE makes of a constant, or `None` for any other."""
    widening = editor.producer(number, Op.DEQUANTIZE)
    stored = None if widening is None else editor.graph.constant(widening.inputs[0])
    return None if stored is None or stored.dtype != "float16" else stored.astype("float32")


def _widened_table(editor: Editor, operator: Operator) -> int | None:
    """GATHER crashes on a narrow table, so the table is cast in place of its gathered rows."""
    graph = editor.graph
    if graph.kind(operator) != Op.CAST:
        return None
    gather = editor.producer(operator.inputs[0], Op.GATHER)
    if gather is None or not _is_narrow_table(editor, gather.inputs[0]):
        return None
    dtype, shape = graph.describe(operator.outputs[0])
    table = np.asarray(graph.constant(gather.inputs[0]), dtype)
    inputs = [graph.add_constant(table), gather.inputs[1]]
    return editor.add(Op.GATHER, inputs, shape, gather.builtinOptions, dtype)


def _narrow_table_left_to_cpu(editor: Editor, operator: Operator) -> int | None:
    """With a second axis on the indices, the accelerator refuses the GATHER, and cannot crash."""
    graph, options = editor.graph, operator.builtinOptions
    if graph.kind(operator) != Op.GATHER or options.axis or options.batchDims:
        return None
    table, indices = operator.inputs
    if not _is_narrow_table(editor, table) or len(editor.shape(indices)) != 1:
        return None
    dtype, shape = graph.describe(operator.outputs[0])
    inputs = [table, editor.reshaped(indices, [1, *editor.shape(indices)])]
    return editor.add(Op.GATHER, inputs, [1, *shape], options, dtype)


def _is_narrow_table(editor: Editor, number: int) -> bool:
    """Whether it is a constant of integers under 32 bits, as a `QuantizedEmbedding` has."""
    return editor.graph.is_constant(number) and editor.dtype(number) in ("int8", "uint8", "int16")


def _gather_by_a_list(editor: Editor, operator: Operator) -> int | None:
    """GATHER takes indices with one axis only."""
    if editor.graph.kind(operator) != Op.GATHER or operator.builtinOptions.batchDims:
        return None
    source, indices = operator.inputs
    if editor.dtype(source) not in ("float32", "int32"):
        return None
    shape, count = editor.shape(source), math.prod(editor.shape(indices))
    shape[operator.builtinOptions.axis] = count
    inputs = [source, editor.reshaped(indices, [count])]
    return editor.add(Op.GATHER, inputs, shape, operator.builtinOptions, editor.dtype(source))


def _plain_slice(editor: Editor, operator: Operator) -> int | None:
    """STRIDED_SLICE may not drop an axis, as `x[:, 0]` does. SLICE and RESHAPE do that instead."""
    graph, options = editor.graph, operator.builtinOptions
    if graph.kind(operator) != Op.STRIDED_SLICE or options.ellipsisMask or options.newAxisMask:
        return None
    source, (starts, _, steps) = operator.inputs[0], map(graph.constant, operator.inputs[1:])
    if starts is None or steps is None or (steps != 1).any() or graph.is_constant(source):
        return None
    kept = iter(editor.shape(operator.outputs[0]))
    begin, size = [], []
    for axis, length in enumerate(editor.shape(source)):
        is_from_start = axis >= len(starts) or options.beginMask >> axis & 1
        begin.append(0 if is_from_start else slice(starts[axis], None).indices(length)[0])
        size.append(1 if options.shrinkAxisMask >> axis & 1 else next(kept))
    if size == editor.shape(source):
        return source
    return _slice(editor, source, begin, size)


def _slices_for_split(editor: Editor, operator: Operator) -> None:
    """An op on two parts of one SPLIT is fused into it, and would read a part as it is written."""
    for place, number in enumerate(operator.inputs):
        split = editor.producer(number, Op.SPLIT)
        if split is not None and (axis := editor.graph.integer(split.inputs[0])) is not None:
            size = editor.shape(number)
            begin = [0] * len(size)
            begin[axis] = split.outputs.index(number) * size[axis]
            operator.inputs[place] = _slice(editor, split.inputs[1], begin, size)


def _slice(editor: Editor, source: int, begin: list[int], size: list[int]) -> int:
    bounds = [editor.graph.add_constant(np.array(each, "int32")) for each in (begin, size)]
    return editor.add(Op.SLICE, [source, *bounds], size, dtype=editor.dtype(source))


def _padded_integers(editor: Editor, operator: Operator) -> int | None:
    """PAD fails on integers. This repeats the ends instead, and multiplies the repeats by 0."""
    graph, (source, *others) = editor.graph, operator.inputs
    if graph.kind(operator) != Op.PAD or editor.dtype(source) != "int32":
        return None
    if (margins := graph.constant(others[0])) is None:
        return None
    is_inside = np.pad(np.ones(editor.shape(source), "int32"), margins)
    for axis in np.flatnonzero(margins.any(axis=1)).tolist():
        shape = editor.shape(source)
        places = np.pad(np.arange(shape[axis], dtype="int32"), margins[axis], "edge")
        shape[axis] = len(places)
        inputs = [source, graph.add_constant(places)]
        source = editor.add(Op.GATHER, inputs, shape, schema.GatherOptionsT(axis), "int32")
    inputs = [source, graph.add_constant(is_inside)]
    return editor.add(Op.MUL, inputs, editor.shape(source), schema.MulOptionsT(), "int32")


def _counted_flags(editor: Editor, operator: Operator) -> int | None:
    """CUMSUM fails on integers. MPNet counts padding with it, as a triangle of ones can too."""
    graph, options = editor.graph, operator.builtinOptions
    if graph.kind(operator) != Op.CUMSUM or options.exclusive or options.reverse:
        return None
    flags = editor.producer(operator.inputs[0], Op.CAST)
    dtype, shape = graph.describe(operator.outputs[0])
    if flags is None or editor.dtype(flags.inputs[0]) != "bool" or dtype != "int32":
        return None
    if len(shape) != 2 or graph.integer(operator.inputs[1]) not in (1, -1):
        return None
    inputs = [editor.add(Op.CAST, flags.inputs, shape)]
    inputs += [
        graph.add_constant(x) for x in (np.tri(shape[1], dtype="f"), np.zeros(shape[1], "f"))
    ]
    counts = editor.add(Op.FULLY_CONNECTED, inputs, shape, schema.FullyConnectedOptionsT())
    return editor.add(Op.CAST, [counts], shape, dtype="int32")


def _subtraction_from_a_constant(editor: Editor, operator: Operator) -> int | None:
    """Given a constant array first, SUB silently subtracts the other way round."""
    graph = editor.graph
    if graph.kind(operator) != Op.SUB:
        return None
    constant, computed = operator.inputs
    if not (graph.is_constant(constant) and editor.shape(constant)):
        return None
    dtype, shape = graph.describe(operator.outputs[0])
    inputs = [computed, graph.add_constant(np.array(-1, dtype))]
    negated = editor.add(Op.MUL, inputs, editor.shape(computed), schema.MulOptionsT(), dtype)
    options = schema.AddOptionsT(activation_of(operator))
    return editor.add(Op.ADD, [negated, constant], shape, options, dtype)


def _equal_ranks(editor: Editor, operator: Operator) -> None:
    """The accelerator lines up the axes of unequal ranks otherwise than NumPy, without a word."""
    if editor.graph.kind(operator) not in _BROADCASTING:
        return
    rank = len(editor.shape(operator.outputs[0]))
    for place, number in enumerate(operator.inputs):
        shape = editor.shape(number)
        is_bias = len(shape) == 1 and editor.graph.floats(number) is not None
        is_scalar = not shape and editor.graph.is_constant(number)
        if len(shape) < rank and not (is_bias or is_scalar):
            operator.inputs[place] = editor.reshaped(number, [1] * (rank - len(shape)) + shape)
