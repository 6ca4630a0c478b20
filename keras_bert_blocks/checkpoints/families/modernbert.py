"""ModernBERT's table."""

from typing import Any

from bert_blocks import checks
from bert_blocks.config.bert_config import BertConfig
from keras_bert_blocks.checkpoints.families.encoders import COMMON_SETTINGS, masked_lm_head
from keras_bert_blocks.checkpoints.families.family import Family, Settings, block, require

_DEFAULTS = BertConfig.from_preset("modernbert-base")
_KINDS = {"G": "full_attention", "L": "sliding_attention"}
# Our field for each kind of layer's rotary base, and the setting before `rope_parameters`.
_BASES = {"G": ("rotary_base", "global_rope_theta"), "L": ("local_rotary_base", "local_rope_theta")}
_BIASES = ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias")


def _read(settings: Settings) -> dict[str, Any]:
    require("classifier_pooling", settings.get("classifier_pooling", "cls"), "cls", "mean")
    use_bias = settings.get(_BIASES[0], False)
    if unlike := [name for name in _BIASES if settings.get(name, False) != use_bias]:
        raise ValueError(f"{unlike[0]} differs from {_BIASES[0]}, which is not supported.")
    fields = {
        "use_bias": use_bias,
        "attention_window": settings.get("local_attention", 128) // 2,
        "attention_pattern": _pattern(settings),
    }
    for letter, (field, old_name) in _BASES.items():
        rope = dict((settings.get("rope_parameters") or {}).get(_KINDS[letter]) or {})
        fields[field] = rope.pop("rope_theta", settings.get(old_name, getattr(_DEFAULTS, field)))
        require("rope_parameters", rope, {"rope_type": "default"}, {})
    return fields


def _pattern(settings: Settings) -> str:
    """The usual `attention_pattern` if it gives each layer its kind, or else the shortest one."""
    every = settings.get("global_attn_every_n_layers", 3)
    checks.check_integer("global_attn_every_n_layers", every)
    usual = "G" + "L" * (min(every, 1000) - 1)
    kinds = settings.get("layer_types") or []
    for kind in kinds:
        require("layer_types", kind, *_KINDS.values())
    if kinds and len(kinds) != settings.get("num_hidden_layers", _DEFAULTS.num_layers):
        raise ValueError("layer_types must have an entry for each layer.")
    whole = "".join("G" if kind == _KINDS["G"] else "L" for kind in kinds)
    patterns = (usual, *(whole[:end] for end in range(1, len(whole) + 1)))
    return next(each for each in patterns if (each * len(whole)).startswith(whole))


def _write(config: BertConfig) -> Settings:
    letters = (config.attention_pattern * config.num_layers)[: config.num_layers]
    bases = {"G": config.rotary_base, "L": config.local_rotary_base or config.rotary_base}
    return {
        **dict.fromkeys(_BIASES, config.use_bias),
        "embedding_dropout": config.dropout,
        "local_attention": 2 * (config.attention_window or 0),
        "layer_types": [_KINDS[letter] for letter in letters],
        "rope_parameters": {
            _KINDS[letter]: {"rope_type": "default", "rope_theta": base and float(base)}
            for letter, base in bases.items()
        },
        # transformers' defaults are ids of the published vocabulary, which a smaller one lacks.
        **{f"{role}_token_id": None for role in ("bos", "eos", "cls", "sep")},
    }


_HEAD = {
    "head/hidden_dense": "head.dense",
    "head/norm": "head.norm",
    "head/output_dense": "classifier",
}
MODERNBERT = Family(
    class_name="ModernBert",
    prefix="model.",
    defaults=_DEFAULTS,
    settings={
        **COMMON_SETTINGS,
        "activation": "hidden_activation",
        "head_activation": "classifier_activation",
        "layer_norm_epsilon": "norm_eps",
        "dropout": "mlp_dropout",
        "attention_dropout": "attention_dropout",
    },
    encoder={
        "embeddings/token_embedding": "embeddings.tok_embeddings",
        "embeddings/norm": "embeddings.norm",
        **block(
            "layers.{}",
            qkv="attn.Wqkv",
            attention_output="attn.Wo",
            attention_norm="attn_norm",
            units_and_gates="mlp.Wi",
            output="mlp.Wo",
            output_norm="mlp_norm",
        ),
        "transformer/final_norm": "final_norm",
    },
    heads={
        "ForSequenceClassification": _HEAD,
        "ForTokenClassification": _HEAD,
        "ForQuestionAnswering": _HEAD,
        "ForMaskedLM": masked_lm_head("head.dense", "head.norm", "decoder.bias", "decoder"),
    },
    copies={"decoder.weight": "embeddings.tok_embeddings.weight"},
    fixed={"decoder_bias": True, "rope_scaling": None, "is_causal": False, "head_dim": None},
    unread=("position_embedding_type",),
    read=_read,
    write=_write,
    pooling="classifier_pooling",
    in_every_head=("head.",),
)
