"""Picks a `tf.distribute` strategy."""

import functools
import json
import os
import re
from typing import Any

_EXAMPLE = (
    '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'
)


def get_strategy(tpu: str | None = None) -> Any:
    """Returns the strategy that suits this process. Call it before any other TensorFlow work.

    That is a `TPUStrategy` if `tpu` is given, a `MultiWorkerMirroredStrategy` if the `TF_CONFIG`
    environment variable is set, a `MirroredStrategy` if there are several GPUs, and otherwise
    TensorFlow's default. It contacts only the TPU or the workers that you name.

    Args:
        tpu: A TPU's name or `grpc://` address, or `"local"` on a TPU VM.

    Example:

    ```python
    with get_strategy().scope():
        model = build_bert("bert-tiny", task="classification", labels=2)
    ```
    """
    import tensorflow as tf

    if tpu is not None:
        # Without a name, the resolver would ask a cloud metadata server for one.
        if not isinstance(tpu, str) or not tpu.strip():
            raise ValueError(f'`tpu` must be a name, an address or "local". Received: {tpu!r}')
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=tpu)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    if (tf_config := os.environ.get("TF_CONFIG", "").strip()) not in ("", "{}"):
        if problem := _tf_config_problem(tf_config):
            raise ValueError(
                f"TF_CONFIG {problem}. Received: {tf_config}. Unset it, or give it the form "
                f"{_EXAMPLE}"
            )
        return _only_one(tf.distribute.MultiWorkerMirroredStrategy)
    if len(tf.config.list_logical_devices("GPU")) > 1:
        return _only_one(tf.distribute.MirroredStrategy)
    return tf.distribute.get_strategy()


@functools.cache
def _only_one(strategy_class: Any) -> Any:
    """A second strategy in one process would reuse the keys of the first one's collectives."""
    return strategy_class()


def _tf_config_problem(text: str) -> str | None:
    """TensorFlow answers most of these mistakes by waiting for ever."""
    try:
        config = json.loads(text)
    except ValueError as error:
        return f"is not valid JSON ({error})"
    for key in ("cluster", "task"):
        if not isinstance(config, dict) or not isinstance(config.get(key), dict):
            return f'needs a "{key}" object'
    cluster, task = config["cluster"], config["task"]
    addresses = []
    for job, members in cluster.items():
        if job not in ("chief", "worker"):
            return f'may only have "chief" and "worker" jobs, not "{job}"'
        if not isinstance(members, list) or (job == "chief" and len(members) != 1):
            return f'needs a list of addresses for "{job}" (just one for a chief)'
        addresses += members
    for address in addresses:
        port = re.fullmatch(r"[^\s/]+:(\d+)", str(address))
        if not port or not 0 < int(port[1]) < 65536:
            return f"has the address {address!r}, which is not host:port"
        if addresses.count(address) > 1:
            return f"lists {address} twice"
    if not isinstance(task.get("type"), str) or task["type"] not in cluster:
        return f"has the task type {task.get('type')!r}, which is not in its cluster"
    if type(task.get("index")) is not int or not 0 <= task["index"] < len(cluster[task["type"]]):
        return f"needs a task index from 0 to {len(cluster[task['type']]) - 1}"
    return None
