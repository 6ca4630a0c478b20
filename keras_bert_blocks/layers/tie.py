"""A head's link to the layer that owns its token table, which must survive copying the model."""

from collections.abc import Iterator

import keras

from bert_blocks import checks
from keras_bert_blocks.layers.common import Tensor, sublayers


class Tie:
    """Holds `layer` where Keras does not track it, or freezing the head would freeze it too.

    `clone_model` and `Model.from_config` remake each layer alone, so a remade head starts with a
    spare copy of `layer`. When the head is wired into the new model, it looks among the layers
    before it for the one at the same `path` as in the old model, and drops the spare.
    """

    def __init__(self, layer: keras.Layer | None, path: str | None = None) -> None:
        self.layer = layer
        self.path = path
        #: True at first for a head made from a config. It turns false once the real layer is found,
        #: weights are loaded from a file (which fills the spare too), or the user has been warned.
        self.may_be_spare = path is not None

    def connect(self, inputs: Tensor) -> None:
        """Runs before each call of the head.

        Symbolic `inputs` mean that a model is being wired: a spare is replaced by the real layer,
        if that is among those that gave `inputs`, and the layer's path is noted for the next copy.
        Real `inputs` mean that the head is in use, so if it still has a spare, this warns, once.
        """
        if self.layer is None:
            return
        if isinstance(inputs, keras.KerasTensor):
            earlier = dict(_layers_before(inputs))
            if self.may_be_spare and type(earlier.get(self.path)) is type(self.layer):
                self.layer, self.may_be_spare = earlier[self.path], False
            paths = (path for path, layer in earlier.items() if layer is self.layer)
            self.path = next(paths, self.path)
        # Keras sets `_called` at a layer's first call. A layer that some model calls is no spare.
        elif self.may_be_spare and not self.layer._called:
            self.may_be_spare = False
            checks.announce(
                f"This head was made from a config, and found no layer {self.path!r} before it to "
                "tie itself to, so it has a new, fixed token table. Pass the head its "
                "`token_embedding` again, or copy the model by saving and loading it."
            )


def _layers_before(tensor: keras.KerasTensor) -> Iterator[tuple[str | None, keras.Layer]]:
    """Every layer that leads to a symbolic tensor, and those inside them, by path."""
    # Keras has no public way to walk back through a graph that is not yet a model.
    pending, seen = [tensor], set()
    while pending:
        operation, node, _ = getattr(pending.pop(), "_keras_history", (None, 0, 0))
        if operation is not None and (id(operation), node) not in seen:
            seen.add((id(operation), node))
            pending += operation._inbound_nodes[node].input_tensors
            if isinstance(operation, keras.Layer):
                yield from _with_sublayers(operation, operation.name)


def _with_sublayers(layer: keras.Layer, path: str) -> Iterator[tuple[str, keras.Layer]]:
    yield path, layer
    for inner in sublayers(layer, recursive=False):
        yield from _with_sublayers(inner, f"{path}/{inner.name}")
