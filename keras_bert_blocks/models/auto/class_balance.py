"""What to do about classes of unequal size: in training, and in the probabilities."""

from typing import Literal

import numpy as np

from bert_blocks.tasks.shared.labels import LabelIndex
from keras_bert_blocks.training.data_source import ClassWeight

_SKEW = 4  # The ratio of two classes' sizes above which the rarer is given more weight.
_POWER = (
    0.75  # At 1 all classes would weigh the same, and a few rare examples would sway each step.
)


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
        has_sample_weights: bool,
    ) -> None:
        sizes = np.bincount(classes, minlength=len(labels))
        # A class without examples counts as the rarest that has some.
        rarity = 1 / np.maximum(sizes, sizes[classes].min())
        self.class_weight: ClassWeight = None if isinstance(given, str) else given
        self.boost = 1.0
        trained_power = 0.0
        skew = rarity.max() / rarity.min()
        if self.class_weight is None and not has_sample_weights and skew > _SKEW:
            trained_power, self.boost = _POWER, skew**_POWER
            weights = np.maximum(sizes, sizes[classes].min()) ** -_POWER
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
        self.shares = sizes * preference / max((sizes * preference).sum(), 1e-12)

    def weights_to_measure(self, classes: np.ndarray) -> np.ndarray:
        """Makes held-out examples with these classes stand for `shares`."""
        weights = (self.shares[classes] + 1e-9) / np.bincount(classes)[classes]
        return weights / weights.mean()

    def correction(self) -> tuple[np.ndarray, float]:
        """The direction to shift the logits in, and the multiple of it that theory expects."""
        return self._direction, self._expected


def balanced_weights(labels: list[str], classes: np.ndarray) -> dict[str, float]:
    """The `class_weight` with which every class that has examples weighs the same."""
    sizes = np.bincount(classes, minlength=len(labels))
    weights = len(classes) / np.count_nonzero(sizes) / np.maximum(sizes, 1)
    return dict(zip(labels, weights.tolist(), strict=True))
