"""The `bert-blocks` command."""

import argparse
import contextlib
import dataclasses
import importlib.util
import io
import itertools
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TextIO

from bert_blocks.cli import feedback
from bert_blocks.cli.arguments import parse
from bert_blocks.cli.common import choose_none_label, read, reading_options, say, show
from bert_blocks.cli.result_rows import result_row
from bert_blocks.config.bert_config import BertConfig
from bert_blocks.config.presets import PRESETS
from bert_blocks.files.writers import Record, write_json_lines, write_table
from bert_blocks.quiet import quiet
from bert_blocks.reading import iter_inputs, iter_rows
from bert_blocks.runtime.loading import TFLiteModel, load_tflite
from bert_blocks.storage.atomic import atomic_path, check_destination
from bert_blocks.tasks import EmbeddingTask
from bert_blocks.tasks.classification import Classification

if TYPE_CHECKING:
    from keras_bert_blocks.models.task_model import TaskModel

_TEXTS_PER_CHUNK = 512  # Enough to sort by length, few enough that results appear early.


def main(argv: list[str] | None = None) -> int:
    """Runs the command. Results go to standard output, and everything else to standard error."""
    arguments = parse(argv)
    results = sys.stdout
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            _COMMANDS[arguments.command](arguments, results)
            results.flush()
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), results.fileno())
    except (ValueError, TypeError, OSError, ImportError) as error:
        say(f"bert-blocks: error: {error}")
        return 1
    except KeyboardInterrupt:
        say("bert-blocks: interrupted")
        return 130
    return 0


def _with_keras() -> ModuleType:
    """Imports the commands that need Keras, only when used: TensorFlow takes seconds to load.

    On some CPUs it also prints notices whatever the log level, so standard error is silenced.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        installed = list(filter(importlib.util.find_spec, ("tensorflow", "jax", "torch")))
        if installed and "tensorflow" not in installed:  # Keras would try TensorFlow all the same.
            os.environ.setdefault("KERAS_BACKEND", installed[0])
        with quiet():
            from bert_blocks.cli import keras_commands
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error}. Only .tflite files run without the full install of keras-bert-blocks."
        ) from error
    return keras_commands


def _open(arguments: argparse.Namespace) -> "TaskModel | TFLiteModel":
    if not arguments.model.endswith(".tflite"):
        return _with_keras().build(arguments, arguments.task)
    if arguments.task or arguments.max_length or arguments.long_text:
        raise ValueError(
            "--task, --max-length and --long-text were fixed when the file was exported."
        )
    return load_tflite(arguments.model)


def _presets(arguments: argparse.Namespace, results: TextIO) -> None:
    presets = [(name, p.repository, BertConfig(**p.fields)) for name, p in PRESETS.items()]
    if arguments.json:
        rows = [
            {"name": name, "repository": repository, **dataclasses.asdict(config)}
            for name, repository, config in presets
        ]
        print(json.dumps(rows), file=results)
        return
    for name, repository, config in presets:
        size = f"{config.num_layers:2} layers, width {config.hidden_dim:4}"
        print(f"{name:23} {size}  {repository or 'no public weights'}", file=results)


def _evaluate(arguments: argparse.Namespace, results: TextIO) -> None:
    model = _open(arguments)
    examples = read(arguments.data, model.task, arguments)
    task = model.text_task
    is_own = arguments.none_label is not None and arguments.none_label == task.none_label
    if not is_own and (none_label := choose_none_label(arguments, examples)) is not None:
        task = task.with_none_label(none_label)
    if arguments.corpus:
        if not isinstance(task, EmbeddingTask):
            raise ValueError(f"--corpus is for an embedder. This model's task is {model.task!r}.")
        corpus = iter_inputs(arguments.corpus, encoding=arguments.encoding)
        figures = task.report(examples, corpus=corpus, batch_size=arguments.batch_size)
    elif task.scores_vocabulary and not isinstance(model, TFLiteModel):
        figures = model.evaluate(
            examples, batch_size=arguments.batch_size, verbose=0, return_dict=True
        )
    else:
        figures = task.report(examples, batch_size=arguments.batch_size)
    has_matrix = any(name.endswith("confusion_matrix") for name in figures)
    labels = {"labels": list(task.labels)} if has_matrix else {}
    show({"examples": len(examples), **figures, **labels}, arguments, results)


def _predict(arguments: argparse.Namespace, results: TextIO) -> None:
    output: Any = arguments.output and check_destination(arguments.output)
    suffix = Path(output or "").suffix
    is_there = isinstance(output, Path) and output.exists()
    if is_there and arguments.data != "-" and output.samefile(arguments.data):
        raise ValueError(f"--output {output} is the input file. Choose another name.")
    if suffix in (".xlsx", ".parquet", ".keras", ".tflite"):
        raise ValueError(f"--output must be a .csv, .tsv or .jsonl file. Received: {output}")
    model = _open(arguments)
    rows = iter_rows(arguments.data, model.task, **reading_options(arguments))
    task = model.text_task
    size = 1 if arguments.data == "-" and sys.stdin.isatty() else _TEXTS_PER_CHUNK

    def batches() -> Iterator[list[Record]]:
        done = turned_away = 0
        while chunk := list(itertools.islice(rows, size)):
            inputs = [row.input for row in chunk]
            found = task.records(
                inputs, arguments.batch_size, max_new_tokens=arguments.max_new_tokens
            )
            yield [result_row(row, result, task) for row, result in zip(chunk, found, strict=True)]
            done += len(chunk)
            turned_away += sum(isinstance(x, Classification) and not x.accepted for x in found)
            if output:
                rejected = f", {turned_away:,} turned away (see `accepted`)" if turned_away else ""
                say(f"{done:,} texts{rejected}")

    with contextlib.ExitStack() as stack:
        if output:
            partial = stack.enter_context(atomic_path(output))
            results = stack.enter_context(partial.open("w", encoding="utf-8", newline=""))
        elif isinstance(results, io.TextIOWrapper) and not results.isatty():
            results.reconfigure(encoding="utf-8")  # The system's own may lack the texts' letters.
        if arguments.json or suffix in (".jsonl", ".json"):
            write_json_lines(batches(), results)
        else:
            write_table(batches(), results, "\t" if suffix == ".tsv" else ",")


def _suggest(arguments: argparse.Namespace, results: TextIO) -> None:
    feedback.check_sheet(arguments)
    feedback.suggest(_open(arguments).text_task, arguments, results)


def _compare(arguments: argparse.Namespace, results: TextIO) -> None:
    names = arguments.old, arguments.new
    old, new = (_open(argparse.Namespace(**vars(arguments), model=name)) for name in names)
    feedback.compare(old.text_task, new.text_task, arguments, results)


def _demo(arguments: argparse.Namespace, results: TextIO) -> None:
    from bert_blocks.cli import demo  # Imported late, as `http.server` is slow to load.

    demo.run(arguments, results)


_COMMANDS: dict[str, Callable[[argparse.Namespace, TextIO], None]] = {
    "presets": _presets,
    "train": lambda *arguments: _with_keras().train(*arguments),
    "shrink": lambda *arguments: _with_keras().shrink(*arguments),
    "evaluate": _evaluate,
    "predict": _predict,
    "suggest": _suggest,
    "compare": _compare,
    "export": lambda *arguments: _with_keras().export(*arguments),
    "check": lambda *arguments: _with_keras().check(*arguments),
    "demo": _demo,
}
