import csv

import pytest
import tensorflow as tf
import transformers

from keras_bert_blocks import Tokenizer, build_bert, export_saved_model, export_tflite, load_tflite
from tests.helpers import ROOT, TINY, assert_close

every_kind = pytest.mark.parametrize("kind", ["wordpiece", "unigram", "bpe"])
TEXTS = ["The film was Wonderful, isn't it?", "  Zoë's 東京 film\t😀 ", "[MASK] or <mask>"]


@pytest.fixture
def corpus(tmp_path):
    with (ROOT / "examples" / "reviews.csv").open() as file:
        (tmp_path / "corpus.txt").write_text("\n".join(row[0] for row in csv.reader(file)))
    return tmp_path / "corpus.txt"


@every_kind
def test_it_learns_words_repeatably_and_transformers_reads_the_result(corpus, tmp_path, kind):
    tokenizer, again = (Tokenizer.train(corpus, kind=kind, vocabulary_size=350) for _ in range(2))
    assert tokenizer.vocabulary_size == 350
    assert tokenizer.backend.get_vocab() == again.backend.get_vocab()
    assert len(tokenizer.tokenize(" the")) == 1
    assert tokenizer.decode(tokenizer("a quiet story")["token_ids"][0]) == "a quiet story"
    assert sorted(tokenizer.special_tokens) == ["cls", "mask", "pad", "sep", "unk"]
    tokenizer.save_pretrained(tmp_path / "saved")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    for each in (tokenizer, Tokenizer.from_pretrained(tmp_path / "saved")):
        assert each(tuple(TEXTS[:2]))["token_ids"][0].tolist() == theirs(*TEXTS[:2])["input_ids"]


@pytest.mark.slow
@every_kind
def test_exports_carry_a_trained_tokenizer(corpus, tmp_path, kind):
    tokenizer = Tokenizer.train(corpus, kind=kind, vocabulary_size=350)
    model = build_bert(TINY, task="embedding", tokenizer=tokenizer, vocabulary_size=350)
    served = tf.saved_model.load(export_saved_model(model, tmp_path / "served"))
    vectors = served.signatures["serving_default"](text=tf.constant(TEXTS))["embedding"]
    assert_close(vectors, model.embed(TEXTS))
    assert_close(
        load_tflite(export_tflite(model, tmp_path / "m.tflite").path).embed(TEXTS), vectors
    )


@every_kind
def test_sizes_that_do_not_fit(corpus, kind):
    with pytest.raises(ValueError, match="cannot hold the corpus's characters"):
        Tokenizer.train(corpus, kind=kind, vocabulary_size=10)
    with pytest.warns(UserWarning, match="only enough text for"):
        tokenizer = Tokenizer.train(corpus, kind=kind)
    with pytest.raises(ValueError, match="the model's table has"):
        build_bert(TINY, task="pretraining", tokenizer=tokenizer)
    corpus.write_bytes(b"fine. " * 9000 + b"\n\xff")
    with pytest.raises(ValueError, match="line 2: these bytes"):
        Tokenizer.train(corpus, kind=kind)


@every_kind
def test_scripts_that_spell_with_marks_keep_them(tmp_path, kind):
    (tmp_path / "c.txt").write_text("किताब पढ़ना ที่นี่ดี がっこう")
    with pytest.warns(UserWarning, match="only enough text"):
        tokenizer = Tokenizer.train(tmp_path / "c.txt", kind=kind)
    assert tokenizer.decode(tokenizer("किताब がっこう")["token_ids"][0]) == "किताब がっこう"


def test_a_new_vocabulary_does_not_go_with_trained_weights(corpus):
    with pytest.raises(ValueError, match=r"another vocabulary.*pretrained=False"):
        build_bert("bert-tiny", tokenizer=Tokenizer.train(corpus, vocabulary_size=350))
