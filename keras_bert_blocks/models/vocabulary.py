"""Makes a model's vocabulary ready for the text that it is about to be trained on."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from bert_blocks.text.new_characters import for_training, with_characters_of
from bert_blocks.text.pieces import read_pieces
from bert_blocks.text.readability import check_readable, strings_of
from bert_blocks.text.symbols import keeps_symbols_apart
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.layers.token_tables import FactorizedEmbedding

if TYPE_CHECKING:
    from keras_bert_blocks.models.task_model import TaskModel

_SAMPLED_ROWS = 2000  # Enough to measure the centre and the spread of a token table.


def learn_to_read(model: "TaskModel", inputs: Iterable[object], is_whole: bool = True) -> None:
    """Parts emoji from the words that they touch, and gives unknown characters ids and rows.

    The result depends only on the model and on which texts there are, so every worker and every
    resumed run reaches the same one. A second call with the same inputs changes nothing.

    A frozen table gets the rows too. No text of the inputs read them before, and the layers that
    do train can tell the characters apart by them.

    Args:
        inputs: Strings, pairs or lists of words. Given only token ids, the tokenizer that made
            them stays as it is.
        is_whole: Whether these are all of the inputs. From a sample, no character is learnt,
            since it could displace a piece that the other inputs need.

    Raises:
        ValueError: If the vocabulary cannot read most of the text.
    """
    if model.tokenizer is None or not (texts := list(strings_of(inputs))):
        return
    old = for_training(model.tokenizer)
    check_readable(old, texts)
    rows = model.config.vocabulary_size
    model.tokenizer, characters = with_characters_of(old, texts if is_whole else [], rows)
    if characters:
        table = model.encoder.embeddings.token_embedding
        table.assign_rows(list(characters), _starting_rows(characters.values(), table, old))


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
    return for_training(tokenizer)


def _starting_rows(
    characters: Iterable[str], table: FactorizedEmbedding, tokenizer: Tokenizer
) -> np.ndarray:
    """New characters' embeddings: half meaning and half seeded noise, at the table's usual norm.

    A symbol means the words of its Unicode name, such as "thumbs down sign". A letter's name says
    nothing of its use, so it means what the unknown token does. The noise keeps characters with
    like names far enough apart for a few examples to separate them.
    """
    count = table.vocabulary_size
    sample = table.read_rows(range(0, count, count // _SAMPLED_ROWS + 1)).astype("float64")
    centre = sample.mean(axis=0)
    length = np.linalg.norm(sample - centre, axis=1).mean()
    rows = []
    for character in characters:
        name = "" if character.isalpha() else unicodedata.name(character, "").lower()
        ids = tokenizer.backend.encode(name, add_special_tokens=False).ids
        meaning = table.read_rows(ids or [tokenizer.unknown_token_id or 0]).mean(axis=0) - centre
        noise = np.random.RandomState(ord(character)).standard_normal(len(centre))
        rows.append(centre + length * _unit(_unit(meaning) + _unit(noise)))
    return np.array(rows)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)
