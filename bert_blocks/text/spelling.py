"""Words and likeness of texts by their characters alone, for use where there is no tokenizer."""

import itertools
import re
import unicodedata
import zlib
from collections.abc import Sequence

import numpy as np

from bert_blocks.text.graphemes import grapheme_edges
from bert_blocks.text.units import UNSPACED
from bert_blocks.text.vectors import unit_length

_RUN, _BUCKETS = 3, 2048
_INNER_MARKS = "'’.,"


def word_spans(text: str) -> list[tuple[int, int]]:
    """Where each word starts and ends, "don't" and "1,250.50" being one each.

    A symbol or a mark of punctuation is a word, and so is each character of an unspaced script.
    """
    spans: list[tuple[int, int]] = []
    is_open = False
    for start, end in itertools.pairwise(grapheme_edges(text).tolist()):
        is_letter = text[start].isalnum() and not UNSPACED.match(text[start])
        before, after = text[start - 1 : start], text[end : end + 1]
        links = text[start] in _INNER_MARKS and (
            after.isalpha() if text[start] in "'’" else before.isdigit() and after.isdigit()
        )
        if is_open and (is_letter or links):
            spans[-1] = spans[-1][0], end
            continue
        if not text[start].isspace():
            spans.append((start, end))
        is_open = is_letter
    return spans


def plain_spelling(text: str) -> str:
    """A text without the case, punctuation and particular numbers in which copies often differ."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    kept = "".join(c for c in folded if not unicodedata.category(c).startswith("P"))
    return " ".join(re.sub(r"\d+", "0", kept).split())


def spelling_vectors(texts: Sequence[str]) -> np.ndarray:
    """Unit vectors of each text's runs of three characters. Their cosine shows near copies."""
    vectors = np.zeros((len(texts), _BUCKETS), "float32")
    for vector, text in zip(vectors, texts, strict=True):
        spaced = f" {plain_spelling(text)} "
        runs = (spaced[start : start + _RUN] for start in range(len(spaced) - _RUN + 1))
        vector[[zlib.crc32(run.encode(errors="replace")) % _BUCKETS for run in runs]] = 1
    return unit_length(vectors)
