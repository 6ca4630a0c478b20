import json
import warnings

import keras
import numpy as np
import pytest

from keras_bert_blocks import build_bert, create_optimizer
from keras_bert_blocks.layers.feed_forward import FeedForward
from tests.helpers import (
    ALL_TASKS,
    FIXTURES,
    SHAPES,
    assert_close,
    examples,
    run_python,
    tiny_model,
)
from tests.sweeps import sweep

PAIRS = [("who ?", "ann lives in rome")]


def load_quietly(path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return keras.saving.load_model(path)


@pytest.mark.parametrize("task", sweep(ALL_TASKS, quick=["classification", "masked_lm"]))
def test_round_trip(tmp_path, task):
    albert = {} if task in SHAPES else {"sharing": "all", "embedding_dim": 4}
    model = tiny_model(task, **albert, max_length=20, dtype="mixed_float16")
    model.save(tmp_path / "m.keras")
    loaded = load_quietly(tmp_path / "m.keras")
    for name in ("config", "labels", "max_length", "options", "dtype_policy"):
        assert getattr(loaded, name) == getattr(model, name)
    assert loaded.count_params() == model.count_params()
    assert_close(loaded(loaded.tokenizer(PAIRS)), model(model.tokenizer(PAIRS)), 0)


@pytest.mark.slow
def test_training_goes_on_as_if_it_had_not_been_saved(tmp_path):
    model = tiny_model("masked_lm", dropout=0)
    model.compile(create_optimizer(0.01, gradient_accumulation_steps=2))
    texts, _ = examples("masked_lm")
    model.fit(texts, batch_size=3, verbose=0)
    model.save(tmp_path / "m.keras")
    loaded = load_quietly(tmp_path / "m.keras")
    assert loaded.head.token_embedding is loaded.encoder.embeddings
    for each in (model, loaded):
        keras.utils.set_random_seed(1)
        each.fit(texts, batch_size=3, verbose=0)
    assert_close(loaded.get_weights(), model.get_weights(), 0)


@pytest.mark.slow
def test_a_fresh_process_needs_only_the_file(tmp_path):
    model = tiny_model()
    model.save(tmp_path / "m.keras")
    script = "import keras, keras_bert_blocks;"
    script += "print(keras.saving.load_model('m.keras').classify('good').score)"
    score = float(run_python("-c", script, cwd=tmp_path, HF_HUB_OFFLINE="1").stdout)
    assert score == pytest.approx(model.classify("good").score)
    assert_close(
        build_bert(tmp_path / "m.keras", task="auto").get_weights(), model.get_weights(), 0
    )


@pytest.mark.filterwarnings("ignore:`model.quantize")
@pytest.mark.parametrize("mode", sweep(["int8", "int4", "float8"], quick=["int8"]))
def test_a_model_quantized_by_keras_is_refused(tmp_path, mode):
    model = tiny_model()
    model.quantize(mode)
    with pytest.raises(ValueError, match="Save it before quantizing"):
        model.save(tmp_path / "model.keras")
    assert not any(tmp_path.iterdir())


def test_a_dense_layer_with_approximate_gelu_has_a_config():
    layer = FeedForward(4, activation="gelu_approximate")
    layer.build((None, 3))
    dense, x = layer.intermediate_dense, np.linspace(-90, 90, 6).reshape(2, 3)
    copy = keras.layers.Dense.from_config(dense.get_config())
    copy.build(x.shape)
    copy.set_weights(dense.get_weights())
    assert_close(copy(x), dense(x))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    model = tiny_model()
    model.save(tmp_path / "m.keras")
    before = (tmp_path / "m.keras").read_bytes()
    monkeypatch.setattr(type(model), "save_assets", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.save(tmp_path / "m.keras")
    assert (tmp_path / "m.keras").read_bytes() == before


@pytest.mark.parametrize("task", sorted(path.stem for path in FIXTURES.glob("format_1/*.keras")))
def test_files_of_format_1_still_open(task):
    expected = json.loads((FIXTURES / "format_1" / "outputs.json").read_text())[task]
    model = load_quietly(FIXTURES / "format_1" / f"{task}.keras")
    outputs = keras.tree.flatten(model(model.tokenizer(PAIRS)))
    assert_close(np.ravel(outputs[0])[:8], np.array(expected))


def test_files_of_format_3_still_open():
    folder = FIXTURES / "format_3"
    expected = json.loads((folder / "outputs.json").read_text())
    for name, states in expected["states"].items():
        model = keras.saving.load_model(folder / f"{name}.keras")
        found = model.encoder(model.tokenizer([expected["text"]]))["sequence_output"]
        assert_close(found[0, :3], np.array(states), 1e-4)
