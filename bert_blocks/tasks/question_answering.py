"""The task `question_answering`: finds the answer as a span of the context."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, overload

import numpy as np

from bert_blocks import checks, display
from bert_blocks.batches.token_rows import SequenceRows, TokenRows
from bert_blocks.files.columns import ANSWERS, NAME_TEXT, QUESTION_AND_CONTEXT, Columns
from bert_blocks.files.label_cells import Targets
from bert_blocks.files.offsets import read_answers
from bert_blocks.files.records import Record, key
from bert_blocks.tasks.shared import scores
from bert_blocks.tasks.shared.task import Task, owners_of, softmax
from bert_blocks.text.encoding import Encoding, pad
from bert_blocks.text.inputs import Text, as_list, as_texts, is_one_text
from bert_blocks.text.spans import AnswerRule, Span
from bert_blocks.text.windows import Window, stitch
from bert_blocks.text.words import token_spans

OUTPUTS = ("start_logits", "end_logits")
PADDING_LOGIT = -1e4


@dataclasses.dataclass(frozen=True)
class Answer(display.Shown):
    """`text` is `context[start:end]`. It is empty if the context holds no answer."""

    text: str
    start: int
    end: int
    score: float

    def as_row(self) -> display.Row:
        return dataclasses.asdict(self)


class _Passage(NamedTuple):
    """A context, the characters of each of its tokens, and the windows that cover it."""

    context: str
    spans: np.ndarray
    windows: list[Window]


class AnsweringTask(Task):
    """In a batch, a row's result is `[2, L]`: its start logits and its end logits."""

    name = "question_answering"
    default_options: ClassVar[dict[str, Any]] = {
        "long_text": "windows",
        "window_overlap": None,
        "max_answer_length": 30,
        "allow_no_answer": None,
    }
    transformers_head = "ForQuestionAnswering"
    padding_value = PADDING_LOGIT
    input_names = ("question", "context")
    text_signatures: ClassVar[dict[str, tuple[str, ...]]] = {"serving_default": input_names}
    is_labelled = has_offsets = True

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = super().check_options(options)
        checks.check_integer("max_answer_length", options["max_answer_length"])
        # With both ends kept, an answer could run across the text that was cut out.
        checks.check_choice("long_text", options["long_text"], ["windows", "head", "tail"])
        return options

    @overload
    def answer(
        self: Any,
        questions: Text,
        contexts: str = ...,
        *,
        allow_no_answer: bool | None = ...,
        batch_size: int | None = ...,
    ) -> Answer: ...
    @overload
    def answer(
        self: Any,
        questions: Any,
        contexts: Any = ...,
        *,
        allow_no_answer: bool | None = ...,
        batch_size: int | None = ...,
    ) -> list[Answer]: ...
    def answer(
        self,
        questions: Any,
        contexts: Any = None,
        *,
        allow_no_answer: bool | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """Returns an `Answer` for a question and its context, or a list of them for lists.

        Args:
            questions: A question or a list. Without `contexts`, (question, context) pairs.
            contexts: One for each question, or one for them all.
            allow_no_answer: Whether the answer may be empty. By default it may if the model was
                built with that option or has been trained on unanswerable questions.
        """
        single = is_one_text(questions) if contexts is None else isinstance(questions, str)
        if contexts is not None:
            single = single and isinstance(contexts, str)
            columns = [
                [x] if isinstance(x, str) else as_list(x, "questions")
                for x in (questions, contexts)
            ]
            if isinstance(contexts, str):
                columns[1] *= len(columns[0])
            elif isinstance(questions, str):
                columns[0] *= len(columns[1])
            if len(columns[0]) != len(columns[1]):
                raise ValueError(
                    f"There are {len(columns[0])} questions and {len(columns[1])} contexts. "
                    "Give one context for each question, or one for all."
                )
            questions = list(zip(*columns, strict=True))
        passages = self._read(self._as_text_inputs(questions))
        answers = self.model.infer(self._answer_rows(passages, allow_no_answer), batch_size)
        return answers[0] if single else answers

    def find_spans(self, pairs: list[Any]) -> list[list[Span]]:
        """The answer to each pair, in the form that an export's spans are checked against."""
        return [[(x.start, x.end, 0, x.score)] if x.text else [] for x in self.answer(pairs)]

    @property
    def span_rule(self) -> AnswerRule:
        options = self.options
        return AnswerRule(OUTPUTS, options["max_answer_length"], bool(options["allow_no_answer"]))

    def _as_text_inputs(self, x: Any) -> list[Any]:
        pairs = as_texts(x)
        if pairs and not isinstance(pairs[0], tuple):
            raise ValueError(
                "Question answering takes (question, context) pairs, not single texts."
            )
        return pairs

    def _read(self, pairs: list[tuple[str, str]]) -> list[_Passage]:
        return [
            _Passage(context, token_spans(context, parts[1]), self._windows(parts))
            for (_, context), parts in zip(pairs, self._split(pairs), strict=True)
        ]

    def _answer_rows(
        self, passages: list[_Passage], allow_none: bool | None, *args: Any, **kwargs: Any
    ) -> SequenceRows:
        def decode(example: int, logits: list[np.ndarray]) -> Answer:
            allowed = self.options["allow_no_answer"] if allow_none is None else allow_none
            return _best_answer(
                passages[example], logits, self.options["max_answer_length"], allowed
            )

        encodings = [window.encoding for passage in passages for window in passage.windows]
        owners = owners_of([passage.windows for passage in passages])
        return SequenceRows(encodings, *args, **{"owners": owners, "combine": decode, **kwargs})

    def rows(
        self, inputs: list[Any], targets: Any, weights: Any, class_weight: Any, purpose: str
    ) -> TokenRows:
        self._need_targets(targets, purpose)
        self.refuse_class_weight(class_weight)
        if not inputs or isinstance(inputs[0], Encoding):
            return _rows_for_tokens(inputs, targets, weights)
        if targets is None:
            passages = self._read(inputs)

            def whole_logits(example: int, logits: list[np.ndarray]) -> dict[str, np.ndarray]:
                windows = passages[example].windows
                per_token = [x.T[: len(w.encoding)] for x, w in zip(logits, windows, strict=True)]
                return dict(zip(OUTPUTS, stitch(windows, per_token).T, strict=True))

            return self._answer_rows(passages, None, combine=whole_logits)

        answers = [
            as_answers(target, context, f"`y[{number}]`")
            for number, ((_, context), target) in enumerate(zip(inputs, targets, strict=True))
        ]
        if purpose == "fit" and not all(answers) and self.options["allow_no_answer"] is None:
            self.options["allow_no_answer"] = True
        passages = self._read(inputs)
        positions = [
            _answer_positions(passage.spans, window, found)
            for passage, found in zip(passages, answers, strict=True)
            for window in passage.windows
        ]
        y = np.array(positions, "int32")
        owners = owners_of([passage.windows for passage in passages])
        if purpose == "fit" and (lost := sum(map(bool, answers)) - len(set(owners[y.any(axis=1)]))):
            checks.announce(
                f"{lost} answers fit in no window, so they are learnt as if there were none. "
                "Raise `max_length` or `window_overlap`."
            )
        weights = None if weights is None else weights[owners, None]
        allow_none = not all(answers) if self.options["allow_no_answer"] is None else None
        truth = [
            (question, [text for text, _ in found])
            for (question, _), found in zip(inputs, answers, strict=True)
        ]
        return self._answer_rows(passages, allow_none, y, weights, truth=truth)

    def score(self, answers: list[Any], truth: list[Any]) -> dict[str, Any]:
        if isinstance(answers[0], Answer):
            questions, texts = zip(*truth, strict=True)
            return scores.answer_scores(texts, [answer.text for answer in answers], questions)
        positions = [[answer[name].argmax() for name in OUTPUTS] for answer in answers]
        return {"exact_match": float((np.array(positions) == truth).all(axis=1).mean())}

    def from_served(self, outputs: dict[str, np.ndarray]) -> np.ndarray:
        return np.stack([outputs[name] for name in OUTPUTS])

    def as_targets(self, y: Any) -> list[Any]:
        if not isinstance(y, Mapping):
            return super().as_targets(y)
        columns = [as_list(column, "y") for column in y.values()]  # A batch of a dataset.
        return [dict(zip(y, row, strict=True)) for row in zip(*columns, strict=True)]

    def records(self, inputs: list[Any], batch_size: int | None, **flags: Any) -> Sequence[Any]:
        answers = map(dataclasses.asdict, self.answer(inputs, batch_size=batch_size))
        return [{"answer": answer.pop("text"), **answer} for answer in answers]

    def made_up_samples(self, texts: list[str]) -> list[Any]:
        return [(f"What about {text.split()[-1].strip('.!?')}?", text) for text in texts]

    @classmethod
    def text_columns(
        cls, columns: Columns, text: Sequence[str], label: Sequence[str], to_learn: bool
    ) -> list[str]:
        if len(found := super().text_columns(columns, text, label, to_learn)) != 2:
            raise columns.error(f"task {cls.name!r} needs a question and a context", NAME_TEXT)
        return found

    @classmethod
    def suits_inputs(
        cls, first: Record, columns: Columns, text: Sequence[str], label: Sequence[str]
    ) -> bool:
        others = set(map(key, label)) or columns.names.keys()
        if tuple(map(key, text)) != QUESTION_AND_CONTEXT:
            return len(text) == 2 and "answers" in others
        return bool(ANSWERS & others) or not (label or columns.label(text, (), guess=False))

    @classmethod
    def read_targets(cls, records: Sequence[Record], column: str, inputs: list[Any]) -> Targets:
        rows = zip(records, inputs, strict=True)
        return [read_answers(record, column, context) for record, (_, context) in rows], None


def _rows_for_tokens(encodings: list[Encoding], targets: Any, weights: Any) -> SequenceRows:
    """Rows for inputs that are token ids, whose targets are positions."""
    y = None if not targets else np.asarray(targets)

    def by_name(row: int, results: list[np.ndarray]) -> dict[str, np.ndarray]:
        logits = list(results[0][:, : rows.lengths[row]])
        return dict(zip(OUTPUTS, pad(logits, PADDING_LOGIT, rows.given_lengths[row]), strict=True))

    weights = None if weights is None else weights[:, None]
    rows = SequenceRows(encodings, y, weights, combine=by_name, truth=y)
    if y is not None:
        is_pairs = y.shape[1:] == (2,) and y.dtype.kind in "iu"
        if not is_pairs or (y < 0).any() or (y >= rows.lengths[:, None]).any():
            raise ValueError(
                "With token ids as inputs, `y` must hold the positions of each answer's first and "
                "last token, as integers of shape [examples, 2] that lie within the sequences."
            )
    return rows


def as_answers(target: Any, context: str, where: str) -> list[tuple[str, int]]:
    """Reads an answer or a list of them, each as text, (text, start) or a SQuAD record."""
    if isinstance(target, bytes):
        target = target.decode()
    if isinstance(target, Answer):
        target = target.text, target.start
    elif isinstance(target, Mapping) and "text" in target:
        target = target["text"], target.get("start", target.get("answer_start"))
        if isinstance(target[0], list | np.ndarray):  # Hugging Face's layout.
            starts = [None] * len(target[0]) if target[1] is None else target[1]
            target = list(zip(target[0], starts, strict=True))
    elif target is None or isinstance(target, str):
        target = target or "", None
    if not isinstance(target, list | tuple | np.ndarray):
        raise ValueError(
            f"{where} must be an answer's text, a (text, start) pair, a list of those, or None if "
            f"there is no answer. Received: {target!r:.80}"
        )
    if len(target) != 2 or not isinstance(target[1], int | np.integer | None):
        return [answer for each in target for answer in as_answers(each, context, where)]
    text = target[0].decode() if isinstance(target[0], bytes) else str(target[0])
    if not text.strip():
        return []
    start = _find(text, context) if target[1] is None else int(target[1])
    if start < 0 or context[start : start + len(text)] != text:
        place = "in its context" if target[1] is None else f"at character {start} of its context"
        raise ValueError(f"The answer {text!r} in {where} is not {place}.")
    return [(text, start)]


def _find(text: str, context: str) -> int:
    """Where an answer starts. A whole word is preferred: "rome", not the end of "chrome"."""
    whole = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context)
    return whole.start() if whole else context.find(text)


def _answer_positions(
    spans: np.ndarray, window: Window, answers: list[tuple[str, int]]
) -> tuple[int, int]:
    """The positions of the first answer's first and last token, or 0 unless all are in `window`."""
    if not answers:
        return 0, 0
    text, start = answers[0]
    start, end = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
    inside = spans[window.start : window.stop]
    tokens = window.start + np.flatnonzero((inside[:, 1] > start) & (inside[:, 0] < end))
    cut_before = window.start > 0 and spans[window.start - 1, 1] > start
    cut_after = window.stop < len(spans) and spans[window.stop, 0] < end
    if not len(tokens) or cut_before or cut_after:
        return 0, 0
    return tokens[0] + window.shift, tokens[-1] + window.shift


def _best_answer(
    passage: _Passage, results: list[np.ndarray], longest: int, allow_none: bool | None
) -> Answer:
    """The span with the highest sum of logits in any window."""
    best, best_total = Answer("", 0, 0, 1.0), -np.inf
    empty, empty_total = best, np.inf
    for window, logits in zip(passage.windows, results, strict=True):
        spans = passage.spans[window.start : window.stop]
        positions = np.arange(window.start, window.stop) + window.shift
        logits = logits[:, [0, *positions]]
        chances = softmax(logits)
        # Most windows lack the answer, so "no answer" is scored where it is least likely.
        if logits[:, 0].sum() < empty_total:
            empty, empty_total = Answer("", 0, 0, float(chances[:, 0].prod())), logits[:, 0].sum()
        if not len(spans):
            continue
        starts, ends = np.where(spans[:, 1] > spans[:, 0], logits[:, 1:], -np.inf)
        reach = min(longest, len(ends))
        later_ends = np.lib.stride_tricks.sliding_window_view(
            np.append(ends, [-np.inf] * (reach - 1)), reach
        )
        totals = starts[:, None] + later_ends
        first, extra = np.unravel_index(totals.argmax(), totals.shape)
        if totals[first, extra] > best_total:
            start, end = int(spans[first, 0]), int(spans[first + extra, 1])
            score = float(chances[0, first + 1] * chances[1, first + extra + 1])
            best = Answer(passage.context[start:end], start, end, score)
            best_total = totals[first, extra]
    return empty if allow_none and empty_total > best_total else best
