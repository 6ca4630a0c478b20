"""Positions that are worked out rather than learned."""

import numpy as np
from keras import ops

from keras_bert_blocks.layers.common import Tensor, pick_positions


def sinusoids(length: int, width: int) -> np.ndarray:
    """Sines in the even columns and cosines in the odd ones."""
    columns = np.arange(width)
    angles = np.arange(length)[:, None] / 10000 ** (2 * (columns // 2) / width)
    return np.where(columns % 2, np.cos(angles), np.sin(angles)).astype("float32")


def positions_skipping(padding_id: int, token_ids: Tensor, position_ids: Tensor | None) -> Tensor:
    """Positions `[B, L]` that count from 1, and pass over `padding_id`, which itself gets 0."""
    is_skipped = ops.cast(ops.equal(token_ids, padding_id), "int32")
    columns = ops.arange(ops.shape(is_skipped)[1], dtype="int32")
    positions = columns if position_ids is None else ops.cast(position_ids, "int32")
    skipped_before = ops.cumsum(is_skipped, axis=1) - is_skipped
    if position_ids is not None:
        # In a packed row, tokens skipped before the start of a token's own sequence do not count.
        skipped_before -= pick_positions(skipped_before, ops.maximum(columns - positions, 0))
    return (positions - skipped_before + 1) * (1 - is_skipped)
