"""What every layer must do, on any backend."""

import inspect
import re

import keras
import numpy as np
import pytest

from keras_bert_blocks import layers
from tests.helpers import assert_close, run_python, to_numpy
from tests.sweeps import sweep

WIDTH = 8
STACK = {"num_layers": 4, "num_heads": 2, "intermediate_dim": 12}
CASES = {
    "learned": ("PositionEmbedding", {"sequence_length": 9, "position_offset": 2}),
    "sinusoidal": ("PositionEmbedding", {"sequence_length": 9, "position_type": "sinusoidal"}),
    "embeddings": ("BertEmbeddings", {"vocabulary_size": 11, "hidden_dim": 8, "embedding_dim": 4}),
    "factorized": (
        "FactorizedEmbedding",
        {"vocabulary_size": 11, "embedding_dim": 4, "hidden_dim": 8},
    ),
    "quantized": ("QuantizedEmbedding", {"vocabulary_size": 11, "hidden_dim": 8, "token_codes": 3}),
    "attention": ("MultiHeadSelfAttention", {"num_heads": 2, "dropout": 0.1}),
    "block": (
        "TransformerBlock",
        {"num_heads": 2, "intermediate_dim": 12, "activation": keras.activations.elu},
    ),
    "encoder": ("TransformerEncoder", {**STACK, "num_layers": 2, "activation": "gelu_approximate"}),
    "shared": ("TransformerEncoder", {**STACK, "sharing": "all", "num_groups": 2}),
    "shared_attention": ("TransformerEncoder", {**STACK, "num_layers": 2, "sharing": "attention"}),
    "shared_feed_forward": (
        "TransformerEncoder",
        {**STACK, "num_layers": 2, "sharing": "feed_forward"},
    ),
    "bottleneck": (
        "TransformerEncoder",
        {**STACK, "num_layers": 1, "bottleneck_dim": 4, "num_feed_forwards": 2},
    ),
    "causal": ("TransformerEncoder", {**STACK, "num_layers": 1, "causal": True, "pre_norm": True}),
    "rotary": ("RotaryEmbedding", {"base": 100}),
    "gated": ("GatedFeedForward", {"intermediate_dim": 6, "activation": "silu"}),
    "modern": (
        "TransformerEncoder",
        {**STACK, "num_layers": 2, "pre_norm": True, "embedding_norm": True, "use_bias": False}
        | {"attention_window": 1, "attention_pattern": "GL", "rotary_base": 100}
        | {"gated_feed_forward": True},
    ),
    "distance_bias": (
        "TransformerEncoder",
        {**STACK, "num_layers": 1, "relative_attention": "bias"},
    ),
    "disentangled": (
        "TransformerEncoder",
        {**STACK, "num_layers": 1, "relative_attention": "disentangled", "conv_kernel_size": 3},
    ),
    "cross": ("CrossAttention", {"num_heads": 2}),
    "decoder": ("TransformerDecoder", {**STACK, "num_layers": 1}),
    "relative": ("RelativeEncoder", {**STACK, "num_layers": 2}),
    "pooler": ("Pooler", {}),
    "masked_lm": ("MaskedLMHead", {"vocabulary_size": 11}),
    "next_sentence": ("NSPHead", {"dropout": 0.1}),
}
every_case = pytest.mark.parametrize("case", CASES)
#: The cases that the dearer checks run in the quick tests.
QUICK = ["embeddings", "block", "masked_lm"]


def make(case, **extra):
    keras.utils.set_random_seed(0)
    name, arguments = CASES[case]
    return getattr(layers, name)(**arguments, initializer_range=0.3, **extra)


def sample(case, batch=2, length=5):
    random = np.random.default_rng(0)
    if "vocabulary_size" in CASES[case][1] and case != "masked_lm":
        return random.integers(11, size=(batch, length), dtype="int32")
    shape = (batch, WIDTH) if case == "next_sentence" else (batch, length, WIDTH)
    return random.normal(size=shape).astype("float32")


def dynamic_input(case):
    x = sample(case)
    shape = (WIDTH,) if case == "next_sentence" else (None, *x.shape[2:])
    return keras.Input(shape, dtype=x.dtype.name)


def apply(case, layer, x):
    """Gives a layer its other inputs too, made from `x` so that their shapes follow its shape."""
    if case in ("cross", "decoder"):
        return layer(x, keras.ops.concatenate([x * x, -x], axis=1))
    if case == "relative":
        signs = keras.ops.cast(x[:, :, 0] > 0, "int32")
        return layer(x, segment_ids=signs, memory=[x * x, -x], target_positions=signs * 0)
    return layer(x)


def model_of(case, layer):
    x = dynamic_input(case)
    if case in ("cross", "decoder", "relative"):
        return keras.Model(x, apply(case, layer, x))
    return keras.Sequential([x, layer])


def test_every_public_layer_is_in_the_harness():
    tested_apart = {"KeyValueCache", "CRF"}  # Neither gives floats for its inputs.
    assert {name for name, _ in CASES.values()} == set(layers.__all__) - tested_apart


@pytest.mark.parametrize("name", layers.__all__)
def test_every_argument_is_documented_where_it_is_taken(name):
    cls = getattr(layers, name)
    signatures = [inspect.signature(f) for f in (cls, getattr(cls, "call", cls))]
    taken = {argument for signature in signatures for argument in signature.parameters}
    shared = {"self", "inputs", "training", "mask", "inputs_mask", "kwargs"}
    documented = re.findall(r"^    ([\w, ]+):", inspect.cleandoc(cls.__doc__), re.MULTILINE)
    assert taken - shared <= set(", ".join(documented).split(", "))
    assert "Example:" in cls.__doc__


@every_case
def test_config_round_trip(case):
    layer = make(case)
    expected = apply(case, layer, sample(case))
    again = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    again.set_weights(layer.get_weights())
    assert_close(apply(case, again, sample(case)), expected, 0)
    assert layer.compute_output_shape(sample(case).shape) == tuple(expected.shape)


def test_time_distributed_applies_a_block_to_each_sentence():
    block, x = make("block"), sample("block", batch=6)
    model = keras.Sequential([keras.Input((3, 5, WIDTH)), keras.layers.TimeDistributed(block)])
    assert model.output_shape == (None, 3, 5, WIDTH)
    assert_close(keras.ops.reshape(model(x.reshape(2, 3, 5, WIDTH)), x.shape), block(x))


def test_symbolic_outputs_follow_the_call_arguments():
    x, positions = keras.Input((5, WIDTH)), keras.Input((3,), dtype="int32")
    outputs, weights = make("block")(x, output_positions=positions, return_attention_scores=True)
    assert (outputs.shape, weights.shape) == ((None, 3, WIDTH), (None, 2, 3, 5))
    assert make("masked_lm")(x, mask_positions=positions).shape == (None, 3, 11)


@pytest.mark.parametrize("name", sorted({name for name, _ in CASES.values()}))
def test_each_argument_is_checked_when_the_layer_is_made(name):
    cls = getattr(layers, name)
    good = next(arguments for each, arguments in CASES.values() if each == name)
    # The last two only apply, and so are only checked, with `relative_attention`.
    unchecked = {"kwargs", "token_embedding", "relative_buckets", "max_relative_distance"}
    for argument in {*inspect.signature(cls).parameters, "initializer_range"} - unchecked:
        for bad in (-1, "nonsense"):
            with pytest.raises((TypeError, ValueError), match=argument):
                cls(**good | {argument: bad})


@pytest.mark.parametrize("case", sweep(CASES, quick=QUICK))
def test_dynamic_shapes_in_a_model(case):
    layer = make(case)
    model = model_of(case, layer)
    run = model.predict_on_batch
    if keras.backend.backend() == "tensorflow":  # One graph for all shapes, in place of three.
        import tensorflow as tf

        run = tf.function(model, [tf.TensorSpec(x.shape, x.dtype) for x in model.inputs])
    for batch, length in [(1, 1), (3, 7), (2, 4)]:
        x = sample(case, batch, length)
        assert_close(run(x), apply(case, layer, x))


@pytest.mark.parametrize("case", sweep(CASES, quick=QUICK))
@pytest.mark.parametrize(("policy", "atol"), [("mixed_float16", 0.02), ("mixed_bfloat16", 0.15)])
def test_mixed_precision(case, policy, atol):
    exact, mixed = make(case), make(case, dtype=policy)
    expected = apply(case, exact, sample(case))
    apply(case, mixed, sample(case))
    mixed.set_weights(exact.get_weights())
    outputs = apply(case, mixed, sample(case))
    assert keras.backend.standardize_dtype(outputs.dtype) == policy.removeprefix("mixed_")
    assert {weight.dtype for weight in mixed.trainable_weights} <= {"float32"}
    assert_close(keras.ops.cast(outputs, "float32"), expected, atol)


WITH_WEIGHTS = [case for case in CASES if case not in ("sinusoidal", "rotary")]


@pytest.mark.parametrize("case", sweep(WITH_WEIGHTS, quick=QUICK))
def test_every_weight_gets_a_gradient(case):
    model = model_of(case, make(case))
    model.compile(keras.optimizers.SGD(1.0), "mse", run_eagerly=True)
    x, before = sample(case), to_numpy(model.trainable_weights)
    model.train_on_batch(x, np.random.default_rng(1).normal(size=model(x).shape))
    for weight, old in zip(model.trainable_weights, before, strict=True):
        assert 0 < np.abs(to_numpy(weight) - old).max() < np.inf, weight.path


@pytest.mark.slow
def test_save_and_load_in_a_fresh_process(tmp_path):
    inputs = {case: dynamic_input(case) for case in CASES}
    model = keras.Model(inputs, {case: apply(case, make(case), inputs[case]) for case in CASES})
    model.save(tmp_path / "all.keras")
    data = {case: sample(case) for case in CASES}
    np.savez(tmp_path / "in.npz", **data)
    script = (
        "import keras, keras_bert_blocks, numpy as np;"
        "out = keras.saving.load_model('all.keras')(dict(np.load('in.npz')));"
        "np.savez('out.npz', **{k: keras.ops.convert_to_numpy(v) for k, v in out.items()})"
    )
    run_python("-c", script, cwd=tmp_path)
    assert_close(dict(np.load(tmp_path / "out.npz")), model(data), 1e-6)
