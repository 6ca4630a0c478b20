"""Lists of a slot's values, and the canonical value of each spelling."""

from collections.abc import Iterable, Mapping

from bert_blocks.text.inputs import as_list


def synonym_key(text: str) -> str:
    """Spellings match whatever their case and spacing. Apps in other languages do the same."""
    return " ".join(text.lower().split())


def synonym_table(synonyms: Mapping[str, str]) -> dict[str, str]:
    """Checks a user's synonyms, and keys them. A canonical value is also its own spelling."""
    if not isinstance(synonyms, Mapping) or not _are_texts([*synonyms, *synonyms.values()]):
        raise ValueError(
            '`synonyms` must map each spelling to its value, as in {"NYC": "New York"}. '
            f"Received: {synonyms!r:.80}"
        )
    table: dict[str, str] = {}
    for spelling, value in synonyms.items():
        if (earlier := table.setdefault(synonym_key(spelling), value)) != value:
            raise ValueError(
                f"`synonyms` gives {spelling!r} two values, {earlier!r} and {value!r}, since case "
                "and spacing do not count. Keep one."
            )
    return {synonym_key(value): value for value in table.values()} | table


def value_lists(values: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
    """Checks a user's lists of values."""
    if isinstance(values, Mapping) and not any(isinstance(x, str) for x in values.values()):
        lists = {kind: as_list(listed, f"values[{kind!r}]") for kind, listed in values.items()}
        if all(_are_texts([kind, *listed]) for kind, listed in lists.items()):
            return {kind: [value.strip() for value in listed] for kind, listed in lists.items()}
    raise ValueError(
        '`values` must list some texts for each type of slot, as in {"city": ["Oslo", "Lima"]}. '
        f"Received: {values!r:.80}"
    )


def _are_texts(items: Iterable[object]) -> bool:
    return all(isinstance(item, str) and item.strip() for item in items)
