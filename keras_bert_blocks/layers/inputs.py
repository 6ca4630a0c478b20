"""Checks on what an embedding layer or an encoder is called with, before Keras converts it."""

from collections.abc import Mapping, Sequence

import keras
from keras import ops

from bert_blocks import checks
from bert_blocks.config.input_names import (
    WRONG_ORDER,
    check_list_order,
    holds_text,
    is_list_of_inputs,
    roles_from_names,
)
from keras_bert_blocks.layers.common import Tensor, known_values

#: Token ids, a list that starts with them, or a dict of inputs by name.
Inputs = Tensor | Sequence[Tensor] | Mapping[str, Tensor]


def checked_inputs(inputs: Inputs, masks_zero: bool = False) -> Inputs:
    """Refuses text, and makes sure that a list in another library's order is not misread.

    A list of `keras.Input`s whose names say what they are becomes a dict. Any other list must be
    `[token_ids, padding_mask, segment_ids]`, and is refused if its values show that it is not.

    Args:
        inputs: What the layer is being called with.
        masks_zero: Whether the layer takes id 0 for padding, and so needs no mask.
    """
    if holds_text(inputs):
        raise TypeError(
            "This layer takes token ids, not text. Call it on `model.tokenizer(texts)`, or in a "
            "Keras model on `TokenizerLayer(model.tokenizer)(texts)`."
        )
    if not is_list_of_inputs(inputs) or len(inputs) not in (2, 3):
        return inputs
    if not any(isinstance(x, keras.KerasTensor) for x in inputs):
        _check_order(inputs[0], inputs[1])
        return inputs
    roles = roles_from_names([x.name if isinstance(x, keras.KerasTensor) else "" for x in inputs])
    if roles is None:
        return inputs  # The values are checked when the model runs.
    if "padding_mask" not in roles and not masks_zero:
        checks.announce(
            f"Going by their names, the inputs are {roles}. None is a `padding_mask`, so padding "
            "is read as text. If id 0 is padding, pass [token_ids, token_ids > 0, segment_ids]."
        )
    return dict(zip(roles, inputs, strict=True))


def _check_order(token_ids: Tensor, padding_mask: Tensor) -> None:
    ids, mask = known_values(token_ids), known_values(padding_mask)
    if ids is not None and mask is not None:
        if ids.size and ids.shape == mask.shape:
            check_list_order(list(ids), list(mask))
    elif keras.backend.backend() == "tensorflow" and padding_mask.dtype != "bool":
        _assert_order_in_graph(token_ids, padding_mask)


def _assert_order_in_graph(token_ids: Tensor, padding_mask: Tensor) -> None:
    """`check_list_order` for a graph that TensorFlow is tracing, to be run on each batch."""
    import tensorflow as tf

    ids, mask = ops.cast(token_ids, "int32"), ops.cast(padding_mask, "int32")
    is_hidden = ops.equal(mask, 0)
    largest_hidden = ops.max(ops.where(is_hidden, ids, 0))
    hides_several_ids = ops.any(is_hidden & (ids < largest_hidden))
    hides_text = ops.all(ops.not_equal(mask[:, :1], 1)) & hides_several_ids
    holds_the_ids = (ops.max(ids) <= 1) & (ops.max(mask) > 1)
    # The raw op, because `tf.debugging.Assert` adds a branch, which converters would have to keep.
    tf.raw_ops.Assert(condition=~(hides_text | holds_the_ids), data=[WRONG_ORDER])
