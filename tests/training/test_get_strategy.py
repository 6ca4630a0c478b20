import json

import pytest
import tensorflow as tf

from keras_bert_blocks import get_strategy

WORKERS = ["localhost:2222", "localhost:2223"]


def tf_config(cluster, **task):
    return json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0, **task}})


@pytest.fixture(autouse=True)
def no_resolvers(monkeypatch):
    """Nothing here may look for a TPU or start a server."""
    monkeypatch.delenv("TF_CONFIG", raising=False)
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", None)
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", None)


def test_one_device_gets_the_default():
    assert get_strategy() is tf.distribute.get_strategy()


def test_several_gpus_are_mirrored(monkeypatch):
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: [kind] * 2)
    assert isinstance(get_strategy(), tf.distribute.MirroredStrategy)


@pytest.mark.parametrize("name", ["", True])
def test_a_tpu_must_be_named(name):
    with pytest.raises(ValueError, match="`tpu` must be a name"):
        get_strategy(tpu=name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{'cluster': 1}", "not valid JSON"),
        ("[]", 'needs a "cluster"'),
        (json.dumps({"cluster": {"worker": WORKERS}}), 'needs a "task"'),
        (tf_config({"workers": WORKERS}), 'not "workers"'),
        (tf_config({"worker": WORKERS[0]}), "list of addresses"),
        (tf_config({"worker": ["localhost"]}), "not host:port"),
        (tf_config({"worker": WORKERS[:1] * 2}), "twice"),
        (tf_config({"worker": WORKERS}, type="chief"), "not in its cluster"),
        (tf_config({"worker": WORKERS}, index=2), "from 0 to 1"),
    ],
)
def test_a_malformed_tf_config_is_explained(monkeypatch, text, message):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ValueError, match=message):
        get_strategy()
