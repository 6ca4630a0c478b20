"""What a family's table holds, and how it turns our weights into its tensors and back."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from bert_blocks.config.bert_config import BertConfig

#: The contents of a config.json.
Settings = dict[str, Any]
Parts = list[np.ndarray]
_LEAVES = {"kernel": "weight", "gamma": "weight", "embeddings": "weight", "beta": "bias"}


@dataclasses.dataclass(frozen=True)
class Family:
    """In the tables, `{}` is a layer's number, and `(a|b|c)` are tensors that we fuse into one."""

    class_name: str
    prefix: str
    #: The values of the fields that `settings` does not set, or that a config.json leaves out.
    defaults: BertConfig
    #: Its key for each of our fields, and its name for each of our encoder's layers or weights.
    settings: dict[str, str]
    encoder: dict[str, str]
    #: As `encoder`, for each `Task.transformers_head`.
    heads: dict[str, dict[str, str]]
    #: Other names under which tied weights are stored again, and what they repeat.
    copies: dict[str, str]
    #: Settings that change the computation, and the only values of them that are implemented.
    fixed: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Further settings that must equal one of our fields.
    repeats: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The endings of its classes, where they differ from `Task.transformers_head`.
    class_endings: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Matches the kernels that are stored `[inputs, outputs]`, as ours are.
    untransposed: str = "^$"
    #: Matches the kernels that are stored with an axis for the heads.
    by_head: str = "^$"
    #: Matches the kernels of convolutions, which are stored `[outputs, inputs, taps]`.
    by_tap: str = "^$"
    #: Matches stored constants, such as ranges and masks, and what only its pretraining used.
    buffers: str = r"embeddings\.(position|token_type)_ids"
    #: Whether it counts positions from after its padding id.
    counts_after_padding: bool = False
    #: Whether its language-model head uses the exact GELU, whatever its layers use.
    gelu_in_head: bool = False
    #: Settings that its config.json may have, but that transformers does not read.
    unread: tuple[str, ...] = ()
    #: Translate the settings that need more than renaming: to our fields, and back.
    read: Callable[[Settings], dict[str, Any]] = lambda settings: {}
    write: Callable[[BertConfig], Settings] = lambda config: {}
    #: Gives the parts of this table that some settings change.
    variant: Callable[[Settings], dict[str, Any]] = lambda settings: {}
    #: The setting that names the head's pooling, if transformers has a choice.
    pooling: str | None = None
    #: The starts of the tensors that every head has, and which a new head therefore keeps.
    in_every_head: tuple[str, ...] = ()
    #: Its name for a layer's weight, given its name for the layer and ours for the weight.
    name_in_layer: Callable[[str, str], str] = lambda layer, x: f"{layer}.{_LEAVES.get(x, x)}"

    def join(self, weight: str, names: list[str], parts: Parts) -> np.ndarray:
        """Makes one of our weights from the tensors that hold it."""
        is_kernel = weight.endswith("/kernel")
        as_ours = is_kernel and re.search(self.untransposed, names[0])
        parts = [part.reshape(len(part), -1) if is_kernel else part for part in parts]
        values = np.concatenate(parts, axis=1 if as_ours else 0) if len(parts) > 1 else parts[0]
        values = values.astype("float32", copy=False)
        return values.T if is_kernel and not as_ours else values

    def split(self, weight: str, names: list[str], values: np.ndarray, heads: int) -> Parts:
        """Undoes `join`."""
        if not weight.endswith("/kernel"):
            return np.split(values, len(names))
        parts = np.split(values, len(names), axis=1)
        parts = parts if re.search(self.untransposed, names[0]) else [part.T for part in parts]
        if re.search(self.by_tap, names[0]):
            return [part.reshape(len(part), len(part), -1) for part in parts]
        by_head = re.search(self.by_head, names[0])
        return [part.reshape(len(part), heads, -1) for part in parts] if by_head else parts

    def tensor_names(self, weight: str, head: str | None) -> list[str]:
        """The tensors that hold one of our weights, with the family's prefix where it belongs."""
        numbers = re.findall(r"\d+", weight)
        pattern = re.sub(r"\d+", "{}", weight)
        layer, _, leaf = pattern.rpartition("/")
        for table, prefix in ((self.heads.get(head or "", {}), ""), (self.encoder, self.prefix)):
            if pattern in table or layer in table:
                name = table.get(pattern) or self.name_in_layer(table[layer], leaf)
                name = prefix + name.format(*numbers)
                fused = re.search(r"\((.*)\)", name)
                return [name.replace(fused[0], p) for p in fused[1].split("|")] if fused else [name]
        return []


def block(
    root: str, stack: str = "transformer", separator: str = ".", **names: str
) -> dict[str, str]:
    ours = {
        "qkv": "attention/query_key_value",
        "attention_output": "attention/output_dense",
        "attention_norm": "attention_norm",
        "intermediate": "feed_forward/intermediate_dense",
        "units_and_gates": "feed_forward/units_and_gates",
        "output": "feed_forward/output_dense",
        "output_norm": "feed_forward_norm",
    }
    return {
        f"{stack}/block_{{}}/{ours.get(key, key)}": root + separator + name
        for key, name in names.items()
    }


def require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise ValueError(f"{name}={value!r} is not supported. It must be {choices}.")
