"""All that `fit`, `evaluate` and `predict` send to a TPU compiles, and gives the right run."""

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import ALL_TASKS, examples, tiny_model
from tests.training.scenarios import SCENARIOS, assert_same_run, two_texts_a_row
from tests.training.simulated_tpu import simulated_tpu

OTHERS = ["accumulation", "distilled classifier", "distilled language model", "own model", "corpus"]
OTHERS += ["replaced tokens", "adapters"]
SLOW = [*(t for t in ALL_TASKS if t != "classification"), *OTHERS, "together in bfloat16"]


def assert_fit_for_accelerators(programs):
    assert programs
    for function in programs:
        # TensorFlow keeps int32 variables on the host, where XLA on a GPU cannot reach them.
        reads = [op for op in function.graph.get_operations() if op.type == "ReadVariableOp"]
        assert [op.name for op in reads if op.get_attr("dtype") == tf.int32] == []
        assert all(tensor.shape.is_fully_defined() for tensor in function.graph.inputs)


@pytest.mark.parametrize(
    "scenario", ["classification", *(pytest.param(s, marks=pytest.mark.slow) for s in SLOW)]
)
def test_a_tpu_trains_as_one_device_does(scenario, on_one_device):
    with simulated_tpu() as (strategy, programs), two_texts_a_row():
        run = SCENARIOS[scenario](strategy)
    assert_same_run(run, on_one_device(scenario), "16" in scenario)
    assert_fit_for_accelerators(programs)


@pytest.mark.slow
def test_a_tpus_cores_drop_different_units():
    with simulated_tpu() as (strategy, programs):
        with strategy.scope():
            model = tiny_model(num_layers=1)
        model.fit(*examples("classification", 4), verbose=0)
    seed = next(variable for variable in model.variables if "seed" in variable.path)
    first, second = strategy.experimental_local_results(seed.value)
    assert not np.array_equal(first.numpy(), second.numpy())
    assert_fit_for_accelerators(programs)
