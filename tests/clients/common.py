"""Files, calls and Python's results, against which every client is held."""

import contextlib
import dataclasses
import hashlib
import io
import json
import re
import subprocess
import threading
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from bert_blocks.cli import demo
from bert_blocks.runtime.text_runtime import TextRuntime
from keras_bert_blocks import load_tflite
from tests.export.tflite.common import LONG
from tests.graph_tokenizer.common import AWKWARD, random_texts
from tests.helpers import FIXTURES, ROOT, examples

HERE = Path(__file__).parent
PACKAGE = ROOT / "clients/js"
NODE_MODULES = PACKAGE / "node_modules"
MARKUP = "<img src=x onerror=alert(1)>"
OLD_TAGGER = FIXTURES / "format_2/tagger.tflite"

_ODD = [text for text in AWKWARD if len(text) < 150] + random_texts(30)
#: Each of these fits one call, unless it has many tokens.
SHORT_TEXTS = [
    *["", " ", MARKUP, "\ufeffann lives in rome", "\ud83d ann \ude00 lives in 😀 ROME", "a\0b"],
    *examples("pretraining", 10)[0],
    *_ODD[::3],
]
LONG_TEXTS = [
    LONG,
    "😀\udc00 ann lives in rome. " * 30,
    *(" ".join(_ODD[start::4]) for start in range(4)),
    "".join(_ODD[::5]),
    "中文" * 400,
    "ann " + "x" * 1500 + " lives in rome",
    " " * 2000 + "ann lives in rome",
    " " * 2000,
    *(text.rjust(size) for text in ["é bob lives in paris"] for size in (766, 767, 768)),
]


def requests():
    """200 model-written messages for the quickstart's assistant. Some are for other things."""
    frames = [
        "What's the weather in {city} {day}?",
        "will it rain {day} in {city}",
        "Book me a flight to {city} {day}",
        "i need to fly to {city} 😀",
        "Send {amount} to {person}",
        "pls pay {person} {amount} {day}",
        "Call {person}",
        "Remind me {day} to write to {person}",
        "how big is {city}",
        "Tell {person} a joke about {amount}",
    ]
    values = {
        "city": ["Rome", "New York", "são paulo", "NYC", "Kuala Lumpur", "Oslo", "lisbon"],
        "day": ["tomorrow", "on Friday", "next week", "today", "on March 3", "tonight"],
        "person": ["Ann", "mum", "José", "Dr Patel", "my brother", "Li Wei", "sam"],
        "amount": ["$20", "50 euros", "£7.50", "ten dollars", "300"],
    }
    return [
        frame.format(**{kind: names[row % len(names)] for kind, names in values.items()})
        + "!" * (row // 7)
        for row in range(20)
        for frame in frames
    ]


def units(text):
    """The length in UTF-16."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def as_a_client_gives(result, text):
    """Python's result as JSON's types, with offsets into `text` in UTF-16 units."""
    if isinstance(result, np.ndarray):
        return result.tolist()
    if isinstance(result, list):
        return [as_a_client_gives(item, text) for item in result]
    if not dataclasses.is_dataclass(result):
        return result
    names = [field.name for field in dataclasses.fields(result)]
    fields = {name: as_a_client_gives(getattr(result, name), text) for name in names}
    if "start" in fields:
        fields |= {name: units(text[: fields[name]]) for name in ("start", "end")}
    return fields


def pythons_result(model, method, texts, options):
    if method == "predict":
        return {"values": model.predict([tuple(texts)])[0].tolist()}
    arguments = texts if method == "answer" or len(texts) == 1 else [tuple(texts)]
    keywords = {{"promptName": "prompt_name"}.get(name, name): x for name, x in options.items()}
    return as_a_client_gives(getattr(model, method)(*arguments, **keywords), texts[-1])


def record(path, calls, tensors):
    """Returns a case for each `(method, texts, options)`, with Python's result as `expected`.

    The zip file `tensors` gets what LiteRT gave meanwhile, for a client that has no LiteRT here.
    An entry's name is the hash of a call's inputs, and `layout` says how its outputs lie in it.
    """
    recorded, run = {}, TextRuntime.__call__

    def recording(runtime, inputs):
        outputs = run(runtime, inputs)
        key = hashlib.sha256(b"".join(inputs[name].tobytes() for name in sorted(inputs)))
        recorded[key.hexdigest()] = b"".join(array.tobytes() for array in outputs.values())
        layout = [f"{name} {array.dtype} {array.nbytes}" for name, array in outputs.items()]
        recorded["layout"] = "\n".join([" ".join(sorted(inputs)), *layout])
        return outputs

    model, runtime = load_tflite(path, threads=1), TextRuntime(path.read_bytes())
    cases = []
    with mock.patch.object(TextRuntime, "__call__", recording), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(truncated|The first text of a pair)")
        for method, texts, options in calls:
            runtime.read(tuple(texts))  # A client tries one plain call first. Python may not.
            expected = pythons_result(model, method, texts, options)
            case = {"file": path.name, "method": method, "texts": texts, "options": options}
            cases.append({**case, "expected": expected})
    with zipfile.ZipFile(tensors, "w") as archive:
        for name, content in recorded.items():
            archive.writestr(name, content)
    return cases


def with_settings(content, **changes):
    """A file's content, with other values in its bert_blocks.json."""
    old = zipfile.ZipFile(io.BytesIO(content))
    settings = json.loads(old.read("bert_blocks.json")) | changes
    file = io.BytesIO()
    file.write(content[: settings["graph_size"]])
    with zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            is_changed = name == "bert_blocks.json"
            new.writestr(name, json.dumps(settings) if is_changed else old.read(name))
    return file.getvalue()


def assert_equal(found, expected, where):
    """Everything but floats must be the same."""
    if isinstance(expected, dict):
        assert isinstance(found, dict) and found.keys() == expected.keys(), (where, found)
        for name, value in expected.items():
            assert_equal(found[name], value, f"{where}, {name}")
    elif isinstance(expected, list):
        assert isinstance(found, list) and len(found) == len(expected), (where, found, expected)
        for index, value in enumerate(expected):
            assert_equal(found[index], value, f"{where}, {index}")
    else:
        assert found == pytest.approx(expected, abs=2e-4), where


def assert_results(results, cases):
    assert cases
    for found, case in zip(results, cases, strict=True):
        where = f"{case['file']}, {case['method']}, {case['texts']!r:.200}"
        if "error" in case:
            assert re.search(case["error"], found.get("error", "")), (where, found)
        else:
            assert "error" not in found, (where, found)
            assert_equal(found["result"], case["expected"], where)


def assert_same_decisions(results, cases):
    """For an int4 file, on another build of LiteRT than Python's.

    Activations are rounded to int8 as it runs, so a difference in the last bit can move a score by
    a few hundredths. Where a decision was that close, another is allowed, rarely.
    """
    others = 0
    for found, case in zip(results, cases, strict=True):
        assert "error" not in found, found
        ours, pythons = found["result"], case["expected"]
        where = case["texts"], ours, pythons
        assert ours["scores"] == pytest.approx(pythons["scores"], abs=0.1), where
        assert ours["familiarity"] == pytest.approx(pythons["familiarity"], abs=0.05), where
        assert ours["accepted"] == (ours["familiarity"] >= case["threshold"]), where
        assert ours["scores"][ours["label"]] == max(ours["scores"].values()), where
        assert pythons["score"] - pythons["scores"][ours["label"]] < 0.1, where
        unshared = _unshared_entities(ours["entities"], pythons["entities"], case["texts"][0])
        if unshared and ours["label"] == pythons["label"]:  # Another intent allows other slots.
            assert any(map(_may_have_a_tied_word, unshared)), where
        others += bool(unshared) or any(ours[x] != pythons[x] for x in ("label", "accepted"))
    print(f"{len(cases) - others} of {len(cases)} texts have Python's label, verdict and spans.")
    assert others <= len(cases) // 100


def _unshared_entities(ours, pythons, text):
    """The entities that only one side finds. Wrong offsets or values are never a near tie."""
    content = text.encode("utf-16-le")
    for entity in ours:
        part = content[2 * entity["start"] : 2 * entity["end"]].decode("utf-16-le")
        assert part == entity["text"], (text, entity)
    ours, pythons = ({(x["start"], x["end"], x["label"]): x for x in y} for y in (ours, pythons))
    for key in ours.keys() & pythons.keys():
        assert ours[key]["value"] == pythons[key]["value"], (text, ours[key])
    return [(ours | pythons)[key] for key in ours.keys() ^ pythons.keys()]


def _may_have_a_tied_word(entity):
    """A score is the mean over the words, and a nearly tied tag has a probability under 0.6."""
    words = len(re.findall(r"\w+|\S", entity["text"]))
    return words * (1 - entity["score"]) > 0.4


def run(*command, cwd=None):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, capture_output=True, encoding="utf-8", timeout=600
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result


def manuals_code(language):
    page = (ROOT / "docs/clients.md").read_text()
    return re.findall(f"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


@contextlib.contextmanager
def served(folder):
    with demo.server(folder, 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
