"""The step on TensorFlow with one CPU, where two batches at once keep the cores busier."""

import tensorflow as tf

from bert_blocks.batches.rows import Batch, Nest
from keras_bert_blocks.layers.common import sublayers
from keras_bert_blocks.training.backends.tensorflow_step import TensorFlowRunner
from keras_bert_blocks.training.precision import warn_if_emulated
from keras_bert_blocks.training.step import Logs, Step, StepKind

_HOOKS = {"call", "train_step", "test_step", "predict_step", "compute_loss", "compute_metrics"}
_LARGEST_TO_OVERLAP = 2048  # Tokens. Larger batches keep the cores busy, and take much memory.


def has_only_cpus() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


class CpuRunner(TensorFlowRunner):
    _has_checked_precision = False

    def _on_replica(self, kind: StepKind, batch: Batch) -> tuple[Logs, Nest]:
        if not self._has_checked_precision:
            self._has_checked_precision = True
            warn_if_emulated(self.model)
        return super()._on_replica(kind, batch)

    def may_overlap(self, step: Step) -> bool:
        if self.model.jit_compile or self.model.run_eagerly:
            return False
        batch = step.global_batch
        is_small = batch.rows.token_count(batch.indices) <= _LARGEST_TO_OVERLAP
        return is_small and self._has_no_user_code()

    def _has_no_user_code(self) -> bool:
        """A subclassed or patched layer might keep state, which two threads would race on."""
        return self.model.is_ready_made and all(
            type(layer).__module__.partition(".")[0] in ("keras", "keras_bert_blocks")
            and vars(layer).keys().isdisjoint(_HOOKS)
            for layer in (self.model, *sublayers(self.model))
        )
