"""Spans come back as they were given, or there is a warning and the scores show it."""

import functools
import itertools
import warnings

import keras
import numpy as np
import pytest
import regex
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers

from bert_blocks.tasks import AnsweringTask, TaggingTask
from bert_blocks.tasks.shared.fit_record import FitRecord
from keras_bert_blocks import Tokenizer, build_bert, export_tflite, load_tflite
from tests.helpers import tiny_model

PIECES = ["take", "50", "mg", " ", " ", "-", "पु", "णे", "क्षि", "e\u0301", "\u0301", "น้ำ", "한", "北"]
PIECES += ["👩🏽‍🔬", "🇮🇳", "❤️", "\u200b", "\n"]
KINDS = ["wordpiece", "unigram", "bytes"]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join)


@functools.cache
def tokenizer(kind):
    """Small pieces, and normalizers that drop marks."""
    letters = sorted({*"".join(PIECES), *"वहगयाdaily", *"\u1112\u1161\u11ab", "take", "50", "mg"})
    if kind == "wordpiece":
        names = ["[PAD]", "[UNK]", *letters, *(f"##{letter}" for letter in letters)]
        model = models.WordPiece({name: n for n, name in enumerate(names)}, unk_token="[UNK]")
        steps = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    elif kind == "unigram":
        model = models.Unigram([(name, -1.0) for name in ["<unk>", "<pad>", "▁", *letters]], 0)
        dropping = normalizers.Sequence([normalizers.NFKD(), normalizers.StripAccents()])
        steps = dropping, pre_tokenizers.Metaspace()
    else:
        names = ["<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        model = models.BPE({name: n for n, name in enumerate(names)}, [])
        steps = normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = steps
    backend.post_processor = tokenizers.processors.BertProcessing(("</s>", 1), ("<s>", 0))
    return Tokenizer(backend)


class WithoutModel:
    def __init__(self, kind, labels=None, seed=0, max_length=24, **options):
        self.tokenizer, self.labels = tokenizer(kind).limited(max_length), labels
        self.max_length, self.options = max_length, self.task_class.check_options(options)
        self.fit_record = FitRecord()
        self.random = np.random.default_rng(seed)
        self.text_task = self.task_class(self)

    def __getattr__(self, name):
        return getattr(self.text_task, name)


class Tagger(WithoutModel):
    """Guesses until it is taught. Then it repeats the tags that it was taught."""

    task_class = TaggingTask
    taught = None

    def learn(self, x, y):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.taught = self.rows(x, y, None, None, "fit")
        return " ".join(str(warning.message) for warning in caught)

    def infer(self, rows, batch_size=None):
        tags = [self.random.integers(len(self.labels), size=len(row)) for row in rows.reads]
        if self.taught is not None:
            assert list(map(list, rows.reads)) == list(map(list, self.taught.reads))
            tags = self.taught.targets
        logits = {row: np.eye(len(self.labels))[each] for row, each in enumerate(tags)}
        return list(rows.merge(logits).values())


class Reader(WithoutModel):
    task_class = AnsweringTask

    def infer(self, rows, batch_size=None):
        logits = {row: self.random.normal(size=(2, size)) for row, size in enumerate(rows.lengths)}
        return list(rows.merge(logits).values())


def labels_for(letters, form="{0}-{1}", types=("DOSE", "UNIT")):
    return ["O", *itertools.starmap(form.format, itertools.product(letters, types))]


def spans_of(entities):
    return [(entity.start, entity.end, entity.label) for entity in entities]


@pytest.mark.parametrize("kind", KINDS)
@given(texts, st.integers(0, 99), st.sampled_from(["word", "token"]))
def test_nothing_starts_or_ends_inside_a_grapheme(kind, text, seed, unit):
    edges = {0, *(match.end() for match in regex.finditer(r"\X", text))}
    found = Tagger(kind, labels_for("BI"), seed, tag_unit=unit).tag(text)
    for each in [*found, Reader(kind, seed=seed).answer("take", text)]:
        assert {each.start, each.end} <= edges
        assert each.text == text[each.start : each.end]
    assert all(a.end <= b.start for a, b in itertools.pairwise(found))


@pytest.mark.filterwarnings("ignore:.* of the spans")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("letters", ["BI", "I", "B", "BIES", "BMES", "BILU"])
@given(texts, st.sampled_from(["{0}-{1}", "{0}_{1}", "{1}-{0}"]), st.data())
def test_spans_return_or_are_announced_and_missed(kind, letters, text, form, data):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)), min_size=2, max_size=5)))
    types = st.sampled_from(["DOSE", "UNIT", None])
    spans = [(*pair, label) for pair in itertools.pairwise(cuts) if (label := data.draw(types))]
    tagger = Tagger(kind, labels_for(letters, form))
    warning = tagger.learn([text], [spans])
    found = spans_of(tagger.tag(text))
    if lost := len(set(spans) - set(found)):
        assert warning.startswith(f"{lost} of the spans")
    else:
        assert (found, warning) == (spans, "")
    recall = (len(spans) - lost) / max(len(spans), 1)
    assert tagger.report([text], [spans])["recall"] == recall


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("labels", [labels_for("BI", "{1}_{0}"), labels_for("BMES")])
@pytest.mark.parametrize(
    ("text", "spans", "unit"),
    [
        ("वह पुणे गया", [(3, 7, "DOSE")], None),
        ("take 北北北 daily", [(5, 8, "DOSE")], None),
        ("take 50mg daily", [(5, 7, "DOSE"), (7, 9, "UNIT")], "token"),
    ],
)
def test_boundaries_that_the_tokenizer_has_are_honoured(kind, labels, text, spans, unit):
    tagger = Tagger(kind, labels)
    assert tagger.learn([text], [spans]) == ""
    assert spans_of(tagger.tag(text)) == spans
    assert tagger.options["tag_unit"] == unit or kind == "bytes"  # It parts digits from letters.


@pytest.mark.parametrize(
    ("options", "span"),
    [
        ({}, (5, 6, "DOSE")),
        ({"tag_unit": "word"}, (5, 7, "DOSE")),
        ({"long_text": "head", "max_length": 5}, (10, 14, "DOSE")),
    ],
)
def test_a_span_that_cannot_be_learnt_lowers_recall(options, span):
    tagger = Tagger("wordpiece", labels_for("BI"), **options)
    x, y = ["take 50mg take"], [[(0, 4, "UNIT"), span]]
    assert f"The first is {span} in `y[0]`" in tagger.learn(x, y)
    with pytest.warns(UserWarning, match="1 of the spans"):
        assert tagger.report(x, y)["recall"] == 0.5


@pytest.mark.parametrize("kind", KINDS)
def test_listed_words_keep_their_tags_when_read_by_token(kind):
    tagger = Tagger(kind, labels_for("BIES"), tag_unit="token")
    words, tags = ["50mg", "", "mg-mg", "50mg", "take"], ["S-DOSE", "O", "B-UNIT", "E-UNIT", "O"]
    tagger.learn([words], [tags])
    assert tagger.tag_words(words) == tags
    assert spans_of(tagger.tag(" ".join(words))) == [(0, 4, "DOSE"), (6, 16, "UNIT")]
    report = tagger.report([words], [tags])
    assert [report[name] for name in ("accuracy", "precision", "recall", "f1")] == [1] * 4


def test_unclear_labels_are_refused_until_they_are_renamed():
    model = tiny_model("token_classification", labels=["O", "B-PER", "I_PER"])
    for use in (lambda: model.tag("ann"), lambda: model.fit([["ann"]], [["B-PER"]])):
        with pytest.raises(ValueError, match="unclear"):
            use()
    model.labels = ["O", "B-PER", "I-PER"]
    assert {entity.label for entity in model.tag("ann bob lives in rome")} <= {"PER"}


@functools.cache
def trained():
    model = tiny_model(
        "token_classification",
        labels=labels_for("BI", "{0}_{1}"),
        tokenizer=tokenizer("wordpiece"),
        vocabulary_size=tokenizer("wordpiece").vocabulary_size,
        num_layers=1,
        dropout=0,
    )
    model.compile(learning_rate=0.02)
    model.fit([TEXT] * 40, [SPANS] * 40, batch_size=1, verbose=0)
    return model


TEXT, SPANS = "take 50mg पुणे", [(5, 7, "DOSE"), (7, 9, "UNIT"), (10, 14, "DOSE")]


@pytest.mark.slow
def test_a_model_learns_spans_inside_a_word_and_remembers_how(tmp_path):
    model = trained()
    assert spans_of(model.tag(TEXT)) == SPANS
    assert model.evaluate([TEXT], [SPANS], verbose=0, return_dict=True)["f1"] == 1
    model.save(tmp_path / "model.keras")
    model.save_pretrained(tmp_path / "folder")
    assert spans_of(keras.saving.load_model(tmp_path / "model.keras").tag(TEXT)) == SPANS
    assert spans_of(build_bert(tmp_path / "folder", task="auto").tag(TEXT)) == SPANS


@pytest.mark.slow
def test_so_does_its_tflite_file(tmp_path):
    export_tflite(trained(), tmp_path / "model.tflite")
    assert spans_of(load_tflite(tmp_path / "model.tflite").tag(TEXT)) == SPANS


def test_a_control_character_at_the_start_shifts_no_entity():
    tokenizer = Tokenizer.from_pretrained("albert-base")
    options = {"vocabulary_size": tokenizer.vocabulary_size, "labels": ["S-A", "S-B"]}
    model = tiny_model("token_classification", tokenizer=tokenizer, **options)
    assert [entity.text for entity in model.tag("\x01\x02Ann in Rome")] == ["Ann", "in", "Rome"]
