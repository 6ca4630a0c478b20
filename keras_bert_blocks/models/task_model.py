"""The base of every model that `build_bert` returns: an encoder, a head, a tokenizer."""

import dataclasses
import functools
import json
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, cast

import keras
import numpy as np
from keras import ops

from bert_blocks import checks
from bert_blocks.batches.packing import READ_INPUTS
from bert_blocks.batches.rows import Nest, map_arrays
from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.config.bert_config import BertConfig
from bert_blocks.config.input_names import holds_text
from bert_blocks.storage.atomic import PathLike
from bert_blocks.tasks import check_task
from bert_blocks.tasks.shared.fit_record import OLD_FILE, OLD_PAIRS_MARK, FitRecord
from bert_blocks.tasks.shared.labels import label_names, plain_labels
from bert_blocks.tasks.shared.task import Task
from bert_blocks.text.cloning import find_tokenizer, tokenizer_digest
from bert_blocks.text.encoding import KEEP
from bert_blocks.text.symbols import keeps_symbols_apart
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.checkpoints.source import model_weights
from keras_bert_blocks.checkpoints.writer import save_pretrained
from keras_bert_blocks.graph_tokenizer.layer import tokenize
from keras_bert_blocks.layers.common import Tensor, as_rows, in_float32
from keras_bert_blocks.layers.inputs import checked_inputs, with_keywords
from keras_bert_blocks.models.auto.fitting import SYMBOLS_APART, fit_task_model
from keras_bert_blocks.models.auto.head_tuner import HeadTuner
from keras_bert_blocks.models.auto.tag_tuner import TagTuner
from keras_bert_blocks.models.encoder import BertEncoder
from keras_bert_blocks.models.keras_export import export_with_keras
from keras_bert_blocks.models.outline import outline
from keras_bert_blocks.models.recipe import Recipe
from keras_bert_blocks.models.text_source import TextSource
from keras_bert_blocks.models.vocabulary import what_was_learnt, with_learnt
from keras_bert_blocks.training.backends import agree_before_building
from keras_bert_blocks.training.distributed_model import DistributedModel
from keras_bert_blocks.training.fit_arguments import FitArguments
from keras_bert_blocks.training.objectives import Outputs, outputs_of
from keras_bert_blocks.training.optimizer import Rate

#: Of .keras files. Version 4 keeps the `FitRecord` among the weights, in place of two assets.
FORMAT_VERSION = 4
_TOKENIZER_FILE = "tokenizer.json"
_RECORD_KEY, _CHARACTERS_KEY = "fit_record", "learnt_characters"

Method = TypeVar("Method", bound=Callable[..., Any])


def from_task(method: Method) -> Method:
    """Gives a model one of its task's text methods."""

    @functools.wraps(method)
    def forward(self: "TaskModel", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.text_task, method.__name__)(*args, **kwargs)

    return cast(Method, forward)


class TaskModel(DistributedModel):
    """An encoder with a task's head, which takes text and comes compiled.

    Attributes:
        encoder: The `BertEncoder`.
        tokenizer: The `Tokenizer`, or `None` if the model only takes token ids.
        config: The encoder's `BertConfig`.
        labels: The label names, for the tasks that have them.
        max_length: The most tokens in a sequence.
        options: The task's settings, such as `long_text`.
        task: The task's name.
        text_task: The `Task`, which turns text into rows and outputs into results.
        recipe: The `Recipe`, which fills in what `compile` is not given.
        fit_record: What it remembers of its training. `current_record` also checks it.
    """

    task_class: ClassVar[type[Task]]
    task: ClassVar[str]
    source_class: ClassVar[type[TextSource]] = TextSource
    data_source: TextSource
    is_ready_made = True
    #: Whether the head reads only a summary token, so that the last layer need compute no other.
    reads_summary = False
    #: Whether `labels` is `"required"`, `"optional"` or `"unused"`.
    label_use: ClassVar[str] = "unused"
    #: The length used if none is given and the model allows it.
    preferred_length: ClassVar[int] = 1 << 30
    #: The attributes that hold the layers above the encoder. Any of them may be `None`.
    head_names: ClassVar[tuple[str, ...]] = ("head",)

    report = from_task(Task.report)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "task_class" in vars(cls):
            cls.task = cls.task_class.name

    def __init__(
        self,
        encoder: BertEncoder,
        *,
        tokenizer: Tokenizer | None = None,
        labels: Any = None,
        max_length: int | None = None,
        options: dict[str, Any] | None = None,
        compile: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": encoder.dtype_policy, **kwargs})
        check_task(self.task_class, encoder.config)
        self.text_task: Task = self.task_class(self)
        self.encoder = encoder
        self.fit_record = FitRecord()
        self.data_source = self.source_class(self)
        self.recipe = Recipe(self, self, self.default_loss, self.default_metrics)
        self.options = self.task_class.choose_options(encoder.config, {}, options or {})
        self.labels = self.arrange_labels(labels, self.options)
        self.max_length = self.check_length(encoder.config, tokenizer, max_length, self.options)
        keep = self.options["long_text"] if self.options["long_text"] in KEEP else "head"
        self.tokenizer = tokenizer and tokenizer.limited(self.max_length, keep)
        self.supports_masking = True
        agree_before_building({"labels": self.labels, "max_length": self.max_length})
        self.build({"token_ids": (None, None)})
        if compile:
            self.compile()

    @classmethod
    def check_labels(cls, labels: Any) -> list[str] | None:
        if labels is not None and cls.label_use == "unused":
            raise ValueError(
                f"The task {cls.task!r} takes no `labels`. For a classifier, pass "
                '`task="classification"`.'
            )
        if labels is None and cls.label_use == "required":
            raise ValueError(
                f"The task {cls.task!r} needs `labels`, since there is no trained head to take "
                'them from. Pass the names, as in `labels=["negative", "positive"]`, or a count.'
            )
        return None if labels is None else label_names(labels)

    @classmethod
    def arrange_labels(cls, labels: Nest, options: Mapping[str, object]) -> Nest:
        """As `check_labels`, with any `none_label` among the options put last."""
        return cls.check_labels(labels)

    @classmethod
    def check_length(
        cls,
        config: BertConfig,
        tokenizer: Tokenizer | None,
        max_length: int | None,
        options: dict[str, Any],
    ) -> int:
        limit = config.max_sequence_length
        if tokenizer is not None and tokenizer.vocabulary_size > config.vocabulary_size:
            raise ValueError(
                f"The tokenizer has {tokenizer.vocabulary_size} tokens but the model's table has "
                f"{config.vocabulary_size} rows. Use the tokenizer that the model was made for."
            )
        if max_length is None:
            max_length = min(
                limit, cls.preferred_length, tokenizer.max_length if tokenizer else limit
            )
        checks.check_integer("max_length", max_length, minimum=3)
        if max_length > limit:
            raise ValueError(
                f"`max_length` must be at most {limit}, the `max_sequence_length`. Received: "
                f'{max_length}. To read longer texts, use `long_text="windows"`.'
            )
        if (overlap := options.get("window_overlap") or 0) > max_length // 2:
            raise ValueError(
                f"`window_overlap` must be at most half of max_length={max_length}. "
                f"Received: {overlap}"
            )
        return int(max_length)

    @property
    def config(self) -> BertConfig:
        return self.encoder.config

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.encoder.known_tokenizer = tokenizer or self.encoder.known_tokenizer

    @property
    def threshold(self) -> float | None:
        """Only a classifier has one."""
        return None

    @property
    def rejects_by_class(self) -> bool:
        """Whether the probability of not being the none label stands in for `familiarity`."""
        return False

    # The forward pass

    def build(self, inputs_shape: Nest) -> None:
        if not self.built:
            self.head = self.make_head(
                name="head",
                dtype=self.dtype_policy,
                initializer_range=self.config.initializer_range,
            )
            if self.head is not None:
                self.head.build((None, None, self.config.hidden_dim))

    def make_head(self, **settings: Any) -> Any:
        """The layer above the encoder, if any. `settings` are its name, dtype and initializer."""
        return None

    def __call__(self, inputs: Nest = None, *args: Any, **kwargs: Any) -> Any:
        if holds_text(inputs):
            inputs = tokenize(self.text_task.need_tokenizer(), inputs)
        inputs, kwargs = with_keywords(inputs, (), kwargs)
        return super().__call__(checked_inputs(inputs), *args, **kwargs)

    def call(self, inputs: Nest, training: bool | None = None) -> Nest:
        """Takes what `model.tokenizer(texts)` returns, and gives float32 outputs."""
        return in_float32(self.apply_head(*self._read(inputs, training), training=training))

    def _read(self, inputs: Nest, training: bool | None) -> tuple[Tensor, Tensor | None, bool]:
        """The states that the head reads, their mask, and whether the batch was packed."""
        inputs = self.encoder.named_inputs(inputs, READ_INPUTS, training)
        if len(shape := inputs["token_ids"].shape) != 2:
            raise ValueError(
                f"The token ids must be [batch, length]. Received: {tuple(shape)}. Reshape them to "
                "that, or call `model.encoder`, which takes more leading axes."
            )
        positions, index = (inputs.pop(name, None) for name in READ_INPUTS)
        mask = inputs.get("padding_mask")
        if index is None and self.reads_summary:
            side = "decoder_" if "decoder_token_ids" in inputs else ""
            ids, real = inputs[f"{side}token_ids"], inputs.get(f"{side}padding_mask")
            positions = self.encoder.summary_positions(ids, real)
        few = self.reads_summary and index is not None  # Exports keep plain kernels, for int8.
        states = self.encoder(
            inputs, output_positions=positions, few_outputs=few, training=training
        )
        states = states["sequence_output"]
        if index is not None:  # The batch is packed.
            states, mask = ops.take(as_rows(states), index, axis=0), index >= 0
        elif self.reads_summary:
            states = states[:, 0]
        return states, mask, index is not None

    def apply_head(
        self, states: Tensor, mask: Tensor | None, packed: bool, training: bool | None
    ) -> Nest:
        """`states` is `[..., H]`: summary tokens, chosen positions or whole sequences."""
        return self.head(states, training=training)

    def compute_mask(self, inputs: Nest, previous_mask: Nest = None) -> None:
        return None  # The layers inside have already marked the outputs that have a mask.

    def named_heads(self) -> dict[str, keras.Layer]:
        """The layers above the encoder. As a property, Keras would save them a second way."""
        heads = {name: getattr(self, name) for name in self.head_names}
        return {name: head for name, head in heads.items() if head is not None}

    def outline(self) -> keras.Model:
        """Returns the blocks and their shapes, for `keras.utils.plot_model`. It cannot be run."""
        heads = list(self.named_heads().values())
        parts = zip(heads, self.text_task.parts, strict=False)
        return outline(self, self.encoder, heads, [head for head, part in parts if part.per_text])

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """As in Keras, with a row for each block."""
        self.outline().summary(*args, **kwargs)

    def infer(self, rows: TokenRows, batch_size: int | None = None) -> list[Nest]:
        """Runs the network for the task's text methods, and returns a result for each example."""
        return self.trainer.infer(self.data_source.shaped(rows, "predict"), batch_size)

    def infer_familiar(
        self, rows: TokenRows, batch_size: int | None
    ) -> list[tuple[Nest, float | None]]:
        """As `infer`, with each example's familiarity. Only a classifier has one."""
        return [(result, None) for result in self.infer(rows, batch_size)]

    def infer_vectors(self, rows: TokenRows) -> np.ndarray | None:
        """What a whole-text head reads for each example."""
        return None

    # Compiling and fitting

    def default_loss(self) -> keras.Loss | None:
        return None

    def default_metrics(self) -> list[keras.Metric | str] | None:
        return None

    def fine_tuning_rate(self) -> float:
        """A curve through the usual rates of BERT-tiny (3e-4), -base (3e-5) and -large (2e-5)."""
        return float(f"{min(3e-4 * (128 / self.config.hidden_dim) ** 1.3, 1e-3):.1g}")

    def head_tuner(self, batch_size: int | None = None) -> HeadTuner | None:
        """For a model whose head gives one result for a whole text."""
        return None

    def tag_tuner(self) -> TagTuner | None:
        """For a model with a head that tags words."""
        return None

    def compile(
        self,
        optimizer: keras.Optimizer | str | None = None,
        loss: Nest = None,
        loss_weights: Nest = None,
        metrics: Nest = None,
        weighted_metrics: Nest = None,
        *args: Any,
        learning_rate: Rate | None = None,
        **kwargs: Any,
    ) -> None:
        """As in Keras, except that whatever is left out keeps the task's default.

        `compile(learning_rate=...)` by itself changes the peak rate and nothing else.
        """
        given = (optimizer, loss, loss_weights, metrics, weighted_metrics, *args)
        self.recipe.compile(super().compile, *given, learning_rate=learning_rate, **kwargs)

    def adapt_objectives(self, loss: Nest, *metrics: Nest) -> tuple[Nest, ...]:
        """Has each of Keras's losses and metrics handed the form of the outputs that it expects."""
        if (outputs := self._outputs_meaning()) is None:
            return loss, *metrics
        loss = map_arrays(outputs.adapt_loss, loss)
        if outputs.kind == "numbers":  # A reranker's values may be trained as logits.
            outputs = outputs_of(loss, outputs.width) or outputs
        return loss, *map_arrays(outputs.adapt_metric, metrics)

    def _outputs_meaning(self) -> Outputs | None:
        """`None` if losses and metrics are to be given the outputs as they are."""
        found = outputs_of(self.default_loss(), len(self.labels or ()) or None)
        if found is None or found.kind != "numbers":
            return found
        has_values = self.text_task.per_text and self.head is not None
        return Outputs("numbers", found.width or 1) if has_values else None

    def on_trainable_changed(self) -> None:
        self.recipe.follow_freezing()

    def _fit(self, arguments: FitArguments) -> keras.callbacks.History:
        return fit_task_model(self, arguments)

    def identity(self) -> dict[str, Any]:
        config = self.config.to_dict()
        del config["recompute"]  # It changes memory use, not the model.
        if self.encoder.lora_rank:
            config["lora_rank"] = self.encoder.lora_rank
        if self.tokenizer is not None and keeps_symbols_apart(self.tokenizer):
            config[SYMBOLS_APART] = True
        return {"task": self.task, "labels": plain_labels(self.labels), **config}

    # What it remembers of its training

    def current_record(self) -> FitRecord:
        """`fit_record`, without any calibration that a change of the weights has outdated."""
        record = self.fit_record
        if record.familiarity is None or self._stamp_holds(record):
            return record
        checks.announce(
            "The weights have changed since `familiarity` and the calibration were learnt, so "
            '`familiarity` is now None. `fit(..., epochs="auto")` learns both again.'
        )
        record.familiarity = record.stamp = None
        return record

    def _stamp_holds(self, record: FitRecord) -> bool:
        if record.stamp is None:
            return False
        if not record.has_old_stamp:
            return np.array_equal(record.stamp, self._stamp())
        parts = [self.head.output_dense.bias, self.encoder.transformer.blocks[-1].weights[-1]]
        old = np.sort(np.concatenate([ops.convert_to_numpy(x).astype("float32") for x in parts]))
        if holds := np.array_equal(record.stamp, old):
            record.stamp, record.has_old_stamp = self._stamp(), False
        return holds

    def _stamp(self) -> np.ndarray:
        return self.trainer.current_runner().sample_weights()

    def adopt_record(self, record: FitRecord) -> None:
        """Takes a copy of a record that holds for the weights as they now are."""
        stamp = self._stamp() if record.familiarity else None
        self.fit_record = dataclasses.replace(record.copy(), stamp=stamp, has_old_stamp=False)

    # Exporting

    def serve(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The named outputs of an export."""
        return self._named_outputs(self(inputs, training=False))

    def _named_outputs(self, outputs: Nest) -> dict[str, Tensor]:
        if isinstance(outputs, dict):
            return outputs
        task = self.text_task
        return {task.export_output: keras.activations.get(task.export_activation)(outputs)}

    def float32_copy(self) -> Self:
        """What is exported: full precision, with any adapters merged, and not compiled."""
        originals = model_weights(self)
        state = random.getstate()  # New layers draw seeds, which would change a later `fit`.
        copy = type(self)(
            BertEncoder(self.config, dtype="float32", initialize=False),
            tokenizer=self.tokenizer,
            labels=self.labels,
            max_length=self.max_length,
            options=dict(self.options),
            compile=False,
        )
        random.setstate(state)
        for name, weight in model_weights(copy).items():
            weight.assign(ops.convert_to_numpy(originals[name]))
        copy.adopt_record(self.current_record())
        return copy

    def export(
        self,
        filepath: PathLike,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Nest = None,
        **kwargs: Any,
    ) -> None:
        """Keras's own export, of a float32 model that takes what `model.tokenizer` returns.

        `export_saved_model` and `export_tflite` also pack the tokenizer and check the result.
        """
        export_with_keras(self, filepath, format, verbose, input_signature, kwargs)

    # Saving

    def save_pretrained(self, folder: PathLike) -> None:
        """Writes a folder that transformers, or with pooling sentence-transformers, loads."""
        self.cluster.on_chief(lambda: save_pretrained(self, folder))

    def get_config(self) -> dict[str, Any]:
        # The heads are left out and made again, which is how a tie to the token table survives.
        return {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "encoder": keras.saving.serialize_keras_object(self.encoder),
            "tokenizer_digest": tokenizer_digest(self.tokenizer),
            "labels": plain_labels(self.labels),
            "max_length": self.max_length,
            "options": dict(self.options),
            "frozen_heads": [n for n, head in self.named_heads().items() if not head.trainable],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        if config.pop("format_version") > FORMAT_VERSION:
            raise ValueError("This model was saved by a newer keras_bert_blocks. Upgrade it.")
        digest, frozen = config.pop("tokenizer_digest", None), config.pop("frozen_heads")
        encoder = keras.saving.deserialize_keras_object(config.pop("encoder"))
        model = cls(encoder, compile=False, **config)
        model.tokenizer = find_tokenizer(digest)  # For a clone. A file has it among its assets.
        for name, head in model.named_heads().items():
            if name in frozen:
                head.trainable = False
        return model

    def get_compile_config(self) -> dict[str, Any]:
        return self.recipe.add_to_config(super().get_compile_config())

    def compile_from_config(self, config: dict[str, Any]) -> None:
        super().compile_from_config(self.recipe.take_from_config(config))

    def save_own_variables(self, store: Any) -> None:
        """What training has taught goes among the weights, so that `save_weights` keeps it too."""
        super().save_own_variables(store)
        learnt = self.tokenizer and what_was_learnt(self.tokenizer)
        store[_RECORD_KEY] = np.frombuffer(self.current_record().to_bytes(), "uint8")
        store[_CHARACTERS_KEY] = np.frombuffer(json.dumps(learnt).encode(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        saved = {name: store[name] for name in list(store.keys())}
        if _RECORD_KEY in saved:  # Formats 1 to 3 have neither of these.
            self.fit_record = FitRecord.from_bytes(np.asarray(saved.pop(_RECORD_KEY)).tobytes())
            learnt = json.loads(np.asarray(saved.pop(_CHARACTERS_KEY)).tobytes())
            if self.tokenizer is not None and learnt is not None:
                self.tokenizer = with_learnt(self.tokenizer, learnt)
        super().load_own_variables(saved)

    def save_assets(self, folder: str) -> None:
        if self.tokenizer is not None:
            Path(folder, _TOKENIZER_FILE).write_text(self.tokenizer.to_json(), "utf-8")

    def load_assets(self, folder: str | None) -> None:
        if folder is None:
            return
        if (path := Path(folder, _TOKENIZER_FILE)).exists():
            self.tokenizer = Tokenizer.from_json(path.read_bytes())
        if (path := Path(folder, OLD_FILE)).exists():
            self.fit_record = FitRecord.from_bytes(path.read_bytes())
        self.fit_record.on_pairs |= Path(folder, OLD_PAIRS_MARK).exists()
