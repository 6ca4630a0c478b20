"""The layer away from this package, and on another backend."""

import json
import os
import subprocess
import sys

import pytest
import tensorflow as tf

from tests.graph_tokenizer.common import STRINGS, xquad

FAMILIES = ["bert-tiny", "albert-base", "roberta-base"]
TEXT = tf.TensorSpec([None], tf.string, "text")

SERVE = """
import json, sys
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
texts = tf.constant(json.load(sys.stdin))
served = {name: serve(text=texts) for name, serve in model.signatures.items()}
assert not {"keras_bert_blocks", "tensorflow_text"} & set(sys.modules)
print(json.dumps({name: batch["token_ids"].numpy().tolist() for name, batch in served.items()}))
"""

ON_JAX = """
import sys
sys.modules["tensorflow_text"] = None
from keras_bert_blocks.graph_tokenizer import TokenizerLayer
import jax, tensorflow as tf
from bert_blocks.text.tokenizer import Tokenizer
layer = TokenizerLayer(Tokenizer.from_pretrained("bert-tiny"))
ids = layer(["dull"])["token_ids"]
assert isinstance(ids, jax.Array)
(batch,) = tf.data.Dataset.from_tensors(["dull"]).map(layer)
print(ids.tolist(), batch["token_ids"].numpy().tolist())
"""


def run(script, *arguments, stdin="", backend="tensorflow"):
    command = [sys.executable, "-c", script, *arguments]
    environment = os.environ | {"KERAS_BACKEND": backend}
    done = subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ops_are_tensorflows_own(layer_for):
    calls = list(map(layer_for, FAMILIES))
    function = tf.function(lambda text: [call(text) for call in calls], autograph=False)
    graph = function.get_concrete_function(TEXT).graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    used = {node.op for node in nodes}
    assert "ScatterNd" in used and used <= set(dir(tf.raw_ops))
    assert not {op for op in used if "PyFunc" in op or "Table" in op}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(truncated|cannot read)")
def test_saved_model_in_a_fresh_process(layer_for, tmp_path):
    def signature(layer):
        return tf.function(lambda text: layer(text)).get_concrete_function(TEXT)

    signatures = {preset: signature(layer_for(preset)) for preset in FAMILIES}
    # The module does not track the layers: closing over them is enough.
    tf.saved_model.save(tf.Module(), str(tmp_path), signatures)
    texts = STRINGS + xquad()
    served = json.loads(run(SERVE, str(tmp_path), stdin=json.dumps(texts)))
    for preset in FAMILIES:
        assert served[preset] == layer_for(preset).tokenizer(texts)["token_ids"].tolist()


@pytest.mark.slow
def test_jax_backend_without_tensorflow_text():
    pytest.importorskip("jax")
    assert run(ON_JAX, backend="jax") == "[[101, 10634, 102]] [[101, 10634, 102]]\n"
