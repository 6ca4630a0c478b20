"""The pre-tokenizers of the tokenizers library, which cut a text into words."""

import functools
import json
from typing import NamedTuple

import numpy as np
from tokenizers import pre_tokenizers

from bert_blocks.text.symbols import WORD_START, symbol_pattern
from keras_bert_blocks.graph_tokenizer import arrays, characters
from keras_bert_blocks.graph_tokenizer.arrays import Array, following, previous, where
from keras_bert_blocks.graph_tokenizer.characters import SPACES, Characters, spelled
from keras_bert_blocks.graph_tokenizer.normalizers import Spec
from keras_bert_blocks.graph_tokenizer.tables import Trie, take

_SPACE, _PUNCTUATION = 1, 2
_SPLITTERS = {
    "WhitespaceSplit": pre_tokenizers.WhitespaceSplit,
    "Whitespace": pre_tokenizers.Whitespace,
    "BertPreTokenizer": pre_tokenizers.BertPreTokenizer,
}
_CONTRACTIONS = ("'s", "'t", "'re", "'ve", "'m", "'ll", "'d")


class Words(NamedTuple):
    """A text, and where its words begin. Each boundary and added token is a word."""

    text: Characters
    begins: Array

    def without(self, unwanted: Array) -> "Words":
        kept = arrays.flatnonzero(~unwanted)
        numbers = self.begins.cumsum()[kept]
        return Words(self.text.at(kept), (numbers != previous(numbers)) | (kept == 0))


def split_into_words(text: Characters, spec: Spec | None) -> Words:
    return _apply(Words(text, text.is_special | previous(text.is_special)), spec)


def _apply(words: Words, spec: Spec | None) -> Words:
    text, begins = words
    match spec:
        case None:
            return words
        case {
            "pretokenizers": [{"behavior": "Isolated"} as rule, {"type": "BertPreTokenizer"}]
        } if symbols := symbol_pattern(rule):
            # The symbols are split off just as punctuation is, so one table can do both steps.
            table = np.where(
                characters.matching(symbols), _PUNCTUATION, _classes("BertPreTokenizer")
            )
            return _split_by_class(words, table, isolates_punctuation=True)
        case {"type": "Sequence", "pretokenizers": steps}:
            return functools.reduce(_apply, steps, words)
        case {"type": "WhitespaceSplit" | "Whitespace" | "BertPreTokenizer" as kind}:
            return _split_by_class(words, _classes(kind), kind == "BertPreTokenizer")
        case {"type": "Split", "behavior": behavior} if symbols := symbol_pattern(spec):
            is_symbol = characters.matches(text.points, symbols)
            if behavior == "Isolated":
                return Words(text, begins | is_symbol | previous(is_symbol))
            starts_word = characters.matches(text.points, WORD_START)
            return Words(text, begins | (previous(is_symbol) & starts_word))
        case {"type": "Metaspace", "prepend_scheme": "always" | "never" as scheme}:
            marker = ord(spec["replacement"])
            text = text._replace(points=where(text.points == ord(" "), marker, text.points))
            if scheme == "always":
                text, begins = _with_prefix(Words(text, begins), marker)
            return Words(text, begins | (text.points == marker) if spec["split"] else begins)
        case {"type": "ByteLevel"}:
            if spec["add_prefix_space"]:
                words = _with_prefix(words, ord(" "))
            return _spell_bytes(_split_as_gpt2(words) if spec["use_regex"] else words)
    raise characters.unsupported("pre-tokenizer", json.dumps(spec, ensure_ascii=False))


def _split_by_class(words: Words, table: np.ndarray, isolates_punctuation: bool) -> Words:
    """Starts a word wherever the class of character changes, and drops the spaces."""
    classes = characters.classify(words.text.points, table)
    begins = words.begins | (classes != previous(classes))
    if isolates_punctuation:
        begins |= classes == _PUNCTUATION
    kept = arrays.flatnonzero(classes != _SPACE)
    return Words(words.text.at(kept), begins[kept])


@functools.cache
def _classes(kind: str) -> np.ndarray:
    """Tells spaces, and characters that are split from the letters around, from the others."""
    words = _SPLITTERS[kind]().pre_tokenize_str("a" + "a".join(characters.probes()) + "a")
    alone = {word for word, _ in words if len(word) == 1} - {"a"}
    return characters.for_every_character(
        lambda character: _SPACE if character in SPACES else _PUNCTUATION * (character in alone)
    )


def _with_prefix(words: Words, prefix: int) -> Words:
    """Puts a character before each word that does not start with it."""
    lacks = words.begins & (words.text.points != prefix) & ~words.text.is_special
    owners, copies = arrays.repeat(where(lacks, 2, 1))
    text, is_first = words.text.at(owners), copies == 0
    points = where(lacks[owners] & is_first, prefix, text.points)
    return Words(text._replace(points=points), words.begins[owners] & is_first)


def _split_as_gpt2(words: Words) -> Words:
    """Runs of letters, of digits, of spaces and of the rest. One space joins the run after it."""
    points, given = words.text.points, words.begins
    kinds = np.select([characters.matching(r"\p{L}"), characters.matching(r"\p{N}")], [2, 3])
    kinds[list(map(ord, SPACES))] = _SPACE
    classes = characters.classify(points, kinds)
    is_space = classes == _SPACE
    begins = given | ((classes != previous(classes)) & (is_space | (previous(points) != ord(" "))))
    begins |= is_space & ~following(is_space | given)

    found, stops = Trie({spelled(ending): 0 for ending in _CONTRACTIONS}).longest(points, given)
    contracts = begins & (found >= 0)
    ends = arrays.add_at(stops, contracts, points.shape) > 0
    return Words(words.text, (begins & ~previous(contracts)) | ends)


def _spell_bytes(words: Words) -> Words:
    """Turns each character into those that stand for its bytes in UTF-8."""
    sizes = where(words.text.is_special, 1, characters.utf8_sizes(words.text.points))
    owners, places = arrays.repeat(sizes)
    text, sizes, is_first = words.text.at(owners), sizes[owners], places == 0
    bits = text.points // take(64 ** np.arange(4), sizes - 1 - places)
    data = where(is_first, take([0, 0, 0xC0, 0xE0, 0xF0], sizes) + bits, 0x80 + bits % 64)
    points = where(text.is_special, text.points, take(spelled(byte_alphabet()), data % 256))
    return Words(text._replace(points=points), words.begins[owners] & is_first)


def byte_alphabet() -> str:
    """The character that stands for each byte: itself if visible, else the next from U+0100."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 0xFF)
    return "".join(chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256))
