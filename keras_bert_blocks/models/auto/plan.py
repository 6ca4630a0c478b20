"""How long and how fast to train, and which examples to hold out."""

import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import power_of_two
from bert_blocks.tasks.shared.labels import label_lists

MANY = 4000  # From here, enough examples to measure on are hardly missed.
_HELD_OUT_SHARE, _HELD_OUT_RANGE = 0.02, (200, 2000)
_FASTEST = 1e-3
# With these, the plan is the customary two or three epochs.
_TYPICAL_WIDTH, _TYPICAL_EXAMPLES = 384, 8000


class Plan(NamedTuple):
    epochs: int
    batch_size: int
    rate: float
    #: For a classifier with many examples, which a narrow model would otherwise learn by heart.
    token_dropout: float = 0.0


def make_plan(model: Any, examples: int) -> Plan:
    """Fewer examples, a narrower model and more classes each need more passes."""
    owner = getattr(model, "student", model)
    classes = max(map(len, label_lists(owner.labels)), default=2)
    # Two classes are soon learnt by heart. Dozens must move the encoder much further.
    difficulty = np.interp(math.log2(classes), [1, 6], [0, 1])
    narrowness = _TYPICAL_WIDTH / owner.config.hidden_dim
    slowness = np.clip(narrowness ** (0.35 + 0.75 * difficulty), 1, 4)
    epochs = (2 + difficulty) * slowness * (_TYPICAL_EXAMPLES / max(examples, 16)) ** 0.3
    rate = model._default_learning_rate()
    if model.encoder.trainable_weights:  # Wide models diverge sooner, so they get less of this.
        faster = model._fine_tuning_rate() * (1 + 2.3 * difficulty * min(narrowness, 1))
        rate = max(model._for_adapters(min(faster, _FASTEST)), rate)
    batch_size = model.cluster.default_batch_size
    if owner.label_use != "unused":  # Small batches make more steps of few examples.
        fewest = max(8, model.cluster.replica_count)
        batch_size = int(np.clip(power_of_two(examples // 12), fewest, batch_size))
    return Plan(max(round(epochs), 1), batch_size, float(f"{rate:.1g}"), 0.1 * (narrowness > 1))


def first_targets(rows: Any) -> np.ndarray:
    """Each example's target, which all of its windows have."""
    return rows.targets[np.unique(rows.owners, return_index=True)[1]]


def first_copies(inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each input, the number of the first that equals it, and a hash of it."""
    first: dict[str, int] = {}
    keys = list(map(repr, inputs))
    copies = [first.setdefault(key, number) for number, key in enumerate(keys)]
    return np.array(copies), np.array([zlib.crc32(key.encode()) for key in keys])


def places_in_class(inputs: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Numbers the examples of each class from 0, in an order that the file's has no part in."""
    order = np.lexsort([first_copies(inputs)[1], classes])
    places = np.empty(len(order), "int64")
    places[order] = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    return places


def held_out_rows(inputs: np.ndarray, classes: np.ndarray, share: float = 0) -> np.ndarray:
    """Marks the examples to measure on: that share of them, or by default a few out of many."""
    if not share and len(inputs) < MANY:
        return np.zeros(len(inputs), bool)
    checks.check_fraction("validation_split", share)
    share = share or np.clip(_HELD_OUT_SHARE * len(inputs), *_HELD_OUT_RANGE) / len(inputs)
    folds = deal_folds(inputs, classes, len(inputs))
    return (np.floor((folds + 1) * share) > np.floor(folds * share)) & (folds >= 0)


def deal_folds(inputs: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    """Gives each example a fold, or -1 if its class could not spare it.

    Each class is spread evenly, and copies of a text stay together, or they would give it away.
    No seed is used, so all workers and a resumed run agree.
    """
    copies, hashes = first_copies(inputs)
    distinct = np.unique(copies)
    spare = distinct[np.bincount(classes[distinct])[classes[distinct]] > 1]
    folds = np.full(len(inputs), -1)
    folds[spare[np.lexsort([hashes[spare], classes[spare]])]] = np.arange(len(spare)) % count
    return folds[copies]
