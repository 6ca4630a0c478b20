"""The files that travel with a graph: a zip archive appended to it, as TFLite's metadata has it."""

import dataclasses
import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import tokenizers

from keras_bert_blocks.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
SETTINGS_FILE = "bert_blocks.json"
TOKENIZER_FILE = "tokenizer.json.xz"
LABELS_FILE = "labels.txt"


@dataclasses.dataclass(frozen=True)
class Settings:
    """What it takes, beside the graph and the tokenizer, to go from text to results."""

    task: str
    labels: list[str] | None
    max_length: int
    options: dict[str, Any]
    vocabulary_size: int
    num_segments: int
    #: The most tokens that the graph takes. Text is cut to `max_length`.
    longest_input: int
    decoder_start_token_id: int = 2


def text_files(settings: Settings, tokenizer: Tokenizer | None) -> dict[str, bytes]:
    files = {}
    if settings.labels:
        lines = [" ".join(label.splitlines()) for label in settings.labels]
        files[LABELS_FILE] = "".join(f"{line}\n" for line in lines).encode()
    if tokenizer is not None:
        import lzma  # Some builds of Python lack it, and the rest of the package works there.

        files[TOKENIZER_FILE] = lzma.compress(tokenizer.backend.to_str().encode())
    return files


def write(
    path: Path,
    graph: bytes,
    files: dict[str, bytes],
    settings: Settings,
    tokenizer: Tokenizer | None,
) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        **dataclasses.asdict(settings),
        "tokenizer": tokenizer
        and {"special_tokens": tokenizer.special_tokens, "keep": tokenizer.keep},
        "graph_size": len(graph),
        "graph_crc32": zlib.crc32(graph),
    }
    files = {SETTINGS_FILE: json.dumps(record, indent=1, default=_plain).encode(), **files}
    with path.open("wb") as file:
        file.write(graph)
        with zipfile.ZipFile(file, "w") as archive:  # MediaPipe refuses a compressed archive.
            for name, data in files.items():
                archive.writestr(zipfile.ZipInfo(name), data)


def _plain(number: Any) -> Any:
    return number.item()  # An option may have been given as a NumPy scalar.


def read(path: Path) -> tuple[bytes, Settings, Tokenizer | None]:
    """Returns the file's content and what `write` was given."""
    try:
        return _read(path, path.read_bytes())
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged or was edited. Copy or export it again.") from error


def _read(path: Path, content: bytes) -> tuple[bytes, Settings, Tokenizer | None]:
    if content[4:8] != b"TFL3":
        raise ValueError(f"{path} is not a TFLite file. Pass one that `export_tflite` wrote.")
    damaged = f"{path} is damaged or was edited. Copy or export it again."
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            files = {
                entry.filename: archive.read(entry)
                for entry in archive.infolist()
                if entry.compress_type == zipfile.ZIP_STORED  # As `write` leaves them.
            }
    except (zipfile.BadZipFile, OSError, RuntimeError, ValueError, EOFError) as error:
        if SETTINGS_FILE.encode() in content:
            raise ValueError(damaged) from error
        files = {}
    if SETTINGS_FILE not in files:
        raise ValueError(
            f"{path} was not written by `export_tflite`, or has been cut short: it names no task "
            "or tokenizer. Export it again, or run it with `ai_edge_litert` itself."
        )
    record = json.loads(files[SETTINGS_FILE])
    if (version := record.pop("format_version")) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this keras_bert_blocks reads up to "
            f"{FORMAT_VERSION}. Upgrade it."
        )
    # LiteRT would run altered weights without a word.
    if zlib.crc32(memoryview(content)[: record.pop("graph_size")]) != record.pop("graph_crc32"):
        raise ValueError(damaged)
    tokenizer = None
    if (arguments := record.pop("tokenizer")) is not None:
        if TOKENIZER_FILE not in files:
            raise ValueError(damaged)
        import lzma

        backend = tokenizers.Tokenizer.from_buffer(lzma.decompress(files[TOKENIZER_FILE]))
        tokenizer = Tokenizer(backend, max_length=record["max_length"], **arguments)
    return content, Settings(**record), tokenizer
