"""Reads a Hugging Face checkpoint."""

from __future__ import annotations

import dataclasses
import re
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import normalizers

from bert_blocks import checks
from bert_blocks.config.bert_config import BertConfig
from bert_blocks.storage.damage import reading
from bert_blocks.storage.hub import Repository
from bert_blocks.tasks import TASKS
from bert_blocks.tasks.embedding import EmbeddingTask
from bert_blocks.tasks.shared import fit_record
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.tasks.shared.task import Task
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.checkpoints import limits, sentence_transformers
from keras_bert_blocks.checkpoints import settings as translate
from keras_bert_blocks.checkpoints.families import FAMILIES
from keras_bert_blocks.checkpoints.families.family import Family, Settings
from keras_bert_blocks.checkpoints.source import (
    LabelOrder,
    Source,
    SourceRecord,
    announce_unused,
    model_weights,
)
from keras_bert_blocks.checkpoints.tensors import WEIGHTS_FILE, Tensors, file_stamp, open_tensors

if TYPE_CHECKING:
    from keras_bert_blocks.models.task_model import TaskModel

_INSIDE_ENCODER = re.compile(r"(embeddings|encoder|decoder|transformer|h|layers?)\.")


class Checkpoint(Source):
    """A folder or Hub repository. Only `open` fetches its weights, if it declares its family."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        with reading(f"the settings of {repository.name}"):
            settings = self._read_settings()
            super().__init__(repository.name, translate.to_config(settings, repository.name))
            self._declared_task, self.labels = translate.find_task(settings)
            self._has_dense_module = translate.is_mean_pooled(settings)
            if not self._has_dense_module and sentence_transformers.is_embedder(repository):
                self.task = EmbeddingTask
            elif self._declared_task:
                self.task = self._declared_task
        self._family = self._table(settings)
        if self._has_dense_module or settings.get(self._family.pooling or "") == "mean":
            self.pooling = "mean"
        self._settings = settings
        self._tensors: Tensors = {}
        self._read: set[str] = set()
        self._lowercase = False

    def _read_settings(self) -> Settings:
        return translate.read_settings(self._repository)

    def _table(self, settings: Settings) -> Family:
        family = FAMILIES[self.config.family]
        return dataclasses.replace(family, **family.variant(settings))

    def _open_tensors(self) -> Tensors:
        """By name, without the family's prefix."""
        return open_tensors(self._repository, self._family.prefix)

    def settings(self, task: type[Task]) -> dict[str, Any]:
        if task.output_kind == "vector" or (task is self.task and not self._declared_task):
            self._repository.announce_if_unknown("modules.json", "the task and the pooling")
        with reading(f"the settings of {self.name}"):
            found = self._declared_options(task)
            self._lowercase = found.pop("lowercase", False)
            if found.get("max_length"):
                found["max_length"] = min(found["max_length"], self.config.max_sequence_length)
            return found

    def _declared_options(self, task: type[Task]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if "generation" in task.default_options:
            found["generation"] = translate.read_generation(self._repository, self._settings)
        if task is not self.task:
            return found
        if task.output_kind == "vector":
            found = sentence_transformers.read_embedder(self._repository)
        elif task.problem_type:
            activation = sentence_transformers.read_activation(self._repository, self._settings)
            if "cross_encoder_activation" in task.default_options:
                found["cross_encoder_activation"] = activation
        return self._saved_options(task) | found

    def _saved_options(self, task: type[Task]) -> dict[str, Any]:
        """transformers keeps our key in config.json, even when it gives the model another head."""
        saved = self._settings.get(translate.OWN_KEY, {})
        if "none_label" not in task.default_options:  # The other options suit related tasks too.
            saved = {name: value for name, value in saved.items() if name != "none_label"}
        options = {name for other in TASKS.values() for name in other.default_options}
        if (saved.keys() & options) - task.default_options.keys():
            checks.announce(f"{self.name} keeps the options of another task, which are not used.")
            return {}
        return saved

    def tokenizer(self) -> Tokenizer | None:
        try:
            tokenizer = Tokenizer.from_repository(self._repository)
        except FileNotFoundError:
            return None  # Still usable on token ids, and text gets an error that says so.
        if self._lowercase:
            steps = [normalizers.Lowercase(), tokenizer.backend.normalizer]
            tokenizer.backend.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        return tokenizer

    def fit_record(self) -> SourceRecord:
        """Another library may have trained the weights further, and left the record beside them."""
        record = FitRecord()
        if translate.OWN_KEY not in self._settings:
            return SourceRecord(record)
        if path := self._repository.find(fit_record.FILE):
            record = FitRecord.from_bytes(path.read_bytes())
            if not record.familiarity:
                return SourceRecord(record)
            weights = self._repository.find(WEIGHTS_FILE)
            return SourceRecord(record, bool(weights and record.stamp == file_stamp(weights)))
        if path := self._repository.find(fit_record.OLD_FILE):
            record = FitRecord.from_bytes(path.read_bytes())
        record.on_pairs = self._settings.get(fit_record.OLD_PAIRS_MARK) is True
        return SourceRecord(record, fits_weights=False)

    def open(self, config: BertConfig, labels: int) -> None:
        self._tensors = self._open_tensors()
        values = sum(tensor.size for tensor in self._tensors.values())
        limits.check_stored(self.name, config, labels, values, blocks=len(self._tensors) // 4)
        for copy, original in self._family.copies.items():
            if original not in self._tensors and copy in self._tensors:
                self._tensors[original] = self._tensors[copy]

    def load_into(self, model: TaskModel, label_orders: list[LabelOrder], use_head: bool) -> None:
        if model.task_class.scores_vocabulary:
            self._check_ties()
        super().load_into(model, label_orders, use_head)
        head = model.task_class.transformers_head
        for name, weight in model_weights(model).items():
            if self._is_in_every_head(name, head):  # Even a new head keeps these weights.
                values = self._read_tensors(name, head)
                if values is not None and values.shape == tuple(weight.shape):
                    weight.assign(values)

    def _is_in_every_head(self, weight: str, head: str | None) -> bool:
        return "".join(self._names(weight, head)).startswith(self._family.in_every_head)

    def _check_ties(self) -> None:
        for copy, table in self._family.copies.items():
            if copy.endswith("weight") and self.config.tie_embeddings and self._differ(copy, table):
                raise ValueError(
                    f"{self.name} says that `{copy}` is tied to the token table, but they "
                    "differ. Set tie_word_embeddings to false in its config.json."
                )
        if (bias := self._tensors.get("final_logits_bias")) and bias().any():
            raise ValueError(f"{self.name} has a `final_logits_bias`, which is not supported.")

    def _names(self, weight: str, head: str | None) -> list[str]:
        names = self._family.tensor_names(weight, head)
        return [name.removeprefix(self._family.prefix) for name in names]

    def describe(self, weight: str, head: str | None) -> str:
        names = self._family.tensor_names(weight, head)
        absent = [
            name for name in names if name.removeprefix(self._family.prefix) not in self._tensors
        ]
        return f"`{weight}`" + "".join(f" (its `{name}`)" for name in (absent or names)[:1])

    def read(self, weight: str, head: str | None) -> np.ndarray | None:
        if self._has_dense_module and weight.startswith("head/"):
            return sentence_transformers.read_head(self._repository)[weight]
        if head and self._is_in_every_head(weight, head):
            names = self._family.heads[head].values() - self._family.copies.keys()
            own = [name for name in names if not name.startswith(self._family.in_every_head)]
            if not any(name.startswith(tuple(own)) for name in self._tensors):
                return None  # These tensors belong to another task's head, so this head is new.
        return self._read_tensors(weight, head)

    def _read_tensors(self, weight: str, head: str | None) -> np.ndarray | None:
        names = self._names(weight, head)
        if not names or any(name not in self._tensors for name in names):
            return None
        if head == "ForMaskedLM" and weight == "head/bias":
            names = [self._trained_bias(names[0])]
        self._read.update(names)
        parts = [self._tensors[name]() for name in names]
        has_rows = all(part.ndim and part.size and part.shape == parts[0].shape for part in parts)
        if not has_rows or any(part.dtype.kind in "iubc" for part in parts):
            raise ValueError(f"`{names[0]}` in {self.name} is quantized or has the wrong shape.")
        return self._family.join(weight, names, parts)

    def _trained_bias(self, bias: str) -> str:
        """Checks a masked-token head, and returns which stored copy of its bias was trained."""
        if self._family.gelu_in_head and self.config.activation != "gelu":
            raise ValueError(f"The head of {self.name} needs another activation than its layers.")
        for bias_copy, original in self._family.copies.items():
            if original == bias and self._differ(bias_copy, bias):
                if self.config.tie_embeddings and not self._tensors[bias_copy]().any():
                    return bias  # The published ALBERT v2 files hold zeros as the copy.
                if self.config.tie_embeddings:
                    checks.announce(
                        f"{self.name} stores two different output biases. As in transformers, "
                        f"`{bias_copy}` is used and `{bias}` is not."
                    )
                return bias_copy
        return bias

    def _differ(self, copy: str, original: str) -> bool:
        stored = self._tensors
        return copy in stored and not np.array_equal(stored[copy](), stored[original]())

    def check_leftovers(self, reshaped: bool) -> None:
        family = self._family
        heads = [name for table in family.heads.values() for name in table.values()]
        expected = (*family.copies, *heads, "pooler.")
        unread = [n for n in self._tensors if n not in self._read and not n.startswith(expected)]
        unread = [name for name in unread if not re.fullmatch(family.buffers, name)]
        inside = list(filter(_INSIDE_ENCODER.match, unread))
        if inside and not reshaped:
            raise self._unaccounted(inside)
        announce_unused(self.name, unread + self._unknown_head())

    def _unaccounted(self, names: list[str]) -> ValueError:
        return ValueError(
            f"{self.name} has {len(names)} encoder tensors that its {self.config_file} does not "
            f"account for, such as `{names[0]}`. Check that the two belong together."
        )

    def _unknown_head(self) -> list[str]:
        """The tensors of a head that no task here has, such as one for multiple choice."""
        if self._declared_task:
            return []
        # Many checkpoints that declare no head at all still have the one that pretrained them.
        declares_head = "For" in "".join(self._settings.get("architectures") or ())
        names = tuple(
            name
            for head, table in self._family.heads.items()
            if declares_head or head not in ("ForMaskedLM", "LMHeadModel")
            for name in table.values()
        )
        return [name for name in self._tensors if name.startswith(names) and name not in self._read]
