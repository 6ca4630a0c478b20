import functools
import json

import numpy as np
import pytest

from bert_blocks.cli.commands import main
from bert_blocks.tasks.shared.task import softmax
from keras_bert_blocks import build_bert, read_examples
from tests.helpers import LABELS, assert_close, examples, tiny_model, to_numpy

TASK = "intent_slots"
SENTENCE = {"tokens": ["fly", "to", "rome"], "tags": ["O", "O", "B-LOC"], "intent": "go"}


@functools.cache
def trained():
    model = tiny_model(TASK, num_layers=1, dropout=0)
    model.compile(learning_rate=0.01)
    model.fit(*examples(TASK, 64), batch_size=8, epochs=8, verbose=0)
    return model


def write_lines(path, *records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.slow
def test_the_text_methods_agree():
    model, text = trained(), "Bob lives in Rome?"
    parse = model.parse(text)
    assert parse.label == "ask"
    assert [(e.text, e.label, e.start) for e in parse.entities] == [
        ("Bob", "PER", 0),
        ("Rome", "LOC", 13),
    ]
    assert model.tag(text) == parse.entities
    assert model.classify(text).scores == parse.scores
    assert model.tag_words(["ann", "lives", "in", "paris"]) == ["B-PER", "O", "O", "B-LOC"]
    assert [e.text for e in model.parse([text.split()])[0].entities] == ["Bob", "Rome?"]
    assert model.parse([]) == []
    assert model.parse("").entities == []


@pytest.mark.slow
def test_the_loss_is_a_mean_over_texts_plus_a_mean_over_words():
    model, labels = tiny_model(TASK), LABELS[TASK]
    x, y = examples(TASK)
    weights = np.linspace(0.5, 2, len(x))
    intents, slots = [], []
    for words, (intent, tags), weight in zip(x, y, weights, strict=True):
        logits = to_numpy(model(model.tokenizer([" ".join(words)])))
        chances = softmax(logits["intent_logits"][0])
        intents.append(-weight * np.log(chances[labels["intents"].index(intent)]))
        for chances, tag in zip(softmax(logits["slot_logits"][0, 1:-1]), tags, strict=True):
            slots.append(-weight * np.log(chances[labels["slots"].index(tag)]))
    found = model.evaluate(x, y, sample_weight=weights, batch_size=4, verbose=0, return_dict=True)
    expected = [np.mean(intents), np.mean(slots), np.mean(intents) + np.mean(slots)]
    assert [found[k] for k in ("intent_loss", "slot_loss", "loss")] == pytest.approx(expected, 1e-4)


def test_the_report_scores_spans_and_whole_requests():
    texts = ["ann lives in rome .", "bob lives in paris ?", "ann lives in paris ."]
    targets = [
        ("tell", [(0, 3, "PER"), (13, 17, "LOC")]),
        ("tell", [(0, 3, "PER"), (13, 18, "LOC")]),
        ("tell", [(0, 3, "PER")]),
    ]
    report = trained().report(texts, targets)
    names = ("intent_accuracy", "slot_precision", "slot_recall", "exact_match")
    assert [report[name] for name in names] == pytest.approx([2 / 3, 5 / 6, 1, 1 / 3])


def test_a_long_text_is_read_in_windows():
    model = build_bert(trained(), task="auto", max_length=7, window_overlap=0)
    parts = ["ann lives in rome .", "bob lives in paris ?"]
    assert [e.text for e in model.parse(" ".join(parts)).entities] == [
        "ann",
        "rome",
        "bob",
        "paris",
    ]
    whole, apart = (
        model.predict(x, verbose=0)["intent_logits"] for x in ([" ".join(parts)], parts)
    )
    assert_close(whole[0], apart.mean(axis=0))


def test_both_heads_are_kept_for_labels_in_another_order():
    turned = {part: names[::-1] for part, names in LABELS[TASK].items()}
    model = build_bert(trained(), task=TASK, labels=turned)
    found, expected = (m.predict(["ann lives in rome"], verbose=0) for m in (model, trained()))
    assert_close({name: logits[..., ::-1] for name, logits in found.items()}, expected)
    with pytest.warns(UserWarning, match="head on .* is new"):
        build_bert(trained(), task=TASK, labels={**turned, "intents": ["a", "b"]})


def test_the_summary_shows_which_head_reads_the_whole_text():
    assert trained().outline().output_shape == [(None, 2), (None, None, 5)]


def test_bad_input(tmp_path):
    for labels in (None, ["a", "b"], {"intents": ["a", "b"]}):
        with pytest.raises(ValueError, match=r'"intents": .* "slots"'):
            tiny_model(TASK, labels=labels)
    with pytest.raises(ValueError, match="at least two intents"):
        tiny_model(TASK, labels={"intents": ["a"], "slots": ["O"]})
    for target, cause in [
        ("ask", r"`y\[0\]` must be \(intent, tags\)"),
        (["O", "O"], r"must be \(intent, tags\)"),
        (("shout", ["O", "O"]), "'shout', which is not one"),
        (("ask", ["O"]), "1 tags for 2 words"),
    ]:
        with pytest.raises(ValueError, match=cause):
            trained().report([["a", "film"]], [target])
    with pytest.raises(ValueError, match=r"No transformers class .* .keras file"):
        trained().save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_reading(tmp_path):
    path = tmp_path / "data.jsonl"
    labels = {"intents": ["go"], "slots": ["O", "B-LOC"]}
    found = read_examples(write_lines(path, SENTENCE))
    assert (found.task, found.targets, found.labels) == (TASK, [("go", SENTENCE["tags"])], labels)
    assert read_examples(path, task="token_classification", label="tags").labels == labels["slots"]
    for slots, settings in [
        ("entities", {}),
        ("slots", {"task": TASK}),
        ("parts", {"label": ["intent", "parts"]}),
    ]:
        write_lines(path, {"text": " to rome", "intent": "go", slots: [[4, 8, "LOC"]]})
        found = read_examples(path, **settings)
        assert (found.inputs, found.targets) == ([" to rome"], [("go", [(4, 8, "LOC")])])
    with pytest.raises(ValueError, match="needs intents and slots"):
        read_examples(path, task=TASK)


@pytest.mark.slow
def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trained().save("base.keras")
    rows = zip(*examples(TASK, 3), strict=True)
    write_lines(
        tmp_path / "d.jsonl", *({"tokens": x, "intent": i, "tags": t} for x, (i, t) in rows)
    )
    assert main(["train", "base.keras", "d.jsonl", "folder"]) == 1
    assert "Training" not in capsys.readouterr().err
    assert main(["train", "base.keras", "d.jsonl", "m.keras", "--epochs", "1"]) == 0
    assert main(["evaluate", "m.keras", "d.jsonl"]) == 0
    assert "exact_match: 1.0000" in capsys.readouterr().out
