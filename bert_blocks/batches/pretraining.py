"""A stream of masked pretraining examples from text files."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.masking import Masker
from bert_blocks.batches.rows import Nest, checksum
from bert_blocks.batches.sentence_pairs import NO_LABEL, Cutter, Sequence, first_donors
from bert_blocks.text.corpus import Corpus
from bert_blocks.text.encoding import Encoding, pad
from bert_blocks.text.tokenizer import Tokenizer

T = TypeVar("T")


class Example(NamedTuple):
    tokens: Encoding
    positions: np.ndarray
    targets: np.ndarray
    sentence_label: int


@dataclasses.dataclass
class ExampleStream:
    """The examples of any epoch, for any worker. It holds no position, so it can be read again."""

    corpus: Corpus
    tokenizer: Tokenizer
    cutter: Cutter
    masker: Masker
    batch_size: int
    sequence_length: int
    shuffle_buffer: int
    static_masking: bool
    seed: int

    def __post_init__(self) -> None:
        self.most_masked = self.masker.count(self.sequence_length - 2)
        order = np.random.default_rng(self.seed).permutation(len(self.corpus.paths))
        self._paths = [self.corpus.paths[number] for number in order]
        opening = self.corpus.passages(self._paths)
        is_next = self.cutter.task == "next"
        sample = first_donors(opening) if is_next else itertools.islice(opening, 64)
        self._donors = list(self.cutter.tokenize(sample))
        if not self._donors:
            raise ValueError(f"The tokenizer finds no tokens in the start of {self.corpus.name}.")
        if is_next and len({donor.document for donor in self._donors}) < 2:
            raise ValueError(
                "Next-sentence prediction takes its wrong sentences from other documents, but "
                f"{self.corpus.name} holds only one. Put a blank line between documents, or pass "
                '`documents="lines"` if each is a line, or use `sentence_task="order"` or None.'
            )
        if self.cutter.task and all(len(donor.edges) == 2 for donor in self._donors):
            checks.announce(
                "The corpus starts with documents of one sentence each, which make no pairs and "
                "leave rows short. For such text, pass `sentence_task=None`."
            )
        ids = np.concatenate([donor.tokens.token_ids for donor in self._donors])
        unknown = self.tokenizer.token_to_id(self.tokenizer.special_tokens.get("unk", ""))
        if (share := np.mean(ids == unknown)) > 0.5:
            raise ValueError(
                f"The model's vocabulary does not fit {self.corpus.name}: {share:.0%} of the first "
                "tokens are unknown. Use a model for its language, or `Tokenizer.train`."
            )

    def sequences(self, epoch: int, worker: int = 0, workers: int = 1) -> Iterator[Sequence]:
        """Each worker reads all the text, but tokenizes only the passages dealt to it."""
        passages = itertools.islice(self.corpus.passages(self._paths), worker, None, workers)
        cuts, choices = (
            self._random(0, 0, worker),
            self._random(1, self._masking_epoch(epoch), worker),
        )
        return self.cutter.sequences(self.cutter.tokenize(passages), self._donors, cuts, choices)

    def examples(
        self, epoch: int, worker: int = 0, workers: int = 1, shuffle: bool = True
    ) -> Iterator[Example]:
        numbered = enumerate(self.sequences(epoch, worker, workers))
        size = self.shuffle_buffer if shuffle else 1
        for number, (tokens, label, _) in _shuffled(numbered, size, self._random(2, epoch, worker)):
            random = self._random(3, self._masking_epoch(epoch), worker, number)
            masked, positions = self.masker(tokens, random)
            yield Example(masked, positions, tokens.token_ids[positions], label)

    def _masking_epoch(self, epoch: int) -> int:
        return 0 if self.static_masking else epoch

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    def identity(self) -> dict[str, Any]:
        """What a resumed run must agree on. The paths are left out, since machines may differ."""
        names = ("sequence_length", "shuffle_buffer", "static_masking", "seed")
        opening = [a for d in self._donors for a in (d.tokens.token_ids, d.tokens.word_ids)]
        return {
            **{name: getattr(self, name) for name in names},
            "file sizes": checksum([np.array([path.stat().st_size for path in self._paths])]),
            "opening tokens": checksum(opening),
            "masking": [self.masker.masking, self.masker.rate],
            "sentence pairs": self.cutter.task,
        }

    def batch(self, examples: list[Example], by_output: bool) -> tuple[Nest, Nest, Nest]:
        """Returns padded inputs, targets and weights, which `by_output` puts in dicts by name."""
        nothing = np.zeros(0, "int32")
        filler = Example(Encoding(nothing), nothing, nothing, NO_LABEL)
        tokens, positions, targets, labels = zip(
            *examples, *[filler] * (self.batch_size - len(examples)), strict=True
        )
        x = self.tokenizer.pad(list(tokens), self.sequence_length)
        if self.tokenizer.pads_left:
            shifts = (self.sequence_length - len(row) for row in tokens)
            positions = tuple(at + shift for at, shift in zip(positions, shifts, strict=True))
        x["mask_positions"] = pad(list(positions), 0, self.most_masked).astype("int32")
        y = pad(list(targets), 0, self.most_masked)
        weights = pad([np.ones(len(row), "float32") for row in targets], 0, self.most_masked)
        if not by_output:
            return x, y, weights
        ys, all_weights = {"token_logits": y}, {"token_logits": weights}
        if self.cutter.task:
            ys["sentence_logits"] = np.maximum(labels, 0).astype("int32")
            all_weights["sentence_logits"] = np.not_equal(labels, NO_LABEL).astype("float32")
        return x, ys, all_weights


def _shuffled(items: Iterator[T], size: int, random: np.random.Generator) -> Iterator[T]:
    held = list(itertools.islice(items, size))
    for item in items:
        slot = random.integers(size)
        yield held[slot]
        held[slot] = item
    yield from (held[slot] for slot in random.permutation(len(held)))
