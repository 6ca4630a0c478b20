"""The step on PyTorch."""

import contextlib
import functools
from collections.abc import Callable

import keras
import numpy as np
import torch

from bert_blocks import checks
from bert_blocks.batches.rows import Batch, GlobalBatch, Nest, checksum, map_arrays
from keras_bert_blocks.layers.common import Tensor, values_unread
from keras_bert_blocks.training.step import Gradients, Logs, Runner, Step, T


class TorchRunner(Runner):
    def build(self, global_batch: GlobalBatch, training: bool) -> None:
        if self.cluster.distribution or torch.distributed.is_initialized():
            raise ValueError("On PyTorch this model trains on one device. For more, use JAX.")
        super().build(global_batch, training)

    def needs_static_shapes(self) -> bool:
        if self.model.jit_compile:
            checks.announce("On PyTorch the steps run eagerly, so `jit_compile` is not used.")
        return False

    def to_device(self, batches: list[Batch]) -> list[Batch]:
        def copied(array: np.ndarray) -> Tensor:
            with keras.device("cpu"):
                tensor = keras.ops.convert_to_tensor(array)
            if self._device.type != "cuda":
                return tensor.to(self._device)
            # From ordinary memory, the copy would wait for the step that is running.
            return tensor.pin_memory().to(self._device, non_blocking=True)

        return map_arrays(copied, batches)

    @functools.cached_property
    def _device(self) -> torch.device:
        """That of the weights, since `keras.device` holds only for the thread that entered it."""
        weights = self.model.weights
        return weights[0].value.device if weights else keras.ops.zeros(()).device

    def _execute(self, step: Step) -> tuple[Logs, Nest]:
        batch, trains = step.global_batch, step.kind == "train"
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        # Token ids were checked before they were batched. Another look would wait for the device.
        unread = values_unread() if batch.rows.ragged else contextlib.nullcontext()
        with torch.set_grad_enabled(trains), torch.random.fork_rng(gpus, trains), unread:
            if trains:
                # Keras's dropout draws from PyTorch's global generator, which no checkpoint holds.
                place = batch.offset, checksum([batch.indices]), self.pending_batches
                torch.manual_seed(hash((batch.seed, place)))
            logs, outputs = super()._execute(step)
        return {name: v.detach() if torch.is_tensor(v) else v for name, v in logs.items()}, outputs

    def _differentiate(self, function: Callable[[], tuple[Tensor, T]]) -> tuple[Gradients, T]:
        loss, results = function()
        weights = [weight.value for weight in self.model.trainable_weights]
        if not loss.requires_grad:
            return [None] * len(weights), results
        return list(torch.autograd.grad(loss, weights, allow_unused=True)), results

    @torch.no_grad()
    def _apply(self, gradients: list[Tensor], weights: list[keras.Variable]) -> None:
        super()._apply(gradients, weights)
