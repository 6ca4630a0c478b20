import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert_blocks.text.slips import with_slips


def is_one_slip_away(word, typed):
    """Whether one letter was dropped, added or replaced, or two neighbours were swapped."""
    while word and typed and word[0] == typed[0]:
        word, typed = word[1:], typed[1:]
    swapped = word[1::-1] + word[2:]
    return word[1:] in (typed, typed[1:]) or typed[1:] == word or typed == swapped


@given(st.lists(st.text("abcdéжωक", min_size=1), min_size=1), st.integers(0, 99))
def test_each_word_is_at_most_one_slip_away_and_short_ones_stay(words, seed):
    typed = with_slips(" ".join(words), np.random.default_rng(seed), share=1).split(" ")
    for word, result in zip(words, typed, strict=True):
        assert result == word if len(word) < 4 else is_one_slip_away(word, result)


@pytest.mark.parametrize("word", ["transfer", "посылка", "नमस्ते"])
def test_a_quarter_of_the_long_words_get_a_slip_in_their_own_alphabet(word):
    typed = with_slips(f"{word} " * 2000, np.random.default_rng(0)).split()
    assert 0.21 < np.mean(np.not_equal(typed, word)) < 0.28
    assert set("".join(typed)) == set(word)


@pytest.mark.parametrize("text", ["我的银行卡还没有到", "1234567 £10,000.50", "😀😀😀😀 !!!!!", ""])
def test_numbers_signs_and_scripts_without_spaces_stay(text):
    assert with_slips(text, np.random.default_rng(0), share=1) == text
