"""Reads a KerasHub (keras-nlp) backbone that the user has built. KerasHub is never imported."""

import re

import keras
import numpy as np

from bert_blocks.config.bert_config import FIELDS, BertConfig
from keras_bert_blocks.checkpoints.source import Source

_FAMILIES = {
    # KerasHub's BERT uses the tanh form of GELU, unlike the original. The backbone is followed.
    "BertBackbone": BertConfig.from_preset("bert-base").replace(activation="gelu_approximate"),
    "AlbertBackbone": BertConfig.from_preset("albert-base"),
    "XLMRobertaBackbone": BertConfig.from_preset("xlm-roberta-base"),
    "RobertaBackbone": BertConfig.from_preset("roberta-base"),
    "DistilBertBackbone": BertConfig.from_preset("distilbert-base"),
}
_ATTRIBUTES = {
    "embeddings/token_embedding": "token_embedding",
    "embeddings/token_embedding/projection": "embeddings_projection",
    "embeddings/norm": "embeddings_layer_norm",
    "pooler/dense": "pooled_dense",
    "attention_norm": "_self_attention_layer_norm",
    "feed_forward/intermediate_dense": "_feedforward_intermediate_dense",
    "feed_forward/output_dense": "_feedforward_output_dense",
    "feed_forward_norm": "_feedforward_layer_norm",
}


def is_backbone(source: object) -> bool:
    return any(cls.__module__.startswith("keras_hub.") for cls in type(source).__mro__)


class Backbone(Source):
    def __init__(self, backbone: keras.Model) -> None:
        name = type(backbone).__name__
        known = [cls.__name__ for cls in type(backbone).__mro__ if cls.__name__ in _FAMILIES]
        if not known:
            raise ValueError(
                f"KerasHub's {name} is not supported. Pass one of {', '.join(_FAMILIES)}; "
                "a task model has its own as `.backbone`."
            )
        declared = backbone.get_config()
        if declared.get("num_inner_repetitions", 1) != 1:
            raise ValueError("ALBERT with `num_inner_repetitions` above 1 is not supported.")
        if any(weight.dtype.startswith(("int", "float8")) for weight in backbone.weights):
            raise ValueError(f"This {name} is quantized. Pass it with float weights.")
        settings = {name: value for name, value in declared.items() if name in FIELDS}
        super().__init__(f"the {name}", _FAMILIES[known[0]].replace(**settings))
        self._backbone = backbone

    def read(self, weight: str, head: str | None) -> np.ndarray | None:
        owner, width = self._backbone, self.config.hidden_dim
        if weight == "embeddings/segment_embeddings":
            if hasattr(owner, "segment_embedding"):
                return _values(owner.segment_embedding.embeddings)
            return np.zeros((1, width), "float32")  # RoBERTa's one row is folded into the others.
        if weight == "embeddings/position_embedding/embeddings":
            layer = getattr(owner, "embeddings", owner).position_embedding
            offset = self.config.position_offset
            return np.pad(_values(layer.position_embeddings), [(offset, 0), (0, 0)])

        if block := re.match(r"transformer/block_(\d+)/", weight):
            if int(block[1]) >= len(owner.transformer_layers):
                return None
            owner, weight = owner.transformer_layers[int(block[1])], weight[block.end() :]
            owner = owner[0] if isinstance(owner, list) else owner  # ALBERT's groups.
        path, _, leaf = weight.rpartition("/")
        if path.startswith("attention/"):  # Keras keeps the heads on an axis of their own.
            names = ["output"] if path.endswith("output_dense") else ["query", "key", "value"]
            layers = [getattr(owner._self_attention_layer, f"{name}_dense") for name in names]
            shape = (width, width) if leaf == "kernel" else (width,)
            return np.hstack([_values(getattr(layer, leaf)).reshape(shape) for layer in layers])
        layer = getattr(owner, _ATTRIBUTES[path], None) if path in _ATTRIBUTES else None
        return None if layer is None else _values(getattr(layer, leaf))


def _values(weight: keras.Variable) -> np.ndarray:
    return keras.ops.convert_to_numpy(weight).astype("float32")
