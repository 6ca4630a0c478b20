"""What a model's inputs are called, and the forms that they may come in."""

from collections.abc import Mapping
from typing import Any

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


def standard_inputs(inputs: Any, extra: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns a dict under this package's names, which may also be those in `extra`.

    It takes bare token ids, a dict under our names or Hugging Face's, or a list of the token ids,
    the padding mask and the segment ids.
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
    named: dict[Any, Any] = {
        HUGGING_FACE_NAMES.get(name, name): value for name, value in inputs.items()
    }
    for name in named:
        if name == TOKEN_EMBEDDINGS and name not in extra:
            raise ValueError(f"Only a direct call of a model or its encoder takes {name!r}.")
        if name not in INPUT_NAMES + extra:
            choices = [*INPUT_NAMES, *list(HUGGING_FACE_NAMES)[:3]]
            raise ValueError(f"Unknown input {name!r}. {checks.suggest(name, choices)}")
    if "token_ids" not in named and TOKEN_EMBEDDINGS not in named:
        raise ValueError(f"The inputs need 'token_ids' or 'input_ids'. Received: {list(inputs)}")
    return named


def is_list_of_inputs(inputs: Any) -> bool:
    """Whether it is a list of batches, as `[ids, mask]` is, rather than a list of rows."""
    return isinstance(inputs, list | tuple) and _rank(inputs) == 3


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


def refuse_text(inputs: Any) -> None:
    if holds_text(inputs):
        raise TypeError(
            "This layer takes token ids, not text. Call it on `model.tokenizer(texts)`, or in a "
            "Keras model on `TokenizerLayer(model.tokenizer)(texts)`."
        )


def _dtype(value: Any) -> str:
    dtype = getattr(value, "dtype", "")
    return str(getattr(dtype, "name", dtype))
