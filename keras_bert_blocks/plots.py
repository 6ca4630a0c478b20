"""Pictures of attention, training and mistakes. Each function returns a matplotlib `Figure`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.text.inputs import Text, is_one_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from numpy.typing import ArrayLike

    from keras_bert_blocks.models.task_model import TaskModel

_MOST_TOKENS = 128  # Past this the labels cannot be read.


def _figure(width: float, height: float) -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "Pictures need matplotlib: install this package's `plot` extra."
        ) from error
    return Figure((width, height), layout="constrained")


def _text_style(texts: Iterable[str]) -> dict[str, Any]:
    """How to draw the user's texts: in fonts that have their characters, with "$" as itself."""
    return {"parse_math": False, "usetex": False, "fontfamily": _font_families("".join(texts))}


def _font_families(text: str) -> list[str]:
    """matplotlib's configured fonts, and then installed ones for the characters that they lack."""
    from matplotlib import font_manager, rcParams

    def covered_by(path: str) -> set[str]:
        font = font_manager.get_font(path)
        return {character for character in missing if font.get_char_index(ord(character))}

    families = list(rcParams["font.family"])
    missing = {character for character in text if character.isprintable()}
    for family in families:
        missing -= covered_by(font_manager.findfont(font_manager.FontProperties([family])))
    # The disk is searched, because matplotlib's cached list lacks fonts that were installed later.
    installed = []
    for path in sorted(font_manager.findSystemFonts()) if missing else ():
        # matplotlib refuses damaged fonts, and those made of bitmaps, such as most emoji fonts.
        with contextlib.suppress(OSError, RuntimeError):
            entry = font_manager.ttfFontProperty(font_manager.get_font(path))
            installed.append((covered_by(path), entry))
    # The font that has most of the characters comes first, and a regular one before its bold.
    installed.sort(key=lambda font: (-len(font[0]), font[1].weight != 400))
    for characters, entry in installed:
        if characters & missing:
            font_manager.fontManager.addfont(entry.fname)
            families.append(entry.name)
            missing -= characters
    if missing:
        checks.announce(
            f"No installed font can draw {''.join(sorted(missing))[:20]!r}. Install one for that "
            "script, such as one of Google's Noto fonts."
        )
    return families


def _label_cells(axes: Axes, names: Sequence[str], **style: Any) -> None:
    style |= _text_style(map(str, names))
    axes.set_xticks(
        range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", **style
    )
    axes.set_yticks(range(len(names)), names, **style)


def plot_attention(
    model: TaskModel, text: Text, *, layer: int = -1, head: int | None = None
) -> Figure:
    """Shows how much each token (a row) attends to each other (a column).

    Args:
        model: A model from `build_bert`.
        text: One text or pair.
        layer: The layer, counted from 0, or back from -1.
        head: The head. The default is the mean of all.
    """
    if not is_one_text(text):
        raise TypeError(f"`text` must be one string or pair. Received: {type(text).__name__}")
    if model.config.num_decoder_layers:
        raise ValueError("The attention of an encoder-decoder cannot be plotted as one square.")
    config = model.config
    for name, value, count in [
        ("layer", layer, config.num_layers),
        ("head", head, config.num_heads),
    ]:
        if not -count <= (value or 0) < count:
            raise ValueError(f"`{name}` must be from 0 to {count - 1}. Received: {value}")
    tokenizer = model.text_task.need_tokenizer()
    inputs = tokenizer([text])
    tokens = [
        tokenizer.decode([token_id], skip_special_tokens=False).strip()
        for token_id in inputs["token_ids"][0]
    ]
    if len(tokens) > _MOST_TOKENS:
        raise ValueError(f"The text has {len(tokens)} tokens, and at most {_MOST_TOKENS} fit.")
    scores = model.encoder(inputs, return_attention_scores=True)["attention_scores"][layer]
    weights = keras.ops.convert_to_numpy(keras.ops.cast(scores, "float32"))[0]

    side = 3 + 0.2 * len(tokens)
    figure = _figure(side + 1, side)
    axes = figure.subplots()
    image = axes.imshow(weights.mean(axis=0) if head is None else weights[head], "Blues", vmin=0)
    _label_cells(axes, tokens, fontsize=9)
    heads = "mean of heads" if head is None else f"head {head % len(weights)}"
    title = f"Layer {layer % model.config.num_layers}, {heads}"
    axes.set(title=title, xlabel="Token attended to", ylabel="Token attending")
    figure.colorbar(image, label="Attention weight", shrink=0.8)
    return figure


def plot_history(history: keras.callbacks.History | Mapping[str, list[float]]) -> Figure:
    """Shows each metric by epoch. `history` is what `fit` returns, or its `.history`."""
    series = history if isinstance(history, Mapping) else history.history
    names = list(dict.fromkeys(name.removeprefix("val_") for name in series))
    if not names:
        raise ValueError("The history is empty. Pass what `fit` returned.")
    names.sort(key=lambda name: name != "loss")
    longest = max(map(len, series.values()))
    epochs = 1 + np.array(range(longest) if isinstance(history, Mapping) else history.epoch)
    columns = min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    figure = _figure(4 * columns, 3.2 * rows)
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number)
        for key, label, color in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
            if values := series.get(key):
                every = len(epochs) // len(values)  # `validation_freq` leaves fewer values.
                measured_at = epochs[every - 1 :: every][: len(values)]
                axes.plot(measured_at, values, "o-", label=label, color=color)
        axes.set_title(name, **_text_style([name]))
        axes.set_xlabel("Epoch")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def plot_confusion_matrix(matrix: ArrayLike, labels: Sequence[str]) -> Figure:
    """Shows the `confusion_matrix` of a classifier's `report`, shaded by share of each row."""
    matrix = np.asarray(matrix)
    if matrix.shape != (len(labels), len(labels)):
        raise ValueError(
            f"`matrix` must have a row and a column for each of the {len(labels)} labels. "
            f'Received shape {matrix.shape}. Pass `model.report(x, y)["confusion_matrix"]`.'
        )
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    side = min(3 + 0.45 * len(labels), 24)
    figure = _figure(side + 1, side)
    axes = figure.subplots()
    image = axes.imshow(shares, "Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(matrix):
        if count or len(labels) <= 10:
            color = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, f"{count:,}", ha="center", va="center", color=color)
    _label_cells(axes, list(labels))
    axes.set(xlabel="Predicted label", ylabel="True label")
    figure.colorbar(image, label="Share of the true label", shrink=0.8)
    return figure
