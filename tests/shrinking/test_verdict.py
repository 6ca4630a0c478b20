"""What `shrink` says of a student, on models whose answers are set by hand."""

import keras
import numpy as np
import pytest
from sklearn.metrics import f1_score

from bert_blocks.tasks.shared.familiarity import Familiarity
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.text.pruning import VocabularyRanking
from keras_bert_blocks.shrinking import made_up
from keras_bert_blocks.shrinking.summary import compare
from keras_bert_blocks.shrinking.transfer_set import TransferSet
from tests.helpers import examples, tiny_model

UNSEEN = examples("regression", 40, seed=1)[0]


def summary_of(teacher, student, task):
    data = TransferSet(student, *examples(task), None, None)
    return compare(teacher, student, data, UNSEEN, "int4")


def answering(task, bias, seed=0):
    model = tiny_model(task, seed, num_layers=1)
    model.head.output_dense.set_weights([0 * model.head.output_dense.get_weights()[0], bias])
    return model


@pytest.mark.parametrize(("chance", "warns"), [(0.51, False), (0.52, True)])
def test_a_differing_answer_costs_what_the_teacher_thinks_it_does(chance, warns):
    teacher = answering("classification", np.log([chance, 1 - chance]))
    student = answering("classification", np.array([0, 1]))
    # Until it is calibrated, a teacher that is unsure may still be right every time.
    assert summary_of(teacher, student, "classification").scores == {"agreement": (1, 0)}
    teacher.adopt_record(FitRecord(familiarity=Familiarity(np.eye(2, 16), np.arange(14))))
    summary = summary_of(teacher, student, "classification")
    assert summary.scores == {"accuracy": pytest.approx((chance, 1 - chance))}
    assert "40 made-up texts with new words and slips" in str(summary)
    assert ("Shrinking cost 4.0 points" in (summary.warning() or "")) == warns


def test_values_in_the_right_order_but_all_too_high_are_a_loss():
    teacher, student = (tiny_model("regression", num_layers=1) for _ in range(2))
    student.head.output_dense.bias.assign([1.0])
    assert "r2_to_teacher fell" in summary_of(teacher, student, "regression").warning()


@pytest.mark.slow
def test_labels_spans_and_search_results_are_compared_with_the_teachers():
    def pair(task):
        return [tiny_model(task, seed, num_layers=1) for seed in (0, 1)]

    models = pair("multi_label")
    wanted = f1_score(*(m.predict(UNSEEN, verbose=0) > 0 for m in models), average="micro")
    assert summary_of(*models, "multi_label").scores["f1_to_teacher"][1] == pytest.approx(wanted)

    models = pair("intent_slots")
    spans = [
        {(n, x.start, x.end, x.label) for n, row in enumerate(m.tag(UNSEEN)) for x in row}
        for m in models
    ]
    scores = summary_of(*models, "intent_slots").scores
    assert list(scores) == ["intent_agreement", "slot_f1_to_teacher"]
    wanted = 2 * len(spans[0] & spans[1]) / sum(map(len, spans))
    assert scores["slot_f1_to_teacher"] == (1, pytest.approx(wanted))

    models, passages = pair("embedding"), examples("classification")[0]
    firsts = [(m.embed(UNSEEN) @ m.embed(passages).T).argmax(axis=1) for m in models]
    data = TransferSet(models[1], passages, None, None, None)
    found = compare(*models, data, UNSEEN, "int4").scores["search_agreement"][1]
    assert found == np.mean(firsts[0] == firsts[1]) < 1


def test_the_texts_to_test_on_have_words_that_training_never_has():
    keras.utils.set_random_seed(0)
    teacher, texts = tiny_model(num_layers=1), ["a ?"] * 10
    ranking = VocabularyRanking(teacher.tokenizer, texts)
    vocabulary = {word for word in teacher.tokenizer.backend.get_vocab() if len(word) > 2}
    makers = made_up.for_training(teacher, ranking, 1000), made_up.for_testing(teacher, ranking)
    trained, tested = (
        vocabulary.intersection(" ".join(make(texts, 1000, np.random.default_rng(0))).split())
        for make in makers
    )
    assert len(trained) > 10
    assert len(tested) > 1
    assert trained.isdisjoint(tested)
