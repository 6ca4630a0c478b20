"""The arguments of the `bert-blocks` command."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from bert_blocks.tasks import TASKS
from bert_blocks.text.encoding import KEEP
from bert_blocks.version import __version__

_AddArgument = Callable[..., argparse.Action]

_MODEL_HELP = "a preset, a Hugging Face Hub id, a checkpoint folder or a .keras file"
_DATA_HELP = (
    "a CSV, TSV, xlsx, Parquet, JSON, JSON Lines, CoNLL, CoNLL-U, fastText or text file, or a "
    "project of Rasa, Dialogflow or Snips"
)
_TAKE_SEVERAL_FILES = ("train", "shrink")
_QUANTIZATIONS = ["float32", "float16", "int8", "int4"]
_EXAMPLE = """example:
  bert-blocks train minilm reviews.csv reviews.tflite --megabytes 3
  echo "A wonderful film." | bert-blocks predict reviews.tflite"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _epochs(text: str) -> int | str:
    if text != "auto" and not text.lstrip("-").isdecimal():
        raise argparse.ArgumentTypeError(f"must be a number or auto, not {text!r}")
    return text if text == "auto" else int(text)


def _add_run_options(add: _AddArgument, must_shrink: bool) -> None:
    """Adds the options that `train` and `shrink` share."""
    add(
        "--megabytes",
        type=float,
        required=must_shrink,
        metavar="N",
        help="shrink the model until its .tflite file, which takes text, is at most this large",
    )
    add("--quantization", choices=_QUANTIZATIONS, help="of the shrunk weights (default: int4)")
    add("--unlabelled", metavar="FILE", help="messages without labels, to learn from too")
    add("--steps", type=int, metavar="N", help="of shrinking (default: by the data's size)")
    add("--validation", metavar="FILE", help="examples to score on")
    add(
        "--checkpoint-dir", metavar="FOLDER", help="save there as training goes, and resume from it"
    )
    add("--allow-unreadable", action="store_true", help="take text that the vocabulary cannot read")
    add("--seed", type=int, default=0, metavar="N", help="seeds every random choice (default: 0)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="bert-blocks",
        description="Train, shrink, score, run and export BERT models.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    # All commands build their model in one way, though not all have these options.
    parser.set_defaults(lora_rank=None, allow_unreadable=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(
        title="commands", required=True, metavar="COMMAND", dest="command"
    )

    def command(
        name: str, purpose: str, model_help: str | None = None, reads: bool = False
    ) -> _AddArgument:
        """Adds a command, with the options of a model and, if it `reads` one, of a data file."""
        sub = commands.add_parser(name, help=purpose, description=purpose)
        sub.add_argument("--json", action="store_true", help="print results as JSON")
        if model_help:
            for model in ("old", "new") if name == "compare" else ("model",):
                sub.add_argument(model, help=model_help)
            sub.add_argument(
                "--task",
                choices=TASKS,
                metavar="TASK",
                help=f"{', '.join(TASKS)} (default: {'data' if name == 'train' else 'model'}'s)",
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
                help='the text column, or "column 2" without a header; give it twice for pairs',
            )
            sub.add_argument("--encoding", help="the file's encoding (default: detected)")
            sub.add_argument(
                "--markup",
                action=argparse.BooleanOptionalAction,
                help="whether texts mark slots, like [New York](city) (default: the file shows it)",
            )
            sub.add_argument(
                "--language",
                metavar="CODE",
                help="which of a Dialogflow agent's, or all",
            )
        if name in ("train", "evaluate", "compare"):
            sub.add_argument(
                "--none-label", metavar="LABEL", help="the label of the texts to turn away"
            )
        if name in _TAKE_SEVERAL_FILES:
            sub.add_argument("data", nargs="+", help=f"{_DATA_HELP}; or several")
        elif reads and name != "predict":
            sub.add_argument("data", help=_DATA_HELP)
        if reads and name not in ("predict", "suggest"):
            sub.add_argument(
                "--label",
                action="append",
                metavar="COLUMN",
                help="the label column; repeat it for 0/1 columns, or for intents and then slots",
            )
        if reads and name not in ("shrink", "suggest", "compare"):
            sub.add_argument(
                "--batch-size", type=int, metavar="N", help="examples in a step (default: 32)"
            )
        return sub.add_argument

    command("presets", "List the named models.")
    add = command("train", "Fine-tune a model on a file of examples.", _MODEL_HELP, reads=True)
    add("output", help="a .keras file, a folder for transformers, or with --megabytes a .tflite")
    add("--epochs", type=_epochs, metavar="N", help="a number, or auto (default)")
    add(
        "--learning-rate", type=float, metavar="RATE", help="the peak rate (default: by model size)"
    )
    add("--lists", metavar="FILE", help="slots' values: a table of slot, value and synonyms")
    add("--balanced", action="store_true", help="treat the classes as equally likely")
    add("--lora-rank", type=int, metavar="N", help="train only the head and adapters of this rank")
    _add_run_options(add, must_shrink=False)
    add = command("shrink", "Cut a trained model down to a size.", _MODEL_HELP, reads=True)
    add("output", help="a .tflite file that takes text, or a .keras file")
    _add_run_options(add, must_shrink=True)
    add = command(
        "evaluate",
        "Score a model on a file of examples.",
        f"{_MODEL_HELP}, or a .tflite file",
        reads=True,
    )
    add("--corpus", metavar="FILE", help="for an embedder, more passages to search among")
    add = command(
        "predict",
        "Run a model on texts, writing results as they come.",
        f"{_MODEL_HELP}, or a .tflite file",
        reads=True,
    )
    add("data", nargs="?", default="-", help=f"{_DATA_HELP} (default: lines of standard input)")
    add("--max-new-tokens", type=int, metavar="N", help="for a model that generates text")
    add(
        "-o",
        "--output",
        metavar="FILE",
        help="a .csv, .tsv or .jsonl file (default: CSV on standard output)",
    )
    runnable = f"{_MODEL_HELP}, or a .tflite file"
    add = command("suggest", "Write a sheet of the messages most worth labelling.", runnable, True)
    add("-o", "--output", metavar="FILE", help="a new .csv or .tsv (default: standard output)")
    add("--count", type=int, default=100, metavar="N", help="of messages (default: 100)")
    add = command("compare", "List the messages that a new model fixes and breaks.", runnable, True)
    add(
        "--fail-on-regression",
        action="store_true",
        help="exit with status 1 if it breaks more messages than it fixes",
    )
    add = command(
        "export", "Write a TFLite file or a SavedModel, checked against the model.", _MODEL_HELP
    )
    add("output", help="a .tflite file, or a folder for a SavedModel")
    add(
        "--quantization",
        choices=_QUANTIZATIONS,
        help="of a .tflite file's weights (default: a shrunk model's own, or else float32)",
    )
    add(
        "--inputs",
        choices=["ids", "text"],
        help="what a .tflite file takes (default: text for a shrunk model, or else token ids)",
    )
    add("--sequence-length", type=int, metavar="N", help="give a .tflite file this fixed length")
    add("--samples", metavar="FILE", help="texts like the real ones, to calibrate and check on")
    add = command("check", "Test this machine's GPUs or TPU against its CPU, with no download.")
    add("--tpu", metavar="NAME", help='on TensorFlow: "local" on a TPU VM, or a name or address')
    add = command("demo", "Write a web page that runs a .tflite file in the browser.")
    add("model", help="a .tflite file that takes text, or with --serve, a page's folder")
    add("-o", "--output", metavar="FOLDER", help="default: NAME-demo, beside the file")
    add("--runtime", metavar="FOLDER", help="a node_modules with LiteRT.js (default: use a CDN)")
    add("--serve", action="store_true", help="serve the page to this machine until interrupted")
    add("--port", type=int, default=0, metavar="N", help="for --serve (default: any free one)")
    return parser


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # If an option follows the second data file, argparse takes that file for the output.
    while arguments.command in _TAKE_SEVERAL_FILES and rest and not rest[0].startswith("-"):
        arguments.data, arguments.output = [*arguments.data, arguments.output], rest.pop(0)
    # argparse gives up on an optional positional argument that comes after an option.
    if arguments.command == "predict" and arguments.data == "-" and rest and rest[0][:2] != "--":
        arguments.data = rest.pop(0)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments
