"""Turns whatever a damaged file makes a parser raise into an error that names the file."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

_Kinds = type[Exception] | tuple[type[Exception], ...]

_MAX_DEPTH = 50
_WRONG_SHAPE = (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


@contextlib.contextmanager
def blaming(fault: str, way_out: str, kinds: _Kinds = Exception) -> Iterator[None]:
    """Gives one clear error for the dozens that parsers raise: "`fault` (cause). `way_out`"."""
    try:
        yield
    except ImportError:  # A missing library is no fault of the file.
        raise
    except BaseException as error:
        kind = type(error).__name__
        # A panic in a Rust library is not an Exception, and its class cannot be imported.
        if isinstance(error, kinds) or kind == "PanicException":
            cause = " ".join(str(error)[:1000].split())
            raise ValueError(f"{fault} ({kind}: {cause}). {way_out}") from error
        raise


def reading(what: object, *, anything: bool = False) -> contextlib.AbstractContextManager[None]:
    """Blames `what` for missing or wrongly typed values, or with `anything` for every failure."""
    kinds = Exception if anything else _WRONG_SHAPE
    return blaming(f"Cannot read {what}", "Correct it, or copy it again.", kinds)


def parse_json(text: str | bytes, what: object, kind: type = dict) -> Any:
    """Parses a file of settings, which must hold a `kind` and be shallow enough to walk."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from error
    if not isinstance(content, kind):
        raise ValueError(f"{what} must hold a {kind.__name__}, not a {type(content).__name__}.")
    level: list[Any] = [content]
    for _ in range(_MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for each in members for value in each if isinstance(value, dict | list)]
    if level:
        raise ValueError(f"{what} is nested more than {_MAX_DEPTH} deep. Copy it again.")
    return content
