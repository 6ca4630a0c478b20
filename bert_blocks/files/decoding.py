"""Files and standard input as checked lines of text."""

import io
import re
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from bert_blocks.checks import announce
from bert_blocks.files.records import show
from bert_blocks.text.decoding import NOT_TEXT, find_encoding, open_text

# The most that is held in memory in one piece: a JSON document, an unzipped workbook, a line.
MAX_BYTES = 256 * 2**20

_WAY_OUT = "Otherwise, save the file as UTF-8, or give its encoding."


def check_size(path: object, size: int, what: str, way_out: str, limit: int | None = None) -> None:
    if size > (limit := limit or MAX_BYTES):
        raise ValueError(
            f"{path}: {what} is {size:,} bytes, and the limit is {limit:,} because it is "
            f"read into memory whole. {way_out}"
        )


@dataclass(frozen=True)
class TextFile:
    """A file that can be read more than once, a line at a time. Lines end in "\\n"."""

    path: Path | zipfile.Path
    encoding: str
    newline: str | None = None  # As for `open`: "" leaves the line ends as they are.

    @classmethod
    def detect(cls, path: Path | zipfile.Path, encoding: str | None) -> "TextFile":
        """Opens a file in the given encoding, or else finds it. A code page is announced."""
        with path.open("rb") as stream:
            file = cls(path, find_encoding(stream, encoding))
        if not encoding and not file.encoding.startswith("utf"):
            # A code page is a guess, which a line that is not ASCII lets the user check at once.
            line = next((line for line in file if not line.isascii()), "")
            announce(
                f"{path} is not UTF-8, so it is read as {file.encoding}, as in "
                f"{show(line.strip())}. If that is wrong, give its encoding."
            )
        return file

    def __iter__(self) -> Iterator[str]:
        with open_text(self.path.open("rb"), self.encoding, self.newline) as stream:
            yield from _checked_lines(stream, str(self.path), self.encoding)

    @property
    def size(self) -> int:
        if isinstance(self.path, zipfile.Path):
            return self.path.root.getinfo(self.path.at).file_size
        return self.path.stat().st_size

    def whole(self, limit: int, way_out: str) -> str:
        check_size(self.path, self.size, "the file", way_out, limit)
        return "".join(self)

    def head(self, count: int) -> list[str]:
        """The first lines, not counting the blank ones before them."""
        lines = iter(self)
        first = next((line for line in lines if line.strip()), None)
        return [] if first is None else [first, *islice(lines, count - 1)]


def stdin_lines(encoding: str | None) -> Iterator[str]:
    """Lines of standard input as they arrive. It cannot be read twice, so nothing is detected."""
    encoding = encoding or "utf-8"
    if not isinstance(sys.stdin, io.TextIOWrapper):  # A notebook's is text, with no bytes below.
        yield from _checked_lines(sys.stdin, "standard input", encoding)
        return
    stream = open_text(sys.stdin.buffer, encoding)
    try:
        yield from _checked_lines(stream, "standard input", encoding)
    finally:
        stream.detach()  # Otherwise the wrapper would close standard input.


def _checked_lines(stream: TextIO, name: str, encoding: str) -> Iterator[str]:
    number = 0
    try:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_BYTES + 1), ""), 1):
            if bad := NOT_TEXT.search(line):
                raise ValueError(f"{name}, line {number}: {_describe(bad, encoding)} {_WAY_OUT}")
            if len(line) > MAX_BYTES:
                raise ValueError(
                    f"{name}, line {number}: the line is over the limit of {MAX_BYTES:,} "
                    "characters. Put one example on each line."
                )
            # Files that were joined end to end have byte order marks in the middle too.
            yield line.lstrip("\ufeff")
    except UnicodeError as error:  # Not all of UTF-16's bad bytes can be escaped.
        raise ValueError(
            f"{name}, line {number + 1} or later: this is not {encoding} text. "
            "Save the file as UTF-8, or give its encoding."
        ) from error


def _describe(bad: re.Match[str], encoding: str) -> str:
    if bad[0] == "\0":
        return "there is a NUL character. Remove it, if only this line is damaged."
    around = NOT_TEXT.sub("\ufffd", bad.string[max(bad.start() - 20, 0) : bad.end() + 20])
    return (
        f"this is not {encoding.removesuffix('-sig')} text. Correct the byte "
        f"0x{ord(bad[0]) & 0xFF:02X} in {show(around.strip())}, if only this line is damaged."
    )
