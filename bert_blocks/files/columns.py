"""Which columns hold the text and the labels. The usual names are written as `key` gives them."""

import re
from collections.abc import Sequence

from bert_blocks.checks import announce
from bert_blocks.files.records import Record, key, listing, show, spelling
from bert_blocks.files.values import unpack

WORDS = {"tokens", "words"}
SPANS = {"spans", "entities"}
ANSWERS = {"answers", "answer", "answertext"}
QUESTION_AND_CONTEXT = ("question", "context")

_PAIRS = [
    QUESTION_AND_CONTEXT,
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("anchor", "positive"),
]
# These pairs are looked for only in a file that has none of `_PAIRS`.
_LOOSE_PAIRS = [
    ("query", "text"),
    ("query", "positive"),
    ("query", "answer"),
    ("question", "text"),
    ("question", "answer"),
    ("prompt", "response"),
]
# A column with one of these names, beside the text, may be the other half of a pair.
_HALVES = set().union(*_PAIRS, *_LOOSE_PAIRS) - {"text", "sentence", "document", "positive"}
_NEGATIVES = re.compile(r"(hard)?neg(ative)?s?\d*")
# In `_TEXTS` and `_LABELS`, a name in the first set wins over those in the second.
_TEXTS = [
    {"text", "sentence"},
    {"review", "reviewtext", "comment", "commenttext", "content", "document", "message", "body"}
    | {"tweet", "utterance", "input", "question", "query", "title", "headline", "description"}
    | WORDS,
]
_SOURCES = {"source", "article", "prompt", "input", "document"}
_TARGETS = {"target", "summary", "highlights", "translation", "output", "response", "textpair"}
TAGS = {"tags", "nertags"}
SLOT_COLUMNS = TAGS | SPANS | {"slots", "slottags", "slotlabels"}
_LABELS = [
    {"label", "labels"},
    {"target", "class", "category", "categories", "sentiment", "intent", "topic", "topics"}
    | {"emotion", "score", "rating", "stars", "similarity", "goldlabel"}
    | TAGS
    | SPANS
    | ANSWERS,
]
_KNOWN: set[str] = set().union(*_TEXTS, *_LABELS, *_PAIRS, *_LOOSE_PAIRS)
# The names that compete for each role in a file: an input, a label, or a text to generate.
_ROLES = [
    _SOURCES.union(*_TEXTS, *_PAIRS, *_LOOSE_PAIRS),
    SLOT_COLUMNS.union(*_LABELS),
    _TARGETS,
]
# Row ids, and what Label Studio notes about each annotation.
_ROW_ID = re.compile(
    r"(|idx?|index|#|no\.?|uu?id|guid|unnamed: ?\d+|.*[ _]id|__index_level_\d+__"
    r"|annotator|created_at|updated_at|lead_time)",
    re.IGNORECASE,
)

NAME_TEXT = "Name the text column, or two for pairs, with text= (--text on the command line)"
NAME_LABEL = "Name the label column with label= (--label on the command line)"


def count_known(cells: Sequence[object], named: Sequence[str]) -> int:
    """How many of the cells are usual column names or ones that the caller gave."""
    keys = {key(cell) for cell in cells if isinstance(cell, str) and len(cell) < 500}
    return len(keys & _KNOWN.union(map(key, named)))


def holds_words(record: Record, text: Sequence[str]) -> bool:
    """Whether the text column holds lists of words."""
    # A text cell such as "[1]" stays text, unless its column's name says otherwise.
    value = record.get(text[0])
    return len(text) == 1 and isinstance(unpack(value) if key(text[0]) in WORDS else value, list)


class Columns:
    """The column names of one file.

    The methods' `text` and `label` are the columns that the caller named, or that are known so far.
    """

    def __init__(self, path: str, names: Sequence[str]) -> None:
        self.path = path
        self._by_spelling = {spelling(name): name for name in names}
        # Where a translation competes with an English name, as 标签 does with "category", the
        # header is taken to be English, and the other names get no meaning.
        translated = {key(name) for name in names if key(name) != spelling(name)}
        is_english = any(role & translated and role & self._by_spelling.keys() for role in _ROLES)
        self._keys = {
            name: spelt if is_english else key(name) for spelt, name in self._by_spelling.items()
        }
        #: Each column's name as the file has it, by its `key`.
        self.names = {meaning: name for name, meaning in self._keys.items()}

    def error(self, cause: str, way_out: str) -> ValueError:
        names = listing(name for name in self._keys if name)
        return ValueError(f"{self.path}: {cause}. The columns are {names}. {way_out}.")

    def text(self, text: Sequence[str], label: Sequence[str], answer_is_text: bool) -> list[str]:
        """The text column, or the two columns of a pair."""
        if text:
            return self._named(text, NAME_TEXT)
        free = self._without(label)
        meanings = set(free.values())
        has_tags = bool(TAGS & self.names.keys())
        has_tagged_words = has_tags and bool(WORDS & meanings)
        pairs = [pair for pair in _PAIRS if meanings >= set(pair)]
        if not pairs and not has_tagged_words:
            pairs = [pair for pair in _LOOSE_PAIRS if meanings >= set(pair)]
        only_an_answer = [free[name] for name in _best(free, _LABELS)] == ["answer"]
        answer_is_label = only_an_answer and not label and not answer_is_text
        if len(pairs) == 1:
            if answer_is_label and "answer" in pairs[0]:
                answer = show(self.names["answer"])
                raise self.error(f"{answer} may be the label or the second text", NAME_TEXT)
            if len(pair := [name for half in pairs[0] for name in _best(free, [{half}])]) == 2:
                return pair
        if not pairs:
            # A tag for each word belongs to the list of words, not to the text beside it.
            found = _best(free, [WORDS, *_TEXTS] if has_tags else _TEXTS)
            found = found or _unexplained(free, set().union(*_LABELS))
            if len(found) == 1:
                answers = _best(free, [ANSWERS]) if answer_is_label else []
                halves = _best(self._without([*label, *found, *answers]), [_HALVES])
                if halves and not has_tagged_words:
                    raise self.error(f"{listing(found + halves)} may be a pair", NAME_TEXT)
                return found
        raise self.error("cannot tell which column holds the text", NAME_TEXT)

    def one_text(self, text: Sequence[str], label: Sequence[str], task: str) -> list[str]:
        if len(found := self.text(text, label, False)) != 1:
            raise self.error(f"task {task!r} takes one text, not a pair", NAME_TEXT)
        return found

    def source(self, text: Sequence[str], label: Sequence[str] = ()) -> list[str]:
        """The column that a seq2seq model reads."""
        free = self._without(label)
        usual = [] if text else _best(free, [_SOURCES])
        return usual if len(usual) == 1 else self.text(text, label, False)[:1]

    def source_and_target(self, text: Sequence[str], label: Sequence[str]) -> list[str]:
        if len(text) == 2 and not label:
            return self._named(text, NAME_TEXT)
        source = self.source(text, label)
        others = self._without(source)
        target = self._named(label, NAME_LABEL) if label else _best(others, [_TARGETS])
        target = target or _unexplained(others, set())
        if len(text) > 1 or len(target) != 1:
            raise self.error(
                "task 'seq2seq' needs one column of sources and one of targets", NAME_LABEL
            )
        return source + target

    def label(self, text: Sequence[str], label: Sequence[str], guess: bool) -> list[str]:
        """The label columns, if any. With `guess`, a column of any name can be the label."""
        if label:
            if both := [name for name in label if spelling(name) in map(spelling, text)]:
                raise self.error(f"{show(both[0])} is both the text and the label", NAME_LABEL)
            return self._named(label, NAME_LABEL)
        free = self._without(text)
        found = _best(free, _LABELS)
        if not found and guess:
            negatives = map(key, self.negatives(text))
            found = _unexplained(free, set().union(*_TEXTS, *_PAIRS, negatives))
            if len(found) == 1:
                announce(
                    f"{self.path}: the labels are taken from {show(found[0])}, the only column "
                    f"left. {NAME_LABEL} to confirm it."
                )
        if len(found) > 1:
            raise self.error(
                "cannot tell which column holds the labels",
                f'{NAME_LABEL}, or set task to "encoder" to read the text alone',
            )
        return found

    def has_label(self, text: Sequence[str]) -> bool:
        """Whether a column beside the text has a name that labels usually have."""
        return bool(_best(self._without(text), _LABELS))

    def other_half(self, for_slots: bool) -> list[str]:
        """In a file of intents with slots, the columns that a task of only one has no use for."""
        slots = [name for meaning, name in self.names.items() if meaning in SPANS]
        if not slots or "intent" not in self.names:
            return []
        return [self.names["intent"]] if for_slots else slots

    def warn_of_negatives(self, text: Sequence[str], label: Sequence[str]) -> None:
        if unused := [name for name in self.negatives(text) if name not in label]:
            announce(
                f"{self.path}: the negatives in {listing(unused)} are not used. Only the task "
                '"embedding" trains on them, and only without a label column.'
            )

    def warn_of_slots(self, text: Sequence[str], label: Sequence[str]) -> None:
        unused = _best(self._without([*text, *label]), [SLOT_COLUMNS])
        if unused and len(text) == 1 and label and "intent" in self.names:
            announce(
                f"{self.path}: the slots in {listing(unused)} are not used. To learn intents and "
                'slots together, set task to "intent_slots" (--task on the command line).'
            )

    def negatives(self, text: Sequence[str]) -> list[str]:
        """The columns beside a pair that hold passages which do not answer its query."""
        free = self._without(text) if len(text) == 2 else {}
        return [name for name, meaning in free.items() if _NEGATIVES.fullmatch(meaning)]

    def _named(self, names: Sequence[str], way_out: str) -> list[str]:
        for name in names:
            if spelling(name) not in self._by_spelling:
                raise self.error(f"there is no column {show(name)}", way_out)
        return [self._by_spelling[spelling(name)] for name in names]

    def _without(self, names: Sequence[str]) -> dict[str, str]:
        """The other columns, each with its `key`."""
        taken = set(map(spelling, names))
        return {name: k for name, k in self._keys.items() if spelling(name) not in taken}


def _best(free: dict[str, str], ranks: Sequence[set[str]]) -> list[str]:
    """The columns that the first set of names with any match finds."""
    matches = ([name for name, meaning in free.items() if meaning in rank] for rank in ranks)
    return next(filter(None, matches), [])


def _unexplained(free: dict[str, str], known: set[str]) -> list[str]:
    """The columns that neither have a `known` name nor number the rows."""
    unknown = (name for name, meaning in free.items() if meaning not in known)
    return [name for name in unknown if key(name) != "id" and not _ROW_ID.fullmatch(name)]
