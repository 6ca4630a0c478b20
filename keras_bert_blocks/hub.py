"""The files of a checkpoint, from a local folder or a Hugging Face Hub repository."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import httpx

from keras_bert_blocks import checks
from keras_bert_blocks.atomic import PathLike
from keras_bert_blocks.presets import PRESETS


class Repository:
    """Finds a checkpoint's files one at a time, so that only those needed are downloaded."""

    def __init__(self, source: PathLike, revision: str | None = None) -> None:
        self.name = str(source)
        self._revision = revision
        self._folder: Path | None = None
        self._listing: set[str] = set()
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
        elif not isinstance(source, str) or source.startswith((".", "/", "~")):
            raise FileNotFoundError(f"There is no folder {source}.")
        elif source.count("/") != 1:
            raise ValueError(
                f"{source!r} is not a preset, a folder or a Hub id of the form 'owner/name'. "
                f"{checks.suggest(source, PRESETS)}"
            )
        self._connect()

    def _connect(self) -> None:
        try:
            info = huggingface_hub.model_info(self.name, revision=self._revision, timeout=10)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            self._use_cache(f"The Hub has no such model or revision, or it is private ({error}).")
        except (OSError, httpx.TransportError) as error:
            self._use_cache(f"The Hub could not be reached or refused the request ({error}).")
        else:
            self._listing = {file.rfilename for file in info.siblings or ()}

    def _use_cache(self, reason: str) -> None:
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt"):
            cached = huggingface_hub.try_to_load_from_cache(
                self.name, name, revision=self._revision
            )
            if isinstance(cached, str):
                self._folder = Path(cached).parent
                return
        raise OSError(
            f"Cannot load {self.name}: it is not a local folder and not in the download cache. "
            f"{reason} Check the name and the network, pass a local checkpoint folder, or use "
            "a preset with `pretrained=False`."
        )

    def has(self, name: str) -> bool:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{self.name} refers to {name!r}, which is outside its folder.")
        if self._folder is not None:
            return (self._folder / name).is_file()
        return name in self._listing

    def find(self, name: str) -> Path | None:
        """Returns a file's local path, downloading it if need be, or `None` if it is absent."""
        if not self.has(name):
            return None
        if self._folder is not None:
            return self._folder / name
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self._revision))
        except httpx.TransportError as error:
            raise OSError(f"Downloading {name} of {self.name} failed: {error}") from error

    def read_json(self, name: str) -> Any:
        """Returns a JSON file's content, or `None` if it is absent."""
        path = self.find(name)
        if path is None:
            return None
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
