"""Picks the reader for a project."""

from pathlib import Path
from typing import Any

from bert_blocks.files.decoding import TextFile
from bert_blocks.files.projects import dialogflow, patterns, rasa, snips
from bert_blocks.files.projects.folders import open_folder
from bert_blocks.files.projects.project import Project

SUFFIXES = (*rasa.YAML_SUFFIXES, ".zip")
_JSON_FORMATS = [
    (rasa.is_rasa_json, rasa.read_json),
    (snips.is_data_set, snips.read_data_set),
    (snips.is_benchmark, snips.read_benchmark),
    (patterns.has_patterns, patterns.read_patterns),
]


def json_project(document: Any, path: str) -> Project | None:
    """The project that a JSON document holds, if it is in one of the tools' formats."""
    for is_in_format, read in _JSON_FORMATS:
        if is_in_format(document):
            read(document, path, project := Project(path))
            return project
    return None


def open_project(path: Path, suffix: str, encoding: str | None, language: str | None) -> Project:
    """Reads a folder, or a file with one of the `SUFFIXES`."""
    project = Project(str(path))
    if suffix in rasa.YAML_SUFFIXES and not path.is_dir():
        rasa.read_yaml_file(TextFile.detect(path, encoding), project)
        return project
    with open_folder(path, encoding) as folder:
        if dialogflow.is_agent(folder):
            dialogflow.read_agent(folder, project, language)
            return project
        if rasa.read_folder(folder, project):
            return project
    lack = "holds neither a Rasa project with NLU data nor a Dialogflow agent"
    rasa_hint = "Rasa's must be YAML or JSON, not Markdown, and below data/ if there is that folder"
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder that {lack}. Give a file of examples. {rasa_hint}."
        )
    raise ValueError(
        f"{path}: the zip {lack}. Unzip it, and give a file of examples. {rasa_hint}. "
        "From Dialogflow CX, export the agent as a JSON package."
    )
