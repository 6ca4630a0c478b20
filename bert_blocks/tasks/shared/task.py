"""What a task knows about text, targets, files and exports, apart from any network.

A Keras model has a task, and so does a loaded TFLite file. That is why both have the same methods.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from bert_blocks import checks, display
from bert_blocks.batches.rows import Nest
from bert_blocks.batches.tensors import InputLimits, as_encodings, is_encoded, is_tokenized
from bert_blocks.batches.token_rows import TokenRows
from bert_blocks.config.bert_config import BertConfig
from bert_blocks.files.hugging_face import dataset_inputs, dataset_targets, is_dataset
from bert_blocks.tasks.shared.file_rules import FileRules
from bert_blocks.tasks.shared.fit_record import FitRecord
from bert_blocks.tasks.shared.labels import finite_numbers
from bert_blocks.tasks.shared.rejection import Judged
from bert_blocks.tasks.shared.reports import Report
from bert_blocks.tasks.shared.types import (
    ClassWeight,
    Inputs,
    Purpose,
    Synonyms,
    Targets,
    UserData,
    ValueLists,
    Weights,
)
from bert_blocks.text.encoding import KEEP, Encoding
from bert_blocks.text.inputs import as_list, as_texts, is_one_text
from bert_blocks.text.offsets import split_with_offsets
from bert_blocks.text.spans import SpanRule
from bert_blocks.text.tokenizer import Tokenizer
from bert_blocks.text.windows import Window, slide

#: The shapes of network, as errors name them.
ENCODER, CAUSAL, XLNET = "An encoder", "A causal model", "XLNet"
ENCODER_DECODER = "An encoder-decoder"
ALL_SHAPES = (ENCODER, CAUSAL, ENCODER_DECODER, XLNET)
TEXTS_AND_PAIRS = {"serving_default": ("text",), "pairs": ("text", "text_pair")}


class Model(Protocol):
    """What a task needs of the model that has it."""

    tokenizer: Tokenizer | None
    labels: Nest
    max_length: int
    options: dict[str, Any]
    fit_record: FitRecord

    @property
    def config(self) -> InputLimits: ...

    @property
    def threshold(self) -> float | None:
        """For a classifier, the least familiarity of a text that is accepted."""

    @property
    def rejects_by_class(self) -> bool:
        """Whether the probability of not being the none label stands in for the familiarity."""

    def infer(self, rows: TokenRows, batch_size: int | None = None) -> list[Nest]:
        """Runs the network, and returns one result for each example."""

    def infer_familiar(self, rows: TokenRows, batch_size: int | None) -> list[tuple[Nest, Nest]]:
        """For a classifier: each example's result, and its familiarity or `None`."""

    def infer_vectors(self, rows: TokenRows) -> np.ndarray | None:
        """For a classifier: what its output layer reads for each example. A file does not tell."""


class Task(FileRules):
    """A subclass defines `rows` and its text methods, and overrides the facts that differ."""

    name: ClassVar[str]
    #: The settings that `build_bert` takes for this task, with their defaults.
    default_options: ClassVar[dict[str, Any]] = {"long_text": "head"}
    #: The defaults that differ for a head that is yet to be trained.
    new_head_options: ClassVar[dict[str, Any]] = {}
    #: The shapes of network that can do it.
    shapes: ClassVar[tuple[str, ...]] = (ENCODER,)
    #: What its outputs are, which settles how a student learns them: logits of `"classes"`, of
    #: yes-or-no `"labels"`, `"values"`, or a `"vector"`. `None` if the task cannot be distilled.
    output_kind: ClassVar[str | None] = "classes"
    #: Whether the outputs describe the whole text, rather than each token.
    per_text: ClassVar[bool] = False
    #: Whether the first head gives each text one class, and so can learn familiarity.
    has_classes: ClassVar[bool] = False
    #: Whether the outputs are logits over the vocabulary at each token.
    scores_vocabulary: ClassVar[bool] = False
    #: Whether a head gives each word a tag.
    has_tags: ClassVar[bool] = False
    #: What `varied` does to the examples, for the line that describes an automatic fit.
    variation: ClassVar[str | None] = None
    #: What `predict` puts after the end of a shorter sequence.
    padding_value: ClassVar[float] = 0.0

    #: The ending of the transformers class that has its head.
    transformers_head: ClassVar[str | None] = None
    #: The endings of other classes whose checkpoints are for this task.
    transformers_classes: ClassVar[tuple[str, ...]] = ()
    #: The `problem_type` in config.json, which tells apart the tasks that share one class.
    problem_type: ClassVar[str | None] = None
    #: Whether the pooler's vector is among the outputs, though no head reads it.
    outputs_pooler: ClassVar[bool] = False

    #: The int32 `[B, L]` inputs of an export.
    export_inputs: ClassVar[tuple[str, ...]] = ("token_ids", "padding_mask", "segment_ids")
    #: An export's name for the model's output, and the Keras activation that it goes through.
    export_output: ClassVar[str] = "logits"
    export_activation: ClassVar[str] = "linear"
    #: The output in which a SavedModel spells out the likeliest label.
    label_output: ClassVar[str | None] = None
    #: A SavedModel's signatures for raw text, with their inputs.
    text_signatures: ClassVar[dict[str, tuple[str, ...]]] = {"serving_default": ("text",)}
    #: The MediaPipe task that can run its TFLite file.
    mediapipe: ClassVar[str | None] = None

    #: Computes the field's figures from all the predictions and targets.
    score: Any = None

    def __init__(self, model: Model) -> None:
        self.model = model

    @property
    def labels(self) -> list[str]:
        """The label names: those of the first head, if there are several."""
        return self.model.labels

    @property
    def answer_labels(self) -> list[str]:
        """`labels`, without the model's none label, which has no score."""
        return self.labels

    @property
    def parts(self) -> list["Task"]:
        """The task of each head, in the alphabetical order of their outputs' names."""
        return [self]

    @property
    def options(self) -> dict[str, Any]:
        return self.model.options

    @property
    def none_label(self) -> str | None:
        """The label of the texts to turn away, if there is one. It is the last of `labels`."""
        return self.options.get("none_label")

    @classmethod
    def choose_options(
        cls, config: BertConfig, inherited: dict[str, Any], given: dict[str, Any]
    ) -> dict[str, Any]:
        """Lays the caller's options over those of the model's source, and checks them."""
        return cls.check_options(inherited | given)

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Returns `options` with the defaults filled in."""
        checks.check_keywords(options, cls.default_options)
        options = {**cls.default_options, **options}
        windows = ["windows"] if "window_overlap" in options else []
        checks.check_choice("long_text", options["long_text"], [*KEEP, *windows])
        if options.get("window_overlap") is not None:
            checks.check_integer("window_overlap", options["window_overlap"], minimum=0)
        return options

    def rows(
        self, x: Inputs, y: Targets, weights: Weights, class_weight: Nest, purpose: Purpose, /
    ) -> TokenRows:
        """Tokenizes checked inputs, and lines their targets and weights up with the tokens."""
        raise NotImplementedError

    def prediction_rows(self, inputs: Inputs) -> TokenRows:
        return self.rows(inputs, None, None, None, "predict")

    def unlabelled_rows(self, inputs: Inputs) -> TokenRows:
        """Rows whose targets a teacher will give."""
        return self.prediction_rows(inputs)

    def student_rows(
        self, x: Inputs, y: Targets, weights: Weights, class_weight: ClassWeight, purpose: Purpose
    ) -> TokenRows:
        """As `rows`, for a model that learns from a teacher, and so may be given no targets."""
        if y is not None:
            return self.rows(x, y, weights, class_weight, purpose)
        self.refuse_class_weight(class_weight)
        rows = self.unlabelled_rows(x)
        rows.weigh(weights)
        if purpose == "fit":
            self.note_fitted(x)
        return rows

    def varied(self, x: Inputs, y: Inputs, rng: np.random.Generator) -> tuple[Inputs, Inputs]:
        """The examples as someone else might have typed them, for one pass of an automatic fit."""
        return x, y

    def note_fitted(self, inputs: Inputs) -> None:
        """Updates the model's record for the inputs that it is about to be trained on."""

    def note_targets(self, truth: Sequence[Nest]) -> None:
        """Learns, from the `truth` of the rows that are being trained on, how to decode."""

    def varies(self, examples: int) -> bool:
        """Whether an automatic fit on that many texts gains by `varied`."""
        return self.variation is not None

    def span_f1(self, truth: Sequence[Nest]) -> float | None:
        """For a tagger: how well it now finds the entities in some rows' `truth`, if it has any."""
        return None

    def note_lists(self, values: ValueLists, synonyms: Synonyms) -> None:
        """Adds a user's lists of values and synonyms to the model's record."""
        if values or synonyms:
            raise ValueError(
                f"`values` and `synonyms` describe slots, which the task {self.name!r} lacks."
            )

    def name_example(self, label: str, words: str, sample: tuple[Nest, Nest]) -> Nest:
        """An input and target that teach a label by its name, in the form of `sample`, if any."""
        return None

    def for_each(self, texts: UserData, batch_size: int | None, decode: Callable[..., Any]) -> Any:
        """Predicts and decodes a list of texts, or a single one."""
        rows = self.prediction_rows(self.as_inputs(texts))
        results = [decode(result) for result in self.model.infer(rows, batch_size)]
        return results[0] if is_one_text(texts) else display.Results(results)

    def report(
        self,
        x: UserData,
        y: UserData = None,
        *,
        none_label: str | None = None,
        batch_size: int | None = None,
    ) -> Report:
        """Returns a dict of the figures that the task's field reports, such as F1, and then of
        tables, such as `per_class`.

        `none_label` marks the texts in `y` that a classifier should turn away. The default is the
        model's. Given such texts, a rejection counts as that label, and the report gains
        `in_scope_accuracy`, `kept`, `rejected` and the table `thresholds`.
        """
        if none_label is not None and none_label != self.none_label:
            return self.with_none_label(none_label).report(x, y, batch_size=batch_size)
        if self.score is None:
            raise ValueError(f"The task {self.name!r} has no report. Use `evaluate`.")
        x, y = self.inputs_and_targets(x, y)
        inputs, targets = self.as_inputs(x), None if y is None else self.as_targets(y)
        if targets is None or len(inputs) != len(targets) or not inputs:
            count = "no" if targets is None else len(targets)
            raise ValueError(
                f"A report needs some inputs and a target for each. Received: {len(inputs)} "
                f"inputs and {count} targets."
            )
        rows = self.rows(inputs, targets, None, None, "evaluate")
        truth = list(rows.truth)
        if self.none_label is None:
            results, figures, tables = Judged(self.model.infer(rows, batch_size), {}, {})
        else:
            found, shares = zip(*self.model.infer_familiar(rows, batch_size), strict=True)
            results, figures, tables = self.judge(list(found), list(shares), truth)
        details = self.details(results, truth, inputs)
        return display.Figures(self.score(results, truth) | figures | tables | details)

    def with_none_label(self, none_label: str) -> "Task":
        """The same task, for scoring data in which that label marks the texts to turn away."""
        raise ValueError(
            f"`none_label` is for tasks that give each text one class, and {self.name!r} does not."
        )

    def judge(self, results: list[Nest], shares: list[float | None], truth: list[Nest]) -> Judged:
        """For a task with a `none_label`: applies the threshold, given each text's familiarity."""
        raise NotImplementedError

    def details(self, results: list[Nest], truth: list[Nest], inputs: Inputs) -> Report:
        """The tables that `report` adds to `score`. `evaluate` does without them."""
        return {}

    def records(self, inputs: Inputs, batch_size: int | None, **flags: Any) -> Sequence[Any]:
        """What the command writes for each input: a dict or a dataclass."""
        raise ValueError(
            "The model has no head to predict with. Train one, or pass --task embedding."
        )

    # Exports

    @property
    def span_rule(self) -> SpanRule | None:
        """How an export that takes text turns outputs for each token into spans of it."""
        return None

    @property
    def column_labels(self) -> list[str] | None:
        """The names of the columns of the output that describes the whole text."""
        return self.parts[0].answer_labels if self.parts[0].per_text else None

    @property
    def needs_pairs(self) -> bool:
        return len(self.text_signatures.get("serving_default", ())) == 2

    def from_served(self, outputs: dict[str, np.ndarray]) -> Nest:
        """Turns one row of an export's named outputs into the model's own output."""
        return outputs.get(self.export_output, outputs)

    def as_samples(self, texts: UserData) -> Inputs:
        """The texts that the network would read, for checking an export on."""
        return as_texts(texts, "sample_texts")

    def made_up_samples(self, texts: list[str]) -> Inputs:
        return [*texts, (texts[0], texts[1])]

    # The forms that inputs and targets come in

    def inputs_and_targets(self, x: UserData, y: UserData) -> tuple[UserData, UserData]:
        """Lets the result of `read_examples`, or a Hugging Face dataset, stand for both."""
        if isinstance(x, list):
            return x, y
        if is_dataset(x):
            if y is None:
                y = dataset_targets(x, self.answer_is_text, self.labels, self.scores_vocabulary)
            return self.inputs_only(x), y
        if hasattr(x, "inputs") and hasattr(x, "targets"):
            return x.inputs, x.targets if y is None else y
        return x, y

    def examples_to_learn(self, x: UserData, y: UserData) -> tuple[UserData, UserData]:
        """As `inputs_and_targets`, for examples that are to be trained on."""
        return self.inputs_and_targets(x, y)

    def inputs_only(self, x: UserData) -> UserData:
        """The inputs alone. A dataset's labels are not read, as a test split's are often all -1."""
        if is_dataset(x):
            return dataset_inputs(x, self.answer_is_text, self.takes_negatives)
        return self.inputs_and_targets(x, None)[0]

    def as_inputs(self, x: UserData) -> Inputs:
        """Texts, or an `Encoding` for each row of tensors."""
        if is_one_text(
            x[0] if isinstance(x, list) and x else x
        ):  # Text needs none of the tests below.
            return self._as_text_inputs(x)
        if is_tokenized(x := self.inputs_only(x)):
            tokenizer = self.model.tokenizer
            return as_encodings(x, self.model.config, tokenizer.pad_token_id if tokenizer else None)
        if isinstance(x, np.ndarray) and x.ndim == 1 and x.size and is_encoded(x[0]):
            return x.tolist()
        return self._as_text_inputs(x)

    def _as_text_inputs(self, x: UserData) -> Inputs:
        return as_texts(x)

    def as_targets(self, y: UserData) -> list[Any]:
        return as_list(y, "y")

    # Tokenizing

    def need_tokenizer(self) -> Tokenizer:
        if self.model.tokenizer is None:
            raise ValueError(
                "This model has no tokenizer, so it only takes token ids. To use text, pass "
                '`build_bert` one, for example `tokenizer="bert-base"`.'
            )
        return self.model.tokenizer

    def encode(self, inputs: Inputs) -> list[Encoding]:
        """One sequence for each input, truncated if need be."""
        if not inputs or isinstance(inputs[0], Encoding):
            return inputs
        tokenizer = self.need_tokenizer()
        # GPT-2 adds no special tokens, so an empty text would have no token at all.
        stand_in = Encoding(np.array([tokenizer.pad_token_id], "int32"))
        return [encoding if len(encoding) else stand_in for encoding in tokenizer.encode(inputs)]

    def _windows(self, parts: list[Encoding]) -> list[Window]:
        """Covers the last of one or two tokenized texts, or the part of it that is to be kept."""
        tokenizer = self.need_tokenizer()
        room = self.model.max_length - tokenizer.template.size(pair=len(parts) == 2)
        if room < len(parts):
            raise ValueError(f"`max_length={self.model.max_length}` is too short for a pair.")
        if len(parts) == 2 and len(parts[0]) > (most := max(room // 2, room - len(parts[1]))):
            tokenizer.announce_truncation(f"The first text of a pair was cut to {most} tokens")
            parts = [parts[0][:most], parts[1]]
        overlap = self.options["window_overlap"]
        return slide(tokenizer.template, parts, self.model.max_length, overlap)

    def _split(self, texts: Inputs) -> Iterator[list[Encoding]]:
        """Yields each text's parts, with offsets. Without windows, they are cut to fit."""
        tokenizer = self.need_tokenizer()
        for parts in split_with_offsets(tokenizer, texts):
            yield parts if self.options["long_text"] == "windows" else tokenizer.truncate(parts)

    def refuse_class_weight(self, class_weight: ClassWeight) -> None:
        if class_weight is not None:
            raise ValueError(
                f"`class_weight` does not apply to the task {self.name!r}. Use `sample_weight`."
            )

    def _need_targets(self, targets: Targets, purpose: str) -> None:
        if targets is None and purpose != "predict":
            raise ValueError(f"`{purpose}` needs targets for the task {self.name!r}. Pass `y`.")


def example_weights(sample_weight: UserData) -> Weights:
    if sample_weight is None:
        return None
    weights = finite_numbers(as_list(sample_weight, "sample_weight"), "sample_weight")
    if weights.size != len(weights):
        raise ValueError(
            f"`sample_weight` takes one number for each example. Received shape {weights.shape}."
        )
    return weights.reshape(-1)


def owners_of(groups: Sequence[Sequence[object]]) -> np.ndarray:
    """For each member of each group in turn, the group's number."""
    return np.repeat(np.arange(len(groups)), [len(group) for group in groups])


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits.astype("float64") - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)
