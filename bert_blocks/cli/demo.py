"""A static page that runs a TFLite file in the browser, with LiteRT.js."""

import argparse
import base64
import functools
import hashlib
import html
import http.server
import json
import shutil
import string
from pathlib import Path
from typing import TextIO

from bert_blocks.cli.common import say, show
from bert_blocks.runtime import bundle
from bert_blocks.runtime.loading import load_tflite
from bert_blocks.storage.atomic import atomic_path, check_replaceable

_PAGE = Path(__file__).with_name("demo_page")
_VERSION = "2.5.3"
_PUBLISHED = "https://cdn.jsdelivr.net/npm/@litertjs"
_PACKAGES = ("core", "wasm-utils")
# The "compat" build is for browsers without relaxed SIMD.
_RUNTIME_FILES = [f"{package}/dist/index.js" for package in _PACKAGES] + [
    f"core/wasm/litert_wasm_{build}.{kind}"
    for build in ("internal", "compat_internal")
    for kind in ("js", "wasm")
]


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    model = Path(arguments.model)
    folder = Path(arguments.output or model.with_name(f"{model.stem}-demo"))
    write_page(model, folder, arguments.runtime and Path(arguments.runtime))
    if not arguments.serve:
        show({"saved": str(folder)}, arguments, results)
        return
    with server(folder, arguments.port) as serving:
        address = f"http://127.0.0.1:{serving.server_port}/"
        show({"saved": str(folder), "address": address}, arguments, results)
        results.flush()
        say("Press Ctrl+C to stop.")
        serving.serve_forever()


def write_page(model: Path, folder: Path, node_modules: Path | None) -> None:
    """With `node_modules`, the folder gets its own copy of LiteRT.js, and needs no network."""
    content, settings, _ = bundle.read(model)
    if settings.max_bytes is None:
        raise ValueError(f"{model} takes token ids. Export it again with `--inputs text`.")
    names = bundle.names_as_json(load_tflite(model).text_task, settings.max_bytes)
    # A folder is replaced only if it has all of a page's files. One is not enough, since an
    # export to model.tflite also writes model.labels.json.
    for marker in ("model.labels.json", "demo.js", "index.html"):
        check_replaceable(folder, marker, "a demo page")
    in_use = [model, Path.cwd(), node_modules or model]
    if any(path.resolve().is_relative_to(folder.resolve()) for path in in_use):
        raise ValueError(f"{folder} would be replaced, but it is in use. Choose another folder.")
    with atomic_path(folder) as page:
        page.mkdir()
        if node_modules is not None:
            _copy_runtime(node_modules, page / "litert")
        (page / "model.tflite").write_bytes(content)
        (page / "model.labels.json").write_bytes(names)
        shutil.copyfile(_PAGE / "demo.js", page / "demo.js")
        (page / "index.html").write_text(_html(model.stem, node_modules is not None), "utf-8")


def _copy_runtime(node_modules: Path, destination: Path) -> None:
    for name in _RUNTIME_FILES:
        if not (source := node_modules / "@litertjs" / name).is_file():
            raise FileNotFoundError(
                f"{source} is missing. Run `npm install @litertjs/core@{_VERSION}`, and pass the "
                "node_modules folder that it makes."
            )
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination / name)


def _html(name: str, is_local: bool) -> str:
    homes = {
        p: f"./litert/{p}/" if is_local else f"{_PUBLISHED}/{p}@{_VERSION}/" for p in _PACKAGES
    }
    modules = {f"@litertjs/{package}": f"{home}dist/index.js" for package, home in homes.items()}
    imports = json.dumps({"imports": modules})
    digest = base64.b64encode(hashlib.sha256(imports.encode()).digest()).decode()
    # The page's security policy has the browser refuse any address but these, so no text leaves.
    sources = " ".join(["'self'", *([] if is_local else homes.values())])
    policy = (
        f"default-src 'none'; connect-src {sources}; style-src 'unsafe-inline'; img-src data:; "
        f"script-src {sources} 'wasm-unsafe-eval' 'sha256-{digest}'"
    )
    template = string.Template((_PAGE / "index.html").read_text("utf-8"))
    return template.substitute(name=html.escape(name), imports=imports, policy=policy)


class _Handler(http.server.SimpleHTTPRequestHandler):
    # On Windows, Python takes MIME types from the registry, where these two are often wrong.
    extensions_map = {".js": "text/javascript", ".wasm": "application/wasm"}  # noqa: RUF012

    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-cache")  # The model may have been exported again.
        super().end_headers()

    def log_message(self, *_: object) -> None:
        """Logs nothing, where the base class would print a line for each request."""


def server(folder: Path, port: int) -> http.server.ThreadingHTTPServer:
    """A server of `folder` that only this machine can reach. Port 0 means any free one."""
    if not 0 <= port < 2**16:
        raise ValueError(f"--port must be from 0 to 65535. Received: {port}")
    handler = functools.partial(_Handler, directory=str(folder))
    return http.server.ThreadingHTTPServer(("127.0.0.1", port), handler)
