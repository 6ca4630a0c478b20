"""A student's batches, with what a teacher adds to them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bert_blocks.batches.rows import Batch, GlobalBatch, Rows, fill
from bert_blocks.batches.token_rows import TokenRows

#: What the names of each head's terms start with.
HEADS = ("", "slot_")


class TeacherRows(Rows):
    """Gives the targets, weights and masks of `rows` for each term of a distiller's loss.

    Args:
        rows: The student's own.
        ask: Returns the teacher's output for each example, and is called at most once. `None` if
            the teacher reads the student's batch.
        hidden: Whether the hidden states of all tokens are compared too.
        outputs: For a model with intents and slots, the names of those two outputs.
    """

    ragged = True

    def __init__(
        self,
        rows: TokenRows,
        ask: Callable[[], np.ndarray] | None,
        hidden: bool,
        outputs: tuple[str, ...] = (),
    ) -> None:
        self.rows = rows
        self.lengths = rows.lengths
        self._ask = ask and functools.cache(ask)
        self._hidden = hidden
        self._outputs = outputs

    def __len__(self) -> int:
        return len(self.rows)

    def example_count(self) -> int:
        return self.rows.example_count()

    def fingerprint(self) -> int:
        return self.rows.fingerprint()  # The answers may round differently on each machine.

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        x, *columns = self.rows.collate(indices, global_batch)
        targets, weights, real = map(self._by_head, columns)
        y = {f"{head}hard": values for head, values in targets.items()}
        mask = {"soft": real[""]}
        if self._outputs:  # The teacher has an answer for every token, tagged or not.
            mask["slot_soft"] = ((x["read_index"] >= 0) & real[""][:, None]).ravel()
        for head in HEADS[: len(mask)]:
            mask[f"{head}hard"] = real[head] if targets else np.zeros_like(mask[f"{head}soft"])
        if self._ask is not None:
            y["soft"] = self._ask()[self.rows.owners[fill(indices, global_batch)[0]]]
        if self._hidden:
            is_real = (x["sequence_ids"] <= len(indices)) & (x["padding_mask"] > 0)
            mask["hidden"] = is_real.reshape(-1)
        by_term = {f"{head}hard": values for head, values in weights.items()}
        return Batch(x, y, {**by_term, "soft": weights[""]} if weights else None, mask)

    def _by_head(self, column: Any) -> dict[str, Any]:
        if isinstance(column, dict):
            return {head: column[name] for head, name in zip(HEADS, self._outputs, strict=True)}
        return {} if column is None else {"": column}
