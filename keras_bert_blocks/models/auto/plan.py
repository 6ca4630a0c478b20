"""How long and how fast to train, and when to stop early."""

import math
from typing import NamedTuple

import keras
import numpy as np

from bert_blocks.batches.grids import power_of_two
from bert_blocks.tasks.shared.labels import label_lists
from keras_bert_blocks.models.auto.holding_out import MANY_EXAMPLES
from keras_bert_blocks.models.recipe import Recipe
from keras_bert_blocks.training.step import Logs

#: The endings of the names of the figures for which more is better.
_SCORES = ("accuracy", "f1", "exact_match", "spearman")
_FASTEST = 1e-3
# With these, the plan is the customary two or three epochs.
_TYPICAL_WIDTH, _TYPICAL_EXAMPLES = 384, 8000


class Plan(NamedTuple):
    epochs: int
    batch_size: int
    rate: float
    #: For a classifier with many examples, which a narrow model would otherwise learn by heart.
    token_dropout: float = 0.0
    #: Rehearsals measure only the classes, so they do without the further passes that tags need.
    rehearsal_epochs: int | None = None


def make_plan(recipe: Recipe, examples: int) -> Plan:
    """Fewer examples, a narrower model and more classes each need more passes."""
    learner, cluster = recipe.learner, recipe.model.cluster
    classes = max(map(len, label_lists(learner.labels)), default=2)
    # Two classes are soon learnt by heart. Dozens must move the encoder much further.
    difficulty = float(np.interp(math.log2(classes), [1, 6], [0, 1]))
    # A tagger must move the encoder that far whatever its tags, and few examples give few steps.
    is_small_tagger = learner.text_task.has_tags and examples < MANY_EXAMPLES
    difficulty = 1 if is_small_tagger else difficulty
    narrowness = _TYPICAL_WIDTH / learner.config.hidden_dim
    slowness = np.clip(narrowness ** (0.35 + 0.75 * difficulty), 1, 4)
    epochs = (2 + difficulty) * slowness * (_TYPICAL_EXAMPLES / max(examples, 16)) ** 0.3
    rehearsal_epochs = None
    if is_small_tagger:
        more = max(min((MANY_EXAMPLES / examples) ** (1 / 3), 2) / slowness**0.5, 1)
        rehearsal_epochs, epochs = round(epochs), epochs * more
    rate = recipe.default_rate()
    if learner.encoder.trainable_weights:  # Wide models diverge sooner, so they get less of this.
        faster = learner.fine_tuning_rate() * (1 + 2.3 * difficulty * min(narrowness, 1))
        rate = max(recipe.for_adapters(min(faster, _FASTEST)), rate)
    batch_size = cluster.default_batch_size
    if learner.label_use != "unused":  # Small batches make more steps of few examples.
        fewest = max(8, cluster.replica_count)
        most = max(16, fewest) if is_small_tagger else batch_size
        batch_size = int(min(np.clip(power_of_two(examples // 12), fewest, most), batch_size))
    rate, token_dropout = float(f"{rate:.1g}"), 0.1 * (narrowness > 1)
    return Plan(max(round(epochs), 1), batch_size, rate, token_dropout, rehearsal_epochs)


class StopWhenDone(keras.callbacks.EarlyStopping):
    """Stops once neither the loss nor an accuracy has improved for a while, if half is done.

    It reads held-out figures if there are any. It keeps no state but the history, so it resumes.
    """

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        past, planned = self.model.history.history, self.params["epochs"]
        prefix = "val_" if "val_loss" in past | logs else ""
        patience = max(planned // 3, 2)
        least = 0.002 if prefix else 0.01  # As a share of the first epoch's figure.
        gains = []
        for name, value in logs.items():
            is_loss = name == f"{prefix}loss"
            if is_loss or (prefix and name.startswith(prefix) and name.endswith(_SCORES)):
                values = np.array([*past.get(name, ()), value]) * (-1 if is_loss else 1)
                best_before = values[:-patience].max(initial=-np.inf)
                # Dropout and slips make the training loss of a few examples jump about, and one
                # lucky early epoch must not make a model that is still learning look finished.
                noise = 0 if prefix else np.ptp(values[-patience:])
                gain = values[-patience:].max() + noise - best_before
                gains.append(gain > least * abs(values[0]))
        if gains and not any(gains) and planned / 2 <= epoch + 1 < planned:
            self.stopped_epoch, self.model.stop_training = epoch, True
