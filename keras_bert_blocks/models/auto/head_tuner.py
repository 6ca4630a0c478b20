"""Looks at what a whole-text head reads, and starts a new head from the data."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from keras import layers, ops

from bert_blocks.batches.rows import Nest, take_rows
from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.tasks.shared import head_fitting, new_labels
from bert_blocks.tasks.shared.labels import as_classes
from bert_blocks.tasks.shared.task import softmax
from bert_blocks.text.vectors import unit_length
from keras_bert_blocks.models.auto.holding_out import places_in_class
from keras_bert_blocks.training.data_source import Columns

if TYPE_CHECKING:
    from keras_bert_blocks.models.whole_text import WholeTextModel

_SAMPLE, _SAMPLE_A_CLASS = 2000, 10  # Enough examples to place the classes.
_WEAK = 0.75  # A head is weak if its typical loss is above this share of a blind guess's.


def is_untrained(layer: layers.Dense) -> bool:
    """Any training moves the bias off zero, so this holds across saving and loading."""
    return layer.trainable and not ops.convert_to_numpy(layer.bias).any()


class HeadTuner:
    """Works on the model's output layer directly, outside training."""

    def __init__(self, model: WholeTextModel, batch_size: int | None) -> None:
        self.model, self.batch_size = model, batch_size
        self.layer = model.head.output_dense
        self.units: int = self.layer.units
        first_task = model.text_task.parts[0]
        self.has_classes = first_task.has_classes
        self.gives_probabilities = first_task.output_kind in ("classes", "labels")
        #: The number of the class that is to be turned away, or -1.
        self.none_class = -1 if first_task.none_label is None else self.units - 1

    @property
    def is_new(self) -> bool:
        return is_untrained(self.layer)

    @property
    def untaught(self) -> list[int]:
        """The labels that `build_bert` has added to a trained head, by number."""
        names = self.model.fit_record.untaught.get("head", ())
        return [n for n, label in enumerate(self.model.text_task.labels or ()) if label in names]

    def teach_new_labels(self, data: Columns, corrects: bool = False) -> None:
        """Sets their columns from the data, and if it `corrects`, those of the data's others."""
        vectors, targets = self.sample(data)
        old: list[int] = []
        if self.has_classes:
            targets = as_classes(targets)
            new = np.intersect1d(self.untaught, targets).tolist()
            old = np.setdiff1d(targets, new).tolist() if corrects else []
            made_up = new_labels.stand_ins(vectors, targets, self._centres())
            vectors, targets = map(np.concatenate, zip((vectors, targets), made_up, strict=True))
        else:
            new = [number for number in self.untaught if targets[:, number].any()]
        if new:
            kernel, bias = self.weights()
            self.assign(*new_labels.fit_columns((kernel, bias), vectors, targets, new, old))

    def _centres(self) -> np.ndarray:
        """Where each class lies. A model without familiarity shows it only by its kernel."""
        if known := self.model.fit_record.familiarity:
            return known.centres
        kernel = self.weights()[0]
        centres = unit_length((kernel - kernel.mean(axis=1, keepdims=True)).T)
        centres[self.untaught] = 0
        return centres

    def needs_start(self, data: Columns) -> bool:
        """Whether it is new, or knows too little of these classes to be worth keeping."""
        if self.untaught:
            return False
        if self.is_new or not (self.has_classes and self.layer.trainable):
            return self.is_new
        vectors, targets = self.sample(data)
        classes = as_classes(targets)
        chances = softmax(self.logits(vectors))[np.arange(len(classes)), classes]
        has_all = len(np.unique(classes)) == self.units
        return has_all and bool(np.median(chances) < self.units**-_WEAK)

    def rows(self, data: Columns) -> TokenRows:
        targets = None if data.y is None else data.y.tolist()
        if targets is None:
            return self.model.text_task.prediction_rows(data.x.tolist())
        return self.model.text_task.rows(data.x.tolist(), targets, None, None, "fit")

    def classes_of(self, data: Columns) -> np.ndarray:
        return as_classes(first_targets(self.rows(data)))

    def summarize(self, data: Columns) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Each example's mean vector, its target, and the vectors of its windows."""
        rows = self.rows(data)
        windows = [vectors for _, vectors in self.model.infer_summaries(rows, self.batch_size)]
        means = np.stack([vectors.mean(axis=0) for vectors in windows])
        return means, first_targets(rows), windows

    def read(self, inputs: list[Nest]) -> tuple[np.ndarray, np.ndarray]:
        """Each input's logits and its mean vector."""
        rows = self.model.text_task.prediction_rows(inputs)
        found = self.model.infer_summaries(rows, self.batch_size)
        vectors = np.stack([windows.mean(axis=0) for _, windows in found])
        return self.logits(vectors), vectors

    def logits(self, vectors: np.ndarray) -> np.ndarray:
        kernel, bias = self.weights()
        return vectors @ kernel + bias

    def sample(self, data: Columns) -> tuple[np.ndarray, np.ndarray]:
        """The vectors and targets of some examples of every class."""
        targets = first_targets(self.rows(data))
        groups = as_classes(targets) if self.gives_probabilities else np.zeros(len(targets), int)
        most = max(_SAMPLE // len(np.unique(groups)), _SAMPLE_A_CLASS)
        chosen = np.flatnonzero(places_in_class(data.x, groups) < most)
        return self.summarize(take_rows(data, chosen))[:2]

    def start(self, data: Columns) -> None:
        vectors, targets = self.sample(data)
        if self.has_classes:
            kernel, bias = head_fitting.class_directions(vectors, targets, self.units)
            # Confident mistakes in the first steps would damage the encoder.
            scale = min(head_fitting.best_scale(vectors @ kernel + bias, targets), 1)
            self.assign(kernel * scale, bias * scale)
        elif self.gives_probabilities:
            self.assign(*head_fitting.label_directions(vectors, targets, self.units))
        else:
            self.assign(*head_fitting.ridge(vectors, targets, self.model.head.dropout))

    def weights(self) -> list[np.ndarray]:
        return [ops.convert_to_numpy(x).astype("float32") for x in self.layer.weights]

    def assign(self, kernel: np.ndarray, bias: np.ndarray) -> None:
        # The machines of a cluster may round differently, and their weights must be the same.
        self.layer.set_weights(self.model.cluster.on_chief(lambda: [kernel, bias]))

    def name_examples(self, data: Columns) -> Columns | None:
        """The labels' names as examples, whether or not they mean anything."""
        task, sample = self.model.text_task, (data.x[0], data.y[0])
        names = head_fitting.names_in_words(task.column_labels or [])
        found = [task.name_example(task.labels[n], words, sample) for n, words in names.items()]
        if not found or found[0] is None:
            return None
        weights = (
            None if data.sample_weight is None else np.full(len(found), data.sample_weight.mean())
        )
        inputs, targets = map(list, zip(*found, strict=True))
        return self.model.data_source.columns(inputs, targets, weights)

    def names_help(self, data: Columns, names: Columns) -> bool:
        """Whether the labels' names lie near their own classes' examples."""
        vectors, targets, _ = self.summarize(names)
        kernel, bias = head_fitting.class_directions(*self.sample(data), self.units)
        classes = as_classes(targets)
        known = kernel[:, classes].any(axis=0)
        logits = vectors[known] @ kernel + bias
        return bool(np.any(known)) and head_fitting.names_mean_classes(
            logits, classes[known].tolist()
        )


def first_targets(rows: TokenRows) -> np.ndarray:
    """Each example's target, which all of its windows have."""
    return rows.targets[np.unique(rows.owners, return_index=True)[1]]
