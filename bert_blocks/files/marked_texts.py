"""Decides whether a file's texts mark slots. One text seldom tells: [a](b) may be a link."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

from bert_blocks.checks import announce
from bert_blocks.files.markup import Kind, Mark, Slot, find_marks, unmark
from bert_blocks.files.projects.project import Project, Span
from bert_blocks.files.records import show

# Below these shares of the texts, marks are taken for strays, as any large corpus has some.
_FEW, _VERY_FEW = 0.05, 0.01
# Words and targets that are usual in links. A slot may have them, but then it proves nothing.
_LINK_WORDS = {
    "here",
    "click here",
    "link",
    "this link",
    "url",
    "docs",
    "guide",
    "readme",
    "license",
}
_YEAR = re.compile(r"(?<!\d)(19|20)\d\d(?!\d)")  # As in the citation [1](Smith 2019).
# How much of a mark is looked at. Nested marks would otherwise each copy most of their text.
_HEAD = 200
_SETTLE = (
    "Set markup=True (--markup on the command line) to read slots, or markup=False (--no-markup) "
    "to keep the texts as they are"
)


class MarkedTexts:
    """What a set of texts shows of markup. It is given each text's place, and then the text."""

    def __init__(self, texts: Iterable[tuple[str, str]]) -> None:
        #: How often each name is given to a clear slot.
        self.names: Counter[str] = Counter()
        self._mistyped: dict[str, set[str]] = {}  # The words before each name, as in [Rome] (city).
        self._telling: Counter[str] = Counter()  # As `names`, without the marks that suit a link.
        self._texts = self._marked_texts = self._lookalikes = 0
        self._first_slot: str | None = None
        self._first_doubt: dict[str, str] = {}
        self._doubts: Counter[str] = Counter()
        for where, text in texts:
            attempts = [self._count(mark, where, text) for mark in find_marks(text)]
            self._marked_texts += any(attempts)
            self._texts += 1

    def _count(self, mark: Mark, where: str, text: str) -> bool:
        """Counts a mark, and returns whether it looks like an attempt at a slot."""
        self._lookalikes += mark.kind in (Kind.LINK_OR_CODE, Kind.DOUBTFUL)
        if mark.slot is None:
            return mark.kind is Kind.BROKEN
        name, words = mark.slot.name, _head(text, mark.slot.start, mark.slot.end)
        quote = f"{where}: {show(_head(text, mark.start, mark.end))}"
        if mark.kind is Kind.SLOT:
            self.names[name] += 1
            self._first_slot = self._first_slot or quote
            if not _is_link_like(name, words):
                self._telling[name] += 1
            return True
        # A number in brackets before an aside, as in "[1] (below)", is a citation.
        if mark.kind is Kind.MISTYPED and text[mark.end - 1] in ")）" and not words.isdigit():
            self._mistyped.setdefault(name, set()).add(words)
            return len(self._mistyped[name]) > 1
        if mark.kind is Kind.DOUBTFUL:
            self._first_doubt.setdefault(name, quote)
            self._doubts[name] += 1
        return False

    @property
    def has_marks(self) -> bool:
        return self._marked_texts > 0

    def show_slots(self, beside_intents: bool) -> bool:
        """Whether the marks are clearly slots. Beside a column of intents, less is needed.

        Slots show themselves by names that recur, and by a file without other links or code.
        """
        share = self._marked_texts / max(self._texts, 1)
        recurring = sum(n for name, n in self._telling.items() if self.names[name] > 1)
        if recurring > self._lookalikes and (beside_intents or share >= _VERY_FEW):
            return True
        if not beside_intents:
            # A name of several words that is given once may be an aside: [sic](his words).
            slots = sum(n for name, n in self._telling.items() if " " not in name)
            return slots > 1 and not self._lookalikes and share >= _FEW
        # Markup of which every piece is broken is still markup, whose errors must be reported.
        return (bool(self._telling) and share >= _VERY_FEW) or (not self.names and share >= _FEW)

    def warn_of_doubt(self, beside_intents: bool) -> None:
        """Names a mark that may be a slot, in texts that do not clearly have slots."""
        # Beside intents, even an unlikely name such as "@sys.date" may be a slot's, if it recurs.
        recurring = (quote for name, quote in self._first_doubt.items() if self._doubts[name] > 1)
        if quote := self._first_slot or (beside_intents and next(recurring, None)):
            announce(f"{quote} may be a slot, or a link or code, and is kept as text. {_SETTLE}.")

    def warn_of_code(self) -> None:
        """Names a mark that `read` keeps as text, though it has the form of a slot."""
        for name, quote in self._first_doubt.items():
            if name not in self.names:
                announce(
                    f"{quote} looks like code or a link, so it is kept as text. If it is a slot, "
                    "set markup=True (--markup on the command line)."
                )
                return

    def read(self, where: str, text: str, trusted: bool) -> tuple[str, list[Slot]]:
        """One of the texts without its markup, and its slots."""
        # Without any clear slot, a name that recurs in "[Rome] (city)" shows what was meant.
        known = self.names or {name for name, words in self._mistyped.items() if len(words) > 1}
        return unmark(text, where, known, trusted)


def _head(text: str, start: int, end: int) -> str:
    return text[start : min(end, start + _HEAD)]


def _is_link_like(name: str, words: str) -> bool:
    """Whether a mark suits a link or a citation, as [Getting started](getting-started) does."""
    name, words = (re.sub(r"[\W_]+", " ", part).strip().casefold() for part in (name, words))
    return name == words or bool({name, words} & _LINK_WORDS or _YEAR.search(name))


def are_texts_with_names(x: object, y: object) -> bool:
    """Whether `x` holds texts, and `y` a single name for each."""
    if isinstance(x, str) or not (isinstance(x, Collection) and isinstance(y, Collection)):
        return False
    return (
        len(x) == len(y) and all(isinstance(text, str) for text in x) and all(map(np.isscalar, y))
    )


def marked_spans(x: object, y: object) -> tuple[list[str], list[list[Span]]] | None:
    """For texts and intents from Python: the texts without their markup, and their spans.

    The result is `None` unless `x` holds texts with markup, and `y` a single name for each.
    """
    if not (isinstance(x, Collection) and are_texts_with_names(x, y)):
        return None
    places = [(f"`x[{number}]`", str(text)) for number, text in enumerate(x)]
    if not (marks := MarkedTexts(places)).has_marks:
        return None
    found = [(where, *marks.read(where, text, trusted=False)) for where, text in places]
    project = Project("`x`")
    return [text for _, text, _ in found], [project.note_slots(*each) for each in found]
