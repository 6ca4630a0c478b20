"""The best valid sequence, in NumPy and in a graph, against a search of every sequence."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert_blocks.text.tag_grammar import TagGrammar
from keras_bert_blocks.graph_tokenizer import arrays
from keras_bert_blocks.graph_tokenizer.tag_paths import best_tags
from keras_bert_blocks.graph_tokenizer.to_tensorflow import compute

#: Labels, and a pattern for their valid sequences, written with nothing between the tags.
SCHEMES = {
    "O B-x I-x B-y I-y": "(O|B-x(I-x)*|B-y(I-y)*)*",
    "O B-x I-x E-x S-x B-y": "(O|S-x|B-x(I-x)*E-x|B-y)*",
    "B M E S": "(S|BM*E)*",
    "O I-x B-x I-y": ".*",  # IOB1
    "NOUN VERB": ".*",
}


def by_search(scheme, logits):
    names = scheme.split()
    paths = itertools.product(range(len(names)), repeat=len(logits))
    valid = (
        path for path in paths if re.fullmatch(SCHEMES[scheme], "".join(names[n] for n in path))
    )
    return list(max(valid, key=lambda path: sum(logits[row, tag] for row, tag in enumerate(path))))


def random_logits(scheme, words, seed):
    return np.random.default_rng(seed).normal(size=(words, len(scheme.split()))).astype("float32")


@given(st.sampled_from(list(SCHEMES)), st.integers(0, 4), st.integers(0, 1000))
def test_numpy_finds_the_best_valid_sequence(scheme, words, seed):
    logits = random_logits(scheme, words, seed)
    assert TagGrammar(scheme.split()).best_tags(logits).tolist() == by_search(scheme, logits)


@pytest.mark.parametrize("scheme", list(SCHEMES)[:3])
@pytest.mark.parametrize("sizes", [[3, 0, 4, 1, 2, 0], [0], [1]])
def test_a_graph_decodes_each_text_of_a_batch_by_itself(scheme, sizes):
    logits = random_logits(scheme, 1 + sum(sizes), 3)
    texts = np.r_[0, np.repeat(range(len(sizes)), sizes)]
    inputs = map(arrays.as_array, (logits, texts.astype("int32"), len(sizes)))
    (found,) = compute([best_tags(TagGrammar(scheme.split()), *inputs)], {})
    parts = np.split(logits[1:], np.cumsum(sizes)[:-1])
    assert found.numpy()[1:].tolist() == [tag for part in parts for tag in by_search(scheme, part)]


def test_a_long_text_keeps_small_differences():
    logits = np.tile(np.float32([[0, 900, 900.01], [900, 0, 0]]), (1000, 1))
    logits[-2] = [900.01, 900, 901]
    tags = TagGrammar(["O", "B-x", "I-x"]).best_tags(logits)
    assert tags.tolist() == [1, 0] * 999 + [0, 0]
