"""The private parts of Keras that training calls. Each has a test that guards it.

So do the two that `BertAdamW` overrides, `_clip_gradients` and `_apply_weight_decay`.
"""

from pathlib import Path
from typing import Any

from keras import ops

from keras_bert_blocks.layers.common import Tensor


def get_mask(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Tensor, mask: Tensor | None) -> None:
    """Losses and most metrics leave out what this masks. It works on TensorFlow tensors."""
    tensor._keras_mask = mask


def update_metrics(model: Any, y: Any, y_pred: Any, sample_weight: Any) -> None:
    """Updates the compiled metrics, giving masked entries no weight.

    Keras passes no weights to `metrics=`, and those such as `Precision` ignore masks.
    """
    compiled = model._compile_metrics
    if compiled is None:
        return
    if not compiled.built:
        compiled.build(y, y_pred)
    targets, outputs = compiled._flatten_y(y), compiled._flatten_y(y_pred)
    weights = [None] if sample_weight is None else compiled._flatten_y(sample_weight)
    if len(weights) < len(outputs):
        weights = weights[:1] * len(outputs)
    groups = (compiled._flat_metrics, compiled._flat_weighted_metrics)
    for plain, weighted, target, output, weight in zip(
        *groups, targets, outputs, weights, strict=False
    ):
        mask = get_mask(output)
        real = None if mask is None else ops.cast(mask, "float32")
        if plain:
            plain.update_state(target, output, real)
        if weighted:
            weighted.update_state(target, output, _product(real, weight))


def _product(real: Tensor | None, weight: Tensor | None) -> Tensor | None:
    if real is None or weight is None:
        return weight if real is None else real
    while len(weight.shape) > len(real.shape):
        weight = weight[..., 0]
    return real * weight[(..., *[None] * (len(real.shape) - len(weight.shape)))]


def take_restored_epoch(model: Any) -> int | None:
    """The epoch that a `BackupAndRestore` callback has just restored, if any."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch


def backup_without_folder(callback: Any) -> dict[str, Any]:
    """Attributes with which a `BackupAndRestore` only calls `save_weights`, on a bare name."""
    return {
        "_save_model": lambda: callback.model.save_weights("backup.weights.h5"),
        "delete_checkpoint": False,
    }


def checkpoint_without_folder(callback: Any) -> dict[str, Any]:
    """Attributes with which a `ModelCheckpoint` saves to a bare name, and so makes no folder."""
    full_path = callback._get_file_path
    return {"_get_file_path": lambda *arguments: Path(full_path(*arguments)).name}


def variable_index(optimizer: Any, variable: Any) -> int:
    """A variable's place in the list that the optimizer was built with, on any replica."""
    return optimizer._get_variable_index(variable)


def adam_moments(optimizer: Any, variable: Any) -> tuple[Any, Any]:
    """The variables that hold Adam's two running means for `variable`."""
    index = variable_index(optimizer, variable)
    return optimizer._momentums[index], optimizer._velocities[index]


def is_decayed(optimizer: Any, variable: Any) -> bool:
    """Whether `exclude_from_weight_decay` has left `variable` in."""
    return optimizer._use_weight_decay(variable)
