"""Writes that either finish or leave the destination as it was."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_path(destination: PathLike) -> Iterator[Path]:
    """Yields a scratch path. The file or folder written there then replaces `destination`."""
    destination = Path(os.path.abspath(Path(destination).expanduser()))  # noqa: PTH100
    # Links are not followed: a checkpoint's files may point into the shared download cache.
    destination.parent.mkdir(parents=True, exist_ok=True)
    # Beside the destination, because a rename is only atomic within one file system.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination.parent) as scratch:
        written = Path(scratch, "new", destination.name)
        written.parent.mkdir()
        yield written
        if written.is_file():
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        if written.is_dir() and destination.is_dir():
            _swap_folder(written, destination, Path(scratch, "old"))
        else:
            written.replace(destination)


def _swap_folder(new: Path, destination: Path, parked: Path) -> None:
    shutil.move(destination, parked)
    try:
        new.rename(destination)
    except BaseException:
        parked.rename(destination)
        raise


def check_replaceable(folder: PathLike, marker: str, kind: str) -> None:
    """Refuses to replace anything but an empty folder or one that holds the file `marker`."""
    folder = Path(folder).expanduser()
    is_taken = folder.is_file() or (folder.is_dir() and any(folder.iterdir()))
    if is_taken and not (folder / marker).exists():
        raise FileExistsError(
            f"{folder} exists and is not {kind}, so it will not be replaced. "
            "Choose a new or empty folder."
        )
