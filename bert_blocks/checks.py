"""Argument checks whose messages name the argument, the rule, the value and the way out."""

import difflib
import inspect
import numbers
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

_PACKAGES = tuple(str(Path(__file__).parents[1] / n) for n in ("bert_blocks", "keras_bert_blocks"))


def nearest(word: object, choices: Iterable[str]) -> str:
    """A question that offers the choice which `word` is a slip or a part of, or else nothing.

    A name that only starts alike, as `num_classes` and `num_layers` do, would mislead.
    """
    word, by_lowercase = str(word).lower(), {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word, by_lowercase, n=3, cutoff=0.72)
    found = [choice for choice in near if _are_alike_past_first_word(word, choice)]
    wholes = [choice for choice in by_lowercase if len(word) > 2 and word in choice]
    found = found or sorted(wholes, key=len)
    return f"Did you mean {by_lowercase[found[0]]!r}?" if found else ""


def _are_alike_past_first_word(first: str, second: str) -> bool:
    (start, _, rest), (other_start, _, other_rest) = first.partition("_"), second.partition("_")
    if start != other_start or not (rest and other_rest):
        return True
    return difflib.SequenceMatcher(None, rest, other_rest).ratio() >= 0.7


def suggest(word: object, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest choice, if one is near, and lists the rest."""
    choices = list(choices)
    listed = f"Choose from: {', '.join(choices[:40])}{', ...' if len(choices) > 40 else '.'}"
    return f"{nearest(word, choices)} {listed}".lstrip()


def counted(count: int, noun: str) -> str:
    """For example "1 step" or "1,000 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value not in choices:
        raise ValueError(f"Unknown `{name}` {value!r}. {suggest(value, map(str, choices))}")


def check_keywords(
    names: Iterable[str], known: Iterable[str], foreign: Mapping[str, str] | None = None
) -> None:
    """`foreign` says what to write here for each name that another library uses."""
    known = list(known)
    for name in names:
        if name not in known:
            hint = f"Here that is {foreign[name]}." if foreign and name in foreign else None
            raise TypeError(f"Unknown setting `{name}`. {hint or suggest(name, known)}")


def check_integer(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer. Received: {name}={value!r}")
    if int(value) < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}. Received: {name}={value!r}")


def check_fraction(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number. Received: {name}={value!r}")
    if not 0 <= float(value) < 1:
        raise ValueError(f"`{name}` must be at least 0 and below 1. Received: {name}={value!r}")


def check_weight(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number. Received: {name}={value!r}")
    if not 0 <= float(value) < np.inf:
        raise ValueError(f"`{name}` must be finite and at least 0. Received: {name}={value!r}")


def check_divides(part_name: str, part: int, whole_name: str, whole: int) -> None:
    if whole % part:
        divisors = [n for n in range(1, min(whole, 64) + 1) if whole % n == 0]
        raise ValueError(
            f"`{part_name}` must divide `{whole_name}`. Received: {part_name}={part}, "
            f"{whole_name}={whole}. These would: {divisors}."
        )


def check_ids(name: str, ids: np.ndarray, size: int) -> None:
    if ids.size and (ids.min() < 0 or ids.max() >= size):
        outside = ids[(ids < 0) | (ids >= size)].flat[0]
        raise ValueError(
            f"`{name}` must be from 0 to {size - 1} for this model. Received: {outside}. "
            "Make the inputs with the model's own tokenizer."
        )


def check_length(length: int, limit: int) -> None:
    if length > limit:
        raise ValueError(
            f"The inputs have {length} positions but the model takes at most {limit}. "
            f"Shorten them to {limit} tokens, or pass text, which is truncated for you."
        )


def announce(message: str) -> None:
    """Warns, pointing at the first caller outside this package."""
    level = 1
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
