"""A smaller model that starts from a teacher's own weights."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.config.bert_config import BertConfig
from bert_blocks.tasks.shared.labels import plain_labels
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.layers.common import named_weights
from keras_bert_blocks.layers.lora import merged
from keras_bert_blocks.models.encoder import BertEncoder
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.importance import Selection, select
from keras_bert_blocks.shrinking.probe import Probe, teacher_ids
from keras_bert_blocks.shrinking.refit import refit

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
    "token_embedding/embeddings": ("tokens", "channels"),
    "position_embedding/embeddings": ("positions", "channels"),
}
_OTHER_AXES = ("channels", "tokens", "taps")
#: For each kind of axis, its size in the teacher and the entries that are kept.
_Kept = dict[str, tuple[int, np.ndarray]]


def make_student(
    teacher: TaskModel,
    layers: Sequence[int] | None = None,
    *,
    texts: Any = None,
    tokenizer: Tokenizer | None = None,
    **overrides: Any,
) -> Any:
    """Returns a smaller model for the teacher's task, made of parts of the teacher.

    Args:
        teacher: A model from `build_bert`. It is not changed.
        layers: The numbers of the layers to keep, from 0. The default is every second one.
        texts: Inputs like those that the student will see. The layers, channels, heads and
            feed-forward units that matter most on them are then kept, and fitted to stand in for
            the rest. Without them, the first of each are kept as they are.
        tokenizer: One with some of the teacher's pieces. The default is the teacher's own.
        **overrides: Fields of `BertConfig`. A smaller `hidden_dim` shrinks `num_heads` and
            `intermediate_dim` in proportion, unless they are given too.

    Example:

    ```python
    student = make_student(build_bert("bert-tiny", task="masked_lm"), hidden_dim=64)
    assert (student.config.num_layers, student.config.num_heads) == (1, 1)
    ```
    """
    if not isinstance(teacher, TaskModel):
        raise TypeError(
            f"`teacher` must come from `build_bert`. Received: {type(teacher).__name__}"
        )
    evenly = _choose_layers(teacher.config.num_layers, layers, overrides.pop("num_layers", None))
    if tokenizer is not None:
        overrides["vocabulary_size"] = tokenizer.vocabulary_size
    overrides["num_layers"] = len(evenly)
    if _layers_differ(teacher.config):
        layers, overrides = evenly, _own_places(teacher.config, evenly) | overrides
    config = student_config(teacher.config, overrides, keeps_heads=texts is not None)
    student = type(teacher)(
        BertEncoder(config, dtype=teacher.encoder.requested_dtype, initialize=False),
        tokenizer=tokenizer or teacher.tokenizer,
        labels=plain_labels(teacher.labels),
        max_length=min(teacher.max_length, config.max_sequence_length),
        options=dict(teacher.options),
    )
    student.fit_record = teacher.fit_record.for_changed_network()
    kept: _Kept = {}
    if tokenizer is not None and (ids := teacher_ids(teacher, student)) is not None:
        kept["tokens"] = teacher.config.vocabulary_size, ids
    _copy_parts(student, teacher, evenly, kept, None)  # It also refuses a larger student.
    if texts is None:
        return student
    if config.num_decoder_layers:
        raise ValueError("An encoder-decoder's parts cannot be chosen by `texts`. Omit them.")

    def choose() -> tuple[Selection, list[np.ndarray]]:
        probe = Probe(teacher, student, texts)
        chosen = select(probe, teacher, student, None if layers is None else evenly)
        _copy_parts(student, teacher, chosen.layers, kept, chosen)
        if chosen.heads:
            refit(probe, student, chosen)
        return chosen, student.get_weights()

    # The machines of a cluster may round differently, and their students must be the same.
    student._selection, weights = teacher.cluster.on_chief(choose)
    student.set_weights(weights)
    return student


def _copy_parts(
    student: Any, teacher: Any, layers: list[int], kept: _Kept, chosen: Selection | None
) -> None:
    config = teacher.config
    if chosen is not None:
        kept = kept | {"channels": (config.hidden_dim, chosen.channels)}
        if config.relative_attention == "bias":
            size = head_size(config)
            kept["head_numbers"] = config.num_heads, chosen.heads[0][::size] // size
        if size := config.conv_kernel_size:  # Each channel has a row for each tap.
            rows = chosen.channels[:, None] * size + np.arange(size)
            kept["taps"] = config.hidden_dim * size, rows.ravel()
    parts = [(getattr(student, name), getattr(teacher, name)) for name in teacher.head_names]
    ours, theirs = student.encoder, teacher.encoder
    parts += [(ours.embeddings, theirs.embeddings), (ours.pooler, theirs.pooler)]
    if ours.decoder is not None:  # A shallower one keeps its layers evenly spaced.
        spaced = _choose_layers(config.num_decoder_layers, None, student.config.num_decoder_layers)
        parts += [
            (ours.decoder.block_at(n), theirs.decoder.block_at(k)) for n, k in enumerate(spaced)
        ]
        parts += [
            (ours.decoder_embeddings, theirs.decoder_embeddings),
            (ours.decoder, theirs.decoder),
        ]
    for part, source in [*parts, (ours.transformer, theirs.transformer)]:
        if part is not None:
            _copy(part, source, kept)
    # From the top, so that layers which share weights get those of the lowest.
    for number, layer in reversed(list(enumerate(layers))):
        if chosen is not None and chosen.heads:
            kept["heads"] = config.num_heads * head_size(config), chosen.heads[number]
            kept["units"] = config.intermediate_dim, chosen.units[number]
        _copy(ours.transformer.block_at(number), theirs.transformer.block_at(layer), kept)


def _layers_differ(config: BertConfig) -> bool:
    """Whether what a layer computes depends on its place, so that it must be chosen beforehand."""
    return bool(config.changed("attention_pattern embedding_norm conv_kernel_size"))


def _own_places(config: BertConfig, layers: list[int]) -> dict[str, str]:
    """Each layer that is kept stays local or global."""
    if config.changed("embedding_norm conv_kernel_size") and (layers[0] or 0 in layers[1:]):
        raise ValueError(
            "The teacher's first layer is unlike its others, so `layers` must have 0 first, and "
            f"only there. Received: {layers}"
        )
    pattern = config.attention_pattern
    own = "".join(pattern[layer % len(pattern)] for layer in layers)
    return {"attention_pattern": pattern if (pattern * len(own)).startswith(own) else own}


def head_size(config: BertConfig) -> int:
    return config.head_dim or config.hidden_dim // config.num_heads


def _choose_layers(depth: int, layers: Any, count: int | None) -> list[int]:
    if layers is None:
        if count is None:
            return list(range(0, depth, 2))
        checks.check_integer("num_layers", count)
        layers = [number * depth // count for number in range(count)] if count <= depth else []
    valid = (
        isinstance(layers, Sequence | np.ndarray) and len(layers) and count in (None, len(layers))
    )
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
        for name in ("num_heads", "intermediate_dim"):
            sizes[name] = max(getattr(config, name) * width // config.hidden_dim, 1)
    sizes |= overrides
    if keeps_heads and config.block == "transformer" and not config.num_decoder_layers:
        size = head_size(config)
        if overrides.get("head_dim") not in (None, size):
            raise ValueError(f"With `texts`, whole heads are kept, so `head_dim` stays {size}.")
        sizes["head_dim"] = None if sizes["num_heads"] * size == width else size
    return config.replace(**sizes)


def _copy(part: keras.Layer, source: keras.Layer | None, kept: _Kept) -> None:
    sources = {} if source is None else merged(source, _by_name(source))
    for name, weight in _by_name(part).items():
        if name not in sources or any(np.greater(weight.shape, sources[name].shape)):
            raise ValueError(
                f"The teacher has nothing as large as the student's `{part.name}/{name}`. A "
                "student can only be shallower or narrower; make any other with `build_bert`."
            )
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
    """Without the blocks inside it. A shared sublayer's weights bear its first block's name."""
    if not layer.name.startswith("block_"):
        return {n: w for n, w in named_weights(layer).items() if not n.startswith("block_")}
    return {
        weight.path.rpartition("block_")[2].partition("/")[2]: weight for weight in layer.weights
    }
