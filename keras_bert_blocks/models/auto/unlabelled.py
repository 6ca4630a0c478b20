"""Lets a calibrated classifier learn from messages that have no labels.

The model labels them itself. Each unsure guess is first smoothed over the message's nearest
neighbours, which corrects some, so one more epoch on the guesses teaches something new. Real logs
are often half out of scope, so only messages among familiar neighbours take part. Some that are
kept aside then show how to be as sure, and turn away as much, as before.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from bert_blocks.batches.rows import Nest, take_rows
from bert_blocks.tasks.classification import ClassifiesTexts
from bert_blocks.tasks.shared import familiarity, head_fitting
from bert_blocks.tasks.shared.familiarity import Familiarity
from bert_blocks.tasks.shared.labels import as_classes
from bert_blocks.tasks.shared.task import softmax
from bert_blocks.text.inputs import with_blanks_as_text
from bert_blocks.text.vectors import unit_length
from keras_bert_blocks.models.auto.head_tuner import HeadTuner
from keras_bert_blocks.models.auto.holding_out import places_in_class, sort_keys
from keras_bert_blocks.models.auto.in_memory import joined
from keras_bert_blocks.training.data_source import Columns

_MOST_TEXTS = 50_000  # Each is compared with every other.
_NEIGHBOURS = 6
#: So that neighbours are mostly of one class, each class must have this many times as many texts.
_TEXTS_A_NEIGHBOUR = 4
#: Edges of the bands of familiarity that are searched for strangers. Below them, all count as such.
_BANDS = np.linspace(0.1, 0.5, 5)
#: Below this share of familiar messages, most of those are strangers that passed by chance.
_LEAST_SHARE = 0.2
_FEWEST_TEXTS = 20
#: A guess this sure is not smoothed, or a class that is rare in the log would be outvoted.
_SURE = 0.9
#: So that a log which is mostly of a few classes does not swamp the others.
_MOST_GUESSES_AN_EXAMPLE = 15
_ASIDE_EVERY, _MOST_ASIDE = 8, 500
_LARGEST_FALL = 0.02  # In accuracy on labelled examples. After a larger one, the epoch is undone.
_ROWS_AT_ONCE = 128


def check_unlabelled(unlabelled: Nest, head: HeadTuner | None) -> list[Nest]:
    """Returns the texts of `fit`'s argument."""
    if not (head and isinstance(task := head.model.text_task, ClassifiesTexts)):
        raise ValueError("`unlabelled` is for a classifier or a model of intents.")
    if isinstance(unlabelled, str):
        raise TypeError("`unlabelled` must be a list of texts. For a file, use `read_examples`.")
    return task.as_inputs(with_blanks_as_text(task.inputs_only(unlabelled), "unlabelled"))


class SelfTraining:
    """Works on the model of `head`, which has learnt `data` and the familiarity `known`."""

    def __init__(
        self, head: HeadTuner, data: Columns, held_out: Columns | None, known: Familiarity
    ) -> None:
        self._head, self._data, self._held_out, self._known = head, data, held_out, known
        self._model, self._task = head.model, head.model.text_task
        self._classes = head.classes_of(data)

    def run(self, texts: list[Nest], train: Callable[[Columns], object]) -> tuple[bool, str]:
        """Has `train` make one pass over some examples.

        Returns:
            Whether the model has changed, and a line on what was done.
        """
        texts = self._new_and_distinct(texts)
        count, texts = len(texts), texts[:_MOST_TEXTS]
        if count < _FEWEST_TEXTS:
            return False, f"Only {count} unlabelled texts are new, so none is used."
        logits, vectors = self._head.read(texts)
        # The machines of a cluster may round differently, and must train on the same examples.
        classes, is_in_scope = self._model.cluster.on_chief(
            lambda: self._guess(texts, logits, vectors)
        )
        if is_in_scope.mean() < _LEAST_SHARE or is_in_scope.sum() < _FEWEST_TEXTS:
            share = f"{is_in_scope.mean():.0%} of the unlabelled texts"
            return False, f"Only {share} are like the examples, so none is used."
        aside = np.arange(len(texts))[::_ASIDE_EVERY][:_MOST_ASIDE]
        taught = np.setdiff1d(np.flatnonzero(is_in_scope), aside)
        guessed = self._as_examples([texts[n] for n in taught], classes[taught])
        most = _MOST_GUESSES_AN_EXAMPLE * self._sizes(self._classes)[classes[taught]]
        fits = places_in_class(guessed.x, classes[taught]) < most
        if not fits.any():
            return False, "The unlabelled texts are like no class's examples, so none is used."

        weights, record = self._model.get_weights(), self._model.fit_record.copy()
        before = self._score()
        examples = joined([self._topped_up(classes[taught][fits]), take_rows(guessed, fits)])
        train(examples)
        self._restore_shares(self._head.classes_of(examples))
        if self._score() < before - _LARGEST_FALL:
            self._model.set_weights(weights)
            self._model.adopt_record(record)
            return False, "The unlabelled texts made it worse on the examples, so that is undone."
        unseen, counts = _standing_for_all(aside, is_in_scope)
        before_training = logits[unseen], vectors[unseen]
        self._restore_calibration([texts[n] for n in unseen], *before_training, counts)
        return True, f"Learnt from {fits.sum():,} of {count:,} unlabelled texts."

    def _sizes(self, classes: np.ndarray) -> np.ndarray:
        return np.bincount(classes, minlength=self._head.units)

    def _topped_up(self, guesses: np.ndarray) -> Columns:
        """The real examples twice, or more in classes with under half their due of guesses."""
        due = len(guesses) / len(self._classes)
        own = self._sizes(guesses) / np.maximum(self._sizes(self._classes), 1)
        repeats = 2 + np.maximum(due / 2 - own, 0).astype(int)
        rows = np.repeat(np.arange(len(self._classes)), repeats[self._classes])
        return take_rows(self._data, rows)

    def _restore_shares(self, trained: np.ndarray) -> None:
        """The probabilities stay those for data like the examples, whatever the log is full of."""
        growth = (self._sizes(trained) + 1) / (self._sizes(self._classes) + 1)
        kernel, bias = self._head.weights()
        self._head.assign(kernel, bias - np.log(growth / growth.mean(), dtype="float32"))

    def _score(self) -> float:
        vectors, targets = self._head.sample(self._held_out or self._data)
        is_right = self._head.logits(vectors).argmax(axis=1) == as_classes(targets)
        return self._model.cluster.on_chief(lambda: float(is_right.mean()))

    def _new_and_distinct(self, texts: list[Nest]) -> list[Nest]:
        """In the form of the examples, and in an order that the file's has no part in."""
        like = self._data.x[0]
        if texts and isinstance(like, tuple) != isinstance(texts[0], tuple):
            raise ValueError("`unlabelled` must hold pairs if the examples do, and else texts.")
        by_words = {str(text).strip(): text for text in map(_in_form_of(like), texts) if text}
        for each in ("", *self._data.x, *(self._held_out.x if self._held_out else ())):
            by_words.pop(str(each).strip(), None)
        texts = list(by_words.values())
        order = np.argsort(sort_keys(np.fromiter(texts, object, len(texts))), kind="stable")
        return [texts[number] for number in order]

    def _guess(
        self, texts: list[Nest], logits: np.ndarray, vectors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each text's class, and whether it seems to be in scope."""
        rows = self._task.prediction_rows(texts)
        sequences = [rows.encodings[row].token_ids for row in np.unique(rows.owners, True)[1]]
        shares = self._known(vectors, sequences)
        count = min(len(texts) // (_TEXTS_A_NEIGHBOUR * self._head.units) + 1, _NEIGHBOURS)
        chances = softmax(logits)
        smooth = _mean_of_nearest(unit_length(vectors), np.c_[chances, shares], count)
        is_sure = chances.max(axis=1, keepdims=True) >= _SURE
        classes = np.where(is_sure, chances, smooth[:, :-1]).argmax(axis=1)
        least = self._model.threshold or 0
        wary = max(least, _where_strangers_end(shares))
        is_familiar = (shares >= least) & (smooth[:, -1] >= wary)
        return classes, is_familiar & (classes != self._head.none_class)

    def _as_examples(self, texts: list[Nest], classes: np.ndarray) -> Columns:
        assert isinstance(self._task, ClassifiesTexts)
        targets = self._task.guessed_targets(texts, classes, like=self._data.y[0])
        weights = self._data.sample_weight
        weights = None if weights is None else np.full(len(texts), weights.mean())
        return self._model.data_source.columns(texts, targets, weights)

    def _restore_calibration(
        self, texts: list[Nest], logits: np.ndarray, vectors: np.ndarray, counts: np.ndarray
    ) -> None:
        """Training on its own guesses makes a model surer of every text, and more at home with it.

        Args:
            texts: Messages that it was not trained on.
            logits, vectors: What it made of them before.
            counts: How many of the log's messages each stands for.
        """
        head, known = self._head, self._known
        sample, targets = head.sample(self._data)
        centres = familiarity.find_centres(sample, as_classes(targets), head.units)
        is_absent = ~centres.any(axis=1) | ~known.centres.any(axis=1)
        centres[is_absent] = known.centres[is_absent]
        new_logits, new_vectors = head.read(texts)
        scale = head_fitting.best_scale(new_logits, softmax(logits), counts / counts.mean())
        kernel, bias = head.weights()
        head.assign(kernel * scale, bias * scale)
        before = familiarity.distances_to(known.centres, vectors)
        after = familiarity.distances_to(centres, new_vectors)
        distances = familiarity.carried_over(known, before.repeat(counts), after.repeat(counts))
        learnt = head.model.cluster.on_chief(
            lambda: dataclasses.replace(known, centres=centres, distances=distances)
        )
        head.model.adopt_record(dataclasses.replace(head.model.fit_record, familiarity=learnt))


def _where_strangers_end(familiarities: np.ndarray) -> float:
    """The familiarity at which the lowest band of mostly in-scope messages begins.

    The familiarities of in-scope messages spread evenly from 0 to 1, so the number above 0.5 shows
    how many each band would hold if the log had no strangers.
    """
    in_scope_a_band = (familiarities >= _BANDS[-1]).sum() * np.diff(_BANDS) / (1 - _BANDS[-1])
    is_clear = np.histogram(familiarities, _BANDS)[0] <= 2 * in_scope_a_band
    return float(_BANDS[np.argmax([*is_clear, True])])


def _standing_for_all(aside: np.ndarray, is_in_scope: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of some messages that were not trained on, and how many each stands for."""
    strangers = np.flatnonzero(~is_in_scope)
    samples = aside[is_in_scope[aside]], strangers[:: len(strangers) // _MOST_ASIDE + 1]
    sizes = [len(sample) for sample in samples]
    counts = np.array([is_in_scope.sum(), len(strangers)]) / np.maximum(sizes, 1)
    return np.concatenate(samples), counts.round().astype(int).repeat(sizes)


def _in_form_of(like: Nest) -> Callable[[Nest], Nest]:
    """Examples with slots may be lists of words, and messages strings, or the reverse."""

    def converted(text: Nest) -> Nest:
        if isinstance(like, list) and isinstance(text, str):
            return text.split()
        return " ".join(text) if isinstance(like, str) and isinstance(text, list) else text

    return converted


def _mean_of_nearest(vectors: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """For each unit vector, the mean of the `values` of the `count` nearest, its own among them."""
    means = []
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        cosines = vectors[start : start + _ROWS_AT_ONCE] @ vectors.T
        nearest = np.argpartition(-cosines, count - 1, axis=1)[:, :count]
        means.append(values[nearest].mean(axis=1))
    return np.concatenate(means)
