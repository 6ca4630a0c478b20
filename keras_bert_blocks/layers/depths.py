"""How far below the head each layer lies, which is what layer-wise rate decay goes by.

Keras gives an optimizer only the trainable weights, and not the model that they belong to. So the
layers record their depths here, and the optimizer looks its weights up.
"""

import weakref
from collections.abc import Sequence

import keras

_DEPTHS: weakref.WeakKeyDictionary[keras.Layer, int] = weakref.WeakKeyDictionary()


def set_depth(layer: keras.Layer, depth: int) -> None:
    """Records that all of a layer's weights lie `depth` layers down. The top block's depth is 1."""
    _DEPTHS[layer] = depth


def depths_of(weights: Sequence[keras.Variable]) -> list[int]:
    """Each weight's depth: the least of the layers that share it, or 0 if none is recorded."""
    deepest_first = sorted(_DEPTHS.items(), key=lambda entry: -entry[1])
    depths = {id(weight): depth for layer, depth in deepest_first for weight in layer.weights}
    return [depths.get(id(weight), 0) for weight in weights]
