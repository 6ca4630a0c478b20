"""Multiple choice: the model scores each pair of a question and a choice, and the best one wins.

The questions are model-written.
"""

import keras
import numpy as np

from keras_bert_blocks import build_bert, create_optimizer, export_tflite, load_tflite

CHOICES = ["red", "green", "blue", "white"]
THINGS = ["car", "door", "coat", "cup", "boat", "hat", "kite", "lamp"]

keras.utils.set_random_seed(0)
base = build_bert("bert-tiny")
questions = [f"My {thing} is {colour}. Its colour?" for thing in THINGS for colour in CHOICES]
answers = np.arange(len(questions)) % len(CHOICES)
pairs = base.tokenizer(np.repeat(questions, len(CHOICES)), CHOICES * len(questions))
tokens = {name: x.reshape(len(questions), len(CHOICES), -1) for name, x in pairs.items()}
score = keras.layers.Dense(1, use_bias=False)


def scores_of(shape: tuple[int | None, ...]) -> tuple[dict, keras.KerasTensor]:
    inputs = {name: keras.Input(shape, dtype="int32", name=name) for name in tokens}
    return inputs, score(base.encoder(inputs)["pooled_output"])[..., 0]


# The encoder takes any leading axes: `[B, choices, L]` in training, and `[B, L]` in the export.
chooser = keras.Model(*scores_of((len(CHOICES), None)))
scorer = keras.Model(*scores_of((None,)))
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
chooser.compile(create_optimizer(5e-4, total_steps=32), loss)
chooser.fit(tokens, answers, batch_size=8, epochs=8, verbose=2)

asked = [("My bike is blue. Its colour?", choice) for choice in CHOICES]
path = "saved_models/choices.tflite"
export_tflite(scorer, path, inputs="text", tokenizer=base.tokenizer, sample_texts=asked)
print("The answer:", CHOICES[load_tflite(path).predict(asked).argmax()])
