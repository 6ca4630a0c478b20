"""Composes a small ALBERT-like model from the layers alone, and trains it with plain Keras.

Its job is to tell whether a row of digits holds a 7 somewhere before a 3.
"""

import keras
import numpy as np

from keras_bert_blocks import create_optimizer
from keras_bert_blocks.layers import BertEmbeddings, Pooler, TransformerEncoder

keras.utils.set_random_seed(0)
token_ids = keras.Input((None,), dtype="int32")
x = BertEmbeddings(vocabulary_size=11, hidden_dim=32, embedding_dim=16, mask_zero=True)(token_ids)
x = TransformerEncoder(num_layers=2, num_heads=4, intermediate_dim=64, sharing="all")(x)
model = keras.Model(token_ids, keras.layers.Dense(2)(Pooler()(x)))
model.compile(
    optimizer=create_optimizer(5e-3, total_steps=500),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)

# Each row starts with 10, the token that the pooler reads, and ends in zeros, which are padding.
random = np.random.default_rng(0)
digits = np.array([random.permutation(9) + 1 for _ in range(4000)])
digits[np.arange(9) >= random.integers(6, 10, (4000, 1))] = 0
labels = ((np.cumsum(digits == 7, axis=1) > 0) & (digits == 3)).any(axis=1).astype(int)
rows = np.pad(digits, [(0, 0), (1, 0)], constant_values=10)

history = model.fit(rows, labels, epochs=5, validation_split=0.2, verbose=2)
print(f"Held-out accuracy: {history.history['val_accuracy'][-1]:.3f}")
