"""Bytes to lines of text."""

import codecs
import io
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

# The most that is held in memory in one piece: a JSON document, an unzipped workbook, a line.
MAX_BYTES = 256 * 2**20

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_DECODED = re.compile("[^\0-\x7f\udc80-\udcff]+")
# In Windows-1252, a word's last letter and the punctuation after it can be valid UTF-8 by chance.
_WORD_END = re.compile(rb"[\xc6-\xe1\xe3-\xef][\x85\x91-\x94\x96\x97\x9b\xa0\xab\xbb]+")
# What "ß…" and "É…" then give: N'Ko, or a turned V, joined to a Latin word.
_MISREAD = re.compile("(?<=[A-Za-z\udcc0-\udcff])[\u07c0-\u07ff]|(?<=[A-Z])\u0245")
# Western text has lone accented letters. Cyrillic, Greek and CJK code pages have runs.
_OTHER_SCRIPT = re.compile("[\udcc0-\udcff]{4}|[\udc80-\udcff]{6}")
_WAY_OUT = "Save the file as UTF-8, or give its encoding."


def check_size(path: Path, size: int, what: str, way_out: str) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{path}: {what} is {size:,} bytes, and the limit is {MAX_BYTES:,} because it is "
            f"read into memory whole. {way_out}"
        )


@dataclass(frozen=True)
class TextFile:
    """A file that can be read more than once, a line at a time. Lines end in "\\n"."""

    path: Path
    encoding: str
    newline: str | None = None  # As for `open`: "" leaves the line ends as they are.

    @classmethod
    def detect(cls, path: Path, encoding: str | None) -> "TextFile":
        return cls(path, encoding or _detect_encoding(path))

    def __iter__(self) -> Iterator[str]:
        with self.path.open(
            encoding=self.encoding, errors="surrogateescape", newline=self.newline
        ) as stream:
            lines = iter(lambda: stream.readline(MAX_BYTES + 1), "")
            yield from _checked(lines, str(self.path), self.encoding)

    def head(self, count: int) -> list[str]:
        """The first lines, not counting the blank ones before them."""
        lines = iter(self)
        first = next((line for line in lines if line.strip()), None)
        return [] if first is None else [first, *islice(lines, count - 1)]


def stdin_lines(encoding: str | None) -> Iterator[str]:
    """Lines of standard input as they arrive. It cannot be read twice, so nothing is detected."""
    encoding = encoding or "utf-8"
    if not hasattr(sys.stdin, "buffer"):
        yield from _checked(sys.stdin, "standard input", encoding)
        return
    stream = io.TextIOWrapper(sys.stdin.buffer, encoding, errors="surrogateescape")
    try:
        lines = iter(lambda: stream.readline(MAX_BYTES + 1), "")
        yield from _checked(lines, "standard input", encoding)
    finally:
        stream.detach()  # Otherwise the wrapper would close standard input.


def _checked(lines: Iterable[str], name: str, encoding: str) -> Iterator[str]:
    number = 0
    try:
        for number, line in enumerate(lines, 1):
            if bad := _NOT_TEXT.search(line):
                cause = f"this is not {encoding} text."
                if bad[0] == "\0":
                    cause = "there is a NUL character. Remove it, or check the encoding."
                raise ValueError(f"{name}, line {number}: {cause} {_WAY_OUT}")
            if len(line) > MAX_BYTES:
                raise ValueError(
                    f"{name}, line {number}: the line is over the limit of {MAX_BYTES:,} "
                    "characters. Put one example on each line."
                )
            # Joined files have byte-order marks in the middle too.
            yield line.lstrip("\ufeff")
    except UnicodeError as error:
        raise ValueError(
            f"{name}, line {number + 1} or later: this is not {encoding} text. {_WAY_OUT}"
        ) from error


def _detect_encoding(path: Path) -> str:
    with path.open("rb") as stream:
        start = stream.read(4096)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if start.count(0) > len(start) / 8:
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"

    # The first accent may be on the last line, so the whole file decides.
    has_utf8 = has_other = False
    last = " "
    with path.open(encoding="utf-8", errors="surrogateescape") as text:
        while chunk := text.read(2**16):
            if "\0" in chunk or _OTHER_SCRIPT.search(chunk):
                return "utf-8"  # Reading then stops at the first bad line and names it.
            rest, misread = _MISREAD.subn(" ", last + chunk)
            runs = _DECODED.finditer(rest, 1)
            has_utf8 = has_utf8 or any(not _WORD_END.fullmatch(run[0].encode()) for run in runs)
            has_other = has_other or bool(misread or _NOT_TEXT.search(chunk))
            last = chunk[-1]
    if has_utf8 or not has_other:
        return "utf-8"
    warnings.warn(
        f"{path} is not UTF-8, so it is read as Windows-1252. If that is wrong, give its encoding.",
        stacklevel=2,
    )
    return "cp1252"
