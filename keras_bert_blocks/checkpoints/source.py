"""What a new model can start from, and how its weights are filled in."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy as np

from bert_blocks import checks
from bert_blocks.batches.rows import Nest
from bert_blocks.config.bert_config import BertConfig
from bert_blocks.tasks.features import FeaturesTask
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.tasks.shared.labels import plain_labels
from bert_blocks.tasks.shared.new_labels import in_new_order
from bert_blocks.tasks.shared.task import Task
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.checkpoints.growth import Growth, stored_sizes
from keras_bert_blocks.layers.common import Tensor, named_weights
from keras_bert_blocks.layers.lora import merged

if TYPE_CHECKING:
    from keras_bert_blocks.models.task_model import TaskModel

#: The source's column, or `NEW`, for each of a head's labels. `None` if they keep their places.
LabelOrder = list[int] | None
TOKEN_TABLE = "embeddings/token_embedding/embeddings"
_ONLY_FOR_TRAINING = ("dropout", "attention_dropout", "head_dropout", "recompute")


class SourceRecord(NamedTuple):
    record: FitRecord
    #: Whether the record is known to belong to the source's weights as they now are.
    fits_weights: bool = True


class Source:
    """An architecture without weights. Subclasses add a tokenizer, a task and weights."""

    #: Where a checkpoint keeps its architecture, for errors.
    config_file = "config.json"

    def __init__(self, name: str, config: BertConfig) -> None:
        self.name = name
        self.config = config
        self.task: type[Task] = FeaturesTask
        self.labels: Nest = None
        #: The `pooling` of its head, if that reads whole texts.
        self.pooling: str | None = None
        #: For each token that is being added, the ids that spell it in the source.
        self.new_tokens: dict[int, list[int]] = {}

    def tokenizer(self) -> Tokenizer | None:
        return None

    def settings(self, task: type[Task]) -> dict[str, Any]:
        """The task's options and `max_length`, as far as the source sets them."""
        return {}

    def fit_record(self) -> SourceRecord:
        """What the source remembers of its training."""
        return SourceRecord(FitRecord())

    def open(self, config: BertConfig, labels: int) -> None:
        """Opens the weights before a model is built, and refuses them if they cannot fill it."""

    def read(self, weight: str, head: str | None) -> np.ndarray | None:
        """The values for one of our weights, or `None`. `head` is the kind of head to use."""
        return None

    def describe(self, weight: str, head: str | None) -> str:
        """One of our weights as an error names it, with any name that the source has for it."""
        return f"`{weight}`"

    def check_leftovers(self, reshaped: bool) -> None:
        """Accounts for what was not read. `reshaped` means that the user changed the config."""

    def load_into(self, model: TaskModel, label_orders: list[LabelOrder], use_head: bool) -> None:
        """Fills in the model's weights. Without `use_head`, its heads stay as they were made."""
        head = model.task_class.transformers_head if use_head else None
        orders = dict(zip(model.head_names, label_orders, strict=False))
        weights = {n: w for n, w in _variables(model).items() if "/lora_" not in n}
        missing, grow = [], Growth(self.config, model.config, self.new_tokens)
        if model.config.token_codes and not has_same_codes(self.config, model.config):
            table = model.encoder.embeddings.token_embedding
            if (values := self.read(TOKEN_TABLE, head)) is None:
                missing.append(TOKEN_TABLE)
            else:
                table.assign_table(grow(TOKEN_TABLE, values))
            weights = without_token_table(weights, model)
        for name, weight in weights.items():
            values = self.read(name, head) if use_head or "head/" not in name else None
            if values is None:
                missing.append(name)
                continue
            values = grow(name, values)
            order = orders.get(name.partition("/output_dense/")[0])
            if order and values.shape[-1] == max(order) + 1:
                values = in_new_order(values, order)
            if values.shape != tuple(weight.shape):
                raise ValueError(
                    f"{self.name} does not fit the model: {self.describe(name, head)} has the "
                    f"shape {values.shape} there and {tuple(weight.shape)} here. Check that its "
                    f"{self.config_file} belongs with its weights, and that no override changes a "
                    "size."
                )
            # The backend transposes several times faster than NumPy.
            is_transposed = values.ndim == 2 and not values.flags.c_contiguous
            weight.assign(keras.ops.transpose(values.T) if is_transposed else values)
        self._check_missing(model, missing, list(weights), head)
        stored = stored_sizes(self.config, model.config, bool(self.new_tokens))
        self.check_leftovers(reshaped=stored != self.config)
        grow.announce(self.name, trains_tables=not model.encoder.lora_rank)
        rates = {name: getattr(self.config, name) for name in _ONLY_FOR_TRAINING}
        computes_same = use_head and stored.replace(**rates) == self.config
        self._hand_over_record(model, computes_same, orders.get("head"))

    def _hand_over_record(
        self, model: TaskModel, computes_same: bool, label_order: LabelOrder
    ) -> None:
        record, fits_weights = self.fit_record()
        same_task = model.task_class is self.task
        record = record.copy() if computes_same and same_task else record.for_changed_network()
        record.on_pairs &= same_task
        if record.familiarity:
            size = model.config.vocabulary_size
            record.familiarity = record.familiarity.adapted(label_order, size)
        if fits_weights:
            model.adopt_record(record)
        else:  # The model compares the record's own stamp with its weights.
            model.fit_record = record

    def _check_missing(
        self, model: TaskModel, missing: list[str], names: list[str], head: str | None
    ) -> None:
        """A head or a pooler may be absent as a whole. Nothing else may."""
        fresh = []
        for part in ("pooler", *model.head_names):
            members = [name for name in names if name.startswith(f"{part}/")]
            if members and set(members) <= set(missing):
                missing = [name for name in missing if name not in members]
                fresh.append(part)
        if missing:
            raise ValueError(
                f"{self.name} lacks {len(missing)} of the model's weights, such as "
                f"{self.describe(missing[0], head)}. Check that the checkpoint is whole, that its "
                f"{self.config_file} belongs with it, and that no override adds to the model."
            )
        if "head" in fresh:
            hint = f" Its own head has the labels {self.labels}." if self.labels else ""
            checks.announce(
                f"The {model.task} head on {self.name} is new, so train the model before you use "
                f"its predictions.{hint}"
            )
        elif new := [part for part in ("replaced_head", "generator") if part in fresh]:
            checks.announce(f"{self.name} has no `{'` or `'.join(new)}`, so that starts untrained.")
        elif "span_head" in fresh:
            checks.announce(f"The span boundary head on {self.name} is new.")
        elif "sentence_head" in fresh:
            checks.announce(
                f"The sentence head on {self.name} is new, so `follows` needs training."
            )
        elif fresh and (model.reads_summary or model.task_class.outputs_pooler):
            checks.announce(
                f"{self.name} has no pooler, so `pooled_output` is untrained. Use "
                "`sequence_output`, or pass `pooler=False` to get the first token's vector."
            )


class ModelSource(Source):
    """Another model of this package. Its weights are copied, so training leaves it as it is."""

    def __init__(self, model: TaskModel, name: str) -> None:
        super().__init__(name, model.config)
        self.task = model.task_class
        self.labels = plain_labels(model.labels)
        self.pooling = model.head and model.options.get("pooling")
        if model.config.head_norm:  # Such a head reads the mean, as in ModernBERT's checkpoints.
            self.pooling = self.pooling or "mean"
        self._model = model
        self._unread = model_weights(model)

    def tokenizer(self) -> Tokenizer | None:
        return self._model.tokenizer

    def fit_record(self) -> SourceRecord:
        return SourceRecord(self._model.current_record())

    def settings(self, task: type[Task]) -> dict[str, Any]:
        model = self._model
        options = json.loads(json.dumps(model.options))  # A copy, without Keras's wrappers.
        return {**options, "max_length": model.max_length} if task is self.task else {}

    def load_into(self, model: TaskModel, label_orders: list[LabelOrder], use_head: bool) -> None:
        """With `head_norm`, every task's head starts with the same layer, so a new one keeps it."""
        kept = _first_layer_of_head(self._unread) if self.config.head_norm else {}
        super().load_into(model, label_orders, use_head)
        for name, weight in _first_layer_of_head(_variables(model)).items():
            if name in kept and tuple(kept[name].shape) == tuple(weight.shape):
                weight.assign(keras.ops.convert_to_numpy(kept[name]))

    def read(self, weight: str, head: str | None) -> np.ndarray | None:
        if weight == TOKEN_TABLE and self.config.token_codes:
            self._unread = with_plain_table(self._unread, self._model)
        variable = self._unread.pop(weight, None)
        return None if variable is None else keras.ops.convert_to_numpy(variable)

    def check_leftovers(self, reshaped: bool) -> None:
        optional = re.compile(r"(\w*head|pooler|generator)/")
        announce_unused(self.name, [name for name in self._unread if not optional.match(name)])


def _first_layer_of_head(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    named = {name.replace("/hidden_dense/", "/dense/"): x for name, x in weights.items()}
    return {name: x for name, x in named.items() if name.startswith(("head/dense/", "head/norm/"))}


def announce_unused(source: str, names: list[str]) -> None:
    if names:
        checks.announce(f"{len(names)} tensors of {source} are not used, such as `{names[0]}`.")


def model_weights(model: TaskModel) -> dict[str, Tensor]:
    """The variables by name. With `lora_rank`, arrays with the adapters merged stand for some."""
    weights = _variables(model)
    ordinary = without_token_table(weights, model).values()
    if any("lora_kernel" in w.name or "float" not in w.dtype for w in ordinary):
        raise ValueError(
            "The model has quantized weights or LoRA adapters from Keras's `enable_lora`, which "
            "cannot be copied or exported. To merge such adapters, save it as a .keras file and "
            "pass that to `build_bert`."
        )
    return merged(model, weights)


def has_same_codes(one: BertConfig, other: BertConfig) -> bool:
    """Whether one's quantized table can be copied into the other as it is."""
    names = ["token_codes", "refined_tokens", "vocabulary_size", "embedding_dim", "hidden_dim"]
    return all(vars(one)[name] == vars(other)[name] for name in names)


def without_token_table(weights: dict[str, Tensor], model: TaskModel) -> dict[str, Tensor]:
    table = set(map(id, model.encoder.embeddings.token_embedding.table_weights))
    return {name: weight for name, weight in weights.items() if id(weight) not in table}


def with_plain_table(weights: dict[str, Tensor], model: TaskModel) -> dict[str, Tensor]:
    """Puts the vectors that a quantized table stands for in the place of its codes."""
    table = model.encoder.embeddings.token_embedding.embeddings
    return {TOKEN_TABLE: table} | without_token_table(weights, model)


def _variables(model: TaskModel) -> dict[str, keras.Variable]:
    weights = named_weights(model.encoder)
    for part, head in model.named_heads().items():
        weights |= {f"{part}/{name}": weight for name, weight in named_weights(head).items()}
    return weights
