"""The optimizers against NumPy. It runs on any backend: set KERAS_BACKEND."""

import keras
import numpy as np
import pytest

from keras_bert_blocks import BertEncoder, create_optimizer
from keras_bert_blocks.layers.depths import set_depth
from tests.helpers import TINY

SHAPES = {"embeddings": (3, 2), "kernel": (2, 2), "bias": (2,)}
DEPTHS = {"embeddings": 2, "kernel": 1, "bias": 0}
RATES = [0.05, 0.1, 0.1, 0.075, 0.05, 0.025]  # Two updates of warm-up, and four of decay.
SETTINGS = {"total_steps": 6, "warmup": 0.3, "weight_decay": 0.3, "layer_decay": 0.5}


class GivenGradients(keras.Model):
    """Its output is linear in the weights, so the inputs are their gradients."""

    def __init__(self, start):
        super().__init__()
        self.holders = [keras.Layer(name="token_embedding") for _ in SHAPES]
        for holder, (name, shape) in zip(self.holders, SHAPES.items(), strict=True):
            holder.add_weight(shape, name=name).assign(start[name])
            holder.built = True
            set_depth(holder, DEPTHS[name])

    def call(self, inputs):
        return sum(keras.ops.sum(inputs[w.name] * w) for w in self.weights)[None]


def reference(name, weights, gradients, algorithm):
    mean = square = largest = 0
    decay = 0 if name == "bias" else 0.3
    for step, (rate, every) in enumerate(zip(RATES, gradients, strict=True), 1):
        norm = np.sqrt(sum(np.sum(g**2) for g in every.values()))
        gradient = every[name] / max(norm, 1)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        largest = np.maximum(largest, square) if algorithm == "amsgrad" else square
        if algorithm == "lamb":
            update = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-6)
            if decay:
                update = update + decay * weights
                update *= np.linalg.norm(weights) / np.linalg.norm(update)
        else:
            weights = weights * (1 - rate * decay)
            epsilon = 1e-9 if name == "embeddings" else 1e-7
            update = np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * mean / (largest**0.5 + epsilon)
        weights = weights - rate * 0.5 ** DEPTHS[name] * update
    return weights


@pytest.mark.parametrize("algorithm", ["adamw", "amsgrad", "lamb"])
def test_six_updates_match_numpy(algorithm):
    random = np.random.default_rng(0)

    def draw(scale):
        # Half the gradients are as small as a rare token's, where epsilon matters.
        return {k: random.normal(size=shape) * scale for k, shape in SHAPES.items()}

    start = draw(1)
    gradients = [draw(np.array([size, 1e-6 * size])) for size in (3, 0.1, 2, 0.001, 0.001, 0.001)]
    model = GivenGradients(start)
    optimizer = create_optimizer(0.1, algorithm=algorithm.replace("amsgrad", "adamw"), **SETTINGS)
    optimizer.amsgrad = algorithm == "amsgrad"
    model.compile(optimizer, loss=lambda y, output: output)
    x = {name: np.stack([g[name] for g in gradients]).astype("float32") for name in SHAPES}
    model.fit(x, np.zeros(6), batch_size=1, shuffle=False, verbose=0)
    for weight in model.weights:
        expected = reference(weight.name, start[weight.name], gradients, algorithm)
        np.testing.assert_allclose(weight.numpy(), expected, atol=1e-5, err_msg=weight.name)


@pytest.mark.parametrize(
    ("fields", "depths"),
    [
        ({}, {"pooler": 0, "block_1": 1, "block_0": 2, "e/embeddings": 3}),
        ({"num_layers": 4, "sharing": "all", "num_groups": 2}, {"block_1": 1, "block_0": 3}),
        ({"sharing": "attention"}, {"block_0/attention/": 1, "block_0/feed_forward": 2}),
        ({"relative_attention": "bias", "conv_kernel_size": 3}, {"distances": 2, "convolution": 2}),
        (
            {"num_decoder_layers": 1, "lora_rank": 2},
            {"decoder/block_0": 1, "transformer/block_1": 2, "transformer/block_0": 3},
        ),
    ],
)
@pytest.mark.parametrize("frozen", [[], ["block_1"]])
def test_layer_decay_needs_only_the_weights_that_a_stock_model_gives_it(fields, depths, frozen):
    fields = dict(fields)
    rank = fields.pop("lora_rank", None)
    encoder = BertEncoder(TINY.replace(**fields), lora_rank=rank, name="e", initialize=False)
    depths = {part: depth for part, depth in depths.items() if part not in frozen}
    weights = [next(w for w in encoder.trainable_weights if part in w.path) for part in depths]
    before = [weight.numpy() for weight in weights]
    optimizer = create_optimizer(0.01, weight_decay=0, clip_norm=None, layer_decay=0.5)
    optimizer.apply([keras.ops.ones(weight.shape) for weight in weights], weights)
    # Adam's first step moves a weight by its rate.
    steps = [np.mean(old - weight.numpy()) for old, weight in zip(before, weights, strict=True)]
    assert steps == pytest.approx([0.01 * 0.5**depth for depth in depths.values()], rel=1e-3)


def test_planning_no_steps_suspends_the_users_schedule():
    optimizer = create_optimizer(0.1, total_steps=100)
    optimizer.plan(0)
    assert float(optimizer.learning_rate) == pytest.approx(0.1)
    optimizer.plan(None)
    assert float(optimizer.learning_rate) == pytest.approx(0.01)


def test_the_schedule_is_counted_in_the_backends_own_integers():
    optimizer = create_optimizer(0.1, warmup=0)
    start = 2**24 + 1  # float32 cannot hold it.
    optimizer.iterations.assign(start)
    optimizer.plan(4)
    optimizer.iterations.assign(start + 1)
    assert float(optimizer.learning_rate) == pytest.approx(0.075)
    assert {v.dtype for v in optimizer.variables} == {optimizer.iterations.dtype, "float32"}
