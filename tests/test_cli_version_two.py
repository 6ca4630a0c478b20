"""`suggest`, `compare`, and training on a filled-in sheet."""

import csv
import json

import keras
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from bert_blocks.cli.commands import main
from bert_blocks.comparing import sign_test
from bert_blocks.files.sheets import COLUMNS, with_markup
from keras_bert_blocks import build_bert, export_tflite, read_examples
from tests.helpers import examples, tiny_model

TEXTS = list(dict.fromkeys(examples("classification", 60)[0]))


def write(path, *rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return str(path)


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    """A Keras model, and a file with a further label, whose answers differ on some of `TEXTS`."""
    folder, answers = tmp_path_factory.mktemp("models"), []
    for seed, labels in enumerate((["negative", "positive"], ["positive", "mixed", "negative"])):
        model = tiny_model(num_layers=1, seed=seed, labels=labels)
        bias = model.head.output_dense.bias
        bias.assign(bias - model.predict(TEXTS, verbose=0).mean(axis=0))
        answers.append([result.label for result in model.classify(TEXTS)])
        export_tflite(model, folder / "new.tflite") if seed else model.save(folder / "old.keras")
    return str(folder / "old.keras"), str(folder / "new.tflite"), *answers


def test_compare_lists_what_is_fixed_and_broken(two_models, tmp_path, capsys):
    old, new, before, after = two_models
    right = [after[n] if n % 4 else before[n] for n in range(len(TEXTS))]
    data = write(tmp_path / "data.csv", ("text", "label"), *zip(TEXTS, right, strict=True))
    assert main(["compare", old, new, data, "--json", "--fail-on-regression"]) == 0
    found = json.loads(capsys.readouterr().out)
    changed = [n for n in range(len(TEXTS)) if before[n] != after[n]]
    fixed, broken = ([n for n in changed if bool(n % 4) == side] for side in (True, False))
    assert len(fixed) > len(broken) > 0
    assert [[row["index"] for row in found[name]] for name in ("fixed", "broken")] == [
        fixed,
        broken,
    ]
    assert found["old_score"] == pytest.approx(1 - len(fixed) / len(TEXTS))
    assert found["new_score"] == pytest.approx(1 - len(broken) / len(TEXTS))

    assert main(["compare", new, old, data, "--fail-on-regression"]) == 1
    printed = capsys.readouterr()
    assert f"breaks {len(fixed)} messages" in printed.err
    assert TEXTS[fixed[0]] in printed.out.partition("broken:")[2]

    numbered = write(tmp_path / "numbered.csv", ("text", "label"), (TEXTS[0], 0), (TEXTS[1], 1))
    assert main(["compare", old, new, numbered, "--fail-on-regression"]) == 1
    assert "any of the data's labels" in capsys.readouterr().err

    log = write(tmp_path / "log.csv", ("time", "message"), *enumerate(TEXTS))
    assert main(["compare", old, new, log, "--json"]) == 0
    assert [row["index"] for row in json.loads(capsys.readouterr().out)["changed"]] == changed
    assert main(["compare", new, new, log, "--fail-on-regression"]) == 1


@given(st.integers(0, 2000), st.integers(1, 2000))
def test_the_sign_test_is_scipys(fixed, broken):
    expected = scipy.stats.binomtest(fixed, fixed + broken).pvalue
    assert sign_test(fixed, broken) == pytest.approx(expected, rel=1e-6, abs=1e-12)


@pytest.mark.parametrize(
    "task", ["intent_slots", "multi_label", "regression", "question_answering"]
)
@pytest.mark.slow
def test_a_model_is_right_where_its_report_says_so(task, tmp_path, capsys):
    (x, y), model = examples(task, 12), tiny_model(task, num_layers=1)
    model.save(path := str(tmp_path / "model.keras"))
    rows = [{"text": text, "label": target} for text, target in zip(x, y, strict=True)]
    if task == "intent_slots":
        tags = model.tag_words(x)  # With its own tags, only the intents can be wrong.
        y = [(intent, each) for (intent, _), each in zip(y, tags, strict=True)]
        rows = [{"words": a, "intent": b, "tags": c} for a, (b, c) in zip(x, y, strict=True)]
    if task == "question_answering":
        rows = [
            {"question": q, "context": c, "answer": a["text"], "answer_start": c.find(a["text"])}
            for (q, c), a in zip(x, y, strict=True)
        ]
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main(["compare", path, path, str(data), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    if task == "regression":
        expected = abs(model.predict(x, verbose=0)[:, 0] - y).mean()
    elif task == "multi_label":
        expected = sum({*a.labels} == {*b} for a, b in zip(model.classify(x), y, strict=True)) / 12
    else:
        expected = model.report(x, y)["exact_match"]
    assert found["old_score"] == found["new_score"] == pytest.approx(expected)
    assert (found["fixed"], found["broken"], found["p_value"]) == ([], [], 1)


def test_a_suggested_sheet_is_filled_in_and_trained_on_beside_the_first(two_models, tmp_path):
    old, new, _, guesses = two_models
    log = write(tmp_path / "log.csv", ["message"], *([text] for text in ["=good film", *TEXTS[:6]]))
    sheet = tmp_path / "sheet.csv"
    assert main(["suggest", new, log, "-o", str(sheet)]) == 0
    assert main(["suggest", new, log, "-o", str(sheet)]) == 1  # It may hold someone's work.
    header, *rows = csv.reader(sheet.read_text("utf-8-sig").splitlines())
    formula = next(row for row in rows if row[0] not in TEXTS)
    rows.remove(formula)
    assert formula[:2] == ["'=good film", ""]
    assert [row[2] for row in rows] == [guesses[TEXTS.index(row[0])] for row in rows]

    first = write(tmp_path / "first.csv", ("a", "b"), ("dull", "negative"), ("good", "positive"))
    with pytest.raises(ValueError, match="no row has a label yet"):
        read_examples([first, sheet], text="a", label="b")
    write(sheet, header, [formula[0], "sums", *formula[2:]], *rows)
    with pytest.warns(UserWarning, match=f"left out {len(rows)} rows"):
        assert read_examples([first, sheet], text="a", label="b").inputs[2:] == ["=good film"]
    output, options = str(tmp_path / "next.keras"), ["--text", "a", "--label", "b", "--epochs", "1"]
    assert main(["train", old, first, str(sheet), *options, output]) == 0
    assert keras.saving.load_model(output).labels == ["negative", "positive", "sums"]
    assert build_bert(output, task="auto").fit_record.untaught == {}


@given(st.lists(st.text("ab [](){}:", min_size=1, max_size=6), min_size=2, max_size=2))
def test_a_sheets_brackets_stay_text(tmp_path_factory, parts):
    (before, after), slot = (f"x{part}x" for part in parts), "New York"
    text, spans = f"{before} {slot} {after}", [(len(before) + 1, len(before) + 1 + len(slot), "to")]
    folder = tmp_path_factory.getbasetemp()
    first = write(folder / "first.csv", ("text", "intent"), ("to [Rome](to)", "go"))
    sheet = write(folder / "sheet.csv", COLUMNS, (with_markup(text, spans), "go", "go", ""))
    data = read_examples([first, sheet], markup=True)
    assert (data.inputs[1], data.targets[1]) == (text, ("go", spans))


def test_a_sheet_with_or_without_slots_joins_words_with_tags(tmp_path):
    row = {"words": ["to", "New", "York"], "intent": "go", "tags": ["O", "B-city", "I-city"]}
    (first := tmp_path / "first.jsonl").write_text(json.dumps(row))
    header = "text", "label", "guess", "why"
    plain = write(tmp_path / "plain.csv", header, ("hi", "greet", "go", ""))
    marked = write(tmp_path / "marked.csv", header, ("on [Monday](day)", "go", "go", ""))
    data = read_examples([first, plain, marked])
    assert data.inputs == ["to New York", "hi", "on Monday"]
    assert data.targets == [("go", [(3, 11, "city")]), ("greet", []), ("go", [(3, 9, "day")])]
    assert data.labels["intents"] == ["go", "greet"]
    assert data.labels["slots"] == ["O", "B-city", "B-day", "I-city", "I-day"]
