import bisect
import functools
import json
import string
from pathlib import Path

import keras
import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models, pre_tokenizers, processors

from bert_blocks.text.new_characters import with_characters_of
from bert_blocks.text.pruning import VocabularyRanking
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks import BertConfig, build_bert
from keras_bert_blocks.graph_tokenizer import TokenizerLayer

AWKWARD = json.loads((Path(__file__).parents[1] / "fixtures/awkward_strings.json").read_bytes())
AWKWARD = [text for text in AWKWARD if len(text) < 200]
TEXTS = [
    "My card has not arrived, and it was ordered 12 days ago.",
    "Why was I charged for the transfer to the Café?",
    "How do I change the number that is shown with my account?",
]
UNSEEN = ["Unbelievably, the “naïve” zebras owe €5!", "<mask> [MASK] <e1> Привет 中文", ""]
KINDS = ["bert-tiny", "albert-base", "roberta-base"]
pretrained = functools.cache(Tokenizer.from_pretrained)


@functools.cache
def ranked(preset):
    return VocabularyRanking(pretrained(preset), TEXTS)


@functools.cache
def small(preset):
    """A real vocabulary of several scripts, with an added token, that is quick to rank."""
    tokenizer, _ = VocabularyRanking(pretrained(preset), AWKWARD + TEXTS).keep(2500)
    tokenizer.backend.add_tokens(["<e1>"])
    return tokenizer.limited(300, "tail")


def unknown(tokenizer, text):
    return tokenizer.tokenize(text).count(tokenizer.special_tokens["unk"])


def wordpiece(pieces):
    vocabulary = {name: index for index, name in enumerate([*pieces, "[UNK]", "[CLS]", "[SEP]"])}
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    ends = processors.BertProcessing(("[SEP]", len(pieces) + 2), ("[CLS]", len(pieces) + 1))
    backend.post_processor = processors.Sequence([ends])
    return Tokenizer(backend)


@pytest.mark.parametrize("preset", [*KINDS, "bert-base-cased"])
@settings(max_examples=12)
@given(st.lists(st.sampled_from(AWKWARD) | st.text(), max_size=6), st.floats(0, 1))
def test_what_holds_at_every_size(preset, texts, fraction):
    whole, texts = small(preset), [*texts, "a film"]
    texts += [f"{text} 1" for text in texts]  # What only one text has need not be kept.
    ranking = VocabularyRanking(whole, iter(texts))
    assert ranking.fewest <= ranking.used <= ranking.useful <= whole.vocabulary_size
    between = ranking.fewest + int(fraction * (ranking.useful - ranking.fewest))
    for size in (ranking.fewest, ranking.used, between):
        tokenizer, old_ids = ranking.keep(size)
        assert tokenizer.vocabulary_size == len(old_ids) == size
        assert (np.diff(old_ids) > 0).all()
        names = list(map(tokenizer.id_to_token, range(size)))
        assert names == list(map(whole.id_to_token, old_ids))
        for text in [*texts, string.printable]:
            assert unknown(tokenizer, text) <= unknown(whole, text)
        if size >= ranking.used:
            pairs = [(text, "<e1>") for text in texts]
            ids = tokenizer(pairs)["token_ids"]
            np.testing.assert_array_equal(old_ids[ids], whole(pairs)["token_ids"])
            assert tokenizer.decode(ids) == whole.decode(old_ids[ids])


@pytest.mark.parametrize(
    "preset", [KINDS[0], *(pytest.param(name, marks=pytest.mark.slow) for name in KINDS[1:])]
)
def test_the_result_is_an_ordinary_tokenizer(preset, tmp_path):
    tokenizer, _ = VocabularyRanking(small(preset), TEXTS).keep(600)
    assert (tokenizer.max_length, tokenizer.keep) == (300, "tail")
    assert tokenizer.special_tokens == small(preset).special_tokens
    texts = TEXTS + UNSEEN
    expected = tokenizer(texts)["token_ids"]
    pretrained(preset).save_pretrained(tmp_path)  # Its ids must not come back.
    tokenizer.save_pretrained(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    np.testing.assert_array_equal(theirs(texts, padding=True)["input_ids"], expected)
    for other in (
        Tokenizer.from_pretrained(tmp_path),
        Tokenizer.from_json(tokenizer.to_json()),
        TokenizerLayer(tokenizer),
    ):
        np.testing.assert_array_equal(other(texts)["token_ids"], expected)


def test_a_model_keeps_it(tmp_path):
    tokenizer, _ = ranked("bert-tiny").keep(300)
    shape = {"num_layers": 1, "hidden_dim": 8, "num_heads": 1, "intermediate_dim": 8}
    config = BertConfig(vocabulary_size=300, **shape)
    model = build_bert(config, task="classification", labels=2, tokenizer=tokenizer)
    model.save(tmp_path / "model.keras")
    model.save_pretrained(tmp_path / "folder")
    expected = tokenizer(UNSEEN)["token_ids"]
    ours = keras.saving.load_model(tmp_path / "model.keras").tokenizer
    np.testing.assert_array_equal(ours(UNSEEN)["token_ids"], expected)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "folder")
    np.testing.assert_array_equal(theirs(UNSEEN, padding=True)["input_ids"], expected)


@pytest.mark.parametrize("preset", KINDS)
def test_unseen_words_split_into_more_than_letters(preset):
    tokenizer, _ = ranked(preset).keep(2000)
    text = "Unbelievably, the government is still rebuilding those schools"
    assert len(tokenizer.tokenize(text)) < len(text) / 2.5
    assert unknown(tokenizer, UNSEEN[0]) <= unknown(pretrained(preset), UNSEEN[0])


def test_other_scripts_and_unreachable_pieces_come_last():
    ranking, whole = ranked("bert-tiny"), pretrained("bert-tiny")
    kept = ranking.keep(ranking.useful)[0].backend.get_vocab().keys()
    assert not kept & {"[unused0]", "##,", "中", "д", "##ов"}
    assert {name for name in whole.backend.get_vocab() if name.isascii() and name.isalnum()} < kept
    assert ranking.keep(10**6)[0].to_json() == whole.to_json()


def test_the_language_of_the_texts_comes_before_others_of_its_script():
    english, finnish = ["thinking", "nothing", "within"], ["kaukana", "kukkula", "aukko"]
    tokenizer = wordpiece([*string.ascii_lowercase, "laukku", "things", *english, *finnish])
    for texts, wanted, unwanted in [(english, "things", "laukku"), (finnish, "laukku", "things")]:
        ranking = VocabularyRanking(tokenizer, [*texts, " ".join(texts)])
        kept = ranking.keep(ranking.used + 1)[0].backend.get_vocab()
        assert wanted in kept
        assert unwanted not in kept


def test_a_word_stays_whole_if_its_characters_have_no_pieces():
    tokenizer = wordpiece(["a", "##b", "##c", "ab", "##cé", "abb"])
    ranking = VocabularyRanking(tokenizer, ["abcé abb", "abb abcé"])
    assert ranking.keep(ranking.fewest)[0].tokenize("abcé abb") == ["ab", "##cé", "ab", "##b"]


@pytest.mark.parametrize(
    ("preset", "usual", "secret"),
    [
        ("bert-tiny", TEXTS, "hepatitis"),
        ("albert-base", TEXTS, "hepatitis"),
        ("bert-base-chinese", ["我的卡还没有到", "我的卡在哪里"], "癌"),
    ],
)
def test_a_word_of_one_row_has_the_place_that_it_would_have_had_anyway(preset, usual, secret):
    whole = pretrained(preset)
    (index,) = next(whole.split([secret]))[0].token_ids

    def place(rows):
        ranking = VocabularyRanking(whole, rows)
        sizes = range(ranking.fewest, whole.vocabulary_size)
        return sizes[bisect.bisect(sizes, False, key=lambda n: index in ranking.old_ids(n))]

    untold, twice = place(usual), [f"{secret} {secret}", f"a {secret}?"]
    assert untold > 1000
    assert place([*usual, twice[0], f" {twice[0].upper()}!"]) == pytest.approx(untold, rel=0.05)
    assert place([*zip(usual, usual, strict=True), tuple(twice)]) == pytest.approx(untold, rel=0.05)
    assert place([*usual, *twice]) < 200


def test_an_ideograph_that_fit_has_learnt_from_one_row_is_in_no_vocabulary():
    texts = [*TEXTS, "my sister has 癌", "a 猫", "the 猫"]
    tokenizer, _ = with_characters_of(pretrained("bert-tiny"), texts, 30522)
    assert set(tokenizer.learnt_tokens) == {"癌", "猫"}
    for rows in (texts, texts[-2:]):
        largest = VocabularyRanking(tokenizer, rows).keep(10**6)[0]
        assert set(largest.learnt_tokens) == {"猫"}
        assert "癌" not in largest.to_json()


def test_coverage_foretells_new_text(data_dir):
    sentences = (data_dir / "sst2/train.tsv").read_text("utf-8").splitlines()
    whole = pretrained("bert-tiny")
    ranking = VocabularyRanking(whole, sentences[1:2000:2])
    new = np.concatenate([tokens.token_ids for (tokens,) in whole.split(sentences[2:2000:2])])
    for size in (1000, 4000, 12000):
        found = np.isin(new, ranking.keep(size)[1]).mean()
        assert ranking.coverage(size) == pytest.approx(found, abs=0.03)
    assert ranking.coverage(ranking.useful) == pytest.approx(1)


def test_bad_input():
    ranking = ranked("bert-tiny")
    for call in (ranking.keep, ranking.coverage):
        with pytest.raises(ValueError, match=f"smallest that can has {ranking.fewest}"):
            call(ranking.fewest - 1)
    with pytest.raises(ValueError, match="no text"):
        VocabularyRanking(wordpiece(["a"]), ["", " "])
    words = tokenizers.Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    with pytest.raises(ValueError, match="WordLevel"):
        VocabularyRanking(Tokenizer(words), ["a"])


@pytest.mark.parametrize("preset", ["bert-tiny", "albert-base"])
def test_a_pruned_vocabulary_keeps_learnt_characters_and_parts_dropped_symbols(preset):
    published = Tokenizer.from_pretrained(preset)
    tokenizer, _ = with_characters_of(published, ["yes👍", "no👎"], published.vocabulary_size)
    ranking = VocabularyRanking(tokenizer, ["no thanks", "yes please", "no thanks, yes please"])
    small, _ = ranking.keep(ranking.used)
    assert small.tokenize("no👎 yes👍") == tokenizer.tokenize("no👎 yes👍")
    assert set(map(small.id_to_token, small.added_token_ids)) == {"👍", "👎"}
    assert small.token_to_id("→") is None
    first, *_, last = small.tokenize("no→yes")
    assert [first, last] == small.tokenize("no yes")
