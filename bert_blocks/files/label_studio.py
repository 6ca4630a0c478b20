"""Label Studio's exports. The full JSON is brought to the flat form of its JSON-MIN and CSV."""

from collections.abc import Iterator, Sequence
from typing import Any

from bert_blocks.checks import announce
from bert_blocks.files.records import Record, show, spelling
from bert_blocks.files.values import is_blank, only_item, unpack

_ID = "annotation_id"
# The types of control that label a whole text. A result looks like {"choices": ["good"]}.
_VERDICTS = {"choices", "taxonomy", "rating", "number"}


def is_task(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and isinstance(item.get("data"), dict)
        and any(name in item for name in ("annotations", "completions", "predictions"))
    )


def task_records(task: dict[str, Any], where: str) -> Iterator[Record]:
    """A record for each annotation, or one without labels. A model's predictions are ignored."""
    annotations = _objects(task.get("annotations", task.get("completions", [])), where)
    annotations = [each for each in annotations if not each.get("was_cancelled")]
    annotations = [each for each in annotations if each.get("ground_truth")] or annotations
    if not annotations:
        yield Record(where, [*task["data"], _ID], [*task["data"].values(), None])
    for number, annotation in enumerate(annotations, 1):
        values: dict[str, list[Any]] = {}
        notes = set()
        for result in _objects(annotation.get("result", []), where):
            if isinstance(name := result.get("from_name"), str):  # Relations have no control.
                values.setdefault(name, []).append(result.get("value"))
                if result.get("type") == "textarea":
                    notes.add(name)
        fields = {**task["data"], **values, _ID: number, "annotator": None}
        record = Record(where, fields, fields.values())
        record.annotated = tuple(name for name in values if name not in notes)
        yield record


def _objects(value: Any, where: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise ValueError(
            f"{where}: expected Label Studio's list of annotations or results, found "
            f"{show(value)}. Export the project again, as JSON."
        )
    return value


def annotated_records(records: list[Record], column: str, as_lists: bool) -> list[Record]:
    """An export's annotated records, with plain labels in `column`. Other files pass unchanged."""
    if not any(_ID in each and "annotator" in each for each in records):
        return records
    kept = [record for record in records if not is_blank(record.get(_ID))] or records
    if len(kept) < len(records):
        first = next(record for record in records if is_blank(record.get(_ID)))
        announce(
            f"{first.where}: skipped a task that has no annotation "
            f"({len(records) - len(kept)} in all)."
        )
    _warn_of_repeats(kept)

    # A task's data may have a field with the control's name. It must not stand in for the label
    # where the annotator left that control empty.
    is_control = any(spelling(column) in map(spelling, record.annotated) for record in kept)
    values = [
        None
        if is_control and spelling(column) not in map(spelling, r.annotated)
        else _plain(r.get(column))
        for r in kept
    ]
    if as_lists or any(isinstance(v, list) for v in values):
        values = [v if isinstance(v, list) else [] if is_blank(v) else [v] for v in values]
    for record, value in zip(kept, values, strict=True):
        record[column] = value
    return kept


def _warn_of_repeats(records: Sequence[Record]) -> None:
    # Two records are of one task if they share an id (JSON-MIN, CSV) or a place (the full JSON).
    tasks = [
        record.where if record.annotated else show(record.get("id") or record.where)
        for record in records
    ]
    repeats = [
        record
        for record, task, last in zip(records[1:], tasks[1:], tasks, strict=False)
        if task == last
    ]
    if repeats:
        announce(
            f"{repeats[0].where}: this task has several annotations, and each is read as an "
            f"example ({len(repeats)} extra in all). Keep one of each if they disagree."
        )


def _plain(cell: Any) -> Any:
    """A control's value without its wrapping: a label, a number, or a list of labels or spans."""
    value = unpack(cell)
    inner = only_item(value)
    if not (isinstance(inner, dict) and len(inner) == 1 and inner.keys() <= _VERDICTS):
        return value
    (verdict,) = inner.values()
    if not isinstance(verdict, list):
        return verdict
    return only_item(["/".join(each) if _is_path(each) else each for each in verdict])


def _is_path(choice: Any) -> bool:
    """Whether this is a choice in a taxonomy."""
    return isinstance(choice, list) and all(isinstance(step, str) for step in choice)
