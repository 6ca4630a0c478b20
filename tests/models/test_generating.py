import functools
from unittest import mock

import keras
import numpy as np
import pytest
import torch
import transformers

from keras_bert_blocks import build_bert, export_tflite, load_tflite
from tests.helpers import SHAPES, XLNET, assert_close, examples, tiny_model, tiny_tokenizer
from tests.reference import relative

PROMPTS = ["the film was very very good", "ann", "bob lives in"]
FAMILIES = {
    "causal_lm": ("gpt2", "AutoModelForCausalLM"),
    "seq2seq": ("bart", "AutoModelForSeq2SeqLM"),
}
both_tasks = pytest.mark.parametrize("task", FAMILIES)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def make(task):
        reference, folder = relative(*FAMILIES[task]), tmp_path_factory.mktemp(task)
        with torch.no_grad():  # So that sequences end at different lengths.
            reference.get_input_embeddings().weight[3] *= -2.5
        reference.generation_config.eos_token_id = [3, *range(5, 80, 9)]
        reference.save_pretrained(folder)
        return build_bert(folder, task=task, tokenizer=tiny_tokenizer()), reference

    return make


@both_tasks
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 1, "min_new_tokens": 4},
        {"num_beams": 3, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "repetition_penalty": 2.0},
        {"num_beams": 2, "length_penalty": 0.5, "early_stopping": "never", "min_new_tokens": 3},
    ],
)
@pytest.mark.slow
def test_a_batch_gets_the_tokens_that_transformers_gives_each_prompt(pair, task, settings):
    model, reference = pair(task)
    expected = []
    for prompt in PROMPTS:
        ids = torch.tensor(model.tokenizer(prompt)["token_ids"]).long()
        ids = ids[:, :-1] if task == "causal_lm" else ids
        made = reference.generate(ids, max_new_tokens=12, **settings)[0]
        before = prompt if task == "causal_lm" else ""
        expected.append(model.tokenizer.decode(made.tolist()).removeprefix(before))
    assert any(expected)
    with mock.patch.object(
        model.text_task, "_last_logits", side_effect=AssertionError("not cached")
    ):
        assert model.generate(PROMPTS, 12, **settings) == expected
    assert model.generate(PROMPTS, 12, use_cache=False, **settings) == expected


@both_tasks
@pytest.mark.slow
def test_sampling_follows_its_seed_and_not_the_batch(pair, task):
    sample = functools.partial(
        pair(task)[0].generate, PROMPTS, 9, temperature=2.0, min_new_tokens=5
    )
    assert sample(seed=1) == sample(seed=1, batch_size=1) != sample(seed=2)
    keras.utils.set_random_seed(0)
    first = sample()
    keras.utils.set_random_seed(0)
    assert first == sample() != sample()


@both_tasks
def test_the_context_length(pair, task):
    model, long = pair(task)[0], "very " * 40 + "good"
    with pytest.raises(ValueError, match="context length of 40"):
        model.generate(["a", long], 4)
    with pytest.raises(ValueError, match="context length of 40"):
        model.generate("a", 40)
    kept = "very " * (35 if task == "causal_lm" else 38)
    assert model.generate(long, 4, truncate=True) == model.generate(
        kept + "good" * (task == "causal_lm"), 4, truncate=True
    )
    assert model.generate([]) == []
    assert model.generate(["", "very " * 36])[0] == model.generate("")


@pytest.mark.slow
def test_seq2seq_learns_pairs_and_keeps_them_in_a_file(tmp_path):
    model, (x, y) = tiny_model("seq2seq", dropout=0, num_layers=1), examples("seq2seq", 64)
    model.compile(learning_rate=0.02)
    model.fit(list(zip(x, y, strict=True)), batch_size=16, epochs=40, verbose=0)
    assert model.generate(x) == [target.replace(" !", "!") for target in y]
    exported = load_tflite(export_tflite(model, tmp_path / "m.tflite").path)
    assert exported.generate(x[:3], num_beams=2) == model.generate(x[:3], num_beams=2)


@pytest.mark.slow
def test_max_length_and_long_text_are_about_the_source():
    model = tiny_model("seq2seq", max_length=6, long_text="tail")
    (target,) = model.text_task.rows(["ann"], ["a b c d e f g h"], None, None, "fit").targets
    assert model.tokenizer.decode(target) == "a b c d"
    model.options["generation"] = {"eos_token_id": [], "no_repeat_ngram_size": 1}
    assert len(model.generate("ann", 30)) > 20


@pytest.mark.slow
def test_a_language_model_learns_every_token_of_a_long_text_and_where_it_ends():
    model = tiny_model("causal_lm", dropout=0, num_layers=1, max_length=12)
    text = " ".join("abcdefghijklmnopqrstuvwxyz")
    rows = model.text_task.rows([text], None, None, None, "fit")
    assert (
        np.concatenate(rows.targets).tolist()
        == model.tokenizer.limited(99)(text)["token_ids"][0, 1:].tolist()
    )
    model.compile(learning_rate=0.02)
    model.fit(["ann lives in rome", "bob lives in paris"] * 8, epochs=60, verbose=0)
    assert model.generate(["ann", "bob lives"]) == [" lives in rome", " in paris"]


@pytest.mark.parametrize(("task", "shape"), [("seq2seq", {}), ("pretraining", XLNET)])
@pytest.mark.slow
def test_recomputing_gives_the_same_gradients(task, shape):
    models = [tiny_model(task, recompute=recompute, **shape) for recompute in (False, True)]
    for model in models:
        model.compile(keras.optimizers.SGD(0.1))
        model.train_on_batch(*examples(task, 4))
    assert_close(*(model.get_weights() for model in models))


@pytest.mark.slow
def test_zero_shot_is_transformers_pipeline(tmp_path):
    labels = ["contradiction", "neutral", "entailment"]
    model = tiny_model(labels=labels, hidden_head=True, **SHAPES["seq2seq"])
    model.save_pretrained(tmp_path)
    pipeline = transformers.pipeline("zero-shot-classification", tmp_path)
    for multi_label in (False, True):
        results = model.zero_shot(
            PROMPTS, ["film", "a plot"], template="it is {}", multi_label=multi_label
        )
        theirs = pipeline(
            PROMPTS, ["film", "a plot"], hypothesis_template="it is {}", multi_label=multi_label
        )
        for result, expected in zip(results, theirs, strict=True):
            assert result.scores == pytest.approx(
                dict(zip(expected["labels"], expected["scores"], strict=True)), abs=1e-5
            )
    with pytest.raises(ValueError, match="include entailment"):
        tiny_model().zero_shot("a film", ["good", "bad"])
