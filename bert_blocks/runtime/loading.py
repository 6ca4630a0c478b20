"""A TFLite file with the text methods of the model that it came from."""

import itertools
import os
from typing import Any

import numpy as np

from bert_blocks import checks
from bert_blocks.batches.pair_rows import PairRows
from bert_blocks.batches.rows import map_arrays, take_rows
from bert_blocks.batches.source_rows import SourceRows
from bert_blocks.batches.token_rows import SequenceRows, TokenRows
from bert_blocks.config.bert_config import BertConfig
from bert_blocks.runtime import bundle
from bert_blocks.runtime.in_graph import leave_text_to_the_graph
from bert_blocks.runtime.interpreter import Runtime
from bert_blocks.runtime.text_runtime import TextRuntime
from bert_blocks.storage.atomic import PathLike
from bert_blocks.tasks import TASKS, UNLISTED
from bert_blocks.tasks.custom import CustomTask, filled
from bert_blocks.tasks.shared import familiarity
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.tasks.shared.task import Task
from bert_blocks.text.encoding import Encoding, pad
from bert_blocks.text.tokenizer import Tokenizer

_TOKENS_PER_CALL = 256  # More is no faster, and a masked language model's outputs are large.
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
        tokenizing, so its `tokenizer` is `None`.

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
    if (task := (UNLISTED | TASKS).get(settings.task)) is None:
        raise ValueError(f"{path} has the task {settings.task!r:.80}. Upgrade keras_bert_blocks.")
    with bundle.as_damage(path):
        cls = TFLiteOwnModel if task is CustomTask else TFLiteModel
        runtime = (TextRuntime if settings.max_bytes else Runtime)(content, int(threads))
        return cls(task, runtime, settings, tokenizer)


class TFLiteModel:
    """Runs a task in LiteRT. Its text methods are those of `text_task`."""

    def __init__(
        self,
        task: type[Task],
        runtime: Runtime,
        settings: bundle.Settings,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.task = task.name
        self.text_task = task(self)
        self.tokenizer = tokenizer
        self.fit_record = FitRecord()
        self.labels = settings.labels
        self.max_length = settings.max_length
        self.options = task.check_options(settings.options)
        self._runtime = runtime
        self.config = BertConfig(
            decoder_start_token_id=settings.decoder_start_token_id,
            vocabulary_size=settings.vocabulary_size,
            num_segments=settings.num_segments,
            max_sequence_length=settings.longest_input,
        )
        if settings.max_bytes:
            leave_text_to_the_graph(self.text_task)

    def __getattr__(self, name: str) -> Any:
        if name == "text_task" or name.startswith("_") or not hasattr(self.text_task, name):
            raise AttributeError(f"This TFLite model has no `{name}`. Is its task the right one?")
        return getattr(self.text_task, name)

    def predict(self, x: Any, batch_size: int | None = None, verbose: Any = 0) -> Any:
        """As the Keras model's, for text or token ids. `verbose` has no effect.

        A classifier's file holds probabilities, so its logits are their logarithms: the model's
        own, less a constant in each row.
        """
        rows = self.text_task.rows(self.text_task.as_inputs(x), None, None, None, "predict")
        if not (results := self.infer(rows, batch_size)):
            one = self.predict(self._runtime.blank)
            return map_arrays(lambda array: array[:0], one)
        left = self.tokenizer is not None and self.tokenizer.pads_left
        filler = self.text_task.padding_value
        return map_arrays(lambda *parts: pad(list(parts), filler, left=left), *results)

    def infer(self, rows: TokenRows, batch_size: int | None = None) -> list[Any]:
        _refuse_positions(rows.encodings)
        if isinstance(rows, PairRows):
            first, second = (
                np.array(self.infer(SequenceRows(side), batch_size))
                for side in (rows.encodings, rows.seconds)
            )
            lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
            return list(((first * second).sum(axis=1) / np.maximum(lengths, 1e-24))[:, None])
        results = {}
        if isinstance(rows, SourceRows):
            for row, (source, target) in enumerate(
                zip(rows.sources.encodings, rows.encodings, strict=True)
            ):
                logits = self._runtime.run([source], [target])["logits"][0]
                results[row] = rows.from_full_output(row, logits)
            return list(rows.merge(results).values())
        return [result for result, _ in self.infer_familiar(rows, batch_size)]

    def infer_familiar(self, rows: TokenRows, batch_size: int | None) -> list[tuple[Any, Any]]:
        _refuse_positions(rows.encodings)
        results, shares = {}, np.full(len(rows), np.nan)

        def compute(batch: list[int]) -> None:
            outputs = self._runtime.run([rows.encodings[row] for row in batch])
            shares[batch] = np.ravel(outputs.pop(familiarity.OUTPUT, np.nan))
            for place, row in enumerate(batch):
                output = self.text_task.from_served(take_rows(outputs, place))
                results[row] = rows.from_full_output(row, output)

        self._runtime.map(compute, self._batches(rows.lengths.tolist(), batch_size))
        merged = list(rows.merge(results).values())
        if np.isnan(shares).all():
            return [(result, None) for result in merged]
        return [
            (x, float(own.mean())) for x, own in zip(merged, rows.by_example(shares), strict=True)
        ]

    def _batches(self, lengths: list[int], batch_size: int | None) -> list[list[int]]:
        """Rows of one length go together, so that no padding is computed."""
        if batch_size is not None:
            checks.check_integer("batch_size", batch_size)
        batches = []
        by_length = sorted(range(len(lengths)), key=lengths.__getitem__)
        for length, group in itertools.groupby(by_length, lengths.__getitem__):
            size = batch_size or max(_TOKENS_PER_CALL // length, 1)
            size, members = 1 if self._runtime.sequence_length else size, list(group)
            batches += [members[start : start + size] for start in range(0, len(members), size)]
        return batches

    def __repr__(self) -> str:
        return f"<TFLiteModel for {self.task}, labels={self.labels}, max_length={self.max_length}>"


class TFLiteOwnModel(TFLiteModel):
    """Runs a model that did not come from `build_bert`."""

    def predict(self, x: Any, batch_size: int | None = None, verbose: Any = 0) -> Any:
        """The model's outputs, nested as it gave them, for text or token ids.

        Each text is computed by itself, padded only to a fixed length. Outputs for each token are
        then padded with zeros to the longest. `verbose` has no effect.
        """
        inputs = self.text_task.encode(self.text_task.as_inputs(x))
        _refuse_positions(inputs)
        length = self._runtime.sequence_length
        stand_in = [Encoding(np.zeros(self.max_length, "int32"))]  # It gives empty results a shape.
        if isinstance(self._runtime, TextRuntime):
            stand_in = self.text_task.encode(self._runtime.blank)
        encodings = [filled(e, self.tokenizer, length) for e in inputs or stand_in]
        rows: dict[int, Any] = {}
        for batch in self._batches(list(map(len, encodings)), batch_size):
            outputs = self._runtime.run([encodings[row] for row in batch])
            rows |= {row: take_rows(outputs, place) for place, row in enumerate(batch)}
        left = self.tokenizer is not None and self.tokenizer.pads_left
        return map_arrays(
            lambda name: _stack([rows[row][name] for row in sorted(rows)], left)[: len(inputs)],
            self.options["outputs"],
        )


def _refuse_positions(encodings: list[Encoding]) -> None:
    if encodings and encodings[0].position_ids is not None:
        raise ValueError("A TFLite file takes no `position_ids`. Use the Keras model.")


def _stack(rows: list[np.ndarray], left: bool) -> np.ndarray:
    """Pads along every axis, since attention scores have the length twice."""
    if not rows[0].ndim:
        return np.stack(rows)
    shape = np.max([row.shape for row in rows], axis=0)
    return np.stack(
        [np.pad(row, [(n, 0) if left else (0, n) for n in shape - row.shape]) for row in rows]
    )
