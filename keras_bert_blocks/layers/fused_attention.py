"""Attention in one kernel of the backend's, which never writes the scores to memory."""

import functools

import keras
from keras import ops

from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.layers.masks import Visibility
from keras_bert_blocks.layers.scoring import Scorer

_AMPERE = 8


def can_fuse(dtype: str, dropout_rate: float, training: bool | None) -> bool:
    """Keras's op has no dropout. On TensorFlow, where exports are made, it has no kernel either."""
    backend = keras.backend.backend()
    if backend not in ("jax", "torch") or (training and dropout_rate):
        return False
    if backend == "torch" or dtype not in ("float16", "bfloat16"):
        return True
    # JAX asks for products that other devices refuse, and only when the step is compiled.
    return _has_cudnn_attention() or (dtype == "bfloat16" and not _gpu_generation())


class FusedScorer(Scorer):
    """Gives the plain scorer's outputs, but not its weights. See `can_fuse`."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility
    ) -> tuple[Tensor, None]:
        return attend_fused(query, key, value, visibility.mask()), None


def attend_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """From `[B, N, tokens, D]` to the mixed values `[B, queries, N, D]`."""
    batch, _, queries, _ = ops.shape(query)
    keys = ops.shape(key)[2]
    if mask is not None:
        # Some kernels give NaN to a query that may read nothing. Zeroed and shown every key, it
        # attends evenly, as with the plain scorer.
        mask = ops.expand_dims(mask, 1)
        reads_nothing = ops.logical_not(ops.any(mask, axis=-1, keepdims=True))
        query = ops.where(reads_nothing, ops.zeros_like(query), query)
        # cuDNN takes a mask only with a row for each query.
        mask = ops.broadcast_to(ops.logical_or(mask, reads_nothing), (batch, 1, queries, keys))
    query, key, value = (ops.transpose(x, (0, 2, 1, 3)) for x in (query, key, value))
    flash = None if _may_use_flash(queries, keys) else False  # With `None`, Keras asks the device.
    return ops.dot_product_attention(query, key, value, mask=mask, flash_attention=flash)


def _may_use_flash(*lengths: object) -> bool:
    """Rules out the cases of JAX's kernels that Keras does not.

    cuDNN's refuses odd lengths only in the backward pass, when it is too late to choose another.
    The TPU's gives every row the first row's mask. XLA fuses the rest as it sees fit.
    """
    return _has_cudnn_attention() and all(
        isinstance(length, int) and length % 2 == 0 for length in lengths
    )


def _has_cudnn_attention() -> bool:
    return keras.backend.backend() == "jax" and _gpu_generation() >= _AMPERE


@functools.cache
def _gpu_generation() -> int:
    """On JAX: NVIDIA's major compute capability, 1 for another maker's GPU, or 0 without a GPU."""
    import jax

    if (device := jax.local_devices()[0]).platform != "gpu":
        return 0
    major = str(device.compute_capability).partition(".")[0]
    return int(major) if major.isdecimal() else 1
