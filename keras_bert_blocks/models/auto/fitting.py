"""What a task model does around the trainer's `fit`: it prepares, remembers and judges."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import split_rows
from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.files.examples import Examples
from bert_blocks.tasks.shared.labels import as_classes
from bert_blocks.tasks.shared.types import Purpose
from bert_blocks.text.readability import check_readable
from keras_bert_blocks.models.auto import diagnosis
from keras_bert_blocks.models.auto.auto_fit import AutoFit
from keras_bert_blocks.models.auto.class_balance import balanced_weights
from keras_bert_blocks.models.auto.head_tuner import HeadTuner
from keras_bert_blocks.models.auto.in_memory import in_memory, preview
from keras_bert_blocks.models.recipe import Recipe
from keras_bert_blocks.models.text_source import Observer
from keras_bert_blocks.models.vocabulary import learn_to_read
from keras_bert_blocks.training import streams
from keras_bert_blocks.training.any_optimizer import update_count
from keras_bert_blocks.training.fit_arguments import FitArguments
from keras_bert_blocks.training.resume import saved_identity

if TYPE_CHECKING:
    from keras_bert_blocks.models.task_model import TaskModel

#: In a training checkpoint's identity: whether the run's tokenizer parts emoji from words.
SYMBOLS_APART = "emoji parted from words"


def fit_task_model(model: TaskModel, arguments: FitArguments) -> keras.callbacks.History:
    check_choices(model.recipe, arguments)
    if isinstance(examples := arguments.data.x, Examples) and model.text_task.has_tags:
        model.text_task.note_lists(examples.values, examples.synonyms)
    arguments = _after_learning_to_read(model, arguments)
    head, seen = model.head_tuner(arguments.batch_size), diagnosis.SeenTargets()
    with remembering_examples(model.recipe) as remember:

        def observe(purpose: Purpose, inputs: np.ndarray, rows: TokenRows) -> None:
            remember(purpose, inputs, rows)
            seen.add(purpose, rows)

        # A language model's targets are neither judged nor held out for calibration.
        observer = None if model.text_task.scores_vocabulary else observe
        source, found = dataclasses.replace(model.data_source, observer=observer), None
        if arguments.epochs == "auto":
            history, found = AutoFit(model.recipe, source, arguments, head, model.tag_tuner()).run()
        else:
            history = model.trainer.fit(source, _prepared(head, arguments) if head else arguments)
    _note_taught(model, seen)
    diagnosis.judge(model.recipe, seen, history, arguments, found)
    model.current_record()  # It says so now, if training has outdated the calibration.
    return history


def _note_taught(model: TaskModel, seen: diagnosis.SeenTargets) -> None:
    """A new class stays untaught until some fit has had an example of it."""
    record, targets = model.fit_record, seen("fit")
    waiting, record.untaught = record.untaught.get("head"), {}
    if waiting and model.text_task.has_classes and targets is not None:
        taught = {model.text_task.labels[number] for number in np.unique(as_classes(targets))}
        if waiting := [label for label in waiting if label not in taught]:
            record.untaught = {"head": waiting}


def check_choices(recipe: Recipe, arguments: FitArguments) -> None:
    if not recipe.model.compiled:
        raise ValueError("Call `compile` before `fit`.")
    if isinstance(arguments.epochs, str):
        checks.check_choice("epochs", arguments.epochs, ["auto"])
    if isinstance(arguments.class_weight, str):
        checks.check_choice("class_weight", arguments.class_weight, ["balanced"])
        if recipe.model is not recipe.learner or not recipe.learner.text_task.has_classes:
            raise ValueError(
                '`class_weight="balanced"` is for a model that gives each text one class, and '
                "learns from its labels alone. Give a weight for each class or each example."
            )


@contextlib.contextmanager
def remembering_examples(recipe: Recipe) -> Iterator[Observer]:
    """Yields an observer that records what is trained on. A fit with no step records nothing."""
    model, learner = recipe.model, recipe.learner
    optimizer, updates = model.optimizer, update_count(model.optimizer)
    # Steps without a record come from a file of version 0.1.0, or from `train_on_batch`.
    if updates and not (learner.fit_record.trained or learner.text_task.scores_vocabulary):
        learner.fit_record.has_unknown_history = True
    before = learner.fit_record.copy()

    def remember(purpose: Purpose, inputs: np.ndarray, rows: TokenRows) -> None:
        if purpose == "fit":
            learner.fit_record.note_trained(inputs)
            if rows.truth is not None:
                learner.text_task.note_targets(rows.truth)

    try:
        yield remember
    finally:
        # Freezing a layer makes the trainer renew the optimizer, which then counts from 0.
        if update_count(model.optimizer) == (updates if model.optimizer is optimizer else 0):
            learner.fit_record.trained = before.trained
            learner.fit_record.held_out = before.held_out
        elif learner.text_task.scores_vocabulary:  # This was pretraining.
            learner.fit_record.from_scratch = False


def _after_learning_to_read(model: TaskModel, arguments: FitArguments) -> FitArguments:
    """Shows the tokenizer the inputs. Returns them as columns, since an iterator is now spent."""
    tokenizer, folder = model.tokenizer, arguments.checkpoint_dir
    data = arguments.data._replace(x=streams.list_if_examples(arguments.data.x))
    arguments, is_stream = arguments.replace(data=data), streams.is_stream(data.x)
    if tokenizer is None or (is_stream and model.text_task.scores_vocabulary):
        return arguments
    if folder is not None and not model.text_task.scores_vocabulary:
        # A run must keep the ids that it began with, and those of version 0.1.0 learnt none.
        begun = model.cluster.on_chief(lambda: saved_identity(folder))
        if begun is not None and not begun.get(SYMBOLS_APART):
            return arguments
    if is_stream:
        steps = arguments.steps_per_epoch
        inputs, is_whole, stream = preview(model.data_source, model.cluster, data.x, steps)
        learn_to_read(model, inputs, is_whole)
        return arguments.replace(data=data._replace(x=stream))
    data = in_memory(model.data_source, model.cluster, data)
    if model.text_task.scores_vocabulary:  # Its head scores every id, so none may change meaning.
        check_readable(tokenizer, data.x)
    else:
        learn_to_read(model, data.x)
    return arguments.replace(data=data)


def _prepared(head: HeadTuner, arguments: FitArguments) -> FitArguments:
    """For a number of epochs: starts a new mean-pooled head, and works out balanced weights."""
    model, is_balanced = head.model, arguments.class_weight == "balanced"
    is_stream = streams.is_stream(arguments.data.x)
    if is_balanced and is_stream:
        raise ValueError(
            '`class_weight="balanced"` cannot count the classes of a stream. Pass lists, give a '
            'weight for each class, or use `epochs="auto"`.'
        )
    starts_head = model.pools_mean and head.is_new and not is_stream
    teaches = bool(head.untaught) and not is_stream
    if not (is_balanced or starts_head or teaches):
        return arguments
    data = learnt = in_memory(model.data_source, model.cluster, arguments.data)
    if data.y is None or not len(data.x):  # The trainer says what is missing.
        return arguments.replace(data=data, class_weight=None)
    if arguments.validation_split and arguments.validation_data is None:
        learnt = split_rows(data, arguments.validation_split)[0]
    if starts_head:
        head.start(learnt)
    elif teaches:
        head.teach_new_labels(learnt)
    if is_balanced:
        weights = balanced_weights(model.text_task.labels, head.classes_of(learnt))
        arguments = arguments.replace(class_weight=weights)
    return arguments.replace(data=data)
