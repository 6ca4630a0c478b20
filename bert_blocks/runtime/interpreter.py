"""Runs a file's signature in LiteRT."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from ai_edge_litert.interpreter import Interpreter, SignatureRunner

from bert_blocks.quiet import quiet
from bert_blocks.tasks.custom import TEXT_INPUTS, TOKEN_INPUTS, FurtherInput
from bert_blocks.text.encoding import Encoding, pad

Arrays = dict[str, np.ndarray]
T = TypeVar("T")
_BATCHES_PER_THREAD = 16
_LARGEST_TO_COPY = 2**27  # The bytes of a file whose weights each thread may pack for itself.
_OPEN: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


class _Worker(threading.local):
    """In a worker thread of `Runtime.map`, `run` is an interpreter that no other thread uses."""

    run: SignatureRunner | None = None


class Runtime:
    """Token ids in, named outputs out. Threads may share it, and then take turns.

    In a forked process it starts LiteRT again, because the threads that computed are not copied.
    """

    #: Whether `run` takes more than one row, if the graph's shapes allow it.
    takes_batches = True

    def __init__(self, content: bytes, threads: int = 1) -> None:
        self._content, self._threads = content, threads
        self._lock, self._bulk_lock = threading.Lock(), threading.Lock()
        self._run = self._start(threads)
        self._worker_runners: list[SignatureRunner] = []  # One for each worker thread of `map`.
        self._worker = _Worker()
        details = self._run.get_input_details()
        self._shapes = {name: x["shape_signature"].tolist() for name, x in details.items()}
        #: The inputs of a user's own model that no tokenizer makes.
        self.further = {
            name: FurtherInput(np.dtype(each["dtype"]).name, tuple(self._shapes[name][1:]))
            for name, each in details.items()
            if name not in (*TOKEN_INPUTS, *TEXT_INPUTS, "decoder_token_ids")
        }
        width = self._shapes.get("token_ids", [-1])[-1]
        #: The one length that a static graph takes, or `None`.
        self.sequence_length: int | None = width if width > 0 else None
        #: The smallest input that the file takes, from which `predict` learns the outputs' shapes.
        self.blank: Any = {"token_ids": [[0]], "padding_mask": [[1]]}
        _watch_forks()
        _OPEN.add(self)

    def _start(self, threads: int) -> SignatureRunner:
        with quiet():
            interpreter = Interpreter(model_content=self._content, num_threads=threads)
            interpreter.allocate_tensors()
        return interpreter.get_signature_runner()

    def forget_threads(self) -> None:
        """Called in a forked child, which has copies of the interpreters but not their threads."""
        # Freeing the interpreter would wait for those threads forever, so it is leaked.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._run))
        self._run, self._worker_runners = None, []
        self._lock, self._bulk_lock = threading.Lock(), threading.Lock()

    def __call__(self, inputs: Arrays) -> Arrays:
        if self._worker.run is not None:
            return self._worker.run(**inputs)
        with self._lock:
            self._run = self._run or self._start(self._threads)
            return self._run(**inputs)

    def map(self, function: Callable[[Any], T], batches: list[Any]) -> list[T]:
        """Applies a function that calls this runtime. Many batches are dealt out to the threads.

        That is quicker than all threads sharing each op, but each thread packs the weights again.
        """
        is_worth_it = self._threads > 1 and len(batches) >= _BATCHES_PER_THREAD * self._threads
        if not (is_worth_it and len(self._content) <= _LARGEST_TO_COPY):
            return list(map(function, batches))
        with self._bulk_lock:
            self._worker_runners = self._worker_runners or [
                self._start(1) for _ in range(self._threads)
            ]
            free = self._worker_runners.copy()

            def take_one() -> None:
                self._worker.run = free.pop()

            with ThreadPoolExecutor(self._threads, initializer=take_one) as workers:
                try:
                    results = workers.map(function, batches)
                except RuntimeError:  # Python gives workers no work once its main thread is ending.
                    results = map(function, batches)
                return list(results)

    def inputs(self, encodings: list[Encoding], targets: list[Encoding] | None = None) -> Arrays:
        """`targets` are a decoder's inputs. Without them, a decoder is given the sources' ids."""
        inputs = as_inputs(encodings, self.sequence_length)
        decoder = as_inputs(targets, self.sequence_length) if targets else inputs
        inputs["decoder_token_ids"] = decoder["token_ids"]
        return {name: inputs[name] for name in self._shapes}

    def run(self, encodings: list[Encoding], targets: list[Encoding] | None = None) -> Arrays:
        return self(self.inputs(encodings, targets))


@functools.cache
def _watch_forks() -> None:
    def after_fork() -> None:
        for runtime in _OPEN:
            runtime.forget_threads()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=after_fork)


def as_inputs(encodings: list[Encoding], length: int | None = None) -> Arrays:
    """Stacks rows into a graph's inputs. The padding's ids are 0, since the mask hides them."""
    masks = [
        np.ones(len(e), "int32") if e.padding_mask is None else e.padding_mask for e in encodings
    ]
    segments = [
        np.zeros(len(e), "int32") if e.segment_ids is None else e.segment_ids for e in encodings
    ]
    return {
        "token_ids": pad([e.token_ids for e in encodings], 0, length),
        "padding_mask": pad(masks, 0, length),
        "segment_ids": pad(segments, 0, length),
        **further_inputs(encodings),
    }


def further_inputs(encodings: list[Encoding]) -> Arrays:
    rows = [encoding.further or {} for encoding in encodings]
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
