"""BERT and its relatives as Keras 3 layers and models."""

from bert_blocks.config.bert_config import BertConfig
from bert_blocks.config.presets import list_presets
from bert_blocks.reading import read_examples
from bert_blocks.runtime.loading import load_tflite
from bert_blocks.text.tokenizer import Tokenizer
from bert_blocks.version import __version__
from keras_bert_blocks.builder import build_bert
from keras_bert_blocks.export.saved_model import export_saved_model
from keras_bert_blocks.export.tflite.exporting import export_tflite
from keras_bert_blocks.graph_tokenizer import TokenizerLayer
from keras_bert_blocks.layers import (
    CRF,
    BertEmbeddings,
    CrossAttention,
    FactorizedEmbedding,
    GatedFeedForward,
    KeyValueCache,
    MaskedLMHead,
    MultiHeadSelfAttention,
    NSPHead,
    Pooler,
    PositionEmbedding,
    QuantizedEmbedding,
    RelativeEncoder,
    RotaryEmbedding,
    TransformerBlock,
    TransformerDecoder,
    TransformerEncoder,
)
from keras_bert_blocks.models.encoder import BertEncoder
from keras_bert_blocks.plots import plot_attention, plot_confusion_matrix, plot_history
from keras_bert_blocks.shrinking.distiller import Distiller
from keras_bert_blocks.shrinking.shrink import shrink
from keras_bert_blocks.shrinking.student import make_student
from keras_bert_blocks.training.distributed_model import DistributedModel
from keras_bert_blocks.training.optimizer import create_optimizer
from keras_bert_blocks.training.pretraining_dataset import pretraining_dataset
from keras_bert_blocks.training.strategy import get_strategy

__all__ = [
    "CRF",
    "BertConfig",
    "BertEmbeddings",
    "BertEncoder",
    "CrossAttention",
    "Distiller",
    "DistributedModel",
    "FactorizedEmbedding",
    "GatedFeedForward",
    "KeyValueCache",
    "MaskedLMHead",
    "MultiHeadSelfAttention",
    "NSPHead",
    "Pooler",
    "PositionEmbedding",
    "QuantizedEmbedding",
    "RelativeEncoder",
    "RotaryEmbedding",
    "Tokenizer",
    "TokenizerLayer",
    "TransformerBlock",
    "TransformerDecoder",
    "TransformerEncoder",
    "__version__",
    "build_bert",
    "create_optimizer",
    "export_saved_model",
    "export_tflite",
    "get_strategy",
    "list_presets",
    "load_tflite",
    "make_student",
    "plot_attention",
    "plot_confusion_matrix",
    "plot_history",
    "pretraining_dataset",
    "read_examples",
    "shrink",
]
