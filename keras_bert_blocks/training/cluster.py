"""What one process needs to know about, and say to, the others that train with it."""

import contextlib
import json
import os
import pickle
import reprlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import keras
import numpy as np

from bert_blocks.batches.rows import Rows
from bert_blocks.storage.atomic import atomic_path, check_destination, check_room, is_url, writing

T = TypeVar("T")


class OneProcess:
    """A process that trains alone. `Workers` has the same methods for several."""

    strategy: Any = None
    replica_count = 1
    local_replicas: Sequence[int] = (0,)
    default_batch_size = 32
    is_chief = True
    is_multi_worker = False
    #: Whether all the workers must take part whenever one makes or assigns a variable.
    computes_together = False

    def __init__(self) -> None:
        self.distribution = keras.distribution.distribution()
        #: Under `keras.distribution` there is one replica, whose rows all the devices share.
        self.devices_a_replica: int = (
            self.distribution.device_mesh.devices.size if self.distribution else 1
        )

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Where the model's variables have to be made."""
        return self.distribution.scope() if self.distribution else contextlib.nullcontext()

    def gather(self, value: T) -> list[T]:
        return [value]

    def on_chief(self, action: Callable[[], T]) -> T:
        return action()

    def decided_by_chief(self, action: Callable[[], T]) -> T:
        """As `on_chief`, for an action that writes no file but may make or assign variables."""
        if not self.computes_together:
            return self.on_chief(action)
        result = action()
        return self.on_chief(lambda: result)

    def check_data(self, batch_size: int, rows: Rows | None = None) -> None:
        """Refuses data that the replicas cannot share."""

    def check_agreement(self, describe: Callable[[], Mapping[str, object]]) -> None:
        """Refuses workers whose settings differ, since their steps would wait for each other."""

    def watching_peers(self) -> contextlib.AbstractContextManager[None]:
        """Explains the error that the backend raises when another worker is gone."""
        return contextlib.nullcontext()


class Workers(OneProcess):
    """One of the processes that train together, or of a strategy that may have just this one.

    Every worker must call the communicating methods in the same order.
    """

    def _exchange(self, message: bytes) -> list[bytes]:
        """Returns every worker's message, the chief's first."""
        raise NotImplementedError

    def gather(self, value: T) -> list[T]:
        """Returns every worker's `value`, the chief's first. No worker returns before all call."""
        if not self.is_multi_worker:
            return [value]
        # Workers trust each other: neither backend checks who connects to its ports.
        return list(map(pickle.loads, self._exchange(pickle.dumps(value))))

    def on_chief(self, action: Callable[[], T]) -> T:
        """Runs `action` on the chief. All workers wait for it, and get its result or its error."""
        if not self.is_multi_worker:
            return action()
        try:
            result = action() if self.is_chief else None
        except Exception as error:
            self.gather((None, f"{type(error).__name__}: {error}"))
            raise
        result, failure = self.gather((result, None))[0]
        if failure is not None:
            raise OSError(f"The chief worker failed. {failure}")
        return result  # type: ignore[return-value]

    def check_data(self, batch_size: int, rows: Rows | None = None) -> None:
        if batch_size < self.replica_count:
            raise ValueError(
                f"`batch_size` is the global batch, shared by {self.replica_count} replicas, so it "
                f"must be at least {self.replica_count}. Received: batch_size={batch_size}"
            )
        if rows is None or not self.is_multi_worker:
            return
        if len(set(self.gather(rows.fingerprint()))) > 1:
            raise ValueError(
                "The workers were given different examples, or the same ones in another order. "
                "Give each the whole data set, and seed any shuffling or splitting that you do."
            )

    def check_agreement(self, describe: Callable[[], Mapping[str, object]]) -> None:
        if not self.is_multi_worker:
            return
        chiefs, *others = map(json.loads, self.gather(json.dumps(describe(), default=str)))
        for number, theirs in enumerate(others, 1):
            for name in {**chiefs, **theirs}:
                if (first := chiefs.get(name)) != (second := theirs.get(name)):
                    raise ValueError(
                        f"The workers disagree on {name}: the chief has {reprlib.repr(first)}, and "
                        f"worker {number} has {reprlib.repr(second)}. Run the same script on each."
                    )


class StrategyCluster(Workers):
    """The replicas of a `tf.distribute` strategy."""

    def __init__(self, strategy: Any) -> None:
        super().__init__()
        self.strategy = strategy
        self.replica_count = strategy.num_replicas_in_sync
        numbers = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.local_replicas = list(map(int, strategy.experimental_local_results(numbers)))
        self.default_batch_size = max(self.default_batch_size, self.replica_count)
        self.is_chief = 0 in self.local_replicas
        self.is_multi_worker = len(self.local_replicas) < self.replica_count
        self._gather_words: Any = None

    def scope(self) -> contextlib.AbstractContextManager[object]:
        import tensorflow as tf

        is_inside = self.strategy is tf.distribute.get_strategy()
        return contextlib.nullcontext() if is_inside else self.strategy.scope()

    def per_replica(self, values: Any) -> Any:
        """Turns one value for each local replica into an argument for `strategy.run`."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: values[self.local_replicas.index(context.replica_id_in_sync_group)]
        )

    def _exchange(self, message: bytes) -> list[bytes]:
        """Messages are padded to whole words. Pickle ignores what follows its own end."""
        words = np.frombuffer(message + bytes(-len(message) % 8), "int64")
        received = self._all_gather(np.concatenate([[len(words)], words]))
        messages = []
        while len(received):
            words, received = np.split(received[1:], [received[0]])
            messages.append(words.tobytes())
        return messages

    def _all_gather(self, words: np.ndarray) -> np.ndarray:
        import tensorflow as tf

        def all_gather(words: Any) -> Any:
            shares = [words] + [words[:0]] * (len(self.local_replicas) - 1)
            return self.strategy.gather(self.per_replica(shares), axis=0)

        if self._gather_words is None:
            signature = [tf.TensorSpec([None], tf.int64)]
            self._gather_words = tf.function(all_gather, input_signature=signature, autograph=False)
        with self.watching_peers():
            return self._gather_words(words).numpy()

    @contextlib.contextmanager
    def watching_peers(self) -> Iterator[None]:
        if not self.is_multi_worker:
            yield
            return
        import tensorflow as tf

        try:
            yield
        except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as e:
            raise lost_worker() from e


def lost_worker() -> ConnectionError:
    return ConnectionError(
        "Another worker has stopped or cannot be reached. Restart all the workers; "
        "with `checkpoint_dir`, training then resumes."
    )


def write_once(
    cluster: OneProcess, path: Any, write: Callable[[Any], object], size: int, atomic: bool
) -> None:
    """Has the chief `write` about `size` bytes to `path`, which may also be an open file.

    The other workers write a copy and discard it, because saving reads the metrics, and that is
    a collective operation.
    """
    is_path = isinstance(path, str | os.PathLike) and not str(path).startswith("hf://")
    if is_path:
        path = cluster.on_chief(lambda: check_destination(path))
        if is_url(path) and not atomic:
            raise ValueError(
                f"{path} is a URL, which takes a model only as one file and with "
                "`overwrite=True`. Otherwise, save to a local or mounted folder."
            )

    def write_for_real() -> None:
        if not is_path:
            write(path)
            return
        with writing(path), atomic_path(path) if atomic else contextlib.nullcontext(path) as target:
            check_room(target, size)
            write(target)

    if not cluster.is_chief:
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch, Path(path).name))
    cluster.on_chief(write_for_real)
