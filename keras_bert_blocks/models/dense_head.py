"""The output layer of the classifying, tagging and answering tasks."""

from typing import Any

from bert_blocks.config.bert_config import BertConfig
from keras_bert_blocks.layers.activations import get_activation
from keras_bert_blocks.layers.common import Block, Shape, Tensor, as_rows, shaped_like, width_of


class DenseHead(Block):
    """Dropout and an output layer. With a `hidden` activation, another layer comes first.

    With a `norm_epsilon`, a norm follows that layer. `use_bias` applies to that layer and its
    norm: the output layer always has a bias.
    """

    def __init__(
        self,
        units: int,
        dropout: float,
        hidden: str | None = None,
        norm_epsilon: float | None = None,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.dropout = dropout
        self.hidden = hidden
        self.norm_epsilon = norm_epsilon
        self.use_bias = use_bias

    def build(self, inputs_shape: Shape) -> None:
        width = width_of(inputs_shape)
        if self.hidden:
            activation = get_activation(self.hidden)
            self.hidden_dense = self._dense("hidden_dense", width, width, activation, self.use_bias)
        if self.norm_epsilon is not None:
            self.norm = self._norm("norm", width, self.norm_epsilon, self.use_bias)
        self.input_dropout = self._dropout("dropout", self.dropout)
        self.output_dense = self._dense("output_dense", width, self.units)

    def features(self, rows: Tensor) -> Tensor:
        """What the output layer reads."""
        rows = self.hidden_dense(rows) if self.hidden else rows
        return rows if self.norm_epsilon is None else self.norm(rows)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        x = self.input_dropout(self.features(as_rows(inputs)), training=training)
        return shaped_like(self.output_dense(x), inputs)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (*inputs_shape[:-1], self.units)


def head_dropout(config: BertConfig) -> float:
    return config.dropout if config.head_dropout is None else config.head_dropout


def hidden_layer(config: BertConfig, reads_summary: bool = False) -> dict[str, Any]:
    """The arguments of a `DenseHead` for what comes before its output layer."""
    if not (config.head_norm or (config.hidden_head and reads_summary)):
        return {}
    epsilon = config.layer_norm_epsilon if config.head_norm else None
    return {"hidden": config.head_activation, "norm_epsilon": epsilon, "use_bias": config.use_bias}
