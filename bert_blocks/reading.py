"""Reads a data file for a task, or finds the task that the file suits."""

import codecs
import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from bert_blocks.batches.rows import Nest
from bert_blocks.checks import announce
from bert_blocks.files import sheets
from bert_blocks.files.columns import NAME_LABEL, SPANS, Columns, holds_words
from bert_blocks.files.examples import Examples, with_negatives
from bert_blocks.files.formats import open_records, tidies_text
from bert_blocks.files.label_studio import annotated_records
from bert_blocks.files.offsets import has_no_spans
from bert_blocks.files.projects.project import Project
from bert_blocks.files.records import Record, listing, show, spelling
from bert_blocks.files.slot_cells import MARKED, SlotCells, without_markup
from bert_blocks.files.value_lists import add_lists
from bert_blocks.files.values import as_list, as_text, as_texts, is_blank
from bert_blocks.tasks import (
    TASKS,
    ClassificationTask,
    FeaturesTask,
    IntentSlotsTask,
    TaggingTask,
    Task,
)
from bert_blocks.tasks.shared.joining import joined
from bert_blocks.tasks.shared.labels import label_lists
from bert_blocks.tasks.shared.whole_text import WholeTextTask
from bert_blocks.text.tags import TagScheme

Rules = type[Task]  # Reading needs only a task's class methods, those of `FileRules`.
_UNKNOWN = WholeTextTask  # Until the file shows its task, it is read as texts that may have labels.
# What a task becomes when the texts mark slots, and the reverse.
_WITH_SLOTS: dict[Rules, Rules] = {FeaturesTask: TaggingTask, ClassificationTask: IntentSlotsTask}
_WITHOUT_SLOTS = {with_slots: without for without, with_slots in _WITH_SLOTS.items()}


def read_examples(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    task: str | None = None,
    text: str | Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    encoding: str | None = None,
    markup: bool | None = None,
    lists: str | os.PathLike[str] | None = None,
    language: str | None = None,
) -> Examples:
    """Reads a table, JSON, CoNLL or text file, a labelling tool's export or an assistant's project.

    The formats are CSV, TSV, xlsx, Parquet, JSON Lines, JSON (also as SQuAD, pandas, Label Studio
    and doccano write it), CoNLL, CoNLL-U, fastText and one text on each line. The projects are
    Rasa's, Dialogflow's, Snips's and the tag-and-patterns JSON of tutorials.

    Args:
        path: The file, a project's folder, or "-" for one text on each line of standard input.
            Several are read as one, such as the examples and a sheet from `bert-blocks suggest`.
        task: The task to read the targets for. By default, the one that the data suits.
        text: The text column, or two columns for pairs. By default it is found by its name.
            Without a header, the columns are named "column 1", "column 2" and so on.
        label: The label column, several 0/1 columns for `multi_label`, or those of the intents
            and the slots for `intent_slots`.
        encoding: A text file's encoding, such as "cp1251". By default it is detected.
        markup: Whether the texts mark slots, as in "fly to [New York](city)". By default the file
            as a whole decides. Links and code stay text.
        lists: A file of the slots' values and synonyms: a table with the columns slot, value and
            synonyms, or a project.
        language: Which of a Dialogflow agent's languages to read, or "all". By default its first.

    Raises:
        ValueError: The file is malformed or ambiguous. The message names the line and the cause.
        OSError: The file cannot be opened.
        ImportError: The file is Parquet, and pyarrow is not installed.

    Example:
        examples = read_examples("reviews.csv")
        model = build_bert("albert-base", task=examples.task, labels=examples.labels)
        model.fit(examples.inputs, examples.targets)
    """
    paths: list[Nest] = list(path) if isinstance(path, list | tuple) and path else [path]
    parts = [_read_one(paths[0], task, text, label, encoding, markup, lists, language)]
    for other in paths[1:]:
        if _is_sheet(other):
            # The first file's task is named, since a sheet's few labels may look like numbers.
            has_slots = parts[0].task == IntentSlotsTask.name and markup is not False
            own_task = None if parts[0].task == IntentSlotsTask.name else parts[0].task
            parts.append(_read_one(other, own_task, sheets.TEXT, sheets.LABEL, None, has_slots))
        else:
            parts.append(_read_one(other, task, text, label, encoding, markup, None, language))
    return parts[0] if len(parts) == 1 else joined(parts, list(map(str, paths)))


def _is_sheet(path: str | os.PathLike[str]) -> bool:
    """Whether `suggest` wrote it. Then it has its own columns, whatever the first file's are."""
    with contextlib.suppress(ValueError):  # Reading it as any other file will say what is wrong.
        records = _without_warnings(partial(_open, os.fspath(path), _UNKNOWN, [], None, None))
        return any(map(sheets.is_sheet, islice(records, 1)))
    return False


def _read_one(
    path: str | os.PathLike[str],
    task: str | None,
    text: str | Sequence[str] | None,
    label: str | Sequence[str] | None,
    encoding: str | None = None,
    markup: bool | None = None,
    lists: str | os.PathLike[str] | None = None,
    language: str | None = None,
) -> Examples:
    source, given, text = _check_arguments(path, task, text, encoding, markup)
    label = _names("label", label)
    if len(label) > 1 and given and given.is_labelled and not given.takes_label_columns:
        raise ValueError(
            f"label names {len(label)} columns, {listing(label)}, but task {task!r} takes one. "
            'Name one, or set task to "multi_label".'
        )
    named, is_guess = [*text, *label], not (given or label)
    opened = _open(source, given or _UNKNOWN, named, encoding, language)
    project = opened if isinstance(opened, Project) else Project(source, may_have_markup=True)
    if not (records := list(opened)):
        raise ValueError(f"{source}: there are no examples in it. Check the path and the file.")
    is_sheet = sheets.is_sheet(records[0])
    records = sheets.filled_rows(records, source) if is_sheet else records

    # JSON records may differ, and the first need not have every field.
    names = dict.fromkeys(name for record in records for name in record.names)
    columns = Columns(source, list(names))
    annotated = list(dict.fromkeys(name for record in records for name in record.annotated))
    if not label and annotated and (given or _UNKNOWN).is_labelled:
        if len(annotated) > 1:
            raise columns.error(f"{listing(annotated)} were all annotated", NAME_LABEL)
        label = annotated
    text = (given or _UNKNOWN).text_columns(columns, text, label or annotated, to_learn=True)

    slots = SlotCells(records, columns, text, label)
    takes_slots = given.takes_words if given else None
    is_marked = project.may_have_markup and slots.has_markup(markup, takes_slots)
    # The labels are found as if the file had no slots, unless a column gives their offsets.
    idle = slots.idle_columns(is_marked)
    adds_slots = bool(is_marked or (idle and takes_slots)) and not slots.offsets
    columns = Columns(source, [name for name in names if name not in idle])
    label = [name for name in label if spelling(name) not in map(spelling, idle)]
    sought = _WITHOUT_SLOTS.get(given, given) if given and adds_slots else given
    found, label, records = _find_labels(sought, records, columns, text, label)
    if adds_slots:
        found = given or _WITH_SLOTS.get(found, found)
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
            records = list(_open(source, found, named, encoding, language))
            records = sheets.filled_rows(records, source) if is_sheet else records
            if len(label) == 1:
                has_lists = found.has_list_targets and not adds_slots
                records = annotated_records(records, label[0], has_lists)
    if is_marked:
        slots.move_markup(records, project, trusted=bool(markup))
        if not found.takes_words and not markup:
            _warn_of_unused_markup(source, found)
    is_labelled = bool(label) or (is_marked and found is TaggingTask)
    if adds_slots and found.takes_words and is_labelled:
        label = [*label, MARKED]

    inputs = list(map(_input_reader(records[0], text, found), records))
    if negatives:
        inputs = list(map(with_negatives, inputs, (as_texts(r, negatives) for r in records)))
    targets, labels = found.read_columns(records, label, inputs) if label else (None, None)
    if empty := [r for r in records if any(is_blank(r[column]) for column in text)]:
        announce(
            f"{empty[0].where}: the text is empty ({len(empty)} such rows in all). "
            "They are kept; fill them in or remove them."
        )
    if lists is not None:
        add_lists(os.fspath(lists), encoding, language, project)
    values, synonyms = project.finish(_slot_names(found, labels) if project.has_lists else [])
    none_label = project.none_label if found in (ClassificationTask, IntentSlotsTask) else None
    return Examples(inputs, targets, labels, found.name, values, synonyms, none_label)


def iter_inputs(
    path: str | os.PathLike[str],
    *,
    task: str | None = None,
    text: str | Sequence[str] | None = None,
    encoding: str | None = None,
    markup: bool | None = None,
    language: str | None = None,
) -> Iterator[Any]:
    """Yields a file's inputs one at a time, and ignores its labels.

    The arguments are those of `read_examples`. Memory use is constant, except for xlsx and
    `.json` files and assistants' projects, and while a code page is detected. An empty file yields
    nothing. Markup is taken out only where it clearly is markup, and is never an error.

    Example:
        for text in iter_inputs("reviews.csv", text="review"):
            print(model.classify(text).label)
    """
    return (row.input for row in iter_rows(path, task, text, encoding, markup, language))


class Row(NamedTuple):
    """An input, the record that it was read from, and the columns that it was read from."""

    input: Any
    record: Record
    columns: list[str]


def iter_rows(
    path: str | os.PathLike[str],
    task: str | None,
    text: str | Sequence[str] | None,
    encoding: str | None,
    markup: bool | None,
    language: str | None,
) -> Iterator[Row]:
    """As `iter_inputs`, for a caller that needs the other columns too."""
    source, given, named = _check_arguments(path, task, text, encoding, markup)

    def reopen(rules: Rules) -> Iterator[Record]:
        return _without_warnings(partial(_open, source, rules, named, encoding, language))

    opened = _open(source, given or _UNKNOWN, named, encoding, language)
    if isinstance(opened, Project) and not opened.may_have_markup:
        markup = False
    elif source == "-":  # It cannot be read twice, to see whether all its texts show markup.
        markup = bool(markup)
    return _stream(iter(opened), reopen, source, given, named, markup)


def _stream(
    records: Iterator[Record],
    reopen: Callable[[Rules], Iterator[Record]],
    source: str,
    task: Rules | None,
    named: list[str],
    markup: bool | None,
) -> Iterator[Row]:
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
            records = reopen(task)
            first = next(records)
    read = _input_reader(first, text, task)
    records = chain([first], records)
    if markup is not False and len(text) == 1:
        records = without_markup(records, partial(reopen, task), columns, text[0], bool(markup))
    yield from (Row(read(record), record, text) for record in records)


def _open(
    source: str, task: Rules, named: list[str], encoding: str | None, language: str | None
) -> Iterable[Record]:
    return open_records(source, named, encoding, task.has_offsets, task.takes_words, language)


def _without_warnings(open_again: Callable[[], Iterable[Record]]) -> Iterator[Record]:
    """Opens a file a second time. The first has already warned of its encoding and its header."""
    with warnings.catch_warnings(action="ignore"):
        records = iter(open_again())
        first = list(islice(records, 1))
    return chain(first, records)


def _find_labels(
    task: Rules | None, records: list[Record], columns: Columns, text: list[str], named: list[str]
) -> tuple[Rules, list[str], list[Record]]:
    """The task, its label columns, and the records that were annotated."""
    # A row without slots may leave its cell blank, which would not show what the column holds.
    filled = (r for r in records if not any(has_no_spans(r, column) for column in named))
    known = task or _task_of_inputs(next(filled, records[0]), columns, text, named)
    label = _label_columns(known or _UNKNOWN, records, columns, text, named)
    if len(label) == 1:
        records = annotated_records(records, label[0], (known or _UNKNOWN).has_list_targets)
        known = known or _last_task(lambda task: task.suits_labels(records, label[0]))
    return known or FeaturesTask, label, records


def _warn_of_unused_markup(source: str, task: Rules) -> None:
    announce(
        f"{source}: the texts mark slots, which the task {task.name!r} does not learn. The markup "
        "is taken out. To keep it, set markup=False (--no-markup on the command line)."
    )


def _slot_names(task: Rules, labels: object) -> list[str]:
    """The types of entity among a file's labels."""
    if not task.takes_words or not labels:
        return []
    return list(TagScheme(tuple(label_lists(labels)[-1])).types)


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
    markup: bool | None,
) -> tuple[str, Rules | None, list[str]]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {show(path)}.")
    if task not in (None, "auto", *TASKS):
        raise ValueError(f"task must be one of {listing(TASKS)}, got {show(task)}.")
    if not isinstance(markup, bool | None):
        raise TypeError(f"markup must be True, False or None, got {show(markup)}.")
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
