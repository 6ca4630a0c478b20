"""Constant tables that a graph looks things up in, stored compactly."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_bert_blocks.graph_tokenizer import arrays
from keras_bert_blocks.graph_tokenizer.arrays import Array, where

_BLOCKS = (8, 16, 32, 64, 128)  # The sizes of block that a long table may be cut into.
_LONGEST_PLAIN_TABLE = 6000
# The bytes that another level of tables must save, since it makes every text wait for six more ops.
_LEVEL_COST = 4000


def take(values: ArrayLike, indices: Array) -> Array:
    """`values[indices]` as int32, from a copy in the narrowest type that holds them."""
    stored, offset = _narrowed(np.asarray(values, "int64"))
    found = arrays.as_array(stored)[indices].astype("int32")
    return found + offset if offset else found


def _narrowed(values: np.ndarray) -> tuple[np.ndarray, int]:
    """The values less an offset, and that offset."""
    for dtype in ("int8", "int16"):
        limits = np.iinfo(dtype)
        offset = max(int(values.max()) - limits.max, 0)
        if values.min() - offset >= limits.min:
            return (values - offset).astype(dtype), offset
    return values.astype("int32"), 0


def look_up(keys: ArrayLike, values: ArrayLike, wanted: Array) -> Array:
    """The value of each wanted key, or 0 for one that is not among `keys`. No key is negative."""
    beyond, levels = _packed(*(np.asarray(x, "int64").tobytes() for x in (keys, values)))
    return _look_up(levels, arrays.minimum(wanted, beyond))


@functools.lru_cache(32)
def _packed(key_bytes: bytes, value_bytes: bytes) -> tuple[int, list[np.ndarray]]:
    """A key above all the others, and the tables. Every export packs the same Unicode tables."""
    keys, values = np.frombuffer(key_bytes, "int64"), np.frombuffer(value_bytes, "int64")
    beyond = int(keys.max(initial=0)) + 1
    return beyond, _smallest_levels(keys, values, beyond)[1]


def _look_up(levels: list[np.ndarray], wanted: Array) -> Array:
    table, *indices = levels
    if indices:
        size = table.shape[1]
        wanted = _look_up(indices, wanted // size) * size + wanted % size
    return take(table.ravel(), wanted)


def _smallest_levels(
    keys: np.ndarray, values: np.ndarray, largest: int
) -> tuple[int, list[np.ndarray]]:
    """A long table is cut into blocks. Equal ones are stored once, and found by another table.

    Returns:
        What they cost in bytes, and the tables: the blocks of values, then those that find them.
    """
    if largest < _LONGEST_PLAIN_TABLE:
        table = np.zeros(largest + 1, "int64")
        table[keys] = values
        return _narrowed(table)[0].nbytes, [table]
    choices = []
    for size in _BLOCKS:
        numbers, rows = np.unique(keys // size, return_inverse=True)
        blocks = np.zeros((len(numbers), size), "int64")
        blocks[rows, keys % size] = values
        distinct = {(0,) * size: 0}
        places = [distinct.setdefault(tuple(block), len(distinct)) for block in blocks.tolist()]
        cost, levels = _smallest_levels(numbers, np.array(places), largest // size)
        table = np.array(list(distinct))
        choices.append((cost + _narrowed(table)[0].nbytes + _LEVEL_COST, [table, *levels]))
    return min(choices, key=lambda choice: choice[0])


class Trie:
    """Maps sequences of integers, such as the code points of tokens, to values of 0 or more.

    It is a double array. A node's child lies at the node's base plus the child's label, and holds
    that label as proof. No two nodes share a base. Node 0 stands for every sequence that is absent.
    """

    ROOT = 1

    def __init__(self, entries: Mapping[Any, int]) -> None:
        counts = collections.Counter(symbol for key in entries for symbol in key)
        # With small labels for the common symbols, siblings lie close together and pack well.
        self._labels = {symbol: i + 1 for i, (symbol, _) in enumerate(counts.most_common())}
        children: list[dict[int, int]] = [{}]
        values = {}
        for key, value in entries.items():
            node = 0
            for symbol in key:
                node = children[node].setdefault(self._labels[symbol], len(children))
                if node == len(children):
                    children.append({})
            values[node] = value

        bases = _pack([sorted(labels) for labels in children])
        places = np.full(len(children), self.ROOT)
        self._proofs = np.full(max(bases) + len(counts) + 2, -1)
        for base, nodes in zip(bases, children, strict=True):
            for label, node in nodes.items():
                places[node], self._proofs[base + label] = base + label, label
        self._bases = np.zeros(places.max() + 1, "int64")
        self._bases[places] = bases
        self._values = np.full(places.max() + 1, -1)
        self._values[places[list(values)]] = list(values.values())

    def node(self, key: Sequence[int]) -> int:
        node = self.ROOT
        for symbol in key:
            label = self._labels.get(symbol, 0)
            child = int(self._bases[node]) + label
            node = child if self._proofs[child] == label else 0
        return node

    def labels(self, symbols: Array) -> Array:
        return look_up(list(self._labels), list(self._labels.values()), symbols)

    def step(self, nodes: Array | int, labels: Array) -> Array:
        children = take(self._bases, arrays.as_array(nodes)) + labels
        return where(take(self._proofs, children) == labels, children, 0)

    def values(self, nodes: Array) -> Array:
        """Gives -1 where no entry ends."""
        return take(self._values, nodes)

    def longest(
        self, symbols: Array, barriers: Array | None = None, roots: Array | int = ROOT
    ) -> tuple[Array, Array]:
        """Finds the longest entry that starts at each position.

        Args:
            symbols: They must end with one that no entry has.
            barriers: Where an entry may start but not continue.
            roots: The node that each search starts from.

        Returns:
            Each entry's value and the position after it, or -1 and the position itself.
        """
        labels, starts = self.labels(symbols), arrays.positions(symbols)
        last = arrays.size(symbols) - 1

        def advance(nodes: Array, at: Array, found: Array, stops: Array) -> tuple[Array, ...]:
            nodes, at = self.step(nodes, labels[at]), arrays.minimum(at + 1, last)
            values = self.values(nodes)
            is_entry = values >= 0
            if barriers is not None:
                nodes = where(barriers[at], 0, nodes)
            return nodes, at, where(is_entry, values, found), where(is_entry, at, stops)

        zeros = starts * 0
        state = zeros + roots, starts, zeros - 1, starts
        _, _, found, stops = arrays.loop(lambda nodes, *_: nodes.max() > 0, advance, *state)
        return found, stops


def _pack(families: list[list[int]]) -> list[int]:
    """Gives each list of sorted labels a base of its own at which all of them find free places."""
    margin = 2 * max((labels[-1] for labels in families if labels), default=0) + 4
    taken, used, bases = bytearray(2 * margin), bytearray(2 * margin), [0] * len(families)
    taken[: Trie.ROOT + 1], used[0] = b"\1" * (Trie.ROOT + 1), 1
    # Large families go first and small ones fill their gaps. A search resumes where the last one
    # for a family of about that size ended, or for an only child with that label.
    resume: dict[int, int] = {}
    for number in sorted(range(len(families)), key=lambda number: -len(families[number])):
        if not (labels := families[number]):
            break
        first = labels[0]
        kind = -first if len(labels) == 1 else (len(labels) ** 2).bit_length()
        base = resume.get(kind, 0)
        while used[base] or any(taken[base + label] for label in labels):
            base = taken.index(0, base + first + 1) - first
        used[base], bases[number], resume[kind] = 1, base, base
        for label in labels:
            taken[base + label] = 1
        if base + margin > len(taken):
            taken += bytes(margin)
            used += bytes(margin)
    return bases
