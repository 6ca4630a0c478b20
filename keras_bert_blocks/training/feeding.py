"""From global batches to each replica's tensors, made while the step before them runs."""

import math
from collections.abc import Generator, Iterable
from typing import Self

import numpy as np

from bert_blocks.batches.grids import (
    Grid,
    choose_grids,
    grid_for_one_batch,
    multiple_of,
    power_of_two,
)
from bert_blocks.batches.rows import Batcher, GlobalBatch
from keras_bert_blocks.training.overlap import one_ahead
from keras_bert_blocks.training.step import Runner, Step, StepKind


class Feeder:
    """Prepares the steps of one run over a batcher's data.

    For a compiler that needs fixed shapes, it first plans a few from a sample of the batches. A
    step's shape then depends only on its own rows, so all workers choose the same one.

    Args:
        sample: Batches like the run's. Only a runner that `needs_static_shapes` uses them.
        reuses_shapes: Whether the shapes of the model's earlier runs may serve. Shapes decide
            which units dropout hides, so a run that may be resumed does without them.
    """

    def __init__(
        self, runner: Runner, kind: StepKind, sample: list[GlobalBatch], reuses_shapes: bool = True
    ) -> None:
        self._runner, self._kind, self._cluster = runner, kind, runner.cluster
        self._grids: list[Grid] = []
        sample = [batch for batch in sample if batch.rows.ragged and not batch.is_alone]
        #: A stream's batches may differ in size, and all are filled out to the sample's largest.
        self._least_size = max(map(self._own_size, sample), default=0)
        if sample:
            self._grids = self._plan(list(map(self._with_size, sample)), reuses_shapes)

    @classmethod
    def after_building(
        cls,
        runner: Runner,
        kind: StepKind,
        batcher: Batcher,
        passes: int = 1,
        reuses_shapes: bool = True,
    ) -> Self:
        """For steps with targets. One look at the data serves to build the model and to plan."""
        sample = batcher.sample(passes) if runner.needs_static_shapes() else []
        runner.build(sample[0] if sample else batcher.peek(), training=kind == "train")
        return cls(runner, kind, sample, reuses_shapes)

    def _plan(self, sample: list[GlobalBatch], reuses_shapes: bool) -> list[Grid]:
        loads = [batch.rows.load(self._shares(batch), batch) for batch in sample]
        roomy = max((batch.rows.roomy_grid(batch) for batch in sample), key=lambda grid: grid.cost)
        known = self._runner.compiled_grids[self._kind, self._least_size] if reuses_shapes else ()
        return choose_grids(loads, roomy, [*known], self._cluster.devices_a_replica)

    def _own_size(self, batch: GlobalBatch) -> int:
        """The examples in each replica's full batch. Calls on a few texts come in every size."""
        is_small_call = batch.is_alone and batch.rows.ragged
        size = power_of_two(batch.batch_size) if is_small_call else batch.batch_size
        size = math.ceil(size / self._cluster.replica_count)
        return multiple_of(self._cluster.devices_a_replica, size)

    def _with_size(self, batch: GlobalBatch) -> GlobalBatch:
        batch = batch._replace(replica_count=self._cluster.replica_count)
        if not self._runner.fills_batches(batch.rows):
            return batch
        return batch._replace(size=max(self._own_size(batch), self._least_size))

    def _shares(self, batch: GlobalBatch) -> list[np.ndarray]:
        """Every replica's rows. Dealt in turn from the longest down, they are about as long."""
        indices, lengths = batch.indices, batch.rows.lengths
        if batch.size and lengths is not None and batch.replica_count > 1:
            indices = indices[np.argsort(-lengths[indices], kind="stable")]
        return [indices[replica :: batch.replica_count] for replica in range(batch.replica_count)]

    def _grid(self, batch: GlobalBatch) -> Grid:
        roomy = batch.rows.roomy_grid(batch)
        if batch.shares is not None:  # No worker knows what the others have drawn.
            return roomy
        load = batch.rows.load(self._shares(batch), batch)
        if batch.is_alone:
            return grid_for_one_batch(load, roomy.width, self._cluster.devices_a_replica)
        grid = next((each for each in self._grids if each.holds(load)), roomy)
        self._runner.compiled_grids[self._kind, batch.size or 0].add(grid)
        return grid

    def prepare(self, batch: GlobalBatch) -> Step:
        """Collates each local replica's share, and starts copying it to the device."""
        batch = self._with_size(batch)
        if batch.size and batch.rows.ragged:
            batch = batch._replace(grid=self._grid(batch))
        shares = batch.shares
        if shares is None:
            every_share = self._shares(batch)
            shares = [every_share[replica] for replica in self._cluster.local_replicas]
        batches = [batch.rows.collate(share, batch) for share in shares]
        if batch.replica_count == 1 and not (batch.size or batch.rows.ragged):
            batches = [batches[0]._replace(mask=None)]  # There is no filler to hide.
        return Step(self._kind, batch, shares, self._runner.to_device(batches))

    def ahead(self, batches: Iterable[GlobalBatch]) -> Generator[Step, None, None]:
        """Yields the steps. While the caller runs one, another thread prepares the next."""
        return one_ahead(self.prepare, map(_fetched, batches))


def _fetched(batch: GlobalBatch) -> GlobalBatch:
    batch.rows.fetch()
    return batch
