"""Finds and opens a TensorFlow 1 checkpoint's files. Its graph, the .meta file, is not read."""

import functools
import re
from pathlib import Path

from bert_blocks.storage.atomic import PathLike
from bert_blocks.storage.damage import reading
from keras_bert_blocks.checkpoints.tensors import WEIGHT_FILES, StoredTensor, Tensors

_ENDING = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
#: What optimizers keep beside the weights: Google's Adam and LAMB, and TensorFlow's own.
_OPTIMIZER_STATE = re.compile(
    r"(.*/)?(adam_[mv]|lamb_[mv]|(Adam|AdamWeightDecayOptimizer|LAMBOptimizer|Momentum)(_\d+)?"
    r"|global_step|beta[12]_power|(current_)?loss_scale|good_steps|bad_steps)"
)


def find_prefix(source: PathLike) -> Path | None:
    """The checkpoint that a folder holds, or that a path names, without its files' endings."""
    path = Path(source).expanduser()
    if not path.is_dir():
        prefix = Path(_ENDING.sub("", str(path)))
        return prefix if prefix in _prefixes_in(path.parent) else None
    weights = (path / x for name in WEIGHT_FILES for x in (name, f"{name}.index.json"))
    if (path / "config.json").exists() and any(map(Path.exists, weights)):
        return None
    prefixes = _prefixes_in(path)
    if len({re.sub(r"-(\d+|best)$", "", prefix.name) for prefix in prefixes}) > 1:
        names = ", ".join(sorted(prefix.name for prefix in prefixes))
        raise ValueError(f"{path} holds several checkpoints: {names}. Pass the path of one.")
    return max(prefixes, key=_step, default=None)


def _prefixes_in(folder: Path) -> set[Path]:
    files = folder.iterdir() if folder.is_dir() else ()
    return {
        file.with_name(_ENDING.sub("", file.name)) for file in files if _ENDING.search(file.name)
    }


def _step(prefix: Path) -> float:
    """ALBERT's code keeps its best step as `model.ckpt-best`, beside the latest ones."""
    ending = prefix.name.rpartition("-")[2]
    return float("inf") if ending == "best" else int(ending) if ending.isdecimal() else -1


def find_config(prefix: Path) -> Path:
    """A folder has bert_config.json, albert_config.json, or one such file under a longer name."""
    for pattern in ("bert_config.json", "albert_config.json", "*bert_config*.json", "config.json"):
        if len(found := sorted(prefix.parent.glob(pattern))) == 1:
            return found[0]
    raise FileNotFoundError(
        f"{prefix.parent} has no bert_config.json or albert_config.json. Fine-tuning does not "
        "copy it, so copy it and the vocabulary from the checkpoint that was fine-tuned."
    )


def open_variables(prefix: Path) -> Tensors:
    """The weights by name, without the optimizer's state or the scope that TF Hub adds."""
    _check_whole(prefix)
    try:
        import tensorflow as tf
    except ImportError as error:
        raise ImportError(f"Reading {prefix} needs TensorFlow. Install it.") from error
    with reading(f"{prefix}.index", anything=True):
        reader = tf.train.load_checkpoint(str(prefix))
        shapes = reader.get_variable_to_shape_map()
    return {
        name.removeprefix("module/"): StoredTensor(
            prefix, tuple(shape), functools.partial(reader.get_tensor, name)
        )
        for name, shape in sorted(shapes.items())
        if not _OPTIMIZER_STATE.fullmatch(name)
    }


def _check_whole(prefix: Path) -> None:
    present = {file.name.removeprefix(prefix.name) for file in prefix.parent.iterdir()}
    counts = (re.fullmatch(r"\.data-\d{5}-of-(\d{5})", ending) for ending in present)
    count = max((int(found[1]) for found in counts if found), default=1)
    for ending in (".index", *(f".data-{shard:05}-of-{count:05}" for shard in range(count))):
        if ending not in present:
            raise FileNotFoundError(f"{prefix.parent} lacks {prefix.name}{ending}. Copy it again.")
