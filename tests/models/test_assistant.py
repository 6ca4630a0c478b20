"""An assistant with a none label and synonyms gives the same results in every saved form."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf

from bert_blocks.runtime.text_runtime import TextRuntime
from bert_blocks.tasks.shared.task import softmax
from bert_blocks.text.spans import character_spans
from keras_bert_blocks import build_bert, export_saved_model, export_tflite, load_tflite
from tests.helpers import WORDS, tiny_model

TAGS = ["O", *(f"{role}-{kind}" for kind in ("PER", "LOC") for role in "BIES")]
ROWS = [
    ("who is ann", "ask", [(7, 10, "PER")]),
    ("who is ann bob", "ask", [(7, 14, "PER")]),
    ("bob lives in rome", "tell", [(0, 3, "PER"), (13, 17, "LOC")]),
    ("the plot is dull", "other", []),
]
_random = np.random.default_rng(0)
TEXTS = [" ".join(_random.choice(WORDS.upper().split(), n % 14)) for n in range(40)]
LONG_TEXT = " ".join(TEXTS)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    """Barely trained, so that its likeliest tags are seldom a valid sequence."""
    model = tiny_model(
        "intent_slots",
        seed=2,
        labels={"intents": ["ask", "other", "tell"], "slots": TAGS},
        none_label="other",
        num_layers=1,
        pooling="mean",
        synonyms={word: f"<{word}>" for word in WORDS.split()[::2]},
    )
    model.fit([row[0] for row in ROWS], [row[1:] for row in ROWS], verbose=0)
    in_scope = 1 - softmax(model.predict(TEXTS, verbose=0)["intent_logits"])[:, -1]
    model.threshold = float(np.median(in_scope)) + 1e-4
    return model


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    return export_tflite(model, tmp_path_factory.mktemp("app") / "app.tflite", inputs="text").path


def plain(parse):
    entities = [(x.start, x.end, x.label, x.value) for x in parse.entities]
    return parse.label, parse.accepted, parse.familiarity, list(parse.scores), entities


def test_tags_are_valid_and_suit_the_intent(model):
    parses = model.parse(TEXTS)
    kinds = {label: set() for label in ("ask", "tell")}
    for parse in parses:
        kinds[parse.label].update(x.label for x in parse.entities)
    assert kinds == {"ask": {"PER"}, "tell": {"PER", "LOC"}}
    assert {parse.accepted for parse in parses} == {True, False}
    roles = ["".join(tag[0] for tag in model.tag_words(text.split())) for text in TEXTS if text]
    assert all(re.fullmatch("(O|S|BI*E)+", each) for each in roles)
    values = {x.value == x.text for parse in parses for x in parse.entities}
    assert values == {True, False}


def test_a_saved_model_opens_with_the_same_answers(model, tmp_path):
    model.save(tmp_path / "app.keras")
    opened = build_bert(tmp_path / "app.keras", task="auto")
    assert list(map(plain, opened.parse(TEXTS))) == list(map(plain, model.parse(TEXTS)))


def test_one_call_to_the_file_gives_the_label_and_the_spans(model, path):
    runtime = TextRuntime(path.read_bytes())
    for text, parse in zip(TEXTS, model.parse(TEXTS), strict=True):
        outputs = runtime.read(text)
        assert outputs["label"].dtype == "int32" and outputs["scores"].shape == (1, 2)
        index = ["ask", "tell"].index(parse.label) if parse.accepted else -1
        assert outputs["label"].tolist() == [index]
        spans = [(a, b, ["PER", "LOC"][kind]) for a, b, kind, _ in character_spans(text, outputs)]
        assert spans == [(x.start, x.end, x.label) for x in parse.entities]
    names = json.loads(path.with_suffix(".labels.json").read_text())
    assert names["labels"] == ["ask", "tell"] and names["none_label"] == "other"
    assert names["synonyms"]["the"] == "<the>"


def test_a_loaded_file_reads_long_texts_alike(model, path):
    texts = [*TEXTS, LONG_TEXT]
    assert list(map(plain, load_tflite(path).parse(texts))) == list(map(plain, model.parse(texts)))


def test_a_server_gives_the_same(model, tmp_path):
    texts = [*TEXTS, LONG_TEXT]
    served = tf.saved_model.load(str(export_saved_model(model, tmp_path / "app")))
    outputs = served.signatures["serving_default"](text=tf.constant(texts))
    outputs = {name: values.numpy().tolist() for name, values in outputs.items()}
    for row, parse in enumerate(model.parse(texts)):
        assert outputs["label"][row].decode() == parse.label
        assert outputs["accepted"][row] == parse.accepted
        columns = (outputs[name][row] for name in ("spans", "span_labels", "span_values"))
        spans = zip(*columns, strict=True)
        found = [(a, b, kind.decode(), value.decode()) for (a, b, _), kind, value in spans if b > 0]
        assert found == plain(parse)[-1]


def test_evaluate_scores_rejection_as_report_does(model):
    x, y = TEXTS[1:13], [(label, []) for label in ["ask", "tell", "other"] * 4]
    report, logs = model.report(x, y), model.evaluate(x, y, verbose=0, return_dict=True)
    given = [parse.label if parse.accepted else "other" for parse in model.parse(x)]
    accuracy = np.mean([label == target[0] for label, target in zip(given, y, strict=True)])
    assert report["intent_accuracy"] == logs["intent_accuracy"] == accuracy
    for name in ("kept", "rejected", "in_scope_accuracy"):
        assert report[name] == logs[name]


def test_a_fit_that_misses_its_own_spans_says_so(model):
    copy = build_bert(model, task="auto")
    marked = ["who is [ann bob](PER)", "[bob](PER) lives in [rome](LOC)"]
    with pytest.warns(UserWarning, match="cannot reproduce the spans"):
        copy.fit(marked, ["ask", "tell"], verbose=0)
