"""The checks that a `BertConfig` shares with the layers that take the same arguments."""

import math
import numbers
import re
from typing import Any

from bert_blocks import checks


def attention_width(hidden_dim: int, num_heads: int, head_dim: int | None) -> int:
    """The width of all the heads together."""
    if head_dim is None:
        checks.check_divides("num_heads", num_heads, "hidden_dim", hidden_dim)
        return hidden_dim
    checks.check_integer("head_dim", head_dim)
    return num_heads * head_dim


def check_sharing(sharing: str, num_groups: int, num_layers: int) -> None:
    checks.check_choice("sharing", sharing, ("none", "all", "attention", "feed_forward"))
    checks.check_divides("num_groups", num_groups, "num_layers", num_layers)
    if sharing == "none" and num_groups != 1:
        raise ValueError(
            f"`num_groups={num_groups}` only applies to layers that share weights. "
            'Pass `sharing="all"` too, or leave `num_groups` at 1.'
        )


def check_bottleneck(
    width: int | None, num_feed_forwards: int, num_heads: int, sharing: str
) -> None:
    checks.check_integer("num_feed_forwards", num_feed_forwards)
    if width is None:
        if num_feed_forwards != 1:
            raise ValueError("`num_feed_forwards` above 1 needs a `bottleneck_dim`.")
        return
    checks.check_integer("bottleneck_dim", width)
    checks.check_divides("num_heads", num_heads, "bottleneck_dim", width)
    if sharing not in ("none", "all"):
        raise ValueError(f'Bottleneck layers share "all" or "none". Received: sharing={sharing!r}')


def check_rotary(name: str, base: float | None, head_size: int | None) -> None:
    if base is None:
        return
    if not isinstance(base, numbers.Real) or not 1 < base < math.inf:
        raise ValueError(f"`{name}` must be a number above 1, such as 10000. Received: {base!r}")
    if head_size and head_size % 2:
        raise ValueError(f"`{name}` turns pairs of channels, but each head has {head_size}.")


def check_layer_options(stack: Any, head_size: int | None) -> None:
    """`stack` is a config or a `TransformerEncoder`."""
    for name in ("rotary_base", "local_rotary_base"):
        check_rotary(name, getattr(stack, name), head_size)
    pattern = stack.attention_pattern
    if not isinstance(pattern, str) or not re.fullmatch("[GL]+", pattern):
        raise ValueError(
            "`attention_pattern` must be letters G (global) and L (local), such as 'GLL'. "
            f"Received: {pattern!r}"
        )
    if stack.attention_window is not None:
        checks.check_integer("attention_window", stack.attention_window)
    if stack.relative_attention is not None:
        _check_relative(stack)
    if (size := stack.conv_kernel_size) is not None:
        checks.check_integer("conv_kernel_size", size)
        if size % 2 == 0 or stack.causal:
            raise ValueError(f"`conv_kernel_size` must be odd, and not `causal`. Received: {size}")
    if stack.embedding_norm and not stack.pre_norm:
        raise ValueError("`embedding_norm` only applies with `pre_norm=True`.")
    varies = len(set(pattern)) > 1 and stack.sharing in ("all", "attention")
    if varies or (stack.embedding_norm and stack.sharing == "all"):
        raise ValueError(
            f"With sharing={stack.sharing!r} the layers must be alike, but `attention_pattern` or "
            "`embedding_norm` makes them differ."
        )


def _check_relative(stack: Any) -> None:
    checks.check_choice("relative_attention", stack.relative_attention, ["bias", "disentangled"])
    checks.check_integer("relative_buckets", stack.relative_buckets, minimum=4)
    checks.check_integer(
        "max_relative_distance",
        stack.max_relative_distance,
        minimum=stack.relative_buckets // 4 + 2,
    )
    if stack.relative_buckets % 2:
        raise ValueError(f"`relative_buckets` must be even. Received: {stack.relative_buckets}")
    for name in ("attention_window", "rotary_base", "local_rotary_base", "causal"):
        if getattr(stack, name):
            raise ValueError(f"`relative_attention` and `{name}` do not go together. Drop one.")
