"""The task `token_classification`: named entities, or any tag for each word."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np

from keras_bert_blocks.data.token_rows import PositionRows, TokenRows
from keras_bert_blocks.layers.common import serializable
from keras_bert_blocks.models.dense_head import DenseHead, head_dropout
from keras_bert_blocks.models.labels import LabelIndex
from keras_bert_blocks.models.task import Task, owners_of, softmax
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.models.token_targets import rows_for_token_targets, token_weights
from keras_bert_blocks.text.encoding import Encoding
from keras_bert_blocks.text.inputs import as_list, as_texts, as_word_lists
from keras_bert_blocks.text.windows import Window, stitch
from keras_bert_blocks.text.words import Words, find_words, locate_words
from keras_bert_blocks.training import scores


@dataclasses.dataclass(frozen=True)
class Entity:
    """`text` is `your_string[start:end]`, and `score` the mean probability of its words' tags."""

    text: str
    label: str
    start: int
    end: int
    score: float


class _Document(NamedTuple):
    words: Words
    windows: list[Window]
    tokens: Encoding

    def word_logits(self, results: list[np.ndarray], outside: int | None) -> np.ndarray:
        """A word without tokens, such as a zero-width space or one cut off, is outside."""
        logits = np.zeros((len(self.words.spans), results[0].shape[-1]), "float32")
        logits[:, outside or 0] = 1e4
        logits[self.words.first_tokens >= 0] = np.concatenate(results)
        return logits


class Tagging(Task):
    """A word's tag is learnt and read at its first token, as in the BERT paper."""

    task = "token_classification"
    default_options: ClassVar[dict[str, Any]] = {"long_text": "windows", "window_overlap": None}
    labels: list[str]

    def tag(self, texts: Any, *, batch_size: int | None = None) -> Any:
        """Returns the `Entity`s of a text in order, or a list of such lists for a list."""
        strings: list[Any] = as_texts(texts)
        if strings and not isinstance(strings[0], str):
            raise ValueError("`tag` takes strings. For lists of words, use `tag_words`.")
        documents = self._read(strings)
        results = []
        for text, document, logits in zip(
            strings, documents, self._infer(self._word_rows(documents), batch_size), strict=True
        ):
            confidence = softmax(logits).max(axis=-1)
            entities = []
            for first, stop, label in scores.chunks(self._names(logits.argmax(axis=-1))):
                start, end = (
                    int(document.words.spans[first, 0]),
                    int(document.words.spans[stop - 1, 1]),
                )
                score = float(confidence[first:stop].mean())
                entities.append(Entity(text[start:end], label, start, end, score))
            results.append(entities)
        return results[0] if isinstance(texts, str) else results

    def tag_words(self, word_lists: Any, *, batch_size: int | None = None) -> Any:
        """Returns a tag for each word of a list, or a list of such lists for a list of lists."""
        rows = as_list(word_lists, "word_lists")
        single = bool(rows) and isinstance(rows[0], str)
        documents = self._read(as_word_lists([rows] if single else rows))
        results = self._infer(self._word_rows(documents), batch_size)
        tags = [self._names(logits.argmax(axis=-1)) for logits in results]
        return tags[0] if single else tags

    def _names(self, indices: Any) -> list[str]:
        return [self.labels[index] for index in indices]

    def _as_text_inputs(self, x: Any) -> list[Any]:
        rows = [x] if isinstance(x, str) else as_list(x, "x")
        is_words = bool(rows) and isinstance(rows[0], list | tuple | np.ndarray)
        return as_word_lists(rows) if is_words else as_texts(rows)

    def _read(self, inputs: list[Any]) -> list[_Document]:
        texts = [item if isinstance(item, str) else " ".join(item) for item in inputs]
        return [
            _Document(
                find_words(item, tokens) if isinstance(item, str) else locate_words(item, tokens),
                self._windows([tokens]),
                tokens,
            )
            for item, (tokens,) in zip(inputs, self._split(texts), strict=True)
        ]

    def _word_rows(
        self,
        documents: list[_Document],
        tags: list[np.ndarray] | None = None,
        weights: Any = None,
        class_weights: Any = None,
    ) -> PositionRows:
        """Rows that read each word once, in the window that owns its first token."""
        reads: list[np.ndarray] = []
        targets: list[np.ndarray] = []
        for number, document in enumerate(documents):
            seen = document.words.first_tokens >= 0
            first_tokens = document.words.first_tokens[seen]
            positions = [window.positions(first_tokens) for window in document.windows]
            reads += positions
            if tags is not None:
                targets += np.split(tags[number][seen], np.cumsum([len(p) for p in positions])[:-1])
        owners = owners_of([document.windows for document in documents])
        outside = self.labels.index("O") if "O" in self.labels else None
        return PositionRows(
            [window.encoding for document in documents for window in document.windows],
            reads,
            targets or None,
            token_weights(targets, owners, weights, class_weights) if targets else None,
            owners=owners,
            combine=lambda example, results: documents[example].word_logits(results, outside),
            truth=tags,
        )

    def _rows(
        self, inputs: list[Any], targets: Any, weights: Any, class_weight: Any, purpose: str
    ) -> TokenRows:
        self._need_targets(targets, purpose)
        index = LabelIndex(self.labels)
        class_weights = None if class_weight is None else index.weights(class_weight)
        if not inputs or isinstance(inputs[0], Encoding):
            if targets is None:
                return PositionRows(inputs, None)
            return rows_for_token_targets(inputs, targets, weights, len(self.labels), class_weights)
        documents = self._read(inputs)
        if targets is None:
            windows = [document.windows for document in documents]
            return PositionRows(
                [window.encoding for group in windows for window in group],
                None,
                owners=owners_of(windows),
                combine=lambda example, results: stitch(windows[example], results),
            )
        tags = [
            _tags_from_spans(item, document.words, target, index, f"`y[{number}]`")
            if isinstance(item, str)
            else _tags_from_words(item, target, index, f"`y[{number}]`")
            for number, (item, document, target) in enumerate(
                zip(inputs, documents, targets, strict=True)
            )
        ]
        for number, item in enumerate(inputs):
            if purpose == "fit" and not isinstance(item, str):
                documents[number], tags[number] = self._with_inner_words(
                    " ".join(item), documents[number], tags[number]
                )
        return self._word_rows(documents, tags, weights, class_weights)

    def _with_inner_words(
        self, text: str, document: _Document, tags: np.ndarray
    ) -> tuple[_Document, np.ndarray]:
        """Also teaches the later parts of words such as "Jean-Paul", which `tag` will read."""
        if any(name[:2] in ("E-", "S-", "L-", "U-") for name in self.labels):
            return document, tags  # The first part's own tag would have to change too.
        parts = find_words(text, document.tokens)
        owners = np.searchsorted(document.words.spans[:, 1], parts.spans[:, 0], "right")
        inner = tags[owners]
        for part in np.flatnonzero(np.diff(owners, prepend=-1) == 0):
            name = self.labels[inner[part]]
            if name.startswith("B-") and f"I-{name[2:]}" in self.labels:
                inner[part] = self.labels.index(f"I-{name[2:]}")
        return document._replace(words=parts), inner

    def _score(self, logits: list[np.ndarray], truth: list[np.ndarray]) -> dict[str, Any]:
        predicted = [row.argmax(axis=-1) for row in logits]
        right = np.concatenate(predicted) == np.concatenate(truth)
        entities = [
            [set(scores.chunks(self._names(row))) for row in rows] for rows in (truth, predicted)
        ]
        accuracy = float(right.sum() / max(len(right), 1))
        if all(name.isdigit() for name in self.labels):
            return {"accuracy": accuracy}  # Numbers do not say where an entity starts.
        return {"accuracy": accuracy, **scores.entity_scores(*entities)}


def _tags_from_words(words: list[str], tags: Any, index: LabelIndex, where: str) -> np.ndarray:
    tags = as_list(tags, where.strip("`"))
    if len(tags) != len(words):
        raise ValueError(f"{where} has {len(tags)} tags for {len(words)} words. Give one a word.")
    return np.array([index(tag, f"A tag in {where}") for tag in tags], "int32")


def _tags_from_spans(
    text: str, words: Words, spans: Any, index: LabelIndex, where: str
) -> np.ndarray:
    """Tags every word that a span touches."""
    tags = ["O"] * len(words.spans)
    previous_end = 0
    for start, end, label in sorted(_as_span(s, where) for s in as_list(spans, where.strip("`"))):
        if not previous_end <= start < end <= len(text):
            raise ValueError(
                f"The span ({start}, {end}) in {where} is empty, overlaps another, or lies outside "
                f"its text of {len(text)} characters."
            )
        previous_end = end
        first = np.searchsorted(words.spans[:, 1], start, "right")
        covered = range(first, np.searchsorted(words.spans[:, 0], end))
        for word in covered:
            prefixes = "BI" if word == first else "I"
            if word == covered[-1]:  # BIOES and BILOU mark the end too.
                prefixes = ("SU" if word == first else "EL") + prefixes
            options = [*(f"{prefix}-{label}" for prefix in prefixes), label]
            tags[word] = next((tag for tag in options if tag in index.names), f"B-{label}")
    return np.array([index(tag, f"A tag that {where} needs") for tag in tags], "int32")


def _as_span(span: Any, where: str) -> tuple[int, int, str]:
    try:
        if isinstance(span, Entity):
            span = dataclasses.asdict(span)
        is_named = isinstance(span, Mapping)
        start, end, label = (span["start"], span["end"], span["label"]) if is_named else span
        return int(start), int(end), label.decode() if isinstance(label, bytes) else str(label)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"With strings as inputs, {where} must list (start, end, label) spans. Received: "
            f"{span!r}. For a tag on each word, pass lists of words as the inputs."
        ) from error


@serializable
class TokenClassifier(Tagging, TaskModel):
    """Gives logits `[B, L, labels]`."""

    label_use = "required"

    def _make_head(self, **settings: Any) -> DenseHead:
        return DenseHead(len(self.labels), head_dropout(self.config), **settings)

    def _default_loss(self) -> Any:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def _default_metrics(self) -> list[Any]:
        return ["accuracy"]
