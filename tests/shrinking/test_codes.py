"""Models whose token table is quantized: when `shrink` plans one, and what can be done with it."""

import functools
import itertools

import keras
import numpy as np
import pytest
import transformers

from keras_bert_blocks import (
    BertConfig,
    Tokenizer,
    build_bert,
    export_tflite,
    load_tflite,
    make_student,
    shrink,
)
from keras_bert_blocks.export.tflite.size import FileSize
from keras_bert_blocks.shrinking.shrink import Shrinking
from tests.helpers import assert_close, examples, tiny_model

X, Y = examples("classification", 24)
pytestmark = pytest.mark.filterwarnings("ignore:Shrinking cost", "ignore:.* is new")


@functools.cache
def teacher(**sizes):
    """Random weights, with BERT's vocabulary."""
    keras.utils.set_random_seed(0)
    sizes = {"hidden_dim": 192, "num_heads": 6, "num_layers": 2, "intermediate_dim": 512} | sizes
    config, tokenizer = BertConfig(max_sequence_length=32, **sizes), english()
    return build_bert(config, task="classification", labels=sorted(set(Y)), tokenizer=tokenizer)


@functools.cache
def english():
    return Tokenizer.from_pretrained("bert-tiny")


def planned(model, megabytes, texts=X):
    return Shrinking(model, (texts, None, None, None), megabytes, "int4").shape


@pytest.fixture(scope="module")
def coded():
    return make_student(tiny_model(), [0, 1], token_codes=8, refined_tokens=30)


def table(model):
    return model.encoder.embeddings.token_embedding.embeddings


@pytest.mark.slow
def test_codes_compute_what_their_plain_table_does_in_every_copy(coded, tmp_path):
    tokens = coded.tokenizer(X)
    wanted = coded(tokens)
    assert coded.encoder.count_params() == coded.config.count_params()
    assert 0 < np.abs(table(coded) - table(tiny_model())).mean() < 0.02
    coded.save(tmp_path / "coded.keras")
    coded.save_pretrained(tmp_path / "folder")
    for copy, codes in [
        (keras.saving.load_model(tmp_path / "coded.keras"), 8),
        (build_bert(tmp_path / "coded.keras", task="auto"), 8),
        (make_student(coded, [0, 1]), 8),
        (build_bert(coded, task="auto", token_codes=None), None),
        (build_bert(coded, task="auto", add_tokens=["superb"]), None),
        (build_bert(tmp_path / "folder", task="auto"), None),
    ]:
        assert copy.config.token_codes == codes
        assert_close(copy(tokens), wanted)
    theirs = transformers.AutoModel.from_pretrained(tmp_path / "folder").get_input_embeddings()
    assert_close(theirs.weight.detach().numpy(), table(coded), 0)


def test_build_bert_quantizes_a_plain_table(coded):
    direct = build_bert(tiny_model(), task="auto", token_codes=8, refined_tokens=30)
    assert_close(table(direct), table(coded), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "megabytes"), [({"embedding_dim": 128}, 1), ({}, 3.5)], ids=["narrow", "roomy"]
)
def test_a_plan_does_without_codes_where_they_would_not_pay(sizes, megabytes):
    assert planned(teacher(**sizes), megabytes).overrides["token_codes"] is None


@pytest.mark.slow
@pytest.mark.parametrize("megabytes", [0.5, 1.2])
def test_one_row_does_not_put_its_rare_words_into_the_file(megabytes):
    texts = [*X, "my sister has hepatitis, hepatitis and schizophrenia"]
    usual, told, told_twice = (
        planned(teacher(), megabytes, rows).tokenizer.backend.get_vocab().keys()
        for rows in (X, texts, [*texts, "it is hepatitis"])
    )
    assert {"hepatitis", "schizophrenia"}.isdisjoint(told)
    assert len(told ^ usual) < 0.02 * len(usual)
    assert "hepatitis" in told_twice


@pytest.mark.slow
def test_a_question_and_its_answer_are_one_row():
    embedder = build_bert(teacher(), task="embedding")
    pairs = [*itertools.pairwise(X), ("Do you treat hepatitis?", "Yes, we treat hepatitis.")]
    assert planned(embedder, 0.6, pairs).tokenizer.token_to_id("hepatitis") is None


@pytest.mark.slow
def test_a_small_file_keeps_most_words_in_its_budget_and_gives_the_models_scores(tmp_path):
    small = shrink(teacher(), X, Y, megabytes=2, steps=2, verbose=0)
    assert small.config.token_codes
    assert small.tokenizer.tokenize("humid broccoli motel") == english().tokenize(
        "humid broccoli motel"
    )
    report = export_tflite(small, tmp_path / "small.tflite")
    bound = FileSize(small, small.tokenizer, "int4")(small.config)
    assert 0.97 * 2e6 < report.size_bytes <= bound <= 2e6
    texts = [*X, "How humid is Reykjavik?"]
    ours, shipped = (
        [x.score for x in m.classify(texts)] for m in (small, load_tflite(report.path))
    )
    assert shipped == pytest.approx(ours, abs=0.005)
