"""A text that is to be tagged: its words, its tokens, and the entities in it."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bert_blocks import display
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.inputs import as_list
from bert_blocks.text.tags import Chunk
from bert_blocks.text.windows import Window
from bert_blocks.text.words import Words, find_words


@dataclasses.dataclass(frozen=True)
class Entity(display.Shown):
    """`text` is `your_string[start:end]`, and `score` the mean probability of its words' tags.

    `value` is the canonical value if the text is one of the model's synonyms, and else the text.
    """

    text: str
    label: str
    start: int
    end: int
    score: float
    value: str = ""

    def __post_init__(self) -> None:
        if not self.value:
            object.__setattr__(self, "value", self.text)

    def as_row(self) -> display.Row:
        return dataclasses.asdict(self)


class Document(NamedTuple):
    """A text, made ready for a tagger.

    Attributes:
        words: The units that each get a tag.
        parts: If the user's listed words were cut into smaller units, a slice of `words` for each.
    """

    text: str
    words: Words
    windows: list[Window]
    tokens: Encoding
    parts: list[slice] | None = None

    def found(self, by_token: bool) -> "Document":
        """A copy whose words are found from the tokens, as `tag` finds them."""
        return self._replace(words=find_words(self.text, self.tokens, by_token))

    def divided(self, by_token: bool) -> "Document":
        """Cuts listed words, such as "Jean-Paul", into the parts that `tag` would read."""
        found = self.found(by_token)
        stops = np.searchsorted(found.words.spans[:, 0], self.words.spans[:, 1]).tolist()
        return found._replace(parts=[slice(*pair) for pair in itertools.pairwise([0, *stops])])

    def word_logits(self, results: list[np.ndarray], outside: int) -> np.ndarray:
        """Each word's logits. A word without tokens, such as one cut off, gets the outside tag."""
        logits = np.zeros((len(self.words.spans), results[0].shape[-1]), "float32")
        logits[:, outside] = 1e4
        logits[self.words.first_tokens >= 0] = np.concatenate(results)
        return logits


def as_spans(target: Any, length: int, where: str) -> list[Chunk]:
    spans = sorted(_as_span(span, where) for span in as_list(target, where.strip("`")))
    previous_end = 0
    for start, end, _ in spans:
        if not previous_end <= start < end <= length:
            raise ValueError(
                f"The span ({start}, {end}) in {where} is empty, overlaps another, or lies outside "
                f"its text of {length} characters."
            )
        previous_end = end
    return spans


def _as_span(span: Any, where: str) -> tuple[int, int, str]:
    try:
        if isinstance(span, Entity):
            span = dataclasses.asdict(span)
        is_named = isinstance(span, Mapping)
        start, end, label = (span["start"], span["end"], span["label"]) if is_named else span
        return int(start), int(end), label.decode() if isinstance(label, bytes) else str(label)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"With strings as inputs, {where} must list (start, end, label) spans. Received: "
            f"{span!r}. For a tag on each word, pass lists of words as the inputs."
        ) from error
