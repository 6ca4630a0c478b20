"""A call's arguments take effect or are refused by name. On any backend."""

import numpy as np
import pytest

from keras_bert_blocks import layers
from keras_bert_blocks.layers.transformer_decoder import DecoderEmbeddings
from keras_bert_blocks.layers.variants.mobilebert import TrigramEmbeddings
from tests.helpers import assert_close

X = np.random.default_rng(0).normal(size=(2, 4, 8)).astype("float32")
IDS = np.array([[3, 5, 7, 1], [2, 4, 1, 1]])
REAL = np.array([[1, 1, 1, 0], [1, 1, 0, 0]])


def test_cross_attention_caches_the_mask_with_the_context():
    layer, cache = layers.CrossAttention(2, initializer_range=0.5), layers.KeyValueCache()
    layer(X[:, :1], -X, context_mask=REAL, cache=cache)
    assert_close(layer(X[:, 1:], cache=cache), layer(X[:, 1:], -X, context_mask=REAL))


@pytest.mark.parametrize("position", [-1, 4])
def test_positions_outside_the_row_are_refused(position):
    for layer, name in [
        (layers.TransformerEncoder(1, 2, 8), "output_positions"),
        (layers.TransformerEncoder(1, 2, 8, bottleneck_dim=4), "output_positions"),
        (layers.RelativeEncoder(1, 2, 8), "output_positions"),
        (layers.RelativeEncoder(1, 2, 8), "target_positions"),
        (layers.MaskedLMHead(vocabulary_size=9), "mask_positions"),
    ]:
        with pytest.raises(ValueError, match=f"`{name}` must be from 0 to 3"):
            layer(X, **{name: np.array([[position], [0]])})


def test_missing_and_conflicting_arguments_are_named():
    decoder, distances = layers.TransformerDecoder(1, 2, 8), np.zeros((2, 4, 4), "float32")
    both = {"output_positions": REAL, "target_positions": 1 - REAL}
    for layer, arguments, message in [
        (decoder, {"context": X, "sequence_ids": REAL}, "as `context_sequence_ids`"),
        (decoder, {"cache": layers.KeyValueCache()}, "has not seen it"),
        (layers.CrossAttention(2), {"cache": layers.KeyValueCache()}, "has not seen it"),
        (layers.TransformerBlock(2, 8, rotary_base=9), {"distances": distances}, "go with neither"),
        (
            layers.MultiHeadSelfAttention(2),
            {"distances": distances, "cache": layers.KeyValueCache()},
            "go with neither",
        ),
        (layers.RelativeEncoder(1, 2, 8), both, "Drop `output_positions`"),
        (layers.MaskedLMHead(vocabulary_size=9, embedding_dim=4, transform=False), {}, "is 4 wide"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(X, **arguments)


def test_sequence_zero_is_not_padding():
    layer = TrigramEmbeddings(9, 8, initializer_range=0.5)
    inputs = {"token_ids": IDS, "padding_mask": REAL, "sequence_ids": 0 * IDS}
    assert_close(layer(inputs)[:1, :3], layer(IDS[:1, :3]))


def test_an_argument_takes_the_place_of_the_same_input():
    layer = layers.BertEmbeddings(9, 8)
    found = layer({"token_ids": IDS, "segment_ids": 0 * REAL}, segment_ids=REAL)
    assert_close(found, layer({"token_ids": IDS, "segment_ids": REAL}))
    decoder = DecoderEmbeddings(layer, vocabulary_size=9, hidden_dim=8)
    vectors = layer.token_embedding.look_up(IDS)
    assert_close(decoder(0 * IDS, token_embeddings=vectors), decoder(IDS))
