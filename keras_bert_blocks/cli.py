"""The `bert-blocks` command."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, TextIO

import keras
import numpy as np

from keras_bert_blocks.atomic import atomic_path, check_replaceable
from keras_bert_blocks.builder import build_bert
from keras_bert_blocks.data.readers import iter_inputs, read_examples
from keras_bert_blocks.data.writers import Record, write_json_lines, write_table
from keras_bert_blocks.export.saved_model import export_saved_model
from keras_bert_blocks.export.tflite import export_tflite, load_tflite
from keras_bert_blocks.models import TASKS
from keras_bert_blocks.presets import PRESETS
from keras_bert_blocks.text.encoding import KEEP
from keras_bert_blocks.training.strategy import get_strategy
from keras_bert_blocks.version import __version__

_TEXTS_PER_CHUNK = 512  # Enough to sort by length, few enough that results appear early.
_MODEL_HELP = "a preset, a Hugging Face Hub id, a checkpoint folder or a .keras file"
_DATA_HELP = "a CSV, TSV, JSON Lines, xlsx, CoNLL, SQuAD or text file"
_EXAMPLE = """example:
  bert-blocks train bert-tiny reviews.csv reviews.keras
  bert-blocks export reviews.keras reviews.tflite --quantization int8
  echo "A wonderful film." | bert-blocks predict reviews.tflite"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="bert-blocks",
        description="Train, score, run and export BERT models.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def command(run: Any, model_help: str | None = None, reads: bool = False) -> Any:
        sub = commands.add_parser(run.__name__[1:], help=run.__doc__, description=run.__doc__)
        sub.set_defaults(run=run)
        sub.add_argument("--json", action="store_true", help="print results as JSON")
        if model_help:
            sub.add_argument("model", help=model_help)
            sub.add_argument(
                "--task",
                choices=TASKS,
                metavar="TASK",
                help=f"{', '.join(TASKS)} (default: the {'data' if run is _train else 'model'}'s)",
            )
            sub.add_argument(
                "--max-length", type=int, metavar="N", help="most tokens in a sequence"
            )
            sub.add_argument(
                "--long-text", choices=[*KEEP, "windows"], help="what to read of longer texts"
            )
        if reads:
            sub.add_argument(
                "--text",
                action="append",
                metavar="COLUMN",
                help="the text column; give it twice for pairs",
            )
            sub.add_argument("--encoding", help="the file's encoding, if it is an unusual one")
        if reads and run is not _predict:
            sub.add_argument("data", help=_DATA_HELP)
            sub.add_argument(
                "--label",
                action="append",
                metavar="COLUMN",
                help="the label column; repeat it for 0/1 columns",
            )
        if reads:
            sub.add_argument(
                "--batch-size", type=int, metavar="N", help="examples in a step (default: 32)"
            )
        return sub.add_argument

    command(_presets)
    add = command(_train, _MODEL_HELP, reads=True)
    add("output", help="a .keras file, or a folder for transformers to load")
    add("--validation", metavar="FILE", help="examples to score after each epoch")
    add("--epochs", type=int, default=3, metavar="N", help="passes over the data (default: 3)")
    add(
        "--learning-rate", type=float, metavar="RATE", help="the peak rate (default: by model size)"
    )
    add(
        "--checkpoint-dir", metavar="FOLDER", help="save there as training goes, and resume from it"
    )
    add("--seed", type=int, default=0, metavar="N", help="seeds every random choice (default: 0)")
    command(_evaluate, f"{_MODEL_HELP}, or a .tflite file", reads=True)
    add = command(_predict, f"{_MODEL_HELP}, or a .tflite file", reads=True)
    add("data", nargs="?", default="-", help=f"{_DATA_HELP} (default: lines of standard input)")
    add(
        "-o",
        "--output",
        metavar="FILE",
        help="a .csv, .tsv or .jsonl file (default: CSV on standard output)",
    )
    add = command(_export, _MODEL_HELP)
    add("output", help="a .tflite file, or a folder for a SavedModel")
    add(
        "--quantization",
        choices=["float32", "float16", "int8"],
        help="of a .tflite file's weights (default: float32)",
    )
    add("--sequence-length", type=int, metavar="N", help="give a .tflite file this fixed length")
    add("--samples", metavar="FILE", help="texts like the real ones, to calibrate and check on")
    return parser


def main(argv: list[str] | None = None) -> int:
    """Runs the command. Results go to standard output, and everything else to standard error."""
    arguments = _parser().parse_args(argv)
    results = sys.stdout
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            arguments.run(arguments, results)
            results.flush()
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), results.fileno())
    except (ValueError, TypeError, OSError, ImportError) as error:
        _say(f"bert-blocks: error: {error}")
        return 1
    except KeyboardInterrupt:
        _say("bert-blocks: interrupted")
        return 130
    return 0


def _say(message: str) -> None:
    print(" ".join(message.split()), file=sys.stderr)


def _show(figures: dict[str, Any], arguments: argparse.Namespace, results: TextIO) -> None:
    figures = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in figures.items()}
    if arguments.json:
        print(json.dumps(figures, default=str), file=results)
        return
    for name, value in figures.items():
        print(
            f"{name}: {value:.4f}" if isinstance(value, float) else f"{name}: {value}", file=results
        )


def _build(arguments: argparse.Namespace, task: str | None, labels: Any = None) -> Any:
    options = {"long_text": arguments.long_text} if arguments.long_text else {}
    return build_bert(
        arguments.model,
        task=task or "auto",
        labels=labels,
        max_length=arguments.max_length,
        **options,
    )


def _open(arguments: argparse.Namespace) -> Any:
    if not arguments.model.endswith(".tflite"):
        return _build(arguments, arguments.task)
    if arguments.task or arguments.max_length or arguments.long_text:
        raise ValueError(
            "--task, --max-length and --long-text were fixed when the file was exported."
        )
    return load_tflite(arguments.model)


def _read(path: str, task: str | None, arguments: argparse.Namespace) -> Any:
    columns = {"text": arguments.text, "label": arguments.label, "encoding": arguments.encoding}
    return read_examples(path, task=task, **columns)


def _presets(arguments: argparse.Namespace, results: TextIO) -> None:
    """List the named models."""
    if arguments.json:
        rows = [
            {"name": n, "repository": p.repository, **dataclasses.asdict(p.config)}
            for n, p in PRESETS.items()
        ]
        print(json.dumps(rows), file=results)
        return
    for name, (repository, config) in PRESETS.items():
        size = f"{config.num_layers:2} layers, width {config.hidden_dim:4}"
        print(f"{name:23} {size}  {repository}", file=results)


def _train(arguments: argparse.Namespace, results: TextIO) -> None:
    """Fine-tune a model on a file of examples."""
    is_file = arguments.output.endswith(".keras")
    if not is_file:
        if Path(arguments.output).suffix in (".tflite", ".h5"):
            raise ValueError("Train to a .keras file or a folder, then run `bert-blocks export`.")
        check_replaceable(arguments.output, "config.json", "a checkpoint folder")
    examples = _read(arguments.data, arguments.task, arguments)
    if examples.task == "encoder":
        raise ValueError(
            f"{arguments.data} has no labels. Name their column with --label, or learn from the "
            "text alone with --task masked_lm or, for pairs, --task embedding."
        )
    held_out = arguments.validation and _read(arguments.validation, examples.task, arguments)
    keras.utils.set_random_seed(arguments.seed)
    with get_strategy().scope(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .* head on")  # It is about to be trained.
        model = _build(arguments, examples.task, examples.labels)
    if arguments.learning_rate is not None:
        model.compile(learning_rate=arguments.learning_rate)
    _say(f"Training for {examples.task} on {len(examples):,} examples.")
    history = model.fit(
        examples,
        batch_size=arguments.batch_size,
        epochs=arguments.epochs,
        verbose=1 if sys.stderr.isatty() else 2,
        validation_data=held_out or None,
        checkpoint_dir=arguments.checkpoint_dir,
    ).history
    (model.save if is_file else model.save_pretrained)(arguments.output)
    last = {name: values[-1] for name, values in history.items()}
    _show({"saved": arguments.output, **last}, arguments, results)


def _evaluate(arguments: argparse.Namespace, results: TextIO) -> None:
    """Score a model on a file of examples."""
    model = _open(arguments)
    examples = _read(arguments.data, model.task, arguments)
    if model.task == "masked_lm" and isinstance(model, keras.Model):
        figures = model.evaluate(
            examples, batch_size=arguments.batch_size, verbose=0, return_dict=True
        )
    else:
        figures = model.report(examples, batch_size=arguments.batch_size)
    labels = {"labels": list(model.labels)} if "confusion_matrix" in figures else {}
    _show({"examples": len(examples), **figures, **labels}, arguments, results)


def _predict(arguments: argparse.Namespace, results: TextIO) -> None:
    """Run a model on texts, writing results as they come."""
    output = arguments.output and Path(arguments.output)
    if output and output.exists() and arguments.data != "-" and output.samefile(arguments.data):
        raise ValueError(f"--output {output} is the input file. Choose another name.")
    if output and output.suffix in (".xlsx", ".keras", ".tflite"):
        raise ValueError(f"--output must be a .csv, .tsv or .jsonl file. Received: {output}")
    model = _open(arguments)
    inputs = iter_inputs(
        arguments.data, task=model.task, text=arguments.text, encoding=arguments.encoding
    )
    size = 1 if arguments.data == "-" and sys.stdin.isatty() else _TEXTS_PER_CHUNK

    def batches() -> Iterator[list[Record]]:
        done = 0
        while chunk := list(itertools.islice(inputs, size)):
            records = zip(chunk, _results(model, chunk, arguments.batch_size), strict=True)
            yield [_echo(item, model.task) | result for item, result in records]
            done += len(chunk)
            if output:
                _say(f"{done:,} texts")

    with contextlib.ExitStack() as stack:
        if output:
            partial = stack.enter_context(atomic_path(output))
            results = stack.enter_context(partial.open("w", encoding="utf-8", newline=""))
        if arguments.json or (output and output.suffix in (".jsonl", ".json")):
            write_json_lines(batches(), results)
        else:
            write_table(batches(), results, "\t" if output and output.suffix == ".tsv" else ",")


def _echo(item: Any, task: str) -> Record:
    if isinstance(item, list):
        return {"words": item}
    names = ("question", "context") if task == "question_answering" else ("text", "text_pair")
    return dict(zip(names, [item] if isinstance(item, str) else item, strict=False))


def _results(model: Any, inputs: list[Any], batch_size: int | None) -> list[Record]:
    def plain(value: Any) -> Any:
        return list(map(plain, value)) if isinstance(value, list) else dataclasses.asdict(value)

    match model.task:
        case "classification" | "multi_label":
            return plain(model.classify(inputs, batch_size=batch_size))
        case "regression":
            values = model.predict(inputs, batch_size=batch_size, verbose=0).tolist()
            return [{"value": row[0] if len(row) == 1 else row} for row in values]
        case "token_classification" if isinstance(inputs[0], list):
            return [{"tags": tags} for tags in model.tag_words(inputs, batch_size=batch_size)]
        case "token_classification":
            return [{"entities": e} for e in plain(model.tag(inputs, batch_size=batch_size))]
        case "question_answering":
            answers = plain(model.answer(inputs, batch_size=batch_size))
            return [{"answer": answer.pop("text"), **answer} for answer in answers]
        case "masked_lm":
            return [{"masks": m} for m in plain(model.fill_mask(inputs, batch_size=batch_size))]
        case "embedding":
            return [{"embedding": v} for v in model.embed(inputs, batch_size=batch_size).tolist()]
    raise ValueError("The model has no head to predict with. Train one, or pass --task embedding.")


def _export(arguments: argparse.Namespace, results: TextIO) -> None:
    """Write a TFLite file or a SavedModel, checked against the model."""
    is_tflite = arguments.output.endswith(".tflite")
    if not is_tflite and (arguments.quantization or arguments.sequence_length):
        raise ValueError(
            "--quantization and --sequence-length need an output that ends in .tflite."
        )
    model = _build(arguments, arguments.task)
    samples = None
    if arguments.samples:
        samples = list(itertools.islice(iter_inputs(arguments.samples, task=model.task), 256))
        samples = [" ".join(item) if isinstance(item, list) else item for item in samples]
    if not is_tflite:
        export_saved_model(model, arguments.output, sample_texts=samples)
        _show({"saved": arguments.output}, arguments, results)
        return
    report = export_tflite(
        model,
        arguments.output,
        quantization=arguments.quantization,
        sequence_length=arguments.sequence_length,
        sample_texts=samples,
    )
    print(
        json.dumps(dataclasses.asdict(report), default=str) if arguments.json else report,
        file=results,
    )
