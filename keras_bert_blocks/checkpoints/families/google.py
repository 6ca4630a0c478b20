"""The names in TensorFlow 1 checkpoints from google-research/bert and google-research/albert."""

import dataclasses

from keras_bert_blocks.checkpoints.families import encoders
from keras_bert_blocks.checkpoints.families.family import block

_EMBEDDINGS_AND_POOLER = {
    "embeddings/token_embedding/embeddings": "embeddings/word_embeddings",
    "embeddings/position_embedding/embeddings": "embeddings/position_embeddings",
    "embeddings/segment_embeddings": "embeddings/token_type_embeddings",
    "embeddings/norm": "embeddings/LayerNorm",
    "pooler/dense": "pooler/dense",
}


def _output_layer(ours: str, scope: str = "") -> dict[str, str]:
    return {f"{ours}/kernel": f"{scope}output_weights", f"{ours}/bias": f"{scope}output_bias"}


BERT = dataclasses.replace(
    encoders.BERT,
    prefix="bert/",
    encoder=_EMBEDDINGS_AND_POOLER
    | block(
        "encoder/layer_{}",
        separator="/",
        qkv="attention/self/(query|key|value)",
        attention_output="attention/output/dense",
        attention_norm="attention/output/LayerNorm",
        intermediate="intermediate/dense",
        output="output/dense",
        output_norm="output/LayerNorm",
    ),
    heads={
        "ForSequenceClassification": _output_layer("head/output_dense"),  # run_classifier.py
        "ForQuestionAnswering": _output_layer("head/output_dense", "cls/squad/"),  # run_squad.py
        "ForMaskedLM": {
            "head/dense": "cls/predictions/transform/dense",
            "head/norm": "cls/predictions/transform/LayerNorm",
            "head/bias": "cls/predictions/output_bias",
            **_output_layer("sentence_head/dense", "cls/seq_relationship/"),
        },
    },
    copies={},
    untransposed="/kernel$",
    name_in_layer=lambda layer, leaf: f"{layer}/{leaf}",
)
ALBERT = dataclasses.replace(
    BERT,
    encoder={
        **_EMBEDDINGS_AND_POOLER,
        "embeddings/token_embedding/projection": "encoder/embedding_hidden_mapping_in",
        **block(
            "encoder/transformer/group_{}/inner_group_0",
            separator="/",
            qkv="attention_1/self/(query|key|value)",
            attention_output="attention_1/output/dense",
            attention_norm="LayerNorm",
            intermediate="ffn_1/intermediate/dense",
            output="ffn_1/intermediate/output/dense",
            output_norm="LayerNorm_1",
        ),
    },
)
TABLES = {"bert": BERT, "albert": ALBERT}
