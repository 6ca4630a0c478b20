"""The one encoder that every family and task uses."""

import dataclasses
from typing import Any

import keras

from keras_bert_blocks import checks
from keras_bert_blocks.config import BertConfig
from keras_bert_blocks.layers import BertEmbeddings, Pooler, TransformerEncoder
from keras_bert_blocks.layers.common import Tensor, serializable, standard_inputs
from keras_bert_blocks.layers.mobilebert import TrigramEmbeddings
from keras_bert_blocks.layers.transformer_encoder import set_depth


@serializable
class BertEncoder(keras.Model):
    """Token ids in, a vector for each token out. It is every model's `.encoder`.

    Call arguments:
        inputs: Token ids `[B, L]`, or a dict of `token_ids` and any of `padding_mask`,
            `segment_ids`, and for packed rows `position_ids` and `sequence_ids`.
        output_positions: Optional `[B, P]`. The last layer computes only these positions, and
            there is no `pooled_output`.
        return_hidden_states: Adds `hidden_states`, the embeddings and each layer's output.
        return_attention_scores: Adds `attention_scores`, each layer's weights `[B, N, L, L]`.

    Returns:
        A dict of `sequence_output` `[B, L, H]`, which carries the padding as a Keras mask, and
        `pooled_output` `[B, H]`, which without a pooler is the first token's vector.

    Example:

    ```python
    encoder = BertEncoder(BertConfig(num_layers=2, hidden_dim=64, num_heads=2))
    vectors = encoder(np.array([[101, 2307, 102]]))["sequence_output"]
    ```
    """

    def __init__(self, config: BertConfig, **kwargs: Any) -> None:
        trainable = kwargs.pop("trainable", True)
        super().__init__(**kwargs)
        self.config = config
        self.supports_masking = True
        self.build({"token_ids": (None, None)})
        self.trainable = trainable

    def build(self, inputs_shape: Any) -> None:
        if self.built:
            return
        config = self.config

        def make(cls: Any, name: str, shape: Any) -> Any:
            names = (*cls.config_fields, "initializer_range")
            arguments = {field: getattr(config, field) for field in names if hasattr(config, field)}
            layer = cls(name=name, dtype=self.dtype_policy, **arguments)
            layer.build(shape)
            return layer

        hidden_shape = (None, None, config.hidden_dim)
        self.embeddings = make(
            TrigramEmbeddings if config.bottleneck_dim else BertEmbeddings,
            "embeddings",
            (None, None),
        )
        set_depth(self.embeddings, config.num_layers + 1)
        self.transformer = make(TransformerEncoder, "transformer", hidden_shape)
        self.pooler: Any = None
        if config.pooler:
            self.pooler = Pooler(
                initializer_range=config.initializer_range, name="pooler", dtype=self.dtype_policy
            )
            self.pooler.build(hidden_shape)

    def call(
        self,
        inputs: Any,
        output_positions: Tensor | None = None,
        return_hidden_states: bool = False,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> dict[str, Any]:
        inputs = standard_inputs(inputs)
        results = self.transformer(
            self.embeddings(inputs, training=training),
            sequence_ids=inputs.get("sequence_ids"),
            output_positions=output_positions,
            return_hidden_states=return_hidden_states,
            return_attention_scores=return_attention_scores,
            training=training,
        )
        names = ["sequence_output"]
        names += ["hidden_states"] * return_hidden_states
        names += ["attention_scores"] * return_attention_scores
        outputs = dict(zip(names, results if len(names) > 1 else [results], strict=True))
        if output_positions is None:
            outputs["pooled_output"] = self.pool(outputs["sequence_output"])
        return outputs

    def pool(self, states: Tensor) -> Tensor:
        """`[B, L, H]` to `[B, H]`."""
        return states[:, 0] if self.pooler is None else self.pooler(states)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
        return None  # The layers inside have already marked the outputs that have a mask.

    def freeze(self, num_layers: int | None = None) -> None:
        """Keeps the embeddings and the lowest `num_layers` layers fixed; by default, everything.

        `encoder.trainable = True` undoes it.
        """
        if num_layers is None:
            self.trainable = False
            return
        checks.check_integer("num_layers", num_layers, minimum=0)
        group = self.transformer.layers_per_group
        if num_layers > self.config.num_layers or num_layers % group:
            why = f" Runs of {group} layers share weights." if group > 1 else ""
            choices = list(range(0, self.config.num_layers + 1, group))
            raise ValueError(f"`num_layers` must be one of {choices}. Received: {num_layers}.{why}")
        self.trainable = True
        self.embeddings.trainable = False
        for layer in range(num_layers):
            self.transformer.block_at(layer).trainable = False

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            "config": dataclasses.asdict(self.config),
            "frozen": [
                name for name, weight in named_weights(self).items() if not weight.trainable
            ],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "BertEncoder":
        config = dict(config)
        frozen = set(config.pop("frozen"))
        encoder = cls(BertConfig(**config.pop("config")), **config)
        for name, weight in named_weights(encoder).items():
            weight.trainable = name not in frozen
        return encoder


def named_weights(layer: keras.Layer) -> dict[str, keras.Variable]:
    """A built layer's weights by their path inside it, such as `pooler/dense/kernel`."""
    return {weight.path.removeprefix(f"{layer.path}/"): weight for weight in layer.weights}
