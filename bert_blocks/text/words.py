"""Where words lie in a text, and which token begins each."""

import unicodedata
from typing import NamedTuple

import numpy as np

from bert_blocks.text.encoding import Encoding
from bert_blocks.text.graphemes import grapheme_edges
from bert_blocks.text.tags import Chunk

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI")
#: The mark that makes an emoji of the digit before it.
KEYCAP = "\u20e3"
_INFORMATION = "\u2139"  # The one emoji that Unicode files as a letter.


class Words(NamedTuple):
    """`spans` `[n, 2]` holds character offsets, `first_tokens` `[n]` token indices or -1."""

    spans: np.ndarray
    first_tokens: np.ndarray

    def covering(self, spans: list[Chunk]) -> list[Chunk]:
        """The run of words that each sorted character span touches. No word is in two runs."""
        chunks, taken = [], 0
        starts, ends = np.ascontiguousarray(self.spans.T)
        for start, end, label in spans:
            first = max(int(np.searchsorted(ends, start, "right")), taken)
            if first < (stop := int(np.searchsorted(starts, end))):
                chunks.append((first, stop, label))
                taken = stop
        return chunks

    def characters(self, chunks: list[Chunk]) -> list[Chunk]:
        """The character span of each run of words."""
        return [
            (int(self.spans[first, 0]), int(self.spans[stop - 1, 1]), label)
            for first, stop, label in chunks
        ]


def token_spans(text: str, tokens: Encoding) -> np.ndarray:
    """Each token's characters, widened to whole graphemes.

    A tokenizer may cut a letter from its marks, and its offsets leave out those that it drops.
    """
    spans = _without_spaces(text, tokens)
    edges, visible = grapheme_edges(text), spans[:, 1] > spans[:, 0]
    spans[visible, 0] = edges[np.searchsorted(edges, spans[visible, 0], "right") - 1]
    spans[visible, 1] = edges[np.searchsorted(edges, spans[visible, 1])]
    return spans


def _without_spaces(text: str, tokens: Encoding) -> np.ndarray:
    """Each token's characters, without the spaces that some tokenizers count in."""
    spans = np.array(tokens.offsets)
    for span, (start, end) in zip(spans, spans.tolist(), strict=True):
        piece = text[start:end]
        start = end - len(piece.lstrip())
        span[:] = start, start + len(piece.strip())
    return spans


def find_words(text: str, tokens: Encoding, by_token: bool = False) -> Words:
    """Groups tokens into words. Punctuation, emoji and ideographs stand alone with every tokenizer.

    With `by_token`, each token is a word, unless it shares a grapheme with the one before.
    """
    spans: list[list[int]] = []
    first_tokens: list[int] = []
    word_ids = np.asarray(tokens.word_ids).tolist()
    for index, (start, end) in enumerate(token_spans(text, tokens).tolist()):
        if start == end:
            continue
        joins = bool(spans) and (
            start < spans[-1][1]
            or (
                not by_token
                and word_ids[index] == word_ids[first_tokens[-1]]
                and not (stands_alone(text[start]) or text[end - 1] == KEYCAP)
                and not stands_alone(_last_base(text, spans[-1]))
            )
        )
        if joins:
            spans[-1][1] = max(end, spans[-1][1])
        else:
            spans.append([start, end])
            first_tokens.append(index)
    return Words(np.array(spans, "int64").reshape(-1, 2), np.array(first_tokens, "int64"))


def spans_of_words(words: list[str]) -> np.ndarray:
    """Where each word lies in `" ".join(words)`."""
    lengths = np.array([len(word) for word in words], "int64")
    ends = np.cumsum(lengths + 1) - 1
    return np.stack([ends - lengths, ends], axis=1)


def locate_words(words: list[str], tokens: Encoding) -> Words:
    """Finds the given words among the tokens of `" ".join(words)`."""
    spans = spans_of_words(words)
    ends = spans[:, 1]
    pieces = _without_spaces(" ".join(words), tokens)
    visible = np.flatnonzero(pieces[:, 1] > pieces[:, 0])
    owners, first = np.unique(np.searchsorted(ends, pieces[visible, 0], "right"), return_index=True)
    first_tokens = np.full(len(words), -1)
    first_tokens[owners] = visible[first]
    return Words(spans, first_tokens)


def _last_base(text: str, span: list[int]) -> str:
    """The span's last character, apart from marks and joiners."""
    start, last = span[0], span[1] - 1
    while last > start and is_attached(text[last]):
        last -= 1
    return text[last]


def is_attached(character: str) -> bool:
    """Whether it is a mark or a joiner, which leaves the character before it what it was."""
    return character != KEYCAP and unicodedata.category(character) in ("Mn", "Mc", "Me", "Cf")


def stands_alone(character: str) -> bool:
    """Whether it is a word by itself, even where letters touch it."""
    if character.isascii():
        return not character.isalnum()
    # What Python's Unicode tables do not know may be a newer emoji.
    is_symbol = unicodedata.category(character).startswith(("P", "S", "Cn", "Co"))
    if is_symbol or character in (KEYCAP, _INFORMATION):
        return True
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)
