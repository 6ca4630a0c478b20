"""YAML as dicts, lists and texts that know their line. Nothing else is ever made from it."""

from collections.abc import Iterator

import yaml

from bert_blocks.files.decoding import TextFile
from bert_blocks.files.projects.fields import Scalar
from bert_blocks.files.records import show

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 100
#: The most characters that aliases may add to a file, counting each value as one at least.
MAX_REPEATED = 2**20

_PLAIN_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}


Value = Scalar | list["Value"] | dict[Scalar, "Value"]


def yaml_documents(file: TextFile) -> list[Value]:
    text = file.whole(MAX_BYTES, "Split it into several files, in one folder.")
    try:
        return list(_Builder(text, str(file.path)).documents())
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or bracket is noticed only later, so its start is named too.
        marks = {mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark}
        lines, cause = sorted(marks), " ".join(filter(None, [error.problem, error.context]))
        start = f" from line {lines[0]}" if lines[1:] else ""
        raise ValueError(
            f"{file.path}, line {lines[-1]}: this is not valid YAML ({cause}{start}). Check the "
            "indentation, which must be spaces, and that `examples:` is followed by `|`."
        ) from error
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise ValueError(
            f"{file.path}, line {line}: YAML cannot hold control characters. Remove this one."
        ) from error


class _Builder:
    """Builds values from the parser's events, so that limits apply before any work is done."""

    def __init__(self, text: str, path: str) -> None:
        self._events = yaml.parse(text, yaml.CBaseLoader)
        self._path = path
        self._anchors: dict[str | None, tuple[Value, int]] = {}  # Each value, and its full size.
        self._size = self._repeated = 0

    def documents(self) -> Iterator[Value]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._value(event, 0)

    def _value(self, event: yaml.Event, depth: int) -> Value:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag not in _PLAIN_TAGS:
            raise self._error(event, f"the tag {show(event.tag)} asks for an object. Remove it")
        if depth > MAX_DEPTH:
            raise self._error(event, f"this is nested over {MAX_DEPTH} deep. Remove that value")
        size_before = self._size
        value: Value
        if isinstance(event, yaml.ScalarEvent):
            value = Scalar(event.value)
            value.line, value.style = _line(event), event.style
            self._size += len(value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._members()]
        else:
            value = self._mapping(depth + 1)
        self._size += 1
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size_before
        return value

    def _members(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[Scalar, Value]:
        found: dict[Scalar, Value] = {}
        for event in self._members():
            if not isinstance(name := self._value(event, depth), Scalar):
                raise self._error(event, "a list or a mapping stands as a key. Put it in quotes")
            if name in found:
                raise self._error(
                    event, f"{show(str(name))} occurs twice. Remove one, or start a new item with -"
                )
            found[name] = self._value(next(self._events), depth)
        return found

    def _alias(self, event: yaml.AliasEvent) -> Value:
        if event.anchor not in self._anchors:
            raise self._error(event, f"*{event.anchor} refers to no finished value. Correct it")
        value, size = self._anchors[event.anchor]
        self._size += size
        self._repeated += size
        if self._repeated > MAX_REPEATED:
            raise self._error(
                event, f"aliases repeat over {MAX_REPEATED:,} characters, the limit. Remove them"
            )
        return value

    def _error(self, event: yaml.Event, message: str) -> ValueError:
        return ValueError(f"{self._path}, line {_line(event)}: {message}.")


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1
