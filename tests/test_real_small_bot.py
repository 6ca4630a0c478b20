"""A five-intent bot on a real model, given what people type. The texts are model-written."""

import keras
import pytest

from keras_bert_blocks import build_bert

pytestmark = pytest.mark.slow
BOT = {
    "greet": "hi|hello|hey there|good morning|hiya|hello, anyone there?|good evening|hey",
    "affirm": "yes|yes please|sure|that's right|ok|correct|yep|of course",
    "deny": "no|no thanks|nope|that's wrong|not really|never|I don't think so|no way",
    "track": "Where is my parcel?|Has my order shipped yet?|When will the delivery get here?|"
    "My package is late.|Can I have the tracking number?|Is the courier coming today?|"
    "What's the status of my order?|How long until my things arrive?",
    "refund": "I want my money back.|Please refund the lamp.|You charged me twice.|"
    "How do I get reimbursed?|Please reverse the payment.|Can I get a refund?|"
    "I'd like to be repaid.|When is the money back on my card?",
}


@pytest.fixture(scope="module")
def bot():
    keras.utils.set_random_seed(0)
    model = build_bert("minilm", task="classification", labels=list(BOT))
    rows = [(text, label) for label, texts in BOT.items() for text in texts.split("|")]
    model.fit(*map(list, zip(*rows, strict=True)), epochs="auto", verbose=0)
    return model


@pytest.mark.parametrize("text", ["", "ขอคืนเงิน", "???", "🙂", "привет"])
def test_what_it_cannot_read_is_none_of_these(bot, text):
    assert bot.classify(text).familiarity < 0.05


def test_new_words_and_words_that_touch_emoji_are_read(bot):
    results = bot.classify(["no👎", "greetings", "yeah"])
    assert [result.label for result in results] == ["deny", "greet", "affirm"]
    assert min(result.familiarity for result in results) >= 0.05


def test_more_examples_of_two_classes_keep_the_other_three(bot):
    model, texts = build_bert(bot, task="auto"), ["hello", "yes", "no thanks"]
    more = ["Where is the van?", "Did it leave the depot?", "Any word on my box?"]
    more += ["Pay me back now.", "Return my cash.", "I want compensation."]
    model.fit(more, ["track"] * 3 + ["refund"] * 3, epochs="auto", verbose=0)
    results = model.classify(texts)
    assert [result.label for result in results] == ["greet", "affirm", "deny"]
    assert min(result.familiarity for result in results) > 0.5  # Still among the typical half.
