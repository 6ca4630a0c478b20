"""This package, with default settings."""

import warnings

import numpy as np
from jobs import NEW_TOKENS, THREADS, serve

from keras_bert_blocks import build_bert, load_tflite


def predict(folder, texts, labels):
    model = build_bert(folder, task="classification")

    def run():
        return model.predict(texts, verbose=0)

    return run, run


def fit(folder, texts, labels):
    model = build_bert(folder, task="classification")
    return lambda: model.fit(texts, labels, verbose=0), lambda: model.predict(texts[:32], verbose=0)


def pretrain(folder, texts, labels):
    model = build_bert(folder, task="masked_lm", max_length=128)
    return lambda: model.fit(texts, verbose=0), lambda: model(model.tokenizer(texts[:1]))[0, :, :9]


def int8(folder, texts, labels):
    model = load_tflite(folder / "int8.tflite", threads=THREADS)

    def run():
        return np.array([list(model.classify(text).scores.values()) for text in texts])

    return run, run


def generate(folder, texts, labels):
    model = build_bert(folder, task="causal_lm")

    def run():
        return model.generate(texts, NEW_TOKENS, min_new_tokens=NEW_TOKENS)

    return run, run


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    serve(globals())
