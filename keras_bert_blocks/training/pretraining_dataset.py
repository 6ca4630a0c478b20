"""`pretraining_dataset`: text files as a `tf.data.Dataset` of masked batches."""

import concurrent.futures
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.masking import Masker
from bert_blocks.batches.pretraining import Example, ExampleStream
from bert_blocks.batches.rows import Batcher, GlobalBatch
from bert_blocks.batches.sentence_pairs import SENTENCE_TASKS, Cutter
from bert_blocks.tasks.masked_lm import MaskedLMTask
from bert_blocks.tasks.shared.task import Task
from bert_blocks.text.corpus import Corpus
from bert_blocks.text.units import Units
from keras_bert_blocks.training.cluster import OneProcess
from keras_bert_blocks.training.data_source import CorpusReader

_DEFAULT_LENGTH = 128  # BERT took nine tenths of its steps at this length.


@runtime_checkable
class _HasTask(Protocol):
    text_task: Task


@runtime_checkable
class _HasStudent(Protocol):
    student: keras.Model


def pretraining_dataset(
    files: Any,
    model: keras.Model,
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
    learner = model.student if isinstance(model, _HasStudent) else model
    task = learner.text_task if isinstance(learner, _HasTask) else None
    if not isinstance(task, MaskedLMTask):
        raise ValueError(
            '`model` must come from `build_bert` with `task="pretraining"` or `"masked_lm"`. '
            f"Received: {task.name if task else type(model).__name__}"
        )
    tokenizer, own_task = task.need_tokenizer(), task.options.get("sentence_task")
    length = (
        min(_DEFAULT_LENGTH, task.model.max_length) if sequence_length is None else sequence_length
    )
    sizes = {"batch_size": batch_size, "sequence_length": length, "shuffle_buffer": shuffle_buffer}
    for name, value in sizes.items():
        checks.check_integer(name, value)
    checks.check_integer("seed", seed, minimum=0)
    if length > (limit := task.model.config.max_sequence_length):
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
        masking = "word" if has_units else task.options["masking"]
    stream = ExampleStream(
        Corpus(files, documents, text_field, encoding),
        tokenizer,
        Cutter(tokenizer, Units(tokenizer, phrases, segmenter), length, sentence_task),
        Masker(tokenizer, task.options["mask_rate"] if mask_rate is None else mask_rate, masking),
        static_masking=static_masking,
        seed=seed,
        **sizes,
    )
    from keras_bert_blocks.training.corpus_dataset import MaskedBatches

    return MaskedBatches(stream, by_output="sentence_task" in task.options)


class CorpusBatcher(Batcher):
    """A batch holds only this worker's rows. A worker that runs out first adds empty shares."""

    def __init__(
        self,
        stream: ExampleStream,
        make_rows: CorpusReader,
        cluster: OneProcess,
        shuffle: bool,
        batch_size: int | None,
        steps: int | None,
    ) -> None:
        super().__init__(batch_size or stream.batch_size, steps)
        self._stream, self._make_rows, self._cluster = stream, make_rows, cluster
        self._shuffle = shuffle
        cluster.check_data(self.batch_size)
        local, count = cluster.local_replicas, cluster.replica_count
        self._local_size = sum(len(range(replica, self.batch_size, count)) for replica in local)
        self._worker, self._workers = local[0] // len(local), count // len(local)
        self._filler = self._make_rows([next(stream.examples(0, shuffle=False))])
        if any(other != stream.identity() for other in cluster.gather(stream.identity())):
            raise ValueError(
                "The workers have different files, tokenizers or settings in "
                "`pretraining_dataset`. Give each the whole corpus and the same tokenizer."
            )

    def peek(self) -> GlobalBatch:
        return GlobalBatch(self._filler, np.arange(1))

    def sample(self, passes: int = 1) -> list[GlobalBatch]:
        """Sequences are cut to one length, so there are no shapes to plan."""
        return []

    def one_pass(self, number: int = 0) -> Iterator[GlobalBatch]:
        # `fit` sets the seed, so a second `fit` does not repeat the first one's masks.
        epoch, count = self.seed + number, len(self._cluster.local_replicas)
        examples = self._stream.examples(epoch, self._worker, self._workers, self._shuffle)

        def take() -> list[Example]:
            return list(itertools.islice(examples, self._local_size))

        with concurrent.futures.ThreadPoolExecutor(1) as reader:
            upcoming, offset = reader.submit(take), 0
            while any(self._cluster.gather(bool(chosen := upcoming.result()))):
                upcoming = reader.submit(take)  # Made while the model trains on `chosen`.
                rows = self._make_rows(chosen) if chosen else self._filler
                batch = GlobalBatch(rows, np.arange(len(rows)), (self.seed, number))
                shares = [np.arange(first, len(chosen), count) for first in range(count)]
                yield batch._replace(batch_size=self.batch_size, shares=shares, offset=offset)
                offset += self.batch_size

    def _pass_length(self, count: bool) -> int | None:
        if not count:
            return None
        sequences = sum(1 for _ in self._stream.sequences(0, self._worker, self._workers))
        return max(self._cluster.gather(math.ceil(sequences / self._local_size)))

    def identity(self) -> dict[str, Any]:
        sharing = {"workers": self._workers, "order": self._shuffle}
        return {**super().identity(), **self._stream.identity(), **sharing}
