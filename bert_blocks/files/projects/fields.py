"""Values from a parsed JSON or YAML document, checked to be of the kind that the format has."""

from typing import Any, TypeVar

from bert_blocks.files.records import Unreadable, show

Object = dict[str, Any]
_Kind = TypeVar("_Kind", str, list, dict)
_KIND_NAMES = {str: "a text", list: "a list", dict: "an object with named fields"}


class Scalar(str):
    """A YAML value as it is spelt, so that the intents `no` and `1.10` keep their names."""

    line: int
    style: str | None  # "|" and ">" are blocks, whose text starts on the next line.


def expect(value: object, kind: type[_Kind], where: str, what: str) -> _Kind:
    """The value, which must be a `kind`. A number serves as a text."""
    if isinstance(value, Unreadable):
        raise ValueError(f"{where}: {what} {value.cause}.")
    if kind is str and isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, kind):
        found = "is missing" if value is None else f"is {show(value)}"
        raise ValueError(f"{where}: {what} {found}. It must be {_KIND_NAMES[kind]}.")
    return value


def required(item: Object, name: str, kind: type[_Kind], where: str) -> _Kind:
    return expect(item.get(name), kind, where, f'"{name}"')


def optional(item: Object, name: str, kind: type[_Kind], where: str) -> _Kind:
    """A field, or an empty `kind` if it is missing."""
    return kind() if item.get(name) in (None, "") else required(item, name, kind, where)


def numbered(items: object, where: str, noun: str) -> list[tuple[str, Object]]:
    """The objects of a list, each after its place, such as "agent.json, phrase 3"."""
    listed = enumerate(expect(items, list, where, f"the list of each {noun}"), 1)
    places = ((f"{where}, {noun} {number}", item) for number, item in listed)
    return [(place, expect(item, dict, place, "this")) for place, item in places]


def texts(item: Object, name: str, where: str) -> list[str]:
    """A field that lists texts."""
    listed = optional(item, name, list, where)
    return [expect(each, str, where, f'an item of "{name}"') for each in listed]
