"""Runs a file's signature in LiteRT."""

import threading

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from keras_bert_blocks.export.tflite.quiet import quiet
from keras_bert_blocks.text.encoding import Encoding, pad

Arrays = dict[str, np.ndarray]


class Runtime:
    """Token ids in, named outputs out. Threads may share it, and then take turns."""

    def __init__(self, content: bytes, threads: int = 1) -> None:
        with quiet():
            interpreter = Interpreter(model_content=content, num_threads=threads)
            interpreter.allocate_tensors()
        self._run = interpreter.get_signature_runner()
        width = int(interpreter.get_input_details()[0]["shape_signature"][1])
        #: The one length that a static graph takes, or `None`.
        self.sequence_length = width if width > 0 else None
        self._has_decoder = "decoder_token_ids" in self._run.get_input_details()
        self._lock = threading.Lock()

    def __call__(self, inputs: Arrays) -> Arrays:
        with self._lock:
            return self._run(**inputs)

    def inputs(self, encodings: list[Encoding], targets: list[Encoding] | None = None) -> Arrays:
        """`targets` are a decoder's inputs. For checks and timing, the sources serve as well."""
        inputs = as_inputs(encodings, self.sequence_length)
        if self._has_decoder:
            inputs["decoder_token_ids"] = as_inputs(targets or encodings, self.sequence_length)[
                "token_ids"
            ]
        return inputs

    def run(self, encodings: list[Encoding], targets: list[Encoding] | None = None) -> Arrays:
        return self(self.inputs(encodings, targets))


def as_inputs(encodings: list[Encoding], length: int | None = None) -> Arrays:
    """Pads with zeros, since no position reads what the mask hides."""

    def column(name: str, default: int) -> np.ndarray:
        rows = [getattr(encoding, name) for encoding in encodings]
        filled = [
            np.full(len(encoding), default, "int32") if row is None else row
            for encoding, row in zip(encodings, rows, strict=True)
        ]
        return pad(filled, 0, length)

    defaults = {"token_ids": 0, "padding_mask": 1, "segment_ids": 0}
    return {name: column(name, default) for name, default in defaults.items()}
