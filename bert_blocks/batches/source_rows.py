"""Targets that a decoder learns, each with the source that its encoder reads."""

from typing import Any

import numpy as np

from bert_blocks.batches.packing import pack
from bert_blocks.batches.rows import GlobalBatch, checksum
from bert_blocks.batches.token_rows import PositionRows
from bert_blocks.text.encoding import Encoding


class SourceRows(PositionRows):
    """`encodings` are the decoder's inputs. Each is packed into the same row as its source."""

    def __init__(self, sources: list[Encoding], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sources = PositionRows(sources, None)

    def token_count(self, indices: np.ndarray) -> float:
        return super().token_count(indices) + self.sources.token_count(indices)

    def fit_static_width(self, limit: int, streamed: bool) -> None:
        super().fit_static_width(limit, streamed)
        self.sources.few_shapes = self.few_shapes
        self.sources.fit_static_width(limit, streamed)

    def _pack_rows(
        self, rows: np.ndarray, encodings: list[Encoding], reads: Any, global_batch: GlobalBatch
    ) -> Any:
        source, places = self.sources._pack(
            [self.sources.encodings[r] for r in rows], None, global_batch
        )
        shared_rows = [int(index[0]) // source["token_ids"].shape[1] for index in places]
        x, found = pack(encodings, reads, self.padded_width(global_batch), shared_rows)
        read = {name: x.pop(name) for name in ("read_positions",) if name in x}
        return source | read | {f"decoder_{name}": values for name, values in x.items()}, found

    def fingerprint(self) -> int:
        return checksum([np.array([super().fingerprint(), self.sources.fingerprint()])])
