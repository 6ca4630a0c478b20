"""Swapping values between examples, and the lists and synonyms that feed it."""

import numpy as np
import pytest

from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.tasks.shared.tagged_variants import vary_tagged
from bert_blocks.text.synonyms import synonym_table, value_lists

TAGS = ["O", "B-x", "I-x"]


def variants(rows, **lists):
    """For each `(before, value, after, intent)`, the values that it gets over many passes.

    No word has four letters, so none is mistyped.
    """
    texts = ["".join(row[:3]) for row in rows]
    spans = [[(len(row[0]), len(row[0] + row[1]), "x")] for row in rows]
    rng, found = np.random.default_rng(0), [set() for _ in rows]
    for _ in range(80):
        x, y = vary_tagged((texts, spans), [row[3] for row in rows], TAGS, FitRecord(**lists), rng)
        for row, text, ((start, end, _),), values in zip(rows, x, y, found, strict=True):
            assert (text[:start], text[end:]) == (row[0], row[2])
            values.add(text[start:end])
    return found


def test_values_come_from_examples_lists_and_synonyms():
    rows = [("to ", "Rio", "?", "fly"), ("in ", "Rio", "", "sun"), ("", "San Gil", " now", "sun")]
    synonyms = synonym_table({"LA": "Los Rey", "ma": "Mom"})
    found = variants(rows, values={"x": ["Los Rey"]}, synonyms=synonyms)
    assert found == [{"Rio", "San Gil", "Los Rey", "la"}] * 3


def test_a_value_that_decides_the_intent_stays_with_it():
    rows = [("TV ", "on", "", "start"), ("TV ", "off", "", "stop"), ("fan ", "up", "", "start")]
    assert variants(rows, values={"x": ["on", "off", "out"]}) == [
        {"on", "up"},
        {"off"},
        {"on", "up"},
    ]


def test_a_value_that_touches_a_word_is_not_swapped():
    assert variants([("", "50", "mg", 0), ("", "ten", " mg", 0)]) == [{"50"}, {"ten"}]


def test_words_keep_their_tags_through_swaps_and_slips():
    x = [["please", "visit", "Greater", "London"], ["Paris", "tomorrow"], ["unusual", "tags"]]
    y = [["O", "O", "B-x", "I-x"], [1, 0], ["I-x", "O"]]
    rng, lengths, first_words = np.random.default_rng(0), set(), set()
    for _ in range(40):
        words, tags = vary_tagged((x, y), [0, 0, 0], TAGS, FitRecord(), rng)
        assert list(map(len, words)) == list(map(len, tags))
        assert tags[0] in (["O", "O", "B-x", "I-x"], ["O", "O", "B-x"])
        assert (words[2], tags[2]) == (x[2], y[2])
        lengths.add(len(words[1]))
        first_words.add(words[0][0])
    assert lengths == {2, 3} and len(first_words) > 1


def test_synonyms_ignore_case_and_spacing():
    table = synonym_table({" Big  Apple": "New York"})
    assert table == {"big apple": "New York", "new york": "New York"}


@pytest.mark.parametrize(
    ("check", "given", "message"),
    [
        (synonym_table, {"New York": ["NYC"]}, "each spelling"),
        (synonym_table, {"LA": "Los Angeles", "la": "Louisiana"}, "two values"),
        (value_lists, {"city": "Oslo"}, "must list"),
        (value_lists, {"city": ["Oslo", " "]}, "must list"),
        (value_lists, ["Oslo"], "must list"),
    ],
)
def test_bad_lists_are_refused(check, given, message):
    with pytest.raises(ValueError, match=message):
        check(given)
