import copy
import json
import os
import warnings
from pathlib import Path

import openpyxl
import pytest

from bert_blocks.files import decoding
from bert_blocks.files.examples import Examples
from bert_blocks.reading import iter_inputs, read_examples

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CONTEXT = "Zoë 🙂 lives in Oslo."
ANSWERED = Examples(
    [("Where?", CONTEXT), ("Why?", CONTEXT)],
    [[{"text": "Oslo", "start": 15}], []],
    None,
    "question_answering",
)
TAGGED = Examples(
    [["Zoë", "left"], ["#", "1"]],
    [["B-PER", "O"], ["O", "O"]],
    ["O", "B-PER"],
    "token_classification",
)


def labelled(*labels):
    return [{"text": "a", "label": label} for label in labels]


def test_numeric_labels_are_names_sorted_by_value(write):
    examples = read_examples(write("a.jsonl", labelled(10, 2.0, "2.0", -1, "２")))
    assert examples.targets == ["10", "2", "2", "-1", "2"]
    assert (examples.labels, examples.task) == (["-1", "2", "10"], "classification")


def test_accents_in_labels_have_one_spelling(write):
    assert read_examples(write("a.jsonl", labelled("é", "e\u0301"))).labels == ["é"]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [(["1,250", "−0,5", "3"], [1.25, -0.5, 3]), (["1.250", "1e-2"], [1.25, 0.01])],
)
def test_regression(write, cells, numbers):
    examples = read_examples(write("a.csv", "text;score\n" + "".join(f"a;{c}\n" for c in cells)))
    assert (examples.targets, examples.labels, examples.task) == (numbers, None, "regression")


def test_multi_label_layouts_agree(write):
    expected = Examples(["a", "b"], [["art", "war"], []], ["art", "war"], "multi_label")
    records = [{"text": "a", "labels": ["art", "war"]}, {"text": "b", "labels": []}]
    assert read_examples(write("a.jsonl", records)) == expected
    assert read_examples(write("a.json", json.dumps(records, indent=1))) == expected
    assert read_examples(write("a.tsv", "text\tlabels\na\t['art', 'war']\nb\t[]\n")) == expected
    for mark in "|;,":
        path = write("a.tsv", f"text\tlabels\na\tart{mark} war\nb\t\n")
        assert read_examples(path, task="multi_label") == expected
    path = write("a.csv", "text,war,art\na,1,TRUE\nb,0,0.0\n")
    assert read_examples(path, label=["war", "art"]) == expected


def test_the_task_changes_how_a_file_is_read(write):
    path = write("a.csv", "sentence1,sentence2,score\na,b,4\n")
    assert read_examples(path).targets == ["4"]
    assert read_examples(path, task="embedding") == Examples([("a", "b")], [4], None, "embedding")
    assert read_examples(path, task="masked_lm") == Examples([("a", "b")], None, None, "masked_lm")
    assert read_examples(write("b.csv", "anchor,positive\na,b\n"), task="embedding").targets is None


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "a\n\nb, c\n"), ("a.csv", 'id,text,label\n1,a,\n2,"b, c",\n')],
)
def test_unlabelled_files(write, name, content):
    assert read_examples(write(name, content)) == Examples(["a", "b, c"], None, None, "encoder")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "-DOCSTART- X O\n\nZoë N B-PER\nleft V O\n\n\n# S O\n1 C O"),
        ("a.tsv", "# id = 1\r\nZoë\tB-PER\r\nleft\tO\r\n\t\r\n#\tO\r\n1\tO\r\n"),
        ("a.bio", "B-PER\tZoë\nO\tleft\n\nO\t#\nO\t1\n"),
        ("a.txt", "B-PER Zoë\nO left\n\nO #\nO 1\n"),
        ("a.conll", "Zoë  B-PER \nleft O\n\n# O\n1 O\n"),
        (
            "a.jsonl",
            [
                {"text": "ignored", "tokens": words, "ner_tags": tags}
                for words, tags in zip(TAGGED.inputs, TAGGED.targets, strict=True)
            ],
        ),
    ],
)
def test_tagged_words(write, name, content):
    path = write(name, content)
    assert read_examples(path) == TAGGED
    assert list(iter_inputs(path)) == TAGGED.inputs
    assert read_examples(path, task="masked_lm").inputs == ["Zoë left", "# 1"]


def test_parts_of_speech_are_not_confused_with_prose(write):
    task = "token_classification"
    tagged = write("a.txt", "It PRON\nrains VERB\n\nGo VERB\n")
    assert read_examples(tagged, task=task).targets == [["PRON", "VERB"], ["VERB"]]
    prose = write("b.txt", "It rains\nZoë left\n")
    assert list(iter_inputs(prose, task=task)) == ["It rains", "Zoë left"]


def test_character_spans(write):
    spans = [{"start": 15, "end": 19, "label": "LOC"}, [0, 3, "PER"]]
    path = write("a.jsonl", [{"text": " a", "label": []}, {"text": CONTEXT, "label": spans}])
    assert read_examples(path) == Examples(
        [" a", CONTEXT],
        [[], [(0, 3, "PER"), (15, 19, "LOC")]],
        ["O", "B-LOC", "B-PER", "I-LOC", "I-PER"],
        "token_classification",
    )


@pytest.mark.parametrize("task", [None, "token_classification"])
@pytest.mark.parametrize(("gap", "column"), [(",", "spans"), ("\t", "spans"), (",", "label")])
def test_text_under_spans_is_verbatim(write, task, gap, column):
    rows = [
        ("text", column),
        ('"Hi\r\nthere\r\nAnn lives here"', '"[[11, 14, ""PER""]]"'),
        ("  I Ann lives here", '"[[4, 7, ""PER""]]"'),
    ]
    path = write("a.csv", "".join(gap.join(row) + "\r\n" for row in rows))
    examples = read_examples(path, task=task)
    assert examples.inputs == ["Hi\r\nthere\r\nAnn lives here", "  I Ann lives here"]
    assert examples.targets == [[(11, 14, "PER")], [(4, 7, "PER")]]
    if task or column == "spans":
        assert list(iter_inputs(path, task=task)) == examples.inputs


def test_padding_that_the_header_shows_is_not_text(write):
    path = write("a.csv", 'id, text, spans\n1, Ann left, "[[0, 3, ""PER""]]"\n')
    assert read_examples(path).inputs == ["Ann left"]


def test_xlsx_keeps_carriage_returns_only_under_offsets(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["text", "spans"])
    book.active.append(["Hi_x000D_\nAnn", '[[4, 7, "PER"]]'])
    book.save(tmp_path / "a.xlsx")
    assert read_examples(tmp_path / "a.xlsx").inputs == ["Hi\r\nAnn"]
    assert read_examples(tmp_path / "a.xlsx", task="encoder").inputs == ["Hi\nAnn"]


@pytest.mark.parametrize("header", ["question,answer,label", "query,text,score"])
def test_both_halves_of_a_pair_are_read(write, header):
    path = write("a.csv", f"{header}\na,b,1\n")
    assert read_examples(path) == Examples([("a", "b")], ["1"], ["1"], "classification")
    assert list(iter_inputs(path)) == [("a", "b")]


def test_an_answer_is_a_text_or_a_label_as_asked(write):
    path = write("a.csv", "question,answer\na,b\n")
    assert read_examples(path, task="embedding").inputs == [("a", "b")]
    assert read_examples(path, label="answer") == Examples(["a"], ["b"], ["b"], "classification")
    assert read_examples(write("b.csv", "question,passage,answer\na,b,no\n")).targets == ["no"]


@pytest.mark.parametrize("task", [None, "embedding"])
def test_negatives_go_with_their_pair_which_reads_as_released(write, task):
    path = write("a.csv", "anchor,positive,negative_1,negative_2\na,b,c,[1]\nd,e,,\n")
    found = read_examples(path, task=task)
    assert found == Examples([("a", "b"), ("d", "e")], None, None, task or "encoder")
    assert [pair.negatives for pair in copy.deepcopy(found.inputs)] == [("c", "[1]"), ()]
    assert list(iter_inputs(path, task=task)) == [("a", "b"), ("d", "e")]
    lines = (
        '{"query": "a", "passage": "b"}\n{"query": "c", "passage": "d", "negatives": ["e", "f"]}'
    )
    found = read_examples(write("a.jsonl", lines), task=task)
    assert [pair.negatives for pair in found.inputs] == [(), ("e", "f")]


def test_unused_slots_are_announced_unless_the_caller_chose(write):
    path = write("a.jsonl", '{"text": "to Rome", "intent": "go", "slots": [[3, 7, "LOC"]]}')
    expected = Examples(["to Rome"], ["go"], ["go"], "classification")
    with pytest.warns(UserWarning, match="slots in 'slots' are not used.*intent_slots"):
        assert read_examples(path) == expected
    with warnings.catch_warnings(action="error"):
        assert read_examples(path, label="intent") == expected
        assert read_examples(path, task="classification") == expected


@pytest.mark.parametrize("task", [None, "embedding"])
def test_unused_negatives_are_announced(write, task):
    path = write("a.csv", "anchor,positive,negative,score\na,b,c,0.5\n")
    with pytest.warns(UserWarning, match="negatives in 'negative' are not used"):
        examples = read_examples(path, task=task)
    assert (examples.inputs, examples.targets) == ([("a", "b")], [0.5])


def test_label_numbers_are_not_taken_for_vectors(write):
    assert read_examples(write("a.jsonl", labelled([0, 1], [2]))).targets == [["0", "1"], ["2"]]


def test_answers_and_offsets_in_columns(write):
    header = "question,context,answer,answer_start\n"
    path = write("a.csv", f"{header}Where?,{CONTEXT},Oslo,15.0\nWhy?,{CONTEXT},,-1\n")
    assert read_examples(path) == ANSWERED
    path = write("b.csv", f'{header}Q,"See\r\n[1]",[1],5\n')
    assert read_examples(path).targets == [[{"text": "[1]", "start": 5}]]


def squad(start):
    questions = [
        {"id": "q1", "question": "Where?", "answers": [{"text": "Oslo", "answer_start": start}]},
        {"id": "q2", "question": "Why?", "answers": [], "is_impossible": True},
    ]
    return json.dumps({"data": [{"paragraphs": [{"context": CONTEXT, "qas": questions}]}]})


def test_squad_and_its_hugging_face_layout(write):
    assert read_examples(write("a.json", squad(15))) == ANSWERED
    answers = [{"text": ["Oslo"], "answer_start": [15]}, {"text": [], "answer_start": []}]
    records = [
        {"title": "T", "context": CONTEXT, "question": question, "answers": answer}
        for (question, _), answer in zip(ANSWERED.inputs, answers, strict=True)
    ]
    assert read_examples(write("a.jsonl", records)) == ANSWERED
    assert read_examples(write("misnamed.json", records)) == ANSWERED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", squad(16), "'q1'.*'Oslo' at 16.*first occurs at 15"),
        ("a.json", '[\n{"text": "a"},\n]', "line 3: this is not valid JSON"),
        ("a.json", "[" * 5000, "nested too deeply"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "line 3: this is not valid JSON"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "occurs twice"),
        ("a.jsonl", ["a"], "line 1: expected a JSON object"),
        ("a.jsonl", [{"text": "\ud83d"}], "surrogate"),
        ("a.jsonl", [{"text": "a"}, *labelled(1)], "line 1: column 'label' is missing"),
        ("a.jsonl", labelled("0.5", "n/a", "1.5"), "line 2: .*'n/a', not a plain number"),
        ("a.jsonl", labelled("1,234", "7"), "line 1: .*decimals or thousands"),
        ("a.jsonl", labelled("0,5", "1.234"), "line 2: .*decimals or thousands"),
        ("a.jsonl", labelled("art", "art;war"), "line 2: .*one label or several"),
        ("a.jsonl", labelled([0, 1, 0]), "0/1 vector"),
        ("a.jsonl", labelled([1, 0], [0, 1]), r"line 1: .*0/1 vector \[1, 0\]"),
        ("a.csv", "question,answer\na,b\n", "'answer' may be the label or the second text"),
        ("a.csv", "context,text,label\na,b,1\n", "'text', 'context' may be a pair"),
        ("a.csv", "question,context,answer,answer_start\na,bc,c,0\n", "first occurs at 1"),
        ("a.conll", "B-X a N\nO b V\n", "the tags come first"),
        ("a.jsonl", labelled([[0, 2, "X"]]), "outside the text"),
        ("a.jsonl", labelled([[0, 1, "X"], [0, 1, "Y"]]), "overlapping"),
        ("a.jsonl", [{"tokens": ["a", "b"], "tags": ["O"]}], "1 tags for 2 words"),
        ("a.csv", "question,context,answer\na,b,b\n", "answer_start"),
        ("a.txt", "a O\nb O\nc\n", "line 3: 'c' has 1 columns"),
        ("a.txt", "a O\nb O\nc 0\n", "line 3: '0' is not an entity tag"),
        ("a.txt", "1 a O\n2 b O\n3 c O\n", "numbers the words"),
        ("a.docx", "PK", r"one of \.csv"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_name_the_place_and_cause(write, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_examples(write(name, content))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"task": "ner"}, ValueError, "token_classification.*got 'ner'"),
        ({"task": "embedding"}, ValueError, "pairs"),
        ({"task": "question_answering"}, ValueError, "a question and a context"),
        ({"text": ["a", "b", "c"]}, ValueError, "two for pairs"),
        ({"text": 0}, TypeError, "column name"),
        ({"label": ["a", "b"], "task": "regression"}, ValueError, "takes one"),
        ({"encoding": "klingon"}, ValueError, "got 'klingon'"),
    ],
)
def test_bad_arguments(write, arguments, error, message):
    with pytest.raises(error, match=message):
        read_examples(write("a.jsonl", labelled(1)), **arguments)


def test_only_whole_json_documents_have_a_size_limit(write, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BYTES", 100)
    records = labelled(*range(20))
    assert len(read_examples(write("a.jsonl", records))) == 20
    with pytest.raises(ValueError, match=r"limit is 100 .*JSON Lines"):
        read_examples(write("a.json", json.dumps(records)))


@pytest.mark.parametrize(
    ("name", "task", "count", "labels"),
    [
        ("sst2/train.tsv", "classification", 6920, 2),
        ("sst2/dev.tsv", "classification", 872, 2),
        ("stsb/train.csv", "regression", 5749, 0),
        ("stsb/dev.csv", "regression", 1500, 0),
        ("conll2003/train.txt", "token_classification", 14041, 9),
        ("conll2003/valid.txt", "token_classification", 3250, 9),
        ("xquad/en.json", "question_answering", 1190, 0),
        ("xquad/zh.json", "question_answering", 1190, 0),
    ],
)
def test_public_data_sets_need_only_a_path(name, task, count, labels):
    if not os.environ.get("BERT_BLOCKS_DATA"):
        pytest.skip("BERT_BLOCKS_DATA does not name the folder of public data sets")
    examples = read_examples(Path(os.environ["BERT_BLOCKS_DATA"], name))
    assert (examples.task, len(examples), len(examples.targets)) == (task, count, count)
    assert len(examples.labels or []) == labels


@pytest.mark.parametrize(
    ("header", "names"),
    [("text,summary", {}), ("source,target", {}), ("a,b", {"text": "a", "label": "b"})],
)
def test_seq2seq_keeps_its_targets(tmp_path, header, names):
    (tmp_path / "pairs.csv").write_text(f"{header}\nA long story.,Story\n")
    examples = read_examples(tmp_path / "pairs.csv", task="seq2seq", **names)
    assert examples.inputs == [("A long story.", "Story")]
