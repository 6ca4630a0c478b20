"""The package as it is installed, away from the checkout."""

import shutil

import pytest

from tests.helpers import FIXTURES, ROOT, run_python

pytestmark = pytest.mark.slow

SIX_LINES = """
texts, labels = ["Dull.", "A wonderful film."], ["negative", "positive"]

from keras_bert_blocks import build_bert, export_tflite

model = build_bert("bert-tiny", task="classification", labels=["negative", "positive"])
model.fit(texts, labels, epochs=20, verbose=0)
print(model.classify("A wonderful film.").label)
export_tflite(model, "saved_models/reviews.tflite", quantization="int8")

import keras_bert_blocks
print(keras_bert_blocks.__file__)
"""


def test_a_wheel_holds_the_whole_package_and_runs(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "saved_models", "node_modules")
    )
    run_python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source)
    expected = {path.relative_to(ROOT) for path in ROOT.glob("*bert_blocks/**/*.*")}
    missing = [path for path in expected if path.suffix != ".pyc" and not (site / path).exists()]
    assert not missing
    assert (site / "keras_bert_blocks" / "py.typed").exists()
    assert (site / "bin" / "bert-blocks").exists()
    demo = ["-m", "bert_blocks", "demo", FIXTURES / "format_2/tagger.tflite", "-o", "page"]
    run_python(*demo, cwd=tmp_path, PYTHONPATH=str(site))
    client = (tmp_path / "page/client/web.js").read_bytes()
    assert client == (ROOT / "clients/js/src/web.js").read_bytes()

    lines = run_python("-c", SIX_LINES, cwd=tmp_path, PYTHONPATH=str(site)).stdout.splitlines()
    assert (lines[0], lines[-1]) == ("positive", str(site / "keras_bert_blocks" / "__init__.py"))
    assert (tmp_path / "saved_models" / "reviews.tflite").stat().st_size < 6_000_000
