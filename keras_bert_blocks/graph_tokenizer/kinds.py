"""What `text.words` and `text.graphemes` ask of characters, from tables that they generate."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bert_blocks.text import graphemes, words
from keras_bert_blocks.graph_tokenizer import arrays, characters
from keras_bert_blocks.graph_tokenizer.arrays import Array, last_where, previous
from keras_bert_blocks.graph_tokenizer.tables import take


class Kind(NamedTuple):
    """What the rules ask about a character. Unicode has only a few dozen combinations."""

    grapheme_class: str
    is_space: bool
    stands_alone: bool
    is_attached: bool


class Kinds:
    """The kind of each of a text's code points."""

    def __init__(self, points: Array) -> None:
        self._points = points
        self._kinds, table = _table()
        self._numbers = characters.classify(points, table)

    def where(self, test: Callable[[Kind], bool]) -> Array:
        return take([test(kind) for kind in self._kinds], self._numbers) > 0

    def _among(self, classes: str) -> Array:
        return self.where(lambda kind: kind.grapheme_class in classes)

    def short_grapheme_edges(self) -> Array:
        """Where a grapheme begins, by the only rules that can make one of under six bytes."""
        points, among = self._points, self._among
        joins = (among("xkzj") & previous(~among("n"))) | (~among("n") & previous(among("p")))
        return ~(joins | ((previous(points) == ord("\r")) & (points == ord("\n"))))

    def grapheme_edges(self) -> Array:
        """Where a grapheme begins."""
        points, among = self._points, self._among
        classes = [kind.grapheme_class for kind in self._kinds]
        pairs = [bool(graphemes.PAIR_RULE.match(a + b)) for a in classes for b in classes]
        joins = take(pairs, previous(self._numbers) * len(classes) + self._numbers) > 0
        joins |= (previous(points) == ord("\r")) & (points == ord("\n"))
        joins |= among("c") & previous(among("k")[last_where(~among("xz"))])  # A conjunct.
        halves = arrays.positions(points) - last_where(~among("r"))  # Of flags, so far in a row.
        return ~(joins | ((halves > 0) & (halves % 2 == 0)))


@functools.cache
def _table() -> tuple[list[Kind], np.ndarray]:
    """The kinds, and the number of each code point's. A boundary is like a control character."""
    numbers = {Kind("n", False, False, False): 0}

    def number(character: str) -> int:
        kind = Kind(
            graphemes.class_of(character),
            character.isspace(),
            words.stands_alone(character),
            words.is_attached(character),
        )
        return numbers.setdefault(kind, len(numbers))

    table = characters.for_every_character(number)
    return list(numbers), table
