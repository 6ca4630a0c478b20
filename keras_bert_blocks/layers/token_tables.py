"""The tables that give each token its vector."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from bert_blocks import checks
from bert_blocks.config.parameters import CODEBOOK_SIZE, code_rows
from keras_bert_blocks.layers import codebooks
from keras_bert_blocks.layers.common import (
    Block,
    Shape,
    Tensor,
    as_rows,
    known_values,
    serializable,
    shaped_like,
)
from keras_bert_blocks.layers.inputs import checked_inputs

_LONGEST = 255  # A token's length is one byte.


def look_up_rows(name: str, table: Tensor, ids: Tensor, dtype: str, offset: int = 0) -> Tensor:
    """Returns the rows `ids + offset` of `table`."""
    # A graph that is being traced has no values to check. `fit` and `predict` check theirs first.
    if (values := known_values(ids)) is not None:
        checks.check_ids(name, values, table.shape[0] - offset)
    ids = ops.cast(ids, "int32") + offset if offset else ops.cast(ids, "int32")
    # The reshape is free, and makes TensorFlow's gradient dense. Keras's optimizers square a
    # sparse gradient without merging repeated ids, which moves common tokens much too far.
    # Also, once a variable itself has been gathered from, TensorFlow copies it at every read.
    rows = ops.take(ops.reshape(table, table.shape), ids, axis=0)
    return ops.cast(rows, dtype)


@serializable
class FactorizedEmbedding(Block):
    """A narrow token table followed by a projection, as in ALBERT: `[B, L]` to `[B, L, H]`.

    Args:
        vocabulary_size: Rows in the table.
        embedding_dim: Width of the table. `None` gives an ordinary table with no projection.
        hidden_dim: Width of the output.
        mask_zero: Whether id 0 is padding, to be masked in later layers.

    Example:

    ```python
    embedding = FactorizedEmbedding(vocabulary_size=30000, embedding_dim=128, hidden_dim=768)
    vectors = embedding(np.array([[2, 817, 3]]))
    ```
    """

    config_fields: tuple[str, ...] = ("vocabulary_size", "embedding_dim", "hidden_dim", "mask_zero")

    def __init__(
        self,
        vocabulary_size: int,
        embedding_dim: int | None,
        hidden_dim: int,
        *,
        mask_zero: bool = False,
        **kwargs: Any,
    ) -> None:
        # Keras would cast ids that arrive as floats to half precision, and so round them.
        super().__init__(**{"autocast": False, **kwargs})
        self.vocabulary_size = vocabulary_size
        self.embedding_dim = embedding_dim
        self.hidden_dim = hidden_dim
        self.mask_zero = mask_zero
        self._check_arguments()

    @property
    def table_width(self) -> int:
        return self.embedding_dim or self.hidden_dim

    def build(self, inputs_shape: Shape | None = None) -> None:
        self._build_table()
        if self.embedding_dim:
            self.projection = self._dense("projection", self.embedding_dim, self.hidden_dim)

    def _build_table(self) -> None:
        self.embeddings = self.add_weight(
            name="embeddings",
            shape=(self.vocabulary_size, self.table_width),
            initializer=self._initializer(),
            autocast=False,
        )

    def __call__(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().__call__(checked_inputs(inputs), *args, **kwargs)

    def call(self, inputs: Tensor) -> Tensor:
        return self.project(self.look_up(inputs))

    def look_up(self, token_ids: Tensor) -> Tensor:
        """`[B, L]` to `[B, L, E]`."""
        return look_up_rows("token_ids", self.embeddings, token_ids, self.compute_dtype)

    def project(self, vectors: Tensor) -> Tensor:
        """`[B, L, E]` to `[B, L, H]`."""
        if not self.embedding_dim:
            return vectors
        return shaped_like(self.projection(as_rows(vectors)), vectors)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None = None) -> Tensor | None:
        return ops.not_equal(inputs, 0) if self.mask_zero else previous_mask

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (*inputs_shape, self.hidden_dim)

    # Reading and writing the table, however it is stored

    @property
    def table_weights(self) -> list[keras.Variable]:
        """The weights that hold the table. Only the first can be trained."""
        return [self.embeddings]

    def trainable_table(self) -> keras.Variable | None:
        return self.table_weights[0] if self.table_weights[0].trainable else None

    def read_rows(self, token_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Some rows of the table, without copying the rest, which may take hundreds of MB."""
        ids = np.asarray(token_ids, "int32")
        return ops.convert_to_numpy(look_up_rows("token_ids", self.embeddings, ids, "float32"))

    def assign_rows(self, token_ids: Sequence[int] | np.ndarray, rows: np.ndarray) -> None:
        places, values = np.array(token_ids, "int32")[:, None], ops.cast(rows, self.variable_dtype)
        self.embeddings.assign(ops.scatter_update(self.embeddings, places, values))

    def assign_table(self, table: np.ndarray, order: Sequence[int] | None = None) -> None:
        """`order` lists the ids by importance, for a table that stores some more exactly."""
        self.embeddings.assign(table)


@serializable
class QuantizedEmbedding(FactorizedEmbedding):
    """A token table of codes, in about a fortieth of the bytes: `[B, L]` to `[B, L, H]`.

    A token's vector is cut into `token_codes` runs, and each run is stored as one byte that picks
    an entry of a codebook (product quantization). Common tokens have further rows of codes, each
    for the error that the rows before it leave. Training changes the codebook, but no code.

    Args:
        vocabulary_size: Tokens in the table.
        hidden_dim: Width of the output.
        token_codes: Bytes in a row of codes. 32 are enough to tell words apart.
        refined_tokens: How many tokens have a second row. A third of those have a third row, and
            so on, up to five rows.
        embedding_dim: Optional narrower width of the table, which is then projected (ALBERT).
        mask_zero: Whether id 0 is padding, to be masked in later layers.

    Example:

    ```python
    table = np.random.normal(size=(2000, 64))
    embedding = QuantizedEmbedding(2000, 64, token_codes=16, refined_tokens=500)
    embedding.quantize(table)
    vectors = embedding(np.array([[2, 817, 3]]))
    ```
    """

    config_fields = (*FactorizedEmbedding.config_fields, "token_codes", "refined_tokens")

    def __init__(
        self,
        vocabulary_size: int,
        hidden_dim: int,
        token_codes: int = 32,
        *,
        refined_tokens: int = 0,
        embedding_dim: int | None = None,
        mask_zero: bool = False,
        **kwargs: Any,
    ) -> None:
        self.token_codes = token_codes
        self.refined_tokens = refined_tokens
        checks.check_integer("token_codes", token_codes)
        super().__init__(vocabulary_size, embedding_dim, hidden_dim, mask_zero=mask_zero, **kwargs)

    @property
    def _sizes(self) -> np.ndarray:
        """How many tokens have a first row of codes, a second, and so on."""
        return np.array(code_rows(self.vocabulary_size, self.refined_tokens), "int32")

    def _build_table(self) -> None:
        sizes, run = self._sizes, -(-self.table_width // self.token_codes)
        #: The entries that a code picks from.
        self.codebook = self.add_weight(
            name="codebook",
            shape=(CODEBOOK_SIZE, run),
            initializer=self._initializer(),
            autocast=False,
        )
        #: The first row of codes of every token, in the order of `ranks`. Then the second rows.
        self.codes = self._constant("codes", self._random_codes(sizes.sum()), "uint8")
        #: Each token's place in the order of importance. Two bytes are usually enough.
        narrow = "int16" if self.vocabulary_size <= np.iinfo("int16").max else "int32"
        self.ranks = self._constant("ranks", np.arange(self.vocabulary_size), narrow)
        #: The factor for a token's first row, for its second, and so on.
        self.scales = self._constant("scales", 0.5 ** np.arange(len(sizes)) / _LONGEST)
        #: The factor for each token, which gives its vector the right length.
        self.lengths = self._constant("lengths", np.full(self.vocabulary_size, _LONGEST), "uint8")
        #: What all the vectors have in common.
        self.centre = self._constant("centre", np.zeros(self.table_width))

    def _constant(self, name: str, values: np.ndarray, dtype: str = "float32") -> keras.Variable:
        return self.add_weight(
            name=name,
            shape=values.shape,
            initializer=lambda shape, dtype: ops.convert_to_tensor(values.astype(dtype)),
            dtype=dtype,
            trainable=False,
            autocast=False,
        )

    def _random_codes(self, rows: int) -> np.ndarray:
        """With these, an untrained table gives every token a vector of its own."""
        shape = (rows, self.token_codes)
        return np.random.default_rng(0).integers(CODEBOOK_SIZE, size=shape, dtype="uint8")

    def look_up(self, token_ids: Tensor) -> Tensor:
        """`[B, L]` to `[B, L, E]`."""
        vectors = self._decode(ops.reshape(token_ids, (-1,)))
        vectors = ops.reshape(vectors, (*ops.shape(token_ids), self.table_width))
        return ops.cast(vectors, self.compute_dtype)

    def _decode(self, token_ids: Tensor) -> Tensor:
        """`[tokens]` to `[tokens, E]`, in float32."""
        sizes, padded_width = self._sizes, self.token_codes * self.codebook.shape[1]
        ranks = ops.expand_dims(look_up_rows("token_ids", self.ranks, token_ids, "int32"), 1)
        # Every token looks up as many rows as the commonest has. Those that it lacks count 0 times.
        rows = ops.minimum(ranks, sizes - 1) + (np.cumsum(sizes, dtype="int32") - sizes)
        lengths = ops.expand_dims(look_up_rows("token_ids", self.lengths, token_ids, "float32"), 1)
        factors = ops.cast(ops.less(ranks, sizes), "float32") * self.scales * lengths
        codes = look_up_rows("codes", self.codes, ops.reshape(rows, (-1,)), "int32")
        runs = look_up_rows("codes", self.codebook, ops.reshape(codes, (-1,)), "float32")
        parts = ops.reshape(runs, (-1, len(sizes), padded_width))
        vectors = ops.sum(parts * ops.expand_dims(factors, 2), axis=1)
        if padded_width > self.table_width:
            vectors = vectors[:, : self.table_width]
        return vectors + self.centre

    @property
    def embeddings(self) -> Tensor:
        """The whole table that the codes stand for, `[V, E]`."""
        return self._decode(ops.arange(self.vocabulary_size, dtype="int32"))

    @property
    def table_weights(self) -> list[keras.Variable]:
        return [self.codebook, self.codes, self.ranks, self.scales, self.lengths, self.centre]

    def read_rows(self, token_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        return ops.convert_to_numpy(self._decode(np.asarray(token_ids, "int32")))

    def quantize(self, table: np.ndarray, order: Sequence[int] | None = None) -> None:
        """Learns a codebook and codes that stand for `table`, `[V, E]`.

        Args:
            order: All the ids, from the most important token to the least. The default is their
                own order, since most vocabularies list common pieces first.
        """
        count = self.vocabulary_size
        table = np.asarray(ops.convert_to_numpy(table), "float32")
        if table.shape != (count, self.table_width) or not np.isfinite(table).all():
            raise ValueError(
                f"`table` must hold finite numbers in the shape {(count, self.table_width)}. "
                f"Received the shape {table.shape}."
            )
        ids = np.arange(count) if order is None else np.asarray(order)
        if not np.array_equal(np.sort(ids), np.arange(count)):
            raise ValueError(f"`order` must list each id from 0 to {count - 1} once.")
        if not self.built:
            self.build()
        # Tokens with as many rows are put in the order of their ids, which tells nothing of the
        # texts that their importance was learnt from.
        depths = (np.argsort(ids)[:, None] < self._sizes).sum(axis=1)
        ids = np.argsort(-depths, kind="stable")
        centre = table.mean(axis=0)
        vectors = table[ids] - centre
        code = codebooks.learn(vectors, self.token_codes, len(self._sizes))
        codes, lengths = code.encode(vectors, depths[ids])
        step = lengths.max() / _LONGEST or 1
        self.codebook.assign(code.codebook)
        self.codes.assign(np.concatenate([x[:n] for x, n in zip(codes, self._sizes, strict=True)]))
        self.ranks.assign(np.argsort(ids))
        self.scales.assign(code.scales * step)
        self.lengths.assign(np.rint(lengths / step)[np.argsort(ids)])
        self.centre.assign(centre)

    def assign_table(self, table: np.ndarray, order: Sequence[int] | None = None) -> None:
        self.quantize(table, order)

    def assign_rows(self, token_ids: Sequence[int] | np.ndarray, rows: np.ndarray) -> None:
        """Gives some tokens the nearest vectors that the present codebook has."""
        codebook, all_codes, ranks, scales, all_lengths, centre = (
            np.array(ops.convert_to_numpy(weight)) for weight in self.table_weights
        )
        ids, sizes = list(token_ids), self._sizes
        has_row = ranks[ids][:, None] < sizes
        code = codebooks.ProductCode(
            codebook.astype("float32"), scales / scales[0], self.token_codes
        )
        codes, lengths = code.encode(np.float32(rows) - centre, has_row.sum(axis=1))
        places = ranks[ids][:, None] + (np.cumsum(sizes) - sizes)
        all_codes[places[has_row]] = codes.swapaxes(0, 1)[has_row]
        all_lengths[ids] = np.minimum(np.rint(lengths / scales[0]), _LONGEST)
        self.codes.assign(all_codes)
        self.lengths.assign(all_lengths)
