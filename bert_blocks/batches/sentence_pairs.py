"""Cuts documents into pretraining sequences: pairs of sentence runs, or packed sentences."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from bert_blocks.text.corpus import PASSAGE_CHARACTERS, Passage
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.sentences import sentence_starts
from bert_blocks.text.tokenizer import Tokenizer
from bert_blocks.text.units import Units

SENTENCE_TASKS = ("next", "order", None)
FOLLOWS, DOES_NOT_FOLLOW, NO_LABEL = 0, 1, -1
_SHORT_SHARE = 0.1  # As in BERT and ALBERT, so that short texts are not new in fine-tuning.
_DONORS = 256  # A donor is a passage that wrong next sentences are taken from.
_NEARBY = 50  # Documents this close together are often parts of one work, so make poor donors.
_LINE_BREAKS = re.compile(r"\n\s+|[^\S\n]\n\s*")
_SPACES = re.compile(r"[^\S\n]{2,}|\t")


class Sentences(NamedTuple):
    """A tokenized passage. Sentence `i` is `tokens[edges[i] : edges[i + 1]]`."""

    document: int
    tokens: Encoding
    edges: list[int]

    def run_from(self, first: int, room: int, least: int = 1) -> int:
        """The end of the longest run of sentences from `first` that fits `room`."""
        fitting = int(np.searchsorted(self.edges, self.edges[first] + room, "right")) - 1
        return min(max(fitting, first + least), len(self.edges) - 1)

    def run(self, first: int, stop: int) -> Encoding:
        return self.tokens[self.edges[first] : self.edges[stop]]


class Sequence(NamedTuple):
    tokens: Encoding
    label: int
    document: int


class Cutter:
    """Makes sequences of up to `length` tokens for one of `SENTENCE_TASKS`."""

    def __init__(self, tokenizer: Tokenizer, units: Units, length: int, task: str | None) -> None:
        self._tokenizer = tokenizer
        self._units = units
        self.task = task
        self._room = length - tokenizer.template.size(pair=task is not None)
        if self._room < 2:
            raise ValueError(f"A length of {length} leaves no room beside the special tokens.")

    def tokenize(self, passages: Iterable[Passage]) -> Iterator[Sentences]:
        """Works on several passages at once, which the tokenizer shares among the cores."""
        for group in _in_groups(passages):
            texts = [_LINE_BREAKS.sub("\n", _SPACES.sub(" ", p.text.strip())) for p in group]
            if self.task is not None:
                texts = list(map(as_later_sentence, texts))
            encoded = self._tokenizer.split([t.replace("\n", " ") for t in texts], offsets=True)
            for passage, text, (tokens,) in zip(group, texts, encoded, strict=True):
                if tokens.offsets is not None and len(tokens):
                    starts = self._units.starts(text, tokens)
                    words = Encoding(tokens.token_ids, word_ids=starts.cumsum(dtype="int32"))
                    edges = self._edges(text, tokens.offsets, starts)
                    yield Sentences(passage.document, words, edges)

    def _edges(self, text: str, offsets: np.ndarray, starts: np.ndarray) -> list[int]:
        """Long sentences are cut between words, so that any two fit a pair and nothing is lost."""
        longest = self._room if self.task is None else self._room // 2
        found = np.searchsorted(offsets[:, 1], sentence_starts(text), "right")
        edges = [0]
        for edge in [*found.tolist(), len(offsets)]:
            if edge < len(offsets) and not starts[edge]:
                continue
            while edge - edges[-1] > longest:
                word_starts = np.flatnonzero(starts[edges[-1] + 1 : edges[-1] + longest + 1])
                step = int(word_starts[-1]) + 1 if len(word_starts) else longest
                edges.append(edges[-1] + step)
            if edge > edges[-1]:
                edges.append(edge)
        return edges

    def sequences(
        self,
        passages: Iterable[Sentences],
        donors: list[Sentences],
        cuts: Generator,
        choices: Generator,
    ) -> Iterator[Sequence]:
        """Only `cuts` affects how many sequences there are, so epochs can differ in `choices`."""
        if self.task is None:
            yield from self._packed(passages)
            return
        donors = list(donors)
        for passage in passages:
            if self.task == "next":
                _add_donor(donors, passage, choices)
            far = _far_from(passage, donors) if self.task == "next" else []
            first = 0
            while first < len(passage.edges) - 1:
                short = cuts.random() < _SHORT_SHARE
                room = int(cuts.integers(2, self._room + 1)) if short else self._room
                stop = passage.run_from(first, room, least=2)
                if self.task == "order":
                    parts, label = _order_pair(passage, first, stop, choices)
                else:
                    parts, label, stop = self._next_pair(passage, first, stop, far, cuts, choices)
                yield Sequence(self._tokenizer.template.join(*parts), label, passage.document)
                first = stop

    def _next_pair(
        self,
        passage: Sentences,
        first: int,
        stop: int,
        donors: list[Sentences],
        cuts: Generator,
        choices: Generator,
    ) -> tuple[list[Encoding], int, int]:
        """Returns a pair, its label and where to go on. As in BERT, replaced text is used next."""
        if stop - first == 1 or not donors:
            return [passage.run(first, stop)], NO_LABEL, stop
        middle = int(cuts.integers(first + 1, stop))
        start, rest = passage.run(first, middle), passage.run(middle, stop)
        if cuts.random() < 0.5:
            return [start, rest], FOLLOWS, stop
        # Donors are drawn in proportion to their length, so that headings are not favoured.
        sizes = np.cumsum([donor.edges[-1] for donor in donors])
        donor = donors[np.searchsorted(sizes, choices.integers(sizes[-1]), "right")]
        # The wrong run is about as long as the right one, or its length would give the label away.
        wanted = min(len(rest) + _half_sentence(donor), self._room - len(start))
        latest = np.searchsorted(donor.edges, len(donor.tokens) - len(rest), "right")
        place = int(choices.integers(max(int(latest), 1)))
        other = donor.run(place, donor.run_from(place, wanted))
        return [start, other[: self._room - len(start)]], DOES_NOT_FOLLOW, middle

    def _packed(self, passages: Iterable[Sentences]) -> Iterator[Sequence]:
        """RoBERTa's full sentences: they run on into the next document, after a separator."""
        template = self._tokenizer.template
        ids = np.array(template.end[:1], "int32")
        separator = Encoding(ids, word_ids=np.full_like(ids, -1))
        parts: list[Encoding] = []
        used = document = 0

        def joined() -> Sequence:
            ids, words = zip(*((part.token_ids, part.word_ids) for part in parts), strict=True)
            tokens = Encoding(np.concatenate(ids), word_ids=np.concatenate(words))
            return Sequence(template.join(tokens), NO_LABEL, document)

        for passage in passages:
            first = 0
            while first < len(passage.edges) - 1:
                gap = [separator] * (used > 0 and passage.document != document)
                stop = passage.run_from(first, self._room - used - len(ids) * len(gap), least=0)
                if stop == first:
                    yield joined()
                    parts, used = [], 0
                    continue
                parts += [*gap, passage.run(first, stop)]
                used, first, document = sum(map(len, parts)), stop, passage.document
        if parts:
            yield joined()


def as_later_sentence(text: str) -> str:
    """Adds a leading space. Byte-level tokens show it, so its lack would mark a first sentence."""
    return " " + text.lstrip()


def _half_sentence(passage: Sentences) -> int:
    return len(passage.tokens) // (2 * (len(passage.edges) - 1))


def _order_pair(
    passage: Sentences, first: int, stop: int, random: Generator
) -> tuple[list[Encoding], int]:
    if stop - first == 1:
        return [passage.run(first, stop)], NO_LABEL
    middle = int(random.integers(first + 1, stop))
    parts = [passage.run(first, middle), passage.run(middle, stop)]
    return (parts, FOLLOWS) if random.random() < 0.5 else (parts[::-1], DOES_NOT_FOLLOW)


def _add_donor(donors: list[Sentences], passage: Sentences, random: Generator) -> None:
    """Keeps a bounded sample of recent passages, of which no document has over half."""
    if len(donors) < _DONORS:
        donors.append(passage)
        return
    own = [slot for slot, donor in enumerate(donors) if donor.document == passage.document]
    donors[random.choice(own) if len(own) >= _DONORS // 2 else random.integers(_DONORS)] = passage


def _far_from(passage: Sentences, donors: list[Sentences]) -> list[Sentences]:
    far = [donor for donor in donors if abs(donor.document - passage.document) > _NEARBY]
    return far if len(far) >= _NEARBY else [d for d in donors if d.document != passage.document]


def first_donors(passages: Iterable[Passage]) -> list[Passage]:
    """The first passage of each of the corpus's first documents: at least two, if it has two."""
    found: dict[int, Passage] = {}
    for count, passage in enumerate(passages):
        found.setdefault(passage.document, passage)
        if len(found) > 1 and count >= _DONORS:
            break
    return list(found.values())


def _in_groups(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    group, characters = [], 0
    for passage in passages:
        group.append(passage)
        characters += len(passage.text) + 20
        if characters > 4 * PASSAGE_CHARACTERS:
            yield group
            group, characters = [], 0
    yield group
