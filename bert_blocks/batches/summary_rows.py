"""Rows that also ask the model for the vector that sums up each sequence."""

from typing import Any

import numpy as np

from bert_blocks.batches.rows import Batch, GlobalBatch, Rows
from bert_blocks.batches.token_rows import TokenRows

#: The input whose presence makes a model return `{"output": ..., "summary": ...}`.
WITH_SUMMARY = "with_summary"


class SummaryRows(Rows):
    """Each example's result is that of `rows`, and its windows' summaries `[windows, H]`."""

    ragged = True

    def __init__(self, rows: TokenRows) -> None:
        self.rows = rows
        self.lengths = rows.lengths

    def __len__(self) -> int:
        return len(self.rows)

    def fingerprint(self) -> int:
        return self.rows.fingerprint()

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        batch = self.rows.collate(indices, global_batch)
        return batch._replace(x={**batch.x, WITH_SUMMARY: batch.x["read_index"]})

    def unbatch(self, outputs: Any, indices: np.ndarray) -> list[Any]:
        results = self.rows.unbatch(outputs["output"], indices)
        return list(zip(results, outputs["summary"], strict=False))  # The rest is filler.

    def merge(self, results: dict[int, Any]) -> dict[int, Any]:
        merged = self.rows.merge({row: result for row, (result, _) in results.items()})
        summaries = self.rows.by_example([results[row][1] for row in range(len(self))])
        return {example: (result, summaries[example]) for example, result in merged.items()}
