"""Forward passes against transformers, on any backend."""

import keras
import numpy as np
import pytest
import torch
import transformers

from keras_bert_blocks import BertConfig, build_bert
from tests.helpers import (
    ALL_TASKS,
    NEWER_LAYERS,
    assert_close,
    examples,
    like_preset,
    tiny_model,
    to_numpy,
)
from tests.reference import SETTINGS, comparable, run_torch, token_inputs, torch_model
from tests.sweeps import sweep


@pytest.mark.parametrize("family", SETTINGS)
def test_hidden_states_attention_and_pooler(tmp_path, family):
    reference, inputs = torch_model(family), token_inputs(family)
    reference.save_pretrained(tmp_path)
    expected = run_torch(reference, inputs, output_hidden_states=True, output_attentions=True)
    encoder = build_bert(tmp_path).encoder
    outputs = to_numpy(encoder(inputs, return_hidden_states=True, return_attention_scores=True))
    real = inputs["attention_mask"] > 0
    for ours, theirs in zip(outputs["hidden_states"], expected.hidden_states, strict=True):
        assert_close(ours[real], theirs.numpy()[real])
    for ours, theirs in zip(outputs["attention_scores"], expected.attentions, strict=True):
        assert_close(ours.swapaxes(1, 2)[real], theirs.numpy().swapaxes(1, 2)[real])
    pooled = expected.get("pooler_output", expected.last_hidden_state[:, 0])
    assert_close(outputs["pooled_output"], pooled.numpy())


@pytest.mark.parametrize(
    "family", sweep([f for f in SETTINGS if f != "xlm-roberta"], quick=["bert"])
)
@pytest.mark.parametrize(
    "task", ["classification", "token_classification", "question_answering", "masked_lm"]
)
def test_heads(tmp_path, family, task):
    reference, inputs = torch_model(family, task), token_inputs(family)
    reference.save_pretrained(tmp_path)
    model = build_bert(tmp_path, task="auto")
    assert model.task == task
    ours, theirs = to_numpy(model(inputs)), run_torch(reference, inputs)
    mask = inputs["attention_mask"]
    assert_close(comparable(task, ours, mask), comparable(task, theirs, mask))


@pytest.mark.slow
def test_mobilebert_at_its_published_size(tmp_path):
    torch.manual_seed(0)
    reference = transformers.MobileBertModel(transformers.MobileBertConfig()).eval()
    reference.save_pretrained(tmp_path)
    inputs = {"input_ids": np.array([[101, 2023, 2003, 1037, 3231, 102]])}
    model, expected = build_bert(tmp_path), run_torch(reference, inputs)
    assert model.config == BertConfig.from_preset("mobilebert").replace(pooler=True)
    for ours, theirs in zip(model(inputs).values(), expected.values(), strict=True):
        assert_close(ours, theirs.numpy(), 1e-4 * theirs.abs().max().item())


PACKED = {
    **{task: (task, {}) for task in ALL_TASKS},
    "mobilebert": ("encoder", {"bottleneck_dim": 4}),
    "last_token": ("classification", {"summary_token": "last"}),
    **{preset: ("classification", like_preset(preset)) for preset in NEWER_LAYERS},
}


@pytest.mark.parametrize("case", sweep(PACKED, quick=["classification", "token_classification"]))
def test_predict_on_packed_text_equals_calling_on_each_text(case):
    task, overrides = PACKED[case]
    model = tiny_model(task, **overrides)
    texts = examples("question_answering" if task == "question_answering" else "regression", 7)[0]
    predicted = model.predict(texts, batch_size=4, verbose=0)
    for row, text in enumerate(texts):
        alone = to_numpy(model(model.tokenizer([text])))
        found = keras.tree.map_structure(lambda a, b: a[row][: b.shape[1]], predicted, alone)  # noqa: B023
        assert_close(found, keras.tree.map_structure(lambda b: b[0], alone))


@pytest.mark.parametrize("task", sweep(ALL_TASKS, quick=["classification"]))
def test_mixed_precision_gives_float32_outputs_close_to_the_exact_ones(task):
    exact = tiny_model(task)
    mixed = build_bert(exact, task=task, dtype="mixed_bfloat16")
    tokens = exact.tokenizer(["the film was good", "dull"])
    outputs = to_numpy(mixed(tokens))
    assert {array.dtype.name for array in keras.tree.flatten(outputs)} == {"float32"}
    assert_close(outputs, exact(tokens), 0.1)


def test_the_encoder_nests_in_a_functional_model_and_passes_its_mask_on(tmp_path):
    model = tiny_model("encoder")
    inputs = {name: keras.Input((None,), dtype="int32") for name in ("token_ids", "padding_mask")}
    mean = keras.layers.GlobalAveragePooling1D()(model.encoder(inputs)["sequence_output"])
    keras.Model(inputs, mean).save(tmp_path / "outer.keras")
    outer = keras.saving.load_model(tmp_path / "outer.keras")
    padded = {"token_ids": np.array([[2, 7, 3, 0]]), "padding_mask": np.array([[1, 1, 1, 0]])}
    expected = to_numpy(model(np.array([[2, 7, 3]]))["sequence_output"]).mean(axis=1)
    assert_close(outer.predict_on_batch(padded), expected)
