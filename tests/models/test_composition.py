"""A model has a task, a trainer and a source of data, and a user can supply the task."""

import dataclasses
import json
import pickle
import tracemalloc

import keras
import numpy as np

from bert_blocks.tasks.shared.whole_text import WholeTextTask
from keras_bert_blocks.models.task_model import from_task
from keras_bert_blocks.models.whole_text import WholeTextModel
from tests.helpers import assert_close, tiny_model


def test_a_task_of_ones_own_makes_its_targets_and_decodes_its_results():
    class DoublingTask(WholeTextTask):
        name = "doubling"

        def target_array(self, targets):
            return np.array(targets, "float32")[:, None] / self.model.max_length

        def double(self, texts):
            return self.for_each(texts, None, lambda value: 2 * value[0])

    class Doubler(WholeTextModel):
        task_class = DoublingTask
        label_use = "unused"
        double = from_task(DoublingTask.double)

        def default_loss(self):
            return keras.losses.MeanSquaredError()

    base, texts = tiny_model("encoder", num_layers=1), ["a film", "very good"]
    model = Doubler(base.encoder, tokenizer=base.tokenizer)
    values = model.predict(texts, verbose=0)[:, 0]
    assert model.task == "doubling"
    assert np.isclose(model.evaluate(texts, [48, 96], verbose=0), np.mean((values - [1, 2]) ** 2))
    assert_close(np.array(model.double(texts)), 2 * values)


def test_results_for_thousands_of_labels_are_small_and_still_hold_every_score():
    model, texts = tiny_model(labels=5000), ["a good film"] * 200
    expected = keras.ops.convert_to_numpy(keras.ops.softmax(model.predict(texts, verbose=0)))[0]
    tracemalloc.start()
    results = model.classify(texts)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 12 * 5000 * len(texts)  # Dicts take over 40 bytes a score.
    plain = json.loads(json.dumps(dataclasses.asdict(pickle.loads(pickle.dumps(results[0])))))
    assert list(plain["scores"]) == model.labels
    assert_close(np.array(list(plain["scores"].values())), expected)
    assert plain["scores"][plain["label"]] == plain["score"] == max(plain["scores"].values())
