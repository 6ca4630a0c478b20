"""How each family names its settings and weights. One table serves reading and writing."""

import dataclasses
import re

from keras_bert_blocks import presets
from keras_bert_blocks.config import BertConfig

#: The kind of head that each task has, named by the ending of its transformers class.
HEADS = {
    "classification": "ForSequenceClassification",
    "multi_label": "ForSequenceClassification",
    "regression": "ForSequenceClassification",
    "token_classification": "ForTokenClassification",
    "question_answering": "ForQuestionAnswering",
    "masked_lm": "ForMaskedLM",
    "pretraining": "ForMaskedLM",
}
_LEAVES = {"kernel": "weight", "gamma": "weight", "embeddings": "weight", "beta": "bias"}


@dataclasses.dataclass(frozen=True)
class Family:
    """In the tables, `{}` is a number and `(a|b|c)` are tensors that are fused here."""

    class_name: str
    prefix: str
    #: The values of the fields that `settings` does not set, or that a config.json leaves out.
    defaults: BertConfig
    settings: dict[str, str]
    encoder: dict[str, str]
    heads: dict[str, dict[str, str]]
    #: Other names under which tied weights are stored again, and what they repeat.
    copies: dict[str, str]

    def tensor_names(self, weight: str, head: str | None) -> list[str]:
        """The tensors that hold one of our weights, with the family's prefix where it belongs."""
        numbers = re.findall(r"\d+", weight)
        pattern = re.sub(r"\d+", "{}", weight)
        layer, _, leaf = pattern.rpartition("/")
        for table, prefix in ((self.heads.get(head or "", {}), ""), (self.encoder, self.prefix)):
            if pattern in table or layer in table:
                name = table.get(pattern) or f"{table[layer]}.{_LEAVES.get(leaf, leaf)}"
                name = prefix + name.format(*numbers)
                fused = re.search(r"\((.*)\)", name)
                return [name.replace(fused[0], p) for p in fused[1].split("|")] if fused else [name]
        return []


def _block(root: str, **names: str) -> dict[str, str]:
    ours = {
        "qkv": "attention/query_key_value",
        "attention_output": "attention/output_dense",
        "attention_norm": "attention_norm",
        "intermediate": "feed_forward/intermediate_dense",
        "output": "feed_forward/output_dense",
        "output_norm": "feed_forward_norm",
    }
    return {f"transformer/block_{{}}/{ours[key]}": f"{root}.{name}" for key, name in names.items()}


def _masked_lm(dense: str, norm: str, bias: str, decoder: str) -> dict[str, str]:
    table = f"{decoder}.weight"
    return {"head/dense": dense, "head/norm": norm, "head/bias": bias, "head/embeddings": table}


def _copies(decoder: str, bias: str | None) -> dict[str, str]:
    copies = {f"{decoder}.weight": "embeddings.word_embeddings.weight"}
    return copies | ({f"{decoder}.bias": bias} if bias else {})


_SETTINGS = {
    "vocabulary_size": "vocab_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "hidden_dim": "hidden_size",
    "intermediate_dim": "intermediate_size",
    "max_sequence_length": "max_position_embeddings",
    "num_segments": "type_vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "activation": "hidden_act",
    "layer_norm_epsilon": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "head_dropout": "classifier_dropout",
    "initializer_range": "initializer_range",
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

_BERT = Family(
    class_name="Bert",
    prefix="bert.",
    defaults=presets.BERT,
    settings=_SETTINGS,
    encoder={
        **_EMBEDDINGS,
        **_block(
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
        "ForMaskedLM": _masked_lm(
            "cls.predictions.transform.dense",
            "cls.predictions.transform.LayerNorm",
            "cls.predictions.bias",
            "cls.predictions.decoder",
        )
        | {"sentence_head/dense": "cls.seq_relationship"},
    },
    copies=_copies("cls.predictions.decoder", "cls.predictions.bias"),
)
_ROBERTA = dataclasses.replace(
    _BERT,
    class_name="Roberta",
    prefix="roberta.",
    defaults=presets.ROBERTA.replace(layer_norm_epsilon=1e-12, num_segments=2),
    heads={
        **_HEADS,
        # Its classifier has a dense tanh layer of its own, which is what a pooler is.
        "ForSequenceClassification": {
            "pooler/dense": "classifier.dense",
            "head/output_dense": "classifier.out_proj",
        },
        "ForMaskedLM": _masked_lm(
            "lm_head.dense", "lm_head.layer_norm", "lm_head.bias", "lm_head.decoder"
        ),
    },
    copies=_copies("lm_head.decoder", "lm_head.bias"),
)
_ALBERT = Family(
    class_name="Albert",
    prefix="albert.",
    defaults=presets.ALBERT,
    settings={
        **_SETTINGS,
        "embedding_dim": "embedding_size",
        "num_groups": "num_hidden_groups",
        "head_dropout": "classifier_dropout_prob",
    },
    encoder={
        **_EMBEDDINGS,
        "embeddings/token_embedding/projection": "encoder.embedding_hidden_mapping_in",
        **_block(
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
        "ForMaskedLM": _masked_lm(
            "predictions.dense", "predictions.LayerNorm", "predictions.bias", "predictions.decoder"
        )
        | {"sentence_head/dense": "sop_classifier.classifier"},
    },
    copies=_copies("predictions.decoder", "predictions.bias"),
)
_DISTILBERT = Family(
    class_name="DistilBert",
    prefix="distilbert.",
    defaults=presets.DISTILBERT,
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
        **_block(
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
        "ForMaskedLM": _masked_lm(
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
_MOBILEBERT = dataclasses.replace(
    _BERT,
    class_name="MobileBert",
    prefix="mobilebert.",
    defaults=presets.MOBILEBERT.replace(pooler=True),
    settings={
        **_SETTINGS,
        "embedding_dim": "embedding_size",
        "bottleneck_dim": "intra_bottleneck_size",
        "num_feed_forwards": "num_feedforward_networks",
        "pooler": "classifier_activation",
    },
    encoder={
        **_BERT.encoder,
        "embeddings/trigram_dense": "embeddings.embedding_transformation",
        **{
            f"transformer/block_{{}}/{ours}": f"encoder.layer.{{}}.{theirs}"
            for ours, theirs in _MOBILEBERT_BLOCK.items()
        },
    },
    heads={
        **_BERT.heads,
        "ForMaskedLM": {
            **_BERT.heads["ForMaskedLM"],
            "head/kernel": "cls.predictions.dense.weight",
        },
    },
)

FAMILIES = {
    "bert": _BERT,
    "albert": _ALBERT,
    "roberta": _ROBERTA,
    "xlm-roberta": dataclasses.replace(
        _ROBERTA, class_name="XLMRoberta", defaults=_ROBERTA.defaults.replace(family="xlm-roberta")
    ),
    "distilbert": _DISTILBERT,
    "mobilebert": _MOBILEBERT,
}
