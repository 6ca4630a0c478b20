"""Fixed shapes to pack batches into, for compilers that make a program for each shape."""

import heapq
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

#: Accelerators like widths that are multiples of this.
WIDTH_STEP = 8
#: Calls on a few short texts all share this width.
NARROWEST_FOR_ONE_BATCH = 16
#: With the grid that holds any batch, a run has at most four.
_MOST_CHOSEN = 3
# Another grid costs a compilation. It has to save this share of the work, and this many positions.
_LEAST_SHARE_SAVED, _LEAST_POSITIONS_SAVED = 0.03, 512
# Batches that the plan has not seen may be this much heavier than the heaviest that it has.
_HEADROOM = 1.25
_FEWEST_ROWS_FOR_ONE_BATCH = 8


class Load(NamedTuple):
    """What one step's sequences need of a grid."""

    #: How many sequences each replica's indices must be able to name, filler included.
    sequences: int
    #: For each replica, the lengths of the sequences that it packs.
    shares: Sequence[Sequence[int]]

    @property
    def longest(self) -> int:
        return max(map(max, self.shares))

    @property
    def tokens(self) -> int:
        """Of the replica that has the most."""
        return max(map(sum, self.shares))


class Grid(NamedTuple):
    """The shape of one replica's batch: `rows` of `width` tokens, for up to `sequences` texts."""

    rows: int
    width: int
    sequences: int

    @property
    def sequences_a_row(self) -> int:
        """The most that one row takes, which bounds the shapes of what is read from it."""
        return max(
            min(2 * math.ceil(self.sequences / self.rows), self.sequences - self.rows + 1), 1
        )

    @property
    def cost(self) -> float:
        return cost(self.rows, self.width)

    def room(self, most_a_sequence: int) -> int:
        """How many of a row's positions can be of a kind that each sequence has this many of."""
        return min(self.sequences_a_row * most_a_sequence, self.width)

    def deal(self, lengths: Sequence[int]) -> list[int] | None:
        """Each sequence's row, or `None` if they do not fit. The longest take the emptiest rows."""
        most, rows = self.sequences_a_row, [0] * len(lengths)
        open_rows = [(0, row, 0) for row in range(min(self.rows, len(lengths)))]
        for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            end, rows[index], count = heapq.heappop(open_rows)
            if (end := end + lengths[index]) > self.width:
                return None
            if count + 1 < most:
                heapq.heappush(open_rows, (end, rows[index], count + 1))
        return rows

    def holds(self, load: Load) -> bool:
        if load.sequences > self.sequences or load.tokens > self.rows * self.width:
            return False
        return all(self.deal(lengths) is not None for lengths in load.shares)


def cost(rows: int, width: int) -> float:
    # At about 1,000 positions, a small model's attention costs as much as all the rest.
    return rows * width * (1 + width / 1000)


def round_up(size: int, bits: int) -> int:
    """Rounds up to a number with that many significant bits."""
    return multiple_of(1 << max(size.bit_length() - bits, 0), size)


def multiple_of(step: int, size: int) -> int:
    """The smallest multiple of `step` that is at least `size`."""
    return -(-size // step) * step


def power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << int(size - 1).bit_length()


def choose_grids(
    loads: Sequence[Load], roomy: Grid, known: Collection[Grid], devices: int = 1
) -> list[Grid]:
    """Returns the few grids that pack steps like these best, the cheapest first.

    Args:
        loads: A sample of the steps.
        roomy: The grid for any step that none of the others holds.
        known: Grids that are compiled already, and so cost nothing to use.
        devices: How many share a grid's rows.
    """
    loads = [*loads, *_with_headroom(loads, roomy.width)]
    costs = _candidates(loads, roomy, devices)
    usable = [g for g in known if g.cost < roomy.cost and g.sequences <= roomy.sequences]
    free = np.array(
        [min((grid.cost for grid in usable if grid.holds(x)), default=roomy.cost) for x in loads]
    )

    def total(grids: Iterable[Grid]) -> float:
        return float(np.min([free, *(costs[grid] for grid in grids)], axis=0).sum())

    def best_beside(others: list[Grid]) -> Grid:
        return min(costs, key=lambda grid: total([*others, grid]))

    chosen: list[Grid] = []
    while len(chosen) < _MOST_CHOSEN:
        more = [*chosen, best_beside(chosen)]
        for _ in more:  # Each earlier choice is made again, now that it has another's help.
            more = [*more[1:], best_beside(more[1:])]
        saved = total(chosen) - total(more)
        if saved < max(_LEAST_SHARE_SAVED * total(chosen), _LEAST_POSITIONS_SAVED):
            break
        chosen = more
    return sorted({*chosen, *usable}, key=lambda grid: (grid.cost, grid))


def _candidates(loads: Sequence[Load], roomy: Grid, devices: int) -> dict[Grid, np.ndarray]:
    """The grids that just hold some step, and what each step would cost with each of them."""
    widths = sorted(
        {min(_coarse_width(load.longest), roomy.width) for load in loads}
        | {_coarse_width(2 * load.longest) for load in loads}  # Wider rows fill more evenly.
    )
    counts, costs = np.array([load.sequences for load in loads]), {}
    for width in widths:
        needed = np.array([_fewest_rows(load, width, devices) for load in loads])
        choices = np.unique(needed[np.isfinite(needed)]).astype(int), np.unique(counts)
        for rows, sequences in itertools.product(*(each.tolist() for each in choices)):
            fits = (needed <= rows) & (counts <= sequences)
            costs[Grid(rows, width, sequences)] = np.where(fits, cost(rows, width), roomy.cost)
    return costs


def grid_for_one_batch(load: Load, width: int, devices: int = 1) -> Grid:
    """Calls on a few texts come in every size, so their rows go by powers of two."""
    rows = power_of_two(max(int(_fewest_rows(load, width, 1)), _FEWEST_ROWS_FOR_ONE_BATCH))
    while True:  # More rows take fewer sequences each, so even those may not hold the batch.
        grid = Grid(min(multiple_of(devices, rows), load.sequences), width, load.sequences)
        if grid.holds(load):
            return grid
        rows *= 2


def _coarse_width(length: int) -> int:
    return multiple_of(WIDTH_STEP, round_up(length, bits=3))


def _fewest_rows(load: Load, width: int, devices: int) -> float:
    """Infinity if a sequence is wider than `width`."""
    if load.longest > width:
        return math.inf
    rows = math.ceil(load.tokens / width)
    while True:
        rows = min(multiple_of(devices, round_up(rows, bits=4)), load.sequences)
        if Grid(rows, width, load.sequences).holds(load):
            return rows
        rows += 1


def _with_headroom(loads: Sequence[Load], widest: int) -> list[Load]:
    """The step with the most tokens and the one with the longest text, each made heavier."""
    heaviest = max(loads, key=lambda load: load.tokens), max(loads, key=lambda load: load.longest)

    def stretched(lengths: Sequence[int]) -> list[int]:
        return [min(int(length * _HEADROOM), widest) for length in lengths]

    return [Load(load.sequences, list(map(stretched, load.shares))) for load in heaviest]
