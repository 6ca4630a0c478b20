"""How each backend takes a gradient and compiles a step. Only the one in use is imported."""

import keras

from keras_bert_blocks.training.cluster import OneProcess
from keras_bert_blocks.training.step import Runner

_BACKEND = keras.backend.backend()
if _BACKEND == "tensorflow":
    from keras_bert_blocks.training.backends import cpu_step, strategy_step, tensorflow_step
elif _BACKEND == "jax":
    from keras_bert_blocks.training.backends import jax_step
elif _BACKEND == "torch":
    from keras_bert_blocks.training.backends import torch_step


def runner_class(cluster: OneProcess) -> type[Runner]:
    if _BACKEND == "tensorflow":
        if cluster.strategy:
            return strategy_step.StrategyRunner
        return cpu_step.CpuRunner if cpu_step.has_only_cpus() else tensorflow_step.TensorFlowRunner
    if _BACKEND == "jax":
        return jax_step.JaxRunner
    return torch_step.TorchRunner if _BACKEND == "torch" else Runner
