"""Token, position and segment embeddings."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from bert_blocks import checks
from bert_blocks.config.input_names import standard_inputs
from bert_blocks.config.layer_rules import check_padding_row
from keras_bert_blocks.layers.common import (
    Block,
    Shape,
    Size,
    Tensor,
    arguments_of,
    as_rows,
    first_given,
    serializable,
    shaped_like,
    width_of,
)
from keras_bert_blocks.layers.inputs import Inputs, check_order, checked_inputs
from keras_bert_blocks.layers.positions import positions_skipping, sinusoids
from keras_bert_blocks.layers.token_tables import (
    FactorizedEmbedding,
    QuantizedEmbedding,
    look_up_rows,
)


@serializable
class PositionEmbedding(Block):
    """A vector for each position: `[B, L, H]` to `[B, L, H]`.

    Args:
        sequence_length: The most positions in a sequence.
        position_type: `"learned"`, or `"sinusoidal"` for the fixed waves of Vaswani et al.
        position_offset: Unused rows at the start of the table.
        add: Whether to return `inputs` plus the vectors, as a `Sequential` model needs. Otherwise
            the vectors are returned alone, and only the shape of `inputs` is read.

    Call arguments:
        inputs: `[B, L, H]`.
        position_ids: Optional `[B, L]`, counted from 0. The default is 0 to L - 1.

    Example:

    ```python
    model = keras.Sequential([keras.layers.Embedding(1000, 16), PositionEmbedding(128, add=True)])
    vectors = model(np.array([[2, 817, 3]]))
    ```
    """

    config_fields = ("sequence_length", "position_type", "position_offset", "add")

    def __init__(
        self,
        sequence_length: int,
        position_type: str = "learned",
        *,
        position_offset: int = 0,
        add: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        checks.check_choice("position_type", position_type, ["learned", "sinusoidal"])
        self.sequence_length = sequence_length
        self.position_type = position_type
        self.position_offset = position_offset
        self.add = add
        self._check_arguments()

    def build(self, inputs_shape: Shape) -> None:
        shape = (self.position_offset + self.sequence_length, width_of(inputs_shape))
        if self.position_type == "learned":
            self.embeddings = self.add_weight(
                name="embeddings", shape=shape, initializer=self._initializer(), autocast=False
            )
        else:
            self.embeddings = sinusoids(*shape)

    def call(self, inputs: Tensor, position_ids: Tensor | None = None) -> Tensor:
        vectors = self.look_up(ops.shape(inputs)[1], position_ids)
        return inputs + vectors if self.add else ops.broadcast_to(vectors, ops.shape(inputs))

    def look_up(self, length: Size, position_ids: Tensor | None = None) -> Tensor:
        """Returns `[B, L, H]` for `position_ids`, or else `[L, H]`."""
        offset = self.position_offset
        if position_ids is not None:
            return look_up_rows(
                "position_ids", self.embeddings, position_ids, self.compute_dtype, offset
            )
        rows = ops.arange(length, dtype="int32")
        # PyTorch infers shapes on "meta" tensors, with a made-up length in place of an unknown one.
        if isinstance(length, int) and not getattr(rows, "is_meta", False):
            checks.check_length(length, self.sequence_length)
        return look_up_rows("position_ids", self.embeddings, rows, self.compute_dtype, offset)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape


@serializable
class BertEmbeddings(Block):
    """The sum of token, position and segment embeddings, normalized: `[B, L]` to `[B, L, H]`.

    Args:
        vocabulary_size: Rows in the token table.
        hidden_dim: Width of the output.
        embedding_dim: Optional narrower width of the tables, whose sum is then projected (ALBERT).
        max_sequence_length: The most tokens in one sequence.
        num_segments: Rows in the segment table. With 0 or 1, segment ids are ignored.
        position_type: `"learned"`, `"sinusoidal"`, `"none"`, or `"relative"`, which gives only
            the tokens' vectors, not normalized, and leaves the rest to a `RelativeEncoder`.
        position_offset: Unused rows at the start of the position table.
        skips_padding_id: Whether tokens with the padding id, taken to be `position_offset - 1`, get
            that row of the position table and do not advance the later tokens' positions (MPNet).
        dropout: Rate on the sum.
        layer_norm_epsilon: Added to the variance in the layer norm.
        pre_norm: Whether to leave out the norm, for layers that start with their own.
        embedding_norm: Whether to keep the norm in spite of `pre_norm` (ModernBERT).
        use_bias: Whether the norm has a bias.
        mask_zero: Whether id 0 is padding, to be masked in later layers.
        token_codes: If given, the token table is a `QuantizedEmbedding` with this many codes.
        refined_tokens: As for that layer.

    Call arguments:
        inputs: Token ids `[B, L]`, the dict that a tokenizer returns, or the list `[token_ids,
            padding_mask, segment_ids]`. The `padding_mask` becomes the Keras mask of the output.
        segment_ids: Optional `[B, L]`. The default is those in `inputs`, or else 0.
        position_ids: Optional `[B, L]`, counted from 0 in each packed sequence. The default is
            those in `inputs`, or else 0 to L - 1.
        token_embeddings: Optional `[B, L, E]`, used in place of the token table's rows.

    Example:

    ```python
    embeddings = BertEmbeddings(vocabulary_size=30000, hidden_dim=256, embedding_dim=64)
    vectors = embeddings(np.array([[2, 817, 3]]))
    ```
    """

    def __init__(
        self,
        vocabulary_size: int,
        hidden_dim: int,
        *,
        embedding_dim: int | None = None,
        max_sequence_length: int = 512,
        num_segments: int = 2,
        position_type: str = "learned",
        position_offset: int = 0,
        skips_padding_id: bool = False,
        dropout: float = 0.1,
        layer_norm_epsilon: float = 1e-12,
        pre_norm: bool = False,
        embedding_norm: bool = False,
        use_bias: bool = True,
        mask_zero: bool = False,
        token_codes: int | None = None,
        refined_tokens: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})  # As in `FactorizedEmbedding`.
        self.vocabulary_size = vocabulary_size
        self.hidden_dim = hidden_dim
        self.embedding_dim = embedding_dim
        self.max_sequence_length = max_sequence_length
        self.num_segments = num_segments
        self.position_type = position_type
        self.position_offset = position_offset
        self.skips_padding_id = skips_padding_id
        self.dropout = dropout
        self.layer_norm_epsilon = layer_norm_epsilon
        self.pre_norm = pre_norm
        self.embedding_norm = embedding_norm
        self.use_bias = use_bias
        self.mask_zero = mask_zero
        self.token_codes = token_codes
        self.refined_tokens = refined_tokens
        self._check_arguments()
        check_padding_row(skips_padding_id, position_offset)

    config_fields = arguments_of(__init__)

    def build(self, inputs_shape: object = None) -> None:
        width = self._build_tokens()
        self.norm: keras.Layer | None = None
        self.output_dropout = self._dropout("dropout", self.dropout)
        if self.position_type == "relative":
            return
        if self.position_type != "none":
            # With `skips_padding_id`, the row just before the first position is looked up too.
            self.position_embedding = self._sublayer(
                PositionEmbedding,
                "position_embedding",
                (None, None, width),
                sequence_length=self.max_sequence_length + self.skips_padding_id,
                position_type=self.position_type,
                position_offset=self.position_offset - self.skips_padding_id,
            )
        if self.num_segments:
            self.segment_embeddings = self.add_weight(
                name="segment_embeddings",
                shape=(self.num_segments, width),
                initializer=self._initializer(),
                autocast=False,
            )
        if self.embedding_norm or not self.pre_norm:
            self.norm = self._norm("norm", width, self.layer_norm_epsilon, self.use_bias)

    def __call__(self, inputs: Inputs, *args: Any, **kwargs: Any) -> Tensor:
        return super().__call__(checked_inputs(inputs, self.mask_zero), *args, **kwargs)

    def call(
        self,
        inputs: Inputs,
        segment_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        training: bool | None = None,
        token_embeddings: Tensor | None = None,
    ) -> Tensor:
        check_order(inputs, training)
        # Any form of `inputs` becomes a dict of `token_ids`, and of whichever were given among
        # `padding_mask`, `segment_ids`, `position_ids` and `sequence_ids`.
        named = standard_inputs(inputs)
        named["segment_ids"] = first_given(segment_ids, named.get("segment_ids"))
        named["position_ids"] = first_given(position_ids, named.get("position_ids"))
        named["token_embeddings"] = token_embeddings
        x = self._token_vectors(named)
        if self.num_segments and self.position_type != "relative":
            x += self._segment_vectors(named["segment_ids"])
        if self.position_type not in ("relative", "none"):
            x += self._position_vectors(named["token_ids"], named["position_ids"], ops.shape(x)[1])
        rows = as_rows(x) if self.norm is None else self.norm(as_rows(x))
        return shaped_like(self._widen(self.output_dropout(rows, training=training)), x)

    def _segment_vectors(self, segment_ids: Tensor | None) -> Tensor:
        if self.num_segments == 1 or segment_ids is None:
            return ops.cast(self.segment_embeddings[0], self.compute_dtype)
        return look_up_rows("segment_ids", self.segment_embeddings, segment_ids, self.compute_dtype)

    def _position_vectors(
        self, token_ids: Tensor, position_ids: Tensor | None, length: Size
    ) -> Tensor:
        if self.skips_padding_id:
            position_ids = positions_skipping(self.position_offset - 1, token_ids, position_ids)
        return self.position_embedding.look_up(length, position_ids)

    def _token_table(self, embedding_dim: int | None, hidden_dim: int) -> FactorizedEmbedding:
        codes = {"token_codes": self.token_codes, "refined_tokens": self.refined_tokens}
        return self._sublayer(
            QuantizedEmbedding if self.token_codes else FactorizedEmbedding,
            "token_embedding",
            (None, None),
            vocabulary_size=self.vocabulary_size,
            embedding_dim=embedding_dim,
            hidden_dim=hidden_dim,
            **(codes if self.token_codes else {}),
        )

    # MobileBERT's embeddings and a decoder's get their tokens' vectors in other ways, and override
    # the next three methods.

    def _build_tokens(self) -> int:
        """Makes the token table, and returns the width at which the embeddings are summed."""
        self.token_embedding = self._token_table(self.embedding_dim, self.hidden_dim)
        return self.embedding_dim or self.hidden_dim

    def _token_vectors(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if inputs["token_embeddings"] is not None:
            return ops.cast(inputs["token_embeddings"], self.compute_dtype)
        return self.token_embedding.look_up(inputs["token_ids"])

    def _widen(self, rows: Tensor) -> Tensor:
        """ALBERT sums and normalizes at the narrow width E, and only then projects to H."""
        return self.token_embedding.project(rows)

    def compute_mask(self, inputs: Inputs, previous_mask: Any = None) -> Tensor | None:
        named = standard_inputs(inputs)  # A dict by name, as in `call`.
        if "padding_mask" in named:
            return ops.cast(named["padding_mask"], "bool")
        if self.mask_zero:
            return ops.not_equal(named["token_ids"], 0)
        # Keras gives the inputs' masks in the form of the inputs. That of the token ids goes on.
        is_list = isinstance(previous_mask, list | tuple)
        return previous_mask[0] if is_list else standard_inputs(previous_mask)["token_ids"]

    def compute_output_shape(self, inputs_shape: Any) -> Shape:
        if isinstance(inputs_shape, Mapping):
            inputs_shape = standard_inputs(inputs_shape)["token_ids"]
        elif isinstance(inputs_shape[0], list | tuple):
            inputs_shape = inputs_shape[0]
        return (*inputs_shape, self.hidden_dim)
