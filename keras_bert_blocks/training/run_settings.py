"""The settings that may change between a run and its resumption, and what to say when they do."""

import json
import warnings
from typing import Any

import keras
import numpy as np

from bert_blocks.batches.rows import checksum
from keras_bert_blocks.training.any_optimizer import inner_optimizer

_WEIGHTS = "starting weights"
# These matter only at the start of a run, so a resumed run cannot use new values.
_FIXED = ("seed", _WEIGHTS)


def describe(model: keras.Model, seed: int) -> dict[str, Any]:
    """What the script asks for, as JSON holds it."""
    optimizer = inner_optimizer(model.optimizer).get_config()
    del optimizer["name"]
    settings = {
        "seed": seed,
        _WEIGHTS: [checksum([keras.ops.convert_to_numpy(weight)]) for weight in model.weights],
        "loss": model.loss,
        "loss_weights": getattr(model._compile_loss, "_user_loss_weights", None),
        "learning rate": optimizer.pop("learning_rate"),
        **optimizer,
    }
    with warnings.catch_warnings(action="ignore"):  # Keras warns of a lambda in a loss's config.
        return json.loads(json.dumps(settings, default=_plain, skipkeys=True))


def _plain(value: Any) -> Any:
    if hasattr(value, "get_config"):
        return {type(value).__name__: {k: v for k, v in value.get_config().items() if k != "name"}}
    if hasattr(value, "__code__"):
        code = value.__code__
        numbers = [constant for constant in code.co_consts if isinstance(constant, int | float)]
        return [value.__name__, code.co_names, numbers]
    return np.asarray(value).tolist() if hasattr(value, "__array__") else type(value).__name__


def carry_over(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The settings that a resumed run goes on with."""
    changeable = {name: value for name, value in now.items() if name not in _FIXED}
    return changeable | {name: before[name] for name in _FIXED if name in before}


def explain(
    before: dict[str, Any],
    now: dict[str, Any],
    reached: list[int],
    weight_names: list[str],
    finished: bool,
) -> str | None:
    """Says what differs and what is done. `reached` has a checksum of each saved weight."""
    if "loss" not in before and before["learning rate"] is None:
        before = {"seed": before["seed"]}  # An older file, which did not record its schedule.
    changed = [name for name in before if name in now and before[name] != now[name]]
    # A model that has the checkpoint's weights already is being trained further, not started anew.
    goes_on = now[_WEIGHTS] == reached != before.get(_WEIGHTS)
    unused = [name for name in changed if name in _FIXED and not goes_on]
    used = [name for name in changed if name not in _FIXED]
    unknown = [name for name in ("loss", _WEIGHTS) if name not in before and finished]
    if not (used or unused or unknown):
        return None

    def detail(name: str) -> str:
        old, new = before[name], now[name]
        if name == _WEIGHTS:
            others = [path for path, a, b in zip(weight_names, old, new, strict=True) if a != b]
            return f"{name} ({len(others)} of {len(new)}, such as {others[0]})"
        is_short = name != "seed" and all(isinstance(x, int | float | None) for x in (old, new))
        shown = [f"{x:g}" if isinstance(x, float) else x for x in (old, new)]
        return f"{name} ({shown[0]} then, {shown[1]} now)" if is_short else name

    sentences = []
    if used or unused:
        sentences.append(f"These differ from that run: {', '.join(map(detail, used + unused))}.")
    if unknown:
        sentences.append(f"It has no record of its {' or '.join(unknown)} to compare.")
    if finished:
        sentences.append("It is finished, so nothing was trained: the model now has its weights.")
    else:
        new = f", with the new {', '.join(used)}" if used else ""
        sentences.append(f"Training resumes from its weights and its seed{new}.")
    if "seed" in unused:
        sentences.append("A script that sets no seed has a new seed and a new head each time.")
    return " ".join([*sentences, "To train from the start, use a new folder."])
