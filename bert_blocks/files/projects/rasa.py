"""Rasa's training data: YAML, the older JSON, and a project's folder of either."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from bert_blocks.files.decoding import TextFile
from bert_blocks.files.json_text import json_document
from bert_blocks.files.markup import Slot, slot_name, unmark
from bert_blocks.files.offsets import read_spans
from bert_blocks.files.projects.fields import (
    Object,
    Scalar,
    expect,
    numbered,
    optional,
    required,
    texts,
)
from bert_blocks.files.projects.folders import Folder
from bert_blocks.files.projects.project import Project
from bert_blocks.files.records import Record

YAML_SUFFIXES = (".yml", ".yaml")
_JSON_KEY = "rasa_nlu_data"
_HEAD = 4096  # The bytes at a file's start that show whether it is Rasa's JSON or Markdown.
_NLU_KEY = re.compile(r"""\bnlu["']?\s*:""")
_TOP_KEY = re.compile(r"(\w+):")
_DIALOGUE_KEYS = ("stories", "rules", "responses", "flows")
# What Rasa writes or keeps for testing, which must not be trained on.
_TEST_FOLDERS = {"tests", "train_test_split", "results"}


def is_rasa_json(document: object) -> bool:
    return isinstance(document, dict) and _JSON_KEY in document


def read_yaml_file(file: TextFile, project: Project) -> None:
    if not _add_yaml(file, project):
        raise ValueError(
            f"{file.path}: a YAML file is read as Rasa's training data, but this one has no "
            "`nlu` key. Give the file that has the examples, or the project's folder."
        )


def read_folder(folder: Folder, project: Project) -> bool:
    """Reads what `rasa train` would, which is all below `data` if there is such a folder.

    Returns whether there was any NLU data.
    """
    names = [name for name in folder.names if _may_hold_examples(folder, name)]
    read = [name for name in names if name.parts[0] == "data"]
    read = read or [name for name in names if name.parts[0] not in _TEST_FOLDERS]
    found = False
    for name in read:
        file = folder.file(name)
        if name.suffix.lower() in YAML_SUFFIXES:
            # Files without examples are not parsed, so that what is unused cannot be at fault.
            if any(map(_NLU_KEY.search, file)) and _add_yaml(file, project):
                found = True
            else:
                _skip_yaml(file, name, project)
        elif is_rasa_json(document := json_document(file)):
            read_json(document, str(file.path), project)
            found = True
    older = [name for name in folder.names if _is_of_rasa_1(folder, name)]
    for name in sorted({*names, *older} - set(read)):
        project.skip("files", str(name))
    return found


def _may_hold_examples(folder: Folder, name: PurePosixPath) -> bool:
    """A project's other JSON, such as a knowledge base, is not parsed, so it cannot be at fault."""
    if name.suffix.lower() != ".json":
        return name.suffix.lower() in YAML_SUFFIXES
    return _JSON_KEY.encode() in _head(folder, name)


def _is_of_rasa_1(folder: Folder, name: PurePosixPath) -> bool:
    """Whether a file may hold examples in Markdown, or a list of values as plain text."""
    if name.parts[0] == "data":
        return name.suffix in (".md", ".txt")
    return name.suffix == ".md" and b"## intent:" in _head(folder, name)


def _head(folder: Folder, name: PurePosixPath) -> bytes:
    with folder.files[name].open("rb") as stream:
        return stream.read(_HEAD)


def _skip_yaml(file: TextFile, name: PurePosixPath, project: Project) -> None:
    """Notes a file without examples: by its sections if it has only dialogue, or else by name."""
    keys = [key[1] for key in map(_TOP_KEY.match, file) if key and key[1] != "version"]
    if keys and set(keys) <= set(_DIALOGUE_KEYS):
        for key in keys:
            project.skip(key)
    else:
        project.skip("files", str(name))


def _add_yaml(file: TextFile, project: Project) -> bool:
    """Adds a file's NLU data, and returns whether it has any."""
    # PyYAML is imported late: running a .tflite file on other data must not need it.
    from bert_blocks.files.projects.yaml_files import yaml_documents

    mappings = (each for each in yaml_documents(file) if isinstance(each, dict))
    documents = [expect(each, dict, str(file.path), "the content") for each in mappings]
    keys = [str(key) for document in documents for key in document if key != "version"]
    if "nlu" not in keys:
        return False
    for key in keys:
        if key in _DIALOGUE_KEYS:
            project.skip(key)
        elif key != "nlu":
            project.skip("sections", key)
    for document in documents:
        where = _place(file, next((key for key in document if key == "nlu"), None))
        for item in optional(document, "nlu", list, where):
            _add_item(expect(item, dict, _place(file, item, where), "this item"), file, project)
    return True


def _add_item(item: Object, file: TextFile, project: Project) -> None:
    where = _place(file, item)
    kind = next((key for key in ("intent", "synonym", "lookup", "regex") if key in item), None)
    if kind is None:
        raise ValueError(
            f"{where}: an item of `nlu` must start with intent, synonym, lookup or regex."
        )
    if not (name := str(required(item, kind, str, where)).strip()):
        raise ValueError(f"{where}: this {kind} has no name. Give it one.")
    for key in item:
        if key not in (kind, "examples"):
            project.skip("fields", str(key))
    if kind == "regex":
        project.skip("regexes", name)
        return
    examples = list(_examples(item.get("examples", ""), file, project, where))
    if kind == "synonym":
        project.add_synonyms(where, name, (text for _, text in examples))
    elif kind == "lookup":
        project.add_list(where, name, (text for _, text in examples))
    elif not examples:
        project.skip("intents without examples", name)
    else:
        for place, marked in examples:
            text, slots = unmark(marked, place, trusted=True, may_have_code=False)
            project.add_example(place, text, name, slots)


def _examples(
    block: object, file: TextFile, project: Project, where: str
) -> Iterator[tuple[str, str]]:
    """Each example after its place, from lines that start with a dash or from a YAML list."""
    if isinstance(block, list):
        for item in block:
            place = _place(file, item, where)
            if isinstance(item, dict) and "metadata" in item:
                project.skip("fields", "metadata")
            is_object = isinstance(item, dict) and "text" in item
            text = expect(item["text"] if is_object else item, str, place, "this example")
            if text.strip():
                yield place, text.strip()
    elif block:
        lines = expect(block, str, where, "`examples`")
        assert isinstance(lines, Scalar)
        if lines.style == ">" and " - " in lines:
            raise ValueError(f"{where}: `>` joins the examples into one line. Write `|` instead.")
        for number, line in enumerate(map(str.strip, lines.split("\n")), 1):
            place = f"{file.path}, line {lines.line + (number if lines.style == '|' else 0)}"
            if line.startswith("-") and line[1:]:
                yield place, line[1:].strip()
            elif line and not line.startswith(("-", "#")):  # Rasa skips these too.
                project.skip("lines without a dash", place.rpartition("/")[2])


def _place(file: TextFile, value: object, otherwise: str | None = None) -> str:
    """The file and line at which a value starts."""
    while isinstance(value, dict | list):
        value = next(iter(value), None)
    if isinstance(value, Scalar):
        return f"{file.path}, line {value.line}"
    return otherwise or str(file.path)


def read_json(document: Object, path: str, project: Project) -> None:
    data = required(document, _JSON_KEY, dict, path)
    examples = [
        example
        for section in ("common_examples", "intent_examples", "entity_examples")
        for example in numbered(optional(data, section, list, path), path, section[:-1])
    ]
    has_intents = any(example.get("intent") for _, example in examples)
    for where, example in examples:
        text = required(example, "text", str, where)
        intent = optional(example, "intent", str, where) or None
        if has_intents and intent is None:
            project.skip("examples without an intent", text)
        else:
            project.add_example(where, text, intent, _json_slots(example, text, where))
    for where, item in numbered(optional(data, "entity_synonyms", list, path), path, "synonym"):
        value = required(item, "value", str, where)
        project.add_synonyms(where, value, texts(item, "synonyms", where))
    for where, item in numbered(optional(data, "lookup_tables", list, path), path, "lookup table"):
        name = required(item, "name", str, where)
        if isinstance(item.get("elements"), str):  # A path, which could name any file.
            project.skip("lists in other files", name)
        else:
            project.add_list(where, name, texts(item, "elements", where))
    for where, item in numbered(optional(data, "regex_features", list, path), path, "regex"):
        project.skip("regexes", optional(item, "name", str, where))


def _json_slots(example: Object, text: str, where: str) -> list[Slot]:
    def checked(entities: list[Object]) -> list[tuple[int, int, str]]:
        return read_spans(Record(where, ["entities"], [entities]), "entities", text)

    entities = numbered(optional(example, "entities", list, where), where, "entity")
    entities = [(place, _with_quote(fields, text)) for place, fields in entities]
    checked([fields for _, fields in entities])  # Refuses spans that overlap.
    slots = []
    for place, fields in entities:
        ((start, end, entity),) = checked([fields])
        name = slot_name(entity, optional(fields, "role", str, place))
        value = optional(fields, "value", str, place) or None
        slots.append(Slot(start, end, name, entity, value, ("groups",) * ("group" in fields)))
    return slots


def _with_quote(entity: Object, text: str) -> Object:
    """Has the offsets checked against the value, where that seems to be a copy of the words.

    Otherwise offsets that are a little off would make the wrong words a synonym of the right ones.
    """
    start, end, value = (entity.get(name) for name in ("start", "end", "value"))
    if not (isinstance(start, int) and isinstance(end, int) and isinstance(value, str)):
        return entity
    is_elsewhere = value in text and text[start:end].casefold() != value.casefold()
    return entity | {"text": value} if is_elsewhere and end - start == len(value) else entity
