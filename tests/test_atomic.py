import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from bert_blocks.storage import atomic
from bert_blocks.storage.atomic import atomic_path, check_replaceable


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    target = tmp_path / "model.bin"
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(target) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.bin", "old")]


def test_only_a_fault_of_the_disk_is_blamed_on_it(tmp_path):
    for error in (ValueError("Unknown label 'File too large'"), RuntimeError("another fault")):
        with pytest.raises(type(error)), atomic_path(tmp_path / "a"):
            raise error
    atomic.check_room(tmp_path / "new" / "a", 1)
    with (
        pytest.raises(OSError, match=r"Cannot write .*a: No space"),
        atomic_path(tmp_path / "a") as a,
    ):
        atomic.check_room(a, 2**70)


def test_a_folder_is_replaced_whole(tmp_path):
    for name in ("first", "second"):
        with atomic_path(tmp_path / "deep" / "folder") as partial:
            partial.mkdir()
            (partial / name).touch()
    assert [path.name for path in (tmp_path / "deep").rglob("*")] == ["folder", "second"]


def test_an_unrelated_folder_is_not_replaceable(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(FileExistsError, match="not a SavedModel"):
        check_replaceable(tmp_path, "saved_model.pb", "a SavedModel")


def write(destination, content):
    """Writes a text as a file, and a dict of texts as a folder."""
    with atomic_path(destination) as partial:
        for name, text in content.items() if isinstance(content, dict) else [("", content)]:
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_text(text)


@pytest.fixture
def gfile():
    return pytest.importorskip("tensorflow").io.gfile


@pytest.fixture
def url(gfile, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield f"ram://{uuid.uuid4().hex}"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", [str, Path])
def test_a_file_at_a_url_is_replaced_only_by_a_finished_write(url, gfile, form):
    target = form(f"{url}/deep/model[1].bin")
    write(target, "the first")
    write(target, "second")
    with pytest.raises(KeyboardInterrupt), atomic_path(target) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert gfile.GFile(f"{url}/deep/model[1].bin").read() == "second"
    assert atomic.list_folder(f"{url}/deep/") == ["model[1].bin"]
    with atomic.local_file(target) as copy:
        assert copy.read_text() == "second"


def test_a_folder_at_a_url_is_replaced_whole_or_not_at_all(url, gfile, monkeypatch):
    write(f"{url}/m2", {"mark": "a neighbour"})
    write(f"{url}/m", {"mark": "1", "inner/old": "1"})
    write(f"{url}/m", {"mark": "2", "inner/new": "2"})
    copy = gfile.copy
    monkeypatch.setattr(gfile, "copy", lambda a, b: copy(a.replace("mark", "lost"), b))
    with pytest.raises(FileNotFoundError):
        write(f"{url}/m", {"mark": "3", "inner/new": "3"})
    assert [gfile.GFile(f"{url}/m/{name}").read() for name in ("mark", "inner/new")] == ["2", "2"]
    assert atomic.list_folder(f"{url}/m/inner") == ["new"]
    assert (atomic.list_folder(url), atomic.list_folder(f"{url}/m2")) == (["m", "m2"], ["mark"])
    for free in ("m", "unused"):
        check_replaceable(f"{url}/{free}", "mark", "ours")
    for taken in ("m/inner", "m/mark"):
        with pytest.raises(FileExistsError, match="is not ours"):
            check_replaceable(f"{url}/{taken}", "mark", "ours")


def test_an_unusable_url_is_refused_by_name(url, monkeypatch):
    with pytest.raises(ValueError, match=r"no file system for nowhere://.*ram"):
        write("nowhere://bucket/m", "text")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ValueError, match="ram:// URL, and those need TensorFlow"):
        atomic.check_destination(url)


def test_a_file_url_is_local_and_a_file_cannot_be_a_folder(tmp_path):
    write(f"file://{tmp_path}/notes", "text")
    with pytest.raises(NotADirectoryError, match="notes is a file"):
        atomic.check_destination(tmp_path / "notes" / "deep" / "model")


@pytest.mark.parametrize(("umask", "modes"), [(0o022, [0o755, 0o644]), (0o007, [0o770, 0o660])])
def test_permissions_follow_the_umask(tmp_path, umask, modes):
    before = os.umask(umask)
    try:
        with atomic_path(tmp_path / "folder") as partial:
            partial.mkdir(0o700)
            (partial / "file").touch(0o600)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))] == modes


# It stops between the two renames that swap a folder. `run_path` spares it Keras's import.
STUCK_WRITER = """
import pathlib, runpy, sys
pathlib.Path.replace = lambda *_: (print(flush=True), input())
with runpy.run_path(sys.argv[1])["atomic_path"](sys.argv[2]) as partial:
    partial.mkdir()
"""


def test_a_killed_writer_is_cleared_up_after_and_a_live_one_is_not(tmp_path):
    write(tmp_path / "model", {"weights": "old"})
    command = [sys.executable, "-c", STUCK_WRITER, atomic.__file__, tmp_path / "model"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write(tmp_path / "other", "text")
        assert len(list(tmp_path.glob(".partial-*/new/model"))) == 1
        writer.send_signal(signal.SIGKILL)
    write(tmp_path / "other", "text")
    assert atomic.list_folder(tmp_path) == ["model", "other"]
    assert (tmp_path / "model" / "weights").read_text() == "old"


def test_scratch_of_an_unknown_writer_is_kept_for_a_day(tmp_path):
    for name in (".partial-fresh/new", ".partial-stale/new", ".partial-users/notes"):
        (tmp_path / name).mkdir(parents=True)
        for path in () if "fresh" in name else (tmp_path / name, (tmp_path / name).parent):
            os.utime(path, (0, 0))
    write(tmp_path / "file", "text")
    assert atomic.list_folder(tmp_path) == [".partial-fresh", ".partial-users", "file"]
