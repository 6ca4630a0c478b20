"""Keras's `compile`, `fit`, `evaluate` and `predict`: from their arguments to a loop."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import Batcher, MemoryBatcher, Rows, check_same_count, split_rows
from bert_blocks.storage.atomic import PathLike
from bert_blocks.text.encoding import pad
from keras_bert_blocks.training import loops, streams
from keras_bert_blocks.training.any_optimizer import take_over_accumulation
from keras_bert_blocks.training.cluster import Cluster
from keras_bert_blocks.training.step import OneProcess, Runner, update_metrics

_BACKEND = keras.backend.backend()
# Only the backend in use is imported.
if _BACKEND == "tensorflow":
    from keras_bert_blocks.training.backends import cpu_step, strategy_step, tensorflow_step
elif _BACKEND == "jax":
    from keras_bert_blocks.training.backends import jax_step
elif _BACKEND == "torch":
    from keras_bert_blocks.training.backends import torch_step

_WHOLE = 2**31 - 1  # A batch size that takes in everything.
#: Inputs, targets and sample weights.
Columns = tuple[Any, Any, Any]


class Trainer(keras.Model):
    """Replaces Keras's trainer. It takes arrays, and task models extend its data hooks to text."""

    optimizer: Any
    #: Computes figures that need all the predictions and targets at once.
    _score: Any = None
    #: What `predict` puts after the end of a shorter sequence.
    _padding_value = 0.0
    _pads_left = False
    #: Whether this package put the model together, and so knows all that it computes.
    _is_ready_made = False

    def __init__(self, **kwargs: Any) -> None:
        _check_not_forked()
        super().__init__(**kwargs)
        strategy = getattr(self, "_distribute_strategy", None)
        self.cluster = Cluster(strategy) if strategy else OneProcess()
        self._uses_xla = _BACKEND == "jax"
        self._batches_per_update = 1
        self._start_afresh()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _check_not_forked()
        return super().__call__(*args, **kwargs)

    # Compiling

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As in Keras. With `jit_compile=True`, batches are padded to fixed shapes for XLA."""
        choice = args[7] if len(args) > 7 else kwargs.get("jit_compile", "auto")
        self._asked_for_xla = choice is True
        if _BACKEND == "tensorflow" and choice == "auto" and len(args) <= 7:
            kwargs["jit_compile"] = False  # Packed batches vary in shape, which XLA punishes.
        with self.cluster.scope():
            super().compile(*args, **kwargs)
        self._batches_per_update = take_over_accumulation(self.optimizer)
        self._start_afresh()

    @property
    def jit_compile(self) -> bool:
        """Keras would turn XLA off under a mirrored strategy, but here it can stay on."""
        return self._uses_xla

    @jit_compile.setter
    def jit_compile(self, value: bool) -> None:
        self._uses_xla = bool(value)

    def _start_afresh(self) -> None:
        """Forgets the traced steps."""
        self._runner = _runner_class(self.cluster)(self, self.cluster)

    def _prepare_to_train(self) -> None:
        """Lets training follow a change of `trainable` without another `compile`."""
        if self._runner.traced_for != list(map(id, self.trainable_weights)):
            if self.optimizer.built:
                self._renew_optimizer()
            self._start_afresh()

    def _renew_optimizer(self, **changes: Any) -> None:
        saved = keras.optimizers.serialize(self.optimizer)
        saved["config"].get("inner_optimizer", saved)["config"].update(changes)
        with self.cluster.scope():
            self.optimizer = keras.optimizers.deserialize(saved)

    # Steps. Unlike Keras's, they have the same signatures on JAX.

    def train_step(self, data: Any) -> Any:
        return self._runner.train_step(data)

    def test_step(self, data: Any) -> Any:
        return self._runner.test_step(data)[0]

    def predict_step(self, data: Any) -> Any:
        return self(keras.utils.unpack_x_y_sample_weight(data)[0], training=False)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        update_metrics(self, y, y_pred, sample_weight)
        return self.get_metrics_result()

    def _also_reads(self) -> list[keras.Variable]:
        """Variables that a step reads although they are not the model's."""
        return []

    def _describe(self) -> dict[str, Any]:
        """What a training checkpoint must agree on, beside the shapes of the weights."""
        return {}

    # Data. `purpose` is `"fit"`, `"evaluate"` or `"predict"`.

    def _as_columns(self, x: Any, y: Any, sample_weight: Any) -> Columns:
        """Converts the arguments to nests of arrays with one row for each example."""
        return streams.as_arrays(x), streams.as_arrays(y), streams.as_arrays(sample_weight)

    def _make_rows(
        self, x: Any, y: Any, sample_weight: Any, class_weight: Any, purpose: str, streamed: bool
    ) -> Rows:
        if class_weight is not None:
            classes = y.argmax(-1) if y.ndim > 1 and y.shape[-1] > 1 else y.reshape(len(y))
            weights = np.array([class_weight.get(int(c), 1) for c in classes], "float32")
            sample_weight = weights if sample_weight is None else weights * sample_weight
        return Rows(x, y, sample_weight)

    def _unpack(self, element: Any, purpose: str) -> Columns:
        """Splits an element of a stream, or `validation_data`."""
        return keras.utils.unpack_x_y_sample_weight(element)

    def _batched(self, stream: Any, batch_size: int | None) -> Any:
        """Returns a stream of global batches."""
        return stream

    def _batcher(
        self,
        purpose: str,
        data: Columns,
        batch_size: int | None,
        steps: int | None = None,
        class_weight: Any = None,
        shuffle: bool = False,
    ) -> Batcher:
        if purpose != "predict" and not self.compiled:
            raise ValueError(f"Call `compile` before `{purpose}`.")
        for name, value in {"batch_size": batch_size, "steps": steps}.items():
            if value is not None:
                checks.check_integer(name, value)

        def make_rows(x: Any, y: Any, weights: Any, streamed: bool = True) -> Rows:
            if purpose == "predict":
                y = weights = None
            check_same_count(*(columns := self._as_columns(x, y, weights)))
            return self._make_rows(*columns, class_weight, purpose, streamed)

        x = streams.list_if_examples(data[0]) if isinstance(data[0], Iterator) else data[0]
        if not is_stream(x):
            order = "shuffled" if shuffle else "given" if purpose == "fit" else "longest first"
            return self._from_memory(make_rows(x, *data[1:], False), order, batch_size, steps)
        if data[1] is not None or data[2] is not None:
            raise ValueError("A dataset carries its own targets and weights. Pass it alone.")
        self._check_devices()
        return streams.batcher(self, purpose, x, make_rows, batch_size, steps, shuffle)

    def _from_memory(
        self, rows: Rows, order: str, batch_size: int | None, steps: int | None = None
    ) -> Batcher:
        self._check_devices()
        batch_size = batch_size or self.cluster.default_batch_size
        self.cluster.check_data(batch_size, rows)
        return MemoryBatcher(rows, order, batch_size, steps)

    def _check_devices(self) -> None:
        _check_not_forked()
        self._runner.check_scope()

    # Loops

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Mapping[Any, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
        *,
        checkpoint_dir: PathLike | None = None,
        checkpoint_every: int | None = None,
    ) -> keras.callbacks.History:
        """As `keras.Model.fit`, with two more arguments.

        Args:
            checkpoint_dir: A folder to save to after each epoch. If it already holds a checkpoint
                of this run, training goes on from there.
            checkpoint_every: Also save every this many steps.
        """
        checks.check_integer("epochs", epochs, minimum=0)
        if checkpoint_every is not None:
            checks.check_integer("checkpoint_every", checkpoint_every)
            if checkpoint_dir is None:
                raise ValueError("`checkpoint_every` needs a `checkpoint_dir` to save to.")
        data = x, y, sample_weight
        held_out = None if validation_data is None else self._unpack(validation_data, "evaluate")
        if validation_split and held_out is None:
            if is_stream(x):
                raise ValueError(
                    "`validation_split` cannot split a dataset. Use `validation_data`."
                )
            data, held_out = split_rows(self._as_columns(*data), validation_split)
        batcher = self._batcher("fit", data, batch_size, steps_per_epoch, class_weight, shuffle)
        if held_out is not None:
            batch_size = validation_batch_size or batch_size
            validation = self._batcher("evaluate", held_out, batch_size, validation_steps)
            if validation.is_one_shot and not validation_steps:
                raise ValueError("A generator as `validation_data` needs `validation_steps`.")
            validation.peek()  # Fails now, rather than after an epoch, if the data is bad.

        def validate(epoch: int, callbacks: Any) -> dict[str, Any]:
            every = isinstance(validation_freq, int)
            due = (epoch + 1) % validation_freq == 0 if every else epoch + 1 in validation_freq  # type: ignore[operator]
            return loops.evaluate(self, validation, callbacks, 0) if held_out and due else {}

        self._prepare_to_train()
        epoch_range = range(initial_epoch, epochs)
        fit = loops.Fit(self, batcher, epoch_range, validate, checkpoint_dir, checkpoint_every)
        return fit.run(callbacks, verbose)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """As `keras.Model.evaluate`. Each example counts once, and all workers get the figures."""
        batcher = self._batcher("evaluate", (x, y, sample_weight), batch_size, steps)
        return self._figures(loops.evaluate(self, batcher, callbacks, verbose), return_dict)

    def _figures(self, logs: dict[str, Any], return_dict: bool) -> Any:
        if return_dict:
            return logs
        values = [logs[name] for name in self.get_metrics_result()]
        return values[0] if len(values) == 1 else values

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """As `keras.Model.predict`. All workers get all the results, in input order."""
        batcher = self._batcher("predict", (x, None, None), batch_size, steps)
        results = loops.predict(self, batcher, callbacks, verbose)

        def stack(*rows: np.ndarray) -> np.ndarray:  # Results for each token are padded.
            filler, left = self._padding_value, self._pads_left
            return pad(list(rows), filler, left=left) if rows[0].ndim else np.stack(rows)

        return keras.tree.map_structure(stack, *results) if results else self._no_predictions()

    def _no_predictions(self) -> Any:
        raise ValueError("There are no examples: `x` is empty.")

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """One step on one global batch."""
        batcher = self._batcher("fit", (x, y, sample_weight), _WHOLE, None, class_weight)
        self._prepare_to_train()
        batcher.seed = int(keras.ops.convert_to_numpy(self.optimizer.iterations))
        self._runner.build(batch := batcher.peek(), training=True)
        self.reset_metrics()
        return self._figures(loops.as_python(self._runner.run("train", batch)[0]), return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        return self.evaluate(x, y, _WHOLE, 0, sample_weight, return_dict=return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        return self.predict(x, _WHOLE, verbose=0)


def _runner_class(cluster: OneProcess) -> type[Runner]:
    if _BACKEND == "tensorflow":
        if cluster.strategy:
            return strategy_step.StrategyRunner
        return cpu_step.CpuRunner if cpu_step.has_only_cpus() else tensorflow_step.TensorFlowRunner
    if _BACKEND == "jax":
        return jax_step.JaxRunner
    return torch_step.TorchRunner if _BACKEND == "torch" else Runner


_process_of_first_model = functools.cache(os.getpid)


def _check_not_forked() -> None:
    """A forked child inherits the backend's queues without their threads, so it would hang."""
    if _process_of_first_model() != os.getpid() and _BACKEND != "torch":
        raise RuntimeError(
            "This process was forked after a model was made, and the backend does not survive a "
            'fork. Use `multiprocessing.get_context("spawn")`, or make the first model after the '
            "fork (in gunicorn, without `--preload`)."
        )


def is_stream(x: Any) -> bool:
    is_loader = any(cls.__name__ == "DataLoader" for cls in type(x).__mro__)
    is_dataset = hasattr(x, "element_spec") or isinstance(x, keras.utils.PyDataset)
    return is_loader or is_dataset or isinstance(x, Iterator)
