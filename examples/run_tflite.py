"""Runs an exported classifier or embedder with only ai-edge-litert and tokenizers installed.

python examples/run_tflite.py saved_models/reviews.tflite "A wonderful film." "Dull."
"""

import argparse
import json
import lzma
import zipfile

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from tokenizers import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="a file from export_tflite")
    parser.add_argument("texts", nargs="+")
    arguments = parser.parse_args()

    with zipfile.ZipFile(arguments.path) as archive:  # The file is a zip archive too.
        settings = json.loads(archive.read("bert_blocks.json"))
        tokenizer = Tokenizer.from_buffer(lzma.decompress(archive.read("tokenizer.json.xz")))
    if settings["task"] not in ("classification", "multi_label", "regression", "embedding"):
        parser.error(f"The task {settings['task']} needs more decoding. Use load_tflite.")

    run = Interpreter(model_path=arguments.path).get_signature_runner()
    length = run.get_input_details()["token_ids"]["shape_signature"][1]
    if length > 0:  # A static graph takes one length. A dynamic one cuts long text by itself.
        if settings["tokenizer"]["keep"] == "both":
            parser.error("This file keeps both ends of a long text. Use load_tflite.")
        cut_from = "left" if settings["tokenizer"]["keep"] == "tail" else "right"
        tokenizer.enable_truncation(settings["max_length"], direction=cut_from)
        tokenizer.enable_padding(length=length)

    for text in arguments.texts:
        tokens = tokenizer.encode(text)
        outputs = run(
            token_ids=np.array([tokens.ids], "int32"),
            padding_mask=np.array([tokens.attention_mask], "int32"),
            segment_ids=np.array([tokens.type_ids], "int32"),
        )
        if "scores" in outputs:
            scores = outputs["scores"][0]
            print(f"{settings['labels'][scores.argmax()]}\t{scores.max():.4f}\t{text}")
        else:
            (values,) = outputs.values()
            print(f"{np.round(values[0].tolist(), 4).tolist()}\t{text}")


if __name__ == "__main__":
    main()
