"""A user's own Keras model, presented to the exports as a task's model is."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from bert_blocks.runtime.network import Limits
from bert_blocks.tasks.custom import TEXT_INPUTS, TOKEN_INPUTS, Columns, CustomTask, FurtherInput
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.export.own_inputs import read_inputs
from keras_bert_blocks.graph_tokenizer.layer import TokenizerLayer, giving_tokens
from keras_bert_blocks.layers import PositionEmbedding
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.layers.lora import adapted_layers, merged

_USUAL_LENGTH = 512
_PAIRS = [("the end", "no"), ("a", "Is it over?")]  # To check a model's own tokenizing on.
#: TensorFlow's ops that pass strings on as they are, or read only their shape.
_KEEPING_STRINGS = {"Identity", "Reshape", "EnsureShape", "ExpandDims", "Squeeze", "Shape", "Size"}
_KEEPING_STRINGS |= {"StridedSlice", "Pack", "Unpack", "ConcatV2"}
_ONE_TOKENIZER_LAYER = (
    "An export has one tokenizer, so the model's strings must go straight into one call of one "
    "`TokenizerLayer`, and nowhere else. Clean the texts before they reach the model, or use "
    "Keras's `model.export`."
)


class OwnModel:
    """Works out what `model` takes and gives. It runs the model, so make it inside `on_cpu`.

    Attributes:
        text_task: Its `export_inputs` are those of `token_ids`, `padding_mask` and
            `segment_ids` that the model takes. A `TokenizerLayer` in the model is given all three
            in place of its own.
        further: The model's other inputs.
        further_samples: Values of those to check an export on.
        has_real_samples: Whether the user gave those, or there are none.
        fixed_length: The only length that it takes, or `None`.
    """

    task = CustomTask.name

    def __init__(self, model: keras.Model, tokenizer: Tokenizer | None) -> None:
        self.model = model
        task: Any = CustomTask(self)  # type: ignore[arg-type]
        self.text_task = task
        self._layers = model._flatten_layers()  # Keras has no public way to list nested layers.
        if any(layer.quantization_mode for layer in self._layers):
            raise ValueError(
                "Keras has quantized this model. Export the original: `export_tflite` takes "
                "`quantization`."
            )
        layer = self._tokenizer_layer(tokenizer)
        self._inputs = inputs = read_inputs(model, layer is not None)
        self.further = inputs.further
        self.further_samples = {name: _made_up(each) for name, each in self.further.items()}
        self.has_real_samples = not self.further
        self.fit_record = FitRecord()
        if layer:
            tokenizer = layer.tokenizer
            is_pair = TEXT_INPUTS[1] in inputs.roles or inputs.shape[1:] == (2,)
            task.text_signatures = {"serving_default": TEXT_INPUTS[: 1 + is_pair]}
            self.fit_record.export_defaults = {"inputs": "text"}
        else:
            task.export_inputs = tuple(name for name in TOKEN_INPUTS if name in inputs.roles)
        #: In a `float32_copy`, the TensorFlow variables that it computes with.
        self.values: list[Any] = []
        #: The model's own variables that those stand for.
        self.variables: list[keras.Variable] = []
        self.labels = None
        #: Once it has been run, the model's nest of outputs with a name in place of each.
        self.output_names: Any = None

        self.config = Limits(
            vocabulary_size=self._vocabulary_size(tokenizer),
            max_sequence_length=self._position_limit(),
            num_segments=max(self._sizes("num_segments"), default=2),
            decoder_start_token_id=0,
        )
        probe = self.float32_copy()
        self.fixed_length = layer.sequence_length if layer else probe._only_length()
        if self.fixed_length:
            self.config = dataclasses.replace(self.config, max_sequence_length=self.fixed_length)
        limit = self.config.max_sequence_length
        self.max_length = min(limit, tokenizer.max_length) if tokenizer else limit
        self.tokenizer = tokenizer and tokenizer.limited(self.max_length)

        length = self.fixed_length or min(self.max_length, _USUAL_LENGTH)
        if error := probe.error_at(length):
            names = ", ".join(self.text_task.export_inputs)
            raise ValueError(
                f"The model cannot be run on {names} of {length} tokens; "
                "its own error is above. If it takes fewer, pass `tokenizer=tokenizer.limited(n)`."
            ) from error
        self.options = {"long_text": tokenizer.keep if tokenizer else "head"}
        self.options["outputs"] = probe.output_names
        if layer:
            probe._check_strings_are_unchanged(length)
            # Keras sorts a dict of inputs by name, so only the model knows which is the first text.
            if not probe._tokenizes_as(layer, self.max_length):
                self._inputs = probe._inputs = inputs.with_texts_swapped()
                if not probe._tokenizes_as(layer, self.max_length):
                    raise ValueError(_ONE_TOKENIZER_LAYER)

    def _tokenizer_layer(self, tokenizer: Tokenizer | None) -> TokenizerLayer | None:
        layers = [layer for layer in self._layers if isinstance(layer, TokenizerLayer)]
        if len(layers) > 1:
            raise ValueError(_ONE_TOKENIZER_LAYER)
        if (
            layers
            and tokenizer
            and tokenizer.backend.to_str() != layers[0].tokenizer.backend.to_str()
        ):
            raise ValueError("The model's `TokenizerLayer` has another tokenizer. Leave yours out.")
        return layers[0] if layers else None

    def _only_length(self) -> int | None:
        """A model that was built by calling it remembers that length, though it may take others.

        So another is tried. A Sequential model would run it even if it was declared with
        `Input((length,))`, which shows in its lack of a batch size.
        """
        batch, length = self._inputs.shape
        is_declared = isinstance(self.model, keras.Sequential) and batch is None
        return length if length and (is_declared or self.error_at(length - 1 or 2)) else None

    def _check_strings_are_unchanged(self, length: int) -> None:
        """An export's tokenizer reads the raw text, so it would skip any cleaning in the model."""
        import tensorflow as tf

        def run(*texts: Tensor) -> dict[str, Tensor]:
            ids = tf.ones((2, length), "int32")
            with giving_tokens(dict.fromkeys(TOKEN_INPUTS, ids)):
                return self._run(self._as_strings(list(texts)) | self.further_for(2))

        specs = [tf.TensorSpec([2], tf.string)] * len(TEXT_INPUTS)
        graph = tf.function(run).get_concrete_function(*specs).graph
        strings = [x for x in graph.inputs if x.dtype == tf.string]
        while strings:
            for op in strings.pop().consumers():
                if op.type not in _KEEPING_STRINGS:
                    raise ValueError(_ONE_TOKENIZER_LAYER)
                strings += [x for x in op.outputs if x.dtype == tf.string]

    def _tokenizes_as(self, layer: TokenizerLayer, most_tokens: int) -> bool:
        """Whether the model gives the same for strings as for one call of the layer on them."""
        import tensorflow as tf

        is_pair, pairs = self.text_task.needs_pairs, _PAIRS
        lengths = map(len, layer.tokenizer.limited(_USUAL_LENGTH, announce=False).encode(pairs))
        if not layer.sequence_length:  # The layer may give more tokens than the model takes.
            fitting = zip(pairs, lengths, strict=True)
            pairs = [pair for pair, length in fitting if length <= most_tokens] or [("a", "")]
        texts = [tf.constant(column) for column in zip(*pairs, strict=True)][: 1 + is_pair]
        further = self.further_for(len(pairs))
        found = self.serve({**layer(tuple(texts) if is_pair else texts[0]), **further})
        return all(
            found[name].shape == expected.shape and np.allclose(found[name], expected, atol=1e-4)
            for name, expected in self._run(self._as_strings(texts) | further).items()
        )

    def _as_strings(self, texts: list[Tensor]) -> dict[str, Tensor]:
        """One or two columns `[B]` of strings, in the shapes that the model takes."""
        import tensorflow as tf

        if self._inputs.shape[1:] == (2,):
            return {TEXT_INPUTS[0]: tf.stack([texts[0], texts[-1]], axis=1)}
        shape = [-1, *self._inputs.shape[1:]]
        return {name: tf.reshape(x, shape) for name, x in zip(TEXT_INPUTS, texts, strict=False)}

    def further_for(self, count: int) -> Columns:
        """So many rows of `further_samples`, which are repeated if need be."""
        return {name: x[np.arange(count) % len(x)] for name, x in self.further_samples.items()}

    def _sizes(self, attribute: str, kind: type = keras.Layer) -> list[int]:
        """The values of an integer attribute, in all the layers that have it."""
        sizes = (getattr(x, attribute, None) for x in self._layers if isinstance(x, kind))
        return [size for size in sizes if isinstance(size, int)]

    def _position_limit(self) -> int:
        limits = self._sizes("max_sequence_length")
        limits += self._sizes("sequence_length", PositionEmbedding)
        return min(limits, default=_USUAL_LENGTH)

    def _vocabulary_size(self, tokenizer: Tokenizer | None) -> int:
        sizes = self._sizes("vocabulary_size") + self._sizes("input_dim", keras.layers.Embedding)
        if not sizes and tokenizer is None:
            raise ValueError("The model has no token table that gives its size. Pass `tokenizer=`.")
        needed = tokenizer.vocabulary_size if tokenizer else 0
        if needed > (size := max(sizes, default=needed)):
            raise ValueError(
                f"The tokenizer has {needed} tokens but the model's table has {size} rows. Use the "
                "tokenizer that the model was made for."
            )
        return size

    def error_at(self, length: int) -> Exception | None:
        """What the model raises for inputs of this length, if anything."""
        try:
            tokens = {name: np.ones((2, length), "int32") for name in TOKEN_INPUTS}
            outputs = self.serve(tokens | self.further_for(2))
        except Exception as error:  # The user's own code may raise anything.
            return error
        for name, values in outputs.items():
            if values.shape[:1] != (2,) or values.dtype.name == "string":
                raise ValueError(
                    f"An export's outputs must be numbers, with a row for each text. `{name}` is "
                    f"{values.dtype.name} of shape {values.shape} for two. Leave it out."
                )
        return None

    def count_params(self) -> int:
        return self.model.count_params()

    def float32_copy(self) -> "OwnModel":
        """Only the weights are copied: a subclassed model cannot always be made again."""
        import tensorflow as tf

        other = copy.copy(self)
        variables = self.model.variables
        kept = merged(self.model, dict(enumerate(variables)))
        other.variables = [variables[number] for number in kept]
        arrays = map(keras.ops.convert_to_numpy, kept.values())
        other.values = [tf.Variable(_as_float32(tf.constant(x)), trainable=False) for x in arrays]
        return other

    @contextlib.contextmanager
    def _in_float32(self) -> Iterator[None]:
        """Has the model compute in float32 on the copied weights, and then leaves it as it was."""
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                if layer.compute_dtype in ("float16", "bfloat16"):
                    stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                    layer.dtype_policy = "float32"
            for layer in adapted_layers(self.model):
                stack.callback(setattr, layer, "is_merged", False)
                layer.is_merged = True
            scope = stack.enter_context(keras.StatelessScope())
            for update in zip(self.variables, self.values, strict=True):
                scope.add_update(update)
            yield

    def serve(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes the tokens and the further inputs, by name."""
        import tensorflow as tf

        if not self._inputs.takes_strings:
            return self._run(inputs)
        tokens = {name: tf.convert_to_tensor(inputs[name]) for name in TOKEN_INPUTS}
        unread = tf.fill(tf.shape(tokens["token_ids"])[:1], "")
        with giving_tokens(tokens):
            return self._run({**inputs, **self._as_strings([unread, unread])})

    def _run(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors = [keras.ops.convert_to_tensor(inputs[role]) for role in self._inputs.roles]
        with self._in_float32():
            outputs = self.model(
                keras.tree.pack_sequence_as(self._inputs.structure, tensors), training=False
            )
        named = {_name(path): _as_float32(x) for path, x in keras.tree.flatten_with_path(outputs)}
        self.output_names = keras.tree.pack_sequence_as(outputs, list(named))
        return named


def _made_up(wanted: FurtherInput) -> np.ndarray:
    """Values that any layer takes: positive numbers, and the first two rows of any table."""
    random, shape = np.random.default_rng(0), (16, *wanted.shape)
    values = (
        random.uniform(0.5, 2, shape)
        if wanted.dtype == "float32"
        else random.integers(2, size=shape)
    )
    return values.astype(wanted.dtype)


def _as_float32(x: Tensor) -> Tensor:
    return keras.ops.cast(x, "float32") if x.dtype.is_floating else x


def _name(path: tuple[Any, ...]) -> str:
    """A dict's outputs keep their keys. The others are `output`, or `output_0` and so on."""
    parts = path if path and isinstance(path[0], str) else ("output", *path)
    return "_".join(map(str, parts))
