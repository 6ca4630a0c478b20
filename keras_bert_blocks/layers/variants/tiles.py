"""Attention over long sequences, a tile of queries at a time, without the full square of scores."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from keras import ops

from keras_bert_blocks.layers.common import Size, Tensor, pick
from keras_bert_blocks.layers.masks import (
    Visibility,
    all_of,
    real_keys,
    same_sequence,
    within_reach,
)
from keras_bert_blocks.layers.scoring import Dropout, Scorer, masked_softmax, mix_values

_TILE = 128  # Larger tiles fall out of the CPU's cache, and smaller ones make poor matrix products.
_may_loop = contextvars.ContextVar("may_loop", default=True)


@contextlib.contextmanager
def without_loops() -> Iterator[None]:
    """Attention that is traced inside it has no branches or loops, which converters may lack."""
    token = _may_loop.set(False)
    try:
        yield
    finally:
        _may_loop.reset(token)


def is_short(visibility: Visibility) -> bool:
    """Whether the rows are known to be too short for tiles to pay."""
    length = visibility.length
    return isinstance(length, int) and length <= _longest_untiled(visibility.window)


def _longest_untiled(window: int | None) -> int:
    """Tiles cost copies, so they start beyond two tiles plus the window on both sides.

    Without a window, they start beyond three tiles.
    """
    return 2 * _TILE + 2 * (window or _TILE // 2)


@dataclasses.dataclass
class TiledScorer(Scorer):
    """Gives the plain scorer's outputs, and on long rows holds only some of the scores at a time.

    Short rows get all their scores at once. So does a layer without a window, in training or
    inside `without_loops`.
    """

    training: bool | None

    token_axis = 1  # Tiles are runs of tokens, so the heads' axis comes after the tokens'.
    picks_queries = False

    def project(self, inputs: Tensor, output_positions: Tensor | None) -> list[Tensor]:
        """The queries, keys and values of every token, each `[B, L, N, D]`."""
        head_size = self.projection.units // (3 * self.num_heads)
        shape = (*ops.shape(inputs)[:2], self.num_heads, head_size)
        return [ops.reshape(x, shape) for x in self._project_whole(inputs)]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility
    ) -> tuple[Tensor, None]:
        # A window's tile must be a run of neighbours, so there the outputs are picked afterwards.
        positions = visibility.output_positions
        pick_before, pick_after = (None, positions) if visibility.window else (positions, None)
        ones = ops.ones((visibility.batch_size, visibility.length), "int32")
        real = visibility.padding_mask
        tiles = _Tiles(
            query=pick(query, pick_before),
            query_columns=pick(ones * ops.arange(visibility.length, dtype="int32"), pick_before),
            query_ids=pick(visibility.query_sequence_ids, pick_before),
            key=key,
            value=value,
            key_ids=visibility.key_sequence_ids,
            real=ones if real is None else ops.cast(real, "int32"),
            window=visibility.window,
            causal=visibility.causal,
            dropout=self.dropout,
        )
        return pick(tiles.attend(self.training), pick_after), None


@dataclasses.dataclass
class _Tiles:
    """One layer's attention on one batch. Each `attend` method gives `[B, queries, N, D]`.

    Attributes:
        query, key, value: `[B, L, N, D]`. Without a `window`, there may be fewer queries.
        query_columns: `[B, queries]`. Where each query stands among the keys.
        query_ids, key_ids: The numbers of the tokens' sequences, if the rows are packed.
        real: `[B, L]`, true at the keys that are not padding.
    """

    query: Tensor
    query_columns: Tensor
    query_ids: Tensor | None
    key: Tensor
    value: Tensor
    key_ids: Tensor | None
    real: Tensor
    window: int | None
    causal: bool
    dropout: Dropout

    def attend(self, training: bool | None) -> Tensor:
        """Uses tiles only if the rows are long enough for them to pay.

        The number of queries is an integer, or a tensor in a graph that takes any length. Then the
        graph itself has to choose. While JAX infers shapes it is neither, and any way will do.
        """
        count = ops.shape(self.query)[1]
        longest_untiled = _longest_untiled(self.window)
        is_known = isinstance(count, int)
        may_be_long = count > longest_untiled if is_known else ops.is_tensor(count)
        if not may_be_long:
            return self._attend_at_once()
        if self.window is not None:
            if is_known:
                return self._attend_in_windows(_TILE, self.window)
            # Arithmetic in place of a branch: a short row becomes one tile, with nothing around it.
            is_long = ops.cast(count > longest_untiled, "int32")
            return self._attend_in_windows(count + is_long * (_TILE - count), is_long * self.window)
        # Training keeps every tile's weights for the backward pass, so a loop would save nothing.
        if training or not _may_loop.get():
            return self._attend_at_once()
        if is_known:
            return self._attend_tile_by_tile()
        return ops.cond(count > longest_untiled, self._attend_tile_by_tile, self._attend_at_once)

    def _attend_at_once(self) -> Tensor:
        mask = self._mask_over_all_keys(self.query_columns, self.query_ids)
        return self._mix(self.query, *_heads_first(self.key, self.value), mask)

    def _attend_tile_by_tile(self) -> Tensor:
        """Every query reads every key, but only one tile's scores exist at a time."""
        key, value = _heads_first(self.key, self.value)

        def attend_tile(start: Tensor) -> Tensor:
            tile = start + ops.arange(_TILE, dtype="int32")
            query = _cut(self.query, tile)
            mask = self._mask_over_all_keys(
                _cut(self.query_columns, tile), _cut(self.query_ids, tile)
            )
            # Adding a mask takes a third as long as all the rest, so skip one that hides nothing.
            return ops.cond(
                ops.all(mask),
                lambda: self._mix(query, key, value, None),
                lambda: self._mix(query, key, value, mask),
            )

        tiles = ops.map(attend_tile, self._tile_starts(_TILE))  # [T, B, _TILE, N, D]
        return self._join_tiles(ops.transpose(tiles, (1, 0, 2, 3, 4)))

    def _attend_in_windows(self, tile_size: Size, reach: Size) -> Tensor:
        """Each tile becomes a row of the batch, with the keys up to `reach` before and after it."""
        batch, length = ops.shape(self.real)
        starts = self._tile_starts(tile_size)
        num_tiles = ops.shape(starts)[0]
        starts = ops.reshape(ops.tile(starts, [batch]), (-1, 1))  # [B * T, 1]
        query_columns = starts + ops.arange(tile_size, dtype="int32")
        key_columns = starts - reach + ops.arange(tile_size + 2 * reach, dtype="int32")
        query, query_ids = (
            _cut(x, query_columns[:num_tiles]) for x in (self.query, self.query_ids)
        )
        key, value, real, key_ids = (
            _cut(x, key_columns[:num_tiles])
            for x in (self.key, self.value, self.real, self.key_ids)
        )
        real = all_of(real, key_columns >= 0, key_columns < length)
        mask = self._mask(query_columns, query_ids, key_columns, key_ids, real)
        return self._join_tiles(self._mix(query, *_heads_first(key, value), mask))

    def _tile_starts(self, tile_size: Size) -> Tensor:
        """The first column of each of the T tiles."""
        num_tiles = (ops.shape(self.query)[1] + tile_size - 1) // tile_size
        return ops.arange(num_tiles, dtype="int32") * tile_size

    def _join_tiles(self, tiles: Tensor) -> Tensor:
        """Lays each row's tiles end to end, and drops what the last one has beyond the end."""
        batch, count, heads, size = shape = ops.shape(self.query)
        return ops.reshape(ops.reshape(tiles, (batch, -1, heads, size))[:, :count], shape)

    def _mask_over_all_keys(self, query_columns: Tensor, query_ids: Tensor | None) -> Tensor:
        key_columns = ops.expand_dims(ops.arange(ops.shape(self.key)[1], dtype="int32"), 0)
        return self._mask(query_columns, query_ids, key_columns, self.key_ids, self.real)

    def _mask(
        self,
        query_columns: Tensor,
        query_ids: Tensor | None,
        key_columns: Tensor,
        key_ids: Tensor | None,
        real: Tensor,
    ) -> Tensor:
        """The rules of `Visibility.mask`, for any choice of queries and keys."""
        columns = ops.expand_dims(query_columns, -1), ops.expand_dims(key_columns, 1)
        in_reach = within_reach(*columns, self.causal, self.window)
        return all_of(real_keys(real), same_sequence(query_ids, key_ids), in_reach)

    def _mix(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Plain attention, on keys and values that have been through `_heads_first`."""
        scores = ops.matmul(ops.transpose(query, (0, 2, 1, 3)) * query.shape[-1] ** -0.5, key)
        return mix_values(self.dropout(masked_softmax(scores, mask)), value)


def _heads_first(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """`[B, L, N, D]` to keys `[B, N, D, L]` and values `[B, N, L, D]`, as the products need."""
    return ops.transpose(key, (0, 2, 3, 1)), ops.transpose(value, (0, 2, 1, 3))


def _cut(x: Tensor | None, columns: Tensor) -> Tensor:
    """Cuts tiles at `columns` `[T, n]` out of `x` `[B, L, ...]`, giving `[B * T, n, ...]`.

    A column beyond either end of the row repeats that end. The caller masks or drops it.
    """
    if x is None:
        return None
    inside = ops.minimum(ops.maximum(ops.reshape(columns, (-1,)), 0), ops.shape(x)[1] - 1)
    return ops.reshape(ops.take(x, inside, axis=1), (-1, ops.shape(columns)[-1], *x.shape[2:]))
