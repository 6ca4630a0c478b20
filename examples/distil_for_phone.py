"""Teaches bert-tiny from a sentiment model fifteen times its size, and exports it.

The teacher needs no labels, so any text from the domain will do: the more, the better. Here it is
model-written reviews and random runs of their words.
"""

import random
from pathlib import Path

import keras

from keras_bert_blocks import Distiller, build_bert, export_tflite, load_tflite, read_examples

keras.utils.set_random_seed(0)
reviews = read_examples(Path(__file__).parent / "reviews.csv").inputs
texts = list(reviews)
for words in map(str.split, reviews * 3):
    start = random.randrange(len(words) // 2 + 1)
    texts.append(" ".join(words[start : start + random.randint(3, 8)]))

teacher = build_bert("distilbert/distilbert-base-uncased-finetuned-sst-2-english", task="auto")
student = build_bert("bert-tiny", task="classification", labels=teacher.labels)
Distiller(teacher, student).fit(texts, batch_size=16, epochs=5, verbose=2)

report = export_tflite(
    student, "saved_models/student.tflite", quantization="int8", sample_texts=reviews
)
answers = zip(teacher.classify(reviews), load_tflite(report.path).classify(reviews), strict=True)
share = sum(ours.label == theirs.label for theirs, ours in answers) / len(reviews)
print(f"The {report.size_bytes / 1e6:.1f} MB file agrees with the teacher on {share:.0%} of them.")
