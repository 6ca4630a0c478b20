import csv
import dataclasses
import io
import json
import sys

import pytest

from bert_blocks.cli import commands as cli
from bert_blocks.cli.arguments import parse
from bert_blocks.cli.keras_commands import build
from keras_bert_blocks import build_bert, list_presets
from tests.helpers import ALL_TASKS, examples, run_python, tiny_model
from tests.shrinking.common import BUDGET, teacher_for, wide_model


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, stdin="", code=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        try:
            assert cli.main(command.split()) == code, capsys.readouterr().err
        except SystemExit as stop:
            assert stop.code == code
        return capsys.readouterr()

    return run


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def test_presets(run):
    assert [row["name"] for row in json.loads(run("presets --json").out)] == list_presets()
    assert "albert/albert-base-v2" in run("presets").out


def test_train_evaluate_export_predict(run, tmp_path):
    tiny_model("encoder", num_layers=1).save_pretrained(tmp_path / "base")
    texts, labels = examples("classification", 64)
    write_csv(tmp_path / "data.csv", [("text", "label"), *zip(texts, labels, strict=True)])
    trained = run(
        "train base data.csv m.keras --epochs 8 --batch-size 8 "
        "--learning-rate 0.01 --validation data.csv --json"
    )
    assert json.loads(trained.out)["val_accuracy"] == 1
    assert "Epoch 8/8" in trained.err
    assert json.loads(run("export m.keras m.tflite --json").out)
    assert "text of up to" in run("export m.keras text.tflite --inputs text").out
    for model in ("m.keras", "m.tflite", "text.tflite"):
        assert "accuracy: 1.0000" in run(f"evaluate {model} data.csv").out
    for model in ("m.tflite", "text.tflite"):
        rows = csv.DictReader(io.StringIO(run(f"predict {model}", "\n".join(texts)).out))
        assert [(x["text"], x["label"]) for x in rows] == list(zip(texts, labels, strict=True))


@pytest.mark.parametrize(
    "task",
    [t if t == "intent_slots" else pytest.param(t, marks=pytest.mark.slow) for t in ALL_TASKS[2:]],
)
def test_predict_gives_each_tasks_results(run, tmp_path, task):
    model = tiny_model(task, num_layers=1)
    model.save(tmp_path / "m.keras")
    text = "ann [MASK] in rome"
    record = (
        {"question": "who", "context": text} if task == "question_answering" else {"text": text}
    )
    (tmp_path / "in.jsonl").write_text(json.dumps(record))
    run("predict m.keras in.jsonl -o out.jsonl")
    result = json.loads((tmp_path / "out.jsonl").read_text())
    found, expected = {
        "multi_label": lambda: (result["scores"], model.classify(text).scores),
        "regression": lambda: (result["value"], model.predict([text], verbose=0).item()),
        "token_classification": lambda: (result["entities"], [vars(e) for e in model.tag(text)]),
        "intent_slots": lambda: (result, {"text": text, **dataclasses.asdict(model.parse(text))}),
        "question_answering": lambda: (result["answer"], model.answer("who", text).text),
        "masked_lm": lambda: (result["masks"], [[vars(c) for c in model.fill_mask(text)[0]]]),
        "pretraining": lambda: (result["masks"][0][0], vars(model.fill_mask(text)[0][0])),
        "causal_lm": lambda: (result["generated"], model.generate(text)),
        "seq2seq": lambda: (result["generated"], model.generate(text)),
        "embedding": lambda: (result["embedding"], model.embed(text).tolist()),
    }[task]()
    assert found == expected
    assert record.items() <= result.items()


@pytest.mark.slow
def test_training_on_some_of_a_models_labels_keeps_its_head(run, tmp_path):
    tiny_model(num_layers=1, labels=["a", "b", "c"]).save(tmp_path / "m.keras")
    write_csv(tmp_path / "data.csv", [("text", "label"), ("good", "a"), ("bad", "c")])
    assert "is new" not in run("train m.keras data.csv out").err
    result = run("predict out --json data.csv").out.splitlines()[0]
    assert list(json.loads(result)["scores"]) == ["a", "b", "c"]


@pytest.mark.slow
def test_a_finished_run_is_not_trained_again(run, tmp_path):
    tiny_model(num_layers=1, labels=["a", "b"]).save(tmp_path / "m.keras")
    write_csv(tmp_path / "data.csv", [("text", "label"), ("good", "a"), ("bad", "b")])
    command = "train m.keras data.csv out.keras --checkpoint-dir run --json"
    first, again = run(command), run(command)
    assert "Nothing is left to train" in again.err
    assert json.loads(again.out) == json.loads(first.out)


@pytest.mark.slow
def test_balanced_treats_the_classes_as_equally_likely(run, tmp_path):
    tiny_model(num_layers=1, dropout=0, labels=["a", "b"]).save(tmp_path / "m.keras")
    # One text for all rows, so only the labels' shares can be learnt.
    write_csv(
        tmp_path / "data.csv", [("text", "label"), *[("film", "a")] * 18, *[("film", "b")] * 2]
    )
    for flag, share in [("", 0.1), ("--balanced", 0.5)]:
        run(f"train m.keras data.csv out.keras --epochs 60 --learning-rate 0.01 {flag}")
        scores = json.loads(run("predict out.keras --json", "film").out)["scores"]
        assert scores["b"] == pytest.approx(share, abs=0.05)


def test_unreadable_text_can_be_allowed(tmp_path):
    tiny_model(num_layers=1).save(tmp_path / "m.keras")
    for flags in ([], ["--allow-unreadable"]):
        arguments = parse(["train", str(tmp_path / "m.keras"), "data.csv", "out", *flags])
        assert build(arguments, None).tokenizer.allow_unreadable == bool(flags)


def test_text_in_a_csv_cannot_be_a_formula(run, tmp_path):
    tiny_model(num_layers=1, labels=["=bad()", "-worse"]).save(tmp_path / "m.keras")
    texts = ["=1+1", " +1", "@SUM(A1)", "-2+3", "\t=x", "＝1", "fine;=1+1"]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    run("predict m.keras in.jsonl -o out.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text())))
    assert [row["text"] for row in rows] == ["'" + text for text in texts[:-1]] + texts[-1:]
    assert {row["label"] for row in rows} <= {"'=bad()", "'-worse"}


@pytest.mark.slow
def test_predict_writes_before_it_has_read_everything(run, tmp_path, monkeypatch):
    tiny_model(num_layers=1).save(tmp_path / "m.keras")
    monkeypatch.setattr(cli, "_TEXTS_PER_CHUNK", 2)
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n' * 200 + "{broken")
    result = run("predict m.keras in.jsonl --json", code=1)
    assert len(result.out.splitlines()) == 200
    assert "line 201" in result.err
    (tmp_path / "out.csv").write_text("earlier results")
    run("predict m.keras in.jsonl -o out.csv", code=1)
    assert (tmp_path / "out.csv").read_text() == "earlier results"


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("train bert-tiny", 2, "required: data, output"),
        ("train bert-tiny none.csv m.keras", 1, "none.csv"),
        ("train bert-tiny plain.txt m.keras", 1, "has no labels"),
        ("train bert-tiny plain.txt m.tflite", 1, "bert-blocks export"),
        ("predict bert-tiy", 1, "Did you mean 'bert-tiny'"),
        ("predict bert-tiny plain.txt -o plain.txt", 1, "is the input file"),
        ("export bert-tiny folder --quantization int8", 1, "ends in .tflite"),
    ],
)
def test_errors_take_one_line(run, tmp_path, command, code, message):
    (tmp_path / "plain.txt").write_text("Just some text.\n")
    result = run(command, code=code)
    assert (result.out, result.err.count("\n")) == ("", 1)
    assert message in result.err


@pytest.mark.slow
def test_the_command_on_sst2_needs_only_a_name_and_paths(tmp_path, data_dir):
    def command(*arguments):
        return run_python("-m", "bert_blocks", *arguments, cwd=tmp_path, TF_CPP_MIN_LOG_LEVEL="3")

    lines = (data_dir / "sst2" / "train.tsv").read_text().splitlines()
    (tmp_path / "train.tsv").write_text("\n".join(lines[:1500]))
    command("train", "bert-tiny", "train.tsv", "m.keras")
    assert command("export", "m.keras", "m.tflite").stderr == ""
    result = command("predict", "m.tflite", data_dir / "sst2" / "dev.tsv")
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    expected = build_bert(tmp_path / "m.keras", task="auto").classify([row["text"] for row in rows])
    assert (len(rows), result.stderr) == (872, "")
    assert [row["label"] for row in rows] == [each.label for each in expected]


@pytest.mark.slow
def test_the_small_file_reads_the_emoji_that_training_taught(run, tmp_path):
    rows = [("yes", "yes"), ("👍", "yes"), ("no", "no"), ("👎", "no")] * 2
    write_csv(tmp_path / "data.csv", [("text", "label"), *rows])
    run("train bert-tiny data.csv m.keras --epochs 1 --megabytes 0.6 --steps 2")
    tokenizer = build_bert(tmp_path / "m.keras", task="auto").tokenizer
    up, down, no, both = (
        each.token_ids[1:-1] for each in tokenizer.encode(["👍", "👎", "no", "no👎"])
    )
    assert len({*up, *down, tokenizer.unknown_token_id}) == 3
    assert both.tolist() == [*no, *down]


@pytest.mark.slow
def test_a_spreadsheet_becomes_a_small_file_in_one_command_or_two(run, tmp_path):
    wide_model("encoder").save_pretrained(tmp_path / "base")
    texts, labels = examples("classification", 64)
    write_csv(tmp_path / "data.csv", [("text", "label"), *zip(texts, labels, strict=True)])
    (tmp_path / "plain.txt").write_text("\n".join(texts))
    train = "train base data.csv --epochs 6 --batch-size 8 --learning-rate 0.002"
    refusal = run(f"{train} m.tflite --megabytes 0.01", code=1).err
    assert "smallest budget" in refusal and "Epoch" not in refusal

    made = run(f"{train} m.tflite --megabytes {BUDGET} --steps 20 --unlabelled plain.txt --json")
    assert "latency in ms" in made.err
    assert json.loads(made.out)["size_bytes"] == (tmp_path / "m.tflite").stat().st_size
    assert (tmp_path / "m.tflite").stat().st_size <= BUDGET * 1e6
    assert json.loads(run("evaluate m.tflite data.csv --json").out)["accuracy"] == 1

    teacher_for("classification").save(tmp_path / "m.keras")
    figures = run(f"shrink m.keras plain.txt small.keras --megabytes {BUDGET} --steps 20 --json")
    assert json.loads(figures.out)["agreement"] > 0.7
