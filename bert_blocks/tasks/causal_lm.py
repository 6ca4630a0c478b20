"""The task `causal_lm`: predicts each token from those before it."""

from typing import Any, ClassVar

import numpy as np

from bert_blocks.batches.token_rows import PositionRows, TokenRows
from bert_blocks.generation.settings import Search
from bert_blocks.tasks.shared.generating import GenerationTask
from bert_blocks.tasks.shared.task import CAUSAL, owners_of
from bert_blocks.tasks.shared.token_targets import IGNORED, rows_for_token_targets, token_weights
from bert_blocks.tasks.shared.types import ClassWeight, Inputs, Purpose, Targets, Weights
from bert_blocks.text.encoding import Encoding, Template, shorten
from bert_blocks.text.windows import slide, stitch

_NO_SPECIAL_TOKENS = Template((), (), (), 0)


class CausalLMTask(GenerationTask):
    name = "causal_lm"
    shapes = (CAUSAL,)
    transformers_head = "LMHeadModel"
    default_options: ClassVar[dict[str, Any]] = {
        **GenerationTask.default_options,
        "long_text": "windows",
        "window_overlap": None,
    }

    def _generation_config(self) -> dict[str, Any]:
        """Continuing a text is greedy unless the caller says otherwise."""
        return {**super()._generation_config(), "do_sample": False}

    def _tokens(self, texts: Inputs, purpose: str) -> list[Encoding]:
        """Tokenizes without truncating. An empty text is the end token, which parts documents."""
        tokenizer = self.need_tokenizer()
        if texts and isinstance(texts[0], tuple):
            raise ValueError("A causal language model takes single texts. Join each pair into one.")
        end = [] if tokenizer.end_token_id is None else [tokenizer.end_token_id]
        ending = {"generate": [], "predict": list(tokenizer.template.end)}.get(purpose, end)
        start = tokenizer.template.start
        rows = ([*start, *tokens.token_ids.tolist()] for (tokens,) in tokenizer.split(texts))
        return [Encoding(np.array((row or end or [0]) + ending, "int32")) for row in rows]

    def _prompts(self, texts: Inputs, search: Search, truncate: bool) -> list[Encoding]:
        prompts = self._tokens(texts, "generate")
        room = self.model.max_length - search.most_tokens(1, self.model.max_length)
        if not search.max_new_tokens:  # A default length must not crowd the prompt out.
            room = max(room, self.model.max_length // 2)
        if truncate and (longest := max(map(len, prompts), default=0)) > room:
            self.need_tokenizer().announce_truncation(f"A prompt of {longest} tokens was truncated")
        return [shorten(prompt, room, "tail") for prompt in prompts] if truncate else prompts

    def _first_tokens(self, prompt: Encoding) -> list[int]:
        return prompt.token_ids.tolist()

    def rows(
        self, x: Inputs, y: Targets, weights: Weights, class_weight: ClassWeight, purpose: Purpose
    ) -> TokenRows:
        self.refuse_class_weight(class_weight)
        if not x or isinstance(x[0], Encoding):
            if purpose == "predict":
                return PositionRows(x, None)
            shifted = list(map(_next_tokens, x, y or [encoding.token_ids for encoding in x]))
            return rows_for_token_targets(x, shifted, weights, self.model.config.vocabulary_size)
        if y is not None:
            raise ValueError("A causal language model makes its own targets from text. Omit `y`.")
        texts = [self._truncated(text) for text in self._tokens(x, purpose)]
        overlap = self.options["window_overlap"]
        overlap = overlap if overlap is None else max(overlap, 2)  # A target needs a token before.
        length = self.model.max_length
        windows = [slide(_NO_SPECIAL_TOKENS, [text], length, overlap) for text in texts]
        flat, owners = [window for group in windows for window in group], owners_of(windows)
        encodings = [window.encoding for window in flat]
        if purpose == "predict":
            return PositionRows(
                encodings, None, owners=owners, combine=lambda n, found: stitch(windows[n], found)
            )
        places = [np.arange(max(w.owned.start + w.shift, 1), w.owned.stop + w.shift) for w in flat]
        tokens = [encoding.token_ids[at] for encoding, at in zip(encodings, places, strict=True)]
        by_token = token_weights(tokens, owners, weights, None)
        return PositionRows(encodings, [at - 1 for at in places], tokens, by_token, owners=owners)

    def _truncated(self, text: Encoding) -> Encoding:
        if self.options["long_text"] == "windows" or len(text) <= self.model.max_length:
            return text
        self.need_tokenizer().announce_truncation(f"A text of {len(text)} tokens was truncated")
        return shorten(text, self.model.max_length, self.options["long_text"])


def _next_tokens(encoding: Encoding, labels: np.ndarray | list[int]) -> np.ndarray:
    """As in transformers, labels come in their tokens' own places and are shifted here."""
    labels = np.asarray(labels)
    if labels.shape != encoding.token_ids.shape:
        raise ValueError("With token ids as inputs, `y` must have their shape, or be left out.")
    if encoding.padding_mask is not None:
        labels = np.where(encoding.padding_mask > 0, labels, IGNORED)
    return np.append(labels[1:], IGNORED)
