"""Slips of typing, so that a model can learn to read through them."""

import re

import numpy as np

from bert_blocks.text.units import UNSPACED

#: The share of the longer words that get a slip, in a text that is typed carelessly.
CARELESS = 0.25
#: Matches a letter or a mark. `\w` lacks marks, so this rules out spaces, digits and signs.
LETTER = r"[^\s\d!-@\[-`{-~\u2000-\u2bff\u3000-\u3004\uff01-\uff20\U0001f000-\U0001faff]"
# A slip in a shorter word too often makes another word, as "on" and "no".
_LONG_WORD = re.compile(rf"[^\W\d_]{LETTER}{{3,}}")
_CONTEXT = 200  # Characters. They show the alphabet as well as a whole document does.


def with_slips(text: str, rng: np.random.Generator, share: float = CARELESS) -> str:
    """Mistypes about `share` of the words of four letters or more.

    Scripts without spaces are left alone: one character more or less there is another word.
    """

    def retyped(match: re.Match[str]) -> str:
        word = match[0]
        return word if rng.random() >= share or UNSPACED.search(word) else mistyped(word, text, rng)

    return _LONG_WORD.sub(retyped, text)


def mistyped(word: str, context: str, rng: np.random.Generator) -> str:
    """Drops, doubles, swaps or replaces one letter of a word, but seldom the first.

    A wrong letter is drawn from `context`, which suits any alphabet and needs no keyboard layout.
    """
    place = int(rng.integers(rng.random() > 0.1, len(word)))
    before, letter, after = word[:place], word[place], word[place + 1 :]
    match int(rng.integers(4)):
        case 0:
            return before + after
        case 1:
            return before + letter * 2 + after
        case 2 if after:
            return before + after[0] + letter + after[1:]
    others = [each for each in context[:_CONTEXT].lower() if each.isalpha() and each != letter]
    return before + (others[rng.integers(len(others))] if others else "") + after
