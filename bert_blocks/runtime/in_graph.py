"""What changes in a task when its file takes text, and so tokenizes and finds spans by itself."""

from typing import Any

import numpy as np

from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.tasks.question_answering import Answer, AnsweringTask, as_answers
from bert_blocks.tasks.shared import scores
from bert_blocks.tasks.shared.labels import LabelIndex
from bert_blocks.tasks.shared.task import Task
from bert_blocks.tasks.token_classification import TaggingTask, tags_from_words
from bert_blocks.text.documents import Entity, as_spans
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.spans import AnswerRule, EntityRule, RawText, character_spans
from bert_blocks.text.words import Words, spans_of_words


def leave_text_to_the_graph(task: Task) -> None:
    for part in task.parts:
        changes = {EntityRule: _Entities, AnswerRule: _Answers}.get(type(part.span_rule), _Text)
        part.__class__ = type(type(part).__name__, (changes, type(part)), {})


class _Text(Task):
    def encode(self, inputs: list[Any]) -> list[Encoding]:
        return [x if isinstance(x, Encoding) else RawText(np.zeros(1), text=x) for x in inputs]


class _Spans(_Text):
    """A row's result is the file's named outputs."""

    def from_served(self, outputs: dict[str, np.ndarray]) -> Any:
        return outputs

    def _numbered(self, inputs: list[Any], targets: Any) -> list[tuple[Any, Any, str]]:
        if targets is None or isinstance(inputs[0], Encoding):
            raise ValueError(
                "This file takes text and gives spans, not the logits of tokens. For those, "
                'export with `inputs="ids"`.'
            )
        return [(x, y, f"`y[{n}]`") for n, (x, y) in enumerate(zip(inputs, targets, strict=True))]


class _Entities(_Spans, TaggingTask):
    """A document is the input itself: a text, or a list of words."""

    def read(self, inputs: list[Any]) -> list[Any]:
        return inputs

    def word_rows(self, documents: Any, *_: Any, truth: Any = None, **__: Any) -> Any:
        return TokenRows(self.encode(self.as_samples(documents)), truth=truth)

    def entities(self, document: Any, outputs: Any) -> list[Entity]:
        (text,), types = self.as_samples([document]), self._scheme().types
        return [
            Entity(text[start:end], types[kind], start, end, score)
            for start, end, kind, score in character_spans(text, outputs)
        ]

    def _chunks(self, document: Any, outputs: Any) -> list[Any]:
        """Ranges of a text's characters, or of a list's words."""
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
            for x, y, where in self._numbered(inputs, targets)
        ]
        return self.word_rows(inputs, truth=list(zip(inputs, given, strict=True)))

    def compare(self, results: list[Any], truth: list[Any]) -> Any:
        """The file does not say which tag each word had, so no word is right or wrong."""
        found = [set(self._chunks(x, row)) for row, (x, _) in zip(results, truth, strict=True)]
        return [], [set(given) for _, given in truth], found

    def score(self, results: list[Any], truth: list[Any]) -> dict[str, Any]:
        return scores.entity_scores(*self.compare(results, truth)[1:])

    def _certainty(self, outputs: Any) -> float:
        """Only entities have scores, so a text without any has nothing to be sure of."""
        return min(outputs["span_scores"][outputs["spans"][:, 0] >= 0], default=0)


class _Answers(_Spans, AnsweringTask):
    """A passage is the pair itself."""

    def _read(self, pairs: list[tuple[str, str]]) -> list[Any]:
        return pairs

    def _answer_rows(self, passages: Any, allow_none: bool | None, *_: Any, **more: Any) -> Any:
        if allow_none not in (None, self.span_rule.allow_none):
            raise ValueError("`allow_no_answer` was fixed when the file was exported.")

        def decode(example: int, results: list[Any]) -> Answer:
            (outputs,), context = results, passages[example][1]
            none = 0, 0, 0, float(outputs["span_scores"][0])
            start, end, _, score = next(iter(character_spans(context, outputs)), none)
            return Answer(context[start:end], start, end, score)

        return TokenRows(self.encode(passages), combine=decode, **more)

    def rows(self, inputs: list[Any], targets: Any, *_: Any, **__: Any) -> TokenRows:
        truth = [
            (question, [text for text, _ in as_answers(y, context, where)])
            for (question, context), y, where in self._numbered(inputs, targets)
        ]
        return self._answer_rows(inputs, None, truth=truth)
