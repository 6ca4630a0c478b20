"""CoNLL and CoNLL-U to records: a word and its tags on each line, a blank line after a sentence."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby

from bert_blocks.files.decoding import TextFile
from bert_blocks.files.records import Record, show
from bert_blocks.text.tags import TagScheme, looks_like_tag

# "#" alone is a word in CoNLL-2003, so only "# name = value" is a comment.
_NOT_A_WORD = re.compile(r"\s*-DOCSTART-|# ?\w[\w .]* = ")
_SAMPLE_LINES = 200

_CONLLU_WIDTH = 10
# The universal parts of speech are the tags, unless `label` names another column.
_CONLLU_COLUMNS = {
    "tokens": 1,
    "tags": 3,
    "lemma": 2,
    "upos": 3,
    "xpos": 4,
    "feats": 5,
    "deprel": 7,
}
# 2-3 spells the words 2 and 3 as they were written, and 2.1 is a word that was left unsaid.
_CONLLU_NOT_A_WORD = re.compile(r"\s*(#|\d+[-.]\d+\s)")


def _split_columns(line: str) -> list[str]:
    line = line.strip(" \t\n")
    # str.split would also cut a word at a no-break space.
    return re.split(r" *\t[ \t]*" if "\t" in line else " +", line)


def _rows(head: list[str]) -> list[list[str]]:
    return [_split_columns(line) for line in head if line.strip() and not _NOT_A_WORD.match(line)]


def _has_entity_tags(rows: list[list[str]], column: int = -1) -> bool:
    # Most rows are enough, so that a file with a few broken ones is still read as CoNLL, and they
    # are reported.
    tagged = sum(len(row) > 1 and _is_tag(row[column]) for row in rows)
    return tagged > max(1, len(rows) / 2)


@lru_cache(maxsize=1024)
def _is_tag(cell: str) -> bool:
    return " " not in cell and looks_like_tag(cell)


def _has_scheme(rows: list[list[str]]) -> bool:
    """Whether the tags make a scheme together, though none shows it alone: B, M, E, S or b-loc."""
    if len({len(row) for row in rows}) != 1 or len(rows[0]) < 2:
        return False
    if any(" " in cell for row in rows for cell in (row[0], row[-1])):
        return False
    try:
        scheme = TagScheme(row[-1] for row in rows)
    except ValueError:
        return False
    return not scheme.is_plain and len({tag.role for tag in scheme.tags.values()}) > 2


def _has_tags_first(rows: list[list[str]]) -> bool:
    # A first column of only "O" is no sign of tags, since that word starts Portuguese sentences.
    typed = any(row[0] != "O" and _is_tag(row[0]) for row in rows)
    two_columns = all(len(row) == 2 for row in rows)
    return (typed or two_columns) and _has_entity_tags(rows, 0) and not _has_entity_tags(rows)


def looks_like_conll(file: TextFile, has_tags: bool) -> bool:
    head = file.head(_SAMPLE_LINES)
    rows = _rows(head)
    if _has_entity_tags(rows) or _has_tags_first(rows) or _has_scheme(rows):
        return True
    if head and head[0].startswith("-DOCSTART-"):
        return True
    # Other tags, such as parts of speech, show only in the shape: even columns, in blocks.
    even = len({len(row) for row in rows}) == 1
    blocks = [len(list(lines)) for blank, lines in groupby(head, str.isspace) if not blank]
    return has_tags and even and len(blocks) > 1 and max(blocks) > 1


def conll_records(file: TextFile) -> Iterator[Record]:
    sample = _rows(file.head(_SAMPLE_LINES))
    tags_first = _has_tags_first(sample)
    # In a file of tags such as B-PER, a tag of another form is an error. Bare B, M, E and S have
    # no form to check.
    is_spelt_out = not _has_scheme(sample) or any(
        row[-1] != "O" and _is_tag(row[-1]) for row in sample
    )
    entities = tags_first or (_has_entity_tags(sample) and is_spelt_out)
    widths = [len(row) for row in sample]
    width = max(widths, key=widths.count, default=0)
    if tags_first and width > 2:
        raise ValueError(
            f"{file.path}: the tags come first, and any of {width - 1} columns could hold the "
            "words. Write the word first and its tag last."
        )

    names = ("tokens", "tags") if width > 1 else ("tokens",)
    for lines in _sentences(file, _NOT_A_WORD):
        words, tags, first = [], [], lines[0][0]
        for number, line in lines:
            row = _split_columns(line)[:: -1 if tags_first else 1]
            if len(row) != width:
                raise ValueError(
                    f"{file.path}, line {number}: {show(line.strip())} has {len(row)} columns, "
                    f"and other lines have {width}. Give each line a word and its tag."
                )
            if entities and not _is_tag(row[-1]):
                raise ValueError(
                    f"{file.path}, line {number}: {show(row[-1])} is not an entity tag like the "
                    "others. Write O, or a prefix and a type such as B-PER."
                )
            words.append(row[0])
            tags.append(row[-1])
        if len(words) > 2 and words == [str(i + 1) for i in range(len(words))] and width > 2:
            raise ValueError(
                f"{file.path}, line {first}: the first column numbers the words. Remove it, so "
                "that the word comes first and its tag last."
            )
        yield Record(f"{file.path}, line {first}", names, (words, tags))


def looks_like_conllu(file: TextFile) -> bool:
    lines = [
        line
        for line in file.head(_SAMPLE_LINES)
        if line.strip() and not _CONLLU_NOT_A_WORD.match(line)
    ]
    rows = list(map(_split_columns, lines))
    fits = [
        len(row) == _CONLLU_WIDTH and re.fullmatch(r"\d+ (\d+|_)", f"{row[0]} {row[6]}")
        for row in rows
    ]
    return bool(rows) and all(fits) and rows[0][0] == "1"


def conllu_records(file: TextFile) -> Iterator[Record]:
    for lines in _sentences(file, _CONLLU_NOT_A_WORD):
        rows = [_split_columns(line) for _, line in lines]
        for word, ((number, line), row) in enumerate(zip(lines, rows, strict=True), 1):
            if len(row) != _CONLLU_WIDTH or row[0] != str(word):
                raise ValueError(
                    f"{file.path}, line {number}: expected word {word} in {_CONLLU_WIDTH} "
                    f"columns, found {show(line.strip())}. Separate the columns with tabs, and "
                    "the sentences with a blank line."
                )
        fields: dict[str, list[str] | None] = {
            name: [row[column] for row in rows] for name, column in _CONLLU_COLUMNS.items()
        }
        if fields["tags"] == ["_"] * len(rows):
            fields["tags"] = None
        yield Record(f"{file.path}, line {lines[0][0]}", fields, fields.values())


def _sentences(file: TextFile, not_a_word: re.Pattern[str]) -> Iterator[list[tuple[int, str]]]:
    """Yields each sentence as the numbered lines that hold its words."""
    for is_blank, block in groupby(enumerate(file, 1), key=lambda line: not line[1].strip()):
        if not is_blank and (lines := [each for each in block if not not_a_word.match(each[1])]):
            yield lines
