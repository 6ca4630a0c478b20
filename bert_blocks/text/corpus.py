"""Plain text of any size, read a passage at a time."""

import codecs
import contextlib
import glob
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bert_blocks import checks
from bert_blocks.text.decoding import NOT_TEXT, find_encoding, open_text
from bert_blocks.text.sentences import sentence_starts

PASSAGE_CHARACTERS = 16_000
#: A JSON record is parsed whole, so unlike a line of plain text it has a limit.
MAX_RECORD_CHARACTERS = 50_000_000
_JSON_LINES = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)

#: Paths, folders or globs.
Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Passage(NamedTuple):
    """A document or, if that is long, a run of its sentences."""

    document: int
    text: str


class Corpus:
    """The documents of some files. `pretraining_dataset` describes the arguments."""

    def __init__(
        self,
        files: Files,
        documents: str = "blank_lines",
        text_field: str = "text",
        encoding: str | None = None,
    ) -> None:
        checks.check_choice("documents", documents, ["blank_lines", "lines", "files"])
        try:
            self.encoding = encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"Unknown `encoding` {encoding!r}. Try 'cp1252' or 'gbk'.") from None
        self.paths = _find_files(files)
        self.documents = documents
        self.text_field = text_field
        if next(iter(self), None) is None:
            raise ValueError(f"The corpus is empty: there is no text in {self.name}.")

    @property
    def name(self) -> str:
        others = len(self.paths) - 1
        return f"{self.paths[0]}{f' and {others} more files' if others else ''}"

    def __iter__(self) -> Iterator[Passage]:
        return self.passages(self.paths)

    def passages(self, paths: Iterable[Path]) -> Iterator[Passage]:
        return as_passages(part for path in paths for part in self._parts(path))

    def _parts(self, path: Path) -> Iterator[str | None]:
        """Yields bits of text, and `None` where a document ends."""
        if _JSON_LINES.search(path.name):
            for number, line in self._lines(path, MAX_RECORD_CHARACTERS):
                if line.strip():
                    yield from (self._record_text(line, f"{path}, line {number}"), None)
            return
        at_start = True
        for _, line in self._lines(path, PASSAGE_CHARACTERS):
            yield line
            is_blank, at_start = at_start and line.isspace(), line.endswith("\n")
            ends = {"lines": at_start, "blank_lines": at_start and is_blank, "files": False}
            if ends[self.documents]:
                yield None
        yield None

    def _record_text(self, line: str, where: str) -> str:
        if len(line) == MAX_RECORD_CHARACTERS:
            raise ValueError(
                f"{where}: a record may have {MAX_RECORD_CHARACTERS:,} characters. Split it, or "
                "save it as plain text."
            )
        try:
            record = json.loads(line)
        except ValueError as error:
            raise ValueError(f"{where} is not JSON ({error}). Write one record a line.") from None
        except RecursionError:
            raise ValueError(
                f"{where}: the JSON is nested too deeply. Remove that value."
            ) from None
        text = record.get(self.text_field) if isinstance(record, dict) else record
        if not isinstance(text, str):
            fields = f" Its fields are {list(record)}." if isinstance(record, dict) else ""
            raise ValueError(
                f"{where} has no text in the field {self.text_field!r}.{fields} "
                "Name the right one as `text_field`."
            )
        return text

    def _lines(self, path: Path, limit: int) -> Iterator[tuple[int, str]]:
        """Yields numbered lines. One longer than `limit` comes in several parts."""
        number = 1
        try:
            with self._open(path) as file:
                while line := file.readline(limit):
                    if NOT_TEXT.search(line):
                        raise UnicodeError
                    yield number, line
                    number += line.endswith("\n")
        except UnicodeError:
            raise ValueError(
                f"{path}, line {number}: these bytes are not {self.encoding or 'UTF-8'} text. "
                "Pass the file's `encoding`, such as 'cp1252', or leave the file out."
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise OSError(f"{path} is a truncated or damaged gzip file: {error}") from error

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[io.TextIOWrapper]:
        with path.open("rb") as stored:
            data: Any = (
                gzip.GzipFile(fileobj=stored) if stored.peek()[:2] == b"\x1f\x8b" else stored
            )
            # The encoding is not guessed: that takes a pass over each file, and one stray byte
            # could make the guess garble all of it.
            with open_text(data, find_encoding(data, self.encoding or "utf-8")) as file:
                yield file


def as_passages(parts: Iterable[str | None]) -> Iterator[Passage]:
    """Gathers bits of text into passages. `None` ends a document, and must come last."""
    document, text, has_text = 0, "", False
    for part in parts:
        text += part or ""
        start = 0
        while len(text) - start > (0 if part is None else PASSAGE_CHARACTERS):
            passage = text[start : start + PASSAGE_CHARACTERS]
            if len(text) - start > PASSAGE_CHARACTERS:
                passage = passage[: _last_break(passage)]
            start += len(passage)
            if passage.strip():
                has_text = True
                yield Passage(document, passage)
        text = text[start:]
        if part is None:
            document, has_text = document + has_text, False


def _last_break(text: str) -> int:
    """The last end of a sentence near the end of `text`, or else of a word."""
    tail = len(text) - len(text) // 8
    starts = sentence_starts(text[tail:])
    return tail + (starts[-1] if starts else max(text[tail:].rfind(" "), 0) or len(text) - tail)


def _find_files(files: Files) -> list[Path]:
    found: list[Path] = []
    for entry in [files] if isinstance(files, str | os.PathLike) else files:
        if not isinstance(entry, str | os.PathLike):
            raise TypeError(f"`files` takes paths, folders and globs. Received: {entry!r:.80}")
        name = os.path.expanduser(entry)  # noqa: PTH111  A Path would raise on some non-paths.
        if os.path.isdir(name):  # noqa: PTH112
            name = os.path.join(glob.escape(name), "**")  # noqa: PTH118
        matches = [name] if os.path.isfile(name) else glob.glob(name, recursive=True)  # noqa: PTH113, PTH207
        if not (paths := sorted(path for path in map(Path, matches) if path.is_file())):
            raise FileNotFoundError(
                f"No file matches {str(entry)[:200]!r}. `files` takes paths, folders and globs."
            )
        found += paths
    if not found:
        raise ValueError("`files` is empty. Give at least one path, folder or glob.")
    return list(dict.fromkeys(found))
