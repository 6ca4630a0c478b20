"""Compares a graph's outputs with those of the Keras model."""

import timeit
from typing import NamedTuple

import numpy as np

from bert_blocks.runtime.interpreter import Arrays, Runtime, as_inputs
from bert_blocks.tasks.custom import CustomTask, padded
from bert_blocks.tasks.shared import familiarity
from bert_blocks.text.encoding import Encoding
from keras_bert_blocks.export.portable import Exportable, further_inputs, with_further_samples

_TOLERANCE = 1e-3
_PER_TOKEN = ("logits", "token_logits", "start_logits", "end_logits", "sequence_output")
_VECTORS = ("embedding", "sequence_output")


class Comparison(NamedTuple):
    largest_difference: float
    label_agreement: float | None
    cosine: float | None


class Reference:
    """The Keras model's outputs for some sequences."""

    _per_token: tuple[str, ...] = _PER_TOKEN
    _probabilities: tuple[str, ...] = ("scores",)
    _tokens_per_batch = 512

    def __init__(self, model: Exportable, encodings: list[Encoding]) -> None:
        self._is_multi_label = model.text_task.export_activation == "sigmoid"
        self._outside = {
            task.export_output: task.labels.index("O")
            for task in model.text_task.parts
            if "O" in (task.labels or ()) and not task.per_text
        }
        #: How many decisions the last comparison's agreement is a share of.
        self.decisions = 0
        self.encodings = sorted(encodings, key=len, reverse=True)
        self.expected: list[Arrays] = []
        while rest := self.encodings[len(self.expected) :]:
            batch = rest[: max(self._tokens_per_batch // len(rest[0]), 1)]
            inputs = as_inputs(batch)
            inputs = {
                name: inputs.get(name, inputs["token_ids"])
                for name in (*model.text_task.export_inputs, *further_inputs(model))
            }
            outputs = {name: x.numpy() for name, x in model.serve(inputs).items()}
            self.expected += [self._unpadded(outputs, row, len(e)) for row, e in enumerate(batch)]
        if not all(np.isfinite(x).all() for outputs in self.expected for x in outputs.values()):
            raise ValueError(
                "The model gives NaN or infinite outputs, so nothing was written. Its training "
                "has probably diverged: try a lower learning rate."
            )

    def _run(self, runtime: Runtime, rows: list[int]) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """Each output's name, its values in LiteRT and its values in Keras."""
        results = []
        for row in rows:
            encoding = self.encodings[row]
            outputs = self._unpadded(runtime.run([encoding]), 0, len(encoding))
            results += [(name, x, self.expected[row][name]) for name, x in outputs.items()]
        return results

    def require_match(self, runtime: Runtime, every: bool) -> None:
        """Checks a float32 graph on all the sequences, or on a long, a middling and a short one."""
        count = len(self.encodings)
        rows = list(range(count)) if every else [0, count // 2, count - 1]
        for name, found, expected in self._run(runtime, rows):
            # A probability near 0 or 1 would hide a large error in its logit.
            if name in self._probabilities:
                found, expected = self._logits(found), self._logits(expected)
            if not np.allclose(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE):
                raise ValueError(
                    f"In LiteRT, `{name}` differs from the model's by up to "
                    f"{np.abs(found - expected).max():.2g}, where {_TOLERANCE} is allowed, so "
                    "nothing was written. Check that TensorFlow and ai-edge-litert are versions "
                    "that this package supports."
                )

    def _logits(self, scores: np.ndarray) -> np.ndarray:
        scores = np.maximum(scores.astype("float64"), 1e-12)
        if self._is_multi_label:  # Nearer to 1, float32 no longer tells logits apart.
            return np.log(scores / np.maximum(1 - scores, 1e-3))
        return np.log(scores)

    def compare(self, runtime: Runtime) -> Comparison:
        results = self._run(runtime, list(range(len(self.encodings))))
        if not all(np.isfinite(found).all() for _, found, _ in results):
            raise ValueError(
                "The quantized model gives NaN or infinite outputs, so nothing was written. "
                "Export it without `quantization`."
            )
        differences = (np.abs(found.astype("float64") - expected) for _, found, expected in results)
        return Comparison(max(float(x.max()) for x in differences), *self._agreement(results))

    def _agreement(self, results: list[tuple[str, np.ndarray, np.ndarray]]) -> list[float | None]:
        """The share of decisions that are the same, and the mean cosine."""
        same, cosines = [], []
        for name, found, expected in results:
            if name in _VECTORS:
                lengths = np.linalg.norm(found, axis=-1) * np.linalg.norm(expected, axis=-1)
                products = (found * expected).sum(axis=-1)
                cosines.append(np.ravel((products + 1e-24) / (lengths + 1e-24)))
            elif self._is_multi_label:
                # Labels that neither gives would inflate the share, so they are not counted.
                same.append(((found > 0.5) == (expected > 0.5))[np.maximum(found, expected) > 0.5])
            elif name not in ("values", "pooled_output", familiarity.OUTPUT):
                ours, theirs = (np.ravel(x.argmax(axis=-1)) for x in (found, expected))
                outside = self._outside.get(name, -1)  # Words that both tag as O are left out.
                same.append((ours == theirs)[(ours != outside) | (theirs != outside)])
        self.decisions = sum(map(len, same))
        if same and not self.decisions:
            same = [np.ones(1)]
        return [float(np.concatenate(x).mean()) if x else None for x in (same, cosines)]

    def spread(self) -> float:
        """The range of the expected outputs."""
        values = [x for outputs in self.expected for x in outputs.values()]
        return max(float(x.max()) for x in values) - min(float(x.min()) for x in values)

    def time(self, runtime: Runtime) -> tuple[float, int]:
        """Returns the best of a few runs in milliseconds, and the tokens that each computed."""
        typical = self.encodings[len(self.encodings) // 2]
        seconds = timeit.repeat(lambda: runtime.run([typical]), number=1, repeat=5)
        return 1000 * min(seconds), runtime.sequence_length or len(typical)

    def _unpadded(self, outputs: Arrays, row: int, length: int) -> Arrays:
        """One row of a batch's outputs, without the positions beyond its `length`."""
        return {
            name: x[row, :length] if name in self._per_token else x[row]
            for name, x in outputs.items()
        }


class OwnReference(Reference):
    """For a user's own model, whose outputs' names say nothing, and which may read its padding."""

    _per_token = _probabilities = ()
    _tokens_per_batch = 1

    def __init__(self, model: Exportable, encodings: list[Encoding], length: int | None) -> None:
        encodings = [padded(each, model.tokenizer, length) for each in encodings]
        super().__init__(model, with_further_samples(model, encodings))

    def _agreement(self, results: list[tuple[str, np.ndarray, np.ndarray]]) -> list[float | None]:
        return [None, None]


def reference_for(model: Exportable, encodings: list[Encoding], length: int | None) -> Reference:
    if isinstance(model.text_task, CustomTask):
        return OwnReference(model, encodings, length)
    return Reference(model, encodings)
