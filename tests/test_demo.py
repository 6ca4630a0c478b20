"""The command that writes and serves the demo page. tests/clients opens the page in browsers."""

import html
import json
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from bert_blocks.cli import commands
from tests.clients.common import OLD_TAGGER as TAGGER
from tests.clients.common import served
from tests.helpers import FIXTURES, ROOT


def fetch(address):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address)


def test_the_command_writes_a_page_that_the_server_gives_out(tmp_path, capsys):
    model = shutil.copy(TAGGER, tmp_path / "a&b $name.tflite")
    for _ in range(2):  # It replaces its own folder.
        assert commands.main(["demo", str(model)]) == 0
    folder = Path(capsys.readouterr().out.splitlines()[-1].removeprefix("saved: "))
    assert (folder / "model.tflite").read_bytes() == TAGGER.read_bytes()
    page = (folder / "index.html").read_text()
    assert "<h1>a&amp;b $name</h1>" in page
    assert "bert-blocks demo './a&b $name.tflite' --serve" in html.unescape(page)
    with served(folder) as address:
        reply = fetch(address + "client/web.js")
        assert reply.read() == (ROOT / "clients/js/src/web.js").read_bytes()
        assert reply.headers["Content-Type"] == "text/javascript"


def test_the_command_loses_nothing(tmp_path, capsys):
    (tmp_path / "mine").mkdir()
    for name in ("demo.js", "index.html", "model.tflite"):
        (tmp_path / "mine" / name).write_text("mine")
    for arguments, message in [
        ([FIXTURES / "format_1/classifier.tflite", "-o", tmp_path / "a"], "--inputs text"),
        ([TAGGER, "-o", tmp_path / "mine"], "is not a demo page"),
        ([TAGGER, "-o", tmp_path / "mine/demo.js"], "is not a demo page"),
        ([tmp_path / "mine", "--serve"], "is a folder"),
        ([TAGGER, "-o", tmp_path / "a", "--runtime", tmp_path], "npm install @litertjs/core"),
    ]:
        assert commands.main(["demo", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
    assert [path.read_text() for path in tmp_path.glob("mine/*")] == ["mine"] * 3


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


def test_a_busy_port_names_the_option_and_nothing_is_written(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        arguments = [TAGGER, "-o", tmp_path / "page", "--serve", "--port", busy.getsockname()[1]]
        assert commands.main(["demo", *map(str, arguments)]) == 1
    assert "Choose another with --port" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_the_advice_of_a_page_that_was_opened_as_a_file_works(tmp_path):
    assert commands.main(["demo", str(TAGGER), "-o", str(tmp_path)]) == 0
    assert "<pre>bert-blocks demo . --serve</pre>" in (tmp_path / "index.html").read_text()
    command = [sys.executable, "-m", "bert_blocks", "demo", ".", "--serve", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            address = json.loads(server.stdout.readline())["address"]
            assert fetch(address + "model.tflite").read() == TAGGER.read_bytes()
        finally:
            server.terminate()
