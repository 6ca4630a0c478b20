"""The tables of BERT and the families that name their parts much as it does."""

import dataclasses

from bert_blocks.config.bert_config import BertConfig
from keras_bert_blocks.checkpoints.families.family import Family, Settings, block


def masked_lm_head(dense: str, norm: str, bias: str, decoder: str) -> dict[str, str]:
    table = f"{decoder}.weight"
    return {"head/dense": dense, "head/norm": norm, "head/bias": bias, "head/embeddings": table}


def _copies(decoder: str, bias: str | None) -> dict[str, str]:
    copies = {f"{decoder}.weight": "embeddings.word_embeddings.weight"}
    return copies | ({f"{decoder}.bias": bias} if bias else {})


#: The settings that ModernBERT names as BERT does.
COMMON_SETTINGS = {
    "vocabulary_size": "vocab_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "hidden_dim": "hidden_size",
    "intermediate_dim": "intermediate_size",
    "max_sequence_length": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "head_dropout": "classifier_dropout",
    "initializer_range": "initializer_range",
}
_SETTINGS = COMMON_SETTINGS | {
    "num_segments": "type_vocab_size",
    "activation": "hidden_act",
    "layer_norm_epsilon": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}
_EMBEDDINGS = {
    "embeddings/token_embedding": "embeddings.word_embeddings",
    "embeddings/position_embedding": "embeddings.position_embeddings",
    "embeddings/segment_embeddings": "embeddings.token_type_embeddings.weight",
    "embeddings/norm": "embeddings.LayerNorm",
}
_HEADS = {
    "ForSequenceClassification": {"head/output_dense": "classifier"},
    "ForTokenClassification": {"head/output_dense": "classifier"},
    "ForQuestionAnswering": {"head/output_dense": "qa_outputs"},
}

BERT = Family(
    class_name="Bert",
    prefix="bert.",
    defaults=BertConfig.from_preset("bert-base"),
    settings=_SETTINGS,
    encoder={
        **_EMBEDDINGS,
        **block(
            "encoder.layer.{}",
            qkv="attention.self.(query|key|value)",
            attention_output="attention.output.dense",
            attention_norm="attention.output.LayerNorm",
            intermediate="intermediate.dense",
            output="output.dense",
            output_norm="output.LayerNorm",
        ),
        "pooler/dense": "pooler.dense",
    },
    heads={
        **_HEADS,
        "ForMaskedLM": masked_lm_head(
            "cls.predictions.transform.dense",
            "cls.predictions.transform.LayerNorm",
            "cls.predictions.bias",
            "cls.predictions.decoder",
        )
        | {"sentence_head/dense": "cls.seq_relationship"},
    },
    copies=_copies("cls.predictions.decoder", "cls.predictions.bias"),
)
ROBERTA = dataclasses.replace(
    BERT,
    class_name="Roberta",
    prefix="roberta.",
    defaults=BertConfig.from_preset("roberta-base").replace(
        layer_norm_epsilon=1e-12, num_segments=2
    ),
    heads={
        **_HEADS,
        # Its classifier has a dense tanh layer of its own, which is what a pooler is.
        "ForSequenceClassification": {
            "pooler/dense": "classifier.dense",
            "head/output_dense": "classifier.out_proj",
        },
        "ForMaskedLM": masked_lm_head(
            "lm_head.dense", "lm_head.layer_norm", "lm_head.bias", "lm_head.decoder"
        ),
    },
    copies=_copies("lm_head.decoder", "lm_head.bias"),
    counts_after_padding=True,
    gelu_in_head=True,
)
ALBERT = Family(
    class_name="Albert",
    prefix="albert.",
    defaults=BertConfig.from_preset("albert-base"),
    settings={
        **_SETTINGS,
        "embedding_dim": "embedding_size",
        "num_groups": "num_hidden_groups",
        "head_dropout": "classifier_dropout_prob",
    },
    encoder={
        **_EMBEDDINGS,
        "embeddings/token_embedding/projection": "encoder.embedding_hidden_mapping_in",
        **block(
            "encoder.albert_layer_groups.{}.albert_layers.0",
            qkv="attention.(query|key|value)",
            attention_output="attention.dense",
            attention_norm="attention.LayerNorm",
            intermediate="ffn",
            output="ffn_output",
            output_norm="full_layer_layer_norm",
        ),
        "pooler/dense": "pooler",
    },
    heads={
        **_HEADS,
        "ForMaskedLM": masked_lm_head(
            "predictions.dense", "predictions.LayerNorm", "predictions.bias", "predictions.decoder"
        )
        | {"sentence_head/dense": "sop_classifier.classifier"},
    },
    copies=_copies("predictions.decoder", "predictions.bias"),
)
DISTILBERT = Family(
    class_name="DistilBert",
    prefix="distilbert.",
    defaults=BertConfig.from_preset("distilbert-base"),
    settings={
        "vocabulary_size": "vocab_size",
        "num_layers": "n_layers",
        "num_heads": "n_heads",
        "hidden_dim": "dim",
        "intermediate_dim": "hidden_dim",
        "max_sequence_length": "max_position_embeddings",
        "tie_embeddings": "tie_word_embeddings",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "head_dropout": "seq_classif_dropout",
        "initializer_range": "initializer_range",
    },
    encoder={
        **_EMBEDDINGS,
        **block(
            "transformer.layer.{}",
            qkv="attention.(q_lin|k_lin|v_lin)",
            attention_output="attention.out_lin",
            attention_norm="sa_layer_norm",
            intermediate="ffn.lin1",
            output="ffn.lin2",
            output_norm="output_layer_norm",
        ),
    },
    heads={
        **_HEADS,
        "ForSequenceClassification": {
            "head/hidden_dense": "pre_classifier",
            "head/output_dense": "classifier",
        },
        "ForMaskedLM": masked_lm_head(
            "vocab_transform", "vocab_layer_norm", "vocab_projector.bias", "vocab_projector"
        ),
    },
    copies=_copies("vocab_projector", None),
)
_MOBILEBERT_BLOCK = {
    "narrow_dense": "bottleneck.input.dense",
    "narrow_norm": "bottleneck.input.LayerNorm",
    "attention/narrow_dense": "bottleneck.attention.dense",
    "attention/narrow_norm": "bottleneck.attention.LayerNorm",
    "attention/query_key": "attention.self.(query|key)",
    "attention/value": "attention.self.value",
    "inner_{}/intermediate_dense": "ffn.{}.intermediate.dense",
    "inner_{}/output_dense": "ffn.{}.output.dense",
    "inner_{}_norm": "ffn.{}.output.LayerNorm",
    "widen_dense": "output.bottleneck.dense",
    "widen_norm": "output.bottleneck.LayerNorm",
}
MOBILEBERT = dataclasses.replace(
    BERT,
    class_name="MobileBert",
    prefix="mobilebert.",
    defaults=BertConfig.from_preset("mobilebert").replace(pooler=True),
    settings={
        **_SETTINGS,
        "embedding_dim": "embedding_size",
        "bottleneck_dim": "intra_bottleneck_size",
        "num_feed_forwards": "num_feedforward_networks",
        "pooler": "classifier_activation",
    },
    encoder={
        **BERT.encoder,
        "embeddings/trigram_dense": "embeddings.embedding_transformation",
        **{
            f"transformer/block_{{}}/{ours}": f"encoder.layer.{{}}.{theirs}"
            for ours, theirs in _MOBILEBERT_BLOCK.items()
        },
    },
    heads={
        **BERT.heads,
        "ForMaskedLM": BERT.heads["ForMaskedLM"] | {"head/kernel": "cls.predictions.dense.weight"},
    },
)
XLM_ROBERTA = dataclasses.replace(
    ROBERTA, class_name="XLMRoberta", defaults=ROBERTA.defaults.replace(family="xlm-roberta")
)
CAMEMBERT = dataclasses.replace(
    ROBERTA,
    class_name="Camembert",
    defaults=ROBERTA.defaults.replace(family="camembert", vocabulary_size=30522),
)
MPNET = dataclasses.replace(
    ROBERTA,
    class_name="MPNet",
    prefix="mpnet.",
    defaults=BertConfig.from_preset("mpnet-base").replace(layer_norm_epsilon=1e-12),
    settings={k: v for k, v in _SETTINGS.items() if k not in ("num_segments", "head_dropout")},
    encoder={
        **BERT.encoder,
        **block(
            "encoder.layer.{}",
            qkv="attention.attn.(q|k|v)",
            attention_output="attention.attn.o",
            attention_norm="attention.LayerNorm",
        ),
        "transformer/distances": "encoder.relative_attention_bias",
    },
    # transformers computes with these two values whatever the settings say.
    fixed={"pad_token_id": 1, "relative_attention_num_buckets": 32},
)


def _electra_widths(settings: Settings) -> dict[str, int | None]:
    """ELECTRA projects its embeddings only if they are not as wide as its layers."""
    width = settings.get("embedding_size", 128)
    return {"embedding_dim": None if width == settings.get("hidden_size", 256) else width}


ELECTRA = dataclasses.replace(
    BERT,
    class_name="Electra",
    prefix="electra.",
    defaults=BertConfig.from_preset("electra-small"),
    encoder={**BERT.encoder, "embeddings/token_embedding/projection": "embeddings_project"},
    heads={
        **_HEADS,
        "ForSequenceClassification": {
            "head/hidden_dense": "classifier.dense",
            "head/output_dense": "classifier.out_proj",
        },
        "ForMaskedLM": masked_lm_head(
            "generator_predictions.dense",
            "generator_predictions.LayerNorm",
            "generator_lm_head.bias",
            "generator_lm_head",
        )
        | {
            "replaced_head/dense": "discriminator_predictions.dense",
            "replaced_head/prediction": "discriminator_predictions.dense_prediction",
        },
    },
    copies=_copies("generator_lm_head", None),
    buffers=rf"{BERT.buffers}|discriminator_predictions\..*",
    gelu_in_head=True,
    read=_electra_widths,
    write=lambda config: {"embedding_size": config.embedding_dim or config.hidden_dim},
)
