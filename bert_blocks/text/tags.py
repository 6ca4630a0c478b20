"""Tag schemes: from a tag for each word to entities, and back."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

#: An entity's first word, the word after its last, and its type.
Chunk = tuple[int, int, str]

# BMES and BILOU have other letters for the four roles of BIOES.
_ROLES = dict(zip("BIMELSU", "BIIEESS", strict=True))
_LETTER = "(?P<letter>[BIMELSUbimelsu])"
_SEPARATOR = r"(?P<separator>::|__|--|\ -\ |[\W_]|)"
_PREFIX = re.compile(f"{_LETTER}{_SEPARATOR}(?P<type>.*)", re.DOTALL)
_SUFFIX = re.compile(f"(?P<type>.+?){_SEPARATOR}{_LETTER}", re.DOTALL)


class Tag(NamedTuple):
    """`role` is B (begins), I (inside), E (ends), S (a single word) or O (outside)."""

    role: str
    type: str


class _Spelling(NamedTuple):
    """How a scheme joins a letter to a type, such as `"{letter}-{type}"`, and the letter's case."""

    form: str
    upper: bool


_USUAL = _Spelling("{letter}-{type}", True)
_BARE = _Spelling("{letter}", True)


class TagScheme:
    """What a set of labels means: IOB1, IOB2, IOE, BIOES, BMES, BILOU or plain tags.

    The letter may come before or after the type, with any separator. The whole set decides, since
    `SIZE_S` by itself could be either a type or a single word of the type `SIZE`. A tag without a
    letter has the role I, so neighbours such as `PER PER` are one entity.

    Attributes:
        tags: Each label's role and type.
        types: The kinds of entity, in the order of the labels.
        outside: The label of words that are in no entity.
        is_plain: Whether no label has a letter, as with parts of speech.
        marks_ends: Whether an entity's last word has a tag of its own.
        is_iob1: Whether entities begin with I, and B only parts two neighbours.

    Raises:
        ValueError: If the labels can be read in more than one way.
    """

    def __init__(self, labels: Iterable[str]) -> None:
        names = list(dict.fromkeys(labels))
        self._spelling, marked = _find_spelling(names)
        self.outside = "O" if self._spelling.upper or "O" in names else "o"
        self.tags = {name: marked.get(name, Tag("I", name)) for name in names}
        self.tags[self.outside] = Tag("O", "")
        self.types = list(dict.fromkeys(t.type for t in self.tags.values() if t.role != "O"))
        self.is_plain = not marked
        self.marks_ends = any(tag.role in "ES" for tag in marked.values())
        self._names = {tag: name for name, tag in (*self.tags.items(), *marked.items())}
        # Only IOB1 can leave a type without a B tag.
        self.is_iob1 = not self.marks_ends and any(
            Tag("B", tag.type) not in self._names for tag in marked.values()
        )

    def read(self, tags: Iterable[str]) -> list[Chunk]:
        """Finds the entities. As for the CoNLL scorer, a tag that continues nothing begins one."""
        found: list[Chunk] = []
        open_type = None
        for index, name in enumerate(tags):
            role, kind = self.tags[name]
            if role in "IE" and kind == open_type:
                found[-1] = (found[-1][0], index + 1, kind)
            elif role != "O":
                found.append((index, index + 1, kind))
            open_type = kind if role in "BI" else None
        return found

    def write(self, chunks: Iterable[Chunk], length: int) -> list[str]:
        """Tags `length` words, given entities that are in order and do not overlap.

        Where the labels lack a tag, the nearest one stands in, so `read` may give other entities.
        A type that they lack altogether gets a B tag that is not among them.
        """
        tags = [self.outside] * length
        previous = None
        for first, stop, kind in chunks:
            roles = ["BIES", *["IBES"] * (stop - first - 2), "EIBS"]
            if stop - first == 1:
                roles = ["SBEI"]
            if self.is_iob1 and previous != (first, kind):
                roles[0] = "IB"
            letter = "B" if self._spelling.upper else "b"
            missing = (
                kind if self.is_plain else self._spelling.form.format(letter=letter, type=kind)
            )
            unmarked = kind if kind in self.tags or self._spelling == _BARE else missing
            tags[first:stop] = [self._name(wanted, kind, unmarked) for wanted in roles]
            previous = stop, kind
        return tags

    def divide(self, name: str, parts: int) -> list[str]:
        """The tags for the parts of a word that has the tag `name`."""
        role, kind = self.tags[name]
        if parts == 1 or role == "O":
            return [name] * parts
        first, last = "BI" if role in "BS" else "I", "EI" if role in "ES" else "I"
        return [self._name(wanted, kind, name) for wanted in (first, *"I" * (parts - 2), last)]

    def join(self, names: Sequence[str]) -> str:
        """The tag for a word whose parts have these tags: the reverse of `divide`."""
        role, kind = self.tags[names[0]]
        if role in "BI" and self.tags[names[-1]] == ("E", kind):
            return self._name("S" if role == "B" else "E", kind, names[0])
        return names[0]

    def _name(self, roles: str, kind: str, default: str) -> str:
        """The label for the first of `roles` that this type has."""
        wanted = (Tag(role, kind) for role in roles)
        return next((self._names[tag] for tag in wanted if tag in self._names), default)


def looks_like_tag(name: str) -> bool:
    """Whether this is O, or a capital letter and a type with a separator between them."""
    return name == "O" or any(map(_is_distinct, _readings(name)))


def _readings(name: str) -> dict[_Spelling, Tag]:
    """Each way to see a letter and a type in a label."""
    found = {}
    for pattern, form in ((_PREFIX, "{letter}%s{type}"), (_SUFFIX, "{type}%s{letter}")):
        if (match := pattern.fullmatch(name)) and (match["type"] or not match["separator"]):
            separator = match["separator"].replace("{", "{{").replace("}", "}}")
            spelt = form % separator if match["type"] else _BARE.form
            role = _ROLES[match["letter"].upper()]
            found[_Spelling(spelt, match["letter"].isupper())] = Tag(role, match["type"])
    return found


def _is_separated(spelling: _Spelling) -> bool:
    return bool(spelling.form.format(letter="", type=""))


def _is_distinct(spelling: _Spelling) -> bool:
    return spelling.upper and _is_separated(spelling)


def _find_spelling(labels: list[str]) -> tuple[_Spelling, dict[str, Tag]]:
    """The spelling that explains most labels, and what it makes of those."""
    names = [name for name in labels if name not in ("O", "o")]
    readings: dict[_Spelling, dict[str, Tag]] = collections.defaultdict(dict)
    for name in names:
        for spelling, tag in _readings(name).items():
            readings[spelling][name] = tag

    ranks = {}
    for spelling, marked in readings.items():
        roles, everywhere = {tag.role for tag in marked.values()}, len(marked) == len(names)
        paired = _has_pair(marked.values())
        # M is left out: without a B beside it, it is more likely a size or a gender.
        opens = any(
            name == spelling.form.format(letter=letter, type=tag.type)
            for name, tag in marked.items()
            for letter in "BIbi"
        )
        if spelling.form == _BARE.form:  # Some sets of parts of speech have these letters too.
            fits = (everywhere and opens) or {"B", "I", "O"} <= set(labels)
        elif not _is_separated(spelling):
            fits = everywhere and paired
        elif spelling == _USUAL:
            fits = opens or (everywhere and "S" in roles)
        else:
            fits = paired or (everywhere and (opens or roles == {"S"}))
        if fits:
            ranks[spelling] = len(marked), _is_separated(spelling), paired
    best = [spelling for spelling in ranks if ranks[spelling] == max(ranks.values())]
    marked = readings[best[0]] if best else {}

    # What seems to begin or continue an entity in another spelling would become a type of its own.
    types = {tag.type for tag in marked.values()}
    strays = {
        name: tag
        for spelling in filter(_is_distinct, readings)
        for name, tag in readings[spelling].items()
        if name not in marked and (tag.role in "BI" or tag.type in types or spelling in ranks)
    }
    if len(best) > 1 or (strays and (marked or _has_pair(strays.values()))):
        shown = dict.fromkeys([*list(marked)[:2], *list(strays)[:2]])
        raise ValueError(
            f"It is unclear how the labels {', '.join(map(repr, shown))} mark entities. Spell all "
            "tags alike, as in B-PER and I-PER, and rename any plain tag that only looks like one."
        )
    return (best[0] if best else _USUAL), marked


def _has_pair(tags: Iterable[Tag]) -> bool:
    """Whether some type has a tag that begins an entity and one that continues it."""
    known = set(tags)
    return any(role == "B" and {("I", kind), ("E", kind)} & known for role, kind in known)
