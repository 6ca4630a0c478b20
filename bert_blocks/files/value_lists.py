"""A file of slots' values and their synonyms: a table, or a project that has such lists."""

from bert_blocks.files import label_cells
from bert_blocks.files.columns import Columns
from bert_blocks.files.formats import open_records
from bert_blocks.files.projects.project import Project
from bert_blocks.files.records import Record, spelling
from bert_blocks.files.values import as_label, as_text, as_texts, is_blank, unpack

_SLOT, _VALUE, _SYNONYMS = ("slot", "entity"), ("value",), ("synonyms", "synonym")


def add_lists(path: str, encoding: str | None, language: str | None, project: Project) -> None:
    named = [*_SLOT, *_VALUE, *_SYNONYMS]
    opened = open_records(path, named, encoding, language=language)
    if isinstance(opened, Project):
        project.add_lists_of(opened)
        return
    for record in opened:
        slot, value, synonyms = (
            next((name for name in names if name in map(spelling, record.names)), None)
            for names in (_SLOT, _VALUE, _SYNONYMS)
        )
        if not slot or not value:
            raise Columns(record.where, record.names).error(
                "a table of lists needs the columns slot and value, and may have synonyms",
                "Write a row for each value, such as: city, New York, NYC|the Big Apple",
            )
        name, canonical = (
            as_label(record, slot, record[slot]),
            as_text(record, value, record[value]),
        )
        if is_blank(canonical):
            raise record.error(value, "is empty. Fill it in, or remove the row")
        spellings = _spellings(record, synonyms) if synonyms else []
        project.add_entry(record.where, name, canonical, spellings)


def _spellings(record: Record, column: str) -> list[str]:
    spellings = as_texts(record, [column])
    if len(spellings) != 1 or isinstance(unpack(record[column]), list):
        return spellings
    # With bars between them, synonyms may have commas, as "Washington, D.C." does.
    return spellings[0].split("|") if "|" in spellings[0] else label_cells.split(spellings[0])
