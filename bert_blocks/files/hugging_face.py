"""A Hugging Face `Dataset` as inputs and targets. It is known by its attributes, not imported."""

from collections.abc import Callable, Mapping, Sized
from typing import Any

from bert_blocks.config.input_names import HUGGING_FACE_NAMES, INPUT_NAMES
from bert_blocks.files.columns import Columns

_BY_COLUMN = 'Pass its columns, as in `model.fit(dataset["text"], dataset["label"])`.'


def is_dataset(x: object) -> bool:
    return hasattr(x, "column_names") and hasattr(x, "select_columns")


def dataset_inputs(dataset: Any, answer_is_text: bool, takes_negatives: bool) -> Any:
    """The tokenized columns if there are any, and otherwise the texts or pairs."""
    names = _input_columns(dataset, answer_is_text)
    if (
        takes_negatives
        and not _token_columns(dataset)
        and not _find(dataset, Columns.label, names, [], False)
    ):
        names += _find(dataset, Columns.negatives, names)
    columns = dataset.select_columns(names).to_dict()
    if _token_columns(dataset):
        return columns
    return (
        columns[names[0]] if len(names) == 1 else list(zip(*map(columns.get, names), strict=True))
    )


def dataset_targets(
    dataset: Any, answer_is_text: bool, labels: list[str] | None, per_token: bool
) -> Any:
    """The column of targets, or `None`. A model that predicts tokens takes only rows of ids."""
    if per_token:
        names = ["labels"] if _token_columns(dataset) and "labels" in dataset.column_names else []
    else:
        names = _find(dataset, Columns.label, _input_columns(dataset, answer_is_text), [], False)
    if not names:
        return None
    targets = dataset.select_columns(names).to_dict()[names[0]]
    feature = dataset.features[names[0]]
    # A `ClassLabel` has the names of its numbers. A list of them keeps it as `feature`.
    classes = getattr(getattr(feature, "feature", feature), "names", None)
    # The dataset may number the model's labels in another order.
    places = {label.casefold(): place for place, label in enumerate(labels or [])}
    if not classes or not all(name.casefold() in places for name in classes):
        return targets
    numbers = {number: places[name.casefold()] for number, name in enumerate(classes)}

    def renumber(value: Any) -> Any:
        return list(map(renumber, value)) if isinstance(value, list) else numbers.get(value, value)

    return renumber(targets)


def _token_columns(dataset: Any) -> list[str]:
    names = [n for n in dataset.column_names if n in INPUT_NAMES or n in HUGGING_FACE_NAMES]
    return names if {"token_ids", "input_ids"} & set(names) else []


def _input_columns(dataset: Any, answer_is_text: bool) -> list[str]:
    if isinstance(dataset, Mapping):
        raise TypeError(f'Pass one split, as in `dataset["train"]`. There are {list(dataset)}.')
    if not isinstance(dataset, Sized):
        raise TypeError(
            "A streamed Hugging Face dataset has no length. Pass its batches, as in "
            '`((batch["text"], batch["label"]) for batch in dataset.iter(32))`.'
        )
    return _token_columns(dataset) or _find(dataset, Columns.text, [], [], answer_is_text)


def _find(dataset: Any, method: Callable[..., list[str]], *arguments: Any) -> list[str]:
    """Finds columns by the names that they usually have in files."""
    try:
        return method(Columns("The dataset", dataset.column_names), *arguments)
    except ValueError:
        raise ValueError(
            f"Cannot tell the dataset's text and labels among {dataset.column_names}. {_BY_COLUMN}"
        ) from None
