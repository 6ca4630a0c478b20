"""The task `seq2seq`: writes one text from another, such as a summary."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from bert_blocks.batches.rows import Nest
from bert_blocks.batches.token_rows import Reads, SourceRows, TokenRows
from bert_blocks.config.input_names import standard_inputs
from bert_blocks.files.columns import Columns
from bert_blocks.generation.settings import Search
from bert_blocks.tasks.shared.generating import GenerationTask
from bert_blocks.tasks.shared.task import ENCODER_DECODER
from bert_blocks.tasks.shared.token_targets import rows_for_token_targets
from bert_blocks.tasks.shared.types import ClassWeight, Inputs, Purpose, Targets, UserData, Weights
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.inputs import as_texts

_DECODER_INPUTS = ("decoder_token_ids", "decoder_padding_mask")


class Seq2SeqTask(GenerationTask):
    name = "seq2seq"
    shapes = (ENCODER_DECODER,)
    transformers_head = "ForConditionalGeneration"
    export_inputs = (*GenerationTask.export_inputs, "decoder_token_ids")
    text_signatures: ClassVar[dict[str, tuple[str, ...]]] = {}  # The graph does not generate.

    def _prompts(self, texts: Inputs, search: Search, truncate: bool) -> list[Encoding]:
        tokenizer = self.need_tokenizer()
        prompts = []
        for number, parts in enumerate(tokenizer.split(texts)):
            length = len(parts[0]) + tokenizer.template.size(pair=False)
            if length > self.model.max_length and not truncate:
                raise ValueError(
                    f"Prompt {number} has {length} tokens, past the model's context length of "
                    f"{self.model.max_length}. Shorten it, or pass `truncate=True`."
                )
            prompts.append(tokenizer.template.join(*tokenizer.truncate(parts)))
        return prompts

    def _most_tokens(self, search: Search, before: int) -> int:
        limit = self.model.config.max_sequence_length  # `max_length` is about the source.
        if (search.max_new_tokens or 0) >= limit:
            raise ValueError(
                f"`max_new_tokens` must be below the decoder's context length of {limit}. "
                f"Received: {search.max_new_tokens}"
            )
        return search.most_tokens(before, limit)

    def _first_tokens(self, prompt: Encoding) -> list[int]:
        return [self.model.config.decoder_start_token_id]

    def _step_rows(self, prompts: Inputs, sequences: list[Encoding], reads: Reads) -> TokenRows:
        return SourceRows(prompts, sequences, reads)

    def _new_text(self, before: list[int], tokens: list[int]) -> str:
        return super()._new_text([], tokens).strip()

    def as_inputs(self, x: UserData) -> Inputs:
        """Tensors that include the decoder's inputs give a pair of encodings for each example."""
        named = standard_inputs(x, _DECODER_INPUTS) if isinstance(x, Mapping) else {}
        if "decoder_token_ids" not in named:
            return super().as_inputs(x)
        own = {n.removeprefix("decoder_"): named.pop(n) for n in _DECODER_INPUTS if n in named}
        sides = [super().as_inputs(named), super().as_inputs(own)]
        if len(sides[0]) != len(sides[1]):
            raise ValueError("`decoder_token_ids` needs as many rows as `token_ids`.")
        return list(zip(*sides, strict=True))

    def rows(
        self, x: Inputs, y: Targets, weights: Weights, class_weight: ClassWeight, purpose: Purpose
    ) -> TokenRows:
        """An input is a source, or a source and its target text or decoder inputs."""
        self.refuse_class_weight(class_weight)
        second: Inputs | None = None
        if x and isinstance(x[0], tuple):
            x, second = map(list, zip(*x, strict=True))
        if second and isinstance(second[0], str):
            if y is not None:
                raise ValueError("Give (source, target) pairs, or sources and `y`, but not both.")
            y, second = second, None
        self._need_targets(y, purpose)
        sources = self.encode(x)
        if y and isinstance(y[0], str | bytes):
            tokenizer = self.need_tokenizer()
            whole = tokenizer.split(as_texts(y, "y"))
            y = [tokenizer.template.join(*tokenizer.truncate(t, "head")).token_ids for t in whole]
        if second is None:  # The decoder reads the targets, or as in transformers, the source.
            second = [self._shifted(ids) for ids in y or [source.token_ids for source in sources]]
        if purpose == "predict":
            return SourceRows(sources, second, None)
        rows = rows_for_token_targets(second, y or [], weights, self.model.config.vocabulary_size)
        return SourceRows(sources, second, rows.reads, rows.targets, rows.weights)

    def _shifted(self, tokens: Nest) -> Encoding:
        tokens = np.asarray(tokens)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or len(tokens) > self.model.max_length:
            raise ValueError(
                f"A target must be a text, or up to {self.model.max_length} token ids. "
                f"Received: {tokens!r:.80}"
            )
        filler = self.model.tokenizer.pad_token_id if self.model.tokenizer else 0
        ids = [self.model.config.decoder_start_token_id, *np.where(tokens < 0, filler, tokens)[:-1]]
        return Encoding(np.array(ids, "int32"))

    @classmethod
    def text_columns(
        cls, columns: Columns, text: Sequence[str], label: Sequence[str], to_learn: bool
    ) -> list[str]:
        return columns.source_and_target(text, label) if to_learn else columns.source(text)
