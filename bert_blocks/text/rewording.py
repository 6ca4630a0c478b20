"""Says texts in other words, in any language, using nothing but a token table."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from bert_blocks.text.inputs import SURROGATES, Text
from bert_blocks.text.slips import LETTER, with_slips
from bert_blocks.text.tokenizer import Tokenizer
from bert_blocks.text.units import UNSPACED
from bert_blocks.text.vectors import unit_length

#: Gives the token table's rows for some ids.
RowReader = Callable[[Sequence[int]], np.ndarray]

_WORD_OR_NUMBER = re.compile(rf"([^\W\d_]{LETTER}*|\d+)")
# The shares of the replaced words that give way to any word, and to a name. The rest give way to a
# neighbour. A word with a capital is likely to be a name, and so more often gets one.
_ANY_WORD, _NAME, _NAME_FOR_CAPITAL = 0.15, 0.1, 0.4
_INSERTED = 0.3  # A word is put in for this share of the number that are replaced.
_CARELESS_TEXTS = 0.3
_NEIGHBOURS, _NEARNESS = 100, 3  # With this power, half the draws are from the nearest eighth.
# Finding neighbours takes time in proportion to both of these.
_MOST_CANDIDATES, _MOST_WITH_NEIGHBOURS = 24_000, 4000
_WORDS_AT_ONCE = 500


class Rewording:
    """Replaces words by their neighbours in the table, by other words, by names and by numbers.

    Args:
        tokenizer: The one whose ids `read_rows` takes.
        words: The pieces that may be put in as words, by id, from the commonest.
        endings: Pieces that continue a word, from which names are made up.
        replaced: The range from which each text's share of replaced words is drawn.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        read_rows: RowReader,
        words: dict[int, str],
        endings: list[str],
        replaced: tuple[float, float],
    ) -> None:
        self._backend, self._read_rows, self._replaced = tokenizer.backend, read_rows, replaced
        self._ids = list(words)[:_MOST_CANDIDATES]
        self._words, self._endings = [words[index] for index in self._ids], endings or [""]

    def __call__(self, texts: Sequence[Text], rng: np.random.Generator) -> list[Text]:
        """Returns one variant of each text or pair."""
        sides = [[text] if isinstance(text, str) else text for text in texts]
        parts = {string: self._split(string) for side in sides for string in side}
        neighbours = self._neighbours(word for each in parts.values() for word in each[1::2])
        reworded = [[self._reword(parts[x], neighbours, rng) for x in side] for side in sides]
        return [side[0] if len(side) == 1 else (side[0], side[1]) for side in reworded]

    def _split(self, text: str) -> list[str]:
        """The words and numbers at the odd places, and what lies between them at the even ones."""
        first, *rest = _WORD_OR_NUMBER.split(SURROGATES.sub("\ufffd", text))
        parts = [first]
        for word, after in zip(rest[::2], rest[1::2], strict=True):
            if UNSPACED.search(word):  # Only the tokenizer knows where such words end.
                offsets = self._backend.encode(word, add_special_tokens=False).offsets
                starts = sorted({0, *(start for start, _ in offsets if start < len(word))})
                for start, end in itertools.pairwise(starts):
                    parts += [word[start:end], ""]
                word = word[starts[-1] :]
            parts += [word, after]
        return parts

    def _neighbours(self, words: Iterable[str]) -> dict[str, list[str]]:
        """For each of the commonest of these words, the nearest others, from the nearest."""
        counts = collections.Counter(word for word in words if not word.isdigit())
        if not (counts and self._words):
            return {}
        candidates = self._read_rows(self._ids)
        centre = candidates.mean(axis=0)
        candidates = unit_length(candidates - centre)
        wanted, found = [word for word, _ in counts.most_common(_MOST_WITH_NEIGHBOURS)], {}
        for start in range(0, len(wanted), _WORDS_AT_ONCE):
            some = wanted[start : start + _WORDS_AT_ONCE]
            cosines = unit_length(self._vectors(some) - centre) @ candidates.T
            count = min(_NEIGHBOURS, len(candidates))
            nearest = np.argpartition(-cosines, count - 1)[:, :count]
            for word, row, places in zip(some, cosines, nearest, strict=True):
                others = (self._words[place] for place in places[np.argsort(-row[places])])
                found[word] = [other for other in others if other.lower() != word.lower()]
        return found

    def _vectors(self, words: list[str]) -> np.ndarray:
        """The mean of the rows of each word's pieces."""
        spaced = [f" {word}" for word in words]  # Some vocabularies mark a word's start so.
        found = self._backend.encode_batch(spaced, add_special_tokens=False)
        # A lone mark of a word's start says nothing of the word.
        pieces = [each.ids[each.tokens[:1] == ["▁"] :] or [0] for each in found]
        counts = np.array(list(map(len, pieces)))
        rows = self._read_rows([index for each in pieces for index in each])
        return np.add.reduceat(rows, np.cumsum(counts) - counts) / counts[:, None]

    def _reword(
        self, parts: list[str], neighbours: dict[str, list[str]], rng: np.random.Generator
    ) -> str:
        parts, share = list(parts), rng.uniform(*self._replaced)
        count = len(parts) // 2
        is_replaced = rng.random(count) < share
        if count:  # At least one word changes.
            is_replaced[rng.integers(count)] = True
        for place in 2 * np.flatnonzero(is_replaced) + 1:
            word = parts[place]
            parts[place] = self._in_place_of(word, neighbours.get(word), place == 1, rng)
        for place in 2 * np.flatnonzero(rng.random(count) < share * _INSERTED) + 1:
            word = _common(self._words, rng)
            parts[place] += word if UNSPACED.match(word) or not word else f" {word}"
        text = "".join(parts)
        return with_slips(text, rng) if rng.random() < _CARELESS_TEXTS else text

    def _in_place_of(
        self, word: str, neighbours: list[str] | None, is_first: bool, rng: np.random.Generator
    ) -> str:
        if word.isdigit():
            return str(int(10 ** rng.uniform(0, min(len(word) + 1, 9))))
        if not self._words:
            return word
        fate, has_capital = rng.random(), word[0].isupper()
        if fate < (_NAME_FOR_CAPITAL if has_capital and not is_first else _NAME):
            other = self._name(rng)
        elif fate > 1 - _ANY_WORD or not neighbours:
            other = _common(self._words, rng)
        else:
            other = neighbours[int(len(neighbours) * rng.random() ** _NEARNESS)]
        return other[0].upper() + other[1:] if has_capital else other

    def _name(self, rng: np.random.Generator) -> str:
        """Any word, with up to two endings, as a tokenizer reads a name that it lacks."""
        start = self._words[rng.integers(len(self._words))]
        endings = 0 if UNSPACED.match(start) else rng.integers(3)
        return start + "".join(_common(self._endings, rng) for _ in range(endings))


def _common(choices: list[str], rng: np.random.Generator) -> str:
    """Draws by Zipf's law, under which the tenth is a tenth as likely as the first."""
    return choices[int((len(choices) + 1) ** rng.random()) - 1] if choices else ""
