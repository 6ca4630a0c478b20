"""Download size, time to the first answer and time a request in Chromium, beside transformers.js.

npm ci --prefix clients/js
npm install --ignore-scripts --prefix PEER @huggingface/transformers@4.3.2
python benchmarks/browser.py app.tflite DATA/assistant/dev.csv PEER/node_modules

Each page is minified, gzipped, served from this machine and opened with an empty cache. Both sides
compute on one thread, as they do in any page that is not cross-origin isolated. transformers.js
only embeds each text with the quantized all-MiniLM-L6-v2: a head on it would cost next to nothing.
"""

import argparse
import csv
import functools
import gzip
import http.server
import mimetypes
import shutil
import statistics
import subprocess
import tempfile
import threading
from pathlib import Path

from huggingface_hub import hf_hub_download
from playwright.sync_api import sync_playwright

CLIENT = Path(__file__).parent.parent / "clients/js"
PEER = "Xenova/all-MiniLM-L6-v2"
PEER_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "onnx/model_quantized.onnx"]

OURS = f"""
import {{ load }} from "{(CLIENT / "src/web.js").resolve().as_posix()}";
const model = await load("/app.tflite", {{ runtime: "/litert/" }});
const method = {{ intent_slots: "parse", embedding: "embed" }}[model.task] ?? "classify";
const ask = (text) => model[method](text);
"""
THEIRS = f"""
import {{ env, pipeline }} from "@huggingface/transformers";
Object.assign(env, {{ allowRemoteModels: false, allowLocalModels: true, localModelPath: "/" }});
env.backends.onnx.wasm.wasmPaths = {{ mjs: "/ort/BUILD.mjs", wasm: "/ort/BUILD.wasm" }};
const extract = await pipeline("feature-extraction", "{PEER}", {{ dtype: "q8", device: "wasm" }});
const ask = (text) => extract(text, {{ pooling: "mean", normalize: true }});
"""
TIMING = """
await ask("What's the weather in Rome tomorrow?");
globalThis.firstAnswer = performance.now();
globalThis.time = async (texts) => {
  const start = performance.now();
  for (const text of texts) await ask(text);
  return (performance.now() - start) / texts.length;
};
"""
SCRIPTS = {
    "bert-blocks": OURS,
    "transformers.js": THEIRS.replace("BUILD", "ort-wasm-simd-threaded.asyncify"),
    # Its default build can also use WebGPU. This one is half the size, but has to be asked for.
    "transformers.js, CPU build": THEIRS.replace("BUILD", "ort-wasm-simd-threaded"),
}


def write_site(site, model, peer_modules):
    (site / "node_modules").symlink_to(peer_modules.resolve())
    (site / "app.tflite").symlink_to(model.resolve())
    (site / "litert").symlink_to((CLIENT / "node_modules/@litertjs/core/wasm").resolve())
    (site / "ort").symlink_to((peer_modules / "onnxruntime-web/dist").resolve())
    (site / PEER / "onnx").mkdir(parents=True)
    for name in PEER_FILES:
        (site / PEER / name).symlink_to(hf_hub_download(PEER, name))
    bundle = [CLIENT / "node_modules/.bin/esbuild", "--bundle", "--minify", "--format=esm"]
    for number, script in enumerate(SCRIPTS.values()):
        source = (script + TIMING).encode()
        code = subprocess.run(bundle, input=source, cwd=site, check=True, stdout=subprocess.PIPE)
        (site / f"{number}.js").write_bytes(code.stdout)
        page = f'<body><script type="module" src="{number}.js"></script>'
        (site / f"{number}.html").write_text(page)


def serve(site, sent):
    """Starts a server that gzips every file, and notes its sizes in the dict `sent`."""
    packed = functools.cache(lambda path: gzip.compress(path.read_bytes(), 6))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            path = Path(self.translate_path(self.path))
            if not path.is_file():
                self.send_error(404)
                return
            sent[path] = path.stat().st_size, len(packed(path))
            self.send_response(200)
            self.send_header("Content-Type", mimetypes.guess_type(path)[0] or "application/binary")
            self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", len(packed(path)))
            self.end_headers()
            self.wfile.write(packed(path))

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=site)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def visit(browser, address, texts=(), megabits=None):
    """Seconds from opening the page to its first answer, and then milliseconds for each text."""
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", print)
        if megabits:
            line = {"latency": 40, "downloadThroughput": megabits * 1e6 / 8, "uploadThroughput": -1}
            session = context.new_cdp_session(page)
            session.send("Network.enable")
            session.send("Network.emulateNetworkConditions", {"offline": False, **line})
        page.goto(address)
        page.wait_for_function("globalThis.time !== undefined", timeout=120_000, polling=100)
        first = page.evaluate("firstAnswer") / 1000
        if not texts:
            return first, None
        page.evaluate("(texts) => time(texts)", texts)  # The browser optimizes code as it runs.
        return first, page.evaluate("(texts) => time(texts)", texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a .tflite file that takes text")
    parser.add_argument("texts", type=Path, help="a CSV file with the column `text`")
    parser.add_argument("peer", type=Path, help="a node_modules with transformers.js")
    parser.add_argument("--passes", type=int, default=3, help="taken in turn; the median is shown")
    parser.add_argument("--limit", type=int, default=200, help="the most texts")
    parser.add_argument("--megabits", type=float, default=20, help="a second, on the slow line")
    arguments = parser.parse_args()
    with arguments.texts.open(encoding="utf-8", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)][: arguments.limit]

    with tempfile.TemporaryDirectory() as site, sync_playwright() as playwright:
        write_site(Path(site), arguments.model, arguments.peer)
        sent, sizes, passes = {}, {}, {name: [] for name in SCRIPTS}
        root = serve(site, sent)
        pages = {name: f"{root}/{number}.html" for number, name in enumerate(SCRIPTS)}
        no_network = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[no_network, "--no-proxy-server", "--disable-gpu", "--disable-quic"],
        )
        for name, address in pages.items():  # This also has the server compress the files.
            sent.clear()
            visit(browser, address)
            sizes[name] = [sum(column) / 1e6 for column in zip(*sent.values(), strict=True)]
        for _ in range(arguments.passes):
            for name, address in pages.items():
                passes[name].append(visit(browser, address, texts))

        print(f"Chromium {browser.version}, {len(texts)} texts")
        line = f"at {arguments.megabits:g} Mbit/s"
        print(f"| | MB | gzipped | first answer, s | {line} | ms a request |")
        for name, address in pages.items():
            first, each = map(statistics.median, zip(*passes[name], strict=True))
            slow = visit(browser, address, megabits=arguments.megabits)[0]
            figures = f"{sizes[name][0]:.1f} | {sizes[name][1]:.1f} | {first:.2f} | {slow:.1f}"
            print(f"| {name} | {figures} | {each:.2f} |", flush=True)


if __name__ == "__main__":
    main()
