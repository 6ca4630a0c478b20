"""JSON Lines and JSON documents to records."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from bert_blocks.files.decoding import TextFile, check_size
from bert_blocks.files.frames import WRAPPER, frame_records
from bert_blocks.files.json_text import loads
from bert_blocks.files.label_studio import is_task, task_records
from bert_blocks.files.projects.opening import json_project
from bert_blocks.files.records import Record, show

_LAYOUT = "Write one object on each line, or one array of objects."


def json_records(file: TextFile, named: Sequence[str], is_document: bool) -> Iterable[Record]:
    """The records of one JSON document, or of JSON Lines.

    `is_document` is what the suffix says. The contents decide, as the two are often misnamed.
    """
    path = file.path
    if is_document or not _is_json_lines(file, is_document):
        way_out = "Save it as JSON Lines (.jsonl), which has no limit."
        check_size(path, file.size, "the JSON document", way_out)
        if not _is_json_lines(file, is_document):
            document = loads("".join(file), file, 1, _LAYOUT)
            return (
                json_project(document, str(path))
                or frame_records(document, str(path), named)
                or _document(document, str(path))
            )
    return _json_lines(file)


def _json_lines(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        if line.strip():
            item = loads(line.rstrip(), file, number, _LAYOUT)
            yield from _document(item, f"{file.path}, line {number}")


def _is_json_lines(file: TextFile, is_document: bool) -> bool:
    first = "".join(file.head(1)).strip()
    if is_document:
        has_more = any(islice((line for line in file if line.strip()), 1, 2))
        return not first or (has_more and first[0] + first[-1] == "{}" and _is_json(first))
    return first != "{" and not first.startswith("[")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _document(document: Any, where: str) -> Iterator[Record]:
    data = document.get("data") if isinstance(document, dict) else None
    # "data" wraps the examples unless it is just one more field of an example.
    if isinstance(data, list) and (any(map(_is_article, data)) or document.keys() <= WRAPPER):
        document = data
    if not isinstance(document, list):
        yield from _item(document, where)
        return
    for number, item in enumerate(document, 1):
        yield from _item(item, f"{where}, item {number}")


def _is_article(item: Any) -> bool:
    paragraphs = item.get("paragraphs") if isinstance(item, dict) else None
    return isinstance(paragraphs, list) and all(isinstance(each, dict) for each in paragraphs)


def _item(item: Any, where: str) -> Iterator[Record]:
    if _is_article(item):
        yield from _squad_article(item, where)
    elif is_task(item):
        yield from task_records(item, where)
    elif isinstance(item, dict):
        yield Record(where, item.keys(), item.values())
    else:
        raise ValueError(
            f"{where}: expected a JSON object, found {show(item)}. "
            'Write each example like {"text": "...", "label": "..."}.'
        )


def _squad_article(article: dict[str, Any], where: str) -> Iterator[Record]:
    for p, paragraph in enumerate(article["paragraphs"], 1):
        questions = paragraph.get("qas")
        if not isinstance(questions, list) or not all(isinstance(q, dict) for q in questions):
            raise ValueError(
                f'{where}, paragraph {p}: "qas" is {show(questions)}. '
                "Give each SQuAD paragraph a list of question objects."
            )
        for q, question in enumerate(questions, 1):
            fields = {"context": paragraph.get("context"), **question}
            if fields.get("is_impossible") is True:
                fields.setdefault("answers", [])
            named = f" (id {show(fields['id'])})" if "id" in fields else ""
            yield Record(f"{where}, paragraph {p}, question {q}{named}", fields, fields.values())
