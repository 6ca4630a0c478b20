"""Targets given for each token of inputs that the user has tokenized."""

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.token_rows import PositionRows
from bert_blocks.tasks.shared.types import Weights
from bert_blocks.text.encoding import Encoding

IGNORED = -100  # transformers' mark for a token without a target.


def rows_for_token_targets(
    encodings: list[Encoding],
    targets: list[np.ndarray] | list[list[int]],
    weights: Weights,
    classes: int,
    class_weights: Weights = None,
) -> PositionRows:
    """Reads the tokens that are neither padding nor marked with a negative target."""
    reads, values = [], []
    for number, (encoding, row) in enumerate(zip(encodings, targets, strict=True)):
        row = np.asarray(row)
        if row.shape != encoding.token_ids.shape or row.dtype.kind not in "iu":
            raise ValueError(
                f"With token ids as inputs, `y[{number}]` must hold an integer for each of the "
                f"{len(encoding)} tokens, or {IGNORED} where there is none. Received: {row!r:.80}"
            )
        real = True if encoding.padding_mask is None else encoding.padding_mask > 0
        reads.append(np.flatnonzero((row >= 0) & real))
        values.append(row[reads[-1]].astype("int32"))
        checks.check_ids("y", values[-1], classes)
    by_token = token_weights(values, np.arange(len(values)), weights, class_weights)
    return PositionRows(encodings, reads, values, by_token, truth=values)


def token_weights(
    targets: list[np.ndarray], owners: np.ndarray, weights: Weights, class_weights: Weights
) -> list[np.ndarray] | None:
    """For each target, its example's weight times its class's."""
    if weights is None and class_weights is None:
        return None
    return [
        (np.ones(len(row), "float32") if class_weights is None else class_weights[row])
        * (1 if weights is None else weights[owner])
        for row, owner in zip(targets, owners, strict=True)
    ]
