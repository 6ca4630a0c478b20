"""The tokenizer as a Keras layer."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras

from bert_blocks import checks
from bert_blocks.text.cloning import find_tokenizer, tokenizer_digest
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.graph_tokenizer.tokenizing import assemble
from keras_bert_blocks.layers.common import Tensor, serializable

if TYPE_CHECKING:  # Other backends import TensorFlow only when a layer is made.
    from keras_bert_blocks.graph_tokenizer.to_tensorflow import Reader

_ASSET = "tokenizer.json"
# Stands for the tokenizer while a file loads: Keras makes the layer before it reads the assets.
_FROM_ASSETS: Any = object()

_given_tokens: contextvars.ContextVar[Mapping[str, Tensor] | None] = contextvars.ContextVar(
    "given_tokens", default=None
)


@contextlib.contextmanager
def giving_tokens(tokens: Mapping[str, Tensor]) -> Iterator[None]:
    """Inside it, a `TokenizerLayer` returns `tokens`, so an export can bring its own tokenizer."""
    token = _given_tokens.set(tokens)
    try:
        yield
    finally:
        _given_tokens.reset(token)


@serializable
class TokenizerLayer(keras.layers.Layer):
    """Tokenizes with TensorFlow ops, giving the ids that `tokenizer(texts)` gives.

    It runs eagerly, in `tf.function` and `tf.data`, and in a SavedModel, where it needs no
    tracking. It uses only TensorFlow's core ops.

    Args:
        tokenizer: A `Tokenizer`. Its `max_length` and `keep` decide how texts are truncated.
        sequence_length: The length to pad to, and to truncate to if it is below `max_length`.
            By default, texts are padded to the longest.

    Call arguments:
        texts: Strings `[B]`, pairs as a tuple `(first, second)` or as `[B, 2]`, or one string.

    Returns:
        `token_ids`, `padding_mask` and `segment_ids`, as int32 `[B, L]`, or as `[L]` for one
        string or a tuple of two strings.

    Example:

    ```python
    layer = TokenizerLayer(Tokenizer.from_pretrained("bert-tiny"))
    dataset = tf.data.Dataset.from_tensor_slices(["A wonderful film.", "Dull."])
    dataset = dataset.batch(2).map(layer)
    ```
    """

    def __init__(
        self, tokenizer: Tokenizer, *, sequence_length: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        # As in Keras's own text layers: other backends have no string tensors to convert to.
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self.supports_jit = False
        self.sequence_length = sequence_length
        self._reader: Reader | None = None
        if tokenizer is not _FROM_ASSETS:
            self._set_tokenizer(tokenizer)
        self.built = True

    def _set_tokenizer(self, tokenizer: Tokenizer) -> None:
        from keras_bert_blocks.graph_tokenizer.to_tensorflow import Reader

        if not isinstance(tokenizer, Tokenizer):
            raise TypeError(
                "`tokenizer` must be a Tokenizer, such as `model.tokenizer` or "
                f"`Tokenizer.from_pretrained(name)`. Received: {type(tokenizer).__name__}"
            )
        if self.sequence_length is not None:
            shortest = tokenizer.template.size(pair=False) + 1
            checks.check_integer("sequence_length", self.sequence_length, minimum=shortest)
            self.sequence_length = int(self.sequence_length)
        self._reader = Reader(tokenizer)
        self.tokenizer = tokenizer

    def __call__(self, texts: Any, **kwargs: Any) -> dict[str, Tensor]:
        from keras_bert_blocks.graph_tokenizer.inputs import as_tensors

        if not any(isinstance(part, keras.KerasTensor) for part in keras.tree.flatten(texts)):
            texts = as_tensors(texts)
        return super().__call__(texts, **kwargs)

    def call(self, texts: Any) -> dict[str, Tensor]:
        import tensorflow as tf

        if (given := _given_tokens.get()) is not None:
            return dict(given)
        if self._reader is None:
            raise ValueError(
                "This TokenizerLayer was made from a config, which holds no vocabulary, and its "
                "tokenizer is not in this process. Load it from a .keras file, or make it with "
                "`TokenizerLayer(tokenizer)`."
            )
        parts = keras.tree.flatten(texts)
        is_pair, length = len(parts) == 2, self.sequence_length
        arrays = assemble(self._reader.tokens.ids, self.tokenizer, is_pair, length)
        known = self._reader(parts, arrays, length)
        batch = {name: known[array] for name, array in arrays.inputs.items()}
        if parts[0].shape.rank == 0:
            batch = {name: value[0] for name, value in batch.items()}
        if keras.backend.backend() != "tensorflow" and tf.executing_eagerly():
            return {name: keras.ops.array(value.numpy()) for name, value in batch.items()}
        return batch

    def compute_output_spec(self, texts: Any) -> dict[str, keras.KerasTensor]:
        parts = keras.tree.flatten(texts)
        for part in parts:
            if part.dtype != "string":
                raise TypeError(
                    f"`texts` must hold strings. Received a tensor of {part.dtype}. "
                    'Use `keras.Input(shape=(), dtype="string")`.'
                )
        shape = (*parts[0].shape[:1], self.sequence_length)
        names = ("token_ids", "padding_mask", "segment_ids")
        return {name: keras.KerasTensor(shape, "int32") for name in names}

    def get_config(self) -> dict[str, Any]:
        digest = tokenizer_digest(None if self._reader is None else self.tokenizer)
        own = {"sequence_length": self.sequence_length, "tokenizer_digest": digest}
        return {**super().get_config(), **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TokenizerLayer":
        config = dict(config)
        return cls(find_tokenizer(config.pop("tokenizer_digest", None)) or _FROM_ASSETS, **config)

    def save_assets(self, dir_path: str) -> None:
        Path(dir_path, _ASSET).write_text(self.tokenizer.to_json(), "utf-8")

    def load_assets(self, dir_path: str) -> None:
        self._set_tokenizer(Tokenizer.from_json(Path(dir_path, _ASSET).read_bytes()))


def tokenize(tokenizer: Tokenizer, texts: Any) -> dict[str, Tensor]:
    """Tokenizes a batch in Python where its strings are known, and otherwise in the graph."""
    parts = keras.tree.flatten(texts)
    if any(_is_symbolic(part) for part in parts):
        return TokenizerLayer(tokenizer)(texts)
    if len(parts) == 2 and all(keras.ops.is_tensor(part) and part.ndim for part in parts):
        texts = list(zip(*(part.numpy().ravel() for part in parts), strict=True))
    return tokenizer(texts)


def _is_symbolic(value: Any) -> bool:
    is_traced = keras.ops.is_tensor(value) and not hasattr(value, "numpy")
    return is_traced or isinstance(value, keras.KerasTensor)
