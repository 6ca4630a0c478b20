"""The task `masked_lm`: predicts hidden tokens."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, overload

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.masking import MASKINGS, MaskedRows, Masker
from bert_blocks.batches.rows import Nest
from bert_blocks.batches.token_rows import PositionRows, TokenRows
from bert_blocks.tasks.shared.task import Task, softmax
from bert_blocks.tasks.shared.token_targets import rows_for_token_targets
from bert_blocks.tasks.shared.types import ClassWeight, Inputs, Purpose, Targets, UserData, Weights
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.inputs import Text, as_texts, is_one_text
from bert_blocks.text.units import Units

_EITHER_MASK = re.compile(r"\[MASK\]|<mask>")


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A token that could stand at a mask, and its probability."""

    token: str
    score: float
    token_id: int


class MaskedLMTask(Task):
    name = "masked_lm"
    transformers_head = "ForMaskedLM"
    scores_vocabulary = True
    default_options: ClassVar[dict[str, Any]] = {
        "long_text": "head",
        "mask_rate": 0.15,
        "masking": "token",
    }

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = super().check_options(options)
        checks.check_fraction("mask_rate", options["mask_rate"])
        checks.check_choice("masking", options["masking"], MASKINGS)
        return options

    @overload
    def fill_mask(
        self: Any, texts: Text, top_k: int = 5, *, batch_size: int | None = None
    ) -> list[list[Candidate]]: ...
    @overload
    def fill_mask(
        self: Any, texts: Iterable[Text], top_k: int = 5, *, batch_size: int | None = None
    ) -> list[list[list[Candidate]]]: ...
    def fill_mask(self, texts: UserData, top_k: int = 5, *, batch_size: int | None = None) -> Any:
        """Suggests tokens for each `[MASK]` or `<mask>`.

        Returns:
            For one text, a list with an entry for each mask: its `top_k` `Candidate`s, best
            first. For a list of texts, a list of those.
        """
        checks.check_integer("top_k", top_k)
        tokenizer = self.need_tokenizer()
        checked = self._as_text_inputs(texts)
        encodings = self.encode(checked)
        reads = [np.flatnonzero(e.token_ids == tokenizer.mask_token_id) for e in encodings]
        for number, (text, positions) in enumerate(zip(checked, reads, strict=True)):
            if not (masks := "".join(text).count(tokenizer.special_tokens.get("mask", "[MASK]"))):
                raise ValueError(f"Text {number} has no [MASK] or <mask> to fill: {text!r:.80}")
            if len(positions) < masks:
                raise ValueError(
                    f"A mask in text {number} lies past max_length={self.model.max_length} tokens. "
                    "Pass only the part of the text around it."
                )

        def best(logits: np.ndarray) -> list[Candidate]:
            probabilities = softmax(logits)
            known = probabilities[: tokenizer.vocabulary_size]  # Some tables have spare rows.
            return [
                Candidate(self._spell(token_id), float(known[token_id]), token_id)
                for token_id in np.argsort(-known, kind="stable")[:top_k].tolist()
            ]

        def decode(example: int, found: list[Nest]) -> list[list[Candidate]]:
            return list(map(best, self._token_logits(found[0])))

        rows = self.for_heads(PositionRows(encodings, reads, combine=decode))
        results = self.model.infer(rows, batch_size)
        return results[0] if is_one_text(texts) else results

    def records(self, inputs: Inputs, batch_size: int | None, **flags: Any) -> Sequence[Any]:
        return [{"masks": masks} for masks in self.fill_mask(inputs, batch_size=batch_size)]

    def for_heads(self, rows: PositionRows, labels: Nest = None, weights: Nest = None) -> TokenRows:
        """Adds what a subclass's other heads read."""
        return rows

    def _token_logits(self, result: Nest) -> np.ndarray:
        return result

    def _masker(self) -> Masker:
        return Masker(self.need_tokenizer(), self.options["mask_rate"], self.options["masking"])

    def _spell(self, token_id: int) -> str:
        return self.need_tokenizer().decode([token_id], skip_special_tokens=False).strip()

    def _as_text_inputs(self, x: UserData) -> Inputs:
        """Spells every mask the tokenizer's way."""
        mask = self.need_tokenizer().special_tokens.get("mask", "[MASK]")

        def respell(text: Nest) -> Nest:
            if isinstance(text, tuple):
                return tuple(map(respell, text))
            return _EITHER_MASK.sub(lambda _: mask, text)

        return [respell(text) for text in as_texts(x)]

    def token_rows(
        self, x: Inputs, y: Targets, weights: Weights, class_weight: ClassWeight, purpose: Purpose
    ) -> PositionRows:
        """The rows of the masked tokens alone. A subclass's `rows` adds its other heads."""
        self.refuse_class_weight(class_weight)
        by_word = self.options["masking"] != "token" and purpose != "predict" and y is None
        encodings = self._encode_words(x) if by_word else self.encode(x)
        if purpose == "predict":
            return PositionRows(encodings, None)
        if y is None:
            return MaskedRows(encodings, self._masker(), weights)
        if encodings is not x:
            raise ValueError("A masked language model makes its own targets from text. Omit `y`.")
        return rows_for_token_targets(encodings, y, weights, self.model.config.vocabulary_size)

    rows: Callable[..., TokenRows] = token_rows
    student_rows: Callable[..., TokenRows] = token_rows

    def _encode_words(self, inputs: Inputs) -> list[Encoding]:
        """As `encode`, with the words numbered."""
        if inputs and isinstance(inputs[0], Encoding):
            raise ValueError(
                f"`masking={self.options['masking']!r}` needs text, to find its words. With token "
                'ids, pass the targets as `y`, or build the model with `masking="token"`.'
            )
        tokenizer = self.need_tokenizer()
        units, encodings = Units(tokenizer), []
        for text, parts in zip(inputs, tokenizer.split(inputs, offsets=True), strict=True):
            words = [
                Encoding(part.token_ids, word_ids=units.starts(string, part).cumsum(dtype="int32"))
                for string, part in zip([text] if len(parts) == 1 else text, parts, strict=True)
            ]
            encodings.append(tokenizer.template.join(*tokenizer.truncate(words)))
        return encodings
