"""What a Keras user expects of any model: copies, summaries and the usual kinds of input."""

import gc
import re

import keras
import numpy as np
import pytest

from keras_bert_blocks import Distiller, DistributedModel, TokenizerLayer, layers
from tests.helpers import (
    ALL_TASKS,
    XLNET,
    assert_close,
    examples,
    tiny_model,
    tiny_tokenizer,
    to_numpy,
)

IDS = np.array([[2, 7, 4, 3], [2, 9, 8, 3]], "int32")
TEXTS = ["the film was very good", "dull"]
on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs strings")


def tied_model(kind):
    ids = keras.Input((None,), dtype="int32")
    if kind in ("encoder", "inside an encoder"):
        encoder = tiny_model("encoder", num_layers=1).encoder
        head = layers.MaskedLMHead(encoder if kind == "encoder" else encoder.embeddings)
        return keras.Model(ids, head(encoder(ids)["sequence_output"]))
    table = keras.layers.Embedding(11, 8) if kind == "keras" else layers.BertEmbeddings(11, 8)
    if kind == "sequential":
        return keras.Sequential([ids, table, layers.MaskedLMHead(table)])
    body = keras.Sequential([keras.Input((None,), dtype="int32"), table])
    hidden = (body if kind == "nested" else table)(ids)
    return keras.Model(ids, layers.MaskedLMHead(table)(hidden * 2))


def reloaded(model, folder):
    model.save(folder / "m.keras")
    return keras.saving.load_model(folder / "m.keras")


@pytest.mark.filterwarnings("error:This head")
@pytest.mark.parametrize(
    "kind", ["functional", "keras", "sequential", "nested", "encoder", "inside an encoder"]
)
@pytest.mark.slow
def test_copies_keep_the_head_tied(kind, tmp_path):
    model = tied_model(kind)
    clone = keras.models.clone_model(model)
    copies = [clone, type(model).from_config(clone.get_config()), reloaded(model, tmp_path)]
    if kind == "sequential":
        copies[1].build((None, None))  # Keras's `from_config` leaves that to the caller.
    weights = [np.random.default_rng(0).normal(size=w.shape) for w in model.weights]
    model.set_weights(weights)
    expected = to_numpy(model(IDS))
    for copy in copies:
        copy.set_weights(weights)
    model.set_weights([0 * w for w in weights])  # A copy must not read the original's table.
    for copy in copies:
        assert_close(copy(IDS), expected)


def test_a_head_copied_without_its_table_says_so():
    head = tied_model("functional").layers[-1]
    with pytest.warns(UserWarning, match="found no layer"):
        layers.MaskedLMHead.from_config(head.get_config())(np.ones((1, 2, 8), "float32"))


@pytest.mark.parametrize("task", ["classification", "masked_lm", "seq2seq"])
def test_a_clone_of_a_task_model_takes_text(task):
    model = tiny_model(task, num_layers=1)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    assert_close(clone(clone.tokenizer(TEXTS)), model(model.tokenizer(TEXTS)), 0)


@on_tensorflow
@pytest.mark.slow
def test_a_tokenizer_layer_is_cloned_while_its_tokenizer_lives():
    layer = TokenizerLayer(tiny_tokenizer(max_length=7))
    config = layer.get_config()
    assert_close(TokenizerLayer.from_config(config)(TEXTS), layer.tokenizer(TEXTS), 0)
    del layer
    gc.collect()
    with pytest.raises(ValueError, match="holds no vocabulary"):
        TokenizerLayer.from_config(config)(TEXTS)


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")


def summary_of(model, **settings):
    lines = []
    model.summary(print_fn=lambda text, **_: lines.append(text), line_length=160, **settings)
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("task", "settings"), [*((task, {}) for task in ALL_TASKS), ("classification", XLNET)]
)
def test_summary_shows_each_block_and_its_shape(task, settings):
    model = tiny_model(task, **settings)
    for each in (model, model.encoder):
        text = summary_of(each)
        assert "?" not in text
        assert re.search(r"block_1 \(\w+Block\) +│ \(None, None, 16\)", text)
        assert f"Total params: {each.count_params():,}" in text


def test_summary_shows_heads_and_shared_blocks():
    text = summary_of(tiny_model("pretraining", sharing="all", span_boundary=True))
    assert "block_0_x2" in text
    assert re.search(r"span_head .* \(None, None, 83\)", text)
    assert re.search(r"head \(DenseHead\) +│ \(None, 2\) +│ +34", summary_of(tiny_model()))
    assert "?" not in summary_of(tied_model("encoder"), expand_nested=True)


def test_summary_looks_inside_a_distiller_and_a_model_of_inputs_and_outputs():
    text = summary_of(Distiller(tiny_model(), tiny_model(num_layers=1)))
    assert "block_0" in text and "block_1" not in text and "?" not in text
    own = DistributedModel(x := keras.Input((3,)), keras.layers.Dense(5, name="wide")(x))
    assert re.search(r"wide \(Dense\) +│ \(None, 5\) +│ +20", summary_of(own))


def test_the_outline_draws_the_blocks_in_order():
    pytest.importorskip("pydot")
    dot = keras.utils.model_to_dot(tiny_model().outline())
    labels = {node.get_name(): node.get_label() for node in dot.get_nodes() if node.get_label()}
    names = {key: re.search("<b>(.*?)</b>", label)[1] for key, label in labels.items()}
    order = ["token_ids", "embeddings", "block_0", "block_1", "pooler", "head"]
    edges = [(names[edge.get_source()], names[edge.get_destination()]) for edge in dot.get_edges()]
    assert edges == [(order[n], order[n + 1]) for n in range(5)]


@pytest.fixture(scope="module")
def classifier():
    return tiny_model(num_layers=1)


@on_tensorflow
@pytest.mark.slow
def test_a_task_model_is_called_on_strings(classifier, tmp_path):
    import tensorflow as tf

    expected = classifier(classifier.tokenizer(TEXTS))
    text = keras.Input((), dtype="string")
    wrapped = reloaded(keras.Model(text, classifier(text)), tmp_path)
    for function in (classifier, classifier.predict, tf.function(classifier), wrapped):
        assert_close(function(tf.constant(TEXTS)), expected)
    for texts in (TEXTS, np.array(TEXTS), np.array(TEXTS, object)):
        assert_close(classifier(texts), expected)
    pairs = classifier(classifier.tokenizer([(text, "bad") for text in TEXTS]))
    assert_close(classifier([tf.constant(TEXTS), tf.constant(["bad", "bad"])]), pairs)


def test_layers_on_ids_name_the_way_to_use_text(classifier):
    takers = [
        classifier.encoder,
        classifier.encoder.embeddings,
        layers.FactorizedEmbedding(9, 2, 4),
    ]
    for layer in takers:
        for texts in (TEXTS, keras.Input((), dtype="string")):
            with pytest.raises(TypeError, match="TokenizerLayer"):
                layer(texts)


def test_inputs_as_a_list(classifier):
    batch = classifier.tokenizer([(text, "bad") for text in TEXTS])
    ids, mask, segments = batch.values()
    assert_close(classifier([ids, mask, segments]), classifier(batch), 0)
    assert_close(classifier.encoder((ids, mask, segments)), classifier.encoder(batch), 0)
    expected = classifier({"token_ids": ids, "padding_mask": mask})
    inputs = [keras.Input((None,), dtype="int32") for _ in range(2)]
    assert_close(keras.Model(inputs, classifier(inputs))([ids, mask]), expected)
    assert_close(classifier.predict([ids, mask], verbose=0), expected)
    assert_close(classifier.predict([ids.tolist(), mask.tolist()], verbose=0), expected)
    assert_close(classifier.predict(list(IDS), verbose=0), classifier(IDS))  # Two rows.
    assert_close(classifier([IDS]), classifier(IDS))
    with pytest.raises(ValueError, match="looks like segment ids"):
        classifier.predict([ids, segments, mask])


@on_tensorflow
@pytest.mark.slow
def test_a_hugging_face_dataset(classifier):
    datasets = pytest.importorskip("datasets")
    texts, labels = examples("classification")
    expected = classifier.evaluate(texts, labels, verbose=0)
    dataset = datasets.Dataset.from_dict({"idx": range(11), "sentence": texts, "label": labels})
    numbered = dataset.cast_column("label", datasets.ClassLabel(names=["positive", "negative"]))
    rows = [encoding.token_ids.tolist() for encoding in classifier.tokenizer.encode(texts)]
    tokenized = numbered.remove_columns("sentence").add_column("input_ids", rows)
    for each in (dataset, numbered, tokenized, numbered.shuffle(0).with_format("numpy")):
        assert classifier.evaluate(each, verbose=0) == pytest.approx(expected, abs=1e-5)
    by_column = classifier.evaluate(tokenized["input_ids"], dataset["label"], verbose=0)
    assert by_column == pytest.approx(expected, abs=1e-5)
    assert classifier.report(numbered)["accuracy"] == classifier.report(texts, labels)["accuracy"]
    hidden = dataset.remove_columns("label").add_column("label", [-1] * 11)
    assert_close(classifier.predict(hidden, verbose=0), classifier.predict(texts, verbose=0))
    assert classifier.classify(dataset) == classifier.classify(texts)
    for bad, way_out in [
        (datasets.DatasetDict(train=dataset), "one split"),
        (dataset.to_iterable_dataset(), "its batches"),
        (datasets.Dataset.from_dict({"a": texts, "b": texts}), "its columns"),
    ]:
        with pytest.raises((TypeError, ValueError), match=way_out):
            classifier.fit(bad)
    with pytest.raises(TypeError, match="its columns"):
        DistributedModel(x := keras.Input(()), x * 2).predict(dataset)


@on_tensorflow
@pytest.mark.parametrize("task", ["token_classification", "question_answering", "masked_lm"])
def test_hugging_face_layouts_of_other_tasks(task):
    datasets = pytest.importorskip("datasets")
    model, (x, y) = tiny_model(task, num_layers=1), examples(task, 4)
    if task == "question_answering":
        answers = [{"text": [each["text"]], "answer_start": [each["start"]]} for each in y]
        columns = {"question": [q for q, _ in x], "context": [c for _, c in x], "answers": answers}
    else:
        columns = {"tokens": x, "ner_tags": y} if y else {"text": x, "label": [0] * 4}
    found = model.evaluate(datasets.Dataset.from_dict(columns), verbose=0)
    assert found == pytest.approx(model.evaluate(x, y, verbose=0))


def test_position_embedding_adds_in_a_sequential_model():
    tokens, places = keras.layers.Embedding(11, 8), layers.PositionEmbedding(6, add=True)
    model = keras.models.clone_model(keras.Sequential([keras.Input((None,)), tokens, places]))
    token_table, place_table = model.get_weights()
    assert_close(model(IDS), token_table[IDS] + place_table[:4])
