"""The files in a folder or a zip, by their names below it. Nothing is unpacked to disk."""

import contextlib
import os
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from bert_blocks.files.decoding import MAX_BYTES, TextFile
from bert_blocks.storage.damage import blaming

# Real exports shrink up to about 30 times. A zip that holds little may shrink by any factor.
MAX_EXPANSION, _LITTLE = 200, 4 * 2**20

_NOT_DATA = {"__MACOSX", "__pycache__", "node_modules", "site-packages"}
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeDecodeError)


@dataclass(frozen=True)
class Folder:
    files: dict[PurePosixPath, Path | zipfile.Path]
    encoding: str | None

    @property
    def names(self) -> list[PurePosixPath]:
        return sorted(self.files)

    def file(self, name: PurePosixPath) -> TextFile:
        return TextFile.detect(self.files[name], self.encoding)


def _is_data(name: str) -> bool:
    return not name.startswith(".") and name not in _NOT_DATA


@contextlib.contextmanager
def open_folder(path: Path, encoding: str | None) -> Iterator[Folder]:
    if path.is_dir():
        yield Folder(dict(_files_below(path)), encoding)
        return
    damaged = f"{path}: this is not a readable zip", "Export it again, without a password."
    # A damaged member shows only when it is read, so the caller's reading is covered too.
    with path.open("rb") as stream, blaming(*damaged, _ZIP_FAULTS):
        with blaming(*damaged):
            archive = zipfile.ZipFile(stream)
        _check_expansion(path, archive.infolist())
        yield Folder(_members(archive), encoding)


def _files_below(root: Path) -> Iterator[tuple[PurePosixPath, Path]]:
    # Projects share examples through links to folders. Only a link back up is not followed.
    for parent, folders, files in os.walk(root, followlinks=True):
        above = {folder.resolve() for folder in (Path(parent), *Path(parent).parents)}
        above |= set(root.resolve().parents)
        folders[:] = [f for f in folders if _is_data(f) and Path(parent, f).resolve() not in above]
        for path in (Path(parent, name) for name in filter(_is_data, files)):
            if path.is_file():
                yield PurePosixPath(path.relative_to(root).as_posix()), path


def _check_expansion(path: Path, members: list[zipfile.ZipInfo]) -> None:
    # Python stops at a member's declared size, but only for these methods does it stop in time.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ValueError(f"{path}: its compression is unusual. Unzip it, and give the folder.")
    size = sum(member.file_size for member in members)
    limit = min(MAX_BYTES, max(_LITTLE, MAX_EXPANSION * path.stat().st_size))
    if size > limit:
        raise ValueError(
            f"{path}: it unzips to {size:,} bytes, and the limit for a zip of its size is "
            f"{limit:,}. If you trust it, unzip it and give the folder."
        )


def _members(archive: zipfile.ZipFile) -> dict[PurePosixPath, Path | zipfile.Path]:
    root = zipfile.Path(archive)
    # Some Windows programs write backslashes between folders.
    spelt = {PurePosixPath(m.filename.replace("\\", "/")): m for m in archive.infolist()}
    files: dict[PurePosixPath, Path | zipfile.Path] = {
        name: zipfile.Path(root.root, member.filename)
        for name, member in spelt.items()
        if name.parts and not member.is_dir() and all(map(_is_data, name.parts))
    }
    # Zipping a folder puts everything inside one of that name.
    tops = {name.parts[0] for name in files}
    if len(tops) == 1 and tops != {"intents"} and all(name.parts[1:] for name in files):
        return {PurePosixPath(*name.parts[1:]): file for name, file in files.items()}
    return files
