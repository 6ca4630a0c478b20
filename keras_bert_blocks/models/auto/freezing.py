"""Keeps a pretrained token table out of a fit on few examples.

Such a fit would move only its own tokens' rows, away from those of their synonyms. The table is
also most of a small model, and the optimizer would keep two more numbers for each of its weights.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np

from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.models.auto.holding_out import MANY_EXAMPLES
from keras_bert_blocks.models.recipe import Recipe
from keras_bert_blocks.training.data_source import Columns
from keras_bert_blocks.training.distributed_model import DistributedModel


class FrozenTable(NamedTuple):
    """A table that one fit leaves as it is, but for `free_rows`."""

    weight: keras.Variable
    free_rows: list[int]


def table_to_freeze(recipe: Recipe, data: Columns, is_old_run: bool) -> FrozenTable | None:
    """`None` if all of the token table should be trained on `data`, or none of it can be.

    Args:
        is_old_run: Whether the fit resumes a run of version 0.1.0, which trained every row.
    """
    learner = recipe.learner
    table = learner.encoder.embeddings.token_embedding.trainable_table()
    if table is None or len(data.x) >= MANY_EXAMPLES or learner.fit_record.from_scratch:
        return None
    if is_old_run:
        return None
    return FrozenTable(table, [] if learner.config.token_codes else _added_tokens(recipe, data))


def _added_tokens(recipe: Recipe, data: Columns) -> list[int]:
    """The tokens of the data that the user added, whose rows have yet to be learnt.

    The characters that `fit` adds do not count: their rows start far enough apart.
    """
    if (tokenizer := recipe.learner.tokenizer) is None:
        return []
    if not (added := set(tokenizer.added_token_ids) - set(tokenizer.learnt_tokens.values())):
        return []
    rows = recipe.learner.text_task.prediction_rows(data.x.tolist())
    used = np.concatenate([each.token_ids for each in rows.encodings])
    return np.intersect1d(list(added), used).tolist()


class _KeepRows(keras.constraints.Constraint):
    """After each update, puts back all the rows of a table but the free ones."""

    def __init__(self, table: FrozenTable) -> None:
        self._before = keras.ops.copy(keras.ops.convert_to_tensor(table.weight))
        self._is_free = np.isin(np.arange(table.weight.shape[0]), table.free_rows)[:, None]

    def __call__(self, weight: keras.Variable) -> Tensor:
        return keras.ops.where(self._is_free, weight, self._before)


@contextlib.contextmanager
def freezing(model: DistributedModel, table: FrozenTable | None) -> Iterator[None]:
    """Inside it, the model trains all that it did but `table`."""
    with contextlib.ExitStack() as undo:
        if table and table.free_rows:
            # A traced step holds the constraints that there were, so it is traced again.
            undo.callback(model.trainer.forget_steps)
            undo.callback(setattr, table.weight, "constraint", table.weight.constraint)
            model.trainer.follow_freezing()
            table.weight.constraint = _KeepRows(table)
            model.trainer.forget_steps()
        elif table:
            undo.callback(setattr, table.weight, "trainable", True)
            table.weight.trainable = False
        model.trainer.follow_freezing()
        yield
