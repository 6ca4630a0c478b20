"""Cuts a vocabulary down to the pieces that text like the user's needs."""

import string
import unicodedata
from collections.abc import Iterable

import numpy as np

from bert_blocks import checks
from bert_blocks.text.encoding import normalized
from bert_blocks.text.inputs import SURROGATES, as_texts
from bert_blocks.text.pieces import Pieces, read_pieces
from bert_blocks.text.tokenizer import Tokenizer

# A single character is worth this many usual pieces: a word that lacks one becomes unknown, whereas
# a word that lacks a longer piece is only split.
_CHARACTER_WORTH = 30
_USUAL_LENGTH = 4  # A piece with fewer letters is worth more, and one with more is worth less.
_TRUST_IN_SPELLING = 0.75  # Runs of letters overlap, so their evidence is discounted.
_FEW_PIECES = 100  # With this many seen pieces, the evidence of their spelling counts half.


class VocabularyRanking:
    """Orders a tokenizer's pieces by how much new text of the same kind as `texts` needs them.

    Attributes:
        fewest: The smallest size. It holds the special and added tokens, and spells printable
            ASCII and the characters of the texts.
        used: From this size on, the texts are tokenized as before.
        useful: Beyond this size there are only pieces of other scripts, and placeholders.
    """

    def __init__(self, tokenizer: Tokenizer, texts: Iterable[str]) -> None:
        rows = as_texts(texts if isinstance(texts, str) else list(texts))
        # A repeated text, such as the passage of many questions, tells nothing new.
        strings = list({s: 0 for row in rows for s in ([row] if isinstance(row, str) else row)})
        self._pieces = pieces = read_pieces(tokenizer)
        tokenizer = tokenizer.limited(tokenizer.max_length, announce=False)
        # How often each piece occurs, and in how many texts.
        counts, spread = np.zeros((2, len(pieces.names)))
        for (tokens,) in tokenizer.split(strings):
            ids, repeats = np.unique(tokens.token_ids, return_counts=True)
            counts[ids] += repeats
            spread[ids] += 1
        if not counts.any():
            raise ValueError("`texts` has no text to choose a vocabulary by.")
        seen = counts > 0
        prior = _adapted_prior(pieces, seen)

        # Good-Turing: pieces that only one text has show how much of a new text will be new.
        # Each seen piece gives up the same part of one sighting to pay for that.
        novelty = counts[spread == 1].sum() / (counts.sum() + 1)
        known = counts * (1 - (spread == 1).sum() / (seen.sum() + 1) / np.maximum(spread, 1))
        shares = (1 - novelty) * _as_shares(known) + novelty * _as_shares(prior * ~seen)

        # Witten-Bell: the prior weighs as much as one sighting of each piece that was seen.
        # Short pieces count for more, as the words that lose their own pieces fall back on them.
        # Merged pieces bring their shorter parts with them anyway.
        lengths = np.array([max(len(text.strip(" ")), 1) for text in pieces.texts])
        shortness = 1 if pieces.parts else _USUAL_LENGTH / lengths
        worth = np.where(lengths == 1, _CHARACTER_WORTH, shortness)
        worth = spread + seen.sum() * prior * worth
        worth[list(_required(tokenizer, pieces, strings, seen))] = np.inf
        sizes = np.array([len(name) for name in pieces.names])
        for index in sorted(pieces.parts, key=lambda index: -sizes[index]):
            for part in pieces.parts[index]:
                worth[part] = max(worth[part], worth[index])
        order = np.lexsort((sizes, -worth))  # In a tie, a piece comes after its shorter parts.
        self._order = order[sizes[order] > 0]
        self._coverage = np.cumsum(_as_shares(shares[self._order]))
        self.fewest = int(np.isinf(worth).sum())
        self.used = max(self.fewest, int(np.flatnonzero(seen[self._order])[-1]) + 1)
        self.useful = int(np.count_nonzero(worth))

    def coverage(self, size: int) -> float:
        """The estimated share of a new text's tokens that a vocabulary of this size still has."""
        return min(float(self._coverage[self._checked(size) - 1]), 1.0)

    def keep(self, size: int) -> tuple[Tokenizer, np.ndarray]:
        """Returns a tokenizer of at most `size` pieces, and their old ids, which increase."""
        old_ids = np.sort(self._order[: self._checked(size)])
        return self._pieces.subset(old_ids.tolist()), old_ids

    def _checked(self, size: int) -> int:
        checks.check_integer("size", size)
        if size < self.fewest:
            raise ValueError(
                f"A vocabulary of {size} cannot hold the special tokens and spell the texts. "
                f"The smallest that can has {self.fewest} pieces."
            )
        return min(size, len(self._order))


def _required(tokenizer: Tokenizer, pieces: Pieces, texts: list[str], seen: np.ndarray) -> set[int]:
    """The ids that every size keeps, so that nothing which the texts spell becomes unknown."""
    used = np.flatnonzero(seen).tolist()
    # Characters come from the texts, which include unknown words, and also from the pieces in use,
    # which include those that the normalizer composes.
    characters = SURROGATES.sub("", " ".join(set(string.printable).union(*texts)))
    characters += normalized(tokenizer.backend, characters)
    characters += "".join(pieces.texts[index] for index in used if index not in pieces.fixed)
    required = (
        pieces.fixed | pieces.find(tokenizer.learnt_tokens) | pieces.alphabet(set(characters))
    )
    # A character may exist only inside longer pieces. The words that have it keep all of theirs.
    if whole := [i for i in used if i not in pieces.fixed and not pieces.can_spell(i)]:
        for (tokens,) in tokenizer.split(texts, offsets=True):
            words = np.asarray(tokens.word_ids)
            needed = np.isin(words, words[np.isin(tokens.token_ids, whole)])
            required.update(tokens.token_ids[needed].tolist())
    return required


def _adapted_prior(pieces: Pieces, seen: np.ndarray) -> np.ndarray:
    """The tokenizer's own shares, moved to the scripts and the spelling of the seen pieces."""
    ordinary = pieces.prior > 0
    ordinary[list(pieces.fixed)] = False
    seen = seen & ordinary
    # All the pieces lie end to end, each closed by a zero.
    codes = np.frombuffer("\0".join([*pieces.texts, ""]).encode("utf-32-le"), "uint32")
    lengths = np.array([len(text) + 1 for text in pieces.texts])
    owners = np.repeat(np.arange(len(seen)), lengths)
    alphabet = np.flatnonzero(np.bincount(codes))
    letters = np.searchsorted(alphabet, codes)
    scripts = np.unique([_script(chr(code)) for code in alphabet], return_inverse=True)[1][letters]

    # A piece belongs to the script, among its own, that the texts use least. Script 0 is none.
    by_use = np.argsort(-np.bincount(scripts, seen[owners])[1:], kind="stable") + 1
    places = np.argsort(np.concatenate([[0], by_use]))
    script = np.maximum.reduceat(places[scripts], np.cumsum(lengths) - lengths)
    is_used = np.bincount(places[scripts], seen[owners], len(places)) > 0
    shares = np.bincount(script, seen, len(places)) + is_used

    prior = pieces.prior * ordinary * (shares[script] > 0)
    prior *= _likeness(letters, owners, seen, prior > 0, script)
    totals = np.bincount(script, prior)
    return _as_shares(prior * shares[script] / np.where(totals, totals, 1)[script])


def _likeness(
    letters: np.ndarray,
    owners: np.ndarray,
    seen: np.ndarray,
    rivals: np.ndarray,
    script: np.ndarray,
) -> np.ndarray:
    """How much likelier each piece's runs of letters are in the seen pieces than in their rivals.

    This tells the texts' language from the others that share its script.
    """
    evidence = np.zeros(len(seen))
    rates = np.bincount(script, seen) / np.maximum(np.bincount(script, rivals), 1)
    runs = letters
    for length in (1, 2, 3):
        if length > 1:
            runs = runs[:-1] * (letters.max() + 1) + letters[length - 1 :]
        inside = (owners[: len(runs)] == owners[length - 1 :]) & rivals[owners[: len(runs)]]
        kinds, piece = np.unique(runs[inside], return_inverse=True)[1], owners[: len(runs)][inside]
        found, expected = np.bincount(kinds, seen[piece]), np.bincount(kinds, rates[script[piece]])
        ratios = np.log((found + 2) / (expected + 2))
        evidence += np.bincount(piece, ratios[kinds], len(seen))
    trust = _TRUST_IN_SPELLING * seen.sum() / (seen.sum() + _FEW_PIECES)
    return np.exp(trust * evidence / np.sqrt(np.bincount(owners)))


def _script(character: str) -> str:
    """The first word of a letter's name. Punctuation, signs and ASCII digits have none."""
    category = unicodedata.category(character)
    is_foreign_digit = category == "Nd" and not character.isascii()
    # Byte-level pieces that hold part of a character read as U+FFFD.
    if category[0] in "LM" or is_foreign_digit or character == "\ufffd":
        return unicodedata.name(character, "UNNAMED").split()[0]
    return ""


def _as_shares(weights: np.ndarray) -> np.ndarray:
    return weights / (weights.sum() or 1)
