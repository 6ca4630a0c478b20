"""The checks that a `BertConfig` shares with the layers that take the same arguments."""

import functools
import math
import numbers
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from bert_blocks import checks

#: The values of a config's fields, or of a layer's arguments, by name.
Arguments = Mapping[str, Any]


def _check_flag(name: str, value: object) -> None:
    if value not in (True, False):
        raise TypeError(f"`{name}` must be True or False. Received: {name}={value!r}")


def _check_rotary_base(name: str, base: object) -> None:
    if not isinstance(base, numbers.Real) or not 1 < float(base) < math.inf:
        raise ValueError(f"`{name}` must be a number above 1, such as 10000. Received: {base!r}")


def _check_pattern(name: str, pattern: object) -> None:
    if not isinstance(pattern, str) or not re.fullmatch("[GL]+", pattern):
        raise ValueError(
            f"`{name}` must be letters G (global) and L (local), such as 'GLL'. "
            f"Received: {pattern!r}"
        )


def _one_of(*choices: str) -> Callable[[str, Any], None]:
    return functools.partial(checks.check_choice, choices=choices)


_NAMES_BY_RULE: dict[Callable[[str, Any], None], str] = {
    checks.check_integer: """vocabulary_size num_layers num_heads head_dim hidden_dim
        intermediate_dim embedding_dim max_sequence_length sequence_length num_groups
        bottleneck_dim num_feed_forwards attention_window conv_kernel_size token_codes""",
    functools.partial(checks.check_integer, minimum=0): """position_offset num_segments
        num_decoder_layers decoder_start_token_id refined_tokens""",
    checks.check_fraction: "dropout attention_dropout head_dropout layer_norm_epsilon",
    checks.check_weight: "initializer_range",
    _check_flag: """add causal embedding_norm full_width gated_feed_forward head_norm hidden_head
        mask_zero pooler pre_norm recompute skips_padding_id tie_embeddings transform
        transform_bias use_bias""",
    _check_rotary_base: "base rotary_base local_rotary_base",
    _check_pattern: "attention_pattern",
    _one_of("learned", "sinusoidal", "relative", "none"): "position_type",
    _one_of("none", "all", "attention", "feed_forward"): "sharing",
    _one_of("bias", "disentangled"): "relative_attention",
}
_RULES = {name: rule for rule, names in _NAMES_BY_RULE.items() for name in names.split()}
#: The arguments that may be `None` wherever they are taken.
_OPTIONAL = {
    "attention_dropout",
    "attention_window",
    "bottleneck_dim",
    "conv_kernel_size",
    "embedding_dim",
    "head_dim",
    "head_dropout",
    "local_rotary_base",
    "relative_attention",
    "rotary_base",
    "token_codes",
}


def check_each(arguments: Arguments, optional: Collection[str] = ()) -> None:
    """Checks each argument alone, by the rule for its name. Those in `optional` may be `None`."""
    for name, value in arguments.items():
        is_left_out = value is None and (name in _OPTIONAL or name in optional)
        if name in _RULES and not is_left_out:
            _RULES[name](name, value)


def attention_width(hidden_dim: int, num_heads: int, head_dim: int | None) -> int:
    """The width of all the heads together."""
    if head_dim is None:
        checks.check_divides("num_heads", num_heads, "hidden_dim", hidden_dim)
        return hidden_dim
    return num_heads * head_dim


def check_rotary_width(name: str, base: float | None, head_size: int | None) -> None:
    if base and head_size and head_size % 2:
        raise ValueError(f"`{name}` turns pairs of channels, but each head has {head_size}.")


def check_embedding_norm(embedding_norm: bool, pre_norm: bool) -> None:
    if embedding_norm and not pre_norm:
        raise ValueError("`embedding_norm` only applies with `pre_norm=True`.")


def check_padding_row(skips_padding_id: bool, position_offset: int) -> None:
    if skips_padding_id and not position_offset:
        raise ValueError("`skips_padding_id` needs a `position_offset`.")


def check_sharing(sharing: str, num_groups: int, num_layers: int) -> None:
    checks.check_divides("num_groups", num_groups, "num_layers", num_layers)
    if sharing == "none" and num_groups != 1:
        raise ValueError(
            f"`num_groups={num_groups}` only applies to layers that share weights. "
            'Pass `sharing="all"` too, or leave `num_groups` at 1.'
        )


def check_stack_options(stack: Arguments) -> None:
    """Checks that the options of a config, or of a `TransformerEncoder`, go together."""
    head_size = stack["head_dim"]
    if stack["hidden_dim"] is not None:
        width = attention_width(stack["hidden_dim"], stack["num_heads"], head_size)
        head_size = width // stack["num_heads"]
    for name in ("rotary_base", "local_rotary_base"):
        check_rotary_width(name, stack[name], head_size)
    check_embedding_norm(stack["embedding_norm"], stack["pre_norm"])
    _check_bottleneck(stack)
    if stack["relative_attention"] is not None:
        _check_relative_attention(stack)
    if (size := stack["conv_kernel_size"]) and (size % 2 == 0 or stack["causal"]):
        raise ValueError(f"`conv_kernel_size` must be odd, and not `causal`. Received: {size}")
    sharing = stack["sharing"]
    attention_differs = len(set(stack["attention_pattern"])) > 1 and sharing in ("all", "attention")
    if attention_differs or (stack["embedding_norm"] and sharing == "all"):
        raise ValueError(
            f"With sharing={sharing!r} the layers must be alike, but `attention_pattern` or "
            "`embedding_norm` makes them differ."
        )


def _check_bottleneck(stack: Arguments) -> None:
    if stack["bottleneck_dim"] is None:
        if stack["num_feed_forwards"] != 1:
            raise ValueError("`num_feed_forwards` above 1 needs a `bottleneck_dim`.")
        return
    checks.check_divides("num_heads", stack["num_heads"], "bottleneck_dim", stack["bottleneck_dim"])
    if (sharing := stack["sharing"]) not in ("none", "all"):
        raise ValueError(f'Bottleneck layers share "all" or "none". Received: sharing={sharing!r}')


def _check_relative_attention(stack: Arguments) -> None:
    buckets = stack["relative_buckets"]
    checks.check_integer("relative_buckets", buckets, minimum=4)
    if buckets % 2:
        raise ValueError(f"`relative_buckets` must be even. Received: {buckets}")
    # A quarter of the buckets hold one distance each, and the wider ones need some beyond those.
    checks.check_integer("max_relative_distance", stack["max_relative_distance"], buckets // 4 + 2)
    for name in ("attention_window", "rotary_base", "local_rotary_base", "causal"):
        if stack[name]:
            raise ValueError(f"`relative_attention` and `{name}` do not go together. Drop one.")
