"""Keeps emoji, and symbols that a vocabulary lacks, from spoiling the words that they touch.

The rule is a `Split` step at the front of the pre-tokenizer. It is thus part of tokenizer.json, and
holds wherever that file is read.

- WordPiece makes one unknown token of a whole word if it lacks any character, so each symbol
  becomes a word of its own.
- A unigram vocabulary would spell the word after a symbol with pieces meant for the middle of a
  word, so a new word starts there.
- Byte-level BPE already parts letters from symbols, and lacks no character. It needs no rule.
"""

import json
import unicodedata
from collections.abc import Mapping
from typing import Any

import tokenizers

from bert_blocks.text.tokenizer import Tokenizer

#: Matches the blocks of pictographs, the keycap, and the selectors that ask for an emoji's look.
EMOJI = "[\u2139\u231a-\u23ff\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff\u20e3\ufe0e\ufe0f]"
# Symbols, numbers such as ② that are not digits, enclosing marks, and vendors' private pictures.
_CATEGORIES = ("S", "No", "Me", "Co")
_PATTERN_START = f"(?:{EMOJI}|(?![ -~"
#: The characters that a word can start with.
WORD_START = r"[\p{L}\p{Nd}]"
_BEFORE_A_WORD = f"(?={WORD_START})"


def with_symbols_apart(tokenizer: Tokenizer) -> Tokenizer:
    """Returns a tokenizer with the rule that suits its vocabulary: itself, if it has that."""
    steps = _steps(tokenizer)
    if (rule := _rule(tokenizer)) is None or steps[:1] == [rule] or tokenizer.has_python_parts:
        return tokenizer
    others = [step for step in steps if symbol_pattern(step) is None]
    described = {"type": "Sequence", "pretokenizers": [rule, *others]}
    pre_tokenizer = tokenizers.pre_tokenizers.Sequence([])
    pre_tokenizer.__setstate__(json.dumps(described).encode())
    return tokenizer.with_pre_tokenizer(pre_tokenizer)


def keeps_symbols_apart(tokenizer: Tokenizer) -> bool:
    return any(map(symbol_pattern, _steps(tokenizer)))


def symbol_pattern(step: Mapping[str, Any]) -> str | None:
    """If this step of a pre-tokenizer is the rule, the regex that matches one of its symbols."""
    pattern = step.get("pattern", {}).get("Regex", "")
    return pattern.removesuffix(_BEFORE_A_WORD) if pattern.startswith(_PATTERN_START) else None


def _steps(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The pre-tokenizer's steps, as tokenizer.json describes them."""
    if tokenizer.backend.pre_tokenizer is None:
        return []
    try:
        described = json.loads(tokenizer.backend.pre_tokenizer.__getstate__())
    except Exception:  # A custom step has no description. The library raises nothing more specific.
        return []
    return described.get("pretokenizers", [described])


def _rule(tokenizer: Tokenizer) -> dict[str, Any] | None:
    model = tokenizer.backend.model
    if isinstance(model, tokenizers.models.WordPiece):
        prefix, context, behavior = model.continuing_subword_prefix, "", "Isolated"
    elif isinstance(model, tokenizers.models.Unigram):
        prefix, context, behavior = "", _BEFORE_A_WORD, "MergedWithPrevious"
    else:
        return None
    # Symbols that the vocabulary can spell anywhere in a word, as in "25°C", are left as they are.
    vocabulary = tokenizer.backend.get_vocab(with_added_tokens=False)
    known = sorted(
        piece
        for piece in vocabulary
        if len(piece) == 1
        and not piece.isascii()
        and unicodedata.category(piece).startswith(_CATEGORIES)
        and prefix + piece in vocabulary
    )
    categories = "".join(rf"\p{{{name}}}" for name in _CATEGORIES)
    pattern = f"{_PATTERN_START}{''.join(known)}])[{categories}]){context}"
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}
