import functools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from keras_bert_blocks import BertConfig, Tokenizer, build_bert, export_saved_model
from keras_bert_blocks.graph_tokenizer import to_tensorflow
from tests.helpers import ALL_TASKS, XLNET, assert_close, run_python, tiny_model
from tests.make_references import corpus
from tests.training.scenarios import mirrored

pytestmark = pytest.mark.filterwarnings("ignore:A text of")
TEXTS = ["The film was good.", "", "very " * 99 + "dull"]
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))


def export_and_load(model, path, **options):
    return tf.saved_model.load(str(export_saved_model(model, path, **options)))


def call(loaded, signature, **inputs):
    return loaded.signatures[signature](**{name: tf.constant(x) for name, x in inputs.items()})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a task's model and its loaded export. Saving is slow, so tests share them."""

    @functools.cache
    def export(task):
        model = tiny_model(task, num_layers=1, long_text="head")
        return model, export_and_load(model, tmp_path_factory.mktemp(task) / "m")

    return export


@pytest.mark.slow
def test_a_classifier_from_mixed_precision_under_a_strategy(tmp_path):
    exact = tiny_model(num_layers=1, head_dim=4, long_text="tail")
    with mirrored(2).scope():
        loaded = export_and_load(
            build_bert(exact, task="auto", dtype="mixed_float16"), tmp_path / "m"
        )
    for texts, outputs in [
        (TEXTS, call(loaded, "serving_default", text=TEXTS)),
        (TEXTS, call(loaded, "tokens", **exact.tokenizer(TEXTS))),
        (PAIRS, call(loaded, "pairs", text=TEXTS, text_pair=TEXTS[::-1])),
    ]:
        expected = exact.classify(texts)
        assert outputs["label"].numpy().astype(str).tolist() == [e.label for e in expected]
        assert_close(outputs["scores"], np.array([list(e.scores.values()) for e in expected]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", [task for task in ALL_TASKS if task not in ("classification", "seq2seq")]
)
def test_every_other_task_serves_raw_text(saved, task):
    model, loaded = saved(task)
    is_reader = task == "question_answering"
    inputs = {"question": TEXTS, "context": TEXTS[::-1]} if is_reader else {"text": TEXTS}
    outputs = call(loaded, "serving_default", **inputs)
    expected = model(model.tokenizer(PAIRS if is_reader else TEXTS))
    if not isinstance(expected, dict):
        name = {"multi_label": "scores", "regression": "values", "embedding": "embedding"}.get(
            task, "logits"
        )
        expected = {name: keras.ops.sigmoid(expected) if name == "scores" else expected}
    if task == "intent_slots":
        intents, slots = expected["intent_logits"], expected["slot_logits"]
        expected = {"scores": keras.ops.softmax(intents), "logits": slots}
        for name, part, logits in [("label", "intents", intents), ("labels", "slots", slots)]:
            names = np.array(model.labels[part])[np.argmax(logits, -1)]
            assert outputs[name].numpy().astype(str).tolist() == names.tolist()
    assert_close({name: outputs[name] for name in expected}, expected)


def spans_of(outputs, row, text):
    """Each span's text, its start as a character offset, and its score."""
    columns = (outputs[name].numpy()[row] for name in ("spans", "span_texts", "span_scores"))
    return [
        (spelled.decode(), len(text.encode()[:start].decode()), pytest.approx(score, abs=1e-4))
        for (start, _, _), spelled, score in zip(*columns, strict=True)
        if start >= 0
    ]


STORIES = ["é ann lives in 中文 rome", "", "bob", "👩\u200d💻 who is in Paris, ann?", "ann " * 70]


@pytest.mark.slow
def test_entities_with_offsets(saved):
    model, loaded = saved("token_classification")
    outputs, expected = call(loaded, "serving_default", text=STORIES), model.tag(STORIES)
    assert sum(map(len, expected)) > 10
    for row, entities in enumerate(expected):
        assert [(x.text, x.start, x.score) for x in entities] == spans_of(
            outputs, row, STORIES[row]
        )
        labels = outputs["span_labels"].numpy()[row].astype(str)
        assert [label for label in labels if label] == [x.label for x in entities]
    assert call(loaded, "serving_default", text=[""])["spans"].numpy().tolist() == [[[-1] * 3]]
    assert call(loaded, "serving_default", text=tf.zeros([0], tf.string))["spans"].shape[0] == 0


@pytest.mark.slow
def test_answers_with_offsets(saved):
    (model, loaded), questions = saved("question_answering"), STORIES[::-1]
    outputs = call(loaded, "serving_default", question=questions, context=STORIES)
    for row, x in enumerate(model.answer(questions, STORIES)):
        assert [(x.text, x.start, x.score)] * bool(x.text) == spans_of(outputs, row, STORIES[row])


@pytest.mark.slow
def test_the_relatives_forward_passes(tmp_path):
    model = tiny_model("seq2seq", num_layers=1)
    inputs = {**model.tokenizer(TEXTS), "decoder_token_ids": np.full((len(TEXTS), 3), 7, "int32")}
    outputs = call(export_and_load(model, tmp_path / "bart"), "serving_default", **inputs)
    assert_close(outputs["logits"], model(inputs))
    with pytest.raises(ValueError, match="Generating in the graph is not supported"):
        export_saved_model(model, tmp_path / "bart", raw_text=True)
    model = tiny_model("regression", num_layers=1, **XLNET)
    outputs = call(export_and_load(model, tmp_path / "xlnet"), "serving_default", text=TEXTS)
    assert_close(outputs["values"], model.predict(TEXTS, verbose=0))
    with pytest.raises(ValueError, match="permutation objective cannot be exported"):
        export_saved_model(tiny_model("pretraining", **XLNET), tmp_path / "xlnet")


@pytest.mark.slow
def test_without_raw_text_and_a_failed_export_keeps_the_old_one(tmp_path):
    model = tiny_model("regression", num_layers=1)
    tokens = model.tokenizer(TEXTS)
    expected = model(tokens)
    export_saved_model(model, tmp_path / "m", raw_text=False)
    model.weights[-1].assign([np.nan])
    with pytest.raises(ValueError, match="nothing was written"):
        export_saved_model(model, tmp_path / "m", raw_text=False)
    assert_close(
        call(tf.saved_model.load(tmp_path / "m"), "serving_default", **tokens)["values"], expected
    )
    with pytest.raises(FileExistsError):
        export_saved_model(model, tmp_path)


@pytest.mark.slow
def test_a_tokenizer_that_differs_in_the_graph_is_caught(tmp_path, monkeypatch):
    cased = tiny_model().tokenizer
    cased.backend.normalizer.lowercase = False
    reader = to_tensorflow.Reader(cased)
    monkeypatch.setattr(to_tensorflow, "Reader", lambda tokenizer: reader)
    with pytest.raises(ValueError, match="other tokens than in Python"):
        export_saved_model(tiny_model(num_layers=1), tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_lora_adapters_are_not_dropped(tmp_path):
    model = tiny_model(num_layers=1)
    dense = model.encoder.pooler.dense
    dense.enable_lora(2)
    dense.lora_kernel_b.assign(np.ones((2, 16)))
    with pytest.raises(ValueError, match="LoRA"):
        export_saved_model(model, tmp_path / "m")
    model.save(tmp_path / "m.keras")
    merged = build_bert(tmp_path / "m.keras", task="auto")
    assert_close(merged(model.tokenizer(TEXTS)), model(model.tokenizer(TEXTS)))


@pytest.mark.slow
def test_keras_own_exports(tmp_path):
    model = tiny_model(num_layers=1)
    tokens = model.tokenizer(TEXTS)
    model.export(tmp_path / "m", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "m")
    assert_close(loaded.serve(tokens), model(tokens))
    model.export(tmp_path / "m.tflite", format="litert", verbose=False)
    (logits,) = (
        Interpreter(str(tmp_path / "m.tflite"))
        .get_signature_runner("serving_default")(**tokens)
        .values()
    )
    assert_close(logits, model(tokens))


SERVE = """
import json, sys
sys.modules["keras_bert_blocks"] = None
sys.modules["tensorflow_text"] = None
import tensorflow as tf
texts = json.load(open("texts.json"))
for name in sys.argv[1:]:
    model, ids = tf.saved_model.load(name), []
    for start in range(0, len(texts), 64):
        out = model.signatures["serving_default"](text=tf.constant(texts[start : start + 64]))
        ids += tf.ragged.boolean_mask(out["token_ids"], out["padding_mask"] > 0).to_list()
    json.dump(ids, open(name + ".json", "w"))
"""


@pytest.mark.slow
def test_a_process_without_this_package_gets_the_python_tokenizers_ids(tmp_path, data_dir):
    texts = sorted((t for name in ("awkward", "en", "zh") for t in corpus(name, data_dir)), key=len)
    (tmp_path / "texts.json").write_text(json.dumps(texts))
    expected = {}
    for preset in ("bert-base", "albert-base", "roberta-base"):
        tokenizer = Tokenizer.from_pretrained(preset)
        config = BertConfig(
            vocabulary_size=tokenizer.vocabulary_size,
            num_layers=1,
            num_heads=1,
            hidden_dim=2,
            intermediate_dim=2,
        )
        export_saved_model(build_bert(config, tokenizer=tokenizer), tmp_path / preset)
        expected[preset] = [encoding.token_ids.tolist() for encoding in tokenizer.encode(texts)]
    run_python("-c", SERVE, *expected, cwd=tmp_path)
    for preset, ids in expected.items():
        assert json.loads((tmp_path / f"{preset}.json").read_text()) == ids
