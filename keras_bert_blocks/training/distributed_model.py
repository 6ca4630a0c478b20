"""The public face of `Trainer`: how such a model is made, saved and loaded."""

import functools
from typing import Any

import keras

from keras_bert_blocks.layers.common import serializable
from keras_bert_blocks.training.any_optimizer import inner_optimizer
from keras_bert_blocks.training.cluster import write_once
from keras_bert_blocks.training.trainer import Trainer


@serializable
class DistributedModel(Trainer):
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

    def __init__(self, inputs: Any = None, outputs: Any = None, **kwargs: Any) -> None:
        # Keras makes a functional subclass by rewriting the bases of the class itself, which
        # would break every other subclass. So the graph is held as an inner model.
        graph = kwargs.pop("graph", None) or (inputs is not None and keras.Model(inputs, outputs))
        super().__init__(**kwargs)
        self.graph = graph or None
        if self.graph is not None:
            self.output_names = self.graph.output_names
            self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if self.graph is None:
            raise NotImplementedError("Pass `inputs` and `outputs`, or define `call`.")
        return self.graph(inputs, training=training)

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        return keras.Model.get_layer(self.graph or self, name, index)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """As in Keras. A model made from `inputs` and `outputs` lists their layers."""
        keras.Model.summary(self.graph or self, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        if self.graph is None:
            return super().get_config()
        graph = keras.saving.serialize_keras_object(self.graph)
        return {"name": self.name, "dtype": self.dtype_policy.name, "graph": graph}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        if "graph" in config:
            config = {**config, "graph": keras.saving.deserialize_keras_object(config["graph"])}
        return cls(**config)

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled or self.optimizer is None:
            return super().get_compile_config()
        optimizer = keras.optimizers.serialize(self.optimizer)
        extras = {"accumulation": self._batches_per_update, "trained": self.optimizer.built}
        # Another backend that loads the model makes its own choice, unless the user has made one.
        extras["jit_compile"] = self._asked_for_xla
        return {**super().get_compile_config(), "optimizer": optimizer, **extras}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        config = keras.saving.deserialize_keras_object(config)
        accumulation, trained = config.pop("accumulation", 1), config.pop("trained", False)
        config["jit_compile"] = config.get("jit_compile") or "auto"
        if accumulation > 1:
            inner_optimizer(config["optimizer"]).batches_per_update = accumulation
        DistributedModel.compile(self, **config)
        if trained:
            self.optimizer.build(self.trainable_variables)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """As in Keras. A model made from `inputs` and `outputs` exports their signature."""
        model = self if self.graph is None else self.graph
        return keras.Model.export(model, filepath, *args, **kwargs)

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """As in Keras, but atomic. With several workers, all must call it and the chief writes."""
        save = functools.partial(super().save, overwrite=overwrite, zipped=zipped, **kwargs)
        write_once(self.cluster, filepath, save, atomic=overwrite and zipped is not False)

    def save_weights(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        """As in Keras, but atomic. With several workers, all must call it and the chief writes."""
        save = functools.partial(super().save_weights, overwrite=overwrite, **kwargs)
        write_once(self.cluster, filepath, save, overwrite and not kwargs.get("max_shard_size"))
