"""`DistributedModel`: a `keras.Model` that leaves its loops to a `Trainer`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, Self

import keras
import numpy as np

from bert_blocks.batches.rows import Nest
from bert_blocks.storage.atomic import PathLike
from bert_blocks.tasks.shared.types import ClassWeight
from keras_bert_blocks.layers.common import serializable
from keras_bert_blocks.training.any_optimizer import accumulating_elsewhere, optimized_weights
from keras_bert_blocks.training.backends import current_cluster
from keras_bert_blocks.training.cluster import OneProcess, write_once
from keras_bert_blocks.training.data_source import ArraySource, Columns, DataSource
from keras_bert_blocks.training.fit_arguments import Callbacks, FitArguments, Verbosity
from keras_bert_blocks.training.step import Logs, update_metrics
from keras_bert_blocks.training.trainer import ONE_BATCH, Trainer, check_not_forked

SavingScope = Callable[[], contextlib.AbstractContextManager[None]]

_BYTES_OF_A_RECORD = 8192  # What HDF5 spends on a variable, beside its values.
_PLACE_OF_JIT_COMPILE = 7  # Among the arguments of Keras's `compile`.


@serializable
class DistributedModel(keras.Model):
    """A `keras.Model` that trains to the same weights on one device, several, or several machines.

    Subclass it, or pass `inputs` and `outputs` as for a functional model. Build it inside
    `strategy.scope()` or, on JAX, after `keras.distribution.set_distribution`. `batch_size` is
    always the global batch, and `fit` takes `checkpoint_dir`. `training/step.py` explains what it
    does differently from Keras.

    Example:

    ```python
    with get_strategy().scope():
        token_ids = keras.Input((None,), dtype="int32")
        pooled = build_bert("bert-tiny").encoder(token_ids)["pooled_output"]
        model = DistributedModel(token_ids, keras.layers.Dense(1)(pooled))
        model.compile(optimizer=create_optimizer(1e-4), loss="mse")
    ```
    """

    optimizer: keras.Optimizer
    #: Of a loss with several terms, the one whose count of targets weighs an accumulated batch.
    main_term: str | None = None
    #: Whether this package put the model together, and so knows that it has no side effects.
    is_ready_made = False

    def __init__(self, inputs: Nest = None, outputs: Nest = None, **kwargs: Any) -> None:
        check_not_forked()
        # Keras makes a functional subclass by rewriting the bases of the class itself, which
        # would break every other subclass. So the graph is held as an inner model.
        graph = kwargs.pop("graph", None) or (inputs is not None and keras.Model(inputs, outputs))
        super().__init__(**kwargs)
        self._uses_xla, self._asked_for_xla = keras.backend.backend() == "jax", False
        self.trainer = Trainer(self, current_cluster())
        self.data_source: DataSource = ArraySource()
        self._saving_scope: SavingScope = contextlib.nullcontext
        self.graph = graph or None
        if self.graph is not None:
            self.output_names = self.graph.output_names
            self.inputs, self.outputs = self.graph.inputs, self.graph.outputs
            self.built = True

    @property
    def cluster(self) -> OneProcess:
        return self.trainer.cluster

    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        check_not_forked()
        return super().__call__(*args, **kwargs)

    def call(self, inputs: Nest, training: bool | None = None) -> Nest:
        if self.graph is None:
            raise NotImplementedError("Pass `inputs` and `outputs`, or define `call`.")
        return self.graph(inputs, training=training)

    @property
    def input(self) -> Nest:
        return super().input if self.graph is None else self.graph.input

    @property
    def output(self) -> Nest:
        return super().output if self.graph is None else self.graph.output

    @property
    def layers(self) -> list[keras.Layer]:
        """The graph's, unless a subclass has more. Keras saves weights under these paths."""
        own = super().layers
        return own[0].layers if own == [self.graph] else own

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """As in Keras. A model made from `inputs` and `outputs` lists their layers."""
        keras.Model.summary(self.graph or self, *args, **kwargs)

    # Compiling

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As in Keras. With `jit_compile=True`, batches are packed into fixed shapes for XLA."""
        is_by_position = len(args) > _PLACE_OF_JIT_COMPILE
        jit = args[_PLACE_OF_JIT_COMPILE] if is_by_position else kwargs.get("jit_compile", "auto")
        self._asked_for_xla = jit is True
        if keras.backend.backend() == "tensorflow" and jit == "auto" and not is_by_position:
            kwargs["jit_compile"] = False  # Packed batches vary in shape, and XLA compiles each.
        with self.cluster.scope():
            super().compile(*args, **kwargs)
        self.trainer.follow_compile()

    @property
    def jit_compile(self) -> bool:
        """Keras would turn XLA off under a mirrored strategy, but here it can stay on."""
        return self._uses_xla

    @jit_compile.setter
    def jit_compile(self, value: bool) -> None:
        self._uses_xla = bool(value)

    # The loops

    def fit(
        self,
        x: Nest = None,
        y: Nest = None,
        batch_size: int | None = None,
        epochs: int | Literal["auto"] = 1,
        verbose: Verbosity = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: Nest = None,
        shuffle: bool = True,
        class_weight: ClassWeight | Literal["balanced"] = None,
        sample_weight: Nest = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
        *,
        checkpoint_dir: PathLike | None = None,
        checkpoint_every: int | None = None,
        unlabelled: Nest = None,
    ) -> keras.callbacks.History:
        """As `keras.Model.fit`. A model from `build_bert` also warns if it has learnt too little.

        Args:
            epochs: For a model from `build_bert`, `"auto"` chooses the steps and the rate, starts a
                new head from the data, stops when training no longer helps, and calibrates.
            class_weight: For a classifier from `build_bert`, `"balanced"` treats the classes as
                equally likely, however common each is in the data.
            checkpoint_dir: A folder to save to after each epoch. If it already holds a checkpoint
                of this run, training goes on from there.
            checkpoint_every: Also save every this many steps.
            unlabelled: For a classifier or a model of intents, with `epochs="auto"`: messages
                without labels, such as an app's log. It learns from those that seem in scope.
        """
        arguments = FitArguments(
            data=Columns(x, y, sample_weight),
            batch_size=batch_size,
            epochs=epochs,
            verbose=verbose,
            callbacks=callbacks,
            validation_split=validation_split,
            validation_data=validation_data,
            shuffle=shuffle,
            class_weight=class_weight,
            initial_epoch=initial_epoch,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
            validation_batch_size=validation_batch_size,
            validation_freq=validation_freq,
            checkpoint_dir=checkpoint_dir,
            checkpoint_every=checkpoint_every,
            unlabelled=unlabelled,
        )
        return self._fit(arguments)

    def _fit(self, arguments: FitArguments) -> keras.callbacks.History:
        return self.trainer.fit(self.data_source, arguments)

    def evaluate(
        self,
        x: Nest = None,
        y: Nest = None,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        sample_weight: Nest = None,
        steps: int | None = None,
        callbacks: Callbacks = None,
        return_dict: bool = False,
    ) -> Nest:
        """As `keras.Model.evaluate`. Each example counts once, and all workers get the figures."""
        data = Columns(x, y, sample_weight)
        logs = self.trainer.evaluate(self.data_source, data, batch_size, steps, callbacks, verbose)
        return logs if return_dict else self._listed(logs)

    def predict(
        self,
        x: Nest,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
    ) -> Nest:
        """As `keras.Model.predict`. All workers get all the results, in input order."""
        return self.trainer.predict(self.data_source, x, batch_size, steps, callbacks, verbose)

    def train_on_batch(
        self,
        x: Nest,
        y: Nest = None,
        sample_weight: Nest = None,
        class_weight: ClassWeight = None,
        return_dict: bool = False,
    ) -> Nest:
        """One step on one global batch."""
        data = Columns(x, y, sample_weight)
        logs = self.trainer.train_on_batch(self.data_source, data, class_weight)
        return logs if return_dict else self._listed(logs)

    def test_on_batch(
        self, x: Nest, y: Nest = None, sample_weight: Nest = None, return_dict: bool = False
    ) -> Nest:
        return self.evaluate(x, y, ONE_BATCH, 0, sample_weight, return_dict=return_dict)

    def predict_on_batch(self, x: Nest) -> Nest:
        return self.predict(x, ONE_BATCH, verbose=0)

    def _listed(self, logs: Logs) -> float | list[float]:
        values = [logs[name] for name in self.get_metrics_result()]
        return values[0] if len(values) == 1 else values

    # The steps. Unlike Keras's, they have the same signatures on JAX.

    def train_step(self, data: Nest) -> Logs:
        return self.trainer.runner.train_step(data)

    def test_step(self, data: Nest) -> Logs:
        return self.trainer.runner.test_step(data)[0]

    def predict_step(self, data: Nest) -> Nest:
        return self(keras.utils.unpack_x_y_sample_weight(data)[0], training=False)

    def compute_metrics(self, x: Nest, y: Nest, y_pred: Nest, sample_weight: Nest = None) -> Logs:
        update_metrics(self, y, y_pred, sample_weight)
        return self.get_metrics_result()

    # What the trainer asks of a subclass

    def outside_variables(self) -> list[keras.Variable]:
        """Variables that a step reads although they are not the model's, such as a teacher's."""
        return []

    def identity(self) -> dict[str, Any]:
        """What a training checkpoint must agree on, beside the shapes of the weights."""
        return {}

    def on_compiled(self) -> None:
        """Is called when there is a new loss or optimizer, from `compile` or from a file."""

    def on_trainable_changed(self) -> None:
        """Is called before training, if weights have been frozen or thawed since the last time."""

    # Saving

    def get_config(self) -> dict[str, Any]:
        if self.graph is None:
            return super().get_config()
        graph = keras.saving.serialize_keras_object(self.graph)
        return {"name": self.name, "dtype": self.dtype_policy.name, "graph": graph}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        if "graph" in config:
            config = {**config, "graph": keras.saving.deserialize_keras_object(config["graph"])}
        return cls(**config)

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled or self.optimizer is None:
            return super().get_compile_config()
        optimizer = keras.optimizers.serialize(self.optimizer)
        extras: dict[str, object] = {
            "accumulation": self.trainer.batches_per_update,
            "trained": self.optimizer.built,
        }
        if self.optimizer.built:  # Weights may have been frozen for the last fit alone.
            optimized = set(map(id, optimized_weights(self.optimizer)))
            extras["untrained_weights"] = [
                number for number, weight in enumerate(self.weights) if id(weight) not in optimized
            ]
        # Another backend that loads the model makes its own choice, unless the user has made one.
        extras["jit_compile"] = self._asked_for_xla
        return {**super().get_compile_config(), "optimizer": optimizer, **extras}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        config = keras.saving.deserialize_keras_object(config)
        accumulation, trained = config.pop("accumulation", 1), config.pop("trained", False)
        untrained = config.pop("untrained_weights", None)  # Formats 1 to 3 do not list them.
        config["jit_compile"] = config.get("jit_compile") or "auto"
        DistributedModel.compile(self, **config)
        self.trainer.follow_compile(accumulation)
        if untrained is not None:
            weights = [each for number, each in enumerate(self.weights) if number not in untrained]
            self.trainer.build_optimizer(weights)
        elif trained:
            self.trainer.build_optimizer()

    def export(self, filepath: PathLike, *args: Any, **kwargs: Any) -> Any:
        """As in Keras. A model made from `inputs` and `outputs` exports their signature."""
        model = self if self.graph is None else self.graph
        return keras.Model.export(model, filepath, *args, **kwargs)

    def save(
        self, filepath: PathLike, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any
    ) -> None:
        """As in Keras, but atomic. With several workers, all must call it and the chief writes."""
        save = functools.partial(super().save, overwrite=overwrite, zipped=zipped, **kwargs)
        with self._saving_scope(), self._counting_updates():
            write_once(
                self.cluster, filepath, save, self._saved_size(), overwrite and zipped is not False
            )

    def save_weights(self, filepath: PathLike, overwrite: bool = True, **kwargs: Any) -> None:
        """As in Keras, but atomic. With several workers, all must call it and the chief writes."""
        save = functools.partial(super().save_weights, overwrite=overwrite, **kwargs)
        is_atomic = overwrite and not kwargs.get("max_shard_size")
        with self._saving_scope(), self._counting_updates():
            write_once(self.cluster, filepath, save, self._saved_size(), is_atomic)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        with self._counting_updates():
            super().load_weights(*args, **kwargs)

    def _counting_updates(self) -> contextlib.AbstractContextManager[None]:
        """Files count the optimizer's updates, as `fit` does, and not the batches between them."""
        if self.compiled and self.optimizer is not None:
            return accumulating_elsewhere(self.optimizer)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def saving_within(self, scope: SavingScope) -> Iterator[None]:
        """Inside it, `save` and `save_weights` run in `scope`, which may finish what they save."""
        usual, self._saving_scope = self._saving_scope, scope
        try:
            yield
        finally:
            self._saving_scope = usual

    def _saved_size(self) -> int:
        variables = [
            *self.variables,
            *(self.optimizer.variables if self.compiled and self.optimizer else ()),
        ]
        sizes = [math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in variables]
        return sum(sizes) + _BYTES_OF_A_RECORD * (len(sizes) + 8)
