"""A model as an export needs it: float32, on one device, and apart from the original."""

import concurrent.futures
import random
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from keras_bert_blocks.checkpoints.source import model_weights
from keras_bert_blocks.models import TaskModel
from keras_bert_blocks.models.encoder import BertEncoder

T = TypeVar("T")


def check_exportable(model: Any) -> None:
    if not isinstance(model, TaskModel):
        raise TypeError(
            f"`model` must come from `build_bert`. Received: {type(model).__name__}. "
            "For a model of your own, use Keras's `model.export`."
        )
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            "Exporting needs Keras's TensorFlow backend. Save the model as a .keras file and load "
            "it with KERAS_BACKEND=tensorflow."
        )


def float32_copy(model: TaskModel) -> TaskModel:
    """Call it outside any strategy's scope, for instance through `on_plain_thread`."""
    originals = model_weights(model)
    state = random.getstate()  # New layers draw seeds, which would change a later `fit`.
    copy = type(model)(
        BertEncoder(model.config, dtype="float32", _about_to_load=True),
        tokenizer=model.tokenizer,
        labels=model.labels,
        max_length=model.max_length,
        options=dict(model.options),
        compile=False,
    )
    random.setstate(state)
    for name, weight in model_weights(copy).items():
        weight.assign(keras.ops.convert_to_numpy(originals[name]))
    return copy


def on_plain_thread(function: Callable[[], T]) -> T:
    """Runs `function` outside any strategy's scope, which belongs to the thread that entered it."""
    import tensorflow as tf

    if not tf.distribute.has_strategy():
        return function()
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def export_with_keras(
    model: TaskModel, path: Any, format: str, verbose: Any, signature: Any, options: dict[str, Any]
) -> None:
    """Gives `keras.Model.export` what it cannot work out for a subclassed model."""
    if signature is None:
        signature = [
            {
                name: keras.InputSpec("int32", (None, None), name=name)
                for name in model.export_inputs
            }
        ]
    if keras.backend.backend() != "tensorflow":
        keras.Model.export(model, path, format, verbose, signature, **options)
        return
    import tensorflow as tf

    if format == "litert":  # Keras would allow Flex ops, which phones lack.
        options = {"target_spec": {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}, **options}

    def export() -> None:
        keras.Model.export(float32_copy(model), path, format, verbose, signature, **options)

    model._cluster.on_chief(lambda: on_plain_thread(export))
