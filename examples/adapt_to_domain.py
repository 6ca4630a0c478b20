"""Continues a checkpoint's pretraining on a domain's text, and then fine-tunes it.

The reviews are model-written and model-labelled.
"""

from pathlib import Path

import keras

from keras_bert_blocks import build_bert, pretraining_dataset, read_examples

keras.utils.set_random_seed(0)
data = read_examples(Path(__file__).parent / "reviews.csv")
output = Path("saved_models")
output.mkdir(exist_ok=True)
(output / "reviews.txt").write_text("\n".join(data.inputs[:90]), "utf-8")
(output / "held_out.txt").write_text("\n".join(data.inputs[90:]), "utf-8")

# Each review is one sentence, so they are packed into rows rather than paired.
model = build_bert("bert-tiny", task="pretraining", sentence_task=None, masking="word")
train, held_out = (
    pretraining_dataset(output / name, model, documents="lines", batch_size=4, sequence_length=64)
    for name in ("reviews.txt", "held_out.txt")
)
before = model.evaluate(held_out, verbose=0, return_dict=True)["loss"]
after = model.fit(train, epochs=8, validation_data=held_out, verbose=0).history["val_loss"][-1]
print(f"The held-out loss {'fell' if after < before else 'rose'} from {before:.2f} to {after:.2f}.")

classifier = build_bert(model, task="classification", labels=data.labels)
classifier.fit(data, batch_size=8, epochs=4, verbose=0)
print(classifier.classify("A wonderful film."))
