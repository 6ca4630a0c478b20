import http.server
import threading

import numpy as np
import pytest

from bert_blocks.storage.hub import Repository
from keras_bert_blocks import BertConfig, build_bert
from keras_bert_blocks.checkpoints.reader import Checkpoint
from tests.helpers import TINY, assert_close, run_python, tiny_model, tiny_tokenizer


@pytest.mark.parametrize(
    ("source", "arguments", "error", "message"),
    [
        ("albert-bse", {}, ValueError, "Did you mean 'albert-base'"),
        ("albert-base", {"task": "clasification"}, ValueError, "Did you mean 'classification'"),
        ("albert-base", {"num_layer": 2}, TypeError, "Did you mean 'num_layers'"),
        ("albert-base", {"label": 2}, TypeError, "Did you mean 'labels'"),
        ("./no/such/folder", {}, FileNotFoundError, "no folder"),
        ("missing.keras", {}, FileNotFoundError, "no file"),
        (3, {}, TypeError, "Received: int"),
        (TINY, {"num_heads": 3}, ValueError, "must divide"),
        (TINY, {"task": "classification"}, ValueError, "needs `labels`"),
        (TINY, {"task": "classification", "labels": ["a", "b", "a"]}, ValueError, "more than once"),
        (TINY, {"task": "classification", "labels": 1}, ValueError, "at least two"),
        (TINY, {"labels": 2}, ValueError, "takes no `labels`"),
        (TINY, {"max_length": 49}, ValueError, "at most 48"),
        (TINY, {"pooling": "max"}, TypeError, "Unknown setting `pooling`"),
        (TINY, {"long_text": "windows"}, ValueError, "head, tail, both"),
        (TINY, {"vocabulary_size": 5, "tokenizer": tiny_tokenizer()}, ValueError, "5 rows"),
    ],
)
def test_bad_arguments(source, arguments, error, message):
    with pytest.raises(error, match=message):
        build_bert(source, **arguments)


@pytest.mark.parametrize(
    "preset",
    [
        *["bert-tiny", "bert-base", "bert-base-cased", "bert-base-chinese"],
        *[
            "bert-base-multilingual",
            "albert-base",
            "roberta-base",
            "xlm-roberta-base",
            "distilbert-base",
            "minilm",
            "minilm-multilingual",
        ],
    ],
)
def test_a_preset_is_what_its_repository_declares(preset):
    assert Checkpoint(Repository(preset)).config == BertConfig.from_preset(preset)


def test_another_model_gives_a_copy_of_its_encoder():
    source = tiny_model("masked_lm")
    tokens = source.tokenizer(["a good film"])
    before = source.encoder(tokens)
    with pytest.warns(UserWarning, match="is new"):
        model = build_bert(source, task="classification", labels=["negative", "positive"])
    assert_close(model.encoder(tokens), before, 0)
    for weight in model.weights:
        weight.assign(weight + 0.1)
    assert_close(source.encoder(tokens), before, 0)
    assert not np.allclose(model.encoder(tokens)["pooled_output"], before["pooled_output"])


OFFLINE = """
import sys
from keras_bert_blocks import build_bert
print(build_bert("bert-tiny", task="masked_lm").fill_mask("Paris is in [MASK].")[0][0].token)
print(build_bert("bert-mini", pretrained=False).config.hidden_dim)
try:
    build_bert("someone/uncached")
except OSError as error:
    print(error)
assert 'torch' not in sys.modules
"""


@pytest.mark.slow
def test_without_a_network_a_cached_model_works_and_another_says_why_not():
    model = build_bert("bert-tiny", task="masked_lm")

    class HangUp(http.server.BaseHTTPRequestHandler):
        def handle(self):
            self.request.close()

    with http.server.HTTPServer(("127.0.0.1", 0), HangUp) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        lines = run_python("-c", OFFLINE, HF_ENDPOINT=endpoint).stdout.splitlines()
        server.shutdown()
    assert lines[:2] == [model.fill_mask("Paris is in [MASK].")[0][0].token, "256"]
    assert "not in the download cache. The Hub could not be reached" in lines[2]


@pytest.mark.parametrize(
    ("name", "hint"),
    [("num_classes", "`labels`"), ("hidden_size", "`hidden_dim`"), ("num_things", r"`\. Choose")],
)
def test_another_librarys_argument_gets_ours_and_not_a_lookalike(name, hint):
    with pytest.raises(TypeError, match=hint):
        build_bert("bert-tiny", **{name: 2})


@pytest.mark.parametrize(
    ("name", "is_slip"), [("num_classes", False), ("num_labels", False), ("num_layer", True)]
)
def test_only_a_slip_gets_a_hint(name, is_slip):
    with pytest.raises((TypeError, ValueError)) as error:
        BertConfig().replace(**{name: 2})
    assert ("Did you mean 'num_layers'" in str(error.value)) == is_slip


@pytest.mark.parametrize("path", ["models/my-brt", "a/b/c", "uncased/bert_model.ckpt", "a\\b"])
def test_a_mistyped_path_is_not_sent_to_the_hub(path, tmp_path, monkeypatch):
    (tmp_path / "models" / "my-bert").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: pytest.fail("It was sent."))
    with pytest.raises(FileNotFoundError, match="There is no folder") as error:
        build_bert(path)
    assert ("Did you mean 'my-bert'" in str(error.value)) == path.startswith("models")
