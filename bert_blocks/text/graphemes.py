"""Where a text can be cut without parting a letter from its marks, or breaking an emoji.

These are the rules of Unicode's annex 29, but for the few classes that `unicodedata` lacks. There
they err towards joining: every mark stays with its letter, and so does any letter after a linker.
The `\\X` of tokenizers cuts conjuncts, and that of regex takes quadratic time on a run of flags.
"""

import functools
import re
import unicodedata

import numpy as np

# Each character is given a one-letter class, so that the rules can be patterns.
_CLASSES = {
    "z": "\u200d",  # The zero-width joiner.
    "j": "\u200c",  # The non-joiner, which extends a letter but prevents a conjunct.
    "k": (  # Linkers, which make a conjunct of two consonants.
        "\u094d\u09cd\u0acd\u0b4d\u0c4d\u0d4d\u1039\u17d2\u1a60\u1b44\u1bab\u1cf5\u1cf6\ua9c0\uaaf6"
        "\U00010a3f\U00011133\U0001193e\U00011a3a\U00011a47\U00011a99"
    ),
    "x": "\u0e33\u0eb3\uff9e\uff9f\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f",  # Used as marks.
    "p": (  # Signs that belong to the next character.
        "\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2\u0d4e\U000110bd\U000110cd\U000111c2\U000111c3"
        "\U0001193f\U00011941\U00011a84-\U00011a89\U00011d46"
    ),
    "r": "\U0001f1e6-\U0001f1ff",  # Halves of flags.
    "s": "\u203c\u2049\u2139\u3030\u303d",  # Emoji that are not filed as symbols.
    "l": "\u1100-\u115f\ua960-\ua97c",  # Hangul's leading consonants,
    "v": "\u1160-\u11a7\ud7b0-\ud7c6",  # vowels,
    "t": "\u11a8-\u11ff\ud7cb-\ud7fb",  # trailing consonants
    "h": "\uac00-\ud7a3",  # and whole syllables.
}
_LISTED = re.compile("|".join(f"(?P<{name}>[{members}])" for name, members in _CLASSES.items()))
# Marks, symbols, letters without case, and controls. What is unassigned may be a newer emoji.
_CATEGORIES = {
    "M": "x",
    "S": "s",
    "Cn": "s",
    "Lo": "c",
    **dict.fromkeys(("Cc", "Cf", "Zl", "Zp"), "n"),
}
# These are patterns over the classes. The last character of each match is joined to the next.
PAIR_RULE = re.compile("[^n](?=[xkzj])|p(?=[^n])|z(?=s)|l(?=[lvh])|[hv](?=[vt])|t(?=t)")
_CONJUNCT_RULE = re.compile("k[xz]*(?=c)")


def grapheme_edges(text: str) -> np.ndarray:
    """The offset at which each grapheme starts, and then the text's length."""
    is_edge = np.ones(len(text) + 1, bool)
    inside = [match.start() + 1 for match in re.finditer("\r\n", text)]
    if not text.isascii():
        classes = "".join(map(_cached_class_of, text))
        for rule in (PAIR_RULE, _CONJUNCT_RULE):
            inside += [match.end() for match in rule.finditer(classes)]
        inside += [match.start() + 1 for match in re.finditer("rr", classes)]
    is_edge[inside] = False
    return np.flatnonzero(is_edge)


def class_of(character: str) -> str:
    """The letter that stands for the character in the rules, or "." if none names it."""
    if match := _LISTED.match(character):
        return str(match.lastgroup)
    category = unicodedata.category(character)
    return _CATEGORIES.get(category) or _CATEGORIES.get(category[0], ".")


_cached_class_of = functools.lru_cache(1 << 14)(class_of)
