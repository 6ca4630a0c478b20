"""Adds tokens to a trained tokenizer."""

import copy
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers
from tokenizers import decoders

from bert_blocks import checks
from bert_blocks.text.encoding import normalized
from bert_blocks.text.inputs import SURROGATES
from bert_blocks.text.tokenizer import Tokenizer


def check_new_tokens(tokens: Any) -> list[str]:
    if isinstance(tokens, str | bytes | Mapping) or not isinstance(tokens, Iterable):
        raise TypeError(f"`add_tokens` must be a list of strings. Received: {tokens!r:.80}")
    # A set's order differs between processes, and the ids must not.
    tokens = sorted(tokens, key=str) if isinstance(tokens, set | frozenset) else list(tokens)
    for token in tokens:
        if not isinstance(token, str):
            raise TypeError(f"`add_tokens` must hold only strings. Received: {token!r:.80}")
        if not token or token != token.strip() or SURROGATES.search(token):
            raise ValueError(
                f"Each of `add_tokens` must be text with no space at its ends. Received: {token!a}"
            )
    return list(map(str, tokens))


def with_tokens(tokenizer: Tokenizer, tokens: list[str]) -> tuple[Tokenizer, dict[int, list[int]]]:
    """Returns a larger copy, and for each new id the ids that spelled its token before.

    A token is found wherever its normalized text stands, as transformers' added tokens are.
    """
    old = tokenizer.backend
    # Except in WordPiece, a space belongs to the piece after it, and would be left by itself.
    takes_space = not isinstance(old.model, tokenizers.models.WordPiece)
    new: dict[str, tuple[str, list[int]]] = {}
    known = []
    for token in dict.fromkeys(tokens):
        pieces = old.encode(f" {token}", add_special_tokens=False).ids
        if not (text := normalized(old, token)).strip() or not pieces:
            raise ValueError(f"The tokenizer drops all of {token!a}, so it cannot be added.")
        is_whole = len(pieces) == 1 and pieces[0] not in tokenizer.special_token_ids
        if is_whole or text in new or old.token_to_id(token) is not None:
            known.append(token)
        else:
            new[text] = token, pieces
    if known:
        checks.announce(f"The vocabulary already has {_listed(known)}, so no row is added.")
    _warn_of_broken_words(old, list(new))

    backend: Any = copy.deepcopy(old)
    rules = {"normalized": True, "lstrip": takes_space}
    backend.add_tokens([tokenizers.AddedToken(token, **rules) for token, _ in new.values()])
    sources = {backend.token_to_id(token): pieces for token, pieces in new.values()}
    if takes_space and new and backend.decoder is not None:
        _decode_with_spaces(backend, list(map(backend.id_to_token, sources)))
    return tokenizer.rebuilt(json.loads(backend.to_str())), sources


def _warn_of_broken_words(backend: tokenizers.Tokenizer, texts: list[str]) -> None:
    words = "\n".join(sorted(backend.get_vocab(with_added_tokens=False)))
    if inside := [text for text in texts if text.isalpha() and text in words]:
        word = next(word for word in words.split("\n") if inside[0] in word)
        checks.announce(
            f"Added tokens are also found inside words, so {_listed(inside)} will split words "
            f"that the model knows, such as {word!r}."
        )


def _decode_with_spaces(backend: tokenizers.Tokenizer, tokens: list[str]) -> None:
    """Makes `decode` write a space before each new token, which took that space when encoded."""
    space = "▁" if "Metaspace" in json.dumps(json.loads(backend.to_str())["decoder"]) else " "
    either = "|".join(re.sub(r"([ -/:-@\[-^`{-~])", r"[\\\1]", token) for token in tokens)
    start = tokenizers.Regex(rf"\A(?=(?:{either})\z)")
    backend.decoder = decoders.Sequence([decoders.Replace(start, space), backend.decoder])


def _listed(tokens: list[str]) -> str:
    more = f" and {len(tokens) - 5} more" if len(tokens) > 5 else ""
    return ", ".join(map(repr, tokens[:5])) + more
