"""Files that take text give the Keras model's results, in bare LiteRT and in `load_tflite`."""

import dataclasses
import json
import zipfile

import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from tokenizers import pre_tokenizers

from bert_blocks.text import offsets
from keras_bert_blocks import Distiller, Tokenizer, build_bert, export_tflite, load_tflite
from keras_bert_blocks.graph_tokenizer import spans, tokenizing
from tests.export.tflite.common import (
    LONG,
    READERS,
    SHORT,
    TAGGERS,
    parsed,
    signature,
    wide_model,
)
from tests.graph_tokenizer.common import AWKWARD, padded, random_texts
from tests.helpers import FIXTURES, assert_close, examples, tiny_tokenizer
from tests.sweeps import sweep

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*truncated", "ignore:.*cannot read", "ignore:The first text of a pair"
)

MAX_BYTES = 768
TEXTS = [SHORT, LONG, *(x for x in AWKWARD + random_texts(60) if len(x.encode()) < MAX_BYTES)]
PAIRS = list(zip(TEXTS[::-1], TEXTS, strict=True))


@pytest.fixture
def text_file(exported):
    return lambda task, quantization=None, **options: exported(
        task, quantization, inputs="text", **options
    )


def run_bare(path, texts):
    run = signature(path)
    for text in texts:
        parts = text if isinstance(text, tuple) else (text,)
        yield run(
            **{k: padded(x, MAX_BYTES) for k, x in zip(("text", "text_pair"), parts, strict=False)}
        )


def in_bytes(text, span):
    return [len(text[:offset].encode()) for offset in (span.start, span.end)]


def assert_same_results(found, expected):
    """Results of `tag` or `answer`, whose scores may be rounded differently."""
    ours, theirs = ([dataclasses.replace(x, score=0) for x in each] for each in (found, expected))
    assert ours == theirs
    assert [x.score for x in found] == pytest.approx([x.score for x in expected], abs=1e-4)


def test_a_classifier_in_bare_litert(text_file):
    model, report = text_file("classification", long_text="tail")
    outputs = list(run_bare(report.path, TEXTS))
    expected = keras.ops.softmax(model.predict(TEXTS, verbose=0))
    assert_close(np.concatenate([x["scores"] for x in outputs]), expected)
    too_long = [len(model.tokenizer.tokenize(text)) > model.max_length - 2 for text in TEXTS]
    assert [x["truncated"].tolist() for x in outputs] == [[int(x)] for x in too_long]
    assert (report.max_bytes, report.misread, report.mediapipe) == (MAX_BYTES, (), None)
    assert "text of up to 768 bytes" in str(report)


def test_fixed_shapes_builtin_ops_and_the_names_beside_the_file(text_file):
    _, report = text_file("token_classification", long_text="head")
    run = signature(report.path)
    details = run.get_input_details() | run.get_output_details()
    assert {k: (x["dtype"], x["shape_signature"].tolist()) for k, x in details.items()} == {
        "text": (np.uint8, [MAX_BYTES]),
        "spans": (np.int32, [46, 3]),
        "span_scores": (np.float32, [46]),
        "truncated": (np.int32, [1]),
        "text_tokens": (np.int32, [4, 256]),
        "logits": (np.float32, [1, 48, 5]),
    }
    in_order = [x["name"] for x in Interpreter(str(report.path)).get_output_details()]
    assert in_order[:3] == ["spans", "span_scores", "truncated"]  # Apps may read them by position.
    codes = parsed(report.path).operatorCodes
    assert all(code.builtinCode != schema.BuiltinOperator.CUSTOM for code in codes)
    names = json.loads(report.path.with_name("model.labels.json").read_bytes())
    assert (names["max_bytes"], names["entity_types"]) == (MAX_BYTES, ["PER", "LOC"])
    with zipfile.ZipFile(report.path) as archive:
        assert archive.read("entity_types.txt") == b"PER\nLOC\n"
        assert json.loads(archive.read("bert_blocks.json"))["format_version"] == 4


@pytest.mark.parametrize(
    ("quantization", "inputs", "version"),
    [(None, "text", (2, 12)), ("int8", "text", (2, 12)), ("int8", "ids", (2, 12))],
)
def test_the_oldest_runtime_is_recorded(exported, quantization, inputs, version):
    task, options = (
        ("classification", {"long_text": "tail"}) if inputs == "text" else ("embedding", {})
    )
    model = parsed(exported(task, quantization, inputs=inputs, **options)[1].path)
    (entry,) = (x for x in model.metadata if x.name == b"min_runtime_version")
    assert tuple(map(int, bytes(model.buffers[entry.buffer].data).split(b".")[:2])) == version


@pytest.mark.parametrize("long_text", sweep(["head", "both", "tail"], quick=["head"]))
def test_entities(text_file, long_text):
    model, report = text_file("token_classification", long_text=long_text, **TAGGERS[long_text])
    types = json.loads(report.path.with_name("model.labels.json").read_bytes())["entity_types"]
    expected = model.tag(TEXTS)
    assert sum(map(len, expected)) > 200
    for text, outputs, entities in zip(TEXTS, run_bare(report.path, TEXTS), expected, strict=True):
        rows = [[*in_bytes(text, x), types.index(x.label)] for x in entities]
        assert outputs["spans"].tolist() == rows + [[-1] * 3] * (46 - len(rows)), text
    found = load_tflite(report.path).tag(TEXTS)
    assert_same_results(*([x for row in rows for x in row] for rows in (found, expected)))


@pytest.mark.slow
def test_a_sample_whose_offsets_python_gets_wrong_only_warns(tmp_path, monkeypatch):
    """The tokenizers library's offsets slip if it drops a text's first character."""
    tokenizer = Tokenizer.from_pretrained("albert-base")
    options = {"vocabulary_size": tokenizer.vocabulary_size, "long_text": "head"}
    model = wide_model("token_classification", tokenizer=tokenizer, **options)
    monkeypatch.setattr(offsets, "mend_offsets", lambda *_: None)
    slipping = ["\x01\x02Ann lives in Rome, and Bob in Paris."]
    with pytest.warns(UserWarning, match="differently from Python"):
        report = export_tflite(model, tmp_path / "m.tflite", inputs="text", sample_texts=slipping)
    assert list(report.misread) == slipping


def test_a_taggers_words_and_report(text_file):
    model, report = text_file("token_classification", long_text="head")
    loaded, (words, tags) = load_tflite(report.path), examples("token_classification")
    texts = [" ".join(row) for row in words]
    spans = [entities[::2] for entities in model.tag(texts)]
    for x, y in [(words, tags), (words, model.tag_words(words)), (texts, spans)]:
        found, expected = loaded.report(x, y), model.report(x, y)
        for name in ("precision", "recall", "f1", "per_class", "confused_pairs"):
            assert found[name] == expected[name]
        doubted = ({row["index"] for row in r["likely_mislabelled"]} for r in (found, expected))
        assert set.__eq__(*doubted)


@pytest.mark.slow
def test_intents_with_slots(tmp_path):
    model, path = wide_model("intent_slots", long_text="head"), tmp_path / "m.tflite"
    export_tflite(model, path, inputs="text")
    assert set(next(run_bare(path, [SHORT]))) >= {"scores", "spans", "span_scores", "truncated"}
    names = json.loads((tmp_path / "m.labels.json").read_bytes())
    assert (names["labels"], names["entity_types"]) == (model.labels["intents"], ["PER", "LOC"])
    loaded, (x, y) = load_tflite(path), examples("intent_slots")
    for found, expected in zip(loaded.parse(TEXTS), model.parse(TEXTS), strict=True):
        assert found.scores == pytest.approx(expected.scores, abs=1e-5)
        assert_same_results(found.entities, expected.entities)
    found, expected = loaded.report(x, y), model.report(x, y)
    for name in ("intent_accuracy", "slot_f1", "exact_match"):
        assert found[name] == expected[name]


@pytest.mark.parametrize("long_text", ["head", "tail"])
@pytest.mark.slow
def test_answers(text_file, long_text):
    model, report = text_file("question_answering", long_text=long_text, **READERS[long_text])
    expected, loaded = model.answer(PAIRS), load_tflite(report.path)
    assert {bool(answer.text) for answer in expected} == {False, True}
    for text, outputs, answer in zip(TEXTS, run_bare(report.path, PAIRS), expected, strict=True):
        assert outputs["spans"].tolist() == [
            [*in_bytes(text, answer), 0] if answer.text else [-1] * 3
        ]
    assert_same_results(loaded.answer(PAIRS), expected)
    x, y = examples("question_answering")
    assert loaded.report(x, y) == model.report(x, y)


def test_any_bytes_give_spans_inside_the_text(text_file):
    _, report = text_file("token_classification", long_text="head")
    random = np.random.default_rng(0)
    texts = [random.bytes(size) + b"a" for size in [*range(40), MAX_BYTES - 1]]
    texts += [b"", b"a " + "中".encode()[:2], b"a" + "中".encode() * MAX_BYTES, b"\xff" * MAX_BYTES]
    texts += [b"\xffids" + text for text in texts[:40]]  # Requests with any count and ids.
    for text, outputs in zip(texts, run_bare(report.path, texts), strict=True):
        edges = outputs["spans"][outputs["spans"][:, 0] >= 0, :2].ravel().tolist()
        assert edges == sorted(edges) and max(edges, default=0) <= min(len(text), MAX_BYTES)
        assert np.isfinite(outputs["span_scores"]).all()
        assert outputs["truncated"] or len(text) < MAX_BYTES


def test_load_tflite_warns_once_and_refuses_what_the_file_does_not_take(text_file):
    model, report = text_file("classification", "int8", long_text="tail")
    loaded, (x, y) = load_tflite(report.path), examples("classification")
    with pytest.warns(UserWarning, match="A text was truncated") as caught:
        results = loaded.classify([LONG, LONG, "lone \ud83d"])
    assert len(caught) == 1
    assert results[0].score == pytest.approx(model.classify(LONG).score, abs=0.02)
    assert loaded.report(x, y)["accuracy"] == model.report(x, y)["accuracy"]
    assert loaded.predict([]).shape == (0, 2)
    with pytest.raises(ValueError, match="takes single texts"):
        loaded.classify(("a", "b"))
    with pytest.raises(ValueError, match="This file takes text"):
        loaded.predict(model.tokenizer(x))


@pytest.mark.filterwarnings("ignore:The model is undertrained")
@pytest.mark.slow
def test_a_classifier_that_learnt_pairs_and_familiarity(tmp_path):
    model, (x, y) = wide_model("classification", pooling="mean"), examples("classification", 32)
    pairs = list(zip(x, x[::-1], strict=True))
    model.fit(pairs, y, epochs="auto", verbose=0)
    export_tflite(model, tmp_path / "m.tflite", inputs="text")
    found = list(run_bare(tmp_path / "m.tflite", pairs))
    expected = np.array([[result.familiarity] for result in model.classify(pairs)])
    assert np.ptp(expected) > 0.2
    assert_close(np.array([outputs["familiarity"] for outputs in found]), expected, atol=1e-3)


@pytest.mark.slow
def test_saved_and_distilled_models_remember_pairs(tmp_path):
    model, student, path = wide_model("regression"), wide_model("regression"), tmp_path / "m.tflite"
    model.fit(PAIRS[:2], [0.0, 1.0], verbose=0)
    Distiller(model, student).fit(PAIRS[:2], verbose=0)
    model.save(tmp_path / "m.keras")
    model.save_pretrained(tmp_path / "m")
    loaded = [build_bert(tmp_path / name, task="auto") for name in ("m.keras", "m")]
    assert [x.fit_record.on_pairs for x in (*loaded, student)] == [True] * 3
    assert not build_bert(model, task="classification", labels=2).fit_record.on_pairs

    export_tflite(loaded[0], path, inputs="text")
    assert set(signature(path).get_input_details()) == {"text", "text_pair"}
    with pytest.warns(UserWarning, match="learnt from pairs"):
        report = export_tflite(loaded[1], path, inputs="text", sample_texts=[SHORT])
    assert "takes single texts" in str(report)


@pytest.mark.slow
def test_pairs_follow_the_samples_and_the_length_is_a_limit(tmp_path):
    model, path = wide_model("regression", max_length=12), tmp_path / "m.tflite"
    longer = wide_model("regression")
    export_tflite(longer, path, inputs="text", sample_texts=PAIRS[:3], sequence_length=12)
    pairs = [pair for pair in PAIRS if max(len(x.encode()) for x in pair) < 12 * 16]
    assert_close(load_tflite(path).predict(pairs), model.predict(pairs, verbose=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "options"),
    [("embedding", {"long_text": "both"}), ("multi_label", {"quantization": "float16"})],
)
def test_other_tasks(text_file, task, options):
    model, report = text_file(task, **options)
    loaded, (x, y) = load_tflite(report.path), examples(task)
    assert_close(loaded.predict(TEXTS), model.predict(TEXTS, verbose=0), atol=0.01)
    found, expected = loaded.report(x, y), model.report(x, y)
    assert found.keys() == expected.keys()
    figures = {name: value for name, value in expected.items() if isinstance(value, float)}
    assert {name: found[name] for name in figures} == pytest.approx(figures, abs=0.02)


@pytest.mark.slow
def test_a_model_of_ones_own(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    tokens = keras.layers.Embedding(99, 4)(ids)
    model = keras.Model(ids, {"each": tokens, "mean": keras.ops.mean(tokens, axis=1)})
    tokenizer, path = tiny_tokenizer(), tmp_path / "m.tflite"
    with pytest.raises(ValueError, match="`each` grows with the text"):
        export_tflite(model, path, inputs="text", tokenizer=tokenizer)
    export_tflite(model, path, inputs="text", tokenizer=tokenizer, sequence_length=8)
    expected = model(tokenizer.pad(tokenizer.encode([SHORT, ""]), 8)["token_ids"])
    assert_close(load_tflite(path).predict([SHORT, ""]), expected)
    assert load_tflite(path).predict([])["each"].shape == (0, 8, 4)


def test_what_cannot_take_text_is_refused(tmp_path):
    digits = wide_model("classification")
    digits.tokenizer.backend.pre_tokenizer = pre_tokenizers.Digits()
    for model, inputs, message in [
        (digits, "text", "pre-tokenizer: .*Digits"),
        (digits, "strings", "Unknown `inputs`"),
        (wide_model("masked_lm"), "text", "outputs for each token"),
        (wide_model("regression", tokenizer=None), "text", "has no tokenizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            export_tflite(model, tmp_path / "m.tflite", inputs=inputs)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.usefixtures("every_character")
def test_characters_that_are_read_differently_are_listed(tmp_path, monkeypatch):
    def normalize(text, spec):
        return real(text, {"type": "Sequence", "normalizers": [mistake, spec]})

    real = tokenizing.normalize
    mistake = {"type": "Replace", "pattern": {"String": "ë"}, "content": "中"}
    monkeypatch.setattr(tokenizing, "normalize", normalize)
    with pytest.warns(UserWarning, match="reads 2 characters or texts differently"):
        report = export_tflite(wide_model("regression"), tmp_path / "m.tflite", inputs="text")
    assert report.misread[0] == "ë" and "Zoë" in report.misread[1]
    assert r"read differently    '\xeb'" in str(report)


@pytest.mark.slow
def test_a_graph_that_decodes_wrongly_is_not_written(tmp_path, monkeypatch):
    real = spans._find_words
    monkeypatch.setattr(spans, "_find_words", lambda places, by_token: real(places, not by_token))
    with pytest.raises(ValueError, match=r"the graph finds .* and Python"):
        export_tflite(wide_model("token_classification"), tmp_path / "m.tflite", inputs="text")
    assert not list(tmp_path.iterdir())


def test_a_file_of_the_second_format_still_opens():
    expected = json.loads((FIXTURES / "format_2/outputs.json").read_bytes())
    found = load_tflite(FIXTURES / "format_2/tagger.tflite").tag(expected["text"])
    assert [[x.start, x.end, x.label] for x in found] == expected["entities"]


def test_a_tagger_of_the_second_format_works_from_its_spans():
    expected = json.loads((FIXTURES / "format_2/outputs.json").read_bytes())
    loaded, texts = load_tflite(FIXTURES / "format_2/tagger.tflite"), [expected["text"]]
    assert loaded.report(texts, [expected["entities"]])["f1"] == 1
    assert len(loaded.tag_words(SHORT.split())) == 4
    with pytest.raises(ValueError, match="gives spans, not the logits"):
        loaded.predict(texts)
