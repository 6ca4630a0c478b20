"""Adapters train alone, are kept by .keras files, and are merged by everything else."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import transformers

from bert_blocks.cli.commands import main
from keras_bert_blocks import (
    build_bert,
    export_saved_model,
    export_tflite,
    load_tflite,
    make_student,
)
from keras_bert_blocks.layers.lora import adapted_layers
from keras_bert_blocks.models.auto.plan import make_plan
from keras_bert_blocks.training.any_optimizer import peak_rate
from tests.helpers import (
    NEWER_LAYERS,
    SHAPES,
    XLNET,
    Crash,
    assert_close,
    examples,
    like_preset,
    tiny_model,
    to_numpy,
)
from tests.reference import run_torch
from tests.sweeps import sweep

X, Y = examples("classification", 8)
FAMILIES = {
    "bert": {},
    "albert": {"sharing": "all", "embedding_dim": 8},
    "shared attention": {"sharing": "attention"},
    "mobilebert": {"bottleneck_dim": 8, "embedding_dim": 8, "num_feed_forwards": 2},
    "xlnet": XLNET,
    "gpt2": SHAPES["causal_lm"],
    "bart": SHAPES["seq2seq"],
    **{preset: like_preset(preset) for preset in NEWER_LAYERS},
}


def adapted(task="classification", **overrides):
    """With adapters that change the outputs, as if they had been trained."""
    model, random = tiny_model(task, lora_rank=2, **overrides), np.random.default_rng(0)
    for layer in adapted_layers(model):
        layer.lora_b.assign(random.normal(0, 0.02, layer.lora_b.shape))
    return model


@pytest.fixture(scope="module")
def model():
    return adapted(num_layers=1)


def trainable_names(layer):
    return {weight.name for weight in layer.trainable_weights}


@pytest.mark.parametrize("family", sweep(FAMILIES, quick=["shared attention"]))
def test_every_dense_layer_is_adapted_and_merges(family):
    model = adapted("causal_lm" if family == "gpt2" else "classification", **FAMILIES[family])
    kernels = [weight for weight in model.encoder.weights if weight.name == "kernel"]
    assert len(model.encoder.trainable_weights) == 2 * len(kernels)
    assert trainable_names(model.encoder) == {"lora_a", "lora_b"}
    merged, tokens = build_bert(model, task="auto"), model.tokenizer(X)
    assert merged.encoder.count_params() == model.config.count_params()
    assert_close(merged(tokens), model(tokens))
    again = build_bert(model, task="auto", lora_rank=4)  # New adapters start by changing nothing.
    assert_close(again(tokens), model(tokens))


@pytest.mark.slow
def test_gradients_are_those_of_the_merged_kernel():
    """By the chain rule, with the folded attention of the last layer too."""
    model = adapted(dropout=0)
    merged = build_bert(model, task="auto")
    before = [to_numpy(layer.adapters) for layer in adapted_layers(model.encoder)]
    frozen = to_numpy(model.non_trainable_weights)
    dense = [x for x in merged.encoder._flatten_layers() if isinstance(x, keras.layers.Dense)]
    kernels = [layer.kernel.numpy() for layer in dense]
    for each in (model, merged):
        each.compile(keras.optimizers.SGD(1.0))
        each.train_on_batch(X, Y)
    for layer, (a, b), plain, kernel in zip(
        adapted_layers(model.encoder), before, dense, kernels, strict=True
    ):
        gradient = (kernel - plain.kernel.numpy()) * 32 / 2
        assert np.abs(gradient).max() > 1e-3
        assert_close(layer.adapters, [a - gradient @ b.T, b - a.T @ gradient], 1e-4)
    assert_close(model.non_trainable_weights, frozen, 0)
    assert_close(model.head.weights, merged.head.weights)


def test_no_gradient_as_large_as_a_kernel_is_computed(model):
    tokens = model.tokenizer(X[:3])

    @tf.function(autograph=False)
    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tokens))
        return tape.gradient(loss, [weight.value for weight in model.trainable_weights])

    pending, needed = [x.op for x in gradients.get_concrete_function().outputs], set()
    while pending:
        needed.add(operation := pending.pop())
        pending += {x.op for x in operation.inputs} - needed
    products = {tuple(op.outputs[0].shape) for op in needed if "MatMul" in op.type}
    assert (16, 2) in products
    assert not products & {(16, 48), (16, 32), (32, 16)}


def test_freezing_and_rates():
    model = tiny_model(lora_rank=2, hidden_dim=384, num_layers=2)
    full = tiny_model(hidden_dim=384, num_layers=1)
    assert peak_rate(model.optimizer) == pytest.approx(10 * peak_rate(full.optimizer))
    rates = [make_plan(each.recipe, 1000).rate for each in (model, full)]
    assert rates[0] == pytest.approx(10 * rates[1])
    for encoder in (model.encoder, full.encoder):
        count = len(encoder.trainable_weights)
        encoder.freeze(1)
        assert 0 < len(encoder.trainable_weights) < count
        encoder.trainable = True
        assert len(encoder.trainable_weights) == count
    model.trainable = False
    model.trainable = True
    assert trainable_names(model.encoder) == {"lora_a", "lora_b"}


@pytest.mark.parametrize(("rank", "error"), [(0, ValueError), (17, ValueError), (True, TypeError)])
def test_bad_ranks(rank, error):
    with pytest.raises(error, match="`lora_rank` must be"):
        tiny_model(lora_rank=rank)


def own_model(encoder):
    token_ids = keras.Input((None,), dtype="int32", name="token_ids")
    return keras.Model(token_ids, keras.layers.Dense(3)(encoder(token_ids)["pooled_output"]))


@pytest.mark.slow
def test_keras_files_keep_the_adapters(model, tmp_path):
    ids = model.tokenizer(X)["token_ids"]
    for each in (model, model.encoder, own_model(model.encoder)):
        each.save(tmp_path / "m.keras")
        loaded = keras.saving.load_model(tmp_path / "m.keras")
        assert_close(loaded(ids), each(ids), 0)
        assert_close(loaded.trainable_weights, each.trainable_weights, 0)


def test_transformers_loads_the_merged_model(model, tmp_path):
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    ids = model.tokenizer(X[:1])["token_ids"]
    assert_close(run_torch(theirs, {"input_ids": ids}).logits.numpy(), model(ids))


@pytest.mark.parametrize("texts", [None, X])
def test_a_student_starts_from_the_merged_teacher(model, texts):
    teachers = model, build_bert(model, task="auto")
    students = [make_student(teacher, hidden_dim=8, texts=texts) for teacher in teachers]
    assert_close(*(student.weights for student in students), 1e-3)


def stored_values(folder):
    return sum(int(np.prod(x.shape)) for x in tf.saved_model.load(folder).weights)


@pytest.mark.slow
def test_exports_merge(model, tmp_path):
    tokens, plain = model.tokenizer(X), build_bert(model, task="auto")
    sizes = [export_tflite(m, tmp_path / "m.tflite").size_bytes for m in (plain, model)]
    assert sizes[1] == pytest.approx(sizes[0], abs=200)  # Only names differ.
    scores = [[r.score for r in m.classify(X)] for m in (model, load_tflite(tmp_path / "m.tflite"))]
    assert_close(*scores)
    model.export(tmp_path / "keras", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "keras")
    assert_close(loaded.serve(tokens), model(tokens))

    own = own_model(model.encoder)
    export_saved_model(own, tmp_path / "own")
    assert stored_values(tmp_path / "own") < own.count_params() - 400
    loaded, ids = tf.saved_model.load(tmp_path / "own"), tf.constant(tokens["token_ids"])
    assert_close(loaded.signatures["tokens"](token_ids=ids)["output"], own(ids))


@pytest.mark.slow
def test_a_run_resumes(tmp_path):
    def fit(*callbacks, lora_rank=2, **options):
        model = tiny_model(num_layers=1, lora_rank=lora_rank)
        model.fit(X, Y, 4, 2, 0, callbacks, **options)
        return model.get_weights()

    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        fit(Crash(3), **saving)
    assert_close(fit(**saving), fit(), 0)
    with pytest.raises(ValueError, match="differ: lora_rank"):
        fit(lora_rank=4, **saving)


@pytest.mark.slow
def test_the_command_trains_adapters_automatically(tmp_path):
    base = tiny_model(num_layers=1, dropout=0)
    base.save(tmp_path / "base.keras")
    x, y = examples("classification", 40)
    rows = map(",".join, zip(["text", *x], ["label", *y], strict=True))
    (tmp_path / "data.csv").write_text("\n".join(rows))
    files = [str(tmp_path / name) for name in ("base.keras", "data.csv", "out.keras")]
    assert not main(["train", *files, "--lora-rank", "4"])
    trained = keras.saving.load_model(files[2])
    frozen = [weight for weight in trained.encoder.weights if not weight.trainable]
    assert_close(frozen, base.encoder.weights, 0)
    assert trained.report(x, y)["accuracy"] > 0.9
    merged = build_bert(files[2], task="auto").classify(x[0])
    assert merged.familiarity == pytest.approx(trained.classify(x[0]).familiarity, abs=1e-3)
