import concurrent.futures
import json
import zipfile

import keras
import numpy as np
import pytest

from bert_blocks.runtime import bundle
from keras_bert_blocks import load_tflite
from tests.export.tflite.common import (
    EVERY_TASK,
    LONG,
    SHORT,
    assert_same,
    random_inputs,
    wide_model,
)
from tests.helpers import FIXTURES, assert_close, examples

pytestmark = pytest.mark.filterwarnings("ignore:A text of")
TEXTS = [SHORT, "", LONG, "Ann lives in Paris", "a bad dull plot"]
CALLS = {
    "classification": lambda model: model.classify(TEXTS),
    "multi_label": lambda model: model.classify([(SHORT, LONG)], threshold=0.3),
    "token_classification": lambda model: [model.tag(TEXTS), model.tag_words(LONG.split())],
    "intent_slots": lambda model: [model.parse(TEXTS), model.tag_words(LONG.split())],
    "question_answering": lambda model: model.answer(["who ?", "where ?"], [SHORT, LONG]),
    "masked_lm": lambda model: model.fill_mask(["the [MASK] was <mask>", "a [MASK]"]),
    "pretraining": lambda model: [model.fill_mask("a [MASK]"), model.follows([(SHORT, LONG)])],
    "causal_lm": lambda model: model.generate(["the film", "a"], 4),
    "embedding": lambda model: model.embed(TEXTS).tolist(),
}


@pytest.mark.parametrize("task", EVERY_TASK)
def test_a_file_answers_as_its_model_does(exported, task):
    model, report = exported(task)
    loaded = load_tflite(report.path)
    assert (loaded.task, loaded.labels, loaded.max_length) == (task, model.labels, 48)
    if task in CALLS:
        assert_same(CALLS[task](loaded), CALLS[task](model))
    x, y = examples(task)
    if y is not None and task != "seq2seq":
        assert_same(loaded.report(x, y), model.report(x, y))
    texts = [("who ?", text) for text in TEXTS] if task == "question_answering" else TEXTS
    for inputs in (texts, random_inputs(3, 7), []):
        expected = model.predict(inputs, verbose=0)
        if task == "classification" and len(expected):
            expected = keras.ops.log_softmax(expected)
        found = loaded.predict(inputs)
        for each in (found, expected) if task == "intent_slots" else ():
            each["intent_logits"] -= each["intent_logits"][:, :1]
        assert_close(found, expected, 1e-4)


@pytest.mark.slow
def test_a_static_file_reads_long_text_in_windows_of_its_length(exported):
    _, report = exported("question_answering", "float32", 16)
    loaded = load_tflite(report.path)
    shorter = wide_model("question_answering", max_length=16)
    assert_same(loaded.answer("who ?", [LONG, SHORT]), shorter.answer("who ?", [LONG, SHORT]))
    with pytest.raises(ValueError, match="17 positions"):
        loaded.predict(random_inputs(1, 17))


def test_truncation_is_announced(exported):
    with pytest.warns(UserWarning, match="max_length=48"):
        load_tflite(exported("classification")[1].path).classify(LONG)


@pytest.mark.slow
def test_a_model_without_a_tokenizer_takes_ids(exported):
    model, report = exported("regression", "int8", tokenizer=None)
    loaded, inputs = load_tflite(report.path), random_inputs(3, 7)
    assert_close(loaded.predict(inputs), model(inputs), 0.05)
    with pytest.raises(ValueError, match="no tokenizer"):
        loaded.predict([SHORT])
    with pytest.raises(ValueError, match="`token_ids` must be from 0"):
        loaded.predict([[2, 9999]])
    with pytest.raises(ValueError, match="position_ids"):
        loaded.predict({"token_ids": [[2, 3]], "position_ids": [[0, 1]]})


def test_threads_can_share_a_file(exported):
    model, report = exported("embedding")
    loaded = load_tflite(report.path, threads=2)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(loaded.embed, TEXTS * 40))
    assert_close(np.array(found), np.tile(model.embed(TEXTS), (40, 1)))


def test_a_file_of_format_1_still_opens():
    loaded = load_tflite(FIXTURES / "format_1" / "classifier.tflite")
    # What the Keras model that it came from gave.
    expected = {"negative": 0.3129, "positive": 0.6871}
    assert loaded.classify(SHORT).scores == pytest.approx(expected, abs=0.01)


@pytest.fixture
def content(exported):
    return exported("classification")[1].path.read_bytes()


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: b"", "not a TFLite file"),
        (lambda content: b"text,label\n" * 9, "not a TFLite file"),
        (lambda content: content[: len(content) // 2], "damaged|cut short"),
        (lambda content: content[:-10], "damaged"),
        (lambda content: flipped(content, len(content) // 2), "damaged"),
        (lambda content: flipped(content, content.rindex(b'"max_length"')), "damaged"),
    ],
)
def test_a_spoilt_file_is_refused(content, tmp_path, spoil, message):
    (tmp_path / "bad.tflite").write_bytes(spoil(content))
    with pytest.raises(ValueError, match=message):
        load_tflite(tmp_path / "bad.tflite")


def test_a_foreign_or_missing_file_is_refused(tmp_path):
    import tensorflow as tf

    function = tf.function(tf.square).get_concrete_function(tf.TensorSpec([1]))
    content = tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()
    (tmp_path / "other.tflite").write_bytes(content)
    with pytest.raises(ValueError, match="not written by `export_tflite`"):
        load_tflite(tmp_path / "other.tflite")
    with pytest.raises(FileNotFoundError):
        load_tflite(tmp_path / "absent.tflite")


def test_a_newer_format_is_refused(content, tmp_path):
    path = tmp_path / "new.tflite"
    path.write_bytes(content[:8])
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(bundle.SETTINGS_FILE, json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        load_tflite(path)


def test_many_texts_dealt_out_to_threads_give_what_each_gives_alone(exported, monkeypatch):
    _, report = exported("classification")
    model, texts = load_tflite(report.path, threads=2), examples("classification", 80)[0]
    expected = np.concatenate([model.predict([text]) for text in texts])
    assert_close(model.predict(texts, batch_size=2), expected)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # As the main thread ends.
    assert_close(model.predict(texts, batch_size=2), expected)
