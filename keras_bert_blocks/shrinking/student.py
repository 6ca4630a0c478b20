"""A smaller model that starts from a teacher's own weights."""

import re
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.config.bert_config import BertConfig
from bert_blocks.tasks.shared.labels import plain_labels
from bert_blocks.tasks.shared.types import UserData
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.checkpoints.source import has_same_codes
from keras_bert_blocks.layers.common import named_weights
from keras_bert_blocks.layers.lora import merged
from keras_bert_blocks.models.encoder import BertEncoder
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.probe import Probe, teacher_ids
from keras_bert_blocks.shrinking.pruning import Selection, head_size, refit, select

Model = TypeVar("Model", bound=TaskModel)
#: What was chosen for each student that was made with `texts`, for a `Distiller` to look up.
SELECTIONS: weakref.WeakKeyDictionary[TaskModel, Selection] = weakref.WeakKeyDictionary()
# How many projections lie side by side in a layer. Each is narrowed by itself.
_FUSED = {"query_key_value": 3, "query_key": 2, "key_value": 2, "units_and_gates": 2}
# What lies along each axis of these weights.
_AXES = {
    "query_key_value/kernel": ("channels", "heads"),
    "query_key_value/bias": ("heads",),
    "attention/output_dense/kernel": ("heads", "channels"),
    "intermediate_dense/kernel": ("channels", "units"),
    "intermediate_dense/bias": ("units",),
    "units_and_gates/kernel": ("channels", "units"),
    "units_and_gates/bias": ("units",),
    "feed_forward/output_dense/kernel": ("units", "channels"),
    "position_embedding/embeddings": ("positions", "channels"),
}
_OTHER_AXES = ("channels", "tokens", "taps")
_COPIED_APART = re.compile(r"block_|token_embedding/\w+$")
#: For each kind of axis, its size in the teacher and the entries that are kept.
_Kept = dict[str, tuple[int, np.ndarray]]


def make_student(
    teacher: Model,
    layers: Sequence[int] | None = None,
    *,
    texts: UserData = None,
    tokenizer: Tokenizer | None = None,
    token_order: Sequence[int] | None = None,
    **overrides: Any,
) -> Model:
    """Returns a smaller model for the teacher's task, made of parts of the teacher.

    Args:
        teacher: A model from `build_bert`. It is not changed.
        layers: The numbers of the layers to keep, from 0. The default is every second one.
        texts: Inputs like those that the student will see. The layers, channels, heads and
            feed-forward units that matter most on them are then kept, and fitted to stand in for
            the rest. Without them, the first of each are kept as they are.
        tokenizer: One with some of the teacher's pieces. The default is the teacher's own.
        token_order: With `token_codes`, the student's ids from the most important to the least.
        **overrides: Fields of `BertConfig`. A smaller `hidden_dim` shrinks `num_heads` and
            `intermediate_dim` in proportion, unless they are given too.

    Example:

    ```python
    student = make_student(build_bert("bert-tiny", task="masked_lm"), hidden_dim=64)
    assert (student.config.num_layers, student.config.num_heads) == (1, 1)
    ```
    """
    check_is_task_model("teacher", teacher)
    numbers = _choose_layers(teacher.config.num_layers, layers, overrides.pop("num_layers", None))
    if tokenizer is not None:
        overrides["vocabulary_size"] = tokenizer.vocabulary_size
    overrides["num_layers"] = len(numbers)
    if _layers_differ(teacher.config):
        layers, overrides = numbers, _pattern_for(teacher.config, numbers) | overrides
    config = student_config(teacher.config, overrides, keeps_heads=texts is not None)
    student = blank_like(teacher, config, tokenizer)
    kept: _Kept = {}
    if tokenizer is not None and (ids := teacher_ids(teacher, student)) is not None:
        kept["tokens"] = teacher.config.vocabulary_size, ids
    _copy_parts(student, teacher, numbers, kept, None)  # This refuses a student that is larger.
    if texts is None:
        _copy_token_table(student, teacher, kept, None, token_order)
        return student
    if config.num_decoder_layers:
        raise ValueError("An encoder-decoder's parts cannot be chosen by `texts`. Omit them.")

    def choose() -> tuple[Selection, list[np.ndarray]]:
        probe = Probe(teacher, student, texts)
        chosen = select(probe, teacher.config, student, None if layers is None else numbers)
        _copy_parts(student, teacher, chosen.layers, kept, chosen)
        _copy_token_table(student, teacher, kept, chosen.channels, token_order)
        if chosen.heads:
            refit(probe, student, chosen)
        return chosen, student.get_weights()

    # The machines of a cluster may round differently, and their students must be the same.
    SELECTIONS[student], weights = teacher.cluster.decided_by_chief(choose)
    student.set_weights(weights)
    return student


def blank_like(teacher: Model, config: BertConfig, tokenizer: Tokenizer | None = None) -> Model:
    """A model with the teacher's task, labels and options, whose weights have yet to be filled."""
    model = type(teacher)(
        BertEncoder(config, dtype=teacher.encoder.requested_dtype, initialize=False),
        tokenizer=tokenizer or teacher.tokenizer,
        labels=plain_labels(teacher.labels),
        max_length=min(teacher.max_length, config.max_sequence_length),
        options=dict(teacher.options),
    )
    model.fit_record = teacher.fit_record.for_changed_network()
    return model


def check_is_task_model(name: str, model: object) -> None:
    if not isinstance(model, TaskModel):
        raise TypeError(f"`{name}` must come from `build_bert`. Received: {type(model).__name__}")


def _copy_parts(
    student: TaskModel, teacher: TaskModel, layers: list[int], kept: _Kept, chosen: Selection | None
) -> None:
    config = teacher.config
    if chosen is not None:
        kept = kept | {"channels": (config.hidden_dim, chosen.channels)}
        if config.relative_attention == "bias":
            size = head_size(config)
            kept["head_numbers"] = config.num_heads, chosen.heads[0][::size] // size
        if taps := config.conv_kernel_size:  # Each channel has a row for each tap.
            rows = chosen.channels[:, None] * taps + np.arange(taps)
            kept["taps"] = config.hidden_dim * taps, rows.ravel()
    heads, ours, theirs = teacher.named_heads(), student.encoder, teacher.encoder
    parts = [(head, heads.get(name)) for name, head in student.named_heads().items()]
    parts += [(ours.embeddings, theirs.embeddings), (ours.pooler, theirs.pooler)]
    parts += [(ours.transformer, theirs.transformer)]
    if ours.decoder and theirs.decoder:  # A shallower decoder keeps evenly spaced layers.
        spaced = _choose_layers(config.num_decoder_layers, None, student.config.num_decoder_layers)
        for number, layer in enumerate(spaced):
            parts.append((ours.decoder.block_at(number), theirs.decoder.block_at(layer)))
        parts.append((ours.decoder_embeddings, theirs.decoder_embeddings))
        parts.append((ours.decoder, theirs.decoder))
    for part, source in parts:
        if part is not None:
            _copy(part, source, kept)
    # From the top, so that layers which share weights get those of the lowest.
    for number, layer in reversed(list(enumerate(layers))):
        if chosen is not None and chosen.heads:
            kept["heads"] = config.num_heads * head_size(config), chosen.heads[number]
            kept["units"] = config.intermediate_dim, chosen.units[number]
        _copy(ours.transformer.block_at(number), theirs.transformer.block_at(layer), kept)


def _copy_token_table(
    student: TaskModel,
    teacher: TaskModel,
    kept: _Kept,
    channels: np.ndarray | None,
    order: Sequence[int] | None,
) -> None:
    ours, theirs = (model.encoder.embeddings.token_embedding for model in (student, teacher))
    if ours.vocabulary_size > theirs.vocabulary_size or ours.table_width > theirs.table_width:
        raise _too_large("token_embedding/embeddings")
    if "tokens" not in kept and has_same_codes(student.config, teacher.config):
        for weight, source in zip(ours.table_weights, theirs.table_weights, strict=True):
            weight.assign(keras.ops.convert_to_numpy(source))
        return
    rows = theirs.read_rows(kept["tokens"][1] if "tokens" in kept else range(ours.vocabulary_size))
    has_channels = channels is not None and not (ours.embedding_dim or theirs.embedding_dim)
    ours.assign_table(rows[:, channels if has_channels else slice(ours.table_width)], order)


def _too_large(name: str) -> ValueError:
    return ValueError(
        f"The teacher has nothing as large as the student's `{name}`. A student can only be "
        "shallower or narrower; make any other with `build_bert`."
    )


def _layers_differ(config: BertConfig) -> bool:
    """Whether what a layer computes depends on its place, so that it must be chosen beforehand."""
    return bool(config.changed("attention_pattern embedding_norm conv_kernel_size"))


def _pattern_for(config: BertConfig, layers: list[int]) -> dict[str, str]:
    """The `attention_pattern` with which each layer that is kept stays local or global."""
    if config.changed("embedding_norm conv_kernel_size") and (layers[0] or 0 in layers[1:]):
        raise ValueError(
            "The teacher's first layer is unlike its others, so `layers` must have 0 first, and "
            f"only there. Received: {layers}"
        )
    pattern = config.attention_pattern
    own = "".join(pattern[layer % len(pattern)] for layer in layers)
    return {"attention_pattern": pattern if (pattern * len(own)).startswith(own) else own}


def _choose_layers(depth: int, layers: UserData, count: int | None) -> list[int]:
    if layers is None:
        if count is None:
            return list(range(0, depth, 2))
        checks.check_integer("num_layers", count)
        layers = [number * depth // count for number in range(count)] if count <= depth else []
    is_list = isinstance(layers, Sequence | np.ndarray)
    valid = is_list and len(layers) and count in (None, len(layers))
    if not valid or not all(isinstance(n, int | np.integer) and 0 <= n < depth for n in layers):
        raise ValueError(
            f"`layers` must list some of the teacher's layers, 0 to {depth - 1}, or `num_layers` "
            f"be at most {depth}. Received: layers={layers!r}, num_layers={count}"
        )
    return list(map(int, layers))


def student_config(config: BertConfig, overrides: dict[str, Any], keeps_heads: bool) -> BertConfig:
    """`overrides` must have `num_layers`. With `keeps_heads`, each head stays as wide as it is."""
    width = overrides.get("hidden_dim", config.hidden_dim)
    checks.check_integer("hidden_dim", width)
    sizes: dict[str, Any] = {"num_groups": int(np.gcd(config.num_groups, overrides["num_layers"]))}
    if config.block != "mobilebert":
        sizes["num_heads"] = max(config.num_heads * width // config.hidden_dim, 1)
        sizes["intermediate_dim"] = max(config.intermediate_dim * width // config.hidden_dim, 1)
    sizes |= overrides
    if keeps_heads and config.block == "transformer" and not config.num_decoder_layers:
        size = head_size(config)
        if overrides.get("head_dim") not in (None, size):
            raise ValueError(f"With `texts`, whole heads are kept, so `head_dim` stays {size}.")
        sizes["head_dim"] = None if sizes["num_heads"] * size == width else size
    return config.replace(**sizes)


def _copy(part: keras.Layer, source: keras.Layer | None, kept: _Kept) -> None:
    """Fills `part` from `source`. A shorter axis gets the entries in `kept`, or else the first."""
    sources = {} if source is None else merged(source, _by_name(source))
    for name, weight in _by_name(part).items():
        if name not in sources or any(np.greater(weight.shape, sources[name].shape)):
            raise _too_large(f"{part.name}/{name}")
        fused = next((count for layer, count in _FUSED.items() if f"{layer}/" in name), 1)
        kinds = next((axes for ending, axes in _AXES.items() if name.endswith(ending)), None)
        values = np.split(keras.ops.convert_to_numpy(sources[name]), fused, axis=-1)
        if name == "distances/embeddings":  # Its rows are never cut, whatever their number.
            kinds = "buckets", "head_numbers" if "head_numbers" in kept else "channels"
        for axis, size in enumerate([*weight.shape[:-1], weight.shape[-1] // fused]):
            whole = values[0].shape[axis]
            known = (kept[k] for k in ([kinds[axis]] if kinds else _OTHER_AXES) if k in kept)
            entries = next((x for n, x in known if (n, len(x)) == (whole, size)), range(size))
            values = [each.take(entries, axis) for each in values]
        weight.assign(np.concatenate(values, axis=-1))


def _by_name(layer: keras.Layer) -> dict[str, keras.Variable]:
    """A layer's weights, without the token table or those of any blocks inside it."""
    if not layer.name.startswith("block_"):
        return {n: w for n, w in named_weights(layer).items() if not _COPIED_APART.match(n)}
    # A shared sublayer's weights are named after its first block, so the block's name is cut off.
    return {w.path.rpartition("block_")[2].partition("/")[2]: w for w in layer.weights}
