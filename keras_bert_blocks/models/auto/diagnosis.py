"""Warnings about data that cannot teach a model, and about a run that has not taught it."""

import functools
from typing import NamedTuple

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import Nest
from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.tasks.shared.labels import as_classes
from bert_blocks.tasks.shared.types import Purpose
from keras_bert_blocks.models.auto.calibration import Findings
from keras_bert_blocks.models.auto.holding_out import first_copies
from keras_bert_blocks.models.auto.plan import make_plan
from keras_bert_blocks.models.recipe import Recipe
from keras_bert_blocks.training.any_optimizer import peak_rate
from keras_bert_blocks.training.fit_arguments import FitArguments
from keras_bert_blocks.training.objectives import AdaptedLoss
from keras_bert_blocks.training.streams import is_stream

_MOST_BATCHES, _SAMPLE = 2000, 200
_LEAST_SPAN_F1 = 0.85
_USE_AUTO = 'Train a new one with `epochs="auto"`, which chooses the steps and the rate.'
# A run is undertrained if this share of the loss of guessing is left, and it was this much
# shorter than the automatic plan.
_LOSS_LEFT, _SHORT = 0.4, 0.6


class SeenTargets:
    """The targets that one call of `fit` has read, by purpose. Of a stream, only the first."""

    def __init__(self) -> None:
        self._parts: dict[str, list[np.ndarray]] = {"fit": [], "evaluate": []}
        self._weights: dict[str, list[np.ndarray]] = {"fit": [], "evaluate": []}
        self.are_weighted = False
        #: The `truth` of some of the examples that were trained on.
        self.sample: list[Nest] = []

    def add(self, purpose: Purpose, rows: TokenRows) -> None:
        if purpose == "fit" and rows.truth is not None and len(self.sample) < _SAMPLE:
            self.sample += list(rows.truth[:: len(rows.truth) // _SAMPLE + 1])
        parts = self._parts.get(purpose)
        if parts is not None and rows and rows.targets is not None and len(parts) < _MOST_BATCHES:
            parts.append(_joined(rows.targets))
            weights = np.ones(len(parts[-1])) if rows.weights is None else _joined(rows.weights)
            self._weights[purpose].append(weights.ravel())
            self.are_weighted |= rows.weights is not None

    def __call__(self, purpose: Purpose) -> np.ndarray | None:
        return np.concatenate(parts) if (parts := self._parts[purpose]) else None

    def weights(self, purpose: Purpose) -> np.ndarray:
        return np.concatenate(self._weights[purpose])


class Guess(NamedTuple):
    """How well a model does that ignores the text. What does not apply is NaN."""

    loss: float = np.nan
    accuracy: float = np.nan


def _joined(values: np.ndarray | list[np.ndarray]) -> np.ndarray:
    """A tagger's rows have a list of targets each."""
    return np.concatenate(values) if isinstance(values, list) else np.asarray(values)


def check_classes(labels: list[str], inputs: np.ndarray, classes: np.ndarray, is_new: bool) -> None:
    """Looks over a classifier's examples before training."""
    if len(np.unique(classes)) == 1:
        raise ValueError(_one_class(labels[classes[0]]))
    if is_new and (absent := np.setdiff1d(np.arange(len(labels)), classes).tolist()):
        checks.announce(f"There are no examples of {_listed(labels, absent)}. Add some.")
    copies = first_copies(inputs)
    if len(clashes := np.flatnonzero(classes != classes[copies])):
        later, first = clashes[0], copies[clashes[0]]
        checks.announce(
            f"Texts appear again with another label ({len(set(copies[clashes]))} in all), such as "
            f"{inputs[first]!r:.80}: {labels[classes[first]]!r} in `y[{first}]` and "
            f"{labels[classes[later]]!r} in `y[{later}]`. The model will divide its probability "
            'between them. Correct the labels, or use `task="multi_label"` if both are right.'
        )


def judge(
    recipe: Recipe,
    seen: SeenTargets,
    history: keras.callbacks.History,
    arguments: FitArguments,
    found: Findings | None,
) -> None:
    """Warns of the first thing that is wrong with a finished fit. `found` is calibration's."""
    y, task = seen("fit"), recipe.learner.text_task
    if y is None or not y.size or "loss" not in history.history:
        return
    problem = None
    if task.has_classes and arguments.epochs != "auto":
        problem = _bad_order(task.labels, as_classes(y), seen("evaluate"), arguments)
    problem = problem or _missed_spans(task.span_f1(seen.sample), arguments)
    if problem := problem or _bad_result(recipe, seen, y, history, arguments, found):
        checks.announce(problem)


def _missed_spans(f1: float | None, arguments: FitArguments) -> str | None:
    """Most words are outside any entity, so a low loss and a high accuracy can hide this."""
    if f1 is None or f1 >= _LEAST_SPAN_F1:
        return None
    remedy = _USE_AUTO
    if arguments.epochs == "auto":
        remedy = "Check that like words are marked alike in every example, or use a stronger model."
    return (
        "The model is undertrained: it cannot reproduce the spans of its own training examples, "
        f"on which its F1 is {f1:.2f}. `report` lists those that it gets wrong. {remedy}"
    )


def _bad_order(
    labels: list[str], classes: np.ndarray, held: np.ndarray | None, arguments: FitArguments
) -> str | None:
    shares = np.bincount(classes) / len(classes)
    if shares.max() == 1:
        return _one_class(labels[classes[0]])
    changes_if_shuffled = (1 - (shares**2).sum()) * len(classes)
    is_sorted = np.count_nonzero(np.diff(classes)) < changes_if_shuffled / 4
    # At best, the batches of a stream are shuffled, and each of those would still hold one class.
    is_shuffled = arguments.shuffle and not is_stream(arguments.data.x)
    if is_sorted and (arguments.validation_split or not is_shuffled):
        harm = "`validation_split` took only the last classes"
        harm = harm if arguments.validation_split else "each class made it forget the others"
        return f'The examples are sorted by label, so {harm}. Shuffle them, or use `epochs="auto"`.'
    if held is not None and (absent := np.setdiff1d(as_classes(held), classes).tolist()):
        return (
            f"The validation data has {_listed(labels, absent)}, which the training data lacks, so "
            "the model has not learnt them here. Move some of those examples into training."
        )
    return None


def _bad_result(
    recipe: Recipe,
    seen: SeenTargets,
    y: np.ndarray,
    history: keras.callbacks.History,
    arguments: FitArguments,
    found: Findings | None,
) -> str | None:
    logs = {name: values[-1] for name, values in history.history.items()}
    guess = _guess(recipe.model.loss, y, seen.weights("fit"))
    # A model with several heads is judged by its first.
    loss = logs[next((n for n in logs if n.endswith("_loss") and n[:4] != "val_"), "loss")]
    name = next((n for n in logs if n.endswith("accuracy")), "")
    contests = [] if seen.are_weighted else [(logs.get(name), guess.accuracy, "in its last epoch")]
    if found and "measured" in found:
        where = f"on {checks.counted(found['measured'], 'held-out example')}"
        contests.append((found["accuracy"], found["commonest"], where))
    elif (held := seen("evaluate")) is not None:
        commonest = _guess(recipe.model.loss, held, np.ones(len(held))).accuracy
        contests.append((logs.get(f"val_{name}"), commonest, "on the validation data"))
    is_short = False
    remedy = "Check the labels, add examples of the rarer ones, or start from a stronger model."
    if arguments.epochs != "auto":
        is_short = _share_of_plan(recipe, history, arguments.batch_size) < _SHORT
        remedy = _USE_AUTO
    for accuracy, commonest, where in contests:
        if accuracy is not None and accuracy <= commonest + 1e-6 and accuracy < 1:
            return (
                f"The model is no better than always giving the commonest class: {where} it was "
                f"right {accuracy:.0%} of the time, against {commonest:.0%}. {remedy}"
            )
    if guess.loss > 0 and loss > guess.loss * (_LOSS_LEFT if is_short else 0.9):
        return (
            f"The model is undertrained: its loss in the last epoch was {loss:.3g}, and guessing "
            f"would give {guess.loss:.3g}. {remedy}"
        )
    return None


def _share_of_plan(
    recipe: Recipe, history: keras.callbacks.History, batch_size: int | None
) -> float:
    """How far the weights could move, against how far `epochs="auto"` would let them."""
    model, run = recipe.model, history.params
    batch_size = batch_size or model.cluster.default_batch_size
    plan = make_plan(recipe, (run["steps"] or 1) * batch_size)
    updates = run["epochs"] / (batch_size * model.trainer.batches_per_update)
    planned_updates = plan.epochs / plan.batch_size
    return updates / planned_updates * (peak_rate(model.optimizer) or plan.rate) / plan.rate


def _guess(loss: object, y: np.ndarray, weights: np.ndarray) -> Guess:
    """The loss is weighted as the model's is, or the two could not be compared."""
    loss, scale = loss.inner if isinstance(loss, AdaptedLoss) else loss, float(weights.mean())
    if not scale > 0:
        return Guess()
    mean = functools.partial(np.average, axis=0, weights=weights)
    if isinstance(loss, keras.losses.MeanSquaredError):
        return Guess(scale * float(mean((y - mean(y)) ** 2).mean()))
    if isinstance(loss, keras.losses.BinaryCrossentropy):
        shares = np.stack([mean(y), 1 - mean(y)])
    elif y.dtype.kind == "i":
        shares = np.bincount(y.ravel(), weights.repeat(y[0].size))[:, None] / (scale * y.size)
    elif isinstance(loss, keras.losses.CategoricalCrossentropy):
        shares = mean(y)[:, None]
    else:
        return Guess()
    entropy = -scale * (shares * np.log(np.maximum(shares, 1e-12))).sum(axis=0).mean()
    is_entropy = type(loss).__name__.endswith(("CategoricalCrossentropy", "BinaryCrossentropy"))
    return Guess(float(entropy) if is_entropy else np.nan, float(shares.max(axis=0).mean()))


def _one_class(label: str) -> str:
    return (
        f"Every example has the label {label!r}, so there is nothing to tell apart. Add examples "
        "of another class."
    )


def _listed(labels: list[str], numbers: list[int]) -> str:
    more = f" and {len(numbers) - 5} more" if len(numbers) > 5 else ""
    return ", ".join(repr(labels[number]) for number in numbers[:5]) + more
