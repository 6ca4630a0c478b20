"""Which ids new characters take, and how that is repeated on a fresh tokenizer."""

import functools
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bert_blocks.text.new_characters import with_characters_of
from bert_blocks.text.pruning import VocabularyRanking
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.models.vocabulary import what_was_learnt, with_learnt

pytestmark = pytest.mark.filterwarnings("ignore:.*(cannot read|vocabulary lacks)")

TEXTS = ["Where is my parcel?", "I want my money back.", "no thanks"]
KINDS = ["bert-tiny", "albert-base"]


@functools.cache
def full(preset):
    """A vocabulary of 600 pieces that text does give, so it can spare only its rarest six."""
    return VocabularyRanking(Tokenizer.from_pretrained(preset), TEXTS, fewest_texts=1).keep(600)[0]


def ids(tokenizer, texts):
    return tokenizer(texts)["token_ids"].tolist()


@pytest.mark.parametrize("preset", KINDS)
@settings(max_examples=8)
@example(["ƍ👎", "⟿🏽", "鱻👍😀"])  # One character more than there is room for.
@given(st.lists(st.text("no ƍ鱻👍👎😀🏽⟿\u200d\ufe0f\x01\ud83d", max_size=8), max_size=6))
def test_the_order_and_a_second_call_do_not_matter(preset, more):
    tokenizer, learnt = with_characters_of(full(preset), TEXTS + more, 600)
    assert len(learnt) <= 6
    assert tokenizer.vocabulary_size == 600
    assert ids(tokenizer, TEXTS) == ids(full(preset), TEXTS)
    assert with_characters_of(full(preset), (TEXTS + more)[::-1], 600)[1] == learnt
    assert with_characters_of(tokenizer, TEXTS + more, 600)[0] is tokenizer


@pytest.mark.parametrize("preset", KINDS)
def test_the_commonest_characters_get_the_room_and_the_rest_are_named(preset):
    with pytest.warns(UserWarning, match="cannot tell them apart: 😀 😁"):
        _, learnt = with_characters_of(full(preset), ["😀😁", *["😂😃😄😅😆😇"] * 2], 600)
    assert set(learnt.values()) == set("😂😃😄😅😆😇")


@pytest.mark.parametrize("preset", KINDS)
def test_the_rarest_pieces_stay_if_the_training_text_has_them(preset):
    old, emoji = full(preset), "😂😃😄😅😆😇"
    pieces = [old.decode([number]).lstrip("#") for number in range(600)]
    words = [start + piece for piece in pieces if piece.isalpha() for start in ("", "q")]
    careless, _ = with_characters_of(old, [emoji], 600)
    displaced = [word for word in words if careless.tokenize(word) != old.tokenize(word)]
    assert displaced
    assert careless.unknown_token_id not in careless(displaced)["token_ids"]
    careful, learnt = with_characters_of(old, [emoji, *displaced], 600)
    assert set(learnt.values()) == set(emoji)
    assert ids(careful, displaced) == ids(old, displaced)


@pytest.mark.parametrize("preset", KINDS)
def test_what_was_learnt_can_be_repeated(preset):
    texts = ["no👎", "😀where👍 straƍe"]
    trained, _ = with_characters_of(full(preset), ["👍 👎 straƍe"], 600)
    learnt = json.loads(json.dumps(what_was_learnt(trained)))
    trained_otherwise, _ = with_characters_of(full(preset), ["👎"], 600)
    for other in (full(preset), trained_otherwise):
        assert ids(with_learnt(other, learnt), texts) == ids(trained, texts) != ids(other, texts)
    assert with_learnt(trained, learnt) is trained
    assert what_was_learnt(full(preset)) is None
