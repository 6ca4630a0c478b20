"""The JSON of chatbot tutorials: {"intents": [{"tag": ..., "patterns": [...]}]}."""

from bert_blocks.files.projects.fields import Object, numbered, required, texts
from bert_blocks.files.projects.project import Project

# Tutorials differ in what they call the two fields.
_NAMES = ("tag", "intent", "name")
_EXAMPLES = ("patterns", "pattern", "examples", "utterances", "text")


def has_patterns(document: object) -> bool:
    if isinstance(document, list):  # Without "intents", only the usual names tell it from a table.
        return any(isinstance(x, dict) and {"tag", "patterns"} <= x.keys() for x in document[:1])
    intents = document.get("intents") if isinstance(document, dict) else None
    return isinstance(intents, list) and any(
        isinstance(intent, dict) and intent.keys() & _NAMES and intent.keys() & _EXAMPLES
        for intent in intents
    )


def read_patterns(document: Object | list[object], path: str, project: Project) -> None:
    project.may_have_markup = True
    intents = document["intents"] if isinstance(document, dict) else document
    for where, intent in numbered(intents, path, "intent"):
        name_field, field = (
            next((name for name in names if name in intent), names[0])
            for names in (_NAMES, _EXAMPLES)
        )
        name = required(intent, name_field, str, where)
        is_single = isinstance(intent.get(field), str)
        patterns = [intent[field]] if is_single else texts(intent, field, where)
        if not any(map(str.strip, patterns)):
            project.skip("intents without examples", name)
        for number, pattern in enumerate(patterns, 1):
            project.add_example(f"{where}, pattern {number}", pattern, name, [])
        for other, value in intent.items():
            if other not in (name_field, field) and value not in (None, "", [], [""]):
                project.skip("fields", other)
