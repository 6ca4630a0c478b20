"""Learns to find people and places from a tag on each word. The data is model-written."""

import itertools

import keras

from keras_bert_blocks import build_bert

keras.utils.set_random_seed(0)
people, places = ["Anna", "Omar", "Peter", "Maria", "John"], ["Paris", "Cairo", "Lima", "Tokyo"]
words, tags = [], []
for person, place, verb in itertools.product(people, places, ["flew to", "lives in"]):
    words += [[person, *verb.split(), place, "."], ["In", place, ",", person, "rested", "."]]
    tags += [["B-PER", "O", "O", "B-LOC", "O"], ["O", "B-LOC", "O", "B-PER", "O", "O"]]

model = build_bert("bert-tiny", task="token_classification", labels=["O", "B-PER", "B-LOC"])
model.fit(words, tags, batch_size=8, epochs=4, verbose=0)
for entity in model.tag("Laura moved to Madrid."):
    print(entity.text, entity.label, entity.start, entity.end)
