"""What a model's inputs are called, and the forms that they may come in."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bert_blocks import checks

INPUT_NAMES = ("token_ids", "padding_mask", "segment_ids", "position_ids", "sequence_ids")
TOKEN_EMBEDDINGS = "token_embeddings"
HUGGING_FACE_NAMES = {
    "input_ids": "token_ids",
    "attention_mask": "padding_mask",
    "token_type_ids": "segment_ids",
    "inputs_embeds": TOKEN_EMBEDDINGS,
    "decoder_input_ids": "decoder_token_ids",
    "decoder_attention_mask": "decoder_padding_mask",
}
#: Those of google-research/bert and of TF Hub's models.
GOOGLE_NAMES = {
    "input_word_ids": "token_ids",
    "input_mask": "padding_mask",
    "input_type_ids": "segment_ids",
}
#: `[B, L, L]`. Hugging Face gives this name to the padding mask too, so its rank decides.
ATTENTION_MASK = "attention_mask"

#: How the name of a `keras.Input` ends, in this and other libraries, for each input but the tokens.
_NAME_ENDINGS = {
    "padding_mask": "masks?",
    "segment_ids": "(seg|segment|type)s?",
    "position_ids": "(pos|position)s?",
}
WRONG_ORDER = (
    "A list of inputs is [token_ids, padding_mask, segment_ids], but the second looks like segment "
    "ids or token ids. Put them in that order, or pass a dict with those names."
)


def standard_inputs(inputs: Any, extra: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns a dict under this package's names, which may also be those in `extra`.

    It takes bare token ids, a dict under our names, Hugging Face's or Google's, or a list of the
    token ids, the padding mask and the segment ids.
    """
    if is_list_of_inputs(inputs):
        if len(inputs) > 3:
            raise ValueError(
                "A list of inputs is [token_ids, padding_mask, segment_ids], or the start of that. "
                f"Received {len(inputs)}. Pass a dict of any of {', '.join(INPUT_NAMES)}."
            )
        return dict(zip(INPUT_NAMES, inputs, strict=False))
    if not isinstance(inputs, Mapping):
        return {"token_ids": inputs}
    named: dict[str, Any] = {}
    for given, value in inputs.items():
        name: str = (HUGGING_FACE_NAMES | GOOGLE_NAMES).get(given) or given
        if given == ATTENTION_MASK and _rank(value) > _rank_of_ids(inputs):
            name = ATTENTION_MASK
        if name in named:
            raise ValueError(f"The inputs give {name!r} twice, once as {given!r}. Leave one out.")
        named[name] = value
        if name in (TOKEN_EMBEDDINGS, ATTENTION_MASK) and name not in extra:
            what = repr(name) if name == TOKEN_EMBEDDINGS else "an `attention_mask` [B, L, L]"
            raise ValueError(f"Only a direct call of a model or its encoder takes {what}.")
        if name not in INPUT_NAMES + extra:
            choices = [*INPUT_NAMES, *list(HUGGING_FACE_NAMES)[:3]]
            raise ValueError(f"Unknown input {name!r}. {checks.suggest(name, choices)}")
    if "token_ids" not in named and TOKEN_EMBEDDINGS not in named:
        raise ValueError(f"The inputs need 'token_ids' or 'input_ids'. Received: {list(inputs)}")
    return named


def _rank_of_ids(inputs: Mapping[str, object]) -> int:
    names = ("token_ids", "input_ids", "input_word_ids")
    return max([2, *(_rank(inputs[name]) for name in names if name in inputs)])


def roles_from_names(names: Sequence[str]) -> list[str] | None:
    """Which input each item of a list is, going by names such as `Input-Segment` or `input_mask`.

    Items whose names say nothing take the remaining roles in the usual order. The result is `None`
    if no name says anything, or if the names contradict each other.
    """
    roles = list(map(_role_from_name, names))
    named = [role for role in roles if role]
    if not named or len(set(named)) < len(named) or len(named) == len(roles):
        return None
    remaining = (role for role in INPUT_NAMES if role not in named)
    return [role or next(remaining) for role in roles]


def _role_from_name(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+", " ", name).lower().strip()
    for role, ending in _NAME_ENDINGS.items():
        if re.search(rf"\b{ending}( (ids?|in|inputs?|layer|[a-z]))*$", words):
            return role
    return None


def check_list_order(token_ids: Sequence[np.ndarray], padding_mask: Sequence[np.ndarray]) -> None:
    """Refuses the first two items of a list, as rows, if the second is evidently no padding mask.

    Other libraries put the segment ids second, and read as a mask those would hide the text. They
    hide the first token of every row. So may padding on the left, but all that it hides is one id.
    """
    if not len(token_ids):
        return
    ids, mask = np.concatenate(token_ids), np.concatenate(padding_mask)
    no_row_starts_real = not any(row[0] == 1 for row in padding_mask)
    second_is_segment_ids = no_row_starts_real and len(np.unique(ids[mask == 0])) > 1
    are_swapped = ids.max() <= 1 < mask.max()
    if second_is_segment_ids or are_swapped:
        raise ValueError(WRONG_ORDER)


def is_list_of_inputs(inputs: Any) -> bool:
    """Whether it is a list of batches, as `[ids, mask]` is, rather than a list of rows."""
    return isinstance(inputs, list | tuple) and _rank(inputs) >= 3


def _rank(value: Any) -> int:
    """The depth of a tensor, or of lists and arrays whose rows may differ in length."""
    if isinstance(value, list | tuple) or (_dtype(value) == "object" and value.ndim == 1):
        return 1 + (_rank(next(iter(value))) if len(value) else 0)
    return len(getattr(value, "shape", ()))


def holds_text(inputs: Any) -> bool:
    """Whether it is a string, or a list, array or tensor of strings. Tensors may be symbolic."""
    while isinstance(inputs, list | tuple) and inputs:
        inputs = inputs[0]
    if _dtype(inputs) == "object":
        return holds_text(list(inputs[:1]))
    return isinstance(inputs, str | bytes) or _dtype(inputs).startswith(("str", "bytes"))


def _dtype(value: Any) -> str:
    dtype = getattr(value, "dtype", "")
    return str(getattr(dtype, "name", dtype))
