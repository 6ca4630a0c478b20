"""Divides a budget of bytes among a student's vocabulary, width, layers, heads and units."""

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bert_blocks.config.bert_config import BertConfig
from bert_blocks.text.pruning import VocabularyRanking
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.export.tflite.exporting import QUANTIZATIONS
from keras_bert_blocks.export.tflite.quantize import SMALLEST_SIDE
from keras_bert_blocks.export.tflite.size import FileSize
from keras_bert_blocks.models.task_model import TaskModel
from keras_bert_blocks.shrinking.pruning import head_size
from keras_bert_blocks.shrinking.student import student_config

_WEIGHT_BYTES = dict(zip(QUANTIZATIONS, (4, 2, 1, 0.5), strict=True))
TOKEN_BYTES = 16  # About what a piece adds to the tokenizer's tables.
_NARROWEST = 64
# A student's width is the first factor times the cube root of its count of weights. Narrowing
# damages every layer at once, so a teacher within the second factor of that width keeps its own.
_WIDTH_FOR_WEIGHTS, _SPARED = 2.05, 1.15
# Losing 1% of the tokens of new texts is taken to do as much harm as losing 30% of the layers.
_TOKEN_HARM = 30
# Real traffic strays further from the data than a sample of the data does, and a row of the table
# costs no time. So the table gets at least this share of the spare bytes.
_TABLE_SHARE = 0.6
# At a scale of t, a student keeps t ** power of each part. Thin layers lose less than missing ones.
_LAYERS_POWER, _HEADS_POWER, _UNITS_POWER = 0.7, 0.9, 1.3
_FEWEST_CODES = 32  # Bytes. With fewer, words are mixed up, however narrow their vectors are.
_LONGEST_RUN = 12  # The most numbers that one code stands for, so that a wider table gets more.
_NARROWEST_CODED = 192  # In a narrower table, codes would not halve a token's bytes.
# Codes lose more than rounding does, so they are for tables that would otherwise keep less than
# this share of the pieces of the data's scripts.
_TOO_FEW_TOKENS = 0.6
_REFINING_SHARE = 0.17  # The least part of a quantized table that goes to further rows of codes.
_CODED_TOKEN_BYTES = TOKEN_BYTES + 4  # With its rank, its length and whether it is readable.
_DRIFT_BYTES = 60_000  # More than files of this version hold beyond those of 0.1.0.
#: Fields of a student's config.
Overrides = dict[str, Any]
_SCALES = np.linspace(0, 1, 201)
_Sizer = Callable[[Overrides], int]


class Shape(NamedTuple):
    """`size` bounds the file's bytes. The rest is for `make_student`."""

    overrides: Overrides
    tokenizer: Tokenizer
    size: int
    token_order: list[int]

    def __str__(self) -> str:
        text = (
            "{num_layers:,} layers, {hidden_dim:,} channels, {num_heads:,} heads, "
            "{intermediate_dim:,} feed-forward units and {tokens:,} tokens"
        ).format(**self.overrides, tokens=self.tokenizer.vocabulary_size)
        return f"{text} as codes" if self.overrides["token_codes"] else text


def precision_that_fits(
    model: TaskModel, config: BertConfig, budget: float, least: str
) -> str | None:
    """The finest quantization, down to `least`, in which all of `config` fits without training."""
    tokenizer = model.text_task.need_tokenizer()
    for quantization in QUANTIZATIONS[: QUANTIZATIONS.index(least) + 1]:
        # `FileSize` takes seconds for a large vocabulary, so a rough count comes first.
        may_fit = config.count_params() * _WEIGHT_BYTES[quantization] < 2 * budget
        may_fit &= quantization != "int4"
        if may_fit and FileSize(model, tokenizer, quantization)(config) <= budget:
            return quantization
    return None


class Planner:
    """Plans students of a teacher's `config`. `model` has their task, labels and tokenizer."""

    def __init__(
        self, model: TaskModel, config: BertConfig, ranking: VocabularyRanking, quantization: str
    ) -> None:
        self._model, self._config, self._quantization = model, config, quantization
        self._tokenizer = model.text_task.need_tokenizer()
        self._ranking = ranking
        self._is_plain = config.block == "transformer"
        # An embedder's vectors must stay comparable with its teacher's.
        self._may_narrow = self._is_plain and model.task_class.output_kind != "vector"

    def plan(self, budget: float, may_use_codes: bool = True) -> Shape:
        fewest = self._ranking.fewest
        tokenizer, size_of = self._sizer(fewest)
        narrowest = self._scaled(self._width_for(0), 0)
        if (least := size_of(narrowest)) > budget:
            raise ValueError(
                f"No student of this model fits in {budget / 1e6:g} MB with its tokenizer and "
                f"labels. The smallest budget that can be met in {self._quantization} is "
                f"{math.ceil(least / 1e4) / 100:g} MB."
            )
        width = self._width(budget, budget - least, size_of)
        spare = budget - size_of(self._scaled(width, 0))
        if may_use_codes and (coded := self._with_codes(budget, width, spare)):
            return coded
        count = self._vocabulary_size(budget, width, size_of)
        count = min(count, self._tokenizer.vocabulary_size)
        while count > fewest:
            larger = self._sizer(count)
            if larger[1](self._scaled(width, 0)) <= budget:
                tokenizer, size_of = larger
                break
            count = (count + fewest) // 2
        shape = self._largest_layers(budget, width, size_of)
        return self._shape(shape, tokenizer, size_of)

    def _with_codes(self, budget: float, width: int, spare: float) -> Shape | None:
        """A student with a quantized table, or `None` if that would not pay."""
        ranking, room = self._ranking, _TABLE_SHARE * spare
        columns = self._config.embedding_dim or width
        plain_count = ranking.fewest + room / self._token_bytes(width)
        if columns < _NARROWEST_CODED or plain_count >= _TOO_FEW_TOKENS * ranking.useful:
            return None
        room += ranking.fewest * self._token_bytes(width)
        first_rows = (1 - _REFINING_SHARE) * room
        most_codes = max(first_rows / ranking.useful - _CODED_TOKEN_BYTES, _FEWEST_CODES)
        run = min(math.ceil(columns / most_codes), _LONGEST_RUN)
        codes = math.ceil(columns / run)
        count = min(int(first_rows / (codes + _CODED_TOKEN_BYTES)), ranking.useful)
        if count <= plain_count:
            return None
        tokenizer, size_of = self._sizer(count)

        def sizer(refined: int) -> _Sizer:
            return lambda shape: size_of(shape | {"token_codes": codes, "refined_tokens": refined})

        def most_refined(layers: Overrides, limit: float) -> int:
            return bisect.bisect_right(range(1, count + 1), limit, key=lambda n: sizer(n)(layers))

        fewest_layers = self._scaled(width, 0)
        if sizer(0)(fewest_layers) > budget:
            return None
        refined = most_refined(fewest_layers, budget - (1 - _TABLE_SHARE) * spare)
        layers = self._largest_layers(budget, width, sizer(refined))
        refined = most_refined(layers, budget)  # What the layers have left over.
        table = {"token_codes": codes, "refined_tokens": refined}
        return self._shape(layers | table, tokenizer, size_of)

    def as_begun(self, budget: float, begun: dict[str, Any]) -> Shape | None:
        """The shape of the student that a training checkpoint describes, if it suits `budget`.

        The plan changes from one version to the next, and so does what a file holds beside its
        network. A shape that is further off belongs to another run, which resuming will refuse.
        """
        overrides, count = self._scaled(self._config.hidden_dim, 1), begun.get("vocabulary_size", 0)
        if count < self._ranking.fewest or "teacher" not in begun:
            return None
        overrides = {name: begun.get(name, usual) for name, usual in overrides.items()}
        tokenizer, size_of = self._sizer(count)
        shape = self._shape(overrides, tokenizer, size_of)
        return shape if 0.97 * budget <= shape.size <= budget + _DRIFT_BYTES else None

    def _shape(self, overrides: Overrides, tokenizer: Tokenizer, size_of: _Sizer) -> Shape:
        order = self._ranking.by_frequency(tokenizer.vocabulary_size).tolist()
        return Shape(overrides, tokenizer, size_of(overrides), order)

    def _largest_layers(self, budget: float, width: int, size_of: _Sizer) -> Overrides:
        """Settles the depth, then the heads, then the units, which come in ever finer steps."""

        def largest(choices: list[Overrides]) -> Overrides:
            return choices[bisect.bisect_right(choices, budget, key=size_of) - 1]

        scaled = [self._scaled(width, scale) for scale in _SCALES]
        shape, whole = largest(scaled), scaled[-1]
        if not self._is_plain or shape == whole:
            return shape
        depth = shape["num_layers"]
        depth += size_of(whole | {"num_layers": depth}) < budget and depth < whole["num_layers"]
        shape = largest([each | {"num_layers": depth} for each in scaled])
        units = range(shape["intermediate_dim"], whole["intermediate_dim"] + 1, 16)
        return largest([shape | {"intermediate_dim": count} for count in units])

    def _sizer(self, count: int) -> tuple[Tokenizer, _Sizer]:
        tokenizer = self._ranking.keep(count)[0]
        size = FileSize(self._model, tokenizer, self._quantization)
        tokens = {"vocabulary_size": tokenizer.vocabulary_size}
        return tokenizer, lambda shape: size(student_config(self._config, shape | tokens, True))

    def _width(self, budget: float, spare: float, size_of: _Sizer) -> int:
        """The width that suits the budget, or more if all the layers would still fit whole."""
        ranking, whole = self._ranking, self._config.hidden_dim
        suited = self._width_for(spare / _WEIGHT_BYTES[self._quantization])

        def fits(width: int) -> bool:
            if width <= suited:
                return size_of(self._scaled(width, 0)) <= budget
            table = min(
                _TABLE_SHARE * spare,
                max(ranking.useful - ranking.fewest, 0) * self._token_bytes(width),
            )
            return size_of(self._scaled(width, 1)) + table <= budget

        return max(filter(fits, [*range(self._width_for(0), whole, SMALLEST_SIDE), whole]))

    def _token_bytes(self, width: int) -> float:
        columns = self._config.embedding_dim or width
        return columns * _WEIGHT_BYTES[self._quantization] + TOKEN_BYTES

    def _width_for(self, weights: float) -> int:
        width = max(_WIDTH_FOR_WEIGHTS * math.cbrt(weights), _NARROWEST)
        if not self._may_narrow or self._config.hidden_dim <= width * _SPARED:
            return self._config.hidden_dim
        return round(width / SMALLEST_SIDE) * SMALLEST_SIDE

    def _scaled(self, width: int, scale: float) -> Overrides:
        config = self._config
        depth, heads, units = config.num_layers, config.num_heads, config.intermediate_dim
        if config.sharing != "all":  # Otherwise, depth costs next to no bytes.
            depth = max(round(depth * scale**_LAYERS_POWER), 1)
        if self._is_plain:
            fewest = min(math.ceil(SMALLEST_SIDE / head_size(config)), heads)
            heads = max(round(heads * scale**_HEADS_POWER), fewest)
            units = min(max(round(units * scale**_UNITS_POWER / 16) * 16, SMALLEST_SIDE), units)
        return {
            "num_layers": depth,
            "hidden_dim": width,
            "num_heads": heads,
            "intermediate_dim": units,
            "max_sequence_length": self._model.max_length,
            "token_codes": None,
            "refined_tokens": 0,
        }

    def _vocabulary_size(self, budget: float, width: int, size_of: _Sizer) -> int:
        """Weighs the tokens that new texts would miss against the layers that the table takes."""
        ranking, row = self._ranking, self._token_bytes(width)
        least, most = (size_of(self._scaled(width, scale)) for scale in (0, 1))
        spare = (budget - least) / row
        # Bytes that the layers cannot use go to the pieces of other scripts.
        unused = ranking.fewest + max(budget - most, 0) / row
        largest = max(min(ranking.useful, ranking.fewest + spare), unused)
        smallest = np.clip(ranking.fewest + _TABLE_SHARE * spare, unused, largest)
        counts = np.unique(np.linspace(smallest, largest, 200).astype(int))
        left = budget - (counts - ranking.fewest) * row
        layers = np.minimum(left, most) - least + row
        coverage = np.array([ranking.coverage(int(count)) for count in counts])
        return int(counts[np.argmax(np.log(layers) + _TOKEN_HARM * coverage)])
