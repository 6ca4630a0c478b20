"""Sorts reviews by sentiment, and draws how training went. The data is model-written."""

from pathlib import Path

import keras

from keras_bert_blocks import (
    build_bert,
    plot_attention,
    plot_confusion_matrix,
    plot_history,
    read_examples,
)

keras.utils.set_random_seed(0)
data = read_examples(Path(__file__).parents[1] / "reviews.csv")
held_out = data.inputs[96:], data.targets[96:]

model = build_bert("bert-tiny", task="classification", labels=data.labels)
history = model.fit(
    data.inputs[:96], data.targets[:96], batch_size=8, epochs=6, validation_data=held_out, verbose=0
)
print(model.classify("A wonderful, moving film."))

folder = Path("saved_models")
folder.mkdir(exist_ok=True)
matrix = model.report(*held_out)["confusion_matrix"]
plot_history(history).savefig(folder / "history.png")
plot_confusion_matrix(matrix, model.labels).savefig(folder / "confusion.png")
plot_attention(model, "A wonderful, moving film.").savefig(folder / "attention.png")
