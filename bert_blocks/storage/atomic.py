"""Writes that either finish or leave the destination as it was.

A destination is a local path, or a URL that `tf.io.gfile` takes, such as `gs://bucket/model`.
Only a URL imports TensorFlow.
"""

import contextlib
import errno
import os
import posixpath
import re
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]

# `Path` turns "gs://bucket" into "gs:/bucket". A single letter is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://?(.*)", re.DOTALL)
_PARTIAL = ".partial-"
_DAY = 24 * 3600
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


class WriteError(OSError):
    """The disk is full or failing. `filename` is the destination, and `errno` the cause."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename}: {self.strerror}. Make room, or use another disk."


def locate(path: PathLike) -> Path | str:
    """Returns a `Path` for a local path, and a string for a URL."""
    if not (url := _URL.fullmatch(os.fspath(path))):
        return Path(path).expanduser()
    scheme, rest = url.groups()
    return Path("/", rest) if scheme == "file" else f"{scheme}://{rest.rstrip('/')}"


def is_url(path: PathLike) -> bool:
    return isinstance(locate(path), str)


def join(folder: PathLike, name: str) -> Path | str:
    folder = locate(folder)
    return folder / name if isinstance(folder, Path) else posixpath.join(folder, name)


def check_destination(path: PathLike) -> Path | str:
    """Refuses a place that cannot be written to, and returns it as `locate` does.

    A URL is judged by its scheme alone: nothing is asked of the network.
    """
    path = locate(path)
    if isinstance(path, str):
        with _gfile(path):
            return path
    nearest = next(folder for folder in path.absolute().parents or [path] if folder.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"Cannot write {path}, because {nearest} is a file.")
    if not (os.access(nearest, os.W_OK) or (path.is_dir() and os.access(path, os.W_OK))):
        raise PermissionError(f"Cannot write {path}, because {nearest} is read-only.")
    return path


def check_replaceable(folder: PathLike, marker: str, kind: str) -> None:
    """Refuses to replace anything but an empty folder or one that holds the file `marker`."""
    folder = check_destination(folder)
    names = list_folder(folder)
    if (names or _is_file(folder)) and marker not in names:
        raise FileExistsError(
            f"{folder} exists and is not {kind}, so it will not be replaced. "
            "Choose a new or empty folder."
        )


def list_folder(folder: PathLike) -> list[str]:
    """The sorted names in a folder, or none if there is no such folder."""
    folder = locate(folder)
    if isinstance(folder, Path):
        return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    with _gfile(folder) as gfile:
        names = gfile.listdir(folder) if gfile.isdir(folder) else []
    return sorted({name.split("/")[0] for name in names})


def remove_file(path: PathLike) -> None:
    path = locate(path)
    if isinstance(path, Path):
        path.unlink()
        return
    with _gfile(path) as gfile:
        gfile.remove(path)


@contextlib.contextmanager
def local_file(path: PathLike) -> Iterator[Path]:
    """Yields a local path to read the file from. For a URL, that is a temporary copy."""
    path = locate(path)
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, posixpath.basename(path))
        with _gfile(path) as gfile:
            gfile.copy(path, str(copy))
        yield copy


@contextlib.contextmanager
def writing(destination: PathLike) -> Iterator[None]:
    """Turns whatever a library raises for a full or failing disk into a `WriteError`."""
    try:
        yield
    except WriteError:  # An inner write has named its own file.
        raise
    except Exception as error:
        if (code := _disk_fault(error)) is None:
            raise
        raise WriteError(code, os.strerror(code), os.fspath(destination)) from error


def check_room(path: PathLike, size: int) -> None:
    """Raises as a full disk would, if the local `path` has no room for `size` bytes.

    Call it before h5py writes a file: HDF5 may crash the process if the disk fills up midway.
    """
    folder = next(folder for folder in Path(path).absolute().parents if folder.exists())
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < size:  # Some mounted buckets give no sizes.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), os.fspath(path))


def _disk_fault(error: BaseException | None) -> int | None:
    """The `errno` of the disk fault behind an error, if there is one."""
    while error is not None:
        # safetensors, h5py, tokenizers and TensorFlow each raise a class of their own, which only
        # quotes the system's message. A `ValueError` or `TypeError` may quote the user's text.
        message = "" if isinstance(error, ValueError | TypeError) else str(error)
        for code in _DISK_FAULTS:
            if (isinstance(error, OSError) and error.errno == code) or os.strerror(code) in message:
                return code
        error = error.__context__
    return None


@contextlib.contextmanager
def atomic_path(destination: PathLike) -> Iterator[Path]:
    """Yields a local scratch path. The file or folder written there then replaces `destination`."""
    destination = check_destination(destination)
    with writing(destination):
        if isinstance(destination, str):
            with _scratch_folder(Path(tempfile.gettempdir())) as scratch:
                yield (written := scratch / "new" / posixpath.basename(destination))
                _upload(written, destination)
            return
        # Links are not followed: a checkpoint's files may point into the shared download cache.
        destination = Path(os.path.abspath(destination))  # noqa: PTH100
        destination.parent.mkdir(parents=True, exist_ok=True)
        # The scratch folder is beside the destination: a rename is atomic only within one disk.
        with _scratch_folder(destination.parent) as scratch:
            yield (written := scratch / "new" / destination.name)
            _settle(written)
            if written.is_dir() and destination.is_dir():
                shutil.move(destination, scratch / "old")
            written.replace(destination)


@contextlib.contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a folder whose lock shows other writers that this one is alive."""
    clear_abandoned(parent)
    scratch = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=parent))
    try:
        with _lock(scratch):
            (scratch / "new").mkdir()
            yield scratch
    finally:
        _clear_away(scratch)


def _lock(scratch: Path, timeout: float = -1) -> contextlib.AbstractContextManager[object]:
    import filelock  # Slow to import, and only writers need it.

    return filelock.FileLock(_lock_path(scratch), timeout=timeout)


def _lock_path(scratch: Path) -> Path:
    # The lock is named for its machine, as a lock on a shared disk may not be seen from the others.
    return scratch / f"{socket.gethostname()}.lock"


def clear_abandoned(folder: Path, patience: float = _DAY) -> None:
    """Removes the scratch folders of dead writers.

    A writer on this machine is dead if its lock is free. A folder without a lock must have lain
    unchanged for `patience` seconds, and one with another machine's lock for a day.
    """
    for scratch in folder.glob(f"{_PARTIAL}*/"):
        with contextlib.suppress(OSError):  # The folder is another user's, or has just gone.
            if _is_abandoned(scratch, patience):
                _clear_away(scratch)


def _is_abandoned(scratch: Path, patience: float) -> bool:
    if (scratch / "new").is_dir() and _lock_path(scratch).exists():
        with _lock(scratch, timeout=0):  # If the writer lives, this raises an `OSError`.
            return True
    contents = {path.suffix or path.name for path in scratch.iterdir()}
    age = time.time() - max(path.lstat().st_mtime for path in [scratch, *scratch.rglob("*")])
    is_ours = contents <= {"new", "old", ".lock"}
    return is_ours and age >= (_DAY if ".lock" in contents else patience)


def _clear_away(scratch: Path) -> None:
    """Removes a scratch folder, after putting back any old folder that was moved into it.

    A writer that stopped halfway through swapping two folders holds the only copy of the old one.
    """
    for unplaced in (scratch / "new").glob("*") if (scratch / "old").exists() else ():
        if not (scratch.parent / unplaced.name).exists():
            (scratch / "old").rename(scratch.parent / unplaced.name)
    shutil.rmtree(scratch, ignore_errors=True)


def _settle(written: Path) -> None:
    """Flushes the files, and gives them the umask's permissions: some writers choose 0600."""
    # The umask can only be read by setting it, so the fresh parent folder's mode stands in.
    usual = stat.S_IMODE(written.parent.stat().st_mode)
    for path in [written, *written.rglob("*")]:
        if path.is_symlink():
            continue
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            path.chmod(usual if path.is_dir() else usual & 0o666)
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _upload(written: Path, url: str) -> None:
    """Copies a file or folder to `url`, by way of temporary names beside it.

    Buckets cannot rename a folder, so its files are renamed one by one, once all have arrived.
    """
    files = [path for path in [written, *written.rglob("*")] if path.is_file()]
    # The files at the top, which mark the folder as whole, come last.
    files.sort(key=lambda path: -len(path.parts))
    targets = [posixpath.join(url, *path.relative_to(written).parts) for path in files]
    # The temporary names are fixed, so that the next write replaces what a killed one left.
    staged = [f"{_PARTIAL}{written.name}-{index}" for index in range(len(files))]
    staged = [posixpath.join(url[: -len(written.name)], name) for name in staged]
    with _gfile(url) as gfile:

        def remove(paths: list[str]) -> None:
            for path in filter(_is_file, paths):
                gfile.remove(path)

        if written.is_file() and list_folder(url):
            raise IsADirectoryError(f"{url} is a folder, so a file cannot replace it.")
        remove(staged)
        try:
            for file, stage, target in zip(files, staged, targets, strict=True):
                gfile.makedirs(posixpath.dirname(target))
                gfile.copy(str(file), stage)
            for stage, target in zip(staged, targets, strict=True):
                gfile.rename(stage, target, overwrite=True)
        except BaseException:
            remove(staged)
            raise
        if written.is_dir():
            present = [posixpath.join(top, n) for top, _, names in gfile.walk(url) for n in names]
            remove([path for path in present if path not in targets])


def _is_file(path: Path | str) -> bool:
    if isinstance(path, Path):
        return path.is_file()
    with _gfile(path) as gfile:
        return gfile.exists(path) and not gfile.isdir(path)


@contextlib.contextmanager
def _gfile(url: str) -> Iterator[Any]:
    """Yields `tf.io.gfile` if it takes `url`, and turns its errors into Python's."""
    scheme = url.split(":")[0]
    try:
        import tensorflow as tf
    except ImportError as error:
        raise ValueError(
            f"{url} is a {scheme}:// URL, and those need TensorFlow. Install it, or use a local "
            "or mounted folder."
        ) from error
    if scheme not in (known := sorted(filter(None, tf.io.gfile.get_registered_schemes()))):
        raise ValueError(
            f"Cannot use {url}: this TensorFlow has no file system for {scheme}://, only for "
            f"{', '.join(known)}. Import a plug-in that adds it, or use a local or mounted folder."
        )
    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        kind = FileNotFoundError if isinstance(error, tf.errors.NotFoundError) else OSError
        raise kind(f"Cannot use {url}: {error.message}") from error
