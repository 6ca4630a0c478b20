import json
import shutil

import filelock
import pytest

from tests.clients import files as client_files
from tests.clients.common import NODE_MODULES, PACKAGE, record, requests, run


@pytest.fixture(scope="session")
def built_once(shared_folder):
    """Returns a folder that `build` has filled, in this worker of xdist or in another."""

    def get(name, build):
        folder = shared_folder / f"clients-{name}"
        done = folder.with_suffix(".done")
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not done.exists():
                folder.mkdir(exist_ok=True)
                build(folder)
                done.touch()
        return folder

    return get


@pytest.fixture(scope="session")
def files(built_once):
    return built_once("files", client_files.build)


@pytest.fixture(scope="session")
def cases(files):
    return json.loads((files / "cases.json").read_text())


@pytest.fixture(scope="session")
def real_files(built_once, quickstart):
    """The quickstart's file as app.tflite, with its recorded tensors and cases.json."""

    def build(folder):
        path = shutil.copy(quickstart.path, folder / "app.tflite")
        calls = [("parse", [text], {}) for text in requests()]
        (folder / "cases.json").write_text(json.dumps(record(path, calls, f"{path}.zip")))

    return built_once("quickstart", build)


@pytest.fixture(scope="session")
def node_modules():
    if not NODE_MODULES.is_dir():
        pytest.skip("run `npm ci` in clients/js (docs/development.md)")
    return NODE_MODULES


@pytest.fixture(scope="session")
def app(built_once, node_modules):
    """A project outside the checkout, which has installed the packed package."""

    def build(folder):
        tarball = run("npm", "pack", "--silent", PACKAGE, cwd=folder).stdout.strip()
        (folder / "package.json").write_text('{"type": "module"}')
        run("npm", "install", "--prefer-offline", "--no-audit", f"./{tarball}", cwd=folder)

    return built_once("app", build)


@pytest.fixture(scope="module")
def chromium(node_modules):
    from playwright.sync_api import sync_playwright

    no_network = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[no_network, "--no-proxy-server", "--disable-gpu", "--disable-quic"],
        )
        yield browser
        browser.close()
