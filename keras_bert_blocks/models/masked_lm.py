"""The head and the loss of the task `masked_lm`."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.pretraining import Example, ExampleStream
from bert_blocks.batches.rows import Nest
from bert_blocks.batches.token_rows import PositionRows, TokenRows
from bert_blocks.tasks.masked_lm import MaskedLMTask
from bert_blocks.tasks.shared.token_targets import IGNORED
from bert_blocks.tasks.shared.types import Purpose
from keras_bert_blocks.layers import MaskedLMHead
from keras_bert_blocks.layers.common import Tensor, serializable
from keras_bert_blocks.models.task_model import TaskModel, from_task
from keras_bert_blocks.models.text_source import TextSource
from keras_bert_blocks.training.data_source import Columns, CorpusReader, as_arrays


class MaskedTextSource(TextSource):
    """Reads texts to mask, tokens that are already masked, or a corpus."""

    model: "MaskedLanguageModel"

    def columns(self, x: Nest, y: Nest, sample_weight: Nest, purpose: Purpose = "fit") -> Columns:
        """Also takes KerasHub's layout: `mask_positions`, with a target and a weight for each."""
        if isinstance(x, Mapping) and "mask_positions" in x:
            x = dict(x)
            positions = np.asarray(as_arrays(x.pop("mask_positions")))
            if y is not None:
                used = (
                    np.ones_like(positions) if sample_weight is None else as_arrays(sample_weight)
                )
                if not np.isin(used, (0, 1)).all():
                    raise ValueError("With `mask_positions`, each weight must be 0 or 1.")
                rows, slots = np.nonzero(used)
                targets = np.full(np.shape(x.get("token_ids", x.get("input_ids"))), IGNORED)
                targets[rows, positions[rows, slots]] = np.asarray(as_arrays(y))[rows, slots]
                y, sample_weight = targets, None
        return super().columns(x, y, sample_weight, purpose)

    def corpus_reader(self, corpus: ExampleStream) -> CorpusReader:
        token_reader = self.token_reader(corpus)

        def read(examples: list[Example]) -> TokenRows:
            labels = np.array([example.sentence_label for example in examples])
            return self.model.text_task.for_heads(token_reader(examples), labels)

        return read

    def token_reader(self, corpus: ExampleStream) -> Callable[[list[Example]], PositionRows]:
        """As `corpus_reader`, for the masked tokens alone."""
        theirs, ours = corpus.tokenizer.backend, self.task.need_tokenizer().backend
        if theirs is not ours and theirs.get_vocab() != ours.get_vocab():
            raise ValueError(
                "The dataset was made for a model with another vocabulary. Pass this model to "
                "`pretraining_dataset`."
            )
        checks.check_length(corpus.sequence_length, self.model.config.max_sequence_length)

        def read(examples: list[Example]) -> PositionRows:
            encodings, reads, targets, _ = map(list, zip(*examples, strict=True))
            rows = PositionRows(encodings, reads, targets)
            rows.few_shapes = True
            rows.static_width, rows.most_reads = corpus.sequence_length, corpus.most_masked
            return rows

        return read


@serializable
class MaskedLanguageModel(TaskModel):
    """Gives logits `[B, L, V]`, or `[B, P, V]` if the inputs include `mask_positions` `[B, P]`."""

    task_class = MaskedLMTask
    text_task: MaskedLMTask
    source_class = MaskedTextSource
    fill_mask = from_task(MaskedLMTask.fill_mask)

    def make_head(self, **settings: Any) -> MaskedLMHead:
        return MaskedLMHead(**self._head_arguments(), **settings)

    def _head_arguments(self) -> dict[str, Any]:
        config = self.config
        names = ("vocabulary_size", "embedding_dim", "layer_norm_epsilon")
        return {
            "token_embedding": self.encoder.embeddings if config.tie_embeddings else None,
            "transform": config.block != "xlnet",
            "full_width": config.block == "mobilebert",
            "transform_bias": config.use_bias,
            "activation": config.head_activation if config.head_norm else config.activation,
            **{name: getattr(config, name) for name in names},
        }

    def call(self, inputs: Nest, training: bool | None = None) -> Tensor:
        if isinstance(inputs, Mapping) and "mask_positions" in inputs:
            inputs = dict(inputs)
            inputs["read_positions"] = inputs.pop("mask_positions")
        return super().call(inputs, training=training)

    def default_loss(self) -> keras.Loss:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def default_metrics(self) -> list[keras.Metric | str]:
        return ["accuracy"]
