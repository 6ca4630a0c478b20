"""What the tasks `causal_lm` and `seq2seq` share: `generate`."""

import random
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Protocol, overload, runtime_checkable

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.token_rows import PositionRows, Reads, TokenRows
from bert_blocks.generation.search import Advance, Continuation, run
from bert_blocks.generation.settings import Search, resolve
from bert_blocks.tasks.shared.task import Task
from bert_blocks.tasks.shared.types import Inputs, UserData
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.inputs import as_texts

_ROWS_PER_BATCH = 16


@runtime_checkable
class CachingModel(Protocol):
    """A model with a key-value cache. A TFLite file has none."""

    def begin_generating(self, prompts: list[Encoding]) -> tuple[np.ndarray, Advance]:
        """Returns the logits of each prompt's next token, and a function that adds a token."""


class GenerationTask(Task):
    """Subclasses say what the prompts are, and which tokens the new ones follow."""

    output_kind, scores_vocabulary = None, True
    default_options: ClassVar[dict[str, Any]] = {"long_text": "head", "generation": None}

    @overload
    def generate(
        self: Any, prompts: str, max_new_tokens: int | None = None, **settings: Any
    ) -> str: ...
    @overload
    def generate(
        self: Any, prompts: Iterable[str], max_new_tokens: int | None = None, **settings: Any
    ) -> list[str]: ...
    def generate(
        self,
        prompts: UserData,
        max_new_tokens: int | None = None,
        *,
        seed: int | None = None,
        truncate: bool = False,
        use_cache: bool = True,
        batch_size: int | None = None,
        **settings: Any,
    ) -> Any:
        """Returns the new text for a prompt, or a list of them for a list.

        Args:
            prompts: Texts to continue or, for `seq2seq`, to transform.
            max_new_tokens: The default is the checkpoint's, or else 64.
            seed: Makes sampling repeatable, whatever the batch size.
            truncate: Whether to cut a prompt that is too long, rather than refuse it.
            use_cache: Whether to keep earlier tokens' keys and values. Only the speed differs.
            batch_size: How many prompts are worked on at once.
            **settings: `temperature`, `top_k` or `top_p` to sample; `num_beams`,
                `length_penalty` and `early_stopping` to search; and `min_new_tokens`,
                `no_repeat_ngram_size` and `repetition_penalty`. They mean what they do in
                transformers, and override the checkpoint's generation config.
        """
        tokenizer, texts = self.need_tokenizer(), as_texts(prompts, "prompts")
        if texts and isinstance(texts[0], tuple):
            raise ValueError("`generate` takes a string or a list of strings, not pairs.")
        given = {**settings, "max_new_tokens": max_new_tokens}
        search = resolve(self._generation_config(), given, tokenizer.end_token_id)
        size = max(_ROWS_PER_BATCH // search.num_beams, 1) if batch_size is None else batch_size
        checks.check_integer("batch_size", size)
        seed = random.getrandbits(31) if seed is None else seed
        checks.check_integer("seed", seed, minimum=0)

        encodings = self._prompts(texts, search, truncate)
        searches = []
        for number, start in enumerate(map(self._first_tokens, encodings)):
            most, rng = self._most_tokens(search, len(start)), np.random.default_rng([seed, number])
            searches.append(Continuation(search, start, most, rng))
        begin = self._begin_uncached
        if use_cache and isinstance(self.model, CachingModel):
            begin = self.model.begin_generating
        results = [""] * len(texts)
        by_length = sorted(range(len(texts)), key=lambda number: -len(encodings[number]))
        for first in range(0, len(texts), size):
            numbers = by_length[first : first + size]
            made = run([searches[n] for n in numbers], *begin([encodings[n] for n in numbers]))
            for number, tokens in zip(numbers, made, strict=True):
                results[number] = self._new_text(searches[number].prompt, tokens)
        return results[0] if isinstance(prompts, str) else results

    def records(self, inputs: Inputs, batch_size: int | None, **flags: Any) -> Sequence[Any]:
        most = flags.get("max_new_tokens")
        texts = self.generate(inputs, most, truncate=True, batch_size=batch_size)
        return [{"generated": text} for text in texts]

    def _generation_config(self) -> dict[str, Any]:
        return dict(self.options["generation"] or {})

    def _prompts(self, texts: Inputs, search: Search, truncate: bool) -> list[Encoding]:
        raise NotImplementedError

    def _most_tokens(self, search: Search, before: int) -> int:
        return search.most_tokens(before, self.model.max_length)

    def _first_tokens(self, prompt: Encoding) -> list[int]:
        """The tokens that the new ones follow."""
        raise NotImplementedError

    def _last_logits(self, prompts: list[Encoding], sequences: list[Encoding]) -> np.ndarray:
        """One step without a cache. `sequences` are the tokens so far."""
        lasts = [np.array([len(sequence) - 1]) for sequence in sequences]
        return np.concatenate(self.model.infer(self._step_rows(prompts, sequences, lasts)))

    def _step_rows(self, prompts: Inputs, sequences: list[Encoding], reads: Reads) -> TokenRows:
        return PositionRows(sequences, reads)

    def _new_text(self, before: list[int], tokens: list[int]) -> str:
        """Decodes `tokens` along with those `before`, so that their first word keeps its space."""
        tokenizer = self.need_tokenizer()
        known = [token for token in tokens if token < tokenizer.vocabulary_size]
        start, whole = tokenizer.decode(before[-8:]), tokenizer.decode(before[-8:] + known)
        return whole[len(start) :] if whole.startswith(start) else tokenizer.decode(known)

    def _begin_uncached(self, prompts: list[Encoding]) -> tuple[np.ndarray, Advance]:
        """The logits of the first new token, and a function for those of the others."""
        rows = [(prompt, self._first_tokens(prompt)) for prompt in prompts]

        def logits() -> np.ndarray:
            # A finished row goes on being given tokens, and may pass the context length.
            limit = self.model.config.max_sequence_length
            sequences = [Encoding(np.array(ids[:limit], "int32")) for _, ids in rows]
            return self._last_logits([prompt for prompt, _ in rows], sequences)

        def advance(parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
            rows[:] = [(rows[p][0], [*rows[p][1], t]) for p, t in zip(parents, tokens, strict=True)]
            return logits()

        return logits(), advance
