"""A small classifier of layers alone, in which the padding's mask reaches every layer."""

from pathlib import Path

import keras
import numpy as np

from keras_bert_blocks import (
    PositionEmbedding,
    Tokenizer,
    TransformerBlock,
    export_tflite,
    load_tflite,
    read_examples,
)

keras.utils.set_random_seed(0)
data = read_examples(Path(__file__).parents[1] / "requests.csv")
targets = np.array([data.labels.index(label) for label in data.targets])
tokenizer = Tokenizer.from_pretrained("bert-tiny")

token_ids = keras.Input((None,), dtype="int32", name="token_ids")
x = keras.layers.Embedding(tokenizer.vocabulary_size, 16, mask_zero=True)(token_ids)
# Not `x + PositionEmbedding(64)(x)`: `+` is an op, and only layers pass a Keras mask on. The
# layers after it would then read the padding, and a text's answer would depend on its batch.
x = PositionEmbedding(64, add=True)(x)
x = keras.layers.GlobalAveragePooling1D()(TransformerBlock(num_heads=2, intermediate_dim=32)(x))
model = keras.Model(token_ids, keras.layers.Dense(len(data.labels), "softmax")(x))
model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
model.fit(tokenizer(data.inputs)["token_ids"], targets, batch_size=8, epochs=10, verbose=2)

path = "saved_models/from_scratch.tflite"
export_tflite(model, path, inputs="text", tokenizer=tokenizer)
print("The topic:", data.labels[load_tflite(path).predict(["I want a refund."]).argmax()])
