"""Keras's own `export`, and where any export is made: on one machine's CPU."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import keras

from bert_blocks.batches.rows import Nest
from bert_blocks.storage.atomic import atomic_path, check_destination, check_replaceable, writing
from keras_bert_blocks.layers.variants.tiles import without_loops
from keras_bert_blocks.training.cluster import StrategyCluster

if TYPE_CHECKING:
    from keras_bert_blocks.models.task_model import TaskModel

T = TypeVar("T")


def on_cpu(function: Callable[[], T]) -> T:
    """Runs `function` on this machine's CPU, and outside any strategy's scope.

    In "float32", GPUs multiply with 10 bits of precision and TPUs with 7, which no check of an
    export would pass. Device and strategy scopes belong to the thread that entered them.
    """
    import tensorflow as tf

    def run() -> T:
        with tf.device(None), tf.device("CPU:0"):  # The first forgets a remote job.
            return function()

    if not tf.distribute.has_strategy():
        return run()
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(run).result()


def on_chief(model: keras.Model, function: Callable[[], T]) -> T:
    """As `on_cpu`, but on one of the workers that hold `model`. All get the result."""
    return StrategyCluster(model.distribute_strategy).on_chief(lambda: on_cpu(function))


def export_with_keras(
    model: TaskModel,
    path: Any,
    format: str,
    verbose: bool | None,
    signature: Nest,
    options: dict[str, Any],
) -> None:
    """Gives `keras.Model.export` what it cannot work out for a subclassed model."""
    if signature is None:
        signature = [
            {
                name: keras.InputSpec("int32", (None, None), name=name)
                for name in model.text_task.export_inputs
            }
        ]
    path = check_destination(path)
    if format in ("tf_saved_model", "xla_saved_model") and isinstance(path, str):
        check_replaceable(path, "saved_model.pb", "a SavedModel")
    is_remote = isinstance(path, str)
    if is_remote and format == "openvino":
        raise ValueError(f"OpenVINO writes two local files, so {path} will not do. Name a file.")

    def export(source: TaskModel) -> None:
        # Keras would take a URL for a local path.
        with (
            atomic_path(path) if is_remote else contextlib.nullcontext(path) as local,
            writing(path),
        ):
            talks = False if is_remote else verbose
            with without_loops() if format == "litert" else contextlib.nullcontext():
                keras.Model.export(source, str(local), format, talks, signature, **options)

    if keras.backend.backend() != "tensorflow":
        source = model.float32_copy() if model.encoder.lora_rank else model
        model.cluster.on_chief(lambda: export(source))
        return
    import tensorflow as tf

    if format == "litert":  # Keras would allow Flex ops, which phones lack.
        options = {"target_spec": {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}, **options}
    on_chief(model, lambda: export(model.float32_copy()))
