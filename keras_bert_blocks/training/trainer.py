"""`Trainer`: from the arguments of `fit`, `evaluate` and `predict` to batches and a loop."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras

from bert_blocks import checks
from bert_blocks.batches.rows import (
    Batcher,
    MemoryBatcher,
    MixedBatcher,
    Nest,
    Rows,
    check_same_count,
    split_rows,
)
from bert_blocks.tasks.shared.types import ClassWeight, Purpose
from keras_bert_blocks.training import loops, streams
from keras_bert_blocks.training.any_optimizer import (
    accumulating_elsewhere,
    inner_optimizer,
    optimized_weights,
    renewed,
    update_count,
)
from keras_bert_blocks.training.backends import runner_class
from keras_bert_blocks.training.cluster import OneProcess
from keras_bert_blocks.training.data_source import Columns, DataSource
from keras_bert_blocks.training.feeding import Feeder
from keras_bert_blocks.training.fit_arguments import Callbacks, FitArguments, Verbosity
from keras_bert_blocks.training.fit_loop import FitLoop
from keras_bert_blocks.training.pretraining_dataset import CorpusBatcher
from keras_bert_blocks.training.resume import saved_identity
from keras_bert_blocks.training.step import Logs, Runner

if TYPE_CHECKING:
    from keras_bert_blocks.training.distributed_model import DistributedModel

ONE_BATCH = 2**31 - 1  # A batch size that takes in all the data.


class Trainer:
    """Runs one model's loops. Keras's own cannot split packed batches, weigh each replica by its
    targets, or resume within an epoch.

    Attributes:
        cluster: The devices and workers that the model was made for.
        runner: The backend's step, with whatever it has traced.
        batches_per_update: The batches whose gradients are accumulated into one update.
    """

    def __init__(self, model: DistributedModel, cluster: OneProcess) -> None:
        self.model = model
        self.cluster = cluster
        self.batches_per_update = 1
        self._optimizer: keras.Optimizer | None = None
        self.forget_steps()

    # Keeping the traced steps true to the model

    def forget_steps(self) -> None:
        self.runner = runner_class(self.cluster)(self.model, self.cluster, self.batches_per_update)

    def follow_compile(self, batches_per_update: int | None = None) -> None:
        """Takes up the model's new optimizer. A saved file gives its own `batches_per_update`."""
        optimizer = self.model.optimizer and inner_optimizer(self.model.optimizer)
        asked = batches_per_update or (optimizer and optimizer.gradient_accumulation_steps)
        # An optimizer that was saved during a fit no longer has the setting itself.
        if asked or optimizer is not self._optimizer:
            self.batches_per_update = asked or 1
        self._optimizer = optimizer
        self.forget_steps()
        self.model.on_compiled()

    def renew_optimizer(self, **changes: Any) -> None:
        with self.cluster.scope():
            self.model.optimizer = renewed(self.model.optimizer, **changes)
        self.follow_compile(self.batches_per_update)

    def follow_freezing(self) -> None:
        """Lets training follow a change of `trainable` without another `compile`."""
        trainable = list(map(id, self.model.trainable_weights))
        optimized = list(map(id, optimized_weights(self.model.optimizer)))
        if is_stale := bool(optimized) and set(optimized) != set(trainable):
            self.renew_optimizer()
        if is_stale or self.runner.traced_for != trainable:
            self.forget_steps()
            self.model.on_trainable_changed()

    def build_optimizer(self, weights: list[keras.Variable] | None = None) -> None:
        """Gives the optimizer its state for `weights`, which by default are the trainable ones."""
        with self.cluster.scope(), accumulating_elsewhere(self.model.optimizer):
            if not self.model.optimizer.built:
                self.model.optimizer.build(weights or self.model.trainable_variables)

    def check_ready(self) -> None:
        """Refuses a process or a scope that cannot run the model."""
        self.current_runner().check_scope()

    def current_runner(self) -> Runner:
        check_not_forked()
        if self.runner.is_outdated():
            self.forget_steps()
        return self.runner

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        self.follow_freezing()
        with self.cluster.watching_peers(), accumulating_elsewhere(self.model.optimizer):
            yield

    # From data to batches

    def batcher(
        self,
        source: DataSource,
        purpose: Purpose,
        data: Columns,
        batch_size: int | None,
        steps: int | None = None,
        class_weight: ClassWeight = None,
        shuffle: bool = False,
    ) -> Batcher:
        """Checks the data, which may be in memory or a stream."""
        if purpose != "predict" and not self.model.compiled:
            raise ValueError(f"Call `compile` before `{purpose}`.")
        for name, value in {"batch_size": batch_size, "steps": steps}.items():
            if value is not None:
                checks.check_integer(name, value)
        self.check_ready()
        given = {"batch_size": batch_size, "steps": steps, "shuffle": shuffle}
        self.cluster.check_agreement(lambda: {"the call": purpose, **given, **self._shapes()})

        def make_rows(given: Columns, class_weight: ClassWeight, streamed: bool) -> Rows:
            x, y, sample_weight = Columns(given.x) if purpose == "predict" else given
            columns = source.columns(x, y, sample_weight, purpose)
            check_same_count(*columns)
            return source.rows(columns, purpose, class_weight, streamed)

        data = data._replace(x=streams.list_if_examples(data.x))
        unlabelled = source.unlabelled() if purpose == "fit" else None
        if not streams.is_stream(data.x):
            order = "shuffled" if shuffle else "given" if purpose == "fit" else "longest first"
            rows = make_rows(data, class_weight, False)
            if unlabelled is None:
                return self._from_memory(rows, order, batch_size, steps)
            parts = rows, make_rows(unlabelled, None, False)
            main, extra = (self._from_memory(part, order, batch_size) for part in parts)
            return MixedBatcher(main, extra, steps)

        if data.y is not None or data.sample_weight is not None:
            raise ValueError("A dataset carries its own targets and weights. Pass it alone.")
        if unlabelled is not None:
            raise ValueError("`unlabelled` is mixed into lists. With a dataset, leave it out.")
        if isinstance(data.x, streams.CorpusDataset) and purpose != "predict":
            corpus = data.x.example_stream
            if reader := source.corpus_reader(corpus):
                return CorpusBatcher(corpus, reader, self.cluster, shuffle, batch_size, steps)

        def rows_of(element: Nest) -> Rows:
            return make_rows(source.unpack(element, purpose), class_weight, True)

        stream = source.batched(data.x, batch_size)
        return streams.StreamBatcher(stream, rows_of, self.cluster, steps, shuffle)

    def _shapes(self) -> dict[str, object]:
        """What decides the shapes in a step, apart from the data."""
        return {
            **self.model.identity(),
            "the weights' shapes": [tuple(weight.shape) for weight in self.model.weights],
            "the trainable weights": [weight.trainable for weight in self.model.weights],
            "jit_compile": self.model.jit_compile,
            "gradient_accumulation_steps": self.batches_per_update,
        }

    def _from_memory(
        self, rows: Rows, order: str, batch_size: int | None, steps: int | None = None
    ) -> Batcher:
        batch_size = batch_size or self.cluster.default_batch_size
        self.cluster.check_data(batch_size, rows)
        return MemoryBatcher(rows, order, batch_size, steps)

    # The loops

    def fit(self, source: DataSource, arguments: FitArguments) -> keras.callbacks.History:
        """Trains for a number of epochs."""
        epochs, class_weight = arguments.epochs, arguments.class_weight
        if isinstance(epochs, str):
            raise ValueError(f"Only a model from `build_bert` takes `epochs={epochs!r}`.")
        if arguments.unlabelled is not None:
            raise ValueError(
                '`unlabelled` is for a classifier from `build_bert`, with `epochs="auto"`.'
            )
        if isinstance(class_weight, str):
            raise ValueError(f"Only a classifier takes `class_weight={class_weight!r}`.")
        checks.check_integer("epochs", epochs, minimum=0)
        if arguments.checkpoint_every is not None:
            checks.check_integer("checkpoint_every", arguments.checkpoint_every)
            if arguments.checkpoint_dir is None:
                raise ValueError("`checkpoint_every` needs a `checkpoint_dir` to save to.")
        self.cluster.check_agreement(arguments.schedule)
        data, held_out = _split(source, arguments)
        size, steps = arguments.batch_size, arguments.steps_per_epoch
        shuffle, folder = arguments.shuffle, arguments.checkpoint_dir
        if folder is not None and isinstance(data.x, keras.utils.PyDataset):
            # A run keeps the order that it began with, and those of version 0.1.0 never shuffled.
            begun = self.cluster.on_chief(lambda: saved_identity(folder))
            shuffle = shuffle if begun is None else begun.get(streams.SHUFFLED, False)
        batcher = self.batcher(source, "fit", data, size, steps, class_weight, shuffle)
        validation = held_out and self._validation_batcher(source, held_out, arguments)

        def validate(epoch: int, callbacks: Callbacks) -> Logs:
            if validation is None or not arguments.validates_after(epoch):
                return {}
            return loops.evaluate(self.runner, validation, source.scorer(), callbacks, verbose=0)

        epoch_range = range(arguments.initial_epoch, epochs)
        with self._training():
            return FitLoop(self, batcher, epoch_range, validate, arguments).run()

    def _validation_batcher(
        self, source: DataSource, data: Columns, arguments: FitArguments
    ) -> Batcher:
        size = arguments.validation_batch_size or arguments.batch_size
        with about_validation_data():
            batcher = self.batcher(source, "evaluate", data, size, arguments.validation_steps)
            if batcher.is_one_shot and not arguments.validation_steps:
                raise ValueError("A generator as `validation_data` needs `validation_steps`.")
            batcher.peek()  # Bad data fails now, rather than after an epoch.
        return batcher

    def train_on_batch(self, source: DataSource, data: Columns, class_weight: ClassWeight) -> Logs:
        batcher = self.batcher(source, "fit", data, ONE_BATCH, None, class_weight)
        with self._training():
            batcher.seed = update_count(self.model.optimizer)
            step = Feeder.after_building(self.runner, "train", batcher).prepare(batcher.peek())
            self.model.reset_metrics()
            return loops.as_python(self.runner.run(step)[0])

    def evaluate(
        self,
        source: DataSource,
        data: Columns,
        batch_size: int | None,
        steps: int | None,
        callbacks: Callbacks,
        verbose: Verbosity,
    ) -> Logs:
        batcher = self.batcher(source, "evaluate", data, batch_size, steps)
        with self.cluster.watching_peers():
            return loops.evaluate(self.runner, batcher, source.scorer(), callbacks, verbose)

    def predict(
        self,
        source: DataSource,
        x: Nest,
        batch_size: int | None,
        steps: int | None,
        callbacks: Callbacks,
        verbose: Verbosity,
    ) -> Nest:
        batcher = self.batcher(source, "predict", Columns(x), batch_size, steps)
        with self.cluster.watching_peers():
            return source.stack(loops.predict(self.runner, batcher, callbacks, verbose))

    def infer(self, rows: Rows, batch_size: int | None) -> list[Nest]:
        """Predicts rows that are already made, and returns one result for each example."""
        self.check_ready()
        self.cluster.check_agreement(lambda: {"the call": "predict", "batch_size": batch_size})
        batcher = self._from_memory(rows, "longest first", batch_size)
        with self.cluster.watching_peers():
            return loops.predict(self.runner, batcher)


def _split(source: DataSource, arguments: FitArguments) -> tuple[Columns, Columns | None]:
    """The data to train on, and any to validate on."""
    if arguments.validation_data is not None:
        return arguments.data, source.unpack(arguments.validation_data, "evaluate")
    if not arguments.validation_split:
        return arguments.data, None
    if streams.is_stream(arguments.data.x):
        raise ValueError("`validation_split` cannot split a dataset. Use `validation_data`.")
    return split_rows(source.columns(*arguments.data), arguments.validation_split)


@contextlib.contextmanager
def about_validation_data() -> Iterator[None]:
    """Says which data an error is about, since both kinds are numbered from `y[0]`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In the validation data: {error}") from error


_process_of_first_model = functools.cache(os.getpid)


def check_not_forked() -> None:
    """A forked child inherits the backend's queues without their threads, so it would hang."""
    if _process_of_first_model() != os.getpid() and keras.backend.backend() != "torch":
        raise RuntimeError(
            "This process was forked after a model was made, and the backend does not survive a "
            'fork. Use `multiprocessing.get_context("spawn")`, or make the first model after the '
            "fork (in gunicorn, without `--preload`)."
        )
