"""Offsets that spans can rely on."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from bert_blocks.text.encoding import Encoding
from bert_blocks.text.inputs import Text
from bert_blocks.text.symbols import EMOJI, keeps_symbols_apart
from bert_blocks.text.tokenizer import Tokenizer

_DROPPED = re.compile("[\x01-\x08\x0b\x0e-\x1f\x7f\x8f\x9f]")
_EMOJI = re.compile(EMOJI)


def split_with_offsets(tokenizer: Tokenizer, texts: Sequence[Text]) -> Iterator[list[Encoding]]:
    """As `tokenizer.split`, with offsets from which entities and answers can be read.

    If the model was trained here, an unknown emoji is one that its training data never had. The
    model's tag for it is a guess, so its offsets are emptied, and no span starts or ends there.
    """
    hides_emoji = keeps_symbols_apart(tokenizer)
    for text, parts in zip(texts, tokenizer.split(texts, offsets=True), strict=True):
        for string, tokens in zip([text] if isinstance(text, str) else text, parts, strict=True):
            mend_offsets(tokenizer, string, tokens)
            if hides_emoji and not string.isascii():
                _hide_unknown_emoji(string, tokens, tokenizer.unknown_token_id)
        yield parts


def mend_offsets(tokenizer: Tokenizer, text: str, tokens: Encoding) -> None:
    """Corrects the offsets of a text whose control characters the normalizer drops.

    If SentencePiece's normalizer drops characters at the start of a text, or after an added token,
    the tokenizers library counts as if they had never been there, and later offsets are too small.
    The text without them has the same tokens, and right offsets.
    """
    normalizer, controls = tokenizer.backend.normalizer, "".join(_DROPPED.findall(text))
    if not controls or not normalizer or normalizer.normalize_str(controls):
        return
    (plain,) = next(tokenizer.split([_DROPPED.sub("", text)], offsets=True))
    if np.array_equal(plain.token_ids, tokens.token_ids):
        places = np.delete(np.arange(len(text) + 1), [x.start() for x in _DROPPED.finditer(text)])
        starts, ends = np.asarray(plain.offsets).T
        ends = np.where(ends > starts, places[ends - 1] + 1, places[starts])
        tokens.offsets = np.stack([places[starts], ends], axis=1, dtype="int32")


def _hide_unknown_emoji(text: str, tokens: Encoding, unknown_id: int | None) -> None:
    starts, ends = np.asarray(tokens.offsets).T
    for index in np.flatnonzero(tokens.token_ids == unknown_id):
        if _EMOJI.match(text, starts[index]):
            ends[index] = starts[index]
            # A lone "▁" before the emoji has the emoji's offsets too.
            if index and starts[index - 1] == starts[index]:
                ends[index - 1] = starts[index]
