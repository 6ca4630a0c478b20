"""Batches for a model that reads masked positions, the first token and the ends of spans."""

from typing import Any

import numpy as np

from bert_blocks.batches.rows import Batch, GlobalBatch, checksum, fill
from bert_blocks.batches.token_rows import PositionRows, TokenRows, listed

#: A span's later tokens all count as this far from its start.
LONGEST_SPAN = 32


class PretrainingRows(TokenRows):
    """Adds the other reads to `tokens`, which decides the masked positions and their targets.

    A batch's targets, weights and masks are dicts by the name of the output.

    Args:
        tokens: The rows.
        labels: Each row's sentence label, negative where it has none. `None` without that head.
        weights: Each row's weight in the sentence loss, or `None`.
        spans: Whether to read the tokens on both sides of each masked span.
    """

    INPUTS = ("first_index", "before_index", "after_index", "span_offsets")

    def __init__(
        self, tokens: PositionRows, labels: Any, weights: Any = None, spans: bool = False
    ) -> None:
        super().__init__(tokens.encodings, labels, weights, combine=tokens.combine)
        self.tokens = tokens
        self._spans = spans

    def fit_static_width(self, limit: int, streamed: bool) -> None:
        self.tokens.few_shapes = self.few_shapes
        self.tokens.fit_static_width(limit, streamed)

    def collate(self, indices: np.ndarray, global_batch: GlobalBatch) -> Batch:
        rows, real = fill(indices, global_batch)
        encodings, reads, targets, weights = zip(
            *(self.tokens.example(row, global_batch) for row in rows), strict=True
        )
        groups, offsets = [], []
        for encoding, positions in zip(encodings, reads, strict=True):
            positions = np.arange(len(encoding)) if positions is None else positions
            ends = _span_ends(positions, len(encoding)) if self._spans else []
            groups.append([np.zeros(1, "int32"), positions, *ends])
            if ends:
                offsets.append(np.clip(positions - ends[0] - 1, 0, LONGEST_SPAN - 1))
        most = max(self.tokens.static_reads(global_batch), 1)
        x, found = self.tokens.pack_reads(
            rows,
            list(encodings),
            list(map(np.concatenate, groups)),
            global_batch,
            1 + most * len(groups[0][1:]),
        )
        count = sum(len(group[1]) for group in groups[: len(indices)])
        total = global_batch.size * most if global_batch.size else max(count, 1)
        x["first_index"] = np.array([index[0] for index in found], "int32")
        columns = zip(*(np.split(i[1:], len(groups[0][1:])) for i in found), strict=True)
        named = dict(zip(("read_index", "before_index", "after_index"), columns, strict=False))
        for name, parts in (named | ({"span_offsets": offsets} if offsets else {})).items():
            x[name] = listed(parts, count, total).astype("int32")
        if targets[0] is None:
            return Batch(x)

        token_weights = np.ones(total) if weights[0] is None else listed(weights, count, total)
        tokens = listed(targets, count, total), token_weights, np.arange(total) < count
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

    def unbatch(self, outputs: Any, indices: np.ndarray) -> list[Any]:
        tokens = self.tokens.unbatch(outputs["token_logits"], indices)
        others = {name: values for name, values in outputs.items() if name == "sentence_logits"}
        return [
            {"token_logits": logits, **{name: values[row] for name, values in others.items()}}
            for row, logits in enumerate(tokens)
        ]

    def from_full_output(self, row: int, output: Any) -> Any:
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
        for first, row in zip(x["first_index"], fill(indices, global_batch)[0], strict=True):
            encoding, positions, targets, _ = self.tokens.example(row, global_batch)
            line = first // x["read_positions"].shape[1]
            places = line, x["read_positions"].flat[first] + positions
            x["order"][places] = 1
            if targets is not None:
                # Seeded by the row itself, so that it does not depend on how the batch is shared.
                random = np.random.default_rng(checksum([encoding.token_ids, positions]))
                x["order"][places] += random.permutation(len(positions)).astype("int32")
                x["token_ids"][places] = targets
        return batch
