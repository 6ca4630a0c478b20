"""What an assistant's project holds: examples, lists of values, synonyms and parts left unused."""

from collections.abc import Collection, Iterable, Iterator

from bert_blocks.checks import announce
from bert_blocks.files.markup import Slot
from bert_blocks.files.records import Record, show
from bert_blocks.files.values import as_label, as_text
from bert_blocks.text.synonyms import synonym_key

Span = tuple[int, int, str]
#: A piece of an example's text, and if it is a slot, the slot's name and its entity.
Chunk = tuple[str, str | None, str | None]

_MOST_NAMED = 5


class Project:
    """Collects what a reader finds. Iterating gives a record for each example."""

    def __init__(self, path: str, may_have_markup: bool = False) -> None:
        self.path = path
        #: Whether the format has no slots of its own, so that its texts may mark some.
        self.may_have_markup = may_have_markup
        #: The intent whose examples show what to turn away, if the format has one.
        self.none_label: str | None = None
        self._records: list[Record] = []
        # Dicts whose values are `None` serve as sets that keep their order.
        self._lists: dict[str, dict[str, None]] = {}
        self._meanings: dict[str, dict[str, None]] = {}
        self._slots_of: dict[str, dict[str, None]] = {}
        self._examples_of: dict[str, set[str]] = {}
        self._unused: dict[str, dict[str, None]] = {}

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    def add_example(self, where: str, text: str, intent: str | None, slots: Iterable[Slot]) -> None:
        if text.strip():
            fields = {"text": text} if intent is None else {"text": text, "intent": intent}
            cells = [*fields.values(), self.note_slots(where, text, slots) or None]
            self._records.append(Record(where, [*fields, "entities"], cells))

    def add_chunks(self, where: str, intent: str, chunks: Iterable[Chunk]) -> None:
        """Adds an example that is given in pieces, as Dialogflow and Snips give it."""
        pieces, slots, length = [], [], 0
        for piece, name, entity in chunks:
            if name and piece.strip():
                slots.append(Slot(length, length + len(piece), name, entity or name))
            pieces.append(piece)
            length += len(piece)
        self.add_example(where, "".join(pieces), intent, slots)

    def note_slots(self, where: str, text: str, slots: Iterable[Slot]) -> list[Span]:
        """Notes the slots' entities and values, and returns their spans without outer spaces."""
        spans = []
        for slot in slots:
            padded = text[slot.start : slot.end]
            words, start = padded.strip(), slot.end - len(padded.lstrip())
            name = as_label(Record(where, (), ()), "entities", slot.name)
            spans.append((start, start + len(words), name))
            self._slots_of.setdefault(slot.entity, {})[name] = None
            self._examples_of.setdefault(slot.entity, set()).add(words.casefold())
            if slot.value and slot.value.strip() != words:
                self.add_synonyms(where, slot.value, [words])
            for part in slot.unused:
                self.skip(part)
        return spans

    def has_entity(self, entity: str) -> bool:
        """Whether an example that was added so far has a slot of this entity."""
        return entity in self._slots_of

    def add_list(self, where: str, entity: str, values: Iterable[str]) -> None:
        self._lists.setdefault(entity, {}).update(dict.fromkeys(_tidied(where, values)))

    def add_synonyms(self, where: str, value: str, spellings: Iterable[str]) -> None:
        for canonical in _tidied(where, [value]):
            for spelling in _tidied(where, spellings):
                self._meanings.setdefault(spelling, {})[canonical] = None

    def add_entry(self, where: str, entity: str, value: str, spellings: list[str]) -> None:
        """Adds one value of an entity, with the other ways to say it."""
        self.add_list(where, entity, [value, *spellings])
        self.add_synonyms(where, value, [value, *spellings])

    def add_lists_of(self, other: "Project") -> None:
        for name, listed in other._lists.items():
            self.add_list(other.path, name, listed)
        for spelling, values in other._meanings.items():
            self._meanings.setdefault(spelling, {}).update(values)

    def skip(self, part: str, name: str | None = None) -> None:
        """Notes a part that is not used, such as "regexes", and perhaps which one."""
        names = self._unused.setdefault(part, {})
        if name is not None:
            names[name] = None

    @property
    def has_lists(self) -> bool:
        return bool(self._lists or self._meanings)

    def finish(self, slots: Collection[str]) -> tuple[dict[str, list[str]], dict[str, str]]:
        """The listed values of the `slots`, and the synonyms. One warning names all else."""
        values, synonyms = (self._values(slots), self._synonyms()) if slots else ({}, {})
        if self.has_lists and not slots:
            self.skip("lists and synonyms, since no slot is learnt")
        if self._unused:
            parts = "; ".join(_described(*each) for each in self._unused.items())
            announce(f"{self.path}: these parts are not used: {parts}.")
        return values, synonyms

    def _values(self, slots: Collection[str]) -> dict[str, list[str]]:
        slots_of = {name: {name: None} for name in slots} | self._slots_of
        values: dict[str, dict[str, None]] = {}
        for name, listed in self._lists.items():
            # Rasa lets a list have any name, such as "cities", so its values may have to tell.
            folded = {value.casefold() for value in listed}
            alike = [entity for entity, seen in self._examples_of.items() if seen & folded]
            entities = [name] if name in slots_of else alike
            if len(entities) != 1:
                self.skip("lists that match no slot", name)
            elif listed:
                for slot in slots_of[entities[0]]:
                    values.setdefault(slot, {}).update(listed)
        return {slot: list(listed) for slot, listed in values.items()}

    def _synonyms(self) -> dict[str, str]:
        """A model ignores a synonym's case and spacing, so one with two meanings is left out."""
        meanings: dict[str, set[str]] = {}
        for spelling, values in self._meanings.items():
            meanings.setdefault(synonym_key(spelling), set()).update(map(synonym_key, values))
        synonyms: dict[str, str] = {}
        first_values: dict[str, str] = {}
        for spelling, (value, *_) in self._meanings.items():
            if len(meanings[synonym_key(spelling)]) > 1:
                self.skip("synonyms of several values", spelling)
            elif spelling != value:
                synonyms[spelling] = first_values.setdefault(synonym_key(spelling), value)
        return synonyms


def _tidied(where: str, texts: Iterable[str]) -> Iterator[str]:
    place = Record(where, (), ())
    return filter(None, (as_text(place, "value", text).strip() for text in texts))


def _described(part: str, names: dict[str, None]) -> str:
    shown = [show(name) for name in list(names)[:_MOST_NAMED]]
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"{part} ({', '.join(shown)}{more})" if names else part
