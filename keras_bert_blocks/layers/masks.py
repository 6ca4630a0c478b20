"""Which keys each query may read.

Every mask here is true where reading is allowed, and broadcasts to `[B, queries, keys]`. `None`
stands for a mask that hides nothing.
"""

import dataclasses
import functools

from keras import ops

from keras_bert_blocks.layers.cache import KeyValueCache
from keras_bert_blocks.layers.common import Size, Tensor, pick


@dataclasses.dataclass(frozen=True)
class Visibility:
    """The rules for one call of self-attention, from which a scorer makes the mask that it needs.

    Attributes:
        batch_size, length: B and L of the call's inputs.
        num_keys: L, plus any cached tokens, which come before the inputs.
        padding_mask: `[B, num_keys]`, true at real tokens.
        attention_mask: `[B, L, num_keys]`, the caller's own rule.
        query_sequence_ids, key_sequence_ids: `[B, L]` and `[B, num_keys]`, for packed rows.
        output_positions: `[B, P]`, if only these tokens are queries.
        causal: Whether a query reads no later token.
        window: How many tokens a query reads to each side, if not all.
    """

    batch_size: Size
    length: Size
    num_keys: Size
    padding_mask: Tensor | None
    attention_mask: Tensor | None
    query_sequence_ids: Tensor | None
    key_sequence_ids: Tensor | None
    output_positions: Tensor | None
    causal: bool
    window: int | None

    def extend_cache(self, cache: KeyValueCache) -> "Visibility":
        """Appends the call's padding and ids to `cache`. Returns the rules over all its keys."""
        real, ids = self.padding_mask, self.key_sequence_ids
        if real is None:
            real = ops.ones((self.batch_size, self.length), "int32")
        real = cache.extend("padding_mask", ops.cast(real, "int32"), axis=1)
        if ids is not None:
            ids = cache.extend("sequence_ids", ids, axis=1)
        return dataclasses.replace(
            self, num_keys=ops.shape(real)[1], padding_mask=real, key_sequence_ids=ids
        )

    def mask(self) -> Tensor | None:
        """All the rules as one mask."""
        return all_of(
            real_keys(self.padding_mask),
            pick(self.attention_mask, self.output_positions),
            same_sequence(self.query_sequence_ids, self.key_sequence_ids, self.output_positions),
            self._within_reach(),
        )

    def _within_reach(self) -> Tensor | None:
        if not self.causal and self.window is None:
            return None
        positions = self.output_positions
        if positions is None:
            positions = ops.expand_dims(ops.arange(self.length, dtype="int32"), 0)
        num_cached = self.num_keys - self.length
        query_columns = ops.expand_dims(ops.cast(positions, "int32"), -1) + num_cached
        key_columns = ops.arange(self.num_keys, dtype="int32")
        return within_reach(query_columns, key_columns, self.causal, self.window)


def real_keys(padding_mask: Tensor | None) -> Tensor | None:
    """Hides the keys that are padding."""
    # Not `[:, None]`: with two dynamic axes, TFLite has no built-in op for that slice.
    return None if padding_mask is None else ops.expand_dims(padding_mask, 1)


def same_sequence(
    query_ids: Tensor | None, key_ids: Tensor | None, positions: Tensor | None = None
) -> Tensor | None:
    """Hides the keys whose id is not the query's. `positions` picks some of the queries."""
    if query_ids is None:
        return None
    return ops.equal(pick(ops.expand_dims(query_ids, -1), positions), ops.expand_dims(key_ids, 1))


def within_reach(
    query_columns: Tensor, key_columns: Tensor, causal: bool, window: int | None
) -> Tensor | None:
    """Hides the keys that are too far or too late. The columns broadcast against each other."""
    near = None
    if window is not None:
        first, last = query_columns - window, query_columns + window
        near = ops.logical_and(key_columns >= first, key_columns <= last)
    return all_of(near, key_columns <= query_columns if causal else None)


def all_of(*masks: Tensor | None) -> Tensor | None:
    """Allows what every one of the masks allows."""
    given = [ops.cast(mask, "bool") for mask in masks if mask is not None]
    return functools.reduce(ops.logical_and, given) if given else None
