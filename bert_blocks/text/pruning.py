"""Cuts a vocabulary down to the pieces that text like the user's needs."""

import collections
import string
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from bert_blocks import checks
from bert_blocks.text.encoding import normalized
from bert_blocks.text.inputs import SURROGATES
from bert_blocks.text.pieces import Pieces, read_pieces
from bert_blocks.text.tokenizer import Tokenizer
from bert_blocks.text.units import UNSPACED

T = TypeVar("T")
Row = str | Sequence[str]

# A single character is worth this many usual pieces: a word that lacks one becomes unknown, whereas
# a word that lacks a longer piece is only split.
_CHARACTER_WORTH = 30
_USUAL_LENGTH = 4  # A piece with fewer letters is worth more, and one with more is worth less.
_TRUST_IN_SPELLING = 0.75  # Runs of letters overlap, so their evidence is discounted.
_FEW_PIECES = 100  # With this many seen pieces, the evidence of their spelling counts half.


class VocabularyRanking:
    """Orders a tokenizer's pieces by how much new text of the same kind as `texts` needs them.

    A vocabulary is shipped to strangers, so it must not show what one person wrote. A piece gains
    nothing by being in the texts unless several of them have it.

    Args:
        texts: For each row of the data, its text or a tuple of its texts.
        fewest_texts: How many texts must have a piece for that to count.

    Attributes:
        fewest: The smallest size. It holds the special and added tokens, and spells printable
            ASCII and the characters of the texts, but for ideographs that too few of them have.
        seen: Marks the pieces that the texts have, by their old ids.
        used: From this size on, the texts are tokenized as before.
        useful: Beyond this size there are only pieces of other scripts, and placeholders.
    """

    def __init__(self, tokenizer: Tokenizer, texts: Iterable[Row], fewest_texts: int = 2) -> None:
        rows = [(row,) if isinstance(row, str) else tuple(row) for row in texts]
        # A repeated text, such as the passage of many questions, tells nothing new.
        strings = list({text: 0 for row in rows for text in row})
        self._pieces = pieces = read_pieces(tokenizer)
        tokenizer = tokenizer.limited(tokenizer.max_length, announce=False)
        # How often each piece occurs, and in how many texts.
        counts, spread = np.zeros((2, len(pieces.names)))
        pieces_of = {}
        for text, (tokens,) in zip(strings, tokenizer.split(strings), strict=True):
            ids, repeats = np.unique(tokens.token_ids, return_counts=True)
            counts[ids] += repeats
            spread[ids] += 1
            pieces_of[text] = ids.tolist()
        if not counts.any():
            raise ValueError("`texts` has no text to choose a vocabulary by.")
        self.seen = seen = counts > 0
        shared = np.zeros(len(counts), bool)
        shared[list(_shared(rows, pieces_of.__getitem__, fewest_texts))] = True
        prior = _adapted_prior(pieces, seen, shared)

        # Good-Turing: pieces that only one text has show how much of a new text will be new.
        # Each seen piece gives up the same part of one sighting to pay for that.
        novelty = counts[spread == 1].sum() / (counts.sum() + 1)
        known = counts * (1 - (spread == 1).sum() / (seen.sum() + 1) / np.maximum(spread, 1))
        shares = (1 - novelty) * _as_shares(known) * shared
        # The rest of a text is its rarer words, which are spread more evenly than the prior.
        shares += (1 - shares.sum()) * _as_shares(np.sqrt(prior) * ~shared)

        # Witten-Bell: the prior weighs as much as one sighting of each piece that was seen.
        # Short pieces count for more, as the words that lose their own pieces fall back on them.
        # Merged pieces bring their shorter parts with them anyway.
        lengths = np.array([max(len(text.strip(" ")), 1) for text in pieces.texts])
        shortness = 1 if pieces.parts else _USUAL_LENGTH / lengths
        worth = np.where(lengths == 1, _CHARACTER_WORTH, shortness)
        worth = spread * shared + max(shared.sum(), 1) * prior * worth
        # How often a new text is expected to have each piece, up to a factor.
        self._frequency = spread * shared + max(shared.sum(), 1) * prior
        self._frequency[list(pieces.fixed)] = np.inf
        private = _private_ideographs(tokenizer, rows, fewest_texts)
        worth[list(_required(tokenizer, pieces, strings, seen, shared, private))] = np.inf
        sizes = np.array([len(name) for name in pieces.names])
        for index in sorted(pieces.parts, key=lambda index: -sizes[index]):
            for part in pieces.parts[index]:
                worth[part] = max(worth[part], worth[index])
        # `fit` puts unknown characters into the vocabulary, where they would show at any size.
        unlearnt = list(pieces.find(x for x in tokenizer.learnt_tokens if x[-1] in private))
        sizes[unlearnt], worth[unlearnt] = 0, 0
        order = np.lexsort((sizes, -worth))  # In a tie, a piece comes after its shorter parts.
        self._order = order[sizes[order] > 0]
        self._coverage = np.cumsum(_as_shares(shares[self._order]))
        self.fewest = int(np.isinf(worth).sum())
        self.used = max(self.fewest, int(np.flatnonzero(seen[self._order]).max(initial=0)) + 1)
        self.useful = int(np.count_nonzero(worth))

    def coverage(self, size: int) -> float:
        """The estimated share of a new text's tokens that a vocabulary of this size still has."""
        return min(float(self._coverage[self._checked(size) - 1]), 1.0)

    def old_ids(self, size: int) -> np.ndarray:
        """The ids of the first `size` pieces, in increasing order."""
        return np.sort(self._order[: self._checked(size)])

    def keep(self, size: int) -> tuple[Tokenizer, np.ndarray]:
        """Returns a tokenizer of at most `size` pieces, and their old ids, which increase."""
        old_ids = self.old_ids(size)
        return self._pieces.subset(old_ids.tolist()), old_ids

    def by_frequency(self, size: int) -> np.ndarray:
        """The ids of the tokenizer that `keep` returns, from the commonest piece to the rarest."""
        return np.argsort(-self._frequency[self.old_ids(size)], kind="stable")

    def words_and_endings(self, size: int) -> tuple[dict[int, str], list[str]]:
        """The pieces of letters that start a word, by their old ids, and those that continue one.

        Both are of the texts' scripts, among the first `size`, and listed from the commonest.
        """
        ids = self._order[: min(self._checked(size), self.useful)]
        words, endings = {}, []
        for index in ids[np.argsort(-self._frequency[ids], kind="stable")].tolist():
            text = self._pieces.texts[index]
            if index in self._pieces.fixed or not all(map(_is_letter, text.strip() or " ")):
                continue
            if UNSPACED.match(text.strip()) or (text[0] == " " and len(text) > 2):
                words[index] = text.strip()
            elif text[0] != " ":
                endings.append(text)
        return words, endings

    def _checked(self, size: int) -> int:
        checks.check_integer("size", size)
        if size < self.fewest:
            raise ValueError(
                f"A vocabulary of {size} cannot hold the special tokens and spell the texts. "
                f"The smallest that can has {self.fewest} pieces."
            )
        return min(size, len(self._order))


def _shared(
    rows: list[tuple[str, ...]], parts: Callable[[str], Iterable[T]], fewest: int
) -> set[T]:
    """The parts that at least `fewest` different rows have, and as many different texts.

    Neither the two sides of one pair, nor the passage of many questions, nor a text that is typed
    again with other capitals, spaces or punctuation count as several.
    """
    by_row: collections.Counter[T] = collections.Counter()
    by_text: collections.Counter[T] = collections.Counter()
    spellings: dict[str, set[T]] = collections.defaultdict(set)
    for text in {text for row in rows for text in row}:
        spellings[_plain(text)].update(parts(text))
    for row in {frozenset(map(_plain, row)) for row in rows}:
        by_row.update(set().union(*(spellings[text] for text in row)))
    for found in spellings.values():
        by_text.update(found)
    return {part for part, count in (by_row & by_text).items() if count >= fewest}


def _plain(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def _private_ideographs(tokenizer: Tokenizer, rows: list[tuple[str, ...]], fewest: int) -> set[str]:
    """The characters that too few rows have, and that may be whole words, as in Chinese."""
    learnt = {token[-1] for token in tokenizer.learnt_tokens}
    rare = (_shared(rows, iter, 1) | learnt) - _shared(rows, iter, fewest)
    return {each for each in rare if each.isalpha() and unicodedata.east_asian_width(each) == "W"}


def _required(
    tokenizer: Tokenizer,
    pieces: Pieces,
    texts: list[str],
    seen: np.ndarray,
    shared: np.ndarray,
    private: set[str],
) -> set[int]:
    """The ids that every size keeps, so that the texts can be spelled, but for `private`."""
    used = np.flatnonzero(seen).tolist()
    # Characters come from the texts, which include unknown words, and also from the pieces in use,
    # which include those that the normalizer composes.
    characters = SURROGATES.sub("", " ".join(set(string.printable).union(*texts)))
    characters += normalized(tokenizer.backend, characters)
    characters += "".join(pieces.texts[index] for index in used if index not in pieces.fixed)
    learnt = [token for token in tokenizer.learnt_tokens if token[-1] not in private]
    required = pieces.fixed | pieces.find(learnt) | pieces.alphabet(set(characters) - private)
    # A character may exist only inside longer pieces. The words that have it keep all of theirs.
    if whole := [i for i in used if i not in pieces.fixed and not pieces.can_spell(i)]:
        for (tokens,) in tokenizer.split(texts, offsets=True):
            words = np.asarray(tokens.word_ids)
            needed = np.isin(words, words[np.isin(tokens.token_ids, whole)])
            required.update(tokens.token_ids[needed & shared[tokens.token_ids]].tolist())
    return required


def _adapted_prior(pieces: Pieces, seen: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """The tokenizer's own shares, moved to the `seen` scripts and the `shared` spellings."""
    ordinary = pieces.prior > 0
    ordinary[list(pieces.fixed)] = False
    seen, shared = seen & ordinary, shared & ordinary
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
    shares = np.bincount(script, shared, len(places)) + is_used

    prior = pieces.prior * ordinary * (shares[script] > 0)
    prior *= _likeness(letters, owners, shared, prior > 0, script)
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


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"


def _as_shares(weights: np.ndarray) -> np.ndarray:
    return weights / (weights.sum() or 1)
