"""Scores TFLite files beside the Keras models that they came from.

    python benchmarks/tflite_accuracy.py DATA distilbert-sst2 --quantization float32 float16 int8

DATA holds the public data sets. Every export uses the built-in calibration sentences, so it has
seen none of them. The files are kept in `--out`, for `tflite_latency.py`. With
BERT_BLOCKS_MEDIAPIPE_PYTHON set, int8 classifiers also run in MediaPipe.
"""

import argparse
import os
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from tflite_mediapipe import VARIABLE, run_in_mediapipe

from keras_bert_blocks import build_bert, export_tflite, load_tflite, read_examples

SST2 = "sst2/dev.tsv"
DISTILBERT = "distilbert/distilbert-base"
# A model, its task, its data, and how many examples to use.
CASES = {
    "bert-tiny-sst2": ("bert-tiny", "classification", SST2, None),
    "albert-sst2": ("albert-base", "classification", SST2, None),
    "albert-vectors": ("albert-base", "encoder", SST2, None),
    "distilbert-sst2": (f"{DISTILBERT}-uncased-finetuned-sst-2-english", "auto", SST2, None),
    "minilm-stsb": ("sentence-transformers/all-MiniLM-L6-v2", "embedding", "stsb/dev.csv", None),
    "bert-conll": ("dslim/bert-base-NER", "auto", "conll2003/valid.txt", None),
    "distilbert-xquad": (f"{DISTILBERT}-cased-distilled-squad", "auto", "xquad/en.json", 300),
}
# Rows, epochs and batch size, for the models that are fine-tuned here.
TRAINING = {"bert-tiny-sst2": (None, 3, 32), "albert-sst2": (1000, 2, 16)}


def get_model(case, data, saved):
    source, task, _, _ = CASES[case]
    if saved:
        return keras.saving.load_model(saved, compile=False)
    if case not in TRAINING:
        return build_bert(source, task=task, **{"window_overlap": 128} if "xquad" in case else {})
    keras.utils.set_random_seed(0)
    rows, epochs, batch_size = TRAINING[case]
    train = read_examples(data / "sst2/train.tsv")
    model = build_bert(source, task=task, labels=train.labels)
    model.fit(train.inputs[:rows], train.targets[:rows], batch_size, epochs, verbose=0)
    return model


def token_vectors(model, texts):
    real = model.tokenizer(texts)["padding_mask"] == 1
    vectors = model.predict(texts, verbose=0)["sequence_output"][real]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def logit_difference(model, path, texts):
    """The largest at three shapes. A classifier's logits are compared after log-softmax."""
    run = Interpreter(model_path=str(path)).get_signature_runner()
    largest = 0
    for batch in (texts[:1], texts[1:5], [" ".join(texts[5:15]), texts[15]]):
        inputs = model.tokenizer(batch)
        difference = np.log(run(**inputs)["scores"]) - keras.ops.log_softmax(model(inputs)).numpy()
        largest = max(largest, np.abs(difference).max())
    return largest


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--quantization", nargs="+", default=["int8"])
    parser.add_argument("--model", help="a .keras file to use in place of fine-tuning")
    parser.add_argument("--examples", type=int, help="use only the first ones")
    parser.add_argument("--out", type=Path, default=Path("saved_models/benchmarks"))
    arguments = parser.parse_args()

    model = get_model(arguments.case, arguments.data, arguments.model)
    _, _, file, count = CASES[arguments.case]
    dev = read_examples(arguments.data / file)
    x, y = (column[: arguments.examples or count] for column in (dev.inputs, dev.targets))
    if model.task == "classification":  # The checkpoint may spell the two labels differently.
        y = np.array([dev.labels.index(label) for label in y])

    def score(scored):
        """Returns figures, and the predictions that later files are compared with."""
        if model.task == "encoder":
            return {}, token_vectors(scored, x)
        if model.task == "classification":
            labels = scored.predict(x, verbose=0).argmax(axis=1)
            return {"accuracy": (labels == y).mean()}, labels
        return {k: v for k, v in scored.report(x, y).items() if isinstance(v, float)}, None

    def show(name, figures):
        print(f"{name:<10}", *(f"{key}={value:.4g}" for key, value in figures.items()), flush=True)

    print(f"{arguments.case}: {len(x)} examples")
    figures, expected = score(model)
    show("Keras", figures)
    for quantization in arguments.quantization:
        path = arguments.out / f"{arguments.case}-{quantization}.tflite"
        report = export_tflite(model, path, quantization=quantization)
        figures, found = score(load_tflite(path, threads=1))
        if model.task == "encoder":
            cosines = (found * expected).sum(axis=1)
            figures = {"mean_cosine": cosines.mean(), "least_cosine": cosines.min()}
        elif model.task == "classification":
            figures["same_labels"] = (found == expected).mean()
            figures["logit_difference"] = logit_difference(model, path, x)
        show(quantization, {"MB": report.size_bytes / 1e6, **figures})
        if quantization == "int8" and report.mediapipe == "TextClassifier" and os.getenv(VARIABLE):
            (results,) = run_in_mediapipe([(report.mediapipe, path, x)])
            found = np.array([model.labels.index(max(row, key=row.get)) for row in results])
            show(
                "MediaPipe",
                {"accuracy": (found == y).mean(), "same_labels": (found == expected).mean()},
            )


if __name__ == "__main__":
    main()
