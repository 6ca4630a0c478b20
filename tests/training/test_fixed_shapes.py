"""What a compiler that needs fixed shapes is sent. Nothing is compiled here."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_bert_blocks.training.data_source import Columns
from keras_bert_blocks.training.feeding import Feeder
from keras_bert_blocks.training.step import Runner
from tests.helpers import TRAINABLE_TASKS, examples, tiny_model
from tests.training.scenarios import (
    ONE_DEVICE,
    SCENARIOS,
    assert_same_run,
    mirrored,
    two_texts_a_row,
)


def steps_of(model, x, y=None, batch_size=None, epochs=1):
    model.compile(jit_compile=True)
    trainer = model.trainer
    batcher = trainer.batcher(model.data_source, "fit", Columns(x, y), batch_size, shuffle=True)
    feeder = Feeder.after_building(trainer.runner, "train", batcher, epochs)
    return [step for _ in range(epochs) for step in feeder.ahead(batcher.training_epoch())]


def shapes_of(steps):
    batches = (batch for step in steps for batch in step.batches)
    return {tuple(str(np.shape(x)) for x in keras.tree.flatten(batch)) for batch in batches}


def real_share(steps):
    masks = [batch.x["padding_mask"].numpy() for step in steps for batch in step.batches]
    return sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks)


def reviews(count=1500):
    words = np.random.default_rng(0).lognormal(2.3, 0.5, count).astype(int)
    return ["good " * each for each in words], ["positive"] * count


@pytest.mark.parametrize("form", ["lists", "dataset", "generator"])
def test_sentences_fill_a_few_shapes_though_one_text_is_long(form):
    x, y = reviews()
    x[700] = "good " * 400
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(32)
    data = {"lists": (x, y), "dataset": (dataset,), "generator": (dataset.as_numpy_iterator(),)}
    steps = steps_of(tiny_model(num_layers=1, max_sequence_length=512), *data[form])
    assert len(shapes_of(steps)) <= 4
    assert real_share(steps) > 0.7
    assert sum(step.batches[0].x["token_ids"].shape[1] > 400 for step in steps) < len(steps) / 5
    assert [int(step.batches[0].mask.numpy().sum()) for step in steps] == [32] * 46 + [28]


def test_replicas_share_one_shape_and_each_example_once():
    with mirrored(2).scope():
        model = tiny_model(num_layers=1, max_sequence_length=128)
    steps = steps_of(model, *reviews(300), batch_size=32)
    assert all(len(shapes_of([step])) == 1 for step in steps)
    assert sorted(np.concatenate([x for step in steps for x in step.shares])) == [*range(300)]
    assert real_share(steps) > 0.7


@pytest.mark.parametrize("task", TRAINABLE_TASKS)
def test_every_task_packs_into_a_few_shapes(task):
    steps = steps_of(tiny_model(task, num_layers=1), *examples(task, 400), 32, epochs=2)
    assert len(shapes_of(steps)) <= 4
    assert real_share(steps) > 0.7


def test_a_dataset_that_can_be_read_only_once_is_predicted_whole(monkeypatch):
    monkeypatch.setattr(Runner, "needs_static_shapes", lambda self: True)
    texts, spec = iter(examples("classification", 7)[0]), tf.TensorSpec((), "string")
    dataset = tf.data.Dataset.from_generator(lambda: texts, output_signature=spec)
    assert len(tiny_model(num_layers=1).predict(dataset.batch(2), verbose=0)) == 7


def test_a_generator_that_reuses_its_array_is_read_rightly():
    def batches():
        ids = np.zeros((2, 3), "int32")
        for token in range(5, 10):
            ids[:] = token
            yield ids, np.zeros(2, "int32")

    steps = steps_of(tiny_model(num_layers=1), batches())
    assert [int(step.batches[0].x["token_ids"][0, 0]) for step in steps] == [*range(5, 10)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario", ["windows", "spans with LAMB", "permutations", "BART classifier"]
)
def test_what_no_compiled_test_packs_trains_alike(scenario, on_one_device, monkeypatch):
    expected = on_one_device(scenario)
    monkeypatch.setattr(Runner, "needs_static_shapes", lambda self: True)
    with two_texts_a_row():
        assert_same_run(SCENARIOS[scenario](ONE_DEVICE), expected)
