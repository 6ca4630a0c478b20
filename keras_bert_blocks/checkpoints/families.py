"""How each family names its settings and weights. One table serves reading and writing."""

import dataclasses
import re
from typing import Any

import numpy as np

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
    "causal_lm": "LMHeadModel",
    "seq2seq": "ForConditionalGeneration",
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
    #: Settings that change the computation, and the only values of them that are implemented.
    fixed: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Further settings that must equal one of our fields.
    repeats: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The endings of the classes whose names differ from those in `HEADS`.
    class_endings: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Matches the kernels that are stored `[inputs, outputs]`, as ours are.
    untransposed: str = "^$"
    #: Matches the kernels that are stored with an axis for the heads.
    by_head: str = "^$"
    #: Matches stored constants, such as ranges and masks.
    buffers: str = r"embeddings\.(position|token_type)_ids"

    def join(self, weight: str, names: list[str], parts: list[np.ndarray]) -> np.ndarray:
        """Makes one of our weights from the tensors that hold it."""
        is_kernel = weight.endswith("/kernel")
        as_ours = is_kernel and re.search(self.untransposed, names[0])
        parts = [part.reshape(len(part), -1) if is_kernel else part for part in parts]
        values = np.concatenate(parts, axis=1 if as_ours else 0) if len(parts) > 1 else parts[0]
        values = values.astype("float32", copy=False)
        return values.T if is_kernel and not as_ours else values

    def split(self, weight: str, names: list[str], values: np.ndarray, heads: int) -> list[Any]:
        """Undoes `join`."""
        if not weight.endswith("/kernel"):
            return np.split(values, len(names))
        parts = np.split(values, len(names), axis=1)
        parts = parts if re.search(self.untransposed, names[0]) else [part.T for part in parts]
        by_head = re.search(self.by_head, names[0])
        return [part.reshape(len(part), heads, -1) for part in parts] if by_head else parts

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


def _block(root: str, stack: str = "transformer", **names: str) -> dict[str, str]:
    ours = {
        "qkv": "attention/query_key_value",
        "attention_output": "attention/output_dense",
        "attention_norm": "attention_norm",
        "intermediate": "feed_forward/intermediate_dense",
        "output": "feed_forward/output_dense",
        "output_norm": "feed_forward_norm",
    }
    return {
        f"{stack}/block_{{}}/{ours.get(key, key)}": f"{root}.{name}" for key, name in names.items()
    }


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
_GPT2 = Family(
    class_name="GPT2",
    prefix="transformer.",
    defaults=presets.GPT2,
    settings={
        "vocabulary_size": "vocab_size",
        "num_layers": "n_layer",
        "num_heads": "n_head",
        "hidden_dim": "n_embd",
        "intermediate_dim": "n_inner",
        "max_sequence_length": "n_positions",
        "tie_embeddings": "tie_word_embeddings",
        "activation": "activation_function",
        "layer_norm_epsilon": "layer_norm_epsilon",
        "dropout": "resid_pdrop",
        "attention_dropout": "attn_pdrop",
        "initializer_range": "initializer_range",
    },
    encoder={
        "embeddings/token_embedding": "wte",
        "embeddings/position_embedding": "wpe",
        **_block(
            "h.{}",
            qkv="attn.c_attn",
            attention_output="attn.c_proj",
            attention_norm="ln_1",
            intermediate="mlp.c_fc",
            output="mlp.c_proj",
            output_norm="ln_2",
        ),
        "transformer/final_norm": "ln_f",
    },
    heads={"LMHeadModel": {"head/embeddings": "lm_head.weight"}},
    copies={"lm_head.weight": "wte.weight"},
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    untransposed=r"\.c_",
    buffers=r"h\.\d+\.attn\.(masked_)?bias",
)
_BART_BLOCK = {
    "qkv": "self_attn.(q_proj|k_proj|v_proj)",
    "attention_output": "self_attn.out_proj",
    "attention_norm": "self_attn_layer_norm",
    "intermediate": "fc1",
    "output": "fc2",
    "output_norm": "final_layer_norm",
}
_BART_CROSS = {
    "cross_attention/query": "encoder_attn.q_proj",
    "cross_attention/key_value": "encoder_attn.(k_proj|v_proj)",
    "cross_attention/output_dense": "encoder_attn.out_proj",
    "cross_norm": "encoder_attn_layer_norm",
}
_BART = Family(
    class_name="Bart",
    prefix="model.",
    defaults=presets.PRESETS["bart-large"].config.replace(attention_dropout=0.0),
    settings={
        "vocabulary_size": "vocab_size",
        "num_layers": "encoder_layers",
        "num_decoder_layers": "decoder_layers",
        "num_heads": "encoder_attention_heads",
        "hidden_dim": "d_model",
        "intermediate_dim": "encoder_ffn_dim",
        "max_sequence_length": "max_position_embeddings",
        "decoder_start_token_id": "decoder_start_token_id",
        "activation": "activation_function",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "head_dropout": "classifier_dropout",
        "initializer_range": "init_std",
    },
    encoder={
        "embeddings/token_embedding": "shared",
        "embeddings/position_embedding": "encoder.embed_positions",
        "embeddings/norm": "encoder.layernorm_embedding",
        **_block("encoder.layers.{}", **_BART_BLOCK),
        "decoder_embeddings/position_embedding": "decoder.embed_positions",
        "decoder_embeddings/norm": "decoder.layernorm_embedding",
        **_block("decoder.layers.{}", "decoder", **_BART_BLOCK, **_BART_CROSS),
    },
    heads={
        "ForSequenceClassification": {
            "head/hidden_dense": "classification_head.dense",
            "head/output_dense": "classification_head.out_proj",
        },
    },
    copies={
        f"{name}.weight": "shared.weight"
        for name in ("lm_head", "encoder.embed_tokens", "decoder.embed_tokens")
    },
    fixed={"scale_embedding": False, "tie_word_embeddings": True},
    repeats={"decoder_attention_heads": "num_heads", "decoder_ffn_dim": "intermediate_dim"},
    buffers=r"(en|de)coder\.version|final_logits_bias",
)
_XLNET_ATTENTION = {
    "query/kernel": "q",
    "key_value/kernel": "(k|v)",
    "output_dense/kernel": "o",
    "distance_dense/kernel": "r",
    "content_bias": "r_w_bias",
    "distance_bias": "r_r_bias",
    "segment_bias": "r_s_bias",
    "segment_keys": "seg_embed",
}
_XLNET = Family(
    class_name="XLNet",
    prefix="transformer.",
    defaults=presets.XLNET,
    settings={
        "vocabulary_size": "vocab_size",
        "num_layers": "n_layer",
        "num_heads": "n_head",
        "hidden_dim": "d_model",
        "intermediate_dim": "d_inner",
        "tie_embeddings": "tie_word_embeddings",
        "activation": "ff_activation",
        "layer_norm_epsilon": "layer_norm_eps",
        "dropout": "dropout",
        "head_dropout": "summary_last_dropout",
        "initializer_range": "initializer_range",
    },
    encoder={
        "embeddings/token_embedding": "word_embedding",
        "transformer/target_embedding": "mask_emb",
        **_block(
            "layer.{}",
            **{f"attention/{ours}": f"rel_attn.{name}" for ours, name in _XLNET_ATTENTION.items()},
            attention_norm="rel_attn.layer_norm",
            intermediate="ff.layer_1",
            output="ff.layer_2",
            output_norm="ff.layer_norm",
        ),
    },
    heads={
        "ForSequenceClassification": {
            "head/hidden_dense": "sequence_summary.summary",
            "head/output_dense": "logits_proj",
        },
        "ForTokenClassification": _HEADS["ForTokenClassification"],
        "ForMaskedLM": {"head/bias": "lm_loss.bias", "head/embeddings": "lm_loss.weight"},
    },
    copies={"lm_loss.weight": "word_embedding.weight"},
    fixed={
        "attn_type": "bi",
        "bi_data": False,
        "clamp_len": -1,
        "summary_type": "last",
        "summary_use_proj": True,
        "summary_activation": "tanh",
    },
    class_endings={"ForMaskedLM": "LMHeadModel"},
    untransposed=r"rel_attn\.[qkvr]$",
    by_head=r"rel_attn\.[qkvor]$",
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
    "gpt2": _GPT2,
    "bart": _BART,
    "xlnet": _XLNET,
}
