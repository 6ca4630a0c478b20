"""What a shrunk model remembers, and which of its copies remember it too."""

from pathlib import Path

import keras
import pytest

from bert_blocks.tasks.shared import familiarity
from bert_blocks.tasks.shared.fit_record import FitRecord
from keras_bert_blocks import Distiller, build_bert, make_student, shrink
from keras_bert_blocks.shrinking.transfer_set import TransferSet
from tests.helpers import assert_close, examples, tiny_model
from tests.shrinking.common import BUDGET, wide_model

pytestmark = pytest.mark.filterwarnings("ignore:Shrinking cost", "ignore:.* is new")
X, Y = examples("classification", 24)
RELEASED = Path(__file__).parents[1] / "checkpoints" / "released_classifier"
MADE_FOR = {"quantization": "int4", "inputs": "text"}


@pytest.fixture(scope="module")
def small():
    """Its teacher has one head, so that transformers has a class for it too."""
    teacher = wide_model(num_heads=1, hidden_dim=64, intermediate_dim=512)
    # As from a release's file, its familiarity does not say which tokens are readable.
    logits, vectors = teacher.head_tuner().read(X)
    centres = familiarity.find_centres(vectors, logits.argmax(axis=1), 2)
    distances = familiarity.distance_quantiles(familiarity.distances_to(centres, vectors))
    teacher.adopt_record(FitRecord(familiarity=familiarity.Familiarity(centres, distances)))
    small = shrink(teacher, X, Y, megabytes=BUDGET - 0.02, steps=2, verbose=0)
    assert small.count_params() < teacher.count_params()
    assert not teacher.fit_record.export_defaults
    return small


@pytest.mark.slow
def test_files_and_copies_keep_what_it_was_made_for_and_its_familiarity(small, tmp_path):
    small.save(tmp_path / "small.keras")
    small.save_pretrained(tmp_path / "folder")
    copies = [build_bert(source, task="auto") for source in (small, tmp_path / "folder")]
    for model in [small, keras.saving.load_model(tmp_path / "small.keras"), *copies]:
        assert model.fit_record.export_defaults == MADE_FOR
        kept = model.current_record().familiarity
        assert_close(vars(kept), vars(small.fit_record.familiarity), 0)


@pytest.mark.slow
def test_another_network_forgets_them(small):
    for model in [
        make_student(small, [0]),
        build_bert(small, task="regression"),
        build_bert(small, task="classification", labels=3),
    ]:
        assert not model.fit_record.export_defaults
        assert model.fit_record.familiarity is None
    assert small.fit_record.export_defaults == MADE_FOR


def test_another_task_and_a_folder_keep_what_is_true_of_the_encoder(tmp_path):
    source = tiny_model()
    source.fit_record.note_trained(X)
    source.fit_record.on_pairs = True
    other = build_bert(source, task="regression")
    assert other.fit_record.has_trained_on(X).all()
    assert other.fit_record.from_scratch and not other.fit_record.on_pairs
    other.save_pretrained(tmp_path)
    record = build_bert(tmp_path, task="auto").fit_record
    assert record.from_scratch and record.has_unknown_history and not record.trained


def test_a_student_is_tested_on_unseen_examples_even_if_its_teacher_saw_them_all():
    model, texts = tiny_model(), [f"{X[0]} {number}" for number in range(4000)]
    model.fit_record.note_trained(texts)
    data = TransferSet(model, texts, None, None, None)
    assert (len(data.data.x), len(data.held_out.x)) == (3800, 200)


@pytest.mark.slow
def test_text_with_nothing_readable_is_not_familiar(small):
    assert max(result.familiarity for result in small.classify(X)) > 0.1
    assert [result.familiarity for result in small.classify(["", "???"])] == [0, 0]


def test_unreadable_text_is_refused_before_training(monkeypatch):
    monkeypatch.setattr(Distiller, "fit", lambda *_, **__: pytest.fail("It began to train."))
    with pytest.raises(ValueError, match="cannot read"):
        shrink(wide_model(), ["我要退款", "忘记密码了"] * 12, megabytes=BUDGET)


def test_a_folder_of_the_last_release_keeps_its_familiarity_and_its_pairs(tmp_path):
    """Version 0.1.0 fitted it on model-written pairs, saved it, and gave these values."""
    wanted = {
        ("the plot was very bad", "the plot"): 0.15379,
        ("the film was very very very good", "the plot"): 0.34651,
        ("who lives in rome ?", "ann"): 0.0,
    }
    released = build_bert(RELEASED, task="auto")
    released.save_pretrained(tmp_path)
    for model in (released, build_bert(tmp_path, task="auto")):
        assert model.fit_record.on_pairs
        found = [result.familiarity for result in model.classify(list(wanted))]
        assert found == pytest.approx(list(wanted.values()), abs=1e-3)
