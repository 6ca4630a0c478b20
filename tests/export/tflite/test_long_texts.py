"""Exports give the Keras model's answer for a text of any length, in every `long_text` mode."""

import dataclasses
import itertools
import json

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from bert_blocks.cli.commands import main
from bert_blocks.runtime import bundle
from keras_bert_blocks import Tokenizer, export_saved_model, export_tflite, load_tflite
from tests.export.tflite.common import (
    READERS,
    SHORT,
    TAGGERS,
    assert_same,
    signature,
    wide_model,
)
from tests.graph_tokenizer.common import AWKWARD, padded, random_texts
from tests.helpers import FIXTURES, WORDS, XLNET, assert_close
from tests.sweeps import sweep

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*truncated", "ignore:.*cannot read", "ignore:The first text of a pair"
)
slow = pytest.mark.slow
MAX_BYTES = 768
# The unknown words make several tokens each, so windows and cuts fall inside words.
PIECES = [*WORDS.split(), "Hamburg", "extraordinarily", "Zoë", "中文", ",", "?", "\n", "€5"]


def story(words, seed=0):
    return " ".join(np.random.default_rng([seed, words]).choice(PIECES, words))


#: Short; too long for the model; too long for the buffer; and with few tokens for its bytes.
TEXTS = [SHORT, "", story(60), story(400), story(1440)]
TEXTS += [f"ann {' ' * 3000} lives in {'x' * 2500} rome{' ' * 900}{story(30)}"]
#: Emoji that touch words, and the nearest that a text comes to the marker of a request.
TEXTS += [story(200).replace("ann ", "ann😀").replace(" in", "👍🏽in"), "ÿids\x01\0\0\0 ann"]
PAIRS = [("who ?", text) for text in TEXTS] + [(story(300), story(200)), (story(200), SHORT)]


def text_file(exported, task, long_text, **options):
    model, report = exported(task, inputs="text", long_text=long_text, **options)
    return model, load_tflite(report.path)


@pytest.mark.parametrize(
    ("task", "long_text", "options"),
    [
        ("classification", "tail", {}),
        pytest.param("classification", "windows", {}, marks=slow),
        pytest.param("classification", "head", {}, marks=slow),
        pytest.param("classification", "both", {}, marks=slow),
        pytest.param("classification", "windows", XLNET, marks=slow),
        pytest.param("multi_label", "windows", {"window_overlap": 0}, marks=slow),
    ],
)
def test_classifiers(exported, task, long_text, options):
    model, loaded = text_file(exported, task, long_text, **options)
    assert_same(loaded.classify(TEXTS), model.classify(TEXTS))


@slow
def test_an_embedder(exported):
    model, loaded = text_file(exported, "embedding", "both")
    assert_close(loaded.embed(TEXTS), model.embed(TEXTS), 1e-4)


@pytest.mark.parametrize("long_text", ["both", "windows"])
@slow
def test_pairs(tmp_path, long_text):
    model, path = wide_model("regression", long_text=long_text), tmp_path / "m.tflite"
    export_tflite(model, path, inputs="text", sample_texts=PAIRS[:1])
    assert_close(load_tflite(path).predict(PAIRS), model.predict(PAIRS, verbose=0), 1e-4)


@pytest.mark.parametrize("long_text", sweep(TAGGERS, quick=["windows"]))
def test_taggers(exported, long_text):
    model, loaded = text_file(exported, "token_classification", long_text, **TAGGERS[long_text])
    expected = model.tag(TEXTS)
    assert len(expected[4]) > (200 if long_text == "windows" else 3)
    assert_same(loaded.tag(TEXTS), expected)
    words = story(400).split()
    assert loaded.tag_words(words) == model.tag_words(words)
    assert_close(loaded.predict(TEXTS), model.predict(TEXTS, verbose=0), 1e-4)


@pytest.mark.parametrize("long_text", sweep(READERS, quick=["windows"]))
def test_answers(exported, long_text):
    model, loaded = text_file(exported, "question_answering", long_text, **READERS[long_text])
    for allow_none in (False, True):
        found, expected = (x.answer(PAIRS, allow_no_answer=allow_none) for x in (loaded, model))
        assert_same(found, expected)


@pytest.mark.filterwarnings("ignore:The model is undertrained")
@slow
def test_intents_slots_and_familiarity(tmp_path):
    model = wide_model("intent_slots", pooling="mean")
    words = [story(20, seed).split() for seed in range(32)]
    targets = [(["ask", "tell"]["?" in row], ["O"] * len(row)) for row in words]
    model.fit(words, targets, epochs="auto", verbose=0)
    expected = model.parse(TEXTS)
    assert 0 < expected[4].familiarity < 1
    assert "ann" in model.tokenizer.tokenize("ann😀")
    export_tflite(model, tmp_path / "m.tflite", inputs="text")
    assert_same(load_tflite(tmp_path / "m.tflite").parse(TEXTS), expected, 1e-3)
    outputs = served(model, tmp_path, text=TEXTS)
    assert_close(outputs["familiarity"], np.array([x.familiarity for x in expected]), 1e-3)
    assert_close(outputs["scores"], np.array([list(x.scores.values()) for x in expected]), 1e-4)


def test_the_command(exported, tmp_path, capsys):
    model, report = exported("classification", inputs="text", long_text="tail")
    (tmp_path / "texts.jsonl").write_text(json.dumps({"text": story(400)}))
    assert main(["predict", str(report.path), str(tmp_path / "texts.jsonl"), "--json"]) == 0
    assert_same(json.loads(capsys.readouterr().out)["score"], model.classify(story(400)).score)


def test_an_app_gets_the_tail_in_one_call(exported):
    model, report = exported("classification", inputs="text", long_text="tail")
    names = json.loads(report.path.with_name("model.labels.json").read_bytes())
    assert names["long_text"] == "tail"
    for text in (story(60), story(400)):
        data = text.encode()[-names["max_bytes"] :].ljust(names["max_bytes"], b"\0")
        outputs = signature(report.path)(text=np.frombuffer(data, "uint8"))
        assert outputs["truncated"]
        assert_same(outputs["scores"][0].tolist(), list(model.classify(text).scores.values()))


def test_a_request_as_the_manual_describes_it(exported):
    model, report = exported("token_classification", inputs="text", long_text="windows")
    ids = model.tokenizer([SHORT])["token_ids"]
    data = b"\xffids" + np.array([4, *ids[0, 1:-1]], "<i4").tobytes() + "中 ann, Zoë".encode()
    outputs = signature(report.path)(text=np.frombuffer(data.ljust(MAX_BYTES, b"\0"), "uint8"))
    assert_close(outputs["logits"][:, :6], model({"token_ids": ids}), 1e-4)
    assert (outputs["spans"] == -1).all()
    tokens = [model.tokenizer.token_to_id(x) for x in ("中", "ann", ",", "z", "##o", "##e")]
    starts, ends, words = [0, 2, 5, 7, 8, 9], [1, 5, 6, 8, 9, 10], [0, 1, 2, 3, 3, 3]
    assert outputs["text_tokens"][:, :6].tolist() == [tokens, starts, ends, words]
    assert (outputs["text_tokens"][0, 6:] == -1).all()


def test_any_requests_give_finite_outputs_and_no_spans(exported):
    """Counts and ids may be out of range, and the other buffer may hold anything."""
    _, report = exported("question_answering", inputs="text", long_text="windows")
    run, random = signature(report.path), np.random.default_rng(0)
    tails = [b"", b"\xff" * MAX_BYTES, *(random.bytes(size) for size in (1, 4, 9, MAX_BYTES))]
    tails += [np.array(x, "<i4").tobytes() for x in ([48, *[7] * 48], [2, -1, 2**31 - 1], [0])]
    requests = [b"\xffids" + tail for tail in tails]
    for pair in itertools.product(requests, [*requests, b"", SHORT.encode()]):
        buffers = [np.frombuffer(x[:MAX_BYTES].ljust(MAX_BYTES, b"\0"), "uint8") for x in pair]
        outputs = run(text=buffers[0], text_pair=buffers[1])
        assert all(np.isfinite(values).all() for values in outputs.values())
        assert (outputs["spans"] == -1).all()


RUNS = st.tuples(
    st.sampled_from([*PIECES, " ", "x", "中", "ann ", "[SEP]", "é"]), st.integers(1, 300)
)


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(RUNS, max_size=8))
def test_a_text_read_in_parts_has_the_tokens_of_the_whole(exported, runs):
    model, loaded = text_file(exported, "token_classification", "windows")
    text = "".join(piece * count for piece, count in runs)
    ours, theirs = (x.text_task.read([text])[0] for x in (loaded, model))
    assert ours.tokens.token_ids.tolist() == theirs.tokens.token_ids.tolist()
    assert_close(list(ours.words), list(theirs.words), 0)


@slow
@pytest.mark.usefixtures("every_character")
@pytest.mark.parametrize(
    "preset", ["bert-base-cased", "albert-base", "roberta-base", "minilm-multilingual"]
)
def test_real_tokenizers_on_awkward_texts_and_long_english_and_chinese(tmp_path, data_dir, preset):
    tokenizer = Tokenizer.from_pretrained(preset)
    shape = {"tokenizer": tokenizer, "vocabulary_size": tokenizer.vocabulary_size, "hidden_dim": 4}
    model = wide_model("token_classification", **shape)
    path = export_tflite(model, tmp_path / "m.tflite", inputs="text").path
    texts = list(TEXTS[:5])
    for language, separator in (("en", "\n\n"), ("zh", "")):
        articles = json.loads((data_dir / f"xquad/{language}.json").read_bytes())["data"][:8]
        texts += [separator.join(x["context"] for x in each["paragraphs"]) for each in articles]
    assert_same(load_tflite(path).tag(texts), model.tag(texts))

    # `load_tflite` decodes in Python, but an app reads the spans that the graph has decoded.
    run, texts, compared = signature(path), AWKWARD + random_texts(560, seed=1), 0
    for text, entities in zip(texts, model.tag(texts), strict=True):
        outputs = run(text=padded(text, MAX_BYTES))
        if not outputs["truncated"]:
            assert_same_spans({name: x[None] for name, x in outputs.items()}, [text], [entities])
            compared += len(entities)
    assert compared > 500


def test_a_released_tagger_finds_entities_to_the_end_of_a_long_text():
    loaded, text = load_tflite(FIXTURES / "format_2/tagger.tflite"), story(1440)
    entities = loaded.tag(text)
    assert all(a.end <= b.start for a, b in itertools.pairwise(entities))
    tenths = np.bincount([10 * x.start // len(text) for x in entities], minlength=10)
    assert tenths.min() > tenths.mean() / 2 > 2


def test_a_released_tagger_reads_all_of_a_text_without_spaces():
    loaded = load_tflite(FIXTURES / "format_2/tagger.tflite")
    tenths = np.bincount([x.start // 60 for x in loaded.tag("中文," * 200)], minlength=10)
    assert tenths.min() > 0


def test_a_released_reader_keeps_a_short_context_whole_after_a_long_question(exported, tmp_path):
    """A file whose settings have no template is run as one of format 2."""
    model, report = exported("question_answering", inputs="text", long_text="windows")
    content, settings, _ = bundle.read(report.path)
    settings = dataclasses.replace(settings, template=None)
    bundle.write(tmp_path / "m.tflite", content, {}, settings, None)
    pairs = [(story(60, seed), f"{SHORT} , and ann lives in paris") for seed in range(8)]
    assert_same(load_tflite(tmp_path / "m.tflite").answer(pairs), model.answer(pairs))


def served(model, folder, signature="serving_default", **texts):
    loaded = tf.saved_model.load(export_saved_model(model, folder / "saved"))
    call = loaded.signatures[signature]
    assert not any(len(x) for x in call(**dict.fromkeys(texts, tf.zeros([0], "string"))).values())
    return {k: x.numpy() for k, x in call(**{k: tf.constant(x) for k, x in texts.items()}).items()}


def assert_same_spans(outputs, texts, expected):
    for row, (text, spans) in enumerate(zip(texts, expected, strict=True)):
        found = outputs["spans"][row, outputs["spans"][row, :, 0] >= 0, :2].tolist()
        assert found == [[len(text[:n].encode()) for n in (x.start, x.end)] for x in spans]
        assert_same(outputs["span_scores"][row, : len(spans)].tolist(), [x.score for x in spans])


@slow
@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("classification", {"long_text": "windows"}),
        ("multi_label", {"long_text": "windows", "window_overlap": 5}),
    ],
)
def test_a_saved_classifier(tmp_path, task, options):
    model, (firsts, seconds) = wide_model(task, **options), zip(*PAIRS, strict=True)
    outputs = served(model, tmp_path, "pairs", text=firsts, text_pair=seconds)
    expected = [list(x.scores.values()) for x in model.classify(PAIRS)]
    assert_close(outputs["scores"], np.array(expected), 1e-4)


@pytest.mark.parametrize("shape", [{}, pytest.param(XLNET, marks=slow)])
def test_a_saved_tagger(tmp_path, shape):
    model = wide_model("token_classification", **shape)
    outputs = served(model, tmp_path, text=TEXTS)
    assert_same_spans(outputs, TEXTS, model.tag(TEXTS))
    assert_close(outputs["logits"], model.predict(TEXTS, verbose=0), 1e-4)


@pytest.mark.parametrize("allow_none", [True, False])
@slow
def test_saved_answers(tmp_path, allow_none):
    model = wide_model("question_answering", allow_no_answer=allow_none)
    questions, contexts = zip(*PAIRS, strict=True)
    outputs = served(model, tmp_path, question=questions, context=contexts)
    expected = model.answer(PAIRS)
    assert {bool(x.text) for x in expected} == {False, True}
    assert_same_spans(outputs, contexts, [[x] if x.text else [] for x in expected])
    assert_same(outputs["span_scores"][:, 0].tolist(), [x.score for x in expected])
