"""What the subcommands share: reading examples, and printing."""

import argparse
import json
import sys
import unicodedata
from typing import Any, TextIO

import numpy as np

from bert_blocks.checks import suggest
from bert_blocks.cli.tables import report_lines
from bert_blocks.files.examples import Examples
from bert_blocks.reading import read_examples
from bert_blocks.tasks.shared.labels import label_lists


def say(message: str) -> None:
    print(" ".join(message.split()), file=sys.stderr)


def show(figures: dict[str, Any], arguments: argparse.Namespace, results: TextIO) -> None:
    if arguments.json:
        print(json.dumps(figures, default=_for_json), file=results)
    else:
        print("\n".join(report_lines(figures)), file=results)


def _for_json(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that say how to find a file's inputs."""
    return {name: vars(arguments)[name] for name in ("text", "encoding", "markup", "language")}


def read(
    path: str | list[str], task: str | None, arguments: argparse.Namespace, lists: str | None = None
) -> Examples:
    options = reading_options(arguments)
    return read_examples(path, task=task, label=arguments.label, lists=lists, **options)


def choose_none_label(arguments: argparse.Namespace, *data: Examples | None) -> str | None:
    """The label of the texts to turn away: the one that was given, or else the data's own.

    A mistyped name is refused, since the texts that it was meant for would become a class.
    """
    files = [examples for examples in data if examples]
    labels = [label for each in files for first in label_lists(each.labels)[:1] for label in first]
    if arguments.none_label is None:
        # Beside a single other label, the texts to turn away are simply the second class.
        return files[0].none_label if len(set(labels)) > 2 else None
    name = unicodedata.normalize("NFC", arguments.none_label.strip())  # As a file's labels are.
    if name not in labels:
        choices = suggest(name, dict.fromkeys(labels)) if labels else "The data has no classes."
        raise ValueError(f"--none-label: no example has the label {name!r}. {choices}")
    return name
