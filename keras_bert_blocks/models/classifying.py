"""Familiarity, for a model that gives each text one class."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from keras import ops

from bert_blocks import checks
from bert_blocks.batches.summary_rows import WITH_SUMMARY
from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.tasks.shared.familiarity import FILE, OUTPUT, SHARES, Familiarity
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.models.whole_text import WholeTextModel, unit_length


class Classifying(WholeTextModel):
    """Familiarity is not among the weights, so learning it changes no optimizer or checkpoint.

    It is saved as an asset, and exports hold it as constants.
    """

    _activation = "softmax"
    _familiarity: Familiarity | None = None

    def _stamp(self) -> np.ndarray:
        """Whatever trains or reloads the model changes these. Reordering its labels does not."""
        parts = [self.head.output_dense.bias, self.encoder.transformer.blocks[-1].weights[-1]]
        return np.sort(np.concatenate([ops.convert_to_numpy(x).astype("float32") for x in parts]))

    def _current_familiarity(self) -> Familiarity | None:
        learnt = self._familiarity
        if learnt is not None and not np.array_equal(learnt.stamp, self._stamp()):
            checks.announce(
                "The weights have changed since `familiarity` and the calibration were learnt, so "
                '`familiarity` is now None. `fit(..., epochs="auto")` learns both again.'
            )
            self._familiarity = None
        return self._familiarity

    def infer_familiar(self, rows: TokenRows, batch_size: int | None) -> list[tuple[Any, Any]]:
        if (familiarity := self._current_familiarity()) is None:
            return [(result, None) for result in self.infer(rows, batch_size)]
        found = self._infer_summaries(rows, batch_size)
        return [(result, float(familiarity(summaries).mean())) for result, summaries in found]

    def serve(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if (learnt := self._familiarity) is None:
            return super().serve(inputs)
        found = self({**inputs, WITH_SUMMARY: inputs["token_ids"]}, training=False)
        cosines = ops.matmul(unit_length(found["summary"]), learnt.centres.T)
        distance = ops.sqrt(ops.maximum(2 - 2 * ops.max(cosines, axis=1, keepdims=True), 0))
        # Interpolation, as a sum of ramps.
        ramps = ops.clip((learnt.distances[1:] - distance) / np.diff(learnt.distances), 0, 1)
        share = ops.minimum(ops.sum(ramps * -np.diff(SHARES), axis=1), 1)
        return {**self._named_outputs(found["output"]), OUTPUT: share}

    def float32_copy(self) -> Self:
        copy = super().float32_copy()
        copy._familiarity = self._current_familiarity()
        return copy

    def save_assets(self, folder: str) -> None:
        super().save_assets(folder)
        if (familiarity := self._current_familiarity()) is not None:
            Path(folder, FILE).write_bytes(familiarity.to_bytes())

    def load_assets(self, folder: str | None) -> None:
        super().load_assets(folder)
        if folder is not None and (path := Path(folder, FILE)).exists():
            self._familiarity = Familiarity.from_bytes(path.read_bytes())
