"""The tables of `report`, on outputs that are given rather than computed."""

import json
import tracemalloc
import types

import numpy as np
import pytest
from sklearn import metrics

from bert_blocks.cli.tables import report_lines
from bert_blocks.tasks import TASKS
from tests.helpers import LABELS, TINY, tiny_tokenizer


def report(task, labels, outputs, x, y):
    model = types.SimpleNamespace(
        labels=labels,
        tokenizer=tiny_tokenizer(),
        config=TINY,
        max_length=48,
        options=TASKS[task].check_options({}),
        infer=lambda rows, batch_size: [np.asarray(row, "float32") for row in outputs],
    )
    return TASKS[task](model).report(x, y)


def columns(table, *names):
    return [tuple(row[name] for name in names) for row in table]


@pytest.mark.parametrize("task", ["classification", "multi_label"])
@pytest.mark.parametrize("seed", range(3))
def test_each_class_agrees_with_scikit_learn(task, seed):
    random = np.random.default_rng(seed)
    logits = random.normal(size=(40, 6))
    if task == "classification":
        y, predicted = random.integers(5, size=40), logits.argmax(axis=1)
    else:
        y, predicted = random.integers(2, size=(40, 6)), logits > 0
    found = report(task, list("abcdef"), logits, ["a"] * 40, y)
    expected = metrics.precision_recall_fscore_support(y, predicted, zero_division=0)
    rows = columns(found["per_class"], "precision", "recall", "f1", "support")
    np.testing.assert_allclose(rows, np.transpose(expected))
    assert json.loads(json.dumps(found["per_class"])) == found["per_class"]


def test_a_report_is_a_plain_dict_of_figures_and_tables():
    found = report("multi_label", list("ab"), [[1, -1]], ["x"], [["b"]])
    tables = ["per_class", "confused_pairs", "likely_mislabelled"]
    assert list(found) == ["accuracy", "micro_f1", "macro_f1", *tables]
    assert json.loads(json.dumps(found)) == found


def test_a_classifiers_mistakes_come_surest_first():
    chances = [[0.5, 0.4, 0.1], [0.9, 0.05, 0.05], [0.1, 0.8, 0.1], [0.1, 0.2, 0.7]]
    found = report("classification", list("abc"), np.log(chances), list("wxyz"), list("bbba"))
    assert columns(found["confused_pairs"], "label", "predicted", "count") == [
        ("b", "a", 2),
        ("a", "c", 1),
    ]
    assert columns(found["likely_mislabelled"], "index", "text", "doubt") == [
        (1, "x", pytest.approx(0.85)),
        (3, "z", pytest.approx(0.6)),
        (0, "w", pytest.approx(0.1)),
    ]


def test_several_labels_show_only_where_they_differ():
    logits, y = [[1, -1, 1], [-5, 5, 5]], [["a"], ["a", "c"]]
    found = report("multi_label", list("abc"), logits, ["x", "y"], y)
    suspects = columns(found["likely_mislabelled"], "text", "label", "predicted")
    assert suspects == [("y", ["a"], ["b"]), ("x", [], ["c"])]
    assert found["confused_pairs"] == [{"label": "a", "predicted": "b", "count": 1}]


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([["ann", "in", "rome"]] * 2, [["B-PER", "O", "B-LOC"]] * 2),
        (["ann in rome"] * 2, [[(0, 3, "PER"), (7, 11, "LOC")]] * 2),
    ],
)
def test_a_taggers_classes_are_the_types_of_entity(x, y):
    logits = [np.eye(5)[[1, 0, 0]], 9 * np.eye(5)[[1, 0, 1]]]
    found = report("token_classification", LABELS["token_classification"], logits, x, y)
    rows = columns(found["per_class"], "label", "precision", "recall", "support")
    assert rows == [("LOC", 0, 0, 2), ("PER", 2 / 3, 1, 2)]
    assert found["confused_pairs"] == [{"label": "LOC", "predicted": "PER", "count": 1}]
    suspects = columns(found["likely_mislabelled"], "index", "label", "predicted")
    assert suspects == [(1, ["LOC: rome"], ["PER: rome"]), (0, ["LOC: rome"], [])]


def test_thousands_of_labels_cost_little_beyond_the_matrix():
    random, labels = np.random.default_rng(0), [f"c{n}" for n in range(5000)]
    logits = random.random((500, 5000), "float32")
    tracemalloc.start()
    found = report("classification", labels, logits, ["a"] * 500, labels[:500])
    lines = list(report_lines({"per_class": found["per_class"]}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < found["confusion_matrix"].nbytes + 5e6
    assert len(lines) < 160


def test_a_matrix_too_wide_for_a_grid_is_still_printed():
    matrix, labels = np.arange(121).reshape(11, 11), list("abcdefghijk")
    assert list(report_lines({"confusion_matrix": matrix, "labels": labels})) == [
        f"confusion_matrix: {matrix.tolist()}",
        f"labels: {labels}",
    ]


def test_tables_line_up_and_keep_text_harmless():
    rows = [{"label": "中文", "count": 1}, {"label": "a\x1b[2J\nb", "count": 20}]
    figures = {"accuracy": 0.5, "pairs": rows, "none": [], "matrix": np.eye(2, dtype=int)}
    assert "\n".join(report_lines({**figures, "labels": ["no", "yes"]})).splitlines() == [
        "accuracy: 0.5000",
        "matrix: [[1, 0], [0, 1]]",
        "labels: ['no', 'yes']",
        "",
        "pairs:",
        "  label    count",
        "  中文         1",
        "  a [2J b     20",
        "",
        "A row for each given label, and a column for each predicted one:",
        "       no  yes",
        "  no    1    0",
        "  yes   0    1",
    ]
