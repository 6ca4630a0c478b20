"""A trained model takes new labels, and learns from unlabelled messages."""

import keras
import numpy as np
import pytest

from keras_bert_blocks import build_bert, read_examples, shrink
from tests.helpers import LABELS, ROOT, assert_close, examples, tiny_model

WEATHER = [
    *("Will it rain today?", "How cold is it outside?", "Is it sunny in Rome?"),
    *("What is the weather forecast?", "Will it snow tomorrow?", "How hot will the weather be?"),
]


@pytest.mark.filterwarnings("ignore:The labels .* are new")
def test_new_labels_leave_every_old_logit_and_answer_as_it_was():
    old = tiny_model("intent_slots", num_layers=1)
    slots = ["O", "B-DAY", *LABELS["token_classification"][1:]]
    new = build_bert(old, task="auto", labels={"intents": ["tell", "buy", "ASK"], "slots": slots})
    tokens = old.tokenizer([" ".join(words) for words in examples("intent_slots")[0]])
    before, after = old(tokens), {name: x.numpy() for name, x in new(tokens).items()}
    assert_close(after["intent_logits"][:, [2, 0]], before["intent_logits"])
    assert_close(np.delete(after["slot_logits"], 1, axis=-1), before["slot_logits"])
    assert all(1 not in logits.argmax(axis=-1) for logits in after.values())


def test_an_unknown_label_shows_the_way():
    with pytest.raises(ValueError, match="longer list to `build_bert`"):
        tiny_model(num_layers=1).fit(["good"], ["neutral"])


@pytest.mark.parametrize(
    ("task", "epochs"), [("classification", 2), ("regression", "auto"), ("masked_lm", "auto")]
)
def test_unlabelled_texts_are_never_silently_ignored(task, epochs):
    with pytest.raises(ValueError, match="`unlabelled` is for a classifier"):
        tiny_model(task, num_layers=1).fit(*examples(task), epochs=epochs, unlabelled=["good"])


@pytest.fixture(scope="module")
def first_version(tmp_path_factory):
    """Its checkpoints let a test repeat the fit, with more arguments, at no cost."""
    data, folder = read_examples(ROOT / "examples/requests.csv"), tmp_path_factory.mktemp("first")

    def fit(**arguments):
        keras.utils.set_random_seed(0)
        model = build_bert("bert-tiny", task="classification", labels=data.labels, pooling="mean")
        model.fit(data, epochs="auto", verbose=0, checkpoint_dir=folder, **arguments)
        return model

    return data, fit(), fit


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The labels .* are new")
def test_a_new_label_is_learnt_from_its_examples_alone_and_the_old_are_kept(
    first_version, tmp_path
):
    data, old, _ = first_version
    build_bert(old, task="auto", labels=["weather", *old.labels]).save(tmp_path / "new.keras")
    new = keras.saving.load_model(tmp_path / "new.keras")
    with pytest.warns(UserWarning, match="only the output layer"):
        new.fit(WEATHER, ["weather"] * len(WEATHER), epochs="auto", verbose=0)
    found = new.classify(["Is it going to rain in Paris?", "How warm is the weather today?"])
    assert [(result.label, result.accepted) for result in found] == [("weather", True)] * 2
    # The new label may take a text or two, but no other answer changes.
    before, after = ([x.label for x in model.classify(data.inputs)] for model in (old, new))
    assert all(label in (earlier, "weather") for earlier, label in zip(before, after, strict=True))
    assert new.report(data)["accuracy"] > 0.9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Shrinking cost")
def test_a_small_model_keeps_a_label_that_only_its_unlabelled_texts_have(first_version):
    data, teacher, _ = first_version
    rows = list(zip(data.inputs, data.targets, strict=True))
    refunds = [text for text, label in rows if label == "refund"]
    x, y = map(list, zip(*(row for row in rows if row[1] != "refund"), strict=True))
    small = shrink(teacher, x, y, unlabelled=refunds, megabytes=0.8, steps=10, verbose=0)
    assert np.mean([x.accepted and x.label == "refund" for x in small.classify(refunds)]) > 0.7


@pytest.mark.slow
def test_messages_in_scope_are_learnt_from_and_others_change_nothing(first_version):
    data, old, fit = first_version
    strangers = [
        f"{text} {number}"
        for text in ("Где моя посылка", "我的包裹在哪里")
        for number in "абвгдежзиклмноп"
    ]
    assert_close(fit(unlabelled=[*strangers, "", None]).get_weights(), old.get_weights(), 1e-6)

    log = [f"{start} {text}" for text in data.inputs for start in ("Hello.", "Please,", "So")]
    new = fit(unlabelled=log + strangers)
    assert not np.allclose(new.encoder.get_weights()[-3], old.encoder.get_weights()[-3])
    assert new.report(log, np.repeat(data.targets, 3))["accuracy"] > 0.9
    assert not any(result.accepted for result in new.classify(strangers))
    assert len(new.history.history["loss"]) == len(old.history.history["loss"]) + 1

    common = [
        text for text, label in zip(data.inputs, data.targets, strict=True) if label == "refund"
    ]
    skewed = fit(unlabelled=[f"{text} Order {n}." for text in common for n in range(60)])
    assert skewed.report(log, np.repeat(data.targets, 3))["accuracy"] > 0.9
