"""`none_label`: its place among the labels, its threshold, and the scoring of rejection."""

import types

import numpy as np
import pytest

from bert_blocks.tasks.classification import ClassificationTask
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.tasks.shared.rejection import dividing_distance
from keras_bert_blocks import build_bert, export_tflite, load_tflite, shrink
from tests.helpers import examples, tiny_model, tiny_tokenizer

#: Each text's target, its logits for a, b and the none label, and its familiarity.
ROWS = [
    ("a", [2, 0, 9], 0.9),
    ("b", [2, 0, 0], 0.6),
    ("b", [0, 2, 0], 0.15),
    ("a", [2, 0, 0], 0.2),
    ("other", [2, 0, 0], 0.01),
    ("other", [0, 2, 9], 0.35),
]
TEXTS, TARGETS = list("abcdef"), [row[0] for row in ROWS]


def task_with(labels, **options):
    results = [(np.float32(logits[: len(labels)]), share) for _, logits, share in ROWS]
    model = types.SimpleNamespace(
        labels=labels,
        tokenizer=tiny_tokenizer(),
        options=ClassificationTask.check_options(options),
        fit_record=FitRecord(),
        threshold=0.2,
        infer_familiar=lambda rows, batch_size: results[: len(rows)],
    )
    return ClassificationTask(model)


def test_the_none_label_is_never_an_answer():
    results = task_with(["a", "b", "other"], none_label="other").classify(TEXTS)
    assert [result.label for result in results] == list("aabaab")
    assert [result.accepted for result in results] == [True, True, False, True, False, True]
    assert results[0].scores == pytest.approx({"a": 0.8808, "b": 0.1192}, abs=1e-4)


@pytest.mark.parametrize("is_the_models", [True, False])
def test_a_report_counts_a_rejection_as_the_none_label(is_the_models):
    if is_the_models:
        report = task_with(["a", "b", "other"], none_label="other").report(TEXTS, TARGETS)
    else:
        report = task_with(["a", "b"]).report(TEXTS, TARGETS, none_label="other")
    figures = [report[name] for name in ("accuracy", "in_scope_accuracy", "kept", "rejected")]
    assert figures == [3 / 6, 3 / 4, 3 / 4, 1 / 2]
    assert report["confusion_matrix"].tolist() == [[2, 0, 0], [1, 0, 1], [0, 1, 1]]
    table = {row.pop("threshold"): row for row in report["thresholds"]}
    assert table[0.05] == {"kept": 1, "rejected": 1 / 2, "accuracy": 4 / 6}
    assert table[0.4] == {"kept": 1 / 2, "rejected": 1, "accuracy": 3 / 6}


def test_without_such_targets_the_threshold_plays_no_part():
    report = task_with(["a", "b", "other"], none_label="other").report(TEXTS[:4], TARGETS[:4])
    assert report["accuracy"] == 3 / 4 and "kept" not in report


def test_the_line_lies_where_the_two_kinds_are_equally_likely():
    random = np.random.default_rng(0)
    line = dividing_distance(random.normal(0.6, 0.1, 5000), random.normal(0.9, 0.1, 500))
    assert line == pytest.approx(0.75, abs=0.02)


def test_the_none_label_goes_last_and_indices_cannot_mislead():
    model = tiny_model(labels=["a", "other", "b"], none_label="other", num_layers=1)
    assert model.labels == ["a", "b", "other"]
    with pytest.raises(ValueError, match="moved to the end"):
        model.fit(["good", "bad"], [0, 2])
    with pytest.raises(ValueError, match="Every example has the label 'other'"):
        model.fit(["good", "bad"], ["other", "other"], epochs="auto")
    with pytest.raises(ValueError, match="from 0 to 1"):
        model.threshold = 5
    assert build_bert(model, task="auto", labels=["a", "c"]).labels == ["a", "c", "other"]
    assert build_bert(model, task="auto", labels=["x", "y"]).labels == ["x", "y"]


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("classification", {"labels": ["other"]}, "at least two labels"),
        ("intent_slots", {"labels": {"intents": ["other"], "slots": ["O"]}}, "at least two labels"),
        ("multi_label", {}, "none_label"),
    ],
)
def test_what_cannot_have_a_none_label_is_refused(task, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tiny_model(task, none_label="other", **settings)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Shrinking cost", "ignore:transformers has no head")
def test_examples_set_a_threshold_that_survives_shrinking_and_export(tmp_path):
    texts, labels = examples("classification", 90)
    others = [f"{name} lives in {city}" for name in "abcdefgh" for city in ("paris", "rome")]
    model = tiny_model(none_label="other", pooling="mean", hidden_dim=64, intermediate_dim=2048)
    x, y = texts + others[4:], labels + ["other"] * 12
    model.fit(x, y, epochs="auto", verbose=0)
    assert model.fit_record.threshold is not None
    small = shrink(model, x, y, megabytes=0.25, steps=60, verbose=0)
    assert small.count_params() < model.count_params() and small.threshold == model.threshold
    file = load_tflite(export_tflite(small, tmp_path / "small.tflite").path)
    model.save_pretrained(tmp_path / "folder")
    assert build_bert(tmp_path / "folder", task="auto").threshold == model.threshold
    for each in (model, file):
        report = each.report(texts + others[:4], labels + ["other"] * 4)
        assert report["rejected"] == 1 and report["kept"] > 0.8
