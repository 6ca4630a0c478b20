"""Picks the reader for a file."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from keras_bert_blocks.data.readers.columns import count_known
from keras_bert_blocks.data.readers.conll import conll_records, looks_like_conll
from keras_bert_blocks.data.readers.decoding import TextFile, stdin_lines
from keras_bert_blocks.data.readers.delimited import delimited_rows
from keras_bert_blocks.data.readers.json_files import json_records
from keras_bert_blocks.data.readers.records import Record
from keras_bert_blocks.data.readers.tables import table_records
from keras_bert_blocks.data.readers.workbook import workbook_rows

_CONLL = (".conll", ".iob", ".bio")
_JSON = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", *_JSON, *_CONLL)

WITH_OFFSETS = ("token_classification", "question_answering")


def tidies_text(source: str) -> bool:
    """Whether the format's line ends and leading spaces are tidied, in tasks without offsets."""
    return Path(source).suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx")


def open_records(
    source: str, task: str | None, named: Sequence[str], encoding: str | None
) -> Iterator[Record]:
    """The file's records. `named` are the column names that the caller gave."""
    if source == "-":
        return _line_records(stdin_lines(encoding), "standard input")
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(f"{path}: there is no such file. Check the path.")
    if not path.is_file():
        raise OSError(f'{path} is a folder or a pipe. Give a file, or "-" for standard input.')
    if suffix not in _SUFFIXES:
        raise ValueError(
            f"{path}: the name does not tell the format. Save or rename the file as one of "
            f"{', '.join(_SUFFIXES)}."
        )
    verbatim = task in WITH_OFFSETS
    if suffix == ".xlsx":
        return table_records(workbook_rows(path, named, verbatim), named)

    file = TextFile.detect(path, encoding)
    if suffix in _JSON:
        return json_records(file)
    first = "".join(file.head(1)).split("\t")
    has_header = count_known(first, named) > 0
    if suffix in _CONLL:
        return conll_records(file)
    # Excel gives tab-separated files the suffix .txt.
    if suffix == ".csv" or (has_header and (len(first) > 1 or named or suffix == ".tsv")):
        return _table(file, named, verbatim)
    if looks_like_conll(file, task):
        return conll_records(file)
    if suffix == ".tsv" or named:
        return _table(file, named, verbatim)
    return _line_records(file, str(path))


def _table(file: TextFile, named: Sequence[str], verbatim: bool) -> Iterator[Record]:
    usual = "," if file.path.suffix.lower() == ".csv" else "\t"
    return table_records(delimited_rows(file, usual, named, verbatim), named)


def _line_records(lines: Iterable[str], name: str) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield Record(f"{name}, line {number}", ("text",), (line.rstrip("\r\n"),))
