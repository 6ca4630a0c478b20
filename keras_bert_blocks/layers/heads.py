"""The pooler and the pretraining heads."""

from typing import Any

import keras
from keras import ops

from keras_bert_blocks.layers.activations import get_activation
from keras_bert_blocks.layers.common import (
    Activation,
    Block,
    Shape,
    Tensor,
    TracedBlock,
    arguments_of,
    as_rows,
    check_positions,
    pick_positions,
    serializable,
    shaped_like,
    with_picked_mask,
)
from keras_bert_blocks.layers.tie import Tie


class _SequenceHead(Block):
    """Gives one vector for each sequence, so the tokens' mask ends here."""

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None = None) -> None:
        return None


@serializable
class Pooler(_SequenceHead):
    """Sums up a sequence by a dense layer on its first token: `[B, L, H]` to `[B, H]`.

    Args:
        activation: Applied after the dense layer.

    Example:

    ```python
    pooled = Pooler()(keras.random.normal((2, 7, 32)))
    ```
    """

    config_fields = ("activation",)

    def __init__(self, activation: Activation = "tanh", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = activation
        self._activate = get_activation(activation)
        self._check_arguments()

    def build(self, inputs_shape: Shape) -> None:
        width: Any = inputs_shape[-1]
        self.dense = self._dense("dense", width, width)

    def call(self, inputs: Tensor) -> Tensor:
        return self._activate(self.dense(inputs[:, 0]))

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (inputs_shape[0], inputs_shape[-1])


@serializable
class NSPHead(_SequenceHead):
    """Two logits from a pooled sentence pair: `[B, H]` to `[B, 2]`.

    Class 0 means that the second sentence follows the first, as in the published checkpoints.
    Class 1 means a random sentence (BERT) or swapped sentences (ALBERT).

    Args:
        dropout: Rate on the inputs.

    Example:

    ```python
    logits = NSPHead()(Pooler()(keras.random.normal((2, 7, 32))))
    ```
    """

    config_fields = ("dropout",)

    def __init__(self, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dropout = dropout
        self._check_arguments()

    def build(self, inputs_shape: Shape) -> None:
        width: Any = inputs_shape[-1]
        self.input_dropout = self._dropout("dropout", self.dropout)
        self.dense = self._dense("dense", width, 2)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return self.dense(self.input_dropout(inputs, training=training))

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (*inputs_shape[:-1], 2)


@serializable
class MaskedLMHead(TracedBlock):
    """Scores every vocabulary entry at each position: `[..., H]` to `[..., V]`.

    Args:
        token_embedding: The layer whose token table scores the vocabulary: a `BertEmbeddings`, a
            `FactorizedEmbedding`, a Keras `Embedding` or a model's `.encoder`. The tie survives
            saving, `clone_model` and `from_config`.
        vocabulary_size: Without `token_embedding`, the rows of the head's own table.
        embedding_dim: Without `token_embedding`, that table's width. The default is H.
        full_width: Whether to stay H wide, and widen the table with columns of the head's own
            (MobileBERT), instead of narrowing to the table's width (ALBERT).
        transform: Whether a dense layer and a norm come first. GPT-2, BART and XLNet have none.
        use_bias: Whether each entry has a bias.
        transform_bias: Whether that dense layer and that norm have biases.
        activation: Applied after the head's dense layer.
        layer_norm_epsilon: Added to the variance in the head's layer norm.

    Call arguments:
        inputs: `[B, L, H]`.
        mask_positions: Optional `[B, P]`. Only these positions are scored, giving `[B, P, V]`.

    Example:

    ```python
    embeddings = BertEmbeddings(vocabulary_size=1000, hidden_dim=32)
    hidden = embeddings(np.array([[2, 817, 4, 3]]))
    logits = MaskedLMHead(embeddings)(hidden, mask_positions=np.array([[2]]))
    ```
    """

    def __init__(
        self,
        token_embedding: keras.Layer | None = None,
        *,
        vocabulary_size: int | None = None,
        embedding_dim: int | None = None,
        full_width: bool = False,
        transform: bool = True,
        use_bias: bool = True,
        transform_bias: bool = True,
        activation: Activation = "gelu",
        layer_norm_epsilon: float = 1e-12,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if token_embedding is None and vocabulary_size is None:
            raise ValueError("Pass `token_embedding` to tie the head to, or `vocabulary_size`.")
        self._tie = Tie(token_embedding)
        self.vocabulary_size = vocabulary_size
        self.embedding_dim = embedding_dim
        self.full_width = full_width
        self.transform = transform
        self.use_bias = use_bias
        self.transform_bias = transform_bias
        self.activation = activation
        self.layer_norm_epsilon = layer_norm_epsilon
        self._activate = get_activation(activation)
        self._check_arguments(optional=["vocabulary_size"])

    config_fields = arguments_of(__init__)[1:]  # `get_config` serializes the tied layer itself.

    @property
    def token_embedding(self) -> keras.Layer | None:
        return self._tie.layer

    def _token_table(self) -> Tensor:
        table = self.own_table if self.token_embedding is None else self.token_embedding
        while isinstance(table, keras.Layer):
            if not table.built:
                table.build((None, None))
            table = getattr(table, "token_embedding", None) or table.embeddings
        return table

    def build(self, inputs_shape: Shape) -> None:
        hidden_dim: Any = inputs_shape[-1]
        if self.token_embedding is None:
            self.own_table = self.add_weight(
                name="embeddings",
                shape=(self.vocabulary_size, self.embedding_dim or hidden_dim),
                initializer=self._initializer(),
            )
        self.vocabulary_size, width = self._token_table().shape
        if self.full_width:
            shape, width = (self.vocabulary_size, hidden_dim - width), hidden_dim
            self.extra_columns = self.add_weight(
                name="kernel", shape=shape, initializer=self._initializer()
            )
        if not self.transform and hidden_dim not in (None, width):
            raise ValueError(
                f"The inputs are {hidden_dim} wide but the token table is {width} wide. "
                "Pass `transform=True`, whose dense layer gives them the table's width."
            )
        if self.transform:
            self.dense = self._dense("dense", hidden_dim, width, use_bias=self.transform_bias)
            self.norm = self._norm("norm", width, self.layer_norm_epsilon, self.transform_bias)
        if self.use_bias:
            self.bias = self.add_weight((self.vocabulary_size,), "zeros", name="bias")

    def __call__(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._tie.connect(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def call(
        self,
        inputs: Tensor,
        mask_positions: Tensor | None = None,
        inputs_mask: Tensor | None = None,
    ) -> Tensor:
        if mask_positions is not None:
            check_positions("mask_positions", mask_positions, inputs)
            inputs = pick_positions(inputs, mask_positions)
        x = as_rows(inputs)
        if self.transform:
            x = self.norm(self._activate(self.dense(x)))
        table = ops.cast(self._token_table(), self.compute_dtype)
        if self.full_width:
            table = ops.concatenate([table, self.extra_columns], axis=1)
        logits = ops.matmul(x, ops.transpose(table))
        logits = shaped_like(logits + self.bias if self.use_bias else logits, inputs)
        return with_picked_mask(logits, inputs_mask, mask_positions)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (*inputs_shape[:-1], self.vocabulary_size or self._token_table().shape[0])

    def get_config(self) -> dict[str, Any]:
        tied = keras.saving.serialize_keras_object(self.token_embedding)
        return {**super().get_config(), "token_embedding": tied, "tie_path": self._tie.path}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MaskedLMHead":
        config = dict(config)
        tied = keras.saving.deserialize_keras_object(config.pop("token_embedding"))
        path = config.pop("tie_path", tied and tied.name)  # The first release recorded no path.
        head = cls(token_embedding=tied, **config)
        head._tie = Tie(tied, path)
        return head

    def load_own_variables(self, store: Any) -> None:
        self._tie.may_be_spare = False  # A file has the weights of the tied layer too.
        super().load_own_variables(store)


@serializable
class SpanBoundaryHead(MaskedLMHead):
    """SpanBERT's head: predicts a masked token from the two tokens around its span.

    It takes their states, each `[rows, H]`, and the token's distance from the start of the span.
    """

    _OFFSET_DIM = 200

    def __init__(self, longest_span: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.longest_span = longest_span

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "longest_span": self.longest_span}

    def build(self, before_shape: Shape) -> None:
        width: Any = before_shape[-1]
        self.offset_embeddings = self.add_weight(
            name="offset_embeddings",
            shape=(self.longest_span, self._OFFSET_DIM),
            initializer=self._initializer(),
        )
        self.span_dense = self._dense("span_dense", 2 * width + self._OFFSET_DIM, width)
        self.span_norm = self._norm("span_norm", width, self.layer_norm_epsilon)
        super().build(before_shape)

    def compute_output_spec(self, before: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return keras.KerasTensor((*before.shape[:-1], self.vocabulary_size), self.compute_dtype)

    def call(self, before: Tensor, after: Tensor, offsets: Tensor) -> Tensor:  # type: ignore[override]
        places = ops.one_hot(offsets, self.longest_span, dtype=self.compute_dtype)
        x = ops.concatenate([before, after, ops.matmul(places, self.offset_embeddings)], axis=-1)
        return super().call(self.span_norm(self._activate(self.span_dense(x))))
