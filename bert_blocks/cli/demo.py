"""A static page that runs a TFLite file in the browser, with the JavaScript client."""

import argparse
import base64
import functools
import hashlib
import html
import http.server
import json
import shlex
import shutil
import string
from pathlib import Path
from typing import TextIO

from bert_blocks.cli.common import say, show
from bert_blocks.runtime import bundle
from bert_blocks.storage.atomic import atomic_path, check_destination, list_folder

_PAGE = Path(__file__).with_name("demo_page")
#: A wheel has a copy of the client beside the page (see setup.py). A checkout has the original.
_CLIENT_PLACES = (_PAGE / "client", Path(__file__).parents[2] / "clients/js/src")
#: Every release's page has this sentence, by which a folder is known to be ours to replace.
_SIGNATURE = "The model runs in this page. What you type stays here."
_VERSION = "2.5.3"
_CDN = "cdn.jsdelivr.net"
_PUBLISHED = f"https://{_CDN}/npm/@litertjs"
_PACKAGES = ("core", "wasm-utils")
# The "compat" build is for browsers without relaxed SIMD.
_RUNTIME_FILES = [f"{package}/dist/index.js" for package in _PACKAGES] + [
    f"core/wasm/litert_wasm_{build}.{kind}"
    for build in ("internal", "compat_internal")
    for kind in ("js", "wasm")
]


def run(arguments: argparse.Namespace, results: TextIO) -> None:
    source = Path(arguments.model)
    node_modules = Path(arguments.runtime) if arguments.runtime else None
    if source.is_dir():
        if not (_is_page(source) and arguments.serve) or arguments.output or node_modules:
            raise ValueError(
                f"{source} is a folder. Pass a .tflite file, or to serve a page that this command "
                "wrote, its folder and --serve alone."
            )
        with server(source, arguments.port) as serving:
            _serve(serving, {}, arguments, results)
        return
    folder = Path(arguments.output or source.with_name(f"{source.stem}-demo"))
    if not arguments.serve:
        write_page(source, folder, node_modules)
        show({"saved": str(folder)}, arguments, results)
        return
    # The port is taken first, so that a busy one leaves an earlier page as it was.
    with server(folder, arguments.port) as serving:
        write_page(source, folder, node_modules)
        _serve(serving, {"saved": str(folder)}, arguments, results)


def _serve(
    serving: http.server.HTTPServer,
    figures: dict[str, str],
    arguments: argparse.Namespace,
    results: TextIO,
) -> None:
    show({**figures, "address": f"http://127.0.0.1:{serving.server_port}/"}, arguments, results)
    results.flush()
    say("Press Ctrl+C to stop.")
    serving.serve_forever()


def _is_page(folder: Path) -> bool:
    index = folder / "index.html"
    return index.is_file() and _SIGNATURE.encode() in index.read_bytes()


def write_page(model: Path, folder: Path, node_modules: Path | None) -> None:
    """With `node_modules`, the folder gets its own copy of LiteRT.js, and needs no network."""
    content, settings, _ = bundle.read(model)
    if settings.max_bytes is None:
        raise ValueError(f"{model} takes token ids. Export it again with `--inputs text`.")
    if (list_folder(check_destination(folder)) or folder.is_file()) and not _is_page(folder):
        raise FileExistsError(
            f"{folder} exists and is not a demo page, so it will not be replaced. "
            "Choose a new or empty folder."
        )
    in_use = [model, Path.cwd(), node_modules or model]
    if any(path.resolve().is_relative_to(folder.resolve()) for path in in_use):
        raise ValueError(f"{folder} would be replaced, but it is in use. Choose another folder.")
    client = next(place for place in _CLIENT_PLACES if place.is_dir())
    with atomic_path(folder) as page:
        (page / "client").mkdir(parents=True)
        if node_modules is not None:
            _copy_runtime(node_modules, page / "litert")
        (page / "model.tflite").write_bytes(content)
        for script in client.glob("*.js"):
            shutil.copyfile(script, page / "client" / script.name)
        for name in ("demo.js", "view.js"):
            shutil.copyfile(_PAGE / name, page / name)
        (page / "index.html").write_text(_html(model, node_modules is not None), "utf-8")


def _copy_runtime(node_modules: Path, destination: Path) -> None:
    for name in _RUNTIME_FILES:
        if not (source := node_modules / "@litertjs" / name).is_file():
            raise FileNotFoundError(
                f"{source} is missing. Run `npm install @litertjs/core@{_VERSION}`, and pass the "
                "node_modules folder that it makes."
            )
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination / name)


def _html(model: Path, is_local: bool) -> str:
    homes = {
        p: f"./litert/{p}/" if is_local else f"{_PUBLISHED}/{p}@{_VERSION}/" for p in _PACKAGES
    }
    modules = {f"@litertjs/{package}": f"{home}dist/index.js" for package, home in homes.items()}
    imports = json.dumps({"imports": modules})
    start = (_PAGE / "start.js").read_text("utf-8")
    # The page's security policy has the browser refuse any address but these, so no text leaves.
    sources = " ".join(["'self'", *([] if is_local else homes.values())])
    policy = (
        f"default-src 'none'; connect-src {sources}; style-src 'unsafe-inline'; img-src data:; "
        f"script-src {sources} 'wasm-unsafe-eval' {_allowed(imports)} {_allowed(start)}"
    )
    texts = {
        "name": model.stem,
        "file": model.name,
        "command": shlex.join(["bert-blocks", "demo", f"./{model.name}"]),
        "runtime_home": "this page's folder" if is_local else _CDN,
        "signature": _SIGNATURE,
        "version": _VERSION,
    }
    escaped = {name: html.escape(text) for name, text in texts.items()}
    template = string.Template((_PAGE / "index.html").read_text("utf-8"))
    return template.substitute(escaped, imports=imports, start=start, policy=policy)


def _allowed(script: str) -> str:
    """How a security policy names a script that stands in the page itself."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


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
    try:
        return http.server.ThreadingHTTPServer(("127.0.0.1", port), handler)
    except OSError as error:
        raise OSError(
            f"Port {port} cannot be used: {error.strerror}. Choose another with --port, or leave "
            "that out to take any free one."
        ) from error
