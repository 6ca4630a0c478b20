"""The head and the cached step of the models that generate text."""

from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from bert_blocks.batches.rows import Nest
from bert_blocks.generation.search import Advance
from bert_blocks.tasks.shared.generating import GenerationTask
from bert_blocks.text.encoding import Encoding, pad
from keras_bert_blocks.layers import KeyValueCache, MaskedLMHead
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.models.task_model import TaskModel, from_task


class GeneratingModel(TaskModel):
    """Scores the vocabulary with the token table, and generates with a key-value cache."""

    #: The input that takes each new token.
    _next_input: ClassVar[str]

    generate = from_task(GenerationTask.generate)

    def make_head(self, **settings: Any) -> MaskedLMHead:
        return MaskedLMHead(
            self.encoder.embeddings if self.config.tie_embeddings else None,
            vocabulary_size=self.config.vocabulary_size,
            transform=False,
            use_bias=False,
            **settings,
        )

    def default_loss(self) -> keras.Loss:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def _first_inputs(self, prompts: list[Encoding]) -> dict[str, np.ndarray]:
        """Padded on the left, so that every row's new tokens start in one column."""
        ids = [prompt.token_ids for prompt in prompts]
        return {
            "token_ids": pad(ids, left=True),
            "padding_mask": pad(list(map(np.ones_like, ids)), left=True),
        }

    def begin_generating(self, prompts: list[Encoding]) -> tuple[np.ndarray, Advance]:
        self.trainer.check_ready()
        logits, state = self.trainer.runner.call(self._step, self._first_inputs(prompts), {}, {})

        def advance(parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
            nonlocal state
            unchanged = len(parents) == len(prompts)  # Only beams make more rows.
            inputs = {"token_ids": tokens[:, None], self._next_input: tokens[:, None]}
            logits, state = self.trainer.runner.call(
                self._step, inputs, state, {} if unchanged else {"rows": parents}
            )
            return ops.convert_to_numpy(logits)

        return ops.convert_to_numpy(logits), advance

    def _step(self, inputs: Nest, state: dict[str, Tensor], reorder: dict[str, Tensor]) -> Any:
        cache = KeyValueCache(dict(state))
        if reorder:
            cache.reorder(reorder["rows"])
        ids = inputs[self._next_input]
        last = None if state else ops.zeros_like(ids[:, :1]) + ops.shape(ids)[1] - 1
        outputs = self.encoder(inputs, output_positions=last, cache=cache, training=False)
        return ops.cast(self.head(outputs["sequence_output"][:, 0]), "float32"), cache.tensors
