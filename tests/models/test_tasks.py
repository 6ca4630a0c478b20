"""Each task learns from natural targets and decodes into the user's own terms."""

import functools
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_bert_blocks import build_bert
from tests.helpers import TRAINABLE_TASKS, assert_close, examples, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:A text of")


@functools.cache
def trained(task):
    model = tiny_model(task, dropout=0, initializer_range=0.05, hidden_dim=32)
    model.compile(learning_rate=0.005)
    x, y = examples(task, 128)
    if task == "question_answering":
        x, y = x + [("who ?", "very " * n + "dull") for n in range(16)], y + [None] * 16
    model.fit(
        x, y, batch_size=16, epochs=40 if task in ("masked_lm", "multi_label") else 12, verbose=0
    )
    return model


@pytest.mark.parametrize(
    ("task", "figure", "least"),
    [
        ("classification", "macro_f1", 1),
        ("multi_label", "micro_f1", 1),
        ("regression", "pearson", 0.95),
        ("token_classification", "f1", 1),
        ("question_answering", "exact_match", 1),
        ("embedding", "spearman", 0.8),
        ("masked_lm", "accuracy", 0.6),
    ],
)
@pytest.mark.slow
def test_it_learns(task, figure, least):
    data = examples(task, 40, seed=1)
    assert trained(task).evaluate(*data, verbose=0, return_dict=True)[figure] >= least
    if task != "masked_lm":
        assert trained(task).report(*data)[figure] >= least


# Pretraining draws its pairs from within each batch of a stream.
@pytest.mark.parametrize("task", [task for task in TRAINABLE_TASKS if task != "pretraining"])
@pytest.mark.slow
def test_a_dataset_gives_the_same_figures_as_lists(task):
    x, y = examples(task)
    if task in ("multi_label", "token_classification"):
        columns = tf.ragged.constant(x) if task != "multi_label" else x, tf.ragged.constant(y)
    elif task == "intent_slots":
        intents, tags = zip(*y, strict=True)
        columns = tf.ragged.constant(x), (list(intents), tf.ragged.constant(tags))
    elif task == "question_answering":
        columns = np.array(x), {name: [answer[name] for answer in y] for name in ("text", "start")}
    else:
        columns = np.array(x) if y is None else (np.array(x), y)
    dataset = tf.data.Dataset.from_tensor_slices(columns)
    expected = trained(task).evaluate(x, y, verbose=0, return_dict=True)
    assert trained(task).evaluate(dataset, verbose=0, return_dict=True) == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.slow
def test_multi_label():
    model = trained("multi_label")
    result = model.classify("the plot was bad")
    assert set(result.labels) == {"blame", "plot"}
    logits = model.predict(["the plot was bad"], verbose=0)[0]
    assert_close(np.array(list(result.scores.values())), 1 / (1 + np.exp(-logits)))
    by_name, by_row = (model.evaluate(["a"], y, verbose=0) for y in ([["plot"]], [[0, 0, 1]]))
    assert by_name == by_row
    with pytest.raises(ValueError, match="0 or 1 for each of the 3"):
        model.evaluate(["a"], [[1, 1]])


@pytest.mark.slow
def test_classification_pools_over_windows():
    model = build_bert(
        trained("classification"), task="auto", max_length=6, long_text="windows", window_overlap=0
    )
    parts = ["the film was good", "the plot was bad", "very good"]
    expected = model.predict(parts, verbose=0).mean(axis=0)
    assert_close(model.predict(["good", " ".join(parts)], verbose=0)[1], expected)
    label = model.labels[expected.argmax()]
    assert (
        model.evaluate([" ".join(parts)], [label], verbose=0)[1] == 1
    )  # The text, not its windows.


@pytest.mark.slow
def test_tagging_reads_to_the_end_of_a_long_text_with_offsets_in_the_users_string():
    model = build_bert(trained("token_classification"), task="auto", max_length=8)
    text = "😀中文 " + "very " * 300 + "\n Ánn lives in ROME"
    found = [(e.text, e.label, text[e.start : e.end]) for e in model.tag(text) if e.start > 4]
    assert found == [("Ánn", "PER", "Ánn"), ("ROME", "LOC", "ROME")]
    assert model.predict([text], verbose=0).shape == (1, 3 + 300 + 4 + 2, 5)
    assert model.tag_words(["bob", "\u200b", "lives", "in", "rome"]) == [
        "B-PER",
        "O",
        "O",
        "O",
        "B-LOC",
    ]
    assert (model.tag(["", " "]), model.tag_words([[]]), model.tag([])) == ([[], []], [[]], [])


def test_spans_words_and_tokens_are_the_same_targets():
    model = tiny_model("token_classification")
    text, tags = "ann zed lives in rome", ["B-PER", "I-PER", "O", "O", "B-LOC"]
    tokens, per_token = model.tokenizer([text]), [[-100, 1, 2, -100, -100, 0, 0, 3, -100]]
    logits = np.array(model(tokens))[0, [1, 2, 5, 6, 7]]
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(5), [1, 2, 0, 0, 3]])
    spans = [(17, 21, "LOC"), {"start": 0, "end": 7, "label": "PER"}]
    for x, y in (([text.split()], [tags]), ([text], [spans]), (tokens, per_token)):
        assert model.evaluate(x, y, verbose=0)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_training_on_word_lists_teaches_the_parts_that_tag_reads():
    model = tiny_model("token_classification", num_layers=1, dropout=0)
    model.compile(learning_rate=0.0)
    loss = model.fit([["ann-bob", "lives"]], [["B-PER", "O"]], verbose=0).history["loss"]
    assert loss == pytest.approx(
        model.evaluate(["ann-bob lives"], [[(0, 7, "PER")]], verbose=0)[:1]
    )


@pytest.mark.slow
def test_answers_come_from_any_window_and_may_be_empty():
    model = build_bert(trained("question_answering"), task="auto", max_length=14)
    context = "very " * 300 + "😀 very very very Bob lives in Rome"
    answer = model.answer("who ?", context)
    assert (answer.text, context[answer.start : answer.end]) == ("Bob", "Bob")
    assert [a.text for a in model.answer(["who ?", "where is it ?"], "ann lives in paris")] == [
        "ann",
        "paris",
    ]
    assert [a.text for a in model.answer("who ?", ["very dull", ""])] == ["", ""]
    assert model.answer(("who ?", "very dull"), allow_no_answer=False).text != ""


def test_every_window_trains_on_its_own_answer_positions():
    model = tiny_model("question_answering", max_length=8, window_overlap=2)
    windows = model.tokenizer([("who", c) for c in ("b c d e", "d e f g", "f g h")])
    outputs = model(windows)
    logits = np.stack([outputs["start_logits"], outputs["end_logits"]], axis=1)
    positions = np.array([(0, 0), (4, 5), (0, 0)])  # Only the second holds all of "e f".
    expected = np.mean(keras.losses.sparse_categorical_crossentropy(positions, logits, True))
    for target in ("e f", ("e f", 6), {"text": ["e f"], "answer_start": [6]}):
        loss = model.evaluate([("who", "b c d e f g h")], [target], verbose=0)
        assert loss == pytest.approx(expected, abs=1e-5)
    assert model.evaluate(windows, positions, verbose=0) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_the_embedders_two_losses():
    model = tiny_model("embedding", normalize=False, dropout=0)
    pairs = [("good", "great film"), ("bad plot", "dull"), ("ann", "bob lives")]
    first, second = (model.embed(side) for side in zip(*pairs, strict=True))
    cosines = first @ second.T / np.outer(*(np.linalg.norm(v, axis=1) for v in (first, second)))
    contrastive = np.mean(np.log(np.exp(20 * cosines).sum(1)) - 20 * cosines.diagonal())
    assert model.evaluate(pairs, verbose=0) == pytest.approx(contrastive, abs=1e-4)
    squared = np.mean((cosines.diagonal() - [1, 0.5, 0]) ** 2)
    assert model.evaluate(pairs, [5, 2.5, 0], verbose=0) == pytest.approx(squared, abs=1e-5)
    assert (model.embed("good").shape, model.embed([]).shape) == ((16,), (0, 16))
    model.fit(pairs, epochs=40, verbose=0)
    assert model.evaluate(pairs, verbose=0) < contrastive / 2


@pytest.mark.slow
def test_fill_mask():
    model = trained("masked_lm")
    first, second = model.fill_mask("[MASK] film <mask> good", top_k=3)
    assert (first[0].token, second[0].token, len(first)) == ("the", "was", 3)
    logits = model.predict(["[MASK] film [MASK] good"], verbose=0)[0, 3]
    assert second[0].score == pytest.approx(np.exp(logits).max() / np.exp(logits).sum(), abs=1e-5)


@pytest.mark.parametrize(
    ("task", "use", "message"),
    [
        ("masked_lm", lambda m: m.fill_mask("no mask"), "has no"),
        ("masked_lm", lambda m: m.fill_mask("a " * 60 + "[MASK]"), "past max_length"),
        ("regression", lambda m: m.fit(["a"], [float("nan")]), "not finite"),
        ("regression", lambda m: m.fit(["a"], [1], class_weight={0: 1}), "does not apply"),
        ("token_classification", lambda m: m.fit([["a", "b"]], [["O"]]), "1 tags for 2 words"),
        ("token_classification", lambda m: m.fit([["a"]], [["B-ORG"]]), "'B-ORG'"),
        ("token_classification", lambda m: m.fit(["a b"], [["O", "O"]]), "lists of words"),
        ("token_classification", lambda m: m.fit(["a b"], [[(0, 9, "PER")]]), "outside"),
        ("question_answering", lambda m: m.fit([("q", "a b")], [("b", 0)]), "not at character 0"),
        ("question_answering", lambda m: m.answer(["a", "b"], ["c"]), "2 questions and 1"),
        ("question_answering", lambda m: m.predict(["a"]), "pairs"),
        ("embedding", lambda m: m.fit(["a"], [1.0]), "pairs"),
    ],
)
def test_bad_input(task, use, message):
    with pytest.raises(ValueError, match=message):
        use(tiny_model(task))


@pytest.mark.parametrize("task", ["classification", "multi_label"])
def test_results_with_5000_labels_cost_a_few_bytes_a_score(task):
    model, texts = tiny_model(task, labels=5000), ["good film"] * 100
    logits = model.predict(texts, verbose=0)[0]
    tracemalloc.start()
    try:
        results = model.classify(texts)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 25 * 5000 * len(texts)  # A dict of floats takes about twice this.
    activation = keras.ops.softmax if task == "classification" else keras.ops.sigmoid
    assert list(results[0].scores) == model.labels
    assert_close(np.array(list(results[0].scores.values())), activation(logits))
