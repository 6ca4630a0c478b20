import collections
import re

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from bert_blocks.text.pruning import VocabularyRanking
from bert_blocks.text.rewording import Rewording
from bert_blocks.text.tokenizer import Tokenizer

# Model-written. In the table, the words of a group lie close together.
GROUPS = [["rain", "snow", "humid"], ["card", "visa", "debit"], ["天气", "下雨", "气温"]]
FILLERS = [f"z{a}{b}" for a in "bcdfghjklm" for b in "aeiounprst"]
WORDS = [*(word for group in GROUPS for word in group), *FILLERS]
SCORES = [("<unk>", 0), ("▁", -1), ("ing", -2), ("好", -2)]
SCORES += [(word if not word.isascii() else f"▁{word}", -3) for word in WORDS]
SCORES += [("▁0", -9)]


def unigram():
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(SCORES, 0))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    return Tokenizer(backend)


def reworded(texts, seed=0, words=WORDS):
    table = np.random.default_rng(0).normal(size=(len(SCORES), 64))
    for start in (4, 7, 10):
        table[start : start + 3] += 3 * table[start]
    by_id = {4 + WORDS.index(word): word for word in words}
    rewording = Rewording(unigram(), lambda ids: table[list(ids)], by_id, ["ing"], (0.2, 0.4))
    return rewording(texts, np.random.default_rng(seed))


@given(st.lists(st.text()) | st.lists(st.tuples(st.text(), st.text())), st.booleans())
def test_each_text_gives_one_of_the_same_form_and_the_same_again(texts, has_words):
    results = reworded(texts, words=WORDS * has_words)
    assert list(map(type, results)) == list(map(type, texts))
    assert results == reworded(texts, words=WORDS * has_words)


@pytest.mark.parametrize(("text", "nearest"), [("rain", GROUPS[0][1:]), ("天气", GROUPS[2][1:])])
def test_a_word_most_often_gives_way_to_its_neighbours_in_the_table(text, nearest):
    counts = collections.Counter(reworded([text] * 1000))
    assert counts.most_common(1)[0][0] in nearest
    assert sum(counts[word] for word in nearest) > 100
    assert len(counts) > 100


def test_text_without_spaces_changes_by_the_tokenizers_words():
    results = reworded(["好天气好"] * 300, words=GROUPS[2])
    assert all(re.fullmatch("(好|天气|下雨|气温)+", text) for text in results)
    assert {"好下雨好", "好气温好"} <= set(results)


def test_numbers_names_and_slips():
    results = reworded(["rain: 25, Paris!"] * 500)
    parts = [re.fullmatch(r"(.+): (\d+)\D*, (\D+)!", text).groups() for text in results]
    firsts, numbers, names = map(set, zip(*parts, strict=True))
    assert len(numbers) > 50
    assert sum(bool(re.fullmatch("Z..(ing)+", name)) for name in names) > 10
    assert len(firsts & {"ran", "rin", "rai", "raain", "raiin", "rainn", "rian", "rani"}) > 2


def test_the_vocabulary_gives_words_in_the_scripts_of_the_texts():
    for texts, wanted in [(["rain ing"], WORDS[:6] + FILLERS), (["天气"], ["好", *GROUPS[2]])]:
        words, endings = VocabularyRanking(unigram(), texts).words_and_endings(1000)
        assert sorted(words.values()) == sorted(wanted)
        assert endings == ["ing"] * texts[0].isascii()
