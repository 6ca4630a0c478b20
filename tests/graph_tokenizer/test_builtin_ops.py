"""Builtin ops give the ids that the tokenizers library gives."""

import functools
import itertools
import json
import random

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors

from bert_blocks.text.new_characters import with_characters_of
from bert_blocks.text.offsets import split_with_offsets
from bert_blocks.text.spans import EntityRule
from bert_blocks.text.tokenizer import Tokenizer
from bert_blocks.text.words import find_words
from keras_bert_blocks.graph_tokenizer import arrays, spans, tables
from tests.graph_tokenizer.common import AWKWARD, Bare, random_texts, xquad
from tests.helpers import tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*(truncated|cannot read)")

FAMILIES = ["bert-base", "albert-base", "roberta-base"]
OTHERS = ["bert-base-cased", "bert-base-chinese", "xlm-roberta-base"]


@functools.cache
def bare(preset):
    return Bare(Tokenizer.from_pretrained(preset).limited(100_000))


@pytest.mark.parametrize(
    "preset", [*FAMILIES, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_awkward_and_random_text(preset):
    assert bare(preset).differences(AWKWARD + random_texts(400)) == []


@pytest.mark.slow
@pytest.mark.parametrize("preset", FAMILIES + OTHERS)
def test_xquad(preset):
    if not (texts := xquad()):
        pytest.skip("Set BERT_BLOCKS_DATA to the folder that holds xquad/.")
    assert bare(preset).differences(texts) == []


@pytest.mark.parametrize("kind", ["wordpiece", "wordpiece split at spaces", "unigram"])
def test_emoji_and_learnt_characters_give_the_same_ids_and_words(kind):
    backend = tiny_tokenizer().backend
    if kind == "wordpiece split at spaces":
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    elif kind == "unigram":
        names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "▁", "▁no", "▁😀", *"no1.😀"]
        backend.model = models.Unigram([(name, -1.0 - i / 7) for i, name in enumerate(names)], 1)
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer, learnt = with_characters_of(Tokenizer(backend), ["no👎 1 noƍ"], rows=100)
    assert {"👎", "ƍ"} <= set(learnt.values())

    def every_word(reading):
        """Spans by logits that make an entity of each word."""
        places = spans.Places(reading.source, reading.tokens, reading.batch)
        logits = (reading.batch.origins[:, :, None] * 0 + np.arange(2)).astype("float32")
        rule = EntityRule(("logits",), ["O", "B-word"], by_token=False)
        return {"spans": spans.find(rule, places, {"logits": logits})[0]}

    graph = Bare(tokenizer, every_word, max_bytes=256)
    assert graph.differences(random_texts(150)) == []
    pick = random.Random(0).choice
    parts = ["no", "no", *" 1.ƍ👎😀🫠🏽⟿\u2139\u200d", "❤\ufe0f", "🇫🇷", "1\ufe0f\u20e3"]
    texts = ["".join(pick(parts) for _ in range(pick(range(7)))) for _ in range(400)]
    assert graph.differences(texts) == []
    for text, (tokens,) in zip(texts, split_with_offsets(tokenizer, texts), strict=True):
        found = [text.encode()[a:b].decode() for a, b, _ in graph(text)["spans"][0] if a >= 0]
        assert found == [text[a:b] for a, b in find_words(text, tokens).spans], ascii(text)


def test_size_of_a_wordpiece_tokenizer():
    full = bare("bert-base")
    assert len(full.content) < 600_000
    spec = json.loads(full.tokenizer.backend.to_str())
    spec["model"]["vocab"] = {t: i for t, i in spec["model"]["vocab"].items() if i < 5000}
    small = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(spec)))
    assert len(Bare(small).content) < 170_000


def test_any_bytes_read_as_in_python():
    graph = Bare(tiny_tokenizer(), lambda reading: {"points": reading.source.text.points})
    pick = random.Random(0).choice
    edges = b"a\0\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xff"
    for _ in range(1500):
        data = bytes(pick(edges) for _ in range(pick(range(12))))
        expected = data.rstrip(b"\0").decode(errors="replace")
        assert "".join(map(chr, graph(data)["points"][1:-1])) == expected, data


@pytest.mark.parametrize(
    ("text", "read", "truncated"),
    [
        ("", "", False),
        ("a b c d", "a b c d", False),
        ("a b c d ", "a b c d ", True),  # Nothing shows that a text which fills it is whole.
        ("a b cd中文", "a b cd", True),
        ("a b c中文", "a b c中", True),
        (b"a b c d\xff", "a b c d\ufffd", True),
        (b"a \xe4\xb8", "a \ufffd", False),
    ],
)
def test_the_end_of_the_buffer(text, read, truncated):
    points = lambda reading: {"points": reading.source.text.points}  # noqa: E731
    start = "a a a a "  # A buffer must have room for a request's header.
    data = start.encode() + (text if isinstance(text, bytes) else text.encode())
    found = Bare(tiny_tokenizer(), points, max_bytes=16)(data)
    assert "".join(map(chr, found["points"][1:-1])) == start + read
    assert found["truncated"] == truncated


@pytest.mark.parametrize("preset", FAMILIES)
def test_full_buffers(preset):
    graph = bare(preset)
    for unit in ("\ufdfa", " ", "\u0301", "<mask>[MASK]", "a " * 100 + "b" * 300):
        text = (unit * 8192).encode()[:8192].decode(errors="ignore")
        assert graph.ids(unit * 8192) == graph.tokenizer.encode([text])[0].token_ids.tolist()
    assert graph(np.random.default_rng(0).bytes(8191) + b"a")["truncated"]


TEMPLATES = {
    "bert": processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
    "roberta": processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2), trim_offsets=False),
    "xlnet": processors.TemplateProcessing(
        single="$A [SEP] [CLS]:2",
        pair="$A [SEP] $B:1 [SEP]:1 [CLS]:2",
        special_tokens=[("[SEP]", 3), ("[CLS]", 2)],
    ),
}


@pytest.mark.parametrize(
    ("template", "keep", "length"),
    [
        ("bert", "head", None),
        ("bert", "both", 14),
        ("bert", "both", None),
        ("roberta", "tail", None),
        ("roberta", "tail", 14),
        ("xlnet", "both", None),
        ("xlnet", "head", 14),
    ],
)
@pytest.mark.parametrize("pairs", [False, True])
def test_truncation_and_special_tokens(template, keep, length, pairs):
    backend = tiny_tokenizer().backend
    backend.post_processor = TEMPLATES[template]
    tokenizer = Tokenizer(backend, max_length=14, keep=keep)
    graph = Bare(tokenizer, pairs=pairs, length=length, max_bytes=64)
    for sizes in itertools.product(range(15), repeat=1 + pairs):
        texts = [" ".join("abcdefghijklmnopqrstuvwxyz"[i * 12 :][:n]) for i, n in enumerate(sizes)]
        found = graph(*texts)
        expected = tokenizer.pad(tokenizer.encode([tuple(texts) if pairs else texts[0]]), length)
        assert {name: found[name].tolist() for name in expected} == {
            name: values.tolist() for name, values in expected.items()
        }
        assert found["truncated"] == (sum(sizes) + tokenizer.template.size(pairs) > 14)


def test_an_empty_text_without_special_tokens_is_one_padding_token():
    backend = tiny_tokenizer().backend
    backend.post_processor = None
    found = Bare(Tokenizer(backend))("")
    assert (found["token_ids"].tolist(), found["padding_mask"].tolist()) == ([[0]], [[1]])


def spelling_tokenizer(normalizer=None, pre_tokenizer=None, added=()):
    """Its ids show every character, and where each word begins."""
    seen = "".join([*AWKWARD, *random_texts(150), '▁Ġ_"'])
    alphabet = sorted(set(seen + (normalizer.normalize_str(seen) if normalizer else "")))
    tokens = ["[UNK]", *alphabet, *(f"@@{character}" for character in alphabet)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    model = models.WordPiece(vocabulary, unk_token="[UNK]", continuing_subword_prefix="@@")
    model.max_input_chars_per_word = 10_000
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.post_processor = processors.BertProcessing(("[UNK]", 0), ("[UNK]", 0))
    backend.add_tokens(list(added))
    return Tokenizer(backend, max_length=100_000)


STEPS = {
    "NFC": {"normalizer": normalizers.NFC()},
    "NFKC": {"normalizer": normalizers.NFKC()},
    "NFD": {"normalizer": normalizers.NFD()},
    "strip and replace": {
        "normalizer": normalizers.Sequence(
            [
                normalizers.Strip(),
                normalizers.Replace(Regex(" {2,}"), "_"),
                normalizers.Replace(Regex(r"\s"), "▁▁"),
                normalizers.Replace("''", ""),
            ]
        ),
        "added": ["[MASK]"],
    },
    "Whitespace": {"pre_tokenizer": pre_tokenizers.Whitespace()},
    "Metaspace": {"pre_tokenizer": pre_tokenizers.Metaspace()},
    "Metaspace unsplit": {"pre_tokenizer": pre_tokenizers.Metaspace("▁", "never", False)},
    "ByteLevel": {"pre_tokenizer": pre_tokenizers.ByteLevel(), "added": ["[MASK]"]},
    "added tokens": {
        "normalizer": normalizers.Lowercase(),
        "added": [
            AddedToken("Ha", normalized=True),
            AddedToken("haha", normalized=True, rstrip=True),
            AddedToken("00", normalized=False),
            AddedToken("<mask>", normalized=False, lstrip=True, rstrip=True),
        ],
    },
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.slow
def test_each_step(step):
    assert Bare(spelling_tokenizer(**STEPS[step])).differences(AWKWARD + random_texts(150)) == []


@pytest.mark.parametrize("name", ["bert-base", "roberta-base", "added tokens"])
def test_ascii_which_takes_a_shorter_way(name):
    graph = Bare(spelling_tokenizer(**STEPS[name])) if name in STEPS else bare(name)
    pick = random.Random(0).choice
    parts = [*"aBhHA0  ,\t\n", "[MASK]", "<mask>", "Cards", "ha"]
    texts = ["".join(pick(parts) for _ in range(pick(range(8)))) for _ in range(300)]
    assert graph.differences(texts + [f"a{chr(byte)}b" for byte in range(128)]) == []


@pytest.mark.parametrize(("largest", "period"), [(50, 7), (9000, 3), (70_000, 588), (1_114_111, 1)])
def test_a_table_gives_each_keys_value(largest, period):
    generator = np.random.default_rng(largest)
    keys = np.unique(generator.integers(largest, size=(20, 1)) + np.arange(200)) % largest
    entries = {key: key // period * 3 - 40 for key in keys.tolist()}
    wanted = [*entries, *generator.integers(2 * largest, size=2000).tolist()]
    found = tables.look_up(list(entries), list(entries.values()), arrays.as_array(wanted))
    graph = Bare(tiny_tokenizer(), lambda _: {"found": found})
    assert graph("")["found"].tolist() == [entries.get(key, 0) for key in wanted]


@pytest.mark.parametrize("unknown", [None, "?"])
def test_bpe_that_lacks_some_bytes(unknown):
    vocabulary = {token: i for i, token in enumerate(["?", "a", "b", "Ġ", "ab", "aa", "aab"])}
    merges = [("a", "a"), ("a", "b"), ("aa", "b")]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    texts = ["".join(letters) + "a" for letters in itertools.product("abé ", repeat=4)]
    assert Bare(Tokenizer(backend)).differences(texts) == []


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ({"normalizer": normalizers.Replace(Regex("a+b"), "")}, r"normalizer.*a\+b"),
        ({"pre_tokenizer": pre_tokenizers.Digits()}, "pre-tokenizer.*Digits"),
        ({"added": [AddedToken("cat", single_word=True)]}, "added token.*cat.*single_word"),
    ],
)
def test_what_cannot_be_expressed_is_named(steps, named):
    with pytest.raises(ValueError, match=named):
        Bare(spelling_tokenizer(**steps))


@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(st.dictionaries(st.text("ab中", min_size=1, max_size=4), st.integers(0, 70_000)))
@pytest.mark.slow
def test_a_trie_finds_the_longest_entry(entries):
    trie = tables.Trie({tuple(map(ord, key)): value for key, value in entries.items()})
    text = "aab中中abbba中aaaaxb中b"

    def results(reading):
        values, stops = trie.longest(reading.source.text.points)
        return {"values": values, "lengths": stops - arrays.positions(stops)}

    found = Bare(tiny_tokenizer(), results)(text)
    keys = [
        max(filter(text[i:].startswith, entries), key=len, default="") for i in range(len(text))
    ]
    assert found["values"][1:-1].tolist() == [entries.get(key, -1) for key in keys]
    assert found["lengths"][1:-1].tolist() == list(map(len, keys))
