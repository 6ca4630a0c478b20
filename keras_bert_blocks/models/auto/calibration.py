"""Makes a trained head's probabilities mean what they say, and learns what text is familiar."""

import dataclasses
import itertools
import math
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from bert_blocks.batches.rows import take_rows
from bert_blocks.tasks.shared import familiarity, head_fitting, rejection
from bert_blocks.tasks.shared.familiarity import Familiarity
from bert_blocks.tasks.shared.labels import as_classes
from bert_blocks.tasks.shared.task import softmax
from keras_bert_blocks.models.auto.class_balance import ClassBalance
from keras_bert_blocks.models.auto.head_tuner import HeadTuner
from keras_bert_blocks.training.data_source import Columns

_MOST_FOLLOWED = 1000  # Enough texts to match one model's confidence to another's.


class Trial(NamedTuple):
    """How a model did on examples that it had not seen."""

    logits: np.ndarray
    targets: np.ndarray
    #: Each window's distance from the nearest class centre.
    distances: np.ndarray
    #: For each window, whether its example has the none label. `None` if the labels are not known.
    is_none: np.ndarray | None = None


class Findings(TypedDict):
    """What calibration concluded, in a form that JSON holds, so that a resumed run can use it."""

    #: The logits are to have `shift` added, and then be multiplied by this.
    scale: float
    shift: NotRequired[list[float]]
    #: As `Familiarity.distances`.
    distances: NotRequired[list[float]]
    #: The least familiarity to accept, if there were examples to turn away.
    threshold: NotRequired[float]
    #: As `FitRecord.threshold_examples`.
    threshold_examples: NotRequired[int]
    #: The accuracy on the examples that were `measured`, and that of the commonest class alone.
    accuracy: NotRequired[float]
    commonest: NotRequired[float]
    measured: NotRequired[int]


class Calibrator:
    """Calibrates the model of `head`, which is being trained on `data`.

    Args:
        balance: How common the classes are, if the examples have classes.
        earlier: The familiarity that the model has before this training.
        repeated: Marks the examples of `data` that the model was trained on before.
    """

    def __init__(
        self,
        head: HeadTuner,
        data: Columns,
        balance: ClassBalance | None = None,
        earlier: Familiarity | None = None,
        repeated: np.ndarray | None = None,
    ) -> None:
        self.head, self.data, self.balance, self.earlier = head, data, balance, earlier
        self.repeated = np.zeros(len(data.x), bool) if repeated is None else repeated
        #: For each class, the examples that `earlier` stands for and `data` does not bring again.
        self._earlier_only = np.zeros(head.units)
        if earlier is not None:
            classes = head.classes_of(data)
            # Formats 2 and 3 did not count their examples, so take them to be as many as these.
            usual = len(classes) / len(np.unique(classes))
            counts = usual if earlier.counts is None else earlier.counts
            again = np.bincount(classes[self.repeated], minlength=head.units)
            self._earlier_only = np.maximum(counts - again, 0)

    def centres(self, data: Columns) -> np.ndarray | None:
        """The direction of each class, from these examples and an earlier fit's absent ones."""
        if not self.head.has_classes:
            return None
        vectors, targets = self.head.sample(data)
        centres = self.centres_of(vectors, as_classes(targets))
        if self.earlier is None:
            return centres
        sums = (
            centres * self._sizes(data)[:, None]
            + self.earlier.centres * self._earlier_only[:, None]
        )
        return familiarity.unit_length(sums).astype("float32")

    def centres_of(self, vectors: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """The none label has no centre, since what is like its examples is not familiar."""
        in_scope = classes != self.head.none_class
        return familiarity.find_centres(vectors[in_scope], classes[in_scope], self.head.units)

    def _sizes(self, data: Columns) -> np.ndarray:
        return np.bincount(self.head.classes_of(data), minlength=self.head.units)

    def try_on(self, held_out: Columns, centres: np.ndarray | None) -> Trial:
        vectors, targets, windows = self.head.summarize(held_out)
        if centres is None:
            return Trial(self.head.logits(vectors), targets, np.zeros(0))
        distances = familiarity.distances_to(centres, np.concatenate(windows))
        is_none = np.repeat(as_classes(targets) == self.head.none_class, list(map(len, windows)))
        return Trial(self.head.logits(vectors), targets, distances, is_none)

    def conclude(self, trials: list[Trial]) -> Findings:
        logits, targets, distances = (np.concatenate([x[n] for x in trials]) for n in range(3))
        if not self.head.has_classes:  # Each yes-or-no decision is a choice between two classes.
            logits, targets = (np.c_[0 * x.ravel(), x.ravel()] for x in (logits, targets))
            return {"scale": head_fitting.best_scale(logits, targets)}
        classes, weights, shift = as_classes(targets), np.ones(len(targets)), np.zeros(1)
        shares = np.bincount(classes) / len(classes)
        if balance := self.balance:
            weights, shares = balance.weights_to_measure(classes), balance.shares
            shift = balance.shift(logits, targets, weights)
        is_none = np.concatenate([_none_windows(trial) for trial in trials])
        if is_none.all():  # With nothing in scope to measure on, these are the only guide.
            is_none = ~is_none
        quantiles = familiarity.distance_quantiles(distances[~is_none])
        if self.earlier is not None:  # The held-out examples say nothing of the absent ones.
            share = self._earlier_only.sum() / (self._earlier_only.sum() + len(self.data.x))
            quantiles = share * self.earlier.distances + (1 - share) * quantiles
        found: Findings = {
            "scale": head_fitting.best_scale(logits + shift, targets, weights),
            "shift": shift.tolist(),
            "distances": quantiles.tolist(),
            "accuracy": float(np.mean(weights * ((logits + shift).argmax(axis=1) == classes))),
            "commonest": float(shares.max()),
            "measured": len(classes),
        }
        record = self.head.model.fit_record
        if is_none.any() and not record.has_users_threshold:
            in_scope, others = distances[~is_none], distances[is_none]
            found["threshold"] = rejection.learn_threshold(
                in_scope, others, quantiles, record.threshold, record.threshold_examples
            )
            # A later fit often brings the same examples again, so the counts are not added.
            found["threshold_examples"] = max(len(others), record.threshold_examples)
        return found

    # With too few new examples to measure on, an earlier calibration is the best evidence.

    def earlier_answers(self) -> Trial | None:
        """How the model does on the repeated examples. Call it before training."""
        if self.earlier is None or not self.repeated.any():
            return None
        return self._try_on_repeated(self.earlier.centres)

    def follow_earlier(
        self, earlier: Familiarity, before: Trial | None, centres: np.ndarray | None
    ) -> Findings:
        """More passes over the same examples make a model surer, though no more often right.

        So it is made as sure of the repeated examples as it was `before`.
        """
        shift = self.balance.expected_shift() if self.balance else np.zeros(1)
        if before is None:
            return {"scale": 1.0, "shift": shift.tolist(), "distances": earlier.distances.tolist()}
        after, growth = self._try_on_repeated(centres), 1.0
        if earlier.counts is not None:  # The new examples may have made some classes commoner.
            growth = (self._sizes(self.data) + self._earlier_only + 1) / (earlier.counts + 1)
        wanted = softmax(before.logits + np.log(growth))
        if self.balance:
            shift = self.balance.shift(after.logits, wanted, np.ones(len(wanted)))
        # Known examples drawing closer to their centres is no sign that new texts do.
        distances = familiarity.carried_over(earlier, before.distances, after.distances)
        return {
            "scale": head_fitting.best_scale(after.logits + shift, wanted),
            "shift": shift.tolist(),
            "distances": np.maximum(distances, earlier.distances).tolist(),
        }

    def with_caution(self, found: Findings) -> Findings:
        """Examples that may be known by heart are no reason to be surer, or to turn more away."""
        found = found.copy()
        found["scale"] = min(found["scale"], 1.0)
        if self.earlier is not None:
            found["distances"] = np.maximum(found["distances"], self.earlier.distances).tolist()
        return found

    def _try_on_repeated(self, centres: np.ndarray | None) -> Trial:
        chosen = np.flatnonzero(self.repeated)
        chosen = chosen[:: math.ceil(len(chosen) / _MOST_FOLLOWED)]
        return self.try_on(take_rows(self.data, chosen), centres)

    # Keeping the result

    def scale_head(self, found: Findings) -> None:
        """The temperature goes into the weights, so that every saved form of the model has it."""
        if self.head.layer.trainable:
            (kernel, bias), scale = self.head.weights(), found["scale"]
            self.head.assign(kernel * scale, (bias + found.get("shift", 0)) * scale)

    def keep_familiarity(self, found: Findings, centres: np.ndarray) -> None:
        """Call it after `scale_head`, since familiarity belongs to the weights as they then are."""
        model, counts, readable = self.head.model, None, None
        if self.data.y is not None:
            counts = (self._sizes(self.data) + self._earlier_only).astype("float32")
        if model.tokenizer is not None:
            rows = self.head.rows(self.data)
            sequences = [each.token_ids for each in rows.encodings]
            if self.data.y is not None:  # An example to turn away makes no symbol readable.
                in_scope = as_classes(rows.targets) != self.head.none_class
                sequences = list(itertools.compress(sequences, in_scope))
            size = model.config.vocabulary_size
            readable = familiarity.readable_tokens(model.tokenizer, sequences, size)
            if self.earlier is not None and self.earlier.readable is not None:
                readable |= self.earlier.readable
        learnt = Familiarity(centres, np.array(found["distances"], "float32"), counts, readable)
        record = dataclasses.replace(model.fit_record, familiarity=learnt)
        if "threshold" in found:
            record.threshold = found["threshold"]
            record.threshold_examples = found["threshold_examples"]
        model.adopt_record(record)


def _none_windows(trial: Trial) -> np.ndarray:
    return np.zeros(len(trial.distances), bool) if trial.is_none is None else trial.is_none
