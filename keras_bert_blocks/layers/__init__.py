"""The blocks. They know nothing of text, files or tasks.

Shapes use these letters: B batch, L length, H hidden width, E embedding width, N heads,
P positions picked from each row, V vocabulary.
"""

from keras_bert_blocks.layers.attention import MultiHeadSelfAttention
from keras_bert_blocks.layers.embeddings import (
    BertEmbeddings,
    FactorizedEmbedding,
    PositionEmbedding,
)
from keras_bert_blocks.layers.heads import MaskedLMHead, NSPHead, Pooler
from keras_bert_blocks.layers.transformer_block import TransformerBlock
from keras_bert_blocks.layers.transformer_encoder import TransformerEncoder

__all__ = [
    "BertEmbeddings",
    "FactorizedEmbedding",
    "MaskedLMHead",
    "MultiHeadSelfAttention",
    "NSPHead",
    "Pooler",
    "PositionEmbedding",
    "TransformerBlock",
    "TransformerEncoder",
]
