"""Makes a source's tables fit a model with more tokens or more positions."""

import dataclasses
import re

import numpy as np

from bert_blocks import checks
from bert_blocks.config.bert_config import BertConfig

# The weights with a row for each token: the table, and those of a language model's head.
_BY_TOKEN = re.compile(r"(token_embedding/embeddings|head/(bias|embeddings|kernel))$")


def stored_sizes(source: BertConfig, config: BertConfig, adds_tokens: bool) -> BertConfig:
    """`config` without the rows that `Growth` will add."""
    names = ["max_sequence_length", *["vocabulary_size"] * adds_tokens]
    return config.replace(**{n: min(getattr(source, n), getattr(config, n)) for n in names})


@dataclasses.dataclass
class Growth:
    """Grows tables from the sizes of `source` to those of `config`. `pieces` spell new tokens."""

    source: BertConfig
    config: BertConfig
    pieces: dict[int, list[int]]
    has_new_positions: bool = False

    def __call__(self, name: str, values: np.ndarray) -> np.ndarray:
        """A table that does not have the source's own size is left for the caller to refuse."""
        if self.pieces and _BY_TOKEN.search(name) and len(values) == self.source.vocabulary_size:
            return self._with_tokens(values)
        known, offset = self.source.max_sequence_length, self.source.position_offset
        is_short = len(values) == offset + known and known < self.config.max_sequence_length
        if is_short and name.endswith("position_embedding/embeddings"):
            # Repeating the table, as Longformer did, keeps what it knows of near neighbours.
            self.has_new_positions = True
            rows = offset + np.arange(self.config.max_sequence_length) % known
            return np.concatenate([values[:offset], values[rows]])
        return values

    def _with_tokens(self, values: np.ndarray) -> np.ndarray:
        """Some tables have spare rows, which the first new tokens then take."""
        size = max(len(values), max(self.pieces) + 1)
        grown = np.zeros((size, *values.shape[1:]), "float32")
        grown[: len(values)] = values
        for token_id, pieces in self.pieces.items():
            grown[token_id] = grown[pieces].mean(axis=0)
        return grown

    def announce(self, name: str, trains_tables: bool) -> None:
        known = self.source.max_sequence_length
        if self.has_new_positions:
            checks.announce(
                f"{name} has learnt {known} positions, which are repeated to make "
                f"{self.config.max_sequence_length}. Texts of up to {known} tokens give the same "
                "results as before. Train on longer ones before you rely on theirs."
            )
        elif self.config.max_sequence_length > known:
            checks.announce(
                f"{name} has learnt from up to {known} tokens. Train on longer texts before you "
                "rely on their results."
            )
        if (self.pieces or self.has_new_positions) and not trains_tables:
            checks.announce(
                "With `lora_rank` the embeddings are frozen, so their new rows stay as they start. "
                "To train them, set `trainable = True` on each of `encoder.embeddings.weights`."
            )
