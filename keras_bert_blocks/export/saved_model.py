"""A SavedModel for servers, which takes raw text or token ids."""

import contextlib
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.storage.atomic import PathLike, atomic_path, check_destination, check_replaceable
from bert_blocks.text.inputs import as_texts
from keras_bert_blocks.export.own_model import OwnModel
from keras_bert_blocks.export.portable import (
    AWKWARD,
    Exportable,
    as_exportable,
    fixed_length,
)
from keras_bert_blocks.graph_tokenizer import TokenizerLayer
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.models.keras_export import on_chief

_TOLERANCE = 1e-3


def export_saved_model(
    model: Any,
    path: PathLike,
    *,
    raw_text: bool | None = None,
    sample_texts: Any = None,
    tokenizer: Any = None,
) -> Path | str:
    """Writes a TensorFlow SavedModel, after checking that it gives the model's results.

    Its signatures are `serving_default(text)`, `pairs(text, text_pair)` and
    `tokens(token_ids, padding_mask, segment_ids)`. For question answering, `serving_default`
    takes `question` and `context`. Without raw text, `serving_default` is `tokens`.

    Args:
        model: A model from `build_bert`, or any Keras model on token inputs.
        path: The folder to write, or a URL that `tf.io.gfile` takes. An earlier SavedModel there
            is replaced.
        raw_text: Whether to tokenize in the graph, which then also gives entities and answers as
            spans of the text. The default is to do so where it is possible.
        sample_texts: Texts of your own to check the export on, beside the built-in ones.
        tokenizer: For a model of your own, its `Tokenizer`, or a name or folder to load it from.

    Example:

    ```python
    export_saved_model(build_bert("bert-tiny", task="embedding"), "saved_models/embedder")
    ```
    """
    path = check_destination(path)
    check_replaceable(path, "saved_model.pb", "a SavedModel")
    samples = [] if sample_texts is None else as_texts(sample_texts, "sample_texts")
    source = as_exportable(model, tokenizer)

    def export() -> None:
        copy = source.float32_copy()
        layer = _tokenizer_layer(copy, raw_text)
        with atomic_path(path) as partial, tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model") if _is_pattern(partial) else partial
            _verify(_saved(copy, layer, folder), copy, layer, samples)
            if folder != partial:
                shutil.move(folder, partial)

    on_chief(model, export)
    if _is_pattern(path):
        checks.announce(
            f"The SavedModel is whole, but TensorFlow takes the path {path} for a pattern and "
            "will not find its weights. Load it through a link, or move it to a plainer path."
        )
    return path


def _is_pattern(path: PathLike) -> bool:
    """TensorFlow globs for a SavedModel's weights. A `*` or a `?` at least matches itself."""
    return any(character in Path(path).as_posix() for character in "[\\")


def _is_quicker_transposed(kernel: keras.Variable) -> bool:
    """oneDNN multiplies a few rows by a large kernel fastest if it has a row for each output."""
    return kernel.dtype == "float32" and math.prod(kernel.shape) >= 2**20


def _saved(model: Exportable, layer: Any, folder: Path) -> Any:
    """Writes the SavedModel and loads it again."""
    import tensorflow as tf

    root, transposed = tf.Module(), []
    if isinstance(model, OwnModel):
        root.weights = model.values
    else:
        root.weights = []
        for weight in model.variables:
            stored = weight.value
            if weight.name == "kernel" and _is_quicker_transposed(weight):
                transposed.append((weight, stored := tf.Variable(tf.transpose(stored))))
            root.weights.append(stored)
    tf.saved_model.save(root, str(folder), _signatures(model, layer, transposed))
    return tf.saved_model.load(str(folder))


def _tokenizer_layer(model: Exportable, raw_text: bool | None) -> Any:
    takes_text = bool(model.text_task.text_signatures)
    if raw_text and not takes_text:
        raise ValueError(
            f"A {model.task} SavedModel is the forward pass, from source and decoder token ids. "
            "Generating in the graph is not supported, so leave `raw_text` out."
        )
    if raw_text is False or (not raw_text and (model.tokenizer is None or not takes_text)):
        return None
    tokenizer = model.text_task.need_tokenizer()
    try:
        layer = TokenizerLayer(tokenizer, sequence_length=fixed_length(model))
    except ValueError as error:
        raise ValueError(f"{error} Pass `raw_text=False` to export for token ids only.") from error
    if model.options["long_text"] == "windows":
        checks.announce(
            f"The SavedModel reads the first {model.max_length} tokens of a text, without windows."
        )
    return layer


def _outputs(model: Exportable, tokens: dict[str, Tensor]) -> dict[str, Tensor]:
    import tensorflow as tf

    outputs = dict(model.serve(tokens))
    for task in model.text_task.parts:
        if task.label_output:
            likeliest = tf.argmax(outputs[task.export_output], -1)
            outputs[task.label_output] = tf.gather(list(task.labels), likeliest)
    return outputs


def _signatures(model: Exportable, layer: Any, transposed: list[Any]) -> dict[str, Any]:
    import tensorflow as tf

    def signature(function: Any, names: tuple[str, ...], shape: list[Any], dtype: str) -> Any:
        specs = [tf.TensorSpec(shape, dtype, name) for name in names]
        return tf.function(function, input_signature=specs, autograph=False).get_concrete_function()

    def forward(*tensors: Tensor) -> dict[str, Tensor]:
        # TensorFlow folds these transposes into the products.
        kernels = [(kernel, tf.transpose(stored)) for kernel, stored in transposed]
        with keras.StatelessScope(kernels) if kernels else contextlib.nullcontext():
            return _outputs(model, dict(zip(model.text_task.export_inputs, tensors, strict=True)))

    # The one function that holds the model, so that the file has one copy of its graph.
    shape = [None, fixed_length(model)]
    from_tokens = signature(forward, model.text_task.export_inputs, shape, "int32")

    def from_text(*texts: Tensor) -> dict[str, Tensor]:
        task, (batch, known) = model.text_task, layer._read(texts)
        tokens = {name: known[batch.inputs[name]] for name in task.export_inputs}
        outputs = from_tokens(*tokens.values())
        if rule := task.span_rule:
            outputs |= layer._reader.spans(rule, batch, known, outputs, texts[-1])
        # Outputs for each token are of no use without the tokens.
        return outputs if task.per_text and not rule else tokens | outputs

    signatures = {"serving_default": from_tokens, "tokens": from_tokens}
    for name, inputs in model.text_task.text_signatures.items() if layer else ():
        signatures[name] = signature(from_text, inputs, [None], "string")
    return signatures


def _verify(loaded: Any, model: Exportable, layer: Any, samples: list[Any]) -> None:
    import tensorflow as tf

    def compare(signature: str, inputs: dict[str, Any], tokens: dict[str, np.ndarray]) -> None:
        found = loaded.signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})
        for name, expected in model.serve(tokens).items():
            if not np.allclose(found[name], expected, rtol=_TOLERANCE, atol=_TOLERANCE):
                raise ValueError(
                    f"The export's `{signature}` signature gives another `{name}` than the model, "
                    "or NaN, so nothing was written. Check that the model's weights are finite."
                )

    shape = 2, fixed_length(model) or min(model.max_length, 8)
    ids = np.random.default_rng(0).integers(model.config.vocabulary_size, size=shape, dtype="int32")
    tokens = {
        "token_ids": ids,
        "padding_mask": (np.arange(shape[1]) < [[shape[1]], [shape[1] - 1]]).astype("int32"),
        "segment_ids": np.zeros_like(ids),
    }
    tokens = {name: tokens.get(name, ids[:, :2]) for name in model.text_task.export_inputs}
    compare("tokens", tokens, tokens)
    strings = AWKWARD + [part for s in samples for part in ([s] if isinstance(s, str) else s)]
    for signature, names in model.text_task.text_signatures.items() if layer else ():
        columns = dict(zip(names, (strings, strings[::-1]), strict=False))
        texts = strings if len(names) == 1 else list(zip(*columns.values(), strict=True))
        _check_same_ids(model, layer, texts)
        few = len(AWKWARD)
        tokens = _check_same_ids(model, layer, texts[:few])
        compare(signature, {name: column[:few] for name, column in columns.items()}, tokens)


def _check_same_ids(model: Exportable, layer: Any, texts: list[Any]) -> dict[str, np.ndarray]:
    tokenizer = model.text_task.need_tokenizer()
    encodings = tokenizer.limited(tokenizer.max_length, announce=False).encode(texts)
    expected = tokenizer.pad(encodings, fixed_length(model))
    found = layer(np.array(texts, object))["token_ids"].numpy().tolist()
    for text, ours, theirs in zip(texts, expected["token_ids"].tolist(), found, strict=True):
        if any(a != b for a, b in zip(ours, theirs, strict=False)):
            raise ValueError(
                f"In the graph, {text!r:.80} gets other tokens than in Python, so nothing was "
                "written. Pass `raw_text=False` and tokenize in the client."
            )
    return expected
