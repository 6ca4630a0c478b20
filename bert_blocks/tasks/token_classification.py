"""The task `token_classification`: named entities, or any tag for each word."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, overload

import numpy as np

from bert_blocks import checks, display
from bert_blocks.batches.token_rows import PositionRows, TokenRows
from bert_blocks.files import label_cells
from bert_blocks.files.columns import SPANS, Columns, holds_words
from bert_blocks.files.examples import sort_tags
from bert_blocks.files.label_cells import Targets
from bert_blocks.files.offsets import read_spans
from bert_blocks.files.records import Record, key
from bert_blocks.files.values import unpack
from bert_blocks.tasks.shared import reports, scores
from bert_blocks.tasks.shared.file_rules import FileRules
from bert_blocks.tasks.shared.labels import LabelIndex
from bert_blocks.tasks.shared.tagged_variants import vary_tagged
from bert_blocks.tasks.shared.task import ENCODER, XLNET, Task, owners_of, softmax
from bert_blocks.tasks.shared.token_targets import rows_for_token_targets, token_weights
from bert_blocks.tasks.shared.types import Inputs, Synonyms, ValueLists
from bert_blocks.text.documents import Document, Entity, as_spans
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.inputs import as_list, as_texts, as_word_lists
from bert_blocks.text.spans import EntityRule, Span
from bert_blocks.text.synonyms import synonym_key, synonym_table, value_lists
from bert_blocks.text.tag_grammar import TagGrammar
from bert_blocks.text.tags import Chunk, TagScheme
from bert_blocks.text.windows import stitch
from bert_blocks.text.words import find_words, locate_words

_scheme_of = functools.lru_cache(16)(TagScheme)
_grammar_of = functools.lru_cache(16)(TagGrammar)
# Data with more invalid steps than this for each entity follows another scheme, such as IOB1.
_MOST_FAULTS = 0.2
# From this many examples, their own variety is enough, unless there are lists of other values.
_ENOUGH_VARIETY = 4000


class _Truth(NamedTuple):
    """An example's targets: a tag for each word, and its character spans if it was given those."""

    tags: np.ndarray
    document: Document | None = None
    spans: list[Chunk] | None = None


class TagFileRules(FileRules):
    """Lists of words with a tag for each, or texts with spans."""

    name: ClassVar[str]
    is_labelled = has_list_targets = has_offsets = takes_words = True

    @classmethod
    def text_columns(
        cls, columns: Columns, text: Sequence[str], label: Sequence[str], to_learn: bool
    ) -> list[str]:
        return columns.one_text(text, label, cls.name)

    @classmethod
    def suits_inputs(
        cls, first: Record, columns: Columns, text: Sequence[str], label: Sequence[str]
    ) -> bool:
        return holds_words(first, text)

    @classmethod
    def suits_labels(cls, records: Sequence[Record], column: str) -> bool:
        values = (unpack(record[column]) for record in records)
        items = (item for value in values if isinstance(value, list) for item in value)
        return key(column) in SPANS or any(isinstance(x, list | tuple | dict) for x in items)

    @classmethod
    def read_targets(cls, records: Sequence[Record], column: str, inputs: list[Any]) -> Targets:
        rows = zip(records, inputs, strict=True)
        if isinstance(inputs[0], list):
            tags = [label_cells.read_tags(record, column, words) for record, words in rows]
            return tags, sort_tags(tag for row in tags for tag in row)
        spans = [read_spans(record, column, text) for record, text in rows]
        types = {label for row in spans for _, _, label in row}
        return spans, sort_tags(["O", *(f"{edge}-{name}" for name in types for edge in "BI")])


class TaggingTask(TagFileRules, Task):
    """A word's tag is learnt and read at its first token, as in the BERT paper.

    With the option `tag_unit="token"`, each token has a tag of its own instead. `fit` chooses
    that if the user has not chosen, and some spans begin or end inside words.

    With `decoding="sequence"`, which a new head has, the tags are the best valid sequence. With
    `"independent"`, which published and earlier models have, each is its word's likeliest.
    """

    name = "token_classification"
    default_options: ClassVar[dict[str, Any]] = {
        "long_text": "windows",
        "window_overlap": None,
        "tag_unit": None,
        "decoding": "independent",
    }
    new_head_options: ClassVar[dict[str, Any]] = {"decoding": "sequence"}
    shapes = (ENCODER, XLNET)
    transformers_head = "ForTokenClassification"
    label_output = "labels"
    has_tags = True
    variation = "Each pass swaps the values of entities, and mistypes some words."
    _lost_span_warnings = 0

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = super().check_options(options)
        checks.check_choice("tag_unit", options["tag_unit"], ["word", "token", None])
        checks.check_choice("decoding", options["decoding"], ["sequence", "independent"])
        return options

    def _scheme(self) -> TagScheme:
        """What the labels mean. Found late, so that a model with unclear labels still opens."""
        return _scheme_of(tuple(self.labels))

    @property
    def grammar(self) -> TagGrammar:
        return _grammar_of(tuple(self.labels))

    @property
    def decodes_sequences(self) -> bool:
        return self.options["decoding"] == "sequence"

    def note_targets(self, truth: Sequence[Any]) -> None:
        """If the data's own tags are not valid sequences, the model's must not be held to that."""
        if not self.decodes_sequences:
            return
        rows = [_tags_of(target) for target in truth]
        if faults := sum(map(self.grammar.faults, rows)):
            entities = sum(len(self._scheme().read(self._names(tags))) for tags in rows)
            if faults > _MOST_FAULTS * max(entities, 10):
                self.options["decoding"] = "independent"

    def varies(self, examples: int) -> bool:
        has_entities = not self._scheme().is_plain or "O" in self.labels
        return has_entities and (examples < _ENOUGH_VARIETY or bool(self.model.fit_record.values))

    def varied(
        self, x: Inputs, y: Inputs, rng: np.random.Generator, intents: Inputs | None = None
    ) -> tuple[Inputs, Inputs]:
        groups = intents or [None] * len(x)
        return vary_tagged((x, y), groups, list(self.labels), self.model.fit_record, rng)

    def span_f1(self, truth: Sequence[Any]) -> float | None:
        truth = [target for target in truth if isinstance(target, _Truth)]
        if all(name.isdigit() for name in self.labels) or not any(map(self.types_in, truth)):
            return None
        logits = self.word_logits([target.document for target in truth], None)
        return self.score(logits, truth)["f1"]

    def types_in(self, target: Any) -> set[str]:
        """The types of entity in one example's `truth`."""
        tags = (self._scheme().tags[name] for name in self._names(_tags_of(target)))
        return {tag.type for tag in tags if tag.role != "O"}

    def tags_of_types(self, types: Iterable[str]) -> np.ndarray:
        """Marks the tags that a text can have if its entities are of these types."""
        wanted = set(types)
        numbers = [n for n, name in enumerate(self._scheme().types) if name in wanted]
        return np.isin(self.grammar.types, [-1, *numbers])

    def note_lists(self, values: ValueLists, synonyms: Synonyms) -> None:
        record, lists = self.model.fit_record, value_lists(values or {})
        record.synonyms |= synonym_table(synonyms or {})
        for kind, listed in lists.items():
            if kind in (types := self._scheme().types):
                record.values[kind] = list(dict.fromkeys([*record.values.get(kind, ()), *listed]))
            else:
                checks.announce(
                    f"The values listed for {kind!r} are not used, since no example has such a "
                    f"slot. {checks.suggest(kind, types)}"
                )

    def _by_token(self) -> bool:
        return self.options["tag_unit"] == "token"

    @overload
    def tag(self: Any, texts: str, *, batch_size: int | None = None) -> list[Entity]: ...
    @overload
    def tag(
        self: Any, texts: Iterable[str], *, batch_size: int | None = None
    ) -> list[list[Entity]]: ...
    def tag(self, texts: Any, *, batch_size: int | None = None) -> Any:
        """Returns the `Entity`s of a text in order, or a list of such lists for a list."""
        strings: list[Any] = as_texts(texts)
        if strings and not isinstance(strings[0], str):
            raise ValueError("`tag` takes strings. For lists of words, use `tag_words`.")
        documents = self.read(strings)
        found = map(self.entities, documents, self.word_logits(documents, batch_size))
        results = list(map(display.Results, found))
        return results[0] if isinstance(texts, str) else results

    def word_logits(self, documents: list[Document], batch_size: int | None) -> list[np.ndarray]:
        """Runs the model, and returns `[words, tags]` for each document."""
        return self.model.infer(self.word_rows(documents), batch_size)

    def find_spans(self, texts: list[Any]) -> list[list[Span]]:
        """The entities of each text, in the form that an export's spans are checked against."""
        types = self._scheme().types
        return [
            [(x.start, x.end, types.index(x.label), x.score) for x in entities]
            for entities in self.tag(texts)
        ]

    @property
    def span_rule(self) -> EntityRule:
        outputs = (self.export_output,)
        return EntityRule(outputs, list(self.labels), self._by_token(), self.decodes_sequences)

    def entities(self, document: Document, logits: np.ndarray) -> list[Entity]:
        tags, synonyms = self._choose(logits), self.model.fit_record.synonyms
        confidence = softmax(logits)[np.arange(len(tags)), tags]
        chunks, entities = self._scheme().read(self._names(tags)), []
        places = zip(chunks, document.words.characters(chunks), strict=True)
        for (first, stop, _), (start, end, label) in places:
            text, score = document.text[start:end], float(confidence[first:stop].mean())
            value = synonyms.get(synonym_key(text), text)
            entities.append(Entity(text, label, start, end, score, value))
        return entities

    def _choose(self, logits: np.ndarray) -> np.ndarray:
        """The tag of each unit that has logits."""
        return self.grammar.best_tags(logits) if self.decodes_sequences else logits.argmax(axis=-1)

    @overload
    def tag_words(
        self: Any, word_lists: Iterable[str], *, batch_size: int | None = None
    ) -> list[str]: ...
    @overload
    def tag_words(
        self: Any, word_lists: Iterable[Iterable[str]], *, batch_size: int | None = None
    ) -> list[list[str]]: ...
    def tag_words(self, word_lists: Any, *, batch_size: int | None = None) -> Any:
        """Returns a tag for each word of a list, or a list of such lists for a list of lists."""
        rows = as_list(word_lists, "word_lists")
        single = bool(rows) and isinstance(rows[0], str)
        documents = self.read(as_word_lists([rows] if single else rows))
        tags = list(map(self._tags, documents, self.word_logits(documents, batch_size)))
        return tags[0] if single else tags

    def _tags(self, document: Document | None, logits: np.ndarray) -> list[str]:
        """The tag for each word that was listed or found."""
        names = self._names(self._choose(logits))
        if document is None or document.parts is None:
            return names
        scheme, nothing = self._scheme(), self.labels[self.outside]
        return [scheme.join(names[parts] or [nothing]) for parts in document.parts]

    @property
    def outside(self) -> int:
        """The index of the tag for words that are in no entity."""
        return next((self.labels.index(name) for name in "Oo" if name in self.labels), 0)

    def _names(self, indices: Iterable[int]) -> list[str]:
        return [self.labels[index] for index in indices]

    def _as_text_inputs(self, x: Any) -> list[Any]:
        return as_texts_or_words(x)

    def read(self, inputs: list[Any]) -> list[Document]:
        texts = [item if isinstance(item, str) else " ".join(item) for item in inputs]
        documents = []
        for item, text, (tokens,) in zip(inputs, texts, self._split(texts), strict=True):
            windows = self._windows([tokens])
            if isinstance(item, str):
                words = find_words(text, tokens, self._by_token())
                documents.append(Document(text, words, windows, tokens))
            else:
                listed = Document(text, locate_words(item, tokens), windows, tokens)
                documents.append(listed.divided(by_token=True) if self._by_token() else listed)
        return documents

    def word_rows(
        self,
        documents: list[Document],
        tags: list[np.ndarray] | None = None,
        weights: Any = None,
        class_weights: Any = None,
        truth: list[_Truth] | None = None,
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
        outside = self.outside
        return PositionRows(
            [window.encoding for document in documents for window in document.windows],
            reads,
            targets or None,
            token_weights(targets, owners, weights, class_weights) if targets else None,
            owners=owners,
            combine=lambda example, results: documents[example].word_logits(results, outside),
            truth=truth,
        )

    def rows(
        self, inputs: list[Any], targets: Any, weights: Any, class_weight: Any, purpose: str
    ) -> TokenRows:
        self._need_targets(targets, purpose)
        index = LabelIndex(self.labels)
        class_weights = None if class_weight is None else index.weights(class_weight)
        if not inputs or isinstance(inputs[0], Encoding):
            if targets is None:
                return PositionRows(inputs, None)
            return rows_for_token_targets(inputs, targets, weights, len(self.labels), class_weights)
        documents = self.read(inputs)
        if targets is None:
            windows = [document.windows for document in documents]
            return PositionRows(
                [window.encoding for group in windows for window in group],
                None,
                owners=owners_of(windows),
                combine=lambda example, results: stitch(windows[example], results),
            )
        scheme = self._scheme()
        if isinstance(inputs[0], str):
            truth = self._truth_from_spans(documents, targets, index, purpose)
            documents = [each.document for each in truth if each.document]
            tags = [each.tags for each in truth]
            return self.word_rows(documents, tags, weights, class_weights, truth)

        # `tag` reads "Jean-Paul" as three words, so each part of a listed word is given a tag. That
        # is left out for schemes such as BIOES, where it would turn the first part's S into a B,
        # and `tag_words` reads the whole word's tag from that part.
        if purpose in ("fit", "vary") and not self._by_token() and not scheme.marks_ends:
            documents = [document.divided(by_token=False) for document in documents]
        truth = [
            _Truth(tags_from_words(words, target, index, f"`y[{number}]`"), document)
            for number, (words, document, target) in enumerate(
                zip(inputs, documents, targets, strict=True)
            )
        ]
        tags = [self._part_tags(d, t.tags, index) for d, t in zip(documents, truth, strict=True)]
        return self.word_rows(documents, tags, weights, class_weights, truth)

    def unlabelled_rows(self, inputs: list[Any]) -> TokenRows:
        """Reads only each word's first token, since a teacher's other logits were never trained."""
        if not inputs or isinstance(inputs[0], Encoding):
            return super().unlabelled_rows(inputs)
        return self.word_rows(self.read(inputs))

    def _part_tags(self, document: Document, tags: np.ndarray, index: LabelIndex) -> np.ndarray:
        """Turns a tag for each listed word into a tag for each of the words' parts."""
        if document.parts is None:
            return tags
        divide = self._scheme().divide
        names = [
            divide(name, parts.stop - parts.start)
            for name, parts in zip(self._names(tags), document.parts, strict=True)
            if parts.stop > parts.start
        ]
        return np.array([index(name, "A tag") for name in itertools.chain(*names)], "int32")

    def _truth_from_spans(
        self, documents: list[Document], targets: list[Any], index: LabelIndex, purpose: str
    ) -> list[_Truth]:
        """Tags every word that a span touches, and announces the spans that this changes."""
        scheme = self._scheme()
        given = [
            as_spans(target, len(document.text), f"`y[{number}]`")
            for number, (document, target) in enumerate(zip(documents, targets, strict=True))
        ]

        def tagged(documents: list[Document]) -> tuple[list[_Truth], list[tuple[int, Chunk]]]:
            truth, lost = [], []
            for number, (document, spans) in enumerate(zip(documents, given, strict=True)):
                names = scheme.write(document.words.covering(spans), len(document.words.spans))
                where = f"A tag that `y[{number}]` needs"
                tags = np.array([index(name, where) for name in names], "int32")
                kept = set(document.words.characters(scheme.read(self._names(tags))))
                lost += [(number, span) for span in spans if span not in kept]
                truth.append(_Truth(tags, document, spans))
            return truth, lost

        truth, lost = tagged(documents)
        if lost and purpose == "fit" and self.options["tag_unit"] is None:
            finer, still_lost = tagged([document.found(by_token=True) for document in documents])
            if len(still_lost) < len(lost):
                self.options["tag_unit"] = "token"
                truth, lost = finer, still_lost
        if lost and purpose != "vary":
            self._announce_lost(len(lost), documents[lost[0][0]].text, *lost[0])
        return truth

    def _announce_lost(self, count: int, text: str, number: int, span: Chunk) -> None:
        # A stream warns for every batch. Without an example the warnings are often equal, and
        # Python shows equal warnings only once, so only the first few have an example.
        self._lost_span_warnings += 1
        example = f" The first is {span} in `y[{number}]`: {text[span[0] : span[1]][:40]!r}."
        checks.announce(
            f"{count} of the spans cannot be learnt or found exactly, and count as missed."
            f"{example if self._lost_span_warnings <= 5 else ''} A span must start and end where a "
            f"{self.options['tag_unit'] or 'word'} does (see `tag_unit`), in text that is not "
            "truncated, and `labels` must have tags to begin and continue its type."
        )

    def compare(
        self, logits: list[np.ndarray], truth: list[Any]
    ) -> tuple[list[bool], list[set[Chunk]], list[set[Chunk]]]:
        """Whether each tag is right, and each example's sets of given and of found entities."""
        scheme = self._scheme()
        right: list[bool] = []
        given, found = [], []
        for row, target in zip(logits, truth, strict=True):
            tags, document, spans = target if isinstance(target, _Truth) else _Truth(target)
            wanted, predicted = self._names(tags), self._tags(document, row)
            right += map(str.__eq__, wanted, predicted)
            chunks = scheme.read(predicted)
            if document is None or spans is None:
                spans = scheme.read(wanted)
            else:
                chunks = document.words.characters(chunks)
            given.append(set(spans))
            found.append(set(chunks))
        return right, given, found

    def score(self, logits: list[np.ndarray], truth: list[Any]) -> dict[str, Any]:
        right, given, found = self.compare(logits, truth)
        accuracy = sum(right) / max(len(right), 1)
        if all(name.isdigit() for name in self.labels):
            return {"accuracy": accuracy}  # Numbers do not say where an entity starts.
        return {"accuracy": accuracy, **scores.entity_scores(given, found)}

    def details(self, logits: list[Any], truth: list[Any], inputs: list[Any]) -> dict[str, Any]:
        if all(name.isdigit() for name in self.labels):
            return {}
        _, given, found = self.compare(logits, truth)
        mistakes = (
            (n, self._certainty(row), reports.quoted(a - b, x), reports.quoted(b - a, x))
            for n, (row, a, b, x) in enumerate(zip(logits, given, found, inputs, strict=True))
            if a != b
        )
        suspects = reports.likely_mislabelled(mistakes, inputs)
        return {**reports.entity_tables(given, found), "likely_mislabelled": suspects}

    def _certainty(self, logits: np.ndarray) -> float:
        """The model is as sure of a whole text as it is of its least likely tag."""
        return softmax(logits).max(axis=-1).min(initial=1)

    def records(self, inputs: list[Any], batch_size: int | None, **flags: Any) -> Sequence[Any]:
        if isinstance(inputs[0], list):
            return [{"tags": tags} for tags in self.tag_words(inputs, batch_size=batch_size)]
        return [{"entities": found} for found in self.tag(inputs, batch_size=batch_size)]

    def as_samples(self, texts: Any) -> list[Any]:
        return [x if isinstance(x, str) else " ".join(x) for x in self._as_text_inputs(texts)]


def _tags_of(target: _Truth | np.ndarray) -> np.ndarray:
    """Inputs that the user has tokenized have only the tags as their truth."""
    return target.tags if isinstance(target, _Truth) else target


def as_texts_or_words(x: Any) -> list[Any]:
    """Checks a tagger's inputs, which are all strings or all lists of words."""
    rows = [x] if isinstance(x, str) else as_list(x, "x")
    is_words = bool(rows) and isinstance(rows[0], list | tuple | np.ndarray)
    return as_word_lists(rows) if is_words else as_texts(rows)


def tags_from_words(words: list[str], tags: Any, index: LabelIndex, where: str) -> np.ndarray:
    tags = as_list(tags, where.strip("`"))
    if len(tags) != len(words):
        raise ValueError(f"{where} has {len(tags)} tags for {len(words)} words. Give one a word.")
    return np.array([index(tag, f"A tag in {where}") for tag in tags], "int32")
