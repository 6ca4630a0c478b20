"""The command on an assistant's data: markup, lists, none examples, and the rows of `predict`."""

import csv
import datetime
import io
import json
import sys
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from bert_blocks.cli import commands as cli
from tests.helpers import tiny_model
from tests.test_cli import run  # noqa: F401

# ruff: noqa: F811

ROWS = [
    *((f"who is [{name}](PER)", "ask") for name in ("ann", "bob", "ann bob", "bob ann")),
    *(
        (f"{name} lives in [rome](LOC)", "tell")
        for name in ("[ann](PER)", "[bob](PER)", "the film")
    ),
    *((text, "other") for text in ("the plot is dull", "good film", "bad plot")),
]


@pytest.fixture(scope="module")
def classifier():
    return tiny_model(num_layers=1, labels=["a", "b"])


@pytest.fixture
def predict(run, classifier, monkeypatch):
    """Runs `predict` with one model, which is traced once, and returns the rows of its table."""
    monkeypatch.setattr(cli, "_open", lambda arguments: classifier)
    return lambda data: list(csv.DictReader(io.StringIO(run(f"predict m.keras {data}").out)))


def test_predict_keeps_the_other_columns(predict, classifier):
    Path("in.csv").write_text(
        ",id,Review,Label,note,note\n0,007,good film,b,=1+1,x\n1,008,bad [1] plot,a\n"
    )
    first, second = predict("in.csv")
    results = ["text", "label", "score", "scores", "familiarity", "accepted"]
    assert list(first) == [*results, "column 1", "id", "input_Label", "note", "input_note"]
    assert list(first.values())[6:] == ["0", "007", "b", "'=1+1", "x"]
    assert list(second.values())[6:] == ["1", "008", "a", "", ""]
    assert (second["text"], second["accepted"]) == ("bad [1] plot", "True")
    assert first["label"] == classifier.classify("good film").label


def test_predict_keeps_cells_that_are_not_text(predict, run):
    book, day = openpyxl.Workbook(), datetime.datetime(2024, 1, 2, 3, 4)
    book.active.append(["text", "sent", "count"])
    book.active.append(["good film", day, 3])
    book.save("in.xlsx")
    pd.DataFrame({"text": ["good film"], "sent": [day], "count": [3]}).to_parquet("in.parquet")
    for name in ("in.xlsx", "in.parquet"):
        (row,) = predict(name)
        assert (row["sent"][:16], row["count"]) == ("2024-01-02 03:04", "3")
    Path("in.jsonl").write_text('{"text": "good film", "more": {"a": [NaN, "\\ud83d"]}}')
    assert json.loads(run("predict m in.jsonl --json").out)["more"] == {"a": [None, "\ufffd"]}


def test_fields_that_differ_stay_in_their_columns(predict, run, monkeypatch):
    records = [{"text": "good", "a": 1}, {"b": 2, "text": "bad"}, {"text": "dull", "c": 3, "a": 4}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))
    cells = [[row[name] for name in "abc"] for row in predict("in.jsonl")]
    assert cells == [["1", "", ""], ["", "2", ""], ["4", "", "3"]]
    monkeypatch.setattr(cli, "_TEXTS_PER_CHUNK", 2)
    assert "The fields 'c' first occur far down" in run("predict m in.jsonl").err


def test_predict_writes_utf8_whatever_the_system_has(predict, monkeypatch):
    Path("in.txt").write_text("São 😀", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert cli.main(["predict", "m", "in.txt"]) == 0
    assert "São 😀".encode() in written.getvalue()


@pytest.mark.parametrize(
    ("labels", "option", "message"),
    [
        (["a", "b", "other"], "Other", "no example has the label 'Other'. Did you mean 'other'?"),
        (["other"] * 3, "other", "Every example has the label 'other'"),
        ([0.5, 1.5, 2.5], "other", "The data has no classes"),
    ],
)
def test_a_none_label_that_cannot_work_is_refused(run, classifier, labels, option, message):
    classifier.save("m.keras")
    pd.DataFrame({"text": ["good", "bad", "dull"], "label": labels}).to_csv("data.csv")
    assert message in run(f"train m.keras data.csv out.keras --none-label {option}", code=1).err


@pytest.mark.slow
def test_an_assistant_from_a_spreadsheet(run):
    tiny_model("encoder", num_layers=1, dropout=0).save("base.keras")
    pd.DataFrame(ROWS, columns=["text", "intent"]).to_csv("data.csv", index=False)
    Path("lists.csv").write_text("slot,value,synonyms\nLOC,Roma,rome\n")
    run(
        "train base.keras data.csv m.keras --none-label other --lists lists.csv "
        "--epochs 60 --learning-rate 0.01"
    )

    said = run("predict m.keras data.csv -o out.jsonl").err
    rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert (rows[4]["text"], rows[4]["intent"]) == ("ann lives in rome", "tell")
    assert [x["value"] for x in rows[4]["entities"]] == ["ann", "Roma"]
    assert list(rows[0]["scores"]) == ["ask", "tell"]
    accepted = [row["accepted"] for row in rows]
    assert not all(accepted[7:])
    assert f"10 texts, {accepted.count(False)} turned away" in said

    report = run("evaluate m.keras data.csv").out
    assert f"\nkept: {sum(accepted[:7]) / 7:.4f}\n" in report
    assert f"\nrejected: {accepted[7:].count(False) / 3:.4f}\n" in report
    assert "threshold   kept  rejected  accuracy" in report

    # Other data may have its own name for the texts to turn away.
    Path("dev.csv").write_text(Path("data.csv").read_text().replace("other", "none"))
    renamed = json.loads(run("evaluate m.keras dev.csv --none-label none --json").out)
    assert renamed["rejected"] == pytest.approx(accepted[7:].count(False) / 3)
    assert len(renamed["labels"]) == len(renamed["intent_confusion_matrix"])
