"""Where words lie in a text, and which token begins each."""

import unicodedata
from typing import NamedTuple

import numpy as np

from keras_bert_blocks.text.encoding import Encoding

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI")


class Words(NamedTuple):
    """`spans` `[n, 2]` holds character offsets, `first_tokens` `[n]` token indices or -1."""

    spans: np.ndarray
    first_tokens: np.ndarray


def token_spans(text: str, tokens: Encoding) -> np.ndarray:
    """Each token's characters, without the spaces that some tokenizers count in."""
    spans = np.array(tokens.offsets)
    for span, (start, end) in zip(spans, spans.tolist(), strict=True):
        piece = text[start:end]
        start = end - len(piece.lstrip())
        end = start + len(piece.strip())
        # A tokenizer that strips accents leaves a final combining one out of the offsets.
        while start < end < len(text) and unicodedata.combining(text[end]):
            end += 1
        span[:] = start, end
    return spans


def find_words(text: str, tokens: Encoding) -> Words:
    """Groups tokens into words. Punctuation and ideographs stand alone with every tokenizer."""
    spans: list[list[int]] = []
    first_tokens: list[int] = []
    word_ids = np.asarray(tokens.word_ids).tolist()
    for index, (start, end) in enumerate(token_spans(text, tokens).tolist()):
        if start == end:
            continue
        joins = bool(spans) and (
            start < spans[-1][1]  # Another piece of the same character.
            or (
                word_ids[index] == word_ids[first_tokens[-1]]
                and not (_stands_alone(text[start]) or _stands_alone(text[spans[-1][1] - 1]))
            )
        )
        if joins:
            spans[-1][1] = max(end, spans[-1][1])
        else:
            spans.append([start, end])
            first_tokens.append(index)
    return Words(np.array(spans, "int64").reshape(-1, 2), np.array(first_tokens, "int64"))


def locate_words(words: list[str], tokens: Encoding) -> Words:
    """Finds the given words among the tokens of `" ".join(words)`."""
    lengths = np.array([len(word) for word in words], "int64")
    ends = np.cumsum(lengths + 1) - 1
    spans = np.stack([ends - lengths, ends], axis=1)
    pieces = token_spans(" ".join(words), tokens)
    visible = np.flatnonzero(pieces[:, 1] > pieces[:, 0])
    owners, first = np.unique(np.searchsorted(ends, pieces[visible, 0], "right"), return_index=True)
    first_tokens = np.full(len(words), -1)
    first_tokens[owners] = visible[first]
    return Words(spans, first_tokens)


def _stands_alone(character: str) -> bool:
    if character.isascii():
        return not character.isalnum()
    if unicodedata.category(character)[0] in "PS":
        return True
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)
