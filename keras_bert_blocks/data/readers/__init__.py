"""Readers for CSV, TSV, JSON, xlsx, CoNLL, SQuAD and plain text files."""

from .examples import Examples
from .reading import iter_inputs, read_examples

__all__ = ["Examples", "iter_inputs", "read_examples"]
