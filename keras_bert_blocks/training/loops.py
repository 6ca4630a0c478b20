"""The loops behind `evaluate` and `predict`. They are the same on every backend."""

import contextlib
import itertools
from collections.abc import Iterator

import keras
import numpy as np

from bert_blocks.batches.rows import Batcher, MemoryBatcher, Nest, Rows
from keras_bert_blocks.training.callbacks import callback_list
from keras_bert_blocks.training.cluster import OneProcess
from keras_bert_blocks.training.data_source import Scorer
from keras_bert_blocks.training.feeding import Feeder
from keras_bert_blocks.training.fit_arguments import Callbacks, Verbosity
from keras_bert_blocks.training.overlap import overlapped
from keras_bert_blocks.training.step import Logs, Runner, Step


def evaluate(
    runner: Runner,
    batcher: Batcher,
    scorer: Scorer | None,
    given_callbacks: Callbacks,
    verbose: Verbosity,
) -> Logs:
    """Returns the compiled metrics, and the figures of `scorer` if there is one."""
    model, results = runner.model, _Results(runner.cluster)
    feeder = Feeder.after_building(runner, "score" if scorer else "test", batcher)
    callbacks = callback_list(
        model, runner.cluster, given_callbacks, verbose, epochs=1, steps=batcher.steps()
    )
    model.stop_evaluating = False
    model.reset_metrics()
    callbacks.on_test_begin()
    logs: Logs = {}
    with contextlib.closing(feeder.ahead(batcher.fixed_epoch())) as steps:
        for number, step in enumerate(steps):
            callbacks.on_test_batch_begin(number)
            logs, shares = runner.run(step)
            if scorer:
                results.add(step.global_batch.rows, shares)
            callbacks.on_test_batch_end(number, logs)
            if model.stop_evaluating:
                break
    logs = as_python(logs | model.get_metrics_result())
    if scorer:
        examples = results.in_order()
        truth = [rows.truth[index] for rows, index, _ in examples]
        # The task's own figures count a long text once, not once for each of its windows.
        has_windows = any(len(rows) > rows.example_count() for rows in results.by_rows)
        for name, value in scorer([result for *_, result in examples], truth).items():
            if isinstance(value, float) and (name not in logs or has_windows):
                logs[name] = value
    callbacks.on_test_end(logs)
    return logs


def predict(
    runner: Runner, batcher: Batcher, given_callbacks: Callbacks = None, verbose: Verbosity = 0
) -> list[Nest]:
    """Returns one result for each example."""
    model, results = runner.model, _Results(runner.cluster)
    # A user's callback or stream may count on each batch ending before the next one begins.
    # Only to plan fixed shapes is a stream read ahead.
    in_turn = bool(given_callbacks) or not isinstance(batcher, MemoryBatcher)
    callbacks = callback_list(
        model, runner.cluster, given_callbacks, verbose, epochs=1, steps=batcher.steps()
    )

    is_static = runner.needs_static_shapes()
    sample, batches = batcher.sampled_epoch() if is_static else ([], batcher.fixed_epoch())
    feeder = Feeder(runner, "predict", sample)

    def begin() -> Iterator[Step]:
        for number, step in enumerate(
            map(feeder.prepare, batches) if in_turn else feeder.ahead(batches)
        ):
            callbacks.on_predict_batch_begin(number)
            yield step

    model.stop_predicting = False
    callbacks.on_predict_begin()
    steps = overlapped(runner.run, begin(), lambda step: not in_turn and runner.may_overlap(step))
    with contextlib.closing(steps):
        for number, (step, (_, shares)) in enumerate(steps):
            results.add(step.global_batch.rows, shares)
            callbacks.on_predict_batch_end(number, {"outputs": shares[0][1]})
            if model.stop_predicting:
                break
    callbacks.on_predict_end()
    return [result for *_, result in results.in_order()]


class _Results:
    """Collects the outputs of every replica on every worker."""

    def __init__(self, cluster: OneProcess) -> None:
        self._cluster = cluster
        #: Results by row number. A stream has new `Rows` for each of its elements.
        self.by_rows: dict[Rows, dict[int, Nest]] = {}

    def add(self, rows: Rows, shares: list[tuple[np.ndarray, Nest]]) -> None:
        found = self.by_rows.setdefault(rows, {})
        if len(shares) < self._cluster.replica_count:
            shares = list(itertools.chain(*self._cluster.gather(shares)))
        for indices, outputs in shares:
            found.update(zip(indices.tolist(), rows.unbatch(outputs, indices), strict=True))

    def in_order(self) -> list[tuple[Rows, int, Nest]]:
        """For each example: the rows that hold it, its number there, and its result."""
        merged = ((rows, rows.merge(found)) for rows, found in self.by_rows.items())
        return [(rows, index, found[index]) for rows, found in merged for index in sorted(found)]


def as_python(logs: Logs) -> Logs:
    arrays = {name: keras.ops.convert_to_numpy(value) for name, value in logs.items()}
    return {name: float(array) if array.size == 1 else array for name, array in arrays.items()}
