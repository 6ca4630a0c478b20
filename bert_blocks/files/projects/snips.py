"""Snips's JSON: a data set of Snips NLU, or a file of its 2017 benchmark."""

from collections.abc import Iterator

from bert_blocks.files.projects.fields import Object, expect, numbered, optional, required, texts
from bert_blocks.files.projects.project import Chunk, Project


def is_data_set(document: object) -> bool:
    intents = document.get("intents") if isinstance(document, dict) else None
    return isinstance(intents, dict) and any(
        isinstance(intent, dict) and "utterances" in intent for intent in intents.values()
    )


def is_benchmark(document: object) -> bool:
    """Whether the document is like {"GetWeather": [{"data": [{"text": ...}]}]}."""
    lists = document.values() if isinstance(document, dict) else ()
    firsts = [items[0] if isinstance(items, list) and items else None for items in lists]
    return bool(firsts) and all(isinstance(x, dict) and x.keys() == {"data"} for x in firsts)


def read_data_set(document: Object, path: str, project: Project) -> None:
    for name, intent in required(document, "intents", dict, path).items():
        where = f"{path}, intent {name!r}"
        utterances = optional(expect(intent, dict, where, "this"), "utterances", list, where)
        _add_intent(name, utterances, where, project)
    for name, entity in optional(document, "entities", dict, path).items():
        where = f"{path}, entity {name!r}"
        # A built-in entity, such as snips/datetime, is an empty object.
        entries = optional(expect(entity, dict, where, "this"), "data", list, where)
        if entries and not project.has_entity(name):
            project.skip("entities that no example has", name)
            continue
        for place, entry in numbered(entries, where, "value"):
            spellings = texts(entry, "synonyms", place) if entity.get("use_synonyms", True) else []
            project.add_entry(place, name, required(entry, "value", str, place), spellings)


def read_benchmark(document: Object, path: str, project: Project) -> None:
    for name, utterances in document.items():
        _add_intent(name, utterances, f"{path}, intent {name!r}", project)


def _add_intent(name: str, utterances: list[object], where: str, project: Project) -> None:
    if not utterances:
        project.skip("intents without examples", name)
    for place, utterance in numbered(utterances, where, "utterance"):
        project.add_chunks(place, name, _chunks(utterance, place))


def _chunks(utterance: Object, where: str) -> Iterator[Chunk]:
    for place, part in numbered(required(utterance, "data", list, where), where, "part"):
        entity = optional(part, "entity", str, place)
        name = optional(part, "slot_name", str, place) or entity
        yield required(part, "text", str, place), name, entity
