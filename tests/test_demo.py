"""The demo page, and the manual's JavaScript, in headless Chromium with no outside network."""

import contextlib
import os
import re
import shutil
import threading
import urllib.request
from pathlib import Path

import pytest

from bert_blocks.cli import commands, demo
from keras_bert_blocks import Tokenizer, export_tflite, load_tflite
from tests.export.tflite.common import LONG, SHORT, put_on_grid, wide_model
from tests.graph_tokenizer.common import AWKWARD, random_texts
from tests.helpers import FIXTURES, ROOT, examples

pytestmark = pytest.mark.filterwarnings("ignore:.*truncated", "ignore:The first text of a pair")

TAGGER = FIXTURES / "format_2/tagger.tflite"
VARIABLE = "BERT_BLOCKS_NODE_MODULES"
MARKUP = "<img src=x onerror=alert(1)>"
# A text area turns "\r" into "\n", and the page shows nothing for an empty text.
_HARD = [x for x in AWKWARD + random_texts(60) if 0 < len(x) < 150 and not re.search("[\0\r]", x)]
TEXTS = [MARKUP, LONG, *examples("pretraining", 48)[0], *_HARD][:200]

SHOWN = """() => ({
  bars: [...document.querySelectorAll("#classes:not([hidden]) .bar")].map(
    (bar) => [...bar.children].map((part) => part.textContent)),
  parts: [...document.querySelector("#marked").childNodes].map(
    (part) => [part.textContent, part.nodeName == "MARK" ? part.dataset.label ?? "" : null]),
  unfamiliar: !document.querySelector("#unfamiliar").hidden,
  notice: document.querySelector("#notice").textContent,
  status: document.querySelector("#status").textContent,
})"""


@contextlib.contextmanager
def served(folder):
    with demo.server(folder, 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def test_the_command_writes_a_page_that_the_server_gives_out(tmp_path, capsys):
    model = shutil.copy(TAGGER, tmp_path / "a&b $name.tflite")
    for _ in range(2):  # It replaces its own folder.
        assert commands.main(["demo", str(model)]) == 0
    folder = Path(capsys.readouterr().out.splitlines()[-1].removeprefix("saved: "))
    assert (folder / "model.tflite").read_bytes() == TAGGER.read_bytes()
    assert "<h1>a&amp;b $name</h1>" in (folder / "index.html").read_text()
    with served(folder) as address:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            address + "demo.js"
        )
        assert reply.headers["Content-Type"] == "text/javascript"


def test_the_command_loses_nothing(tmp_path, capsys):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/demo.js").write_text("mine")
    for arguments, message in [
        ([FIXTURES / "format_1/classifier.tflite", "-o", tmp_path / "a"], "--inputs text"),
        ([TAGGER, "-o", tmp_path / "mine"], "is not a demo page"),
        ([TAGGER, "-o", tmp_path / "a", "--runtime", tmp_path], "npm install @litertjs/core"),
    ]:
        assert commands.main(["demo", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "demo.js"]


def test_neither_an_exports_folder_nor_the_runtimes_is_replaced(tmp_path, capsys):
    assets, page = tmp_path / "assets", tmp_path / "page"
    assets.mkdir()
    (assets / "model.labels.json").write_text("mine")
    assert commands.main(["demo", str(TAGGER), "-o", str(page)]) == 0
    (page / "node_modules").mkdir()
    for arguments, message in [
        ([assets], "is not a demo page"),
        ([page, "--runtime", page / "node_modules"], "it is in use"),
    ]:
        assert commands.main(["demo", str(TAGGER), "-o", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
    assert (assets / "model.labels.json").read_text() == "mine"


@pytest.fixture(scope="module")
def browser():
    if not os.environ.get(VARIABLE):
        pytest.skip(f"set {VARIABLE} to a node_modules with LiteRT.js (docs/development.md)")
    from playwright.sync_api import sync_playwright

    no_network = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[no_network, "--no-proxy-server", "--disable-gpu", "--disable-quic"],
        )


@contextlib.contextmanager
def opened(browser, path):
    """Yields the page once it is ready, and checks that typing then sends nothing."""
    folder = path.with_name("page")
    demo.write_page(path, folder, Path(os.environ[VARIABLE]))
    page, requests = browser.new_page(viewport={"width": 390, "height": 700}), []
    page.on("request", lambda request: requests.append(request.url))
    with served(folder) as address:
        page.goto(address)
        page.wait_for_selector("body[aria-busy=false], #notice:not([hidden])")
        assert page.text_content("#notice") == ""
        loading = list(requests)
        yield page
    assert requests == loading and all(url.startswith(address) for url in loading)
    assert page.evaluate("document.images.length") == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.close()


def typed(page, text, box="#text"):
    page.fill(box, text)
    page.wait_for_selector("body[aria-busy=false]")
    return page.evaluate(SHOWN)


def marks(shown):
    """Each mark's first and last character, and its label."""
    found, start = [], 0
    for text, label in shown["parts"]:
        found += [(start, start + len(text), label)] * (label is not None)
        start += len(text)
    return found


@pytest.mark.slow
def test_the_page_gives_pythons_labels_and_spans(browser, tmp_path):
    labels = {"intents": [MARKUP, "b", "c"], "slots": ["O", "B-<b>", "I-<b>", "B-LOC", "I-LOC"]}
    model = wide_model("intent_slots", labels=labels, long_text="head")
    export_tflite(model, tmp_path / "m.tflite", inputs="text")
    expected = model.parse(TEXTS)
    assert len(expected) == 200 and len({result.label for result in expected}) > 1
    with opened(browser, tmp_path / "m.tflite") as page:
        for text, result in zip(TEXTS, expected, strict=True):
            shown = typed(page, text)
            label, share = shown["bars"][0]
            assert label == result.label, text
            assert float(share[:-1]) == pytest.approx(100 * result.score, abs=0.06)
            assert marks(shown) == [(x.start, x.end, x.label) for x in result.entities], text
            assert "".join(part for part, _ in shown["parts"]) == text
            assert bool(shown["notice"]) == (len(model.tokenizer.tokenize(text)) > 46)
        assert re.fullmatch(r"[\d.]+ ms on this device", shown["status"])


@pytest.mark.slow
def test_the_page_reads_the_tail_of_a_text_that_overflows_the_buffer(browser, tmp_path):
    model = wide_model("token_classification", long_text="tail")
    export_tflite(model, tmp_path / "m.tflite", inputs="text")
    text = "中文 " * 300 + "ann lives in rome " * 20
    expected = [(x.start, x.end, x.label) for x in model.tag(text)]
    with opened(browser, tmp_path / "m.tflite") as page:
        shown = typed(page, text)
    assert expected and marks(shown) == expected and shown["notice"]


@pytest.mark.slow
def test_the_page_runs_an_int4_file(browser, tmp_path):
    model = wide_model("classification", labels=40, head_dim=16, hidden_dim=48, pooling="mean")
    put_on_grid(model)
    export_tflite(model, tmp_path / "m.tflite", inputs="text", quantization="int4")
    texts = TEXTS[::10]
    with opened(browser, tmp_path / "m.tflite") as page:
        for text, result in zip(texts, model.classify(texts), strict=True):
            bars = {label: float(share[:-1]) for label, share in typed(page, text)["bars"]}
            assert result.label in bars, text
            expected = {label: 100 * result.scores[label] for label in bars}
            assert bars == pytest.approx(expected, rel=0.05, abs=0.06), text


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["albert-base", "roberta-base"])
def test_the_page_marks_an_answer(browser, tmp_path, preset):
    tokenizer = Tokenizer.from_pretrained(preset)
    options = {"vocabulary_size": tokenizer.vocabulary_size, "max_answer_length": 3}
    model = wide_model("question_answering", tokenizer=tokenizer, **options)
    export_tflite(model, tmp_path / "m.tflite", inputs="text")
    context = "é ann lives in 中文 rome"
    answer = model.answer("who?", context)
    with opened(browser, tmp_path / "m.tflite") as page:
        page.keyboard.type("who?")
        assert marks(typed(page, context, "#text_pair")) == [(answer.start, answer.end, "")]


@pytest.mark.slow
def test_the_default_page_with_a_stand_in_for_the_published_runtime(browser, tmp_path):
    def answer(route):
        package, file = re.fullmatch(r".*/(@litertjs/.*)@[\d.]+/(.*)", route.request.url).groups()
        path = Path(os.environ[VARIABLE], package, file)
        route.fulfill(path=path, headers={"Access-Control-Allow-Origin": "*"})

    demo.write_page(TAGGER, tmp_path / "page", None)
    page, text = browser.new_page(), "ann lives in rome"
    page.route(re.compile("^https://"), answer)
    with served(tmp_path / "page") as address:
        page.goto(address)
        found = marks(typed(page, text))
    assert found and found == [(x.start, x.end, x.label) for x in load_tflite(TAGGER).tag(text)]


@pytest.mark.slow
def test_none_of_these_and_the_manuals_javascript(browser, tmp_path):
    model, (x, y) = wide_model("classification"), examples("classification", 60)
    model.fit(x, y, epochs="auto", verbose=0)
    path = tmp_path / "reviews.tflite"
    export_tflite(model, path, inputs="text", quantization="int8", sample_texts=x)
    texts = [*x[:5], SHORT, "bob lives in rome", "中文", "? ? ?"]
    unfamiliar = [result.familiarity < 0.05 for result in load_tflite(path).classify(texts)]
    assert set(unfamiliar) == {False, True}

    (script,) = re.findall(r"```js\n(.*?)```", (ROOT / "docs/mobile.md").read_text(), re.DOTALL)
    with opened(browser, path) as page:
        assert [typed(page, text)["unfamiliar"] for text in texts] == unfamiliar
        imports = page.evaluate("document.querySelector('[type=importmap]').outerHTML")
    (tmp_path / "node_modules").symlink_to(os.environ[VARIABLE])
    (tmp_path / "index.html").write_text(
        imports.replace("./litert/", "./node_modules/@litertjs/")
        + f'<body><script type="module">{script}</script>'
    )
    page = browser.new_page()
    with served(tmp_path) as address, page.expect_console_message(lambda x: x.type == "log") as log:
        page.goto(address)
    assert log.value.text == model.classify("What a film!").label
