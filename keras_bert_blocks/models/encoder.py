"""The one encoder that every family and task uses."""

import contextlib
from collections.abc import Callable
from typing import Any, Self, TypeVar

import keras
from keras import ops

from bert_blocks import checks
from bert_blocks.batches.rows import Nest, map_arrays
from bert_blocks.config.bert_config import FIELDS, BertConfig
from bert_blocks.config.input_names import (
    ATTENTION_MASK,
    INPUT_NAMES,
    TOKEN_EMBEDDINGS,
    standard_inputs,
)
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.layers import (
    BertEmbeddings,
    KeyValueCache,
    Pooler,
    RelativeEncoder,
    TransformerEncoder,
)
from keras_bert_blocks.layers.common import (
    Block,
    Size,
    Tensor,
    about_to_load,
    named_weights,
    pick_positions,
    plus_keeping_mask,
    serializable,
    with_mask,
)
from keras_bert_blocks.layers.depths import set_depth
from keras_bert_blocks.layers.inputs import Inputs, check_order, checked_inputs, with_keywords
from keras_bert_blocks.layers.lora import add_adapters, freeze_all_but_adapters
from keras_bert_blocks.layers.masks import all_of
from keras_bert_blocks.layers.stack import Stack, StackOutputs
from keras_bert_blocks.layers.transformer_decoder import DecoderEmbeddings, TransformerDecoder
from keras_bert_blocks.layers.variants.mobilebert import TrigramEmbeddings
from keras_bert_blocks.models.outline import outline
from keras_bert_blocks.training.backends import agree_before_building
from keras_bert_blocks.training.precision import fastest_policy
from keras_bert_blocks.training.step import current_batch

#: A model's inputs, under the names in `INPUT_NAMES` and `BertEncoder.extra_inputs`.
NamedInputs = dict[str, Tensor]
Part = TypeVar("Part", bound=Block)


@serializable
class BertEncoder(keras.Model):
    """Token ids in, a vector for each token out. It is every model's `.encoder`.

    Args:
        config: The architecture.
        lora_rank: Gives each dense layer an adapter of this rank. Only the adapters are trainable.
        initialize: Whether to draw random weights. `False` leaves all but the pooler's at zero,
            which saves time when they are about to be loaded.
        dtype: A Keras dtype policy, or `"auto"` for the fastest on this machine. That choice is
            made again whenever the encoder is loaded.

    Call arguments:
        inputs: Token ids `[B, L]`, the list `[token_ids, padding_mask, segment_ids]` or the start
            of it, or a dict of those and, for packed rows, `position_ids` and `sequence_ids`. With
            a decoder, its inputs have the same names after `decoder_`. With XLNet's blocks,
            there may be the `memory`, `permutation_mask` and `target_positions` of
            `RelativeEncoder`. A dict's `token_embeddings` `[B, L, E]` take the place of the
            token table's rows, and then it needs no `token_ids`. Ids may have more leading axes,
            as in `[B, choices, L]`, and the outputs then have them too.
        padding_mask, segment_ids: Any of the dict's entries may be a keyword instead, under these
            names, Hugging Face's or Google's. So `encoder(**tokenizer(texts))` works.
        attention_mask: Optional `[B, L, L]`, true where a query (axis 1) may read a key (axis 2).
            With the shape of the ids, it is the `padding_mask`, as in transformers.
        output_positions: Optional `[B, P]`. The last layer computes only these positions, and
            there is no `pooled_output`.
        return_hidden_states: Adds `hidden_states`, the embeddings and each layer's output.
        return_attention_scores: Adds `attention_scores`, each layer's weights `[B, N, L, L]`.
        cache: Optional `KeyValueCache` of the earlier tokens of a causal model or a decoder.
        few_outputs: A hint that P is a small part of L, which makes the last layer cheaper still.

    Returns:
        A dict of `sequence_output` `[B, L, H]`, which carries the padding as a Keras mask, and
        `pooled_output` `[B, H]`, which without a pooler is the summary token's vector. With a
        decoder, everything returned is the decoder's.

    Example:

    ```python
    encoder = BertEncoder(BertConfig(num_layers=2, hidden_dim=64, num_heads=2))
    vectors = encoder(np.array([[101, 2307, 102]]))["sequence_output"]
    ```
    """

    def __init__(
        self,
        config: BertConfig,
        *,
        lora_rank: int | None = None,
        initialize: bool = True,
        dtype: str | keras.DTypePolicy | None = None,
        **kwargs: Any,
    ) -> None:
        check_lora_rank(lora_rank, config)
        agree_before_building(vars(config) | {"lora_rank": lora_rank})
        trainable = kwargs.pop("trainable", True)  # It is set last, when there are weights.
        is_auto = dtype == "auto"
        super().__init__(dtype=fastest_policy(config.hidden_dim) if is_auto else dtype, **kwargs)
        self._dtype_is_auto = is_auto
        self._initializes = initialize
        self.config = config
        self.lora_rank = lora_rank and int(lora_rank)
        self.supports_masking = True
        #: That of the model that it was made for, which `build_bert(encoder)` takes over.
        self.known_tokenizer: Tokenizer | None = None
        self.build({"token_ids": (None, None)})
        self.trainable = trainable

    def build(self, inputs_shape: object) -> None:
        if self.built:
            return
        config, dtype = self.config, self.dtype_policy
        with contextlib.nullcontext() if self._initializes else about_to_load():
            embeddings = TrigramEmbeddings if config.block == "mobilebert" else BertEmbeddings
            self.embeddings = _make(embeddings, "embeddings", config, dtype)
            self.transformer = make_stack(config, dtype)
            self.decoder: TransformerDecoder | None = None
            if config.num_decoder_layers:
                self._build_decoder()
        set_depth(self.embeddings, config.num_decoder_layers + config.num_layers + 1)
        # Many checkpoints have no pooler, so it always starts with random weights.
        self.pooler = None
        if config.pooler:
            self.pooler = _make(Pooler, "pooler", config, dtype, activation="tanh")
        if self.lora_rank:
            add_adapters(self, self.lora_rank)

    def _build_decoder(self) -> None:
        config, dtype, depth = self.config, self.dtype_policy, self.config.num_decoder_layers
        self.decoder_embeddings = _make(
            DecoderEmbeddings, "decoder_embeddings", config, dtype, shared=self.embeddings
        )
        self.decoder = _make(
            TransformerDecoder, "decoder", config, dtype, num_layers=depth, causal=True
        )
        # The decoder lies between the head and the encoder's layers, which makes those deeper.
        set_depth(self.decoder_embeddings, depth + 1)
        for layer, block in enumerate(self.transformer.blocks):
            set_depth(block, depth + config.num_layers - layer)

    def __setattr__(self, name: str, value: object) -> None:
        if name != "trainable":
            super().__setattr__(name, value)
            return
        # On TensorFlow, Keras skips setting an attribute to the value that it has, so assigning
        # True would not undo `freeze`. Hence this method, and the detour through False.
        for each in (False, value):
            keras.Model.trainable.fset(self, each)
        if self.lora_rank:
            freeze_all_but_adapters(self)

    @property
    def requested_dtype(self) -> str:
        """`"auto"` if the encoder was made with that, and otherwise the name of its policy."""
        return "auto" if self._dtype_is_auto else self.dtype_policy.name

    @property
    def extra_inputs(self) -> tuple[str, ...]:
        """The names that `inputs` may have beside those of every model."""
        if self.decoder is not None:
            return tuple(f"decoder_{name}" for name in INPUT_NAMES)
        is_xlnet = self.config.block == "xlnet"
        return ("memory", "permutation_mask", "target_positions") if is_xlnet else ()

    def named_inputs(
        self, inputs: Inputs, extra: tuple[str, ...] = (), training: bool | None = None
    ) -> NamedInputs:
        """Turns any form of `inputs` into a dict, which may also have the names in `extra`."""
        check_order(inputs, training)
        named = standard_inputs(
            inputs, (*extra, *self.extra_inputs, TOKEN_EMBEDDINGS, ATTENTION_MASK)
        )
        if (vectors := named.get(TOKEN_EMBEDDINGS)) is None:
            return named
        width = self.embeddings.token_embedding.table_width
        if len(vectors.shape) != 3 or vectors.shape[-1] != width:
            raise ValueError(
                f"`token_embeddings` must be [batch, length, {width}], as wide as the token "
                f"table. Received: {tuple(vectors.shape)}"
            )
        if self.decoder is not None and not {"token_ids", "decoder_token_ids"} & named.keys():
            raise ValueError("With only `token_embeddings`, a decoder needs `decoder_token_ids`.")
        # The layers take the rows' shape from the ids, so make some up. They avoid the id just
        # below `position_offset`, which MPNet treats as padding.
        made_up = ops.full(ops.shape(vectors)[:2], self.config.position_offset + 1, "int32")
        return {"token_ids": made_up, **named}

    def __call__(
        self, inputs: Inputs | None = None, *tensors: Tensor, **kwargs: Any
    ) -> dict[str, Tensor]:
        inputs, kwargs = with_keywords(inputs, tensors, kwargs)
        return super().__call__(checked_inputs(inputs), **kwargs)

    def call(
        self,
        inputs: Inputs,
        output_positions: Tensor | None = None,
        return_hidden_states: bool = False,
        return_attention_scores: bool = False,
        training: bool | None = None,
        cache: KeyValueCache | None = None,
        few_outputs: bool = False,
    ) -> dict[str, Tensor]:
        named = self.named_inputs(inputs, training=training)
        leading = ops.shape(named["token_ids"])[:-1]
        if len(leading) > 1:
            if cache is not None or "memory" in named:
                raise ValueError("With a `cache` or a `memory`, the ids must be [batch, length].")
            named, output_positions = _with_one_batch_axis((named, output_positions), len(leading))
        wanted: dict[str, Any] = {
            "output_positions": output_positions,
            "return_hidden_states": return_hidden_states,
            "return_attention_scores": return_attention_scores,
        }
        if self.decoder is None:
            if few_outputs and not self.config.causal and self.config.block != "xlnet":
                wanted["few_outputs"] = True
            results = self.encode(named, training=training, cache=cache, **wanted)
            mask = named.get("padding_mask")
        else:
            targets = self._decoder_inputs(named)
            results = self._decode(self.decoder, named, targets, training, cache, **wanted)
            mask = targets.get("padding_mask")
        names = ["sequence_output"]
        names += ["hidden_states"] * return_hidden_states
        names += ["attention_scores"] * return_attention_scores
        outputs = dict(zip(names, results if len(names) > 1 else [results], strict=True))
        if output_positions is None and "target_positions" not in named:
            outputs["pooled_output"] = self.pool(outputs["sequence_output"], mask)
        if len(leading) > 1:
            outputs = _with_leading_axes(
                outputs, leading, mask if output_positions is None else None
            )
        return outputs

    def encode(
        self,
        inputs: NamedInputs,
        *,
        stack: Callable[..., StackOutputs] | None = None,
        training: bool | None = None,
        cache: KeyValueCache | None = None,
        **arguments: Any,
    ) -> StackOutputs:
        """Embeds what `named_inputs` returns, and runs a stack on it. No decoder or pooler follows.

        Args:
            inputs: The inputs by name.
            stack: Takes the place of `transformer`, for layers that share only the embeddings.
            training: Whether dropout applies.
            cache: As in a call of the encoder.
            **arguments: More call arguments of the stack, such as `output_positions`.
        """
        tokens = {name: inputs[name] for name in INPUT_NAMES if name in inputs}
        if cache is not None:
            if not self.config.causal:
                raise ValueError("Only a causal model or a decoder takes a `cache`.")
            tokens = {"position_ids": self._positions_after(cache, tokens), **tokens}
            arguments["cache"] = cache
        if self.config.block == "xlnet":
            for name in ("segment_ids", "memory", "target_positions"):
                arguments[name] = inputs.get(name)
            arguments["attention_mask"] = all_of(
                inputs.get("permutation_mask"), inputs.get(ATTENTION_MASK)
            )
        else:
            arguments["attention_mask"] = inputs.get(ATTENTION_MASK)
            arguments["position_ids"] = tokens.get("position_ids")
        # The embeddings attach the padding mask to `x` as its Keras mask.
        x = self.embeddings(
            tokens, token_embeddings=inputs.get(TOKEN_EMBEDDINGS), training=training
        )
        if training and not current_batch.is_running:
            x = self._touching_pooler(x)
        return (stack or self.transformer)(
            x, sequence_ids=tokens.get("sequence_ids"), training=training, **arguments
        )

    def _touching_pooler(self, x: Tensor) -> Tensor:
        """Adds a zero that depends on the pooler's weights.

        Most models read only `sequence_output`, and Keras's optimizers warn of weights that have
        no gradient. Now those have a gradient of zero, as JAX gives them in any case.
        """
        if self.pooler is None or not self.pooler.trainable_weights:
            return x
        firsts = [ops.ravel(weight)[0] for weight in self.pooler.trainable_weights]
        return plus_keeping_mask(x, ops.cast(0 * sum(firsts), x.dtype))

    def _decoder_inputs(self, inputs: NamedInputs) -> NamedInputs:
        """The `decoder_` inputs without that prefix, or else the encoder's, one place later."""
        given = {n: inputs[f"decoder_{n}"] for n in INPUT_NAMES if f"decoder_{n}" in inputs}
        if "token_ids" in given:
            return given
        ids, start = inputs["token_ids"], self.config.decoder_start_token_id
        # `pad` fills with 0, which adding `start` back turns into the start token.
        shifted = ops.pad(ids - start, [(0, 0), (1, 0)])[:, :-1] + start
        if "sequence_ids" in inputs:  # Each sequence of a packed row starts afresh.
            shifted = ops.where(ops.equal(inputs["position_ids"], 0), start, shifted)
        tokens = {name: inputs[name] for name in INPUT_NAMES if name in inputs}
        return {**tokens, "token_ids": shifted}

    def _decode(
        self,
        decoder: TransformerDecoder,
        source: NamedInputs,
        targets: NamedInputs,
        training: bool | None,
        cache: KeyValueCache | None,
        **arguments: Any,
    ) -> StackOutputs:
        """Runs the decoder on `targets`. The `source` is encoded unless the cache has seen it."""
        source_is_cached = cache is not None and bool(cache.tensors)
        if cache is not None:
            targets = {"position_ids": self._positions_after(cache, targets), **targets}
        return decoder(
            self.decoder_embeddings(targets, training=training),
            None if source_is_cached else self.encode(source, training=training),
            context_sequence_ids=source.get("sequence_ids"),
            sequence_ids=targets.get("sequence_ids"),
            training=training,
            cache=cache,
            **arguments,
        )

    def _positions_after(self, cache: KeyValueCache, tokens: NamedInputs) -> Tensor:
        """Adds the tokens to the cache's count, and returns their positions. Padding takes none."""
        real = ops.cast(tokens.get("padding_mask", ops.ones_like(tokens["token_ids"])), "int32")
        limit = self.config.max_sequence_length
        if isinstance(length := real.shape[1], int):
            checks.check_length(length, limit)
        num_cached = ops.sum(cache.extend("padding_mask", real, axis=1), 1, keepdims=True)
        num_cached -= ops.sum(real, 1, keepdims=True)
        positions = num_cached + ops.cumsum(real, 1) - 1
        if self.config.position_type == "none":  # There is no table to stay within.
            return positions
        # In a batch, a row that has ended goes on being given tokens, and may pass the table's end.
        return ops.clip(positions, 0, limit - 1)

    def summary_positions(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Where each row of `x` `[B, L, ...]` has its summary token, as `[B, 1]`."""
        columns = ops.zeros((ops.shape(x)[0], 1), "int32")
        if self.config.summary_token == "first":
            return columns
        columns = columns + ops.arange(ops.shape(x)[1], dtype="int32")
        return ops.max(columns * (1 if mask is None else ops.cast(mask, "int32")), 1, keepdims=True)

    def pool(self, states: Tensor, mask: Tensor | None = None) -> Tensor:
        """The summary token's vector, through the pooler if any: `[B, L, H]` to `[B, H]`."""
        if self.config.summary_token == "last":
            states = pick_positions(states, self.summary_positions(states, mask))
        return states[:, 0] if self.pooler is None else self.pooler(states)

    def compute_mask(self, inputs: Inputs, previous_mask: Inputs = None) -> None:
        return None  # The layers inside have already marked the outputs that have a mask.

    def outline(self) -> keras.Model:
        """Returns the blocks and their shapes, for `keras.utils.plot_model`. It cannot be run."""
        return outline(self, self)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """As in Keras, with a row for each block."""
        self.outline().summary(*args, **kwargs)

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
        for part in (self.transformer.distances, self.transformer.convolution):
            if part is not None and num_layers:  # The first layer already uses them.
                part.trainable = False

    def get_config(self) -> dict[str, Any]:
        weights = named_weights(self)
        if any(name.endswith("kernel_scale") for name in weights):
            raise ValueError(
                "A model changed by Keras's `quantize` could not be loaded again. Save it before "
                'quantizing, or use `export_tflite(model, path, quantization="int8")`.'
            )
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.requested_dtype,
            "config": self.config.to_dict(),
            "frozen": [name for name, weight in weights.items() if not weight.trainable],
            **({"lora_rank": self.lora_rank} if self.lora_rank else {}),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: object = None) -> Self:
        config = dict(config)
        frozen = set(config.pop("frozen"))
        encoder = cls(BertConfig(**config.pop("config")), **config)
        for name, weight in named_weights(encoder).items():
            weight.trainable = name not in frozen
        return encoder


def _with_one_batch_axis(inputs: Nest, axes: int) -> Nest:
    """Merges the first `axes` axes of each tensor."""
    return map_arrays(lambda x: ops.reshape(x, (-1, *ops.shape(x)[axes:])), inputs)


def _with_leading_axes(
    outputs: dict[str, Tensor], leading: tuple[Size, ...], mask: Tensor | None
) -> dict[str, Tensor]:
    """Undoes `_with_one_batch_axis`. `mask` is the merged one, for the tokens' vectors."""

    def split(x: Tensor) -> Tensor:
        return ops.reshape(x, (*leading, *ops.shape(x)[1:]))

    outputs, mask = map_arrays(split, (outputs, mask))
    return outputs | {"sequence_output": with_mask(outputs["sequence_output"], mask)}


def _make(
    cls: type[Part], name: str, config: BertConfig, dtype: keras.DTypePolicy, **changes: Any
) -> Part:
    """Builds a layer, giving each of its arguments the config's field of the same name."""
    names = (*cls.config_fields, "initializer_range")
    arguments = {field: vars(config)[field] for field in names if field in FIELDS}
    layer = cls(name=name, dtype=dtype, **arguments | changes)
    takes_ids = issubclass(cls, BertEmbeddings)
    layer.build((None, None) if takes_ids else (None, None, config.hidden_dim))
    return layer


def make_stack(config: BertConfig, dtype: keras.DTypePolicy) -> Stack:
    """An encoder's layers, without its embeddings."""
    stack: type[Stack] = RelativeEncoder if config.block == "xlnet" else TransformerEncoder
    return _make(stack, "transformer", config, dtype)


def check_lora_rank(rank: int | None, config: BertConfig) -> None:
    if rank is not None:
        checks.check_integer("lora_rank", rank)
        if rank > config.hidden_dim:
            raise ValueError(
                f"`lora_rank` must be at most {config.hidden_dim}, the model's width. "
                f"Received: {rank}. 8 is usual."
            )
