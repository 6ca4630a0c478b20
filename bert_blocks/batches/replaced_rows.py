"""Batches for ELECTRA's objective, in which a generator's samples replace the masked tokens."""

from typing import Any

import numpy as np

from bert_blocks.batches.pretraining_rows import PretrainingRows
from bert_blocks.batches.rows import Batch, GlobalBatch, checksum, fill

TOKENS, REPLACED, IS_REPLACED = "token_logits", "replaced_logits", "is_replaced"
#: Draws are integers below this, because mixed precision would round a model's float inputs.
DRAW_LIMIT = 1 << 24


class ReplacedRows(PretrainingRows):
    """Brings the random numbers that the model samples with.

    They are seeded by each row itself, so the samples are the same on every backend, however the
    batch is shared, and after resuming.

    A batch with targets has three more inputs. `draws` and `original_ids` have an
    entry for each masked token. `sample_index` `[B, L]` is a token's place among those, or -1.
    """

    SAMPLING_INPUTS = ("draws", "original_ids", "sample_index")

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        batch = super().collate(indices, global_batch)
        if batch.y is None:
            return batch
        x, y, weights, mask = batch
        sequences, positions = x["sequence_ids"], x["read_positions"]
        index = x["read_index"][mask[TOKENS]]
        places = index // positions.shape[1], positions.flat[index]
        x["sample_index"] = np.full_like(sequences, -1)
        x["sample_index"][places] = np.arange(len(index))
        x["original_ids"], x["draws"] = y[TOKENS], np.zeros_like(y[TOKENS])
        for number in range(1, len(indices) + 1):
            seed = checksum([x["token_ids"][sequences == number]])
            own = np.flatnonzero(sequences[places] == number)
            x["draws"][own] = np.random.default_rng([*global_batch.seed, seed]).integers(
                0, DRAW_LIMIT, len(own)
            )

        # The discriminator judges every token. Only the model can tell which were replaced.
        real = ((x["padding_mask"] > 0) & (sequences <= len(indices))).ravel()
        mask |= {REPLACED: real, IS_REPLACED: real}
        rows = fill(indices, global_batch)[0]
        by_sequence = np.ones(len(rows)) if self.weights is None else self.weights[rows]
        weights[REPLACED] = by_sequence[sequences.ravel() - 1].astype("float32")
        return batch

    def unbatch(self, outputs: Any, indices: np.ndarray) -> list[Any]:
        columns = (self.tokens.unbatch(outputs[name], indices) for name in (TOKENS, REPLACED))
        return [{TOKENS: a, REPLACED: b} for a, b in zip(*columns, strict=True)]
