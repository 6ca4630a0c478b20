"""Each sentence of the corpus spells out its document and its place, so pairs can be checked."""

import collections
import functools
import itertools
import string

import numpy as np
import pytest

from keras_bert_blocks import Tokenizer, pretraining_dataset
from tests.helpers import assert_close, tiny_model

LETTERS = string.ascii_lowercase
model_for = functools.cache(functools.partial(tiny_model, "pretraining", num_layers=1))


@pytest.fixture
def corpus(tmp_path):
    def sentence(document, place):
        return f"{document} {place} {'very ' * (ord(place) % 4)}good."

    documents = [" ".join(sentence(d, place) for place in LETTERS) for d in LETTERS]
    (tmp_path / "corpus.txt").write_text("\n\n".join(documents))
    return tmp_path / "corpus.txt"


def sentences_of(token_ids):
    """For each part between separators, the document and place of each sentence."""
    text = " ".join(map(model_for().tokenizer.id_to_token, token_ids[1:]))
    parts = [part.split(".")[:-1] for part in text.split("[SEP]")[:-1]]
    return [[tuple(map(LETTERS.index, s.split()[:2])) for s in part] for part in parts]


def unmasked_rows(dataset):
    for x, y, weights in dataset.as_numpy_iterator():
        for row in np.flatnonzero(x["padding_mask"].any(axis=1)):
            ids, used = x["token_ids"][row].copy(), weights["token_logits"][row] > 0
            ids[x["mask_positions"][row, used]] = y["token_logits"][row, used]
            has_label = "sentence_logits" in y and weights["sentence_logits"][row]
            length = x["padding_mask"][row].sum()
            yield ids[:length], y["sentence_logits"][row] if has_label else None


@pytest.mark.parametrize("task", ["next", pytest.param("order", marks=pytest.mark.slow)])
def test_pairs_are_balanced_and_rightly_labelled(corpus, task):
    make = functools.partial(
        pretraining_dataset, corpus, model_for(), sequence_length=32, sentence_task=task
    )
    lengths = collections.defaultdict(list)
    for ids, label in itertools.chain(*(unmasked_rows(make(seed=seed)) for seed in range(12))):
        if label is None:
            assert [len(part) for part in sentences_of(ids)] == [1]
            continue
        first, second = sentences_of(ids)[:: -1 if (task, label) == ("order", 1) else 1]
        if (task, label) == ("next", 1):
            assert first[0][0] != second[0][0]
        else:
            assert second[0] == (first[-1][0], first[-1][1] + 1)
        lengths[label].append(len(ids))
    assert len(lengths[0]) / sum(map(len, lengths.values())) == pytest.approx(0.5, abs=0.03)
    assert np.mean(lengths[0]) == pytest.approx(np.mean(lengths[1]), abs=1.5)


@pytest.mark.parametrize("task", [None, "order", "next"])
@pytest.mark.parametrize("workers", [1, 3])
def test_the_workers_see_each_sentence_once_between_them(corpus, task, workers):
    stream = pretraining_dataset(corpus, model_for(), sentence_task=task).example_stream
    found = [each for worker in range(workers) for each in stream.sequences(0, worker, workers)]
    rows = [each.tokens.token_ids for each in found]
    own = [
        sentences_of(s.tokens.token_ids)[: 1 if (task, s.label) == ("next", 1) else None]
        for s in found
    ]
    seen = [sentence for parts in own for part in parts for sentence in part]
    assert sorted(seen) == list(itertools.product(range(26), repeat=2))
    if task is None:
        assert 42 < np.mean(list(map(len, rows))) <= max(map(len, rows)) <= 48
        assert all(len({d for d, _ in part}) == 1 for ids in rows for part in sentences_of(ids))


def test_text_without_sentences_or_spaces_is_cut_and_kept(tmp_path):
    (tmp_path / "line.txt").write_text("中文" * 20_000)
    dataset = pretraining_dataset(tmp_path / "line.txt", model_for(), sentence_task="order")
    assert sum(np.sum(ids > 4) for ids, _ in unmasked_rows(dataset)) == 40_000


def test_shapes_are_static_and_seeds_decide_everything(corpus):
    def epochs(**settings):
        dataset = pretraining_dataset(corpus, model_for(), batch_size=7, **settings)
        assert dataset.element_spec[0]["token_ids"].shape == (7, 48)
        return [list(dataset.as_numpy_iterator()) for _ in range(2)]

    def rows(batches):
        return [row.tobytes() for x, _, _ in batches for row in x["token_ids"] if row.any()]

    dynamic, static = epochs(), epochs(static_masking=True)
    assert_close(dynamic, epochs(), 0)
    repeated = set(rows(dynamic[0])) & {*rows(dynamic[1]), *rows(epochs(seed=1)[0])}
    assert len(repeated) < len(rows(dynamic[0])) / 20  # A very short row has few possible masks.
    assert rows(static[0]) != rows(static[1])
    assert sorted(rows(static[0])) == sorted(rows(static[1]))


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("bert", ("token", "next")), ("albert", ("ngram", "order")), ("roberta", ("token", None))],
)
def test_each_family_defaults_to_its_own_recipe(corpus, family, recipe):
    stream = pretraining_dataset(corpus, model_for(family=family)).example_stream
    assert (stream.masker.masking, stream.cutter.task) == recipe


def test_byte_level_spaces_do_not_give_the_order_away(tmp_path):
    (tmp_path / "c.txt").write_text("We left. We slept.\n\n" * 20)
    tokenizer = Tokenizer.train(tmp_path / "c.txt", kind="bpe", vocabulary_size=265)
    model = model_for(tokenizer=tokenizer, vocabulary_size=265, sentence_task="order")
    sequences = pretraining_dataset(tmp_path / "c.txt", model).example_stream.sequences(0)
    assert len({int(each.tokens.token_ids[1]) for each in sequences}) == 1


def test_listed_phrases_are_masked_whole(corpus):
    dataset = pretraining_dataset(corpus, model_for(), phrases=["good."])
    targets = np.concatenate([y["token_logits"].ravel() for _, y, _ in dataset.as_numpy_iterator()])
    good, stop = (
        np.flatnonzero(targets == model_for().tokenizer.token_to_id(t)) for t in ("good", ".")
    )
    assert len(good) > 20
    assert np.array_equal(good + 1, stop)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("a film. " * 9000, {}, "holds only one"),
        ("Ωμέγα ψυχή. Ωμέγα ψυχή.\n\nΩμέγα", {}, "vocabulary does not fit"),
        ("a", {"sequence_length": 49}, "at most 48"),
        ("a", {"masking": "words"}, "Did you mean 'word'"),
        ("a b", {"segmenter": lambda text: ["c"], "sentence_task": None}, "unchanged and in order"),
    ],
    ids=range(5),
)
def test_bad_input(tmp_path, text, settings, message):
    (tmp_path / "corpus.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        pretraining_dataset(tmp_path / "corpus.txt", model_for(), **settings)


def test_a_model_that_does_not_fit(corpus):
    with pytest.raises(ValueError, match="Received: classification"):
        pretraining_dataset(corpus, tiny_model())
    with pytest.raises(ValueError, match="no sentence head"):
        pretraining_dataset(corpus, model_for(family="roberta"), sentence_task="next")
