"""The layers against plain NumPy, and the invariants of masking, packing and sharing."""

import math

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_bert_blocks import layers
from tests.helpers import assert_close, to_numpy
from tests.sweeps import sweep


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def stack(**arguments):
    keras.utils.set_random_seed(0)
    defaults = {"num_layers": 2, "num_heads": 2, "intermediate_dim": 12, "initializer_range": 0.5}
    encoder = layers.TransformerEncoder(**defaults | arguments)
    encoder.build((None, None, 8))
    return encoder


@pytest.mark.parametrize(("width", "head_dim"), [(6, None), (7, 3)])
def test_attention_matches_numpy(width, head_dim):
    x = normal(1, 4, width)
    layer = layers.MultiHeadSelfAttention(2, head_dim=head_dim, initializer_range=0.5)
    causal = np.tril(np.ones((1, 4, 4), bool))
    outputs, weights = layer(x, attention_mask=causal, return_attention_scores=True)
    kernel, bias, output_kernel, output_bias = layer.get_weights()
    query, key, value = (x[0] @ kernel + bias).reshape(4, 3, 2, 3).transpose(1, 2, 0, 3)
    expected = np.exp(query @ key.transpose(0, 2, 1) / math.sqrt(3)) * causal
    expected /= expected.sum(-1, keepdims=True)
    assert_close(weights[0], expected)
    context = np.concatenate(expected @ value, axis=-1)
    assert_close(outputs[0], context @ output_kernel + output_bias)


def test_sinusoids_follow_the_formula():
    vectors = layers.PositionEmbedding(10, "sinusoidal")(normal(1, 6, 4))
    expected = [math.sin(5), math.cos(5), math.sin(5 / 100), math.cos(5 / 100)]
    assert_close(vectors[0, 5], np.array(expected))


def test_factorized_embedding_is_a_lookup_and_a_projection():
    layer = layers.FactorizedEmbedding(9, 2, 5)
    outputs = layer(np.array([[3, 8]]))
    table, kernel, bias = layer.get_weights()
    assert_close(outputs[0], table[[3, 8]] @ kernel + bias)


@pytest.fixture(scope="module")
def encoder():
    return stack()


@settings(max_examples=10)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_packed_sequences_do_not_see_each_other(encoder, lengths):
    x = normal(1, sum(lengths), 8)
    packed = encoder(x, sequence_ids=np.repeat(np.arange(len(lengths)), lengths)[None])
    apart = [to_numpy(encoder(part)) for part in np.split(x, np.cumsum(lengths)[:-1], axis=1)]
    assert_close(packed, np.concatenate(apart, axis=1))


@pytest.mark.parametrize("shape", [{}, {"sharing": "all"}, {"head_dim": 3}])
def test_output_positions_give_the_same_values(shape):
    encoder, x = stack(**shape), normal(2, 5, 8)
    masks = {
        "padding_mask": np.array([[1] * 5, [1, 1, 1, 0, 0]]),
        "sequence_ids": np.array([[1, 1, 2, 2, 2]] * 2),
    }
    positions = np.array([[4, 0], [1, 2]])
    expected = np.take_along_axis(to_numpy(encoder(x, **masks)), positions[..., None], axis=1)
    for few in (False, True):
        assert_close(encoder(x, output_positions=positions, few_outputs=few, **masks), expected)


def test_keras_masks_pass_through_every_layer():
    model = keras.Sequential(
        [
            layers.FactorizedEmbedding(9, 4, 8, mask_zero=True, initializer_range=0.5),
            layers.MultiHeadSelfAttention(2, initializer_range=0.5),
            layers.TransformerBlock(2, 12, initializer_range=0.5),
            stack(),
            layers.MaskedLMHead(vocabulary_size=9, initializer_range=0.5),
            keras.layers.GlobalAveragePooling1D(),
        ]
    )
    assert_close(model(np.array([[3, 5, 0, 0]])), model(np.array([[3, 5]])))


@pytest.mark.parametrize("shape", [{}, {"bottleneck_dim": 4}, {"conv_kernel_size": 3}])
def test_a_keras_mask_holds_beside_other_tensor_arguments(shape):
    embedding, encoder = keras.layers.Embedding(9, 8, mask_zero=True), stack(num_layers=1, **shape)
    picked = encoder(embedding(np.array([[3, 5, 0]])), output_positions=np.array([[1, 2]]))
    pooled = keras.layers.GlobalAveragePooling1D()(picked)
    assert_close(pooled, encoder(embedding(np.array([[3, 5]])))[:, 1])


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_a_fully_padded_row_is_finite(dtype):
    outputs = stack(dtype=dtype)(normal(1, 3, 8), padding_mask=np.zeros((1, 3), bool))
    assert np.isfinite(to_numpy(keras.ops.cast(outputs, "float32"))).all()


ATTENTION, FEED_FORWARD, NORMS = 4 * (8 * 8 + 8), 2 * 8 * 12 + 12 + 8, 4 * 8


@pytest.mark.parametrize(
    ("sharing", "expected"),
    [
        ("all", 2 * (ATTENTION + FEED_FORWARD + NORMS)),
        ("attention", 2 * ATTENTION + 6 * (FEED_FORWARD + NORMS)),
        ("feed_forward", 2 * FEED_FORWARD + 6 * (ATTENTION + NORMS)),
    ],
)
def test_sharing_in_groups(sharing, expected):
    shared, plain = stack(num_layers=6, sharing=sharing, num_groups=2), stack(num_layers=6)
    assert shared.count_params() == expected
    for layer, block in enumerate(plain.blocks):
        for part in ("attention", "feed_forward"):
            getattr(block, part).set_weights(getattr(shared.block_at(layer), part).get_weights())
    assert_close(shared(normal(1, 3, 8)), plain(normal(1, 3, 8)))


@pytest.mark.parametrize("sharing", sweep(["none", "all"], quick=["all"]))
def test_recomputation_gives_the_same_training_with_dropout_on(sharing):
    results = []
    for recompute in (False, True):
        model = keras.Sequential(
            [keras.Input((5, 8)), stack(sharing=sharing, recompute=recompute, dropout=0.3)]
        )
        model.compile(keras.optimizers.SGD(0.1), "mse")
        for _ in range(2):
            model.train_on_batch(normal(2, 5, 8), normal(2, 5, 8)[::-1].copy())
        results.append(model.get_weights())
    assert_close(*results)


@pytest.mark.parametrize("nested", [False, True])
def test_a_tied_head_stays_tied_through_saving(tmp_path, nested):
    ids = keras.Input((None,), dtype="int32")
    embeddings = layers.BertEmbeddings(9, 8, embedding_dim=4, name="table")
    model = keras.Model(ids, layers.MaskedLMHead(embeddings, name="head")(embeddings(ids)))
    (keras.Sequential([keras.Input((None,), dtype="int32"), model]) if nested else model).save(
        tmp_path / "m.keras"
    )
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    loaded = loaded.layers[0] if nested else loaded
    assert loaded.get_layer("head").token_embedding is loaded.get_layer("table")
    assert_close(loaded(np.array([[1, 2]])), model(np.array([[1, 2]])), 0)


def test_repeated_ids_do_not_inflate_a_stock_optimizers_step():
    model = keras.Sequential(
        [keras.Input((100,), dtype="int32"), layers.FactorizedEmbedding(3, None, 2)]
    )
    model.compile(keras.optimizers.Adam(0.01), "mse")
    before = model.get_weights()[0]
    model.train_on_batch(np.ones((1, 100), "int32"), np.ones((1, 100, 2)))
    assert_close(model.get_weights()[0][1] - before[1], np.full(2, 0.01))  # Adam's first step.


@pytest.mark.parametrize(
    ("ids", "message"),
    [([[9]], "from 0 to 8.*Received: 9"), ([[-1]], "Received: -1"), ([[1] * 5], "5 positions")],
)
def test_bad_ids_are_refused(ids, message):
    with pytest.raises(ValueError, match=message):
        layers.BertEmbeddings(9, 8, max_sequence_length=4)(np.array(ids))


def test_heads_must_divide_the_width():
    with pytest.raises(ValueError, match="num_heads=3, hidden_dim=8"):
        layers.TransformerBlock(3, 12)(normal(1, 2, 8))
