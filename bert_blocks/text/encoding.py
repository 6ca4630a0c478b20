"""Token sequences: their special tokens, and what to keep of those that are too long."""

import dataclasses
from typing import NamedTuple

import numpy as np
import tokenizers
from numpy.typing import ArrayLike

KEEP = ("head", "tail", "both")


@dataclasses.dataclass(slots=True)
class Encoding:
    """The tokens of one text, as int32 arrays of one length.

    `offsets` holds each token's start and end character and `word_ids` the word it belongs to;
    they are (0, 0) and -1 at special tokens. Inputs given as tensors may bring a `padding_mask`
    with gaps, or their own `position_ids`. `further` has the text's values of a user's own model's
    other inputs, for an export.
    """

    token_ids: np.ndarray
    segment_ids: np.ndarray | None = None
    offsets: np.ndarray | None = None
    word_ids: np.ndarray | None = None
    padding_mask: np.ndarray | None = None
    position_ids: np.ndarray | None = None
    further: dict[str, np.ndarray] | None = None

    @classmethod
    def from_backend(cls, encoded: tokenizers.Encoding, offsets: bool) -> "Encoding":
        """Copies a `tokenizers.Encoding`, which takes several times as much memory."""
        encoding = cls(np.array(encoded.ids, "int32"))
        if offsets:
            encoding.offsets = np.array(encoded.offsets, "int32").reshape(-1, 2)
            encoding.word_ids = np.array(encoded.word_ids, "int32")
        return encoding

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, index: slice | np.ndarray) -> "Encoding":
        def part(x: np.ndarray | None) -> np.ndarray | None:
            return None if x is None else x[index]

        places = part(self.segment_ids), part(self.offsets), part(self.word_ids)
        given = part(self.padding_mask), part(self.position_ids)
        return Encoding(self.token_ids[index], *places, *given)


class Template(NamedTuple):
    """The ids around texts: `start A end` for one, and `start A middle B end` for a pair."""

    start: tuple[int, ...]
    middle: tuple[int, ...]
    end: tuple[int, ...]
    second_segment: int
    #: The segment of the last token, if it has one of its own, as XLNet's summary token does.
    summary_segment: int | None = None

    def size(self, pair: bool) -> int:
        return len(self.start) + len(self.end) + (len(self.middle) if pair else 0)

    def join(self, first: Encoding, second: Encoding | None = None) -> Encoding:
        """Adds the special tokens to one text or a pair."""
        texts = [first] if second is None else [first, second]
        between: list[ArrayLike] = [] if second is None else [self.middle, second.token_ids]
        parts: list[ArrayLike] = [self.start, first.token_ids, *between, self.end]
        token_ids = np.concatenate(parts, dtype="int32", casting="unsafe")
        segment_ids = None
        if second is not None:
            segment_ids = np.zeros_like(token_ids)
            segment_ids[len(token_ids) - len(second) - len(self.end) :] = self.second_segment
        if self.summary_segment is not None:
            segment_ids = np.zeros_like(token_ids) if segment_ids is None else segment_ids
            segment_ids[-1] = self.summary_segment
        offsets = self._between_specials([text.offsets for text in texts], filler=0)
        word_ids = self._between_specials([text.word_ids for text in texts], filler=-1)
        return Encoding(token_ids, segment_ids, offsets, word_ids)

    def _between_specials(self, arrays: list[np.ndarray | None], filler: int) -> np.ndarray | None:
        """Joins an array of each text, with `filler` where the special tokens stand."""
        parts = []
        for before, array in zip((self.start, self.middle), arrays, strict=False):
            if array is None:
                return None
            parts += [np.full((len(before), *array.shape[1:]), filler), array]
        parts.append(np.full((len(self.end), *parts[0].shape[1:]), filler))
        return np.concatenate(parts, dtype="int32")


def normalized(backend: tokenizers.Tokenizer, text: str) -> str:
    """The text as the tokenizer sees it before splitting it, such as in lowercase."""
    return backend.normalizer.normalize_str(text) if backend.normalizer else text


def pair_lengths(first: int, second: int, budget: int) -> tuple[int, int]:
    """Shares `budget` tokens between two texts by cutting the longer, as transformers does."""
    if first + second <= budget:
        return first, second
    shorter = min(first, second, budget // 2)
    return (shorter, budget - shorter) if first <= second else (budget - shorter, shorter)


def shorten(tokens: Encoding, length: int, keep: str) -> Encoding:
    """Keeps `length` tokens from the `"head"`, the `"tail"` or `"both"` ends."""
    if len(tokens) <= length:
        return tokens
    # A quarter from the head and the rest from the tail did best for Sun et al. (2019).
    head = {"head": length, "tail": 0, "both": length // 4}[keep]
    return tokens[np.r_[:head, len(tokens) - length + head : len(tokens)]]


def pad(
    rows: list[np.ndarray], filler: float = 0, length: int | None = None, left: bool = False
) -> np.ndarray:
    """Stacks arrays of unequal length, by default padding to the longest."""
    length = max(map(len, rows)) if length is None else length
    stacked = np.full((len(rows), length, *rows[0].shape[1:]), filler, rows[0].dtype)
    for target, row in zip(stacked, rows, strict=True):
        target[slice(length - len(row), None) if left else slice(len(row))] = row
    return stacked
