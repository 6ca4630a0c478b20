"""The files of a checkpoint, from a local folder or a Hugging Face Hub repository."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from bert_blocks import checks
from bert_blocks.config.presets import OLD_NAMES, PRESETS
from bert_blocks.storage.atomic import PathLike, atomic_path
from bert_blocks.storage.damage import parse_json

#: Before a Hub id, it says that no local path is meant.
_HUB = "hf://"
_FILE_SUFFIXES = (".ckpt", ".index", ".h5", ".bin", ".safetensors", ".json", ".txt", ".model")


class Repository:
    """Finds a checkpoint's files one at a time, so that only those needed are downloaded.

    huggingface_hub is imported on first use, because it is slow to load and folders do not need it.
    """

    def __init__(self, source: PathLike, revision: str | None = None) -> None:
        self.name = str(source)
        self._revision = revision
        self._folder: Path | None = None
        self._listing: set[str] = set()
        self._may_be_partial = False
        # A preset's name wins over a folder that happens to have it; "./name" means the folder.
        if isinstance(source, str) and source in PRESETS:
            if (published := PRESETS[source].repository) is None:
                raise ValueError(
                    f"No weights of {source} are public. `pretrained=False` gives its architecture."
                )
            self.name = published
        elif (path := Path(source).expanduser()).is_dir():
            self._folder = path
            if revision is not None:
                raise ValueError(f"`revision` applies to Hub ids, but {source} is a folder.")
            return
        elif path.exists():
            raise ValueError(f"{source} is a file. Pass the folder that holds config.json.")
        elif isinstance(source, str) and source.startswith(_HUB):
            self.name = source.removeprefix(_HUB)
        elif not isinstance(source, str) or _is_path(source):
            raise _no_folder(source)
        elif source in OLD_NAMES:
            self.name = OLD_NAMES[source]
        elif source.count("/") != 1:
            raise ValueError(
                f"{source!r} is not a preset, a folder or a Hub id of the form 'owner/name'. "
                f"{checks.suggest(source, PRESETS | OLD_NAMES)}"
            )
        self._connect()

    def _connect(self) -> None:
        import huggingface_hub
        from huggingface_hub import errors
        from huggingface_hub.utils import httpx

        try:
            info = huggingface_hub.model_info(self.name, revision=self._revision, timeout=10)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            self._use_cache(f"The Hub has no such model or revision, or it is private ({error}).")
        except (OSError, httpx.TransportError) as error:
            self._use_cache(f"The Hub could not be reached or refused the request ({error}).")
        else:
            self._listing = {file.rfilename for file in info.siblings or ()}

    def _use_cache(self, reason: str) -> None:
        import huggingface_hub

        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt"):
            cached = huggingface_hub.try_to_load_from_cache(
                self.name, name, revision=self._revision
            )
            if isinstance(cached, str):
                self._folder = Path(cached).parent
                if (listing := _listing_path(self._folder)).is_file():
                    self._listing = set(parse_json(listing.read_bytes(), listing, list))
                self._may_be_partial = not self._listing
                return
        raise OSError(
            f"Cannot load {self.name}: it is not a local folder and not in the download cache. "
            f"{reason} Check the name and the network, pass a local checkpoint folder, or use "
            "a preset with `pretrained=False`."
        )

    @property
    def folder(self) -> Path | None:
        """Where the files are, unless they come from the Hub."""
        return self._folder

    def has(self, name: str) -> bool:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{self.name} refers to {name!r}, which is outside its folder.")
        return name in self._listing or self._is_local(name)

    def _is_local(self, name: str) -> bool:
        return self._folder is not None and (self._folder / name).is_file()

    def announce_if_unknown(self, name: str, decides: str) -> None:
        """Warns if a cache that another program filled cannot tell whether a file exists."""
        if not self._may_be_partial or self.has(name):
            return
        import huggingface_hub

        # The cache gives `None` for an unknown file, and a marker for an absent one.
        if huggingface_hub.try_to_load_from_cache(self.name, name, revision=self._revision) is None:
            checks.announce(
                f"The Hub cannot be reached, and the download cache may hold only a part of "
                f"{self.name}. If that has a {name}, {decides} may be wrong. Load it once online."
            )

    def find(self, name: str) -> Path | None:
        """Returns a file's local path, downloading it if need be, or `None` if it is absent."""
        if not self.has(name):
            return None
        if self._folder is None:
            return self._download(name)
        if not self._is_local(name):
            raise OSError(
                f"{name} of {self.name} is not in the download cache, and the Hub cannot be "
                "reached. Load the model once online, for the same task."
            )
        return self._folder / name

    def _download(self, name: str) -> Path:
        import huggingface_hub
        from huggingface_hub.utils import httpx

        try:
            path = Path(huggingface_hub.hf_hub_download(self.name, name, revision=self._revision))
        except httpx.TransportError as error:
            raise OSError(f"Downloading {name} of {self.name} failed: {error}") from error
        if not (listing := _listing_path(path.parents[name.count("/")])).exists():
            # The cache may be read-only, and the model loads without the listing.
            with contextlib.suppress(OSError), atomic_path(listing) as partial:
                partial.write_text(json.dumps(sorted(self._listing)))
        return path

    def read_json(self, name: str, kind: type = dict) -> Any:
        """Returns a JSON file's content, which must be a `kind`, or `None` if it is absent."""
        path = self.find(name)
        return None if path is None else parse_json(path.read_bytes(), path, kind)


def _is_path(source: str) -> bool:
    """Whether a name that does not exist is a mistyped path, which must not be sent to the Hub."""
    if source.startswith((".", "/", "~")) or "\\" in source or source.count("/") > 1:
        return True
    if source in (preset.repository for preset in PRESETS.values()):
        return False
    path = Path(source)
    return ("/" in source and path.parent.is_dir()) or path.suffix.startswith(_FILE_SUFFIXES)


def _no_folder(source: PathLike) -> FileNotFoundError:
    path = Path(source).expanduser()
    hints = []
    if path.parent.is_dir():
        hints.append(checks.nearest(path.name, (each.name for each in path.parent.iterdir())))
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        hints.append(f"If it is a model on the Hub, write {_HUB}{source}.")
    return FileNotFoundError(" ".join([f"There is no folder {source}.", *filter(None, hints)]))


def _listing_path(snapshot: Path) -> Path:
    """Where the names of all of a revision's files are kept, to tell absent from not fetched."""
    return snapshot.parent.parent / ".listings" / f"{snapshot.name}.json"
