"""The step on PyTorch."""

from collections.abc import Callable

import keras
import torch

from bert_blocks import checks
from bert_blocks.batches.rows import Batch, GlobalBatch, Nest
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.training.step import Gradients, Logs, Runner, StepKind, T


class TorchRunner(Runner):
    def build(self, global_batch: GlobalBatch, training: bool) -> None:
        if self.cluster.distribution or torch.distributed.is_initialized():
            raise ValueError("On PyTorch this model trains on one device. For more, use JAX.")
        super().build(global_batch, training)

    def _needs_static_shapes(self) -> bool:
        if self.model.jit_compile:
            checks.announce("On PyTorch the steps run eagerly, so `jit_compile` is not used.")
        return False

    def _execute(
        self, kind: StepKind, global_batch: GlobalBatch | None, batches: list[Batch]
    ) -> tuple[Logs, Nest]:
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.set_grad_enabled(kind == "train"), torch.random.fork_rng(gpus, kind == "train"):
            if global_batch and kind == "train":
                # Keras's dropout draws from PyTorch's global generator, which no checkpoint holds.
                updates = int(self.model.optimizer.iterations.numpy())
                torch.manual_seed(hash((global_batch.seed, updates, self.pending_batches)))
            logs, outputs = super()._execute(kind, global_batch, batches)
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
