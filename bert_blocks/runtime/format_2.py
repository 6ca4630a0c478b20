"""Runs the files of format 2 that take text, which give neither their tokens nor their logits.

They give spans, and say whether they cut the text. So a long text can only be cut by characters,
and the results near a cut may differ from the Keras model's.
"""

from typing import Any, NamedTuple

import numpy as np

from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.runtime.bundle import Settings
from bert_blocks.runtime.interpreter import Arrays
from bert_blocks.runtime.text_runtime import (
    TAKES_NO_IDS,
    AnyLengthRuntime,
    RawText,
    network_outputs,
)
from bert_blocks.tasks.intent_slots import IntentSlotsTask, SlotTagging
from bert_blocks.tasks.question_answering import Answer, AnsweringTask, as_answers
from bert_blocks.tasks.shared import familiarity, scores
from bert_blocks.tasks.shared.labels import LabelIndex
from bert_blocks.tasks.shared.task import Task
from bert_blocks.tasks.token_classification import TaggingTask, tags_from_words
from bert_blocks.text.documents import Entity, as_spans
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.spans import Span, character_spans, parts_of, utf8
from bert_blocks.text.tags import Chunk
from bert_blocks.text.words import Words, spans_of_words

_LONGEST_WORD = 30  # How many characters a cut may be moved, to fall on a space.


class _Reading(NamedTuple):
    """The outputs of one call, and its spans as ranges of the whole text."""

    outputs: Arrays
    spans: list[Span]


class Format2Runtime(AnyLengthRuntime):
    """Gives `spans` `[1, n, 4]` as start character, end character, type and score."""

    def __init__(self, content: bytes, threads: int, settings: Settings) -> None:
        super().__init__(content, threads, settings)
        # These files record "head" in place of "windows", which is the default for spans.
        self._slides = settings.task in TASKS and self.tokenizer.keep == "head"

    def run(self, encodings: list[Encoding], targets: list[Encoding] | None = None) -> Arrays:
        (row,) = encodings
        if not isinstance(row, RawText):
            raise ValueError(TAKES_NO_IDS)
        *first, text = parts_of(row.text)
        if self._slides:
            readings = self._read_in_parts(first, text, 0, len(text))
        else:
            readings = [self._read_ends(first, text)]
        if any(reading.outputs["truncated"] for reading in readings):
            self.tokenizer.announce_truncation("A text was truncated")

        outputs = network_outputs(readings[0].outputs, self._settings)
        if len(readings) > 1:
            # Windows average their logits, which is the geometric mean of their probabilities.
            for name in outputs:
                values = np.array([reading.outputs[name] for reading in readings])
                geometric_mean = (values ** (1 / len(values))).prod(axis=0)
                outputs[name] = (
                    values.mean(axis=0) if name == familiarity.OUTPUT else geometric_mean
                )
        if "spans" in readings[0].outputs:
            spans = [span for reading in readings for span in reading.spans]
            outputs["spans"] = np.array(spans, "float64").reshape(1, -1, 4)
            outputs["no_span_score"] = readings[0].outputs["span_scores"][:1]
        return outputs

    def _ends(self, text: str) -> tuple[str, str]:
        """The start and the end of a text that together fit the buffer, as `long_text` asks."""
        data, room = utf8(text), self.max_bytes - 1
        if len(data) <= room:
            return text, ""
        head = {"head": room, "tail": 0, "both": room // 4}[self.tokenizer.keep]
        tail = data[len(data) - (room - head) :]
        return data[:head].decode(errors="ignore"), tail.decode(errors="ignore")

    def _read_ends(self, first: list[str], text: str) -> _Reading:
        """`first` holds the first text of a pair, if there is one."""
        head, tail = self._ends(text)
        outputs = self.read((*("".join(self._ends(part)) for part in first), head + tail))
        gap = len(text) - len(head) - len(tail)
        outputs["truncated"] |= gap > 0
        found = character_spans(head + tail, outputs) if "spans" in outputs else []
        spans = [
            (start + gap * (start >= len(head)), end + gap * (end > len(head)), kind, score)
            for start, end, kind, score in found
        ]
        return _Reading(outputs, spans)

    def _read_in_parts(self, first: list[str], text: str, start: int, stop: int) -> list[_Reading]:
        """Finds the spans that begin from `start` to `stop`, halving that range until it fits."""
        context = (stop - start) // 4
        left, right = max(start - context, 0), stop + context
        # The cuts move outwards to spaces, where the script has them.
        left = text.rfind(" ", max(left - _LONGEST_WORD, 0), left) + 1 or left
        right = max(text.find(" ", right, right + _LONGEST_WORD), right)
        part = text[left:right]
        outputs = self.read((*first, part))
        is_cut = outputs["truncated"]
        if is_cut and first:
            # It may be only the question that was cut: a part that fits twice is kept whole.
            is_cut = self.read((part, part))["truncated"]
        if is_cut and stop - start > 1:
            middle = (start + stop) // 2
            halves = (start, middle), (middle, stop)
            return [x for half in halves for x in self._read_in_parts(first, text, *half)]
        spans = [(a + left, b + left, kind, p) for a, b, kind, p in character_spans(part, outputs)]
        return [_Reading(outputs, [span for span in spans if start <= span[0] < stop])]


def _spans(outputs: Arrays) -> list[Span]:
    return [(int(a), int(b), int(kind), score) for a, b, kind, score in outputs["spans"].tolist()]


def _numbered(inputs: list[Any], targets: Any) -> list[tuple[Any, Any, str]]:
    """Each input, its target, and the target's name for errors."""
    if targets is None or isinstance(inputs[0], Encoding):
        raise ValueError(
            "This file takes text and gives spans, not the logits of tokens. For those, export the "
            "model again."
        )
    return [(x, y, f"`y[{n}]`") for n, (x, y) in enumerate(zip(inputs, targets, strict=True))]


class _Tagging(TaggingTask):
    """A document is the input itself, a text or a list of words. Its result is the outputs."""

    def from_served(self, outputs: Arrays) -> Arrays:
        return outputs

    def read(self, inputs: list[Any]) -> list[Any]:
        return inputs

    def word_rows(self, documents: Any, *_: Any, truth: Any = None, **__: Any) -> Any:
        return TokenRows(self.encode(self.as_samples(documents)), truth=truth)

    def entities(self, document: Any, outputs: Any) -> list[Entity]:
        (text,), types = self.as_samples([document]), self._scheme().types
        entities: list[Entity] = []
        for start, end, kind, score in _spans(outputs):
            if not entities or start >= entities[-1].end:  # Neighbouring parts may disagree.
                entities.append(Entity(text[start:end], types[kind], start, end, score))
        return entities

    def _chunks(self, document: Any, outputs: Arrays) -> list[Chunk]:
        """The entities, as ranges of a text's characters or of a list's words."""
        spans = [(x.start, x.end, x.label) for x in self.entities(document, outputs)]
        if isinstance(document, str):
            return spans
        return Words(spans_of_words(document), np.arange(len(document))).covering(spans)

    def _tags(self, document: Any, outputs: Any) -> list[str]:
        return self._scheme().write(self._chunks(document, outputs), len(document))

    def rows(self, inputs: list[Any], targets: Any, *_: Any, **__: Any) -> TokenRows:
        index, read = LabelIndex(self.labels), self._scheme().read
        given = [
            as_spans(y, len(x), where)
            if isinstance(x, str)
            else read(self._names(tags_from_words(x, y, index, where)))
            for x, y, where in _numbered(inputs, targets)
        ]
        return self.word_rows(inputs, truth=list(zip(inputs, given, strict=True)))

    def compare(self, results: list[Any], truth: list[Any]) -> Any:
        """The file does not say which tag each word had, so no word is right or wrong."""
        found = [set(self._chunks(x, row)) for row, (x, _) in zip(results, truth, strict=True)]
        return [], [set(given) for _, given in truth], found

    def score(self, results: list[Any], truth: list[Any]) -> dict[str, Any]:
        return scores.entity_scores(*self.compare(results, truth)[1:])

    def _certainty(self, outputs: Any) -> float:
        """The least score of the text's entities. Words outside them have no score."""
        return min((score for *_, score in _spans(outputs)), default=0)


class _SlotTagging(_Tagging, SlotTagging):
    pass


class _IntentSlots(IntentSlotsTask):
    slots_class = _SlotTagging


class _Answering(AnsweringTask):
    """A passage is the pair itself. Its result is the file's outputs."""

    def from_served(self, outputs: Arrays) -> Any:
        return outputs

    def _read(self, pairs: list[tuple[str, str]]) -> list[Any]:
        return pairs

    def _answer_rows(self, passages: Any, allow_none: bool | None, *_: Any, **more: Any) -> Any:
        if allow_none not in (None, self.span_rule.allow_none):
            raise ValueError("`allow_no_answer` was fixed when the file was exported.")

        def decode(example: int, results: list[Arrays]) -> Answer:
            (outputs,), context = results, passages[example][1]
            none = 0, 0, 0, float(outputs["no_span_score"])
            start, end, _, score = max(_spans(outputs), key=lambda span: span[3], default=none)
            return Answer(context[start:end], start, end, score)

        return TokenRows(self.encode(passages), combine=decode, **more)

    def rows(self, inputs: list[Any], targets: Any, *_: Any, **__: Any) -> TokenRows:
        truth = [
            (question, [text for text, _ in as_answers(y, context, where)])
            for (question, context), y, where in _numbered(inputs, targets)
        ]
        return self._answer_rows(inputs, None, truth=truth)


#: The tasks that read a file's spans in place of its logits. The others need no change.
TASKS: dict[str, type[Task]] = {task.name: task for task in (_Tagging, _IntentSlots, _Answering)}
