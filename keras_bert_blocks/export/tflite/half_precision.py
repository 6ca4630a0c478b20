"""Keeps a static graph's values within float16, in which phones' GPUs compute by default.

Float16 ends at 65,504, and GPUs take anything under 0.00006 for 0. So a masked score of -1e9 would
be infinite, an epsilon of 1e-12 would vanish, and a norm could not square an activation over 255,
which DistilBERT has. In float32, the rewritten graph computes what the original does.
"""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_bert_blocks.export.tflite.editor import Editor
from keras_bert_blocks.export.tflite.graph import Graph, Op, Operator
from keras_bert_blocks.export.tflite.simplify import simplify

#: A constant this large can only be a mask, since adding it wipes out the other number.
_HUGE = 1e8
#: What a mask adds to a hidden score. Three masks may add up without overflowing.
_MASK = 2e4
#: What every hidden score is then raised to. No real score comes near it.
_HIDDEN_SCORE = -1e4
#: The least deviation that a norm divides by. Float16 holds both it and its inverse.
_LEAST_DEVIATION = 2.0**-13


def fit_in_float16(graph: Graph) -> None:
    editor = Editor(graph)
    editor.apply(_Masks(graph))
    editor.apply(_scaled_norm)
    simplify(graph)


class _Masks:
    """A rule that shrinks the huge constants which only ever reach a softmax."""

    def __init__(self, graph: Graph) -> None:
        self._masked: set[int] = set()
        self._reach_outputs = set(graph.main.outputs)  # Other than through a softmax.
        for operator in reversed(graph.operators):
            if graph.kind(operator) != Op.SOFTMAX and self._reach_outputs & {*operator.outputs}:
                self._reach_outputs.update(operator.inputs)

    def __call__(self, editor: Editor, operator: Operator) -> None:
        graph = editor.graph
        if graph.kind(operator) == Op.SOFTMAX:
            if (scores := operator.inputs[0]) in self._masked:
                # Adding -1e9 rounds every score to the same number, so a query with nothing to read
                # attends evenly. A smaller mask needs this floor to do likewise.
                floored = [scores, editor.scalar(_HIDDEN_SCORE)]
                operator.inputs = [editor.add(Op.MAXIMUM, floored, editor.shape(scores))]
            return
        if self._reach_outputs & {*operator.outputs}:
            return
        for place, number in enumerate(operator.inputs):
            if (values := graph.floats(number)) is None:
                continue
            if (is_huge := np.abs(values) >= _HUGE).any():
                smaller = np.where(is_huge, np.sign(values) * _MASK, values).astype("float32")
                operator.inputs[place] = graph.add_constant(smaller)
                self._masked.add(operator.inputs[place])
        if not self._masked.isdisjoint(operator.inputs):
            self._masked.update(operator.outputs)


def _scaled_norm(editor: Editor, operator: Operator) -> int | None:
    """Rewrites `1 / √(mean(x²) + ε)`, or the same with a sum or a maximum, as norms have it.

    It divides `x` and `√ε` by the row's peak before squaring them, and the result by it afterwards.
    The squares then lie between 0 and 1, whatever the size of `x`.
    """
    graph = editor.graph
    if graph.kind(operator) != Op.RSQRT:
        return None
    guard = editor.producer(operator.inputs[0], Op.ADD, Op.MAXIMUM)
    if guard is None or (epsilon := graph.floats(guard.inputs[1])) is None or epsilon.size != 1:
        return None
    total = editor.producer(guard.inputs[0], Op.MEAN, Op.SUM)
    if total is None or not total.builtinOptions.keepDims or epsilon.item() < 0:
        return None
    if (x := _root_of(editor, total.inputs[0])) is None:
        return None

    rows, whole = editor.shape(guard.inputs[0]), editor.shape(x)
    axes, over_axes = total.inputs[1], total.builtinOptions
    root = math.sqrt(epsilon.item())
    least = editor.scalar(max(root, _LEAST_DEVIATION))
    peak = editor.add(Op.REDUCE_MAX, [editor.add(Op.ABS, [x], whole), axes], rows, over_axes)
    peak = editor.add(Op.MAXIMUM, [peak, least], rows)
    scaled = editor.add(Op.DIV, [x, peak], whole, schema.DivOptionsT())
    squares = editor.add(Op.SQUARE, [scaled], whole)
    variance = editor.add(graph.kind(total), [squares, axes], rows, over_axes)
    scaled_root = editor.add(Op.DIV, [least, peak], rows, schema.DivOptionsT())
    guarded = [variance, editor.add(Op.SQUARE, [scaled_root], rows)]
    if root < _LEAST_DEVIATION:  # Adding a larger epsilon would move every row. A floor does not.
        variance = editor.add(Op.MAXIMUM, guarded, rows)
    else:
        variance = editor.add(graph.kind(guard), guarded, rows, guard.builtinOptions)
    inverse = editor.add(Op.RSQRT, [variance], rows)
    return editor.add(Op.DIV, [inverse, peak], rows, schema.DivOptionsT())


def _root_of(editor: Editor, squares: int) -> int | None:
    """The tensor of which `squares` holds the squares, or `None` if it is not made so."""
    if difference := editor.producer(squares, Op.SQUARED_DIFFERENCE):
        return editor.add(Op.SUB, difference.inputs, editor.shape(squares), schema.SubOptionsT())
    product = editor.producer(squares, Op.SQUARE, Op.MUL)
    return product.inputs[0] if product and len(set(product.inputs)) == 1 else None
