"""Mean pooling, calibration and familiarity, in every saved and exported form."""

import functools
import json

import keras
import numpy as np
import pytest

from keras_bert_blocks import build_bert, export_saved_model, export_tflite, load_tflite
from tests.helpers import FIXTURES, XLNET, assert_close, examples, tiny_model, to_numpy
from tests.sweeps import sweep

TEXTS = ["the film was very good", "the plot was very very bad a", "ann lives in paris", "中文 ?"]


@functools.cache
def trained(task="classification", pooling="mean", count=32, **settings):
    model = tiny_model(task, num_layers=1, pooling=pooling, **settings)
    model.compile(learning_rate=0.01)
    held_out = examples(task, 100, seed=1)
    model.fit(
        *examples(task, count), validation_data=held_out, epochs="auto", batch_size=32, verbose=0
    )
    return model


def results(model):
    return np.array([[result.score, result.familiarity] for result in model.classify(TEXTS)])


@pytest.mark.parametrize("shape", [{}, XLNET], ids=["bert", "xlnet"])
def test_mean_pooling_ignores_padding_and_packing(shape):
    model = tiny_model("multi_label", pooling="mean", **shape)
    states = [to_numpy(model.encoder(model.tokenizer([t]))["sequence_output"])[0] for t in TEXTS]
    means = np.array([x.mean(axis=0) / np.linalg.norm(x.mean(axis=0)) for x in states])
    expected = 16 * means @ model.head.get_weights()[0]
    assert_close(model.predict(TEXTS, verbose=0), expected, 1e-4)
    assert_close(model(model.tokenizer(TEXTS)), expected, 1e-4)


@pytest.mark.slow
def test_the_presets_pool_the_mean_and_a_head_goes_only_with_its_pooling():
    settings = {"task": "classification", "labels": 2, "pretrained": False, "vocabulary_size": 9}
    settings |= {"num_layers": 1, "hidden_dim": 24, "intermediate_dim": 8}
    assert build_bert("minilm", **settings).options["pooling"] == "mean"
    assert build_bert("bert-tiny", **settings).options["pooling"] == "cls"
    with pytest.warns(UserWarning, match="head .* is new"):
        other = build_bert(trained(), task="auto", pooling="cls")
    assert other.classify("a film").familiarity is None


@pytest.mark.slow
def test_strange_texts_are_unfamiliar():
    assert tiny_model().classify("a film").familiarity is None
    model = trained(count=96)  # From random weights, 32 examples do not always teach the task.
    in_scope = [x.familiarity for x in model.classify(examples("classification", 200, 2)[0])]
    assert np.mean(np.less(in_scope, 0.05)) < 0.12
    assert (results(model)[2:, 1] < 0.05).all()


@pytest.mark.parametrize("pooling", sweep(["mean", "cls"], quick=["mean"]))
@pytest.mark.filterwarnings("ignore:transformers has no head")
def test_keras_files_copies_and_folders_keep_it(pooling, tmp_path):
    model = trained(pooling=pooling)
    model.save(tmp_path / "model.keras")
    model.save_pretrained(tmp_path / "folder")
    for copy in [
        keras.saving.load_model(tmp_path / "model.keras"),
        build_bert(model, task="auto", labels=["positive", "negative"]),
        build_bert(tmp_path / "folder", task="auto"),
    ]:
        assert_close(results(copy), results(model))


def test_files_of_format_2_still_open():
    folder = FIXTURES / "format_2"
    expected = np.array(json.loads((folder / "familiar.json").read_text()))
    assert_close(results(keras.saving.load_model(folder / "familiar.keras")), expected, 1e-3)
    assert_close(results(load_tflite(folder / "familiar.tflite")), expected, 1e-3)


@pytest.mark.parametrize("change", ["fit", "train_on_batch"])
@pytest.mark.slow
def test_more_training_drops_it_and_says_so(change):
    model = build_bert(trained(), task="auto")

    def go_on():
        getattr(model, change)(*examples("classification"))
        return model.classify("a film")

    with pytest.warns(UserWarning, match="`familiarity` is now None"):
        assert go_on().familiarity is None


@pytest.mark.slow
def test_sentence_transformers_loads_a_mean_pooled_head(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    with pytest.warns(UserWarning, match="SentenceTransformer"):
        trained().save_pretrained(tmp_path)
    found = library.SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    assert_close(found, trained().predict(TEXTS, verbose=0), 1e-4)
    with pytest.raises(ValueError, match="No standard library"):
        tiny_model(pooling="mean", **XLNET).save_pretrained(tmp_path)


@pytest.mark.slow
def test_a_saved_model_keeps_it(tmp_path):
    import tensorflow as tf

    loaded = tf.saved_model.load(str(export_saved_model(trained(), tmp_path / "model")))
    found = to_numpy(loaded.signatures["serving_default"](text=tf.constant(TEXTS)))
    assert_close(np.c_[found["scores"].max(axis=1), found["familiarity"]], results(trained()), 1e-3)


@pytest.mark.parametrize(("task", "inputs"), [("classification", "text"), ("intent_slots", "ids")])
@pytest.mark.slow
def test_a_tflite_file_keeps_it(task, inputs, tmp_path):
    report = export_tflite(trained(task), tmp_path / "model.tflite", inputs=inputs)
    assert_close(results(load_tflite(report.path)), results(trained(task)), 1e-3)


@pytest.mark.filterwarnings("ignore:The int8 file agrees")
@pytest.mark.slow
def test_int8_keeps_it_when_the_class_centres_are_quantized(tmp_path):
    texts = [f"{a} {b}" for a in "abcdefgh" for b in ("good", "bad", "film", "plot")]
    held_out = [f"{text} {end}" for end in ("", ".", "very", "in rome") for text in texts]
    model = tiny_model(labels=32, num_layers=1, hidden_dim=32, pooling="mean")
    validation = held_out, list(range(32)) * 4
    model.fit(texts, list(range(32)), validation_data=validation, epochs="auto", verbose=0)
    path = export_tflite(
        model, tmp_path / "m.tflite", quantization="int8", sample_texts=held_out
    ).path
    found, expected = (
        np.array([x.familiarity for x in each.classify(held_out)])
        for each in (load_tflite(path), model)
    )
    assert expected.std() > 0.2
    assert np.abs(found - expected).mean() < 0.03
