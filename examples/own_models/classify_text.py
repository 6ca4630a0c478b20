"""The model of TensorFlow's tutorial "Classify text with BERT", without TF Hub.

It takes strings, and so do both of its exports.
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_bert_blocks import (
    TokenizerLayer,
    build_bert,
    create_optimizer,
    export_saved_model,
    export_tflite,
    load_tflite,
    read_examples,
)

keras.utils.set_random_seed(0)
data = read_examples(Path(__file__).parents[1] / "reviews.csv")
liked = np.equal(data.targets, "positive")
dataset = tf.data.Dataset.from_tensor_slices((data.inputs, liked)).shuffle(200).batch(16)

base = build_bert("bert-tiny")
text = keras.Input((), dtype="string", name="text")
pooled = base.encoder(TokenizerLayer(base.tokenizer)(text))["pooled_output"]
model = keras.Model(text, keras.layers.Dense(1)(keras.layers.Dropout(0.1)(pooled)))
model.compile(
    create_optimizer(5e-4, total_steps=6 * len(dataset)),
    keras.losses.BinaryCrossentropy(from_logits=True),
)
model.fit(dataset, epochs=6, verbose=2)

export_saved_model(model, "saved_models/reviews")
export_tflite(model, "saved_models/reviews.tflite")
reviews = ["This is such an amazing movie!", "The movie was terrible..."]
serve = tf.saved_model.load("saved_models/reviews").signatures["serving_default"]
logits = model(tf.constant(reviews))
assert np.allclose(serve(text=tf.constant(reviews))["output"], logits, atol=1e-3)
assert np.allclose(load_tflite("saved_models/reviews.tflite").predict(reviews), logits, atol=1e-3)
print(["positive" if logit > 0 else "negative" for logit in np.ravel(logits)])
