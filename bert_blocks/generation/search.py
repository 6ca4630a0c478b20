"""Greedy, sampled and beam decoding, which choose the tokens that transformers does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from bert_blocks.generation.settings import Search

#: Given the row that each new row goes on from, and its token, returns the logits `[rows, V]`.
Advance = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass
class Continuation:
    """One prompt's search. It always has `num_beams` rows, so that a batch keeps its shape."""

    search: Search
    prompt: list[int]
    limit: int
    random: np.random.Generator
    result: list[int] | None = None

    def __post_init__(self) -> None:
        self._beams = [self.prompt]
        self._scores = np.zeros(1, "float32")
        self._finished: list[tuple[float, list[int]]] = []

    def choose(self, logits: np.ndarray) -> list[tuple[int, int]]:
        """Takes its rows' logits, and returns each new row's old row and token."""
        if self.result is not None:
            return [(0, 0)] * self.search.num_beams
        return self._best_beams(logits) if self.search.num_beams > 1 else self._one_token(logits[0])

    def _one_token(self, logits: np.ndarray) -> list[tuple[int, int]]:
        scores = self._constrained(logits, self._beams[0])
        token = self._sample(scores) if self.search.temperature else int(scores.argmax())
        self._beams = [[*self._beams[0], token]]
        new = self._beams[0][len(self.prompt) :]
        if token in self.search.end_ids or len(new) == self.limit:
            self.result = new
        return [(0, token)]

    def _sample(self, scores: np.ndarray) -> int:
        search = self.search
        tokens = np.arange(len(scores))
        if search.top_k or search.top_p < 1:
            tokens = _largest(scores, search.top_k or len(scores))
        chances = np.exp((scores[tokens].astype("float64") - scores.max()) / search.temperature)
        totals = chances.cumsum()
        kept = totals[: np.searchsorted(totals, search.top_p * totals[-1]) + 1]
        return int(tokens[np.searchsorted(kept, self.random.random() * kept[-1], "right")])

    def _best_beams(self, logits: np.ndarray) -> list[tuple[int, int]]:
        search, width = self.search, self.search.num_beams
        shifted = logits[: len(self._beams)] - logits[: len(self._beams)].max(-1, keepdims=True)
        chances = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
        totals = (
            np.stack(list(map(self._constrained, chances, self._beams))) + self._scores[:, None]
        )
        length = len(self._beams[0]) + 1 - len(self.prompt)
        alive: list[tuple[int, int]] = []
        # Enough candidates that `width` go on even if every beam's best is to end.
        for rank, index in enumerate(_largest(totals.ravel(), width * (1 + len(search.end_ids)))):
            beam, token = divmod(int(index), totals.shape[1])
            if totals[beam, token] == -np.inf:
                break
            if token not in search.end_ids and length < self.limit:
                alive.append((beam, token))
            elif rank < width:
                score = totals[beam, token] / length**search.length_penalty
                self._finished.append((score, [*self._beams[beam], token]))
        self._finished = sorted(self._finished, key=lambda pair: -pair[0])[:width]
        alive = alive[:width]
        if not alive or self._cannot_improve(totals[alive[0]], length):
            best = self._finished[0][1] if self._finished else self._beams[0]
            self.result = best[len(self.prompt) :]
        self._beams = [[*self._beams[beam], token] for beam, token in alive]
        self._scores = np.array([totals[choice] for choice in alive])
        return alive + [(0, 0)] * (width - len(alive))

    def _cannot_improve(self, best: float, length: int) -> bool:
        """Whether enough beams have finished that no live one, scoring `best`, can beat them."""
        search = self.search
        if len(self._finished) < search.num_beams:
            return False
        if search.early_stopping == "never" and search.length_penalty > 0:
            length = self.limit
        best_possible = best / length**search.length_penalty
        return search.early_stopping is True or best_possible <= self._finished[-1][0]

    def _constrained(self, scores: np.ndarray, tokens: list[int]) -> np.ndarray:
        """The scores after forced tokens, the penalty on repeats and the least length."""
        search, made = self.search, len(tokens) - len(self.prompt)
        forced = search.forced_bos_token_id if len(tokens) == 1 else None
        if made == self.limit - 1 and search.forced_eos_token_id is not None:
            forced = search.forced_eos_token_id
        if forced is not None:
            return np.where(np.isin(np.arange(len(scores)), forced), 0, -np.inf).astype("float32")
        scores = scores.copy()
        if (penalty := search.repetition_penalty) != 1:
            seen = scores[tokens]
            scores[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)
        if size := search.no_repeat_ngram_size:
            tail = tokens[len(tokens) - size + 1 :]
            ends = range(size - 1, len(tokens))
            scores[[tokens[end] for end in ends if tokens[end - size + 1 : end] == tail]] = -np.inf
        least = search.min_new_tokens
        if made < (search.min_length - len(self.prompt) if least is None else least):
            scores[list(search.end_ids)] = -np.inf
        return scores


def run(continuations: list[Continuation], logits: np.ndarray, advance: Advance) -> list[list[int]]:
    """Returns the new tokens of each prompt, given the logits at their ends."""
    while True:
        if np.isnan(logits).any():
            raise ValueError("The model gives NaN. Its training has probably diverged.")
        shares = np.split(logits, len(continuations))
        choices = [
            (number * len(share) + beam, token)
            for number, (each, share) in enumerate(zip(continuations, shares, strict=True))
            for beam, token in each.choose(share)
        ]
        if all(each.result is not None for each in continuations):
            return [each.result or [] for each in continuations]
        logits = advance(*np.array(choices, "int32").T)


def _largest(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest scores, best first."""
    chosen = np.argpartition(scores, -min(count, len(scores)))[-count:]
    return chosen[np.argsort(-scores[chosen], kind="stable")]
