"""`explain`, `texts_to_label`, and results in a notebook."""

import html.parser
import types

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert_blocks.tasks.shared.suggesting import suggest
from bert_blocks.text.spelling import word_spans
from keras_bert_blocks import export_tflite, load_tflite
from tests.helpers import assert_close, examples, tiny_model

HOSTILE = '<img src=x onerror="alert(1)"> & $5 <script>'


@pytest.fixture(scope="module")
def model():
    return tiny_model(num_layers=1, labels=["<b>dull</b>", "good", "other"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't send $1,250.50, e-mail 'me'", "Don't send $ 1,250.50 , e - mail ' me '"),
        ("去Paris👩‍👩‍👧 नमस्ते", "去 Paris 👩‍👩‍👧 नमस्ते"),
    ],
)
def test_words(text, words):
    assert [text[start:end] for start, end in word_spans(text)] == words.split()


@given(st.text("ab '.,1-中😀\u0301\n", max_size=12))
def test_words_are_in_order_and_cover_every_letter(text):
    edges = [edge for span in word_spans(text) for edge in span]
    assert edges == sorted(edges)
    covered = "".join(text[start:end] for start, end in word_spans(text))
    assert [*filter(str.isalnum, covered)] == [*filter(str.isalnum, text)]


@pytest.mark.slow
def test_a_words_weight_is_the_fall_in_log_odds_in_keras_and_in_a_file(model, tmp_path):
    logits = model.predict(["a  good film", "good film", "a film", "a good"], verbose=0)
    log_odds = logits[:, 1] - np.logaddexp(logits[:, 0], logits[:, 2])
    file = load_tflite(export_tflite(model, tmp_path / "m.tflite", inputs="text").path)
    for each in (model, file):
        found = each.explain("a  good film", label="good")
        assert [word[:3] for word in found] == [("a", 0, 1), ("good", 3, 7), ("film", 8, 12)]
        assert_close(np.array([word.weight for word in found]), log_odds[0] - log_odds[1:], 1e-4)
        assert each.explain("dull").label == each.classify("dull").label
        assert each.explain("") == []
    texts = examples("classification", 30)[0]
    assert file.texts_to_label(texts, 5) == model.texts_to_label(texts, 5)
    with pytest.raises(ValueError, match="at most 1,000 words"):
        model.explain("a " * 1001)


def test_a_number_is_explained_by_its_change():
    model = tiny_model("regression", num_layers=1)
    values = model.predict(["very good", "good", "very"], verbose=0)[:, 0]
    assert_close(np.array([x.weight for x in model.explain("very good")]), values[0] - values[1:])


def judged(margin, accepted=True):
    return types.SimpleNamespace(
        scores={"a": 0.5 + margin / 2, "b": 0.5 - margin / 2}, accepted=accepted
    )


def test_groups_come_first_then_near_ties_and_no_copies():
    messages = {
        "where is my parcel": judged(0.9),
        "qwerty": judged(0.0, False),
        "refund order 1234": judged(0.1),
        "Refund order 98!": judged(0.1),
        "book a table for two": judged(0.5, False),
        "  ": judged(0.0),
        "can i book a table": judged(0.5, False),
        "a known example": judged(0.0),
        "book a table tonight": judged(0.5, False),
        "my card is late": judged(0.3),
    }
    is_labelled = np.array([text == "a known example" for text in messages])
    found = suggest([*messages], [*messages.values()], is_labelled, 99, lambda texts: None)
    assert {each.number for each in found[:3]} == {4, 6, 8}
    assert [each.group for each in found] == [(1, 3)] * 3 + [None] * 4
    assert [each.number for each in found[3:]] == [2, 9, 0, 1]


def test_doubt_on_one_border_does_not_crowd_out_that_on_another():
    texts = ["red", "green", "blue", "white", "black", "yellow"]
    scores = [{"a": 0.5, "b": 0.5, "c": 0, "d": 0}] * 5 + [{"a": 0, "b": 0, "c": 0.6, "d": 0.4}]
    judgements = [types.SimpleNamespace(scores=each, accepted=True) for each in scores]
    first, second = suggest(texts, judgements, np.zeros(6, bool), 2, lambda texts: None)
    assert (first.number < 5, second.number) == (True, 5)


def test_a_message_that_is_often_sent_is_a_group_by_itself():
    texts = ["my card is late", "qwerty", "Talk to a human!", *["talk to a human"] * 40]
    judgements = [judged(0.1), *[judged(0.5, False)] * 42]
    found = suggest(texts, judgements, np.zeros(43, bool), 2, lambda texts: None)
    assert found == [(2, (1, 41)), (0, None)]


def test_a_logs_blank_cells_keep_their_places(model):
    log = pd.Series([None, "good film", None, "dull"], dtype="string")
    for column in (log, log.astype(object).where(log.notna(), np.nan)):
        assert sorted(model.texts_to_label(column, 4)) == [1, 3]


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_notebook_shows_a_users_text_as_text(model):
    wrong = next(x for x in model.labels if x != model.classify(HOSTILE).label)
    shown = [model.explain(HOSTILE), model.report([HOSTILE], [wrong])]
    for page in (Page(each._repr_html_()) for each in shown):
        assert HOSTILE in page.text
        assert not page.tags & {"img", "script"}
    results = model.classify(["good"] * 60)
    assert results == list(results)
    assert "the first 50 of 60" in Page(results._repr_html_()).text
    assert results[0].label in Page(results[0]._repr_html_()).text
