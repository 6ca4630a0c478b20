"""Computes arrays with TensorFlow ops."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from bert_blocks.text.spans import SpanRule
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.graph_tokenizer import arrays, characters, spans
from keras_bert_blocks.graph_tokenizer.arrays import Array, Function, still_to_compute
from keras_bert_blocks.graph_tokenizer.tokenizing import Batch, tokenize

_OPS = {
    "ADD": tf.add,
    "SUB": tf.subtract,
    "MUL": tf.multiply,
    "DIV": tf.divide,
    "FLOOR_DIV": tf.math.floordiv,
    "FLOOR_MOD": tf.math.floormod,
    "MINIMUM": tf.minimum,
    "MAXIMUM": tf.maximum,
    "EQUAL": tf.equal,
    "NOT_EQUAL": tf.not_equal,
    "LESS": tf.less,
    "LESS_EQUAL": tf.less_equal,
    "GREATER": tf.greater,
    "GREATER_EQUAL": tf.greater_equal,
    "LOGICAL_AND": tf.logical_and,
    "LOGICAL_OR": tf.logical_or,
    "LOGICAL_NOT": tf.logical_not,
    "SELECT_V2": tf.where,
    "WHERE": tf.where,
    "GATHER": tf.gather,
    "STRIDED_SLICE": tf.strided_slice,
    "EXPAND_DIMS": tf.expand_dims,
    "RESHAPE": tf.reshape,
    "SHAPE": tf.shape,
    "RANGE": tf.range,
    "SUM": tf.reduce_sum,
    "REDUCE_MAX": tf.reduce_max,
    "REDUCE_ANY": tf.reduce_any,
    "CUMSUM": tf.cumsum,
    "SOFTMAX": tf.nn.softmax,
    "TOPK_V2": tf.math.top_k,
    "SCATTER_ND": tf.scatter_nd,
    "UNSORTED_SEGMENT_MIN": tf.math.unsorted_segment_min,
    "ARG_MAX": lambda values, axis: tf.argmax(values, axis, tf.int32),
    "CONCATENATION": lambda *parts: tf.concat(parts, -1),
    "DYNAMIC_UPDATE_SLICE": lambda values, rows, corner: tf.tensor_scatter_nd_update(
        values, corner[None, :1], rows
    ),
}


class Reader:
    """Tokenizes strings. It is one function, so that a SavedModel holds the tables only once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        data = arrays.placeholder("int32", 1)
        self.source = characters.decode_utf8(data)
        self.tokens = tokenize(self.source.text, tokenizer.backend)
        self._results = tf.nest.flatten((self.source, self.tokens))

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
        def read(texts: tf.Tensor) -> list[tf.Tensor]:
            with tf.device("/CPU:0"):
                rows = tf.strings.unicode_decode(texts, "ISO-8859-1")
                rows = tf.concat([rows, tf.fill([tf.size(texts), 1], characters.END)], 1)
                return compute(self._results, {data: tf.concat([[characters.END], rows.values], 0)})

        self._read = read

    def __call__(
        self, parts: Sequence[tf.Tensor], batch: Batch, length: int | None
    ) -> dict[Array, tf.Tensor]:
        """Computes all that leads to `batch.inputs`, from texts or from both halves of pairs."""
        # Stacking fails if the halves differ in length.
        texts = tf.reshape(tf.stack([tf.reshape(part, [-1]) for part in parts]), [-1])
        known = dict(zip(self._results, self._read(texts), strict=True))
        for array in batch.inputs.values():
            known[array] = tf.ensure_shape(compute([array], known)[0], [None, length])
        return known

    def spans(
        self,
        rule: SpanRule,
        batch: Batch,
        known: dict[Array, tf.Tensor],
        served: Mapping[str, tf.Tensor],
        texts: tf.Tensor,
    ) -> dict[str, tf.Tensor]:
        """The spans of `texts` that a model's `served` outputs mean, and what each spells."""
        given = {
            name: arrays.placeholder("float32", served[name].shape.rank) for name in rule.reads
        }
        found = spans.find(rule, spans.Places(self.source, self.tokens, batch), given)
        with tf.device("/CPU:0"):
            rows, scores = tf.cond(
                tf.size(texts) > 0,  # An empty batch has no position to read.
                lambda: compute(found, known | {x: served[name] for name, x in given.items()}),
                lambda: [tf.zeros([0, 1, 3], tf.int32), tf.zeros([0, 1])],
            )
        starts, ends = tf.maximum(rows[..., 0], 0), tf.maximum(rows[..., 1], 0)
        spelled = tf.strings.substr(texts[:, None], starts, ends - starts)
        outputs = {"spans": rows, "span_scores": scores, "span_texts": spelled}
        if rule.types:
            outputs["span_labels"] = tf.gather(["", *rule.types], rows[..., 2] + 1)
        return outputs


def compute(results: Sequence[Array], tensors: dict[Array, Any]) -> list[Any]:
    """`tensors` holds the arrays that are known. Those computed on the way are added to it."""
    for array in still_to_compute(results, tensors):
        inputs = [tensors[source] for source in array.inputs]
        match array.op:
            case "CONSTANT":
                tensors[array] = tf.constant(array.options["value"])
            case "RESULT":
                tensors[array] = inputs[0][array.options["index"]]
            case "CAST":
                tensors[array] = tf.cast(inputs[0], array.dtype)
            case "WHILE":
                tensors[array] = _loop(array, inputs)
            case op:
                tensors[array] = _OPS[op](*inputs)
    return [tensors[array] for array in results]


def _loop(array: Array, state: list[Any]) -> Any:
    def call(function: Function, values: Sequence[Any]) -> list[Any]:
        return compute(function.results, dict(zip(function.parameters, values, strict=True)))

    return tf.while_loop(
        lambda *values: call(array.options["condition"], values)[0],
        lambda *values: call(array.options["step"], values),
        state,
        shape_invariants=[tf.TensorShape([None] * source.rank) for source in array.inputs],
    )
