"""The base of every model that `build_bert` returns: an encoder, a head, a tokenizer."""

import dataclasses
import functools
import random
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, cast

import keras
import numpy as np
from keras import ops

from bert_blocks import checks
from bert_blocks.batches.packing import READ_INPUTS
from bert_blocks.batches.rows import Batcher, map_arrays
from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.config.bert_config import BertConfig
from bert_blocks.config.input_names import holds_text
from bert_blocks.tasks import check_task
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.tasks.shared.labels import LabelIndex, label_names, plain_labels
from bert_blocks.tasks.shared.task import Task, example_weights
from bert_blocks.text.encoding import KEEP
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.checkpoints.source import model_weights
from keras_bert_blocks.graph_tokenizer.layer import tokenize
from keras_bert_blocks.layers.common import Tensor, as_rows, in_float32
from keras_bert_blocks.models.encoder import BertEncoder
from keras_bert_blocks.models.outline import Outlined, outline
from keras_bert_blocks.models.recipe import RecipeModel
from keras_bert_blocks.models.saving import Saving
from keras_bert_blocks.training import loops
from keras_bert_blocks.training.streams import batch_dataset, is_tf_dataset, unpack_element

Method = TypeVar("Method", bound=Callable[..., Any])


def from_task(method: Method) -> Method:
    """Gives a model one of its task's text methods."""

    @functools.wraps(method)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.text_task, method.__name__)(*args, **kwargs)

    return cast(Method, forward)


class TaskModel(Outlined, Saving, RecipeModel):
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
    """

    task_class: ClassVar[type[Task]]
    task: ClassVar[str]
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
        if hasattr(cls, "task_class"):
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
        self.text_task: Any = self.task_class(self)
        self.encoder = encoder
        self.fit_record = FitRecord()
        self.labels = self._check_labels(labels)
        self.options = self.task_class.choose_options(encoder.config, {}, options or {})
        self.max_length = self._check_length(encoder.config, tokenizer, max_length, self.options)
        keep = self.options["long_text"] if self.options["long_text"] in KEEP else "head"
        self.tokenizer = tokenizer and tokenizer.limited(self.max_length, keep)
        self.supports_masking = True
        self.build({"token_ids": (None, None)})
        if compile:
            self.compile()

    @classmethod
    def _check_labels(cls, labels: Any) -> list[str] | None:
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
    def _check_length(
        cls, config: BertConfig, tokenizer: Any, max_length: int | None, options: dict[str, Any]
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

    # The forward pass

    def build(self, inputs_shape: Any) -> None:
        if not self.built:
            self.head = self.make_head(
                name="head",
                dtype=self.dtype_policy,
                initializer_range=self.config.initializer_range,
            )
            if self.head is not None:
                self.head.build((None, None, self.config.hidden_dim))

    def make_head(self, **settings: Any) -> Any:
        return None

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if holds_text(inputs):
            inputs = tokenize(self.text_task.need_tokenizer(), inputs)
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        """Takes what `model.tokenizer(texts)` returns, and gives float32 outputs."""
        return in_float32(self.apply_head(*self._read(inputs, training), training=training))

    def _read(self, inputs: Any, training: bool | None) -> tuple[Tensor, Tensor | None, bool]:
        """The states that the head reads, their mask, and whether the batch was packed."""
        inputs = self.encoder.named_inputs(inputs, READ_INPUTS)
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

    def apply_head(self, states: Tensor, mask: Tensor | None, packed: bool, training: Any) -> Any:
        """`states` is `[..., H]`: summary tokens, chosen positions or whole sequences."""
        return self.head(states, training=training)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
        return None  # The layers inside have already marked the outputs that have a mask.

    def outline(self) -> keras.Model:
        heads = [head for name in self.head_names if (head := getattr(self, name)) is not None]
        parts = zip(heads, self.text_task.parts, strict=False)
        return outline(self, self.encoder, heads, [head for head, part in parts if part.per_text])

    def serve(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The named outputs of an export."""
        return self._named_outputs(self(inputs, training=False))

    def _named_outputs(self, outputs: Any) -> dict[str, Tensor]:
        if isinstance(outputs, dict):
            return outputs
        task = self.text_task
        return {task.export_output: keras.activations.get(task.export_activation)(outputs)}

    def float32_copy(self) -> Self:
        originals = model_weights(self)
        state = random.getstate()  # New layers draw seeds, which would change a later `fit`.
        copy = type(self)(
            BertEncoder(self.config, dtype="float32", _about_to_load=True),
            tokenizer=self.tokenizer,
            labels=self.labels,
            max_length=self.max_length,
            options=dict(self.options),
            compile=False,
        )
        random.setstate(state)
        copy.fit_record = dataclasses.replace(self.fit_record)
        for name, weight in model_weights(copy).items():
            weight.assign(ops.convert_to_numpy(originals[name]))
        return copy

    # Data

    def _as_columns(self, x: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        x, y = self.text_task.inputs_and_targets(x, y)
        targets = None if y is None else _column(self.text_task.as_targets(y))
        return _column(self.text_task.as_inputs(x)), targets, example_weights(sample_weight)

    def _make_rows(
        self, x: Any, y: Any, sample_weight: Any, class_weight: Any, purpose: str, streamed: bool
    ) -> TokenRows:
        targets = None if y is None else y.tolist()
        rows = self.text_task.rows(x.tolist(), targets, sample_weight, class_weight, purpose)
        rows.few_shapes = purpose == "fit"
        rows.token_dropout = self._token_dropout if purpose == "fit" else 0
        if self._seen_targets is not None and not self.text_task.scores_vocabulary:
            self._seen_targets.add(purpose, rows)
        return self._prepared(rows, streamed)

    def _prepared(self, rows: TokenRows, streamed: bool) -> TokenRows:
        rows.summary_is_last = self.config.summary_is_last
        rows.fit_static_width(self.max_length, streamed)
        return rows

    def _batcher(self, purpose: str, data: tuple[Any, Any, Any], *args: Any) -> Batcher:
        x = self.text_task.inputs_only(data[0]) if purpose == "predict" else data[0]
        return super()._batcher(purpose, (x, *data[1:]), *args)

    def _batched(self, stream: Any, batch_size: int | None) -> Any:
        if not is_tf_dataset(stream):
            return stream
        default = self.cluster.default_batch_size
        return batch_dataset(stream, batch_size, default, self.text_task.takes_words)

    def _unpack(self, element: Any, purpose: str) -> tuple[Any, Any, Any]:
        def is_label(text: bytes) -> bool:
            if not self.labels:
                return False
            return purpose != "predict" or text in LabelIndex(self.text_task.labels)

        return unpack_element(element, is_label)

    def infer(self, rows: TokenRows, batch_size: int | None = None) -> list[Any]:
        rows = self._prepared(rows, streamed=False)
        return loops.predict(self, self._from_memory(rows, "longest first", batch_size))

    @property
    def _pads_left(self) -> bool:  # type: ignore[override]
        return self.tokenizer is not None and self.tokenizer.pads_left

    @property
    def _padding_value(self) -> float:  # type: ignore[override]
        return self.text_task.padding_value

    @property
    def _score(self) -> Any:
        return self.text_task.score

    def _no_predictions(self) -> Any:
        one = self.predict({"token_ids": [[0]], "padding_mask": [[1]]}, verbose=0)
        return map_arrays(lambda array: array[:0], one)

    def _describe(self) -> dict[str, Any]:
        config = self.config.to_dict()
        del config["recompute"]  # It changes memory use, not the model.
        if self.encoder.lora_rank:
            config["lora_rank"] = self.encoder.lora_rank
        return {"task": self.task, "labels": plain_labels(self.labels), **config}


def _column(items: list[Any]) -> np.ndarray:
    """An array of objects, which can be sliced like any other but is one leaf in a nest."""
    return np.fromiter(items, object, len(items))
