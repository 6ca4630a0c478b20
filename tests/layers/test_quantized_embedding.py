"""The table of codes, on any backend."""

import keras
import numpy as np
import pytest

from keras_bert_blocks import QuantizedEmbedding
from tests.helpers import assert_close, to_numpy

TOKENS = 900


def gaussian_table(width, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(TOKENS, width)) * random.uniform(0.5, 2, (TOKENS, 1)) + 3


def quantized(width=48, codes=6, order=None, **settings):
    layer = QuantizedEmbedding(TOKENS, width, codes, refined_tokens=270, **settings)
    layer.quantize(gaussian_table(width), order)
    return layer


def decoded(layer, token_id):
    """One token's vector, by the documented format."""
    codebook, codes, ranks, scales, lengths, centre = to_numpy(layer.table_weights)
    vector, start = 0, 0
    for scale, count in zip(scales, [TOKENS, 270, 90, 30, 10], strict=True):
        if ranks[token_id] < count:
            vector += scale * np.concatenate(codebook[codes[start + ranks[token_id]]])
        start += count
    return (vector * lengths[token_id])[: len(centre)] + centre


def errors(layer, table):
    """Each row's squared error, as a share of its squared length."""
    found, centre = to_numpy(layer(np.arange(TOKENS)[None]))[0], table.mean(axis=0)
    return np.square(found - table).sum(axis=1) / np.square(table - centre).sum(axis=1)


@pytest.mark.parametrize(("width", "codes"), [(48, 6), (50, 8)])
def test_a_vector_is_the_sum_of_its_rows_of_codes(width, codes):
    layer = quantized(width, codes, np.random.default_rng(0).permutation(TOKENS))
    ids = np.arange(TOKENS).reshape(30, 30)
    assert_close(layer(ids), np.array([[decoded(layer, n) for n in row] for row in ids]), 1e-4)
    assert_close(layer.embeddings, to_numpy(layer(ids)).reshape(TOKENS, width), 1e-6)


def test_important_tokens_are_stored_more_exactly_and_all_keep_their_lengths():
    table, order = gaussian_table(48), np.arange(TOKENS)[::-1]
    layer = quantized(order=order)
    by_rows = [part.mean() for part in np.split(errors(layer, table)[order], [10, 30, 90, 270])]
    # One bit a number can leave no less than a quarter of a Gaussian's variance.
    assert 0.25 < by_rows[-1] < 0.36
    assert all(np.divide(by_rows[:-1], by_rows[1:]) < 0.45)
    found, true = (x - table.mean(axis=0) for x in (to_numpy(layer.embeddings), table))
    np.testing.assert_allclose(*(np.linalg.norm(x, axis=1) for x in (found, true)), rtol=0.02)


def test_the_order_among_tokens_with_as_many_rows_is_not_kept():
    order = np.arange(TOKENS)
    shuffled = np.concatenate([part[::-1] for part in np.split(order, [10, 30, 90, 270])])
    assert_close(quantized(order=shuffled).get_weights(), quantized(order=order).get_weights(), 0)


def test_assigning_rows_changes_those_tokens_alone():
    layer, table, ids = quantized(), gaussian_table(48), [3, 100, 899]
    before, table[ids] = to_numpy(layer.embeddings), gaussian_table(48, seed=1)[ids]
    layer.assign_rows(ids, table[ids])
    assert np.flatnonzero((to_numpy(layer.embeddings) != before).any(axis=1)).tolist() == ids
    assert (errors(layer, table)[ids] < [0.02, 0.2, 0.5]).all()


def test_a_table_of_zeros_and_one_of_a_single_token():
    for table in (np.zeros((5, 4)), np.ones((1, 4))):
        layer = QuantizedEmbedding(len(table), 4, 2, refined_tokens=9)
        layer.quantize(table)
        assert_close(layer.embeddings, table)


def test_training_moves_the_codebook_and_nothing_else():
    layer = quantized(mask_zero=True, name="table")
    model = keras.Sequential([keras.Input((None,), dtype="int32"), layer])
    model.compile("sgd", "mse", run_eagerly=True)
    before = to_numpy(layer.table_weights)
    model.train_on_batch(np.array([[5, 6, 0]]), np.zeros((1, 3, 48)))
    pairs = zip(before, to_numpy(layer.table_weights), strict=True)
    assert [np.array_equal(*pair) for pair in pairs] == [False, *[True] * 5]


def test_bad_input():
    layer = QuantizedEmbedding(4, 2, 1)
    for table, order, message in [
        (np.zeros((4, 3)), None, r"shape \(4, 2\)"),
        (np.full((4, 2), np.nan), None, "finite"),
        (np.zeros((4, 2)), [0, 1, 1, 3], "each id from 0 to 3 once"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.quantize(table, order)
    with pytest.raises(ValueError, match="token_ids"):
        layer(np.array([[4]]))
