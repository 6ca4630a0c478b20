"""What a decoder keeps between the steps of generating."""

from collections.abc import Callable

from keras import ops

from keras_bert_blocks.layers.common import Size, Tensor


class KeyValueCache:
    """The keys and values of earlier tokens. Layers that are given one read it and add to it.

    Args:
        tensors: The dict that holds the entries, which a traced function can take and return.
        prefix: The start of this cache's names in that dict, so that layers can share it.

    Example:

    ```python
    attention, cache = MultiHeadSelfAttention(num_heads=2, causal=True), KeyValueCache()
    x = keras.random.normal((1, 5, 8))
    attention(x[:, :4], cache=cache)
    assert np.allclose(attention(x[:, 4:], cache=cache), attention(x)[:, 4:], atol=1e-5)
    ```
    """

    def __init__(self, tensors: dict[str, Tensor] | None = None, prefix: str = "") -> None:
        self.tensors = {} if tensors is None else tensors
        self._prefix = prefix

    def part(self, name: str | int) -> "KeyValueCache":
        """The entries of one layer."""
        return KeyValueCache(self.tensors, f"{self._prefix}{name}/")

    def length(self, name: str, axis: int) -> Size:
        """How many positions an entry has so far."""
        entry = self.tensors.get(self._prefix + name)
        return 0 if entry is None else ops.shape(entry)[axis]

    def extend(self, name: str, new: Tensor, axis: int) -> Tensor:
        """Appends to an entry along its axis of positions, and returns the whole."""
        name = self._prefix + name
        old = self.tensors.get(name)
        self.tensors[name] = new if old is None else ops.concatenate([old, new], axis)
        return self.tensors[name]

    def computed_once(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """An entry that the first call computes and `reorder` skips, such as a context's keys."""
        if (name := f"fixed/{self._prefix}{name}") not in self.tensors:
            self.tensors[name] = compute()
        return self.tensors[name]

    def reorder(self, rows: Tensor) -> None:
        """Makes row `i` go on from what was row `rows[i]`, as when a search chooses its beams."""
        for name, tensor in self.tensors.items():
            if not name.startswith("fixed/"):
                self.tensors[name] = ops.take(tensor, rows, axis=0)
