"""`fit`, `evaluate` and `predict` as a classifier's user meets them."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from keras_bert_blocks import build_bert
from tests.helpers import TINY, assert_close, examples, tiny_model

TEXTS, LABELS = examples("classification")
INDICES = [["negative", "positive"].index(label) for label in LABELS]
Dataset = tf.data.Dataset


@pytest.fixture(scope="module")
def model():
    return tiny_model(dropout=0)


def losses(model, inputs=TEXTS):
    logits = np.array(model(model.tokenizer(inputs)))
    return np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), INDICES]


def hugging_face(tokens):
    return dict(
        zip(["input_ids", "attention_mask", "token_type_ids"], tokens.values(), strict=True)
    )


def unpadded(tokens):
    return [
        ids[mask > 0].tolist()
        for ids, mask in zip(tokens["token_ids"], tokens["padding_mask"], strict=True)
    ]


FORMS = {
    "names": lambda tokens: (TEXTS, LABELS),
    "indices": lambda tokens: (np.array(TEXTS), np.array(INDICES)),
    "floats in a column": lambda tokens: (tuple(TEXTS), np.array(INDICES, float)[:, None]),
    "one-hot": lambda tokens: (tf.constant(TEXTS), np.eye(2)[INDICES]),
    "pandas": lambda tokens: (
        pd.Series(TEXTS, index=range(20, 9, -1)),
        pd.Series(LABELS, dtype="category"),
    ),
    "tensors": lambda tokens: (tokens, tf.constant(INDICES)),
    "hugging face": lambda tokens: (hugging_face(tokens), LABELS),
    "unpadded ids": lambda tokens: (unpadded(tokens), LABELS),
    "dataset": lambda tokens: (Dataset.from_tensor_slices((TEXTS, LABELS)), None),
    "batched dataset": lambda tokens: (Dataset.from_tensor_slices((TEXTS, INDICES)).batch(4), None),
    "tensor dataset": lambda tokens: (Dataset.from_tensor_slices((tokens, INDICES)), None),
    "unsized dataset": lambda tokens: (
        Dataset.from_tensor_slices((TEXTS, LABELS)).filter(lambda x, y: True),
        None,
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_every_form_of_input_gives_the_same_results(model, form):
    tokens = model.tokenizer(TEXTS)
    x, y = FORMS[form](tokens)
    logits = np.array(model(tokens))
    assert_close(model.predict(x, verbose=0), logits)
    expected = [losses(model).mean(), (logits.argmax(axis=1) == INDICES).mean()]
    assert model.evaluate(x, y, verbose=0) == pytest.approx(expected, abs=1e-5)


def test_every_form_of_pairs(model):
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    columns = (TEXTS, TEXTS[::-1])
    for x in (
        pd.DataFrame(pairs),
        zip(*columns, strict=True),
        Dataset.from_tensor_slices(np.array(pairs)),
        Dataset.from_tensor_slices(columns),
        Dataset.from_tensor_slices((np.array(pairs), LABELS)).batch(2),
        Dataset.from_tensor_slices((columns, INDICES)),
    ):
        assert_close(model.predict(x, verbose=0), model(model.tokenizer(pairs)))
    assert model.classify(pairs[0]) == model.classify(pairs[:1])[0]


def test_empty_and_fully_padded_inputs(model):
    assert model.classify([]) == []
    assert model.predict([], verbose=0).shape == (0, 2)
    assert sum(model.classify("").scores.values()) == pytest.approx(1)
    padded = {"token_ids": np.zeros((2, 3), int), "padding_mask": np.zeros((2, 3), bool)}
    assert np.isfinite([model(padded), model.predict(padded, verbose=0)]).all()


def test_left_padding_and_gaps_are_honoured(model):
    x = {
        "token_ids": np.array([[0, 2, 7, 3], [2, 0, 3, 0]]),
        "padding_mask": np.array([[0, 1, 1, 1], [1, 0, 1, 0]]),
    }
    assert_close(model.predict(x, verbose=0), model(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": ["a", None], "y": [0, 1]}, "Received: None"),
        ({"x": [float("nan"), "a"], "y": [0, 1]}, "Received: nan"),
        ({"x": ["a", "b"], "y": [0]}, "2 inputs but `y` has 1"),
        ({"x": ["a"], "y": ["postive"]}, "Did you mean 'positive'"),
        ({"x": ["a"], "y": [2]}, r"`y\[0\]` is 2"),
        ({"x": ["a"], "y": [None]}, "is None"),
        ({"x": ["a"]}, "needs targets"),
        ({"x": [], "y": []}, "no examples"),
        ({"x": ["a"], "y": [0], "validation_data": (["a"], ["meh"])}, "'meh'"),
        ({"x": ["a"], "y": [0], "validation_split": 0.5}, "leaves one part empty"),
        ({"x": ["a"], "y": [0], "class_weight": {"neutral": 2}}, "class_weight"),
        ({"x": ["a"], "y": [0], "sample_weight": [np.nan]}, "not finite"),
        ({"x": {"token_ids": [[2, 999]]}, "y": [0]}, "Received: 999"),
        ({"x": {"token_ids": [[2] * 49]}, "y": [0]}, "49 positions"),
        ({"x": {"token_id": [[2]]}, "y": [0]}, "Did you mean 'token_ids'"),
        ({"x": {"token_ids": [[2]], "padding_mask": [[1, 1]]}, "y": [0]}, "same shape"),
        ({"x": Dataset.from_tensors(("a", 0)).repeat()}, "steps_per_epoch"),
    ],
)
def test_bad_input_is_refused_before_any_step(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(**arguments, verbose=0)
    assert int(model.optimizer.iterations) == 0


def test_text_needs_a_tokenizer_and_training_needs_a_head():
    with pytest.raises(ValueError, match="no tokenizer"):
        build_bert(TINY).predict(["a"])
    with pytest.raises(ValueError, match="no head to train"):
        tiny_model("encoder").fit(TEXTS, LABELS)


def test_numeric_label_names_are_names():
    model = tiny_model(labels=[1, 2, 3])
    assert model.report(["a", "b"], [3, "3"])["confusion_matrix"].sum(axis=1).tolist() == [0, 0, 2]


@pytest.mark.slow
def test_weights_and_validation_split():
    model = tiny_model(dropout=0)
    model.compile(learning_rate=0.0)
    weights = np.arange(11.0)
    history = model.fit(
        TEXTS,
        LABELS,
        3,
        class_weight={"positive": 3},
        sample_weight=weights,
        validation_split=0.25,
        verbose=0,
    ).history
    weighted = losses(model) * weights
    assert history["loss"] == pytest.approx([(weighted * np.where(INDICES, 3, 1))[:8].mean()])
    assert history["val_loss"] == pytest.approx([weighted[8:].mean()])


@pytest.mark.slow
def test_the_rate_warms_up_and_decays_over_the_real_steps_of_every_fit():
    model, rates = tiny_model(), []
    model.compile(learning_rate=0.018)
    record = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: rates.append(float(model.optimizer.learning_rate))
    )
    unsized = Dataset.from_tensor_slices((TEXTS[:10], LABELS[:10])).filter(lambda x, y: True)
    for data in ((TEXTS[:10], LABELS[:10]), (unsized,)):
        rates.clear()
        model.fit(*data, batch_size=2, epochs=4, callbacks=[record], verbose=0)
        assert rates == pytest.approx([0.009, 0.018, *np.arange(18, 0, -1) / 1000])
    assert float(model.optimizer.learning_rate) == pytest.approx(0.018)


def test_compile_keeps_the_defaults_that_it_omits(model):
    other = tiny_model(dropout=0)
    other.compile(optimizer="sgd", metrics=[keras.metrics.SparseTopKCategoricalAccuracy(2, "top2")])
    other.compile(learning_rate=0.5)
    figures = other.evaluate(TEXTS, LABELS, verbose=0, return_dict=True)
    assert (figures["loss"], figures["top2"]) == pytest.approx((losses(model).mean(), 1))
    assert isinstance(other.optimizer, keras.optimizers.SGD)
    assert float(other.optimizer.learning_rate) == 0.5


def test_a_loss_by_name_reads_logits_and_a_schedule_changes_only_the_rate(model):
    other = tiny_model(dropout=0)
    other.compile("sgd", "categorical_crossentropy")
    for rate in (keras.optimizers.schedules.CosineDecay(0.25, 9), 0.25):
        other.compile(learning_rate=rate)
        assert (type(other.optimizer), float(other.optimizer.learning_rate)) == (
            keras.optimizers.SGD,
            0.25,
        )
    assert other.evaluate(TEXTS, LABELS, verbose=0)[0] == pytest.approx(losses(model).mean())


@pytest.mark.slow
def test_ordinary_callbacks_and_the_progress_bar(tmp_path, capsys):
    model = tiny_model()
    callbacks = [
        keras.callbacks.EarlyStopping(
            "val_macro_f1", mode="max", min_delta=9, restore_best_weights=True
        ),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
    ]
    history = model.fit(TEXTS, LABELS, 4, 9, validation_data=(TEXTS, LABELS), callbacks=callbacks)
    assert history.history["learning_rate"] == pytest.approx([5e-4, 2.5e-4])
    assert_close(
        model.get_weights(), keras.saving.load_model(tmp_path / "1.keras").get_weights(), 0
    )
    assert pd.read_csv(tmp_path / "log.csv")["loss"].tolist() == pytest.approx(
        history.history["loss"]
    )
    assert "3/3" in capsys.readouterr().out


@pytest.mark.slow
def test_a_seed_makes_a_run_repeatable():
    def run(seed):
        model = tiny_model()
        keras.utils.set_random_seed(seed)
        model.fit(TEXTS, LABELS, 4, 2, verbose=0)
        return model.get_weights()

    first = run(1)
    assert_close(run(1), first, 0)
    assert not np.array_equal(run(2)[-1], first[-1])


@pytest.mark.slow
def test_freezing_needs_no_compile_and_survives_saving(tmp_path):
    def parts_that_train(model):
        parts = [model.encoder.embeddings, *model.encoder.transformer.blocks, model.head]
        before = [part.get_weights()[0] for part in parts]
        model.fit(TEXTS, LABELS, verbose=0)
        return [
            bool((part.get_weights()[0] != old).any())
            for part, old in zip(parts, before, strict=True)
        ]

    model = tiny_model()
    model.encoder.trainable = False
    assert parts_that_train(model) == [False, False, False, True]
    model.encoder.freeze(1)
    assert parts_that_train(model) == [False, False, True, True]
    model.save(tmp_path / "m.keras")
    assert parts_that_train(keras.saving.load_model(tmp_path / "m.keras")) == [
        False,
        False,
        True,
        True,
    ]
    with pytest.raises(ValueError, match="share weights"):
        tiny_model(sharing="all").encoder.freeze(1)
