"""TFLite files run where nothing but NumPy, tokenizers and LiteRT can be imported."""

import json

import pytest

from bert_blocks import load_tflite
from bert_blocks.cli.commands import main
from tests.export.tflite.common import LONG, assert_same
from tests.helpers import TRAINABLE_TASKS, run_python
from tests.sweeps import sweep

LIGHT = """
import sys
ALLOWED = {"numpy", "tokenizers", "ai_edge_litert", "chardet", "bert_blocks"}

class OnlyTheLightInstall:
    def find_spec(self, name, path=None, target=None):
        top = name.partition(".")[0]
        is_a_part = top.startswith("_sysconfig") or top.endswith("__mypyc")
        if top not in ALLOWED | sys.stdlib_module_names and not is_a_part:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, OnlyTheLightInstall())
from bert_blocks import Tokenizer, load_tflite, read_examples
from bert_blocks.cli.commands import main
for command in sys.argv[1:]:
    if main(command.split()):
        print("refused")
"""


@pytest.mark.parametrize(
    "tasks", sweep([["classification"], TRAINABLE_TASKS], quick=[["classification"]])
)
def test_the_command_predicts(exported, tmp_path, capsys, tasks):
    commands, expected = [], []
    for task in tasks:
        model, report = exported(task)
        record = {"text": "ann lives in [MASK]"}
        if len(model.text_task.text_signatures.get("serving_default", ())) == 2:
            record = {"question": "who ?", "context": "ann lives in paris"}
        (data := tmp_path / f"{task}.jsonl").write_text(json.dumps(record))
        model.save(tmp_path / "model.keras")
        rest = f"{data} --json --max-new-tokens 3"
        assert main(f"predict {tmp_path / 'model.keras'} {rest}".split()) == 0
        expected.append(json.loads(capsys.readouterr().out))
        commands.append(f"predict {report.path} {rest}")

    model, report = exported("token_classification", inputs="text", long_text="windows")
    (tmp_path / "long.jsonl").write_text(json.dumps({"text": LONG}))
    commands.append(f"predict {report.path} {tmp_path / 'long.jsonl'} --json")
    expected.append({"text": LONG, "entities": list(map(vars, model.tag(LONG)))})

    result = run_python("-c", LIGHT, *commands, f"predict {tmp_path / 'model.keras'} {data}")
    *lines, last = result.stdout.splitlines()
    assert_same(list(map(json.loads, lines)), expected)
    assert last == "refused"
    assert "Only .tflite files run without the full install" in result.stderr


def test_another_tasks_method_is_refused_by_name(exported):
    with pytest.raises(AttributeError, match="has no `tag`"):
        load_tflite(exported("classification")[1].path).tag("ann")
