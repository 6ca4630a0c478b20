"""Tasks are objects of their own, and the old way of inheriting one still works."""

import dataclasses
import json
import pickle
import tracemalloc

import keras
import numpy as np
from keras_bert_blocks.models.sequence import SequenceModel, SequenceTask

from keras_bert_blocks import export_tflite, load_tflite
from tests.helpers import assert_close, tiny_model


def test_an_inherited_task_keeps_its_methods_in_a_tflite_file(tmp_path):
    class Doubling(SequenceTask):
        task = "doubling"

        def _target_array(self, targets):
            return np.array(targets, "float32")[:, None] / self.max_length

        def double(self, texts):
            return self._for_each(texts, None, lambda value: 2 * value[0])

    class Doubler(Doubling, SequenceModel):
        label_use = "unused"

        def default_loss(self):
            return keras.losses.MeanSquaredError()

    base, texts = tiny_model("encoder"), ["a film", "very good"]
    model = Doubler(base.encoder, tokenizer=base.tokenizer)
    values = model.predict(texts, verbose=0)[:, 0]
    assert np.isclose(model.evaluate(texts, [48, 96], verbose=0), np.mean((values - [1, 2]) ** 2))
    loaded = load_tflite(export_tflite(model, tmp_path / "m.tflite").path)
    assert loaded.task == "doubling"
    assert_close(np.array(loaded.double(texts)), 2 * values, 1e-4)


def test_the_old_hooks_may_be_on_the_model_call_super_or_be_static():
    class Halving(SequenceTask):
        task = "halving"
        default_options = {"long_text": "head", "window_overlap": None, "divisor": 2}  # noqa: RUF012
        _score = staticmethod(lambda results, truth: {"total": float(np.sum(truth))})

        def _rows(self, inputs, targets, *rest):
            return super()._rows(inputs, [y / self.options["divisor"] for y in targets], *rest)

    class Halver(Halving, SequenceModel):
        def _target_array(self, targets):
            return np.array(targets, "float32")[:, None]

    class Alone(SequenceTask, SequenceModel):
        task = "alone"
        _target_array = Halver._target_array

        def _score(self, results, truth):
            return {"total": float(np.sum(truth)) * self.max_length}

    base = tiny_model("encoder")
    for kind, total in [(Halver, 3), (Alone, 6 * 48)]:
        model = kind(base.encoder, tokenizer=base.tokenizer, labels=1, compile=False)
        assert model.report(["a film", "good"], [2, 4]) == {"total": total}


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
