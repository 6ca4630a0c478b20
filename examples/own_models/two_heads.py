"""Two heads on one encoder: what a request is about, and whether it is a question."""

from pathlib import Path

import keras
import numpy as np

from keras_bert_blocks import (
    DistributedModel,
    build_bert,
    create_optimizer,
    export_tflite,
    load_tflite,
    read_examples,
)

keras.utils.set_random_seed(0)
data = read_examples(Path(__file__).parents[1] / "requests.csv")
targets = {
    "topic": np.array([data.labels.index(label) for label in data.targets]),
    "question": np.array([text.endswith("?") for text in data.inputs]),
}

base = build_bert("bert-tiny")
tokens = base.tokenizer(data.inputs)
inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in tokens}
# The tokens' vectors carry the padding as a Keras mask, so the mean leaves it out.
mean = keras.layers.GlobalAveragePooling1D()(base.encoder(**inputs)["sequence_output"])
outputs = {
    "topic": keras.layers.Dense(len(data.labels), "softmax", name="topic")(mean),
    "question": keras.layers.Dense(1, "sigmoid", name="question")(mean),
}
model = DistributedModel(inputs, outputs)
losses = {"topic": "sparse_categorical_crossentropy", "question": "binary_crossentropy"}
model.compile(create_optimizer(1e-3), losses, loss_weights={"topic": 1.0, "question": 0.5})
model.fit(tokens, targets, batch_size=8, epochs=8, verbose=2)

export_tflite(model, "saved_models/two_heads.tflite", inputs="text", tokenizer=base.tokenizer)
found = load_tflite("saved_models/two_heads.tflite").predict(["Can I get my money back?"])
print(data.labels[found["topic"].argmax()], found["question"][0, 0] > 0.5)
