"""Label names, and targets given as names or indices."""

import collections
import numbers
import re
from collections.abc import Mapping

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import Nest, map_arrays
from bert_blocks.text.inputs import as_list


def label_names(labels: Nest) -> list[str]:
    """Returns the names for a list of labels, or for a count."""
    if isinstance(labels, numbers.Integral) and not isinstance(labels, bool):
        checks.check_integer("labels", labels)
        return [str(index) for index in range(int(labels))]
    if isinstance(labels, set | frozenset):
        raise TypeError("`labels` must have an order, and a set has none. Pass `sorted(labels)`.")
    names = [_name(label) for label in as_list(labels, "labels")]
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(
            f"`labels` lists {repeated[0]!r} more than once. It takes the name of each class, "
            "not the label of each example."
        )
    if not names:
        raise ValueError("`labels` is empty. Give the names of the classes, or their count.")
    return names


def plain_labels(labels: Nest) -> Nest:
    """A copy, without Keras's wrappers, of a model's labels: a list, a dict of lists, or `None`."""
    return map_arrays(str, labels)


def label_lists(labels: Nest) -> list[list[str]]:
    """The labels of each of a model's heads."""
    return list(labels.values()) if isinstance(labels, Mapping) else [labels] if labels else []


def _name(label: object) -> str:
    if isinstance(label, bytes):
        return label.decode()
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    return str(label)


class LabelIndex:
    """Looks up a label by its name or, unless some names are numbers themselves, by its index."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._indices = {name: index for index, name in enumerate(names)}
        # With the labels 1 to 5, a target of 1 is the first class, not the second.
        if not any(re.fullmatch(r"-?\d+", name) for name in names):
            self._indices = {str(index): index for index in range(len(names))} | self._indices
        for flag in (False, True):
            if str(int(flag)) in self._indices:
                self._indices.setdefault(str(flag), self._indices[str(int(flag))])

    def __contains__(self, label: object) -> bool:
        return _name(label) in self._indices

    def __call__(self, label: object, where: str) -> int:
        if (index := self._indices.get(_name(label))) is None:
            raise ValueError(
                f"{where} is {label!r}, which is not one of the model's labels. "
                f"{checks.suggest(_name(label), self.names)} To add it, pass the model and the "
                'longer list to `build_bert`, with `task="auto"`.'
            )
        return index

    def weights(self, class_weight: Nest) -> np.ndarray:
        """Turns `class_weight` into a weight for each index."""
        weights = np.ones(len(self.names), "float32")
        for label, weight in class_weight.items():
            weights[self(label, "A key of `class_weight`")] = weight
        return weights


def as_classes(targets: np.ndarray) -> np.ndarray:
    """Each example's class number, given that number or a row of probabilities."""
    return targets if targets.ndim == 1 else targets.argmax(axis=1)


def finite_numbers(values: Nest, name: str) -> np.ndarray:
    try:
        array = np.array(list(values), "float32")
    except (ValueError, TypeError) as error:
        raise ValueError(f"`{name}` must hold numbers, as many for each input: {error}") from error
    if len(bad := np.argwhere(~np.isfinite(array))):
        raise ValueError(f"`{name}[{bad[0, 0]}]` is missing or not finite. Drop that example.")
    return array
