"""The subcommands that lead to a model's next version: `suggest` and `compare`."""

import argparse
import itertools
from pathlib import Path
from typing import TextIO

from bert_blocks import checks
from bert_blocks.cli.common import choose_none_label, read, reading_options, say, show
from bert_blocks.comparing import compare as compare_tasks
from bert_blocks.files import sheets
from bert_blocks.files.columns import Columns
from bert_blocks.files.examples import Examples
from bert_blocks.files.records import listing
from bert_blocks.files.writers import Record, write_json_lines, write_table
from bert_blocks.reading import iter_inputs, iter_rows
from bert_blocks.storage.atomic import atomic_path, check_destination
from bert_blocks.tasks import FeaturesTask, Task
from bert_blocks.tasks.classification import ClassifiesTexts
from bert_blocks.tasks.intent_slots import Parse
from bert_blocks.tasks.shared.suggesting import Suggestion
from bert_blocks.text.inputs import SURROGATES


def check_sheet(arguments: argparse.Namespace) -> None:
    """Is called before the model loads, which takes seconds."""
    checks.check_integer("--count", arguments.count)
    if arguments.output is None:
        return
    if Path(arguments.output).suffix not in (".csv", ".tsv"):
        raise ValueError(f"--output must be a .csv or .tsv file. Received: {arguments.output}")
    if Path(check_destination(arguments.output)).exists():
        raise FileExistsError(f"{arguments.output} exists, and may hold labels. Name a new file.")


def suggest(task: Task, arguments: argparse.Namespace, results: TextIO) -> None:
    if not isinstance(task, ClassifiesTexts):
        raise ValueError(f"`suggest` is for classifiers and intents. This task is {task.name!r}.")
    inputs = iter_inputs(arguments.data, task="classification", **reading_options(arguments))
    texts = [SURROGATES.sub("\ufffd", x) if isinstance(x, str) else x for x in inputs]
    if arguments.model.endswith(".tflite"):
        say("A .tflite file may suggest texts that it was trained on. Its .keras file would not.")
    chosen = task.suggestions(texts, arguments.count)
    guesses = task.records([texts[each.number] for each in chosen], None)
    rows = [_row(texts[x.number], guess, x) for x, guess in zip(chosen, guesses, strict=True)]
    if not rows:
        raise ValueError(f"{arguments.data} has no text that the model has not been trained on.")
    if arguments.output is None:
        (write_json_lines if arguments.json else write_table)([rows], results)
        return
    # Without the byte order mark, Excel reads the file in the system's own code page.
    with (
        atomic_path(arguments.output) as path,
        path.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        write_table([rows], file, "\t" if arguments.output.endswith(".tsv") else ",")
    say(f"Fill in the column {sheets.LABEL!r}, then give `train` this sheet beside your examples.")
    show(
        {"saved": arguments.output, "texts": len(texts), "suggested": len(rows)}, arguments, results
    )


def _row(text: str, guess: Parse, suggestion: Suggestion) -> Record:
    if isinstance(guess, Parse):
        spans = [(x.start, x.end, x.label) for x in guess.entities if guess.accepted]
        text = sheets.with_markup(text, spans)
    if suggestion.group:
        why = "group {}: {} similar messages were turned away".format(*suggestion.group)
    elif guess.accepted:
        rival = sorted(guess.scores, key=guess.scores.__getitem__)[-2]
        why = f"{guess.score:.0%} sure; or {rival}, {guess.scores[rival]:.0%}"
    else:
        why = "turned away"
    return dict(zip(sheets.COLUMNS, (text, "", guess.label, why), strict=True))


def compare(old: Task, new: Task, arguments: argparse.Namespace, results: TextIO) -> None:
    examples = _read_for(old, new, arguments)
    if arguments.fail_on_regression and examples.targets is None:
        raise ValueError(f"--fail-on-regression needs labels, and {arguments.data} has none.")
    none_label = arguments.none_label and choose_none_label(arguments, examples)
    none_label = none_label or new.none_label or old.none_label or examples.none_label
    _check_labels(old, new, examples, none_label)
    figures = compare_tasks(old, new, examples, none_label)
    show(figures, arguments, results)
    if arguments.fail_on_regression and figures["broken_count"] > figures["fixed_count"]:
        results.flush()
        broken = checks.counted(figures["broken_count"], "message")
        raise ValueError(
            f"The new model is worse: it breaks {broken} and fixes {figures['fixed_count']:,}."
        )


def _read_for(old: Task, new: Task, arguments: argparse.Namespace) -> Examples:
    """A file of intents is read as it is, since it need not mark any slots."""
    if old.has_classes and not (arguments.label or _names_its_labels(arguments)):
        inputs = iter_inputs(arguments.data, task="classification", **reading_options(arguments))
        return Examples(list(inputs), None, None, FeaturesTask.name)
    found = read(arguments.data, None if old.has_classes else old.name, arguments)
    suits = ("classification", "intent_slots") if new.has_classes else (new.name, "intent_slots")
    if found.targets is None or found.task in (old.name, *suits):
        return found
    return read(arguments.data, "classification", arguments)  # Its labels may look like numbers.


def _names_its_labels(arguments: argparse.Namespace) -> bool:
    """A log's other column, such as a time, must not be taken for the labels."""
    first = next(iter_rows(arguments.data, None, **reading_options(arguments)), None)
    return first is None or Columns(arguments.data, first.record.names).has_label(first.columns)


def _check_labels(old: Task, new: Task, examples: Examples, none_label: str | None) -> None:
    if not (old.has_classes and new.has_classes and examples.targets):
        return
    given = examples.labels["intents"] if isinstance(examples.labels, dict) else examples.labels
    known = {*itertools.chain(old.labels, new.labels), none_label}
    if known.isdisjoint(given):
        raise ValueError(
            f"Neither model has any of the data's labels, such as {given[0]!r}. Theirs are "
            f"{listing(new.labels)}."
        )
    if unknown := [label for label in given if label not in known]:
        checks.announce(
            f"Neither model has the label {unknown[0]!r}, so both get its messages wrong. If those "
            "are to be turned away, name it with --none-label."
        )
