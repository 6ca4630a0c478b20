"""ELECTRA's pretraining."""

import keras
import numpy as np
import pytest
import torch
import transformers

from bert_blocks.batches.pretraining_rows import DRAW_LIMIT
from bert_blocks.batches.rows import GlobalBatch
from keras_bert_blocks import build_bert, export_tflite, pretraining_dataset
from keras_bert_blocks.checkpoints.families import FAMILIES
from keras_bert_blocks.checkpoints.source import model_weights
from keras_bert_blocks.models.replaced_tokens import _sample
from tests.helpers import (
    NEWER_LAYERS,
    VOCABULARY,
    XLNET,
    Crash,
    assert_close,
    examples,
    like_preset,
    tiny_model,
    tiny_tokenizer,
    to_numpy,
    write_corpus,
)
from tests.reference import run_torch, token_inputs, torch_model

# Longest first, which is how a static batch lays out its rows.
TEXTS = sorted(
    examples("pretraining", 6)[0], key=lambda text: -len(tiny_tokenizer().tokenize(text))
)
HEADS = {
    "replaced_head/dense": "discriminator_predictions.dense",
    "replaced_head/prediction": "discriminator_predictions.dense_prediction",
    "generator/projection": "electra.embeddings_project",
    "generator/head/dense": "generator_predictions.dense",
    "generator/head/norm": "generator_predictions.LayerNorm",
    "generator/head": "generator_lm_head",
}


def electra(**overrides):
    settings = {"replaced_tokens": True, "num_layers": 1, "dropout": 0, "pooler": False}
    return tiny_model("pretraining", **settings | overrides)


def one_batch(model, texts, seed=0, weights=None, size=None):
    """With a `size`, the batch is static and has a row for each text."""
    rows = model.text_task.for_heads(
        model.text_task.token_rows(texts, None, weights, None, "fit"), None, weights
    )
    indices = np.arange(len(texts))
    batch = GlobalBatch(rows, indices, (seed, 0), size)
    return rows.collate(indices, batch._replace(grid=size and rows.roomy_grid(batch)))


def in_transformers(model):
    """The generator, the discriminator, and for each of our weights the parameters that hold it."""

    def make(cls, config):
        sizes = {"hidden_size": config.hidden_dim, "intermediate_size": config.intermediate_dim}
        sizes |= {"vocab_size": config.vocabulary_size, "num_attention_heads": config.num_heads}
        settings = {"num_hidden_layers": 1, "embedding_size": 16, "max_position_embeddings": 48}
        return cls(transformers.ElectraConfig(**sizes, **settings, pad_token_id=None)).eval()

    generator = make(transformers.ElectraForMaskedLM, model.generator.config)
    discriminator = make(transformers.ElectraForPreTraining, model.config)
    generator.electra.embeddings = discriminator.electra.embeddings
    generator.generator_lm_head.weight = generator.electra.embeddings.word_embeddings.weight
    holders = {}
    for name, weight in model_weights(model).items():
        layer, _, leaf = name.rpartition("/")
        names = FAMILIES["bert"].tensor_names(name.removeprefix("generator/"), None)
        names = [each.replace("bert.", "electra.") for each in names]
        if layer in HEADS:
            names = [f"{HEADS[layer]}.{'bias' if leaf in ('bias', 'beta') else 'weight'}"]
        owner = generator if name.startswith("generator/") else discriminator
        holders[name] = list(map(owner.get_parameter, names))
        values = weight.numpy().T if leaf == "kernel" else weight.numpy()
        for parameter, part in zip(holders[name], np.split(values, len(names)), strict=True):
            parameter.data = torch.tensor(part)
    return generator, discriminator, holders


def test_losses_and_gradients_match_transformers():
    model, random = electra(mask_rate=0.5), np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.4, w.shape) for w in model.get_weights()])
    # Some samples must happen to be right.
    model.generator.head.bias.assign(5.0 * np.equal(VOCABULARY, "very"))
    generator, discriminator, holders = in_transformers(model)
    x = one_batch(model, TEXTS, size=len(TEXTS)).x  # A row for each text, as transformers needs.
    ids, mask = (torch.tensor(x[name]).long() for name in ("token_ids", "padding_mask"))
    originals = torch.zeros_like(ids)
    plain = model.tokenizer(TEXTS)["token_ids"]
    originals[:, : plain.shape[1]] = torch.tensor(plain)
    chosen = torch.tensor(x["sample_index"] >= 0)
    first = generator(ids, mask, labels=originals.where(chosen, -100))
    sums = first.logits[chosen].softmax(-1).cumsum(-1).detach()
    corrupted = originals.clone()
    draws = torch.tensor(x["draws"][: len(sums), None]) / DRAW_LIMIT
    corrupted[chosen] = torch.searchsorted(sums, draws)[:, 0]
    assert 0 < (corrupted != originals).sum() < chosen.sum()
    second = discriminator(corrupted, mask, labels=(corrupted != originals).long())
    (first.loss + 50 * second.loss).backward()
    right = ((second.logits > 0) == (corrupted != originals))[mask > 0].float().mean()

    before = to_numpy(model_weights(model))
    model.compile(keras.optimizers.SGD(1.0))
    runner, packed = model.trainer.runner, one_batch(model, TEXTS)
    assert len(packed.x["token_ids"]) < len(TEXTS)
    model.optimizer.build(model.trainable_variables)
    logs, _ = runner._on_replica("train", keras.tree.map_structure(keras.ops.array, packed))
    expected = {
        "loss": first.loss + 50 * second.loss,
        "token_loss": first.loss,
        "replaced_loss": second.loss,
        "replaced_accuracy": right,
    }
    assert_close([logs[name] for name in expected], [x.item() for x in expected.values()], 1e-4)
    for name, weight in model_weights(model).items():
        found = before[name] - weight.numpy()
        gradient = np.concatenate([parameter.grad.numpy() for parameter in holders[name]])
        assert_close(found.T if name.endswith("/kernel") else found, gradient, 1e-4)


def test_samples_follow_the_generators_probabilities():
    chances, draws = np.array([0.1, 1e-30, 0.6, 0.3], "float32"), (np.arange(1000) + 0.5) / 1000
    samples = _sample(np.log(np.tile(chances, (1000, 1))), (draws * DRAW_LIMIT).astype("int32"))
    assert np.bincount(to_numpy(samples)).tolist() == [100, 0, 600, 300]
    model = electra(mask_rate=0.5)
    first, second = (one_batch(model, TEXTS * 20, seed).x["draws"] for seed in (0, 1))
    assert first.mean() / DRAW_LIMIT == pytest.approx(0.5, abs=0.05)
    assert not np.isin(first, second).any()


def test_half_precision_samples_too():
    model = electra(dtype="mixed_float16")
    batch = one_batch(model, TEXTS)
    replaced = to_numpy(model(batch.x))["is_replaced"].sum()
    assert 0 < replaced <= batch.mask["token_logits"].sum()


def test_a_texts_weight_applies_to_both_losses():
    batch = one_batch(electra(), TEXTS[:2], weights=np.array([2.0, 0.0]), size=3)
    real, lengths = batch.mask["replaced_logits"], batch.x["padding_mask"].sum(axis=1)
    assert batch.sample_weight["replaced_logits"][real].tolist() == (
        [2] * lengths[0] + [0] * lengths[1]
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {"sharing": "all", "embedding_dim": 8},
        {"bottleneck_dim": 8, "embedding_dim": 8},
        XLNET,
        *map(like_preset, NEWER_LAYERS),
    ],
)
def test_packing_changes_nothing_in_other_families(overrides):
    model = electra(**overrides)
    found = []
    for batch in (one_batch(model, TEXTS), one_batch(model, TEXTS, size=8)):
        outputs = to_numpy(model(batch.x))
        found.append([np.sort(outputs[name][real], axis=0) for name, real in batch.mask.items()])
    assert_close(*found)


@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_saving_and_fine_tuning(tmp_path):
    model = electra(generator_size=0.5, replaced_weight=20)
    tokens = model.tokenizer(TEXTS)
    model.save(tmp_path / "m.keras")
    loaded = build_bert(tmp_path / "m.keras", task="auto")
    assert loaded.options == model.options
    assert_close(loaded(tokens), model(tokens), 0)
    with pytest.warns(UserWarning, match="classification head .* is new"):
        classifier = build_bert(model, task="classification", labels=2)
    assert_close(classifier.encoder.weights, model.encoder.weights, 0)
    with pytest.warns(UserWarning, match="no `replaced_head` or `generator`"):
        switched = build_bert(tiny_model("pretraining"), task="auto", replaced_tokens=True)
    assert switched.options["sentence_task"] is None
    with pytest.raises(ValueError, match="for `token_logits` only"):
        model.compile(loss={"replaced_logits": "hinge"})


@pytest.mark.parametrize(
    "options",
    [{"sentence_task": "next"}, {"span_boundary": True}, {"generator_size": 0}],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        electra(**options)


@pytest.mark.slow
def test_a_run_on_files_resumes_and_predicts(tmp_path):
    corpus = write_corpus(tmp_path / "corpus.txt", documents=5)

    def fit(*callbacks, **options):
        model = electra(dropout=0.1)
        data = pretraining_dataset(corpus, model, batch_size=4, sequence_length=24)
        model.fit(data, epochs=2, verbose=0, callbacks=callbacks, **options)
        return model

    saving = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        fit(Crash(3), **saving)
    model = fit(**saving)
    assert_close(model.get_weights(), fit().get_weights(), 0)
    found, direct = model.predict(TEXTS, verbose=0), to_numpy(model(model.tokenizer(TEXTS[:1])))
    for name, values in direct.items():
        assert_close(found[name][0, : values.shape[1]], values[0], 1e-4)
    with pytest.raises(ValueError, match="cannot be exported together"):
        export_tflite(model, tmp_path / "m.tflite")


def test_a_published_discriminators_head_loads_and_saves(tmp_path):
    reference, inputs = torch_model("electra", "pretraining"), token_inputs("electra")
    reference.save_pretrained(tmp_path / "in")
    with pytest.warns(UserWarning, match="has no `generator`"):
        model = build_bert(tmp_path / "in", task="auto")
    expected = run_torch(reference, inputs).logits.numpy()
    assert_close(model(inputs)["replaced_logits"][0, :, 0], expected[0], 1e-4)
    with pytest.warns(UserWarning, match="no `generator`"):
        model.save_pretrained(tmp_path / "out")
    theirs = transformers.AutoModelForPreTraining.from_pretrained(tmp_path / "out")
    assert theirs.config.architectures == ["ElectraForPreTraining"]
    assert_close(run_torch(theirs, inputs).logits.numpy(), expected)
