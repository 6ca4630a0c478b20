"""Text as an array of code points, and what the graph can ask about each.

All the texts of a call lie in one array, with a `BOUNDARY` before, between and after them. An added
token that has been found is one more code point above that. No step changes or looks across either.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

from keras_bert_blocks.graph_tokenizer import arrays
from keras_bert_blocks.graph_tokenizer.arrays import Array, where
from keras_bert_blocks.graph_tokenizer.tables import look_up, take

BOUNDARY = 0x110000
#: An added token stands in the text as this number plus its id.
ADDED_TOKEN = BOUNDARY + 1
#: Within a replacement, this stands for the character that is being replaced.
SAME = -1
#: Unicode's White_Space.
SPACES = frozenset(filter(str.isspace, map(chr, range(0x3001)))) - set("\x1c\x1d\x1e\x1f")

#: Among bytes, `END` follows a whole text, and `FULL` one that fills its buffer and may be cut.
END, FULL = 256, 257


def unsupported(step: str, described: object) -> ValueError:
    return ValueError(
        f"The graph cannot reproduce the tokenizer's {step}: {described!s:.200}. Tokenize outside "
        "the graph, and give the model the ids."
    )


class Characters(NamedTuple):
    """Code points, and the range of the original characters that each came from."""

    points: Array
    starts: Array
    ends: Array

    def at(self, indices: Array) -> "Characters":
        return Characters(*(values[indices] for values in self))

    def without(self, unwanted: Array) -> "Characters":
        return self.at(arrays.flatnonzero(~unwanted))

    @property
    def is_special(self) -> Array:
        """Where the array holds a boundary or an added token."""
        return self.points >= BOUNDARY


class Source(NamedTuple):
    """The caller's texts, and the bytes that each character takes in its own text."""

    text: Characters
    byte_starts: Array
    byte_ends: Array


def decode_utf8(data: Array) -> Source:
    """Reads the bytes of some texts, which have `END` before the first and after each.

    Invalid bytes become U+FFFD as they do in Python, but a character that `FULL` cuts is left out.
    """
    sizes, lowest, highest, weights, excess = _utf8_tables()
    at, last = arrays.positions(data), arrays.size(data) - 1
    ahead = data[arrays.minimum(at[:, None] + np.arange(5), last)]
    valid = ((ahead < take(lowest, data)) | (ahead > take(highest, data))).argmax()
    expected = take(sizes, data)
    points = (ahead * take(weights, data)).sum() - take(excess, data)
    points = where(valid == expected, points, 0xFFFD)

    back = np.arange(1, 4)
    is_inner = (valid[arrays.maximum(at[:, None] - back, 0)] > back).any()
    is_cut = (valid < expected) & (data[arrays.minimum(at + valid, last)] == FULL)
    offsets = arrays.flatnonzero(~(is_inner | is_cut))
    numbers = arrays.positions(offsets)
    text = Characters(points[offsets], numbers, numbers + 1)
    within = (at - arrays.last_where(data >= END) - 1)[offsets]
    return Source(text, within, within + valid[offsets])


def until_padding(buffer: Array) -> Array:
    """A `uint8` buffer up to its last byte that is not zero, and then `END` or `FULL`."""
    data = arrays.concatenate([[1], buffer.astype("int32"), [0]])
    length = arrays.flatnonzero(data).max()
    at = arrays.arange(length + 1)
    return where(at < length, data[at + 1], where(length == arrays.size(buffer), FULL, END))


def _utf8_tables() -> tuple[np.ndarray, ...]:
    """For each first byte: the size, the range and weight of each byte, and what to subtract."""
    sizes, excess = np.zeros((2, FULL + 1), "int64")
    sizes[:0x80], sizes[0xC2:0xE0], sizes[0xE0:0xF0], sizes[0xF0:0xF5], sizes[END:] = 1, 2, 3, 4, 1
    remaining = sizes[:, None] - np.arange(5)
    weights = np.where(remaining > 0, 64 ** np.maximum(remaining - 1, 0), 0)
    lowest, highest = np.full(weights.shape, 0x80), np.where(remaining > 0, 0xBF, -1)
    lowest[:, 0], highest[:, 0] = 0, FULL
    # These rule out overlong forms, surrogates and what lies beyond Unicode.
    lowest[0xE0, 1], lowest[0xF0, 1], highest[0xED, 1], highest[0xF4, 1] = 0xA0, 0x90, 0x9F, 0x8F
    excess[:] = np.array([0, 0, 0x3080, 0xE2080, 0x3C82080])[sizes]
    excess[END:] = END - BOUNDARY, FULL - BOUNDARY
    return sizes, lowest, highest, weights, excess


def utf8_sizes(points: Array) -> Array:
    return (points[:, None] >= np.array([0, 0x80, 0x800, 0x10000])).sum()


def classify(points: Array, classes: np.ndarray) -> Array:
    """Looks code points up in an array of small numbers. Those beyond its end give 0."""
    return look_up(np.flatnonzero(classes), classes[classes != 0], points)


def is_among(points: Array, characters: Iterable[str]) -> Array:
    known = sorted(map(ord, characters))
    return look_up(known, np.ones(len(known), "int64"), points) > 0


def matches(points: Array, pattern: str) -> Array:
    """Where the character matches a regex for one character."""
    return classify(points, matching(pattern)) > 0


def substitute(
    text: Characters, keys: Array, replacements: Mapping[int, Sequence[int]]
) -> Characters:
    """Turns each character whose key has a replacement into those code points."""
    changes = [len(points) - 1 for points in replacements.values()]
    owners, places = arrays.repeat(look_up(list(replacements), changes, keys) + 1)
    # A table for each place in a replacement keeps the regular ones, such as Hangul's, regular.
    stride = max(replacements, default=0) + 2
    entries = {
        place * stride + key: point + 1
        for key, points in replacements.items()
        for place, point in enumerate(points)
        if point != SAME
    }
    wanted = places * stride + arrays.minimum(keys, stride - 1)[owners]
    found = look_up(list(entries), list(entries.values()), wanted)
    text = text.at(owners)
    return text._replace(points=where(found > 0, found - 1, text.points))


def for_every_character(function: Callable[[str], int]) -> np.ndarray:
    """The function's value at each code point. Each unassigned plane is probed only once."""
    points = np.array([*map(ord, probes()), BOUNDARY])
    return np.repeat([function(character) for character in probes()], np.diff(points))


@functools.cache
def probes() -> str:
    """The characters to try: the planes in use, and the edges of the private and empty planes."""
    planes = range(0xD800), range(0xE000, 0x40000), range(0xE0000, 0xE1000)
    return "".join(map(chr, itertools.chain(*planes, (0xF0000, 0xFFFFE, 0x100000, 0x10FFFE))))


@functools.cache
def matching(pattern: str) -> np.ndarray:
    """Whether each code point matches a regex, by the tokenizers library's version of Unicode."""
    others = tokenizers.Regex(rf"(?:(?!{pattern})[\s\S]){{1,1000}}")
    members = set(tokenizers.normalizers.Replace(others, "").normalize_str(probes()))
    return for_every_character(members.__contains__)


def spelled(text: str) -> tuple[int, ...]:
    return tuple(map(ord, text))
