"""The task of a user's own model: text in, and outputs whose meaning only the user knows."""

import dataclasses

import numpy as np

from bert_blocks.tasks.shared.task import TEXTS_AND_PAIRS, Task
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.tokenizer import Tokenizer


class CustomTask(Task):
    """The option `outputs` is the model's nest of outputs, with a name in place of each."""

    name = "custom"
    text_signatures = TEXTS_AND_PAIRS
    default_options = {"long_text": "head", "outputs": "output"}  # noqa: RUF012


def padded(encoding: Encoding, tokenizer: Tokenizer | None, length: int | None) -> Encoding:
    """Pads to `length` as the tokenizer does, since a user's model may read the padding."""
    if length is None or length == len(encoding):
        return encoding
    room = length - len(encoding)
    sides = (room, 0) if tokenizer and tokenizer.pads_left else (0, room)
    mask, segments = encoding.padding_mask, encoding.segment_ids
    return dataclasses.replace(
        encoding,
        token_ids=np.pad(
            encoding.token_ids, sides, constant_values=tokenizer.pad_token_id if tokenizer else 0
        ),
        padding_mask=np.pad(np.ones(len(encoding), "int32") if mask is None else mask, sides),
        segment_ids=None if segments is None else np.pad(segments, sides),
    )
