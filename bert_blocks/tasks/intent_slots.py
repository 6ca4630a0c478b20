"""The task `intent_slots`: what a request asks for, and the entities in it, from one pass."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self, overload

import numpy as np

from bert_blocks import display
from bert_blocks.batches.rows import Batch, GlobalBatch, Nest, checksum, fill
from bert_blocks.batches.token_rows import SequenceRows, TokenRows
from bert_blocks.files.columns import SLOT_COLUMNS, SPANS, TAGS, Columns, holds_words
from bert_blocks.files.label_cells import Targets
from bert_blocks.files.marked_texts import are_texts_with_names, marked_spans
from bert_blocks.files.records import Record, key
from bert_blocks.files.values import unpack
from bert_blocks.tasks.classification import Classification, ClassificationTask, ClassifiesTexts
from bert_blocks.tasks.shared.labels import LabelIndex
from bert_blocks.tasks.shared.rejection import Judged
from bert_blocks.tasks.shared.task import Model, Task
from bert_blocks.tasks.shared.types import Inputs, Synonyms, UserData, ValueLists
from bert_blocks.tasks.token_classification import TaggingTask, as_texts_or_words
from bert_blocks.text.documents import Document, Entity
from bert_blocks.text.spans import EntityRule
from bert_blocks.text.viterbi import FORBIDDEN

INTENTS, SLOTS = "intent_logits", "slot_logits"
_MARK_SLOTS = "the slots in the texts, like [New York](city)"
_NAME_BOTH = (
    f"Mark {_MARK_SLOTS}, or name the intent column and then the slot column with label= "
    "(--label, twice)"
)


@dataclasses.dataclass(frozen=True)
class Parse(Classification):
    """The intent, as a `Classification`, and the `Entity` in each slot."""

    entities: list[Entity] = dataclasses.field(kw_only=True)

    def as_row(self) -> display.Row:
        return {**super().as_row(), "entities": [f"{x.label}: {x.value}" for x in self.entities]}


class IntentSlotRows(SequenceRows):
    """Whole sequences with an intent each. `slots` is the tagger's rows for the same sequences.

    A batch's tags lie along one axis, row after row. Its targets, weights and masks are dicts by
    the name of the output. `restrict` takes a text's intent logits and its words' logits, and
    returns the latter without the slots that the intent cannot have.
    """

    def __init__(
        self,
        slots: Any,
        intents: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        restrict: Callable[[np.ndarray, Any], Any] = lambda intent, words: words,
    ) -> None:
        def combine(example: int, results: list[Any]) -> dict[str, Any]:
            intent = np.mean([result[INTENTS] for result in results], axis=0)
            words = slots.combine(example, [result[SLOTS] for result in results])
            return {INTENTS: intent, SLOTS: restrict(intent, words)}

        super().__init__(
            slots.encodings,
            None if intents is None else intents[slots.owners],
            None if weights is None else weights[slots.owners],
            owners=slots.owners,
            combine=combine,
            truth=None if intents is None else list(zip(intents, slots.truth, strict=True)),
        )
        self.slots = slots

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        x, intents, weights, real = super().collate(indices, global_batch)
        if intents is None:
            return Batch(x, None, weights, real)
        tags, tag_weights, tagged = (
            np.zeros(x["read_index"].shape, dtype) for dtype in ("int32", "float32", "bool")
        )
        for place, row in enumerate(fill(indices, global_batch)[0]):
            _, reads, targets, given = self.slots.example(row, global_batch)
            tags[place, reads], tagged[place, reads] = targets, real[place]
            tag_weights[place, reads] = 1 if given is None else given
        weights = np.ones(len(real), "float32") if weights is None else weights
        pairs = (intents, tags), (weights, tag_weights), (real, tagged)
        return Batch(x, *({INTENTS: first, SLOTS: second.ravel()} for first, second in pairs))

    def unbatch(self, outputs: Any, indices: np.ndarray) -> list[Any]:
        by_row = outputs[SLOTS].reshape(len(outputs[INTENTS]), -1, outputs[SLOTS].shape[-1])
        results = super().unbatch({**outputs, SLOTS: by_row}, indices)
        return list(map(self.from_full_output, indices, results))

    def from_full_output(self, row: int, output: Any) -> Any:
        return {**output, SLOTS: self.slots.from_full_output(row, output[SLOTS])}

    def fingerprint(self) -> int:
        return checksum([np.array([super().fingerprint(), self.slots.fingerprint()])])


class IntentClassification(ClassificationTask):
    """The task of the intent head."""

    @property
    def head_labels(self) -> list[str]:
        return self.model.labels["intents"]


class SlotTagging(TaggingTask):
    """The task of the slot head."""

    @property
    def labels(self) -> list[str]:
        return self.model.labels["slots"]

    def word_logits(self, documents: list[Document], batch_size: int | None) -> list[np.ndarray]:
        rows = self.joint_rows(self.word_rows(documents))
        return [result[SLOTS] for result in self.model.infer(rows, batch_size)]

    def tags_of_intents(self) -> np.ndarray | None:
        """`[intents, tags]`: which tags each intent can have, or `None` if all can have any."""
        known = self.model.fit_record.intent_slots
        if not (known and self.decodes_sequences):
            return None
        intents, every = IntentClassification(self.model).answer_labels, self._scheme().types
        return np.array([self.tags_of_types(known.get(intent, every)) for intent in intents])

    def joint_rows(
        self, words: TokenRows, intents: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> IntentSlotRows:
        """Rows whose results are ready to decode, given the tagger's rows for the words."""
        known, classifier = self.model.fit_record.intent_slots, IntentClassification(self.model)

        def restrict(intent_logits: np.ndarray, logits: np.ndarray) -> np.ndarray:
            intent = classifier.labels[classifier.likeliest(intent_logits)]
            if intent not in known or not self.decodes_sequences:
                return logits
            return np.where(self.tags_of_types(known[intent]), logits, np.float32(FORBIDDEN))

        return IntentSlotRows(words, intents, weights, restrict)


class IntentSlotsTask(ClassifiesTexts):
    """Classification and tagging on one encoder. A target is `(intent, tags or spans)`."""

    name = "intent_slots"
    default_options: ClassVar[dict[str, Any]] = (
        ClassificationTask.default_options | TaggingTask.default_options
    )
    new_head_options = TaggingTask.new_head_options
    shapes = TaggingTask.shapes
    has_classes = has_tags = True
    variation = TaggingTask.variation
    is_labelled = takes_label_columns = has_offsets = takes_words = True
    slots_class: ClassVar[type[SlotTagging]] = SlotTagging

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.intents = IntentClassification(model)
        self.slots = self.slots_class(model)
        self.tag, self.tag_words = self.slots.tag, self.slots.tag_words

    @property
    def labels(self) -> list[str]:
        return self.intents.labels

    @property
    def parts(self) -> list[Task]:
        return [self.intents, self.slots]

    @property
    def none_label(self) -> str | None:
        return self.intents.none_label

    def with_none_label(self, none_label: str) -> Self:
        task = copy.copy(self)
        task.intents = self.intents.with_none_label(none_label)
        return task

    def _are_none(self, classes: Iterable[int]) -> np.ndarray:
        names = self.labels
        return np.array([names[number] == self.none_label for number in classes], bool)

    def note_targets(self, truth: Sequence[Any]) -> None:
        self.slots.note_targets([tags for _, tags in truth])
        if not self.slots.decodes_sequences:
            return
        known = self.model.fit_record.intent_slots
        for number, tags in truth:
            if (intent := self.labels[number]) != self.none_label:
                known[intent] = sorted(self.slots.types_in(tags).union(known.get(intent, ())))

    def varies(self, examples: int) -> bool:
        return self.slots.varies(examples)

    def varied(self, x: Inputs, y: Inputs, rng: np.random.Generator) -> tuple[Inputs, Inputs]:
        intents, slots = map(list, zip(*y, strict=True))
        x, slots = self.slots.varied(x, slots, rng, self.intents.target_array(intents).tolist())
        return x, list(zip(intents, slots, strict=True))

    def span_f1(self, truth: Sequence[Any]) -> float | None:
        in_scope = ~self._are_none(intent for intent, _ in truth)
        return self.slots.span_f1([tags for _, tags in itertools.compress(truth, in_scope)])

    def note_lists(self, values: ValueLists, synonyms: Synonyms) -> None:
        self.slots.note_lists(values, synonyms)

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = super().check_options(options)
        for part in (ClassificationTask, TaggingTask):
            options |= part.check_options({name: options[name] for name in part.default_options})
        return options

    @overload
    def parse(self: Any, texts: str, *, batch_size: int | None = None) -> Parse: ...
    @overload
    def parse(self: Any, texts: Iterable[Any], *, batch_size: int | None = None) -> list[Parse]: ...
    def parse(self, texts: Any, *, batch_size: int | None = None) -> Any:
        """Returns a `Parse` for a text, or a list of them for a list.

        An item of a list may be a list of words. Offsets then count one space between words.
        """
        parses = [
            Parse(**vars(intent), entities=self.slots.entities(document, logits))
            for intent, document, logits in self._run(texts, batch_size)
        ]
        return parses[0] if isinstance(texts, str) else display.Results(parses)

    @overload
    def classify(self: Any, texts: str, *, batch_size: int | None = None) -> Classification: ...
    @overload
    def classify(
        self: Any, texts: Iterable[Any], *, batch_size: int | None = None
    ) -> list[Classification]: ...
    def classify(self, texts: Any, *, batch_size: int | None = None) -> Any:
        """As `parse`, without the entities."""
        intents = [intent for intent, _, _ in self._run(texts, batch_size)]
        return intents[0] if isinstance(texts, str) else display.Results(intents)

    def _run(self, texts: Any, batch_size: int | None) -> list[tuple[Classification, Any, Any]]:
        """Each text's intent, its document, and the logits of its words."""
        documents = self.slots.read(self._as_text_inputs(self.inputs_only(texts)))
        rows = self.slots.joint_rows(self.slots.word_rows(documents))
        results = self.model.infer_familiar(rows, batch_size)
        return [
            (self.intents.decode(result[INTENTS], familiarity), document, result[SLOTS])
            for document, (result, familiarity) in zip(documents, results, strict=True)
        ]

    def _as_text_inputs(self, x: Any) -> list[Any]:
        return as_texts_or_words(x)

    def guessed_targets(self, inputs: Inputs, classes: np.ndarray, like: Nest) -> list[Nest]:
        """The slots are those that the model finds now, so it goes on finding them."""
        if isinstance(inputs[0], list):
            slots: list[Nest] = self.tag_words(inputs)
        else:
            slots = [[(x.start, x.end, x.label) for x in found] for found in self.tag(inputs)]
        return list(zip(super().guessed_targets(inputs, classes, like[0]), slots, strict=True))

    def name_example(self, label: str, words: str, like: tuple[Any, Any]) -> Any:
        if isinstance(like[0], list):
            tags = [self.slots.labels[self.slots.outside]] * len(words.split())
            return words.split(), (label, tags)
        return (words, (label, [])) if isinstance(like[0], str) else None

    def inputs_and_targets(self, x: UserData, y: UserData) -> tuple[UserData, UserData]:
        """If the targets are intents alone, the texts mark their slots, as in [Rome](city)."""
        x, y = super().inputs_and_targets(x, y)
        if marked := marked_spans(x, y):
            texts, spans = marked
            return texts, list(zip(y, spans, strict=True))
        return x, [(intent, []) for intent in y] if are_texts_with_names(x, y) else y

    def examples_to_learn(self, x: UserData, y: UserData) -> tuple[UserData, UserData]:
        """If a new head's first examples have no marks, they were probably forgotten."""
        is_new = self.slots.decodes_sequences and not self.model.fit_record.intent_slots
        x, y = super().inputs_and_targets(x, y)
        if is_new and are_texts_with_names(x, y) and len(x) and not marked_spans(x, y):
            raise ValueError(
                "`y[0]` must be (intent, tags) for a list of words, or (intent, spans) for a "
                f"string, since no text has a slot to learn. Or mark {_MARK_SLOTS}."
            )
        return self.inputs_and_targets(x, y)

    def as_targets(self, y: Any) -> list[Any]:
        if isinstance(y, tuple) and len(y) == 2 and isinstance(y[0], np.ndarray):
            y = zip(*y, strict=True)  # A batch of a dataset has a column of each.
        return super().as_targets(y)

    def rows(
        self, inputs: list[Any], targets: Any, weights: Any, class_weight: Any, purpose: str
    ) -> TokenRows:
        self._need_targets(targets, purpose)
        if not targets:
            return IntentSlotRows(self.slots.rows(inputs, None, None, None, "predict"))
        for number, target in enumerate(targets):
            if not isinstance(target, list | tuple) or len(target) != 2 or np.isscalar(target[1]):
                raise ValueError(
                    f"`y[{number}]` must be (intent, tags) for a list of words, or (intent, spans) "
                    f"for a string. Or mark {_MARK_SLOTS}. Received: {target!r:.80}"
                )
        intents, slots = map(list, zip(*targets, strict=True))
        y = self.intents.target_array(intents)
        tag_weights = weights
        # Nobody marks the slots of a text to turn away, so its cities must not be learnt as O.
        if (is_none := self._are_none(y)).any():
            tag_weights = (~is_none * (1 if weights is None else weights)).astype("float32")
        rows = self.slots.rows(inputs, slots, tag_weights, None, purpose)
        if class_weight is not None:
            by_class = LabelIndex(self.labels).weights(class_weight)[y]
            weights = by_class * (1 if weights is None else weights)
        return self.slots.joint_rows(rows, y, weights)

    def judge(self, results: list[Any], shares: list[float | None], truth: list[Any]) -> Judged:
        logits, classes = _by_head(results, truth)[0]
        decided, figures, tables = self.intents.judge(logits, shares, classes)
        results = [{**result, INTENTS: row} for result, row in zip(results, decided, strict=True)]
        unmistakable = {name: value for name, value in figures.items() if name != "accuracy"}
        figures = _prefixed("intent", figures) | unmistakable
        return Judged(results, figures, _prefixed("intent", tables))

    def _in_scope(
        self, results: list[Nest], truth: list[Nest]
    ) -> tuple[list[int], tuple[list[np.ndarray], list[Nest]]]:
        """The numbers of the examples whose slots are scored, and their slots' logits and truth."""
        numbers = np.flatnonzero(~self._are_none(target[0] for target in truth)).tolist()
        return numbers, _by_head([results[n] for n in numbers], [truth[n] for n in numbers])[1]

    def score(self, results: list[Any], truth: list[Any]) -> dict[str, Any]:
        intents, (numbers, slots) = _by_head(results, truth)[0], self._in_scope(results, truth)
        is_exact = np.argmax(intents[0], axis=1) == intents[1]
        given, found = self.slots.compare(*slots)[1:]
        is_exact[numbers] &= np.array(list(map(set.__eq__, given, found)), bool)
        return {
            **_prefixed("intent", self.intents.score(*intents)),
            **_prefixed("slot", self.slots.score(*slots) if numbers else {}),
            "exact_match": float(np.mean(is_exact)),
        }

    def details(self, results: list[Any], truth: list[Any], inputs: list[Any]) -> dict[str, Any]:
        intents, (numbers, slots) = _by_head(results, truth)[0], self._in_scope(results, truth)
        tables = self.slots.details(slots[0], slots[1], [inputs[number] for number in numbers])
        for row in tables.get("likely_mislabelled", ()):
            row["index"] = numbers[row["index"]]
        return {
            **_prefixed("intent", self.intents.details(*intents, inputs)),
            **_prefixed("slot", tables),
        }

    def records(self, inputs: list[Any], batch_size: int | None, **flags: Any) -> Sequence[Any]:
        return self.parse(inputs, batch_size=batch_size)

    @property
    def span_rule(self) -> EntityRule:
        return self.slots.span_rule._replace(tags_of_intents=self.slots.tags_of_intents())

    def from_served(self, outputs: dict[str, np.ndarray]) -> Any:
        return {INTENTS: self.intents.from_served(outputs), SLOTS: self.slots.from_served(outputs)}

    def as_samples(self, texts: Any) -> list[Any]:
        return self.slots.as_samples(texts)

    @classmethod
    def text_columns(
        cls, columns: Columns, text: Sequence[str], label: Sequence[str], to_learn: bool
    ) -> list[str]:
        slots = [name for k, name in columns.names.items() if k in SLOT_COLUMNS - TAGS]
        return columns.one_text(text, [*label, *slots], cls.name)

    @classmethod
    def label_columns(cls, columns: Columns, text: list[str], named: list[str]) -> list[str]:
        if not named:
            slots = [name for k, name in columns.names.items() if k in SLOT_COLUMNS]
            named = [*columns.label([*text, *slots], [], guess=False), *slots]
            named = named if len(slots) == 1 else named[:1]
        if len(named) not in (0, 2):
            raise columns.error(f"task {cls.name!r} needs intents and slots", _NAME_BOTH)
        return named and columns.label(text, named, guess=False)

    @classmethod
    def suits_inputs(
        cls, first: Record, columns: Columns, text: Sequence[str], label: Sequence[str]
    ) -> bool:
        if label:
            return len(label) == 2 and isinstance(unpack(first.get(label[1])), list)
        # Beside an unsplit text, a column named "slots" may hold anything, so it decides nothing.
        slots = SLOT_COLUMNS if holds_words(first, text) else TAGS | SPANS
        free = columns.names.keys() - set(map(key, text))
        return "intent" in free and bool(free & slots) and not free & {"label", "labels"}

    @classmethod
    def read_columns(
        cls, records: Sequence[Record], columns: list[str], inputs: list[Any]
    ) -> Targets:
        if len(columns) != 2:
            raise records[0].error(columns[0], "is filled in, but the other label column is empty")
        intents, intent_names = ClassificationTask.read_targets(records, columns[0], inputs)
        slots, slot_names = TaggingTask.read_targets(records, columns[1], inputs)
        labels = {"intents": intent_names, "slots": slot_names}
        return list(zip(intents, slots, strict=True)), labels


def _by_head(results: list[Any], truth: list[Any]) -> list[tuple[list[Any], list[Any]]]:
    """The outputs and the targets of the intents, and then those of the slots."""
    return [
        ([result[name] for result in results], [target[head] for target in truth])
        for head, name in enumerate((INTENTS, SLOTS))
    ]


def _prefixed(prefix: str, figures: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}_{name}": value for name, value in figures.items()}
