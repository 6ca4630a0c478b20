"""Parses JSON, with errors that name the line."""

import json
from typing import Any

from bert_blocks.files.decoding import MAX_BYTES, TextFile
from bert_blocks.files.records import Unreadable


def json_document(file: TextFile) -> Any:
    """The content of one file of a project."""
    return loads(file.whole(MAX_BYTES, "Split it into several."), file, 1, "Correct it there.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        found[name] = Unreadable("occurs twice. Remove one") if name in found else value
    return found


def loads(text: str, file: TextFile, line: int, way_out: str) -> Any:
    """Parses a text that starts on that `line` of the file."""
    try:
        return json.loads(text, object_pairs_hook=_object, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{file.path}, line {line + error.lineno - 1}: this is not valid JSON ({error.msg}: "
            f"character {error.colno}). {way_out}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{file.path}, line {line}: the JSON is nested too deeply or has too long a number. "
            "Remove that value."
        ) from error
