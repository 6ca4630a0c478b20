"""Chooses the messages whose labels would teach a classifier the most."""

import collections
import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from bert_blocks import checks
from bert_blocks.text.spelling import plain_spelling, spelling_vectors
from bert_blocks.text.vectors import unit_length

_NEAR_COPY = 0.85  # The cosine of two spellings.
#: The cosine from which two turned-away messages are alike: by a model's vectors, or by spelling.
_ALIKE_IN_MEANING, _ALIKE_IN_SPELLING = 0.5, 0.35
_SMALLEST_GROUP, _SHOWN_OF_A_GROUP = 3, 5
_SHARE_FOR_GROUPS = 1 / 3
_MOST_GROUPED = 4000  # Grouping compares every pair.
_OTHERS_FOR_ORIGIN = 300


class Judgement(Protocol):
    """What `classify` gives for a text."""

    @property
    def scores(self) -> Mapping[str, float]: ...
    @property
    def accepted(self) -> bool: ...


class Suggestion(NamedTuple):
    number: int  # Its place among the texts.
    #: The number, from 1, and the size of its group of turned-away messages, if it is in one.
    group: tuple[int, int] | None


def suggest(
    texts: Sequence[str],
    judgements: Sequence[Judgement],
    is_labelled: np.ndarray,
    count: int,
    embed: Callable[[list[str]], np.ndarray | None],
) -> list[Suggestion]:
    """Groups of turned-away messages come first, and then those that are nearest to a tie.

    Args:
        is_labelled: Marks the texts that the model was trained on, which are passed over.
        embed: Gives the model's vectors for texts, or `None` if it has none to give.
    """
    checks.check_integer("count", count, minimum=0)
    spellings = list(map(plain_spelling, texts))
    known = {"", *itertools.compress(spellings, is_labelled)}
    firsts = {spelling: number for number, spelling in reversed(list(enumerate(spellings)))}
    distinct = sorted(number for spelling, number in firsts.items() if spelling not in known)
    chosen = _Distinct(texts, min(count, len(distinct)))

    room = max(round(count * _SHARE_FOR_GROUPS), _SHOWN_OF_A_GROUP)
    copies = collections.Counter(spellings)
    weights = {number: copies[spellings[number]] for number in distinct}
    for number, (group, size) in enumerate(_groups(texts, judgements, weights, embed), 1):
        most = min(len(chosen.found) + _SHOWN_OF_A_GROUP, room)
        for member in group:
            if len(chosen.found) < most:
                chosen.offer(Suggestion(member, (number, size)))

    # A turned-away message that is like no other is mostly noise, so those come last.
    def usefulness(number: int) -> tuple[bool, float]:
        first, second = heapq.nlargest(2, judgements[number].scores.values())
        return not judgements[number].accepted, round(first - second, 5)

    for number in sorted(distinct, key=usefulness):
        chosen.offer(Suggestion(number, None))
    return chosen.found


class _Distinct:
    """Takes up to `count` suggestions, but no near copy of one that it has."""

    def __init__(self, texts: Sequence[str], count: int) -> None:
        self.found: list[Suggestion] = []
        self._texts = texts
        self._vectors = spelling_vectors([""] * count)

    def offer(self, suggestion: Suggestion) -> None:
        if (taken := len(self.found)) < len(self._vectors):
            (vector,) = spelling_vectors([self._texts[suggestion.number]])
            if not (self._vectors[:taken] @ vector >= _NEAR_COPY).any():
                self._vectors[taken] = vector
                self.found.append(suggestion)


def _groups(
    texts: Sequence[str],
    judgements: Sequence[Judgement],
    copies: dict[int, int],
    embed: Callable[[list[str]], np.ndarray | None],
) -> Iterator[tuple[list[int], int]]:
    """Yields groups of similar turned-away texts: the largest first, each from its centre out.

    Args:
        copies: For the number of each distinct text, how many messages it stands for.
    """
    all_away = [number for number in copies if not judgements[number].accepted]
    if not all_away:
        return
    away, weights = _sample(all_away, copies)
    accepted = [number for number in copies if judgements[number].accepted]
    others = _spread(accepted, _OTHERS_FOR_ORIGIN)
    vectors, least = embed([texts[number] for number in away + others]), _ALIKE_IN_MEANING
    if vectors is None:
        vectors, least = spelling_vectors([texts[number] for number in away]), _ALIKE_IN_SPELLING
    elif others:  # All of a model's vectors share a large part, which says nothing.
        vectors, rest = np.split(vectors, [len(away)])
        vectors = vectors - (vectors.mean(axis=0) + rest.mean(axis=0)) / 2
    likeness = unit_length(vectors) @ unit_length(vectors).T
    alike = likeness >= least
    sizes = alike @ weights
    while (size := round(sizes.max())) >= _SMALLEST_GROUP:
        members = np.flatnonzero(alike[centre := sizes.argmax()])
        nearest_first = members[np.argsort(-likeness[centre, members], kind="stable")]
        if sum(copies[away[each]] for each in members) >= _SMALLEST_GROUP:
            yield [away[each] for each in nearest_first], size
        sizes -= alike[:, members] @ weights[members]
        sizes[members], alike[:, members] = 0, False


def _sample(numbers: list[int], copies: dict[int, int]) -> tuple[list[int], np.ndarray]:
    """The texts to group, and how many messages each stands for. The commonest are all there."""
    numbers = sorted(numbers, key=lambda number: -copies[number])
    common, rest = numbers[: _MOST_GROUPED // 2], numbers[_MOST_GROUPED // 2 :]
    picked = _spread(rest, _MOST_GROUPED // 2)
    weights = np.array([copies[number] for number in common + picked], "float32")
    weights[len(common) :] *= len(rest) / max(len(picked), 1)
    return common + picked, weights


def _spread(numbers: list[int], most: int) -> list[int]:
    return numbers[:: len(numbers) // most + 1]
