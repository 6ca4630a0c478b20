"""Training the families whose layers differ from BERT's, against transformers. On any backend."""

import keras
import numpy as np
import pytest
import safetensors.numpy
import torch

from keras_bert_blocks import build_bert
from tests.helpers import NEWER_LAYERS, assert_close, like_preset, tiny_model
from tests.reference import torch_model
from tests.sweeps import sweep

CASES = {"modernbert": {}, "mpnet": {}, "deberta-v2": {"conv_kernel_size": 3, "conv_act": "gelu"}}


@pytest.mark.parametrize("family", sweep(CASES, quick=["deberta-v2"]))
def test_a_packed_and_recomputed_step_moves_every_weight_as_in_transformers(tmp_path, family):
    theirs = torch_model(family, "classification", **CASES[family])
    theirs.save_pretrained(tmp_path / "start")
    lengths, labels = np.array([12, 3, 5, 4]), np.array([0, 1, 1, 0])
    mask = (np.arange(12) < lengths[:, None]).astype("int32")
    ids = np.where(mask, np.random.default_rng(0).integers(5, 50, mask.shape), 1)

    model = build_bert(tmp_path / "start", task="auto", dropout=0, recompute=True)
    model.compile(keras.optimizers.SGD(1.0))
    model.fit({"token_ids": ids, "padding_mask": mask}, labels, batch_size=4, verbose=0)
    model.save_pretrained(tmp_path / "end")

    theirs(
        torch.tensor(ids), attention_mask=torch.tensor(mask), labels=torch.tensor(labels)
    ).loss.backward()
    found = safetensors.numpy.load_file(tmp_path / "end/model.safetensors")
    for name, weight in theirs.named_parameters():
        assert_close(found[name], (weight - weight.grad).detach().numpy())
    model.save(tmp_path / "end.keras")
    assert_close(keras.saving.load_model(tmp_path / "end.keras")(ids), model(ids), 0)


@pytest.mark.parametrize("preset", NEWER_LAYERS)
def test_embeddings_stand_for_ids_and_frozen_layers_keep_all_their_parts(preset):
    model = tiny_model(**like_preset(preset))
    tokens = model.tokenizer(["the film was very good"])
    expected = model(tokens)
    rows = model.encoder.embeddings.token_embedding.look_up(tokens.pop("token_ids"))
    assert_close(model({**tokens, "token_embeddings": rows}), expected)
    model.encoder.freeze(model.config.num_layers)
    left = {weight.path.split("/")[-2] for weight in model.encoder.transformer.trainable_weights}
    assert left <= {"final_norm"}


def test_rotary_layers_follow_the_given_positions():
    encoder = tiny_model(**like_preset("modernbert-base")).encoder
    ids, places = np.array([[5, 6, 7]]), np.array([[0, 1, 2]])
    plain, shifted, spread = (
        keras.ops.convert_to_numpy(
            encoder({"token_ids": ids, "position_ids": x})["sequence_output"]
        )
        for x in (places, places + 5, places * 4)
    )
    assert_close(shifted, plain)
    assert np.abs(spread - plain).max() > 1e-4


def test_a_new_modernbert_head_keeps_the_language_models_hidden_layer():
    source = tiny_model("masked_lm", **like_preset("modernbert-base"))
    model = build_bert(source, task="classification", labels=2)
    assert model.options["pooling"] == "mean"
    assert_close(model.head.hidden_dense.kernel, source.head.dense.kernel, 0)
