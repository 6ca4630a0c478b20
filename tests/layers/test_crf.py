"""The CRF against a count of every possible sequence. It runs on any backend."""

import itertools
import re

import keras
import numpy as np
import pytest

from keras_bert_blocks import export_tflite, load_tflite
from keras_bert_blocks.layers import CRF
from tests.helpers import VOCABULARY, tiny_tokenizer, to_numpy

NAMES = ["O", "B-X", "I-X", "E-X", "S-X"]
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1], [0, 0, 0, 1], [0, 0, 0, 0]], bool)
TAGS = np.array([[1, 2, 3, 0], [4, 0, 2, 2], [2, 1, 0, 3], [3, 3, 3, 4], [1, 1, 1, 1]])


def random_crf(labels, **settings):
    crf, random = CRF(labels, **settings), np.random.default_rng(0)
    crf.set_weights([random.normal(size=weight.shape) for weight in crf.weights])
    return crf


def all_scores(crf, logits):
    """The score of every sequence that the layer should allow."""
    steps, start, end = crf.get_weights()
    return {
        path: start[path[0]]
        + end[path[-1]]
        + logits[range(len(path)), path].sum()
        + steps[path[:-1], path[1:]].sum()
        for path in itertools.product(range(5), repeat=len(logits))
        if crf.labels == 5 or re.fullmatch("(O|S|BI*E)+", "".join(NAMES[tag][0] for tag in path))
    }


@pytest.mark.parametrize("labels", [5, NAMES])
def test_loss_and_decoding_match_brute_force(labels):
    crf = random_crf(labels)
    logits = np.random.default_rng(1).normal(size=(5, 4, 5)).astype("float32")
    found, losses = to_numpy((crf(logits, padding_mask=MASK), crf.loss(logits, TAGS, MASK)))
    assert found.dtype == "int32" and (found[~MASK] == -1).all() and losses[-1] == 0
    for row, real in enumerate(MASK[:-1]):
        scores = all_scores(crf, logits[row, real])
        assert tuple(found[row, real]) == max(scores, key=scores.get)
        expected = np.logaddexp.reduce(list(scores.values())) - scores[tuple(TAGS[row, real])]
        assert losses[row] == pytest.approx(expected, abs=1e-4)
    np.testing.assert_array_equal(to_numpy(crf.loss(logits, np.where(MASK, TAGS, -100))), losses)
    half = random_crf(labels, dtype="mixed_float16")
    np.testing.assert_array_equal(to_numpy(half(logits, padding_mask=MASK)), found)


def test_bad_arguments_are_named():
    with pytest.raises((TypeError, ValueError), match="labels"):
        CRF("BIO")
    with pytest.raises(ValueError, match=r"Dense\(3\)"):
        CRF(3)(np.zeros((1, 2, 4), "float32"))


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_it_learns_what_only_transitions_can_say(jit_compile, tmp_path):
    """All tokens are the same, and the tags count 0, 1, 2, 0 and so on until the padding."""
    if (keras.backend.backend(), jit_compile) in [("torch", True), ("jax", False)]:
        pytest.skip("PyTorch is slow to compile, and JAX is slow without compiling.")
    keras.utils.set_random_seed(0)
    ids, tags = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    logits, crf = keras.layers.Embedding(2, 3, mask_zero=True)(ids), CRF(3)
    trained = keras.Model([ids, tags], crf(logits, tags))
    trained.compile(keras.optimizers.Adam(0.1), jit_compile=jit_compile)
    x = (np.arange(7) < np.array([[7], [5], [3], [6]])).astype("int32")
    y = np.where(x, np.arange(7) % 3, -1)
    trained.fit([x, y], epochs=30, verbose=0)
    keras.Model(ids, crf(logits)).save(tmp_path / "crf.keras")
    np.testing.assert_array_equal(to_numpy(keras.saving.load_model(tmp_path / "crf.keras")(x)), y)


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Exports need TensorFlow.")
def test_it_decodes_in_tflite(tmp_path):
    keras.utils.set_random_seed(0)
    inputs = {n: keras.Input((None,), dtype="int32", name=n) for n in ("token_ids", "padding_mask")}
    logits = keras.layers.Embedding(len(VOCABULARY), 5, "glorot_normal")(inputs["token_ids"]) * 20
    model = keras.Model(inputs, random_crf(NAMES)(logits, padding_mask=inputs["padding_mask"]))
    tokenizer = tiny_tokenizer(max_length=32)
    file = load_tflite(export_tflite(model, tmp_path / "crf.tflite", tokenizer=tokenizer).path)
    for text in ["ann", "who lives in paris and where is bob ?"]:
        tokens = tokenizer([text])
        expected = to_numpy(model({name: tokens[name] for name in inputs}))
        np.testing.assert_array_equal(file.predict([text]), expected)
    assert len(np.unique(expected)) > 2
