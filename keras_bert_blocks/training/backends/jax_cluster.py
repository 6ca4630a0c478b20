"""Several JAX processes, which `jax.distributed` has joined."""

import contextlib
from collections.abc import Iterator

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils

from bert_blocks.batches.grids import power_of_two
from keras_bert_blocks.training.cluster import Workers, lost_worker

_SHORT_MESSAGE = 1024  # Bytes. These travel with their lengths, in one exchange.
#: Words in the errors that the collectives of CPUs, GPUs and TPUs give when a peer is gone.
_SIGNS_OF_A_LOST_PEER = ("gloo", "nccl", "connection", "heartbeat", "unavailable")


class JaxCluster(Workers):
    """Each process collates the whole global batch, and gives its own devices their rows of it.

    So there is one replica, as in a single process, and XLA divides its work.
    """

    computes_together = True

    def __init__(self) -> None:
        super().__init__()
        if not isinstance(self.distribution, keras.distribution.DataParallel):
            raise ValueError(
                f"JAX has {jax.process_count()} processes, which train together only under "
                f"`keras.distribution.DataParallel`. Received: {type(self.distribution).__name__}"
            )
        self.is_chief = jax.process_index() == 0
        self.is_multi_worker = True

    def _exchange(self, message: bytes) -> list[bytes]:
        start = len(message).to_bytes(8) + message[:_SHORT_MESSAGE].ljust(_SHORT_MESSAGE)
        messages = []
        with self.watching_peers():
            starts = multihost_utils.process_allgather(np.frombuffer(start, "uint8"))
            for sender, received in enumerate(map(np.ndarray.tobytes, starts)):
                length, text = int.from_bytes(received[:8]), received[8:]
                if length > _SHORT_MESSAGE:
                    text = _broadcast(message, length, sender)
                messages.append(text[:length])
        return messages

    @contextlib.contextmanager
    def watching_peers(self) -> Iterator[None]:
        """JAX runs steps in the background, so the error comes with whatever next reads a value."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # JAX starts its runtime's errors with a status, such as "UNKNOWN:".
            status, _, text = str(error).partition(":")
            if status.isupper() and any(
                s in f"{status}{text}".lower() for s in _SIGNS_OF_A_LOST_PEER
            ):
                raise lost_worker() from error
            raise


def _broadcast(message: bytes, length: int, sender: int) -> bytes:
    """Pads to a power of two, since JAX compiles the exchange anew for each size."""
    is_sender = sender == jax.process_index()
    padded = np.frombuffer((message if is_sender else b"").ljust(power_of_two(length)), "uint32")
    return np.asarray(multihost_utils.broadcast_one_to_all(padded, is_sender)).tobytes()
