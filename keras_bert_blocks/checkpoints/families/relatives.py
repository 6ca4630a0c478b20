"""The tables of GPT-2, BART and XLNet."""

from bert_blocks.config.bert_config import BertConfig
from keras_bert_blocks.checkpoints.families.family import Family, block

GPT2 = Family(
    class_name="GPT2",
    prefix="transformer.",
    defaults=BertConfig.from_preset("gpt2"),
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
        **block(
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
BART = Family(
    class_name="Bart",
    prefix="model.",
    defaults=BertConfig.from_preset("bart-large").replace(attention_dropout=0.0),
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
        **block("encoder.layers.{}", **_BART_BLOCK),
        "decoder_embeddings/position_embedding": "decoder.embed_positions",
        "decoder_embeddings/norm": "decoder.layernorm_embedding",
        **block("decoder.layers.{}", "decoder", **_BART_BLOCK, **_BART_CROSS),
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
XLNET = Family(
    class_name="XLNet",
    prefix="transformer.",
    defaults=BertConfig.from_preset("xlnet-base"),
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
        **block(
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
        "ForTokenClassification": {"head/output_dense": "classifier"},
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
