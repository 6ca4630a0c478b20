"""Slots that are marked in a text, as in "fly to [New York](city)" and Rasa's longer forms."""

import json
import re
from bisect import bisect
from collections.abc import Collection, Iterator
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from bert_blocks.files.records import show

# A bracket after ESC starts a terminal's colour code.
_BRACKET = re.compile(r"(?<!\x1b)\\?[\[\]]")
# Code in backticks is matched whole, so that the brackets in it are passed over. A backtick after
# a digit, or a letter of the scripts from Latin to Arabic, is someone's apostrophe.
_CODE_OR_BRACKET = re.compile(
    rf"```.*?```|(?<![A-Za-z0-9\u00c0-\u06ff`])``?[^`\n]+`+|{_BRACKET.pattern}", re.DOTALL
)
# A slot's name has a letter of any script, at most three words, and no punctuation but _ - and .
_WORD = r"[^\s!-,/:-@\[-^`{-~（）]{1,60}"
_NAME = rf"(?=[\d_]{{0,9}}[^\W\d_]){_WORD}(?: {_WORD}){{0,2}}"
_IS_NAME = re.compile(_NAME).fullmatch
_ROUND_TARGET = re.compile(r"\(([^()\[\]\n]*)\)")
_JSON_TARGET = re.compile(r"(\[\s*)?\{[^{}\[\]]{0,500}?\bentity\b")
_LINK_TARGET = re.compile(
    r"""\(\s*["']?(
        [a-z][a-z\d+.-]{0,30}:// | (mailto|javascript): | (tel|sms):[+\d] | data:[a-z]{1,20}/
        | www\. | [/\#<] | \.\.?/
        | [^\s()\[\]:]{1,300}\.(md|rst|txt|html?|php|pdf|png|jpe?g|gif|svg|py|js|ipynb
            |com|org|net|edu|gov|io)[\s)/\#?]
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_AFTER_IDENTIFIER = re.compile(r"([A-Za-z_]\d{0,9}|[)\]]|\?\.)\Z")
_LAMBDA_CAPTURE = re.compile(r"[&=].*|this", re.DOTALL)
_UNCLOSED_TARGET = re.compile(rf"\({_NAME}")
_UNCLOSED_WORDS = re.compile(rf"\[[^\[\]()]+\({_NAME}\)")
_MISTYPED_TARGET = re.compile(rf"(?: {{0,3}}[(（]|[\[{{])({_NAME})[)）\]}}]")

_HOW_TO_MARK = "Mark each slot like [New York](city), and write \\[ for a bracket that is only text"


class Slot(NamedTuple):
    """A slot in a text without markup.

    Attributes:
        name: What the model calls it, such as "destination".
        entity: Its kind of value, such as "city", which may have a list. Often the same as `name`.
        value: The canonical value, if one is given.
        unused: The names of what else was said of it, such as "groups".
    """

    start: int
    end: int
    name: str
    entity: str
    value: str | None = None
    unused: tuple[str, ...] = ()


class Kind(Enum):
    SLOT = auto()
    DOUBTFUL = auto()  # A slot's form, but more likely code or a path: on[key](event), [it](a/b).
    LINK_OR_CODE = auto()
    MISTYPED = auto()  # Nearly a slot's form, but prose has it too: [New York] (city).
    BROKEN = auto()  # Part of a slot's form, with a bracket missing.
    UNCLOSED = auto()  # An opening bracket alone.
    ESCAPE = auto()


class Mark(NamedTuple):
    """A piece `text[start:end]` that looks like markup. `slot` has the bounds of its words."""

    kind: Kind
    start: int
    end: int
    slot: Slot | None = None


def slot_name(entity: str, role: str | None) -> str:
    """A role makes a slot of its own, so that the model tells an origin from a destination."""
    return f"{entity}.{role}" if role else entity


def find_marks(text: str, may_have_code: bool = True) -> Iterator[Mark]:
    """The marks in the order in which they end, up to the first that is broken."""
    if "[" not in text and "]" not in text:
        return
    openings: list[tuple[int, bool]] = []  # Where each open bracket is, and whether it is escaped.
    position = last_end = 0
    tokens = _CODE_OR_BRACKET if may_have_code else _BRACKET
    while token := tokens.search(text, position):
        at, position = token.span()
        if token[0] in ("\\[", "\\]"):
            yield Mark(Kind.ESCAPE, at, at + 1)
        if token[0] in ("[", "\\["):
            openings.append((at, token[0] != "["))
        elif token[0] in ("]", "\\]") and openings and openings[-1][1]:
            openings.pop()
        elif token[0] == "]":
            start = openings.pop()[0] if openings else None
            follows_mark = start == last_end
            if mark := _closing_mark(text, start, at, follows_mark):
                yield mark
                if mark.kind is Kind.BROKEN:
                    return
                if mark.kind in (Kind.SLOT, Kind.DOUBTFUL):
                    position = mark.end
                if mark.kind is Kind.SLOT:
                    last_end = mark.end
    for start, is_escaped in openings:
        if is_escaped or _follows_identifier(text, start):
            continue
        if unclosed := _UNCLOSED_WORDS.match(text, start):
            yield Mark(Kind.BROKEN, *unclosed.span())
            return
        if text[start + 1 : start + 2].isalnum():
            yield Mark(Kind.UNCLOSED, start, min(start + 30, len(text)))


def _follows_identifier(text: str, start: int) -> bool:
    return bool(_AFTER_IDENTIFIER.search(text, max(start - 10, 0), start))


def _closing_mark(text: str, start: int | None, close: int, follows_mark: bool) -> Mark | None:
    """The mark whose words end at the bracket `close`. `start` is the bracket that opened them."""
    after = close + 1
    if _LINK_TARGET.match(text, after):
        return Mark(Kind.LINK_OR_CODE, start or 0, after)
    target = _ROUND_TARGET.match(text, after)
    is_json = bool(_JSON_TARGET.match(text, after))
    if start is None:
        is_slot = is_json or _UNCLOSED_TARGET.match(text, after)
        return Mark(Kind.BROKEN, max(close - 20, 0), after + 20) if is_slot else None
    if is_json:
        return _json_mark(text, start, close)

    is_code = not follows_mark and _follows_identifier(text, start)
    if target:
        name, _, value = (part.strip() for part in target[1].partition(":"))
        if is_code and (not _IS_NAME(name) or len(name) == close - start - 1 == 1):
            return Mark(Kind.LINK_OR_CODE, start, after)  # As in a[0](x) or f[i](x, y).
        is_code = is_code or bool(_LAMBDA_CAPTURE.fullmatch(text, start + 1, close))
        is_clear = _IS_NAME(name) and not is_code and close > start + 1
        slot = Slot(start + 1, close, name, name, value or None)
        return Mark(Kind.SLOT if is_clear else Kind.DOUBTFUL, start, target.end(), slot)
    if is_code:
        return None
    if mistyped := _MISTYPED_TARGET.match(text, after):
        slot = Slot(start + 1, close, mistyped[1], mistyped[1])
        return Mark(Kind.MISTYPED, start, mistyped.end(), slot)
    unclosed = _UNCLOSED_TARGET.match(text, after)
    return Mark(Kind.BROKEN, start, unclosed.end()) if unclosed else None


def _json_mark(text: str, start: int, close: int) -> Mark:
    """Reads Rasa's [NYC]{"entity": "city", "value": "New York"}, or a list of such objects."""
    try:
        found, end = json.JSONDecoder().raw_decode(text, close + 1)
    except (ValueError, RecursionError):
        return Mark(Kind.BROKEN, start, close + 50)
    fields, *others = found if isinstance(found, list) else [found]
    entity, role, value = (fields.get(name) for name in ("entity", "role", "value"))
    if not isinstance(entity, str) or not isinstance(role, str | None):
        return Mark(Kind.BROKEN, start, end)
    unused = ("groups",) * ("group" in fields) + ("further entities on one span",) * bool(others)
    value = None if value is None else str(value)
    slot = Slot(start + 1, close, slot_name(entity, role), entity, value, unused)
    return Mark(Kind.SLOT, start, end, slot)


def unmark(
    text: str,
    where: str,
    known: Collection[str] = (),
    trusted: bool = False,
    may_have_code: bool = True,
) -> tuple[str, list[Slot]]:
    """The text without its markup, and its slots. Links and code stay as they are.

    Args:
        where: The text's place, for errors.
        known: Names of slots. They show that "a[pm](half)" is a slot, and "[Rome] (city)" a slip.
        trusted: Whether all that has a slot's form is one, unless it is plainly a link or code.
        may_have_code: Whether backticks enclose code. To Rasa they mean nothing.
    """
    kept: list[Mark] = []
    for mark in find_marks(text, may_have_code):
        is_known = mark.slot is not None and mark.slot.name in known
        if mark.kind in (Kind.BROKEN, Kind.UNCLOSED) or (mark.kind is Kind.MISTYPED and is_known):
            raise _error(text, mark, where, "is unbalanced or mistyped markup")
        is_slot = mark.kind is Kind.SLOT or (mark.kind is Kind.DOUBTFUL and (trusted or is_known))
        if is_slot or mark.kind is Kind.ESCAPE:
            kept.append(mark)

    # Each piece of markup is cut out, and the slots' bounds move left by what was cut before them.
    cuts: list[tuple[int, int]] = []
    slots: list[Slot] = []
    removed = last_end = 0
    escapes = [mark.start for mark in kept if mark.slot is None]
    for mark in sorted(kept, key=lambda mark: mark.start):
        if (slot := mark.slot) is None:
            cuts.append((mark.start, mark.end))
            continue
        if mark.start < last_end:
            raise _error(text, mark, where, "lies inside another slot, but slots cannot overlap")
        if not slot.name or not text[slot.start : slot.end].strip():
            raise _error(text, mark, where, "lacks its words or its name")
        cuts += [(mark.start, slot.start), (slot.end, mark.end)]
        start, end = (at - removed - 1 - bisect(escapes, at - 1) for at in (slot.start, slot.end))
        slots.append(slot._replace(start=start, end=end))
        removed += 1 + mark.end - slot.end
        last_end = mark.end
    pieces = pairwise([(0, 0), *sorted(cuts), (len(text), len(text))])
    return "".join(text[left[1] : right[0]] for left, right in pieces), slots


def _error(text: str, mark: Mark, where: str, fault: str) -> ValueError:
    return ValueError(f"{where}: {show(text[mark.start : mark.end])} {fault}. {_HOW_TO_MARK}.")
