"""Groups tokens into the words or phrases that are masked together."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bert_blocks.text.encoding import Encoding
from bert_blocks.text.inputs import as_texts
from bert_blocks.text.tokenizer import Tokenizer

UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
_PUNCTUATION = re.compile(r"[^\w\s]")


class Units:
    """The tokenizer's words, joined wherever a listed phrase or a segmenter's word spans them."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        phrases: Iterable[str] | None = None,
        segmenter: Callable[[str], Iterable[str]] | None = None,
    ) -> None:
        if segmenter is not None and not callable(segmenter):
            raise TypeError(
                f"`segmenter` must be a function from a text to its words. Received: {segmenter!r}"
            )
        self._segmenter = segmenter
        if isinstance(phrases, str):
            raise TypeError(f"`phrases` must be a list of phrases. Received: {phrases!r:.80}")
        listed: list[Any] = [] if phrases is None else as_texts(list(phrases), "phrases")
        # Text without spaces is split differently in each context, so it is matched by character.
        unspaced = sorted(filter(UNSPACED.search, map(str.strip, listed)), key=len, reverse=True)
        self._unspaced_lengths = sorted(set(map(len, unspaced)), reverse=True)
        self._unspaced = set(unspaced)
        # Matched as tokens, phrases ignore case and accents exactly where the tokenizer does.
        spellings = [space + phrase.strip() for phrase in listed for space in ("", " ")]
        self._phrases = {tuple(e.token_ids.tolist()) for (e,) in tokenizer.split(spellings)} - {()}
        self._lengths: dict[int, list[int]] = {}
        for first, length in sorted({(ids[0], len(ids)) for ids in self._phrases}, reverse=True):
            self._lengths.setdefault(first, []).append(length)

    def starts(self, text: str, tokens: Encoding) -> np.ndarray:
        """Marks the tokens that start a unit. `tokens` must have offsets."""
        offsets = np.asarray(tokens.offsets)
        starts = np.diff(np.asarray(tokens.word_ids), prepend=-1) != 0
        # In scripts without spaces, most tokenizers take a whole clause for one word.
        unspaced = [match.start() for match in UNSPACED.finditer(text)]
        if unspaced:
            starts |= np.isin(offsets[:, 0], unspaced) & (np.diff(offsets[:, 0], prepend=-1) > 0)
        if self._segmenter is not None:
            starts &= ~_inside_words(text, self._segmenter(text))[offsets[:, 0]]
        if self._phrases:
            self._join_phrases(text, tokens, starts)
        starts[:1] = True
        return starts

    def _join_phrases(self, text: str, tokens: Encoding, starts: np.ndarray) -> None:
        """Clears `starts` inside each phrase. The leftmost phrase wins, and then the longest."""
        ids, begins = tokens.token_ids.tolist(), np.asarray(tokens.offsets)[:, 0]
        for first in np.flatnonzero(starts).tolist():
            for length in self._lengths.get(ids[first], ()) if starts[first] else ():
                stop = first + length
                if tuple(ids[first:stop]) in self._phrases and (
                    starts[stop : stop + 1].all() or _PUNCTUATION.match(text, begins[stop])
                ):
                    starts[first + 1 : stop], starts[stop : stop + 1] = False, True
                    break
            for length in self._unspaced_lengths if starts[first] else ():
                if text[begins[first] : begins[first] + length] in self._unspaced:
                    starts[first + 1 : np.searchsorted(begins, begins[first] + length)] = False
                    break


def _inside_words(text: str, words: Iterable[str]) -> np.ndarray:
    """Marks each character that continues one of a segmenter's words."""
    inside, end = np.zeros(len(text) + 1, bool), 0
    for word in words:
        if not isinstance(word, str) or (start := text.find(word.strip(), end)) < 0:
            raise ValueError(
                "`segmenter` must return the text's words unchanged and in order, but "
                f"{word!r:.40} is not in {text[end : end + 40]!r}."
            )
        end = start + len(word.strip())
        inside[start + 1 : end] = True
    return inside
