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
_SMALLEST_GROUP, _SHOWN_OF_A_GROUP = 3, 4
_SHARE_FOR_GROUPS = 1 / 5
_CANDIDATES_A_PLACE = 6  # How many unsure texts compete for each suggestion.
_MOST_COMPARED = 4000  # Grouping and covering compare every pair.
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
    """Groups of turned-away messages come first, and then those that stand for most doubt.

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

    margins = {number: _margin(judgements[number]) for number in distinct}
    # A turned-away message that is like no other is mostly noise, so those come last.
    ranked = sorted(distinct, key=lambda number: (not judgements[number].accepted, margins[number]))
    most = min(count * _CANDIDATES_A_PLACE, _MOST_COMPARED)
    unsure = [number for number in ranked[:most] if judgements[number].accepted]
    vectors = _doubt_vectors([texts[n] for n in unsure], [judgements[n] for n in unsure])
    covering = _covering(vectors, 1 - np.array([margins[number] for number in unsure]))
    for number in itertools.chain((unsure[place] for place in covering), ranked):
        if chosen.is_full:
            break
        chosen.offer(Suggestion(number, None))
    return chosen.found


def _margin(judgement: Judgement) -> float:
    first, second = heapq.nlargest(2, judgement.scores.values())
    return round(first - second, 5)


def _doubt_vectors(texts: list[str], judgements: list[Judgement]) -> np.ndarray:
    """Unit vectors that lie close for texts of like spelling that are torn between like labels."""
    scores = np.array([[*each.scores.values()] for each in judgements], "float32", ndmin=2)
    return np.c_[np.sqrt(scores[: len(texts)]), spelling_vectors(texts)] / np.float32(2**0.5)


def _covering(vectors: np.ndarray, doubts: np.ndarray) -> Iterator[int]:
    """Yields the row that is like most of the doubt that no earlier one is like, again and again.

    The texts that are nearest to a tie crowd along a few borders, where one label tells of many.
    A row's gain only ever falls, so it is worked out again only when the row comes to the top.
    """
    likeness = np.maximum(vectors @ vectors.T, 0) ** 2
    covered = np.zeros(len(vectors), "float32")
    waiting = sorted((-gain, row) for row, gain in enumerate(likeness @ doubts))
    while waiting:
        _, row = heapq.heappop(waiting)
        entry = -np.maximum(likeness[row] - covered, 0) @ doubts, row
        if waiting and entry > waiting[0]:
            heapq.heappush(waiting, entry)
        else:
            covered = np.maximum(covered, likeness[row])
            yield row


class _Distinct:
    """Takes up to `count` suggestions, but no near copy of one that it has."""

    def __init__(self, texts: Sequence[str], count: int) -> None:
        self.found: list[Suggestion] = []
        self._texts = texts
        self._vectors = spelling_vectors([""] * count)

    @property
    def is_full(self) -> bool:
        return len(self.found) == len(self._vectors)

    def offer(self, suggestion: Suggestion) -> None:
        if not self.is_full:
            taken = len(self.found)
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
    common, rest = numbers[: _MOST_COMPARED // 2], numbers[_MOST_COMPARED // 2 :]
    picked = _spread(rest, _MOST_COMPARED // 2)
    weights = np.array([copies[number] for number in common + picked], "float32")
    weights[len(common) :] *= len(rest) / max(len(picked), 1)
    return common + picked, weights


def _spread(numbers: list[int], most: int) -> list[int]:
    return numbers[:: len(numbers) // most + 1]
