"""Opens a .keras file, once its config has been compared with the weights that it holds."""

import zipfile
from pathlib import Path

import keras

from bert_blocks.config.bert_config import BertConfig
from bert_blocks.storage.atomic import PathLike
from bert_blocks.storage.damage import parse_json, reading
from bert_blocks.tasks.shared.labels import label_lists
from keras_bert_blocks.checkpoints import limits
from keras_bert_blocks.models.task_model import FORMAT_VERSION, TaskModel

_MAX_CONFIG_BYTES = 64 << 20
_MAX_EXPANSION = 1000  # About the most that deflate achieves.
# The least that HDF5 spends on a half-precision number, and on the records of one layer.
_BYTES_PER_VALUE, _BYTES_PER_BLOCK = 2, 4096


def load_keras_file(path: PathLike, compile: bool) -> TaskModel:
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if not zipfile.is_zipfile(path):
        raise OSError(f"{path} is truncated or is not a .keras file.")
    _check_sizes(path)
    with reading(path, anything=True):
        model = keras.saving.load_model(path, compile=compile)
    if not isinstance(model, TaskModel):
        raise _other_model(path, type(model).__name__)
    return model


def _check_sizes(path: Path) -> None:
    with reading(path, anything=True), zipfile.ZipFile(path) as archive:
        with archive.open("config.json") as file:
            text = file.read(_MAX_CONFIG_BYTES)
        weights = [info for info in archive.infolist() if info.filename.startswith("model.weights")]
        size = min(sum(info.file_size for info in weights), _MAX_EXPANSION * path.stat().st_size)
    saved = parse_json(text, f"The config of {path}")
    with reading(f"the config of {path}"):
        if not {"format_version", "encoder"} <= saved["config"].keys():
            raise _other_model(path, saved["class_name"])
        if saved["config"]["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} was saved by a newer keras_bert_blocks. Upgrade it.")
        config = BertConfig(**saved["config"]["encoder"]["config"]["config"])
        labels = sum(map(len, label_lists(saved["config"]["labels"])))
    limits.check_stored(
        str(path), config, labels, size // _BYTES_PER_VALUE, size // _BYTES_PER_BLOCK
    )
    limits.check_memory(str(path), config)


def _other_model(path: Path, name: str) -> ValueError:
    return ValueError(
        f"{path} holds a {name}, not a model from `build_bert`. "
        "Open it with `keras.saving.load_model`."
    )
