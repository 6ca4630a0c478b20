"""A stream of masked pretraining examples from text files."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_bert_blocks import checks
from keras_bert_blocks.data.masking import Masker
from keras_bert_blocks.data.rows import checksum
from keras_bert_blocks.data.sentence_pairs import NO_LABEL, SENTENCE_TASKS, Cutter, first_donors
from keras_bert_blocks.text.corpus import Corpus
from keras_bert_blocks.text.encoding import Encoding, pad
from keras_bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.text.units import Units

_DEFAULT_LENGTH = 128  # BERT took nine tenths of its steps at this length.


class Example(NamedTuple):
    tokens: Encoding
    positions: np.ndarray
    targets: np.ndarray
    sentence_label: int


def pretraining_dataset(
    files: Any,
    model: Any,
    *,
    batch_size: int = 32,
    sequence_length: int | None = None,
    masking: str | None = None,
    mask_rate: float | None = None,
    static_masking: bool = False,
    phrases: Iterable[str] | None = None,
    segmenter: Callable[[str], Iterable[str]] | None = None,
    sentence_task: str | None = "auto",
    documents: str = "blank_lines",
    text_field: str = "text",
    encoding: str | None = None,
    shuffle_buffer: int = 10_000,
    seed: int = 0,
) -> Any:
    """Streams text files as a `tf.data.Dataset` of masked batches, all of one shape.

    Args:
        files: A path, folder or glob, or a list of them: plain text or JSON Lines, gzipped or not.
        model: A `"pretraining"` or `"masked_lm"` model, or a `Distiller` of one. It gives the
            tokenizer, and the defaults of `masking`, `mask_rate` and `sentence_task`.
        batch_size: The global batch.
        sequence_length: Tokens in a row. The default is 128, or the model's `max_length` if less.
        masking: What is masked together: a `"token"`, a `"word"`, an `"ngram"` of up to three
            words (ALBERT), or a `"span"` of up to ten (SpanBERT).
        mask_rate: The share of the tokens to predict.
        static_masking: Whether every epoch has the same pairs and masks.
        phrases: Phrases that each count as one word, as in ERNIE.
        segmenter: A function from a text to its words, such as a Chinese word segmenter.
        sentence_task: `"next"`, `"order"`, or `None` for full sentences packed to length.
        documents: What ends a document of plain text: `"blank_lines"`, `"lines"` or `"files"`.
        text_field: The field of a JSON record that holds its document.
        encoding: For files that are not UTF-8 and have no byte order mark.
        shuffle_buffer: How many sequences are held for shuffling. 1 keeps their order.
        seed: Decides the order, the pairs and the masks.

    Example:

    ```python
    with open("corpus.txt", "w") as file:
        file.write("The tide rose. Boats left.\\n\\nIt rained. We stayed in.")
    model = build_bert("bert-tiny", task="pretraining")
    model.fit(pretraining_dataset("corpus.txt", model))
    ```
    """
    model = getattr(model, "student", model)
    if "mask_rate" not in getattr(model, "options", ()):
        raise ValueError(
            '`model` must come from `build_bert` with `task="pretraining"` or `"masked_lm"`. '
            f"Received: {getattr(model, 'task', type(model).__name__)}"
        )
    tokenizer, own_task = model._need_tokenizer(), model.options.get("sentence_task")
    length = min(_DEFAULT_LENGTH, model.max_length) if sequence_length is None else sequence_length
    sizes = {"batch_size": batch_size, "sequence_length": length, "shuffle_buffer": shuffle_buffer}
    for name, value in sizes.items():
        checks.check_integer(name, value)
    checks.check_integer("seed", seed, minimum=0)
    if length > (limit := model.config.max_sequence_length):
        raise ValueError(f"`sequence_length` must be at most {limit}. Received: {length}")
    sentence_task = own_task if sentence_task == "auto" else sentence_task
    checks.check_choice("sentence_task", sentence_task, SENTENCE_TASKS)
    if sentence_task and not own_task:
        raise ValueError(
            "The model has no sentence head. Pass `build_bert` "
            f'`task="pretraining", sentence_task="{sentence_task}"`.'
        )
    has_units = phrases is not None or segmenter is not None
    if has_units and masking == "token":
        raise ValueError('`phrases` and `segmenter` have no effect with `masking="token"`.')
    if masking is None:
        masking = "word" if has_units else model.options["masking"]
    stream = ExampleStream(
        Corpus(files, documents, text_field, encoding),
        tokenizer,
        Cutter(tokenizer, Units(tokenizer, phrases, segmenter), length, sentence_task),
        Masker(tokenizer, model.options["mask_rate"] if mask_rate is None else mask_rate, masking),
        static_masking=static_masking,
        seed=seed,
        **sizes,
    )
    return _as_dataset(stream, by_output=model.task == "pretraining")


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
        some = (
            first_donors(opening) if self.cutter.task == "next" else itertools.islice(opening, 64)
        )
        self._donors = list(self.cutter.tokenize(some))
        if not self._donors:
            raise ValueError(f"The tokenizer finds no tokens in the start of {self.corpus.name}.")
        if self.cutter.task == "next" and len({donor.document for donor in self._donors}) < 2:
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

    def sequences(self, epoch: int, worker: int = 0, workers: int = 1) -> Iterator[Any]:
        """Each worker reads all the text, but tokenizes only the passages dealt to it."""
        passages = itertools.islice(self.corpus.passages(self._paths), worker, None, workers)
        cuts, choices = self._random(0, 0, worker), self._random(1, self._round(epoch), worker)
        return self.cutter.sequences(self.cutter.tokenize(passages), self._donors, cuts, choices)

    def examples(
        self, epoch: int, worker: int = 0, workers: int = 1, shuffle: bool = True
    ) -> Iterator[Example]:
        numbered = enumerate(self.sequences(epoch, worker, workers))
        size = self.shuffle_buffer if shuffle else 1
        for number, (tokens, label, _) in _shuffled(numbered, size, self._random(2, epoch, worker)):
            random = self._random(3, self._round(epoch), worker, number)
            masked, positions = self.masker(tokens, random)
            yield Example(masked, positions, tokens.token_ids[positions], label)

    def _round(self, epoch: int) -> int:
        return 0 if self.static_masking else epoch

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *purpose])

    def identity(self) -> dict[str, Any]:
        """Leaves out the paths, which may differ between machines."""
        names = ("sequence_length", "shuffle_buffer", "static_masking", "seed")
        opening = [a for d in self._donors for a in (d.tokens.token_ids, d.tokens.word_ids)]
        return {
            **{name: getattr(self, name) for name in names},
            "file sizes": checksum([np.array([path.stat().st_size for path in self._paths])]),
            "opening tokens": checksum(opening),
            "masking": [self.masker.masking, self.masker.rate],
            "sentence pairs": self.cutter.task,
        }

    def batch(self, examples: list[Example], by_output: bool) -> tuple[Any, Any, Any]:
        """Pads to the static shape. What is added has no weight."""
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


def _shuffled(items: Iterator[Any], size: int, random: np.random.Generator) -> Iterator[Any]:
    held = list(itertools.islice(items, size))
    for item in items:
        slot = random.integers(size)
        yield held[slot]
        held[slot] = item
    yield from (held[slot] for slot in random.permutation(len(held)))


def _as_dataset(stream: ExampleStream, by_output: bool) -> Any:
    import tensorflow as tf

    epochs = itertools.count()

    def batches() -> Iterator[Any]:
        examples = stream.examples(next(epochs))
        while chosen := list(itertools.islice(examples, stream.batch_size)):
            yield stream.batch(chosen, by_output)

    signature = tf.nest.map_structure(
        lambda array: tf.TensorSpec(array.shape, array.dtype), stream.batch([], by_output)
    )
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature).prefetch(2)
    # `fit` and `evaluate` read this instead, so that each worker makes only its own share.
    dataset.example_stream = stream
    return dataset
