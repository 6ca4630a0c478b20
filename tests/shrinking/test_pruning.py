"""`make_student(texts=..., tokenizer=...)`, and distilling such a student."""

import itertools
import json

import keras
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from bert_blocks.batches.rows import MemoryBatcher, MixedBatcher, Rows
from bert_blocks.text.pruning import VocabularyRanking
from keras_bert_blocks import Distiller, load_tflite, make_student
from keras_bert_blocks.shrinking.pruning import DenseSample, most_predictive
from keras_bert_blocks.shrinking.student import SELECTIONS
from tests.helpers import FIXTURES, XLNET, assert_close, examples, tiny_model, to_numpy
from tests.sweeps import sweep

TEXTS = examples("regression", 120)[0]


def outputs(model, texts):
    """Without `predict`, which would trace the network."""
    return model(model.tokenizer(texts))


def states(model, texts):
    inputs = model.tokenizer(texts)
    found = to_numpy(model.encoder(inputs, return_hidden_states=True)["hidden_states"])
    return [each[np.asarray(inputs["padding_mask"]) > 0] for each in found]


@given(st.integers(0, 1000), st.sampled_from([1, 3]))
def test_the_features_behind_the_targets_are_found_among_copies_and_noise(seed, size):
    random = np.random.default_rng(seed)
    groups = random.normal(size=(8, 400, size))
    first, second, copy = random.permutation(8)[:3]
    groups[copy] = groups[first] + 0.3 * random.normal(size=(400, size))
    # By itself, the copy says more about the targets than the second does.
    targets = np.hstack([2 * groups[first], groups[second]])
    found = most_predictive(
        [DenseSample(np.hstack(groups), targets, np.zeros((8 * size, 2 * size)))], 2, size
    )
    assert found.tolist() == [size * g + n for g in sorted([first, second]) for n in range(size)]


@pytest.mark.parametrize("family", [{}, {"pre_norm": True}, {"sharing": "all", "embedding_dim": 4}])
def test_dead_heads_and_units_go_first_and_cost_nothing(family):
    teacher = tiny_model(num_heads=4, **family)
    for number, block in enumerate(teacher.encoder.transformer.blocks):
        for layer, dead in [
            (block.attention.output_dense, np.r_[0:4, 8:12] + 4 * number),
            (block.feed_forward.output_dense, np.arange(number, 32, 2)),
        ]:
            kernel = layer.kernel.numpy()
            kernel[dead] = 0
            layer.kernel.assign(kernel)
    student = make_student(teacher, [0, 1], texts=TEXTS, num_heads=2, intermediate_dim=16)
    assert (student.config.num_heads, student.config.head_dim) == (2, 4)
    unseen = ["ann lives in rome", "who is bob ?"]
    assert_close(outputs(student, unseen), outputs(teacher, unseen), 1e-3)


def test_idle_layers_go_first():
    teacher = tiny_model(num_layers=4)
    for block in teacher.encoder.transformer.blocks[::3]:
        for layer in (block.attention.output_dense, block.feed_forward.output_dense):
            layer.kernel.assign(layer.kernel * 0)
    student = make_student(teacher, texts=TEXTS)
    assert_close(outputs(student, TEXTS), outputs(teacher, TEXTS), 1e-3)


@pytest.mark.parametrize("sharing", ["none", "feed_forward"])
def test_a_student_chosen_by_texts_starts_far_closer_than_a_corner(sharing):
    teacher = tiny_model(num_layers=4, num_heads=4, hidden_dim=32, sharing=sharing)
    unseen, errors = examples("regression", 40, seed=1)[0], []
    wanted = states(teacher, unseen)[-1]
    for texts in (None, TEXTS):
        student = make_student(teacher, texts=texts, hidden_dim=24)
        channels = SELECTIONS[student].channels if texts else slice(24)
        errors.append(np.mean((states(student, unseen)[-1] - wanted[:, channels]) ** 2))
    assert errors[1] < errors[0] / 5


@pytest.mark.parametrize(
    "task", sweep(["masked_lm", "token_classification", "regression"], quick=["masked_lm"])
)
def test_a_pruned_vocabulary_changes_nothing_for_the_words_it_keeps(task):
    family = {"token_classification": XLNET, "regression": {"bottleneck_dim": 8}}.get(task, {})
    teacher = tiny_model(task, **family)
    ranking = VocabularyRanking(teacher.tokenizer, TEXTS[:9])
    tokenizer, ids = ranking.keep(ranking.used)
    assert len(ids) < teacher.config.vocabulary_size
    student = make_student(teacher, [0, 1], texts=TEXTS[:9], tokenizer=tokenizer)
    wanted = teacher.predict(TEXTS[:9], verbose=0)
    wanted = wanted[..., ids] if task == "masked_lm" else wanted
    assert_close(student.predict(TEXTS[:9], verbose=0), wanted, 1e-4)
    logs = Distiller(teacher, student).evaluate(TEXTS[:9], verbose=0, return_dict=True)
    assert [logs["soft_loss"], logs["hidden_loss"]] == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.slow
def test_the_terms_for_intents_slots_and_inner_states():
    teacher = tiny_model("intent_slots", num_layers=4, initializer_range=0.5)
    x, y = examples("intent_slots", 7)
    student = make_student(teacher, [0, 1, 3], texts=x, hidden_dim=8)
    logs = Distiller(teacher, student).evaluate(x, y, 3, 0, return_dict=True)

    texts, kept = list(map(" ".join, x)), SELECTIONS[student]
    inputs = teacher.tokenizer(texts)
    logits = [to_numpy(model(inputs)) for model in (teacher, student)]

    def divergence(name, rows):
        wanted, found = (torch.tensor(each[name][rows]) / 2 for each in logits)
        found, wanted = found.log_softmax(-1), wanted.softmax(-1)
        return 4 * functional.kl_div(found, wanted, reduction="batchmean").item()

    distances, theirs = [], states(teacher, texts)
    for ours, number in zip(states(student, texts)[1:], [1, 3, 4], strict=True):
        wanted, (mean, spread) = theirs[number][:, kept.channels], (kept.means, kept.spreads)
        assert_close(mean[len(distances)], wanted.mean(axis=0), 1e-4)
        pair = [torch.tensor((a - wanted.mean(0)) / spread[len(distances)]) for a in (wanted, ours)]
        distances.append(1 - functional.cosine_similarity(*pair).mean().item())
    own = student.evaluate(x, y, verbose=0, return_dict=True)
    terms = {
        "soft_loss": divergence("intent_logits", slice(None)),
        "hard_loss": own["intent_loss"],
        "slot_soft_loss": divergence("slot_logits", np.asarray(inputs["padding_mask"]) > 0),
        "slot_hard_loss": own["slot_loss"],
        "hidden_loss": np.mean(distances),
    }
    terms["loss"] = np.dot(list(terms.values()), [1, 0.5, 1, 0.5, 2])
    assert {name: logs[name] for name in terms} == pytest.approx(terms, abs=1e-4)


@pytest.mark.slow
def test_a_tagger_learns_at_words_and_from_targets_where_its_teacher_is_wrong():
    teacher, (x, y) = tiny_model("token_classification"), examples("token_classification", 7)
    x = [[*words[:-1], "london"] for words in x]  # A word of several tokens.
    student = make_student(teacher, texts=x)
    distiller = Distiller(teacher, student)
    wanted, found = (
        torch.tensor(np.concatenate([logits[1 : len(words) + 1] for logits, words in pairs]))
        for pairs in (zip(m.predict(x, verbose=0), x, strict=True) for m in (teacher, student))
    )
    soft = functional.kl_div((found / 2).log_softmax(1), (wanted / 2).softmax(1), reduction="none")
    tags = torch.tensor([teacher.labels.index(tag) for row in y for tag in row])
    hard, soft = functional.cross_entropy(found, tags, reduction="none"), 4 * soft.sum(1)
    is_right = wanted.argmax(1) == tags
    assert 0 < is_right.sum() < len(tags)
    for targets, losses in [(None, soft), (y, torch.where(is_right, soft, hard))]:
        logs = distiller.evaluate(x, targets, verbose=0, return_dict=True)
        assert logs["soft_loss"] == pytest.approx(losses.mean().item(), abs=1e-4)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 8), st.integers(0, 9))
def test_a_mixed_pass_has_every_example_once(labelled, unlabelled, batch_size, number):
    parts = [Rows(np.arange(count)) for count in (labelled, unlabelled)]
    mixed = MixedBatcher(*(MemoryBatcher(x, "shuffled", batch_size, None) for x in parts), None)
    batches = list(mixed.one_pass(number))
    assert len(batches) == mixed.steps()
    assert batches[0].rows is parts[0]
    for rows in parts:
        drawn = itertools.chain(*(batch.indices for batch in batches if batch.rows is rows))
        assert sorted(drawn) == list(range(len(rows)))


def test_pruned_heads_and_int4_of_format_2_still_open(tmp_path):
    folder = FIXTURES / "format_2"
    texts, wanted = zip(*json.loads((folder / "pruned.json").read_text()).items(), strict=True)
    model = keras.saving.load_model(folder / "pruned.keras")
    assert_close(model.predict(list(texts), verbose=0)[:, 0], np.array(wanted), 1e-4)
    assert_close(
        load_tflite(folder / "pruned.tflite").predict(list(texts))[:, 0], np.array(wanted), 0.05
    )
    with pytest.raises(ValueError, match="pruned heads"):
        model.save_pretrained(tmp_path)


def test_what_cannot_be_chosen_by_texts():
    for teacher, settings, message in [
        (tiny_model(num_decoder_layers=1), {"texts": TEXTS}, "encoder-decoder"),
        (tiny_model(), {"texts": []}, "`texts` is empty"),
        (tiny_model(), {"texts": TEXTS, "head_dim": 4}, "`head_dim` stays 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_student(teacher, **settings)
