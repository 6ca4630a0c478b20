import json
import shutil

import filelock
import pytest

from keras_bert_blocks import load_tflite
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
        threshold = load_tflite(path).threshold
        cases = [{**case, "threshold": threshold} for case in record(path, calls, f"{path}.zip")]
        (folder / "cases.json").write_text(json.dumps(cases))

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
        tarball = run("npm", "pack", "--offline", "--silent", PACKAGE, cwd=folder).stdout.strip()
        (folder / "package.json").write_text('{"type": "module"}')
        # npm keeps these locked versions if the package asks for them, and so needs no registry.
        shutil.copytree(node_modules / "@litertjs", folder / "node_modules/@litertjs")
        run("npm", "install", "--offline", "--no-audit", f"./{tarball}", cwd=folder)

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
