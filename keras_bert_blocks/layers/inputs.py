"""Checks on what an embedding layer or an encoder is called with."""

from collections.abc import Mapping, Sequence

import keras
from keras import ops

from bert_blocks import checks
from bert_blocks.config.input_names import (
    GOOGLE_NAMES,
    HUGGING_FACE_NAMES,
    INPUT_NAMES,
    WRONG_ORDER,
    check_list_order,
    holds_text,
    is_list_of_inputs,
    roles_from_names,
    standard_inputs,
)
from keras_bert_blocks.layers.common import Tensor, known_values

#: Token ids, a list that starts with them, or a dict of inputs by name.
Inputs = Tensor | Sequence[Tensor] | Mapping[str, Tensor]
_KEYWORDS = {*INPUT_NAMES, *HUGGING_FACE_NAMES, *HUGGING_FACE_NAMES.values(), *GOOGLE_NAMES}


def with_keywords(
    inputs: Inputs | None, positional: tuple[Tensor, ...], keywords: dict[str, Tensor]
) -> tuple[Inputs, dict[str, Tensor]]:
    """Gathers a call's tensors, however they are passed, into one `Inputs`.

    Args:
        inputs: The first argument, if there is one.
        positional: The later ones: the padding mask and the segment ids.
        keywords: All the call's keywords. Those that name no input are returned.
    """
    given = {name: x for name, x in keywords.items() if name in _KEYWORDS and x is not None}
    others = {name: value for name, value in keywords.items() if name not in _KEYWORDS}
    if positional:
        if isinstance(inputs, Mapping) or is_list_of_inputs(inputs):
            raise TypeError("After a dict or a list of inputs, pass the other arguments by name.")
        inputs = [inputs, *positional]
    if inputs is None or not given:
        return given if inputs is None else inputs, others
    inputs = checked_inputs(inputs, masks_zero=True)
    if isinstance(inputs, Sequence) and is_list_of_inputs(inputs) and len(inputs) > 1:
        if isinstance(inputs[0], keras.KerasTensor):  # Once in a dict, their order is not checked.
            raise ValueError(
                f"Beside {next(iter(given))}=, pass the mask and the segments by name too: "
                "padding_mask= and segment_ids=."
            )
        check_order(inputs, None)
    named = inputs if isinstance(inputs, Mapping) else standard_inputs(inputs)
    if twice := named.keys() & given.keys():
        raise ValueError(f"The inputs give {twice.pop()!r} twice. Leave one out.")
    return {**named, **given}, others


def checked_inputs(inputs: Inputs, masks_zero: bool = False) -> Inputs:
    """Refuses text, and makes a dict of a list of `keras.Input`s whose names say what they are.

    A name's last word gives its role, ignoring a suffix like `_ids`: `mask` is the `padding_mask`,
    `seg`, `segment` or `type` the `segment_ids`, and `pos` or `position` the `position_ids`. Other
    items take the roles left, starting with `token_ids`. If the names say nothing or contradict
    each other, the list stays a list, and is read as `[token_ids, padding_mask, segment_ids]`.

    It belongs in `__call__`, because `call` is given tensors that have lost those names.

    Args:
        inputs: What the layer is being called with.
        masks_zero: Whether the layer takes id 0 for padding, and so needs no mask.
    """
    if holds_text(inputs):
        raise TypeError(
            "This layer takes token ids, not text. Call it on `model.tokenizer(texts)`, or in a "
            "Keras model on `TokenizerLayer(model.tokenizer)(texts)`."
        )
    if not is_list_of_inputs(inputs) or len(inputs) > 3:
        return inputs
    roles = roles_from_names([x.name if isinstance(x, keras.KerasTensor) else "" for x in inputs])
    if roles is None:
        return inputs  # `check_order` will see the values when the model runs.
    if "padding_mask" not in roles and not masks_zero:
        checks.announce(
            f"Going by their names, the inputs are {roles}. None is a `padding_mask`, so padding "
            "is read as text. If id 0 is padding, pass [token_ids, token_ids > 0, segment_ids]."
        )
    return dict(zip(roles, inputs, strict=True))


def check_order(inputs: Inputs, training: bool | None) -> None:
    """Refuses a list whose values show that it does not start with `[token_ids, padding_mask]`.

    It catches two mistakes, by the conditions that `_assert_order_in_graph` spells out: segment ids
    in second place, as other libraries have them, and a mask that comes before the token ids.

    If the values are not known yet, the graph that is being traced checks them whenever it runs.
    """
    if not isinstance(inputs, Sequence) or not is_list_of_inputs(inputs) or len(inputs) < 2:
        return
    token_ids, padding_mask = inputs[:2]
    if ops.ndim(token_ids) != ops.ndim(padding_mask):
        raise ValueError(f"{WRONG_ORDER} A mask [B, L, L] goes by the name `attention_mask`.")
    ids, mask = known_values(token_ids), known_values(padding_mask)
    if ids is not None and mask is not None:
        if ids.size and ids.shape == mask.shape:
            check_list_order(*(list(x.reshape(-1, x.shape[-1])) for x in (ids, mask)))
    elif keras.backend.standardize_dtype(padding_mask.dtype) == "bool":
        return  # Neither segment ids nor token ids are booleans.
    elif keras.backend.backend() == "tensorflow":
        _assert_order_in_graph(token_ids, padding_mask)
    elif keras.backend.backend() == "jax" and training:
        import jax

        # Only in training, because a graph with a callback cannot be exported.
        jax.debug.callback(check_order, [token_ids, padding_mask], None)


def _assert_order_in_graph(token_ids: Tensor, padding_mask: Tensor) -> None:
    """`check_list_order` for a graph that TensorFlow is tracing, to be run on each batch."""
    import tensorflow as tf

    ids, mask = ops.cast(token_ids, "int32"), ops.cast(padding_mask, "int32")
    is_hidden = ops.equal(mask, 0)
    largest_hidden = ops.max(ops.where(is_hidden, ids, 0))
    hides_several_ids = ops.any(is_hidden & (ids < largest_hidden))
    # Segment ids start with 0, so as a mask they hide the start of every row. Padding on the left
    # may too, but all that it hides is one id, whereas a text has several.
    second_is_segment_ids = ops.all(ops.not_equal(mask[..., :1], 1)) & hides_several_ids
    # Only a mask has nothing above 1, so here the mask came first and the token ids second.
    are_swapped = (ops.max(ids) <= 1) & (ops.max(mask) > 1)
    # The raw op, because `tf.debugging.Assert` adds a branch, which converters would have to keep.
    tf.raw_ops.Assert(condition=~(second_is_segment_ids | are_swapped), data=[WRONG_ORDER])
