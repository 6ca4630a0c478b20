"""Each kind of file on the oldest runtime that it claims, on later ones, and on ARM."""

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from benchmarks.tflite_runtimes import OTHER_RUNTIMES, as_buffer
from keras_bert_blocks import Tokenizer, export_tflite
from keras_bert_blocks.layers import CRF
from tests.clients.common import requests
from tests.export.tflite.common import (
    CODED,
    LONG,
    SHORT,
    claimed_runtime,
    put_on_grid,
    random_inputs,
    wide_model,
    with_familiarity,
)
from tests.graph_tokenizer.common import AWKWARD, Bare
from tests.helpers import LABELS, assert_close, examples

pytestmark = pytest.mark.filterwarnings("ignore:The int. file")
TEXTS = [SHORT, LONG, *AWKWARD[::8], *examples("classification", 10)[0]]
LISTS = ["truncated", "text_tokens"]
SPANS = ["spans", "span_scores", *LISTS]
#: Each file's inputs and outputs, in the order that docs/mobile.md gives.
ORDER = {
    ("text", "intent_slots"): (["text"], ["scores", "familiarity", *SPANS, "logits", "label"]),
    ("text", "classification"): (["text"], ["scores", "familiarity", *LISTS, "label"]),
    ("text", "question_answering"): (["text", "text_pair"], [*SPANS, "start_logits", "end_logits"]),
    ("text", "embedding"): (["text"], ["embedding", *LISTS]),
    ("ids", "intent_slots"): (
        ["token_ids", "padding_mask", "segment_ids"],
        ["scores", "logits", "familiarity"],
    ),
    ("ids", "embedding"): (["token_ids", "padding_mask", "segment_ids"], ["embedding"]),
}


def calls_for(path):
    details = Interpreter(model_path=str(path)).get_input_details()
    if details[0]["name"] == "text":
        buffers = [as_buffer(text, details[0]["shape"][0]) for text in TEXTS]
        return [[buffers[n - k] for k in range(len(details))] for n in range(len(buffers))]
    batch = random_inputs(4, 16)
    return [[rows[None, number] for rows in batch.values()] for number in range(4)]


def assert_same_everywhere(run_on, path, calls, tolerance):
    """Integers must be equal, but for a `label` whose scores are a near tie in a quantized file."""
    names = [x["name"] for x in Interpreter(model_path=str(path)).get_output_details()]
    expected = dict(zip(names, *run_on("current", [(path, calls)]), strict=True))
    is_clear = np.ones(len(calls), bool)
    if "label" in expected and tolerance > 1e-3:
        is_clear = np.diff(np.sort(expected["scores"][:, 0]))[:, -1] > 2 * tolerance
    oldest = OTHER_RUNTIMES.index(claimed_runtime(path))
    places = [(runtime, "cpu") for runtime in OTHER_RUNTIMES[oldest:]]
    for runtime, processor in [*places, ("2.17", "cpu without XNNPACK")]:
        (found,) = run_on(runtime, [(path, calls)], processor)
        for ours, (name, theirs) in zip(found, expected.items(), strict=True):
            allowed = tolerance * max(np.abs(theirs).max(), 1) if ours.dtype == "float32" else 0
            gaps = np.abs(ours - theirs)[is_clear if name == "label" else slice(None)]
            assert (gaps <= allowed).all(), (runtime, processor, name, gaps.max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "task", "quantization", "length", "overrides", "oldest"),
    [
        ("text", "intent_slots", "float32", None, CODED, "2.12"),
        ("text", "question_answering", "float16", None, {}, "2.12"),
        ("text", "classification", "int8", None, CODED, "2.12"),
        ("text", "embedding", "int4", None, {}, "2.17"),
        ("ids", "intent_slots", "int8", None, {"activation": "relu"}, "2.12"),
        ("ids", "intent_slots", "float16", 16, {}, "2.12"),
        ("ids", "embedding", "float32", 16, CODED, "2.12"),
        ("ids", "embedding", "int4", 16, CODED, "2.17"),
    ],
)
def test_each_kind_of_file(run_on, tmp_path, inputs, task, quantization, length, overrides, oldest):
    model = wide_model(task, **overrides)
    if model.text_task.has_classes:
        with_familiarity(model)
    if quantization == "int4":
        put_on_grid(model)
    path = tmp_path / "m.tflite"
    report = export_tflite(
        model, path, inputs=inputs, quantization=quantization, sequence_length=length
    )
    assert claimed_runtime(path) == oldest
    interpreter = Interpreter(model_path=str(path))
    ends = interpreter.get_input_details(), interpreter.get_output_details()
    assert tuple([x["name"] for x in side] for side in ends) == ORDER[inputs, task]
    assert ", ".join(ORDER[inputs, task][1]) in str(report)
    tolerance = 0.03 if quantization.startswith("int") else 1e-4
    assert_same_everywhere(run_on, path, calls_for(path), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["albert-base", "roberta-base"], ids=["Unigram", "BPE"])
def test_the_other_kinds_of_tokenizer(run_on, tmp_path, preset):
    tokenizer = Tokenizer.from_pretrained(preset).limited(64, announce=False)
    path = tmp_path / "m.tflite"
    path.write_bytes(Bare(tokenizer, max_bytes=1024, length=64).content)
    assert_same_everywhere(run_on, path, calls_for(path), 0)


@pytest.mark.slow
@pytest.mark.parametrize("length", [None, 16], ids=["dynamic", "static"])
def test_a_model_of_your_own_with_a_crf(run_on, tmp_path, length):
    keras.utils.set_random_seed(0)
    inputs = [keras.Input((length,), dtype="int32", name=name) for name in random_inputs(1, 1)]
    logits = keras.layers.Embedding(100, 5)(inputs[0] + inputs[2])
    tags = CRF(LABELS["token_classification"])(logits, padding_mask=inputs[1])
    path = export_tflite(keras.Model(inputs, tags), tmp_path / "m.tflite").path
    assert claimed_runtime(path) == "2.12"
    assert_same_everywhere(run_on, path, calls_for(path), 0)


@pytest.mark.slow
def test_the_quickstarts_labels_and_spans_over_200_texts(run_on, quickstart):
    """Activations are rounded to int8, so another build's last bit can decide a near tie."""
    assert claimed_runtime(quickstart.path) == "2.17"
    interpreter = Interpreter(model_path=str(quickstart.path))
    (size,) = interpreter.get_input_details()[0]["shape"]
    names = [x["name"] for x in interpreter.get_output_details()]
    jobs = [(quickstart.path, [[as_buffer(text, size)] for text in requests()])]

    def outputs_on(runtime):
        return dict(zip(names, *run_on(runtime, jobs), strict=True))

    expected = outputs_on("current")
    assert len(set(expected["label"].flat)) > 3 and (expected["spans"][:, 0] >= 0).mean() > 0.5
    for runtime in ("2.17", "1.0.1", "arm"):
        found = outputs_on(runtime)
        assert all(np.array_equal(found[name], expected[name]) for name in LISTS)
        assert all(np.isfinite(values).all() for values in found.values())
        assert_close(found["scores"], expected["scores"], 0.1)
        assert_close(found["familiarity"], expected["familiarity"], 0.05)
        is_same = (found["spans"] == expected["spans"]).all(axis=(1, 2))
        is_same &= (found["label"] == expected["label"]).ravel()
        print(f"On {runtime}, {is_same.sum()} of {len(is_same)} have the same label and spans.")
        assert is_same.sum() >= 198, runtime
        # Only a near tie can go the other way on logits this close.
        assert_close(found["logits"][~is_same], expected["logits"][~is_same], 0.5)
