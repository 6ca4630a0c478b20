"""A model from `build_bert`, or one of the user's own, as the exports take it."""

import os
from collections.abc import Mapping

import keras

from bert_blocks.storage.atomic import PathLike
from bert_blocks.tasks.custom import FurtherInput, split_further, with_further
from bert_blocks.tasks.shared.types import UserData
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.export.own_model import OwnModel
from keras_bert_blocks.models import TaskModel
from keras_bert_blocks.models.keras_export import on_cpu

Exportable = TaskModel | OwnModel
# Model-written, to cover case, accents, scripts, spacing and digits.
AWKWARD = [
    "A Wonderful film, isn't it?",
    "",
    "  Café Zoë\tpaid 1,250.50 € on 3 May.\n",
    "東京は大きい。 Привет! 😀",
    "Cafe\u0301 \ufb01ve\xa0İstanbul STRAẞE\r\nनमस्ते 한국어 👩\u200d💻 🇧🇷 zero\u200bwidth",
]


def as_exportable(model: keras.Model, tokenizer: Tokenizer | PathLike | None) -> Exportable:
    """Checks an export's `model` and `tokenizer`, and wraps a model that is the user's own."""
    if not isinstance(model, keras.Model):
        raise TypeError(
            "`model` must come from `build_bert`, or be a Keras model on token ids or strings. "
            f"Received: {type(model).__name__}"
        )
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            "Exporting needs Keras's TensorFlow backend. Save the model as a .keras file and load "
            "it with KERAS_BACKEND=tensorflow."
        )
    own = getattr(model, "tokenizer", None)  # A user's model may keep one there too.
    if tokenizer is None:
        tokenizer = own if isinstance(own, Tokenizer) else None
    elif isinstance(tokenizer, str | os.PathLike):
        tokenizer = Tokenizer.from_pretrained(tokenizer)
    elif not isinstance(tokenizer, Tokenizer):
        raise TypeError(
            "`tokenizer` must be a `Tokenizer`, or a name or folder to load one from. "
            f"Received: {type(tokenizer).__name__}"
        )
    if not isinstance(model, TaskModel):
        return on_cpu(lambda: OwnModel(model, tokenizer))
    if (
        tokenizer is not None
        and tokenizer is not own
        and (own is None or own.backend.to_str() != tokenizer.backend.to_str())
    ):
        raise ValueError(
            "A model from `build_bert` is exported with its own tokenizer. To give it another, "
            'use `build_bert(model, task="auto", tokenizer=tokenizer)`.'
        )
    return model


def fixed_length(model: Exportable) -> int | None:
    """The only length that the model takes, or `None` if it takes any."""
    return model.fixed_length if isinstance(model, OwnModel) else None


def further_inputs(model: Exportable) -> dict[str, FurtherInput]:
    """The inputs that no tokenizer makes. Only a model of the user's own has any."""
    return model.further if isinstance(model, OwnModel) else {}


def take_further_samples(model: Exportable, samples: UserData) -> UserData:
    """Returns the texts of `sample_texts`. In a dict, it may bring the further inputs too."""
    if not (isinstance(model, OwnModel) and isinstance(samples, Mapping)):
        return samples
    texts, columns = split_further(samples, model.further)
    model.further_samples |= {name: column for name, column in columns.items() if len(column)}
    model.has_real_samples = all(map(len, columns.values()))
    return texts


def require_further_samples(model: Exportable, quantization: str) -> None:
    """A price of 1,000 would take up the range that was set on made-up numbers near 1."""
    if isinstance(model, OwnModel) and not model.has_real_samples:
        names = "".join(f', "{name}": ...' for name in model.further)
        raise ValueError(
            f"{quantization} is set and checked on samples, which need real values of every input. "
            f'Pass `sample_texts={{"text": ...{names}}}`.'
        )


def with_further_samples(model: Exportable, encodings: list[Encoding]) -> list[Encoding]:
    if not isinstance(model, OwnModel):
        return encodings
    return with_further(encodings, model.further_for(len(encodings)))
