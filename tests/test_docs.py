"""Runs the code in the docs, the docstrings and the examples."""

import contextlib
import inspect
import re
import runpy
import shlex

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_bert_blocks
from bert_blocks.cli import commands as cli
from tests.helpers import ROOT, assert_close, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = {name: getattr(keras_bert_blocks, name) for name in keras_bert_blocks.__all__}
EXAMPLES = ROOT / "examples"


def python_blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, capsys, monkeypatch):
    # Every line is run, but the long loops are cut short. `test_quickstart` runs them in full.
    monkeypatch.setattr("keras_bert_blocks.models.auto.holding_out._MOST_REHEARSALS", 1)
    monkeypatch.setattr("keras_bert_blocks.shrinking.transfer_set._RUN_LENGTHS", {1: 3000})
    # These pages have the longest fits and assert no score, so their fits get fewer epochs too.
    if page.name in ("README.md", "guide.md"):
        monkeypatch.setattr("keras_bert_blocks.models.auto.plan._TYPICAL_EXAMPLES", 1)
    text = page.read_text()
    (tmp_path / "examples").symlink_to(EXAMPLES)
    with contextlib.chdir(tmp_path):
        names = {}
        for found in re.finditer(
            r"^```python\n((?s:.*?))^```|^bert-blocks (.*)", text, re.MULTILINE
        ):
            block, command = found.groups()
            if block:
                exec(compile(block, page.name, "exec"), names)
            else:
                assert cli.main(shlex.split(command, comments=True)) == 0, capsys.readouterr().err


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        links = re.findall(r'(?:\]\(|src=")([\w./-]*)(?:#([\w-]+))?[)"]', prose)
        for path, anchor in links:
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n, item in PUBLIC.items() if python_blocks(inspect.getdoc(item) or "")]
)
def test_docstring(name, tmp_path):
    with contextlib.chdir(tmp_path):
        for block in python_blocks(inspect.getdoc(PUBLIC[name])):
            exec(compile(block, name, "exec"), {"keras": keras, "np": np, "tf": tf, **PUBLIC})


EXPECTED = {
    "custom_model.py": r"accuracy: (0\.9[5-9]|1\.0)",
    "bert_crf.py": r"John', 'B-PER'\), \('Miller', 'I-PER'.*'Los', 'B-LOC'\), \('Angeles', 'I-LOC'",
    "own_models/classify_text.py": r"\['positive', 'negative'\]",
    "own_models/numeric_columns.py": r"\[False  True False\]",
    "own_models/two_heads.py": "refund True",
    "own_models/multiple_choice.py": "The answer: blue",
    "own_models/bilstm.py": "The topic: refund",
    "own_models/from_scratch.py": "The topic: refund",
    "tasks/classification.py": "label='positive'",
    "tasks/multi_label.py": r"\['food', 'price'\]",
    "tasks/regression.py": "Seven minutes",
    "tasks/token_classification.py": "Laura PER 0 5\nMadrid LOC 15 21",
    "tasks/question_answering.py": "1932 35 39\neight years",
    "tasks/embedding.py": "Track a delivery",
    "tasks/pretraining.py": r"Epoch 5/5\n.*token_loss: [01]\.",
    "adapt_to_domain.py": "The held-out loss fell",
    "distil_for_phone.py": r"agrees with the teacher on (8|9|10)\d%",
    "tasks/intent_slots.py": r"book_flight\ncity Madrid\nday Sunday",
    "tasks/causal_lm.py": "A warm and funny",
    "tasks/seq2seq.py": "(?i)bridge",
    "tasks/masked_lm.py": r"\n.*'(film|story|comedy)'",
}


def test_every_task_has_an_example_that_is_run():
    tasks = {f"tasks/{task}.py" for task in keras_bert_blocks.models.TASKS if task != "encoder"}
    assert {f"tasks/{path.name}" for path in EXAMPLES.glob("tasks/*.py")} == tasks <= set(EXPECTED)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_example(name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [name])
    with contextlib.chdir(tmp_path):
        names = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert re.search(EXPECTED[name], capsys.readouterr().out)
    if name.startswith("own_models"):
        tokenizer = names.get("tokenizer") or names["base"].tokenizer
        assert_padding_changes_nothing(names.get("scorer", names.get("model")), tokenizer)


def assert_padding_changes_nothing(model, tokenizer):
    batches = (tokenizer("Not bad.", sequence_length=n) for n in (5, 25))
    if isinstance(model.input, dict):
        others = {"amount": np.full((1, 1), 99.0)} if "amount" in model.input else {}
        batches = (batch | others for batch in batches)
    elif model.input.dtype == "string":  # These are padded to the longest.
        batches = (tf.constant(["Not bad.", other]) for other in ("", "so " * 20))
    else:
        batches = (batch["token_ids"] for batch in batches)
    assert_close(*(keras.tree.map_structure(lambda x: x[0], model(x)) for x in batches))


@pytest.mark.slow
def test_quickstart(quickstart):
    pattern = r"The (?:model|file) on 24 new messages: intent_accuracy (.*), slot_f1 (.*)"
    model, file = re.findall(pattern, quickstart.stdout)
    assert min(map(float, model)) >= 0.8
    assert min(map(float, file)) >= 0.75
    assert [line.split(" -> ")[1] for line in quickstart.stdout.splitlines()[-3:]] == [
        "get_weather, city=Cape Town, date=tomorrow",
        "send_money, amount=$25, person=Maria Lopez",
        "none of these",
    ]
    assert quickstart.stderr == ""
    assert (quickstart.folder / "saved_models" / "quickstart" / "saved_model.pb").exists()
    assert quickstart.path.stat().st_size <= 3e6


@pytest.mark.slow
def test_two_workers_fine_tune(tmp_path):
    header, *rows = (EXAMPLES / "reviews.csv").read_text().splitlines()
    (tmp_path / "train.csv").write_text("\n".join([header, *rows * 4]))
    scripts = EXAMPLES / "launch_workers.py", EXAMPLES / "distributed.py"
    result = run_python(*scripts, "train.csv", cwd=tmp_path, timeout=1200)
    assert float(re.search(r"Accuracy on 2 replicas: (.*)", result.stdout)[1]) >= 0.80
