"""The examples that a student learns from and is tested on, and how many of them it needs."""

import math
from typing import Any, NamedTuple

import numpy as np

from bert_blocks.batches.rows import take_rows
from bert_blocks.tasks.shared.labels import as_classes
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.perturbing import perturb
from bert_blocks.text.pieces import read_pieces
from bert_blocks.text.tokenizer import Tokenizer
from bert_blocks.text.units import UNSPACED
from keras_bert_blocks.models.auto.head_tuner import first_targets
from keras_bert_blocks.models.auto.holding_out import held_out_rows
from keras_bert_blocks.models.auto.in_memory import in_memory
from keras_bert_blocks.training.data_source import Columns

# The tokens in the data, and those that a run reads. Only so much can be made up from a few.
_RUN_LENGTHS = {100: 65_000, 10_000: 380_000, 130_000: 700_000, 1_200_000: 1_200_000}
_TOKENS_A_STEP = 1024
_MOST_PASSES = 5  # Made-up texts are better than going over a few real ones again and again.
_PROBES = 1000


class Course(NamedTuple):
    """The inputs of a whole run. `targets` belong to `inputs`, and `unlabelled` has none."""

    inputs: list[Any]
    targets: list[Any] | None
    unlabelled: list[Any]
    #: The made-up inputs for each real one.
    dilution: float


class Lessons:
    """Checks a user's data with `like`, a model of the student's task.

    Attributes:
        data: The examples to learn from.
        held_out: Those to test on, if any were given or could be spared.
        texts: All that may be learnt from, as the network reads it.
    """

    def __init__(self, like: Any, x: Any, y: Any, unlabelled: Any, validation_data: Any) -> None:
        self._task = task = like.text_task
        self.data, classes = self._checked(like, (x, y, None), "fit")
        self.held_out: Columns | None = None
        if validation_data is not None:
            given = like.data_source.unpack(validation_data, "evaluate")
            self.held_out = self._checked(like, given, "evaluate")[0]
        elif (out := held_out_rows(self.data[0], classes, like.fit_record)).any():
            self.data, self.held_out = (take_rows(self.data, part) for part in (~out, out))
        self._own = self.texts_of(self.data)
        self._more = [] if unlabelled is None else task.as_samples(task.inputs_only(unlabelled))
        self.texts = self._own + self._more
        task.note_fitted(self.texts)
        rows = task.rows(self.sample(_PROBES), None, None, None, "predict")
        length, self._rows_a_text = rows.lengths.mean(), len(rows) / rows.example_count()
        replicas = like.cluster.replica_count
        size = np.clip(_TOKENS_A_STEP * replicas // length, 4 * replicas, 32 * replicas)
        self.batch_size = int(size)
        tokens = length * self._rows_a_text * len(self.texts)
        read = max(np.exp(np.interp(np.log(tokens), *np.log([*_RUN_LENGTHS.items()]).T)), tokens)
        self.steps = math.ceil(read / length / self.batch_size / 10) * 10

    def sample(self, most: int) -> list[Any]:
        """Evenly spaced, since a file may be sorted by label."""
        return self.texts[:: math.ceil(len(self.texts) / most)]

    def texts_of(self, data: Columns) -> list[Any]:
        return self._task.as_samples(data[0].tolist())

    def _checked(self, like: Any, given: Any, purpose: str) -> tuple[Columns, np.ndarray]:
        """Also returns each example's class, or zeros."""
        inputs, targets, _ = in_memory(like.data_source, like.cluster, Columns(*given))
        if not len(inputs):
            raise ValueError("There are no examples. `shrink` needs texts like the real ones.")
        if isinstance(inputs[0], Encoding):
            raise ValueError("`shrink` takes text, not token ids, since it changes the vocabulary.")
        classes = np.zeros(len(inputs), "int64")
        if targets is not None:
            rows = self._task.rows(inputs.tolist(), targets.tolist(), None, None, purpose)
            if self._task.has_classes:
                classes = as_classes(first_targets(rows))
        return Columns(inputs, targets), classes

    def course(self, steps: int, tokenizer: Tokenizer) -> Course:
        """Half is real, if there is enough. It has its own seed, so a resumed run has the same."""
        rng = np.random.default_rng(0)
        total = math.ceil(steps * self.batch_size / self._rows_a_text)
        passes = min(max(total / 2, min(total, len(self.texts))) / len(self.texts), _MOST_PASSES)

        def repeated(items: Any) -> list[Any]:
            return [items[number] for number in orders[len(items)]]

        counts = len(self._own), len(self._more)
        orders = {n: np.resize(rng.permutation(n), math.ceil(n * passes)) for n in counts}
        real = sum(len(orders[count]) for count in counts)
        made_up = max(total - real, 0)
        unlabelled = repeated(self._more) + perturb(self.texts, made_up, rng, _words(tokenizer))
        inputs, targets, _ = self.data
        if targets is None or self._task.takes_negatives:  # An embedder learns from single texts.
            return Course(repeated(self._own), None, unlabelled, made_up / real)
        if isinstance(inputs[0], list):  # Only the targets know what to make of a word's parts.
            unlabelled = [text.split() for text in unlabelled]
        return Course(repeated(inputs), repeated(targets), unlabelled, made_up / real)

    def probes(self, tokenizer: Tokenizer) -> list[Any]:
        """Made-up texts that are not in the course."""
        return perturb(self.texts, _PROBES, np.random.default_rng(1), _words(tokenizer))


def _words(tokenizer: Tokenizer) -> list[str]:
    """Whole words of the vocabulary, so that the student also meets those that the data lacks."""
    texts = read_pieces(tokenizer).texts
    starts = (text.strip() for text in texts if text.startswith(" ") or UNSPACED.match(text))
    return [word for word in starts if word.isalpha()]
