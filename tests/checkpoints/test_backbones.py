"""KerasHub, formerly keras-nlp. These need the `keras-nlp` extra and the Keras that it pins."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_bert_blocks import build_bert, layers
from tests.helpers import VOCABULARY, assert_close, examples, tiny_model, to_numpy

keras_nlp = pytest.importorskip("keras_nlp", reason="the keras-nlp extra is not installed")
SIZES = {
    "vocabulary_size": 30,
    "num_layers": 2,
    "num_heads": 2,
    "hidden_dim": 8,
    "intermediate_dim": 12,
}


@pytest.mark.filterwarnings("ignore:.* has no pooler")
@pytest.mark.parametrize("family", ["Bert", "Albert", "Roberta", "XLMRoberta", "DistilBert"])
def test_a_backbone_gives_the_same_outputs(family):
    extra = {"embedding_dim": 4, "num_layers": 4, "num_groups": 2} if family == "Albert" else {}
    backbone = getattr(keras_nlp.models, f"{family}Backbone")(**SIZES | extra)
    random = np.random.default_rng(0)
    backbone.set_weights([random.normal(0, 0.5, weight.shape) for weight in backbone.weights])
    inputs = {
        "token_ids": [[2, 9, 4, 3], [2, 5, 3, 0]],
        "padding_mask": [[1] * 4, [1, 1, 1, 0]],
        "segment_ids": [[0, 0, 1, 1]] * 2,
    }
    inputs = {name: np.array(inputs[name]) for name in backbone.input}
    expected, outputs = to_numpy(backbone(inputs)), to_numpy(build_bert(backbone)(inputs))
    if isinstance(expected, dict):
        assert_close(outputs["pooled_output"], expected["pooled_output"])
        expected = expected["sequence_output"]
    real = inputs["padding_mask"] > 0
    assert_close(outputs["sequence_output"][real], expected[real])


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="GPT2Backbone is not supported"):
        build_bert(keras_nlp.models.GPT2Backbone(**SIZES))


def test_its_preprocessors_feed_our_models():
    tokenizer = keras_nlp.models.BertTokenizer(VOCABULARY, lowercase=True)
    preprocess = keras_nlp.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=20)
    model, (texts, labels) = tiny_model(), examples("classification")
    assert_close(model(preprocess(texts)), model(model.tokenizer(texts)))
    dataset = tf.data.Dataset.from_tensor_slices((texts, labels)).batch(4).map(preprocess)
    assert model.evaluate(dataset, verbose=0) == pytest.approx(
        model.evaluate(texts, labels, verbose=0)
    )

    model = tiny_model("masked_lm")
    x, y, weights = keras_nlp.models.BertMaskedLMPreprocessor(
        tokenizer, 20, mask_selection_length=4
    )(texts)
    losses = keras.losses.sparse_categorical_crossentropy(y, model(x), from_logits=True)
    expected = np.average(losses, weights=weights)
    assert model.evaluate(x, y, sample_weight=weights, verbose=0)[0] == pytest.approx(
        expected, abs=1e-5
    )


def test_the_layers_compose_and_share_masks():
    model = keras.Sequential(
        [
            keras_nlp.layers.TokenAndPositionEmbedding(30, 8, 8, mask_zero=True),
            layers.TransformerBlock(2, 12, initializer_range=0.5),
            keras_nlp.layers.TransformerEncoder(12, 2),
            layers.TransformerEncoder(1, 2, 12, initializer_range=0.5),
            layers.Pooler(),
        ]
    )
    assert_close(model(np.array([[2, 9, 3, 0, 0]])), model(np.array([[2, 9, 3]])))
