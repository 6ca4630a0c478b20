import pickle

import numpy as np
import pandas
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, cross_val_score

from keras_bert_blocks import build_bert
from keras_bert_blocks.estimators import BertClassifier, BertRegressor
from tests.helpers import examples, run_python, tiny_model

SETTINGS = {"epochs": 8, "batch_size": 8, "learning_rate": 0.01, "random_state": 0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    tiny_model("encoder", num_layers=1, dropout=0).save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_a_grid_search_finds_the_length_that_reaches_the_verdict(source):
    x, y = examples("classification", 96)
    grid = {"max_length": [3, 16]}
    search = GridSearchCV(BertClassifier(source, **SETTINGS), grid, cv=2, error_score="raise")
    search.fit(x, y)
    assert search.best_params_ == {"max_length": 16}
    assert search.best_score_ > 0.9
    again = pickle.loads(pickle.dumps(search.best_estimator_))
    assert again.predict(["the film was bad"]).tolist() == ["negative"]
    expected = [
        list(result.scores.values()) for result in search.best_estimator_.model_.classify(x)
    ]
    np.testing.assert_allclose(again.predict_proba(x), expected, atol=1e-6)


@pytest.mark.parametrize("classes", [[10, 1], [True, False], [2.0, 0.0]])
@pytest.mark.slow
def test_classes_keep_their_type(source, classes):
    x, y = examples("classification", 48)
    y = pandas.Series([classes[label == "positive"] for label in y], index=range(50, 98))
    found = BertClassifier(source, **SETTINGS).fit(pandas.Series(x, y.index), y).predict(x)
    assert (found.dtype, found.tolist()) == (y.dtype, y.tolist())


@pytest.mark.slow
def test_a_regressor_scores_as_the_keras_model_does(source):
    x, y = examples("regression", 16)
    folds = [(np.arange(8), np.arange(8, 16))]
    settings = {"epochs": 2, "learning_rate": 0.01, "options": {"dropout": 0}}
    model = build_bert(source, task="regression")
    (score,) = cross_val_score(BertRegressor(model, **settings), x, y, cv=folds)
    model.compile(learning_rate=0.01)
    model.fit(x[:8], y[:8], epochs=2, verbose=0)
    assert score == pytest.approx(r2_score(y[8:], model.predict(x[8:], verbose=0)), abs=1e-3)


@pytest.mark.slow
def test_a_seed_repeats_a_fit_from_the_same_source():
    model, (x, y) = tiny_model(num_layers=1), examples("classification")
    estimator = BertClassifier(model, epochs=1, random_state=1)
    first, second = (each.fit(x, y).predict_proba(x) for each in (estimator, clone(estimator)))
    np.testing.assert_array_equal(first, second)


def test_bad_input(source):
    with pytest.raises(NotFittedError):
        BertClassifier(source).predict(["a"])
    for y, cause in [([0.5, 1.5], "continuous"), ([1, 1], "at least two"), ([[0, 1]] * 2, "1d")]:
        with pytest.raises(ValueError, match=cause):
            BertClassifier(source).fit(["a", "b"], y)


@pytest.mark.slow
def test_the_package_does_without_it():
    script = "import sys; sys.modules['sklearn'] = None; import keras_bert_blocks;"
    script += "print('keras_bert_blocks.estimators' in sys.modules)"
    assert run_python("-c", script).stdout.strip() == "False"
