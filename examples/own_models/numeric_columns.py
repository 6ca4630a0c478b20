"""Text with columns of numbers: whether a request needs a person, by what it asks and its amount.

The amounts and the rule behind the targets are made up.
"""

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
texts, is_refund = data.inputs * 8, np.equal(data.targets * 8, "refund")
amounts = np.random.default_rng(0).uniform(0, 200, (len(texts), 1)).astype("float32")
needs_person = is_refund & (amounts[:, 0] > 100)

base = build_bert("bert-tiny")
tokens = base.tokenizer(texts)
inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in tokens}
amount = keras.Input((1,), name="amount")
scale = keras.layers.Normalization(mean=amounts.mean(), variance=amounts.var())
features = keras.layers.Concatenate()([base.encoder(inputs)["pooled_output"], 8 * scale(amount)])
chance = keras.layers.Dense(1, "sigmoid")(keras.layers.Dense(64, "relu")(features))
model = keras.Model({**inputs, "amount": amount}, chance)
model.compile(create_optimizer(1e-3, total_steps=100), "binary_crossentropy")
model.fit({**tokens, "amount": amounts}, needs_person, batch_size=16, epochs=5, verbose=2)

# The file takes the text, and then the amount. Real values make its check a fair one.
samples = {"text": texts, "amount": amounts}
path = "saved_models/triage.tflite"
export_tflite(model, path, inputs="text", tokenizer=base.tokenizer, sample_texts=samples)
asked = {"text": ["I want my money back."] * 2 + ["Where is my parcel?"], "amount": [15, 190, 190]}
print(load_tflite(path).predict(asked).ravel() > 0.5)
