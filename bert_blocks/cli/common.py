"""What the subcommands share: reading examples, and printing."""

import argparse
import json
import sys
from typing import Any, TextIO

import numpy as np

from bert_blocks.cli.tables import report_lines
from bert_blocks.files.examples import Examples
from bert_blocks.reading import read_examples


def say(message: str) -> None:
    print(" ".join(message.split()), file=sys.stderr)


def show(figures: dict[str, Any], arguments: argparse.Namespace, results: TextIO) -> None:
    if arguments.json:
        print(json.dumps(figures, default=_for_json), file=results)
    else:
        print("\n".join(report_lines(figures)), file=results)


def _for_json(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def read(path: str, task: str | None, arguments: argparse.Namespace) -> Examples:
    columns = {"text": arguments.text, "label": arguments.label, "encoding": arguments.encoding}
    return read_examples(path, task=task, **columns)
