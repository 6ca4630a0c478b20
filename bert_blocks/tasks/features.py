"""The task `encoder`: the encoder's own outputs, from text."""

from typing import Any

import numpy as np

from bert_blocks.batches.token_rows import SequenceRows, TokenRows
from bert_blocks.tasks.shared.task import (
    CAUSAL,
    ENCODER,
    ENCODER_DECODER,
    TEXTS_AND_PAIRS,
    XLNET,
    Task,
)
from bert_blocks.text.encoding import pad


class FeaturesTask(Task):
    name = "encoder"
    shapes = (ENCODER, CAUSAL, ENCODER_DECODER, XLNET)
    text_signatures = TEXTS_AND_PAIRS

    def rows(
        self, inputs: list[Any], targets: Any, weights: Any, class_weight: Any, purpose: str
    ) -> TokenRows:
        if purpose != "predict":
            raise ValueError(
                'The task "encoder" has no head to train. Pass `build_bert` a task, such as '
                '`task="classification"`, or use `model.encoder` inside a model of your own.'
            )

        def without_padding(row: int, results: list[dict[str, np.ndarray]]) -> Any:
            tokens = results[0]["sequence_output"][: rows.lengths[row]]
            return {**results[0], "sequence_output": pad([tokens], 0, rows.given_lengths[row])[0]}

        rows = SequenceRows(self.encode(inputs), combine=without_padding)
        return rows
