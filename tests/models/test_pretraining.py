import keras
import numpy as np
import pytest
import torch
import transformers

from keras_bert_blocks import build_bert, pretraining_dataset
from keras_bert_blocks.checkpoints.families import FAMILIES
from keras_bert_blocks.checkpoints.source import model_weights
from tests.helpers import Crash, assert_close, examples, tiny_model, to_numpy, write_corpus
from tests.reference import run_torch, token_inputs, torch_model
from tests.training.scenarios import mirrored

LABELS = np.array([[-100, 8, -100, -100, 12, -100], [-100, 20, -100, -100, -100, -100]])


def assert_same_loss_and_gradients(source, reference, inputs, labels, sentence_labels):
    """One step of plain gradient descent at a rate of 1 shows the gradients."""
    model = build_bert(source, task="pretraining", dropout=0)
    is_albert = model.config.family == "albert"
    y = {
        "labels": labels,
        ["next_sentence_label", "sentence_order_label"][is_albert]: sentence_labels,
    }
    loss = reference(**{name: torch.tensor(x).long() for name, x in (inputs | y).items()}).loss
    loss.backward()
    before = {name: weight.numpy() for name, weight in model_weights(model).items()}
    model.compile(keras.optimizers.SGD(1.0))
    logs = model.train_on_batch(inputs, y, return_dict=True)
    assert logs["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert logs["loss"] == pytest.approx(logs["token_loss"] + logs["sentence_loss"])
    parameters = dict(reference.named_parameters(remove_duplicate=False))
    for name, weight in model_weights(model).items():
        stored = FAMILIES[model.config.family].tensor_names(name, "ForMaskedLM")
        if name == "head/bias":  # transformers may leave its other copy unused.
            stored = [stored[0].replace(".bias", ".decoder.bias")]
        expected = np.concatenate([parameters[each].grad.numpy() for each in stored])
        found = before[name] - weight.numpy()
        assert_close(found.T if name.endswith("/kernel") else found, expected, 1e-4)


@pytest.mark.parametrize("family", ["bert", "albert"])
@pytest.mark.slow
def test_loss_and_gradients_match_transformers(tmp_path, family):
    reference = torch_model(family, "pretraining")
    reference.save_pretrained(tmp_path)
    assert_same_loss_and_gradients(tmp_path, reference, token_inputs(family), LABELS, [1, 0])


@pytest.mark.slow
def test_the_published_bert_matches_too():
    name = "google-bert/bert-base-uncased"
    reference = transformers.AutoModelForPreTraining.from_pretrained(name).eval()
    pairs = [("The tide rose at noon.", "The boats left."), ("It rained.", "Prices fell again.")]
    inputs = dict(
        transformers.AutoTokenizer.from_pretrained(name)(pairs, padding=True, return_tensors="np")
    )
    labels = np.where(
        np.isin(np.arange(inputs["input_ids"].shape[1]), [2, 3]), inputs["input_ids"], -100
    )
    inputs["input_ids"][:, 2] = 103  # [MASK]
    assert_same_loss_and_gradients(name, reference, inputs, labels, [0, 1])


@pytest.mark.parametrize("family", ["bert", "albert", "mobilebert"])
def test_transformers_loads_both_heads(tmp_path, family):
    torch_model(family, "pretraining").save_pretrained(tmp_path / "in")
    model, inputs = build_bert(tmp_path / "in", task="auto"), token_inputs(family)
    model.save_pretrained(tmp_path / "out")
    theirs, info = transformers.AutoModelForPreTraining.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(info.values())
    outputs, (tokens, sentence) = to_numpy(model(inputs)), run_torch(theirs, inputs).values()
    assert_close(outputs["sentence_logits"], sentence.numpy(), 1e-4)
    assert_close(outputs["token_logits"][0], tokens[0].numpy(), 1e-4)


@pytest.mark.slow
def test_each_figure_is_logged_apart_and_is_what_it_says():
    model, inputs = tiny_model("pretraining", sentence_weight=0.25), token_inputs("bert")
    outputs = to_numpy(model(inputs))
    labels = np.where(LABELS == 8, outputs["token_logits"].argmax(-1), LABELS)
    sentence = outputs["sentence_logits"].argmax(-1) ^ [0, 1]
    y = {"token_logits": labels, "sentence_logits": sentence}
    logs = model.evaluate(inputs, y, batch_size=1, verbose=0, return_dict=True)

    def loss(logits, targets):
        return torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(targets)).item()

    token_loss = loss(outputs["token_logits"].reshape(12, -1), labels.ravel())
    sentence_loss = loss(outputs["sentence_logits"], sentence)
    assert logs == pytest.approx(
        {
            "loss": token_loss + sentence_loss / 4,
            "token_loss": token_loss,
            "token_accuracy": np.mean((outputs["token_logits"].argmax(-1) == labels)[labels >= 0]),
            "sentence_loss": sentence_loss,
            "sentence_accuracy": 1 / 2,
        },
        abs=1e-5,
    )


@pytest.mark.slow
def test_the_span_loss_reads_only_the_boundaries():
    model = tiny_model("pretraining", span_boundary=True)
    ids, labels = np.array([[2, 7, 4, 4, 9, 4, 3]]), np.array([[-1, -1, 8, 10, -1, 12, -1]])
    states = to_numpy(model.encoder(ids)["sequence_output"])[0]
    logits = model.span_head(states[[1, 1, 4]], states[[4, 4, 6]], np.array([0, 1, 0]))
    expected = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(
        labels[labels >= 0], logits
    )
    logs = model.evaluate(ids, labels, verbose=0, return_dict=True)
    assert logs["span_loss"] == pytest.approx(float(expected), abs=1e-5)
    assert logs["loss"] == pytest.approx(logs["span_loss"] + logs["token_loss"])


@pytest.mark.slow
def test_it_learns_sentence_order_and_is_then_fine_tuned(tmp_path):
    model = tiny_model("pretraining", sentence_task="order", dropout=0)
    model.compile(learning_rate=0.01)
    (tmp_path / "corpus.txt").write_text("\n".join(examples("pretraining", 160)[0]))
    data = pretraining_dataset(tmp_path / "corpus.txt", model, documents="lines")
    losses = model.fit(data, epochs=20, verbose=0).history["token_loss"]
    assert losses[-1] < losses[0] / 2
    pair = ("the film was very good.", "very ann lives in rome.")
    assert model.follows(pair) > 0.9 > 0.1 > model.follows([pair[::-1]])[0]
    classifier = build_bert(model, task="classification", labels=2)
    assert_close(classifier.encoder.get_weights(), model.encoder.get_weights(), 0)
    reader = build_bert(model, task="masked_lm")
    assert (
        reader.fill_mask("ann [MASK] in")[0][0].token
        == model.fill_mask("ann [MASK] in")[0][0].token
    )


@pytest.mark.parametrize("task", ["pretraining", "masked_lm"])
def test_the_padded_batches_give_the_same_figures(tmp_path, task):
    model = tiny_model(task, num_layers=1)
    data = pretraining_dataset(write_corpus(tmp_path / "c.txt"), model, static_masking=True)
    figures = [model.evaluate(each, verbose=0, return_dict=True) for each in (data, data.take(99))]
    assert figures[0] == pytest.approx(figures[1], abs=1e-5)


def fit_on_corpus(folder, compiling=None, **options):
    model = tiny_model("pretraining", num_layers=1, dropout=0)
    model.compile(learning_rate=1e-3, **(compiling or {}))
    data = pretraining_dataset(write_corpus(folder / "c.txt"), model, batch_size=5)
    model.fit(data, **{"epochs": 2, "verbose": 0, **options})
    return model.get_weights()


@pytest.mark.parametrize("limit", [{}, {"steps_per_epoch": 2, "epochs": 4}])
@pytest.mark.slow
def test_a_run_on_a_corpus_resumes(tmp_path, limit):
    saving = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 1, **limit}
    with pytest.raises(KeyboardInterrupt):
        fit_on_corpus(tmp_path, callbacks=[Crash(6)], **saving)
    assert_close(fit_on_corpus(tmp_path, **saving), fit_on_corpus(tmp_path, **limit), 0)


@pytest.mark.slow
def test_a_corpus_trains_alike_on_two_replicas_with_static_shapes(tmp_path):
    with mirrored(2).scope():
        found = fit_on_corpus(tmp_path, {"jit_compile": True})
    assert_close(found, fit_on_corpus(tmp_path))


def test_bad_input():
    model = tiny_model("pretraining", num_layers=1)
    with pytest.raises(ValueError, match="not single texts"):
        model.follows(["a film"])
    with pytest.raises(ValueError, match="Omit `y`"):
        model.fit(["a film"], [0])
    with pytest.raises(ValueError, match="0 if the second text follows"):
        model.fit([("a", "b")], [True])
    with pytest.raises(ValueError, match="no sentence head"):
        build_bert(model, task="pretraining", sentence_task=None).follows(("a", "b"))
