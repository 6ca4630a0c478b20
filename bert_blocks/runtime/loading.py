"""A TFLite file with the text methods of the model that it came from."""

import os
from typing import Any

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import map_arrays
from bert_blocks.runtime import bundle, format_2
from bert_blocks.runtime.interpreter import Runtime
from bert_blocks.runtime.network import Network
from bert_blocks.runtime.text_runtime import AnyLengthRuntime
from bert_blocks.storage.atomic import PathLike
from bert_blocks.tasks import TASKS
from bert_blocks.tasks.custom import CustomTask, padded, split_further, with_further
from bert_blocks.tasks.shared.task import Task
from bert_blocks.text.encoding import Encoding, pad
from bert_blocks.text.tokenizer import Tokenizer

_TASKS: dict[str, type[Task]] = {**TASKS, CustomTask.name: CustomTask}
_MOST_THREADS = 4


def load_tflite(path: PathLike, *, threads: int | None = None) -> "TFLiteModel":
    """Opens a file from `export_tflite`. Neither Keras nor TensorFlow is needed.

    Args:
        path: The file, or a URL that `tf.io.gfile` takes.
        threads: CPU threads to compute on. The default is the cores available, up to four.

    Returns:
        An object with the model's text methods (`classify`, `tag`, `answer`, `embed` and so on),
        `predict` and `report`, and its `task`, `labels`, `tokenizer` and `max_length`. For a
        model of your own, `predict` is the only method. A file that takes text does its own
        tokenizing, so its `tokenizer` is `None`. Texts of any length are cut, or read in windows,
        as the Keras model does it. `config` has only the limits on inputs, such as
        `vocabulary_size`, since a file does not record its architecture.

    Example:

    ```python
    export_tflite(build_bert("bert-tiny", task="embedding"), "embedder.tflite")
    vector = load_tflite("embedder.tflite").embed("A wonderful film.")
    ```
    """
    if threads is None:
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        threads = min(len(cores) or os.cpu_count() or 1, _MOST_THREADS)
    checks.check_integer("threads", threads)
    content, settings, tokenizer = bundle.read(path)
    if (task := _TASKS.get(settings.task)) is None:
        raise ValueError(f"{path} has the task {settings.task!r:.80}. Upgrade keras_bert_blocks.")
    with bundle.as_damage(path):
        if settings.max_bytes is None:
            network = Network(task, Runtime(content, int(threads)), settings, tokenizer)
        else:
            runtime_class = AnyLengthRuntime
            if settings.template is None:
                runtime_class, task = format_2.Format2Runtime, format_2.TASKS.get(task.name, task)
            runtime = runtime_class(content, int(threads), settings)
            network = Network(task, runtime, settings, runtime.tokenizer)
    return (TFLiteOwnModel if task is CustomTask else TFLiteModel)(network, tokenizer)


def _text_method(name: str) -> Any:
    """A property that gives the task's method of that name, if the task has one."""

    def get(model: "TFLiteModel") -> Any:
        if (method := getattr(model.text_task, name, None)) is None:
            raise AttributeError(f"This TFLite model has no `{name}`: its task is {model.task!r}.")
        return method

    return property(get)


class TFLiteModel:
    """What `load_tflite` returns."""

    answer = _text_method("answer")
    classify = _text_method("classify")
    embed = _text_method("embed")
    explain = _text_method("explain")
    fill_mask = _text_method("fill_mask")
    follows = _text_method("follows")
    generate = _text_method("generate")
    parse = _text_method("parse")
    report = _text_method("report")
    tag = _text_method("tag")
    tag_words = _text_method("tag_words")
    texts_to_label = _text_method("texts_to_label")
    zero_shot = _text_method("zero_shot")

    def __init__(self, network: Network, tokenizer: Tokenizer | None) -> None:
        self._network = network
        self.text_task = network.text_task
        self.task = network.text_task.name
        self.tokenizer = tokenizer
        self.labels = network.labels
        self.max_length = network.max_length
        self.options = network.options
        self.config = network.config
        self._pads_left = network.tokenizer is not None and network.tokenizer.pads_left

    @property
    def threshold(self) -> float | None:
        """For a classifier, the least familiarity of a text that is `accepted`."""
        return self._network.threshold

    def predict(self, x: Any, batch_size: int | None = None, verbose: int | str = 0) -> Any:
        """As the Keras model's, for text or token ids. `verbose` has no effect.

        A classifier's file holds probabilities, so its logits are their logarithms: the model's
        own, less a constant in each row.
        """
        rows = self.text_task.rows(self.text_task.as_inputs(x), None, None, None, "predict")
        if not (results := self._network.infer(rows, batch_size)):
            return map_arrays(lambda array: array[:0], self.predict(self._network.runtime.blank))
        filler = self.text_task.padding_value
        return map_arrays(lambda *parts: pad(list(parts), filler, left=self._pads_left), *results)

    def __repr__(self) -> str:
        return f"<TFLiteModel for {self.task}, labels={self.labels}, max_length={self.max_length}>"


class TFLiteOwnModel(TFLiteModel):
    """What `load_tflite` returns for a model that did not come from `build_bert`."""

    def predict(self, x: Any, batch_size: int | None = None, verbose: int | str = 0) -> Any:
        """The model's outputs, nested as it gave them, for text or token ids.

        A model with further inputs takes a dict, as in `{"text": texts, "price": prices}`.
        Each text is computed by itself, padded only to a fixed length. Outputs for each token are
        then padded with zeros to the longest. `verbose` has no effect.
        """
        runtime = self._network.runtime
        x, columns = split_further(x, runtime.further)
        inputs = with_further(self.text_task.encode(self.text_task.as_inputs(x)), columns)
        # Without inputs, one row is still run, to learn the shapes of the empty results.
        stand_in = [Encoding(np.zeros(self.max_length, "int32"))]
        if isinstance(runtime, AnyLengthRuntime):
            stand_in = self.text_task.encode(runtime.blank)
        zeros = {name: np.zeros((1, *x.shape), x.dtype) for name, x in runtime.further.items()}
        stand_in = with_further(stand_in, zeros)
        encodings = [padded(e, self.tokenizer, runtime.sequence_length) for e in inputs or stand_in]
        rows = self._network.run(encodings, batch_size, lambda row, outputs: outputs)

        def stacked(name: str) -> np.ndarray:
            return _stack([rows[row][name] for row in sorted(rows)], self._pads_left)[: len(inputs)]

        return map_arrays(stacked, self.options["outputs"])


def _stack(rows: list[np.ndarray], left: bool) -> np.ndarray:
    """Pads along every axis, since attention scores have the length twice."""
    if not rows[0].ndim:
        return np.stack(rows)
    shape = np.max([row.shape for row in rows], axis=0)
    return np.stack(
        [np.pad(row, [(n, 0) if left else (0, n) for n in shape - row.shape]) for row in rows]
    )
