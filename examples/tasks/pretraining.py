"""Trains a tokenizer and a small ALBERT from scratch: `python pretraining.py [FILE ...]`.

Without files, it makes up a toy corpus of diary entries.
"""

import random
import sys
from pathlib import Path

import keras

from keras_bert_blocks import Tokenizer, build_bert, pretraining_dataset

keras.utils.set_random_seed(0)
output = Path("saved_models")
output.mkdir(exist_ok=True)
files = sys.argv[1:] or [output / "diary.txt"]
if not sys.argv[1:]:
    deeds = ["walked to the harbour", "baked bread", "mended a net", "wrote a letter", "slept"]
    days = [
        f"At dawn I {random.choice(deeds)}. At night I {random.choice(deeds)}." for _ in range(999)
    ]
    files[0].write_text("\n\n".join(days))

tokenizer = Tokenizer.train(files, kind="unigram", vocabulary_size=8000)
model = build_bert(
    "albert-base",  # Its recipe too: n-gram masking and sentence order.
    task="pretraining",
    pretrained=False,
    tokenizer=tokenizer,
    vocabulary_size=tokenizer.vocabulary_size,
    num_layers=2,
    hidden_dim=128,
    num_heads=2,
    intermediate_dim=512,
)
model.fit(pretraining_dataset(files, model), epochs=5, verbose=2)
model.save(output / "small_albert.keras")  # `build_bert` takes this file, with any task.

print([candidate.token for candidate in model.fill_mask("At dawn I baked [MASK].")[0]])
