"""A SavedModel for servers, which takes raw text or token ids."""

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.storage.atomic import PathLike, atomic_path, check_destination, check_replaceable
from bert_blocks.tasks.shared import familiarity
from bert_blocks.tasks.shared.task import Task
from bert_blocks.text.inputs import Text, as_texts
from bert_blocks.text.spans import EntityRule, parts_of, utf8
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.export.own_model import OwnModel
from keras_bert_blocks.export.portable import (
    AWKWARD,
    Exportable,
    as_exportable,
    fixed_length,
    further_inputs,
    take_further_samples,
)
from keras_bert_blocks.graph_tokenizer.tokenizing import assemble
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.models.keras_export import on_chief

if TYPE_CHECKING:
    from keras_bert_blocks.graph_tokenizer.to_tensorflow import Reader

_TOLERANCE = 1e-3


def export_saved_model(
    model: keras.Model,
    path: PathLike,
    *,
    raw_text: bool | None = None,
    sample_texts: Any = None,
    tokenizer: Tokenizer | PathLike | None = None,
) -> Path | str:
    """Writes a TensorFlow SavedModel, after checking that it gives the model's results.

    Its signatures are `serving_default(text)`, `pairs(text, text_pair)` and
    `tokens(token_ids, padding_mask, segment_ids)`. For question answering, `serving_default`
    takes `question` and `context`. Without raw text, `serving_default` is `tokens`. A long text
    is cut, or read in windows, as the model's `long_text` says.

    Args:
        model: A model from `build_bert`, or any Keras model on token inputs, or on strings that
            go into a `TokenizerLayer`. Each signature also takes such a model's further inputs.
        path: The folder to write, or a URL that `tf.io.gfile` takes. An earlier SavedModel there
            is replaced.
        raw_text: Whether to tokenize in the graph, which then also gives entities and answers as
            spans of the text. The default is to do so where it is possible.
        sample_texts: Texts of your own to check the export on, beside the built-in ones.
            With further inputs, it may be a dict of `text` and their values.
        tokenizer: For a model of your own, its `Tokenizer`, or a name or folder to load it from.

    Example:

    ```python
    export_saved_model(build_bert("bert-tiny", task="embedding"), "saved_models/embedder")
    ```
    """
    path = check_destination(path)
    check_replaceable(path, "saved_model.pb", "a SavedModel")
    source = as_exportable(model, tokenizer)
    sample_texts = take_further_samples(source, sample_texts)
    samples = [] if sample_texts is None else as_texts(sample_texts, "sample_texts")

    def export() -> None:
        copy = source.float32_copy()
        if (reader := _text_reader(copy, raw_text)) is not None:
            _check_same_ids(copy.text_task, reader, samples)
        with atomic_path(path) as partial, tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model") if _is_pattern(partial) else partial
            _verify(_saved(copy, reader, folder), copy, reader)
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
    """Whether TensorFlow, which finds a SavedModel's weights by globbing, would miss them there.

    A `*` or a `?` does no harm, since it matches itself.
    """
    return any(character in Path(path).as_posix() for character in "[\\")


def _saved(model: Exportable, reader: "Reader | None", folder: Path) -> Any:
    """Writes the SavedModel and loads it again."""
    import tensorflow as tf

    root = tf.Module()  # TensorFlow saves only the variables that the root object holds.
    if isinstance(model, OwnModel):
        root.weights = model.values
    else:
        root.weights = [weight.value for weight in model.variables]
    tf.saved_model.save(root, str(folder), _signatures(model, reader))
    return tf.saved_model.load(str(folder))


def _text_reader(model: Exportable, raw_text: bool | None) -> "Reader | None":
    """The graph's tokenizer, or `None` if the export is to take only token ids."""
    from keras_bert_blocks.graph_tokenizer.to_tensorflow import Reader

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
        return Reader(tokenizer)
    except ValueError as error:
        raise ValueError(f"{error} Pass `raw_text=False` to export for token ids only.") from error


def _with_labels(model: Exportable, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds the name of each head's likeliest label, and whether a classifier accepts the text."""
    import tensorflow as tf

    outputs = dict(outputs)
    for task in model.text_task.parts:
        if task.label_output:
            likeliest = tf.argmax(outputs[task.export_output], -1)
            outputs[task.label_output] = tf.gather(list(task.labels), likeliest)
    if model.text_task.has_classes:
        share = outputs.get(familiarity.OUTPUT, tf.ones_like(outputs["scores"][:, 0]))
        outputs["accepted"] = share >= model.text_task.model.threshold
    return outputs


def _span_values(texts: Tensor, synonyms: dict[str, str]) -> Tensor:
    """Each span's `Entity.value`. The keys are made as `synonym_key` makes them."""
    import tensorflow as tf

    if not synonyms:
        return tf.identity(texts)
    spaced = tf.strings.regex_replace(tf.strings.lower(texts, "utf-8"), r"[\s\pZ]+", " ")
    keys, values = ([utf8(text) for text in each] for each in (synonyms, synonyms.values()))
    # The known keys come first, so `unique` numbers them in their order, and other texts higher.
    numbers = tf.unique(tf.concat([keys, tf.reshape(spaced, [-1])], 0)).idx[len(keys) :]
    numbers = tf.reshape(numbers, tf.shape(texts))
    found = tf.gather(values, tf.minimum(numbers, len(keys) - 1))
    return tf.where(numbers < len(keys), found, texts)


def _signatures(model: Exportable, reader: "Reader | None") -> dict[str, Any]:
    import tensorflow as tf

    from keras_bert_blocks.export.windows import serve_in_windows

    task, length, further = model.text_task, fixed_length(model), further_inputs(model)

    def signature(function: Any, names: tuple[str, ...], shape: list[Any], dtype: str) -> Any:
        specs = [tf.TensorSpec(shape, dtype, name) for name in names]
        specs += [tf.TensorSpec([None, *x.shape], x.dtype, name) for name, x in further.items()]
        return tf.function(function, input_signature=specs, autograph=False).get_concrete_function()

    def forward(*tensors: Tensor) -> dict[str, Tensor]:
        served = model.serve(dict(zip((*task.export_inputs, *further), tensors, strict=True)))
        return _with_labels(model, served)

    # The one function that holds the model, so that the file has one copy of its graph.
    from_tokens = signature(forward, task.export_inputs, [None, length], "int32")

    def from_text(*tensors: Tensor) -> dict[str, Tensor]:
        assert reader is not None
        count = len(tensors) - len(further)
        texts, others = tensors[:count], tensors[count:]
        if task.options["long_text"] == "windows":
            tokens, outputs = serve_in_windows(task, reader, from_tokens, texts)
            outputs = _with_labels(model, outputs)
        else:
            batch = assemble(reader.tokens.ids, task.need_tokenizer(), len(texts) == 2, length)
            known = reader(texts, batch, length)
            tokens = {name: known[batch.inputs[name]] for name in task.export_inputs}
            outputs = from_tokens(*tokens.values(), *others)
            if task.span_rule:
                outputs |= reader.spans(task.span_rule, batch, known, outputs, texts[-1])
        if isinstance(task.span_rule, EntityRule):
            outputs["span_values"] = _span_values(outputs["span_texts"], model.fit_record.synonyms)
        # Outputs for each token are of no use without the tokens.
        return outputs if task.per_text and not task.span_rule else tokens | outputs

    signatures = {"serving_default": from_tokens, "tokens": from_tokens}
    if reader is not None:
        for name, inputs in task.text_signatures.items():
            signatures[name] = signature(from_text, inputs, [None], "string")
    return signatures


def _verify(loaded: Any, model: Exportable, reader: "Reader | None") -> None:
    """Raises unless every signature of the loaded export gives the model's outputs."""
    import tensorflow as tf

    def compare(signature: str, inputs: dict[str, Any], tokens: dict[str, np.ndarray]) -> None:
        others = model.further_for(len(tokens["token_ids"])) if isinstance(model, OwnModel) else {}
        inputs, tokens = inputs | others, tokens | others
        found = loaded.signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})
        rule = model.text_task.span_rule
        for name, expected in model.serve(tokens).items():
            is_close = np.isclose(found[name], expected, rtol=_TOLERANCE, atol=_TOLERANCE)
            if rule and name in rule.outputs:  # Joining windows replaces the padding's logits.
                is_close = is_close[tokens["padding_mask"] > 0]
            if not is_close.all():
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
    if reader is None:
        return
    tokenizer = _silent_tokenizer(model.text_task)
    for signature, names in model.text_task.text_signatures.items():
        columns = [AWKWARD, AWKWARD[::-1]][: len(names)]
        rows = list(zip(*columns, strict=True))
        if model.options["long_text"] == "windows":  # `serve` reads only one window.
            room = model.max_length - tokenizer.template.size(pair=len(names) == 2)
            sizes = [sum(map(len, parts)) for parts in tokenizer.split(rows)]
            rows = [row for row, size in zip(rows, sizes, strict=True) if size <= room]
            rows = rows or [("",) * len(names)]
        tokens = _python_tokens(tokenizer, rows, fixed_length(model))
        compare(signature, dict(zip(names, zip(*rows, strict=True), strict=True)), tokens)


def _silent_tokenizer(task: Task) -> Tokenizer:
    """The task's tokenizer, without its warnings about the awkward texts that checks use."""
    tokenizer = task.need_tokenizer()
    return tokenizer.limited(tokenizer.max_length, announce=False)


def _python_tokens(
    tokenizer: Tokenizer, rows: list[Any], length: int | None
) -> dict[str, np.ndarray]:
    texts = [row if len(row) == 2 else row[0] for row in rows]
    return tokenizer.pad(tokenizer.encode(texts), length)


def _check_same_ids(task: Task, reader: "Reader", samples: list[Text]) -> None:
    """Raises if the graph tokenizes a text, or a pair where the export takes pairs, differently."""
    import tensorflow as tf

    tokenizer = _silent_tokenizer(task)
    strings = AWKWARD + [part for sample in samples for part in parts_of(sample)]
    for names in task.text_signatures.values():
        columns = [strings, strings[::-1]][: len(names)]
        rows = list(zip(*columns, strict=True))
        expected = _python_tokens(tokenizer, rows, None)["token_ids"].tolist()
        batch = assemble(reader.tokens.ids, tokenizer, len(columns) == 2, None)
        known = reader([tf.constant(list(map(utf8, column))) for column in columns], batch, None)
        found = known[batch.inputs["token_ids"]].numpy().tolist()
        for row, ours, theirs in zip(rows, expected, found, strict=True):
            if any(a != b for a, b in zip(ours, theirs, strict=False)):
                raise ValueError(
                    f"In the graph, {' and '.join(map(repr, row)):.80} gets other tokens than in "
                    "Python, so nothing was written. Pass `raw_text=False` and tokenize in the "
                    "client."
                )
