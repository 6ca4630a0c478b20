"""Probabilities and familiarity: for unreadable text, unequal classes, and a second fit."""

import functools
import itertools
import string
import warnings

import keras
import numpy as np
import pytest

from keras_bert_blocks import build_bert
from tests.helpers import Crash, assert_close, examples, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:Texts appear again")
WORDS = {"praise": "good", "blame": "bad", "people": "ann", "places": "rome"}
PAIRS_OF_LETTERS = [" ".join(pair) for pair in itertools.product(string.ascii_lowercase, repeat=2)]


def topics(labels, endings):
    rows = [
        (f"{WORDS[label]} {WORDS[label]} {end} ?", label) for label in labels for end in endings
    ]
    return [text for text, _ in rows], [label for _, label in rows]


def untrained(labels=tuple(WORDS), task="classification"):
    model = tiny_model(task, labels=list(labels) or None, num_layers=1, pooling="mean", dropout=0)
    model.compile(learning_rate=0.003)
    return model


def fit(model, x, y, **arguments):
    return model.fit(x, y, epochs="auto", verbose=0, **arguments)


@functools.cache
def bot():
    model, held_out = untrained(), topics(WORDS, PAIRS_OF_LETTERS[100:600:20])
    fit(model, *topics(WORDS, PAIRS_OF_LETTERS[::40]), validation_data=held_out)
    return model


def familiarities(model, texts):
    return np.array([result.familiarity for result in model.classify(texts)])


@pytest.mark.slow
def test_text_with_nothing_readable_that_the_data_had_is_never_familiar():
    model = untrained(["yes", "no", "puzzled"])
    # The classes lie so close to empty and unknown text that the distance would let them pass.
    rows = {"yes": "a ? ขอ", "no": "b ขอ .", "puzzled": "! !"}
    x, y = list(rows.values()) * 4, list(rows) * 4
    strange = ["", " ", "???", ".", "ขอคืนเงิน", "😀", "中文"]
    model.tokenizer.allow_unreadable = True
    fit(model, x, y, validation_data=(strange * 15, ["yes"] * 105))
    assert familiarities(model, strange).tolist() == [0] * len(strange)
    # New words in the data's script count, and so does punctuation that was an example by itself.
    assert (familiarities(model, ["film", "!", "? a"]) > 0).all()


@pytest.mark.slow
def test_more_examples_of_some_classes_keep_the_others_familiar():
    model = build_bert(bot(), task="auto")
    model.compile(learning_rate=1e-4)  # With no pretraining, a faster one would forget the rest.
    fit(model, *topics(["people", "places"], PAIRS_OF_LETTERS[3:6]))
    texts, labels = topics(["praise", "blame"], PAIRS_OF_LETTERS[7::50])
    assert [result.label for result in model.classify(texts)] == labels
    assert np.median(familiarities(model, texts)) > 0.05


@pytest.mark.slow
def test_a_second_fit_holds_out_only_examples_that_were_never_trained_on(tmp_path):
    texts = [f"{pair} {letter}" for letter in "abcdefg" for pair in PAIRS_OF_LETTERS][:4100]
    numbers = np.arange(4100) / 4096  # Each example is known by its target.

    def held_out_by(model, count):
        found = set()
        model.text_task.score = lambda results, truth: found.update(np.ravel(truth) * 4096) or {}
        with warnings.catch_warnings(action="ignore"):
            fit(model, texts[:count], numbers[:count], batch_size=2048)
        return found

    first = held_out_by(model := untrained((), "regression"), 4000)
    model.save(tmp_path / "first.keras")
    second = held_out_by(build_bert(tmp_path / "first.keras", task="auto"), 4100)
    assert len(first) == 200 <= len(second)
    assert second <= first | set(range(4000, 4100))


@pytest.mark.slow
def test_fitting_again_on_the_same_examples_makes_it_no_surer_and_no_stricter():
    model, (texts, _) = build_bert(bot(), task="auto"), topics(WORDS, PAIRS_OF_LETTERS[11::30])
    model.compile(learning_rate=1e-4)
    before = model.classify(texts)
    with warnings.catch_warnings(action="error", category=UserWarning):
        fit(model, *topics(WORDS, PAIRS_OF_LETTERS[::40]))
    after = model.classify(texts)
    doubts = [1 - np.mean([result.score for result in each]) for each in (before, after)]
    assert doubts[1] > doubts[0] / 2
    turned_away = [np.mean([x.familiarity < 0.05 for x in each]) for each in (before, after)]
    assert turned_away[1] <= turned_away[0] + 0.05


@pytest.mark.parametrize(
    ("class_weight", "expected"),
    [(None, 0.05), pytest.param("balanced", 0.5, marks=pytest.mark.slow)],
)
def test_probabilities_follow_the_frequencies_unless_balanced(class_weight, expected):
    texts = [f"{pair} {letter}" for letter in "ab" for pair in PAIRS_OF_LETTERS]
    np.random.default_rng(0).shuffle(texts)  # So the text says nothing of the label.
    model = untrained(["common", "rare"])
    with warnings.catch_warnings(action="ignore"):
        fit(
            model,
            texts[:1000],
            ["common"] * 950 + ["rare"] * 50,
            class_weight=class_weight,
            batch_size=200,
        )
    mean = np.mean([result.scores["rare"] for result in model.classify(texts[1000:])])
    assert mean == pytest.approx(expected, rel=0.35)


@pytest.mark.slow
def test_more_examples_of_one_class_do_not_tip_the_model_towards_it():
    rng, model = np.random.default_rng(0), untrained(["praise", "blame"])
    endings = rng.permutation([f"{pair} {letter}" for letter in "ab" for pair in PAIRS_OF_LETTERS])

    def noisy(label, some_endings):  # One text in five has the other class's word.
        words = [WORDS[label]] * 4 + [WORDS["blame" if label == "praise" else "praise"]]
        return [(f"{words[n % 5]} {end}", label) for n, end in enumerate(some_endings)]

    def fit_on(rows):
        with warnings.catch_warnings(action="ignore"):
            fit(model, *map(list, zip(*rows, strict=True)), batch_size=64)

    first = noisy("praise", endings[:500]) + noisy("blame", endings[500:600])
    fit_on(first)
    fit_on(first + noisy("blame", endings[600:710]))
    fresh = noisy("praise", endings[710:1060]) + noisy("blame", endings[1060:1207])
    results = model.classify([text for text, _ in fresh])
    assert np.mean([result.scores["blame"] for result in results]) == pytest.approx(0.3, abs=0.08)


@pytest.mark.slow
def test_sample_weights_count_in_the_probabilities():
    texts, model = PAIRS_OF_LETTERS.copy(), untrained(["common", "rare"])
    np.random.default_rng(0).shuffle(texts)
    weights = [1] * 400 + [4] * 100
    with warnings.catch_warnings(action="ignore"):
        fit(model, texts[:500], ["common"] * 400 + ["rare"] * 100, sample_weight=weights)
    mean = np.mean([result.scores["rare"] for result in model.classify(texts[500:])])
    assert mean == pytest.approx(0.5, abs=0.1)


@pytest.mark.filterwarnings("ignore:transformers has no head")
@pytest.mark.slow
def test_a_model_that_cannot_tell_what_it_has_seen_says_so_and_grows_no_stricter(tmp_path):
    bot().save_pretrained(tmp_path)
    model = build_bert(tmp_path, task="auto")
    with pytest.warns(UserWarning, match="trained before"):
        fit(model, *topics(WORDS, PAIRS_OF_LETTERS[::4]), validation_split=0.2, batch_size=512)
    before, after = (each.fit_record.familiarity.distances for each in (bot(), model))
    assert (after >= before).all()


@pytest.mark.slow
def test_balanced_weights_for_a_number_of_epochs():
    x, y = examples("classification", 8)[0], ["negative"] * 6 + ["positive"] * 2
    model = tiny_model(num_layers=1, dropout=0)
    expected = model.evaluate(x, y, sample_weight=[8 / 12] * 6 + [8 / 4] * 2, verbose=0)[0]
    history = model.fit(x, y, class_weight="balanced", verbose=0).history
    assert history["loss"] == pytest.approx([expected], rel=1e-5)
    with pytest.raises(ValueError, match="gives each text one class"):
        tiny_model("regression").fit(x, range(8), class_weight="balanced")


@pytest.mark.slow
def test_a_change_to_any_one_weight_drops_familiarity():
    model, values = build_bert(bot(), task="auto"), bot().get_weights()
    record = model.fit_record
    for number, weight in enumerate(model.weights):
        model.set_weights(values)
        model.fit_record = record.copy()
        assert model.classify("good good").familiarity is not None
        weight.assign(values[number] + 0.01)
        with pytest.warns(UserWarning, match="`familiarity` is now None"):
            assert model.classify("good good").familiarity is None


def test_replacing_the_kernels_drops_familiarity():
    model = build_bert(bot(), task="auto")
    for weight in model.encoder.weights:
        if weight.name == "kernel":
            weight.assign(np.zeros(weight.shape))
    with pytest.warns(UserWarning, match="`familiarity` is now None"):
        assert model.classify("good good").familiarity is None


@pytest.mark.filterwarnings("ignore:transformers has no head")
def test_a_folder_whose_weights_were_replaced_loses_familiarity_and_holds_no_texts(tmp_path):
    bot().save_pretrained(tmp_path / "ours")
    assert not build_bert(tmp_path / "ours", task="auto").fit_record.trained
    untrained().save_pretrained(tmp_path / "theirs")
    (tmp_path / "theirs/model.safetensors").replace(tmp_path / "ours/model.safetensors")
    with pytest.warns(UserWarning, match="`familiarity` is now None"):
        assert build_bert(tmp_path / "ours", task="auto").classify("good").familiarity is None


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
@pytest.mark.slow
def test_checkpoints_taken_in_an_automatic_fit_are_calibrated_and_leave_it_alone(tmp_path):
    data = topics(WORDS, PAIRS_OF_LETTERS[::40])
    held_out, texts = topics(WORDS, PAIRS_OF_LETTERS[100:600:20]), ["good good a", "ann", ""]
    savers = [
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras", save_best_only=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "last.weights.h5", save_weights_only=True),
        keras.callbacks.BackupAndRestore(tmp_path / "backup"),
    ]
    fit(model := untrained(), *data, validation_data=held_out, callbacks=savers)
    assert_close(model.get_weights(), bot().get_weights(), 0)
    restored = untrained()
    restored.load_weights(tmp_path / "last.weights.h5")
    assert restored.classify(texts) == model.classify(texts)
    saved = keras.saving.load_model(tmp_path / "last.keras")
    assert familiarities(saved, held_out[0]).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_a_fit_that_fails_before_its_first_step_spends_no_examples():
    model, data = untrained(), topics(WORDS, PAIRS_OF_LETTERS[:2])
    with pytest.raises(ValueError, match="validation data"):
        model.fit(*data, validation_data=(["good"], ["no such label"]))
    assert not model.fit_record.trained
    with pytest.raises(KeyboardInterrupt):
        model.fit(*data, batch_size=4, callbacks=[Crash(1)], verbose=0)
    assert len(model.fit_record.trained) == 8


@pytest.mark.slow
def test_the_commonest_class_of_balanced_data_is_its_true_share():
    texts = ["a", "b", "c", "d", "e", "f"]
    model = tiny_model(num_layers=1, pooling="mean")
    model.head.output_dense.set_weights([np.zeros((16, 2)), np.array([0.0, 1.0])])
    model.head.trainable = False  # It always gives the second class.
    with pytest.warns(UserWarning, match="commonest class.* 50% of the time, against 50%"):
        fit(model, texts, ["negative", "positive"] * 3, sample_weight=np.ones(6))


@pytest.mark.parametrize("added", [[], ["filmplot"]])
@pytest.mark.slow
def test_few_examples_leave_a_pretrained_token_table_alone_but_for_added_tokens(added):
    base = tiny_model("encoder", num_layers=1)
    base.fit_record.from_scratch = False  # It stands for a pretrained checkpoint.
    model = build_bert(base, task="regression", add_tokens=added)
    table = model.encoder.embeddings.token_embedding.embeddings
    before = table.numpy()
    with warnings.catch_warnings(action="ignore"):
        fit(model, ["a good filmplot", "a bad film"] * 4, [1, 0] * 4)
    moved = np.flatnonzero((table.numpy() != before).any(axis=1))
    assert moved.tolist() == [model.tokenizer.backend.token_to_id(token) for token in added]
    model.fit(["a good film"], [1], verbose=0)  # A number of epochs trains everything.
    assert (table.numpy() != before).any(axis=1).sum() > 3
