"""The one place that decides how a file's bytes become text."""

import codecs
import io
import re
from typing import IO

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_BLOCK_BYTES = 2**16
_LONG_ASCII = re.compile(rb"(?<![\t-~])([\t-~]{30})[\t-~]+([\t-~]{30})")

#: Finds the bytes that `open_text` could not decode, and NUL, which no text holds.
NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def find_encoding(stream: IO[bytes], named: str | None) -> str:
    """The encoding to read a seekable stream in. A byte order mark wins over the `named` one."""
    start = stream.read(4)
    stream.seek(0)
    for encoding, marks in _BYTE_ORDER_MARKS.items():
        if start.startswith(marks):
            return encoding
    if named or _is_meant_as_utf8(stream):
        return named or "utf-8"
    import chardet  # Imported late, so that `load_tflite` starts fast.

    # chardet scores only the first 16 KB, whatever `max_bytes` is. ASCII reads the same in every
    # code page, so long stretches of it are cut down to their ends, to leave room for the rest.
    # The file's start stays whole, since English with a few curly quotes needs that much context.
    data = stream.read(200) + _LONG_ASCII.sub(rb"\1\2", stream.read())
    stream.seek(0)
    found = chardet.detect(data, max_bytes=len(data), prefer_superset=True, compat_names=False)
    return found["encoding"] or "utf-8"


def _is_meant_as_utf8(stream: IO[bytes]) -> bool:
    """Whether a stream is UTF-8, perhaps damaged: most of what is not ASCII in it is valid UTF-8.

    chardet would rule UTF-8 out for one bad byte, and its second choice garbles every other line.
    """
    not_ascii = invalid = 0
    has_nul = False  # Text has NUL bytes only in UTF-16 and UTF-32.
    blocks = iter(lambda: stream.read(_BLOCK_BYTES), b"")
    for text in codecs.iterdecode(blocks, "utf-8", "replace"):
        not_ascii += len(text) - len(text.encode("ascii", "ignore"))
        invalid += text.count("\ufffd")
        has_nul = has_nul or "\0" in text
    stream.seek(0)
    return 2 * invalid <= not_ascii and not has_nul


def open_text(stream: IO[bytes], encoding: str, newline: str | None = None) -> io.TextIOWrapper:
    """Opens a stream so that bad bytes become surrogates, which `NOT_TEXT` finds line by line.

    A strict decoder would fail while it reads ahead, and so could not tell the bad byte's line.
    """
    return io.TextIOWrapper(stream, encoding, "surrogateescape", newline)
