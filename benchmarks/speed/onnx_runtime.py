"""ONNX Runtime with all its graph optimizations, on batches sorted by length."""

import numpy as np
import onnxruntime
import tokenizers
from jobs import BATCH, THREADS, serve, sorted_batches


def load(folder, name):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(folder / name, options)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(512)

    def logits_of(texts, size):
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        logits = np.zeros((len(texts), 2), "float32")
        for rows in sorted_batches(list(map(len, ids)), size):
            batch = np.zeros((len(rows), len(ids[rows[-1]])), "int64")
            for line, row in zip(batch, rows, strict=True):
                line[: len(ids[row])] = ids[row]
            inputs = {"input_ids": batch, "attention_mask": (batch > 0).astype("int64")}
            logits[rows] = session.run(None, inputs)[0]
        return logits

    return logits_of


def predict(folder, texts, labels):
    logits_of = load(folder, "float.onnx")
    return [lambda: logits_of(texts, BATCH if len(texts[0]) < 300 else 8)] * 2


def int8(folder, texts, labels):
    logits_of = load(folder, "int8.onnx")

    def run():
        chances = np.exp([logits_of([text], 1)[0] for text in texts])
        return chances / chances.sum(axis=1, keepdims=True)

    return run, run


if __name__ == "__main__":
    serve(globals())
