"""A text with nothing readable has a familiarity of 0 in every export."""

import numpy as np
import pytest
import tensorflow as tf

from bert_blocks.tasks.shared.familiarity import SHARES, Familiarity, readable_tokens, unit_length
from bert_blocks.tasks.shared.fit_record import FitRecord
from keras_bert_blocks import export_saved_model, export_tflite, load_tflite
from tests.export.tflite.common import SHORT, put_on_grid, wide_model
from tests.helpers import assert_close
from tests.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot read", "ignore:The int. file")
TEXTS = ["", "???", "สวัสดี", SHORT, "??? a film"]
EXPECTED = np.array([0, 0, 0, 1, 1], "float32")


@pytest.fixture(scope="module")
def model():
    """By their distance alone, all texts would have a familiarity of 1."""
    model = wide_model("classification", pooling="mean")
    put_on_grid(model)
    centres = unit_length(np.random.default_rng(0).normal(size=(2, 32)).astype("float32"))
    distances = np.linspace(2, 3, len(SHARES), dtype="float32")
    seen = [x.token_ids for x in model.tokenizer.encode([SHORT, "who is it ?"])]
    readable = readable_tokens(model.tokenizer, seen, model.config.vocabulary_size)
    model.adopt_record(FitRecord(familiarity=Familiarity(centres, distances, readable=readable)))
    return model


FILES = [("text", "int4"), ("ids", "int8")]  # The static file below is in float32.


@pytest.mark.parametrize("kind", sweep(FILES, quick=[("text", "int4")]), ids="-".join)
def test_in_tflite_files(model, tmp_path, kind):
    export_tflite(model, tmp_path / "m.tflite", inputs=kind[0], quantization=kind[1])
    found = [x.familiarity for x in load_tflite(tmp_path / "m.tflite").classify(TEXTS)]
    assert_close(np.array(found), EXPECTED)


def test_in_a_static_file(model, tmp_path):
    report = export_tflite(model, tmp_path / "m.tflite", sequence_length=16)
    found = [x.familiarity for x in load_tflite(report.path).classify(TEXTS)]
    assert_close(np.array(found), EXPECTED)


@pytest.mark.slow
def test_in_a_saved_model(model, tmp_path):
    served = tf.saved_model.load(export_saved_model(model, tmp_path / "m"))
    outputs = served.signatures["serving_default"](text=tf.constant(TEXTS))
    assert_close(outputs["familiarity"], EXPECTED)
