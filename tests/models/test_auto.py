"""`fit(epochs="auto")`, and the warnings of any fit. Real scores are in benchmarks/."""

import warnings

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert_blocks.batches.rows import GlobalBatch
from bert_blocks.tasks.shared.task import softmax
from keras_bert_blocks import Distiller, make_student
from keras_bert_blocks.models.auto import auto_fit, diagnosis, evidence, holding_out
from keras_bert_blocks.models.auto.holding_out import deal_folds
from keras_bert_blocks.models.auto.plan import Plan, make_plan
from keras_bert_blocks.training.trainer import Trainer
from tests.helpers import TRAINABLE_TASKS, Crash, assert_close, examples, run_python, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:The model has been trained before")


@pytest.fixture
def short(monkeypatch):
    """For tests of the mechanism: a short plan, and one rehearsal."""
    monkeypatch.setattr(auto_fit, "make_plan", lambda model, examples: Plan(3, 8, 0.002))
    monkeypatch.setattr(evidence, "ENOUGH_TO_MEASURE", 1)
    monkeypatch.setattr(holding_out, "ENOUGH_TO_MEASURE", 1)


def small(task="classification", **settings):
    return tiny_model(task, num_layers=1, **settings)


def distinct(count):
    texts, labels = examples("classification", count)
    return [
        f"{text} {chr(97 + n % 26)} {chr(97 + n // 26)}" for n, text in enumerate(texts)
    ], labels


@pytest.mark.slow
def test_it_learns_from_a_sorted_file_and_says_what_it_chose(capsys):
    texts, labels = map(
        list, zip(*sorted(zip(*distinct(80), strict=True), key=lambda row: row[1]), strict=True)
    )
    model = small(pooling="mean")
    rate = float(model.optimizer.learning_rate)
    with warnings.catch_warnings(action="error", category=UserWarning):
        history = model.fit(texts, labels, epochs="auto", verbose=2)
    line = capsys.readouterr().out.splitlines()[0]
    assert f"up to {history.params['epochs']} epochs" in line
    assert "3 rehearsals" in line
    assert history.params["steps"] * 8 >= 80  # None was held out.
    assert model.report(*examples("classification", 40, seed=1))["accuracy"] >= 0.9
    assert float(model.optimizer.learning_rate) == rate


@pytest.mark.slow
def test_it_stops_when_held_out_examples_gain_nothing():
    texts, labels = distinct(100)
    opposite = ["negative" if label == "positive" else "positive" for label in labels]
    model = small(pooling="mean")
    with pytest.warns(UserWarning, match="commonest class: on 100 held-out examples"):
        history = model.fit(texts, labels, validation_data=(texts, opposite), epochs="auto")
    assert len(history.epoch) < history.params["epochs"]


@pytest.mark.parametrize("task", TRAINABLE_TASKS)
@pytest.mark.slow
def test_every_task_trains(task, short):
    model = small(task)
    before = model.encoder.get_weights()[0]
    history = model.fit(*examples(task, 16), epochs="auto", verbose=0)
    assert len(history.epoch) == 3
    assert not np.allclose(model.encoder.get_weights()[0], before)


@pytest.mark.slow
def test_a_distiller_trains(short):
    teacher = tiny_model()
    distiller = Distiller(teacher, make_student(teacher))
    assert len(distiller.fit(distinct(16)[0], epochs="auto", verbose=0).epoch) == 3


@pytest.mark.slow
def test_a_rehearsal_leaves_no_trace(short, monkeypatch):
    rehearsed, plain = small(), small()
    keras.utils.set_random_seed(1)
    rehearsed.fit(*distinct(20), epochs="auto", verbose=0)
    monkeypatch.setattr(holding_out, "ENOUGH_TO_MEASURE", 0)
    keras.utils.set_random_seed(1)
    with pytest.warns(UserWarning, match="not calibrated"):
        plain.fit(*distinct(20), epochs="auto", verbose=0)
    assert_close(rehearsed.encoder.get_weights(), plain.encoder.get_weights(), 0)


@pytest.mark.filterwarnings("ignore:`checkpoint_dir`")
@pytest.mark.parametrize("same_process", [False, True])
@pytest.mark.slow
def test_it_resumes_to_the_same_model(same_process, short, tmp_path):
    def fit(model, **arguments):
        keras.utils.set_random_seed(1)
        model.fit(*distinct(20), epochs="auto", verbose=0, **arguments)
        return model.classify(["a good film", "paris"])

    expected, crashed = fit(small()), small()
    with pytest.raises(KeyboardInterrupt):
        fit(crashed, checkpoint_dir=tmp_path / "run", callbacks=[Crash(5)])
    model = crashed if same_process else small()
    assert fit(model, checkpoint_dir=tmp_path / "run") == expected
    assert fit(model, checkpoint_dir=tmp_path / "run") == expected  # Not calibrated twice.


@pytest.mark.slow
def test_replicas_and_a_dataset_give_what_one_device_does(short):
    import tensorflow as tf

    from tests.training.scenarios import mirrored

    data = tf.data.Dataset.from_tensor_slices(distinct(20)).shuffle(20)
    found = []
    for strategy in (tf.distribute.get_strategy(), mirrored(2)):
        with strategy.scope():
            model = small(dropout=0, pooling="mean")
        keras.utils.set_random_seed(1)
        model.fit(data, epochs="auto", verbose=0)
        found.append([[x.score, x.familiarity] for x in model.classify(distinct(5)[0])])
    assert_close(*map(np.array, found), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_other_backends(backend):
    pytest.importorskip(backend)
    script = """
from tests.models.test_auto import distinct, examples, small
model = small(pooling="mean")
model.fit(*distinct(60), validation_data=distinct(100), epochs="auto", verbose=0)
assert model.report(*examples("classification", 40, seed=1))["accuracy"] >= 0.9
model = small()
model.fit(*distinct(8), epochs="auto", verbose=0)
assert 0 <= model.classify("a good film").familiarity <= 1
"""
    run_python("-c", script, KERAS_BACKEND=backend)


@pytest.mark.slow
def test_validation_data_sets_the_temperature(short):
    texts, labels = distinct(200)
    labels[100::3] = ["negative"] * len(labels[100::3])  # So that certainty would be wrong.
    model = small(pooling="mean")
    model.compile(learning_rate=0.01)
    model.fit(texts[:100], labels[:100], validation_data=(texts[100:], labels[100:]), epochs="auto")
    logits, right = model.predict(texts[100:]), np.equal(labels[100:], "positive").astype(int)
    losses = [-np.log(softmax(logits * s)[np.arange(100), right]).mean() for s in (0.7, 1, 1.4)]
    assert np.argmin(losses) == 1


def test_a_new_head_starts_from_the_data_and_a_trained_one_is_kept():
    texts = ["a good film", "a bad film", "a good plot", "a bad plot"] * 8
    prices = np.array([105_000, 100_000] * 16)
    model = small("regression", pooling="mean", dropout=0)
    model.fit(texts, prices, epochs=0)
    assert np.abs(model.predict(texts)[:, 0] - prices).mean() < 0.2 * prices.std()
    weights = model.head.get_weights()
    model.fit(texts, -prices, epochs=0)
    assert_close(model.head.get_weights(), weights, 0)


@pytest.mark.slow
def test_an_undertrained_head_starts_again_and_seen_examples_are_pointed_out(short, capsys):
    model, data = (
        small(),
        (["a good film", "a bad film", "a good plot", "a bad plot"], [1, 0, 1, 0]),
    )
    model.head.output_dense.set_weights([np.zeros((16, 2)), np.ones(2)])
    model.fit(*data, epochs="auto", verbose=2)
    assert "The head starts from the data" in capsys.readouterr().out
    model.compile(learning_rate=0.01)
    model.fit(*data, epochs=40, verbose=0)
    with pytest.warns(UserWarning, match="trained before"):
        model.fit(*data, epochs="auto", verbose=2)
    assert "The head starts from the data" not in capsys.readouterr().out


@pytest.mark.parametrize(("names", "count"), [(["bad", "good"], True), (["good", "bad"], False)])
@pytest.mark.slow
def test_label_names_count_only_if_they_mean_their_classes(names, count, short, capsys):
    texts = [f"{word} {mark}" for word in ("bad", "good") for mark in ("", ".", "!")]
    small(labels=names, pooling="mean").fit(texts, [0, 0, 0, 1, 1, 1], epochs="auto", verbose=2)
    assert ("Label names count" in capsys.readouterr().out) == count


def test_rare_classes_weigh_more_and_many_examples_spare_a_few(short, monkeypatch):
    monkeypatch.setattr(auto_fit, "MANY_EXAMPLES", 100)
    monkeypatch.setattr(holding_out, "MANY_EXAMPLES", 100)
    monkeypatch.setattr(holding_out, "_HELD_OUT_RANGE", (10, 20))
    given = {}
    monkeypatch.setattr(
        Trainer, "fit", lambda _, source, arguments: given.update(vars(arguments)) or 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        small().fit(distinct(200)[0], ["negative"] * 180 + ["positive"] * 20, epochs="auto")
    weights, held_out = given["class_weight"], given["validation_data"][1].tolist()
    assert weights["positive"] / weights["negative"] == pytest.approx(9**0.75)
    assert sorted(held_out) == ["negative"] * 9 + ["positive"]


def test_token_dropout_keeps_the_ends_and_changes_with_each_pass():
    model = small()
    rows = model.text_task.rows(["a " * 40] * 50, None, None, None, "predict")
    rows.token_dropout = 0.1
    batches = [GlobalBatch(rows, np.arange(50), (0, number)) for number in (0, 0, 1)]
    ids = [rows.collate(whole.indices, whole).x["token_ids"] for whole in batches]
    assert [np.sum(ids[0] == token) for token in (2, 3)] == [50, 50]
    assert np.sum(ids[0] > 3) == pytest.approx(1800, abs=50)
    assert np.array_equal(ids[0], ids[1])
    assert not np.array_equal(ids[0], ids[2])


@pytest.mark.slow
def test_bad_input(short):
    model, (texts, labels) = small(labels=["negative", "positive", "mixed"]), distinct(12)
    for arguments, message in [
        ({"y": ["positive"] * 12}, "Every example has the label 'positive'"),
        ({"validation_data": (["a"], ["odd"])}, r"validation data: `y\[0\]` is 'odd'"),
        ({"steps_per_epoch": 2}, "takes no `steps_per_epoch`"),
        ({"x": iter([(texts, labels)]), "y": None}, "give a number of epochs"),
        ({"epochs": "best"}, "Choose from: auto"),
    ]:
        with pytest.raises(ValueError, match=message), warnings.catch_warnings(action="ignore"):
            model.fit(**{"x": texts, "y": labels, "epochs": "auto", **arguments})
    with pytest.warns(UserWarning, match="no examples of 'mixed'"):
        model.fit(texts, labels, validation_data=(["a"], ["mixed"]), epochs="auto", verbose=0)
    with pytest.warns(UserWarning, match=r"another label.* `y\[0\]` and 'mixed' in `y\[12\]`"):
        model.fit([*texts, texts[0]], [*labels, "mixed"], epochs="auto", verbose=0)
    assert model.classify("a").familiarity is not None


@pytest.mark.slow
def test_a_fit_of_so_many_epochs_warns():
    model, (texts, labels) = small(), distinct(32)
    order = np.argsort(labels)
    texts, labels = np.array(texts)[order], np.array(labels)[order]
    for arguments, message in [
        ({}, '(undertrained|no better than).*epochs="auto"'),
        ({"y": ["positive"] * 32}, "Every example has the label"),
        ({"validation_split": 0.2}, "sorted by label, so `validation_split`"),
        ({"shuffle": False}, "sorted by label"),
    ]:
        with pytest.warns(UserWarning, match=message):
            model.fit(**{"x": texts, "y": labels, "verbose": 0, **arguments})
    model.compile(learning_rate=0.01)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.fit(texts, labels, epochs=30, batch_size=8, verbose=0)
    with pytest.warns(UserWarning, match="commonest class: on the validation data"):
        model.fit(texts, labels, validation_data=(texts, labels[::-1]), verbose=0)


@pytest.mark.parametrize("task", ["regression", "multi_label", "token_classification"])
@pytest.mark.slow
def test_other_tasks_warn_too(task):
    with pytest.warns(UserWarning, match='The model is .*epochs="auto"'):
        small(task).fit(*examples(task), verbose=0)


@pytest.mark.parametrize(
    "task", ["classification", "regression", "token_classification", "question_answering"]
)
@pytest.mark.slow
def test_the_scale_of_the_weights_does_not_hide_an_undertrained_model(task):
    x, y = examples(task, 8)
    with pytest.warns(UserWarning, match="undertrained"):
        small(task).fit(x, y, sample_weight=np.full(8, 0.01), verbose=0)


def test_guessing_is_weighted_as_the_loss_is():
    loss, y = keras.losses.SparseCategoricalCrossentropy(), np.array([0, 0, 0, 1])
    weights = np.array([1, 1, 1, 3.0])  # The best guess is then even odds.
    expected = float(loss(y, np.full((4, 2), 0.5), weights))
    assert diagnosis._guess(loss, y, weights).loss == pytest.approx(expected)


def test_fewer_examples_get_more_epochs_but_fewer_steps():
    model = small()
    plans = {count: make_plan(model.recipe, count) for count in (500, 5000, 10**8)}
    assert plans[500].epochs > plans[5000].epochs > plans[10**8].epochs == 1
    assert 500 * plans[500].epochs < 5000 * plans[5000].epochs


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 4)), min_size=1, max_size=60))
def test_folds_keep_copies_together_and_leave_every_class_an_example(rows):
    classes = np.array([dict(rows)[text] for text, _ in rows])
    texts = np.array([str(text) for text, _ in rows], object)
    folds = deal_folds(texts, classes, 5)
    assert len(set(zip(texts, folds, strict=True))) == len(set(texts))
    for fold in range(5):
        assert set(classes[folds != fold]) == set(classes)
    assert (deal_folds(texts[::-1], classes[::-1], 5) == folds[::-1]).all()
