"""What an assistant remembers of its slots, when it is rebuilt or given texts without marks."""

import pytest

from keras_bert_blocks import build_bert
from tests.helpers import tiny_model

LABELS = {"intents": ["ask", "tell"], "slots": ["O", "B-per", "B-loc"]}
TEXTS = ["the film", "a plot"]


def new_assistant(**settings):
    return tiny_model("intent_slots", labels=LABELS, num_layers=1, **settings)


@pytest.fixture(scope="module")
def assistant():
    model = new_assistant(none_label="other", values={"loc": ["rome"]}, synonyms={"roma": "rome"})
    model.fit_record.intent_slots = {"ask": ["per"], "tell": ["loc", "per"]}
    return model


def test_a_kept_head_renames_its_slots(assistant):
    labels = {"intents": ["TELL", "ASK", "other"], "slots": ["B-LOC", "O", "B-PER"]}
    record = build_bert(assistant, task="auto", labels=labels).fit_record
    assert record.intent_slots == {"ASK": ["PER"], "TELL": ["LOC", "PER"]}
    assert record.values == {"LOC": ["rome"]} and record.synonyms["roma"] == "rome"


@pytest.mark.filterwarnings("ignore:.*is new", "ignore:.*has no pooler")
@pytest.mark.parametrize("task", ["classification", "token_classification"])
def test_another_head_gets_no_lists(assistant, task):
    record = build_bert(assistant, task=task, labels=["O", "B-drug"]).fit_record
    assert record.intent_slots == record.values == record.synonyms == {}


def test_texts_without_marks_have_no_slots(assistant):
    report = assistant.report(TEXTS, ["other", "ask"])
    spelt_out = assistant.report(TEXTS, [("other", []), ("ask", [])])
    assert report["slot_accuracy"] == spelt_out["slot_accuracy"]
    assert report["intent_per_class"] == spelt_out["intent_per_class"]
    assert assistant.data_source.columns(TEXTS, ["ask", "tell"], None, "fit").y[1] == ("tell", [])


def test_a_first_fit_needs_marks_but_its_validation_data_does_not():
    model = new_assistant()
    with pytest.raises(ValueError, match="no text has a slot to learn"):
        model.fit(TEXTS, ["ask", "tell"])
    assert model.data_source.columns(TEXTS, ["ask", "tell"], None, "evaluate").y[0] == ("ask", [])


def test_none_examples_alone_have_no_slot_scores(assistant):
    assert "slot_f1" not in assistant.report(TEXTS, ["other", "other"])
