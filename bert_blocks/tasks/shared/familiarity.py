"""How much a text looks like the training data, at a size that does not depend on that data."""

import dataclasses
import functools
import unicodedata
from collections.abc import Sequence

import numpy as np

from bert_blocks.text.tokenizer import Tokenizer
from bert_blocks.text.vectors import unit_length

#: The name of the served output.
OUTPUT = "familiarity"
#: The shares that `Familiarity.distances` belong to. They are dense where thresholds are set.
SHARES = np.array([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.025, 0.01, 0], "float32")
_USUAL_THRESHOLD = int(np.argmin(np.abs(SHARES - 0.05)))
_LEAST_GAP = 0.002  # A steeper step would magnify the rounding errors of an export.


@dataclasses.dataclass(frozen=True, eq=False)
class Familiarity:
    """Measures the angle between a text's summary vector and the nearest class centre.

    Attributes:
        centres: `[classes, H]`, the unit direction of each class.
        distances: For each of `SHARES`, the distance that this share of held-out texts exceeded.
        counts: The examples behind each centre, so that a later fit can add its own.
        readable: For each token, 1 if `readable_tokens` accepts it. A text with no such token has
            a familiarity of 0. Formats 2 and 3 have neither this nor `counts`.
    """

    centres: np.ndarray
    distances: np.ndarray
    counts: np.ndarray | None = None
    readable: np.ndarray | None = None

    def __call__(self, summaries: np.ndarray, sequences: Sequence[np.ndarray]) -> np.ndarray:
        """The familiarity of each sequence of token ids, given its summary vector."""
        shares = np.interp(distances_to(self.centres, summaries), self.distances, SHARES)
        if self.readable is None:
            return shares
        return shares * [self.readable[ids].any() for ids in sequences]

    def adapted(self, label_order: list[int] | None, vocabulary_size: int) -> "Familiarity":
        """For a copy of the model with other labels, or added tokens. A new label has no centre."""
        order, readable = label_order or slice(len(self.centres)), self.readable
        if readable is not None:
            readable = np.pad(readable, (0, vocabulary_size - len(readable)), constant_values=1)
        counts = None if self.counts is None else np.pad(self.counts, (0, 1))[order]
        centres = np.pad(self.centres, [(0, 1), (0, 0)])[order]  # A new label's number is -1.
        return Familiarity(centres, self.distances, counts, readable)


def readable_tokens(tokenizer: Tokenizer, sequences: list[np.ndarray], size: int) -> np.ndarray:
    """Marks the tokens that give a model trained on `sequences` something to go on.

    A text without any has a vector made of special, unknown or foreign tokens, which may lie near
    a class by chance. These count: any word in a script that the data has, so that new words do;
    digits, if it has any; the symbols that it has; and punctuation only if some example has
    nothing else, since the "?" that ends every question says nothing by itself.
    """
    texts = tokenizer.backend.decode_batch([[index] for index in range(size)])
    scripts = [frozenset(filter(None, map(_script, text))) for text in texts]
    is_content = np.array([bool(text.strip()) for text in texts])
    is_content[list(tokenizer.special_token_ids)] = False

    used = [index for index in np.unique(np.concatenate(sequences)) if is_content[index]]
    known = frozenset().union(*(scripts[index] for index in used))
    readable = np.array([not known.isdisjoint(each) for each in scripts])
    readable[[index for index in used if not _is_punctuation(texts[index])]] = True
    readable &= is_content
    for ids in [ids for ids in sequences if not readable[ids].any()]:
        readable[ids] = is_content[ids]
    return readable.astype("uint8")


@functools.cache
def _script(character: str) -> str | None:
    """Unicode names each letter after its script, as in "THAI CHARACTER KO KAI"."""
    if character.isdigit():
        return "DIGIT"
    # A byte-level token that is part of a character decodes to this. Were only the used ones
    # marked as readable, the marks would spell out the training data's rare characters.
    if character == "\N{REPLACEMENT CHARACTER}":
        return "PART OF A CHARACTER"
    return unicodedata.name(character, "").partition(" ")[0] if character.isalpha() else None


def _is_punctuation(text: str) -> bool:
    return all(unicodedata.category(character)[0] in "PZ" for character in text)


def find_centres(summaries: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    """A class without examples gets a row of zeros."""
    sums = np.zeros((count, summaries.shape[1]), "float32")
    np.add.at(sums, classes, unit_length(summaries))
    return unit_length(sums)


def distances_to(centres: np.ndarray, summaries: np.ndarray) -> np.ndarray:
    cosines = (unit_length(summaries) @ centres.T).max(axis=-1)
    return np.sqrt(np.maximum(2 - 2 * cosines, 0))


def distance_quantiles(held_out: np.ndarray) -> np.ndarray:
    """Returns `Familiarity.distances`, given those of texts that the model had not seen."""
    # A new text is equally likely to fall in each gap between these, or beyond either end.
    ends = np.concatenate([[0], np.sort(held_out), [held_out.max() + held_out.std()]])
    return _spaced(np.interp(1 - SHARES, np.linspace(0, 1, len(ends)), ends))


def carried_over(known: Familiarity, theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Returns `Familiarity.distances` for a model that has learnt from the one with `known`.

    Given both models' distances for the same texts, it turns away as many of them at each share.
    """
    theirs, ours = np.sort(theirs), np.sort(ours)
    beyond = ours[-1] + 2 - theirs[-1]  # No distance is above 2.
    return _spaced(np.interp(known.distances, [0, *theirs, 2], [0, *ours, beyond]))


def _spaced(distances: np.ndarray) -> np.ndarray:
    """Parts the distances by `_LEAST_GAP`, away from the usual threshold, which stays put."""
    gaps = _LEAST_GAP * np.arange(len(distances))
    level = distances - gaps
    nearer = np.minimum.accumulate(level[_USUAL_THRESHOLD::-1])[:0:-1]
    further = np.maximum.accumulate(level[_USUAL_THRESHOLD:])
    return (np.concatenate([nearer, further]) + gaps).astype("float32")
