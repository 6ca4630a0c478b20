"""The task `classification`: one label for each text or pair."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_bert_blocks.layers.common import Tensor, serializable
from keras_bert_blocks.models.labels import LabelIndex, finite_numbers
from keras_bert_blocks.models.sequence import SequenceModel, SequenceTask
from keras_bert_blocks.models.task import softmax
from keras_bert_blocks.training import scores

_ONE_HOT_LOSSES = (keras.losses.CategoricalCrossentropy, keras.losses.CategoricalFocalCrossentropy)


@dataclasses.dataclass(frozen=True)
class Classification:
    """The likeliest label, its probability, and the probability of every label."""

    label: str
    score: float
    scores: dict[str, float]


class Classifying(SequenceTask):
    task = "classification"
    labels: list[str]

    def classify(self, texts: Any, *, batch_size: int | None = None) -> Any:
        """Returns a `Classification` for a text or pair, or a list of them for a list."""

        def decode(logits: np.ndarray) -> Classification:
            by_label = dict(zip(self.labels, softmax(logits).tolist(), strict=True))
            label = self.labels[int(logits.argmax())]
            return Classification(label, by_label[label], by_label)

        return self._for_each(texts, batch_size, decode)

    def _target_array(self, targets: list[Any]) -> np.ndarray:
        index = LabelIndex(self.labels)
        if np.size(targets[0]) == 1:
            labels = (np.ravel(target)[0] if np.ndim(target) else target for target in targets)
            y = np.array([index(label, f"`y[{i}]`") for i, label in enumerate(labels)], "int32")
            takes_rows = isinstance(getattr(self, "loss", None), _ONE_HOT_LOSSES)
            return np.eye(len(self.labels), dtype="float32")[y] if takes_rows else y
        rows = finite_numbers(targets, "y")
        if rows.shape[1:] != (len(self.labels),):
            raise ValueError(
                f"`y` must hold a label, or {len(self.labels)} probabilities, for each example. "
                f"Received shape {rows.shape}."
            )
        if not isinstance(getattr(self, "loss", None), keras.losses.SparseCategoricalCrossentropy):
            return rows
        if ((rows == 1).sum(axis=1) != 1).any() or np.count_nonzero(rows) != len(rows):
            raise ValueError(
                "`y` has rows that are not one-hot. For soft targets, compile with `loss=keras."
                "losses.CategoricalCrossentropy(from_logits=True)`. For several labels a text, "
                'use `task="multi_label"`.'
            )
        return rows.argmax(axis=1).astype("int32")

    def _class_weights(self, y: np.ndarray, class_weight: Any) -> np.ndarray:
        return LabelIndex(self.labels).weights(class_weight)[_classes(y)]

    def _score(self, logits: list[np.ndarray], truth: list[Any]) -> dict[str, Any]:
        predicted = np.argmax(logits, axis=1)
        matrix = scores.confusion_matrix(_classes(np.array(truth)), predicted, len(self.labels))
        return {
            "accuracy": float(matrix.trace() / matrix.sum()),
            "macro_f1": scores.macro_f1(matrix.diagonal(), matrix.sum(axis=0), matrix.sum(axis=1)),
            "confusion_matrix": matrix,
        }

    def _from_served(self, outputs: dict[str, np.ndarray]) -> np.ndarray:
        return np.log(np.maximum(outputs["scores"], np.finfo("float32").tiny))


def _classes(y: np.ndarray) -> np.ndarray:
    return y if y.ndim == 1 else y.argmax(axis=1)


@serializable
class TextClassifier(Classifying, SequenceModel):
    """Gives logits `[B, labels]`."""

    @classmethod
    def _check_labels(cls, labels: Any) -> list[str] | None:
        names = super()._check_labels(labels)
        if names is not None and len(names) < 2:
            raise ValueError(
                f"Classification needs at least two `labels`. Received: {names}. "
                'For one score a text, use `task="regression"`.'
            )
        return names

    def _default_loss(self) -> Any:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def _default_metrics(self) -> list[Any]:
        return ["accuracy"]

    def _serve(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"scores": keras.ops.softmax(self(inputs, training=False))}
