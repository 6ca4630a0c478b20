"""The examples that a student learns from and is tested on, and how many of them it needs."""

import math
from typing import NamedTuple

import numpy as np

from bert_blocks.batches.rows import Nest, leaves, take_rows
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.tasks.shared.labels import as_classes
from bert_blocks.tasks.shared.types import Inputs, Purpose, Targets, UserData
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.readability import is_readable
from keras_bert_blocks.models.auto.head_tuner import first_targets
from keras_bert_blocks.models.auto.holding_out import held_out_rows
from keras_bert_blocks.models.auto.in_memory import in_memory
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.made_up import TextMaker
from keras_bert_blocks.training.data_source import Columns

# For data of so many tokens, how many a run reads. Little can be made up from little data.
_RUN_LENGTHS = {100: 65_000, 10_000: 380_000, 130_000: 700_000, 1_200_000: 1_200_000}
_TOKENS_A_STEP = 1024
_MOST_PASSES = 5  # Made-up texts are better than going over a few real ones again and again.
_SAMPLE_SIZE = 1000
_VARIED_ENOUGH = 100_000  # Tokens. Data with fewer has too few different words to prune on.
_TOKENS_TO_TEST, _FEWEST_TO_TEST = 20_000, 100  # The second figure counts texts.


class AugmentedData(NamedTuple):
    """All that one run trains on: real examples, repeated, and texts made up from them."""

    inputs: Inputs
    targets: Targets
    unlabelled: Inputs
    made_up_per_real: float
    #: Those of `unlabelled` that are made up, as the network reads them.
    made_up: Inputs


class TransferSet:
    """A user's data, checked by `model`, which has the student's task and may be changed by it.

    Attributes:
        data: The examples to learn from.
        held_out: The examples to test on, if any were given or could be spared.
        texts: The texts of `data` and the unlabelled ones, as the network reads them.
        steps: The default length of training, in batches of `batch_size`.
    """

    def __init__(
        self, model: TaskModel, x: UserData, y: UserData, unlabelled: UserData, validation: UserData
    ) -> None:
        self._task = task = model.text_task
        self.data, classes = _checked(model, Columns(x, y), "fit")
        self.held_out: Columns | None = None
        if validation is not None:
            given = model.data_source.unpack(validation, "evaluate")
            self.held_out = _checked(model, given, "evaluate")[0]
        else:
            out = held_out_rows(self.data.x, classes, model.fit_record)
            if not out.any():  # Examples that the teacher has seen can still test the student.
                out = held_out_rows(self.data.x, classes, FitRecord())
            if out.any():
                self.data, self.held_out = (take_rows(self.data, part) for part in (~out, out))
        self._unlabelled = [] if unlabelled is None else task.inputs_only(unlabelled)
        samples = task.as_samples(self._unlabelled) if unlabelled is not None else []
        # A log may hold any language, and a teacher has nothing to teach of what it cannot read.
        self._extra = [text for text in samples if is_readable(task.need_tokenizer(), text)]
        self.texts = self.texts_of(self.data) + self._extra
        task.note_fitted(self.texts)
        rows = task.prediction_rows(self.sample(_SAMPLE_SIZE))
        length, self._rows_a_text = rows.lengths.mean(), len(rows) / rows.example_count()
        replicas = model.cluster.replica_count
        size = np.clip(_TOKENS_A_STEP * replicas // length, 4 * replicas, 32 * replicas)
        self.batch_size = int(size)
        self._tokens_a_text = length * self._rows_a_text
        tokens = self._tokens_a_text * len(self.texts)
        read = max(np.exp(np.interp(np.log(tokens), *np.log([*_RUN_LENGTHS.items()]).T)), tokens)
        self.steps = math.ceil(read / length / self.batch_size / 10) * 10

    def sample(self, most: int) -> Inputs:
        """Up to `most` of the texts. They are evenly spaced, as a file may be sorted by label."""
        return self.texts[:: math.ceil(len(self.texts) / most)]

    def texts_of(self, data: Columns) -> Inputs:
        return self._task.as_samples(data.x.tolist())

    def texts_by_row(self) -> list[tuple[str, ...]]:
        """The strings of `texts`, grouped by their example, which for an embedder has several."""
        rows = self.texts
        if self._task.output_kind == "vector":
            rows = [*self.data.x, *self._task.as_inputs(self._unlabelled)]
        return [tuple(leaves(row)) for row in rows]

    def augmented(self, steps: int, make_up: TextMaker) -> AugmentedData:
        """Enough for `steps`, of which half is real if there is that much."""
        rng = np.random.default_rng(0)  # A resumed run must make up the same texts.
        total = math.ceil(steps * self.batch_size / self._rows_a_text)
        passes = min(max(total / 2, min(total, len(self.texts))) / len(self.texts), _MOST_PASSES)
        own = self.texts_of(self.data)
        counts = len(own), len(self._extra)
        orders = {n: np.resize(rng.permutation(n), math.ceil(n * passes)) for n in counts}

        def repeated(items: Nest) -> Inputs:
            return [items[number] for number in orders[len(items)]]

        real = sum(len(orders[count]) for count in counts)
        made_up = make_up(self.texts, max(total - real, 0), rng)
        unlabelled, (inputs, targets, _) = repeated(self._extra) + made_up, self.data
        if targets is None or self._task.output_kind == "vector":  # Vectors are of single texts.
            return AugmentedData(repeated(own), None, unlabelled, len(made_up) / real, made_up)
        if isinstance(inputs[0], list):  # Tags belong to lists of words, and a run takes one form.
            unlabelled = [text.split() for text in unlabelled]
        labelled = repeated(inputs), repeated(targets)
        return AugmentedData(*labelled, unlabelled, len(made_up) / real, made_up)

    def texts_to_prune_on(self, data: AugmentedData) -> Inputs:
        """Parts that were chosen on few texts would suit only their words, so made-up ones join."""
        lacking = math.ceil(_VARIED_ENOUGH / self._tokens_a_text) - len(self.texts)
        order = np.random.default_rng(0).permutation(len(data.made_up))
        return self.texts + [data.made_up[number] for number in order[: max(lacking, 0)]]

    def unseen_texts(self, make_up: TextMaker) -> Inputs:
        """Made-up texts to test on, in place of examples that could not be held out."""
        count = np.clip(_TOKENS_TO_TEST // self._tokens_a_text, _FEWEST_TO_TEST, _SAMPLE_SIZE)
        return make_up(self.texts, int(count), np.random.default_rng(1))


def _checked(model: TaskModel, given: Columns, purpose: Purpose) -> tuple[Columns, np.ndarray]:
    """Returns the examples in memory, and each one's class, or zeros if they have none."""
    inputs, targets, _ = in_memory(model.data_source, model.cluster, given, purpose)
    if not len(inputs):
        raise ValueError("There are no examples. `shrink` needs texts like the real ones.")
    if isinstance(inputs[0], Encoding):
        raise ValueError("`shrink` takes text, not token ids, since it changes the vocabulary.")
    classes = np.zeros(len(inputs), "int64")
    if targets is not None:
        rows = model.text_task.rows(inputs.tolist(), targets.tolist(), None, None, purpose)
        if model.task_class.has_classes:
            classes = as_classes(first_targets(rows))
    return Columns(inputs, targets), classes
