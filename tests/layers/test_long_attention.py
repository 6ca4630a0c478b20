"""Attention in tiles, against NumPy on the whole square. On any backend."""

import keras
import numpy as np
import pytest

from keras_bert_blocks import MultiHeadSelfAttention, RotaryEmbedding, TransformerEncoder
from tests.helpers import assert_close, to_numpy

LONG = 421  # More than three tiles, and no multiple of one.


def turned(x, places, base):
    """Each pair of channels as a complex number."""
    half = x.shape[-1] // 2
    angles = places[:, :, None, None] * base ** -(np.arange(half) / half)
    pairs = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([pairs.real, pairs.imag], axis=-1)


def whole_square(layer, x, real, sequences):
    to_output, output_bias, kernel, bias = (
        to_numpy(weight)
        for dense in (layer.output_dense, layer.query_key_value)
        for weight in dense.weights
    )
    at = np.arange(x.shape[1])
    query, key, value = (y.reshape(*x.shape[:2], 2, -1) for y in np.split(x @ kernel + bias, 3, -1))
    query, key = (turned(y, at[None], layer.rotary_base) for y in (query, key))
    readable = (real[:, None] > 0) & (sequences[:, None] == sequences[:, :, None])
    readable &= abs(at - at[:, None]) <= (layer.attention_window or len(at))
    readable &= (at <= at[:, None]) | (not layer.causal)
    scores = np.einsum("bqnd,bknd->bnqk", query, key) / query.shape[-1] ** 0.5
    weights = np.exp(scores) * readable[:, None] + 1e-30
    mixed = np.einsum("bnqk,bknd->bqnd", weights / weights.sum(-1, keepdims=True), value)
    return mixed.reshape(x.shape) @ to_output + output_bias


def batch(length):
    x = np.random.default_rng(0).normal(size=(2, length, 8)).astype("float32")
    at = np.arange(length)
    real = (at < np.array([[length], [length - 9]])).astype("int32")
    return x, real, (at > np.array([[length], [length // 3]])).astype("int32")


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("window", "causal"), [(None, False), (5, False), (70, True)])
def test_tiles_give_what_the_square_gives_at_any_length(window, causal, training):
    layer = MultiHeadSelfAttention(
        2, attention_window=window, causal=causal, rotary_base=50, initializer_range=0.3
    )
    inputs = [keras.Input((None, 8)), *(keras.Input((None,), dtype="int32") for _ in range(2))]
    outputs = layer(inputs[0], padding_mask=inputs[1], sequence_ids=inputs[2], training=training)
    model = keras.Model(inputs, outputs)

    def run(*arrays):
        return model(list(arrays), training=training)

    runs = [run]
    if keras.backend.backend() == "tensorflow":  # Only there is the length ever unknown.
        import tensorflow as tf

        runs.append(tf.function(run, [tf.TensorSpec(x.shape, x.dtype) for x in inputs]))
    for length in (20, LONG):
        x, real, sequences = batch(length)
        expected = whole_square(layer, x, real, sequences)[real > 0]
        for each in runs:
            assert_close(to_numpy(each(x, real, sequences))[real > 0], expected, 3e-5)


@pytest.mark.parametrize("window", [None, 5])
def test_chosen_positions_a_mask_and_the_weights(window):
    layer = MultiHeadSelfAttention(
        2, attention_window=window, rotary_base=50, initializer_range=0.3
    )
    x, real, sequences = batch(LONG)
    positions = np.tile(np.arange(400)[::-1], (2, 1))
    found = layer(x, sequence_ids=sequences, output_positions=positions)
    expected = whole_square(layer, x, np.ones_like(real), sequences)[:, positions[0]]
    assert_close(found, expected, 3e-5)
    mask = sequences[:, None] == sequences[:, :, None]
    found, weights = layer(
        x, attention_mask=mask, output_positions=positions, return_attention_scores=True
    )
    assert_close(found, expected, 3e-5)
    assert weights.shape == (2, 2, 400, LONG)


def test_position_ids_turn_the_vectors():
    x = np.random.default_rng(0).normal(size=(2, 3, 2, 6)).astype("float32")
    places = np.array([[0, 5, 6], [9, 2, 40]])
    assert_close(RotaryEmbedding(30)(x, position_ids=places), turned(x, places, 30))
    stack = TransformerEncoder(2, 2, 8, rotary_base=30, initializer_range=0.3)
    x, order = batch(12)[0], np.random.default_rng(1).permutation(12)
    shuffled = stack(x[:, order], position_ids=np.tile(order, (2, 1)))
    assert_close(shuffled, to_numpy(stack(x))[:, order])


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="reads TensorFlow's graph")
@pytest.mark.parametrize(("pattern", "training"), [("GL", False), ("L", True)])
def test_nothing_is_as_large_as_the_square(pattern, training):
    import tensorflow as tf

    stack = TransformerEncoder(
        2, 2, 8, attention_window=8, attention_pattern=pattern, rotary_base=9
    )
    stack.build((None, None, 8))
    specs = tf.TensorSpec((1, 4096, 8)), tf.TensorSpec((1, 4096), "int32")
    traced = tf.function(lambda x, ids: stack(x, ids, sequence_ids=ids, training=training))
    graph = traced.get_concrete_function(*specs).graph.as_graph_def(add_shapes=True)
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    shapes = [shape for node in nodes for shape in node.attr["_output_shapes"].list.shape]
    largest = max(np.prod([abs(axis.size) for axis in shape.dim]) for shape in shapes)
    assert 4096 * 128 <= largest < 4096**2 / 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_window": 0}, "attention_window"),
        ({"attention_pattern": "GX"}, "attention_pattern"),
        ({"rotary_base": -1}, "rotary_base"),
        ({"rotary_base": 100, "head_dim": 3}, "pairs of channels"),
        ({"attention_pattern": "GL", "sharing": "all"}, "must be alike"),
        ({"use_bias": False, "bottleneck_dim": 4}, "takes no `use_bias`"),
        ({"pre_norm": True, "embedding_norm": True, "sharing": "all"}, "must be alike"),
        ({"bottleneck_dim": 4, "sharing": "attention"}, "Bottleneck layers share"),
        ({"conv_kernel_size": 2}, "must be odd"),
    ],
)
def test_bad_options_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        TransformerEncoder(2, 2, 8, **arguments)
