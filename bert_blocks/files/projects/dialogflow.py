"""Dialogflow's exported agents: ES, and CX's JSON package.

Both have a file of settings for each intent and each entity, and a file of phrases or of entries
for each of its languages. The editions differ in where these lie, and in their fields' names.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from bert_blocks.files.json_text import json_document
from bert_blocks.files.projects.fields import Object, expect, numbered, optional, required, texts
from bert_blocks.files.projects.folders import Folder
from bert_blocks.files.projects.project import Chunk, Project
from bert_blocks.files.records import listing, show

ALL_LANGUAGES = "all"

_AGENT = PurePosixPath("agent.json")
_ES_LIST = re.compile(r"(?P<owner>.+)_(usersays|entries)_(?P<language>[^_]+)", re.DOTALL)
_NO_SLOT = "sys.ignore"  # Marks words that Dialogflow is told not to take for an entity.
_REFERENCE = re.compile(r"(?<!\S)@\w")  # As in "@size:size pizza", an entry made of other entities.
_UNUSED_FOLDERS = {"flows": "flows", "playbooks": "playbooks", "testCases": "test cases"}


@dataclass(eq=False)
class _Definition:
    """An intent or an entity, with its phrases or entries in each language."""

    name: str
    where: str
    settings: Object = field(default_factory=dict)
    items: dict[str, list[tuple[str, Object]]] = field(default_factory=dict)


def is_agent(folder: Folder) -> bool:
    intents = [name for name in folder.names if name.parts[0] == "intents"]
    has_phrases = (_ES_LIST.match(name.stem) or "trainingPhrases" in name.parts for name in intents)
    return bool(intents) and (_AGENT in folder.files or any(has_phrases))


def read_agent(folder: Folder, project: Project, language: str | None) -> None:
    where, agent = _settings(folder, _AGENT) if _AGENT in folder.files else (project.path, {})
    default = optional(agent, "defaultLanguageCode", str, where).lower()
    default = default or optional(agent, "language", str, where).lower()
    intents = _definitions(folder, ("intents",), default)
    languages = _choose_languages(intents, language, default, project)

    # Follow-up intents can have fallbacks of their own. All show what to turn away.
    fallbacks = [
        intent
        for intent in intents
        if intent.settings.get("fallbackIntent") or intent.settings.get("isFallback")
    ]
    fallbacks.sort(key=lambda intent: bool(intent.settings.get("contexts")))
    for intent in intents:
        phrases = [phrase for each in languages for phrase in intent.items.get(each, [])]
        is_fallback = intent in fallbacks
        if is_fallback and phrases:
            project.none_label = fallbacks[0].name
        elif not is_fallback and not phrases:
            project.skip("intents without examples", intent.name)
        _add_intent(intent, fallbacks[0].name if is_fallback else intent.name, phrases, project)

    for entity in _definitions(folder, ("entities", "entityTypes"), default):
        entries = [entry for each in languages for entry in entity.items.get(each, [])]
        _add_entity(entity, entries, project)
    for name in folder.names:
        if name.parts[0] in _UNUSED_FOLDERS:
            project.skip(_UNUSED_FOLDERS[name.parts[0]])


def _settings(folder: Folder, name: PurePosixPath) -> tuple[str, Object]:
    file = folder.file(name)
    return str(file.path), expect(json_document(file), dict, str(file.path), "the content")


def _definitions(folder: Folder, tops: tuple[str, ...], default: str) -> list[_Definition]:
    found: dict[str, _Definition] = {}
    for name in folder.names:
        if name.parts[0] not in tops or name.suffix != ".json":
            continue
        es_list = _ES_LIST.fullmatch(name.stem) if len(name.parts) == 2 else None
        owner = es_list["owner"] if es_list else name.parts[1] if name.parts[2:] else name.stem
        file = folder.file(name)
        where, content = str(file.path), json_document(file)
        if es_list and isinstance(content, dict):  # Settings whose name only looks like a list's.
            es_list, owner = None, name.stem
        definition = found.setdefault(owner, _Definition(owner, where))
        if es_list:
            definition.items[es_list["language"].lower()] = numbered(content, where, "item")
            continue
        fields = expect(content, dict, where, "the content")
        if len(name.parts) == 4:  # As in intents/NAME/trainingPhrases/en.json.
            if name.parts[2] in ("trainingPhrases", "entities"):
                items = optional(fields, name.parts[2], list, where)
                definition.items[name.stem.lower()] = numbered(items, where, "item")
            continue
        definition.where, definition.settings = where, fields
        title = optional(fields, "name" if len(name.parts) == 2 else "displayName", str, where)
        definition.name = title or owner
        # Agents from before Dialogflow had languages hold their phrases and entries here.
        if inline := fields.get("userSays") or fields.get("entries"):
            definition.items[default] = numbered(inline, where, "item")
    return list(found.values())


def _choose_languages(
    intents: list[_Definition], asked: str | None, default: str, project: Project
) -> list[str]:
    present = sorted({code for intent in intents for code, items in intent.items.items() if items})
    if asked == ALL_LANGUAGES or (not asked and default not in present):
        return present
    chosen = (asked or default).lower()
    # A locale such as en-gb holds only what it adds to its language.
    languages = [code for code in present if code in (chosen, chosen.partition("-")[0])]
    if not languages:
        raise ValueError(
            f"{project.path}: there are no phrases in the language {show(asked)}. "
            f"Choose from {listing([*present, ALL_LANGUAGES])}."
        )
    for code in present:
        if code not in languages and not asked:
            project.skip("other languages, which language= or --language chooses", code)
    return languages


def _add_intent(
    intent: _Definition, label: str, phrases: list[tuple[str, Object]], project: Project
) -> None:
    settings, where = intent.settings, intent.where
    for part in ("responses", "contexts", "events"):
        if settings.get(part):
            project.skip(part)
    parameters = numbered(optional(settings, "parameters", list, where), where, "parameter")
    entities = {
        required(fields, "id", str, place): optional(fields, "entityType", str, place)
        for place, fields in parameters
    }
    for place, phrase in phrases:
        if phrase.get("isTemplate"):  # It has an entity's name in place of words.
            project.skip("templates of the intents", intent.name)
        else:
            project.add_chunks(place, label, _chunks(phrase, place, entities))


def _chunks(phrase: Object, where: str, entities: dict[str, str]) -> Iterator[Chunk]:
    is_cx = "parts" in phrase
    parts = required(phrase, "parts" if is_cx else "data", list, where)
    for place, part in numbered(parts, where, "part"):
        name = optional(part, "parameterId", str, place) or optional(part, "alias", str, place)
        entity = (optional(part, "meta", str, place) or entities.get(name, "")).removeprefix("@")
        name = "" if entity == _NO_SLOT else name or entity.removeprefix("sys.")
        # CX writes protocol buffers' JSON, which leaves an empty text out.
        yield (optional if is_cx else required)(part, "text", str, place), name, entity


def _add_entity(entity: _Definition, entries: list[tuple[str, Object]], project: Project) -> None:
    if entity.settings.get("isRegexp") or entity.settings.get("kind") == "KIND_REGEXP":
        project.skip("regexes", entity.name)
    elif not project.has_entity(entity.name):
        project.skip("entities that no example has", entity.name)
    else:
        for where, entry in entries:
            value = required(entry, "value", str, where)
            if _REFERENCE.search(value):
                project.skip("composite entities", entity.name)
            else:
                project.add_entry(where, entity.name, value, texts(entry, "synonyms", where))
