"""Which decoding a tagger gets, and what an automatic fit teaches it from a few examples."""

import warnings

import pytest

from bert_blocks.files.examples import Examples
from keras_bert_blocks import build_bert
from tests.helpers import tiny_model


def test_only_a_new_head_changes_its_decoding():
    earlier = tiny_model("token_classification", num_layers=1, decoding="independent")
    assert build_bert(earlier, task="auto").options["decoding"] == "independent"
    with pytest.warns(UserWarning, match="head on .* is new"):
        new = build_bert(earlier, task="auto", labels=["O", "B-x", "I-x"])
    assert new.options["decoding"] == "sequence"


def test_iob1_data_is_not_held_to_iob2():
    task = tiny_model("token_classification", num_layers=1).text_task
    for first, decoding in [("B-PER", "sequence"), ("I-PER", "independent")]:
        rows = task.rows([["ann", "bob"]] * 12, [[first, "B-PER"]] * 12, None, None, "fit")
        task.note_targets(rows.truth)
        assert task.options["decoding"] == decoding


def test_lists_that_cannot_be_used_are_named():
    with pytest.warns(UserWarning, match="listed for 'PERS' are not used"):
        tiny_model("token_classification", num_layers=1, values={"PERS": ["ann"]})
    with pytest.raises(ValueError, match="describe slots"):
        tiny_model(num_layers=1, synonyms={"a": "b"})


@pytest.mark.slow
def test_listed_values_are_learnt_and_a_slot_may_have_one_example():
    """No example has a second word in a city, so only the list can teach one."""
    texts = ["ann lives in rome", "the film is in rome", "in rome the plot is dull", "a good film"]
    spans = [[(text.find("rome"), text.find("rome") + 4, "LOC")] for text in texts[:3]] + [[]]
    spans[0].append((0, 3, "PER"))
    model = tiny_model("token_classification", num_layers=1, hidden_dim=32, dropout=0)
    model.compile(learning_rate=5e-3)  # Its weights are random.
    lists = {"values": {"LOC": ["great paris"]}, "synonyms": {"Great Paris": "Paris"}}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.fit(Examples(texts, spans, None, model.task, **lists), epochs="auto", verbose=0)
    found = [(x.label, x.text, x.value) for x in model.tag("ann lives in great paris")]
    assert found == [("PER", "ann", "ann"), ("LOC", "great paris", "Paris")]
