"""The step on TensorFlow with one CPU, where passes over memory cost as much as the products."""

from typing import Any

import tensorflow as tf

from bert_blocks.batches.rows import Batch, GlobalBatch
from keras_bert_blocks.training.backends.tensorflow_step import TensorFlowRunner
from keras_bert_blocks.training.precision import warn_if_emulated
from keras_bert_blocks.training.step import Logs

_HOOKS = {"call", "train_step", "test_step", "predict_step", "compute_loss", "compute_metrics"}
_LARGEST_TO_OVERLAP = 2048  # Tokens. Larger batches keep the cores busy, and take much memory.


def has_only_cpus() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


def _is_all_ours(model: Any) -> bool:
    """Whether it is one of our task models, or a distiller of two, with no subclass or patch."""
    return model._is_ready_made and all(
        type(layer).__module__.partition(".")[0] in ("keras", "keras_bert_blocks")
        and vars(layer).keys().isdisjoint(_HOOKS)
        for layer in model._flatten_layers()
    )


class CpuRunner(TensorFlowRunner):
    def _on_replica(self, kind: str, batch: Batch) -> tuple[Logs, Any]:
        if not self._functions and not self.model.run_eagerly:
            warn_if_emulated(self.model)
        return super()._on_replica(kind, batch)

    def may_overlap(self, global_batch: GlobalBatch) -> bool:
        if self.model.jit_compile or self.model.run_eagerly:
            return False
        is_small = global_batch.rows.token_count(global_batch.indices) <= _LARGEST_TO_OVERLAP
        return is_small and _is_all_ours(self.model)
