"""The files that travel with a graph: a zip archive appended to it, as TFLite's metadata has it."""

import contextlib
import dataclasses
import io
import itertools
import json
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from bert_blocks import checks
from bert_blocks.storage.atomic import PathLike, local_file
from bert_blocks.storage.damage import blaming
from bert_blocks.tasks.shared.labels import label_lists
from bert_blocks.tasks.shared.task import Task
from bert_blocks.text.spans import EntityRule
from bert_blocks.text.tag_grammar import TagGrammar
from bert_blocks.text.tokenizer import Tokenizer

#: Format 2 added files that take text, and format 4 their requests for long texts. There is no 3:
#: the number is shared with .keras files.
FORMAT_VERSION = 4
SETTINGS_FILE = "bert_blocks.json"
TOKENIZER_FILE = "tokenizer.json.xz"
LABELS_FILE = "labels.txt"
_MIB = 2**20
_LARGEST_TOKENIZER = 64 * _MIB  # XLM-R's, of 250,000 tokens, is under a third of this.
_LARGEST_SIZE = 2**31 - 1  # Ids and positions are int32.
_SIZES = [
    "max_length",
    "vocabulary_size",
    "num_segments",
    "longest_input",
    "decoder_start_token_id",
]


@dataclasses.dataclass(frozen=True)
class Settings:
    """What it takes, beside the graph and the tokenizer, to go from text to results."""

    task: str
    #: A list, a dict with a list for each head, or `None`.
    labels: Any
    max_length: int
    options: dict[str, Any]
    vocabulary_size: int
    num_segments: int
    #: The most tokens that the graph takes. Text is cut to `max_length`.
    longest_input: int
    decoder_start_token_id: int = 2
    #: The size of each input, if the graph takes text.
    max_bytes: int | None = None
    #: If the graph takes text and requests, the fields of its tokenizer's `Template`.
    template: dict[str, Any] | None = None
    #: For a classifier, the least familiarity of a text that is accepted.
    threshold: float | None = None
    #: Whether the output `familiarity` is only a stand-in, which decides `accepted` but is not
    #: given in results: the probability of not being the none label.
    rejects_by_class: bool = False
    #: As in `FitRecord`.
    synonyms: dict[str, str] = dataclasses.field(default_factory=dict)
    intent_slots: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    #: For a tagger, what its labels mean, so that programs in other languages need not parse them.
    entity_types: list[str] | None = None
    tags: list[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        for name in [*_SIZES, "max_bytes"] if self.max_bytes is not None else _SIZES:
            checks.check_integer(name, vars(self)[name], minimum=0)
            if vars(self)[name] > _LARGEST_SIZE:
                raise ValueError(f"`{name}` must be at most {_LARGEST_SIZE}.")
        if self.threshold is not None:
            checks.check_weight("threshold", self.threshold)
        if not 0 < self.max_length <= self.longest_input:
            raise ValueError("`max_length` must be from 1 to `longest_input`.")
        if not all(
            isinstance(names, list) and all(isinstance(name, str) for name in names)
            for names in [[self.task], *label_lists(self.labels)]
        ):
            raise TypeError("`task` must be a string, and `labels` a list of strings.")
        texts = [*self.synonyms.values(), *itertools.chain(*self.intent_slots.values())]
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("`synonyms` and `intent_slots` must hold strings.")

    def with_decisions(self, task: Task) -> Self:
        """Adds what the task's model has learnt about turning outputs into results."""
        record, threshold, rule = task.model.fit_record, _threshold(task), task.span_rule
        by_class = task.has_classes and task.model.rejects_by_class
        settings = dataclasses.replace(self, threshold=threshold, rejects_by_class=by_class)
        if not isinstance(rule, EntityRule):
            return settings
        return dataclasses.replace(
            settings,
            synonyms=record.synonyms,
            intent_slots=record.intent_slots if rule.tags_of_intents is not None else {},
            entity_types=rule.types,
            tags=TagGrammar(rule.tags).as_data(),
        )


def _threshold(task: Task) -> float | None:
    """A classifier's threshold as the graph holds it, so that every reader decides alike."""
    return float(np.float32(task.model.threshold)) if task.has_classes else None


def as_lines(labels: list[str]) -> bytes:
    """One label on each line, as TFLite's metadata lists them."""
    return "".join(" ".join(label.splitlines()) + "\n" for label in labels).encode()


def names_as_json(task: Task, max_bytes: int) -> bytes:
    """The content of `NAME.labels.json`: what an app needs beside a file that takes text."""
    types = task.span_rule and task.span_rule.types
    names: dict[str, Any] = {"task": task.name, "max_bytes": max_bytes}
    names["long_text"] = task.options["long_text"]
    names |= {k: v for k, v in {"labels": task.column_labels, "entity_types": types}.items() if v}
    if task.has_classes:
        names["threshold"] = _threshold(task)
    if task.none_label is not None:
        names["none_label"] = task.none_label
    if types and task.model.fit_record.synonyms:
        names["synonyms"] = task.model.fit_record.synonyms
    return json.dumps(names, indent=1).encode() + b"\n"


def are_our_names(content: bytes) -> bool:
    """Whether `names_as_json` gave this, in any release, and nobody has added keys to it."""
    try:
        names = json.loads(content)
    except (ValueError, RecursionError):
        return False
    always, sometimes = {"task", "max_bytes"}, {"long_text", "labels", "entity_types"}
    sometimes |= {"threshold", "none_label", "synonyms"}
    return isinstance(names, dict) and names.keys() - sometimes == always


def text_files(settings: Settings, tokenizer: Tokenizer | None) -> dict[str, bytes]:
    """The archive's entries for the labels and the tokenizer of a file that takes ids."""
    lists = settings.labels if isinstance(settings.labels, dict) else {"labels": settings.labels}
    if settings.options.get("none_label") is not None:  # It is the first head's last label.
        lists = {name: labels if name == "slots" else labels[:-1] for name, labels in lists.items()}
    files = {f"{name}.txt": as_lines(labels) for name, labels in lists.items() if labels}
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
        "tokenizer": tokenizer and _tokenizer_arguments(tokenizer),
        "graph_size": len(graph),
        "graph_crc32": zlib.crc32(graph),
    }
    files = {SETTINGS_FILE: json.dumps(record, indent=1, default=_python_number).encode(), **files}
    with path.open("wb") as file:
        file.write(graph)
        with zipfile.ZipFile(file, "w") as archive:  # MediaPipe refuses a compressed archive.
            for name, data in files.items():
                archive.writestr(zipfile.ZipInfo(name), data)


def _tokenizer_arguments(tokenizer: Tokenizer) -> dict[str, object]:
    return {
        "special_tokens": tokenizer.special_tokens,
        "keep": tokenizer.keep,
        "allow_unreadable": tokenizer.allow_unreadable,
        "learnt_tokens": tokenizer.learnt_tokens,
    }


def _python_number(number: np.generic) -> object:
    return number.item()  # An option may have been given as a NumPy scalar.


def as_damage(path: PathLike) -> contextlib.AbstractContextManager[None]:
    """Turns any error inside the block into a `ValueError` that blames the file."""
    return blaming(f"{path} is damaged or was edited", "Copy or export it again.")


def read(path: PathLike) -> tuple[bytes, Settings, Tokenizer | None]:
    """Checks a file, and returns its content, and the settings and tokenizer packed in it."""
    with local_file(path) as local:
        with local.open("rb") as file:
            if file.read(8)[4:] != b"TFL3":
                raise ValueError(
                    f"{path} is not a TFLite file. Pass one that `export_tflite` wrote."
                )
        content = local.read_bytes()
    if content.rfind(SETTINGS_FILE.encode()) < 0:  # The archive is at the end, so search back.
        raise ValueError(
            f"{path} was not written by `export_tflite`, or has been cut short: it names no task "
            "or tokenizer. Export it again, or run it with `ai_edge_litert` itself."
        )
    with as_damage(path):
        archive = zipfile.ZipFile(io.BytesIO(content))
        record = json.loads(_stored(archive, SETTINGS_FILE))
        checks.check_integer("format_version", version := record.pop("format_version"))
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this keras_bert_blocks reads up to "
            f"{FORMAT_VERSION}. Upgrade it."
        )
    with as_damage(path), ThreadPoolExecutor(1) as thread:
        # A large graph's checksum takes about as long as unpacking the tokenizer, so they overlap.
        checksum = thread.submit(zlib.crc32, memoryview(content)[: record.pop("graph_size")])
        expected, arguments = record.pop("graph_crc32"), record.pop("tokenizer")
        settings, tokenizer = Settings(**record), None
        if arguments is not None:
            # A real tokenizer is smaller than its token table, so the file's size bounds it.
            limit = min(4 * _MIB + 16 * len(content), _LARGEST_TOKENIZER)
            text = _unpack(_stored(archive, TOKENIZER_FILE), limit)
            backend = tokenizers.Tokenizer.from_buffer(text)
            tokenizer = Tokenizer(backend, max_length=settings.max_length, **arguments)
        if checksum.result() != expected:  # LiteRT would run altered weights without a word.
            raise ValueError("the graph's checksum is wrong")
        return content, settings, tokenizer


def _stored(archive: zipfile.ZipFile, name: str) -> bytes:
    """Reads an entry. A compressed one is refused, since it could expand without limit."""
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name} has been compressed")
    return archive.read(name)


def _unpack(packed: bytes, limit: int) -> bytes:
    import lzma

    decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=2 * _LARGEST_TOKENIZER)
    text = decompressor.decompress(packed, max_length=limit)
    if len(text) == limit:
        raise ValueError(f"its tokenizer expands to over {limit // _MIB} MiB")
    if not decompressor.eof:
        raise ValueError("its tokenizer has been cut short")
    return text
