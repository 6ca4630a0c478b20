"""The tables of a report: each class's figures, confused pairs, and doubtful labels.

Each is a list of plain dicts, ready for JSON or `pandas.DataFrame`.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from bert_blocks.tasks.shared import scores
from bert_blocks.text.encoding import Encoding
from bert_blocks.text.tags import Chunk

#: A task's figures and tables, by name.
Report = dict[str, Any]
Table = list[dict[str, Any]]
Counts = Iterable[int]
_MOST_ROWS = 20


def per_class(names: Sequence[str], hits: Counts, predicted: Counts, actual: Counts) -> Table:
    """A row for each class that occurs among the targets or the predictions."""
    return [
        {
            "label": name,
            "precision": float(right / max(found, 1)),
            "recall": float(right / max(wanted, 1)),
            "f1": float(scores.f1(right, found, wanted)),
            "support": int(wanted),
        }
        for name, right, found, wanted in zip(names, hits, predicted, actual, strict=True)
        if found or wanted
    ]


def confused_pairs(mistakes: Iterable[tuple[str, str]]) -> Table:
    return [
        {"label": label, "predicted": predicted, "count": count}
        for (label, predicted), count in Counter(mistakes).most_common(_MOST_ROWS)
    ]


def likely_mislabelled(mistakes: Iterable[tuple[Any, Any, Any, Any]], inputs: list[Any]) -> Table:
    """Takes each mistake's index, how sure the model is of it, its label and its prediction."""
    # Rounded, so that copies of one text keep their order whatever batch each was computed in.
    surest = heapq.nlargest(_MOST_ROWS, mistakes, key=lambda mistake: round(float(mistake[1]), 5))
    return [
        {
            "index": int(index),
            "doubt": float(doubt),
            "label": label,
            "predicted": predicted,
            "text": None if isinstance(inputs[index], Encoding) else inputs[index],
        }
        for index, doubt, label, predicted in surest
    ]


def entity_tables(given: list[set[Chunk]], found: list[set[Chunk]]) -> dict[str, Table]:
    """The classes are the types of entity. Two are confused where the bounds were right."""
    groups = (map(set.intersection, given, found), found, given)
    counts = [Counter(kind for row in rows for _, _, kind in row) for rows in groups]
    kinds = sorted(counts[1] | counts[2])
    mistakes = []
    for wanted, got in zip(given, found, strict=True):
        extras = {(start, end): kind for start, end, kind in got - wanted}
        mistakes += [(x[2], extras[x[:2]]) for x in sorted(wanted - got) if x[:2] in extras]
    return {
        "per_class": per_class(kinds, *([count[kind] for kind in kinds] for count in counts)),
        "confused_pairs": confused_pairs(mistakes),
    }


def quoted(chunks: set[Chunk], item: str | list[str] | Encoding) -> list[str]:
    """Entities as "LOC: Rome". Their bounds count a string's characters, or a list's words."""
    if isinstance(item, Encoding):
        return [kind for _, _, kind in sorted(chunks)]
    separator = "" if isinstance(item, str) else " "
    return [f"{kind}: {separator.join(item[start:end])}" for start, end, kind in sorted(chunks)]
