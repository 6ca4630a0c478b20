"""Keeps a pretrained token table out of a fit on few examples.

Such a fit would move only its own tokens' rows, away from those of their synonyms. The table is
also most of a small model, and the optimizer would keep two more numbers for each of its weights.
"""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np

from bert_blocks.storage.atomic import PathLike
from keras_bert_blocks.models.auto.holding_out import MANY_EXAMPLES
from keras_bert_blocks.models.recipe import Recipe
from keras_bert_blocks.training.data_source import Columns
from keras_bert_blocks.training.distributed_model import DistributedModel
from keras_bert_blocks.training.resume import saved_identity


def table_to_freeze(recipe: Recipe, data: Columns, folder: PathLike | None) -> list[keras.Variable]:
    """The token table, or nothing if it should be trained on `data`.

    Args:
        folder: The fit's `checkpoint_dir`. A run that is resumed trains what it began with.
    """
    model, learner = recipe.model, recipe.learner
    table = learner.encoder.embeddings.token_embedding.trainable_table()
    if table is None or len(data.x) >= MANY_EXAMPLES or learner.fit_record.from_scratch:
        return []
    if begun := folder and model.cluster.on_chief(lambda: saved_identity(folder)):
        was_trained = dict(zip(map(id, model.weights), begun["trainable weights"], strict=False))
        return [] if was_trained.get(id(table)) else [table]
    return [] if _has_added_tokens(recipe, data) else [table]


def _has_added_tokens(recipe: Recipe, data: Columns) -> bool:
    """Whether the data has tokens that the user added, whose rows have yet to be learnt.

    The characters that `fit` adds do not count: their rows start far enough apart.
    """
    if (tokenizer := recipe.learner.tokenizer) is None:
        return False
    if not (added := set(tokenizer.added_token_ids) - set(tokenizer.learnt_tokens.values())):
        return False
    rows = recipe.learner.text_task.prediction_rows(data.x.tolist())
    return any(np.isin(each.token_ids, list(added)).any() for each in rows.encodings)


@contextlib.contextmanager
def freezing(model: DistributedModel, weights: list[keras.Variable]) -> Iterator[None]:
    """Inside it, the model trains all that it did but `weights`."""
    for weight in weights:
        weight.trainable = False
    try:
        model.trainer.follow_freezing()
        yield
    finally:
        for weight in weights:
            weight.trainable = True
