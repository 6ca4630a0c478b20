"""Joins the examples of several files, such as the first spreadsheet and a filled-in sheet."""

import dataclasses
import itertools
from collections.abc import Sequence

from bert_blocks.batches.rows import Nest
from bert_blocks.files.examples import Examples, sort_labels, sort_tags
from bert_blocks.tasks.shared.labels import label_lists
from bert_blocks.tasks.shared.scores import chunks
from bert_blocks.text.tags import Chunk

_WITH_SLOTS, _WITHOUT_SLOTS = "intent_slots", "classification"


def joined(parts: Sequence[Examples], names: Sequence[str]) -> Examples:
    """A file of intents that marks no slots may join one that does. `names` are for errors."""
    if any(part.task == _WITH_SLOTS for part in parts):
        parts = [_with_no_slots(part) if part.task == _WITHOUT_SLOTS else part for part in parts]
    first = parts[0]
    for part, name in zip(parts, names, strict=True):
        if part.task != first.task or _is_pair(part) != _is_pair(first):
            kinds = (f"{x.task!r} on {'pairs' if _is_pair(x) else 'texts'}" for x in (first, part))
            raise ValueError(
                "{} is for the task {}, but {} is for {}. Files that are read together must "
                "be alike.".format(*itertools.chain(*zip((names[0], name), kinds, strict=True)))
            )
    if len({isinstance(part.inputs[0], list) for part in parts}) > 1:
        parts = list(map(_as_strings, parts))
    values: dict[str, list[str]] = {}
    for slot, listed in itertools.chain(*(part.values.items() for part in parts)):
        values[slot] = list(dict.fromkeys([*values.get(slot, ()), *listed]))
    return Examples(
        [each for part in parts for each in part.inputs],
        first.targets and [each for part in parts for each in part.targets or ()],
        joined_labels([part.labels for part in parts], first.task),
        first.task,
        values,
        {spelling: value for part in parts for spelling, value in part.synonyms.items()},
        next((part.none_label for part in parts if part.none_label), None),
    )


def joined_labels(labels: Sequence[Nest], task: str) -> Nest:
    if labels[0] is None or task == "regression":  # Its labels name columns, in their own order.
        return labels[0]
    lists = [list(itertools.chain(*each)) for each in zip(*map(label_lists, labels), strict=True)]
    if task == _WITH_SLOTS:
        return {"intents": sort_labels(lists[0]), "slots": sort_tags(lists[1])}
    return (sort_tags if task == "token_classification" else sort_labels)(lists[0])


def _is_pair(examples: Examples) -> bool:
    return isinstance(examples.inputs[0], tuple)


def _with_no_slots(examples: Examples) -> Examples:
    return dataclasses.replace(
        examples,
        targets=[(intent, []) for intent in examples.targets or ()],
        labels={"intents": examples.labels, "slots": ["O"]},
        task=_WITH_SLOTS,
    )


def _as_strings(examples: Examples) -> Examples:
    """Lists of words with tags become texts with spans, since one fit takes only one kind."""
    if not isinstance(examples.inputs[0], list):
        return examples
    rows = zip(examples.inputs, examples.targets or (), strict=True)
    if examples.task == _WITH_SLOTS:
        targets: list[Nest] = [(y[0], spans_of_tags(words, y[1])) for words, y in rows]
    else:
        targets = list(itertools.starmap(spans_of_tags, rows))
    texts = [" ".join(words) for words in examples.inputs]
    return dataclasses.replace(examples, inputs=texts, targets=targets)


def spans_of_tags(words: Sequence[str], tags: Sequence[str]) -> list[Chunk]:
    """The entities' places among the characters of the words, with one space between each two."""
    starts = [0, *itertools.accumulate(len(word) + 1 for word in words)]
    return [(starts[first], starts[end] - 1, kind) for first, end, kind in chunks(tags)]
