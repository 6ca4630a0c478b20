"""Reads a data file for a task, or finds the task that the file suits."""

import codecs
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from bert_blocks.checks import announce
from bert_blocks.files.columns import NAME_LABEL, SPANS, Columns, holds_words
from bert_blocks.files.examples import Examples, with_negatives
from bert_blocks.files.formats import open_records, tidies_text
from bert_blocks.files.label_studio import annotated_records
from bert_blocks.files.records import Record, listing, show
from bert_blocks.files.values import as_list, as_text, as_texts, is_blank
from bert_blocks.tasks import TASKS, FeaturesTask, TaggingTask, Task
from bert_blocks.tasks.shared.whole_text import WholeTextTask

Rules = type[Task]  # Reading needs only a task's class methods, those of `FileRules`.
_UNKNOWN = WholeTextTask  # Until the file shows its task, it is read as texts that may have labels.


def read_examples(
    path: str | os.PathLike[str],
    *,
    task: str | None = None,
    text: str | Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    encoding: str | None = None,
) -> Examples:
    """Reads a table, JSON, CoNLL or plain text file, or a labelling tool's export.

    The formats are CSV, TSV, xlsx, Parquet, JSON Lines, JSON (also as SQuAD, pandas, Label Studio
    and doccano write it), CoNLL, CoNLL-U, fastText and one text on each line.

    Args:
        path: The file, or "-" for one text on each line of standard input.
        task: The task to read the targets for. By default, the one that the data suits.
        text: The text column, or two columns for pairs. By default it is found by its name.
            Without a header, the columns are named "column 1", "column 2" and so on.
        label: The label column, several 0/1 columns for `multi_label`, or those of the intents
            and the slots for `intent_slots`.
        encoding: A text file's encoding, such as "cp1251". By default it is detected.

    Raises:
        ValueError: The file is malformed or ambiguous. The message names the line and the cause.
        OSError: The file cannot be opened.
        ImportError: The file is Parquet, and pyarrow is not installed.

    Example:
        examples = read_examples("reviews.csv")
        model = build_bert("albert-base", task=examples.task, labels=examples.labels)
        model.fit(examples.inputs, examples.targets)
    """
    source, given, text = _check_arguments(path, task, text, encoding)
    label = _names("label", label)
    if len(label) > 1 and given and given.is_labelled and not given.takes_label_columns:
        raise ValueError(
            f"label names {len(label)} columns, {listing(label)}, but task {task!r} takes one. "
            'Name one, or set task to "multi_label".'
        )
    named, is_guess = [*text, *label], not (given or label)
    records = list(_open(source, given or _UNKNOWN, named, encoding))
    if not records:
        raise ValueError(f"{source}: there are no examples in it. Check the path and the file.")

    # JSON records may differ, and the first need not have every field.
    names = dict.fromkeys(name for record in records for name in record.names)
    columns = Columns(source, list(names))
    annotated = list(dict.fromkeys(name for record in records for name in record.annotated))
    if not label and annotated and (given or _UNKNOWN).is_labelled:
        if len(annotated) > 1:
            raise columns.error(f"{listing(annotated)} were all annotated", NAME_LABEL)
        label = annotated
    text = (given or _UNKNOWN).text_columns(columns, text, label or annotated, to_learn=True)
    known = given or _task_of_inputs(records[0], columns, text, label)
    label = _label_columns(known or _UNKNOWN, records, columns, text, label)
    if len(label) == 1:
        records = annotated_records(records, label[0], (known or _UNKNOWN).has_list_targets)
        known = known or _last_task(lambda task: task.suits_labels(records, label[0]))
    found = known or FeaturesTask
    if not given:
        found.text_columns(columns, text, label, to_learn=True)  # Checks the number of texts.
    # Negatives are also kept if no task was given, since the caller may go on to build an embedder.
    keeps_negatives = not label and (found.takes_negatives or not given)
    negatives = columns.negatives(text) if keeps_negatives else []
    if not negatives:
        columns.warn_of_negatives(text, label)
    if is_guess:
        columns.warn_of_slots(text, label)
    if not given and _needs_verbatim(source, found, records[0], text):
        with warnings.catch_warnings(action="ignore"):  # The first reading has warned already.
            records = list(_open(source, found, named, encoding))
            if len(label) == 1:
                records = annotated_records(records, label[0], found.has_list_targets)

    inputs = list(map(_input_reader(records[0], text, found), records))
    if negatives:
        inputs = list(map(with_negatives, inputs, (as_texts(r, negatives) for r in records)))
    targets, labels = found.read_columns(records, label, inputs) if label else (None, None)
    if empty := [r for r in records if any(is_blank(r[column]) for column in text)]:
        announce(
            f"{empty[0].where}: the text is empty ({len(empty)} such rows in all). "
            "They are kept; fill them in or remove them."
        )
    return Examples(inputs, targets, labels, found.name)


def iter_inputs(
    path: str | os.PathLike[str],
    *,
    task: str | None = None,
    text: str | Sequence[str] | None = None,
    encoding: str | None = None,
) -> Iterator[Any]:
    """Yields a file's inputs one at a time, and ignores its labels.

    The arguments are those of `read_examples`. Memory use is constant, except for xlsx and
    `.json` files, and while a code page is detected. An empty file yields nothing.

    Example:
        for text in iter_inputs("reviews.csv", text="review"):
            print(model.classify(text).label)
    """
    source, given, names = _check_arguments(path, task, text, encoding)
    records = _open(source, given or _UNKNOWN, names, encoding)
    return _stream(records, source, given, names, encoding)


def _stream(
    records: Iterator[Record],
    source: str,
    task: Rules | None,
    named: list[str],
    encoding: str | None,
) -> Iterator[Any]:
    first = next(records, None)
    if first is None:
        return
    columns = Columns(source, first.names)
    text = (task or _UNKNOWN).text_columns(columns, named, first.annotated, to_learn=False)
    if task is None:
        task = _task_of_inputs(first, columns, text, ())
        if task is None and len(text) == 1 and SPANS & columns.names.keys():
            task = TaggingTask
        if _needs_verbatim(source, task := task or _UNKNOWN, first, text):
            with warnings.catch_warnings(action="ignore"):  # The first reading has warned already.
                records = _open(source, task, named, encoding)
                first = next(records)
    yield from map(_input_reader(first, text, task), chain([first], records))


def _open(source: str, task: Rules, named: list[str], encoding: str | None) -> Iterator[Record]:
    return open_records(source, named, encoding, task.has_offsets, task.takes_words)


def _needs_verbatim(source: str, task: Rules, first: Record, text: Sequence[str]) -> bool:
    """Whether offsets point into text that was tidied before the task was known."""
    return task.has_offsets and tidies_text(source) and not holds_words(first, text)


def _last_task(suits: Callable[[Rules], bool]) -> Rules | None:
    """The last task in `TASKS` that suits, since the more special ones are listed later."""
    return next(filter(suits, reversed(TASKS.values())), None)


def _task_of_inputs(
    first: Record, columns: Columns, text: Sequence[str], label: Sequence[str]
) -> Rules | None:
    def suits(task: Rules) -> bool:
        can_read = len(label) < 2 or task.takes_label_columns
        return can_read and task.suits_inputs(first, columns, text, label)

    return _last_task(suits)


def _label_columns(
    task: Rules, records: list[Record], columns: Columns, text: list[str], named: list[str]
) -> list[str]:
    found = task.label_columns(columns, text, named)
    # Test sets often keep the label column and leave it empty.
    return [name for name in found if named or not all(is_blank(r.get(name)) for r in records)]


def _input_reader(first: Record, text: Sequence[str], task: Rules) -> Callable[[Record], Any]:
    is_words = holds_words(first, text)

    def read(record: Record) -> Any:
        if is_words:
            words = [as_text(record, text[0], word) for word in as_list(record, text[0], "words")]
            return words if task.takes_words else " ".join(words)
        texts = [as_text(record, column, record[column]) for column in text]
        return tuple(texts) if len(texts) == 2 else texts[0]

    return read


def _names(argument: str, value: str | Sequence[str] | None) -> list[str]:
    names = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a column name or a list of names, got {show(value)}.")
    return list(names)


def _check_arguments(
    path: str | os.PathLike[str],
    task: str | None,
    text: str | Sequence[str] | None,
    encoding: str | None,
) -> tuple[str, Rules | None, list[str]]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {show(path)}.")
    if task not in (None, "auto", *TASKS):
        raise ValueError(f"task must be one of {listing(TASKS)}, got {show(task)}.")
    names = _names("text", text)
    if len(names) > 2:
        raise ValueError(f"text must name one column, or two for pairs, got {listing(names)}.")
    try:
        "".encode(codecs.lookup(encoding or "utf-8").name)
    except LookupError:
        raise ValueError(
            f'encoding must be a text encoding such as "utf-8" or "cp1251", got {show(encoding)}.'
        ) from None
    return os.fspath(path), TASKS.get(task or "auto"), names
