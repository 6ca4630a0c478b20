"""Exports a tiny file of each kind, and lists the calls to make on them, good and bad."""

import json
import shutil

from keras_bert_blocks import Tokenizer, export_tflite
from tests.clients.common import (
    LONG_TEXTS,
    MARKUP,
    OLD_TAGGER,
    SHORT_TEXTS,
    record,
    with_settings,
)
from tests.export.tflite.common import LONG, SHORT, wide_model
from tests.helpers import FIXTURES, examples

TEXTS = SHORT_TEXTS + LONG_TEXTS
PAIRS = [
    *(["who lives there?", text] for text in SHORT_TEXTS[::3] + LONG_TEXTS),
    *([text, other] for text in (LONG, LONG_TEXTS[2], "") for other in (SHORT, LONG, LONG * 9)),
]


def _with_tokenizer(task, preset, **options):
    tokenizer = Tokenizer.from_pretrained(preset)
    size = tokenizer.vocabulary_size
    return wide_model(task, tokenizer=tokenizer, vocabulary_size=size, **options)


def _assistant():
    """Learns "none of these", and that each of its two intents has only one kind of slot."""
    slots = ["O", "B-<b>", "I-<b>", "B-LOC", "I-LOC"]
    model = wide_model(
        "intent_slots",
        labels={"intents": [MARKUP, "review"], "slots": slots},
        none_label="other",
        synonyms={"rome": "Roma", "constructor": "x"},
    )
    rows = [
        (text, (MARKUP, [(text.rindex(" ") + 1, len(text), "LOC")]))
        for _, text in examples("question_answering", 20)[0]
    ]
    rows += [(text, ("review", [(4, 8, "<b>")])) for text in examples("classification", 20)[0]]
    rows += [(text, ("other", [])) for text in ("who", "where is a", "not a", "and who is not")]
    model.fit(*map(list, zip(*rows, strict=True)), epochs="auto", verbose=0)
    return model


def _models():
    """Each file's name and model, and the calls to make."""

    def each(method, inputs, **options):
        return [(method, [x] if isinstance(x, str) else x, options) for x in inputs]

    other_calls = each("classify", [SHORT, LONG]) + each("tag", [SHORT, LONG])
    yield "assistant", _assistant(), each("parse", TEXTS) + other_calls
    # RoBERTa's tokens cut through characters, and ALBERT's words run from space to space.
    bioes = ["O", *(f"{role}-{kind}" for kind in "AB" for role in "BIES")]
    tagger = _with_tokenizer("token_classification", "albert-base", labels=bioes)
    yield "tagger", tagger, each("tag", TEXTS)
    options = {"long_text": "tail", "tag_unit": "token", "decoding": "independent"}
    tagger = _with_tokenizer("token_classification", "roberta-base", **options)
    yield "tail", tagger, each("tag", TEXTS)
    options = {"max_answer_length": 2, "allow_no_answer": True, "window_overlap": 5}
    reader = _with_tokenizer("question_answering", "roberta-base", **options)
    yield "reader", reader, each("answer", PAIRS)
    calls = each("classify", TEXTS) + each("classify", [SHORT], threshold=0.1)
    yield "topics", wide_model("multi_label", long_text="windows"), calls
    embedder = wide_model("embedding", long_text="both", prompts={"query": "who is "})
    yield "embedder", embedder, each("embed", TEXTS) + each("embed", [SHORT], promptName="query")
    yield "ranker", wide_model("regression"), each("predict", PAIRS)


def _bad_files():
    """Each file's name and content, and what the error must say."""
    good = (FIXTURES / "format_4/classifier.tflite").read_bytes()

    def flipped(at):
        return good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]

    yield "ids", (FIXTURES / "format_1/classifier.tflite").read_bytes(), "takes token ids"
    yield "ids-2", (FIXTURES / "format_2/familiar.tflite").read_bytes(), "takes token ids"
    yield "empty", b"", "not a TFLite file"
    yield "page", b"<!doctype html>", "not a TFLite file"
    yield "header", good[:8], "cut short"
    yield "half", good[: len(good) // 2], "cut short"
    yield "nearly-whole", good[:-1], "cut short"
    yield "weights", flipped(len(good) // 2), "is damaged .the graph's checksum"
    yield "labels", flipped(good.rindex(b'"positive"') + 2), "is damaged"
    yield "directory", flipped(len(good) - 3), "is damaged"
    yield "newer", with_settings(good, format_version=5), "format version 5.*Upgrade"
    yield "new-task", with_settings(good, task="constructor"), 'task "constructor". Upgrade'


#: A file, a method, its texts and options, and what the error must say.
_BAD_CALLS = [
    ("tagger", "classify", ["a"], {}, "task is token_classification. Call tag"),
    ("ranker", "predict", ["a"], {}, "takes two texts"),
    ("assistant", "classify", ["a", "b"], {}, "takes single texts"),
    ("topics", "classify", ["a"], {"threshold": 2}, "from 0 to 1"),
    ("embedder", "embed", ["a"], {"promptName": "toString"}, "must be one of .*query"),
    ("assistant", "parse", ["a" * 2_000_001], {}, "the limit is 2000000"),
    ("assistant", "parse", ["a"], {"closed": True}, "has been closed"),
    ("released", "tag", [LONG], {}, "earlier keras_bert_blocks.*Export the model again"),
    ("released", "tag", [" " * 999], {}, "earlier keras_bert_blocks.*Export the model again"),
]


def build(folder):
    """Writes each NAME.tflite, the recorded NAME.tflite.zip, and cases.json."""
    calls = {}
    for name, model, wanted in _models():
        calls[name] = wanted
        samples = [(SHORT, "a film")] if name == "ranker" else None
        export_tflite(model, folder / f"{name}.tflite", inputs="text", sample_texts=samples)
    shutil.copy(OLD_TAGGER, folder / "released.tflite")
    calls["released"] = [("tag", [text], {}) for text in [*SHORT_TEXTS[:12], LONG]]
    # It has neither a threshold nor the output `label`.
    shutil.copy(FIXTURES / "format_4/classifier.tflite", folder / "plain.tflite")
    calls["plain"] = [("classify", [text], {}) for text in [*TEXTS, LONG * 9]]

    cases = []
    for name, wanted in calls.items():
        cases += record(folder / f"{name}.tflite", wanted, folder / f"{name}.tflite.zip")
    # Python cuts a long text by characters for a file of format 2, where the clients refuse it.
    cases = [x for x in cases if (x["file"], x["texts"]) != ("released.tflite", [LONG])]
    # A file that keeps a text's head need not read on. No calls are recorded for this text's end.
    (head,) = (x for x in cases if (x["file"], x["texts"]) == ("plain.tflite", [LONG * 9]))
    cases.append({**head, "texts": [LONG * 9 + " the end" * 1000]})
    for name, content, error in _bad_files():
        (folder / f"{name}.tflite").write_bytes(content)
        cases.append(_bad_case(name, "classify", ["a"], {}, error))
    cases += [_bad_case(*call) for call in _BAD_CALLS]
    (folder / "cases.json").write_text(json.dumps(cases))


def _bad_case(name, method, texts, options, error):
    call = {"file": f"{name}.tflite", "method": method, "texts": texts, "options": options}
    return {**call, "error": error}
