"""The subcommands that need Keras."""

import argparse
import dataclasses
import itertools
import json
import sys
import warnings
from pathlib import Path
from typing import Any, TextIO

import keras

from bert_blocks import checks
from bert_blocks.batches.rows import Nest
from bert_blocks.cli.common import choose_none_label, read, reading_options, say, show
from bert_blocks.files.examples import Examples, PairWithNegatives
from bert_blocks.files.records import listing
from bert_blocks.reading import iter_inputs
from bert_blocks.storage.atomic import PathLike, check_destination, join
from bert_blocks.tasks import TASKS, EmbeddingTask, FeaturesTask
from bert_blocks.tasks.shared.labels import label_lists
from keras_bert_blocks.builder import build_bert, own_labels
from keras_bert_blocks.checkpoints.writer import check_folder, check_heads
from keras_bert_blocks.export.portable import as_exportable
from keras_bert_blocks.export.saved_model import export_saved_model
from keras_bert_blocks.export.tflite.exporting import export_tflite
from keras_bert_blocks.hardware.check import HardwareCheck
from keras_bert_blocks.hardware.devices import find_devices, versions
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.shrink import Shrinking
from keras_bert_blocks.training.strategy import get_strategy


def build(
    arguments: argparse.Namespace,
    task: str | None,
    labels: Any = None,
    none_label: str | None = None,
) -> TaskModel:
    given = {"long_text": arguments.long_text, "none_label": none_label}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    model = build_bert(
        arguments.model,
        task=task or "auto",
        labels=labels,
        max_length=arguments.max_length,
        lora_rank=arguments.lora_rank,
        **options,
    )
    if arguments.allow_unreadable:
        model.text_task.need_tokenizer().allow_unreadable = True
    return model


def train(arguments: argparse.Namespace, results: TextIO) -> None:
    shrinks = arguments.megabytes is not None
    if not shrinks and (arguments.quantization or arguments.steps):
        raise ValueError("--quantization and --steps need --megabytes.")
    is_file = shrinks or arguments.output.endswith(".keras")
    if not is_file:
        if Path(arguments.output).suffix in (".tflite", ".h5"):
            raise ValueError(
                "For a .tflite file, give its size, as in --megabytes 3. Or train to a .keras file "
                "or a folder, then run `bert-blocks export`."
            )
        check_folder(arguments.output)
    if arguments.epochs not in (None, "auto"):
        checks.check_integer("--epochs", arguments.epochs)
    check_destination(arguments.output)
    examples = read(arguments.data, arguments.task, arguments, arguments.lists)
    if not arguments.task and isinstance(examples.inputs[0], PairWithNegatives):
        examples = dataclasses.replace(examples, task=EmbeddingTask.name)
    if examples.task == FeaturesTask.name:
        raise ValueError(
            f"{arguments.data[0]} has no labels. Name their column with --label, or learn from the "
            "text alone with --task masked_lm or, for pairs, --task embedding."
        )
    held_out = arguments.validation and read(arguments.validation, examples.task, arguments)
    none_label = choose_none_label(arguments, examples, held_out)
    keras.utils.set_random_seed(arguments.seed)
    with get_strategy().scope(), warnings.catch_warnings():
        # A model without a head needs no warning that its new one is untrained: training is next.
        warnings.filterwarnings("ignore", "The .* head on .* predictions.$|The labels .* are new")
        labels = _labels_to_train(own_labels(arguments.model, examples.task), examples, none_label)
        model = build(arguments, examples.task, labels, none_label)
    # A classifier learns from unlabelled messages itself. For other tasks, only its student does.
    can_guess = model.text_task.has_classes and arguments.epochs in (None, "auto")
    if arguments.unlabelled and not (can_guess or shrinks):
        raise ValueError("--unlabelled needs --megabytes, or a classifier with automatic epochs.")
    unlabelled = _read_unlabelled(arguments, model) if can_guess else None
    if not is_file:
        check_heads(model)
    if arguments.learning_rate is not None:
        model.compile(learning_rate=arguments.learning_rate)
    if shrinks:  # This refuses a budget that cannot be met, before any training.
        _plan_shrinking(arguments, model, examples, held_out)
    say(f"Training for {examples.task} on {len(examples):,} examples.")
    history = model.fit(
        examples,
        batch_size=arguments.batch_size,
        epochs=arguments.epochs or "auto",
        verbose=_verbosity(),
        validation_data=held_out or None,
        class_weight="balanced" if arguments.balanced else None,
        checkpoint_dir=arguments.checkpoint_dir,
        unlabelled=unlabelled,
    ).history
    if shrinks:  # It is planned again, since training has taught the tokenizer the data's emoji.
        job = _plan_shrinking(arguments, model, examples, held_out)
        folder = arguments.checkpoint_dir and join(arguments.checkpoint_dir, "shrinking")
        _finish_shrinking(job, folder, arguments, results)
        return
    (model.save if is_file else model.save_pretrained)(arguments.output)
    last = {name: values[-1] for name, values in history.items()}
    show({"saved": arguments.output, **last}, arguments, results)


def _labels_to_train(own: Nest, examples: Examples, none_label: str | None) -> Nest:
    """A model keeps its labels, and so its head, unless the data is for another job."""
    if not (own and examples.labels) or TASKS[examples.task].output_kind == "values":
        return own if own and examples.labels in (own, None) else examples.labels
    known, needed = label_lists(own), label_lists(examples.labels)
    if all({*each} <= {*old, none_label} for each, old in zip(needed, known, strict=True)):
        return own
    first = {label.casefold() for label in needed[0] if label not in (none_label, "O")}
    if len(first) > 1 and first.isdisjoint(map(str.casefold, known[0])):
        say(
            f"The data has none of the model's labels, {listing(known[0])}, so those are dropped. "
            "To add to them, give the earlier examples too."
        )
        return examples.labels
    lists = list(map(_united, known, needed))
    return dict(zip(own, lists, strict=True)) if isinstance(own, dict) else lists[0]


def _united(old: list[str], new: list[str]) -> list[str]:
    """An old label that the data has only in another case takes the data's spelling."""
    respelt = {label.casefold(): label for label in new if label not in old}
    kept = [label if label in new else respelt.get(label.casefold(), label) for label in old]
    return list(dict.fromkeys(kept + new))


def _read_unlabelled(arguments: argparse.Namespace, model: TaskModel) -> list[Nest] | None:
    if not arguments.unlabelled:
        return None
    text = None if arguments.unlabelled.endswith(".txt") else arguments.text
    found = iter_inputs(
        arguments.unlabelled, task=model.task, text=text, encoding=arguments.encoding
    )
    return list(found)


def _verbosity() -> int:
    """Keras's `verbose`: a progress bar on a terminal, and otherwise a line for each epoch."""
    return 1 if sys.stderr.isatty() else 2


def shrink(arguments: argparse.Namespace, results: TextIO) -> None:
    check_destination(arguments.output)
    keras.utils.set_random_seed(arguments.seed)
    with get_strategy().scope():
        model = build(arguments, arguments.task)
    examples = _read_for_shrinking(arguments.data, model.task, arguments)
    held_out = arguments.validation and _read_for_shrinking(
        [arguments.validation], model.task, arguments
    )
    job = _plan_shrinking(arguments, model, examples, held_out)
    _finish_shrinking(job, arguments.checkpoint_dir, arguments, results)


def _read_for_shrinking(paths: list[str], task: str, arguments: argparse.Namespace) -> Any:
    """Reads what a model is shrunk on. An embedder needs no pairs, only texts."""
    if TASKS[task].output_kind != "vector":
        return read(paths, task, arguments)
    options = reading_options(arguments)
    return [text for path in paths for text in iter_inputs(path, task=task, **options)]


def _plan_shrinking(
    arguments: argparse.Namespace, model: TaskModel, examples: Any, held_out: Any
) -> Shrinking:
    if not arguments.output.endswith((".tflite", ".keras")):
        raise ValueError("A shrunk model is written as a .tflite or a .keras file. Name one.")
    if arguments.output.endswith(".tflite"):
        as_exportable(model, None)  # Refuses a backend that cannot export, before training.
    if arguments.checkpoint_dir:
        check_destination(join(arguments.checkpoint_dir, "step"))
    if arguments.steps is not None:
        checks.check_integer("--steps", arguments.steps)
    data = examples, None, _read_unlabelled(arguments, model), held_out or None
    return Shrinking(model, data, arguments.megabytes, arguments.quantization or "int4")


def _finish_shrinking(
    job: Shrinking, folder: PathLike | None, arguments: argparse.Namespace, results: TextIO
) -> None:
    small, summary = job.run(arguments.steps, folder, _verbosity())
    figures: dict[str, Any] = {"saved": arguments.output, "quantization": job.quantization}
    if arguments.output.endswith(".keras"):
        small.save(arguments.output)
    else:
        settings: Any = {
            "quantization": job.quantization,
            "sample_texts": job.transfer_set.sample(256),
        }
        report = export_tflite(small, arguments.output, inputs="text", **settings)
        figures |= {"size_bytes": report.size_bytes, "latency_ms": report.latency_ms}
    for name, (before, after) in summary.scores.items():
        figures |= {name: after, f"teacher_{name}": before}
    show(figures, arguments, results)


def export(arguments: argparse.Namespace, results: TextIO) -> None:
    is_tflite = arguments.output.endswith(".tflite")
    given = {
        name: getattr(arguments, name) for name in ("quantization", "inputs", "sequence_length")
    }
    tflite_options = {name: value for name, value in given.items() if value is not None}
    if tflite_options and not is_tflite:
        raise ValueError(
            "--inputs, --quantization and --sequence-length need an output that ends in .tflite."
        )
    model = build(arguments, arguments.task)
    samples = None
    if arguments.samples:
        samples = list(itertools.islice(iter_inputs(arguments.samples, task=model.task), 256))
        samples = [" ".join(item) if isinstance(item, list) else item for item in samples]
    if not is_tflite:
        export_saved_model(model, arguments.output, sample_texts=samples)
        show({"saved": arguments.output}, arguments, results)
        return
    report = export_tflite(model, arguments.output, sample_texts=samples, **tflite_options)
    print(
        json.dumps(dataclasses.asdict(report), default=str) if arguments.json else report,
        file=results,
    )


def check(arguments: argparse.Namespace, results: TextIO) -> None:
    """The table grows a row at a time, since a device that is set up wrongly may hang."""
    devices, findings = find_devices(arguments.tpu), []
    table = sys.stderr if arguments.json else results
    print(", ".join(f"{name} {version}" for name, version in versions().items()), file=table)
    for finding in HardwareCheck(devices).run():
        findings.append(finding)
        verdict = "ok" if finding.passed else "FAILED"
        print(f"{finding.check:31} {verdict:7} {finding.detail}", file=table, flush=True)
        if finding.remedy:
            print(f"  {finding.remedy}", file=table, flush=True)
    if arguments.json:
        show(
            {"versions": versions(), "checks": [x._asdict() for x in findings]}, arguments, results
        )
    if failed := sum(not finding.passed for finding in findings):
        raise OSError(f"{failed} of {len(findings)} checks failed.")
