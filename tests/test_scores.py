import numpy as np
import pytest
import scipy.stats
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

from bert_blocks.tasks.shared import scores

pairs = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=3, max_size=20)


@given(pairs)
def test_against_scikit_learn_and_scipy(rows):
    truth, predicted = np.array(rows).T
    matrix = scores.confusion_matrix(truth, predicted, 4)
    np.testing.assert_array_equal(
        matrix, sklearn.metrics.confusion_matrix(truth, predicted, labels=range(4))
    )
    expected = sklearn.metrics.f1_score(truth, predicted, average="macro")
    assert scores.macro_f1(matrix.diagonal(), matrix.sum(0), matrix.sum(1)) == pytest.approx(
        expected
    )
    if np.ptp(truth) and np.ptp(predicted):
        expected = [
            test(truth, predicted)[0] for test in (scipy.stats.pearsonr, scipy.stats.spearmanr)
        ]
        assert list(scores.correlations(truth, predicted).values()) == pytest.approx(expected)


@pytest.mark.parametrize(
    "tags",
    [
        "B-PER I-PER B-PER O B-LOC B-ORG",  # IOB2
        "I-PER I-PER B-PER O I-LOC I-ORG",  # IOB1
        "B-PER E-PER S-PER O S-LOC S-ORG",  # BIOES
    ],
)
def test_every_tagging_scheme_gives_the_same_entities(tags):
    assert scores.chunks(tags.split()) == [
        (0, 2, "PER"),
        (2, 3, "PER"),
        (4, 5, "LOC"),
        (5, 6, "ORG"),
    ]


def test_entity_scores():
    figures = scores.entity_scores([{1, 2}, {3, 4}], [{1}, {5}])
    assert figures == pytest.approx({"precision": 1 / 2, "recall": 1 / 4, "f1": 1 / 3})


def test_answer_scores():
    truth = [["The Eiffel Tower", "tower"], ["red wine"], [], ["北京大学"]]
    figures = scores.answer_scores(truth, ["eiffel tower!", "wine", "", "北京"])
    assert figures == pytest.approx({"exact_match": 0.5, "f1": (1 + 2 / 3 + 1 + 2 / 3) / 4})


@pytest.mark.parametrize(
    ("answer", "guess", "exact", "f1"),
    [
        ("北京", "《北京》", 1, 1),
        ("“北京”。", "北京", 1, 1),
        ("马克·吐温～", "马克吐温", 1, 1),
        ("A 股", "股", 0, 2 / 3),  # Not an article.
        ("पुणे", "पुणे।", 1, 1),
        ("1914–1918", "19141918", 0, 0),  # SQuAD drops only ASCII punctuation.
        ("“Hey Jude”", "Hey Jude", 0, 0),
    ],
)
def test_punctuation_is_scored_as_each_languages_own_sets_do(answer, guess, exact, f1):
    figures = scores.answer_scores([[answer]], [guess])
    assert figures == pytest.approx({"exact_match": exact, "f1": f1})


def test_a_chinese_question_has_chinese_rules_for_any_answer():
    assert scores.answer_scores([["NBA"]], ["“NBA”"], ["哪个联赛？"])["exact_match"] == 1
