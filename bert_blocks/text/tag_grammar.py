"""Which sequences of tags are valid, and the best of those for a tagger's logits."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from bert_blocks.text.tags import Tag, TagScheme
from bert_blocks.text.viterbi import FORBIDDEN, NUMPY, Array, Transitions, best_paths

_NEEDS_NOTHING, _OPENS_NOTHING = -1, -2


class TagGrammar:
    """An entity must begin with a tag that can begin it, and end with one that can end it.

    A scheme that lacks the tags to say so, such as IOB1 or plain tags, allows every sequence.

    Attributes:
        roles: For each tag, its letter in BIOES.
        types: For each tag, the number of its type, or -1.
        needs: The type of the entity that must be open before each tag, or a negative number.
        opens: The type of the entity that is open after each tag, or another negative number.
        stays_open: Whether the entity must go on after each tag.
        edge: The number that stands for a text's start and end in those last three arrays.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        scheme = TagScheme(labels)
        tags = [scheme.tags[label] for label in labels]
        self.roles = [tag.role for tag in tags]
        known, numbers = set(tags), {name: n for n, name in enumerate(scheme.types)}
        # Only a type whose entities `TagScheme.write` begins with B can be held to that.
        begun = {kind for role, kind in known if role == "B" and not scheme.is_iob1}
        types, needs, opens, stays_open = [], [], [], []
        for role, kind in [*tags, Tag("O", "")]:
            types.append(number := -1 if role == "O" else numbers[kind])
            needs.append(number if role in "IE" and kind in begun else _NEEDS_NOTHING)
            opens.append(number if role in "BI" else _OPENS_NOTHING)
            closing = Tag("S" if role == "B" else "E", kind)
            stays_open.append(role in "BI" and kind in begun and closing in known)
        self.types, self.edge = np.array(types[:-1]), len(labels)
        self.needs, self.opens, self.stays_open = map(np.array, (needs, opens, stays_open))

    def allows(self, before: Array, after: Array, take: Callable[..., Array] = np.take) -> Array:
        """Whether one tag may follow another. A graph passes its own way to `take` from tables."""
        needed = take(self.needs, after)
        is_free = (needed < 0) & (take(self.stays_open, before) == 0)
        return is_free | (needed == take(self.opens, before))

    @functools.cached_property
    def transitions(self) -> Transitions:
        """0 for what is allowed, and `FORBIDDEN` for the rest."""
        tags = np.arange(self.edge + 1)
        into = np.where(self.allows(tags, tags[:, None]), 0, FORBIDDEN).astype("float32")
        return Transitions(into[:-1, -1], into[:-1, :-1], into[-1, :-1])

    def faults(self, tags: np.ndarray) -> int:
        """How many of a sequence's steps are not allowed, those at its two ends included."""
        path = np.concatenate([[self.edge], tags, [self.edge]]).astype("int64")
        return int(np.count_nonzero(~self.allows(path[:-1], path[1:])))

    def best_tags(self, logits: np.ndarray) -> np.ndarray:
        """The valid sequence with the highest sum of `logits` `[words, tags]`."""
        if not self.faults(likeliest := logits.argmax(axis=-1)):
            return likeliest
        scores, is_real = logits.astype("float32")[:, None], np.ones((len(logits), 1), bool)
        return best_paths(NUMPY, scores, is_real, len(logits), self.transitions)[:, 0]

    def as_data(self) -> list[dict[str, str | int | bool]]:
        """The rules for each tag, for programs in other languages."""
        columns = zip(self.roles, self.types, self.needs, self.stays_open, strict=False)
        return [
            {
                "role": role,
                "type": int(number),
                "needs_open": bool(needed >= 0),
                "stays_open": bool(stays_open),
            }
            for role, number, needed, stays_open in columns
        ]
