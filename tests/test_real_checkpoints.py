"""Published checkpoints against transformers' outputs and scores."""

import json

import numpy as np
import pytest
import transformers

from benchmarks.accuracy import PUBLISHED, measure
from keras_bert_blocks import Tokenizer, build_bert, read_examples
from tests import make_references as references
from tests.helpers import assert_close
from tests.reference import run_torch

pytestmark = pytest.mark.slow
every_checkpoint = pytest.mark.parametrize("preset", references.CHECKPOINTS)


def expected(preset):
    return json.loads(references.PATH.read_text())[preset]


def ids_digest(preset, texts):
    encodings = Tokenizer.from_pretrained(preset).limited(10_000).encode(texts)
    return references.digest([encoding.token_ids.tolist() for encoding in encodings])


@every_checkpoint
def test_hidden_states_fill_mask_and_awkward_strings(preset):
    model, reference = build_bert(preset, task="masked_lm"), expected(preset)
    states = references.hidden_states(model)[::2, :, references.COLUMNS]
    assert_close(states, np.array(reference["hidden_states"]), 1e-4)
    (candidates,) = model.fill_mask(references.MASKED)
    assert [c.token_id for c in candidates] == reference["top_five"]
    assert [c.score for c in candidates] == pytest.approx(reference["probabilities"], abs=1e-4)
    assert ids_digest(preset, references.corpus("awkward")) == reference["ids"]["awkward"]


@every_checkpoint
def test_token_ids_on_xquad(preset, data_dir):
    for language in ("en", "zh"):
        assert (
            ids_digest(preset, references.corpus(language, data_dir))
            == expected(preset)["ids"][language]
        )


@pytest.mark.parametrize(
    ("name", "figure", "value", "within"),
    [
        ("sst2", "accuracy", 790 / 872, 1e-9),
        ("stsb", "spearman", 0.8672, 0.002),
    ],
)
def test_published_scores(data_dir, name, figure, value, within):
    assert measure(name, data_dir)[figure] == pytest.approx(value, abs=within)


def test_conll_tags_are_transformers(data_dir):
    """The F1 of the whole set takes minutes, and is left to benchmarks/accuracy.py."""
    name, sentences = (
        PUBLISHED["conll"][0],
        read_examples(data_dir / "conll2003/valid.txt").inputs[::50],
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs, expected = transformers.AutoModelForTokenClassification.from_pretrained(name), []
    for words in sentences:
        inputs = tokenizer(words, is_split_into_words=True, return_tensors="np")
        best = run_torch(theirs, inputs).logits[0].argmax(-1).tolist()
        firsts = [inputs.word_to_tokens(number).start for number in range(len(words))]
        expected.append([theirs.config.id2label[best[first]] for first in firsts])
    assert build_bert(name, task="auto").tag_words(sentences) == expected


def test_xquad_answers_are_transformers(data_dir):
    """The score on 300 questions takes minutes, and is left to benchmarks/accuracy.py."""
    name, pairs = PUBLISHED["xquad"][0], read_examples(data_dir / "xquad/en.json").inputs[:300:30]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs, expected = transformers.AutoModelForQuestionAnswering.from_pretrained(name), []
    for question, context in pairs:
        inputs = tokenizer(question, context, return_tensors="np")
        outputs = run_torch(theirs, {key: inputs[key] for key in ("input_ids", "attention_mask")})
        first, last = (int(x.argmax()) for x in (outputs.start_logits, outputs.end_logits))
        expected.append(
            context[inputs.token_to_chars(first).start : inputs.token_to_chars(last).end]
        )
    model = build_bert(name, task="auto", max_length=512)
    assert [model.answer(*pair).text for pair in pairs] == expected


def test_bert_tiny_learns_sst2(data_dir):
    assert measure("tiny-sst2", data_dir)["accuracy"] >= 0.80


def test_albert_knows_the_capital_of_france():
    model = build_bert("albert-base", task="masked_lm")
    best = model.fill_mask("the capital of france is [MASK] .")[0][0]
    assert (best.token.strip("▁ "), best.score) == ("paris", pytest.approx(0.64, abs=0.01))


def test_cross_encoder_scores():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [
        ("How tall is Everest?", text) for text in ("It stands 8,849 m high.", "Tea is a drink.")
    ]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        pairs, padding=True, return_tensors="np"
    )
    theirs = run_torch(
        transformers.AutoModelForSequenceClassification.from_pretrained(name), inputs
    )
    assert_close(
        build_bert(name, task="auto").predict(pairs, verbose=0), theirs.logits.numpy(), 1e-3
    )


def test_the_end_of_a_5000_word_text_is_read():
    filler = "The morning was quiet and a light rain kept falling. " * 500
    text = f"😀 今天下雨。 {filler}😀 你好。 The museum was founded by Clara Mendes in Lisbon."
    entities = build_bert(PUBLISHED["conll"][0], task="auto").tag(text)
    found = [(text[e.start : e.end], e.label) for e in entities[-2:]]
    assert found == [("Clara Mendes", "PER"), ("Lisbon", "LOC")]
    answer = build_bert(PUBLISHED["xquad"][0], task="auto").answer("Who founded the museum?", text)
    assert answer.text == text[answer.start : answer.end] == "Clara Mendes"
