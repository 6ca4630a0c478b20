import json
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from bert_blocks.storage.hub import Repository
from bert_blocks.text.encoding import pair_lengths
from bert_blocks.text.inputs import MAX_CHARACTERS
from keras_bert_blocks import Tokenizer
from tests.helpers import FIXTURES, VOCABULARY, tiny_tokenizer

AWKWARD = json.loads((FIXTURES / "awkward_strings.json").read_text())
OLDER_FILES = {
    "bert-base-cased": ["vocab.txt"],
    "bert-tiny": ["vocab.txt"],
    "albert-base": ["spiece.model"],
    "roberta-base": ["vocab.json", "merges.txt"],
    "xlm-roberta-base": ["sentencepiece.bpe.model"],
}


@pytest.mark.filterwarnings("ignore:A text of")
@pytest.mark.parametrize(
    "preset", [*list(OLDER_FILES)[:-1], pytest.param("xlm-roberta-base", marks=pytest.mark.slow)]
)
def test_both_kinds_of_files_agree_with_transformers(tmp_path, preset):
    repository = Repository(preset)
    for name in OLDER_FILES[preset]:
        shutil.copy(repository.find(name), tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(repository.name)
    for source in (preset, tmp_path):
        tokenizer = Tokenizer.from_pretrained(source).limited(21)
        for texts in (AWKWARD, list(zip(AWKWARD, AWKWARD[::-1], strict=True))):
            ours = tokenizer(texts, return_offsets=True)
            theirs = reference(
                texts,
                padding=True,
                truncation=True,
                max_length=21,
                return_token_type_ids=True,
                return_offsets_mapping=True,
                return_tensors="np",
            )
            names = ("input_ids", "attention_mask", "token_type_ids", "offset_mapping")
            for array, name in zip(ours.values(), names, strict=True):
                np.testing.assert_array_equal(array, theirs[name])
                assert array.dtype == "int32"
        assert tokenizer.decode(tokenizer("a fine film")["token_ids"]) == ["a fine film"]


def test_older_files_with_windows_line_ends_and_added_tokens(tmp_path):
    (tmp_path / "vocab.txt").write_bytes("\r\n".join(VOCABULARY).encode("utf-8-sig") + b"\r\n")
    (tmp_path / "added_tokens.json").write_text(json.dumps({"zz9": len(VOCABULARY)}))
    tokenizer = Tokenizer.from_pretrained(tmp_path)
    assert tokenizer.tokenize("The [MASK] zz9") == ["the", "[MASK]", "zz9"]
    assert tokenizer.pad_token_id == 0


@pytest.mark.parametrize("name", ["tokenizer.json", "vocab.txt", "spiece.model"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_text('{"model": ')
    with pytest.raises(ValueError, match=name):
        Tokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "wrap",
    [list, np.array, iter, lambda t: pd.Series(t, index=[7, 3]), lambda t: [s.encode() for s in t]],
)
def test_containers(wrap):
    batch = tiny_tokenizer()(wrap(["good film", ""]))
    assert batch["token_ids"].tolist() == [[2, 11, 7, 3], [2, 3, 0, 0]]
    assert batch["padding_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 0, 0]]


def test_a_table_of_two_columns_is_pairs():
    batch = tiny_tokenizer()(pd.DataFrame({"a": ["good"], "b": ["film"]}))
    assert batch["segment_ids"].tolist() == [[0, 0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", None], r"texts\[1\]` must be a string. Received: None"),
        (pd.Series(["a", np.nan]), r"texts\[1\]` must be a string. Received: nan"),
        (["a", ("b", "c")], "mixes single texts and pairs"),
        ([("a", "b", "c")], "3 parts"),
        ([b"\xff"], "not UTF-8"),
        (["a" * (MAX_CHARACTERS + 1)], "the limit is"),
    ],
)
def test_bad_texts(texts, message):
    with pytest.raises(ValueError, match=message):
        tiny_tokenizer()(texts)


def test_a_lone_surrogate_keeps_later_offsets():
    offsets = tiny_tokenizer()(["\ud83d good"], return_offsets=True)["offsets"]
    assert offsets[0, 1].tolist() == [2, 6]


@pytest.mark.parametrize(
    ("keep", "kept"), [("head", "b c d e"), ("tail", "e f g h"), ("both", "b f g h")]
)
def test_truncation_is_announced_once(keep, kept):
    tokenizer = tiny_tokenizer(max_length=6, keep=keep)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert tokenizer.decode(tokenizer(["b c d e f g h"] * 2)["token_ids"][0]) == kept
    assert [str(warning.message)[:18] for warning in caught] == ["A text of 7 tokens"]


@given(st.integers(0, 12), st.integers(0, 12), st.integers(2, 16))
def test_pairs_are_cut_as_the_tokenizers_library_cuts_them(first, second, budget):
    backend = tiny_tokenizer().backend
    backend.enable_truncation(budget + 3)
    parts = backend.encode("a " * first, "a " * second).sequence_ids
    assert pair_lengths(first, second, budget) == (parts.count(0), parts.count(1))


@pytest.mark.parametrize(
    ("lowercase", "expected"), [(None, ["the", "film"]), (False, ["[UNK]", "film"])]
)
def test_a_vocabulary_file_of_any_name_is_a_source(lowercase, expected, tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)  # Another tokenizer's files must not win.
    (path := tmp_path / "vocab_chinese.txt").write_text("\r\n".join([*VOCABULARY, "extra"]))
    tokenizer = Tokenizer.from_pretrained(str(path), lowercase=lowercase)
    assert tokenizer.tokenize("The film extra") == [*expected, "extra"]


def test_two_lists_are_pairs_and_a_length_pads_and_cuts():
    firsts, seconds = ["the film was very good", "a"], ["who ?", "bob"]
    found = tiny_tokenizer()(firsts, seconds, sequence_length=8, return_word_ids=True)
    reference = tiny_tokenizer().backend
    reference.enable_truncation(8)
    reference.enable_padding(length=8)
    expected = reference.encode_batch(list(zip(firsts, seconds, strict=True)))
    assert found["token_ids"].tolist() == [each.ids for each in expected]
    assert found["segment_ids"].tolist() == [each.type_ids for each in expected]
    assert found["word_ids"].shape == found["padding_mask"].shape == (2, 8)
    with pytest.raises(ValueError, match="2 texts but 1 `text_pairs`"):
        tiny_tokenizer()(firsts, seconds[:1])


@pytest.mark.parametrize(
    ("row", "message"),
    [(["good", 3.5], r"number 3\.5 in column 1"), (["good", float("nan")], "missing text")],
)
def test_a_column_of_numbers_is_told_from_missing_text(row, message):
    with pytest.raises(ValueError, match=message):
        tiny_tokenizer()([row])
