"""Calls that ask for no weights are fused on JAX and PyTorch. Asking for them is the reference."""

import keras
import numpy as np
import pytest

from keras_bert_blocks import CrossAttention, MultiHeadSelfAttention
from tests.helpers import assert_close

X = np.random.default_rng(0).normal(size=(3, 6, 16)).astype("float32")
REAL = np.arange(6) < np.array([[6], [3], [0]])  # The last row is all padding.
FUSES = keras.backend.backend() != "tensorflow"


@pytest.fixture
def fused_calls(monkeypatch):
    calls, attend = [], keras.ops.dot_product_attention

    def recording(*arguments, **options):
        calls.append(options)
        return attend(*arguments, **options)

    monkeypatch.setattr(keras.ops, "dot_product_attention", recording)
    return calls


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({}, {}),
        ({"dropout": 0.5}, {"padding_mask": REAL}),
        ({"causal": True}, {"sequence_ids": np.array([[1, 1, 2, 2, 2, 3]] * 3), "training": True}),
        ({}, {"attention_mask": np.tri(6, dtype=bool)[None] & REAL[:, None]}),
        ({}, {"padding_mask": REAL, "output_positions": np.array([[0, 2]] * 3)}),
        ({"rotary_base": 100, "attention_window": 1}, {"padding_mask": REAL[[0, 0, 0]]}),
        ({"dtype": "mixed_bfloat16"}, {"padding_mask": REAL}),
        ({"dtype": "mixed_float16"}, {"padding_mask": REAL}),
    ],
)
def test_fused_attention_equals_plain(settings, arguments, fused_calls):
    layer = MultiHeadSelfAttention(2, initializer_range=0.3, **settings)
    expected, _ = layer(X, return_attention_scores=True, **arguments)
    assert not fused_calls
    found = layer(X, **arguments)
    lacks_kernel = keras.backend.backend() == "jax" and settings.get("dtype") == "mixed_float16"
    assert len(fused_calls) == (FUSES and not lacks_kernel)
    outputs = (keras.ops.cast(each, "float32") for each in (found, expected))
    assert_close(*outputs, 0.1 if "dtype" in settings else 1e-5)


def test_cross_attention_is_fused_too(fused_calls):
    layer = CrossAttention(2, initializer_range=0.3)
    expected, _ = layer(X[:, :4], X, context_mask=REAL, return_attention_scores=True)
    assert_close(layer(X[:, :4], X, context_mask=REAL), expected)
    assert len(fused_calls) == FUSES


def test_dropout_on_the_weights_is_not_lost():
    layer = MultiHeadSelfAttention(2, dropout=0.5, initializer_range=0.3)
    dropped, whole = (keras.ops.convert_to_numpy(layer(X, training=x)) for x in (True, False))
    assert abs(dropped - whole).max() > 0.1
