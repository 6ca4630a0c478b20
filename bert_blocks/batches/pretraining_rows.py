"""Batches for the pretraining objectives of BERT, SpanBERT, XLNet and ELECTRA."""

import numpy as np

from bert_blocks.batches.rows import (
    Batch,
    GlobalBatch,
    Nest,
    at_least_one,
    checksum,
    fill,
    repeat_first,
)
from bert_blocks.batches.token_rows import PositionRows, TokenRows, end_to_end

#: A span's later tokens all count as this far from its start.
LONGEST_SPAN = 32
TOKENS, REPLACED, IS_REPLACED = "token_logits", "replaced_logits", "is_replaced"
#: ELECTRA's draws are integers below this, since mixed precision would round float inputs.
DRAW_LIMIT = 1 << 24


class PretrainingRows(TokenRows):
    """Reads the masked positions of `tokens`, and also what the sentence and span heads need.

    A batch's targets, weights and masks are dicts by the name of the output.

    Args:
        tokens: The rows of the masked language model, with its positions and targets.
        labels: Each row's sentence label, negative where it has none. `None` without that head.
        weights: Each row's weight in the sentence loss, or `None`.
        spans: Whether to read the tokens on both sides of each masked span.
    """

    INPUTS = ("first_index", "before_index", "after_index", "span_offsets")

    def __init__(
        self, tokens: PositionRows, labels: Nest, weights: Nest = None, spans: bool = False
    ) -> None:
        super().__init__(tokens.encodings, labels, weights, combine=tokens.combine)
        self.tokens = tokens
        self._spans = spans

    def fit_static_width(self, limit: int, streamed: bool) -> None:
        self.tokens.few_shapes = self.few_shapes
        self.tokens.fit_static_width(limit, streamed)

    def widest(self, global_batch: GlobalBatch) -> int:
        return self.tokens.widest(global_batch)

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        rows, real = fill(indices, global_batch)
        own, grid = at_least_one(indices, global_batch), global_batch.grid
        examples = (self.tokens.example(row, global_batch) for row in own)
        encodings, reads, targets, weights = zip(*examples, strict=True)
        # Each row reads its first token, its masked ones, and any tokens before and after those.
        groups, offsets = [], []
        for encoding, positions in zip(encodings, reads, strict=True):
            positions = np.arange(len(encoding)) if positions is None else positions
            ends = _span_ends(positions, len(encoding)) if self._spans else []
            groups.append([np.zeros(1, "int32"), positions, *ends])
            if ends:
                offsets.append(np.clip(positions - ends[0] - 1, 0, LONGEST_SPAN - 1))
        most = self.tokens.reads_a_row(grid, global_batch) if grid else 0
        per_mask, joined = len(groups[0]) - 1, list(map(np.concatenate, groups))
        room = grid.room(1) + most * per_mask if grid else 1
        x, found = self.tokens.pack(own, list(encodings), joined, global_batch, room)
        count = sum(len(group[1]) for group in groups[: len(indices)])
        total = grid.rows * most if grid else max(count, 1)
        firsts = np.array([index[0] for index in found], "int32")
        x["first_index"] = repeat_first(firsts, len(rows))
        columns = zip(*(np.split(index[1:], per_mask) for index in found), strict=True)
        named = dict(zip(("read_index", "before_index", "after_index"), columns, strict=False))
        for name, parts in (named | ({"span_offsets": offsets} if offsets else {})).items():
            x[name] = end_to_end(parts, count, total).astype("int32")
        if targets[0] is None:
            return Batch(x)

        token_weights = np.ones(total) if weights[0] is None else end_to_end(weights, count, total)
        tokens = end_to_end(targets, count, total), token_weights, np.arange(total) < count
        terms = {"token_logits": tokens} | ({"span_logits": tokens} if self._spans else {})
        if self.targets is not None:
            labels = self.targets[rows]
            row_weights = np.ones(len(rows)) if self.weights is None else self.weights[rows]
            terms["sentence_logits"] = np.maximum(labels, 0), row_weights, real & (labels >= 0)
        y, sample_weight, mask = (
            {name: term[field].astype(dtype) for name, term in terms.items()}
            for field, dtype in enumerate(("int32", "float32", "bool"))
        )
        return Batch(x, y, sample_weight, mask)

    def unbatch(self, outputs: Nest, indices: np.ndarray) -> list[Nest]:
        tokens = self.tokens.unbatch(outputs["token_logits"], indices)
        others = {name: values for name, values in outputs.items() if name == "sentence_logits"}
        return [
            {"token_logits": logits, **{name: values[row] for name, values in others.items()}}
            for row, logits in enumerate(tokens)
        ]

    def from_full_output(self, row: int, output: Nest) -> Nest:
        return {**output, "token_logits": self.tokens.from_full_output(row, output["token_logits"])}

    def fingerprint(self) -> int:
        return checksum([np.array(self.tokens.fingerprint()), self.targets])


def _span_ends(positions: np.ndarray, length: int) -> list[np.ndarray]:
    """For each masked position, the nearest unmasked one before it and after it."""
    starts = np.diff(positions, prepend=-2) > 1
    span = starts.cumsum() - 1
    before, after = positions[starts] - 1, positions[np.roll(starts, -1)] + 1
    return [np.maximum(before[span], 0), np.minimum(after[span], length - 1)]


class PermutedRows(PretrainingRows):
    """XLNet's objective: the chosen tokens stay in place, and are predicted in a random order.

    A batch's `order` is 0 at the other tokens. Without targets all chosen tokens rank alike, so
    that none reads another.
    """

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        batch = super().collate(indices, global_batch)
        x = batch.x
        if self.tokens.reads is None and not self.tokens.has_targets:
            return batch
        x["order"] = np.zeros_like(x["token_ids"])
        for first, row in zip(x["first_index"], at_least_one(indices, global_batch), strict=False):
            encoding, positions, targets, _ = self.tokens.example(row, global_batch)
            line = first // x["read_positions"].shape[1]
            places = line, x["read_positions"].flat[first] + positions
            x["order"][places] = 1
            if targets is not None:
                # The row seeds its own order, which is then the same on any number of replicas.
                random = np.random.default_rng(checksum([encoding.token_ids, positions]))
                x["order"][places] += random.permutation(len(positions)).astype("int32")
                x["token_ids"][places] = targets
        return batch


class ReplacedRows(PretrainingRows):
    """ELECTRA's objective: adds the random numbers with which its generator samples tokens.

    They are seeded by each row itself, so the samples are the same on every backend, however the
    batch is shared, and after resuming.

    A batch with targets has three more inputs. `draws` and `original_ids` have an
    entry for each masked token. `sample_index` `[B, L]` is a token's place among those, or -1.
    """

    SAMPLING_INPUTS = ("draws", "original_ids", "sample_index")

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        batch = super().collate(indices, global_batch)
        if batch.y is None:
            return batch
        x, y, weights, mask = batch
        sequences, positions = x["sequence_ids"], x["read_positions"]
        index = x["read_index"][mask[TOKENS]]
        places = index // positions.shape[1], positions.flat[index]
        x["sample_index"] = np.full_like(sequences, -1)
        x["sample_index"][places] = np.arange(len(index))
        x["original_ids"], x["draws"] = y[TOKENS], np.zeros_like(y[TOKENS])
        for number in range(1, len(indices) + 1):
            seed = checksum([x["token_ids"][sequences == number]])
            own = np.flatnonzero(sequences[places] == number)
            random = np.random.default_rng([*global_batch.seed, seed])
            x["draws"][own] = random.integers(0, DRAW_LIMIT, len(own))

        # The discriminator judges every token. Only the model can tell which were replaced.
        real = ((x["padding_mask"] > 0) & (sequences <= len(indices))).ravel()
        mask |= {REPLACED: real, IS_REPLACED: real}
        rows = fill(indices, global_batch)[0]
        by_sequence = np.ones(len(rows)) if self.weights is None else self.weights[rows]
        weights[REPLACED] = by_sequence[sequences.ravel() - 1].astype("float32")
        return batch

    def unbatch(self, outputs: Nest, indices: np.ndarray) -> list[Nest]:
        columns = (self.tokens.unbatch(outputs[name], indices) for name in (TOKENS, REPLACED))
        return [{TOKENS: a, REPLACED: b} for a, b in zip(*columns, strict=True)]
