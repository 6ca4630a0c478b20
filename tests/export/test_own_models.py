"""Exports of Keras models that did not come from `build_bert`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_bert_blocks import (
    BertEmbeddings,
    DistributedModel,
    Pooler,
    TransformerEncoder,
    export_saved_model,
    export_tflite,
    load_tflite,
)
from tests.helpers import VOCABULARY, assert_close, tiny_model, tiny_tokenizer, to_numpy
from tests.training.scenarios import mirrored

TEXTS = ["The film was good.", "dull", "ann lives in paris and bob in rome"]
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))
TOKENIZER = tiny_tokenizer()
NAMES = ("token_ids", "padding_mask", "segment_ids")


def ids(name=None, length=None, dtype="int32"):
    return keras.Input((length,), dtype=dtype, name=name)


def encoder(**settings):
    return tiny_model("encoder", num_layers=1, **settings).encoder


def sequential(length=None, dtype=None):
    keras.utils.set_random_seed(0)
    wide = {"initializer_range": 0.2, "dtype": dtype}
    layers = [
        BertEmbeddings(vocabulary_size=len(VOCABULARY), hidden_dim=32, mask_zero=True, **wide),
        TransformerEncoder(num_layers=1, num_heads=2, intermediate_dim=32, **wide),
        Pooler(**wide),
        keras.layers.Dense(3, dtype=dtype),
    ]
    return keras.Sequential([ids(length=length), *layers])


def functional():
    """With transformers' names, and outputs whose names mean something else in our own files."""
    inputs = {name: ids(name) for name in ("input_ids", "attention_mask", "token_type_ids")}
    pooled = encoder()(inputs)["pooled_output"]
    outputs = {"logits": keras.layers.Dense(40)(pooled), "scores": keras.layers.Dense(2)(pooled)}
    return keras.Model(inputs, outputs)


def distributed():
    with mirrored(2).scope():
        inputs = [ids("mask"), ids("ids")]
        pooled = encoder()({"token_ids": inputs[1], "padding_mask": inputs[0]})["pooled_output"]
        return DistributedModel(inputs, [keras.layers.Dense(1)(pooled), pooled])


class Subclassed(keras.Model):
    """It has no config, so it cannot be cloned."""

    def __init__(self, body):
        super().__init__()
        self.body, self.dropout = body, keras.layers.Dropout(0.5)

    def call(self, inputs):
        return self.dropout(self.body(dict(zip(NAMES, inputs, strict=False)))["pooled_output"])


def subclassed():
    model = Subclassed(encoder())
    model([np.ones((1, 5), "int32")] * 2)
    return model


def recurrent():
    """It takes one length, and reads its padding."""
    table = keras.layers.Embedding(len(VOCABULARY), 8, embeddings_initializer="he_normal")
    return keras.Sequential([ids(length=24, dtype="float32"), table, keras.layers.LSTM(4)])


MODELS = {
    sequential: lambda x: x["token_ids"],
    functional: lambda x: dict(
        zip(("input_ids", "attention_mask", "token_type_ids"), map(x.get, NAMES), strict=True)
    ),
    distributed: lambda x: [x["padding_mask"], x["token_ids"]],
    subclassed: lambda x: [x["token_ids"], x["padding_mask"]],
    recurrent: lambda x: x["token_ids"],
}


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.slow
def test_both_exports_answer_as_the_model_does(make, tmp_path):
    model = make()
    export_tflite(model, tmp_path / "m.tflite", tokenizer=TOKENIZER)
    export_saved_model(model, tmp_path / "m", tokenizer=TOKENIZER)
    lite, served = load_tflite(tmp_path / "m.tflite"), tf.saved_model.load(tmp_path / "m")
    columns = {"text": tf.constant(TEXTS), "text_pair": tf.constant(TEXTS[::-1])}
    for texts, found in [
        (TEXTS, served.signatures["serving_default"](text=columns["text"])),
        (PAIRS, served.signatures["pairs"](**columns)),
    ]:
        tokens = TOKENIZER.pad(TOKENIZER.encode(texts), 24 if make is recurrent else None)
        expected = to_numpy(model(MODELS[make](tokens)))
        assert_close({name: x for name, x in found.items() if name not in NAMES}, expected)
        for inputs in (texts, tokens):
            keras.tree.assert_same_structure(lite.predict(inputs), expected)
            assert_close(lite.predict(inputs), expected, 1e-4)
    assert_close(lite.predict([]), keras.tree.map_structure(lambda x: x[:0], expected))


@pytest.mark.slow
def test_a_bare_encoder_keeps_its_mask_and_segments(tmp_path):
    model, tokens = encoder(), TOKENIZER(PAIRS)
    export_tflite(model, tmp_path / "m.tflite", tokenizer=TOKENIZER)
    expected = to_numpy(model(tokens))
    expected["sequence_output"] *= tokens["padding_mask"][:, :, None]
    assert_close(load_tflite(tmp_path / "m.tflite").predict(PAIRS), expected, 1e-4)


@pytest.mark.parametrize(
    "dtype", ["mixed_float16", pytest.param("bfloat16", marks=pytest.mark.slow)]
)
def test_half_precision_exports_in_float32_and_the_model_is_unchanged(dtype, tmp_path):
    model, exact, tokens = sequential(dtype=dtype), sequential(), TOKENIZER(TEXTS)["token_ids"]
    exact.set_weights([weight.astype("float32") for weight in model.get_weights()])
    before = model(tokens)
    export_tflite(model, tmp_path / "m.tflite", tokenizer=TOKENIZER)
    assert_close(load_tflite(tmp_path / "m.tflite").predict(TEXTS), exact(tokens), 1e-4)
    served = tf.saved_model.load(export_saved_model(model, tmp_path / "m"))
    assert_close(served.signatures["serving_default"](token_ids=tokens), exact(tokens))
    after = model(tokens)
    assert after.dtype == before.dtype != "float32"
    assert np.array_equal(after, before)


@pytest.mark.slow
def test_int8_at_the_models_own_length(tmp_path):
    model = sequential(length=16)
    report = export_tflite(model, tmp_path / "m.tflite", tokenizer=TOKENIZER, quantization="int8")
    assert report.sequence_length == 16 and 1e-5 < report.largest_difference < 0.1
    expected = model(TOKENIZER.pad(TOKENIZER.encode(TEXTS), 16)["token_ids"])
    assert_close(load_tflite(report.path).predict(TEXTS), expected, 0.1)
    with pytest.raises(ValueError, match="exactly 16 tokens"):
        export_tflite(model, report.path, sequence_length=8)


def test_a_model_whose_export_differs_is_caught(tmp_path):
    class Fickle(keras.layers.Layer):
        def call(self, x):
            return x + float(tf.executing_eagerly())

    model = keras.Sequential([ids(), keras.layers.Embedding(len(VOCABULARY), 4), Fickle()])
    for export in (export_tflite, export_saved_model):
        with pytest.raises(ValueError, match="nothing was written"):
            export(model, tmp_path / "m")
    assert not list(tmp_path.iterdir())


def with_extra_input():
    inputs = [ids(), keras.Input((None, 3), name="features")]
    return keras.Model(inputs, [keras.layers.Embedding(99, 2)(inputs[0]), 2 * inputs[1]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (keras.Sequential, "has not been called"),
        (lambda: Subclassed(encoder()), "has not been called"),
        (with_extra_input, "input 'features'"),
        (lambda: keras.Sequential([ids(), keras.layers.Embedding(9, 2)]), "table has 9 rows"),
        (lambda: tiny_model(tokenizer=None), "with its own tokenizer"),
    ],
)
def test_what_cannot_be_fed_is_refused(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export_tflite(make(), tmp_path / "m.tflite", tokenizer=TOKENIZER)
