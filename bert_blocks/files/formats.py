"""Picks the reader for a file."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bert_blocks.files.columns import count_known
from bert_blocks.files.conll import (
    conll_records,
    conllu_records,
    looks_like_conll,
    looks_like_conllu,
)
from bert_blocks.files.decoding import TextFile, stdin_lines
from bert_blocks.files.delimited import delimited_rows
from bert_blocks.files.fasttext import fasttext_records, looks_like_fasttext
from bert_blocks.files.json_files import json_records
from bert_blocks.files.parquet import parquet_records
from bert_blocks.files.projects import opening
from bert_blocks.files.records import Record
from bert_blocks.files.tables import by_position, table_records
from bert_blocks.files.workbook import workbook_rows
from bert_blocks.text.tags import looks_like_tag

_CONLL = (".conll", ".iob", ".bio", ".iob2", ".bioes", ".bmes")
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet")
_SUFFIXES = (*_TABLES, *_JSON, ".conllu", *_CONLL, *opening.SUFFIXES)
# Suffixes that name a split of a data set and not a format, as in eng.testa and names.conll.dev.
_SPLIT = re.compile(r"\.(train(ing)?|trn|dev(el)?|val(id(ation)?)?|eval|test[ab]?|tst)")


def _format_suffix(path: Path) -> str:
    """The suffix that tells the format. A split has that of the suffix before it, or else .txt."""
    if not _SPLIT.fullmatch(suffix := path.suffix.lower()):
        return suffix
    before = Path(path.stem).suffix.lower()
    return before if before in _SUFFIXES else ".txt"


def tidies_text(source: str) -> bool:
    """Whether the format's line ends and leading spaces are tidied, in tasks without offsets."""
    return _format_suffix(Path(source)) in (".csv", ".tsv", ".txt", ".xlsx")


def open_records(
    source: str,
    named: Sequence[str],
    encoding: str | None,
    verbatim: bool = False,
    has_tags: bool = False,
    language: str | None = None,
) -> Iterable[Record]:
    """The file's records. For an assistant's project, they come as a `Project`.

    Args:
        named: The column names that the caller gave.
        verbatim: Whether to leave line ends and leading spaces in cells, for offsets to count.
        has_tags: Whether the task is known to have a tag for each word.
        language: Which of a Dialogflow agent's languages to read.
    """
    if source == "-":
        return _line_records(stdin_lines(encoding), "standard input")
    path = Path(source).expanduser()
    suffix = _format_suffix(path)
    if not path.exists():
        raise FileNotFoundError(f"{path}: there is no such file. Check the path.")
    if path.is_dir() or (path.is_file() and suffix in opening.SUFFIXES):
        return opening.open_project(path, suffix, encoding, language)
    if not path.is_file():
        raise OSError(f'{path} is a pipe or a device. Give a file, or "-" for standard input.')
    if suffix not in _SUFFIXES:
        raise ValueError(
            f"{path}: the name does not tell the format. Save or rename the file as one of "
            f"{', '.join(_SUFFIXES)}."
        )
    if suffix == ".xlsx":
        return table_records(workbook_rows(path, named, verbatim), named)
    if suffix == ".parquet":
        return parquet_records(path)

    file = TextFile.detect(path, encoding)
    if suffix in _JSON:
        return json_records(file, named, is_document=suffix == ".json")
    if suffix == ".csv":
        return _table(file, named, verbatim)
    first = "".join(file.head(1))
    if suffix == ".conllu" or (suffix != ".tsv" and looks_like_conllu(file)):
        return conllu_records(file)
    if suffix in _CONLL:
        return conll_records(file)
    # Excel gives tab-separated files the suffix .txt.
    cells = first.split("\t")
    # One usual name before a tag, as in "Question<tab>O", is a sentence's first word.
    has_header = count_known(cells, named) > (len(cells) > 1 and looks_like_tag(cells[-1].strip()))
    if by_position(named) or (has_header and (len(cells) > 1 or named or suffix == ".tsv")):
        return _table(file, named, verbatim)
    if looks_like_fasttext(file):
        return fasttext_records(file)
    if looks_like_conll(file, has_tags):
        return conll_records(file)
    if suffix == ".tsv" or named or _has_columns(file):
        return _table(file, named, verbatim)
    return _line_records(file, str(path))


def _has_columns(file: TextFile) -> bool:
    """Whether lines of text are really a table: all have tabs, or the first is a CSV header."""
    lines = [line.strip() for line in file.head(100) if line.strip()]
    names = re.split("[,;]", lines[0]) if lines else []
    is_header = len(names) > 1 and count_known(names, ()) > max(1, len(names) / 2)
    return is_header or (len(lines) > 1 and all("\t" in line for line in lines))


def _table(file: TextFile, named: Sequence[str], verbatim: bool) -> Iterator[Record]:
    usual = "," if _format_suffix(Path(file.path.name)) == ".csv" else "\t"
    return table_records(delimited_rows(file, usual, named, verbatim), named)


def _line_records(lines: Iterable[str], name: str) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield Record(f"{name}, line {number}", ("text",), (line.rstrip("\r\n"),))
