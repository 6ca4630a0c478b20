"""What labelling tools, pandas and other programs write. The files in cases/ are model-written."""

import csv
import io
import json
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bert_blocks.files.examples import Examples
from bert_blocks.reading import iter_inputs, iter_rows, read_examples

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CASES = Path(__file__).parent / "cases"
TEXTS = ["Parcel came early", "Box was crushed", "Driver was polite", "Still waiting"]
LABELS = ["praise", "complaint"] * 2
FOUR = Examples(TEXTS, LABELS, ["complaint", "praise"], "classification")

quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize(
    "name", ["fasttext.txt", "columns.json", "pandas.json", "label_studio_choices.json"]
)
def test_four_labelled_texts(name):
    assert read_examples(CASES / name) == FOUR
    assert list(iter_inputs(CASES / name)) == TEXTS


@pytest.mark.parametrize(
    ("name", "text", "label", "targets"),
    [
        ("no_header.txt", "column 2", "column 1", LABELS),
        ("no_header.csv", "column 2", "column 1", ["2", "1"] * 2),
        ("unnamed_columns.csv", "v2", "v1", LABELS),
    ],
)
def test_columns_without_usual_names(name, text, label, targets):
    with pytest.warns(UserWarning, match=f"text from '{text}' and the label from '{label}'"):
        examples = read_examples(CASES / name)
    assert (examples.inputs, examples.targets) == (TEXTS, targets)
    assert read_examples(CASES / name, text=text, label=label) == examples
    assert list(iter_inputs(CASES / name, text=text)) == TEXTS


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.csv", {"header": False, "index": False}),
        ("a.csv", {"header": False, "sep": ";"}),
        ("a.csv", {}),
        ("a.tsv", {"header": False, "sep": "\t"}),
        ("a.txt", {"header": False, "index": False, "sep": "\t"}),
    ],
)
def test_unnamed_frames(write, name, options):
    texts = ["Early, dry, whole", *TEXTS[1:]]
    path = write(name, pd.DataFrame(zip(texts, ["1", "0"] * 2, strict=True)).to_csv(**options))
    with pytest.warns(UserWarning, match="no column has a usual name"):
        examples = read_examples(path)
    assert (examples.inputs, examples.targets) == (texts, ["1", "0"] * 2)


@pytest.mark.parametrize("label", ["positive", "question", "comment", "score"])
@pytest.mark.parametrize(("name", "form"), [("a.csv", "{0},{1}\n"), ("a.txt", "{1}\t{0}\n")])
def test_a_label_that_is_a_usual_column_name_makes_no_header(write, name, form, label):
    labels = [label, "other"] * 2
    content = "".join(map(form.format, TEXTS, [f"{label} ", *labels[1:]]))
    with pytest.warns(UserWarning, match="is read as an example, not a header"):
        examples = read_examples(write(name, content))
    assert (examples.inputs, examples.targets) == (TEXTS, labels)


def test_a_header_whose_name_recurs_stays_a_header(write):
    examples = read_examples(write("a.csv", "text,kind\ntext,a\nmore,b\n"), label="kind")
    assert (examples.inputs, examples.targets) == (["text", "more"], ["a", "b"])


@pytest.mark.parametrize(
    "content",
    [
        "1,A title,Its body\n2,New title,Some text\n1,Old title,More text\n",
        "Mood,What did you think?\nglad,It was good\nsad,It was bad\nglad,So good\nsad,So bad\n",
    ],
)
def test_a_doubtful_table_is_settled_by_position(write, content):
    path = write("a.csv", content)
    with pytest.raises(ValueError, match='text="column 2"'):
        read_examples(path)
    examples = read_examples(path, text="column 2", label="column 1")
    assert examples.inputs == [line.split(",")[1] for line in content.splitlines()]


def test_doccano(write):
    assert read_examples(CASES / "doccano.jsonl", task="classification") == FOUR
    with pytest.warns(UserWarning, match="every row has one label"):
        assert read_examples(CASES / "doccano.jsonl").targets == [[name] for name in LABELS]
    with pytest.raises(ValueError, match=r"line 3: .*one label or several"):
        read_examples(CASES / "doccano.csv")
    targets = read_examples(CASES / "doccano.csv", task="multi_label").targets
    assert targets == [["praise"], ["complaint", "damage"], ["complaint"], ["damage"]]
    path = write("a.csv", "text,label\na,C#\nb,C##Java\nc,FOOD#PRICE\n")
    targets = read_examples(path, task="multi_label").targets
    assert targets == [["C#"], ["C#", "Java"], ["FOOD#PRICE"]]
    entity = {"id": 7, "label": "LOC", "start_offset": 3, "end_offset": 8}
    record = {"id": 1, "text": "To Porto", "entities": [entity], "relations": [], "Comments": []}
    assert read_examples(write("a.jsonl", [record])).targets == [[(3, 8, "LOC")]]


def test_codes_are_never_one_number(write):
    with pytest.raises(ValueError, match=r"'1\.1' and '1\.10'"):
        read_examples(CASES / "codes.csv")
    assert read_examples(CASES / "codes.csv", task="classification").labels == ["1.1", "1.10"]
    assert read_examples(write("a.csv", "text,score\na,0.5\nb,0.50\n")).targets == [0.5, 0.5]


def test_stray_quotes_are_announced(write):
    with pytest.warns(UserWarning, match="lines 2 to 4: these look like several rows"):
        assert len(read_examples(CASES / "stray_quotes.csv")) == 2
    with pytest.warns(UserWarning, match="lines 2 to 3"):
        read_examples(write("a.csv", 'id;text\n1;"Opens\n2;closes"\n3;plain\n'))


def test_an_empty_text_keeps_its_row():
    expected = ["Parcel came early", "", "Still waiting"]
    assert list(iter_inputs(CASES / "empty_row.csv")) == expected
    with pytest.warns(UserWarning, match="line 3: the text is empty"):
        assert read_examples(CASES / "empty_row.csv").inputs == expected


def test_fasttext_with_several_labels(write):
    path = write("a.train", "__label__a __label__b One  two\nThree __label__b\nFour\n")
    expected = Examples(
        ["One  two", "Three", "Four"], [["a", "b"], ["b"], []], ["a", "b"], "multi_label"
    )
    assert read_examples(path) == expected


def test_conllu(write):
    examples = read_examples(CASES / "words.conllu")
    assert examples.inputs == [["Dogs", "do", "n't", "sing"]]
    assert examples.targets == [["NOUN", "AUX", "PART", "VERB"]]
    assert read_examples(CASES / "words.conllu", label="xpos").targets == [
        ["NNS", "VBP", "RB", "VB"]
    ]
    content = (CASES / "words.conllu").read_text().rstrip() + "\n"
    unsaid = "# newpar\n" + content + "4.1\tloud\t_\tADV\t_\t_\t_\t_\t_\t_\n"
    assert read_examples(write("a.conll", unsaid)) == examples
    with pytest.raises(ValueError, match="line 8: expected word 5"):
        read_examples(write("a.conllu", content * 2))


@pytest.mark.parametrize(
    "tags",
    [
        "B_LOC I_LOC I_LOC O",
        "LOC-B LOC-I LOC-I O",
        "B-LOC M-LOC E-LOC S-LOC",
        "B-LOC I-LOC L-LOC U-LOC",
        "b-loc i-loc i-loc o",
        "B M E S",
        "B I O O O O",
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.tsv", "a.conll"])
def test_tag_schemes(write, name, tags):
    sentence = "".join(f"word\t{tag}\n" for tag in tags.split())
    assert read_examples(write(name, f"{sentence}\n{sentence}")).targets == [tags.split()] * 2


def label_studio(texts, kind, values):
    """The JSON, JSON-MIN and CSV exports of a project whose one control is named "verdict"."""
    full, flat = [], []
    for number, (text, regions) in enumerate(zip(texts, values, strict=True), 1):
        results = [{"from_name": "verdict", "type": kind, "value": each} for each in regions or ()]
        annotation = {"id": number, "result": results, "was_cancelled": regions is None}
        full.append({"id": number, "data": {"text": text}, "annotations": [annotation]})
        flat.append({"text": text, "id": number})
        if regions is not None:
            flat[-1] |= {"annotator": 1, "annotation_id": number, "created_at": "", "lead_time": 2}
        if regions and kind == "choices":
            names = regions[0]["choices"]
            flat[-1]["verdict"] = names[0] if len(names) == 1 else regions[0]
        elif regions:
            flat[-1]["verdict"] = regions
    table = io.StringIO()
    writer = csv.DictWriter(table, sorted({name for row in flat for name in row}))
    writer.writeheader()
    for row in flat:
        writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    return {"full.json": json.dumps(full), "min.json": json.dumps(flat), "a.csv": table.getvalue()}


@pytest.mark.parametrize("name", ["full.json", "min.json", "a.csv"])
@pytest.mark.parametrize(
    ("kind", "values", "targets"),
    [
        ("choices", [[{"choices": ["a"]}], [{"choices": ["b"]}]], ["a", "b"]),
        ("choices", [[{"choices": ["a", "b"]}], [{"choices": ["c, d"]}]], [["a", "b"], ["c, d"]]),
        ("rating", [[{"rating": 4}], [{"rating": 1}]], ["4", "1"]),
        *(
            (
                "labels",
                [[{"start": at, "end": at + 5, "text": "Porto", "labels": ["LOC"]}], []],
                [[(5, 10, "LOC")], []],
            )
            for at in (5, 6)  # The second counts the emoji as two.
        ),
    ],
)
def test_label_studio(write, name, kind, values, targets):
    texts = ["🙂 to Porto", "Nowhere", "Not done"]
    path = write(name, label_studio(texts, kind, [*values, None])[name])
    with pytest.warns(UserWarning, match="skipped a task that has no|taken from 'verdict'") as seen:
        examples = read_examples(path)
    assert "skipped a task" in str(seen[-1].message)
    assert (examples.inputs, examples.targets) == (texts[:2], targets)
    assert list(iter_inputs(path)) == texts


def test_an_empty_cell_has_no_spans(write):
    path = write("a.csv", 'text,spans\nTo Oslo,"[[3, 7, ""LOC""]]"\nHello,\n')
    assert read_examples(path).targets == [[(3, 7, "LOC")], []]


def test_label_studio_spans():
    assert read_examples(CASES / "label_studio_spans.json").targets == [[(11, 16, "LOC")]]


def test_label_studio_with_several_annotations_or_controls(write):
    def choice(control, name):
        return {"from_name": control, "type": "choices", "value": {"choices": [name]}}

    def read(*annotations, **arguments):
        task = {"data": {"text": "a", "label": "stale"}, "annotations": annotations}
        return read_examples(write("a.json", json.dumps([task])), **arguments).targets

    glad, sad = ({"result": [choice("mood", name)]} for name in ("glad", "sad"))
    with pytest.warns(UserWarning, match="several annotations"):
        assert read(glad, sad) == ["glad", "sad"]
    assert read(glad, {**sad, "ground_truth": True}) == ["sad"]
    both = {"result": [choice("mood", "glad"), choice("topic", "post")]}
    with pytest.raises(ValueError, match="'mood', 'topic' were all annotated"):
        read(both)
    assert read(both, label="topic") == ["post"]


@quick
@given(
    st.lists(
        st.tuples(st.text('ab "\n{[é🙂', min_size=1).filter(str.strip), st.sampled_from("xy")),
        min_size=1,
    ),
    st.sampled_from(["{}", "row {}"]),
    st.sampled_from([None, 1]),
)
def test_what_pandas_writes(write, tmp_path, rows, index, indent):
    names = [index.format(number) for number in range(len(rows), 0, -1)]
    frame = pd.DataFrame(rows, names, ["text", "label"])
    layouts = ["columns", "index", "records", "split", "table"]
    paths = [write(f"{each}.json", frame.to_json(orient=each, indent=indent)) for each in layouts]
    paths.append(write("lists.json", json.dumps(frame.to_dict("list"), indent=indent)))
    frame.to_parquet(tmp_path / "a.parquet")
    for path in [*paths, tmp_path / "a.parquet"]:
        examples = read_examples(path)
        assert list(zip(examples.inputs, examples.targets, strict=True)) == rows, path
    values = write("values.json", frame.to_json(orient="values", indent=indent))
    assert read_examples(values, text="column 1", label="column 2") == examples


def test_one_tagged_sentence_is_not_a_table(write):
    sentence = {"tokens": ["Ann", "left"], "tags": ["B-PER", "O"]}
    for document in (sentence, {name: [value] for name, value in sentence.items()}):
        assert read_examples(write("a.json", json.dumps(document))).inputs == [["Ann", "left"]]


def test_parquet_gives_labels_their_names(tmp_path):
    feature = {"feature": {"names": ["O", "B-PER"], "_type": "ClassLabel"}, "_type": "Sequence"}
    metadata = {"huggingface": json.dumps({"info": {"features": {"ner_tags": feature}}})}
    columns = {"tokens": [["Ann", "left"]], "ner_tags": [[1, 0]], "at": [pd.Timestamp(0)]}
    pq.write_table(pa.table(columns, metadata=metadata), tmp_path / "a.parquet")
    assert read_examples(tmp_path / "a.parquet").targets == [["B-PER", "O"]]


def test_parquet_times_need_no_database_of_zones(tmp_path):
    times = pa.array([60, None], pa.timestamp("ms", "Unknown/Zone"))
    pq.write_table(pa.table({"text": TEXTS[:2], "at": times}), tmp_path / "a.parquet")
    rows = iter_rows(tmp_path / "a.parquet", None, None, None, None, None)
    assert [row.record.cells[1].value for row in rows] == ["1970-01-01 00:00:00.060Z", None]


def test_a_date_may_head_a_column(tmp_path):
    pd.DataFrame({"text": ["Fine"], pd.Timestamp(0): [1]}).to_excel(
        tmp_path / "a.xlsx", index=False
    )
    (row,) = iter_rows(tmp_path / "a.xlsx", None, None, None, None, None)
    assert row.record.names == ("text", "1970-01-01 00:00:00")


def test_parquet_without_pyarrow(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match=r"keras-bert-blocks\[parquet\]"):
        read_examples(write("a.parquet", "PAR1"))
