"""Attention over long sequences, a tile of queries at a time, without the full square of scores."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from keras import ops

from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.layers.scope import all_of, for_keys, near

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


@dataclasses.dataclass
class Tiles:
    """One layer's attention on one batch.

    Attributes:
        weigh: Turns scores `[B, N, queries, keys]` and their mask into weights.
        query, key, value: `[B, L, N, D]`. Without a `window`, there may be fewer queries.
        places: `[B, queries]`. Where each query stands among the keys.
        real: `[B, L]`, true at the keys that are not padding.
        query_ids, key_ids: The numbers of their sequences, if the rows are packed.
    """

    weigh: Callable[[Tensor, Tensor | None], Tensor]
    query: Tensor
    key: Tensor
    value: Tensor
    places: Tensor
    real: Tensor
    query_ids: Tensor | None
    key_ids: Tensor | None
    window: int | None
    causal: bool

    def attend(self, training: bool | None) -> Tensor:
        """Gives `[B, queries, N, D]`."""
        count, short = ops.shape(self.query)[1], 2 * _TILE + 2 * (self.window or _TILE // 2)
        if not ops.is_tensor(count) and not (isinstance(count, int) and count > short):
            return self._whole()
        if self.window is not None:
            size, reach = _TILE, self.window
            if not isinstance(count, int):  # A short row becomes one tile, with nothing around it.
                is_long = ops.cast(count > short, "int32")
                size, reach = count + is_long * (size - count), is_long * reach
            return self._trimmed(self._windows(size, reach))
        # Training keeps every tile's weights for the backward pass, so a loop would save nothing.
        if training or not _may_loop.get():
            return self._whole()
        if isinstance(count, int):
            return self._in_turn()
        return ops.cond(count > short, self._in_turn, self._whole)

    def _starts(self, size: Any) -> Tensor:
        return ops.arange((ops.shape(self.query)[1] + size - 1) // size, dtype="int32") * size

    def _trimmed(self, tiles: Tensor) -> Tensor:
        """Joins each row's tiles, and drops what the last one has beyond the end."""
        batch, count, heads, size = shape = ops.shape(self.query)
        return ops.reshape(ops.reshape(tiles, (batch, -1, heads, size))[:, :count], shape)

    def square_mask(self) -> Tensor:
        return self._readable(self.places, self.query_ids, self._columns(), self.real, self.key_ids)

    def _whole(self) -> Tensor:
        return self._mix(self.query, *_by_head(self.key, self.value), self.square_mask())

    def _in_turn(self) -> Tensor:
        """Every query reads every key, but only one tile's scores exist at a time."""
        key, value = _by_head(self.key, self.value)

        def tile(start: Tensor) -> Tensor:
            at = start + ops.arange(_TILE, dtype="int32")
            query, places, ids = (_cut(x, at) for x in (self.query, self.places, self.query_ids))
            readable = self._readable(places, ids, self._columns(), self.real, self.key_ids)
            return ops.cond(  # Adding a mask takes a third as long as all the rest.
                ops.all(readable),
                lambda: self._mix(query, key, value, None),
                lambda: self._mix(query, key, value, readable),
            )

        return self._trimmed(ops.transpose(ops.map(tile, self._starts(_TILE)), (1, 0, 2, 3, 4)))

    def _windows(self, size: Any, reach: Any) -> Tensor:
        """Each tile becomes a row of the batch, with the keys up to `reach` before and after it."""
        batch, length = ops.shape(self.real)
        starts = self._starts(size)
        count, starts = ops.shape(starts)[0], ops.reshape(ops.tile(starts, [batch]), (-1, 1))
        at = starts + ops.arange(size, dtype="int32")
        around = starts - reach + ops.arange(size + 2 * reach, dtype="int32")
        query, query_ids = (_cut(x, at[:count]) for x in (self.query, self.query_ids))
        key, value, real, key_ids = (
            _cut(x, around[:count]) for x in (self.key, self.value, self.real, self.key_ids)
        )
        real = all_of(real, around >= 0, around < length)
        readable = self._readable(at, query_ids, around, real, key_ids)
        return self._mix(query, *_by_head(key, value), readable)

    def _columns(self) -> Tensor:
        return ops.expand_dims(ops.arange(ops.shape(self.key)[1], dtype="int32"), 0)

    def _readable(self, at: Tensor, ids: Any, columns: Tensor, real: Tensor, key_ids: Any) -> Any:
        return all_of(
            for_keys(real),
            None if ids is None else ops.equal(ops.expand_dims(ids, -1), for_keys(key_ids)),
            near(at, columns, self.window),
            for_keys(columns) <= ops.expand_dims(at, -1) if self.causal else None,
        )

    def _mix(self, query: Tensor, key: Tensor, value: Tensor, readable: Tensor | None) -> Tensor:
        scores = ops.matmul(ops.transpose(query, (0, 2, 1, 3)) * query.shape[-1] ** -0.5, key)
        return ops.transpose(ops.matmul(self.weigh(scores, readable), value), (0, 2, 1, 3))


def _by_head(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return ops.transpose(key, (0, 2, 3, 1)), ops.transpose(value, (0, 2, 1, 3))


def _cut(x: Tensor | None, at: Tensor) -> Any:
    """`[B, L, ...]` and places `[T, n]` give `[B * T, n, ...]`. The ends stand for what is past."""
    if x is None:
        return None
    inside = ops.minimum(ops.maximum(ops.reshape(at, (-1,)), 0), ops.shape(x)[1] - 1)
    return ops.reshape(ops.take(x, inside, axis=1), (-1, ops.shape(at)[-1], *x.shape[2:]))
