"""Product quantization in NumPy: learns a codebook, and finds the codes for vectors."""

from typing import NamedTuple

import numpy as np

from bert_blocks.config.parameters import CODEBOOK_SIZE

_SAMPLED_RUNS, _ROUNDS = 50_000, 12  # For k-means. More of either changes the error by under 1%.
_VECTORS_AT_ONCE = 2048  # Encoding makes several copies of them.
_RUNS_AT_ONCE = 4096  # Their distances to the codebook then fit in the processor's cache.


class ProductCode(NamedTuple):
    """All runs and all rows share one codebook, which is then too small to count in a file."""

    #: `[256, run]`, for vectors of length 1.
    codebook: np.ndarray
    #: The size of what each row of codes stands for. The first is 1.
    scales: np.ndarray
    codes_a_row: int

    def encode(self, vectors: np.ndarray, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives each vector as many rows of codes as its depth.

        Returns:
            The codes, `[rows, vectors, codes]`, and the factor that makes each decoded vector as
            long as the true one. A shorter one would be nearer, but would be drowned by the
            position's vector that is added to it.
        """
        edges = range(_VECTORS_AT_ONCE, len(vectors), _VECTORS_AT_ONCE)
        parts = map(self._encode_part, np.split(vectors, edges), np.split(depths, edges))
        codes, factors = zip(*parts, strict=True)
        return np.concatenate(codes, axis=1), np.concatenate(factors)

    def _encode_part(
        self, vectors: np.ndarray, depths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        runs = _unit_runs(vectors, self.codes_a_row)
        decoded = np.zeros_like(runs)
        codes = np.zeros((len(self.scales), *runs.shape[:2]), "uint8")
        for row, scale in enumerate(self.scales):
            chosen = np.flatnonzero(depths > row)
            codes[row, chosen] = _nearest((runs[chosen] - decoded[chosen]) / scale, self.codebook)
            decoded[chosen] += scale * self.codebook[codes[row, chosen]]
        found = _lengths(decoded.reshape(len(runs), -1)[:, : vectors.shape[1]])
        return codes, np.linalg.norm(vectors, axis=1) / found


def learn(vectors: np.ndarray, codes_a_row: int, rows: int) -> ProductCode:
    """The same vectors always give the same result, so that a resumed run has the same table."""
    rng = np.random.default_rng(0)
    sample = vectors[rng.permutation(len(vectors))[: _SAMPLED_RUNS // codes_a_row + 1]]
    runs = _unit_runs(sample, codes_a_row)
    runs = runs.reshape(-1, runs.shape[2])
    codebook = runs[np.resize(rng.permutation(len(runs)), CODEBOOK_SIZE)]
    for _ in range(_ROUNDS):
        codes = _nearest(runs, codebook)
        counts = np.bincount(codes, minlength=CODEBOOK_SIZE)[:, None]
        sums = np.stack([np.bincount(codes, column, CODEBOOK_SIZE) for column in runs.T], axis=1)
        codebook = np.where(counts, sums / np.maximum(counts, 1), codebook).astype("float32")
    scales, errors = [1.0], runs
    while len(scales) < rows:
        errors = errors - scales[-1] * codebook[_nearest(errors / scales[-1], codebook)]
        scales.append(max(float(errors.std() / (runs.std() or 1)), scales[-1] / 100))
    return ProductCode(codebook, np.array(scales, "float32"), codes_a_row)


def _unit_runs(vectors: np.ndarray, count: int) -> np.ndarray:
    """Scales each vector to length 1, and cuts it into `count` runs. Zeros fill the last ones."""
    padded = np.pad(vectors / _lengths(vectors)[:, None], [(0, 0), (0, -vectors.shape[1] % count)])
    return padded.reshape(len(vectors), count, -1).astype("float32")


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.maximum(np.linalg.norm(vectors, axis=1), 1e-12)


def _nearest(runs: np.ndarray, codebook: np.ndarray) -> np.ndarray:
    """For `[..., run]`, the number of the nearest entry, `[...]`."""
    flat, halves = runs.reshape(-1, runs.shape[-1]), np.square(codebook).sum(axis=1) / 2
    codes = np.zeros(len(flat), "uint8")
    for start in range(0, len(flat), _RUNS_AT_ONCE):
        part = slice(start, start + _RUNS_AT_ONCE)
        codes[part] = (flat[part] @ codebook.T - halves).argmax(axis=1)
    return codes.reshape(runs.shape[:-1])
