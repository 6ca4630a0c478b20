import keras
import numpy as np
import pytest
import torch
from torch.nn import functional

from keras_bert_blocks import Distiller, Tokenizer, build_bert, make_student, pretraining_dataset
from keras_bert_blocks.checkpoints.source import model_weights
from tests.helpers import (
    LABELS,
    SHAPES,
    TINY,
    XLNET,
    Crash,
    assert_close,
    examples,
    tiny_model,
    to_numpy,
    write_corpus,
)
from tests.reference import token_inputs


def weights_of(model):
    return {name: weight.numpy() for name, weight in model_weights(model).items()}


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({}, [0, 2, 4]), ({"layers": [5, 1]}, [5, 1]), ({"num_layers": 2}, [0, 3])],
)
def test_a_student_copies_the_chosen_layers(settings, kept):
    teacher = tiny_model(num_layers=6)
    student = make_student(teacher, **settings)
    for number, layer in enumerate(kept):
        blocks = (
            student.encoder.transformer.blocks[number],
            teacher.encoder.transformer.blocks[layer],
        )
        assert_close(*(block.get_weights() for block in blocks), 0)
    assert (student.config.num_layers, student.labels) == (len(kept), teacher.labels)
    assert_close(student.head.get_weights(), teacher.head.get_weights(), 0)


@pytest.mark.parametrize(
    "family", [{}, {"sharing": "all", "embedding_dim": 4}, {"sharing": "feed_forward"}]
)
def test_a_narrower_student_keeps_whole_heads(family):
    teacher = tiny_model("pretraining", num_layers=4, **family)
    student = make_student(teacher, hidden_dim=8)
    assert (student.config.num_heads, student.config.intermediate_dim) == (1, 16)
    name = "transformer/block_0/attention/query_key_value/kernel"
    expected = weights_of(teacher)[name][:8, np.r_[:8, 16:24, 32:40]]
    assert_close(weights_of(student)[name], expected, 0)


@pytest.mark.parametrize("shape", [XLNET, *SHAPES.values()])
def test_a_student_with_every_layer_is_its_teacher(shape):
    teacher = tiny_model("encoder", **shape)
    for weight in teacher.weights:
        weight.assign(weight + 0.1)
    assert_close(make_student(teacher, [0, 1]).get_weights(), teacher.get_weights(), 0)


@pytest.mark.slow
def test_language_model_losses_are_distilberts():
    teacher, inputs = tiny_model("pretraining", initializer_range=0.5), token_inputs("bert")
    student = make_student(teacher)
    labels = np.array([[-100, 8, -100, -100, 12, -100], [-100, 20, -100, -100, -100, -100]])
    logs = Distiller(teacher, student).evaluate(
        inputs, {"labels": labels, "next_sentence_label": [0, 1]}, 1, 0, return_dict=True
    )
    (wanted, found), states = (
        [torch.tensor(to_numpy(f(model)))[mask] for model in (teacher, student)]
        for f, mask in [
            (lambda model: model(inputs)["token_logits"], labels >= 0),
            (lambda model: model.encoder(inputs)["sequence_output"], inputs["attention_mask"] > 0),
        ]
    )
    soft = functional.kl_div(
        (found / 2).log_softmax(-1), (wanted / 2).softmax(-1), reduction="batchmean"
    )
    terms = {
        "soft_loss": 4 * soft.item(),
        "hard_loss": functional.cross_entropy(found, torch.tensor(labels[labels >= 0])).item(),
        "hidden_loss": functional.cosine_embedding_loss(*states, torch.ones(9)).item(),
    }
    agreement = (wanted.argmax(-1) == found.argmax(-1)).float().mean().item()
    total = np.dot(list(terms.values()), [5, 2, 1])
    assert logs == pytest.approx({**terms, "loss": total, "agreement": agreement}, abs=1e-4)


@pytest.mark.slow
def test_a_teacher_with_another_tokenizer_and_label_order_teaches_unlabelled_text(tmp_path):
    texts, labels = examples("classification", 64)
    teacher = tiny_model(dropout=0)
    teacher.compile(learning_rate=0.01)
    teacher.fit(texts, labels, 8, 6, verbose=0)
    before = teacher.get_weights()
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    tokenizer = Tokenizer.train(tmp_path / "texts.txt", kind="bpe", vocabulary_size=290)
    student = tiny_model(tokenizer=tokenizer, vocabulary_size=290, labels=["Positive", "Negative"])
    distiller = Distiller(teacher, student)
    distiller.compile(learning_rate=0.01)
    saving = keras.callbacks.ModelCheckpoint(tmp_path / "student.keras")
    held_out = texts, [label.title() for label in labels]
    history = distiller.fit(texts, None, 8, 8, 0, [saving], validation_data=held_out).history
    assert history["val_accuracy"][-1] == 1
    loaded = keras.saving.load_model(tmp_path / "student.keras")
    assert [result.label.lower() for result in loaded.classify(texts)] == labels
    assert loaded.count_params() == distiller.count_params() == student.count_params()
    assert_close(teacher.get_weights(), before, 0)


@pytest.mark.parametrize(
    "task", ["multi_label", "regression", "embedding", "token_classification", "question_answering"]
)
@pytest.mark.slow
def test_every_task_moves_towards_its_teacher(task):
    teacher = tiny_model(task, dropout=0, initializer_range=0.5)
    x, y = examples(task, 16)
    if task == "embedding":
        x, y = [pair[0] for pair in x], None
    same = Distiller(teacher, build_bert(teacher, task=task))
    logs = same.evaluate(x, y, batch_size=5, verbose=0, return_dict=True)
    assert logs["soft_loss"] == pytest.approx(0, abs=1e-5)
    if y is not None:
        own = teacher.evaluate(x, y, verbose=0, return_dict=True)
        assert logs["hard_loss"] == pytest.approx(own["loss"], abs=1e-4)
        assert logs.get("accuracy") == pytest.approx(own.get("accuracy"))
    distiller = Distiller(teacher, make_student(teacher))
    distiller.compile(learning_rate=0.01)
    weights = np.linspace(0.5, 1, 16)
    losses = distiller.fit(x, epochs=25, sample_weight=weights, verbose=0).history["soft_loss"]
    assert losses[-1] < losses[0] / 3


@pytest.mark.slow
def test_distilling_from_a_corpus_resumes(tmp_path):
    def fit(**options):
        teacher = tiny_model("pretraining", dropout=0)
        distiller = Distiller(teacher, make_student(teacher, hidden_dim=8))
        data = pretraining_dataset(write_corpus(tmp_path / "c.txt"), distiller, batch_size=5)
        distiller.fit(data, epochs=2, verbose=0, **options)
        return distiller.get_weights()

    saving = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        fit(callbacks=[Crash(6)], **saving)
    assert_close(fit(**saving), fit(), 0)


def test_a_teacher_that_does_not_fit():
    teacher, tagger = tiny_model(), tiny_model("token_classification")
    other = build_bert(TINY, task=tagger.task, labels=LABELS[tagger.task], vocabulary_size=99)
    for pair, message in [
        ((teacher, tagger), "need the same task"),
        ((teacher, tiny_model(labels=3)), "labels=teacher.labels"),
        ((teacher, teacher), "are one model"),
        ((tagger, other), "different vocabularies"),
    ]:
        with pytest.raises(ValueError, match=message):
            Distiller(*pair)
    for settings, message in [({"layers": [2]}, "0 to 1"), ({"hidden_dim": 32}, "or narrower")]:
        with pytest.raises(ValueError, match=message):
            make_student(teacher, **settings)
