"""The blocks. They know nothing of text, files or tasks.

Shapes use these letters: B batch, L length, H hidden width, E embedding width, N heads, D a
head's width, P positions picked from each row, S a context's length, V vocabulary.

Beside its own arguments, every layer takes `initializer_range`, the standard deviation of new
weights, and those of `keras.layers.Layer`, such as `name` and `dtype`.

Keras itself fills in the call arguments `mask` and `inputs_mask`, with the mask that an earlier
layer attached to the inputs. To give a mask yourself, pass `padding_mask`.

`sequence_ids` keep apart the sequences that are packed into one row. They may start at 0 or 1,
since only their equality matters. No id stands for padding: the mask says what is padding.

To read the code, start at `TransformerBlock.call`, go down to `MultiHeadSelfAttention.call` and
`scoring.py`, and up to `TransformerEncoder.call`. BERT's results can be followed without
`variants/`, from which it uses only `folded.py`, a shortcut to the same results.
"""

from keras_bert_blocks.layers.attention import MultiHeadSelfAttention
from keras_bert_blocks.layers.cache import KeyValueCache
from keras_bert_blocks.layers.crf import CRF
from keras_bert_blocks.layers.cross_attention import CrossAttention
from keras_bert_blocks.layers.embeddings import BertEmbeddings, PositionEmbedding
from keras_bert_blocks.layers.feed_forward import GatedFeedForward
from keras_bert_blocks.layers.heads import MaskedLMHead, NSPHead, Pooler
from keras_bert_blocks.layers.rotary import RotaryEmbedding
from keras_bert_blocks.layers.token_tables import FactorizedEmbedding, QuantizedEmbedding
from keras_bert_blocks.layers.transformer_block import TransformerBlock
from keras_bert_blocks.layers.transformer_decoder import TransformerDecoder
from keras_bert_blocks.layers.transformer_encoder import TransformerEncoder
from keras_bert_blocks.layers.variants.xlnet import RelativeEncoder

__all__ = [
    "CRF",
    "BertEmbeddings",
    "CrossAttention",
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
    "TransformerBlock",
    "TransformerDecoder",
    "TransformerEncoder",
]
