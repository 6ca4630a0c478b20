"""Finds text that a vocabulary cannot read.

A letter is unreadable if it becomes the unknown token, or if its script is foreign to the
vocabulary. English vocabularies hold the Russian alphabet but hardly a Russian word, so they
shatter Russian into letters that their models have seldom seen. Tokens a word would be a worse
test: product codes, DNA and small vocabularies shatter too, and are learnt well.
"""

import collections
import functools
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

import tokenizers

from bert_blocks import checks
from bert_blocks.text.encoding import normalized

if TYPE_CHECKING:
    from bert_blocks.text.tokenizer import Tokenizer

#: Above this share of unreadable letters, a text gets a warning and training data is refused.
MOSTLY = 0.5
_BORDERLINE = 0.1
_MOST_TEXTS = 5000  # An even sample of this many is enough to measure a share.

# A script is foreign to a vocabulary that has few pieces in it, and few of those longer than one
# letter. Vocabularies with hardly any pieces spell everything out, so nothing is foreign to them.
_NATIVE_SHARE = 0.05
_NATIVE_LONG_PIECES = 80
_FEWEST_PIECES = 1000

_SCRIPTS_BY_PRESET = {
    "minilm-multilingual": "Latin Cyrillic Greek Arabic Hebrew Armenian Georgian Devanagari "
    "Gujarati Thai Myanmar Hangul CJK",
    "xlm-roberta-base": "Bengali Gurmukhi Oriya Tamil Telugu Kannada Malayalam Sinhala Khmer Lao "
    "Ethiopic",
}


class Alphabet:
    """The letters that a tokenizer can read. It looks each one up when it first meets it.

    Args:
        backend: The tokenizer.
        unknown_id: The id of its unknown token, if it has one.
        learnt: The tokens that training has added, which are readable whatever their script.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, unknown_id: int | None, learnt: Collection[str]
    ) -> None:
        self._backend = backend
        self._unknown_id = unknown_id
        self._learnt = set(learnt)
        self._scripts: dict[str, str | None] = {}  # What `_unreadable_script` has answered.

    def unreadable_shares(self, text: str) -> dict[str, float]:
        """The share of the text's letters that is unreadable, by script."""
        characters = set(text)
        for character in characters.difference(self._scripts):
            self._scripts[character] = self._unreadable_script(character)
        if not any(map(self._scripts.get, characters)):
            return {}
        weights: collections.Counter[str | None] = collections.Counter()
        for letter in filter(str.isalpha, text):
            weights[self._scripts[letter]] += _weight(letter)
        return {script: weight / weights.total() for script, weight in weights.items() if script}

    def _unreadable_script(self, character: str) -> str | None:
        """The script of a letter that cannot be read, and `None` for any other character."""
        if not character.isalpha():
            return None
        encoded = self._backend.encode(character, add_special_tokens=False)
        if self._unknown_id in encoded.ids:
            return script_of(character)
        letter = normalized(self._backend, character).strip()[:1]
        if letter.isascii() or self._learnt.intersection(encoded.tokens):
            return None
        return script_of(letter) if self._is_foreign(script_of(letter)) else None

    def _is_foreign(self, script: str) -> bool:
        pieces, long_pieces = self._pieces_by_script
        return (
            pieces.total() >= _FEWEST_PIECES
            and pieces[script] < _NATIVE_SHARE * pieces.total()
            and long_pieces[script] < _NATIVE_LONG_PIECES
        )

    @functools.cached_property
    def _pieces_by_script(self) -> tuple[collections.Counter[str], collections.Counter[str]]:
        """How many pieces each script has, and how many of them are longer than a letter."""
        names: Iterable[str] = self._backend.get_vocab()
        if isinstance(decoder := self._backend.decoder, tokenizers.decoders.ByteLevel):
            names = (decoder.decode([name]) for name in names)
        words = [word for name in names if (word := name.lstrip("#▁ "))[:1].isalpha()]
        return (
            collections.Counter(script_of(word[0]) for word in words),
            collections.Counter(script_of(word[0]) for word in words if len(word) > 1),
        )


def check_readable(tokenizer: "Tokenizer", texts: Iterable[object]) -> None:
    """Refuses training data that is mostly unreadable, and warns if much of it is.

    Args:
        texts: Strings, pairs or lists of words. Other inputs, such as token ids, are passed over.
    """
    if tokenizer.allow_unreadable:
        return
    strings = [text for text in strings_of(texts) if any(map(str.isalpha, text))]
    strings = strings[:: len(strings) // _MOST_TEXTS + 1]
    by_text = [tokenizer.alphabet.unreadable_shares(text) for text in strings]
    totals: collections.Counter[str] = collections.Counter()
    for shares in by_text:
        totals.update(shares)
    if (share := totals.total() / max(len(strings), 1)) <= _BORDERLINE:
        return
    script = totals.most_common(1)[0][0]
    example, _ = max(zip(strings, by_text, strict=True), key=lambda pair: pair[1].get(script, 0))
    message = (
        f"The model's vocabulary cannot read {share:.0%} of the training text, such as "
        f"{example[:40]!r}: it becomes unknown tokens or single letters. {advice(script)}"
    )
    if share > MOSTLY:
        raise ValueError(
            f"{message} To train regardless, set `tokenizer.allow_unreadable = True` "
            "(--allow-unreadable)."
        )
    checks.announce(message)


def is_readable(tokenizer: "Tokenizer", text: object) -> bool:
    """Whether it can read at least half of a string, a pair or a list of words, or is told to."""
    shares = tokenizer.alphabet.unreadable_shares(" ".join(strings_of([text])))
    return tokenizer.allow_unreadable or sum(shares.values()) <= MOSTLY


def advice(script: str) -> str:
    """A sentence that names a model for text in this script."""
    for preset, scripts in _SCRIPTS_BY_PRESET.items():
        if script in scripts.split():
            name = "Chinese and Japanese" if script == "CJK" else f"the {script} script"
            return f'The preset "{preset}" reads {name}.'
    return "Take a model that was made for its language, or learn one with `Tokenizer.train`."


def strings_of(inputs: Iterable[object]) -> Iterator[str]:
    """Yields each string, each half of a pair, and each list of words as one string."""
    for item in inputs:
        if isinstance(item, str):
            yield item
        elif isinstance(item, tuple):
            yield from strings_of(item)
        elif isinstance(item, list):
            yield " ".join(strings_of(item))


@functools.lru_cache(1 << 16)
def script_of(letter: str) -> str:
    """The first word of the letter's Unicode name. Kana count as CJK, which they are mixed with."""
    plain = unicodedata.normalize("NFKC", letter)[:1] or " "  # A full-width A is a Latin letter.
    word = unicodedata.name(plain, "UNNAMED").split()[0]
    is_cjk = word.startswith(("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC"))
    return "CJK" if is_cjk else word.title()


def _weight(letter: str) -> int:
    """An ideograph or a Korean syllable says about as much as three letters of an alphabet."""
    return 3 if unicodedata.east_asian_width(letter) == "W" else 1
