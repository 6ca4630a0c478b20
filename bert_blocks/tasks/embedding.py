"""The task `embedding`: a vector for each text, so that similar texts lie close."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.pair_rows import PairRows
from bert_blocks.batches.rows import Nest
from bert_blocks.batches.token_rows import SequenceRows, TokenRows
from bert_blocks.files import label_cells
from bert_blocks.files.columns import NAME_TEXT, Columns
from bert_blocks.files.examples import PairWithNegatives
from bert_blocks.files.records import Record
from bert_blocks.files.values import as_numbers
from bert_blocks.tasks.shared import scores
from bert_blocks.tasks.shared.labels import finite_numbers
from bert_blocks.tasks.shared.reports import Report
from bert_blocks.tasks.shared.retrieval import judgements, retrieval_scores
from bert_blocks.tasks.shared.task import Task
from bert_blocks.tasks.shared.types import ClassWeight, Inputs, Purpose, Targets, UserData, Weights
from bert_blocks.text.inputs import as_list, as_texts, is_one_text

POOLINGS = ("mean", "cls", "max", "mean_sqrt_len")


class EmbeddingTask(Task):
    name = "embedding"
    default_options: ClassVar[dict[str, Any]] = {
        "long_text": "head",
        "pooling": "mean",
        "normalize": True,
        "max_score": None,
        "truncate_dim": None,
        "prompts": None,
        "similarity_fn_name": None,  # Only kept for sentence-transformers.
    }
    per_text = is_labelled = answer_is_text = takes_negatives = True
    output_kind, export_output, mediapipe = "vector", "embedding", "TextEmbedder"
    #: What the current `fit` divides scores by.
    fitted_scale: float | None = None

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = super().check_options(options)
        checks.check_choice("pooling", options["pooling"], POOLINGS)
        if options["max_score"] is not None and not options["max_score"] > 0:
            raise ValueError(f"`max_score` must be above 0. Received: {options['max_score']}")
        if options["truncate_dim"] is not None:
            checks.check_integer("truncate_dim", options["truncate_dim"])
        prompts = options["prompts"] or {}
        if not isinstance(prompts, Mapping) or not all(type(p) is str for p in prompts.values()):
            raise ValueError(f"`prompts` must map names to strings. Received: {prompts!r}")
        return options

    def embed(
        self, texts: UserData, *, batch_size: int | None = None, prompt_name: str | None = None
    ) -> np.ndarray:
        """Returns a vector `[H]` for a text, or an array `[n, H]` for a list.

        `prompt_name` picks one of the option `prompts` to put before each text.
        """
        if isinstance(texts, tuple):
            texts = list(texts)  # Two texts, not a pair.
        if prompt_name is not None:
            checks.check_choice("prompt_name", prompt_name, self.options["prompts"] or ())
            prompt = self.options["prompts"][prompt_name]
            prompted = [prompt + text for text in as_texts(texts)]
            texts = prompted[0] if isinstance(texts, str) else prompted
        vectors = self.for_each(texts, batch_size, lambda vector: vector)
        if is_one_text(texts):
            return vectors
        return np.stack(vectors) if vectors else self.embed([""])[:0]

    def report(
        self,
        x: UserData,
        y: UserData = None,
        *,
        corpus: UserData = None,
        none_label: str | None = None,
        batch_size: int | None = None,
    ) -> Report:
        """Returns correlations for scored pairs, and otherwise MRR, nDCG and recall in a search.

        Args:
            x: `(query, passage)` pairs, which may have negatives; or queries alone.
            y: For pairs, any scores. With `corpus`, they are grades of relevance. For queries, the
                relevant passage, its index in `corpus`, or a list of either.
            corpus: The passages to search. Those in `x` and `y` are always searched too.
            none_label: Only for classifiers, so it is refused here.
            batch_size: The texts in a step.
        """
        if none_label is not None:
            return super().report(x, y, none_label=none_label)
        x, y = self.inputs_and_targets(x, y)
        inputs, targets = self.as_inputs(x), None if y is None else self.as_targets(y)
        are_pairs = bool(inputs) and isinstance(inputs[0], tuple)
        is_search = are_pairs if targets is None else len(targets) == len(inputs) > 0
        if not is_search or (are_pairs and targets and corpus is None):
            return super().report(inputs, targets, batch_size=batch_size)
        if are_pairs and targets:
            targets = finite_numbers(targets, "y").ravel().tolist()
        passages = [] if corpus is None else as_texts(as_list(corpus, "corpus"), "corpus")
        embed = functools.partial(self.embed, batch_size=batch_size)
        judged = judgements(_flat_negatives(inputs), targets, passages)
        return retrieval_scores(judged, passages, embed)

    def _as_text_inputs(self, x: UserData) -> Inputs:
        """Texts, or tuples of a query, its passage, and any negatives."""
        rows = [x] if is_one_text(x) else as_list(x, "texts")
        pairs: list[Any] = as_texts([row[:2] if _has_negatives(row) else row for row in rows])
        for number, row in enumerate(rows):
            if isinstance(row, PairWithNegatives):
                pairs[number] = row
            elif _has_negatives(row):
                pairs[number] = (*pairs[number], *_negatives(row, number))
        return pairs

    def student_rows(
        self, x: Inputs, y: Targets, weights: Weights, class_weight: ClassWeight, purpose: Purpose
    ) -> TokenRows:
        if y is not None:
            raise ValueError("An embedder is distilled from single texts. Omit `y`.")
        return super().student_rows(x, None, weights, class_weight, purpose)

    def rows(
        self, x: Inputs, y: Targets, weights: Weights, class_weight: ClassWeight, purpose: Purpose
    ) -> TokenRows:
        self.refuse_class_weight(class_weight)
        if (y or purpose == "predict") and any(map(_has_negatives, x)):
            raise ValueError(
                "Inputs of more than two texts are (query, passage, negatives). They take no "
                "scores as `y`, and have no one vector to predict."
            )
        if purpose == "predict":
            return SequenceRows(self.encode(x))
        if x and not isinstance(x[0], tuple):
            raise ValueError(
                "An embedder learns from (text, text) pairs: with a similarity score for each as "
                "`y`, or without `y` if every pair belongs together. Negatives may follow a pair."
            )
        x = x if y else _flat_negatives(x)
        encodings = iter(self.encode([text for item in x for text in item]))
        groups = [list(itertools.islice(encodings, len(item))) for item in x]
        firsts, seconds = ([group[side] for group in groups] for side in (0, 1))
        if not y:
            return PairRows(firsts, seconds, None, weights, [group[2:] for group in groups])
        cosines = self._as_cosines(finite_numbers(y, "y").reshape(len(y), 1), purpose)
        return PairRows(firsts, seconds, cosines, weights)

    def _as_cosines(self, y: np.ndarray, purpose: Purpose) -> np.ndarray:
        highest = float(np.abs(y).max())
        scale = self.options["max_score"] or self.fitted_scale or max(math.ceil(highest), 1)
        if purpose != "fit":
            return y / np.float32(max(scale, math.ceil(highest)))
        if highest > scale:
            raise ValueError(
                f"`y` has a score of {highest:g}, but {scale:g} is taken to mean the same meaning. "
                "Pass `build_bert` the top of your scale as `max_score`."
            )
        if scale > 1 and not (self.options["max_score"] or self.fitted_scale):
            checks.announce(f"Scores are divided by {scale} to give cosines; see `max_score`.")
        self.fitted_scale = scale  # A dataset's later batches and the validation data share it.
        return y / np.float32(scale)

    def score(self, similarities: list[np.ndarray], truth: list[Nest]) -> Report:
        return {} if truth[0] is None else scores.correlations(truth, similarities)

    def records(self, inputs: Inputs, batch_size: int | None, **flags: Any) -> Sequence[Any]:
        return [{"embedding": v} for v in self.embed(inputs, batch_size=batch_size).tolist()]

    def as_samples(self, texts: UserData) -> Inputs:
        """The texts of a pair, and its negatives, are read apart."""
        samples = _flat_negatives(self._as_text_inputs(texts))
        return [text for x in samples for text in (x if isinstance(x, tuple) else [x])]

    @classmethod
    def text_columns(
        cls, columns: Columns, text: Sequence[str], label: Sequence[str], to_learn: bool
    ) -> list[str]:
        found = super().text_columns(columns, text, label, to_learn)
        if to_learn and len(found) != 2:
            raise columns.error("task 'embedding' trains on pairs of texts", NAME_TEXT)
        return found

    @classmethod
    def read_targets(
        cls, records: Sequence[Record], column: str, inputs: Inputs
    ) -> label_cells.Targets:
        return as_numbers(records, column), None


def _flat_negatives(inputs: Inputs) -> Inputs:
    return [(*x, *x.negatives) if isinstance(x, PairWithNegatives) else x for x in inputs]


def _has_negatives(row: UserData) -> bool:
    return isinstance(row, tuple | list | np.ndarray) and len(row) > 2


def _negatives(row: UserData, number: int) -> Inputs:
    """A row's negatives follow its pair one by one, or in a list. `None` stands for none."""
    groups = ([part] if np.isscalar(part) else part for part in row[2:] if part is not None)
    return as_texts([[text] for text in itertools.chain(*groups)], f"texts[{number}][2:]")
