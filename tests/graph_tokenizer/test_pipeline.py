"""The graph gives the ids that the tokenizers library gives."""

import time
import unicodedata

import pytest
import tensorflow as tf
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, trainers

from bert_blocks.text.new_characters import with_characters_of
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.graph_tokenizer import TokenizerLayer
from tests.graph_tokenizer.common import STRINGS, differences, xquad

pytestmark = pytest.mark.filterwarnings("ignore:.*(truncated|cannot read)")

FAMILIES = ["bert-tiny", "albert-base", "roberta-base"]
OTHERS = ["bert-base-cased", "bert-base-chinese", "xlm-roberta-base"]
EDGES = [
    "[MASK][MASK] a  <mask>\n<mask></s>[SEP]",
    "<UNK>行 <PAD> ＜s＞",
    "1000 0000000 hahahaha .....",
    "a\u0301\u0323 \u0323\u0301\u302e\u0334",
    "\u0301",
    "²\u0301 \xa0\u0301 e\u0323\u0302 e\u0301\u200d\r\n",
    "\0\0a\0 \ufffe\U0010ffff",
]


@pytest.mark.parametrize(
    "preset", [*FAMILIES, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_awkward_strings(layer_for, preset):
    assert differences(layer_for(preset), STRINGS + EDGES) == []


@pytest.mark.slow
@pytest.mark.parametrize("preset", FAMILIES + OTHERS)
def test_xquad(layer_for, preset):
    if not (texts := xquad()):
        pytest.skip("Set BERT_BLOCKS_DATA to the folder that holds xquad/.")
    assert differences(layer_for(preset), texts) == []


def test_tensorflow_text_gives_the_same_ids(layer_for):
    """A second reference, which shares no code with the tokenizers library."""
    text = pytest.importorskip("tensorflow_text")
    layer = layer_for("bert-tiny")
    vocabulary = [layer.tokenizer.id_to_token(i) for i in range(layer.tokenizer.vocabulary_size)]
    ids = tf.range(len(vocabulary), dtype=tf.int64)
    table = tf.lookup.StaticVocabularyTable(tf.lookup.KeyValueTensorInitializer(vocabulary, ids), 1)
    texts = [
        "Unbearably naïve: it's 25% off, at £3.50!",
        "Höhere Überweisungen  prüfen\tbitte\n",
        "我想退款。Я хочу вернуть деньги",
        "no👎 (e-mail: a_b@c.de) hahahaha",
        "",
        # Unlike BERT's own code, it also folds characters such as "ß" and "²".
        *(x for x in xquad()[:200] if unicodedata.normalize("NFKC", x).casefold() == x.lower()),
    ]
    expected = text.BertTokenizer(table, lower_case=True).tokenize(texts).merge_dims(1, 2)
    batch = layer(texts)
    found = tf.ragged.boolean_mask(batch["token_ids"], batch["padding_mask"] > 0)[:, 1:-1]
    assert found.to_list() == expected[:, : layer.tokenizer.max_length - 2].to_list()


@pytest.mark.parametrize(
    "preset", ["bert-tiny", pytest.param("albert-base", marks=pytest.mark.slow)]
)
def test_a_vocabulary_that_training_has_changed(layer_for, preset):
    published = layer_for(preset).tokenizer
    tokenizer, _ = with_characters_of(published, ["no👎 straƍe"], published.vocabulary_size)
    texts = ["no👎", "😀Paris👍🏽straƍe", "25°C⟿x", *STRINGS, *EDGES]
    assert differences(TokenizerLayer(tokenizer), texts) == []


FRAGMENTS = st.characters(codec="utf-8") | st.sampled_from(
    [*" \n\xa0\0'`.0a▁é\u0301\u200d", "'s", "the", "##", "[MASK]", "<mask>", "<unk>"]
)


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(st.lists(st.lists(FRAGMENTS, max_size=20).map("".join), min_size=8, max_size=8))
@pytest.mark.slow
def test_any_text(layer_for, texts):
    for preset in FAMILIES:
        assert differences(layer_for(preset), texts) == []


@pytest.mark.parametrize("preset", FAMILIES)
def test_invalid_utf8_reads_as_replacement_characters(layer_for, preset):
    layer, broken = layer_for(preset), [b"caf\xe9 au lait", b"\xff", b"a\xff\xfeb", b"cut \xe4\xb8"]
    expected = layer.tokenizer([text.decode(errors="replace") for text in broken])
    assert (
        layer(tf.constant(broken))["token_ids"].numpy().tolist() == expected["token_ids"].tolist()
    )


@pytest.mark.parametrize("preset", FAMILIES)
def test_nothing_to_tokenize(layer_for, preset):
    layer = layer_for(preset)
    template = layer.tokenizer.template
    assert layer([""])["token_ids"].numpy().tolist() == [[*template.start, *template.end]]
    assert layer([])["token_ids"].shape == (0, 0)
    assert layer(([], []))["segment_ids"].shape == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("preset", FAMILIES)
def test_long_runs_take_linear_time(layer_for, preset):
    layer = layer_for(preset)
    layer(["warm up"])
    start = time.process_time()
    layer([unit * 200_000 for unit in ("a", " ", "中", "\u0301\u0323")])
    # About a second. A quadratic step takes over a minute.
    assert time.process_time() - start < 20


def trained(model, normalizer, pre_tokenizer):
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    options = {"vocab_size": 700, "special_tokens": ["[UNK]", "[PAD]"], "show_progress": False}
    trainer = {
        models.WordPiece: lambda: trainers.WordPieceTrainer(**options),
        models.Unigram: lambda: trainers.UnigramTrainer(unk_token="[UNK]", **options),
        models.BPE: lambda: trainers.BpeTrainer(**options),
    }[type(model)]()
    # Half of the strings, so that the rest bring unknown characters and bytes.
    backend.train_from_iterator([text[:40] for text in STRINGS[::2]], trainer)
    return backend


RECIPES = {
    "wordpiece that keeps accents": lambda: (
        models.WordPiece(unk_token="[UNK]"),
        normalizers.BertNormalizer(strip_accents=False, handle_chinese_chars=False),
        pre_tokenizers.BertPreTokenizer(),
    ),
    "wordpiece from parts": lambda: (
        models.WordPiece(unk_token="[UNK]", max_input_chars_per_word=8),
        normalizers.Sequence([normalizers.NFD(), normalizers.Lowercase()]),
        pre_tokenizers.Whitespace(),
    ),
    "unigram": lambda: (
        models.Unigram(),
        normalizers.Sequence(
            [normalizers.NFKC(), normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
        ),
        pre_tokenizers.Metaspace(),
    ),
    "bpe with a prefix space": lambda: (
        models.BPE(),
        None,
        pre_tokenizers.ByteLevel(add_prefix_space=True),
    ),
    "bpe on characters": lambda: (models.BPE(unk_token="[UNK]"), None, pre_tokenizers.Whitespace()),
    "bpe with an unknown token": lambda: (
        models.BPE(unk_token="[UNK]"),
        normalizers.Lowercase(),
        pre_tokenizers.ByteLevel(add_prefix_space=False),
    ),
}


QUICK_RECIPES = ["wordpiece from parts", "unigram", "bpe with a prefix space"]


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(name, marks=() if name in QUICK_RECIPES else pytest.mark.slow)
        for name in RECIPES
    ],
)
def test_trained_tokenizer_with_added_tokens(recipe):
    backend = trained(*RECIPES[recipe]())
    backend.add_tokens(["Covid", "Covid-19", "a.b", AddedToken("<l>", lstrip=True)])
    backend.add_special_tokens([AddedToken("<r>", rstrip=True, normalized=False)])
    added = ["COVID-19 Covid-19s Covid-1", "a.b axb", "a \n<l> b <r>\xa0 c", "<r> <l>", " <R> a"]
    assert differences(TokenizerLayer(Tokenizer(backend)), STRINGS + EDGES + added) == []


def test_bpe_ignores_a_piece_that_its_merges_never_reach():
    vocabulary = {"a": 0, "b": 1, "c": 2, "bc": 3, "ab": 4, "abc": 5}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("b", "c"), ("a", "b"), ("ab", "c")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert TokenizerLayer(Tokenizer(backend))("abc")["token_ids"].numpy().tolist() == [0, 3]


@pytest.mark.parametrize(
    ("component", "value", "message"),
    [
        ("normalizer", normalizers.Replace(Regex("a(?=b)"), ""), "normalizer: .*Replace"),
        ("pre_tokenizer", pre_tokenizers.Digits(), "pre-tokenizer: .*Digits"),
        ("model", models.WordLevel({"a": 0}, "a"), "model: .*WordLevel"),
        ("model", models.BPE({"a": 0}, [], fuse_unk=True), 'model: .*"fuse_unk": true'),
        ("model", models.Unigram([("a", 0.0)], 0, True), 'model: .*"byte_fallback": true'),
        ("added", AddedToken("word", single_word=True), "added token: 'word' with single_word"),
    ],
)
def test_other_components_are_refused(component, value, message):
    backend = tokenizers.Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    if component == "added":
        backend.add_tokens([value])
    else:
        setattr(backend, component, value)
    with pytest.raises(ValueError, match=message):
        TokenizerLayer(Tokenizer(backend))
