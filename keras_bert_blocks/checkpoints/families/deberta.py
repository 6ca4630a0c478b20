"""The table of DeBERTa v2 and v3, which transformers knows as one model type."""

import dataclasses
from typing import Any

from bert_blocks.config.bert_config import BertConfig
from keras_bert_blocks.checkpoints.families.encoders import BERT
from keras_bert_blocks.checkpoints.families.family import Settings, block, require

# What every published checkpoint has. transformers' defaults for these differ, and are refused.
_RELATIVE = {"share_att_key": True, "norm_rel_ebd": "layer_norm", "pos_att_type": ["c2p", "p2c"]}


def _read(settings: Settings) -> dict[str, Any]:
    width, heads = settings.get("hidden_size", 1536), settings.get("num_attention_heads", 24)
    for name, size in {
        "embedding_size": width,
        "pooler_hidden_size": width,
        "attention_head_size": width // (heads or 1),
    }.items():
        require(name, settings.get(name, size), size)
    fields: dict[str, Any] = {
        "position_type": "learned" if settings.get("position_biased_input", True) else "none"
    }
    if (size := settings.get("conv_kernel_size", 0)) > 0:
        require("conv_act", settings.get("conv_act", "tanh"), settings.get("hidden_act", "gelu"))
        fields["conv_kernel_size"] = size
    kinds = settings.get("pos_att_type") or []
    kinds = sorted(map(str.strip, kinds.lower().split("|")) if isinstance(kinds, str) else kinds)
    if not settings.get("relative_attention"):
        require("pos_att_type", kinds, [])  # Even unused, it changes the scale of the scores.
        return fields
    for name, supported in _RELATIVE.items():
        require(name, kinds if name == "pos_att_type" else settings.get(name), supported)
    if (buckets := settings.get("position_buckets", -1)) < 2 or buckets % 2:
        raise ValueError(f"position_buckets={buckets} is not supported. It must be even, from 2.")
    if (farthest := settings.get("max_relative_positions", -1)) <= 0:
        farthest = settings.get("max_position_embeddings", 512)
    return fields | {
        "relative_attention": "disentangled",
        "relative_buckets": 2 * buckets,  # The setting counts the buckets of one direction.
        "max_relative_distance": farthest,
    }


def _write(config: BertConfig) -> Settings:
    settings: Settings = {"position_biased_input": config.position_type != "none"}
    if config.conv_kernel_size:
        settings["conv_kernel_size"] = config.conv_kernel_size
    if config.relative_attention:
        settings |= _RELATIVE | {
            "relative_attention": True,
            "position_buckets": config.relative_buckets // 2,
            "max_relative_positions": config.max_relative_distance,
        }
    return settings


def _variant(settings: Settings) -> dict[str, Any]:
    """Without `legacy`, the masked-token head has the names that the published files use."""
    if settings.get("legacy", True):
        return {}
    names = {"head/dense": "dense", "head/norm": "LayerNorm", "head/bias": "bias"}
    head = {ours: f"lm_predictions.lm_head.{theirs}" for ours, theirs in names.items()}
    return {"heads": DEBERTA.heads | {"ForMaskedLM": head}, "copies": {}}


DEBERTA = dataclasses.replace(
    BERT,
    class_name="DebertaV2",
    prefix="deberta.",
    defaults=BertConfig.from_preset("deberta-v2-xlarge").replace(
        relative_attention=None,
        relative_buckets=BertConfig.relative_buckets,
        max_relative_distance=BertConfig.max_relative_distance,
        conv_kernel_size=None,
    ),
    settings=BERT.settings
    | {"head_activation": "pooler_hidden_act", "head_dropout": "cls_dropout"},
    encoder={
        **BERT.encoder,
        **block("encoder.layer.{}", qkv="attention.self.(query_proj|key_proj|value_proj)"),
        "transformer/distances": "encoder.rel_embeddings",
        "transformer/distances/norm": "encoder.LayerNorm",
        "transformer/convolution/dense": "encoder.conv.conv",
        "transformer/convolution/norm": "encoder.conv.LayerNorm",
    },
    heads={
        **BERT.heads,
        "ForSequenceClassification": {
            "head/hidden_dense": "pooler.dense",
            "head/output_dense": "classifier",
        },
        "ForMaskedLM": {
            k: v for k, v in BERT.heads["ForMaskedLM"].items() if k.startswith("head/")
        },
    },
    fixed={"conv_groups": 1},
    by_tap=r"conv\.conv",
    # Its pretraining had absolute positions in the head, and v3's a second token table.
    buffers=rf"{BERT.buffers}|(lm|mask)_predictions\..*"
    r"|embeddings\.(position_embeddings\._?|word_embeddings\._)weight",
    read=_read,
    write=_write,
    variant=_variant,
)
