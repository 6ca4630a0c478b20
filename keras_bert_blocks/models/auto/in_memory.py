"""Reads whatever `fit` was given into memory, for work that needs to see all the examples."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bert_blocks.batches.rows import Nest, check_same_count, take_rows
from bert_blocks.tasks.shared.types import Purpose
from keras_bert_blocks.models.auto.holding_out import sort_keys
from keras_bert_blocks.training import streams
from keras_bert_blocks.training.cluster import OneProcess
from keras_bert_blocks.training.data_source import Columns, DataSource

_MOST_PREVIEWED = 100_000  # Examples of a stream that are read ahead of training.


def in_memory(
    source: DataSource, cluster: OneProcess, data: Columns, purpose: Purpose = "fit"
) -> Columns:
    """Checks the examples, and reads a dataset to its end."""
    x = streams.list_if_examples(data.x)
    if not streams.is_stream(x):
        check_same_count(*(columns := source.columns(x, data.y, data.sample_weight, purpose)))
        return columns
    if not _can_be_read_twice(x) or data.y is not None:
        raise ValueError(
            '`epochs="auto"` needs all the examples, as lists or as one dataset that ends. For a '
            "generator, a corpus or a dataset that repeats for ever, give a number of epochs."
        )
    if not (parts := list(_parts(source, cluster, source.batched(x, None)))):
        raise ValueError("There are no examples: `x` is empty.")
    return _in_fixed_order(joined(parts))


class Preview(NamedTuple):
    """Inputs that were read ahead of training."""

    inputs: list[Nest]
    #: Whether they are all of the stream's. A part may differ from one run to the next.
    is_whole: bool
    #: What to train on, since looking at a generator uses it.
    stream: Nest


def preview(source: DataSource, cluster: OneProcess, stream: Nest, steps: int | None) -> Preview:
    """Reads all of a dataset that ends soon enough, and otherwise its first batch."""
    # With `steps`, a dataset of unknown length may wrap a generator that can be read only once.
    may_read_all = _can_be_read_twice(stream) and (not steps or streams.known_length(stream))
    seen, most = stream, _MOST_PREVIEWED if may_read_all else 0
    if isinstance(stream, Iterator):
        seen, stream = itertools.tee(stream)
    inputs: list[Nest] = []
    for part in _parts(source, cluster, source.batched(seen, None)):
        inputs += part.x.tolist()
        if len(inputs) > most:
            return Preview(inputs, False, stream)
    return Preview(inputs, True, stream)


def joined(parts: list[Columns]) -> Columns:
    columns = zip(*parts, strict=True)
    return Columns(*(None if each[0] is None else np.concatenate(each) for each in columns))


def _can_be_read_twice(stream: Nest) -> bool:
    return not (isinstance(stream, Iterator | streams.CorpusDataset) or streams.is_endless(stream))


def _parts(source: DataSource, cluster: OneProcess, stream: Nest) -> Iterator[Columns]:
    elements = streams.shared_elements(stream, cluster)
    return itertools.starmap(source.columns, (source.unpack(each, "fit") for each in elements))


def _in_fixed_order(data: Columns) -> Columns:
    """A dataset may shuffle itself, and a resumed run needs the order that it began with."""
    return take_rows(data, np.argsort(sort_keys(data.x), kind="stable"))
