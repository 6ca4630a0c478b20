"""Short runs of small models with random weights, which need no download."""

import contextlib
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from bert_blocks.config.bert_config import BertConfig
from keras_bert_blocks.builder import build_bert
from keras_bert_blocks.hardware.devices import Scope
from keras_bert_blocks.models.task_model import TaskModel

#: Its head is as wide as BERT's, so that it meets the same attention kernels.
_COMPARED = BertConfig(
    vocabulary_size=100, num_layers=2, hidden_dim=64, num_heads=1, intermediate_dim=128, dropout=0
)
TIMED_PRESET, TIMED_LENGTH, TIMED_BATCH = "bert-mini", 32, 32
_CLASSES, _EPOCHS, _TIMED_STEPS = 4, 4, 4


class Setup(NamedTuple):
    """Where and how a model runs."""

    scope: Scope = contextlib.nullcontext
    dtype: str = "float32"
    jit_compile: bool | str = "auto"


class Outcome(NamedTuple):
    """A model's logits before training, and after."""

    before: np.ndarray
    after: np.ndarray

    def differences(self, reference: "Outcome") -> tuple[float, float]:
        """Of the forward pass, and of what training changed, as shares of the reference's own."""
        return (
            relative_difference(self.before, reference.before),
            relative_difference(self.after - self.before, reference.after - reference.before),
        )


def relative_difference(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


class Trials:
    """Trains on rows of unequal length, with a short last batch, as text gives them."""

    def __init__(self, device_count: int) -> None:
        self._device_count = device_count
        self._batch_size = max(8, device_count)
        random = np.random.default_rng(0)
        lengths = random.integers(3, 17, 2 * self._batch_size - 3)
        mask = (np.arange(16) < lengths[:, None]).astype("int32")
        ids = random.integers(1, _COMPARED.vocabulary_size, mask.shape) * mask
        self._x = {"token_ids": ids, "padding_mask": mask}
        self._y = random.integers(0, _CLASSES, len(ids))

    def train(self, setup: Setup) -> Outcome:
        with setup.scope():
            model = _same_model(setup)
            before = self._predict(model)
            self._fit(model)
            return Outcome(before, self._predict(model))

    def resume(self, setup: Setup) -> np.ndarray:
        """As `train`, but a new model takes over halfway, and the logits are from its file."""

        class Interrupt(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
                if epoch == _EPOCHS // 2:
                    raise InterruptedError

        with tempfile.TemporaryDirectory() as folder, setup.scope():
            with contextlib.suppress(InterruptedError):
                self._fit(_same_model(setup), folder, [Interrupt()])
            self._fit(model := _same_model(setup), folder)
            path = model.cluster.on_chief(lambda: Path(folder, "model.keras"))
            model.save(path)
            return self._predict(keras.saving.load_model(path))

    def time_a_step(self, setup: Setup) -> tuple[float, int]:
        """The seconds that one step takes once it is compiled, and the tokens in it."""
        size = TIMED_BATCH * self._device_count
        with setup.scope():
            settings = {"labels": _CLASSES, "dtype": setup.dtype, "pretrained": False}
            model = build_bert(TIMED_PRESET, task="classification", **settings)
            x = np.random.default_rng(0).integers(1, 1000, (_TIMED_STEPS * size, TIMED_LENGTH))
            ends: list[float] = []
            clock = keras.callbacks.LambdaCallback(
                on_epoch_end=lambda epoch, logs: ends.append(time.perf_counter())
            )
            model.fit(x, np.arange(len(x)) % _CLASSES, size, 2, verbose=0, callbacks=[clock])
        return (ends[1] - ends[0]) / _TIMED_STEPS, size * TIMED_LENGTH

    def _fit(
        self,
        model: TaskModel,
        folder: str | None = None,
        callbacks: list[keras.callbacks.Callback] | None = None,
    ) -> None:
        keras.utils.set_random_seed(0)
        size = self._batch_size
        model.fit(self._x, self._y, size, _EPOCHS, 0, callbacks, checkpoint_dir=folder)

    def _predict(self, model: TaskModel) -> np.ndarray:
        return model.predict(self._x, self._batch_size, verbose=0)


def _same_model(setup: Setup) -> TaskModel:
    """NumPy draws the weights, since each kind of device has its own random numbers."""
    model = build_bert(_COMPARED, task="classification", labels=_CLASSES, dtype=setup.dtype)
    random = np.random.default_rng(0)
    model.set_weights(
        [w if w.ndim < 2 else random.normal(0, 0.1, w.shape) for w in model.get_weights()]
    )
    model.compile(learning_rate=1e-3, jit_compile=setup.jit_compile)
    return model
