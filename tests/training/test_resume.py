import contextlib
import random
import shutil
import uuid
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_bert_blocks import DistributedModel, create_optimizer
from tests.helpers import FIXTURES, Crash, assert_close, examples, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*These differ from that run. seed")

X, Y = examples("classification", 14)


def fit(form=lambda: {"x": X, "y": Y}, seed=0, accumulation=None, change=None, **arguments):
    model = tiny_model(num_layers=1, seed=seed)
    model.compile(create_optimizer(0.01, gradient_accumulation_steps=accumulation))
    if change:
        change(model)
    history = model.fit(**{"batch_size": 3, "epochs": 3, "verbose": 0, **form(), **arguments})
    return model, history.history


def shuffled_stream():
    return {
        "x": tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(20, seed=1),
        "steps_per_epoch": 4,
    }


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"accumulation": 2, "form": shuffled_stream}, marks=pytest.mark.slow)],
)
def test_an_interrupted_run_resumes_exactly_with_dropout_on(tmp_path, settings):
    whole, history = fit(**settings)
    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, **settings}
    with pytest.raises(KeyboardInterrupt):
        fit(callbacks=[Crash(8)], **saving)
    counter = Crash(-1)
    resumed, resumed_history = fit(callbacks=[counter], **saving)
    assert_close(resumed.get_weights(), whole.get_weights(), 0)
    assert -counter.left - 1 == (6 if settings else 8)  # Only the steps that were not saved.
    assert resumed_history["loss"][::2] == history["loss"][::2]
    assert len(list(tmp_path.iterdir())) == 2


def test_the_message_counts_what_was_done(tmp_path, capsys):
    model = DistributedModel(x := keras.Input((1,)), keras.layers.Dense(1)(x))
    model.compile("sgd", "mse")
    for epochs in (1, 2, 3):
        model.fit(np.ones((1, 1)), np.ones(1), epochs=epochs, checkpoint_dir=tmp_path, verbose=2)
    printed = capsys.readouterr().out
    assert "after 1 step (1 whole epoch)." in printed
    assert "after 2 steps (2 whole epochs)." in printed


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, *fit(checkpoint_dir=folder)


@pytest.fixture
def folder(tmp_path, finished):
    return shutil.copytree(finished[0], tmp_path / "copy")


def test_a_finished_run_is_only_loaded(folder, finished):
    (folder / ".partial-crashed" / "new").mkdir(parents=True)
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", "The model is (undertrained|no better)")
        model, history = fit(checkpoint_dir=folder, callbacks=[Crash(1)])
    assert_close(model.get_weights(), finished[1].get_weights(), 0)
    assert history == finished[2]
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: data[:-100] + b"x" * 100]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(folder, finished, damage):
    newest = max(folder.iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="damaged checkpoint"):
        model, _ = fit(seed=5, checkpoint_dir=folder)
    assert_close(model.get_weights(), finished[1].get_weights(), 0)


def test_another_model_or_run_is_refused(folder):
    others = {
        "weight shapes": (tiny_model(), X, 3),
        "labels": (tiny_model(num_layers=1, labels=["positive", "negative"]), X, 3),
        "examples": (tiny_model(num_layers=1), X[::-1], 3),
        "batch_size": (tiny_model(num_layers=1), X, 4),
    }
    for difference, (model, x, batch_size) in others.items():
        with pytest.raises(ValueError, match=f"another model or run.*{difference}"):
            model.fit(x, Y, batch_size, 3, checkpoint_dir=folder)


def test_a_non_finite_loss_is_reported_and_not_saved(folder):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    poison = keras.callbacks.LambdaCallback()
    poison.on_epoch_begin = lambda epoch, logs: poison.model.weights[-1].assign([np.nan, 0])
    with pytest.raises(ValueError, match="loss became nan by step 1 of epoch 4"):
        fit(epochs=5, checkpoint_dir=folder, checkpoint_every=1, callbacks=[poison])
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_a_changed_rate_is_used(folder, finished):
    model = tiny_model(num_layers=1)
    model.compile(learning_rate=0.0)
    with pytest.warns(UserWarning, match="resumes .* with the new learning rate"):
        assert len(model.fit(X, Y, 3, 4, checkpoint_dir=folder, verbose=0).epoch) == 4
    assert_close(model.get_weights(), finished[1].get_weights(), 0)


@pytest.mark.slow
def test_callbacks_keep_their_best_and_an_early_stop_stays_stopped(tmp_path):
    def run(*others):
        stop = keras.callbacks.EarlyStopping("loss", min_delta=9, patience=2, mode="min")
        return fit(epochs=9, checkpoint_dir=tmp_path, callbacks=[stop, *others])[1]["loss"]

    with pytest.raises(KeyboardInterrupt):
        run(Crash(12))
    assert len(run()) == len(run(Crash(1))) == 3


def test_backup_and_restore(tmp_path):
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    with pytest.raises(KeyboardInterrupt):
        fit(callbacks=[backup, Crash(7)])
    model, history = fit(callbacks=[backup])
    assert (len(history["loss"]), int(model.optimizer.iterations)) == (2, 15)


def test_a_backup_that_keras_would_not_find_again_is_refused():
    with pytest.raises(ValueError, match="does not expand the '~'"):
        fit(callbacks=[keras.callbacks.BackupAndRestore("~/backup")])


def test_a_checkpoint_of_format_1_still_resumes(tmp_path, finished):
    folder = shutil.copytree(FIXTURES / "format_1" / "training", tmp_path / "copy")
    model, history = fit(seed=5, checkpoint_dir=folder)
    assert len(history["loss"]) == 3
    assert_close(model.predict(X, verbose=0), finished[1].predict(X, verbose=0), 1e-3)


CHANGES = {
    r"learning rate \(0.01 then, 0.02 now\)": lambda m: m.compile(create_optimizer(0.02)),
    r"weight_decay \(0.01 then, 0.5 now\)": lambda m: m.compile(
        create_optimizer(0.01, weight_decay=0.5)
    ),
    "loss": lambda m: m.compile(
        create_optimizer(0.01), keras.losses.SparseCategoricalCrossentropy(True, reduction="sum")
    ),
    r"loss_weights \(None then, 2 now\)": lambda m: m.compile(create_optimizer(0.01), None, 2.0),
    r"starting weights \(1 of \d+, such as \S*bias\)": lambda m: m.weights[-1].assign([1, 0]),
    "seed": lambda m: keras.utils.set_random_seed(9),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_finished_run_names_what_has_changed(folder, finished, name):
    def change(model):
        state = random.getstate()  # Compiling again may draw from it.
        CHANGES[name](model)
        if name != "seed":
            random.setstate(state)

    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    stop = keras.callbacks.EarlyStopping("loss", mode="min")
    with pytest.warns(UserWarning, match=rf"that run: {name}\. It is finished, so nothing was"):
        model, _ = fit(change=change, checkpoint_dir=folder, callbacks=[stop])
    assert_close(model.get_weights(), finished[1].get_weights(), 0)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
def test_another_seed_and_head_resume_from_a_url_to_the_same_weights(finished, tmp_path):
    url = f"ram://{uuid.uuid4().hex}/run"
    with contextlib.chdir(tmp_path):
        with pytest.raises(KeyboardInterrupt):
            fit(checkpoint_dir=url, callbacks=[Crash(7)])
        with pytest.warns(UserWarning, match="seed, starting weights .* resumes from its weights"):
            model, _ = fit(seed=5, checkpoint_dir=url)
        with warnings.catch_warnings(action="error", category=UserWarning):
            warnings.filterwarnings("ignore", "The model is (undertrained|no better)")
            fit(checkpoint_dir=url)  # The run is still that of the first seed.
            assert_close(model.get_weights(), finished[1].get_weights(), 0)
            model.fit(X, Y, 3, 4, verbose=0, checkpoint_dir=url)  # Nor is going on a change.
        with pytest.raises(ValueError, match="no file system for nowhere://"):
            fit(checkpoint_dir="nowhere://bucket/run", callbacks=[Crash(1)])
    assert tf.io.gfile.listdir(url) == [f"step-{step:010}.safetensors" for step in (15, 20)]
    assert not list(tmp_path.iterdir())


def test_a_new_rate_and_total_steps_make_the_resumed_schedule(folder):
    rates = []
    watch = keras.callbacks.LambdaCallback()
    watch.on_epoch_begin = lambda *_: rates.append(float(watch.model.optimizer.learning_rate))
    optimizer = create_optimizer(0.04, total_steps=60, warmup=0)
    with pytest.warns(UserWarning, match="with the new learning rate, total_steps, warmup"):
        fit(
            change=lambda m: m.compile(optimizer),
            epochs=4,
            checkpoint_dir=folder,
            callbacks=[watch],
        )
    assert rates == pytest.approx([0.04 * (60 - 15) / 60])


@pytest.mark.parametrize("is_url", [False, True])
@pytest.mark.slow
def test_a_second_live_run_is_refused(tmp_path, finished, is_url):
    folder = f"ram://{uuid.uuid4().hex}" if is_url else tmp_path

    def second_run(logs):
        with pytest.raises(OSError, match="in use by another run"):
            fit(checkpoint_dir=folder)

    intruder = keras.callbacks.LambdaCallback(on_train_begin=second_run)
    model, _ = fit(checkpoint_dir=folder, callbacks=[intruder])
    assert_close(model.get_weights(), finished[1].get_weights(), 0)


def test_a_run_that_no_lock_can_see_is_not_overwritten(tmp_path):
    theirs = tmp_path / f"step-{5:010}.safetensors"
    elsewhere = keras.callbacks.LambdaCallback(on_train_begin=lambda _: theirs.write_text("theirs"))
    with pytest.raises(OSError, match="in use by another run"):
        fit(checkpoint_dir=tmp_path, callbacks=[elsewhere])
    assert theirs.read_text() == "theirs"
