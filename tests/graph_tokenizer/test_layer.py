"""Inputs, truncation and padding, and the places where the layer can be used."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.graph_tokenizer import TokenizerLayer

pytestmark = pytest.mark.filterwarnings("ignore:.*truncated")

TEXTS = ["A wonderful film.", "", "Dull, [MASK] and naïve."]
OTHERS = ["Yes.", "Not at all, no.", ""]
PAIRS = list(zip(TEXTS, OTHERS, strict=True))


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(np.asarray(found[name]), value, name, strict=True)


def letters(processor=processors.BertProcessing, **settings):
    """A tokenizer with a token for each letter, and a padding id other than 0."""
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processor(("[SEP]", 2), ("[CLS]", 0))
    return Tokenizer(backend, **settings)


@pytest.fixture
def layer(layer_for):
    return layer_for("bert-tiny")


@pytest.mark.parametrize("convert", [list, tuple, np.array, tf.constant])
def test_texts_and_pairs(layer, convert):
    assert_same(layer(convert(TEXTS)), layer.tokenizer(TEXTS))
    assert_same(layer(convert(PAIRS)), layer.tokenizer(PAIRS))
    assert_same(layer((convert(TEXTS), convert(OTHERS))), layer.tokenizer(PAIRS))


@pytest.mark.parametrize("texts", [TEXTS[:2], PAIRS[:2], [["a"], ["b c"]], ["lone \ud83d"]])
def test_lists_mean_what_they_mean_to_the_tokenizer(layer, texts):
    assert_same(layer(texts), layer.tokenizer(texts))


@pytest.mark.parametrize("text", [TEXTS[0], PAIRS[0]])
def test_one_text_is_unbatched(layer, text):
    assert_same(layer(text), {name: rows[0] for name, rows in layer.tokenizer(text).items()})


@pytest.mark.parametrize("keep", ["head", "tail", "both"])
@pytest.mark.parametrize("processor", [processors.BertProcessing, processors.RobertaProcessing])
def test_truncation(processor, keep):
    tokenizer = letters(processor, max_length=12, keep=keep)
    layer = TokenizerLayer(tokenizer)
    firsts = [" ".join("abcdefghijklm"[:length]) for length in range(14)]
    seconds = [" ".join("nopqrstuvwxyz"[:length]) for length in range(14)]
    for texts in (firsts, list(itertools.product(firsts, seconds))):
        assert_same(layer(texts), tokenizer(texts))


@pytest.mark.parametrize(
    ("length", "rows"),
    [(4, [[0, 4, 5, 2], [0, 2, 1, 1]]), (6, [[0, 4, 5, 6, 2, 1], [0, 2, 1, 1, 1, 1]])],
)
def test_sequence_length(length, rows):
    layer = TokenizerLayer(letters(max_length=5), sequence_length=length)
    assert layer(["a b c d e", ""])["token_ids"].numpy().tolist() == rows
    assert layer([])["token_ids"].shape == (0, length)
    traced = tf.function(layer).get_concrete_function(tf.TensorSpec([None], tf.string))
    assert traced.structured_outputs["padding_mask"].shape.as_list() == [None, length]


@pytest.mark.parametrize("preset", ["bert-tiny", "roberta-base"])
@pytest.mark.slow
def test_tf_data(layer_for, preset):
    layer = layer_for(preset)
    texts = tf.data.Dataset.from_tensor_slices(TEXTS)
    assert_same(next(iter(texts.batch(3).map(layer))), layer.tokenizer(TEXTS))
    pairs = tf.data.Dataset.from_tensor_slices((TEXTS, OTHERS))
    pairs = pairs.map(lambda *pair: layer(pair), num_parallel_calls=2)
    for found, pair in zip(pairs, PAIRS, strict=True):
        assert_same(found, {name: rows[0] for name, rows in layer.tokenizer(pair).items()})


@pytest.mark.slow
def test_functional_model_trains_and_survives_saving(tmp_path):
    tokenizer = letters(max_length=5, keep="tail")
    text = keras.Input(shape=(), dtype="string")
    batch = TokenizerLayer(tokenizer, sequence_length=6)(text)
    table = keras.layers.Embedding(tokenizer.vocabulary_size, 1)
    model = keras.Model(text, keras.layers.GlobalAveragePooling1D()(table(batch["token_ids"])))
    model.compile(keras.optimizers.SGD(0.5), "mse")
    texts = tf.constant(["a b c d e", "z"])
    losses = model.fit(texts, tf.constant([[1.0], [0.0]]), epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    assert loaded.layers[1](texts)["token_ids"].numpy().tolist()[0] == [0, 6, 7, 8, 2, 1]
    np.testing.assert_allclose(loaded.predict(texts, verbose=0), model(texts), rtol=1e-6)


@pytest.mark.parametrize("container", [tuple, list])
def test_functional_model_of_pairs_survives_saving(tmp_path, container):
    tokenizer = letters()
    inputs = [keras.Input(shape=(), dtype="string") for _ in range(2)]
    keras.Model(inputs, TokenizerLayer(tokenizer)(container(inputs))).save(tmp_path / "m.keras")
    found = keras.saving.load_model(tmp_path / "m.keras")(
        [tf.constant(["a b"]), tf.constant(["c"])]
    )
    assert_same(found, tokenizer([("a b", "c")]))


def test_bad_arguments(layer):
    with pytest.raises(TypeError, match="`tokenizer` must be a Tokenizer"):
        TokenizerLayer("bert-tiny")
    with pytest.raises(ValueError, match="`sequence_length` must be at least 3"):
        TokenizerLayer(layer.tokenizer, sequence_length=2)
    with pytest.raises(ValueError, match=r"too short for a pair.* at least 5"):
        TokenizerLayer(letters(max_length=4))(PAIRS)
    with pytest.raises(ValueError, match="holds no vocabulary"):
        TokenizerLayer.from_config({**layer.get_config(), "tokenizer_digest": "unknown"})(TEXTS)


@pytest.mark.parametrize(
    ("texts", "error", "message"),
    [
        (["a", None], TypeError, "Received: None"),
        (["a", ("b", "c")], TypeError, "only strings, or only pairs"),
        ([["a", "b", "c"]], ValueError, r"Received: \(1, 3\)"),
        ((["a"], ["b", "c"]), ValueError, "of the same length"),
        (keras.KerasTensor((None,)), TypeError, "must hold strings"),
    ],
)
def test_bad_texts(layer, texts, error, message):
    with pytest.raises(error, match=message):
        layer(texts)


def test_halves_of_unequal_length_do_not_broadcast(layer):
    spec = tf.TensorSpec([None], tf.string)
    encode = tf.function(lambda first, second: layer((first, second)), input_signature=[spec, spec])
    with pytest.raises(tf.errors.InvalidArgumentError):
        encode(["a"], ["b", "c"])
