"""Embeddings in place of token ids."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_bert_blocks import build_bert
from tests.helpers import SHAPES, XLNET, assert_close, tiny_model
from tests.reference import token_inputs, torch_model
from tests.sweeps import sweep

TEXTS = ["the film was very good", "dull"]


@pytest.mark.parametrize("family", sweep(["bert", "albert", "mobilebert"], quick=["albert"]))
def test_outputs_and_gradients_match_transformers(tmp_path, family):
    reference = torch_model(family, "classification")
    reference.save_pretrained(tmp_path)
    model, inputs = build_bert(tmp_path, task="auto"), token_inputs(family)
    shape = (*inputs.pop("input_ids").shape, reference.get_input_embeddings().embedding_dim)
    values = np.random.default_rng(0).normal(0, 0.4, shape) * inputs["attention_mask"][..., None]
    theirs = torch.tensor(values.astype("float32"), requires_grad=True)
    expected = reference(inputs_embeds=theirs, **{n: torch.tensor(x) for n, x in inputs.items()})
    expected.logits[:, 0].sum().backward()
    with tf.GradientTape() as tape:
        tape.watch(ours := tf.constant(values, "float32"))
        logits = model({"token_embeddings": ours, **inputs})[:, 0]
    assert_close(logits, expected.logits[:, 0].detach().numpy(), 1e-4)
    real = inputs["attention_mask"] > 0
    assert_close(tape.gradient(logits, ours)[real], theirs.grad.numpy()[real], 1e-4)


@pytest.mark.parametrize("family", ["xlnet", *SHAPES])
def test_the_tables_own_rows_change_nothing(family):
    task, overrides = (family, {}) if family in SHAPES else ("classification", XLNET)
    model = tiny_model(task, num_layers=1, **overrides)
    tokens = model.tokenizer(TEXTS)
    rows = model.encoder.embeddings.token_embedding.look_up(tokens["token_ids"])
    assert_close(model({**tokens, "token_embeddings": rows}), model(tokens))
    assert np.abs(model({**tokens, "token_embeddings": -rows}) - model(tokens)).max() > 1e-2


def test_in_a_functional_model_and_bad_inputs():
    model = tiny_model("encoder", num_layers=1)
    encoder, ids = model.encoder, model.tokenizer(TEXTS[0])["token_ids"]
    vectors, rows = keras.Input((None, 16)), encoder.embeddings.token_embedding.look_up(ids)
    own = keras.Model(vectors, encoder({"inputs_embeds": vectors}))
    assert_close(own(rows), encoder(ids))
    with pytest.raises(ValueError, match="as wide as the token table"):
        encoder({"token_embeddings": rows[..., :8]})
    with pytest.raises(ValueError, match="Only a direct call"):
        model.predict({"token_embeddings": rows.numpy()}, verbose=0)
    with pytest.raises(ValueError, match="needs `decoder_token_ids`"):
        tiny_model("seq2seq", num_layers=1).encoder({"token_embeddings": rows})
