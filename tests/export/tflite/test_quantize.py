import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_bert_blocks import export_tflite, load_tflite
from keras_bert_blocks.export.tflite import quantize
from tests.export.tflite.common import random_inputs, wide_model
from tests.helpers import assert_close, examples


class Unbalanced(quantize.Balance):
    def __init__(self, inputs, weight, flat):
        super().__init__(inputs, None, flat)
        self.mean = 0 * self.mean


def with_outliers(task):
    """A model in which a few activation channels are a thousand times wider than the rest."""
    model = wide_model(task, activation="relu")
    for block in model.encoder.transformer.blocks:
        widen, narrow = block.feed_forward.intermediate_dense, block.feed_forward.output_dense
        factors = np.where(np.arange(64) % 8 == 3, 1000, 1).astype("float32")
        widen.set_weights([values * factors for values in widen.get_weights()])
        narrow.kernel.assign(narrow.kernel / factors[:, None])
    return model


def mean_cosine(path, model):
    texts, _ = examples("classification", 20, seed=1)
    return (load_tflite(path).embed(texts) * model.embed(texts)).sum(axis=1).mean()


def test_rebalancing_survives_outliers_and_leaves_the_model_alone(tmp_path):
    model = with_outliers("embedding")
    before = model.get_weights()
    pairs, _ = examples("embedding", 20)
    report = export_tflite(model, tmp_path / "m.tflite", quantization="int8", sample_texts=pairs)
    assert mean_cosine(report.path, model) > 0.9995
    assert (report.checked_texts, report.mediapipe) == (20, "TextEmbedder")
    for old, new in zip(before, model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


def test_without_rebalancing_the_report_warns_and_names_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "Balance", Unbalanced)
    model = with_outliers("embedding")
    with pytest.warns(UserWarning, match=r'mean cosine.*sample_texts.*quantization="float16"'):
        report = export_tflite(model, tmp_path / "m.tflite", quantization="int8")
    assert mean_cosine(report.path, model) < 0.99
    assert "float16" in report.notes[0]


def test_changed_labels_are_counted_and_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "Balance", Unbalanced)
    model = with_outliers("token_classification")
    text = "ann lives in paris and the plot was not very good"
    words = [text.split()] * 32
    with pytest.warns(UserWarning, match=r"of labels\. To keep the answers, export with"):
        report = export_tflite(
            model, tmp_path / "m.tflite", quantization="int8", sample_texts=words
        )
    found, expected = (x.predict([text], verbose=0) for x in (load_tflite(report.path), model))
    ours, theirs = found.argmax(-1), expected.argmax(-1)
    assert report.label_agreement == (ours == theirs)[ours + theirs > 0].mean()  # 0 is "O".
    assert report.largest_difference == pytest.approx(np.abs(found - expected).max(), abs=1e-4)


@pytest.mark.slow
def test_a_width_that_cannot_be_rotated(exported):
    model, report = exported("embedding", "int8", hidden_dim=40, intermediate_dim=72)
    assert mean_cosine(report.path, model) > 0.9995


def test_int8_also_runs_on_the_plain_kernels(exported):
    model, report = exported("embedding", "int8")
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_path=str(report.path), experimental_op_resolver_type=plain)
    inputs = random_inputs(3, 7)
    assert_close(interpreter.get_signature_runner()(**inputs)["embedding"], model(inputs), 0.02)
