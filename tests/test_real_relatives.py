"""The published GPT-2 and BART checkpoints against transformers. The texts are model-written."""

import pytest
import torch
import transformers

from keras_bert_blocks import build_bert
from tests.helpers import assert_close
from tests.reference import run_torch

pytestmark = pytest.mark.slow
TEXTS = [
    "The town's old bridge reopened on Friday after eight months of repairs. Floods had washed out "
    "two of its piers, and drivers faced a detour of twelve miles.",
    "Prices rose again in May,",
    "A late goal won the cup for the visitors. Their keeper had saved two penalties.",
]


def load(name, auto, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **settings)
    return build_bert(name, task="auto"), auto.from_pretrained(name), tokenizer


def assert_same_logits(model, theirs, tokenizer, **extra):
    inputs = dict(tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="np"))
    assert_close(model.tokenizer(TEXTS)["token_ids"], inputs["input_ids"], 0)
    real = slice(None) if extra else inputs["attention_mask"] > 0
    expected = run_torch(theirs, inputs | extra).logits.numpy()
    assert_close(model(inputs | extra).numpy()[real], expected[real], 1e-3)


def generate(theirs, tokenizer, **settings):
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        ids = theirs.generate(**inputs, **settings)
    new = ids if theirs.config.is_encoder_decoder else ids[:, inputs["input_ids"].shape[1] :]
    return tokenizer.batch_decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def test_distilgpt2():
    padding = {"pad_token": "<|endoftext|>", "padding_side": "left"}
    model, *theirs = load("distilbert/distilgpt2", transformers.AutoModelForCausalLM, **padding)
    assert_same_logits(model, *theirs)
    for settings in ({}, {"num_beams": 3}):
        assert model.generate(TEXTS, 16, **settings) == generate(
            *theirs, max_new_tokens=16, **settings
        )


def test_bart_large_cnn():
    model, *theirs = load("facebook/bart-large-cnn", transformers.AutoModelForSeq2SeqLM)
    assert_same_logits(model, *theirs, decoder_input_ids=torch.tensor([[2, 0, 133]] * 3).numpy())
    for settings in ({}, {"num_beams": 1, "max_new_tokens": 16}):  # The first is its own search.
        assert model.generate(TEXTS, **settings) == [
            t.strip() for t in generate(*theirs, **settings)
        ]


def test_bart_large_mnli():
    auto = transformers.AutoModelForSequenceClassification
    model, theirs, tokenizer = load("facebook/bart-large-mnli", auto)
    pairs = [(text, "This example is sport.") for text in TEXTS]
    expected = run_torch(theirs, tokenizer(pairs, padding=True, return_tensors="np")).logits
    assert_close(model.predict(pairs, verbose=0), expected.numpy(), 1e-3)
    results = model.zero_shot(TEXTS, ["sport", "roads", "the economy"])
    assert [result.label for result in results] == ["roads", "the economy", "sport"]
