"""The demo page, in headless Chromium and Firefox, with no outside network."""

import contextlib
import itertools
import json
import re
import shutil

import pytest

from bert_blocks.cli import demo
from keras_bert_blocks import export_tflite, load_tflite
from tests.clients import firefox
from tests.clients.common import (
    MARKUP,
    NODE_MODULES,
    OLD_TAGGER,
    assert_same_decisions,
    served,
    units,
    with_settings,
)
from tests.export.tflite.common import LONG, SHORT, put_on_grid, wide_model
from tests.graph_tokenizer.common import AWKWARD, random_texts
from tests.helpers import FIXTURES, examples

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*truncated")]

OUTSIDE = re.compile("^https://")
READY = "body[aria-busy=false], [role=alert]:not([hidden])"
# Types as a user would, waits for the answer, and returns what can be seen.
TYPE = """async ([text, box]) => {
  const all = (selector) =>
    [...document.querySelectorAll(selector)].filter((node) => node.checkVisibility());
  const texts = (selector) => all(selector).map((node) => node.textContent);
  const offset = (node) => {
    const range = new Range();
    range.setStart(document.querySelector("#marked"), 0);
    range.setEndBefore(node);
    return range.toString().length;
  };
  document.querySelector(box).value = text;
  document.querySelector(box).dispatchEvent(new Event("input"));
  while (document.body.ariaBusy === "true") await new Promise((go) => setTimeout(go));
  return {
    bars: all(".bar").map((bar) => [...bar.children].map((part) => part.textContent)),
    chosen: texts(".bar.chosen span"),
    marks: all("mark").map((x) => [offset(x), offset(x) + x.textContent.length, x.dataset.label]),
    notes: all("mark").map((mark) => [mark.dataset.note, mark.classList.contains("doubtful")]),
    known: texts("#about li"),
    unread: texts("s").join(""),
    ...Object.fromEntries(
      ["marked", "doubt", "notice", "values", "status"].map((id) => [id, texts(`#${id}`).join()])),
  };
}"""
# The page does not show every score, so this module asks the page's own client for them.
PARSE_ALL = """
import { load } from "./client/web.js";

const model = await load("model.tflite");
const results = [];
for (const text of texts) results.push({ result: await model.parse(text) });
document.body.dataset.results = JSON.stringify(results);
"""
ADD_MODULE = """(src) => document.head.append(
  Object.assign(document.createElement("script"), { type: "module", src }))"""
# The least contrast of any text with the nearest opaque background, by WCAG's formula.
CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((x) => x / 255)
    .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4))
    .reduce((sum, x, at) => sum + x * [0.2126, 0.7152, 0.0722][at], 0.05);
  return Math.min(...[...document.querySelectorAll("body *")].filter((x) => x.checkVisibility())
    .map((node) => {
      if (getComputedStyle(node).opacity !== "1") return 0;
      const back = getComputedStyle(node.closest("section, body")).backgroundColor;
      const ratio = light(getComputedStyle(node).color) / light(back);
      return Math.max(ratio, 1 / ratio);
    }));
}"""


@pytest.fixture
def opened(tmp_path):
    """Yields a file's page once it is ready, and checks that typing then sends nothing."""

    @contextlib.contextmanager
    def open_page(browser, path):
        demo.write_page(path, tmp_path / "page", NODE_MODULES)
        page, requests = browser.new_page(viewport={"width": 390, "height": 700}), []
        page.on("request", lambda request: requests.append(request.url))
        with served(tmp_path / "page") as address:
            page.goto(address)
            page.wait_for_selector(READY)
            assert alerts(page) == ""
            loading = list(requests)
            yield page
        assert requests == loading and all(url.startswith((address, "data:")) for url in loading)
        assert page.evaluate("document.images.length") == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.close()

    return open_page


def alerts(page):
    return " ".join(page.locator("[role=alert]:visible").all_inner_texts())


def typed(page, text, box="#text"):
    return page.evaluate(TYPE, [text, box])


def typable(cases, file, method):
    """A text area turns "\\r" into "\\n", and the page shows nothing for a blank text."""
    return [
        (case["texts"], case["expected"])
        for case in cases
        if (case["file"], case["method"]) == (file, method) and "expected" in case
        if all(
            re.search(r"\w", x) and not re.search("[\0\r\ud800-\udfff]", x) for x in case["texts"]
        )
    ]


def marks_of(entities):
    return [[entity["start"], entity["end"], entity.get("label", "")] for entity in entities]


def test_the_page_gives_pythons_labels_and_spans(chromium, opened, files, cases):
    verdicts = set()
    with opened(chromium, files / "assistant.tflite") as page:
        for (text,), parse in typable(cases, "assistant.tflite", "parse"):
            shown = typed(page, text)
            label, share = shown["bars"][0]
            assert label == parse["label"], text
            assert float(share[:-1]) == pytest.approx(100 * parse["score"], abs=0.06)
            assert (shown["marked"], shown["marks"]) == (text, marks_of(parse["entities"]))
            assert shown["notice"] == shown["unread"] == ""
            verdict = shown["doubt"].partition(".")[0]
            is_sure = parse["familiarity"] >= 0.25 and parse["score"] >= 0.75
            wanted = "" if is_sure else "Unsure"
            assert verdict == (wanted if parse["accepted"] else "None of these"), text
            assert shown["chosen"] == [label] * parse["accepted"]
            for (note, is_doubtful), entity in zip(shown["notes"], parse["entities"], strict=True):
                assert is_doubtful == (entity["score"] < 0.75 or not parse["accepted"])
                assert note.endswith("%?") == (entity["score"] < 0.75)
                assert ("= Roma" in note) == (entity["value"] == "Roma")
            verdicts.add(verdict)
        assert verdicts == {"", "Unsure", "None of these"}
        assert re.fullmatch(r"[\d.]+ ms on this device", shown["status"])

        assert typed(page, "中文 ? ?")["doubt"]
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(CONTRAST) >= 4.5


def test_a_blank_text_shows_what_the_model_knows_and_no_answer(chromium, opened, files):
    with opened(chromium, files / "assistant.tflite") as page:
        assert page.locator("#about li").all_inner_texts() == [MARKUP, "review", "<b>", "LOC"]
        page.keyboard.type(SHORT)  # The box has the focus.
        page.wait_for_selector("#classes:visible")
        for text in ("", " \n\t", "\u200b\u3000"):
            shown = typed(page, text)
            assert len(shown.pop("known")) == 4 and not any(shown.values())


def test_marks_keep_the_order_and_stay_whole_in_mixed_directions(chromium, opened, files):
    # For each mark: how many boxes it has, and the left edge of its first letter. The same edges
    # are then measured in the bare text, to which the browser gives the right order.
    measure = """async ([text, words]) => {
      const view = await import("./view.js");
      const spans = words.map((word) => ({ text: word, label: "LOC", score: 1,
        start: text.indexOf(word), end: text.indexOf(word) + word.length }));
      const left = (node, at) => {
        const range = new Range();
        range.setStart(node, at);
        range.setEnd(node, at + 1);
        return range.getBoundingClientRect().left;
      };
      view.showResult({ spans }, [text], [null], 0);
      const marks = [...document.querySelectorAll("mark")];
      const boxes = marks.map((mark) => [...mark.getClientRects()].map((x) => [x.left, x.right]));
      const marked = marks.map((mark) => left(mark.firstChild, 0));
      view.showResult({ spans: [] }, [text], [null], 0);
      const whole = document.querySelector("#marked").firstChild;
      const bare = spans.map(({ start }) => left(whole, start));
      return { boxes, marked, bare };
    }"""
    with opened(chromium, files / "assistant.tflite") as page:
        page.set_viewport_size({"width": 900, "height": 700})
        for text, words in [
            ("احجز إلى New York today من دبي", ["New York", "today", "دبي"]),
            ("fly to دبي غدا at 5", ["دبي", "غدا", "5"]),
            ("from مطار Heathrow إلى Rome", ["مطار Heathrow", "Rome"]),
        ]:
            found = page.evaluate(measure, [text, words])
            order = [
                sorted(words, key=lambda x, e=edges: e[words.index(x)])
                for edges in (found["marked"], found["bare"])
            ]
            assert order[0] == order[1], text
            for boxes in map(sorted, found["boxes"]):
                assert all(abs(a[1] - b[0]) < 1 for a, b in itertools.pairwise(boxes))
        page.set_viewport_size({"width": 390, "height": 700})


def test_the_unread_part_of_a_long_text_is_struck_out(chromium, opened, files):
    text = "😀 中文 " * 300 + "ann lives in rome " * 20
    with opened(chromium, files / "tail.tflite") as page:
        shown = typed(page, text)
    entities = load_tflite(files / "tail.tflite").tag(text)
    assert entities and shown["notice"]
    assert shown["marks"] == [
        [units(text[: x.start]), units(text[: x.end]), x.label] for x in entities
    ]
    assert text.startswith(shown["unread"]) and len(text[len(shown["unread"]) :].split()) < 47

    # Each word is a token, and 46 fit: 11 from the start and 35 from the end.
    with opened(chromium, files / "embedder.tflite") as page:
        shown = typed(page, "a " * 11 + "the " * 300 + "is " * 35)
        assert shown["unread"] == "the " * 300 and shown["values"].startswith("embedding ")
        assert typed(page, "a " * 46)["notice"] == ""


def test_an_old_file_answers_a_text_that_it_cuts_and_the_page_says_so(chromium, opened, tmp_path):
    new, old = FIXTURES / "format_4/classifier.tflite", tmp_path / "old.tflite"
    # No fixture of format 2 is a classifier that takes text. Such a file has no template.
    old.write_bytes(with_settings(new.read_bytes(), format_version=2, template=None))
    with opened(chromium, old) as page:
        shown = typed(page, LONG)
        assert shown["bars"][0][0] == load_tflite(new).classify(LONG).label
        assert "it was cut" in shown["notice"] and shown["unread"] == ""
        assert typed(page, SHORT)["notice"] == ""


def test_the_page_marks_an_answer(chromium, opened, files, cases):
    answers = typable(cases, "reader.tflite", "answer")
    assert any(answer["text"] for _, answer in answers)
    with opened(chromium, files / "reader.tflite") as page:
        for (question, context), answer in answers:
            typed(page, question)
            expected = marks_of([answer] if answer["text"] else [])
            assert typed(page, context, "#text_pair")["marks"] == expected


def test_the_page_shows_several_labels_and_numbers(chromium, opened, files, cases):
    with opened(chromium, files / "topics.tflite") as page:
        (text,), result = typable(cases, "topics.tflite", "classify")[0]
        assert typed(page, text)["chosen"] == result["labels"]
    with opened(chromium, files / "ranker.tflite") as page:
        (first, second), result = typable(cases, "ranker.tflite", "predict")[0]
        assert typed(page, first)["values"] == ""
        assert typed(page, second, "#text_pair")["values"] == f"values {result['values'][0]:.3f}"


def test_the_page_runs_an_int4_file(chromium, opened, tmp_path):
    model = wide_model("classification", labels=40, head_dim=16, hidden_dim=48, pooling="mean")
    put_on_grid(model)
    export_tflite(model, tmp_path / "m.tflite", inputs="text", quantization="int4")
    hard = [
        x for x in AWKWARD + random_texts(60) if 0 < len(x) < 150 and not re.search("[\0\r]", x)
    ]
    texts = [MARKUP, LONG, *examples("pretraining", 48)[0], *hard][:200:10]
    texts = [text for text in texts if re.search(r"\w", text)]
    with opened(chromium, tmp_path / "m.tflite") as page:
        for text, result in zip(texts, model.classify(texts), strict=True):
            bars = {label: float(share[:-1]) for label, share in typed(page, text)["bars"]}
            assert result.label in bars, text
            expected = {label: 100 * result.scores[label] for label in bars}
            assert bars == pytest.approx(expected, rel=0.05, abs=0.06), text


def test_the_quickstarts_page_in_firefox(node_modules, real_files, tmp_path):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("install Firefox")
    demo.write_page(real_files / "app.tflite", tmp_path / "page", node_modules)
    cases = json.loads((real_files / "cases.json").read_text())
    texts = [case["texts"][0] for case in cases]
    (tmp_path / "page/parse.js").write_text(f"const texts = {json.dumps(texts)};{PARSE_ALL}")
    with served(tmp_path / "page") as address, firefox.started(program, tmp_path / "me") as command:

        def evaluate(function, argument=None):
            return command(
                "ExecuteScript", script=f"return ({function})(arguments[0])", args=[argument]
            )

        command("Navigate", url=address)
        command("FindElement", using="css selector", value="body[aria-busy=false]")
        evaluate(ADD_MODULE, "parse.js")
        command("FindElement", using="css selector", value="body[data-results]")
        results = json.loads(evaluate("() => document.body.dataset.results"))
        assert_same_decisions(results, cases)
        for text, found in zip(texts, results, strict=True):
            shown, parse = evaluate(TYPE, [text, "#text"]), found["result"]
            assert shown["chosen"] == [parse["label"]] * parse["accepted"], text
            assert shown["marks"] == marks_of(parse["entities"]), text


def test_the_default_page_with_and_without_the_published_runtime(chromium, tmp_path):
    def answer(route):
        package, file = re.fullmatch(r".*/(@litertjs/.*)@[\d.]+/(.*)", route.request.url).groups()
        route.fulfill(
            path=NODE_MODULES / package / file, headers={"Access-Control-Allow-Origin": "*"}
        )

    demo.write_page(OLD_TAGGER, tmp_path / "page", None)
    page, text, stalled = chromium.new_page(), "ann lives in rome", []
    advice = "bert-blocks demo ./tagger.tflite --runtime node_modules --serve"
    with served(tmp_path / "page") as address:
        page.route(OUTSIDE, lambda route: route.abort())
        page.goto(address)
        page.wait_for_selector(READY)
        assert "cdn.jsdelivr.net" in alerts(page) and advice in alerts(page)
        assert "Loading" not in page.inner_text("body")

        page.route(OUTSIDE, lambda route: stalled.append(route))
        page.clock.install()
        with page.expect_request(OUTSIDE):
            page.reload()
        page.wait_for_timeout(200)
        page.clock.fast_forward(20_000)
        assert stalled and advice in alerts(page)

        page.route(OUTSIDE, answer)
        for route in stalled:
            answer(route)
        page.wait_for_selector("body[aria-busy=false]")
        assert alerts(page) == ""
        expected = [[x.start, x.end, x.label] for x in load_tflite(OLD_TAGGER).tag(text)]
        assert expected and typed(page, text)["marks"] == expected
        assert "Export the model again" in typed(page, LONG)["notice"]


def test_a_page_that_cannot_start_says_why_and_what_to_do(chromium, tmp_path):
    folder, page = tmp_path / "page", chromium.new_page()
    demo.write_page(OLD_TAGGER, folder, NODE_MODULES)

    def said(address):
        page.goto(address)
        page.wait_for_selector(READY)
        assert "Loading" not in page.inner_text("body")
        return alerts(page)

    assert "bert-blocks demo . --serve" in said((folder / "index.html").as_uri())
    with served(folder) as address:
        for name, cause in [
            ("demo.js", "demo.js or view.js"),
            ("client/graph.js", "A script in client/"),
            ("model.tflite", "model.tflite could not be fetched: the server answered 404"),
            ("litert/wasm-utils", "LiteRT.js"),
            ("litert/core/wasm/litert_wasm_internal.js", "LiteRT.js"),
            ("litert/core/wasm/litert_wasm_internal.wasm", "LiteRT.js"),
        ]:
            (folder / name).rename(tmp_path / "aside")
            message = said(address)
            assert cause in message and "bert-blocks demo ./tagger.tflite --" in message
            (tmp_path / "aside").rename(folder / name)
        (folder / "model.tflite").write_bytes(OLD_TAGGER.read_bytes()[:-99])
        assert "cut short" in said(address)
