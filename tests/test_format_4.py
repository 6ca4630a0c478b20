"""Files of format 4 give what their models gave when they were written."""

import json

import numpy as np
import pytest

from keras_bert_blocks import build_bert, load_tflite
from tests.helpers import FIXTURES, assert_close, examples

FOLDER = FIXTURES / "format_4"


def classified(model):
    texts = ["the film was very good", "the plot was bad😀", "???", ""]
    return [[result.score, result.familiarity] for result in model.classify(texts)]


def tagged(model):
    entities = model.tag("ann lives in paris and bob lives in rome . " * 5)  # Several windows.
    return [[entity.start, entity.end, entity.label] for entity in entities]


def parsed(model):
    results = model.parse(["ann lives in paris", "paris", "who is bob ?"])
    return [[round(x.score, 3), x.accepted, [slot.value for slot in x.entities]] for x in results]


def expected(name):
    return json.loads((FOLDER / "outputs.json").read_text())[name]


@pytest.mark.parametrize("name", ["classifier.keras", "classifier", "classifier.tflite"])
def test_a_classifier_keeps_its_scores_and_familiarity(name):
    path = FOLDER / name
    model = load_tflite(path) if path.suffix == ".tflite" else build_bert(path, task="auto")
    assert_close(np.array(classified(model)), np.array(expected("classified")), 1e-3)


def test_a_keras_file_knows_what_it_was_trained_on():
    record = build_bert(FOLDER / "classifier.keras", task="auto").fit_record
    texts = [examples("classification", 1)[0][0], "ann lives in rome"]
    assert record.has_trained_on(texts).tolist() == [True, False]


def test_a_tagger_reads_a_long_text():
    assert tagged(load_tflite(FOLDER / "tagger.tflite")) == expected("tagged")


def test_an_assistant_keeps_its_codes_its_threshold_and_its_synonyms():
    model = build_bert(FOLDER / "assistant.keras", task="auto")
    assert (model.config.token_codes, model.threshold) == (4, 0.3)
    assert parsed(model) == json.loads((FOLDER / "assistant.json").read_text())
