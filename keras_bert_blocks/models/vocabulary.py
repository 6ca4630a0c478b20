"""Makes a model's vocabulary ready for the text that it is about to be trained on."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import keras
import numpy as np

from bert_blocks.text.new_characters import with_characters_of
from bert_blocks.text.pieces import read_pieces
from bert_blocks.text.readability import check_readable, strings_of
from bert_blocks.text.symbols import keeps_symbols_apart, with_symbols_apart
from bert_blocks.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from keras_bert_blocks.models.task_model import TaskModel

_SAMPLED_ROWS = 2000  # Enough to measure the centre and the spread of a token table.


def learn_to_read(model: "TaskModel", inputs: Iterable[object]) -> None:
    """Parts emoji from the words that they touch, and gives unknown characters ids and rows.

    The result depends only on the model and on which texts there are, so every worker and every
    resumed run reaches the same one. A second call with the same inputs changes nothing.

    A frozen table gets the rows too. No text of the inputs read them before, and the layers that
    do train can tell the characters apart by them.

    Args:
        inputs: Strings, pairs or lists of words. Given only token ids, the tokenizer that made
            them stays as it is.

    Raises:
        ValueError: If the vocabulary cannot read most of the text.
    """
    if (old := model.tokenizer) is None or not (texts := list(strings_of(inputs))):
        return
    check_readable(old, texts)
    model.tokenizer, characters = with_characters_of(old, texts, model.config.vocabulary_size)
    if characters:
        variable = model.encoder.embeddings.token_embedding.embeddings
        table = np.array(keras.ops.convert_to_numpy(variable))
        table[list(characters)] = _starting_rows(characters.values(), table, old)
        variable.assign(table)


def what_was_learnt(tokenizer: Tokenizer) -> dict[str, int] | None:
    """What `learn_to_read` has done, to be stored with weights that are saved without a tokenizer.

    Returns:
        Each learnt token's id, or `None` if not even emoji have been parted from words.
    """
    return dict(tokenizer.learnt_tokens) if keeps_symbols_apart(tokenizer) else None


def with_learnt(tokenizer: Tokenizer, learnt: Mapping[str, int] | None) -> Tokenizer:
    """Repeats what `what_was_learnt` recorded, unless its ids do not fit this vocabulary."""
    if learnt is None:
        return tokenizer
    names = {i: token for token, i in learnt.items() if tokenizer.token_to_id(token) != i}
    if names:
        pieces = read_pieces(tokenizer)
        if pieces.fixed & names.keys() or max(names) >= len(pieces.names) + len(names):
            return tokenizer
        # Another fit may have put one of these characters elsewhere. That id goes out of use.
        moved = {index: f"[unused-{index}]" for index in pieces.find(names.values())}
        tokenizer = pieces.renamed(moved | names)
    return with_symbols_apart(tokenizer)


def _starting_rows(
    characters: Iterable[str], table: np.ndarray, tokenizer: Tokenizer
) -> np.ndarray:
    """Rows as long as the table's usual ones, which are part meaning and part seeded noise.

    A symbol means the words of its Unicode name, such as "thumbs down sign". A letter's name says
    nothing of its use, so it means what the unknown token does. The noise keeps characters with
    like names far enough apart for a few examples to separate them.
    """
    sample = table[:: len(table) // _SAMPLED_ROWS + 1].astype("float64")
    centre = sample.mean(axis=0)
    length = np.linalg.norm(sample - centre, axis=1).mean()
    rows = []
    for character in characters:
        name = "" if character.isalpha() else unicodedata.name(character, "").lower()
        ids = tokenizer.backend.encode(name, add_special_tokens=False).ids
        meaning = table[ids or [tokenizer.unknown_token_id or 0]].mean(axis=0) - centre
        noise = np.random.RandomState(ord(character)).standard_normal(len(centre))
        rows.append(centre + length * _unit(_unit(meaning) + _unit(noise)))
    return np.array(rows)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)
