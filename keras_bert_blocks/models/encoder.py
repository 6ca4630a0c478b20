"""The one encoder that every family and task uses."""

import contextlib
import functools
from typing import Any

import keras
from keras import ops

from bert_blocks import checks
from bert_blocks.config.bert_config import BertConfig
from bert_blocks.config.input_names import (
    INPUT_NAMES,
    TOKEN_EMBEDDINGS,
    refuse_text,
    standard_inputs,
)
from keras_bert_blocks.layers import (
    BertEmbeddings,
    KeyValueCache,
    Pooler,
    RelativeEncoder,
    TransformerEncoder,
)
from keras_bert_blocks.layers.common import (
    Tensor,
    about_to_load,
    named_weights,
    pick_positions,
    serializable,
)
from keras_bert_blocks.layers.lora import add_adapters, freeze_all_but_adapters
from keras_bert_blocks.layers.transformer_decoder import DecoderEmbeddings, TransformerDecoder
from keras_bert_blocks.layers.transformer_encoder import set_depth
from keras_bert_blocks.layers.variants.mobilebert import TrigramEmbeddings
from keras_bert_blocks.models.outline import outline

#: The embeddings and the stack for each `BertConfig.block`.
_PARTS: dict[str | None, tuple[type, type]] = {
    "transformer": (BertEmbeddings, TransformerEncoder),
    "mobilebert": (TrigramEmbeddings, TransformerEncoder),
    "xlnet": (BertEmbeddings, RelativeEncoder),
}


@serializable
class BertEncoder(keras.Model):
    """Token ids in, a vector for each token out. It is every model's `.encoder`.

    Args:
        config: The architecture.
        lora_rank: Gives each dense layer an adapter of this rank. Only the adapters are trainable.
        initialize: Whether to draw random weights. `False` leaves all but the pooler's at zero,
            which saves time when they are about to be loaded.

    Call arguments:
        inputs: Token ids `[B, L]`, the list `[token_ids, padding_mask, segment_ids]` or the start
            of it, or a dict of those and, for packed rows, `position_ids` and `sequence_ids`. With
            a decoder, its inputs have the same names after `decoder_`. With XLNet's blocks,
            there may be the `memory`, `permutation_mask` and `target_positions` of
            `RelativeEncoder`. A dict's `token_embeddings` `[B, L, E]` take the place of the
            token table's rows, and then it needs no `token_ids`.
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
        **kwargs: Any,
    ) -> None:
        check_lora_rank(lora_rank, config)
        trainable = kwargs.pop("trainable", True)
        is_blank = kwargs.pop("_about_to_load", not initialize)
        super().__init__(**kwargs)
        self._about_to_load = is_blank
        self.config = config
        self.lora_rank = lora_rank and int(lora_rank)
        self.supports_masking = True
        self.build({"token_ids": (None, None)})
        self.trainable = trainable

    def build(self, inputs_shape: Any) -> None:
        if self.built:
            return
        config = self.config

        make = functools.partial(_make, config, self.dtype_policy)
        ids, hidden = (None, None), (None, None, config.hidden_dim)
        embeddings, stack = _PARTS[config.block]
        with about_to_load() if self._about_to_load else contextlib.nullcontext():
            self.embeddings = make(embeddings, "embeddings", ids)
            self.transformer = make(stack, "transformer", hidden)
            self.decoder: Any = None
            if depth := config.num_decoder_layers:
                self.decoder_embeddings = make(
                    DecoderEmbeddings, "decoder_embeddings", ids, shared=self.embeddings
                )
                self.decoder = make(
                    TransformerDecoder, "decoder", hidden, num_layers=depth, causal=True
                )
                set_depth(self.decoder_embeddings, depth + 1)
                for layer, block in enumerate(self.transformer.blocks):
                    set_depth(block, depth + config.num_layers - layer)
        set_depth(self.embeddings, depth + config.num_layers + 1)
        self.pooler = make(Pooler, "pooler", hidden, activation="tanh") if config.pooler else None
        if self.lora_rank:
            add_adapters(self, self.lora_rank)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "trainable":
            super().__setattr__(name, value)
            return
        # On TensorFlow, Keras skips a layer that has the value, so True would not undo `freeze`.
        for each in (False, value):
            keras.Model.trainable.fset(self, each)
        if self.lora_rank:
            freeze_all_but_adapters(self)

    @property
    def extra_inputs(self) -> tuple[str, ...]:
        """The names that `inputs` may have beside those of every model."""
        if self.decoder is not None:
            return tuple(f"decoder_{name}" for name in INPUT_NAMES)
        is_xlnet = self.config.block == "xlnet"
        return ("memory", "permutation_mask", "target_positions") if is_xlnet else ()

    def named_inputs(self, inputs: Any, extra: tuple[str, ...] = ()) -> dict[str, Any]:
        """As `standard_inputs`. Beside `token_embeddings`, made-up ids give the rows' shape."""
        named = standard_inputs(inputs, (*extra, *self.extra_inputs, TOKEN_EMBEDDINGS))
        if (vectors := named.get(TOKEN_EMBEDDINGS)) is None:
            return named
        width = self.embeddings.token_embedding.embeddings.shape[1]
        if len(vectors.shape) != 3 or vectors.shape[-1] != width:
            raise ValueError(
                f"`token_embeddings` must be [batch, length, {width}], as wide as the token "
                f"table. Received: {tuple(vectors.shape)}"
            )
        if self.decoder is not None and not {"token_ids", "decoder_token_ids"} & named.keys():
            raise ValueError("With only `token_embeddings`, a decoder needs `decoder_token_ids`.")
        word = self.config.position_offset + 1  # MPNet would give its padding token no place.
        return {"token_ids": ops.full(ops.shape(vectors)[:2], word, "int32"), **named}

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_text(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def call(
        self,
        inputs: Any,
        output_positions: Tensor | None = None,
        return_hidden_states: bool = False,
        return_attention_scores: bool = False,
        training: bool | None = None,
        cache: KeyValueCache | None = None,
        few_outputs: bool = False,
    ) -> dict[str, Any]:
        inputs = self.named_inputs(inputs)
        wanted = {
            "output_positions": output_positions,
            "return_hidden_states": return_hidden_states,
            "return_attention_scores": return_attention_scores,
        }
        if few_outputs and not (self.config.causal or self.decoder or self.config.block == "xlnet"):
            wanted["few_outputs"] = True
        if self.decoder is None:
            results = self._encode(inputs, training, cache, wanted)
            mask = inputs.get("padding_mask")
        else:
            targets = self._decoder_inputs(inputs)
            results = self._decode(inputs, targets, training, cache, wanted)
            mask = targets.get("padding_mask")
        names = ["sequence_output"]
        names += ["hidden_states"] * return_hidden_states
        names += ["attention_scores"] * return_attention_scores
        outputs = dict(zip(names, results if len(names) > 1 else [results], strict=True))
        if output_positions is None and "target_positions" not in inputs:
            outputs["pooled_output"] = self.pool(outputs["sequence_output"], mask)
        return outputs

    def encode(
        self, inputs: Any, *, stack: Any = None, training: bool | None = None, **arguments: Any
    ) -> Any:
        """Embeds the `named_inputs`, and calls `stack`, by default `transformer`, on them."""
        return self._encode(inputs, training, None, arguments, stack)

    def _encode(
        self, inputs: Any, training: Any, cache: Any, wanted: dict[str, Any], stack: Any = None
    ) -> Any:
        """`stack` is for other layers that share these embeddings."""
        tokens = {name: inputs[name] for name in INPUT_NAMES if name in inputs}
        if cache is not None:
            if not self.config.causal:
                raise ValueError("Only a causal model or a decoder takes a `cache`.")
            tokens = _positions_after_cache(tokens, cache, self.config.max_sequence_length)
            wanted = {**wanted, "cache": cache}
        if self.config.block == "xlnet":
            names = ("segment_ids", "memory", "target_positions")
            wanted = wanted | {name: inputs.get(name) for name in names}
            wanted["attention_mask"] = inputs.get("permutation_mask")
        if self.config.rotary_base or self.config.local_rotary_base:
            wanted = wanted | {"position_ids": tokens.get("position_ids")}
        vectors = {name: inputs[name] for name in [TOKEN_EMBEDDINGS] if name in inputs}
        x = self.embeddings(tokens, training=training, **vectors)
        return (stack or self.transformer)(
            x, sequence_ids=tokens.get("sequence_ids"), training=training, **wanted
        )

    def _decoder_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The default is the encoder's own, each sequence moved one place to the right."""
        given = {n: inputs[f"decoder_{n}"] for n in INPUT_NAMES if f"decoder_{n}" in inputs}
        if "token_ids" in given:
            return given
        ids, start = inputs["token_ids"], self.config.decoder_start_token_id
        shifted = ops.pad(ids - start, [(0, 0), (1, 0)])[:, :-1] + start
        if "sequence_ids" in inputs:
            shifted = ops.where(ops.equal(inputs["position_ids"], 0), start, shifted)
        tokens = {name: inputs[name] for name in INPUT_NAMES if name in inputs}
        return {**tokens, "token_ids": shifted}

    def _decode(
        self, inputs: Any, targets: Any, training: Any, cache: Any, wanted: dict[str, Any]
    ) -> Any:
        source_is_cached = cache is not None and bool(cache.tensors)
        if cache is not None:
            targets = _positions_after_cache(targets, cache, self.config.max_sequence_length)
        return self.decoder(
            self.decoder_embeddings(targets, training=training),
            None if source_is_cached else self._encode(inputs, training, None, {}),
            context_sequence_ids=inputs.get("sequence_ids"),
            sequence_ids=targets.get("sequence_ids"),
            training=training,
            cache=cache,
            **wanted,
        )

    def summary_positions(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Where each row of `x` `[B, L, ...]` has its summary token, as `[B, 1]`."""
        columns = ops.zeros((ops.shape(x)[0], 1), "int32")
        if self.config.summary_token == "first":
            return columns
        columns = columns + ops.arange(ops.shape(x)[1], dtype="int32")
        return ops.max(columns * (1 if mask is None else ops.cast(mask, "int32")), 1, keepdims=True)

    def pool(self, states: Tensor, mask: Tensor | None = None) -> Tensor:
        """`[B, L, H]` to `[B, H]`."""
        if self.config.summary_token == "last":
            states = pick_positions(states, self.summary_positions(states, mask))
        return states[:, 0] if self.pooler is None else self.pooler(states)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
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
        for name in ("distances", "convolution") if num_layers else ():  # The first layer's too.
            if (part := getattr(self.transformer, name, None)) is not None:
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
            "dtype": self.dtype_policy.name,
            "config": self.config.to_dict(),
            "frozen": [name for name, weight in weights.items() if not weight.trainable],
            **({"lora_rank": self.lora_rank} if self.lora_rank else {}),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "BertEncoder":
        config = dict(config)
        frozen = set(config.pop("frozen"))
        encoder = cls(BertConfig(**config.pop("config")), **config)
        for name, weight in named_weights(encoder).items():
            weight.trainable = name not in frozen
        return encoder


def _make(config: BertConfig, dtype: Any, cls: Any, name: str, shape: Any, **changes: Any) -> Any:
    names = (*cls.config_fields, "initializer_range")
    arguments = {field: getattr(config, field) for field in names if hasattr(config, field)}
    layer = cls(name=name, dtype=dtype, **arguments | changes)
    layer.build(shape)
    return layer


def make_stack(config: BertConfig, dtype: Any) -> Any:
    """An encoder's layers, without its embeddings."""
    shape = (None, None, config.hidden_dim)
    return _make(config, dtype, _PARTS[config.block][1], "transformer", shape)


def check_lora_rank(rank: int | None, config: BertConfig) -> None:
    if rank is not None:
        checks.check_integer("lora_rank", rank)
        if rank > config.hidden_dim:
            raise ValueError(
                f"`lora_rank` must be at most {config.hidden_dim}, the model's width. "
                f"Received: {rank}. 8 is usual."
            )


def _positions_after_cache(tokens: dict[str, Any], cache: Any, limit: int) -> dict[str, Any]:
    """Adds `position_ids` that count on from the cached tokens, and skip padding."""
    real = ops.cast(tokens.get("padding_mask", ops.ones_like(tokens["token_ids"])), "int32")
    if isinstance(length := real.shape[1], int):
        checks.check_length(length, limit)
    before = ops.sum(cache.extend("padding_mask", real, axis=1), 1, keepdims=True)
    before -= ops.sum(real, 1, keepdims=True)
    # In a batch, a row that has ended goes on being given tokens, and may pass the table's end.
    return {"position_ids": ops.clip(before + ops.cumsum(real, 1) - 1, 0, limit - 1), **tokens}
