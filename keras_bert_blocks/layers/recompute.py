"""Saves memory in training by computing a block again in the backward pass."""

from typing import Any

import keras
from keras import ops

from keras_bert_blocks.layers.common import Tensor


def call_recomputed(block: keras.Layer, inputs: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Calls `block`, keeping only its inputs: the backward pass computes the rest again."""
    weights = block.weights
    seeds = [seed for seed in block.variables if not any(seed is weight for weight in weights)]
    # The second pass must drop the same units as the first, so both start from these seeds.
    seed_values = [ops.copy(seed.value) for seed in seeds]
    # `keras.remat` gives gradients only to the arguments of its function. So these tensors and the
    # weights are passed to `forward`, which takes the masks and the rest from this scope.
    names = [name for name in ("context", "distances") if arguments.get(name) is not None]

    def forward(x: Tensor, *values: Tensor) -> Tensor:
        passed = dict(zip(names, values[: len(names)], strict=True))
        state = zip(weights + seeds, [*values[len(names) :], *seed_values], strict=True)
        with keras.StatelessScope(list(state)):
            return block(x, **arguments | passed)

    tensors = [arguments[name] for name in names]
    outputs = keras.remat(forward)(inputs, *tensors, *map(ops.convert_to_tensor, weights))
    for seed, value in zip(seeds, seed_values, strict=True):
        # A seed's state is `[seed, counter]`, and each draw adds 1 to the counter. The stateless
        # scope discarded that step, so take it here, or every batch would drop the same units.
        seed.assign(value + ops.convert_to_tensor([0, 1], seed.dtype))
    return outputs
