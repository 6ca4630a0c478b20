"""Exports of a user's own models that take strings, or further inputs."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_bert_blocks import TokenizerLayer, export_saved_model, export_tflite, load_tflite
from tests.helpers import assert_close, tiny_model, tiny_tokenizer

TEXTS = ["The film was good.", "dull", "ann lives in paris and bob in rome"]
FURTHER = {
    "prices": np.array([[1.5, -2], [0, 30], [7, 7]], "float32"),
    "user_id": np.array([4, 0, 2], "int64"),
    "product_type": np.array([[1], [2], [0]], "int32"),
}


def text(name=None):
    return keras.Input((), dtype="string", name=name)


def pooled(tokens):
    return tiny_model("encoder", num_layers=1).encoder(tokens)["pooled_output"]


def with_further_inputs(inputs, vector):
    others = {n: keras.Input(x.shape[1:], dtype=x.dtype.name, name=n) for n, x in FURTHER.items()}
    table = keras.layers.Embedding(5, 3)
    table.build()
    table.set_weights([np.arange(15).reshape(5, 3) / 9])
    parts = [
        vector,
        others["prices"],
        table(others["user_id"]),
        table(others["product_type"])[:, 0],
    ]
    return keras.Model(inputs | others, keras.layers.Dense(2)(keras.layers.Concatenate()(parts)))


def served(path, signature="serving_default", **inputs):
    tensors = {name: tf.constant(values) for name, values in inputs.items()}
    return tf.saved_model.load(path).signatures[signature](**tensors)["output"]


@pytest.mark.slow
def test_a_pair_of_strings_and_further_inputs_pass_through_both_exports(tmp_path):
    inputs = {"question": text("question"), "context": text("context")}  # Keras sorts them.
    tokens = TokenizerLayer(tiny_tokenizer(), sequence_length=14)(tuple(inputs.values()))
    model = with_further_inputs(inputs, pooled(tokens))
    columns = {"question": TEXTS, "context": TEXTS[::-1], **FURTHER}
    expected = model({name: tf.constant(column) for name, column in columns.items()})
    given = {"text": TEXTS, "text_pair": TEXTS[::-1], **FURTHER}
    assert_close(served(export_saved_model(model, tmp_path / "m"), **given), expected, 1e-4)
    lite = load_tflite(export_tflite(model, tmp_path / "m.tflite", sample_texts=given).path)
    assert_close(lite.predict(given), expected, 1e-4)
    for wrong, message in [
        (TEXTS, 'Pass a dict: {"text"'),
        (given | {"prices": FURTHER["prices"][:2]}, "3 texts, but `prices`"),
        (given | {"user_id": [0.5, 1, 2]}, "`user_id` must be int64"),
    ]:
        with pytest.raises(ValueError, match=message):
            lite.predict(wrong)


@pytest.mark.slow
def test_further_inputs_beside_token_ids_are_not_taken_for_a_tokenizers(tmp_path):
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in ("ids", "mask")}
    model, tokenizer = with_further_inputs(inputs, pooled(list(inputs.values()))), tiny_tokenizer()
    tokens = tokenizer(TEXTS)
    expected = model({"ids": tokens["token_ids"], "mask": tokens["padding_mask"], **FURTHER})
    path, settings = tmp_path / "m.tflite", {"tokenizer": tokenizer, "quantization": "int8"}
    with pytest.raises(ValueError, match="need real values of every input"):
        export_tflite(model, path, **settings)
    export_tflite(model, path, sample_texts={"text": TEXTS, **FURTHER}, **settings)
    assert_close(load_tflite(path).predict({"text": TEXTS, **FURTHER}), expected, 0.2)


@pytest.mark.slow
def test_a_wide_input_with_word_in_its_name_is_not_taken_for_the_ids(tmp_path):
    ids, counts = keras.Input((8,), dtype="int32", name="input_ids"), np.ones((3, 20), "float32")
    keywords, tokenizer = keras.Input((20,), name="keyword_counts"), tiny_tokenizer()
    features = keras.layers.Concatenate()([pooled(ids), keywords])
    model = keras.Model([ids, keywords], keras.layers.Dense(1)(features))
    path = export_saved_model(model, tmp_path / "m", tokenizer=tokenizer)
    expected = model([tokenizer(TEXTS, sequence_length=8)["token_ids"], counts])
    assert_close(served(path, text=TEXTS, keyword_counts=counts), expected, 1e-4)


class Clean(keras.Layer):
    def call(self, strings):
        return tf.strings.regex_replace(strings, r"\S+@\S+", "email")


def cleaned():
    strings = text()
    bare = Clean()(strings)
    return keras.Model(strings, pooled(TokenizerLayer(tiny_tokenizer())(bare)))


def siamese():
    strings, layer = [text(), text()], TokenizerLayer(tiny_tokenizer())
    encoder = tiny_model("encoder", num_layers=1).encoder
    first, second = (encoder(layer(each))["pooled_output"] for each in strings)
    return keras.Model(strings, first - second)


@pytest.mark.parametrize("make", [cleaned, siamese])
@pytest.mark.slow
def test_strings_that_do_not_go_straight_into_one_tokenizer_are_refused(make, tmp_path):
    with pytest.raises(ValueError, match="straight into one call"):
        export_saved_model(make(), tmp_path / "m")
