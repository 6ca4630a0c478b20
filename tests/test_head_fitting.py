import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import RidgeCV

from bert_blocks.tasks.shared import familiarity, head_fitting
from bert_blocks.tasks.shared.task import softmax

SEEDS = st.integers(0, 1000)


def test_ridge_is_scikit_learns():
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 12)) + 3
    y = x @ random.normal(size=(12, 2)) + random.normal(size=(40, 2)) * 4 + 100
    unit = np.mean(np.linalg.svd(x - x.mean(axis=0), compute_uv=False) ** 2)
    expected = RidgeCV(unit * np.geomspace(0.01, 100, 9)).fit(x, y)
    kernel, bias = head_fitting.ridge(x, y, dropout=0)
    np.testing.assert_allclose(x @ kernel + bias, expected.predict(x), atol=1e-6)


def test_a_common_class_does_not_swallow_a_rare_one():
    random = np.random.default_rng(0)
    classes = np.repeat([0, 1, 2], [500, 5, 5])
    x = np.eye(8)[classes] + random.normal(size=(510, 8)) * 0.1 + 5
    kernel, bias = head_fitting.class_directions(x, classes, 3)
    assert ((x @ kernel + bias).argmax(axis=1) == classes).all()


def test_label_directions_separate_each_label():
    random = np.random.default_rng(0)
    y = (random.random((200, 3)) < [0.5, 0.2, 0.05]).astype("float32")
    x = y @ np.eye(3, 8) + random.normal(size=(200, 8)) * 0.05 + 0.5
    kernel, bias = head_fitting.label_directions(x, y, 3)
    assert ((x @ kernel + bias > 0) == y).all()


@pytest.mark.parametrize("scale", [0.3, 1, 4])
def test_the_temperature_that_drew_the_labels_is_found(scale):
    random = np.random.default_rng(0)
    logits = random.normal(size=(4000, 5)) * 2
    classes = (softmax(logits).cumsum(axis=1) < random.random((4000, 1))).sum(axis=1)
    assert head_fitting.best_scale(logits / scale, classes) == pytest.approx(scale, rel=0.08)


def test_a_lean_towards_the_common_class_is_taken_out():
    random = np.random.default_rng(0)
    classes = (random.random(3000) < 0.1).astype(int)
    fair = random.normal(classes * 4 - 2, 2)  # The log odds, were both classes as common.
    weights = np.where(classes, 5, 5 / 9)
    shift = head_fitting.best_shift(
        np.c_[0 * fair, fair - 3], classes, weights, np.array([0, 1]), 0
    )
    assert shift.tolist() == pytest.approx([0, 3], abs=0.3)


def test_a_lean_that_chance_could_explain_is_left_alone():
    classes, even = np.array([0] * 12 + [1] * 8), np.zeros((20, 2))
    assert head_fitting.best_shift(even, classes, 1, np.array([0, 1]), 0).tolist() == [0, 0]


def test_a_few_right_answers_prove_no_certainty():
    logits = np.tile([1.0, 0.0], (8, 1))
    chance = softmax(logits * head_fitting.best_scale(logits, np.zeros(8, int)))[0, 0]
    assert softmax(logits)[0, 0] < chance < 0.9


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["card_arrival", "PlayMusic", "x"], {0: "card arrival", 1: "play music"}),
        (["好", "坏"], {0: "好", 1: "坏"}),
        (["LABEL_0", "LABEL_1"], {}),
        (["0", "1", "2"], {}),
        (["A", "B", "C"], {}),
    ],
)
def test_names_in_words(labels, expected):
    assert head_fitting.names_in_words(labels) == expected


@given(SEEDS)
def test_familiarity_is_the_share_of_new_texts_that_lie_further_out(seed):
    random = np.random.default_rng(seed)
    classes = random.integers(3, size=4500)
    x = np.eye(8)[classes] + random.normal(size=(4500, 8)) * random.uniform(0.1, 0.5)
    centres = familiarity.find_centres(x[:500], classes[:500], 3)
    distances = familiarity.distance_quantiles(familiarity.distances_to(centres, x[500:2500]))
    found = familiarity.Familiarity(centres, distances)(x[2500:], [])
    for share, error in [(0.05, 0.025), (0.5, 0.06)]:
        assert np.mean(found < share) == pytest.approx(share, abs=error)


@given(st.lists(st.floats(0, 2, width=32), min_size=1, max_size=30))
def test_quantiles_always_rise(distances):
    assert (np.diff(familiarity.distance_quantiles(np.array(distances))) > 0.0019).all()
