"""The task `encoder`: the encoder's own outputs, from text."""

import numpy as np

from bert_blocks.batches.rows import Nest
from bert_blocks.batches.token_rows import SequenceRows, TokenRows
from bert_blocks.tasks.shared.task import ALL_SHAPES, TEXTS_AND_PAIRS, Task
from bert_blocks.tasks.shared.types import ClassWeight, Inputs, Purpose, Targets, Weights
from bert_blocks.text.encoding import pad


class FeaturesTask(Task):
    name = "encoder"
    shapes = ALL_SHAPES
    output_kind, outputs_pooler = None, True
    text_signatures = TEXTS_AND_PAIRS

    def rows(
        self, x: Inputs, y: Targets, weights: Weights, class_weight: ClassWeight, purpose: Purpose
    ) -> TokenRows:
        if purpose != "predict":
            raise ValueError(
                'The task "encoder" has no head to train. Pass `build_bert` a task, such as '
                '`task="classification"`, or use `model.encoder` inside a model of your own.'
            )

        def without_padding(row: int, results: list[dict[str, np.ndarray]]) -> Nest:
            tokens = results[0]["sequence_output"][: rows.lengths[row]]
            return {**results[0], "sequence_output": pad([tokens], 0, rows.given_lengths[row])[0]}

        rows = SequenceRows(self.encode(x), combine=without_padding)
        return rows
