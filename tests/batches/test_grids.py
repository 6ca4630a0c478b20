import collections

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from bert_blocks.batches.grids import Grid, Load, choose_grids, grid_for_one_batch

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=16)


@given(LENGTHS, st.integers(1, 16), st.integers(8, 80))
def test_dealt_sequences_stay_within_their_rows(lengths, rows, width):
    grid = Grid(rows, width, 16)
    dealt = grid.deal(lengths)
    if rows >= len(lengths) and width >= max(lengths):
        assert dealt is not None
    if dealt is not None:
        assert max(dealt) < rows
        assert np.bincount(dealt, lengths).max() <= width
        assert np.bincount(dealt).max() <= grid.sequences_a_row


@given(st.lists(LENGTHS, min_size=1, max_size=30), st.sampled_from([1, 2, 8]))
def test_a_plan_has_few_grids_whose_rows_the_devices_can_share(batches, devices):
    grids = choose_grids([Load(16, [x]) for x in batches], Grid(16, 512, 16), [], devices)
    assert 1 <= len(grids) <= 3
    assert all(grid.rows % devices == 0 for grid in grids)
    assert all(any(grid.holds(Load(16, [x])) for grid in grids) for x in batches)


def sentences(seed, count=200):
    lengths = np.random.default_rng(seed).lognormal(2.6, 0.5, (count, 32)).astype(int) + 2
    return [Load(32, [row]) for row in lengths.tolist()]


def test_batches_that_the_plan_has_not_seen_are_mostly_real_tokens():
    roomy = Grid(32, 512, 32)
    grids = choose_grids(sentences(0), roomy, [])
    later = sentences(1)
    used = collections.Counter(next((g for g in grids if g.holds(x)), roomy) for x in later)
    computed = sum(grid.rows * grid.width * steps for grid, steps in used.items())
    assert sum(load.tokens for load in later) / computed > 0.7


def test_grids_that_are_compiled_already_serve_similar_data():
    roomy = Grid(32, 512, 32)
    known = choose_grids(sentences(0), roomy, [])
    assert choose_grids(sentences(1, count=20), roomy, known) == known


@given(st.lists(st.sampled_from([8, 60, 128]), min_size=17, max_size=32))
@example([128] * 12 + [8] * 18)
def test_one_batch_fits_its_grid(lengths):
    assert grid_for_one_batch(Load(32, [lengths]), 128).deal(lengths) is not None
