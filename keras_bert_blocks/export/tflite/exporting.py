"""Converts, quantizes, packs and checks a model, and only then writes it."""

import dataclasses
import textwrap
from pathlib import Path
from typing import Any

import keras

from bert_blocks import checks
from bert_blocks.runtime import bundle
from bert_blocks.runtime.interpreter import Runtime
from bert_blocks.storage.atomic import (
    PathLike,
    atomic_path,
    check_destination,
    list_folder,
    local_file,
    remove_file,
)
from bert_blocks.tasks.shared.labels import plain_labels
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.export.portable import (
    Exportable,
    as_exportable,
    fixed_length,
    require_further_samples,
    take_further_samples,
    with_further_samples,
)
from keras_bert_blocks.export.tflite import samples
from keras_bert_blocks.export.tflite.convert import convert, cuts_in_graph
from keras_bert_blocks.export.tflite.gpu import suit_gpu
from keras_bert_blocks.export.tflite.ids_file import IdsFile
from keras_bert_blocks.export.tflite.quantize import to_float16, to_integers
from keras_bert_blocks.export.tflite.text_file import TextFile
from keras_bert_blocks.export.tflite.verify import Comparison, Reference, reference_for
from keras_bert_blocks.models.keras_export import on_chief

QUANTIZATIONS = ("float32", "float16", "int8", "int4")
_KINDS: dict[str, type[IdsFile | TextFile]] = {"ids": IdsFile, "text": TextFile}
_LARGEST_GRAPH = 2**31 - 2**24  # A flatbuffer's offsets have 31 bits, and operators need room too.
_LEAST_AGREEMENT = 0.97
_LEAST_COSINE = 0.99
_MOST_DRIFT = 0.05  # As a share of their range, for outputs that are neither choices nor vectors.


@dataclasses.dataclass(frozen=True)
class TFLiteReport:
    """How a written file compares with the Keras model. Print it for a summary.

    Attributes:
        path: The file, or its URL as a string.
        quantization: `"float32"`, `"float16"`, `"int8"` or `"int4"`.
        sequence_length: The length of a static graph, or `None` for a dynamic one.
        size_bytes: The size of the file, tokenizer included.
        latency_ms: The time for one text of `latency_tokens` tokens on one thread of this machine.
        latency_tokens: See `latency_ms`.
        checked_texts: How many texts were compared. None of them was used to calibrate.
        largest_difference: Over all the outputs, which for a classifier are probabilities.
        label_agreement: The share of labels, tags, tokens or answer ends that are the same, or
            `None` if the task makes no choices.
        cosine: The mean cosine between the two models' vectors, or `None` if it gives none.
        mediapipe: The MediaPipe task that runs the file as the model would, or `None`.
        notes: Limits to know about before shipping.
        max_bytes: The size of each input of a file that takes text, or `None`.
        misread: The characters and checked texts that get other tokens or spans than in Python.
        outputs: The names of the file's outputs, in the order of their positions.
    """

    path: Path | str
    quantization: str
    sequence_length: int | None
    size_bytes: int
    latency_ms: float
    latency_tokens: int
    checked_texts: int
    largest_difference: float
    label_agreement: float | None
    cosine: float | None
    mediapipe: str | None
    notes: tuple[str, ...]
    max_bytes: int | None = None
    misread: tuple[Any, ...] = ()
    outputs: tuple[str, ...] = ()

    def __str__(self) -> str:
        length = f"length {self.sequence_length}" if self.sequence_length else "dynamic length"
        rows = {
            "size": f"{self.size_bytes / 1e6:.2f} MB",
            "latency": f"{self.latency_ms:.1f} ms for {self.latency_tokens} tokens, on one thread",
            "largest difference": f"{self.largest_difference:.2g} on {self.checked_texts} texts",
        }
        if self.label_agreement is not None:
            rows["label agreement"] = f"{self.label_agreement:.1%}"
        if self.cosine is not None:
            rows["mean cosine"] = f"{self.cosine:.4f}"
        if self.max_bytes:
            length = f"text of up to {self.max_bytes:,} bytes"
            misread = ", ".join(map(ascii, self.misread)) or "nothing"
            rows["read differently"] = textwrap.shorten(misread, 76)
        else:
            rows["MediaPipe task"] = self.mediapipe or "none"
        rows["outputs, in order"] = ", ".join(self.outputs)
        lines = [f"Wrote {self.path} ({self.quantization}, {length})"]
        lines += [f"  {name:<20}{value}" for name, value in rows.items()]
        lines += [textwrap.indent(textwrap.fill(note, 96), "  ") for note in self.notes]
        return "\n".join(lines)


def export_tflite(
    model: keras.Model,
    path: PathLike,
    *,
    quantization: str | None = "auto",
    inputs: str = "auto",
    sequence_length: int | None = None,
    sample_texts: Any = None,
    tokenizer: Tokenizer | PathLike | None = None,
) -> TFLiteReport:
    """Writes one file of builtin ops, with the tokenizer and labels inside, after checking it.

    Args:
        model: A model from `build_bert`, or any Keras model on token inputs, or on strings that
            go into a `TokenizerLayer`. The file takes such a model's further inputs last.
        path: The file to write, or a URL that `tf.io.gfile` takes. If the export fails, an
            earlier file there is left as it was.
        quantization: `None` or `"float32"`, `"float16"` for half the size, `"int8"` for a
            quarter of the size and more speed, or `"int4"` for an eighth. That suits a model from
            `shrink`, whose weights it holds exactly. Other models lose accuracy. `"auto"` is
            what `shrink` made the model for, and otherwise float32.
        inputs: With `"text"`, the graph takes UTF-8 bytes, tokenizes them and decodes spans, and
            the label names are also written to `NAME.labels.json`. It takes pairs if the task
            needs them, or `sample_texts` or the last `fit` had them. MediaPipe needs `"ids"`.
            `"auto"` is `"text"` for a model from `shrink` or on strings, and otherwise `"ids"`.
        sequence_length: Fixes the inputs at `[1, sequence_length]`, as a phone's GPU needs. By
            default they take any batch size and length, which is much faster on a CPU. A file
            that takes text reads at most this many tokens.
        sample_texts: Texts like those that the file will see. Half calibrate int8 or int4, and
            the other half check the result. The default is a few built-in English sentences.
            With further inputs, it may be a dict of `text` and their values.
        tokenizer: For a model of your own, its `Tokenizer`, or a name or folder to load it from.

    Returns:
        A `TFLiteReport` of size, latency and agreement with `model`.

    Example:

    ```python
    model = build_bert("bert-tiny", task="embedding")
    print(export_tflite(model, "saved_models/embedder.tflite", quantization="int8"))
    ```
    """
    source = as_exportable(model, tokenizer)
    made_for = source.fit_record.export_defaults
    if quantization == "auto":
        quantization = made_for.get("quantization")
    quantization = "float32" if quantization is None else quantization
    inputs = made_for.get("inputs", "ids") if inputs == "auto" else inputs
    checks.check_choice("quantization", quantization, QUANTIZATIONS)
    checks.check_choice("inputs", inputs, _KINDS)
    path = check_destination(path)
    if path.is_dir() if isinstance(path, Path) else list_folder(path):
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as `model.tflite`.")
    names_path = str(path).removesuffix(".tflite") + ".labels.json"
    earlier_names = _read_if_there(names_path)
    has_our_names = earlier_names is not None and bundle.are_our_names(earlier_names)
    if inputs == "text" and earlier_names is not None and not has_our_names:
        raise FileExistsError(
            f"{names_path} would be replaced, but it has been edited or no export wrote it. Move "
            "it, or export under another name."
        )
    _check_size(source)
    if sequence_length is not None:
        _check_length(source, sequence_length)
    length = fixed_length(source) if sequence_length is None else int(sequence_length)
    texts = samples.checked_texts(source, take_further_samples(source, sample_texts))
    if quantization in ("int8", "int4"):
        require_further_samples(source, quantization)

    def export() -> tuple[TFLiteReport, list[str]]:
        copy = source.float32_copy()
        file = _KINDS[inputs](copy, settings_for(copy, length), length, texts)
        with atomic_path(path) as partial:
            report, warnings = _export(file, partial, quantization, has_texts=bool(texts))
            if file.names is not None:
                with atomic_path(names_path) as partial_names:
                    partial_names.write_bytes(file.names)
        if file.names is None and has_our_names:  # They describe the file that has been replaced.
            remove_file(names_path)
        notes = (*warnings, *report.notes)
        return dataclasses.replace(report, path=path, sequence_length=length, notes=notes), warnings

    report, warnings = on_chief(model, export)
    for warning in warnings:
        checks.announce(warning)
    return report


def _read_if_there(path: str) -> bytes | None:
    try:
        with local_file(path) as local:
            return local.read_bytes()
    except (FileNotFoundError, IsADirectoryError):
        return None


def _check_size(model: Exportable) -> None:
    if 4 * (count := model.count_params()) > _LARGEST_GRAPH:
        raise ValueError(
            f"The model has {count:,} parameters. A TFLite graph holds 2 GB, and every export "
            f"passes through float32, so the most is {_LARGEST_GRAPH // 4:,}. Use a smaller "
            "model, or `export_saved_model`."
        )


def _check_length(model: Exportable, length: int) -> None:
    shortest = 3
    if model.tokenizer is not None and model.text_task.needs_pairs:
        shortest = model.tokenizer.template.size(pair=True) + 2
    checks.check_integer("sequence_length", length, minimum=shortest)
    if (fixed := fixed_length(model)) not in (None, length):
        raise ValueError(
            f"The model takes exactly {fixed} tokens, not {length}. Leave `sequence_length` out."
        )
    if length > (limit := model.config.max_sequence_length):
        raise ValueError(
            f"`sequence_length` must be at most {limit}, the size of the position table. "
            f"Received: {length}"
        )


def settings_for(model: Exportable, sequence_length: int | None) -> bundle.Settings:
    max_length = min(model.max_length, sequence_length or model.max_length)
    return bundle.Settings(
        task=model.task,
        labels=plain_labels(model.labels),
        max_length=max_length,
        options=dict(model.options),
        vocabulary_size=model.config.vocabulary_size,
        num_segments=model.config.num_segments,
        decoder_start_token_id=model.config.decoder_start_token_id,
        longest_input=sequence_length
        or (max_length if cuts_in_graph(model) else model.config.max_sequence_length),
    )


def _export(
    file: IdsFile | TextFile, path: Path, quantization: str, has_texts: bool
) -> tuple[TFLiteReport, list[str]]:
    """Returns the report, and what to warn of."""
    is_exact = quantization == "float32"
    reference = reference_for(file.model, file.sample.check, file.padded_length)
    graph = convert(
        file.model,
        file.padded_length,
        takes_text=isinstance(file, TextFile),
        keeps_kernels=quantization == "int4",
    )
    if not is_exact:
        # Once the graph is quantized, a faulty conversion could not be told from rounding.
        reference.require_match(Runtime(graph.serialize()), every=False)
    if quantization == "float16":
        to_float16(graph)
    elif not is_exact:
        to_integers(graph, quantization, with_further_samples(file.model, file.sample.calibration))
    if isinstance(file, IdsFile) and file.padded_length:
        suit_gpu(graph, has_integer_weights=quantization in ("int8", "int4"))
    runtime = file.write(graph, path, is_exact)
    outputs = tuple(graph.names(graph.main.outputs))
    del graph

    if is_exact:
        reference.require_match(runtime, every=True)
    comparison = reference.compare(runtime)
    latency_ms, latency_tokens = reference.time(runtime)
    report = TFLiteReport(
        path=path,
        quantization=quantization,
        sequence_length=file.padded_length,
        size_bytes=path.stat().st_size,
        latency_ms=latency_ms,
        latency_tokens=latency_tokens,
        checked_texts=len(file.sample.check),
        outputs=outputs,
        **comparison._asdict(),
        **file.findings(),
    )
    warnings = []
    if not is_exact and (loss := _accuracy_warning(comparison, reference, quantization, has_texts)):
        warnings.append(loss)
    if report.misread:
        warnings.append(
            f"The file reads {len(report.misread)} characters or texts differently from "
            f"Python, such as {report.misread[0]!a:.80}. The report's `misread` lists them."
        )
    return report, warnings


def _accuracy_warning(
    found: Comparison, reference: Reference, quantization: str, has_texts: bool
) -> str | None:
    """A warning, if quantizing has changed the answers."""
    # One changed decision is always forgiven, since it may have been a near tie.
    least_agreement = min(_LEAST_AGREEMENT, 1 - 1.5 / max(reference.decisions, 2))
    if found.label_agreement is not None and found.label_agreement < least_agreement:
        fact = f"agrees with the model on only {found.label_agreement:.1%} of labels"
    elif found.cosine is not None and found.cosine < _LEAST_COSINE:
        fact = f"gives vectors whose mean cosine to the model's is only {found.cosine:.3f}"
    elif (
        found.label_agreement is None
        and found.cosine is None
        and found.largest_difference > _MOST_DRIFT * reference.spread()
    ):
        fact = f"gives values up to {found.largest_difference:.2g} from the model's"
    else:
        return None
    remedy = f'export with `quantization="{QUANTIZATIONS[QUANTIZATIONS.index(quantization) - 1]}"`'
    if quantization == "int4":
        remedy = f"train through the rounding with `shrink` as the last step, or {remedy}"
    elif not has_texts:
        remedy = f"pass a few hundred of your own texts as `sample_texts`, or {remedy}"
    return f"The {quantization} file {fact}. To keep the answers, {remedy}."
