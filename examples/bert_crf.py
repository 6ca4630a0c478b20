"""A BERT-CRF tagger from the blocks: it trains with plain Keras, and decodes inside a TFLite file.

The sentences are model-written. For a ready-made tagger, see tasks/token_classification.py.
"""

import itertools

import keras
import numpy as np

from keras_bert_blocks import build_bert, create_optimizer, export_tflite, load_tflite
from keras_bert_blocks.layers import CRF

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
PEOPLE = ["Anna", "Tom Smith", "Maria Lopez", "Peter", "Sarah Jones", "David Brown"]
PLACES = ["Paris", "New York", "Rome", "San Diego", "Hong Kong", "Berlin"]
VERBS = ["lives in", "flew to", "has never seen", "works in"]

keras.utils.set_random_seed(0)
base = build_bert("bert-tiny")
tokenizer = base.tokenizer


def tags_of(phrase: str, kind: str | None = None) -> list[int]:
    """A tag for each of a phrase's tokens."""
    count = len(tokenizer([phrase])["token_ids"][0]) - 2
    names = [f"B-{kind}", *[f"I-{kind}"] * (count - 1)] if kind else ["O"] * count
    return [TAGS.index(name) for name in names]


rows = list(itertools.product(PEOPLE, VERBS, PLACES))
tokens = tokenizer([" ".join(row) for row in rows])
tags = np.zeros_like(tokens["token_ids"])  # The special tokens are tagged O.
for number, (person, verb, place) in enumerate(rows):
    row = tags_of(person, "PER") + tags_of(verb) + tags_of(place, "LOC")
    tags[number, 1 : 1 + len(row)] = row

inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in tokens}
true_tags = keras.Input((None,), dtype="int32", name="tags")
logits = keras.layers.Dense(len(TAGS))(base.encoder(inputs)["sequence_output"])
crf, mask = CRF(TAGS), inputs["padding_mask"]

# Given the true tags, the layer adds its loss. The tagger shares its weights and needs none.
trainer = keras.Model({**inputs, "tags": true_tags}, crf(logits, true_tags, mask))
tagger = keras.Model(inputs, crf(logits, padding_mask=mask))
trainer.compile(create_optimizer(5e-4, total_steps=36))
trainer.fit({**tokens, "tags": tags}, batch_size=16, epochs=4, verbose=2)

print(export_tflite(tagger, "saved_models/bert_crf.tflite", tokenizer=tokenizer))
sentence = "John Miller works in Los Angeles"
found = load_tflite("saved_models/bert_crf.tflite").predict([sentence])[0]
print(list(zip(sentence.split(), (TAGS[tag] for tag in found[1:-1]), strict=True)))
