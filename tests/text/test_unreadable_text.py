"""Emoji, unknown characters and foreign scripts. The texts are model-written."""

import functools
import json
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_bert_blocks import (
    BertConfig,
    Tokenizer,
    build_bert,
    export_saved_model,
    export_tflite,
    load_tflite,
    shrink,
)
from tests.helpers import tiny_model

SMALL = {"num_layers": 1, "num_heads": 1, "hidden_dim": 8, "intermediate_dim": 8}
EMOJI = ["😀", "👍🏽", "👩‍👩‍👧", "❤️", "🇫🇷", "🫠", "😀😀"]
RUSSIAN = ["Я хочу вернуть деньги", "Где мой заказ?", "Не могу войти", "Забыл пароль"]
CHINESE = ["我想退款", "我的订单在哪里？", "无法登录", "忘记密码了"]


class Stop(Exception):
    pass


class StopBeforeTraining(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        raise Stop


def begin_fit(model, texts):
    """Runs `fit` up to its first step, which saves tracing a network. Returns its warnings."""
    labels = [model.labels[number % 2] for number in range(len(texts))]
    with warnings.catch_warnings(record=True) as found, pytest.raises(Stop):
        warnings.simplefilter("always", UserWarning)
        model.fit(texts, labels, epochs=1, verbose=0, callbacks=[StopBeforeTraining()])
    return " ".join(str(warning.message) for warning in found)


published = functools.cache(Tokenizer.from_pretrained)


def model_for(preset, task="classification", labels=("no", "yes"), **settings):
    """A tiny network with a published vocabulary."""
    tokenizer = published(preset)
    config = BertConfig(vocabulary_size=tokenizer.vocabulary_size, **SMALL)
    keras.utils.set_random_seed(0)
    labels = labels and list(labels)
    return build_bert(config, task=task, labels=labels, tokenizer=tokenizer, **settings)


@functools.cache
def after_fit(preset):
    model = model_for(preset)
    begin_fit(model, ["👍", "👎", "no thanks", "yes please", "the straƍe 鱻 is closed today"])
    return model


def ids(tokenizer, text):
    return tokenizer(text)["token_ids"][0, 1:-1].tolist()


def token_table(model):
    return keras.ops.convert_to_numpy(model.encoder.embeddings.token_embedding.embeddings)


VOCABULARIES = ["bert-tiny", "bert-base-cased", "albert-base"]


@pytest.mark.parametrize("preset", VOCABULARIES)
def test_a_word_that_touches_an_emoji_is_read_as_the_word(preset):
    tokenizer = after_fit(preset).tokenizer
    word = ids(published(preset), "unbearably")
    # ALBERT's normalizer strips a keycap down to its ordinary character.
    for symbol in [*EMOJI, "⟿"] + ["#️⃣"] * (preset != "albert-base"):
        assert ids(tokenizer, f"unbearably{symbol}")[: len(word)] == word, symbol
        assert ids(tokenizer, f"{symbol}unbearably")[-len(word) :] == word, symbol


@pytest.mark.parametrize("preset", [*VOCABULARIES, "roberta-base"])
def test_other_text_and_the_published_tokenizer_keep_their_ids(preset):
    texts = ["It's £5+tax, or €6.", "Größe über 2²", "in 1925, [MASK] a_b", "one 中 and one да"]
    for text in texts + ["25°C"] * (preset != "albert-base"):  # ALBERT lacks the degree sign.
        assert ids(after_fit(preset).tokenizer, text) == ids(published(preset), text)
    assert ids(published(preset), "no👎") == ids(Tokenizer.from_pretrained(preset), "no👎")


@pytest.mark.parametrize("preset", VOCABULARIES)
def test_characters_of_the_training_data_are_told_apart(preset):
    model = after_fit(preset)
    tokenizer, table = model.tokenizer, token_table(model)
    assert "unk" not in " ".join(tokenizer.tokenize("👍 no👎 straƍe 鱻")).lower()
    new = [ids(tokenizer, character)[-1] for character in "👍👎ƍ鱻"]
    rows = table[new] / np.linalg.norm(table[new], axis=1, keepdims=True)
    assert (np.triu(rows @ rows.T, 1) < 0.95).all()
    changed = np.flatnonzero((table != token_table(model_for(preset))).any(axis=1))
    assert set(new) <= set(changed)
    assert len(changed) <= 5


def test_workers_agree_and_a_second_fit_changes_nothing():
    texts = ["good 👍", "bad 👎", "so bad 👎 😡", "fine"]
    first, second = model_for("bert-tiny"), model_for("bert-tiny", lora_rank=2)
    second.encoder.embeddings.token_embedding.embeddings.assign(token_table(first))
    begin_fit(first, texts)
    begin_fit(second, texts[::-1])
    begin_fit(second, texts)
    assert ids(first.tokenizer, "👍") != ids(first.tokenizer, "👎")
    assert first.tokenizer.to_json() == second.tokenizer.to_json()
    np.testing.assert_array_equal(token_table(first), token_table(second))


def test_a_vocabulary_without_room_names_the_characters():
    assert "👍 👎" in begin_fit(tiny_model(), ["good 👍", "bad 👎"])


def test_spare_rows_of_the_table_are_used_and_added_tokens_keep_their_ids():
    model = tiny_model(vocabulary_size=100, add_tokens=["<sku>"])
    before = ids(model.tokenizer, "<sku> the film")
    assert "👍" not in begin_fit(model, ["good👍", "bad👎"])
    assert model.tokenizer.tokenize("good👍 bad👎") == ["good", "👍", "bad", "👎"]
    assert ids(model.tokenizer, "<sku> the film") == before


@pytest.mark.parametrize("preset", ["bert-tiny", "albert-base"])
@pytest.mark.slow
def test_saved_forms_keep_the_new_ids(preset, tmp_path):
    model, text = after_fit(preset), "no👎 😀Paris straƍe"
    assert ids(model.tokenizer, text) != ids(published(preset), text)
    model.save(tmp_path / "model.keras")
    model.save_pretrained(tmp_path / "folder")
    for source in ("model.keras", "folder"):
        loaded = build_bert(tmp_path / source, task="auto")
        assert ids(loaded.tokenizer, text) == ids(model.tokenizer, text)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["bert-tiny", "albert-base"])
def test_transformers_reads_the_new_ids(preset, tmp_path):
    transformers = pytest.importorskip("transformers")
    model, text = after_fit(preset), "no👎 😀Paris straƍe"
    model.save_pretrained(tmp_path)
    found = transformers.AutoTokenizer.from_pretrained(tmp_path)(text)["input_ids"][1:-1]
    assert found == ids(model.tokenizer, text) != ids(published(preset), text)


def tagger_of_every_word(preset):
    """Its head always prefers B-city, so every word that it reads is an entity."""
    tagger = build_bert(after_fit(preset), task="token_classification", labels=["O", "B-city"])
    tagger.head.set_weights([np.zeros(w.shape) for w in tagger.head.weights[:-1]] + [np.arange(2)])
    return tagger


@pytest.mark.parametrize("preset", VOCABULARIES)
def test_an_emoji_that_training_never_had_is_in_no_span(preset):
    tagger = tagger_of_every_word(preset)
    unseen = ["😀", "👩‍👩‍👧", "🇫🇷", "🫠", "😀😀"]
    texts = [text for e in unseen for text in (f"Paris{e}", f"{e}Paris", f"Paris {e}")]
    assert [[e.text for e in found] for found in tagger.tag(texts)] == [["Paris"]] * len(texts)
    found = tagger.tag(["Paris👍🏽", "Paris1️⃣"])
    assert [[e.text for e in each] for each in found] == [["Paris", "👍🏽"], ["Paris", "1️⃣"]]


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["bert-tiny", "albert-base"])
def test_exports_that_take_text_find_the_same_words(preset, tmp_path):
    tagger, text = tagger_of_every_word(preset), "😀Paris👎 straƍe🇫🇷"
    words = ["Paris", "👎", "straƍe"]
    export_tflite(tagger, tmp_path / "tagger.tflite", inputs="text")
    assert [entity.text for entity in load_tflite(tmp_path / "tagger.tflite").tag(text)] == words
    export_saved_model(tagger, tmp_path / "served")
    serve = tf.saved_model.load(str(tmp_path / "served")).signatures["serving_default"]
    assert [x.decode() for x in serve(text=tf.constant([text]))["span_texts"].numpy()[0]] == words


def test_an_answer_does_not_start_or_end_with_an_unknown_emoji():
    reader = build_bert(after_fit("bert-tiny"), task="question_answering")
    answers = reader.answer("Where?", ["Paris😀", "😀😀Paris😀😀", "🇫🇷 Paris"])
    assert [answer.text for answer in answers] == ["Paris"] * 3


@pytest.mark.slow
def test_a_bot_reads_words_and_thumbs():
    keras.utils.set_random_seed(0)
    model = build_bert("bert-tiny", task="classification", labels=["affirm", "deny"])
    agreeing = ["yes", "yes please", "sure", "that's right", "ok", "correct", "yep", "👍"]
    refusing = ["no", "no thanks", "nope", "that's wrong", "not really", "never", "no way", "👎"]
    model.fit(agreeing + refusing, ["affirm"] * 8 + ["deny"] * 8, epochs="auto", verbose=0)
    found = model.classify(["👍", "👎", "yes😐", "no😐", "😐never"])
    assert [result.label for result in found] == ["affirm", "deny", "affirm", "deny", "deny"]


@pytest.mark.slow
def test_a_slot_that_touches_an_emoji_is_found():
    keras.utils.set_random_seed(0)
    cities = ["Oslo", "Lima", "Cairo", "Paris", "Rome", "Dublin"]
    tagger = build_bert("bert-tiny", task="token_classification", labels=["O", "B-city", "I-city"])
    spans = [[(8, 8 + len(city), "city")] for city in cities]
    tagger.fit([f"rain in {city}" for city in cities], spans, epochs="auto", verbose=0)
    found = tagger.tag(["rain in Paris", "rain in Paris😀"])
    assert [[entity.text for entity in each] for each in found] == [["Paris"]] * 2


@pytest.mark.parametrize("preset", ["bert-tiny", "albert-base", "roberta-base"])
@pytest.mark.parametrize("texts", [RUSSIAN, CHINESE], ids=["Russian", "Chinese"])
def test_fit_refuses_unreadable_text_and_names_a_preset(preset, texts):
    with pytest.raises(ValueError, match=r"cannot read 100%.*minilm-multilingual"):
        begin_fit(model_for(preset), texts)


def test_shrink_refuses_unreadable_text():
    with pytest.raises(ValueError, match=r"cannot read 100%.*minilm-multilingual"):
        shrink(model_for("bert-tiny"), CHINESE, megabytes=0.3, verbose=0)


def test_fit_can_be_told_to_go_on():
    model = model_for("bert-tiny")
    model.tokenizer.allow_unreadable = True
    assert "cannot read" not in begin_fit(model, CHINESE)
    assert "[UNK]" not in model.tokenizer.tokenize("退款 密码")


def test_borderline_data_gets_a_warning():
    english = ["Where is my order?", "I forgot my password", "Refund me", "Hello"]
    assert "cannot read 20% of the training text" in begin_fit(
        model_for("bert-tiny"), [*english, RUSSIAN[0]]
    )


@pytest.mark.parametrize(
    ("preset", "texts"),
    [
        ("bert-tiny", ["ACGTTGCAAGCT", "XK-220b/7Q", "for (i=0;i<n;++i) x[i]^=k;", "4111 1111"]),
        ("bert-tiny", ["Größere Überweisungen prüfen", "Où est ma dernière commande ?", "👍", ""]),
        ("roberta-base", ["Chcę zwrócić zamówioną książkę", "Tôi muốn hoàn tiền 😀😀😀"]),
        ("bert-base-chinese", [*CHINESE, "帮我查一下iphone的订单"]),
    ],
)
def test_readable_text_is_not_refused(preset, texts):
    assert "cannot read" not in begin_fit(model_for(preset), texts)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_vocabulary_without_capitals_reads_them_as_small_letters(tmp_path):
    model, fresh = model_for("bert-base-chinese"), model_for("bert-base-chinese")
    assert "cannot read" not in begin_fit(model, ["VIP", "WHERE IS MY SIM卡"])
    model.save_weights(tmp_path / "model.weights.h5")
    fresh.load_weights(tmp_path / "model.weights.h5")
    model.save_pretrained(tmp_path)
    wanted = ids(published("bert-base-chinese"), "apple id和gps [MASK] が")
    for tokenizer in (model.tokenizer, fresh.tokenizer, Tokenizer.from_pretrained(tmp_path)):
        assert ids(tokenizer, "Apple ID和GPS [MASK] が") == wanted


@pytest.mark.filterwarnings("ignore:.*only enough text")
@pytest.mark.parametrize("kind", ["wordpiece", "unigram", "bpe"])
def test_a_small_vocabulary_reads_the_script_that_it_was_trained_on(kind, tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(RUSSIAN + CHINESE), "utf-8")
    tokenizer = Tokenizer.train(tmp_path / "corpus.txt", kind=kind, vocabulary_size=280)
    model = tiny_model(tokenizer=tokenizer, vocabulary_size=280)
    assert "cannot read" not in begin_fit(model, RUSSIAN + CHINESE)


def test_text_methods_warn_without_nagging():
    model = model_for("bert-tiny", task="embedding", labels=None)
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always", UserWarning)
        for texts in (["a café in 北京 this year"], ["退款", "密码"], ["退款"], RUSSIAN):
            model.embed(texts)
    messages = [str(each.message) for each in found if "cannot read" in str(each.message)]
    assert len(messages) == 2
    assert "退款" in messages[0]
    assert RUSSIAN[0] in messages[1]
    assert all("minilm-multilingual" in message for message in messages)


@pytest.mark.slow
def test_xquad_is_read_by_the_models_of_its_languages(data_dir):
    def questions(language):
        articles = json.loads((data_dir / "xquad" / f"{language}.json").read_bytes())["data"]
        return [qa["question"] for a in articles for p in a["paragraphs"] for qa in p["qas"]]

    assert "cannot read" not in begin_fit(model_for("bert-tiny"), questions("en"))
    assert "cannot read" not in begin_fit(model_for("bert-base-chinese"), questions("zh"))
    with pytest.raises(ValueError, match="cannot read"):
        begin_fit(model_for("bert-tiny"), questions("zh"))
