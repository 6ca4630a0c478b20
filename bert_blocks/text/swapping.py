"""New examples from old ones: each slot's value is swapped for another of the same type."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bert_blocks.text.slips import with_slips
from bert_blocks.text.synonyms import synonym_key
from bert_blocks.text.words import stands_alone

_SWAPPED = 0.6  # The share of the values that a pass replaces.
_MOST_FROM_LISTS = 0.5  # However long a list is, the examples show best how values are typed.
_CARELESS_TEXTS = 0.5


class Piece(NamedTuple):
    """A run of an example's text: one slot's value, or with no `kind`, what lies between two."""

    text: str
    kind: str | None = None
    #: Whether another text could take its place without running into the words beside it.
    is_free: bool = True


Example = list[Piece]


def pieces_of_text(text: str, spans: Sequence[tuple[int, int, str]]) -> Example:
    """Cuts a text at the ends of its sorted spans."""
    pieces, done = [], 0
    for start, end, kind in spans:
        is_free = all(map(_parts_words, text[max(start - 1, 0) : start] + text[end : end + 1]))
        pieces += [Piece(text[done:start]), Piece(text[start:end], kind, is_free)]
        done = end
    return [*pieces, Piece(text[done:])]


def _parts_words(character: str) -> bool:
    return character.isspace() or stands_alone(character)


class Swapper:
    """Draws other values for slots, from the examples and from a user's lists.

    A value may be what tells two intents apart, as in "[lock](action) my card" and "[unlock]
    (action) my card". So intents trade a type's values only if the examples show them sharing one.

    Args:
        intents: That of each example, or the same for all.
        lists: More values for some types.
        synonyms: The canonical value of each `synonym_key`. A known value's other spellings count
            as listed.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        intents: Sequence[object],
        lists: Mapping[str, Sequence[str]],
        synonyms: Mapping[str, str],
    ) -> None:
        values: dict[str, dict[object, list[str]]] = collections.defaultdict(dict)
        wordings: dict[tuple[str, ...], set[object]] = collections.defaultdict(set)
        for example, intent in zip(examples, intents, strict=True):
            wordings[_wording(example)].add(intent)
            for text, kind, is_free in example:
                if kind is not None and is_free:
                    values[kind].setdefault(intent, []).append(text)
        # In such wordings only the values decide the intent, and a list does not say which.
        deciding = {
            name for wording, found in wordings.items() if len(found) > 1 for name in wording
        }
        self._seen: dict[tuple[str, object], list[str]] = {}
        self._listed: dict[str, list[str]] = {}
        for kind, by_intent in values.items():
            every = [text for texts in by_intent.values() for text in texts]
            keys = [set(map(synonym_key, texts)) for texts in by_intent.values()]
            is_shared = sum(map(len, keys)) > len(known := set().union(*keys))
            for intent, texts in by_intent.items():
                self._seen[kind, intent] = every if is_shared else texts
            if is_shared or f"[{kind}]" not in deciding:
                self._listed[kind] = _unseen(known, lists.get(kind, ()), synonyms)

    def vary(self, example: Example, intent: object, rng: np.random.Generator) -> Example:
        """Swaps some of the values, and in some texts mistypes words too."""
        is_careless, pieces = rng.random() < _CARELESS_TEXTS, []
        for text, kind, is_free in example:
            if kind is not None and is_free and rng.random() < _SWAPPED:
                seen, listed = self._seen[kind, intent], self._listed.get(kind, [])
                from_list = min(len(listed) / (len(listed) + len(seen)), _MOST_FROM_LISTS)
                pool = listed if rng.random() < from_list else seen
                text = pool[rng.integers(len(pool))]
            pieces.append(Piece(with_slips(text, rng) if is_careless else text, kind, is_free))
        return pieces


def _wording(example: Example) -> tuple[str, ...]:
    return tuple(synonym_key(x.text) if x.kind is None else f"[{x.kind}]" for x in example)


def _unseen(known: set[str], listed: Sequence[str], synonyms: Mapping[str, str]) -> list[str]:
    """A type's listed values and their other spellings, less those that the examples have."""
    by_key = {synonym_key(text): text for text in listed}
    canonical = {synonyms[key] for key in known | by_key.keys() if key in synonyms}
    # A key has lost its capitals, which a canonical value still has.
    spellings = {
        key: value if key == synonym_key(value) else key
        for key, value in synonyms.items()
        if value in canonical
    }
    return [text for key, text in (spellings | by_key).items() if key not in known]
