"""Makes new unlabelled inputs from a few, for a teacher to label (Tang et al., 2019)."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_blocks import checks
from bert_blocks.text.graphemes import grapheme_edges
from bert_blocks.text.inputs import as_list, as_texts, as_word_lists, is_one_text
from bert_blocks.text.units import UNSPACED

_SPLICED = _CROPPED = 0.25  # The shares of inputs that are joined to another, and that are cut.
_DROPPED, _SWAPPED = 0.1, 0.15  # The shares of words that are left out, and that are replaced.


def perturb(
    inputs: Any, count: int, rng: np.random.Generator, extra_words: Sequence[str] = ()
) -> list[Any]:
    """Returns `count` inputs, each made by splicing, cropping, dropping and swapping words.

    Args:
        inputs: Strings, tuples of two strings, or lists of words. The results have the same form.
        extra_words: Words that take half of the swaps. The rest go to the inputs' own words.
    """
    checks.check_integer("count", count, minimum=0)
    extra = [word for word in as_word_lists([extra_words], "extra_words")[0] if word.strip()]
    given = as_list(inputs, "inputs")
    is_split = not all(map(is_one_text, given))
    if is_split:
        rows = [[[word for word in row if word.strip()]] for row in as_word_lists(given, "inputs")]
    else:
        texts = as_texts(given, "inputs")
        rows = [list(map(_split, [text] if isinstance(text, str) else text)) for text in texts]
    if not (rows := [row for row in rows if all(row)]):
        raise ValueError("`inputs` has no text to make more from.")
    # The two sides of a pair, such as a question and a passage, each keep to their own words.
    pools = [list(itertools.chain(*side)) for side in zip(*rows, strict=True)]
    made: list[Any] = []
    # Every input is used before any is used again.
    for index in np.resize(rng.permutation(len(rows)), count):
        sides = zip(rows[index], rows[rng.integers(len(rows))], pools, strict=True)
        parts = [_vary(words, other, pool, extra or pool, rng) for words, other, pool in sides]
        if is_split:
            made.append(parts[0])
        else:
            made.append(tuple(map(_join, parts)) if len(parts) == 2 else _join(parts[0]))
    return made


def _vary(
    words: list[str], other: list[str], pool: list[str], extra: list[str], rng: np.random.Generator
) -> list[str]:
    if (choice := rng.random()) < _SPLICED:
        words = words[: rng.integers(len(words)) + 1] + other[rng.integers(len(other)) :]
    elif choice < _SPLICED + _CROPPED:
        length = rng.integers(len(words)) + 1
        words = words[rng.integers(len(words) - length + 1) :][:length]
    fates = rng.random(len(words))
    fates[rng.integers(len(words))] *= _SWAPPED + _DROPPED  # At least one word is chosen.
    varied = []
    for word, fate in zip(words, fates.tolist(), strict=True):
        if fate < _SWAPPED:
            source = extra if fate < _SWAPPED / 2 else pool
            varied.append(source[rng.integers(len(source))])
        elif fate >= _SWAPPED + _DROPPED:
            varied.append(word)
    return varied or words[:1]


def _split(text: str) -> list[str]:
    """Lists the words. In scripts without spaces, each grapheme counts as one."""
    if not UNSPACED.search(text):
        return text.split()
    graphemes = (text[a:b] for a, b in itertools.pairwise(grapheme_edges(text).tolist()))
    return "".join(f" {g} " if UNSPACED.match(g) else g for g in graphemes).split()


def _join(words: list[str]) -> str:
    return words[0] + "".join(
        word if UNSPACED.match(before) or UNSPACED.match(word) else " " + word
        for before, word in itertools.pairwise(words)
    )
