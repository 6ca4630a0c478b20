"""Varies a tagger's examples in the form that they were given in: spans, or a tag for each word."""

from collections.abc import Sequence

import numpy as np

from bert_blocks.batches.rows import Nest
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.tasks.shared.labels import LabelIndex
from bert_blocks.tasks.shared.types import Inputs
from bert_blocks.text.documents import as_spans
from bert_blocks.text.inputs import as_list
from bert_blocks.text.swapping import Example, Piece, Swapper, pieces_of_text
from bert_blocks.text.tags import Chunk, TagScheme


def vary_tagged(
    examples: tuple[Inputs, Inputs],
    intents: Sequence[object],
    labels: list[str],
    record: FitRecord,
    rng: np.random.Generator,
) -> tuple[Inputs, Inputs]:
    """Takes checked inputs and targets, and returns new ones with other values in their slots."""
    x, y = map(list, examples)
    scheme, index = TagScheme(labels), LabelIndex(labels)
    cut: dict[int, Example] = {}
    for number, (item, target) in enumerate(zip(x, y, strict=True)):
        if isinstance(item, str):
            cut[number] = pieces_of_text(item, as_spans(target, len(item), "`y`"))
            continue
        tags = [labels[index(tag, "A tag")] for tag in as_list(target, "y")]
        # Tags that would be written back otherwise, such as IOB1's, are left as they are.
        is_usual = scheme.write(chunks := scheme.read(tags), len(tags)) == tags
        if is_usual and " ".join(item).split() == item:
            cut[number] = _pieces_of_words(item, chunks)
    swapper = Swapper(list(cut.values()), [intents[n] for n in cut], record.values, record.synonyms)
    for number, example in cut.items():
        pieces = swapper.vary(example, intents[number], rng)
        if isinstance(x[number], str):
            parts: list[Nest] = [piece.text for piece in pieces]
            x[number], y[number] = "".join(parts), _chunks(parts, pieces)
        else:
            parts = [piece.text.split() for piece in pieces]
            x[number] = [word for words in parts for word in words]
            y[number] = scheme.write(_chunks(parts, pieces), len(x[number]))
    return x, y


def _pieces_of_words(words: list[str], chunks: list[Chunk]) -> Example:
    pieces, done = [], 0
    for first, stop, kind in chunks:
        pieces += [Piece(" ".join(words[done:first])), Piece(" ".join(words[first:stop]), kind)]
        done = stop
    return [*pieces, Piece(" ".join(words[done:]))]


def _chunks(parts: list[Nest], pieces: Example) -> list[Chunk]:
    """Where the slots lie once the pieces' `parts`, characters or words, are joined."""
    chunks, start = [], 0
    for part, piece in zip(parts, pieces, strict=True):
        if piece.kind is not None:
            chunks.append((start, start + len(part), piece.kind))
        start += len(part)
    return chunks
