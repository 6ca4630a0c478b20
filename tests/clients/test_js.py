"""The JavaScript package, installed from its tarball, in Node, a page and Workers."""

import json
import re
import shutil

import pytest

from tests.clients.common import (
    HERE,
    OLD_TAGGER,
    PACKAGE,
    assert_results,
    assert_same_decisions,
    manuals_code,
    requests,
    run,
    served,
)

pytestmark = pytest.mark.slow

RUNTIME = "node_modules/@litertjs/core/wasm/"
IN_NODE = """
import { readFileSync } from "node:fs";
import { runCases } from "./cases.js";

const cases = JSON.parse(readFileSync(`${process.argv[1]}/cases.json`, "utf8"));
console.log(JSON.stringify(await runCases(cases, `${process.argv[1]}/`)));
"""
IN_BROWSER = f"""
import {{ runCases }} from "./cases.js";

globalThis.answer = (cases) => runCases(cases, "/", {{ runtime: "/{RUNTIME}" }});
if (!globalThis.document) onmessage = async ({{ data }}) => postMessage(await answer(data));
"""
ASK_WORKER = """([cases, type]) => new Promise((resolve, reject) => {
  const worker = new Worker("bundle.js", { type });
  worker.onmessage = ({ data }) => resolve(data);
  worker.onerror = (event) => reject(event.message);
  worker.postMessage(cases);
})"""


@pytest.fixture
def project(app, tmp_path):
    """An empty project, in which the package is installed."""
    (tmp_path / "node_modules").symlink_to(app / "node_modules")
    shutil.copy(app / "package.json", tmp_path)
    shutil.copy(HERE / "cases.js", tmp_path)
    return tmp_path


def node(project, script, *arguments):
    """What a script prints. Neither the package nor LiteRT may print anything else."""
    result = run("node", "--input-type=module", "-e", script, *arguments, cwd=project)
    assert result.stderr == ""
    return result.stdout


def bundle(project, node_modules, script, output):
    (project / "source.js").write_text(script)
    options = ["--bundle", "--format=esm", f"--outfile={output}"]
    run(node_modules / ".bin/esbuild", "source.js", *options, cwd=project)


def test_the_package_passes_tsc_and_the_linter(node_modules):
    run("npm", "run", "--offline", "check", cwd=PACKAGE)


def test_a_typescript_app_sees_the_types(project, node_modules):
    (project / "app.ts").write_text("""
        import { load, type MultiLabelClassification } from "bert-blocks";

        const model = await load(new Uint8Array());
        export const value: string = (await model.parse("a")).entities[0].value;
        export const { labels } = await model.classify<MultiLabelClassification>("a");
        // @ts-expect-error It may be null.
        export const familiarity: number = (await model.classify("a")).familiarity;
    """)
    options = ["--strict", "--noEmit", "--module", "nodenext"]
    run(node_modules / ".bin/tsc", *options, "app.ts", cwd=project)


def test_every_kind_of_file_gives_pythons_results_or_a_clear_error(project, files, cases):
    assert_results(json.loads(node(project, IN_NODE, files)), cases)


def test_mistakes_that_only_javascript_can_make(project, files):
    script = """
    import assert from "node:assert/strict";
    import { readFileSync } from "node:fs";
    import { pathToFileURL } from "node:url";
    import { load, RuntimeUnavailableError } from "bert-blocks";

    const path = process.argv[1];
    const text = "ann lives in rome";
    const globals = Object.getOwnPropertyNames(globalThis);
    await assert.rejects(load(path, { runtime: "nowhere" }), RuntimeUnavailableError);
    const bytes = new Uint8Array(readFileSync(path));
    const sources = [path, pathToFileURL(path), bytes, bytes.buffer];
    const [model, ...others] = await Promise.all(sources.map((source) => load(source)));
    for (const other of others) assert.deepEqual(await other.tag(text), await model.tag(text));
    assert.deepEqual(Object.getOwnPropertyNames(globalThis), globals);

    await assert.rejects(load("missing.tflite"), /no such file.*missing.tflite/);
    await assert.rejects(load(), /takes a .tflite file's address/);
    await assert.rejects(model.tag(["a", "b"]), /one text at a time/);
    await assert.rejects(model.tag(null), /must be a string. Received: null/);

    const classifier = await load(process.argv[2]);
    const unset = { pair: null, threshold: null };
    assert.deepEqual(await classifier.classify(text, unset), await classifier.classify(text));
    assert.deepEqual(await classifier.unread(text, unset), [null]);
    const embedder = await load(process.argv[3]);
    assert.deepEqual(await embedder.embed(text, { promptName: null }), await embedder.embed(text));
    await assert.rejects((await load(process.argv[4])).predict(text, unset), /takes two texts/);

    const texts = [text, "bob", "who lives in paris"];
    const together = await Promise.all(texts.map((text) => model.tag(text)));
    for (const each of texts) assert.deepEqual(together.shift(), await model.tag(each));
    const unfinished = model.tag(text);
    model.close();
    await assert.rejects(unfinished, /has been closed/);
    assert.ok((await others[0].tag(text)).length);
    """
    others = [files / f"{name}.tflite" for name in ("plain", "embedder", "ranker")]
    node(project, script, OLD_TAGGER, *others)


def test_neither_calls_nor_closed_models_keep_memory(project):
    script = """
    import { getGlobalLiteRt } from "@litertjs/core";
    import { load } from "bert-blocks";

    for (let round = 0; round < 3; round += 1) {
      for (let loads = 0; loads < 10; loads += 1) {
        const model = await load(process.argv[1]);
        for (let calls = 0; calls < 10; calls += 1) await model.tag("ann lives in rome");
        model.close();
      }
      // What is in use has pushed a block that fits in no gap to this address.
      const wasm = getGlobalLiteRt().liteRtWasm;
      const address = wasm._malloc(2 ** 23);
      wasm._free(address);
      console.log(address);
    }
    """
    _, second, third = map(int, node(project, script, OLD_TAGGER).split())
    assert third - second < 20_000  # The inputs alone of a round's calls take 77,000 bytes.


def test_the_quickstarts_file_in_node_a_page_and_workers(
    project, real_files, node_modules, chromium
):
    cases = json.loads((real_files / "cases.json").read_text())
    assert len({case["texts"][0] for case in cases}) == 200
    assert_same_decisions(json.loads(node(project, IN_NODE, real_files)), cases)

    shutil.copy(real_files / "app.tflite", project)
    bundle(project, node_modules, IN_BROWSER, "bundle.js")
    (project / "index.html").write_text('<body><script type="module" src="bundle.js"></script>')
    page = chromium.new_page()
    with served(project) as address:
        page.goto(address)
        assert_same_decisions(page.evaluate("(cases) => answer(cases)", cases), cases)
        assert_same_decisions(page.evaluate(ASK_WORKER, [cases, "module"]), cases)
        assert_same_decisions(page.evaluate(ASK_WORKER, [cases[:10], "classic"]), cases[:10])
        (missing,) = page.evaluate("(cases) => answer(cases)", [{**cases[0], "file": "none"}])
    assert missing == {"error": "/none could not be fetched: the server answered 404."}


def test_the_manuals_code(project, real_files, node_modules, chromium):
    parse = json.loads((real_files / "cases.json").read_text())[0]["expected"]
    expected = [parse["label"], *(f"{x['label']}: {x['value']}" for x in parse["entities"])]
    script, worker = manuals_code("js")
    assert requests()[0] in script and len(expected) > 1
    shutil.copy(real_files / "app.tflite", project)
    assert node(project, script).splitlines() == expected

    def stand_in_for_the_cdn(route):
        name = route.request.url.removeprefix("https://cdn.jsdelivr.net/npm/@litertjs/core@2.5.3/")
        path = node_modules / "@litertjs/core" / name
        route.fulfill(path=path, headers={"Access-Control-Allow-Origin": "*"})

    bundle(project, node_modules, script, "page.js")
    bundle(project, node_modules, worker, "bundle.js")
    (project / "litert").symlink_to(project / RUNTIME)
    (project / "index.html").write_text('<body><script type="module" src="page.js"></script>')
    page = chromium.new_page()
    page.route(re.compile("^https://"), stand_in_for_the_cdn)
    with served(project) as address:
        with page.expect_console_message(lambda message: message.text == expected[-1]):
            page.goto(address)
        assert page.evaluate(ASK_WORKER, [requests()[0], "module"])["label"] == parse["label"]
