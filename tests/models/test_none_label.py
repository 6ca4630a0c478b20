"""`none_label`: its place among the labels, its threshold, and the scoring of rejection."""

import types

import numpy as np
import pytest

from bert_blocks.comparing import compare
from bert_blocks.files.examples import Examples
from bert_blocks.tasks.classification import ClassificationTask
from bert_blocks.tasks.shared.familiarity import SHARES, Familiarity
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.tasks.shared.rejection import dividing_distance, learn_threshold
from keras_bert_blocks import build_bert, export_tflite, load_tflite, shrink
from keras_bert_blocks.models.auto.calibration import Calibrator, Trial
from keras_bert_blocks.shrinking.calibration import calibrate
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
        rejects_by_class=False,
        infer_familiar=lambda rows, batch_size: results[: len(rows)],
    )
    return ClassificationTask(model)


def test_the_none_label_is_never_an_answer():
    results = task_with(["a", "b", "other"], none_label="other").classify(TEXTS)
    assert [result.label for result in results] == list("aabaab")
    assert [result.accepted for result in results] == [True, True, False, True, False, True]
    assert results[0].scores == pytest.approx({"a": 0.8808, "b": 0.1192}, abs=1e-4)


def test_compare_counts_a_right_guess_that_is_turned_away_as_wrong():
    old, new = (task_with(["a", "b", "other"], none_label="other") for _ in range(2))
    new.model.threshold = 0.5
    found = compare(old, new, Examples(TEXTS, TARGETS, None, "classification"), "other")
    assert [(row["text"], row["new"]) for row in found["broken"]] == [("d", "(turned away)")]
    assert [(row["text"], row["old"]) for row in found["fixed"]] == [("f", "b")]
    assert found["old_score"] == found["new_score"] == 3 / 6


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


#: Distances at which the familiarity is 1 - distance, and two kinds of text that part at 0.8.
QUANTILES, NEAR, FAR = 1 - SHARES, np.linspace(0.5, 0.79, 100), np.linspace(0.81, 1.1, 100)


@pytest.mark.parametrize(
    ("copies", "earlier", "expected"),
    [
        (1, (), 0.2 ** (10 / 11) * 0.05 ** (1 / 11)),
        (1, (0.4, 90), (0.2 * 0.4) ** 0.5),
        (50, (), 0.2),
    ],
)
def test_a_threshold_weighs_the_examples_against_the_earlier_one(copies, earlier, expected):
    found = learn_threshold(NEAR, np.tile(FAR, copies), QUANTILES, *earlier)
    assert found == pytest.approx(expected, abs=0.004)


def calibrated(threshold, examples):
    """A model as an automatic fit leaves it, without the training."""
    model = tiny_model(none_label="other", num_layers=1)
    known = Familiarity(np.eye(3, model.config.hidden_dim, dtype="float32"), QUANTILES)
    model.adopt_record(
        FitRecord(familiarity=known, threshold=threshold, threshold_examples=examples)
    )
    return model


def calibrate_on_two_others(model):
    texts, labels = ["good", "bad"], ["positive", "negative"]
    calibrator = Calibrator(model.head_tuner(), model.data_source.columns(texts, labels, None))
    classes = np.array([0, 1] * 50 + [2, 2])
    trial = Trial(np.eye(3)[classes], classes, np.r_[NEAR, 2, 2], classes == 2)
    centres = np.eye(3, model.config.hidden_dim, dtype="float32")
    calibrator.keep_familiarity(calibrator.conclude([trial]), centres)


def test_a_second_fit_starts_from_the_learnt_threshold_and_keeps_a_users():
    model = calibrated(0.3, examples=100)
    calibrate_on_two_others(model)  # Those two alone would give the least threshold, 0.01.
    assert model.threshold == pytest.approx(0.3 ** (110 / 112) * 0.01 ** (2 / 112), abs=1e-3)
    model.threshold = 0.4
    calibrate_on_two_others(model)
    assert model.threshold == 0.4


def test_a_threshold_stays_on_its_own_scale():
    changed = build_bert(calibrated(0.072, examples=100), task="auto", layer_norm_epsilon=1e-6)
    assert changed.threshold == 0.5
    model = tiny_model(none_label="other", num_layers=1)
    model.threshold = 0.7
    model.fit_record = FitRecord.from_bytes(model.fit_record.to_bytes())
    assert model.threshold == 0.7
    calibrate_on_two_others(model)
    assert model.threshold == pytest.approx(0.05 ** (10 / 12) * 0.01 ** (2 / 12), abs=1e-3)


def test_without_an_automatic_fit_it_rejects_by_probability_and_has_no_familiarity():
    model = tiny_model(none_label="other", num_layers=1)
    kernel, bias = model.head.output_dense.get_weights()
    for chances, is_accepted in [([0.3, 0.3, 0.4], True), ([0.2, 0.2, 0.6], False)]:
        model.head.output_dense.set_weights([0 * kernel, np.log(chances, dtype=bias.dtype)])
        result = model.classify("good")
        assert (result.accepted, result.familiarity) == (is_accepted, None)


def test_a_student_keeps_its_teachers_threshold():
    teacher = calibrated(0.4, examples=20)
    student = build_bert(teacher, task="auto", layer_norm_epsilon=1e-6)
    texts, labels = examples("classification", 100)
    data = student.data_source.columns([*texts, "rome"], [*labels, "other"], None)
    calibrate(teacher, student, types.SimpleNamespace(data=data, held_out=data), [])
    assert student.fit_record.familiarity and student.threshold == 0.4


def test_a_report_on_none_examples_alone_has_no_figures_for_the_rest():
    report = task_with(["a", "b", "other"], none_label="other").report(TEXTS, ["other"] * 6)
    assert report["rejected"] == 2 / 6
    assert not {"kept", "in_scope_accuracy"} & {*report, *report["thresholds"][0]}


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
    assert model.fit_record.threshold_examples > 0
    small = shrink(model, x, y, megabytes=0.25, steps=60, verbose=0)
    assert small.count_params() < model.count_params() and small.threshold == model.threshold
    file = load_tflite(export_tflite(small, tmp_path / "small.tflite").path)
    model.save_pretrained(tmp_path / "folder")
    assert build_bert(tmp_path / "folder", task="auto").threshold == model.threshold
    for each in (model, file):
        report = each.report(texts + others[:4], labels + ["other"] * 4)
        assert report["rejected"] == 1 and report["kept"] > 0.8
