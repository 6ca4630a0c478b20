"""What to do about classes of unequal size: in training, and in the probabilities."""

from typing import Literal

import numpy as np

from bert_blocks.tasks.shared.head_fitting import best_shift
from bert_blocks.tasks.shared.labels import LabelIndex, as_classes
from bert_blocks.tasks.shared.types import ClassWeight
from keras_bert_blocks.models.auto.evidence import ENOUGH_COVERAGE

_SKEW = 4  # The ratio of two classes' sizes above which the rarer is given more weight.
# At a power of 1 all classes would weigh the same, and a few rare examples would sway each step.
_POWER = 0.75


class ClassBalance:
    """Rare classes are weighted up so that they are learnt, and calibration then undoes the bias.

    Attributes:
        class_weight: What to train with.
        boost: How many times an example of the rarest class counts, where that was chosen here.
        shares: How common each class is taken to be, which is what the probabilities are for.
    """

    def __init__(
        self,
        labels: list[str],
        classes: np.ndarray,
        given: ClassWeight | Literal["balanced"],
        sample_weight: np.ndarray | None,
    ) -> None:
        sizes = np.bincount(classes, minlength=len(labels))
        # A class without examples counts as the rarest that has some.
        floored_sizes = np.maximum(sizes, sizes[classes].min())
        rarity = 1 / floored_sizes
        self.class_weight: ClassWeight = None if isinstance(given, str) else given
        self.boost = 1.0
        trained_power = 0.0
        skew = rarity.max() / rarity.min()
        if self.class_weight is None and sample_weight is None and skew > _SKEW:
            trained_power, self.boost = _POWER, skew**_POWER
            weights = floored_sizes**-_POWER
            weights /= weights[classes].mean()
            self.class_weight = dict(zip(labels, weights.tolist(), strict=True))

        self._direction, self._expected = np.log(rarity), -trained_power
        preference = np.ones(len(labels))
        if given == "balanced":
            preference, self._expected = rarity, 1 - trained_power
        elif given:
            preference = LabelIndex(labels).weights(given)
            self._direction, self._expected = np.log(np.maximum(preference, 1e-3)), 0.0
        self._direction = (self._direction - self._direction[sizes > 0].mean()) * (sizes > 0)
        totals = np.bincount(classes, sample_weight, len(labels)) * preference
        self.shares = totals / max(totals.sum(), 1e-12)

    def weights_to_measure(self, classes: np.ndarray) -> np.ndarray:
        """Makes held-out examples with these classes stand for `shares`."""
        weights = (self.shares[classes] + 1e-9) / np.bincount(classes)[classes]
        return weights / weights.mean()

    def expected_shift(self) -> np.ndarray:
        """What theory would add to the logits, to get from the weights in training to `shares`."""
        return self._expected * self._direction

    def shift(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """What held-out examples would add. If they lack classes, they would favour the rest."""
        if self.shares[np.unique(as_classes(targets))].sum() < ENOUGH_COVERAGE:
            return self.expected_shift()
        return best_shift(logits, targets, weights, self._direction, self._expected)


def balanced_weights(labels: list[str], classes: np.ndarray) -> dict[str, float]:
    """The `class_weight` with which every class that has examples weighs the same."""
    sizes = np.bincount(classes, minlength=len(labels))
    weights = len(classes) / np.count_nonzero(sizes) / np.maximum(sizes, 1)
    return dict(zip(labels, weights.tolist(), strict=True))
