"""Trains MiniLM on labelled text, shrinks it to a 3 MB TFLite file, and gives that file raw text.

Without a file, it uses requests.csv: 40 model-written, model-labelled requests to a shop.
"""

import argparse
import os
import random
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads this when it is imported.

# On some processors it also prints notices while it loads, whatever the level.
stderr = os.dup(2)
with Path(os.devnull).open("w") as nowhere:
    os.dup2(nowhere.fileno(), 2)
try:
    import keras

    from keras_bert_blocks import (
        build_bert,
        export_saved_model,
        export_tflite,
        load_tflite,
        read_examples,
        shrink,
    )
finally:
    os.dup2(stderr, 2)

SAMPLE = Path(__file__).parent / "requests.csv"
NEW_SENTENCES = ["My order has not arrived.", "I cannot remember my password."]


def main(arguments: argparse.Namespace) -> None:
    keras.utils.set_random_seed(0)
    data = read_examples(arguments.file, task="classification")
    if data.targets is None or len(data) < 5:
        raise ValueError(f"{arguments.file} needs a label column and at least five rows.")
    rows = random.sample(list(zip(data.inputs, data.targets, strict=True)), len(data))
    texts, labels = map(list, zip(*rows[: arguments.limit], strict=True))
    cut = len(texts) * 4 // 5
    print(f"Of {len(data)} examples, training on {cut} and holding out {len(texts) - cut}.")

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The classification head")  # It is about to be trained.
        model = build_bert(
            arguments.model, task="classification", labels=data.labels, max_length=128
        )
    model.fit(texts[:cut], labels[:cut], epochs="auto", verbose=2)
    print(f"Held-out accuracy: {model.report(texts[cut:], labels[cut:])['accuracy']:.3f}")
    print("For a server, wrote", export_saved_model(model, arguments.output / "quickstart"))

    print(f"Shrinking to {arguments.megabytes:g} MB, which takes some minutes.", flush=True)
    small = shrink(model, texts[:cut], labels[:cut], megabytes=arguments.megabytes, verbose=0)
    path = arguments.output / "quickstart.tflite"
    print(export_tflite(small, path, sample_texts=texts[:32]))
    file = load_tflite(path)
    print(f"The file's held-out accuracy: {file.report(texts[cut:], labels[cut:])['accuracy']:.3f}")

    sentences = NEW_SENTENCES if arguments.file == SAMPLE else texts[-2:]
    for sentence, result in zip(sentences, file.classify(sentences), strict=True):
        print(f"{result.label} ({result.score:.2f}): {sentence}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", default=SAMPLE, help="texts and labels")
    parser.add_argument("--model", default="minilm", help="default: minilm")
    parser.add_argument("--megabytes", type=float, default=3, help="the file's size (default: 3)")
    parser.add_argument("--limit", type=int, default=2000, help="most rows to use (default: 2000)")
    parser.add_argument("--output", type=Path, default=Path("saved_models"))
    try:
        main(parser.parse_args())
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
