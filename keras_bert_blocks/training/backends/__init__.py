"""How each backend takes a gradient and compiles a step. Only the one in use is imported."""

import random
from collections.abc import Mapping

import keras

from keras_bert_blocks.training.cluster import OneProcess, StrategyCluster
from keras_bert_blocks.training.step import Runner

_BACKEND = keras.backend.backend()
if _BACKEND == "tensorflow":
    import tensorflow as tf

    from keras_bert_blocks.training.backends import cpu_step, strategy_step, tensorflow_step
elif _BACKEND == "jax":
    import jax

    from keras_bert_blocks.training.backends import jax_cluster, jax_step
elif _BACKEND == "torch":
    from keras_bert_blocks.training.backends import torch_step


def current_cluster() -> OneProcess:
    """The devices and workers that a model which is made now belongs to."""
    if _BACKEND == "tensorflow" and tf.distribute.has_strategy():
        return StrategyCluster(tf.distribute.get_strategy())
    if _BACKEND == "jax" and jax.process_count() > 1 and keras.distribution.distribution():
        return jax_cluster.JaxCluster()
    return OneProcess()


def agree_before_building(shapes: Mapping[str, object]) -> None:
    """JAX's processes each draw the new weights, and so need the same shapes and the chief's seed.

    TensorFlow's workers are sent the chief's weights.
    """
    if _BACKEND == "jax" and (cluster := current_cluster()).is_multi_worker:
        cluster.check_agreement(lambda: shapes)
        random.setstate(cluster.on_chief(random.getstate))


def runner_class(cluster: OneProcess) -> type[Runner]:
    if _BACKEND == "tensorflow":
        if cluster.strategy:
            return strategy_step.StrategyRunner
        return cpu_step.CpuRunner if cpu_step.has_only_cpus() else tensorflow_step.TensorFlowRunner
    if _BACKEND == "jax":
        return jax_step.JaxRunner
    return torch_step.TorchRunner if _BACKEND == "torch" else Runner
