"""The rules by which an export that takes text finds spans, and how they are read back."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bert_blocks.text.inputs import SURROGATES
from bert_blocks.text.tags import TagScheme

SPAN_OUTPUTS = ("spans", "span_scores")
#: A start and an end character, the number of a type, and a score.
Span = tuple[int, int, int, float]


class EntityRule(NamedTuple):
    """Entities are read from a tag at each word, or at each token.

    Attributes:
        outputs: The name of the served logits `[B, L, tags]`.
        as_sequence: Whether to find the best valid sequence, rather than each likeliest tag.
        tags_of_intents: `[intents, tags]`, which tags a text may have, given the likeliest of its
            served `scores`. `None` allows all.
    """

    outputs: tuple[str]
    tags: list[str]
    by_token: bool
    as_sequence: bool = False
    tags_of_intents: np.ndarray | None = None

    @property
    def types(self) -> list[str] | None:
        return TagScheme(self.tags).types

    @property
    def reads(self) -> tuple[str, ...]:
        """All the served outputs that the spans depend on."""
        return self.outputs if self.tags_of_intents is None else (*self.outputs, "scores")

    def most_spans(self, tokens: int) -> int:
        return tokens


class AnswerRule(NamedTuple):
    """The best span of at most `longest` tokens is read from the second text.

    Attributes:
        outputs: The names of the served start logits and end logits `[B, L]`.
    """

    outputs: tuple[str, str]
    longest: int
    allow_none: bool

    @property
    def types(self) -> list[str] | None:
        return None

    @property
    def reads(self) -> tuple[str, ...]:
        return self.outputs

    def most_spans(self, tokens: int) -> int:
        return 1


SpanRule = EntityRule | AnswerRule


def parts_of(text: str | tuple[str, ...]) -> tuple[str, ...]:
    """A text by itself, or the two texts of a pair."""
    return (text,) if isinstance(text, str) else text


def utf8(text: str) -> bytes:
    """Encodes a text. A lone surrogate becomes U+FFFD, which leaves character offsets the same."""
    return SURROGATES.sub("\ufffd", text).encode()


def character_spans(text: str, outputs: Mapping[str, np.ndarray]) -> list[Span]:
    """The spans in a file's outputs, with their byte offsets turned into characters."""
    data, used = utf8(text), outputs["spans"][:, 0] >= 0
    rows = zip(*(outputs[name][used].tolist() for name in SPAN_OUTPUTS), strict=True)
    return [
        (len(data[:start].decode()), len(data[:end].decode()), kind, score)
        for (start, end, kind), score in rows
    ]
