"""How a task model is saved: as a .keras file, by Keras's export, or for transformers."""

from pathlib import Path
from typing import Any

import keras

from bert_blocks.config.bert_config import LAYER_OPTIONS
from bert_blocks.storage.atomic import PathLike
from bert_blocks.tasks.shared.labels import plain_labels
from bert_blocks.text.cloning import find_tokenizer, tokenizer_digest
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.checkpoints.writer import save_pretrained
from keras_bert_blocks.models.keras_export import export_with_keras

#: Version 2 adds mean pooling, familiarity and `head_dim`. Without them, version 1 is written.
#: Version 3 adds adapters, replaced tokens and newer families, and is written only for them.
FORMAT_VERSION = 3
_TOKENIZER_FILE = "tokenizer.json"


class Saving:
    """The part of `TaskModel` that writes and reads files."""

    tokenizer: Tokenizer | None

    def get_config(self: Any) -> dict[str, Any]:
        is_plain = self.text_task.fits_format_1 and self._current_familiarity() is None
        is_plain = is_plain and self.config.fits_format_1
        is_newest = self.encoder.lora_rank or self.options.get("replaced_tokens") is not None
        is_newest = is_newest or self.config.changed(f"{LAYER_OPTIONS} head_norm")
        is_newest = is_newest or self.config.family in ("electra", "camembert")
        encoder = keras.saving.serialize_keras_object(self.encoder)
        # Version 0.1.0 passes over it there, but refuses a key of its own.
        encoder["tokenizer_digest"] = tokenizer_digest(self.tokenizer)
        # The head is left out and made again, which is how its tie to the token table survives.
        return {
            "format_version": FORMAT_VERSION if is_newest else 1 if is_plain else 2,
            "name": self.name,
            "encoder": encoder,
            "labels": plain_labels(self.labels),
            "max_length": self.max_length,
            "options": self.text_task.saved_options,
            "frozen_heads": [
                n for n in self.head_names if not getattr(getattr(self, n), "trainable", True)
            ],
        }

    @classmethod
    def from_config(cls: Any, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        if config.pop("format_version") > FORMAT_VERSION:
            raise ValueError("This model was saved by a newer keras_bert_blocks. Upgrade it.")
        digest = config.pop("tokenizer_digest", config["encoder"].get("tokenizer_digest"))
        encoder = keras.saving.deserialize_keras_object(config.pop("encoder"))
        frozen = config.pop("frozen_heads")
        model = cls(encoder, compile=False, **config)
        model.tokenizer = find_tokenizer(digest)
        for name in set(frozen) & set(model.head_names):
            getattr(model, name).trainable = False
        return model

    def save_assets(self, folder: str) -> None:
        if self.tokenizer is not None:
            Path(folder, _TOKENIZER_FILE).write_text(self.tokenizer.to_json(), "utf-8")

    def load_assets(self, folder: str | None) -> None:
        if folder is not None and (path := Path(folder, _TOKENIZER_FILE)).exists():
            self.tokenizer = Tokenizer.from_json(path.read_bytes())

    def export(
        self,
        filepath: PathLike,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Keras's own export, of a float32 model that takes what `model.tokenizer` returns.

        `export_saved_model` and `export_tflite` also pack the tokenizer and check the result.
        """
        export_with_keras(self, filepath, format, verbose, input_signature, kwargs)

    def save_pretrained(self: Any, folder: PathLike) -> None:
        """Writes a folder that transformers, or with pooling sentence-transformers, loads."""
        self.cluster.on_chief(lambda: save_pretrained(self, folder))
