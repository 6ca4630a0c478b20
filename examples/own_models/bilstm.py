"""A BiLSTM on top of the encoder, which must not read the padding."""

import warnings
from pathlib import Path

import keras
import numpy as np

from keras_bert_blocks import (
    build_bert,
    create_optimizer,
    export_tflite,
    load_tflite,
    read_examples,
)

keras.utils.set_random_seed(0)
data = read_examples(Path(__file__).parents[1] / "requests.csv")
targets = np.array([data.labels.index(label) for label in data.targets])

base = build_bert("bert-tiny")
tokens = base.tokenizer(data.inputs)
inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in tokens}
states = base.encoder(inputs)["sequence_output"]
# Keras's recurrent layers skip the padding, but drop its mask from their outputs. So the layer
# after them is given the mask by hand, and their warning of this is no longer needed.
warnings.filterwarnings("ignore", ".*destroy the mask information")
real = keras.ops.cast(inputs["padding_mask"], "bool")
states = keras.layers.Bidirectional(keras.layers.LSTM(32, return_sequences=True))(states, mask=real)
summary = keras.layers.GlobalAveragePooling1D()(states, mask=real)
model = keras.Model(inputs, keras.layers.Dense(len(data.labels), "softmax")(summary))
model.compile(create_optimizer(1e-3, total_steps=40), "sparse_categorical_crossentropy")
model.fit(tokens, targets, batch_size=8, epochs=8, verbose=2)

# TFLite's builtin ops run a recurrent layer only at a fixed length.
path = "saved_models/bilstm.tflite"
export_tflite(model, path, inputs="text", tokenizer=base.tokenizer, sequence_length=32)
print("The topic:", data.labels[load_tflite(path).predict(["I want my money back."]).argmax()])
