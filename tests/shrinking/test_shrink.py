"""`shrink` from end to end, on tiny teachers. Real scores are in benchmarks/shrinking.py."""

import functools
import re
import warnings

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bert_blocks.tasks.shared import familiarity
from keras_bert_blocks import build_bert, export_tflite, load_tflite, shrink
from keras_bert_blocks.export.tflite.size import FileSize
from keras_bert_blocks.shrinking.shrink import Shrinking
from keras_bert_blocks.shrinking.student import student_config
from keras_bert_blocks.training.resume import CheckpointFolder
from tests.helpers import assert_close, examples, tiny_model
from tests.shrinking.common import BUDGET, teacher_for, wide_model
from tests.training.scenarios import mirrored

SCORES = {
    "multi_label": "micro_f1",
    "regression": "pearson",
    "token_classification": "f1",
    "intent_slots": "exact_match",
    "question_answering": "f1",
}
X, Y = examples("classification", 64)
quiet_loss = pytest.mark.filterwarnings("ignore:Shrinking cost")


def exported(model, folder):
    return export_tflite(model, folder / "small.tflite")


@pytest.mark.slow
def test_a_classifier_keeps_its_answers_in_a_file_within_the_budget(tmp_path):
    teacher = build_bert(teacher_for("classification"), task="auto")
    held_out = examples("regression", 100, seed=1)[0]
    held_out = (
        held_out,
        ["positive" if re.search("good|great", x) else "negative" for x in held_out],
    )
    before = teacher.get_weights(), dict(teacher.options)
    budget = BUDGET - 0.035
    small = shrink(teacher, X, Y, megabytes=budget, validation_data=held_out, steps=40, verbose=0)
    assert_close(teacher.get_weights(), before[0], 0)
    assert teacher.options == before[1]
    assert small.count_params() < teacher.count_params() / 2
    assert small.config.dropout == teacher.config.dropout

    report = exported(small, tmp_path)
    assert 0.9 * budget < report.size_bytes / 1e6 <= budget
    small.save(tmp_path / "small.keras")
    loaded = keras.saving.load_model(tmp_path / "small.keras")
    ours, saved, shipped = (
        m.classify(held_out[0]) for m in (small, loaded, load_tflite(report.path))
    )
    assert saved == ours
    assert [result.label for result in shipped] == held_out[1]
    assert [r.score for r in shipped] == pytest.approx([r.score for r in ours], abs=0.01)
    assert 0.9 <= np.mean([result.familiarity >= 0.05 for result in ours]) < 1
    assert small.classify("who lives in rome ?").familiarity < 0.05

    loaded.compile(learning_rate=0.002)
    flipped = ["positive" if label == "negative" else "negative" for label in Y]
    with pytest.warns(UserWarning, match="familiarity"):
        assert loaded.fit(X, flipped, 8, 6, verbose=0).history["accuracy"][-1] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "has_labels"),
    [(task, task in ("intent_slots", "question_answering")) for task in SCORES],
)
def test_every_task_keeps_its_score(task, has_labels, tmp_path):
    (x, y), unseen, teacher = examples(task, 64), examples(task, 24, seed=1), teacher_for(task)
    budget = BUDGET + 0.04 * ("token" in task or has_labels)  # Decoding spans takes room.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Shrinking cost")
        y = y if has_labels else None
        small = shrink(teacher, x, y, megabytes=budget, unlabelled=x[:9], steps=40, verbose=0)
    assert small.count_params() < teacher.count_params()
    report = exported(small, tmp_path)
    assert report.size_bytes <= budget * 1e6
    before, after = (m.report(*unseen)[SCORES[task]] for m in (teacher, load_tflite(report.path)))
    assert after > 0.95 < before


@pytest.mark.slow
def test_an_embedder_keeps_its_width_and_the_table_is_true(tmp_path, capsys):
    teacher, pairs = wide_model("embedding"), examples("embedding", 64)[0]
    held_out = examples("embedding", 24, seed=1)[0]
    small = shrink(teacher, pairs, megabytes=BUDGET, validation_data=held_out, steps=20, verbose=2)
    table = dict(re.findall(r"^  (\S.*?)  +(.*)", capsys.readouterr().out, re.MULTILINE))
    texts = [text for pair in held_out for text in pair]
    cosine = np.mean(np.sum(teacher.embed(texts) * small.embed(texts), axis=1))
    assert float(table["cosine"].split()[1]) == pytest.approx(cosine, abs=1e-3)
    assert cosine > 0.95
    assert table["size in MB"].split()[1] == f"{exported(small, tmp_path).size_bytes / 1e6:.2f}"
    assert {"latency in ms", "mrr@10", "search_agreement"} <= set(table)


@pytest.mark.slow
@quiet_loss
def test_a_run_resumes_under_a_strategy_with_shared_layers(tmp_path, monkeypatch):
    def run(**settings):
        with mirrored(2).scope():
            teacher = wide_model(sharing="all", embedding_dim=32)
        return shrink(teacher, X, megabytes=BUDGET - 0.03, steps=10, verbose=0, **settings)

    save = CheckpointFolder.save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(CheckpointFolder, "save", lambda s, p: save(s, p) or 1 / (p.epoch - 4))
        run(checkpoint_dir=tmp_path)
    saved = []
    monkeypatch.setattr(CheckpointFolder, "save", lambda _, progress: saved.append(progress.epoch))
    resumed, whole = run(checkpoint_dir=tmp_path), run()
    assert saved == [5, 6, 7, 8, 9, 10]
    assert_close(resumed.get_weights(), whole.get_weights(), 0)
    assert len(whole.encoder.transformer.blocks) == 1 < whole.config.num_layers
    kernel = whole.encoder.transformer.blocks[0].attention.query_key_value.kernel.numpy()
    assert max(len(np.unique(unit)) for unit in kernel.T) <= 15


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Shrinking cost", "ignore:`checkpoint_dir`")
def test_a_run_keeps_its_shape_when_the_room_for_the_network_has_shrunk_a_little(tmp_path):
    def run(megabytes):
        teacher, settings = teacher_for("regression"), {"steps": 2, "verbose": 0}
        return shrink(teacher, X, megabytes=megabytes, checkpoint_dir=tmp_path, **settings)

    first = run(BUDGET)
    with pytest.warns(UserWarning, match="was begun with a student whose file may now take"):
        assert_close(run(BUDGET - 0.01).encoder.get_weights(), first.encoder.get_weights(), 0)


def test_a_budget_that_is_already_met_changes_nothing():
    teacher = tiny_model()
    with pytest.warns(UserWarning, match=r"already fits.*exported in float32"):
        copy = shrink(teacher, X, Y, megabytes=5, verbose=0)
    assert copy is not teacher
    assert copy.fit_record.export_defaults == {"quantization": "float32", "inputs": "text"}
    assert_close(copy.get_weights(), teacher.get_weights(), 0)


@pytest.mark.slow
def test_a_copy_takes_pairs_if_the_data_does_and_its_table_needs_no_export(monkeypatch, capsys):
    monkeypatch.setattr("keras_bert_blocks.export.tflite.exporting._LARGEST_GRAPH", 1000)
    teacher = tiny_model("regression")
    copy = shrink(teacher, list(zip(X, X, strict=True)), megabytes=5, quantization="int8")
    assert copy.fit_record.on_pairs and not teacher.fit_record.on_pairs
    assert re.search(r"estimated MB.*\n +r2_to_teacher +1.000 +1.000", capsys.readouterr().out)


@pytest.mark.slow
@quiet_loss
def test_progress_shows_no_accuracy_for_an_epoch_of_made_up_texts(capsys):
    teacher = build_bert(teacher_for("classification"), task="auto")
    shrink(teacher, X[:4], Y[:4], megabytes=BUDGET, steps=20, verbose=2)
    epochs = [line for line in capsys.readouterr().out.splitlines() if "/step" in line]
    assert len(epochs) == 10
    assert all("agreement" in line and "accuracy: 0.0000" not in line for line in epochs)


@pytest.mark.slow
@quiet_loss
def test_only_the_users_own_texts_are_announced_as_too_long():
    teacher = build_bert(teacher_for("classification"), task="auto", max_length=8)
    short = [" ".join(text.split()[:6]) for text in X]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*was truncated")
        small = shrink(teacher, short, megabytes=BUDGET, steps=10, verbose=0)
    for model in (teacher, small):
        with pytest.warns(UserWarning, match="was truncated"):
            model.classify("good " * 20)
    with pytest.warns(UserWarning, match="was truncated"):
        Shrinking(teacher, (["good " * 20], None, None, None), BUDGET, "int4")


@pytest.mark.slow
def test_spare_bytes_keep_the_scripts_that_the_data_lacks():
    teacher = wide_model()
    whole = FileSize(teacher, teacher.tokenizer, "int4")(teacher.config) / 1e6
    roomy, tight = (
        Shrinking(teacher, (X, Y, None, None), x, "int4") for x in (whole + 0.01, whole - 0.09)
    )
    assert roomy.shape.size == pytest.approx(whole * 1e6)
    assert "中" in roomy.shape.tokenizer.backend.get_vocab()
    assert "中" not in tight.shape.tokenizer.backend.get_vocab()


def test_a_refusal_names_the_smallest_budget():
    with pytest.raises(ValueError, match=r"smallest budget that can be met in int4 is 0\.\d+ MB"):
        shrink(wide_model(), X, megabytes=0.01)


@pytest.mark.slow
def test_the_smallest_budget_can_be_met_and_a_large_loss_names_its_remedy(tmp_path):
    teacher = wide_model(initializer_range=0.5, labels=20)
    texts = examples("regression", 64)[0]
    with pytest.raises(ValueError, match="smallest budget") as refusal:
        shrink(teacher, texts, megabytes=0.01)
    least = float(re.search(r"is ([\d.]+) MB\.$", str(refusal.value))[1])
    with pytest.raises(ValueError, match="smallest budget"):
        shrink(teacher, texts, megabytes=least - 0.01)
    with pytest.warns(UserWarning, match="Shrinking cost .* Raise `megabytes`"):
        small = shrink(teacher, texts, megabytes=least, steps=1, verbose=0)
    assert exported(small, tmp_path).size_bytes <= least * 1e6


@pytest.mark.slow
@settings(max_examples=5)
@given(st.floats(0.4, 3), st.sampled_from(["int4", "int8", "float16"]))
def test_a_plan_uses_its_budget_and_no_more(megabytes, quantization):
    teacher = large_teacher()
    shape = Shrinking(teacher, (X, Y, None, None), megabytes, quantization).shape
    tokens = {"vocabulary_size": shape.tokenizer.vocabulary_size}
    config = student_config(teacher.config, shape.overrides | tokens, keeps_heads=True)
    assert 0.95 < FileSize(teacher, shape.tokenizer, quantization)(config) / 1e6 / megabytes <= 1
    assert config.hidden_dim < teacher.config.hidden_dim


@functools.cache
def large_teacher():
    return tiny_model(hidden_dim=768, num_heads=12, intermediate_dim=1024, num_layers=3)


@given(st.integers(0, 1000))
def test_carried_over_familiarity_turns_away_the_same_texts(seed):
    random = np.random.default_rng(seed)
    distances = familiarity.distance_quantiles(random.uniform(0.2, 0.9, 200))
    known, theirs = familiarity.Familiarity(None, distances, None), random.uniform(0.1, 1.3, 500)
    ours = 0.7 * theirs**1.5 + 0.1  # Another scale, but the same order.
    found = np.interp(ours, familiarity.carried_over(known, theirs, ours), familiarity.SHARES)
    wanted = np.interp(theirs, distances, familiarity.SHARES)
    assert np.mean((found < 0.05) != (wanted < 0.05)) <= 0.01


def test_bad_arguments_are_refused_before_any_work():
    teacher = tiny_model()
    for model, x, changes, message in [
        (tiny_model("masked_lm"), X, {}, "`shrink` serves"),
        (tiny_model(num_decoder_layers=1), X, {}, "encoder-decoder"),
        (tiny_model(tokenizer=None), X, {}, "no tokenizer"),
        (teacher, [], {}, "no examples"),
        (teacher, teacher.tokenizer(X), {}, "not token ids"),
        (teacher, X, {"y": Y[:3]}, "one for each input"),
        (teacher, X, {"y": ["maybe"] * len(X)}, "maybe"),
        (teacher, X, {"megabytes": float("nan")}, "megabytes"),
        (teacher, X, {"quantization": "int2"}, "quantization"),
        (teacher, X, {"steps": 0}, "steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            shrink(model, x, **{"megabytes": 1} | changes)
    with pytest.raises(OSError, match="is a file"):
        shrink(teacher, [], megabytes=1, checkpoint_dir=__file__)
