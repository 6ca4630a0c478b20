"""Decoding with a cache gives what one pass over the whole sequence gives. On any backend."""

import itertools

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_bert_blocks import BertEncoder, KeyValueCache, MultiHeadSelfAttention, TransformerEncoder
from tests.helpers import TINY, assert_close, to_numpy

X = np.random.default_rng(0).normal(size=(2, 7, 8)).astype("float32")
REAL = np.array([[1] * 7, [0, 0] + [1] * 5])


def in_steps(step, cuts, length=7):
    """Joins the outputs of `step(columns, cache)` for the runs of columns between the cuts."""
    cache, ends = KeyValueCache(), itertools.pairwise([0, *sorted(cuts), length])
    return np.concatenate([to_numpy(step(slice(*each), cache)) for each in ends], axis=1)


@settings(max_examples=12)
@given(
    st.sampled_from([{"rotary_base": 20}, {"rotary_base": 20, "attention_window": 2}])
    | st.sampled_from([{}, {"attention_window": 1}]),
    st.sets(st.integers(1, 6), min_size=1, max_size=3),
    st.booleans(),
)
def test_attention_with_any_options_and_steps(options, cuts, is_packed):
    layer = MultiHeadSelfAttention(2, causal=True, initializer_range=0.5, **options)
    masks = {"padding_mask": REAL}
    if is_packed:
        masks["sequence_ids"] = np.array([[1] * 4 + [2] * 3] * 2)

    def step(columns, cache):
        return layer(X[:, columns], cache=cache, **{n: m[:, columns] for n, m in masks.items()})

    assert_close(in_steps(step, cuts)[REAL > 0], to_numpy(layer(X, **masks))[REAL > 0])


def test_only_the_chosen_positions_of_a_cached_step():
    layer = MultiHeadSelfAttention(
        2, causal=True, rotary_base=20, attention_window=2, initializer_range=0.5
    )
    cache, positions = KeyValueCache(), np.array([[3, 0], [1, 2]])
    layer(X[:, :3], cache=cache)
    expected = np.take_along_axis(to_numpy(layer(X))[:, 3:], positions[..., None], axis=1)
    assert_close(layer(X[:, 3:], cache=cache, output_positions=positions), expected)


def test_an_encoder_with_rotary_positions_and_windows():
    keras.utils.set_random_seed(0)
    options = {"rotary_base": 50, "local_rotary_base": 10, "attention_window": 2}
    config = TINY.replace(causal=True, position_type="none", attention_pattern="GL", **options)
    # With no table of positions, nothing stops at `max_sequence_length`.
    encoder = BertEncoder(config.replace(max_sequence_length=4))
    tokens = {"token_ids": np.random.default_rng(0).integers(40, size=(2, 7)), "padding_mask": REAL}

    def step(columns, cache):
        inputs = {name: values[:, columns] for name, values in tokens.items()}
        return encoder(inputs, cache=cache)["sequence_output"]

    expected = to_numpy(encoder(tokens)["sequence_output"])
    assert_close(in_steps(step, [4, 5, 6])[REAL > 0], expected[REAL > 0])


@pytest.mark.parametrize(
    "option", [{"relative_attention": "bias"}, {"conv_kernel_size": 3}, {"bottleneck_dim": 4}]
)
def test_layers_that_need_the_whole_sequence_refuse_a_cache(option):
    with pytest.raises(
        ValueError, match=f"With a `cache`, a stack takes no `{next(iter(option))}`"
    ):
        TransformerEncoder(1, 2, 8, **option)(X, cache=KeyValueCache())
