"""Lays sequences end to end in rows, so that a batch holds almost no padding."""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from bert_blocks.batches.grids import Grid, cost, round_up
from bert_blocks.text.encoding import Encoding

#: Inputs that tell a task model where each of its results lies in a packed batch.
READ_INPUTS = ("read_positions", "read_index")
#: The encoder's inputs, and for each sequence the indices of its wanted states in the encoder's
#: output, flattened to `[rows * positions, H]`.
Packed = tuple[dict[str, np.ndarray], list[np.ndarray]]


def place(lengths: list[int], few_shapes: bool = False) -> list[tuple[int, int]]:
    """Returns each sequence's row and start.

    Wider rows fill more evenly but cost more attention, so a few widths are tried, from about that
    of the longest sequence to twice that.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    best, least = [(row, 0) for row in range(len(lengths))], cost(len(lengths), max(lengths))
    full_rows = sum(lengths) / max(lengths)
    counts = {math.ceil(full_rows * share) for share in (0.5, 0.65, 0.8, 0.9, 1, 1.1)}
    if few_shapes:
        counts = {min(round_up(count, 2), len(lengths)) for count in counts}
    for count in sorted(counts):
        places, rows = best.copy(), [(0, row) for row in range(count)]
        for index in longest_first:  # Each sequence goes into the emptiest row.
            start, row = rows[0]
            places[index] = row, start
            heapq.heapreplace(rows, (start + lengths[index], row))
        if (work := cost(count, max(rows)[0])) < least:
            best, least = places, work
    return best


def _in_rows(lengths: list[int], rows: list[int]) -> list[tuple[int, int]]:
    ends, places = [0] * (max(rows) + 1), []
    for row, length in zip(rows, lengths, strict=True):
        places.append((row, ends[row]))
        ends[row] += length
    return places


def pack(
    encodings: list[Encoding],
    reads: Sequence[np.ndarray] | None,
    rows: list[int] | None = None,
    grid: Grid | None = None,
    reads_a_row: int = 1,
    few_shapes: bool = False,
) -> Packed:
    """Packs a batch.

    Args:
        encodings: The sequences.
        reads: For each sequence, the positions whose last hidden state is wanted; `None` for all.
        rows: If given, the row of each sequence.
        grid: If given, the shape to fill. Its `deal` gives the `rows`.
        reads_a_row: The fewest positions that each row of `read_positions` has room for.
        few_shapes: Whether to round the sizes up. CPU kernels are generated anew for each shape,
            which takes a small model longer than the padding does.
    """
    lengths = [len(encoding) for encoding in encodings]
    places = place(lengths, few_shapes) if rows is None else _in_rows(lengths, rows)
    if grid is None:
        row_count = max(row for row, _ in places) + 1
        width = max(start + length for (_, start), length in zip(places, lengths, strict=True))
        width = round_up(width, 5) if few_shapes else width
    else:
        assert rows is not None, "The grid does not hold these sequences."
        row_count, width = grid.rows, grid.width

    names = ("token_ids", "segment_ids", "position_ids", "sequence_ids", "padding_mask")
    inputs = {name: np.zeros((row_count, width), "int32") for name in names}
    for number, (encoding, (row, start)) in enumerate(zip(encodings, places, strict=True), 1):
        span = row, slice(start, start + len(encoding))
        positions, mask = encoding.position_ids, encoding.padding_mask
        inputs["token_ids"][span] = encoding.token_ids
        inputs["segment_ids"][span] = 0 if encoding.segment_ids is None else encoding.segment_ids
        inputs["position_ids"][span] = np.arange(len(encoding)) if positions is None else positions
        inputs["sequence_ids"][span] = number
        inputs["padding_mask"][span] = 1 if mask is None else mask

    if reads is None:
        spans = zip(places, lengths, strict=True)
        return inputs, [row * width + start + np.arange(length) for (row, start), length in spans]

    taken = [0] * row_count
    slots = []
    for (row, _), positions in zip(places, reads, strict=True):
        slots.append(taken[row] + np.arange(len(positions)))
        taken[row] += len(positions)
    read_positions = np.zeros((row_count, max(*taken, reads_a_row)), "int32")
    for (row, start), positions, slot in zip(places, reads, slots, strict=True):
        read_positions[row, slot] = start + positions
    return {**inputs, "read_positions": read_positions}, [
        row * read_positions.shape[1] + slot for (row, _), slot in zip(places, slots, strict=True)
    ]
