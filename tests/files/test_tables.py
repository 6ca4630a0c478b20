import csv
import datetime
import re
import zipfile

import openpyxl
import pytest

from bert_blocks.files import decoding
from bert_blocks.files.examples import Examples
from bert_blocks.reading import iter_inputs, read_examples

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = 'text,label\n"Café, ""noir""\nagain",good\nNA,null\nIt’s dull,good\n'
EXPECTED = Examples(
    ['Café, "noir"\nagain', "NA", "It’s dull"],
    ["good", "null", "good"],
    ["good", "null"],
    "classification",
)
SEMICOLONS = re.sub(",(?! )", ";", CLEAN)
TABS = SEMICOLONS.replace(";", "\t")
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
VARIANTS = {
    "clean.csv": CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.csv": TABS,
    "tabs.tsv": TABS,
    "excel.txt": TABS.encode("utf-16"),
    "blank-rows.csv": "\n" + CLEAN.replace("good\n", "good\n\n,\n"),
    "header-case.CSV": CLEAN.replace("text,label", " Text , LABEL"),
    "spaces.csv": CLEAN.replace(",good", ", good\xa0"),
    "trailing-comma.csv": re.sub("(label|good|null)", r"\1,", CLEAN),
    **{f"{name}.csv": CLEAN.encode(name) for name in ENCODINGS},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_ordinary_variants_read_like_the_clean_file(write, name):
    path = write(name, VARIANTS[name])
    assert read_examples(path) == EXPECTED
    assert list(iter_inputs(path)) == EXPECTED.inputs


@pytest.mark.parametrize("title", ["Films\n", "Review,\n\n", "Films, March\nBy: us\n"])
def test_a_title_is_skipped_and_announced(write, title):
    with pytest.warns(UserWarning, match="Skipped the title"):
        assert read_examples(write("a.csv", title + CLEAN)) == EXPECTED


def test_windows_1252_is_found_on_the_last_line(write):
    path = write("a.csv", ("text\n" + "plain text\n" * 9000 + "“café”\n").encode("cp1252"))
    with pytest.warns(UserWarning, match="read as cp1252"):
        assert read_examples(path).inputs[-1] == "“café”"


@pytest.mark.parametrize("text", ["„groß“", "süß…", "déjà vu", "«\xa0café\xa0»", "groß…", "CAFÉ…"])
def test_a_named_encoding_reads_what_is_too_short_to_detect(write, text):
    assert read_examples(write("a.txt", text.encode("cp1252")), encoding="cp1252").inputs == [text]


@pytest.mark.parametrize("text", ["„groß“", "ߒߞߏ", "kɔ", "są", "a頻"])
def test_rare_utf8_stays_utf8(write, text):
    assert read_examples(write("a.txt", text)).inputs == [text]


def test_a_stray_byte_among_the_first_accents_is_refused(write):
    with pytest.raises(ValueError, match=r"line 3: this is not utf-8 text.*0xE9 in 'caf\ufffd'"):
        read_examples(write("a.csv", "text\ncafé\n".encode() + b"caf\xe9\n"))


def test_a_detected_code_page_is_announced_and_a_named_one_is_not(write):
    path = write("a.csv", "text,label\nвсё очень хорошо,1\n".encode("cp1251"))
    with pytest.warns(UserWarning, match=r"as in 'всё очень хорошо,1'.*give its encoding"):
        assert read_examples(path) == read_examples(path, encoding="cp1251")
    assert read_examples(path, encoding="cp1251").inputs == ["всё очень хорошо"]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Great" is the word', 'a 5" disk'],
        ['"opens here', "between", 'closes here"'],
        ['"never closed', "plain"],
        ['"Hello"', 'she said "no" twice'],
    ],
)
def test_bare_quotes_in_tsv_are_text(write, texts):
    path = write("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read_examples(path).inputs == texts


def test_a_long_cell_leaves_the_global_limit_alone(write):
    limit = csv.field_size_limit()
    inputs = iter_inputs(write("a.csv", f"text,label\n{'a' * 500_000},1\nb,0\n"))
    assert next(inputs) == "a" * 500_000
    assert csv.field_size_limit() == limit < 500_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,label\n"a\nb",1\nc, d,1\n', r"a\.csv, line 4: the row has more cells"),
        ("text\nHello, world\n", "line 2: the row has more cells"),
        ('text,label\na,1\n"b,1\nc,0\n', "line 3: a quoted cell does not end"),
        ("text,label\na,1\nb\n", "line 3: column 'label' is missing"),
        ("text,label\na,1\nb, \n", "line 3: column 'label' is empty"),
        ("text,label\na,1\ntext,label\n", "line 3: the header is repeated"),
        ("text,label,Label\na,1,0\n", "occurs twice"),
        ("a fine film,1\ndull,0\n", "line 1: .*add a header row"),
        ("title,body,label\na,b,1\n", "'title', 'body', 'label'.*--text"),
        ("text,topic,sentiment\na,b,c\n", "'text', 'topic', 'sentiment'.*--label"),
        ("text,label\n", "no examples"),
        ("text,label\na\0,1\n", "line 2: there is a NUL"),
        (("text\n" + "café\n" * 20_000).encode() + b"caf\xe9\n", "line 20002: this is not utf-8"),
        ("text\nab\n".encode("utf-16")[:-1], "not utf-16"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_name_the_place_and_cause(write, content, message):
    with pytest.raises(ValueError, match=message):
        read_examples(write("a.csv", content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,good\nb,Good.\n", "line 3: 'Good.' and 'good'"),
        ("text,label\na,1\nb,n/a\nc,0\n", "line 3: most labels are numbers"),
        ("text,score\na,1.5\nTotal,1.5\n", "line 3 .*totals"),
        ("text,label\na,1\n,0\n", "line 3: the text is empty"),
        (",id,text,mood\n0,7,a,glad\n1,8,b,sad\n", "taken from 'mood'"),
    ],
)
def test_doubtful_rows_are_kept_and_announced(write, content, message):
    with pytest.warns(UserWarning, match=message):
        assert len(read_examples(write("a.csv", content)).targets) == content.count("\n") - 1


def test_columns_by_name(write):
    path = write("a.csv", "Frage;Antwort;Note\na;b;1,5\n")
    examples = read_examples(path, text=("antwort", "frage"), label="note")
    assert examples == Examples([("b", "a")], [1.5], None, "regression")
    with pytest.raises(ValueError, match=r"no column 'grade'.*'Frage', 'Antwort', 'Note'"):
        read_examples(path, text="frage", label="grade")


def workbook(tmp_path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    return tmp_path / "a.xlsx"


def test_xlsx(tmp_path):
    rows = [[], [None, "Text", "Label"], [None, "NA", 1.0], [], [None, 1984, " 0"]]
    with pytest.warns(UserWarning, match="skipped 'notes'"):
        examples = read_examples(workbook(tmp_path, notes=[["Read me"]], data=rows))
    assert examples == Examples(["NA", "1984"], ["1", "0"], ["0", "1"], "classification")


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("#N/A", "spreadsheet error"), ("=1+1", "formula"), (datetime.date(2024, 1, 2), "date")],
)
def test_a_bad_xlsx_cell_matters_only_in_a_column_that_is_read(tmp_path, cell, cause):
    path = workbook(tmp_path, data=[["text", "label"], ["a", cell]])
    with pytest.raises(ValueError, match=f"sheet 'data', row 2: column 'label' .*{cause}"):
        read_examples(path)
    assert list(iter_inputs(path)) == ["a"]


def test_xlsx_refusals(tmp_path, write, monkeypatch):
    rows = [["text"], ["a"]]
    with pytest.raises(ValueError, match="'train', 'test'"):
        read_examples(workbook(tmp_path, train=rows, test=rows))
    with pytest.raises(ValueError, match="not a readable xlsx"):
        read_examples(write("b.xlsx", "text\na\n"))
    with zipfile.ZipFile(tmp_path / "c.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 20_000)
    monkeypatch.setattr(decoding, "MAX_BYTES", 10_000)
    with pytest.raises(ValueError, match="unzipped workbook is 20,000 bytes"):
        read_examples(tmp_path / "c.xlsx")
