"""The task `pretraining`: masked tokens, a sentence task and, if wanted, span boundaries."""

from collections.abc import Iterable
from typing import Any, ClassVar, overload

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.masking import MaskedRows
from bert_blocks.batches.pretraining_rows import PermutedRows, PretrainingRows, ReplacedRows
from bert_blocks.batches.rows import Nest, checksum
from bert_blocks.batches.sentence_pairs import (
    FOLLOWS,
    NO_LABEL,
    SENTENCE_TASKS,
    Cutter,
    as_later_sentence,
)
from bert_blocks.batches.token_rows import PositionRows, TokenRows
from bert_blocks.config.bert_config import BertConfig
from bert_blocks.tasks.masked_lm import MaskedLMTask
from bert_blocks.tasks.shared.task import ENCODER, TEXTS_AND_PAIRS, XLNET, softmax
from bert_blocks.tasks.shared.types import ClassWeight, Inputs, Purpose, Targets, UserData, Weights
from bert_blocks.text.corpus import as_passages
from bert_blocks.text.inputs import is_one_text
from bert_blocks.text.units import Units

#: The masking and the sentence task for each `BertConfig.pretraining`.
_RECIPES: dict[str | None, tuple[str, str | None]] = {
    "bert": ("token", "next"),
    "roberta": ("token", None),
    "albert": ("ngram", "order"),
    "xlnet": ("ngram", None),
    "electra": ("token", None),
}


class PretrainingTask(MaskedLMTask):
    name = "pretraining"
    shapes = (ENCODER, XLNET)
    transformers_classes = ("ForPreTraining", "XLNetLMHeadModel")
    text_signatures = TEXTS_AND_PAIRS
    default_options: ClassVar[dict[str, Any]] = {
        **MaskedLMTask.default_options,
        "masking": "auto",
        "sentence_task": "auto",
        "sentence_weight": 1.0,
        "span_boundary": False,
        "replaced_tokens": None,  # True if the family is ELECTRA.
        "replaced_weight": 50.0,
        "generator_size": 0.25,
    }

    @classmethod
    def choose_options(
        cls, config: BertConfig, inherited: dict[str, Any], given: dict[str, Any]
    ) -> dict[str, Any]:
        options = inherited | given
        if any(options.get(n) != inherited.get(n) for n in ("span_boundary", "replaced_tokens")):
            # The source's masking and sentence task belong to the recipe that is being left.
            options = inherited | {"masking": "auto", "sentence_task": "auto"} | given
        masking, sentence_task = _RECIPES[config.pretraining]
        if options.get("span_boundary"):  # SpanBERT's own recipe.
            masking, sentence_task = "span", None
        if config.pretraining == "electra" and options.get("replaced_tokens") is None:
            options["replaced_tokens"] = True
        if options.get("replaced_tokens"):
            masking, sentence_task = _RECIPES["electra"]
        if config.block == "xlnet":
            if options.get("span_boundary") or options.get("sentence_task") not in (None, "auto"):
                raise ValueError("XLNet's objective has no `sentence_task` or `span_boundary`.")
            sentence_task = None
        recipe = {"masking": masking, "sentence_task": sentence_task}
        unset = {k: v for k, v in recipe.items() if options.get(k, "auto") == "auto"}
        return cls.check_options(options | unset)

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = super().check_options(options)
        checks.check_choice("sentence_task", options["sentence_task"], SENTENCE_TASKS)
        checks.check_weight("sentence_weight", options["sentence_weight"])
        checks.check_choice("span_boundary", options["span_boundary"], (False, True))
        checks.check_choice("replaced_tokens", options["replaced_tokens"], (False, True, None))
        checks.check_weight("replaced_weight", options["replaced_weight"])
        checks.check_weight("generator_size", size := options["generator_size"])
        if not 0 < size <= 1:
            raise ValueError(f"`generator_size` must be above 0 and at most 1. Received: {size}")
        if options["replaced_tokens"] and (options["sentence_task"] or options["span_boundary"]):
            raise ValueError(
                "ELECTRA's objective has no `sentence_task` or `span_boundary`. For those, pass "
                "`replaced_tokens=False`."
            )
        return options

    @overload
    def follows(self: Any, pairs: tuple[str, str], *, batch_size: int | None = None) -> float: ...
    @overload
    def follows(
        self: Any, pairs: Iterable[tuple[str, str]], *, batch_size: int | None = None
    ) -> list[float]: ...
    def follows(self, pairs: UserData, *, batch_size: int | None = None) -> Any:
        """The probability that a pair's second text follows its first, or a list for a list."""
        checked = self._as_text_inputs(pairs)
        if not self.options["sentence_task"]:
            raise ValueError(
                'The model has no sentence head. Build it with `sentence_task="next"`.'
            )
        if checked and not isinstance(checked[0], tuple):
            raise ValueError("`follows` takes (text, text) pairs, not single texts.")
        rows = PositionRows(
            self.encode([tuple(map(as_later_sentence, pair)) for pair in checked]),
            [np.zeros(0, "int32")] * len(checked),
        )
        results = self.model.infer(self.for_heads(rows), batch_size)
        scores = [float(softmax(result["sentence_logits"])[FOLLOWS]) for result in results]
        return scores[0] if is_one_text(pairs) else scores

    def for_heads(self, rows: PositionRows, labels: Nest = None, weights: Nest = None) -> TokenRows:
        if self.options["replaced_tokens"]:
            return ReplacedRows(rows, None, weights)
        if self.model.config.block == "xlnet":
            return PermutedRows(rows, None)
        if not self.options["sentence_task"]:
            labels = None
        elif labels is None:
            labels = np.full(len(rows), NO_LABEL)
        spans = self.options["span_boundary"] and rows.has_targets
        return PretrainingRows(rows, labels, weights, spans)

    def _token_logits(self, result: Nest) -> np.ndarray:
        return result["token_logits"]

    def rows(
        self, x: Inputs, y: Targets, weights: Weights, class_weight: ClassWeight, purpose: Purpose
    ) -> TokenRows:
        """A target is the token ids to predict, or `None` to mask here, and a sentence label."""
        if purpose != "predict" and x and isinstance(x[0], str):
            self.refuse_class_weight(class_weight)
            if y is not None:
                raise ValueError("Pretraining makes its own targets from documents. Omit `y`.")
            return self.for_heads(*self._document_rows(x, weights, self.options["sentence_task"]))
        rows = self.token_rows(x, _token_targets(y), weights, class_weight, purpose)
        return self.for_heads(rows, np.array([label for _, label in y]) if y else None, weights)

    def student_rows(
        self, x: Inputs, y: Targets, weights: Weights, class_weight: ClassWeight, purpose: Purpose
    ) -> TokenRows:
        """Only the masked tokens are distilled, so the sentence labels are left out."""
        if x and isinstance(x[0], str):
            return self._document_rows(x, weights, None)[0]
        return self.token_rows(x, _token_targets(y), weights, class_weight, purpose)

    def _document_rows(
        self, documents: list[str], weights: Weights, task: str | None
    ) -> tuple[MaskedRows, np.ndarray, Weights]:
        """Returns rows, labels and weights. Pairs are drawn once, and masks in every epoch."""
        tokenizer = self.need_tokenizer()
        cutter = Cutter(tokenizer, Units(tokenizer), self.model.max_length, task)
        numbered = (
            passage._replace(document=number)
            for number, text in enumerate(documents)
            for passage in as_passages([text, None])
        )
        passages = list(cutter.tokenize(numbered))
        # Documents that have their own weights must not be packed into one sequence.
        are_apart = weights is not None and task is None
        groups = [[passage] for passage in passages] if are_apart else [passages]
        donors = list({passage.document: passage for passage in passages[::-1]}.values())[-64:]
        random = np.random.default_rng(checksum([p.tokens.token_ids for p in passages]))
        found = [each for g in groups for each in cutter.sequences(g, donors, random, random)]
        labels = np.array([sequence.label for sequence in found], "int32")
        if cutter.task and (labels == NO_LABEL).all():
            checks.announce(
                "These texts make no sentence pairs, so the sentence head learns nothing. That "
                "takes several sentences in a text and, for next sentences, several texts."
            )
        if weights is not None:
            weights = weights[[sequence.document for sequence in found]]
        rows = MaskedRows([sequence.tokens for sequence in found], self._masker(), weights)
        return rows, labels, weights


def _token_targets(y: Targets) -> Targets:
    return [tokens for tokens, _ in y] if y and y[0][0] is not None else None
