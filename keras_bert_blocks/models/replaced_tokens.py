"""ELECTRA's pretraining (Clark et al., 2020): find the tokens that a generator has replaced."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from bert_blocks.batches.pretraining_rows import (
    DRAW_LIMIT,
    IS_REPLACED,
    REPLACED,
    TOKENS,
    ReplacedRows,
)
from bert_blocks.batches.rows import Nest
from bert_blocks.config.bert_config import BertConfig
from keras_bert_blocks.layers import MaskedLMHead
from keras_bert_blocks.layers.activations import get_activation
from keras_bert_blocks.layers.common import (
    Block,
    Shape,
    Tensor,
    as_rows,
    in_float32,
    pick,
    serializable,
    shaped_like,
)
from keras_bert_blocks.models.encoder import make_stack
from keras_bert_blocks.models.outline import outline
from keras_bert_blocks.models.pretraining import PretrainingModel


class ReplacedTokenHead(Block):
    """The logit that each token is a replacement: `[..., H]` to `[..., 1]`."""

    def __init__(self, activation: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._activate = get_activation(activation)

    def build(self, inputs_shape: Shape) -> None:
        width: Any = inputs_shape[-1]
        self.dense = self._dense("dense", width, width)
        self.prediction = self._dense("prediction", width, 1)

    def call(self, inputs: Tensor) -> Tensor:
        return shaped_like(self.prediction(self._activate(self.dense(as_rows(inputs)))), inputs)


class Generator(Block):
    """A narrow masked language model on the encoder's embeddings. Its `head` is called apart."""

    def __init__(self, config: BertConfig, head_arguments: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config = config
        settings = {"dtype": self.dtype_policy, "initializer_range": self.initializer_range}
        self.head = MaskedLMHead(name="head", **settings, **head_arguments)

    def build(self, inputs_shape: Shape) -> None:
        wide: Any = inputs_shape[-1]
        self.projection = self._dense("projection", wide, self.config.hidden_dim)
        self.transformer = make_stack(self.config, self.dtype_policy)
        self.head.build((None, None, self.config.hidden_dim))

    def read(self, embedded: Tensor, **arguments: Any) -> Tensor:
        """Takes the call arguments of the encoder's own stack."""
        return self.transformer(self.projection(embedded), **arguments)


def narrowed(config: BertConfig, share: float) -> BertConfig:
    """The generator's config: the same depth, with `share` of the heads and of each width."""
    heads = max(round(config.num_heads * share), 1)

    def width(full: int) -> int:  # Rotary and XLNet's positions need an even width for each head.
        return max(round(full * share / heads / 2), 1) * 2 * heads

    return config.replace(
        num_heads=heads,
        head_dim=None,
        hidden_dim=width(config.hidden_dim),
        intermediate_dim=max(round(config.intermediate_dim * share), 1),
        bottleneck_dim=config.bottleneck_dim and width(config.bottleneck_dim),
    )


@serializable
class ReplacedTokenModel(PretrainingModel):
    """Gives the generator's `token_logits`, and the encoder's `replaced_logits` `[B, L, 1]`.

    The encoder judges the tokens that it is given. Only `fit` and `evaluate` replace any.
    """

    head_names = ("replaced_head", "generator")
    _permutes = False

    def make_head(self, **settings: Any) -> Any:
        config, shape = self.config, (None, None, self.config.hidden_dim)
        self.replaced_head = ReplacedTokenHead(
            config.activation, **{**settings, "name": "replaced_head"}
        )
        self.replaced_head.build(shape)
        # Whatever the family's own head is like, this one has to reach the table's width.
        arguments = self._head_arguments() | {"transform": True, "full_width": False}
        self.generator = Generator(
            narrowed(config, self.options["generator_size"]),
            arguments,
            **{**settings, "name": "generator"},
        )
        self.generator.build(shape)
        self._track({TOKENS: 1.0, REPLACED: float(self.options["replaced_weight"])}, [TOKENS])
        self._replaced_accuracy = keras.metrics.Mean(name="replaced_accuracy")

    def outline(self) -> keras.Model:
        """The generator has no row, but counts in the totals."""
        return outline(self, self.encoder, [self.replaced_head])

    def serve(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        raise ValueError(
            "ELECTRA's generator and discriminator cannot be exported together. Export a model "
            "that `build_bert` has made from this one for a task."
        )

    def call(self, inputs: Nest, training: bool | None = None) -> dict[str, Tensor]:
        reads = ("mask_positions", "read_positions", "read_index", "first_index")
        extra = (*reads, *ReplacedRows.SAMPLING_INPUTS)
        inputs = self.encoder.named_inputs(inputs, extra, training)
        masked, positions, index, _, draws, originals, slots = (inputs.pop(n, None) for n in extra)
        positions = positions if masked is None else masked

        def read(states: Tensor) -> Tensor:
            return states if index is None else ops.take(as_rows(states), index, axis=0)

        states = self.encoder.encode(
            inputs, stack=self.generator.read, training=training, output_positions=positions
        )
        outputs = {TOKENS: self.generator.head(read(states))}
        if draws is not None:
            samples = _sample(ops.stop_gradient(outputs[TOKENS]), draws)
            is_masked, slots = slots >= 0, ops.maximum(slots, 0)
            ids = ops.where(is_masked, ops.take(samples, slots), inputs["token_ids"])
            inputs = {**inputs, "token_ids": ids}
            # A sample that happens to be right counts as an original.
            changed = ops.logical_and(is_masked, ops.not_equal(ids, ops.take(originals, slots)))
            outputs[IS_REPLACED] = ops.reshape(ops.cast(changed, "float32"), (-1, 1))
        states = self.encoder(inputs, training=training)["sequence_output"]
        states = read(pick(states, positions)) if draws is None else as_rows(states)
        return in_float32(outputs | {REPLACED: self.replaced_head(states)})

    def _terms(self, x: Nest, y: Nest, y_pred: Nest) -> dict[str, Tensor]:
        judged = ops.binary_crossentropy(y_pred[IS_REPLACED], y_pred[REPLACED], from_logits=True)
        return super()._terms(x, y, y_pred) | {REPLACED: judged}

    def compute_metrics(self, x: Nest, y: Nest, y_pred: Nest, sample_weight: Nest = None) -> Any:
        is_right = ops.equal(y_pred[REPLACED] > 0, y_pred[IS_REPLACED] > 0)[:, 0]
        real = self._real(y_pred[REPLACED])
        self._replaced_accuracy.update_state(ops.cast(is_right, "float32"), real)
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def _for_compiled_metrics(self, y: Nest, y_pred: Nest, sample_weight: Nest) -> Any:
        return y, {TOKENS: y_pred[TOKENS]}, sample_weight and {TOKENS: sample_weight[TOKENS]}

    def adapt_objectives(self, loss: Any, *metrics: Any) -> tuple[Any, ...]:
        if any(isinstance(each, Mapping) and REPLACED in each for each in (loss, *metrics)):
            raise ValueError(f"`compile` takes a loss and metrics for `{TOKENS}` only.")
        return super().adapt_objectives(loss, *metrics)


def _sample(logits: Tensor, draws: Tensor) -> Tensor:
    """For each row, the token at which the running sum of probabilities passes its draw."""
    sums = ops.cumsum(ops.softmax(ops.cast(logits, "float32")), axis=-1)
    shares = ops.cast(ops.expand_dims(draws, -1), "float32") / DRAW_LIMIT
    passed = sums[:, :-1] <= shares * sums[:, -1:]
    return ops.sum(ops.cast(passed, "int32"), axis=-1)
