"""Gives ids to the characters that training data has and a vocabulary lacks.

They take the ids of pieces that the vocabulary can spare, so the token table keeps its shape.
"""

import collections
import itertools
import json
import string
from collections.abc import Iterator

import numpy as np
import tokenizers

from bert_blocks import checks
from bert_blocks.text.encoding import normalized
from bert_blocks.text.inputs import SURROGATES
from bert_blocks.text.offsets import mend_offsets
from bert_blocks.text.pieces import Pieces, read_pieces
from bert_blocks.text.symbols import with_symbols_apart
from bert_blocks.text.tokenizer import Tokenizer

# New characters displace real pieces only until they make up this share of the vocabulary.
_MOST_LEARNT = 0.01


def for_training(tokenizer: Tokenizer) -> Tokenizer:
    """Makes the changes that suit any training text. Returns `tokenizer` if it has them already.

    Symbols are parted from words. If the vocabulary has small letters but no capitals, text is
    lowercased: bert-base-chinese is published without that step, so it cannot read "SIM".
    """
    normalizer = tokenizer.backend.normalizer
    if (
        isinstance(normalizer, tokenizers.normalizers.BertNormalizer)
        and not normalizer.lowercase
        and all(tokenizer.token_to_id(letter) is not None for letter in string.ascii_lowercase)
        and all(tokenizer.token_to_id(letter) is None for letter in string.ascii_uppercase)
        and not tokenizer.has_python_parts
    ):
        file = json.loads(tokenizer.backend.to_str())
        # Unless `strip_accents` is set, lowercasing would also strip accents.
        file["normalizer"] |= {"lowercase": True, "strip_accents": bool(normalizer.strip_accents)}
        tokenizer = tokenizer.rebuilt(file)
    return with_symbols_apart(tokenizer)


def with_characters_of(
    tokenizer: Tokenizer, texts: list[str], rows: int
) -> tuple[Tokenizer, dict[int, str]]:
    """Returns a tokenizer that reads the texts, and the character that each new id stands for.

    The result does not depend on the order of the texts. If there is nothing to change, it is
    `tokenizer` itself.

    Args:
        rows: The size of the model's token table, which no id may reach.
    """
    kinds = tokenizers.models.WordPiece, tokenizers.models.Unigram
    if not isinstance(tokenizer.backend.model, kinds) or tokenizer.has_python_parts:
        return tokenizer, {}
    tokenizer = for_training(tokenizer)
    unknown_words, used = _survey(tokenizer, texts)
    if not unknown_words:
        return tokenizer, {}
    pieces = read_pieces(tokenizer)
    counts: collections.Counter[str] = collections.Counter()
    for word, count in unknown_words.items():
        counts.update(dict.fromkeys(pieces.missing(word), count))
    wanted = sorted(counts, key=lambda name: (-counts[name], name))
    spare = _spare_ids(tokenizer, pieces, rows, used)
    names = {index: name for name, index in zip(wanted, spare, strict=False)}

    # One character that is left unknown still differs from all the others.
    if len(left := list(dict.fromkeys(name[-1] for name in wanted[len(names) :]))) > 1:
        checks.announce(
            f"The vocabulary lacks {len(left)} characters of the training text and has no room for "
            f"them, so the model cannot tell them apart: {' '.join(left[:20])}. Pass those that "
            "matter to `build_bert` as `add_tokens`."
        )
    if names:
        tokenizer = with_symbols_apart(pieces.renamed(names))
    return tokenizer, {index: name[-1] for index, name in names.items()}


def _survey(tokenizer: Tokenizer, texts: list[str]) -> tuple[collections.Counter[str], set[int]]:
    """Counts the normalized stretches that become unknown tokens, and lists the ids in use."""
    tokenizer = tokenizer.limited(tokenizer.max_length, announce=False)
    unknown_id = tokenizer.unknown_token_id
    used: set[int] = set()
    affected = []
    for text, (tokens,) in zip(texts, tokenizer.split(texts), strict=True):
        used.update(ids := tokens.token_ids.tolist())
        if unknown_id in ids:
            affected.append(SURROGATES.sub("\ufffd", text))
    words: collections.Counter[str] = collections.Counter()
    for text, (tokens,) in zip(affected, tokenizer.split(affected, offsets=True), strict=True):
        mend_offsets(tokenizer, text, tokens)
        for start, end in np.asarray(tokens.offsets)[tokens.token_ids == unknown_id].tolist():
            if (word := text[start:end]).strip() != tokenizer.special_tokens["unk"]:
                words.update(normalized(tokenizer.backend, word).split())
    return words, used


def _spare_ids(tokenizer: Tokenizer, pieces: Pieces, rows: int, used: set[int]) -> Iterator[int]:
    """Yields the ids that tokenizing never produces, and then those of the rarest pieces.

    No id that the training text `used` is among them, so its words keep their tokens. Other words
    that had one of the rare pieces are then spelled with shorter ones.
    """
    needed = used | pieces.fixed | set(tokenizer.added_token_ids)
    room = int(_MOST_LEARNT * rows) - len(tokenizer.learnt_tokens)
    for index in itertools.chain(range(len(pieces.names), rows), pieces.unreachable()):
        if index not in needed:
            needed.add(index)
            room -= 1
            yield index
    rarest = (
        index
        for index in np.argsort(pieces.prior, kind="stable").tolist()
        if index not in needed and len(pieces.texts[index].strip()) > 1 and pieces.can_spell(index)
    )
    yield from itertools.islice(rarest, max(room, 0))
