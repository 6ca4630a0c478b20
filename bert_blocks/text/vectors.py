"""What the comparisons of words' and texts' vectors share."""

import numpy as np


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """Scales the last axis to length 1. A vector of zeros stays as it is."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
