"""What is done to a whole-text head outside training: its start, calibration and familiarity."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from bert_blocks.batches.rows import take_rows
from bert_blocks.tasks.shared import familiarity, head_fitting
from bert_blocks.tasks.shared.task import softmax
from keras_bert_blocks.models.auto.diagnosis import as_classes
from keras_bert_blocks.models.auto.plan import first_targets, places_in_class
from keras_bert_blocks.training.trainer import Columns

_SAMPLE, _SAMPLE_A_CLASS = 2000, 10  # Enough examples to place the classes.
_WEAK = 0.75  # A head is weak if its typical loss is above this share of a blind guess's.


class Trial(NamedTuple):
    """How a model did on examples that it had not seen."""

    logits: np.ndarray
    targets: np.ndarray
    #: From the nearest class centre.
    distances: np.ndarray


class HeadTuner:
    """`data` is always columns of inputs, targets and weights."""

    def __init__(self, model: Any, batch_size: int | None) -> None:
        self.model, self.batch_size = model, batch_size
        self.layer = model.head.output_dense
        self.has_classes = model._activation == "softmax"
        self.gives_probabilities = model._activation is not None
        #: With these, it is calibrated for classes as common as their sizes times their weights.
        self.class_weights: np.ndarray | None = None
        self.class_sizes = np.ones(self.layer.units)

    @property
    def is_new(self) -> bool:
        """Any training moves the bias off zero, so this holds across saving and loading."""
        return self.layer.trainable and not ops.convert_to_numpy(self.layer.bias).any()

    def needs_start(self, data: Columns) -> bool:
        """Whether it is new, or knows too little of these classes to be worth keeping."""
        if self.is_new or not (self.has_classes and self.layer.trainable):
            return self.is_new
        vectors, targets = self.sample(data)
        (kernel, bias), classes = self._weights(), as_classes(targets)
        chances = softmax(vectors @ kernel + bias)[np.arange(len(classes)), classes]
        has_all = len(np.unique(classes)) == self.layer.units
        return has_all and bool(np.median(chances) < self.layer.units**-_WEAK)

    def _rows(self, data: Columns) -> Any:
        targets = None if data[1] is None else data[1].tolist()
        return self.model.text_task.rows(data[0].tolist(), targets, None, None, "fit")

    def _look(self, data: Columns) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each example's mean vector and its target, and the vectors of all the windows."""
        rows = self._rows(data)
        windows = [vectors for _, vectors in self.model._infer_summaries(rows, self.batch_size)]
        means = np.stack([vectors.mean(axis=0) for vectors in windows])
        return means, first_targets(rows), np.concatenate(windows)

    def read(self, inputs: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Each input's logits and its mean vector."""
        rows = self.model.text_task.rows(inputs, None, None, None, "predict")
        found = self.model._infer_summaries(rows, self.batch_size)
        vectors, (kernel, bias) = np.stack([x.mean(axis=0) for _, x in found]), self._weights()
        return vectors @ kernel + bias, vectors

    def sample(self, data: Columns) -> tuple[np.ndarray, np.ndarray]:
        """The vectors and targets of some examples of every class."""
        targets = first_targets(self._rows(data))
        groups = as_classes(targets) if self.gives_probabilities else np.zeros(len(targets), int)
        most = max(_SAMPLE // len(np.unique(groups)), _SAMPLE_A_CLASS)
        chosen = np.flatnonzero(places_in_class(data[0], groups) < most)
        return self._look(take_rows(data, chosen))[:2]

    def start(self, data: Columns) -> None:
        vectors, targets = self.sample(data)
        if self.has_classes:
            kernel, bias = head_fitting.class_directions(vectors, targets, self.layer.units)
            # Confident mistakes in the first steps would damage the encoder.
            scale = min(head_fitting.best_scale(vectors @ kernel + bias, targets), 1)
            self._assign(kernel * scale, bias * scale)
        elif self.gives_probabilities:
            self._assign(*head_fitting.label_directions(vectors, targets, self.layer.units))
        else:
            self._assign(*head_fitting.ridge(vectors, targets, self.model.head.dropout))

    def _weights(self) -> list[np.ndarray]:
        return [ops.convert_to_numpy(x).astype("float32") for x in self.layer.weights]

    def _assign(self, kernel: np.ndarray, bias: np.ndarray) -> None:
        # The machines of a cluster may round differently, and their weights must be the same.
        self.layer.set_weights(self.model.cluster.on_chief(lambda: [kernel, bias]))

    def name_examples(self, data: Columns) -> Columns | None:
        """The labels' names as examples, whether or not they mean anything."""
        task, like = self.model.text_task, (data[0][0], data[1][0])
        names = head_fitting.names_in_words(task.labels or [])
        found = [task.name_example(task.labels[n], words, like) for n, words in names.items()]
        if not found or found[0] is None:
            return None
        weights = None if data[2] is None else np.full(len(found), data[2].mean())
        return self.model._as_columns(*map(list, zip(*found, strict=True)), weights)

    def names_help(self, data: Columns, names: Columns) -> bool:
        vectors, targets, _ = self._look(names)
        kernel, bias = head_fitting.class_directions(*self.sample(data), self.layer.units)
        classes = as_classes(targets)
        known = kernel[:, classes].any(axis=0)
        logits = vectors[known] @ kernel + bias
        return bool(np.any(known)) and head_fitting.names_mean_classes(
            logits, classes[known].tolist()
        )

    def centres(self, data: Columns) -> np.ndarray | None:
        if not self.has_classes:
            return None
        vectors, targets = self.sample(data)
        return familiarity.find_centres(vectors, as_classes(targets), self.layer.units)

    def try_on(self, held_out: Columns, centres: np.ndarray | None) -> Trial:
        vectors, targets, windows = self._look(held_out)
        kernel, bias = self._weights()
        distances = np.zeros(0) if centres is None else familiarity.distances_to(centres, windows)
        return Trial(vectors @ kernel + bias, targets, distances)

    def conclude(self, trials: list[Trial]) -> dict[str, Any]:
        """What `finish` needs, and the figures that judge the run, as JSON can hold them."""
        logits, targets, distances = map(np.concatenate, zip(*trials, strict=True))
        if not self.has_classes:  # Each yes-or-no decision is a choice between two classes.
            logits, targets = (np.c_[0 * x.ravel(), x.ravel()] for x in (logits, targets))
            return {"scale": head_fitting.best_scale(logits, targets)}
        classes, weights, shift = as_classes(targets), np.ones(len(targets)), np.zeros(1)
        if self.class_weights is not None:
            weights = (self.class_sizes * self.class_weights)[classes] + 1e-6
            weights /= np.bincount(classes)[classes]
            weights /= weights.mean()
            lean = np.log(np.maximum(self.class_weights, 1e-3))
            shift = head_fitting.best_shift(logits, targets, weights, lean - lean.mean())
        return {
            "scale": head_fitting.best_scale(logits + shift, targets, weights),
            "shift": shift.tolist(),
            "distances": familiarity.distance_quantiles(distances).tolist(),
            "accuracy": float(np.mean(weights * ((logits + shift).argmax(axis=1) == classes))),
            "commonest": float(np.bincount(classes, weights).max() / len(classes)),
        }

    def finish(self, found: dict[str, Any], centres: np.ndarray | None) -> None:
        """The temperature goes into the weights, so that every saved form has it."""
        if self.layer.trainable:
            (kernel, bias), scale = self._weights(), found["scale"]
            self._assign(kernel * scale, (bias + found.get("shift", 0)) * scale)
        if centres is not None:
            distances = np.array(found["distances"], "float32")
            self.model._familiarity = familiarity.Familiarity(
                centres, distances, self.model._stamp()
            )
