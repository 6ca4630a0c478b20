"""The texts that an export is calibrated on and checked on."""

from typing import Any, NamedTuple

import numpy as np

from bert_blocks.text.encoding import Encoding
from bert_blocks.text.inputs import Text
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.export.portable import AWKWARD, Exportable

# Calibrating and checking each take at most this many texts and tokens.
_MOST_TEXTS = 128
_MOST_TOKENS = 3000
_MOST_LOGITS = 50_000_000  # A language model's expected logits are all held in memory.
_ENOUGH_TO_CHECK = 16  # With fewer of the user's texts, built-in ones are checked too.

# Model-written, to vary in subject, tone, length, case and punctuation.
_SENTENCES = """\
A warm, funny film that earns every one of its tears.
The battery died after two days, and support never answered my emails.
Maria Okafor joined Siemens in Munich on 3 March 2019.
Shares of the airline fell 4.7% after it cut its forecast for the third quarter.
What time does the last train to Edinburgh leave?
i honestly can't believe how good this pizza is!!!
The committee will publish its findings once both parties have had a chance to respond.
Dull.
Water boils at a lower temperature at high altitude because the air pressure is lower.
Please reset my password; I have been locked out since Monday.
The plot is thin, the jokes are stale, and the cast looks as bored as the audience.
Brazil beat Japan 2-1 in Osaka on Saturday, with a late goal from the penalty spot.
Take one tablet twice a day with food, and call your doctor if the rash spreads.
Thanks, that fixed it.
The bridge, which opened in 1932, carries eight lanes of traffic and two railway lines.
Not the worst hotel we've stayed in, but I wouldn't book it again.
Who wrote the letter that was found in the attic?
An ambitious first novel, beautifully written and far too long.
The United Nations said on Tuesday that talks in Geneva would resume next week.
Error 404: the page you asked for (www.example.com/help) could not be found.
She poured the tea, sat by the window, and waited for the rain to stop.
Order #58213 arrived late and the box was crushed. I want a refund of $39.99.
Cells turn glucose and oxygen into energy, releasing carbon dioxide and water.
Absolutely wonderful from start to finish!
The tenant shall give thirty days' written notice before leaving the premises.
why does my phone keep restarting after the update
President Alvarez met the governors of Texas and Ohio at the White House.
It tries hard to be clever and ends up merely confusing.
Two children are playing football with a dog in the park.
The café on Rue Saint-Honoré serves the best crème brûlée in Paris.
Inflation slowed to 2.3 percent in May, the lowest rate in three years, official figures showed.
Quiet, well made and easy to clean: I would recommend it to anyone.
""".splitlines()


class Samples(NamedTuple):
    """No text is in both lists, unless the user gave it twice."""

    calibration: list[Encoding]
    check: list[Encoding]
    check_texts: list[Text]


def choose(
    model: Exportable, tokenizer: Tokenizer | None, texts: list[Text], limit: int
) -> Samples:
    """Gives half of `texts` to calibration and half to the check, and adds built-in ones.

    Without a tokenizer, the samples are random ids, at most `limit` in a row.
    """
    if tokenizer is None:
        random = np.random.default_rng(0)
        size, lengths = model.config.vocabulary_size, random.integers(1, min(limit, 32) + 1, 32)
        rows = [Encoding(random.integers(size, size=length, dtype="int32")) for length in lengths]
        return Samples(rows[::2], rows[1::2], [])
    # Shuffled, because files are often sorted by label.
    order = np.random.default_rng(0).permutation(len(texts))[: 2 * _MOST_TEXTS]
    texts = [texts[number] for number in order]
    calibration = texts[1::2] + _built_in(model, tokenizer, _SENTENCES[1::2])
    check = texts[::2]
    if len(check) < _ENOUGH_TO_CHECK:
        check += _built_in(model, tokenizer, _SENTENCES[::2])
    budget = _MOST_TOKENS
    if model.text_task.scores_vocabulary:
        budget = min(budget, _MOST_LOGITS // model.config.vocabulary_size)
    checked = _affordable(tokenizer.encode(check), budget)
    calibrating = _affordable(tokenizer.encode(calibration), _MOST_TOKENS)
    return Samples(calibrating, checked, check[: len(checked)])


def awkward(tokenizer: Tokenizer) -> list[Text]:
    """Texts that are hard to tokenize. One spells out special tokens, and one is too long."""
    special = " ".join(tokenizer.special_tokens.values())
    return [*AWKWARD, f"a{special}b", "so, " * min(tokenizer.max_length // 2, 300) + "the end"]


def checked_texts(model: Exportable, sample_texts: Any) -> list[Text]:
    """Checks the user's `sample_texts`, and returns the texts that the network would read."""
    if sample_texts is None:
        return []
    model.text_task.need_tokenizer()
    return model.text_task.as_samples(model.text_task.inputs_only(sample_texts))


def _built_in(model: Exportable, tokenizer: Tokenizer, sentences: list[str]) -> list[Text]:
    """The sentences, and a passage or some pairs made of them."""
    passage = " ".join(sentences[:5])
    if tokenizer.max_length < tokenizer.template.size(pair=True) + 2:
        return [*sentences, passage]
    return model.text_task.made_up_samples([*sentences, passage])


def _affordable(encodings: list[Encoding], tokens: int) -> list[Encoding]:
    """The first sequences that together have at most `tokens`, but at least four."""
    spent = np.cumsum([len(encoding) for encoding in encodings])
    return encodings[: max(int((spent <= tokens).sum()), 4)]
