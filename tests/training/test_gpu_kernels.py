"""TensorFlow's registry lists a GPU's kernels even on a machine that has none.

An op without one would silently run on the CPU, with a copy each way in every step.
"""

import functools

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from keras_bert_blocks.training.backends import cpu_step
from tests.helpers import NEWER_LAYERS, examples, like_preset, tiny_model


@functools.cache
def gpu_kernels(op_type):
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return [kernel for kernel in found if kernel.device_type in ("GPU", "DEFAULT")]


def has_gpu_kernel(node):
    def allows(constraint):
        value = node.attr[constraint.name]
        return {*value.list.type, value.type} - {0} <= {*constraint.allowed_values.list.type}

    return any(all(map(allows, kernel.constraint)) for kernel in gpu_kernels(node.op))


def without_gpu_kernel(function):
    definition = function.graph.as_graph_def()
    inner = (node for each in definition.library.function for node in each.node_def)
    nodes = [node for node in (*definition.node, *inner) if node.op != "Placeholder"]
    return sorted({(node.op, node.name) for node in nodes if not has_gpu_kernel(node)})


needs_cuda_build = pytest.mark.skipif(not gpu_kernels("MatMul"), reason="a build without CUDA")


@needs_cuda_build
def test_an_op_or_a_type_without_a_kernel_is_noticed():
    @tf.function
    def on_the_host(x):
        return tf.strings.as_string(x), tf.matmul(tf.cast(x, "int64"), tf.cast(x, "int64"))

    found = without_gpu_kernel(on_the_host.get_concrete_function(tf.ones((2, 2))))
    assert [op for op, _ in found] == ["AsString", "MatMul"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@needs_cuda_build
@pytest.mark.parametrize(
    ("task", "dtype", "preset"),
    [
        ("classification", "mixed_bfloat16", None),
        slow("intent_slots", "float32", None),
        slow("pretraining", "mixed_float16", None),
        *(slow("masked_lm", "mixed_bfloat16", preset) for preset in NEWER_LAYERS),
    ],
)
def test_every_op_of_the_steps_has_a_gpu_kernel(task, dtype, preset, monkeypatch):
    monkeypatch.setattr(cpu_step, "has_only_cpus", lambda: False)
    model = tiny_model(task, dtype=dtype, **like_preset(preset) if preset else {"num_layers": 1})
    x, y = examples(task, 4)
    model.fit(x, y, verbose=0)
    model.predict(x, verbose=0)
    traced = {key[0]: entry[-1] for key, entry in model.trainer.runner._functions.items()}
    assert [without_gpu_kernel(traced[kind]) for kind in ("train", "predict")] == [[], []]
